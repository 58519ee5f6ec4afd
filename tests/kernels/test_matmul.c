/* Matmul against plain loops in double, and its promise of one summation order. */
#include "harness.h"

#include "pliant_nn.h"

static const pli_dtype dtypes[] = {PLI_F32, PLI_BF16, PLI_F16};

typedef struct {
    int64_t rows, depth, columns;
} sizes;

/* These sizes all end in partial tiles. Together they take every path, from one row to several
 * blocks. */
static const sizes assorted[] = {{1, 1, 1},     {1, 300, 97},  {5, 33, 32},  {0, 7, 40},
                                 {3, 0, 40},    {3, 40, 0},    {2, 17, 1},   {61, 35, 70},
                                 {13, 257, 65}, {200, 18, 33}, {7, 20, 420}, {50, 1540, 3}};

/* ---- The expected values ---- */

typedef struct {
    const double *left, *right; /* each of the right matrices is transposed */
    sizes size;
} product;

static product product_of(const array *a, const array *b) {
    const sizes size = {a->shape[a->rank - 2], a->shape[a->rank - 1], b->shape[b->rank - 1]};
    double *right = array_zeros(PLI_F64, SHAPE(b->count)).data;
    for (int64_t start = 0, i = 0; start < b->count; start = i)
        for (int64_t k = 0; k < size.depth; k++)
            for (int64_t column = 0; column < size.columns; column++)
                right[start + column * size.depth + k] = array_get(b, i++);
    return (product){array_doubles(a), right, size};
}

/* `error` receives a bound on the rounding in f32, which is far less than any one term. */
static double product_entry(const product *p, int64_t row, int64_t column, double *error) {
    double sum = 0, magnitude = 0;
#pragma omp simd reduction(+ : sum, magnitude)
    for (int64_t k = 0; k < p->size.depth; k++) {
        double term = p->left[row * p->size.depth + k] * p->right[column * p->size.depth + k];
        sum += term;
        magnitude += fabs(term);
    }
    *error = 5e-7 * magnitude;
    return sum;
}

static void assert_product_at(const array *result, int64_t start, const product *p) {
    for (int64_t i = 0; i < p->size.rows * p->size.columns; i++) {
        double error, expected = product_entry(p, i / p->size.columns, i % p->size.columns, &error);
        if (!array_is_near(result, start + i, expected, error))
            fail_msg("%d x %d x %d: element %d is %.9g, not %.9g", (int)p->size.rows,
                     (int)p->size.depth, (int)p->size.columns, (int)(start + i),
                     array_get(result, start + i), expected);
    }
}

static void assert_product(array result, array a, array b) {
    assert_int_equal(result.dtype, a.dtype == b.dtype ? a.dtype : PLI_F32);
    assert_int_equal(result.rank, 2);
    assert_int_equal(result.shape[0], a.shape[0]);
    assert_int_equal(result.shape[1], b.shape[1]);
    product p = product_of(&a, &b);
    assert_product_at(&result, 0, &p);
}

/* ---- Sizes and dtypes ---- */

static pli_program *compile_plain(pli_dtype left, pli_dtype right) {
    pli_graph *g = pli_graph_new();
    pli_value *a = declare(pli_input, g, "a", left, "[m, k]");
    return compile_kernel(g, pli_matmul(a, declare(pli_input, g, "b", right, "[k, n]")));
}

static void check_sizes(const pli_program *program, pli_dtype left, pli_dtype right, sizes size) {
    array a = array_random(left, SHAPE(size.rows, size.depth)),
          b = array_random(right, SHAPE(size.depth, size.columns));
    assert_product(run(program, ARRAYS(a, b)), a, b);
    arrays_free();
}

