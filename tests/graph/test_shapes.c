/* Sizes that other compilers specialise on or get wrong. Each test compiles once. */
#include "support/running.h"

static int64_t compiles_before;

static int set_up(void **state) {
    compiles_before = pli_compile_count();
    return rig_set_up(state);
}

static int tear_down(void **state) {
    rig_tear_down(state);
    assert_int_equal(pli_compile_count(), compiles_before + 1);
    return 0;
}

RIG_TEST(sizes_0_and_1_are_ordinary) {
    pli_value *t = pli_input(g, "t", "f32[4]"), *n = pli_size(g, "n", 0, INT64_MAX);
    pli_output(g, "sum", pli_sum(pli_gather(t, 0, pli_arange(pli_int(g, 0), n)), 0));
    rig_compile(r, g);
    static const int sizes_and_sums[][2] = {{1, 1}, {3, 7}, {0, 0}, {4, 15}};
    for (int i = 0; i < COUNT_OF(sizes_and_sums); i++) {
        assert_ok(RUN(r, F32S(1, 2, 4, 8), I64(sizes_and_sums[i][0])));
        assert_true(number_at(r->outputs[0], 0) == sizes_and_sums[i][1]);
    }
    assert_refused(RUN(r, F32S(1, 2, 4, 8), I64(5)), "gather(t)", "n <= 4", "n = 5");
}

RIG_TEST(division_rounds_down_for_constants_symbols_and_tensors) {
    pli_value *symbol = pli_size(g, "n", 0, INT64_MAX);
    pli_value *twos[] = {pli_int(g, 2), symbol, pli_input(g, "t", "i64")};
    for (int i = 0; i < COUNT_OF(twos); i++) {
        pli_value *below = pli_sub(twos[i], pli_int(g, 5));
        pli_output(g, (char[]){'q', (char)('0' + i), '\0'}, pli_floor_div(below, pli_int(g, 4)));
        pli_output(g, (char[]){'r', (char)('0' + i), '\0'}, pli_mod(below, pli_int(g, 4)));
    }
    rig_compile(r, g);
    assert_ok(RUN(r, I64(2), I64(2)));
    for (int i = 0; i < 2 * COUNT_OF(twos); i++) assert_output(r, i, i % 2 ? "i64 1" : "i64 -1");
}

RIG_TEST(slices_clamp_to_a_short_axis) {
    pli_value *x = pli_arange(pli_int(g, 0), pli_size(g, "n", 0, INT64_MAX));
    pli_output(g, "head", pli_slice(x, 0, NULL, pli_int(g, 6), 1));
    pli_output(g, "tail", pli_slice(x, 0, pli_int(g, -6), NULL, 1));
    pli_output(g, "rest", pli_slice(x, 0, pli_int(g, 6), NULL, 1));
    rig_compile(r, g);
    assert_ok(RUN(r, I64(9)));
    assert_output(r, 0, "i64[6] 0 1 2 3 4 5");
    assert_output(r, 1, "i64[6] 3 4 5 6 7 8");
    assert_output(r, 2, "i64[3] 6 7 8");
    assert_ok(RUN(r, I64(3)));
    assert_output(r, 0, "i64[3] 0 1 2");
    assert_output(r, 1, "i64[3] 0 1 2");
    assert_output(r, 2, "i64[0]");
}

RIG_TEST(a_range_is_exact_and_its_length_is_proved) {
    pli_value *n = pli_size(g, "n", 0, INT64_MAX), *p = pli_size(g, "p", 0, INT64_MAX);
    pli_value *range = pli_arange(p, pli_add(p, n));
    assert_int_equal(pli_prove(pli_eq(pli_dim(range, 0), n)), PLI_YES);
    pli_output(g, "y", pli_add(pli_full(pli_int(g, 0), PLI_I64, PLI_VALUES(n)), range));
    rig_compile(r, g);
    assert_ok(RUN(r, I64(3), I64(0)));
    assert_output(r, 0, "i64[3] 0 1 2");
    assert_ok(RUN(r, I64(0), I64(4)));
    assert_output(r, 0, "i64[0]");
    assert_ok(RUN(r, I64(2), I64(((int64_t)1 << 53) + 1)));
    assert_output(r, 0, "i64[2] 9007199254740993 9007199254740994");
}

RIG_TEST(a_reshape_checks_that_it_divides) {
    pli_value *x = pli_input(g, "x", "f32[n,6]");
    pli_output(g, "y", pli_reshape(x, PLI_VALUES(pli_int(g, -1), pli_int(g, 4))));
    rig_compile(r, g);
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(2, 6))));
    assert_output(r, 0, "f32[3,4] 0 1 2 3 4 5 6 7 8 9 10 11");
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(0, 6))));
    assert_output(r, 0, "f32[0,4]");
    assert_refused(RUN(r, rig_counting(r, PLI_F32, SHAPE(3, 6))), "18 does not divide by 4");
}

RIG_TEST(sizes_that_were_equal_by_accident_may_differ) {
    pli_value *q = pli_input(g, "q", "f32[n,4]"), *k = pli_input(g, "k", "f32[m,4]");
    pli_output(g, "scores", pli_matmul(q, pli_transpose(k, 0, 1)));
    rig_compile(r, g);
    /* Row i times row j is 64ij + 24(i + j) + 14. */
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(4, 4)), rig_counting(r, PLI_F32, SHAPE(4, 4))));
    assert_output(r, 0, "f32[4,4] 14 38 62 86 38 126 214 302 62 214 366 518 86 302 518 734");
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(1, 4)), rig_counting(r, PLI_F32, SHAPE(7, 4))));
    assert_output(r, 0, "f32[1,7] 14 38 62 86 110 134 158");
}

