/* Quantised weights in a store, and the graphs that read them. */
#include "support/quantized.h"
#include "support/running.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static void assert_rounded_by_group(pli_tensor rounded, pli_tensor given, int axis) {
    int64_t steps[] = {given.shape[1], 1}, depth = given.shape[1 - axis];
    for (int64_t output = 0; output < given.shape[axis]; output++)
        for (int64_t k = 0; k < depth; k++) {
            double largest = 0;
            for (int64_t j = k / 32 * 32; j < depth && j < k / 32 * 32 + 32; j++)
                largest = fmax(largest,
                               fabs(number_at(given, output * steps[axis] + j * steps[1 - axis])));
            int64_t at = output * steps[axis] + k * steps[1 - axis];
            assert_true(fabs(number_at(rounded, at) - number_at(given, at)) <= largest / 250);
        }
}

/* Groups differ in size by powers of ten, and one row is zero. */
RIG_TEST(int8_weights_act_as_their_rounded_values) {
    enum { OUTPUTS = 454, DEPTH = 300 };
    for (int axis = 0; axis < 2; axis++, g = rig_graph(r)) {
        pli_tensor given =
            rig_noise(r, 1, PLI_F32, SHAPE(axis ? DEPTH : OUTPUTS, axis ? OUTPUTS : DEPTH));
        for (int i = 0; i < OUTPUTS * DEPTH; i++)
            ((float *)given.data)[i] *= i < DEPTH ? 0 : powf(10, (float)(i / 90 % 5 - 3));
        assert_ok(pli_store_set_int8(r->store, "w", &given, axis));
        pli_tensor rounded = rig_get(r, "w");
        assert_rounded_by_group(rounded, given, axis);
        int64_t bytes = pli_store_bytes(r->store);
        assert_int_equal(bytes, 480 * 320 * 17 / 16);

        pli_value *x = pli_input(g, "x", "f32[n,300]"), *ids = pli_input(g, "ids", "i64[m]");
        pli_value *w = pli_state(g, "w", axis ? "f32[300,454]" : "f32[454,300]");
        pli_loop_begin(pli_int(g, 1), NULL);
        pli_variable *product = pli_collect(pli_matmul(x, axis ? w : pli_transpose(w, 0, 1)));
        pli_loop_end(g);
        pli_output(g, "product", pli_read(product));
        pli_output(g, "rows", pli_gather(w, 0, ids));
        rig_compile(r, g);
        for (int rows = 0; rows < 40; rows += rows < 7 ? 1 : 25) {
            pli_tensor inputs[] = {rig_noise(r, rows, PLI_F32, SHAPE(rows, DEPTH)),
                                   I64S(69, 0, 33)};
            rig_set(r, "w", rounded);
            assert_ok(rig_run(r, 2, inputs));
            pli_tensor expected[] = {rig_copy(r, r->outputs[0]), rig_copy(r, r->outputs[1])};
            assert_ok(pli_store_set_int8(r->store, "w", &given, axis));
            assert_ok(rig_run(r, 2, inputs));
            assert_true(same_tensors(r->outputs[0], expected[0]) &&
                        same_tensors(r->outputs[1], expected[1]));
            assert_int_equal(pli_store_bytes(r->store),
                             r->backend == PLI_BACKEND_REFERENCE ? OUTPUTS * DEPTH * 4 : bytes);
        }
    }
}

RIG_TEST(int8_is_the_same_from_any_dtype_or_address) {
    enum { ROWS = 40, COLUMNS = 70 };
    pli_tensor given = rig_noise(r, 1, PLI_F32, SHAPE(ROWS, COLUMNS));
    static double wide[ROWS * COLUMNS];
    static _Alignas(float) char bytes[1 + sizeof(float[ROWS * COLUMNS])];
    for (int i = 0; i < ROWS * COLUMNS; i++) wide[i] = number_at(given, i);
    memcpy(bytes + 1, given.data, sizeof bytes - 1);
    const pli_tensor others[] = {{wide, PLI_F64, SHAPE(ROWS, COLUMNS), NULL},
                                 {bytes + 1, PLI_F32, SHAPE(ROWS, COLUMNS), NULL}};
    for (int axis = 0; axis < 2; axis++) {
        assert_ok(pli_store_set_int8(r->store, "w", &given, axis));
        pli_tensor expected = rig_get(r, "w");
        for (int i = 0; i < COUNT_OF(others); i++) {
            assert_ok(pli_store_set_int8(r->store, "w", &others[i], axis));
            assert_true(same_tensors(rig_get(r, "w"), expected));
        }
    }
}

