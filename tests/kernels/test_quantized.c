/* Products with quantised weights, in each format and with each set of integer instructions. */
#include "harness.h"

#include "kernels/integer_isa.h"
#include "kernels/kernels.h"
#include "runtime/store.h"
#include "support/quantized.h"

#include <math.h>

typedef struct {
    strided packed; /* [depth, columns] */
    array values;
} weights;

static weights random_weights(pli_quantization q, pli_compute compute, int64_t depth,
                              int64_t columns, int fill) {
    const int64_t shape[] = {depth, columns};
    store_random_weights(
        harness.store, "w", shape,
        (pli_weight_options){.quantization = q, .output_axis = 1, .compute = compute}, fill);
    const stored_tensor *stored = store_find(harness.store, "w");
    weights w = {{stored->data, PLI_F32, 2, {depth, columns}, .format = stored->format},
                 array_zeros(PLI_F32, 2, shape)};
    for (int64_t i = 0; i < w.values.count; i++)
        ((float *)w.values.data)[i] =
            quantized_weight(stored->data, stored->format, depth, i % columns, i / columns);
    return w;
}

static strided operand(array a) {
    return strided_matrix((matrix){a.data, a.dtype, a.shape[0], a.shape[1], a.shape[1], 1});
}

static array product_with(const integer_isa *integers, int threads, strided left, strided right) {
    static float *workspace;
    const int64_t floats = matmul_workspace_floats();
    if (!workspace) workspace = malloc((size_t)floats * sizeof(float) * (MOST_THREADS + 1));
    isa set = *isa_select();
    set.integers = &integers;
    cpu_context cpu = {&set, pool_new(threads), workspace, floats};
    array result = array_nans(PLI_F32, SHAPE(left.shape[0], right.shape[1]));
    matmul_into(&cpu, (matmul_problem){left, .right = right}, result.data, right.shape[1], false);
    pool_free(cpu.pool);
    return result;
}

/* Also checks that all the set's integer kernels that this CPU supports agree. */
static array product(int threads, strided left, strided right) {
    const integer_isa *best = integer_isa_of(isa_select());
    array result = product_with(best, threads, left, right);
    for (const integer_isa *const *other = isa_select()->integers;; other++) {
        if (*other != best && (!(*other)->supported || (*other)->supported()) &&
            !same_bits(product_with(*other, threads, left, right), result))
            fail_msg("%s and %s give other bits", (*other)->name, best->name);
        if (!(*other)->supported) return result;
    }
}

/* The documented rounding: each block of 32 goes to the nearest of 255 levels, scaled to its
 * largest magnitude. */
static const double *rounded_rows(array x) {
    double *values = (double *)array_doubles(&x);
    for (int64_t start = 0, depth = x.shape[1], end; start < x.count; start = end) {
        end = start + int_min(32, depth - start % depth);
        float largest = 0;
        for (int64_t i = start; i < end; i++) largest = fmaxf(largest, fabsf((float)values[i]));
        for (int64_t i = start; largest > 0 && i < end; i++)
            values[i] = (double)rintf((float)values[i] * (127 / largest)) * (largest / 127);
    }
    return values;
}

static void assert_product(array result, const double *x, array w, double tolerance) {
    const int64_t depth = w.shape[0], columns = w.shape[1];
    const float *right = w.data;
    for (int64_t i = 0; i < result.count; i++) {
        double sum = 0, magnitude = 0;
        for (int64_t k = 0; k < depth; k++) {
            double term = x[i / columns * depth + k] * right[k * columns + i % columns];
            sum += term;
            magnitude += fabs(term);
        }
        if (!array_is_near(&result, i, sum, tolerance * magnitude))
            fail_msg("element %d is %.9g, not %.9g", (int)i, array_get(&result, i), sum);
    }
}

static array some_rows(array x, int64_t first, int64_t count) {
    return array_of(x.dtype, array_at(&x, first * x.shape[1]), SHAPE(count, x.shape[1]));
}

static void check_rounded_product(pli_quantization q, int64_t rows, int64_t depth,
                                  int64_t columns) {
    weights w = random_weights(q, PLI_COMPUTE_AUTO, depth, columns, -1);
    array x = array_random(PLI_F32, SHAPE(rows, depth)), whole = product(1, operand(x), w.packed);
    assert_product(whole, rounded_rows(x), w.values, 1e-6);
    for (int64_t count = 1, threads = 2; count <= rows; count = 3 * count - 1, threads ^= 1) {
        array part = product((int)threads, operand(some_rows(x, rows - count, count)), w.packed);
        if (!array_is_part_of(&part, &whole, (rows - count) * columns))
            fail_msg("%s: %d rows have other bits alone", pli_quantization_name(q), (int)count);
    }
    arrays_free();
}

TEST(a_row_is_rounded_by_blocks_and_has_the_same_bits_among_any_others) {
    FOR_EACH_QUANTIZATION (q) {
        check_rounded_product(q, 19, 587, 45);
        check_rounded_product(q, 6, 1 + random_word() % 300, 1 + random_word() % 300);
    }
}

TEST(large_products_are_cut_into_blocks_and_passes) {
    check_rounded_product(PLI_QUANTIZATION_INT4, 541, 33, 70);
    check_rounded_product(PLI_QUANTIZATION_INT8, 1094, 5, 270); /* threads take rows of their own */
    check_rounded_product(PLI_QUANTIZATION_Q6_K, 5, 40, 4200);
    check_rounded_product(PLI_QUANTIZATION_Q4_K, 90, 11000, 3);
    check_rounded_product(PLI_QUANTIZATION_INT8, 4, 330000, 2);
}

