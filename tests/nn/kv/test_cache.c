/* Caller-owned caches: the faults that other systems have had, memory, and refusals. */
#include "nn/kv_fixtures.h"

#include <math.h>

enum { PROBE_PAGE_BYTES = 2 * 32 * sizeof(float) };

RIG_TEST(overflow_is_refused_and_harms_nothing) {
    probe_program(r, "layer", 0);
    pli_kv_cache *cache = CACHE(.rows = 1, .capacity = 4);
    assert_ok(feed_positions(r, cache, 0, 3));
    assert_refused(feed_positions(r, cache, 0, 2), "5 tokens", "capacity is 4");
    assert_ok(feed_positions(r, cache, 0, 1));
    assert_output(r, 0, "f32[1,1] 1.5");
    pli_kv_cache_free(cache);
}

RIG_TEST(a_reset_cache_has_the_bits_of_a_new_one) {
    probe_program(r, "layer", 4);
    pli_kv_cache *used = CACHE(.rows = 1), *fresh = CACHE(.rows = 1);
    assert_ok(feed(r, used, 0, F32S(1, 2, NAN, 4, 5, 6, 7, 8, 9)));
    assert_true(isnan(number_at(r->outputs[0], 5)) && number_at(r->outputs[0], 6) == 5.5);
    assert_ok(pli_kv_cache_reset(used, PLI_ALL_ROWS));
    assert_ok(feed(r, used, 0, F32S(0.1F, 0.7F)));
    pli_tensor found = rig_copy(r, r->outputs[0]);
    assert_ok(feed(r, fresh, 0, F32S(0.1F, 0.7F)));
    assert_true(same_tensors(found, r->outputs[0]) && isfinite(number_at(found, 1)));
    pli_kv_cache_free(used);
    pli_kv_cache_free(fresh);
}

RIG_TEST(a_window_is_the_same_in_any_chunks) {
    static const int chunks[][9] = {{8}, {2, 6}, {3, 3, 2}, {5, 1, 2}, {1, 1, 1, 1, 1, 1, 1, 1}};
    static const double wanted[] = {0, 0.5, 1, 2, 3, 4, 5, 6};
    probe_program(r, "layer", 3);
    int64_t compiles = pli_compile_count();
    pli_kv_cache *cache = CACHE(.rows = COUNT_OF(chunks));
    for (int row = 0; row < COUNT_OF(chunks); row++)
        for (int i = 0, position = 0; chunks[row][i]; i++) {
            assert_ok(feed_positions(r, cache, row, chunks[row][i]));
            for (int token = 0; token < chunks[row][i]; token++)
                assert_true(fabs(number_at(r->outputs[0], token) - wanted[position++]) < 1e-6);
        }
    assert_int_equal(pli_compile_count(), compiles);
    pli_kv_cache_free(cache);
}

RIG_TEST(padded_rows_keep_their_own_positions) {
    pli_value *x = pli_input(g, "x", "f32[rows, n]"), *counts = pli_input(g, "counts", "i64[rows]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_value *positions = pli_kv_advance(kv, x, 1, ADVANCE(.counts = counts));
    pli_output(g, "means", probe(kv, "layer", x, 0));
    pli_output(g, "positions", positions);
    rig_compile(r, g);
    pli_kv_cache *cache = CACHE(.rows = 2, .capacity = 6);
    pli_tensor prompts = viewed(F32S(2, 4, NAN, NAN, NAN, 1, 3, 5, 7, 4), SHAPE(2, 5), NULL);
    assert_ok(RUN_CACHED(r, cache, CALL(.row_tokens = (int64_t[]){2, 5}), prompts, I64S(2, 5)));
    assert_output(r, 0, "f32[2,5] 2 3 0 0 0 1 2 3 4 4");
    assert_true(pli_kv_cache_length(cache, 0) == 2 && pli_kv_cache_length(cache, 1) == 5);

    /* More padding than a page holds, and than the capacity. */
    pli_tensor wide = rig_counting(r, PLI_F32, SHAPE(2, 40));
    assert_refused(RUN_CACHED(r, cache, CALL(.tokens = 1), wide, I64S(1, 2)), "more tokens than");
    assert_refused(RUN_CACHED(r, cache, CALL(.tokens = 1), wide, I64S(1, -1)), "count");
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 1), wide, I64S(1, 1)));
    assert_true(number_at(r->outputs[0], 0) == 2 && number_at(r->outputs[0], 40) == 10);
    assert_true(number_at(r->outputs[1], 0) == 2 && number_at(r->outputs[1], 40) == 5);
    pli_kv_cache_free(cache);
}

