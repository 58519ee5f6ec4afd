/* Each matrix unit that runs here, real or modelled, against its definition, bit for bit. */
#include "arrays.h"
#include "kernels/matrix_unit.h"

enum { UNTOUCHED = 0xffff, MARGIN = 64 };

static const matrix_unit *unit;
static bool is_amx;

static int64_t below(int64_t limit) { return random_word() % limit; }

/* ---- Packing ---- */

/* Returns random bits, with many ties, NaNs, infinities and denormals. */
static uint32_t awkward_bits(void) {
    uint32_t bits = random_word();
    if (below(4) == 0) bits = (bits & 0xffff0000) | (0x7fff + (uint32_t)below(3));
    if (below(8) == 0) bits |= 0x7f7f0000;
    if (below(8) == 0) bits &= 0x80ffffff;
    return below(16) ? bits : bits & 0xff800000;
}

/* The matrix has random strides. It ends where its allocation does, so a sanitizer sees any
 * overrun. */
static matrix awkward_matrix(pli_dtype dtype, int64_t rows, int64_t columns) {
    int64_t stride = below(4) ? 1 : below(4), gap = below(2) * below(40);
    matrix m = {NULL, dtype, rows, columns, columns * stride + gap, stride};
    if (below(2)) m = (matrix){NULL, dtype, rows, columns, stride, rows * stride + gap};
    int64_t last = (rows - 1) * m.row_stride + (columns - 1) * m.column_stride;
    array memory = array_zeros(dtype, SHAPE(rows && columns ? last + 1 : 0));
    for (int64_t i = 0; i < memory.count; i++)
        if (dtype == PLI_F32)
            ((uint32_t *)memory.data)[i] = awkward_bits();
        else
            ((uint16_t *)memory.data)[i] = (uint16_t)(awkward_bits() >> 16);
    m.data = memory.data;
    return m;
}

static uint16_t rounded_entry(const matrix *m, int64_t row, int64_t column) {
    if (row >= m->rows || column >= m->columns) return 0;
    int64_t index = row * m->row_stride + column * m->column_stride;
    if (m->dtype == PLI_BF16) return ((const uint16_t *)m->data)[index];
    float x = ((const float *)m->data)[index];
    return f32_to_bf16(fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x);
}

static uint16_t *room_for(int64_t count) {
    return array_nans(PLI_BF16, SHAPE(count + MARGIN)).data;
}

static void assert_ends_at(const uint16_t *end) {
    for (int i = 0; i < MARGIN; i++) assert_int_equal(end[i], UNTOUCHED);
}

TEST(a_left_operand_is_rounded_and_padded) {
    for (int trial = 0; trial < 400; trial++) {
        matrix m = awkward_matrix(trial % 2 ? PLI_F32 : PLI_BF16, below(70), below(100));
        int64_t rows = round_up(m.rows, UNIT_ROWS), depth = round_up(m.columns, UNIT_DEPTH);
        uint16_t *packed = room_for(rows * depth), *at = packed;
        unit->pack_left(packed, &m);
        for (int64_t group = 0; group < rows; group += UNIT_ROWS)
            for (int64_t k = 0; k < depth; k += UNIT_DEPTH)
                for (int i = 0; i < UNIT_ROWS * UNIT_DEPTH; i++)
                    assert_int_equal(*at++,
                                     rounded_entry(&m, group + i / UNIT_DEPTH, k + i % UNIT_DEPTH));
        assert_ends_at(at);
        arrays_free();
    }
}

/* Prefetching must not fault, wherever it points. */
static const prefetch_list *perhaps_prefetch(void) {
    static prefetch_list nowhere;
    nowhere = (prefetch_list){.count = (int)below(TILE_PANELS + 1), .bytes = below(5000)};
    for (int i = 0; i < nowhere.count; i++) nowhere.panels[i] = (const char *)&nowhere;
    return below(2) ? &nowhere : NULL;
}

TEST(a_right_operand_is_rounded_and_padded) {
    for (int trial = 0; trial < 400; trial++) {
        matrix m = awkward_matrix(trial % 2 ? PLI_F32 : PLI_BF16, below(140),
                                  below(2) ? PANEL : 1 + below(PANEL));
        int64_t count = round_up(m.rows, UNIT_DEPTH) * PANEL;
        uint16_t *packed = room_for(count);
        unit->pack_right(packed, &m, perhaps_prefetch());
        for (int64_t i = 0; i < count; i++)
            assert_int_equal(packed[i],
                             rounded_entry(&m, i / (2 * PANEL) * 2 + i % 2, i / 2 % PANEL));
        assert_ends_at(packed + count);
        arrays_free();
    }
}

