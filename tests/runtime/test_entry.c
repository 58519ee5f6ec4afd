/* What a call checks before it starts, and what it says. */
#include "support/running.h"

#include <stdlib.h>
#include <string.h>

RIG_TEST(arguments_must_match_their_types) {
    pli_value *x = pli_input(g, "x", "f32[n,2]"), *y = pli_input(g, "y", "f32[2*n + 1]");
    pli_output(g, "sum", pli_add(pli_sum(x, PLI_ALL_AXES), pli_sum(y, 0)));
    rig_compile(r, g);
    pli_tensor row = viewed(F32S(1, 2), SHAPE(1, 2), NULL), three = F32S(4, 8, 16);
    assert_refused(RUN(r, row), "has 2 inputs and 1 outputs", "the call has 1 and 1");
    assert_refused(RUN(r, three, three), "x: expected f32[n,2], got f32[3]");
    assert_refused(RUN(r, row, I64S(1, 2, 3)), "y: expected f32[2*n + 1], got i64[3]");
    assert_refused(RUN(r, row, F32S(1, 2)), "got f32[2] (axis 0 should be 3)");
    assert_refused(RUN(r, viewed(row, SHAPE(2, 1), NULL), three), "x:", "axis 1 should be 2");
    assert_refused(RUN(r, viewed(row, SHAPE(-1, 2), NULL), three), "x: axis 0 has size -1");
    assert_refused(RUN(r, viewed(row, SHAPE(INT64_MAX, 2), NULL), three), "x:", "too large");
    assert_refused(RUN(r, viewed(row, 2, NULL, NULL), three), "x: the shape is NULL");
    assert_refused(RUN(r, viewed(row, 9, row.shape, NULL), three), "x: rank 9");
    assert_refused(RUN(r, {NULL, PLI_F32, 2, row.shape, NULL}, three), "x: the data is NULL");
    assert_refused(RUN(r, row, {0}), "y: 0 is not a dtype");
    assert_refused(rig_run(r, 2, NULL), "NULL");
    assert_refused(pli_run(NULL, r->program, 0, NULL, 0, NULL), "the runner is NULL");
    assert_refused(pli_run(r->runner, NULL, 0, NULL, 0, NULL), "the program is NULL");
    assert_null(r->outputs[0].data);

    assert_ok(RUN(r, row, three));
    assert_output(r, 0, "f32 31");
    assert_ok(RUN(r, {NULL, PLI_F32, 2, (int64_t[]){0, 2}, NULL}, F32S(5)));
    assert_output(r, 0, "f32 5");
    _Alignas(float) char misaligned[1 + 3 * sizeof(float)];
    three.data = memcpy(misaligned + 1, three.data, 3 * sizeof(float));
    assert_ok(RUN(r, row, three));
    assert_output(r, 0, "f32 31");
}

RIG_TEST(symbols_keep_to_their_ranges_and_divisors) {
    pli_value *n = pli_symbol(g, "n", 2, 6, 2);
    pli_input(g, "x", "f32[n]");
    pli_value *shift = pli_size(g, "shift", -3, 3);
    pli_output(g, "y", pli_add(pli_add(n, shift), pli_size(g, "fixed", 100, 100)));
    rig_compile(r, g);
    assert_refused(RUN(r, F32S(1), I64(0), I64(100)), "x: n = 1 is below its minimum of 2");
    assert_refused(RUN(r, F32S(1, 2, 3), I64(0), I64(100)), "x: n = 3 is not a multiple of 2");
    assert_refused(RUN(r, F32S(1, 2), I64(4), I64(100)), "shift = 4 is above its maximum of 3");
    assert_refused(RUN(r, F32S(1, 2), F32(0), I64(100)), "shift: expected i64, got f32");
    assert_refused(RUN(r, F32S(1, 2), I64(0), I64(99)), "fixed = 99");
    assert_ok(RUN(r, F32S(1, 2), I64(-3), I64(100)));
    assert_output(r, 0, "i64 99");
}

RIG_TEST(requirements_show_their_values) {
    pli_value *a = pli_size(g, "a", 0, 99), *b = pli_size(g, "b", 0, 99);
    pli_require(pli_le(pli_add(a, b), pli_int(g, 50)), "room");
    pli_require(pli_ne(a, b), "pair");
    pli_require(pli_eq(pli_mod(a, pli_int(g, 2)), pli_int(g, 0)), "halves");
    pli_require(pli_not(pli_le(pli_int(g, 31), a)), "limit");
    pli_output(g, "quotient", pli_floor_div(pli_mul(a, b), b));
    rig_compile(r, g);
    assert_refused(RUN(r, I64(30), I64(21)), "room: b + a <= 50 does not hold", "a = 30", "b = 21");
    assert_refused(RUN(r, I64(4), I64(4)), "pair: b != a does not hold");
    assert_refused(RUN(r, I64(3), I64(4)), "halves: a % 2 == 0 does not hold (a = 3)");
    assert_refused(RUN(r, I64(32), I64(4)), "limit: a + 1 <= 31 does not hold");
    assert_refused(RUN(r, I64(2), I64(0)), "floor_div: b != 0 does not hold (b = 0)");
    assert_ok(RUN(r, I64(30), I64(20)));
    assert_output(r, 0, "i64 30");
}

