/* Caches inside loops: rows that finish at different steps, gradients, and refusals part-way. */
#include "nn/kv_fixtures.h"

#include <math.h>

static pli_value *decoder(pli_kv *kv, pli_value *x, const pli_kv_advance_options *options) {
    pli_graph *g = pli_graph_of(x);
    pli_value *positions = pli_kv_advance(kv, x, -1, options);
    x = wave_layer(kv, "first", x, positions, ATTENTION(.window = pli_int(g, 3)));
    return wave_layer(kv, "second", x, positions,
                      ATTENTION(.dropout = pli_float(g, 0.25), .dropout_key = pli_int(g, 9)));
}

/* Feeds each row of x [a, b, n] its first `lengths` tokens, one in each step. */
static pli_value *step_by_step(pli_kv *kv, pli_value *x, pli_value *lengths) {
    pli_graph *g = pli_graph_of(x);
    pli_value *one = pli_int(g, 1);
    pli_variable *finished = pli_variable_new(pli_le(lengths, pli_int(g, 0)));
    pli_value *step = pli_loop_begin(pli_dim(x, 2), finished);
    pli_variable *all = pli_collect(pli_squeeze(decoder(kv, pli_narrow(x, 2, step, one), NULL), 2));
    pli_write(finished, pli_le(lengths, pli_add(step, one)));
    pli_loop_end(g);
    return pli_permute(pli_read(all), PLI_AXES(1, 2, 0));
}

/* Rows of 6 slots, which hold NaN beyond their lengths. */
static pli_tensor padded_noise(rig *r, pli_tensor lengths) {
    pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(lengths.shape[0], lengths.shape[1], 6));
    for (int64_t i = 0; i < pli_tensor_count(&x); i++)
        if ((double)(i % 6) >= number_at(lengths, i / 6)) ((float *)x.data)[i] = NAN;
    return x;
}

static void check_against_one_pass(rig *r, pli_graph *g, pli_dtype dtype) {
    pli_value *x = pli_input(g, "x", "f32[a, b, n]"),
              *lengths = pli_input(g, "lengths", "i64[a, b]");
    pli_kv_options options = {.size = sizeof options, .dtype = dtype};
    pli_kv *none = pli_kv_new(g, PLI_KV_UNCACHED, &options);
    options.capacity = pli_dim(x, 2);
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALL_SCOPED, &options);
    output_with_gradient(x, decoder(none, x, ADVANCE(.counts = lengths)), "whole", "its_gradient");
    output_with_gradient(x, step_by_step(kv, x, lengths), "looped", "gradient");
    rig_compile(r, g);
    assert_int_equal(rig_info(r).states, 0);
    pli_tensor cases[] = {viewed(I64S(6, 1, 0, 4), SHAPE(2, 2), NULL),
                          viewed(I64S(3, 2, 3), SHAPE(1, 3), NULL)};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        pli_tensor values = padded_noise(r, cases[i]);
        assert_ok(RUN(r, values, cases[i]));
        assert_true(same_tensors(r->outputs[0], r->outputs[2]));
        /* A NaN in the padding gets a NaN gradient of its own, but must not affect any other. */
        for (int64_t place = 0; place < pli_tensor_count(&values); place++)
            if (isnan(number_at(values, place)))
                ((float *)r->outputs[1].data)[place] = ((float *)r->outputs[3].data)[place] = 0;
        /* A bf16 cache sums its gradient in bf16, step by step. */
        assert_close(r->outputs[3], r->outputs[1], dtype == PLI_F32 ? 1e-5 : 2e-2);
    }
}

RIG_TEST(a_loop_equals_one_pass_in_f32) { check_against_one_pass(r, g, PLI_F32); }
RIG_TEST(a_loop_equals_one_pass_in_bf16) { check_against_one_pass(r, g, PLI_BF16); }

/* After a padded prompt, each row appends its own positions until it has `goals` tokens. */
static void fill_up(rig *r, pli_graph *g, pli_kv_lifetime lifetime) {
    pli_value *prompt = pli_input(g, "prompt", "f32[rows, n]");
    pli_value *counts = pli_input(g, "counts", "i64[rows]"),
              *goals = pli_input(g, "goals", "i64[rows]");
    pli_kv *kv = cache_for(g, lifetime, 6);
    pli_kv_advance(kv, prompt, 1, ADVANCE(.counts = counts));
    probe(kv, "layer", prompt, 0);
    pli_variable *finished = pli_variable_new(pli_ge(counts, goals));
    pli_variable *mean = pli_variable_new(pli_cast(counts, PLI_F32));
    pli_loop_begin(pli_int(g, 100), finished);
    pli_value *positions = pli_kv_advance(kv, pli_unsqueeze(counts, 1), 1, NULL);
    pli_write_rows(mean, pli_squeeze(probe(kv, "layer", pli_cast(positions, PLI_F32), 0), 1));
    pli_write(finished, pli_ge(pli_add(pli_squeeze(positions, 1), pli_int(g, 1)), goals));
    pli_output(g, "steps", pli_loop_end(g));
    pli_output(g, "mean", pli_read(mean));
    rig_compile(r, g);
}

#define PROMPTS viewed(F32S(0, NAN, NAN, 0, 1, 2), SHAPE(2, 3), NULL), I64S(1, 3)

