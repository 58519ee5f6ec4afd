/* The continuous batch: requests that come and go, shared prefixes, beams, and windows. */
#include "base/text.h"
#include "lm/generate/serving.h"

static token_row mixed_prompt(int i) {
    return prompt(i % 3, (size_t)(i % 5) * 18, i, 1 + (size_t)(i * 37) % 90);
}

/* Greedy, sampled and searched, each with options of its own. */
static pli_request_options mixed_options(int i) {
    return *REQUEST(.max_tokens = PLI_SET(1 + i % 30), .seed = (uint64_t)i,
                    .min_p = PLI_SET(i % 3 * 0.1), .typical_p = PLI_SET(i % 5 ? 1 : 0.7),
                    .no_repeat_ngram_size = PLI_SET(i % 3 * 3), .min_tokens = PLI_SET(i % 11),
                    .temperature = PLI_SET(i % 2 ? 0.5 + i % 3 : 0), .top_k = PLI_SET(i % 7),
                    .top_p = PLI_SET(i % 4 ? 1 : 0.8), .repetition_penalty = PLI_SET(1 + i % 3),
                    .beams = i % 8 ? 1 : 3);
}

static void assert_batching_changes_nothing_in(pli_model *model) {
    assert_made(model);
    int64_t compiles = pli_compile_count();
    server s = serve(model, 12, 20);
    for (int i = 0; i < MOST_REQUESTS; i++) {
        pli_request_options options = mixed_options(i);
        submit(&s, mixed_prompt(i), &options);
        if (i % 3 == 0) step(&s);
        assert_true(info_of(&s).running <= 12);
    }
    assert_true(finish(&s).shared_tokens > 300 && s.failures == 0);
    for (int i = 0; i < MOST_REQUESTS; i++) {
        pli_request_options options = mixed_options(i);
        assert_as_alone(model, mixed_prompt(i), &options, &s.outputs[i]);
    }
    assert_int_equal(pli_compile_count(), compiles + 1);
    pli_model_free(model);
}

static void assert_batching_changes_nothing(tiny_model spec) {
    assert_batching_changes_nothing_in(pli_model_load(tiny_model_write(spec), NULL));
}

TEST(batched_equals_alone_with_learned_positions) {
    assert_batching_changes_nothing((tiny_model){.family = "gpt2"});
}

TEST(batched_equals_alone_with_rotary_positions_and_a_window) {
    assert_batching_changes_nothing(
        (tiny_model){.family = "qwen3", .dtype = PLI_BF16, .config = WINDOW_OF_9});
}

TEST(batched_equals_alone_where_long_records_have_other_frequencies) {
    assert_batching_changes_nothing((tiny_model){.config = LONG_AFTER_20});
}

TEST(a_record_that_becomes_long_goes_on_as_a_new_prompt_would) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.config = LONG_AFTER_20}));
    const pli_request_options *one = REQUEST(.max_tokens = PLI_SET(1), .ignore_eos = true);
    for (int own = 0; own < 6; own++) {
        token_row row = prompt(0, 0, own, 17);
        server s = serve(model, 1, 6);
        submit(&s, row, REQUEST(.max_tokens = PLI_SET(10), .ignore_eos = true));
        assert_int_equal(finish(&s).prefill_tokens, 17 + 21);
        for (size_t i = 0; i < 10; i++) {
            int32_t id = s.outputs[0].ids[i];
            assert_as_alone(model, row, one, &(token_row){{id}, 1, .ended = true});
            row.ids[row.count++] = id;
        }
    }
    pli_model_free(model);
}

TEST(a_common_prefix_is_computed_once) {
    pli_model *model = small_model();
    for (int batch_size = 1; batch_size <= 5; batch_size += 2) {
        server s = serve(model, batch_size, 16);
        for (int i = 0; i < 5; i++)
            submit(&s, prompt(0, 50, i, 53), REQUEST(.max_tokens = PLI_SET(1)));
        pli_generator_info info = finish(&s);
        assert_int_equal(info.prefill_tokens, 50 + 5 * 3);
        assert_int_equal(info.shared_tokens, 4 * 50);
    }
    pli_model_free(model);
}