RIG_TEST(reordered_rows_share_pages_until_they_differ) {
    probe_program(r, "layer", 0);
    pli_kv_cache *cache = CACHE(.rows = 3);
    assert_ok(feed(r, cache, 0, F32S(10)));
    assert_ok(feed(r, cache, 1, F32S(20, 20)));
    assert_ok(feed(r, cache, 2, F32S(30, 30, 30)));
    assert_ok(pli_kv_cache_reorder(cache, PLI_AXES(2, 0, 0)));
    assert_int_equal(info_of(cache).live_bytes, 2 * PROBE_PAGE_BYTES);
    assert_ok(feed(r, cache, 1, F32S(50)));
    assert_output(r, 0, "f32[1,1] 30");
    assert_int_equal(info_of(cache).live_bytes, 3 * PROBE_PAGE_BYTES);
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 1), viewed(F32S(30, 30, 10), SHAPE(3, 1), NULL)));
    assert_output(r, 0, "f32[3,1] 30 30 10");
    assert_output(r, 1, "i64[3,1] 3 2 1");
    pli_kv_cache_free(cache);
}

RIG_TEST(a_rewind_is_right_or_refused) {
    probe_program(r, "layer", 4);
    pli_kv_cache *cache = CACHE(.rows = 1), *roomy = CACHE(.rows = 1, .rewind_margin = 100);
    for (int i = 0; i < 10; i++) assert_ok(feed_positions(r, cache, 0, 1));
    assert_ok(pli_kv_cache_rewind(cache, 0, 7));
    assert_ok(feed_positions(r, cache, 0, 1));
    assert_output(r, 0, "f32[1,1] 5.5");
    assert_refused(pli_kv_cache_rewind(cache, 0, 9), "to 9", "has 8");

    assert_ok(feed_positions(r, cache, 0, 92));
    assert_int_equal(pli_kv_cache_rewind_limit(cache, 0), 0); /* the latest call can be undone */
    assert_ok(feed_positions(r, cache, 0, 1));
    assert_refused(pli_kv_cache_rewind(cache, 0, 98), "to 98", "no fewer than 99");
    assert_ok(pli_kv_cache_rewind(cache, 0, 99));
    assert_ok(feed_positions(r, cache, 0, 1));
    assert_output(r, 0, "f32[1,1] 97.5");

    for (int i = 0; i < 20; i++) assert_ok(feed_positions(r, roomy, 0, 10));
    assert_in_range(pli_kv_cache_rewind_limit(roomy, 0), 1, 100);
    pli_kv_cache_free(cache);
    pli_kv_cache_free(roomy);
}

