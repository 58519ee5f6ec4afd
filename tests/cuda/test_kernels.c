/* Each variant of the CUDA kernels against the CPU's, from one compile, at sizes on both sides of
 * each threshold at which the host changes variant. */
#include "cuda/gpu.h"
#include "gradients/harness.h"
#include "pliant_math.h"
#include "pliant_nn.h"
#include "pliant_recurrent.h"
#include "support/quantized.h"

typedef struct {
    pli_graph *g;
    pli_program *programs[2];
    pli_runner *runners[2];
    pli_store *stores[2];
    int64_t compiles;
} device_pair;

enum { CPU, GPU };

static device_pair device_pair_new(void) {
    device_pair c = {.g = pli_graph_new()};
    for (int side = CPU; side <= GPU; side++) {
        c.stores[side] = pli_store_new();
        c.runners[side] = runner_with(1);
        assert_ok(pli_runner_attach(c.runners[side], c.stores[side]));
    }
    return c;
}

/* Frees the arguments. */
static void compare(device_pair *c, tensors arguments, double tolerance) {
    if (!c->programs[GPU]) {
        c->programs[CPU] = compile_for(c->g, PLI_BACKEND_INTERPRETER);
        c->programs[GPU] = compile_for(c->g, PLI_BACKEND_NATIVE);
        c->compiles = pli_compile_count();
    }
    tensors expected = run(c->runners[CPU], c->programs[CPU], arguments),
            found = run(c->runners[GPU], c->programs[GPU], arguments);
    assert_all_close(found, expected, tolerance);
    assert_int_equal(pli_compile_count(), c->compiles);
    tensors_free(arguments);
    tensors_free(expected);
    tensors_free(found);
}

static void device_pair_free(device_pair *c) {
    for (int side = CPU; side <= GPU; side++) {
        pli_program_free(c->programs[side]);
        pli_runner_free(c->runners[side]);
        pli_store_free(c->stores[side]);
    }
    pli_graph_free(c->g);
}

#define FOR_EACH_SIZES(sizes, ...)                       \
    static const int64_t all_sizes[][8] = {__VA_ARGS__}; \
    for (const int64_t *sizes = all_sizes[0]; sizes;     \
         sizes = sizes == all_sizes[COUNT_OF(all_sizes) - 1] ? NULL : sizes + 8)

#define OUTPUT(...) output_all(PLI_VALUES(__VA_ARGS__))

static void fill_indices(const pli_tensor *x, int64_t limit) {
    for (int64_t i = 0; i < pli_tensor_count(x); i++)
        set(x, i, (double)int_mod(random_bits(limit, i), limit));
}

/* ---- Generated nests ---- */

TEST(reductions_by_threads_warps_blocks_and_slices) {
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[n,m]"), *positive = pli_lt(pli_int(c.g, 0), x);
    OUTPUT(pli_sum(x, 0), pli_sum(x, 1), pli_sum(pli_mul(x, x), PLI_ALL_AXES), pli_sum(positive, 0),
           pli_amax(positive, 1), pli_argmax(x, 1), pli_softmax(x, 1), pli_softmax(x, 0),
           pli_layer_norm(x, NULL, NULL, 1e-5), pli_cumsum(x, 1), pli_cumsum(positive, 0));
    FOR_EACH_SIZES (sizes, {1, 1}, {3, 31}, {33, 130}, {140, 5}, {1, 33000}, {4200, 3}, {0, 2})
        compare(&c, arguments_for(c.g, sizes), 1e-5);
    device_pair_free(&c);
}

TEST(vectors_of_each_dtype) {
    device_pair c = device_pair_new();
    for (pli_dtype dtype = PLI_BOOL; dtype <= PLI_U64; dtype++) {
        pli_value *x = typed_input(c.g, PLI_F32, "[n,8]"), *row = typed_input(c.g, PLI_F32, "[12]");
        pli_value *stored = pli_cast(pli_floor(pli_mul(x, pli_int(c.g, 3))), dtype);
        pli_value *shifted = pli_narrow(row, 0, pli_int(c.g, dtype % 5), pli_int(c.g, 8));
        OUTPUT(stored, pli_add(pli_cast(stored, PLI_F32), shifted));
    }
    FOR_EACH_SIZES (sizes, {1}, {0}, {131}) compare(&c, arguments_for(c.g, sizes), 0);
    device_pair_free(&c);
}