TEST(one_program_serves_every_size) {
    static const int64_t edges[] = {33,  0,   1,   2,   5,   6,   7,   11,  12,  13,
                                    15,  16,  17,  24,  25,  31,  32,  48,  49,  64,
                                    191, 192, 193, 255, 256, 257, 383, 384, 385, 513};
    pli_program *program = compile_plain(PLI_F32, PLI_F32);
    for (int i = 0; i < 27; i++)
        check_sizes(program, PLI_F32, PLI_F32, (sizes){i % 3, i / 3 % 3, i / 9});
    for (int i = 0; i < LENGTH_OF(edges); i++) {
        check_sizes(program, PLI_F32, PLI_F32, (sizes){edges[i], 19, 45});
        check_sizes(program, PLI_F32, PLI_F32, (sizes){14, edges[i], 45});
        check_sizes(program, PLI_F32, PLI_F32, (sizes){14, 19, edges[i]});
        check_sizes(program, PLI_F32, PLI_F32, (sizes){1, edges[i], edges[i]});
    }
    check_sizes(program, PLI_F32, PLI_F32, (sizes){193, 257, 385});
    check_sizes(program, PLI_F32, PLI_F32, (sizes){192, 1100, 35});
    check_sizes(program, PLI_F32, PLI_F32, (sizes){1700, 3, 530});
    check_sizes(program, PLI_F32, PLI_F32, (sizes){775, 1540, 33});
    check_sizes(program, PLI_F32, PLI_F32, (sizes){50, 1536, 256});
    check_sizes(program, PLI_F32, PLI_F32, (sizes){12, 8300, 33});
}

TEST(each_side_takes_each_dtype) {
    for (int pair = 0; pair < 9; pair++) {
        pli_dtype left = dtypes[pair / 3], right = dtypes[pair % 3];
        pli_program *program = compile_plain(left, right);
        for (int i = 0; i < LENGTH_OF(assorted); i++)
            check_sizes(program, left, right, assorted[i]);
    }
}

TEST(a_row_has_the_same_bits_among_any_number_of_rows) {
    enum { ROWS = 200, DEPTH = 530, COLUMNS = 70 };
    static const int64_t counts[] = {1,  2,  3,  4,  5,  6,  7,  8,  9,
                                     10, 11, 12, 13, 24, 25, 48, 49, 193};
    for (int d = 0; d < LENGTH_OF(dtypes); d++) {
        pli_program *program = compile_plain(PLI_F32, dtypes[d]);
        array a = array_random(PLI_F32, SHAPE(ROWS, DEPTH)),
              b = array_random(dtypes[d], SHAPE(DEPTH, COLUMNS));
        array whole = run(program, ARRAYS(a, b));
        assert_product(whole, a, b);
        for (int i = 0; i < LENGTH_OF(counts); i++) {
            int64_t first = ROWS - counts[i];
            array some = array_of(PLI_F32, array_at(&a, first * DEPTH), SHAPE(counts[i], DEPTH));
            array part = run(program, ARRAYS(some, b));
            if (!array_is_part_of(&part, &whole, first * COLUMNS))
                fail_msg("%d rows have other bits alone", (int)counts[i]);
        }
        arrays_free();
    }
}

TEST(a_nan_reaches_only_its_own_row_and_column) {
    enum { ROWS = 14, DEPTH = 21, COLUMNS = 37, BAD_ROW = 12, BAD_COLUMN = 33 };
    pli_program *program = compile_plain(PLI_F32, PLI_F32);
    array a = array_random(PLI_F32, SHAPE(ROWS, DEPTH)),
          b = array_random(PLI_F32, SHAPE(DEPTH, COLUMNS));
    array clean = run(program, ARRAYS(a, b));
    ((float *)a.data)[BAD_ROW * DEPTH + DEPTH - 1] = NAN;
    ((float *)b.data)[BAD_COLUMN] = NAN;
    array result = run(program, ARRAYS(a, b));
    for (int i = 0; i < ROWS * COLUMNS; i++)
        assert_true(i / COLUMNS == BAD_ROW || i % COLUMNS == BAD_COLUMN
                        ? isnan(array_get(&result, i))
                        : array_get(&result, i) == array_get(&clean, i));
}