/* A call does no work beyond the slots of its page table, so bounding those bounds its time. */
RIG_TEST(a_window_runs_for_any_length_in_flat_memory) {
    enum { WINDOW = 256 };
    pli_value *x = pli_input(g, "x", "f32[rows, n]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_kv_advance(kv, x, 1, NULL);
    pli_output(g, "means", probe(kv, "layer", x, WINDOW));
    pli_output(g, "places", pli_dim(pli_kv_key_positions(kv, pli_int(g, WINDOW)), -1));
    rig_compile(r, g);
    pli_kv_cache *cache = CACHE(.rows = 1);
    for (int position = 0; position < 20 * WINDOW; position++) {
        assert_ok(feed_positions(r, cache, 0, 1));
        double mean = position < WINDOW ? position / 2.0 : position - (WINDOW - 1) / 2.0;
        assert_true(fabs(number_at(r->outputs[0], 0) - mean) <= 1e-6 * mean);
        assert_true(number_at(r->outputs[1], 0) <= WINDOW + 256 + 32);
        assert_true(info_of(cache).bytes <= (WINDOW / 32 + 3) * PROBE_PAGE_BYTES);
    }
    pli_kv_cache_free(cache);
}

RIG_TEST(storage_follows_the_live_tokens) {
    probe_program(r, "layer", 0);
    pli_kv_cache *cache = CACHE(.rows = 2, .capacity = INT64_MAX);
    assert_int_equal(info_of(cache).bytes, 0);
    assert_ok(feed_positions(r, cache, 0, 3200));
    assert_ok(feed_positions(r, cache, 1, 40));
    assert_in_range(info_of(cache).bytes, 103 * PROBE_PAGE_BYTES, 116 * PROBE_PAGE_BYTES);
    assert_ok(pli_kv_cache_drop_row(cache, 0));
    for (int i = 0; i < 24; i++) assert_ok(feed_positions(r, cache, 0, 1));
    assert_output(r, 0, "f32[1,1] 31.5");
    assert_true(info_of(cache).bytes <= 5 * PROBE_PAGE_BYTES);
    assert_ok(pli_kv_cache_trim(cache));
    assert_int_equal(info_of(cache).bytes, 3 * PROBE_PAGE_BYTES);
    pli_kv_cache_free(cache);
}

RIG_TEST(a_call_is_measured_before_it_runs) {
    probe_program(r, "layer", 0);
    pli_kv_cache *cache = CACHE(.rows = 3);
    assert_ok(feed_positions(r, cache, 0, 70));
    assert_ok(pli_kv_cache_fork(cache, 0, 1));
    assert_ok(feed_positions(r, cache, 1, 1));
    assert_ok(pli_kv_cache_fork(cache, 0, 3));
    int64_t held, added;
    for (int again = 0; again < 2; again++) {
        /* Row 0 must copy its last page, and row 2 is empty. */
        assert_ok(pli_kv_cache_measure(cache, CALL(.count = 3, .tokens = 26), &held, &added));
        assert_true(held == 4 * PROBE_PAGE_BYTES && added == 3 * PROBE_PAGE_BYTES);
    }
    assert_refused(pli_kv_cache_measure(cache, CALL(.count = 5), &held, NULL), "no row 4");
    assert_ok(pli_kv_cache_reset(cache, PLI_ALL_ROWS));
    assert_int_equal(info_of(cache).live_bytes, 0);
    pli_kv_cache_free(cache);
}

RIG_TEST(a_window_stays_within_its_estimate) {
    probe_program(r, "layer", 9);
    for (int chunk = 1; chunk < 100; chunk += 14) {
        pli_kv_cache *cache = CACHE(.rows = 1);
        int64_t peak = 0, held, added, estimate;
        for (int call = 0; call < 40; call++) {
            assert_ok(pli_kv_cache_measure(cache, CALL(.tokens = chunk), &held, &added));
            if (held + added > peak) peak = held + added;
            assert_ok(feed_positions(r, cache, 0, chunk));
        }
        assert_ok(pli_kv_cache_estimate(
            cache, SIZED(pli_kv_sizes, .rows = 1, .length = 4000, .chunk = chunk), &estimate));
        assert_in_range(estimate, peak, peak + PROBE_PAGE_BYTES);
        assert_int_equal(info_of(cache).window, 9);
        pli_kv_cache_free(cache);
    }
}

RIG_TEST(storage_doubles_up_to_a_budget) {
    probe_program(r, "layer", 0);
    pli_kv_cache *cache = CACHE(.rows = 1);
    assert_refused(pli_kv_cache_set_budget(cache, -1), "budget");
    assert_ok(pli_kv_cache_set_budget(cache, 50 * PROBE_PAGE_BYTES));
    for (int page = 1; page <= 50; page++) {
        assert_ok(feed_positions(r, cache, 0, 32));
        int pages = page < 16 ? page + 1 : page < 32 ? 32 : 51;
        assert_int_equal(info_of(cache).bytes, pages * PROBE_PAGE_BYTES);
    }
    pli_kv_cache_free(cache);
}

RIG_TEST(any_program_of_the_model_may_use_it_and_no_other) {
    pli_program *first = probe_program(r, "layer", 0);
    pli_kv_cache *cache = CACHE(.rows = 1);
    assert_ok(feed_positions(r, cache, 0, 3));

    pli_value *x = pli_input(g, "x", "f32[n]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_kv_advance(kv, x, 0, NULL);
    pli_output(g, "last", pli_amax(probe(kv, "layer", x, 0), 0));
    rig_compile(r, g);
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 5), F32S(5)));
    assert_output(r, 0, "f32 2");
    assert_true(rig_info(r).state_copies <= 1); /* of the lengths, and never of pages */

    probe_program(r, "other", 0);
    assert_refused(feed_positions(r, cache, 0, 1), "another model", "\"other\"");
    probe_program(r, "layer", 8);
    assert_refused(feed_positions(r, cache, 0, 1), "another model", "window of 8");
    g = rig_graph(r);
    pli_output(g, "x", pli_input(g, "x", "f32[rows, n]"));
    rig_compile(r, g);
    assert_refused(feed_positions(r, cache, 0, 1), "pli_run");
    r->program = first;
    assert_ok(feed_positions(r, cache, 0, 1));
    assert_output(r, 1, "i64[1,1] 4");
    pli_kv_cache_free(cache);
}