/* ---- Products ---- */

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

/* AMX sums the even and the odd positions of a block apart. AVX512-BF16 has one chain, in which
 * each odd position comes before the even one below it. */
static float by_definition(float sum, const matrix *left, int64_t row, const matrix *right,
                           int64_t column) {
    for (int64_t first = 0; first < left->columns; first += UNIT_DEPTH) {
        float chains[2] = {0, 0};
        for (int64_t i = first; i < first + UNIT_DEPTH; i++) {
            const int64_t k = i ^ 1;
            float *chain = is_amx ? &chains[k % 2] : &sum;
            *chain = flushed(fmaf(flushed(bf16_to_f32(rounded_entry(left, row, k))),
                                  flushed(bf16_to_f32(rounded_entry(right, k, column))), *chain));
        }
        if (is_amx) sum = flushed(sum + flushed(chains[0] + chains[1]));
    }
    return sum;
}

/* Exponents spread widely, so that the order of a sum shows in its bits. */
static matrix random_matrix(int64_t rows, int64_t columns, int exponent) {
    uint16_t *data = array_random(PLI_BF16, SHAPE(rows, columns)).data;
    for (int64_t i = 0; i < rows * columns; i++)
        data[i] = f32_to_bf16(ldexpf(bf16_to_f32(data[i]), exponent - (int)below(10)));
    return (matrix){data, PLI_BF16, rows, columns, columns, 1};
}

static uint16_t *packed_left(const matrix *m) {
    uint16_t *packed = room_for(ceil_div(m->rows, UNIT_ROWS) * unit_left_stride(m->columns));
    unit->pack_left(packed, m);
    return packed;
}

static void check_product(matrix left, matrix right, bool accumulate) {
    int64_t depth = round_up(left.columns, UNIT_DEPTH), stride = PANEL + below(20);
    array before = array_random(PLI_F32, SHAPE(round_up(left.rows, UNIT_ROWS) + 1, stride)),
          after = array_of(PLI_F32, before.data, SHAPE(before.count));
    uint16_t *packed = room_for(depth * PANEL);
    unit->pack_right(packed, &right, NULL);
    unit->begin();
    unit->multiply(&(unit_product){left.rows, depth, packed_left(&left), unit_left_stride(depth),
                                   packed, after.data, stride, accumulate, perhaps_prefetch()});
    unit->end();
    for (int64_t i = 0; i < before.count; i++) {
        float expected = ((float *)before.data)[i];
        if (i / stride < (is_amx ? before.shape[0] - 1 : left.rows) && i % stride < PANEL)
            expected =
                by_definition(accumulate ? expected : 0, &left, i / stride, &right, i % stride);
        assert_int_equal(((uint32_t *)after.data)[i], f32_bits(expected));
    }
    arrays_free();
}

TEST(products_are_summed_in_the_stated_order) {
    for (int64_t rows = 0; rows <= 66; rows++) {
        int64_t depth = rows % 11 == 10 ? 0 : below(130);
        check_product(random_matrix(rows, depth, 3), random_matrix(depth, 1 + below(PANEL), 3),
                      below(2));
    }
    check_product(random_matrix(40, 700, 3), random_matrix(700, PANEL, 3), true);
}

TEST(denormals_count_as_zero) {
    check_product(random_matrix(16, 64, -120), random_matrix(64, PANEL, 100), false);
    check_product(random_matrix(16, 64, 100), random_matrix(64, PANEL, -120), false);
    check_product(random_matrix(16, 64, -57), random_matrix(64, PANEL, -57), false);
}