/* ---- Views ---- */

typedef enum { PLAIN, TRANSPOSED, INSET, EVERY_OTHER, REVERSED, LAYOUTS } layout;

/* The inverse of `viewed`. The elements that the view skips are NaN. */
static array laid_out(array a, layout how) {
    if (how == TRANSPOSED) return array_permuted(a, PLI_AXES(1, 0));
    int64_t stride = how == EVERY_OTHER ? 2 : 1, margin = how == INSET ? 3 : 0,
            columns = a.shape[1];
    array stored =
        array_nans(a.dtype, SHAPE(a.shape[0] * stride + margin, columns * stride + margin));
    for (int64_t i = 0; i < a.count; i++) {
        int64_t index =
            (i / columns * stride + margin) * stored.shape[1] + i % columns * stride + margin;
        array_copy(&stored, how == REVERSED ? a.count - 1 - i : index, &a, i, 1);
    }
    return stored;
}

static pli_value *viewed(pli_value *x, layout how) {
    if (how == TRANSPOSED) return pli_transpose(x, 0, 1);
    pli_value *start = how == INSET ? pli_int(pli_graph_of(x), 3) : NULL;
    int64_t stride = how == EVERY_OTHER ? 2 : how == REVERSED ? -1 : 1;
    return pli_slice(pli_slice(x, 0, start, NULL, stride), 1, start, NULL, stride);
}

static void check_layouts(const pli_program *plain, pli_dtype left, layout left_layout,
                          pli_dtype right, layout right_layout) {
    pli_graph *g = pli_graph_new();
    pli_value *x = viewed(declare(pli_input, g, "a", left, "[p, q]"), left_layout);
    pli_value *y = viewed(declare(pli_input, g, "b", right, "[r, s]"), right_layout);
    pli_program *program = compile_kernel(g, pli_matmul(x, y));
    for (int i = 0; i < LENGTH_OF(assorted); i++) {
        array a = array_random(left, SHAPE(assorted[i].rows, assorted[i].depth)),
              b = array_random(right, SHAPE(assorted[i].depth, assorted[i].columns));
        array result = run(program, ARRAYS(laid_out(a, left_layout), laid_out(b, right_layout)));
        assert_product(result, a, b);
        assert_true(same_bits(result, run(plain, ARRAYS(a, b))));
        arrays_free();
    }
}

TEST(views_of_either_operand_give_the_same_bits) {
    for (int d = 0; d < LENGTH_OF(dtypes); d++) {
        pli_dtype left = dtypes[d], right = dtypes[(d + 1) % 3]; /* different, for an f32 result */
        pli_program *plain = compile_plain(left, right);
        for (layout how = PLAIN; how < LAYOUTS; how++)
            check_layouts(plain, left, how, right, (how + 1 + d) % LAYOUTS);
    }
}

TEST(operands_may_repeat_one_row_or_one_column) {
    pli_graph *g = pli_graph_new();
    pli_value *row = pli_input(g, "row", "f32[1, k]"),
              *column = pli_input(g, "column", "bf16[k, 1]");
    pli_value *m = pli_size(g, "m", 0, 1000), *n = pli_size(g, "n", 0, 1000), *k = pli_dim(row, 1);
    pli_program *program = compile_kernel(
        g, pli_matmul(pli_expand(row, PLI_VALUES(m, k)), pli_expand(column, PLI_VALUES(k, n))));
    for (int i = 0; i < LENGTH_OF(assorted); i++) {
        sizes size = assorted[i];
        array a = array_random(PLI_F32, SHAPE(1, size.depth)),
              b = array_random(PLI_BF16, SHAPE(size.depth, 1));
        array result =
            run(program, ARRAYS(a, b, integer_scalar(size.rows), integer_scalar(size.columns)));
        assert_int_equal(result.count, size.rows * size.columns);
        product p = product_of(&a, &b);
        for (int64_t j = 0; j < result.count; j++) assert_product_at(&result, j, &p);
    }
}