TEST(cancelling_a_request_harms_no_other) {
    pli_model *model = small_model();
    const pli_request_options *options = REQUEST(.max_tokens = PLI_SET(4), .ignore_eos = true);
    server s = serve(model, 3, 16);
    for (int i = 0; i < 5; i++) submit(&s, prompt(0, 50, i, 53), options);
    step(&s);
    assert_true(info_of(&s).running == 3 && info_of(&s).waiting == 2);
    assert_ok(pli_generator_cancel(s.generator, 0)); /* which two others are waiting for */
    assert_ok(pli_generator_cancel(s.generator, 4));
    assert_true(info_of(&s).running == 2 && info_of(&s).waiting == 1);
    assert_int_equal(pli_generator_cancel(s.generator, 0), PLI_ERROR_ARGUMENT);
    assert_error_has("request 0 has already ended");
    assert_int_equal(pli_generator_cancel(s.generator, 5), PLI_ERROR_ARGUMENT);
    assert_error_has("never submitted");
    assert_int_equal(finish(&s).prefill_tokens, 50 + 3 * 3);
    assert_true(s.outputs[0].count == 0 && s.outputs[4].count == 0);
    for (int i = 1; i < 4; i++)
        assert_as_alone(model, prompt(0, 50, i, 53), options, &s.outputs[i]);
    pli_model_free(model);
}

TEST(a_long_prompt_does_not_hold_up_decoding) {
    pli_model *model = small_model();
    server s = serve(model, 0, 10);
    submit(&s, prompt(0, 0, 0, 2), REQUEST(.max_tokens = PLI_SET(5), .ignore_eos = true));
    submit(&s, prompt(0, 0, 1, 100), NULL);
    for (int i = 0; i < 5; i++) step(&s);
    assert_true(s.outputs[0].ended && s.outputs[1].count == 0);
    pli_generator_free(s.generator);
    pli_model_free(model);
}

TEST(each_request_has_its_own_stop_strings_and_text) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.counting = true}));
    server s = serve(model, 0, 0);
    char stop[] = "de";
    const char *stops[] = {stop};
    token_row a = {.count = 1};
    submit(&s, a, REQUEST(.stops = stops, .stop_count = 1));
    stop[0] = 'c', stop[1] = '\0';
    submit(&s, a, REQUEST(.stops = stops, .stop_count = 1));
    submit(&s, a, REQUEST(.max_tokens = PLI_SET(0)));
    stop[0] = 'd';
    submit(&s, a, REQUEST(.stops = stops, .stop_count = 1, .beams = 2, .max_tokens = PLI_SET(4)));
    text_buffer seen = {0};
    for (int i = 0; i < 5; i++) {
        assert_ok(pli_generator_step(s.generator));
        for (const pli_request_update *update; (update = pli_generator_next_update(s.generator));)
            text_printf(&seen, "%d:%.*s%s%s ", (int)update->request, (int)update->text_length,
                        update->text, update->result ? "/" : "",
                        update->result ? pli_stop_reason_name(update->result->stop) : "");
    }
    assert_string_equal(text_string(&seen), "0:b 1:b 2:/length 0:c 1:/text 0: 0:/text 3:bc/text ");
    text_free(&seen);
    pli_generator_free(s.generator);
    pli_model_free(model);
}