TEST(streaming_gives_the_bits_of_packed_products) {
    for (int trial = 0; trial < 60; trial++) {
        int64_t panels = trial % 12,
                depth = trial < 12 ? 32 * below(3) : below(trial % 4 ? 110 : 400),
                panel_rows = depth + below(3), stride = panels * PANEL + 5;
        matrix left = random_matrix(1 + below(UNIT_ROWS), depth, 3),
               all = random_matrix(panels * panel_rows, PANEL, 3);
        float *result = array_zeros(PLI_F32, SHAPE(UNIT_ROWS, stride)).data;
        unit->begin();
        unit->stream(&(unit_stream){left.rows, depth, panels, packed_left(&left), all.data,
                                    panel_rows * PANEL, result, stride});
        unit->end();
        for (int64_t i = 0; i < left.rows * stride; i++) {
            int64_t panel = i % stride / PANEL;
            matrix right = {(const uint16_t *)all.data + panel * panel_rows * PANEL,
                            PLI_BF16,
                            depth,
                            PANEL,
                            PANEL,
                            1};
            float expected = panel < panels
                                 ? by_definition(0, &left, i / stride, &right, i % stride % PANEL)
                                 : 0;
            assert_int_equal(f32_bits(result[i]), f32_bits(expected));
        }
        arrays_free();
    }
}

TEST(streaming_columns_gives_the_bits_of_packed_products) {
    for (int trial = 0; trial < 64; trial++) {
        const int64_t columns = below(6) * PANEL, depth = below(trial % 4 ? 70 : 200),
                      stride = columns + 5;
        const matrix left = random_matrix(1 + trial % UNIT_ROWS, depth, 3),
                     all = random_matrix(columns, depth + below(3), 3),
                     right = {all.data, PLI_BF16, depth, columns, 1, all.columns};
        float *result = array_zeros(PLI_F32, SHAPE(UNIT_ROWS, stride)).data;
        unit->begin();
        unit->stream_columns(&(unit_stream){left.rows, depth, columns / PANEL, packed_left(&left),
                                            all.data, all.columns * PANEL, result, stride});
        unit->end();
        for (int64_t i = 0; i < left.rows * stride; i++) {
            const int64_t column = i % stride;
            const float expected =
                column < columns ? by_definition(0, &left, i / stride, &right, column) : 0;
            assert_int_equal(f32_bits(result[i]), f32_bits(expected));
        }
        arrays_free();
    }
}

TEST(a_panel_in_place_gives_the_bits_of_a_packed_one) {
    for (int64_t rows = 1; rows <= 36; rows++) {
        const int64_t depth = UNIT_DEPTH * (1 + below(3)), stride = PANEL + below(40);
        const matrix left = random_matrix(rows, depth, 3), right = random_matrix(depth, stride, 3);
        const float *before = array_random(PLI_F32, SHAPE(rows, PANEL)).data;
        float *after = array_of(PLI_F32, before, SHAPE(rows, PANEL)).data;
        const unit_product product = {
            rows,  depth, packed_left(&left), unit_left_stride(depth), right.data,
            after, PANEL, rows % 2,           perhaps_prefetch()};
        unit->multiply_in_place(&product, stride);
        for (int64_t i = 0; i < rows * PANEL; i++)
            assert_int_equal(f32_bits(after[i]),
                             f32_bits(by_definition(rows % 2 ? before[i] : 0, &left, i / PANEL,
                                                    &right, i % PANEL)));
        arrays_free();
    }
}

TEST(the_peak_loop_counts_the_sums_in_registers) {
    assert_true(unit->run_at_peak(3) == 3 * 2.0 * (is_amx ? 32 : 8) * UNIT_DEPTH * PANEL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_left_operand_is_rounded_and_padded),
        cmocka_unit_test(a_right_operand_is_rounded_and_padded),
        cmocka_unit_test(products_are_summed_in_the_stated_order),
        cmocka_unit_test(denormals_count_as_zero),
        cmocka_unit_test(streaming_gives_the_bits_of_packed_products),
        cmocka_unit_test(streaming_columns_gives_the_bits_of_packed_products),
        cmocka_unit_test(the_peak_loop_counts_the_sums_in_registers),
    };
    const struct CMUnitTest in_place[] = {
        cmocka_unit_test(a_panel_in_place_gives_the_bits_of_a_packed_one)};
    int failures = 0;
    for (const isa *const *set = all_isas; *set; set++) {
        unit = (*set)->unit;
        is_amx = strncmp((*set)->name, "amx", 3) == 0;
        setenv("PLIANT_ISA", (*set)->name, 1);
        if (!unit || !(*set)->supported()) continue;
        failures += cmocka_run_group_tests_name((*set)->name, tests, NULL, NULL);
        if (unit->multiply_in_place)
            failures += cmocka_run_group_tests_name((*set)->name, in_place, NULL, NULL);
    }
    return failures;
}
