/* argsort, and sampling in the graph. */
#include "support/running.h"

#include "base/scalar.h"
#include "base/tensor.h"

#include <math.h>
#include <stdio.h>

RIG_TEST(ties_keep_their_order_and_nan_is_the_greatest) {
    pli_value *x = pli_input(g, "x", "f32[n]");
    pli_output(g, "up", pli_argsort(x, 0, false));
    pli_output(g, "down", pli_argsort(x, -1, true));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(0.0F, -NAN, 2, -0.0F, -INFINITY, NAN, 2, INFINITY, -1)));
    assert_output(r, 0, "i64[9] 4 8 0 3 2 6 7 1 5");
    assert_output(r, 1, "i64[9] 1 5 7 2 6 0 3 8 4");
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(0))));
    assert_output(r, 0, "i64[0]");
}

RIG_TEST(the_kernel_sorts_every_dtype_as_the_definition_does) {
    static const int64_t lengths[] = {1, 2, 48, 49, 150};
    for (pli_dtype dtype = PLI_BOOL; dtype <= PLI_F64; dtype++, g = rig_graph(r)) {
        char type[16];
        snprintf(type, sizeof type, "%s[n,3]", pli_dtype_name(dtype));
        pli_value *x = pli_input(g, "x", type);
        pli_output(g, "y", pli_argsort(x, 0, dtype % 2));
        r->backend = PLI_BACKEND_REFERENCE;
        pli_program *definition = rig_compile(r, g);
        r->backend = PLI_BACKEND_INTERPRETER;
        pli_program *kernel = rig_compile(r, g);
        for (int i = 0; i < COUNT_OF(lengths); i++) {
            pli_tensor values = rig_noise(r, i, dtype, SHAPE(lengths[i], 3));
            for (int64_t j = 0; j < 3 * lengths[i]; j += 2) { /* the rest are ties */
                double wide = ldexp((double)random_bits(i, j), -(int)(j % 64));
                scalar_store(values.data, dtype, j,
                             scalar_cast((scalar){.real = wide}, PLI_F64, dtype));
            }
            r->program = definition;
            assert_ok(RUN(r, values));
            pli_tensor expected = rig_copy(r, r->outputs[0]);
            r->program = kernel;
            assert_ok(RUN(r, values));
            assert_true(same_tensors(r->outputs[0], expected));
        }
    }
}

enum { CLASSES = 5, DRAWS = 20000 };

static void assert_shares(const rig *r, const double *weights) {
    double counts[CLASSES] = {0}, total = 0;
    for (int i = 0; i < DRAWS; i++) counts[(int)number_at(r->outputs[0], i)]++;
    for (int i = 0; i < CLASSES; i++) total += weights[i];
    for (int i = 0; i < CLASSES; i++) {
        double p = weights[i] / total;
        if (fabs(counts[i] - p * DRAWS) > 4.5 * sqrt(DRAWS * p * (1 - p)))
            fail_msg("class %d came %g times, not about %g", i, counts[i], p * DRAWS);
    }
}

#define assert_drawn_as(r, ...) assert_shares(r, (const double[]){__VA_ARGS__})
#define LOGITS F32S(logf(2), -INFINITY, logf(4), logf(1), logf(3))

RIG_TEST(draws_follow_the_options_in_a_loop) {
    pli_value *logits = pli_input(g, "logits", "f32[classes]");
    pli_sample_options options = {.size = sizeof options};
    options.temperature = pli_input(g, "temperature", "f32");
    options.top_k = pli_input(g, "k", "i64");
    options.top_p = pli_input(g, "p", "f32");
    pli_value *key = pli_random_bits(pli_int(g, 7), pli_loop_begin(pli_int(g, DRAWS), NULL));
    pli_variable *draws = pli_collect(pli_sample(logits, key, &options));
    pli_loop_end(g);
    pli_output(g, "draws", pli_read(draws));
    rig_compile(r, g);
    assert_ok(RUN(r, LOGITS, F32(1), I64(0), F32(1)));
    assert_drawn_as(r, 2, 0, 4, 1, 3);
    assert_ok(RUN(r, LOGITS, F32(0.5F), I64(9), F32(1)));
    assert_drawn_as(r, 4, 0, 16, 1, 9);
    assert_ok(RUN(r, LOGITS, F32(1), I64(3), F32(1)));
    assert_drawn_as(r, 2, 0, 4, 0, 3);
    assert_ok(RUN(r, LOGITS, F32(1), I64(0), F32(0.75F)));
    assert_drawn_as(r, 2, 0, 4, 0, 3);
    assert_ok(RUN(r, LOGITS, F32(1), I64(3), F32(0.75F))); /* 7 of the 9 that top-k leaves */
    assert_drawn_as(r, 0, 0, 4, 0, 3);
    assert_ok(RUN(r, LOGITS, F32(1), I64(0), F32(0)));
    assert_drawn_as(r, 0, 0, 1, 0, 0);
    assert_ok(RUN(r, F32S(1, 2, 0, 2, 1), F32(0), I64(0), F32(1)));
    assert_drawn_as(r, 0, 1, 0, 0, 0);
    assert_ok(RUN(r, F32S(1, 2, 0, 2, 1), F32(1), I64(1), F32(1)));
    assert_drawn_as(r, 0, 1, 0, 1, 0);
    assert_refused(RUN(r, rig_counting(r, PLI_F32, SHAPE(0)), F32(1), I64(0), F32(1)), "classes");
}

RIG_TEST(one_key_gives_each_row_its_own_draw) {
    pli_value *logits = pli_cast(pli_input(g, "logits", "f32[5]"), PLI_BF16);
    pli_value *rows =
        pli_expand(logits, PLI_VALUES(pli_int(g, 4), pli_int(g, DRAWS / 4), pli_int(g, 5)));
    pli_output(g, "draws", pli_sample(rows, pli_int(g, 3), NULL));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1, -INFINITY, 0, 2, 0)));
    assert_drawn_as(r, M_E, 0, 1, M_E * M_E, 1);
}