/* ---- Batches ---- */

TEST(batch_axes_broadcast) {
    static const int64_t batches[][2] = {{2, 3}, {1, 1}, {0, 2}, {3, 0}};
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "a", "f32[p, 1, m, k]"), *y = pli_input(g, "b", "f16[k, q, n]");
    pli_program *program = compile_kernel(g, pli_matmul(x, pli_transpose(y, 0, 1)));
    for (int i = 0; i < LENGTH_OF(assorted) * LENGTH_OF(batches); i++) {
        sizes size = assorted[i / LENGTH_OF(batches)];
        int64_t outer = batches[i % LENGTH_OF(batches)][0],
                inner = batches[i % LENGTH_OF(batches)][1];
        array a = array_random(PLI_F32, SHAPE(outer, 1, size.rows, size.depth)),
              b = array_random(PLI_F16, SHAPE(inner, size.depth, size.columns));
        array result = run(program, ARRAYS(a, array_permuted(b, PLI_AXES(1, 0, 2))));
        assert_int_equal(result.count, outer * inner * size.rows * size.columns);
        product all = product_of(&a, &b);
        for (int64_t batch = 0; batch < outer * inner; batch++) {
            product p = {all.left + batch / inner * size.rows * size.depth,
                         all.right + batch % inner * size.depth * size.columns, size};
            assert_product_at(&result, batch * size.rows * size.columns, &p);
        }
        arrays_free();
    }
}

TEST(a_batch_times_one_matrix_has_the_bits_of_its_rows) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_transpose(pli_input(g, "a", "f32[m, p, k]"), 0, 1);
    pli_program *program = compile_kernel(g, pli_matmul(x, pli_input(g, "b", "bf16[k, n]")));
    pli_program *plain = compile_plain(PLI_F32, PLI_BF16);
    for (int i = 0; i < LENGTH_OF(assorted); i++) {
        sizes size = assorted[i];
        array a = array_random(PLI_F32, SHAPE(3, size.rows, size.depth)),
              b = array_random(PLI_BF16, SHAPE(size.depth, size.columns));
        array tall = array_reshaped(a, SHAPE(3 * size.rows, size.depth));
        assert_true(same_bits(run(program, ARRAYS(array_permuted(a, PLI_AXES(1, 0, 2)), b)),
                              run(plain, ARRAYS(tall, b))));
        arrays_free();
    }
}

/* ---- Weights in a store ---- */

static pli_program *compile_with_weight(pli_dtype dtype, const char *shape, layout how) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[m, k]");
    return compile_kernel(g, pli_matmul(x, viewed(declare(pli_state, g, "w", dtype, shape), how)));
}

static void store_weight(const array *weight, bool borrowed) {
    pli_tensor tensor = array_tensor(weight);
    assert_ok(borrowed ? pli_store_borrow(harness.store, "w", &tensor)
                       : pli_store_set(harness.store, "w", &tensor, PLI_NO_DTYPE));
}

static void assert_weight_is(array expected) {
    pli_tensor copy;
    assert_ok(pli_store_get(harness.store, "w", &copy));
    assert_true(same_bits(array_of(copy.dtype, copy.data, copy.rank, copy.shape), expected));
    pli_tensor_free(&copy);
}

static void check_stored_weight(const pli_program *plain, array weight, layout how) {
    static const int64_t row_counts[] = {1, 0, 2, 3, 4, 7, 13, 61};
    array stored = laid_out(weight, how);
    char shape[64];
    snprintf(shape, sizeof shape, "[%d, %d]", (int)stored.shape[0], (int)stored.shape[1]);
    pli_program *program = compile_with_weight(weight.dtype, shape, how);
    for (int borrowed = 0; borrowed < 2; borrowed++) {
        store_weight(&stored, borrowed);
        for (int i = 0; i < LENGTH_OF(row_counts); i++) {
            array x = array_random(PLI_F32, SHAPE(row_counts[i], weight.shape[0]));
            assert_true(same_bits(run(program, ARRAYS(x)), run(plain, ARRAYS(x, weight))));
        }
        assert_weight_is(laid_out(weight, how));
    }
}