RIG_TEST(a_full_cache_refuses_and_goes_on) {
    pli_value *keys = pli_input(g, "keys", "f32[n]"), *seen = pli_size(g, "seen", 0, INT64_MAX);
    pli_value *cache = pli_state(g, "cache", "f32[4]");
    pli_assign(cache,
               pli_index_copy(cache, 0, pli_arange(seen, pli_add(seen, pli_dim(keys, 0))), keys));
    rig_compile(r, g);
    assert_ok(pli_store_zeros(r->store, "cache", PLI_F32, SHAPE(4)));
    assert_ok(RUN(r, F32S(1, 2, 3), I64(0)));
    assert_refused(RUN(r, F32S(4, 5), I64(3)), "cache", "seen + n <= 4 does not hold",
                   "(seen = 3, n = 2); nothing was written");
    assert_refused(RUN(r, F32S(4), I64(INT64_MAX)), "overflows 64 bits");
    assert_state(r, "cache", "f32[4] 1 2 3 0");
    assert_ok(RUN(r, F32S(6), I64(3)));
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(0)), I64(9)));
    assert_state(r, "cache", "f32[4] 1 2 3 6");
}

RIG_TEST(huge_sizes_are_refused) {
    pli_value *n = pli_size(g, "n", 0, INT64_MAX);
    pli_value *square = pli_full(pli_int(g, 1), PLI_F32, PLI_VALUES(n, n));
    pli_output(g, "y", pli_sum(pli_cumsum(square, 1), PLI_ALL_AXES));
    rig_compile(r, g);
    assert_int_equal(RUN(r, I64(1 << 24)), PLI_ERROR_MEMORY);
    for (int bits = 30; bits < 63; bits++)
        assert_int_not_equal(RUN(r, I64((int64_t)1 << bits)), PLI_OK);
    assert_ok(RUN(r, I64(2)));
    assert_output(r, 0, "f32 6");
}

RIG_TEST(option_structs_may_be_older_or_newer) {
    struct {
        pli_compile_options known;
        int64_t later;
    } newer = {{.size = sizeof newer, .backend = PLI_BACKEND_REFERENCE}, 1};
    pli_output(g, "y", pli_int(g, 1));
    assert_null(pli_compile(g, &newer.known));
    assert_int_equal(pli_last_status(), PLI_ERROR_UNSUPPORTED);
    newer.later = 0;
    pli_program *program = pli_compile(g, &newer.known);
    assert_made(program);

    pli_program_info older = {.size = offsetof(pli_program_info, steps), .steps = -1};
    assert_ok(pli_program_get_info(program, &older));
    assert_true(older.inputs == 0 && older.outputs == 1 && older.steps == -1);
    assert_refused(pli_program_get_info(program, &(pli_program_info){0}), "set .size");
    pli_program_free(program);
    assert_null(pli_compile(g, &(pli_compile_options){.backend = PLI_BACKEND_REFERENCE}));
    assert_error_has("set .size to sizeof(pli_compile_options)");
    assert_null(pli_compile(g, &(pli_compile_options){sizeof(pli_compile_options), .backend = 9}));
    assert_error_has("9 is not a backend");
}

static int threads_given(const char *setting, size_t size, int threads) {
    setenv("PLIANT_THREADS", setting, 1);
    pli_runner *runner = pli_runner_new(&(pli_runner_options){size, threads});
    unsetenv("PLIANT_THREADS");
    threads = pli_runner_threads(runner);
    pli_runner_free(runner);
    return threads;
}

TEST(the_thread_count_comes_from_the_options_then_the_environment) {
    size_t whole = sizeof(pli_runner_options);
    assert_int_equal(threads_given("5", whole, 2), 2);
    assert_int_equal(threads_given("5", whole, 0), 5);
    assert_int_equal(threads_given("5", offsetof(pli_runner_options, threads), 2), 5);
    assert_int_equal(threads_given("5x", whole, 0), 0);
    assert_error_has("PLIANT_THREADS is \"5x\"");
    assert_int_equal(threads_given("", whole, -1), 0);
    assert_error_has("-1 threads");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(arguments_must_match_their_types),
        ON_EACH_BACKEND(symbols_keep_to_their_ranges_and_divisors),
        ON_EACH_BACKEND(requirements_show_their_values),
        ON_EACH_BACKEND(a_full_cache_refuses_and_goes_on),
        ON_EACH_BACKEND(huge_sizes_are_refused),
        ON(REFERENCE, option_structs_may_be_older_or_newer),
        cmocka_unit_test(the_thread_count_comes_from_the_options_then_the_environment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