TEST(integers_of_each_width_and_their_bits) {
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[n,m]"),
              *word = pli_cast(pli_bitcast(x, PLI_U32), PLI_U64);
    pli_value *bits = pli_threefry(word, pli_int(c.g, 1));
    for (pli_dtype dtype = PLI_I8; dtype <= PLI_U64; dtype++) {
        pli_value *a = pli_cast(bits, dtype), *count = pli_popcount(a);
        pli_value *shifted =
            pli_xor(pli_shift_right_arithmetic(a, count), pli_shift_left(a, pli_clz(a)));
        pli_value *mixed =
            pli_add(pli_floor_div(shifted, count), pli_shift_right_logical(a, count));
        OUTPUT(
            pli_cast(pli_add(pli_cummin(mixed, 1), pli_unsqueeze(pli_amax(mixed, 1), 1)), PLI_I16),
            pli_cast(pli_reduce_xor(mixed, 1), PLI_I16));
    }
    FOR_EACH_SIZES (sizes, {1, 1}, {2, 70}) compare(&c, arguments_for(c.g, sizes), 0);
    device_pair_free(&c);
}

TEST(special_functions_and_running_reductions) {
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[n,m]"), *count;
    OUTPUT(pli_atan2(pli_erfc(x), pli_cbrt(x)), pli_lgamma(pli_abs(x)),
           pli_logaddexp(x, pli_neg(x)), pli_cumprod(x, 0), pli_cummax(x, 1),
           pli_logcumsumexp(x, 1));
    OUTPUT(pli_nonzero(pli_gt(x, pli_int(c.g, 0)), &count));
    OUTPUT(count);
    FOR_EACH_SIZES (sizes, {1, 1}, {3, 70}) compare(&c, arguments_for(c.g, sizes), 1e-5);
    device_pair_free(&c);
}

/* The sums are of reals, so their bits show their order. */
TEST(scatters_keep_their_order) {
    device_pair c = device_pair_new();
    pli_value *indices = typed_input(c.g, PLI_I64, "[n]"), *x = typed_input(c.g, PLI_F32, "[m,w]"),
              *rows = typed_input(c.g, PLI_F32, "[n,w]"),
              *each = typed_input(c.g, PLI_I32, "[n,w]");
    pli_value *across = pli_transpose(x, 0, 1), *columns = pli_transpose(rows, 0, 1);
    OUTPUT(pli_index_copy(x, 0, indices, rows), pli_index_add(x, 0, indices, rows),
           pli_index_add(across, 1, indices, columns), pli_scatter_add(x, 0, each, rows),
           pli_scatter(x, 0, each, rows),
           pli_scatter_max_nd(x, PLI_VALUES(each, pli_int(c.g, 0)), rows));
    FOR_EACH_SIZES (sizes, {1, 1, 1}, {0, 2, 3}, {70, 9, 33}, {300, 2, 2}) {
        tensors arguments = arguments_for(c.g, sizes);
        fill_indices(&arguments.items[0], sizes[1]);
        fill_indices(&arguments.items[3], sizes[1]);
        compare(&c, arguments, 0);
    }
    device_pair_free(&c);
}

TEST(sorts_are_stable) {
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[n,m]");
    pli_value *coarse = pli_round(pli_mul(x, pli_int(c.g, 2)));
    OUTPUT(pli_argsort(pli_sqrt(x), 1, false),
           pli_argsort(pli_mul(coarse, pli_int(c.g, 0)), 1, true));
    for (pli_dtype dtype = PLI_BOOL; dtype <= PLI_U64; dtype++)
        OUTPUT(pli_argsort(pli_cast(coarse, dtype), dtype % 2, dtype > PLI_I64));
    FOR_EACH_SIZES (sizes, {1, 1}, {2, 0}, {3, 64}, {2, 301})
        compare(&c, arguments_for(c.g, sizes), 0);
    device_pair_free(&c);
}

TEST(an_op_with_no_kernel_here_runs_as_its_definition) {
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[n,m]");
    OUTPUT(pli_top_k(x, 1, pli_min(pli_dim(x, 1), pli_int(c.g, 5)), true));
    pli_value *logits = typed_input(c.g, PLI_F32, "[n,9]"), *share = pli_float(c.g, 0.8);
    pli_sample_options options = {sizeof options, .top_p = share, .typical_p = share};
    OUTPUT(pli_sample(logits, pli_int(c.g, 3), &options));
    FOR_EACH_SIZES (sizes, {2, 0}, {3, 64}) compare(&c, arguments_for(c.g, sizes), 0);
    device_pair_free(&c);
}

/* ---- Matmul ---- */