RIG_TEST(a_finished_row_cannot_overflow) {
    fill_up(r, g, PLI_KV_CALL_SCOPED);
    assert_ok(RUN(r, PROMPTS, I64S(6, 6)));
    assert_output(r, 0, "i64 5");
    assert_output(r, 1, "f32[2] 2.5 2.5");
    assert_refused(RUN(r, PROMPTS, I64S(2, 7)), "over its capacity", "7");
}

RIG_TEST(a_caller_owned_row_grows_by_the_steps_that_it_took) {
    fill_up(r, g, PLI_KV_CALLER_OWNED);
    assert_true(rig_info(r).state_copies <= 1 || r->backend == PLI_BACKEND_REFERENCE);
    pli_kv_cache *cache = CACHE(.rows = 2);
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 100), PROMPTS, I64S(41, 5)));
    assert_output(r, 1, "f32[2] 20 2");
    assert_true(pli_kv_cache_length(cache, 0) == 41 && pli_kv_cache_length(cache, 1) == 5);

    /* A call that is refused part-way has written nothing that a row, or its fork, can see. */
    assert_ok(pli_kv_cache_fork(cache, 0, 1));
    assert_ok(pli_kv_cache_rewind(cache, 1, 35));
    assert_refused(RUN_CACHED(r, cache, CALL(.tokens = 9), PROMPTS, I64S(90, 90)), "more tokens");
    assert_ok(pli_kv_cache_fork(cache, 0, 1));
    assert_ok(pli_kv_cache_rewind(cache, 1, 35));
    assert_refused(RUN_CACHED(r, cache, CALL(.tokens = 0), PROMPTS, I64S(90, 90)), "more tokens");
    probe_program(r, "layer", 0);
    assert_ok(feed_positions(r, cache, 0, 1));
    assert_output(r, 0, "f32[1,1] 20.5");
    assert_ok(feed_positions(r, cache, 1, 1));
    assert_output(r, 0, "f32[1,1] 17.5");
    pli_kv_cache_free(cache);
}

RIG_TEST(a_cache_made_in_a_loop_is_empty_at_each_step) {
    pli_value *x = pli_input(g, "x", "f32[n]");
    pli_variable *finished = pli_variable_new(pli_input(g, "finished", "bool[2]"));
    pli_variable *means = pli_variable_new(x);
    pli_loop_begin(pli_int(g, 2), finished);
    pli_kv *kv = cache_for(g, PLI_KV_CALL_SCOPED, 3);
    pli_kv_advance(kv, x, 0, NULL);
    pli_write(means, probe(kv, "layer", pli_read(means), 0));
    pli_loop_end(g);
    pli_output(g, "means", pli_read(means));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(0, 8), VECTOR_OF(bool, PLI_BOOL, true, false)));
    assert_output(r, 0, "f32[2] 0 2");
}

RIG_TEST(a_condition_may_hold_a_whole_pass_and_no_less) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *wanted = pli_input(g, "wanted", "bool");
    pli_kv *kv = cache_for(g, PLI_KV_CALLER_OWNED, 0);
    pli_if(wanted);
    decoder(kv, x, NULL);
    pli_if_end(g);
    pli_value *positions = pli_kv_advance(kv, x, 0, NULL);
    pli_output(g, "next", positions);
    wave_layer(kv, "first", x, positions, ATTENTION(.window = pli_int(g, 3)));
    rig_compile(r, g);
    pli_kv_cache *cache = CACHE(.rows = 1);
    for (int call = 0; call < 2; call++) {
        pli_tensor flag = {.data = &(bool){call == 0}, .dtype = PLI_BOOL};
        assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 4), F32S(1, 2), flag));
        assert_output(r, 0, "i64[2] 2 3");
        assert_int_equal(pli_kv_cache_length(cache, 0), 2);
    }
    pli_kv_cache_free(cache);

    pli_if(wanted);
    assert_null(wave_layer(kv, "second", x, positions, NULL));
    assert_error_has("pli_kv_attention(second)", "same loop or condition");
}

static pli_status build_short_of_memory(pli_kv_lifetime lifetime, int64_t allocations) {
    pli_graph *g = pli_graph_new();
    mem_fail_after(allocations);
    pli_value *x = pli_input(g, "x", "f32[a, b, n]"),
              *lengths = pli_input(g, "lengths", "i64[a, b]");
    pli_output(g, "y", step_by_step(cache_for(g, lifetime, 8), x, lengths));
    mem_fail_after(-1);
    pli_status status = pli_graph_status(g);
    pli_graph_free(g);
    return status;
}

TEST(building_survives_each_failed_allocation) {
    for (pli_kv_lifetime lifetime = 0; lifetime <= PLI_KV_UNCACHED; lifetime++) {
        int64_t allocations = 0;
        while (build_short_of_memory(lifetime, allocations) != PLI_OK) {
            assert_error_has("out of memory");
            allocations++;
        }
        assert_true(allocations > 10);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(NATIVE, a_loop_equals_one_pass_in_f32),
        ON(INTERPRETER, a_loop_equals_one_pass_in_bf16),
        ON_EACH_BACKEND(a_finished_row_cannot_overflow),
        ON_EACH_BACKEND(a_caller_owned_row_grows_by_the_steps_that_it_took),
        ON(INTERPRETER, a_cache_made_in_a_loop_is_empty_at_each_step),
        ON_EACH_BACKEND(a_condition_may_hold_a_whole_pass_and_no_less),
        cmocka_unit_test(building_survives_each_failed_allocation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