TEST(owned_and_borrowed_weights_give_the_bits_of_an_input) {
    static const int64_t shapes[][2] = {{300, 230}, {33, 417}, {157, 261}};
    for (int d = 0; d < LENGTH_OF(dtypes); d++) {
        pli_program *plain = compile_plain(PLI_F32, dtypes[d]);
        array weight = array_random(dtypes[d], 2, shapes[d]);
        check_stored_weight(plain, weight, PLAIN);
        check_stored_weight(plain, weight, TRANSPOSED);
        check_stored_weight(plain, weight, INSET + d);
        check_stored_weight(plain, array_random(dtypes[d], SHAPE(40, 31 + d)), d % 2);
        arrays_free();
    }
}

/* As the rows grow, a matrix unit streams the panels, reads them in place, packs them, and then
 * gives each thread rows of its own. */
TEST(a_row_of_bf16_has_the_same_bits_however_a_stored_weight_is_read) {
    enum { ROWS = 390, DEPTH = 550, COLUMNS = 135 };
    static const int64_t counts[] = {1, 7, 16, 17, 43, 129};
    const array x = array_random(PLI_BF16, SHAPE(ROWS, DEPTH)),
                weight = array_random(PLI_BF16, SHAPE(DEPTH, COLUMNS));
    pli_graph *g = pli_graph_new();
    pli_program *program = compile_kernel(
        g, pli_matmul_bf16(pli_input(g, "x", "bf16[m, 550]"), pli_state(g, "w", "bf16[550, 135]")));
    store_weight(&weight, false);
    const array whole = run(program, ARRAYS(x)), by_columns = laid_out(weight, TRANSPOSED);
    g = pli_graph_new();
    pli_value *left = pli_input(g, "x", "bf16[m, 550]");
    pli_program *in_place = compile_kernel(
        g, pli_matmul_bf16(left, viewed(pli_input(g, "w", "bf16[135, 550]"), TRANSPOSED)));
    for (int i = 0; i < LENGTH_OF(counts); i++) {
        const int64_t first = ROWS - counts[i];
        const array some = array_of(PLI_BF16, array_at(&x, first * DEPTH), SHAPE(counts[i], DEPTH)),
                    part = run(program, ARRAYS(some));
        if (counts[i] <= 7) {
            product expected = product_of(&some, &weight);
            assert_product_at(&part, 0, &expected);
        }
        if (!array_is_part_of(&part, &whole, first * COLUMNS))
            fail_msg("%d rows have other bits alone", (int)counts[i]);
        assert_true(same_bits(run(in_place, ARRAYS(some, by_columns)), part));
    }
    arrays_free();
}

TEST(programs_may_read_one_weight_along_different_axes) {
    pli_program *programs[] = {compile_with_weight(PLI_BF16, "[70, 45]", PLAIN),
                               compile_with_weight(PLI_BF16, "[70, 45]", TRANSPOSED)};
    array weight = array_random(PLI_BF16, SHAPE(70, 45));
    store_weight(&weight, false);
    for (int turn = 0; turn < 4; turn++) {
        array x = array_random(PLI_F32, SHAPE(5, weight.shape[turn % 2]));
        assert_product(run(programs[turn % 2], ARRAYS(x)), x, laid_out(weight, turn % 2));
        assert_weight_is(weight);
    }
}