static pli_value *wide_product(pli_value *a, pli_value *b) {
    return pli_matmul(pli_cast(a, PLI_F32), pli_cast(b, PLI_F32));
}

TEST(products_in_each_dtype_and_layout) {
    static const pli_dtype pairs[][2] = {{PLI_F32, PLI_F32},   {PLI_F32, PLI_BF16},
                                         {PLI_BF16, PLI_BF16}, {PLI_F16, PLI_F16},
                                         {PLI_F32, PLI_F16},   {PLI_BF16, PLI_F32}};
    device_pair c = device_pair_new();
    for (int i = 0; i < COUNT_OF(pairs); i++) {
        pli_value *a = typed_input(c.g, pairs[i][0], "[m,k]"),
                  *b = typed_input(c.g, pairs[i][1], "[k,n]");
        pli_value *flipped = pli_transpose(typed_input(c.g, pairs[i][1], "[n,k]"), 0, 1);
        OUTPUT(wide_product(a, b), wide_product(a, flipped));
        if (i < 2) OUTPUT(wide_product(pli_transpose(typed_input(c.g, PLI_F32, "[k,m]"), 0, 1), b));
    }
    FOR_EACH_SIZES (sizes, {1, 1, 1}, {0, 8, 8}, {3, 0, 5}, {2, 8, 0}, {1, 1064, 8}, {4, 520, 24},
                    {5, 33, 17}, {17, 40, 24}, {24, 7, 1}, {19, 1, 9})
        compare(&c, arguments_for(c.g, sizes), 5e-6);
    device_pair_free(&c);
}

TEST(batches_views_and_epilogues) {
    device_pair c = device_pair_new();
    pli_value *a = typed_input(c.g, PLI_F32, "[b,2,m,k]"),
              *b = typed_input(c.g, PLI_F32, "[b,2,k,n]"),
              *one = typed_input(c.g, PLI_BF16, "[b,1,k,n]"),
              *x = typed_input(c.g, PLI_F32, "[m,k]"), *w = typed_input(c.g, PLI_BF16, "[8,k]"),
              *y = typed_input(c.g, PLI_F32, "[m,8]");
    OUTPUT(pli_matmul(a, b), pli_matmul(a, one), pli_matmul(x, b),
           pli_matmul(pli_transpose(a, 0, 1), pli_transpose(b, 0, 1)),
           pli_matmul(pli_slice(a, 2, NULL, NULL, -1), pli_slice(b, 3, pli_int(c.g, 1), NULL, 2)),
           pli_add(y, pli_silu(pli_linear(x, w, NULL))),
           pli_mul(pli_softmax(y, 1), pli_linear(pli_neg(x), w, NULL)));
    FOR_EACH_SIZES (sizes, {3, 1, 8, 8}, {2, 18, 16, 8}, {1, 17, 5, 3}, {0, 2, 8, 8})
        compare(&c, arguments_for(c.g, sizes), 5e-6);
    device_pair_free(&c);
}

TEST(stored_weights_in_int8_and_in_panels) {
    static const char *const names[] = {"int8", "int8 across", "plain"};
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[m,70]"), *ids = typed_input(c.g, PLI_I64, "[m]");
    float values[70 * 70];
    for (int i = 0; i < COUNT_OF(values); i++) values[i] = (float)arbitrary(0, i);
    pli_tensor weight = {values, PLI_F32, 2, SIZES(70, 70), NULL};
    for (int i = 0; i < COUNT_OF(names); i++) {
        pli_value *w = pli_state(c.g, names[i], "f32[70,70]");
        OUTPUT(i == 1 ? pli_matmul(x, w) : pli_linear(x, w, NULL), pli_gather(w, 0, ids));
        for (int side = CPU; side <= GPU; side++)
            assert_ok(i < 2 ? pli_store_set_int8(c.stores[side], names[i], &weight, i)
                            : pli_store_set(c.stores[side], names[i], &weight, PLI_NO_DTYPE));
    }
    for (int round = 0; round < 2; round++) {
        FOR_EACH_SIZES (sizes, {1}, {6}, {20}) {
            tensors arguments = arguments_for(c.g, sizes);
            fill_indices(&arguments.items[1], 70);
            compare(&c, arguments, 5e-6);
        }
        for (int side = CPU; side <= GPU; side++) { /* each device takes the other's tensors */
            pli_runner_detach(c.runners[side], c.stores[side ^ round]);
            assert_ok(pli_runner_attach(c.runners[side], c.stores[side ^ !round]));
        }
        assert_true(pli_store_bytes(c.stores[GPU]) < 2 * (int64_t)sizeof values + 20000);
    }
    device_pair_free(&c);
}