RIG_TEST(inputs_may_have_any_strides) {
    pli_output(g, "sums", pli_sum(pli_input(g, "x", "f32[n,m]"), 1));
    rig_compile(r, g);
    float data[] = {1, 2, 4, 8, 16, 32};
    static const struct {
        int first;
        int64_t shape[2], strides[2];
        const char *sums;
    } views[] = {{0, {2, 3}, {3, 1}, "f32[2] 7 56"},   {0, {2, 3}, {0, 1}, "f32[2] 7 7"},
                 {0, {2, 3}, {1, 0}, "f32[2] 3 6"},    {0, {3, 2}, {1, 3}, "f32[3] 9 18 36"},
                 {5, {2, 3}, {-3, -1}, "f32[2] 56 7"}, {2, {1, 1}, {1, 1}, "f32[1] 4"},
                 {2, {1, 1}, {0, 0}, "f32[1] 4"},      {0, {1, 3}, {INT64_MAX, 2}, "f32[1] 21"},
                 {0, {2, 0}, {7, 9}, "f32[2] 0 0"}};
    for (int i = 0; i < COUNT_OF(views); i++) {
        assert_ok(RUN(r, {data + views[i].first, PLI_F32, 2, views[i].shape, views[i].strides}));
        assert_output(r, 0, views[i].sums);
    }
}

RIG_TEST(a_shifted_state_reads_its_old_value) {
    pli_value *s = pli_state(g, "s", "f32[n]");
    pli_value *nine = pli_full(pli_int(g, 9), PLI_F32, PLI_VALUES(pli_int(g, 1)));
    pli_assign(s, pli_concat(0, PLI_VALUES(nine, pli_slice(s, 0, NULL, pli_int(g, -1), 1))));
    rig_compile(r, g);
    rig_set(r, "s", F32S(1, 2, 3, 4));
    assert_ok(rig_run(r, 0, NULL));
    assert_state(r, "s", "f32[4] 9 1 2 3");
    assert_ok(rig_run(r, 0, NULL));
    assert_state(r, "s", "f32[4] 9 9 1 2");

    enum { FOR_ALL_THREADS = 400001 };
    rig_set(r, "s", rig_counting(r, PLI_F32, SHAPE(FOR_ALL_THREADS)));
    assert_ok(rig_run(r, 0, NULL));
    assert_ok(rig_run(r, 0, NULL));
    const float *shifted = rig_get(r, "s").data;
    for (int i = 0; i < FOR_ALL_THREADS; i++) assert_true(shifted[i] == (i < 2 ? 9 : i - 2));
}

RIG_TEST(a_float_argument_is_not_baked_in) {
    pli_output(g, "y", pli_min(pli_int(g, 10), pli_input(g, "c", "f32")));
    rig_compile(r, g);
    for (int i = 1; i <= 3; i++) {
        assert_ok(RUN(r, F32((float)i + 0.5F)));
        assert_true(number_at(r->outputs[0], 0) == i + 0.5);
    }
}

RIG_TEST(a_bad_index_is_named_and_changes_nothing) {
    pli_value *s = pli_state(g, "s", "f32[4]"), *calls = pli_state(g, "calls", "i64");
    pli_value *from = pli_input(g, "from", "i64[n]"), *to = pli_input(g, "to", "i64[n]");
    pli_assign(calls, pli_add(calls, pli_int(g, 1)));
    pli_assign(s, pli_index_copy(s, 0, to, pli_gather(s, 0, from)));
    rig_compile(r, g);
    rig_set(r, "s", F32S(1, 2, 3, 4));
    rig_set(r, "calls", I64(0));
    assert_refused(RUN(r, I64S(0, 17), I64S(1, 2)), "gather(s): index 17 (entry 1)", "[0, 4)");
    assert_refused(RUN(r, I64S(0, 3), I64S(1, 4)), "index_copy(s): index 4", "nothing was written");
    assert_refused(RUN(r, I64S(0, 3), I64S(1, -1)), "index -1");
    assert_state(r, "s", "f32[4] 1 2 3 4");
    assert_state(r, "calls", "i64 0");
    assert_ok(RUN(r, I64S(0, 3), I64S(3, 0)));
    assert_state(r, "s", "f32[4] 4 2 3 1");
    assert_state(r, "calls", "i64 1");
}

int main(void) {
    struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(sizes_0_and_1_are_ordinary),
        ON_EACH_BACKEND(division_rounds_down_for_constants_symbols_and_tensors),
        ON_EACH_BACKEND(slices_clamp_to_a_short_axis),
        ON_EACH_BACKEND(a_range_is_exact_and_its_length_is_proved),
        ON_EACH_BACKEND(a_reshape_checks_that_it_divides),
        ON_EACH_BACKEND(sizes_that_were_equal_by_accident_may_differ),
        ON_EACH_BACKEND(inputs_may_have_any_strides),
        ON_EACH_BACKEND(a_shifted_state_reads_its_old_value),
        ON_EACH_BACKEND(a_float_argument_is_not_baked_in),
        ON_EACH_BACKEND(a_bad_index_is_named_and_changes_nothing),
    };
    for (int i = 0; i < COUNT_OF(tests); i++) {
        tests[i].setup_func = set_up;
        tests[i].teardown_func = tear_down;
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