RIG_TEST(bad_calls_change_nothing) {
    probe_program(r, "layer", 0);
    pli_kv_cache *cache = CACHE(.rows = 2);
    pli_tensor x = rig_counting(r, PLI_F32, SHAPE(2, 3));
    assert_refused(RUN_CACHED(r, cache, CALL(.tokens = 2), x), "more tokens than pli_kv_call");
    assert_int_equal(info_of(cache).layers, 0);
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 100), x));
    assert_refused(RUN_CACHED(r, cache, CALL(.count = 1, .tokens = 3), x), "rows", "= 1", "= 2");
    assert_refused(RUN_CACHED(r, cache, CALL(.count = 3, .tokens = 3), x), "no row 2");
    assert_refused(RUN_CACHED(r, cache, CALL(.count = 2, .rows = (int[]){1, 1}), x), "twice");
    assert_refused(RUN_CACHED(r, cache, CALL(.tokens = -1), x), "-1 tokens");
    assert_refused(RUN_CACHED(r, cache, CALL(.tokens = INT64_MAX), x), "capacity");
    assert_int_equal(RUN_CACHED(r, cache, CALL(.tokens = INT64_C(1) << 45), x), PLI_ERROR_MEMORY);
    assert_refused(RUN_CACHED(r, NULL, CALL(.tokens = 3), x), "NULL");
    assert_refused(RUN(r, x), "pliant/kv/");
    assert_refused(pli_kv_cache_reset(cache, 2), "no row 2");
    assert_refused(pli_kv_cache_fork(cache, 0, 3), "no row 3");
    assert_refused(pli_kv_cache_drop_row(cache, -1), "no row -1");
    assert_refused(pli_kv_cache_reorder(cache, PLI_AXES(0, 5)), "no row 5");
    assert_refused(pli_kv_cache_add_rows(cache, -1), "-1");
    assert_null(CACHE(.capacity = -1));
    assert_int_equal(info_of(cache).live_bytes, 2 * PROBE_PAGE_BYTES);
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 1), viewed(F32S(5, 0), SHAPE(2, 1), NULL)));
    assert_output(r, 0, "f32[2,1] 2 3");
    pli_kv_cache_free(cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(overflow_is_refused_and_harms_nothing),
        ON(INTERPRETER, a_reset_cache_has_the_bits_of_a_new_one),
        ON(INTERPRETER, a_window_is_the_same_in_any_chunks),
        ON_EACH_BACKEND(padded_rows_keep_their_own_positions),
        ON(INTERPRETER, reordered_rows_share_pages_until_they_differ),
        ON(INTERPRETER, a_rewind_is_right_or_refused),
        ON(INTERPRETER, a_window_runs_for_any_length_in_flat_memory),
        ON(INTERPRETER, storage_follows_the_live_tokens),
        ON(INTERPRETER, a_call_is_measured_before_it_runs),
        ON(INTERPRETER, a_window_stays_within_its_estimate),
        ON(INTERPRETER, storage_doubles_up_to_a_budget),
        ON(INTERPRETER, any_program_of_the_model_may_use_it_and_no_other),
        ON(INTERPRETER, bad_calls_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