TEST(a_stored_weight_may_change_its_first_size) {
    pli_program *program = compile_with_weight(PLI_BF16, "[n, 40]", TRANSPOSED);
    array x = array_random(PLI_F32, SHAPE(3, 40)), weight = array_random(PLI_BF16, SHAPE(50, 40));
    store_weight(&weight, false);
    assert_product(run(program, ARRAYS(x)), x, laid_out(weight, TRANSPOSED));
    static const int64_t first_sizes[] = {97, 33, 1, 0, 64};
    for (int i = 0; i < LENGTH_OF(first_sizes); i++) {
        array resized = array_zeros(PLI_BF16, SHAPE(first_sizes[i], 40));
        array_copy(&resized, 0, &weight, 0,
                   resized.count < weight.count ? resized.count : weight.count);
        weight = resized;
        assert_ok(pli_store_resize(harness.store, "w", first_sizes[i]));
        assert_product(run(program, ARRAYS(x)), x, laid_out(weight, TRANSPOSED));
    }
}

TEST(a_tied_weight_is_both_gathered_and_multiplied) {
    enum { VOCABULARY = 75, WIDTH = 50 };
    pli_graph *g = pli_graph_new();
    pli_value *table = pli_state(g, "w", "bf16[75, 50]");
    pli_value *embedded = pli_cast(pli_gather(table, 0, pli_input(g, "ids", "i64[n]")), PLI_F32);
    pli_program *program = compile(g, pli_linear(embedded, table, NULL));
    array weight = array_random(PLI_BF16, SHAPE(VOCABULARY, WIDTH));
    array ids = INTEGERS(74, 0, 31, 32, 64, 0), x = array_zeros(PLI_F32, SHAPE(ids.count, WIDTH));
    for (int64_t i = 0; i < x.count; i++)
        ((float *)x.data)[i] =
            (float)array_get(&weight, ((int64_t *)ids.data)[i / WIDTH] * WIDTH + i % WIDTH);
    store_weight(&weight, false);
    assert_product(run(program, ARRAYS(ids)), x, laid_out(weight, TRANSPOSED));
}

/* ---- Epilogues ---- */

static pli_program *compile_layer(void) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[p, m, k]"), *w = pli_input(g, "w", "bf16[p, k, n]");
    pli_value *bias = pli_input(g, "bias", "f32[n]"), *skip = pli_input(g, "skip", "f32[p, m, n]");
    return compile(g, pli_add(skip, pli_tanh(pli_add(pli_matmul(x, w), bias))));
}

TEST(a_bias_an_activation_and_a_residual_join_the_product) {
    pli_program *program = compile_layer();
    pli_program_info info = {.size = sizeof info};
    assert_ok(pli_program_get_info(program, &info));
    assert_int_equal(info.steps, 1);
    for (int i = 0; i < LENGTH_OF(assorted); i++) {
        sizes size = assorted[i];
        array x = array_random(PLI_F32, SHAPE(2, size.rows, size.depth)),
              w = array_random(PLI_BF16, SHAPE(2, size.depth, size.columns)),
              bias = array_random(PLI_F32, SHAPE(size.columns)),
              skip = array_random(PLI_F32, SHAPE(2, size.rows, size.columns));
        array result = run(program, ARRAYS(x, w, bias, skip));
        assert_int_equal(result.count, skip.count);
        product all = product_of(&x, &w);
        for (int64_t j = 0; j < result.count; j++) {
            int64_t row = j / size.columns, column = j % size.columns;
            product p = {all.left, all.right + row / size.rows * size.depth * size.columns, size};
            double error, sum = product_entry(&p, row, column, &error) + array_get(&bias, column);
            assert_true(array_is_near(&result, j, array_get(&skip, j) + tanh(sum), error + 5e-7));
        }
        arrays_free();
    }
}

TEST(an_epilogue_gives_a_row_the_same_bits_alone) {
    enum { ROWS = 27, DEPTH = 5, COLUMNS = 425 };
    pli_program *program = compile_layer();
    array x = array_random(PLI_F32, SHAPE(1, ROWS, DEPTH)),
          w = array_random(PLI_BF16, SHAPE(1, DEPTH, COLUMNS)),
          bias = array_random(PLI_F32, SHAPE(COLUMNS)),
          skip = array_random(PLI_F32, SHAPE(1, ROWS, COLUMNS));
    array whole = run(program, ARRAYS(x, w, bias, skip));
    for (int64_t row = 0; row < ROWS; row++) {
        array own_x = array_of(PLI_F32, array_at(&x, row * DEPTH), SHAPE(1, 1, DEPTH)),
              own_skip = array_of(PLI_F32, array_at(&skip, row * COLUMNS), SHAPE(1, 1, COLUMNS));
        array alone = run(program, ARRAYS(own_x, w, bias, own_skip));
        assert_true(array_is_part_of(&alone, &whole, row * COLUMNS));
    }
}