TEST(bad_requests_are_refused_and_the_model_is_taken) {
    pli_model *model = small_model();
    server s = serve(model, 0, 0);
    const struct {
        token_row prompt;
        const pli_request_options *options;
        const char *message;
    } cases[] = {
        {{{1}, .count = 0}, NULL, "empty"},
        {{{TINY_VOCABULARY}, .count = 1}, NULL, "out of range"},
        {{{1}, .count = 1}, REQUEST(.top_p = PLI_SET(2)), "top_p"},
        {{{1}, .count = 1}, REQUEST(.beams = -1), "beams must be"},
        {{{1}, .count = 1}, REQUEST(.beams = 2, .temperature = PLI_SET(1)), "sampling"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const token_row *row = &cases[i].prompt;
        assert_true(
            pli_generator_submit(s.generator, row->ids, row->count, cases[i].options, NULL));
        assert_error_has(cases[i].message);
    }
    int64_t request = -1;
    assert_ok(pli_generator_submit(s.generator, (int32_t[]){1}, 1, NULL, &request));
    assert_int_equal(request, 0);
    assert_null(pli_generator_new(model, NULL));
    assert_int_equal(pli_model_add_adapter(model, NULL), PLI_ERROR_ARGUMENT);
    assert_error_has("generating");
    pli_generator_free(s.generator);
    assert_ok(pli_model_add_adapter(model, NULL));
    pli_model_free(model);
}

/* A failed step is taken again, and a request that fails ends alone. */
TEST(a_failed_allocation_spoils_no_result) {
    pli_model *model = small_model();
    server wanted;
    bool starved = true;
    for (int64_t allocations = -1; starved; allocations++) {
        server s = serve(model, 2, 0);
        for (int i = 0; i < 3; i++)
            submit(&s, prompt(0, 9, i, 10), REQUEST(.max_tokens = PLI_SET(2), .beams = 1 + i % 2));
        mem_fail_after(allocations);
        while (info_of(&s).running + info_of(&s).waiting > 0) {
            pli_status status = pli_generator_step(s.generator);
            assert_true(status == PLI_OK || status == PLI_ERROR_MEMORY);
        }
        starved = mem_fail_after(-1) < 0;
        finish(&s);
        if (allocations < 0) wanted = s;
        int differences = 0;
        for (int i = 0; i < 3; i++)
            differences +=
                s.outputs[i].count != wanted.outputs[i].count ||
                memcmp(s.outputs[i].ids, wanted.outputs[i].ids, sizeof s.outputs->ids) != 0;
        assert_true(differences <= s.failures && s.failures <= 1);
        assert_true(starved || allocations > 20);
    }
    pli_model_free(model);
}

TEST(a_window_decodes_twenty_times_its_size_in_flat_memory) {
    enum { WINDOW = 64 };
    tiny_model spec = {.family = "mistral",
                       .config = "{\"sliding_window\": 64, \"max_position_embeddings\": 2048}"};
    pli_model *model = tiny_model_open(tiny_model_write(spec));
    server s = serve(model, 0, 0);
    submit(&s, prompt(0, 0, 0, 3), REQUEST(.max_tokens = PLI_SET(2000), .ignore_eos = true));
    pli_model_info early = {.size = sizeof early}, late = early;
    for (int i = 0; i < 20 * WINDOW; i++) {
        assert_ok(pli_generator_step(s.generator));
        assert_ok(pli_model_get_info(model, i < 2 * WINDOW ? &early : &late));
    }
    assert_int_equal(info_of(&s).decode_tokens, 20 * WINDOW - 1);
    assert_true(late.cache_bytes == early.cache_bytes && late.scratch_bytes == early.scratch_bytes);
    assert_true(late.cache_bytes <= (WINDOW / 32 + 3) * PAGE_BYTES);
    pli_generator_free(s.generator);
    pli_model_free(model);
}

/* ---- Recurrent layers ---- */

enum { STATE_BYTES = (3 * (2 * 5 + 2 * 3) + 2 * 5 * 3) * sizeof(float) }; /* of one such layer */

TEST(batched_equals_alone_with_recurrent_layers) {
    assert_batching_changes_nothing_in(
        recurrent_model(DELTA_NET("full_attention"), PLI_BACKEND_NATIVE));
}

TEST(a_system_prompt_is_reused_from_snapshots) {
    pli_model *model = recurrent_model(DELTA_NET("linear_attention"), PLI_BACKEND_INTERPRETER);
    server s = serve(model, 5, 0);
    for (int i = 0; i < 5; i++) submit(&s, prompt(0, 40, i, 60), FEW_TOKENS);
    assert_int_equal(finish(&s).shared_tokens, 4 * 40);
    assert_as_alone(model, prompt(0, 40, 4, 60), FEW_TOKENS, &s.outputs[4]);

    /* The second has only the snapshot 64 tokens before the first one's end. */
    s = serve(model, 1, 0);
    static const int reused[] = {0, 36, 70, 70};
    for (int i = 0; i < 4; i++) assert_int_equal(ask(&s, prompt(0, 70, i, 100)), reused[i]);
    finish(&s);
    for (int i = 1; i < 3; i++)
        assert_as_alone(model, prompt(0, 70, i, 100), FEW_TOKENS, &s.outputs[i]);
    pli_model_free(model);
}

/* Odd turns keep the whole reply. Even ones replace it, and the last three tokens before it. */
TEST(a_chat_is_reused_in_bounded_memory) {
    pli_model *model = recurrent_model(DELTA_NET("linear_attention"), PLI_BACKEND_INTERPRETER);
    server s = serve_with(model, SERVING(.prefix_cache_bytes = PLI_SET(0)));
    token_row chat = prompt(0, 0, 0, 20);
    assert_int_equal(ask(&s, chat), 0);
    int turns = 7;
    for (int turn = 1; turn < turns; turn++) {
        size_t asked = chat.count;
        for (int i = 0; turn % 2 && i < 4; i++) chat.ids[chat.count++] = s.outputs[turn - 1].ids[i];
        if (turn % 2 == 0) chat.ids[asked - 3] = (chat.ids[asked - 3] + 1) % TINY_VOCABULARY;
        for (int i = 0; i < 15; i++) chat.ids[chat.count++] = (turn + 5 * i) % TINY_VOCABULARY;
        assert_int_equal(ask(&s, chat), turn % 2 ? asked + 3 : asked - 8);
    }
    pli_model_info info = {.size = sizeof info};
    assert_ok(pli_model_get_info(model, &info));
    pli_memory_need need = {.size = sizeof need};
    assert_ok(
        pli_model_memory(model, &(pli_model_sizes){sizeof(pli_model_sizes), 1, 128, 0}, &need));
    assert_int_equal(need.states - info.weight_bytes, (1 + 2 + 3) * 2 * STATE_BYTES);
    /* The request that finished last keeps its state and its snapshots too. */
    assert_true(info.cache_bytes <= (1 + 2 + 3 + 1 + 3) * 2 * STATE_BYTES);
    finish(&s);
    assert_as_alone(model, chat, FEW_TOKENS, &s.outputs[turns - 1]);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(batched_equals_alone_with_learned_positions),
        cmocka_unit_test(batched_equals_alone_with_rotary_positions_and_a_window),
        cmocka_unit_test(batched_equals_alone_where_long_records_have_other_frequencies),
        cmocka_unit_test(a_record_that_becomes_long_goes_on_as_a_new_prompt_would),
        cmocka_unit_test(a_common_prefix_is_computed_once),
        cmocka_unit_test(cancelling_a_request_harms_no_other),
        cmocka_unit_test(a_long_prompt_does_not_hold_up_decoding),
        cmocka_unit_test(each_request_has_its_own_stop_strings_and_text),
        cmocka_unit_test(bad_requests_are_refused_and_the_model_is_taken),
        cmocka_unit_test(a_failed_allocation_spoils_no_result),
        cmocka_unit_test(a_window_decodes_twenty_times_its_size_in_flat_memory),
        cmocka_unit_test(batched_equals_alone_with_recurrent_layers),
        cmocka_unit_test(a_system_prompt_is_reused_from_snapshots),
        cmocka_unit_test(a_chat_is_reused_in_bounded_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