RIG_TEST(int8_takes_only_finite_matrices) {
    rig_set(r, "w", F32S(7));
    pli_tensor bad = viewed(F32S(1, NAN), SHAPE(1, 2), NULL);
    assert_refused(pli_store_set_int8(r->store, "w", &bad, 0), "w has a value that is NaN");
    assert_refused(pli_store_set_int8(r->store, "w", &bad, 2), "an output axis of 0 or 1");
    assert_refused(pli_store_set_int8(r->store, "w", &F32S(1), 0), "a matrix of floats");
    assert_state(r, "w", "f32[1] 7");
}

static pli_weight_options options_for(pli_quantization q, int axis, pli_compute compute) {
    return (pli_weight_options){sizeof(pli_weight_options), q, axis, .compute = compute};
}

static pli_weight_info info_of(rig *r, const char *name) {
    pli_weight_info info = {.size = sizeof info};
    assert_ok(pli_store_get_weight_info(r->store, name, &info));
    return info;
}

static double squared_error(pli_tensor a, pli_tensor b) {
    double total = 0;
    for (int64_t i = 0; i < a.shape[0] * a.shape[1]; i++)
        total += pow(number_at(a, i) - number_at(b, i), 2);
    return total;
}

/* 16 even levels from a block's least to its greatest leave an error of step^2 / 12. */
RIG_TEST(int4_is_nearer_than_levels_that_span_each_block) {
    enum { OUTPUTS = 40, DEPTH = 320 };
    pli_tensor given = rig_noise(r, 1, PLI_F32, SHAPE(OUTPUTS, DEPTH));
    float *values = given.data;
    for (int seed = 2; seed < 6; seed++) {
        pli_tensor more = rig_noise(r, seed, PLI_F32, SHAPE(OUTPUTS, DEPTH));
        for (int i = 0; i < OUTPUTS * DEPTH; i++)
            values[i] += (float)number_at(more, i) * sqrtf((float)seed);
    }
    double spanning = 0;
    for (int start = 0; start < OUTPUTS * DEPTH; start += 32) {
        float low = INFINITY, high = -INFINITY;
        for (int i = start; i < start + 32; i++)
            low = fminf(low, values[i]), high = fmaxf(high, values[i]);
        spanning += 30 * pow((high - low) / 15, 2) / 12;
    }
    pli_weight_options options = options_for(PLI_QUANTIZATION_INT4, 0, PLI_COMPUTE_AUTO);
    assert_ok(pli_store_quantize(r->store, "w", &given, &options));
    assert_true(squared_error(rig_get(r, "w"), given) < 0.95 * spanning);
    assert_int_equal(info_of(r, "w").bytes, 2 * (2 * 128 + 10 * (64 + 512)));
}

RIG_TEST(int4_takes_blocks_of_any_size_and_sign) {
    static const float sizes[] = {0, 1e-42F, 1e-30F, 1, -3, 1e30F, -8e37F};
    enum { OUTPUTS = COUNT_OF(sizes), DEPTH = 100 };
    pli_tensor given = rig_noise(r, 1, PLI_F32, SHAPE(OUTPUTS, DEPTH));
    float *values = given.data;
    for (int i = 0; i < OUTPUTS * DEPTH; i++)
        values[i] = sizes[i / DEPTH] * (i % DEPTH < 32 ? 1 : values[i] / 8);
    pli_weight_options options = options_for(PLI_QUANTIZATION_INT4, 0, PLI_COMPUTE_AUTO);
    assert_ok(pli_store_quantize(r->store, "w", &given, &options));
    pli_tensor rounded = rig_get(r, "w");
    for (int i = 0; i < OUTPUTS * DEPTH; i++)
        assert_true(fabs(number_at(rounded, i) - values[i]) <= fabsf(sizes[i / DEPTH]) / 8 + 1e-38);
}

/* Bytes that count up by 37, with scales of 1/2 and 1/4. The sums of value * position are those of
 * the `gguf` package's decoding. */