TEST(each_quantised_format_is_read_as_it_is_packed) {
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[m,290]"), *ids = typed_input(c.g, PLI_I64, "[m]"),
              *w = pli_state(c.g, "w", "f32[37,290]"), *y = pli_linear(x, w, NULL), *gradient;
    pli_value *loss =
        pli_linear_cross_entropy(pli_mul(x, pli_float(c.g, 0.01)), w, NULL, ids, NULL);
    assert_ok(pli_gradients(loss, 1, &x, &gradient));
    OUTPUT(y, pli_matmul(y, w), loss, gradient,
           pli_gather(pli_state(c.g, "table", "f32[37,290]"), 0, ids));
    FOR_EACH_QUANTIZATION (q) {
        pli_weight_options options = {.quantization = q, .compute = PLI_COMPUTE_F32};
        for (int i = 0; i < 4; i++)
            store_random_weights(c.stores[i % 2], i / 2 ? "w" : "table", SIZES(37, 290), options,
                                 -1);
        int64_t bytes = pli_store_bytes(c.stores[GPU]);
        tensors arguments = arguments_for(c.g, SIZES(2));
        fill_indices(&arguments.items[1], 37);
        compare(&c, arguments, 2e-5);
        assert_int_equal(pli_store_bytes(c.stores[GPU]), bytes);
    }
    device_pair_free(&c);
}

TEST(experts_run_as_their_definitions) {
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[m,40]"), *k = pli_int(c.g, 2), *order, *offsets,
              *inverse, *operands[] = {x, pli_state(c.g, "w", "f32[35,40]")}, *gradients[2];
    pli_value *chosen = pli_top_k(typed_input(c.g, PLI_F32, "[m,5]"), 1, k, true);
    assert_ok(pli_group_by(chosen, pli_int(c.g, 5), &order, &offsets, &inverse));
    pli_value *sorted = pli_gather(x, 0, pli_floor_div(order, k)),
              *y = pli_gather(pli_grouped_matmul(sorted, operands[1], offsets), 0, inverse);
    assert_ok(pli_vjp(1, &y, &y, COUNT_OF(operands), operands, gradients));
    OUTPUT(offsets, y, gradients[0], gradients[1]);
    pli_weight_options q4_k = {.quantization = PLI_QUANTIZATION_Q4_K, .compute = PLI_COMPUTE_F32};
    for (int side = CPU; side <= GPU; side++)
        store_random_weights(c.stores[side], "w", SIZES(35, 40), q4_k, -1);
    const int64_t bytes = pli_store_bytes(c.stores[GPU]);
    FOR_EACH_SIZES (sizes, {0}, {1}, {6}) compare(&c, arguments_for(c.g, sizes), 2e-5);
    assert_int_equal(pli_store_bytes(c.stores[GPU]), bytes);
    device_pair_free(&c);
}

/* ---- Attention. tests/gradients/test_attention_kernels.c has the forms without pages. ---- */

enum { PAGES, PAGE, WIDTH, HEAD, TOKENS, ROWS };

/* A row uses all but the last one or two of its slots, and the very last holds NaN. Each row has
 * one token, except the last row, which has the rest. */
static void fill_rows(const pli_tensor *x, const int64_t *sizes) {
    int64_t keys = sizes[WIDTH] * sizes[PAGE];
    for (int64_t i = 0; i < sizes[ROWS] * sizes[WIDTH]; i++)
        set(&x[2], i, (double)(sizes[PAGES] - 1 - i));
    for (int64_t row = 0; row < sizes[ROWS]; row++) {
        set(&x[4], row + 1, (double)(row + 1 < sizes[ROWS] ? row + 1 : sizes[TOKENS]));
        set(&x[5], row, (double)(keys - 1 - row % 2));
        int64_t page = (int64_t)get(&x[2], (row + 1) * sizes[WIDTH] - 1), slot = sizes[PAGE] - 1;
        for (int64_t i = 0; i < 2 * sizes[HEAD]; i++) {
            set(&x[0], (page * 2 * sizes[HEAD] + i) * sizes[PAGE] + slot, NAN);
            set(&x[1],
                ((page * 2 + i / sizes[HEAD]) * sizes[PAGE] + slot) * sizes[HEAD] + i % sizes[HEAD],
                NAN);
        }
    }
}