TEST(a_product_may_be_transposed_or_multiplied_by_another) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[m, k]"), *gate = pli_input(g, "gate", "f32[k, n]");
    pli_value *up = pli_matmul(x, pli_input(g, "up", "f32[k, n]"));
    pli_program *program =
        compile(g, pli_transpose(pli_mul(pli_relu(pli_matmul(x, gate)), up), 0, 1));
    pli_program *plain = compile_plain(PLI_F32, PLI_F32);
    for (int i = 0; i < LENGTH_OF(assorted); i++) {
        array a = array_random(PLI_F32, SHAPE(assorted[i].rows, assorted[i].depth)),
              b = array_random(PLI_F32, SHAPE(assorted[i].depth, assorted[i].columns)),
              c = array_random(PLI_F32, 2, b.shape);
        array gates = run(plain, ARRAYS(a, b)), expected = run(plain, ARRAYS(a, c));
        for (int64_t j = 0; j < expected.count; j++)
            ((float *)expected.data)[j] *= fmaxf(((float *)gates.data)[j], 0);
        assert_true(same_bits(run(program, ARRAYS(a, b, c)), laid_out(expected, TRANSPOSED)));
        arrays_free();
    }
}

TEST(a_state_may_be_replaced_by_a_product_that_reads_it) {
    pli_graph *g = pli_graph_new();
    pli_value *w = pli_state(g, "w", "f32[400, 400]"), *x = pli_input(g, "x", "f32[400, 400]");
    pli_program *program = compile(g, pli_sum(pli_assign(w, pli_matmul(w, x)), 0));
    array weight = array_random(PLI_F32, SHAPE(400, 400)), sums;
    array factor = array_random(PLI_F32, SHAPE(400, 400));
    store_weight(&weight, false);
    assert_ok(try_run(2, program, &sums, ARRAYS(factor)));
    assert_weight_is(run(compile_plain(PLI_F32, PLI_F32), ARRAYS(weight, factor)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_program_serves_every_size),
        cmocka_unit_test(each_side_takes_each_dtype),
        cmocka_unit_test(a_row_has_the_same_bits_among_any_number_of_rows),
        cmocka_unit_test(a_nan_reaches_only_its_own_row_and_column),
        cmocka_unit_test(views_of_either_operand_give_the_same_bits),
        cmocka_unit_test(operands_may_repeat_one_row_or_one_column),
        cmocka_unit_test(batch_axes_broadcast),
        cmocka_unit_test(a_batch_times_one_matrix_has_the_bits_of_its_rows),
        cmocka_unit_test(owned_and_borrowed_weights_give_the_bits_of_an_input),
        cmocka_unit_test(a_row_of_bf16_has_the_same_bits_however_a_stored_weight_is_read),
        cmocka_unit_test(programs_may_read_one_weight_along_different_axes),
        cmocka_unit_test(a_stored_weight_may_change_its_first_size),
        cmocka_unit_test(a_tied_weight_is_both_gathered_and_multiplied),
        cmocka_unit_test(a_bias_an_activation_and_a_residual_join_the_product),
        cmocka_unit_test(an_epilogue_gives_a_row_the_same_bits_alone),
        cmocka_unit_test(a_product_may_be_transposed_or_multiplied_by_another),
        cmocka_unit_test(a_state_may_be_replaced_by_a_product_that_reads_it),
    };
    return run_under_each_isa(tests, LENGTH_OF(tests));
}