RIG_TEST(gguf_blocks_keep_their_values) {
    static const struct {
        pli_quantization type;
        int scale, offset; /* places in a block; -1 for none */
        double checksum;
    } types[] = {
        {PLI_QUANTIZATION_Q8_0, 0, -1, -470162.0},    {PLI_QUANTIZATION_Q4_0, 0, -1, -368247.5},
        {PLI_QUANTIZATION_Q4_1, 0, 2, 4654670.5},     {PLI_QUANTIZATION_Q5_0, 0, -1, -494246.0},
        {PLI_QUANTIZATION_Q5_1, 0, 2, 9293342.5},     {PLI_QUANTIZATION_Q4_K, 0, 2, 114683643.0},
        {PLI_QUANTIZATION_Q5_K, 0, 2, 253334020.0},   {PLI_QUANTIZATION_Q6_K, 208, -1, -10853873.0},
        {PLI_QUANTIZATION_IQ4_NL, 0, -1, -4675547.5}, {PLI_QUANTIZATION_IQ4_XS, 0, -1, 16574990.5},
    };
    for (int t = 0; t < COUNT_OF(types); t++) {
        pli_quantization_info info = {.size = sizeof info};
        assert_ok(pli_quantization_get_info(types[t].type, &info));
        const int blocks = 3 * 512 / info.block_weights;
        uint8_t bytes[3 * 512 * 2];
        for (int i = 0; i < blocks * info.block_bytes; i++) bytes[i] = (uint8_t)(37 * i + i / 7);
        for (uint8_t *block = bytes; block < bytes + blocks * info.block_bytes;
             block += info.block_bytes) {
            memcpy(block + types[t].scale, &(uint16_t){0x3800}, 2);
            if (types[t].offset >= 0) memcpy(block + types[t].offset, &(uint16_t){0x3400}, 2);
        }
        pli_weight_options options = options_for(types[t].type, 0, PLI_COMPUTE_AUTO);
        assert_ok(pli_store_set_blocks(r->store, "w", (int64_t[]){3, 512}, bytes,
                                       (size_t)(blocks * info.block_bytes), &options));
        pli_tensor values = rig_get(r, "w");
        double checksum = 0;
        for (int i = 0; i < 3 * 512; i++) checksum += number_at(values, i) * (i + 1);
        if (checksum != types[t].checksum)
            fail_msg("%s gives %.2f", pli_quantization_name(types[t].type), checksum);
        assert_true(info.bits <= 1.03 * 8 * info.block_bytes / info.block_weights);
    }
}

RIG_TEST(bad_blocks_are_refused_and_replace_nothing) {
    uint8_t block[18] = {0};
    const int64_t shape[] = {1, 32};
    pli_tensor floats = rig_noise(r, 1, PLI_F32, SHAPE(1, 32));
    pli_weight_options q4 = options_for(PLI_QUANTIZATION_Q4_0, 0, PLI_COMPUTE_AUTO),
                       own = options_for(PLI_QUANTIZATION_INT4, 0, PLI_COMPUTE_AUTO);
    rig_set(r, "w", F32S(1));
    assert_refused(pli_store_set_blocks(r->store, "w", shape, block, 17, &q4),
                   "takes 18 bytes, not 17");
    assert_refused(pli_store_set_blocks(r->store, "w", (int64_t[]){2, 16}, block, 18, &q4),
                   "16 weights", "blocks of 32");
    assert_refused(pli_store_set_blocks(r->store, "w", shape, NULL, 18, &q4), "NULL");
    assert_refused(pli_store_set_blocks(r->store, "w", shape, block, 18, &own), "int4 is no type");
    assert_refused(pli_store_set_blocks(r->store, "w", shape, block, 18, NULL),
                   "0 is no quantization");
    assert_refused(pli_store_set_packed(r->store, "w", shape, block, 18, &q4), "takes 576 bytes");
    assert_refused(pli_store_get_packed(r->store, "w", block, 4), "not quantised");
    assert_int_equal(pli_store_quantize(r->store, "w", &floats, &q4), PLI_ERROR_UNSUPPORTED);
    block[1] = 0x7c;
    assert_int_equal(pli_store_set_blocks(r->store, "w", shape, block, 18, &q4), PLI_ERROR_FORMAT);
    assert_error_has("w has a block of Q4_0", "infinite");
    assert_state(r, "w", "f32[1] 1");
}