RIG_TEST(a_row_with_a_key_draws_the_same_anywhere) {
    pli_value *keys = pli_input(g, "keys", "i64[rows]");
    pli_sample_options options = {sizeof options,
                                  .temperature = pli_input(g, "temperatures", "f32[rows]")};
    pli_value *logits =
        pli_full(pli_int(g, 0), PLI_F32, PLI_VALUES(pli_dim(keys, 0), pli_int(g, 1000)));
    pli_output(g, "draws", pli_sample(logits, keys, &options));
    rig_compile(r, g);
    assert_ok(RUN(r, I64S(5), F32S(1)));
    double alone = number_at(r->outputs[0], 0);
    assert_ok(RUN(r, I64S(6, 5, 5), F32S(1, 0, 1)));
    assert_true(alone > 0 && number_at(r->outputs[0], 0) != alone);
    assert_true(number_at(r->outputs[0], 1) == 0 && number_at(r->outputs[0], 2) == alone);

    assert_null(pli_sample(logits, logits, NULL));
    assert_error_has("one entry for each row");
}

/* Each setting cycles through its values at its own pace, so the rows have many combinations. */
static pli_value *cycle(pli_value *rows, int period, double step) {
    pli_graph *g = pli_graph_of(rows);
    pli_value *phase = pli_mod(pli_arange(pli_int(g, 0), rows), pli_int(g, period));
    return pli_mul(pli_cast(phase, PLI_F32), pli_float(g, step));
}

RIG_TEST(the_kernel_draws_what_the_definition_does) {
    enum { ROWS = 420, WIDTH = 9 };
    pli_value *logits = pli_transpose(pli_input(g, "x", "f32[classes,rows]"), 0, 1);
    pli_value *rows = pli_dim(logits, 0), *key = pli_int(g, 5);
    pli_sample_options options = {.size = sizeof options,
                                  .temperature = cycle(rows, 3, 2.5),
                                  .top_k = pli_cast(cycle(rows, 4, 3), PLI_I64),
                                  .top_p = cycle(rows, 5, 0.31),
                                  .min_p = cycle(rows, 2, 0.3),
                                  .typical_p = cycle(rows, 7, 0.23)};
    pli_output(g, "filtered", pli_sample(logits, key, &options));
    pli_output(g, "plain", pli_sample(logits, key, NULL));
    pli_output(g, "wide", pli_sample(pli_cast(logits, PLI_F64), key, &options));
    pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(WIDTH, ROWS)), expected[2];
    float *values = x.data;
    for (int i = 0; i < WIDTH * ROWS; i += 2) values[i] += 0.37F; /* the rest have many ties */
    for (int i = 0; i < WIDTH; i++) values[i * ROWS + 1] = values[i * ROWS + 10 + i] = -INFINITY;
    values[3 * ROWS + 2] = NAN;
    values[5 * ROWS + 4] = INFINITY;

    r->backend = PLI_BACKEND_REFERENCE;
    rig_compile(r, g);
    assert_ok(RUN(r, x));
    for (int i = 0; i < 2; i++) expected[i] = rig_copy(r, r->outputs[i]);
    r->backend = PLI_BACKEND_INTERPRETER;
    rig_compile(r, g);
    assert_ok(RUN(r, x));
    for (int i = 0; i < 3; i++) {
        assert_string_equal(rig_show(r, r->outputs[i]), rig_show(r, expected[i % 2]));
        assert_true(number_at(r->outputs[i], 1) == 0 && number_at(r->outputs[i], 2) == 3 &&
                    number_at(r->outputs[i], 4) == 5);
    }
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(1, 0))));
    assert_output(r, 0, "i64[0]");
}

RIG_TEST(the_host_draws_what_the_op_does) {
    enum { ROWS = 70, WIDTH = 600 };
    pli_value *logits = pli_input(g, "x", "f32[rows,classes]"), *key = pli_int(g, 5);
    pli_sample_options options = {sizeof options,     pli_float(g, 4),     pli_int(g, 400),
                                  pli_float(g, 0.75), pli_float(g, 0.125), pli_float(g, 0.5)};
    pli_output(g, "classes", pli_sample(logits, key, &options));
    pli_output(g, "draws", pli_random_uniform(key, pli_int(g, 0), PLI_VALUES(pli_dim(logits, 0))));
    rig_compile(r, g);
    pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(ROWS, WIDTH));
    assert_ok(RUN(r, x));
    const pli_sampling same = {sizeof same,   .temperature = 4, .top_k = 400,
                               .top_p = 0.75, .min_p = 0.125F,  .typical_p = 0.5};
    void *scratch = arena_alloc(&r->memory, 1, pli_row_scratch_bytes(WIDTH));
    for (int64_t row = 0; row < ROWS; row++) {
        int choice;
        assert_ok(pli_sample_row((float *)x.data + row * WIDTH, WIDTH, &same,
                                 number_at(r->outputs[1], row), scratch, &choice));
        assert_true(choice == number_at(r->outputs[0], row));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(ties_keep_their_order_and_nan_is_the_greatest),
        ON(INTERPRETER, the_kernel_sorts_every_dtype_as_the_definition_does),
        ON(NATIVE, draws_follow_the_options_in_a_loop),
        ON(NATIVE, one_key_gives_each_row_its_own_draw),
        ON_EACH_BACKEND(a_row_with_a_key_draws_the_same_anywhere),
        ON(INTERPRETER, the_kernel_draws_what_the_definition_does),
        ON(INTERPRETER, the_host_draws_what_the_op_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