TEST(the_largest_codes_overflow_no_sum) {
    enum { ROWS = 4, DEPTH = 64, COLUMNS = 32 };
    static const int fills[] = {0, 0x7f, 0x80, 0xff};
    FOR_EACH_QUANTIZATION (q)
        for (int i = 0; i < LENGTH_OF(fills); i++) {
            weights w = random_weights(q, PLI_COMPUTE_AUTO, DEPTH, COLUMNS, fills[i]);
            array x = array_zeros(PLI_F32, SHAPE(ROWS, DEPTH));
            for (int k = 0; k < ROWS * DEPTH; k++)
                ((float *)x.data)[k] = k < DEPTH || (k >= 2 * DEPTH && k % 4 < 2) ? 1 : -1;
            array whole = product(1, operand(x), w.packed);
            assert_product(whole, rounded_rows(x), w.values, 1e-5);
            for (int64_t row = 0; row < ROWS; row++) {
                array alone = product(1, operand(some_rows(x, row, 1)), w.packed);
                assert_true(array_is_part_of(&alone, &whole, row * COLUMNS));
            }
            arrays_free();
        }
}

TEST(a_left_operand_may_have_any_dtype_and_strides) {
    weights w = random_weights(PLI_QUANTIZATION_Q5_0, PLI_COMPUTE_AUTO, 300, 40, -1);
    for (pli_dtype dtype = PLI_F16; dtype <= PLI_F32; dtype++) {
        array x = array_random(dtype, SHAPE(7, 300));
        strided across = operand(array_permuted(x, PLI_LIST_OF(int, 1, 0)));
        array result = product(2, operand(x), w.packed);
        assert_product(result, rounded_rows(x), w.values, 1e-6);
        assert_true(same_bits(product(2, strided_transpose(&across), w.packed), result));
    }
}

TEST(a_value_that_is_not_finite_spoils_only_its_own_row) {
    enum { ROWS = 5, DEPTH = 70, COLUMNS = 37 };
    weights w = random_weights(PLI_QUANTIZATION_INT4, PLI_COMPUTE_AUTO, DEPTH, COLUMNS, -1);
    array x = array_random(PLI_F32, SHAPE(ROWS, DEPTH)), clean = product(1, operand(x), w.packed);
    float *values = x.data;
    values[DEPTH + 69] = NAN;
    values[2 * DEPTH + 3] = -INFINITY;
    for (int k = 0; k < DEPTH; k++) values[3 * DEPTH + k] = k < 32 ? 0 : 1e-42F;
    array result = product(1, operand(x), w.packed);
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        const int row = i / COLUMNS;
        const double found = array_get(&result, i);
        assert_true(row == 1 || row == 2 ? isnan(found)
                                         : found == (row == 3 ? 0 : array_get(&clean, i)));
    }
}

TEST(unrounded_products_have_the_bits_of_f32_weights_either_way_round) {
    static const int64_t counts[] = {1, 3, 5, 50};
    FOR_EACH_QUANTIZATION (q) {
        weights w = random_weights(q, PLI_COMPUTE_F32, 290, 70, -1);
        strided packed = w.packed, plain = operand(w.values);
        for (int i = 0; i < 2 * LENGTH_OF(counts); i++) {
            strided x = operand(array_random(PLI_F32, SHAPE(counts[i / 2], plain.shape[0])));
            assert_true(same_bits(product(2, x, packed), product(1, x, plain)));
            packed = strided_transpose(&packed);
            plain = strided_transpose(&plain);
        }
        arrays_free();
    }
}

/* A matrix unit rounds both operands to bf16, which loses up to 2^-8 each. */
TEST(transposed_weights_with_int8_activations_stay_accurate) {
    weights w = random_weights(PLI_QUANTIZATION_Q4_K, PLI_COMPUTE_AUTO, 70, 600, -1);
    for (pli_dtype dtype = PLI_F16; dtype <= PLI_F32; dtype++) {
        array x = array_random(dtype, SHAPE(18, 600));
        array result = product(2, operand(x), strided_transpose(&w.packed)),
              alone = product(1, operand(some_rows(x, 0, 1)), strided_transpose(&w.packed));
        assert_product(result, array_doubles(&x), array_permuted(w.values, PLI_LIST_OF(int, 1, 0)),
                       pli_has_matrix_unit() && dtype != PLI_F16 ? 0x1p-7 : 1e-6);
        assert_true(array_is_part_of(&alone, &result, 0));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_row_is_rounded_by_blocks_and_has_the_same_bits_among_any_others),
        cmocka_unit_test(large_products_are_cut_into_blocks_and_passes),
        cmocka_unit_test(the_largest_codes_overflow_no_sum),
        cmocka_unit_test(a_left_operand_may_have_any_dtype_and_strides),
        cmocka_unit_test(a_value_that_is_not_finite_spoils_only_its_own_row),
        cmocka_unit_test(unrounded_products_have_the_bits_of_f32_weights_either_way_round),
        cmocka_unit_test(transposed_weights_with_int8_activations_stay_accurate),
    };
    return run_under_each_isa(tests, LENGTH_OF(tests));
}