RIG_TEST(packed_bytes_give_the_same_weights_back) {
    const int64_t shape[] = {300, 37};
    FOR_EACH_QUANTIZATION (q) {
        pli_weight_options options = options_for(q, 1, PLI_COMPUTE_F32);
        store_random_weights(r->store, "w", shape, options, -1);
        pli_weight_info info = info_of(r, "w");
        assert_true(info.quantization == q && info.output_axis == 1 &&
                    info.compute == PLI_COMPUTE_F32);
        char *bytes = ARENA_NEW(&r->memory, char, info.bytes);
        assert_ok(pli_store_get_packed(r->store, "w", bytes, (size_t)info.bytes));
        assert_ok(
            pli_store_set_packed(r->store, "copy", shape, bytes, (size_t)info.bytes, &options));
        assert_true(same_tensors(rig_get(r, "copy"), rig_get(r, "w")));
    }
}

/* The latest program must give the bits that it gives on f32 weights, and leave them packed. */
static void check_stays_packed(rig *r, int axis, int count, const pli_tensor *inputs) {
    FOR_EACH_QUANTIZATION (q) {
        store_random_weights(r->store, "w", (int64_t[]){70, 300},
                             options_for(q, axis, PLI_COMPUTE_F32), -1);
        assert_ok(rig_run(r, count, inputs));
        assert_int_equal(info_of(r, "w").quantization, q);
        pli_tensor found[RIG_MOST_OUTPUTS];
        const int outputs = rig_info(r).outputs;
        for (int i = 0; i < outputs; i++) found[i] = rig_copy(r, r->outputs[i]);
        rig_set(r, "w", rig_get(r, "w"));
        assert_ok(rig_run(r, count, inputs));
        for (int i = 0; i < outputs; i++) assert_true(same_tensors(r->outputs[i], found[i]));
    }
}

RIG_TEST(a_table_that_is_only_gathered_stays_packed) {
    pli_value *w = pli_state(g, "w", "f32[70,300]"), *ids = pli_input(g, "ids", "i64[n]");
    pli_output(g, "rows", pli_neg(pli_gather(w, 0, ids)));
    pli_loop_begin(pli_int(g, 2), NULL);
    pli_variable *rows = pli_collect(pli_gather(w, 0, ids));
    pli_loop_end(g);
    pli_output(g, "in a loop", pli_read(rows));
    rig_compile(r, g);
    check_stays_packed(r, 0, 1, &I64S(69, 0, 33));
}

RIG_TEST(a_product_reads_panels_across_either_axis) {
    pli_value *w = pli_state(g, "w", "f32[70,300]"), *x = pli_input(g, "x", "f32[n,70]");
    pli_value *y = pli_matmul(x, w);
    pli_output(g, "y", y);
    pli_loop_begin(pli_int(g, 1), NULL);
    pli_variable *back = pli_collect(pli_matmul(y, pli_transpose(w, 0, 1)));
    pli_loop_end(g);
    pli_output(g, "back", pli_read(back));
    rig_compile(r, g);
    for (int axis = 0; axis < 2; axis++)
        check_stays_packed(r, axis, 1,
                           (pli_tensor[]){rig_noise(r, 1, PLI_F32, SHAPE(1 + 52 * axis, 70))});
}

RIG_TEST(a_tied_head_and_its_gradient_read_packed_weights) {
    pli_value *w = pli_state(g, "w", "f32[70,300]"), *ids = pli_input(g, "ids", "i64[n]"),
              *shift = pli_input(g, "shift", "f32[300]"), *gradient;
    pli_value *loss =
        pli_linear_cross_entropy(pli_add(pli_gather(w, 0, ids), shift), w, NULL, ids, NULL);
    assert_ok(pli_gradients(loss, 1, &shift, &gradient));
    pli_output(g, "loss", loss);
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
    check_stays_packed(r, 0, 2,
                       (pli_tensor[]){I64S(69, 0, 33), rig_noise(r, 1, PLI_F32, SHAPE(300))});
}