TEST(attention_through_pages) {
    device_pair c = device_pair_new();
    const char *const symbols[] = {"pages", "page", "width", "d", "n", "r"};
    for (int i = 0; i < COUNT_OF(symbols); i++) pli_symbol(c.g, symbols[i], 1, 1000, 1);
    pli_value *k =
        pli_permute(typed_input(c.g, PLI_BF16, "[pages,2,d,page]"), PLI_AXES(0, 3, 1, 2));
    pli_value *v = pli_permute(typed_input(c.g, PLI_F16, "[pages,2,page,d]"), PLI_AXES(0, 2, 1, 3));
    pli_attention_options options = {.size = sizeof options, .causal = true};
    options.page_table = typed_input(c.g, PLI_I64, "[r,width]");
    pli_value *q = typed_input(c.g, PLI_F32, "[n,6,d]");
    options.query_offsets = typed_input(c.g, PLI_I64, "[r+1]");
    options.key_lengths = typed_input(c.g, PLI_I64, "[r]");
    OUTPUT(pli_attention(q, k, v, &options));
    options.window = pli_int(c.g, 37);
    OUTPUT(pli_attention(q, k, v, &options));
    options.causal = false;
    options.soft_cap = pli_float(c.g, 0.5);
    options.position_bias = typed_input(c.g, PLI_F32, "[6,9]");
    OUTPUT(pli_attention(q, k, v, &options));
    FOR_EACH_SIZES (sizes, {34, 32, 34, 8, 1, 1}, {7, 32, 2, 64, 16, 3}, {12, 7, 6, 5, 45, 2},
                    {3, 8, 3, 136, 2, 1}, {70, 2, 1, 8, 70, 70}) {
        tensors arguments = arguments_for(c.g, sizes);
        fill_rows(arguments.items, sizes);
        compare(&c, arguments, 1e-5);
    }
    device_pair_free(&c);
}

TEST(a_recurrent_layer_with_a_pool_of_states) {
    device_pair c = device_pair_new();
    pli_value *x = typed_input(c.g, PLI_F32, "[n,6]"), *zero = pli_int(c.g, 0), *history, *pool;
    pli_value *offsets = typed_input(c.g, PLI_I64, "[3]"),
              *taps = typed_input(c.g, PLI_F32, "[6,2]");
    pli_value *mixed = pli_causal_conv(x, taps, offsets, NULL, &history),
              *heads =
                  pli_unflatten(pli_tanh(mixed), 1, PLI_VALUES(pli_int(c.g, 2), pli_int(c.g, 3)));
    pli_linear_attention_options options = {sizeof options, .log_decay = pli_float(c.g, -0.5),
                                            .beta = pli_float(c.g, 0.25), .offsets = offsets};
    output_gradients(total(pli_linear_attention(heads, heads, heads, &options, NULL)), 1, &x);
    options.states = typed_input(c.g, PLI_F32, "[3,2,3,3]");
    options.read_slots = pli_arange(pli_int(c.g, -1), pli_int(c.g, 1));
    options.write_slots = pli_sub(pli_int(c.g, 2), pli_arange(zero, pli_int(c.g, 2)));
    pli_value *y = pli_linear_attention(heads, heads, heads, &options, &pool);
    OUTPUT(y, pool, history);
    FOR_EACH_SIZES (sizes, {0}, {1}, {5}) {
        tensors arguments = arguments_for(c.g, sizes);
        for (int i = 0; i < 3; i++) set(&arguments.items[1], i, floor((double)sizes[0] * i / 2));
        compare(&c, arguments, 1e-5);
    }
    device_pair_free(&c);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reductions_by_threads_warps_blocks_and_slices),
        cmocka_unit_test(vectors_of_each_dtype),
        cmocka_unit_test(integers_of_each_width_and_their_bits),
        cmocka_unit_test(special_functions_and_running_reductions),
        cmocka_unit_test(scatters_keep_their_order),
        cmocka_unit_test(sorts_are_stable),
        cmocka_unit_test(an_op_with_no_kernel_here_runs_as_its_definition),
        cmocka_unit_test(products_in_each_dtype_and_layout),
        cmocka_unit_test(batches_views_and_epilogues),
        cmocka_unit_test(stored_weights_in_int8_and_in_panels),
        cmocka_unit_test(each_quantised_format_is_read_as_it_is_packed),
        cmocka_unit_test(experts_run_as_their_definitions),
        cmocka_unit_test(a_recurrent_layer_with_a_pool_of_states),
        cmocka_unit_test(attention_through_pages)};
    return RUN_ON_GPU(tests, argc, argv);
}