RIG_TEST(a_weight_with_one_output_or_one_input_stays_packed) {
    static const int64_t shapes[][2] = {{1, 40}, {40, 1}, {1, 1}};
    for (int i = 0; i < 2 * COUNT_OF(shapes); i++, g = rig_graph(r)) {
        const int64_t *shape = shapes[i / 2];
        char type[32];
        snprintf(type, sizeof type, "f32[%d,%d]", (int)shape[0], (int)shape[1]);
        pli_value *w = pli_state(g, "w", type), *y = pli_matmul(pli_input(g, "x", "f32[n,k]"), w);
        pli_output(g, "back", pli_matmul(y, pli_transpose(w, 0, 1)));
        rig_compile(r, g);
        store_random_weights(r->store, "w", shape,
                             options_for(PLI_QUANTIZATION_Q4_K, i % 2, PLI_COMPUTE_F32), -1);
        pli_tensor x = rig_noise(r, i, PLI_F32, SHAPE(5, shape[0]));
        assert_ok(RUN(r, x));
        assert_int_equal(info_of(r, "w").quantization, PLI_QUANTIZATION_Q4_K);
        pli_tensor packed = rig_copy(r, r->outputs[0]);
        rig_set(r, "w", rig_get(r, "w"));
        assert_ok(RUN(r, x));
        assert_true(same_tensors(r->outputs[0], packed));
    }
}

RIG_TEST(the_gradient_of_a_transposed_input_reads_packed_weights) {
    pli_value *w = pli_state(g, "w", "f32[70,300]"), *x = pli_input(g, "x", "f32[70,n]"), *gradient;
    assert_ok(pli_gradients(pli_sum(pli_tanh(pli_matmul(pli_transpose(x, 0, 1), w)), PLI_ALL_AXES),
                            1, &x, &gradient));
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
    check_stays_packed(r, 1, 1, (pli_tensor[]){rig_noise(r, 1, PLI_F32, SHAPE(70, 5))});
}

RIG_TEST(a_program_that_needs_floats_changes_no_others_result) {
    pli_output(g, "y",
               pli_matmul(pli_input(g, "x", "f32[n,70]"), pli_state(g, "w", "f32[70,300]")));
    pli_program *product = rig_compile(r, g);
    g = rig_graph(r);
    pli_output(g, "w", pli_neg(pli_neg(pli_state(g, "w", "f32[70,300]"))));
    pli_program *copy = rig_compile(r, g);
    pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(2, 70));
    for (pli_quantization q = PLI_QUANTIZATION_INT8; q <= PLI_QUANTIZATION_INT4; q++) {
        store_random_weights(r->store, "w", (int64_t[]){70, 300},
                             options_for(q, 1, PLI_COMPUTE_AUTO), -1);
        const int64_t bytes = pli_store_bytes(r->store);
        r->program = product;
        assert_ok(RUN(r, x));
        pli_tensor before = rig_copy(r, r->outputs[0]);
        r->program = copy;
        assert_ok(rig_run(r, 0, NULL));
        assert_true(same_tensors(r->outputs[0], rig_get(r, "w")));
        assert_int_equal(pli_store_bytes(r->store), bytes + sizeof(float[70][300]));
        r->program = product;
        assert_ok(RUN(r, x));
        assert_true(same_tensors(r->outputs[0], before));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(int8_weights_act_as_their_rounded_values),
        ON(INTERPRETER, int8_is_the_same_from_any_dtype_or_address),
        ON(INTERPRETER, int8_takes_only_finite_matrices),
        ON(INTERPRETER, int4_is_nearer_than_levels_that_span_each_block),
        ON(INTERPRETER, int4_takes_blocks_of_any_size_and_sign),
        ON(INTERPRETER, gguf_blocks_keep_their_values),
        ON(INTERPRETER, bad_blocks_are_refused_and_replace_nothing),
        ON(INTERPRETER, packed_bytes_give_the_same_weights_back),
        ON(NATIVE, a_table_that_is_only_gathered_stays_packed),
        ON(INTERPRETER, a_table_that_is_only_gathered_stays_packed),
        ON(NATIVE, a_product_reads_panels_across_either_axis),
        ON(INTERPRETER, a_product_reads_panels_across_either_axis),
        ON(NATIVE, a_tied_head_and_its_gradient_read_packed_weights),
        ON(INTERPRETER, a_tied_head_and_its_gradient_read_packed_weights),
        ON(INTERPRETER, a_weight_with_one_output_or_one_input_stays_packed),
        ON(INTERPRETER, the_gradient_of_a_transposed_input_reads_packed_weights),
        ON(INTERPRETER, a_program_that_needs_floats_changes_no_others_result),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
