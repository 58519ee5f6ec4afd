/* What the prefix cache keeps and evicts, and who waits when memory is short. */
#include "lm/generate/serving.h"

static token_row next_turn(token_row chat, const token_row *reply) {
    for (size_t i = 0; i < reply->count; i++) chat.ids[chat.count++] = reply->ids[i];
    for (int i = 0; i < 9; i++) chat.ids[chat.count++] = i;
    return chat;
}

static pli_model *windowed_model(void) {
    return tiny_model_open(
        tiny_model_write((tiny_model){.family = "qwen3", .config = WINDOW_OF_9}));
}

TEST(alternating_chats_keep_their_histories) {
    pli_model *models[] = {small_model(), windowed_model(),
                           recurrent_model(DELTA_NET("full_attention"), PLI_BACKEND_INTERPRETER)};
    for (int m = 0; m < COUNT_OF(models); m++) {
        server s = serve(models[m], 0, 0);
        token_row chats[] = {prompt(0, 0, 0, 40), prompt(0, 0, 1, 50), prompt(0, 0, 2, 10)};
        for (int turn = 0; turn < 9; turn++) {
            token_row *chat = &chats[turn % 3];
            if (turn >= 3) *chat = next_turn(*chat, &s.outputs[turn - 3]);
            assert_int_equal(ask(&s, *chat), turn < 3 ? 0 : chat->count - 10);
        }
        finish(&s);
        assert_as_alone(models[m], chats[1], FEW_TOKENS, &s.outputs[7]);
        pli_model_free(models[m]);
    }
}

/* Each request leaves 63 tokens, which are two pages. */
TEST(the_least_recently_used_pages_are_evicted_from_the_end) {
    pli_model *model = small_model();
    server s = serve_with(model, SERVING(.cache_bytes = 7 * PAGE_BYTES));
    for (int i = 0; i < 3; i++) assert_int_equal(ask(&s, prompt(0, 0, i, 60)), 0);
    for (int again = 0; again < 3; again++) assert_int_equal(ask(&s, prompt(0, 0, 0, 60)), 59);
    assert_true(info_of(&s).cached_prefixes == 3 && info_of(&s).cache_bytes == 6 * PAGE_BYTES);
    assert_int_equal(ask(&s, prompt(0, 0, 3, 60)), 0);
    assert_int_equal(info_of(&s).evictions, 0);
    assert_int_equal(ask(&s, prompt(0, 0, 1, 60)), 32);
    assert_int_equal(ask(&s, prompt(0, 0, 0, 60)), 59);
    assert_int_equal(ask(&s, prompt(0, 0, 2, 60)), 0);
    pli_generator_info info = finish(&s);
    assert_true(info.evictions > 0 && info.prompt_tokens == 10 * 60);
    assert_true(info.generated_tokens == 10 * 4 && info.cache_limit == 7 * PAGE_BYTES);
    pli_model_free(model);
}

TEST(without_memory_of_its_own_it_keeps_the_latest_prefix) {
    pli_model *model = small_model();
    server s = serve_with(model, SERVING(.prefix_cache_bytes = PLI_SET(0)));
    for (int i = 0; i < 6; i++) assert_int_equal(ask(&s, prompt(i / 2, 50, i, 60)), i % 2 * 50);
    assert_int_equal(ask(&s, prompt(0, 50, 9, 60)), 0);
    assert_true(finish(&s).cache_bytes <= 4 * PAGE_BYTES);
    pli_model_free(model);
}

TEST(a_full_cache_is_not_copied_for_each_new_peak) {
    pli_model *model = small_model();
    server s = serve_with(model, SERVING(.prefix_cache_bytes = PLI_SET(80 * PAGE_BYTES)));
    pli_model_info full = {.size = sizeof full}, later = full;
    for (int i = 0; i < 50; i++) ask(&s, prompt(0, 0, i, 60));
    assert_true(info_of(&s).evictions > 0);
    assert_ok(pli_model_get_info(model, &full));
    for (int i = 0; i < 8; i++) submit(&s, prompt(0, 0, 50 + i, 10), FEW_TOKENS);
    assert_true(drain(&s).cache_bytes > 84 * PAGE_BYTES);
    assert_ok(pli_model_get_info(model, &later));
    assert_int_equal(later.cache_bytes, full.cache_bytes);
    finish(&s);
    pli_model_free(model);
}

/* The second prompt shows where they part, by when the first one's window has left that place. */
TEST(a_window_keeps_a_system_prompt_and_the_end_of_a_prompt) {
    pli_model *model = windowed_model();
    server s = serve(model, 0, 16);
    static const int reused[] = {0, 0, 37, 37};
    for (int i = 0; i < 4; i++) assert_int_equal(ask(&s, prompt(0, 37, i, 120)), reused[i]);
    submit(&s, prompt(1, 30, 0, 33), REQUEST(.max_tokens = PLI_SET(80), .ignore_eos = true));
    drain(&s);
    assert_int_equal(ask(&s, prompt(1, 30, 1, 60)), 30);
    finish(&s);
    assert_as_alone(model, prompt(0, 37, 3, 120), FEW_TOKENS, &s.outputs[3]);
    assert_as_alone(model, prompt(1, 30, 1, 60), FEW_TOKENS, &s.outputs[5]);
    pli_model_free(model);
}

TEST(requests_wait_for_memory_unless_they_share_it) {
    pli_model *model = small_model();
    for (size_t common = 0; common <= 64; common += 64) {
        server s = serve_with(model, SERVING(.cache_bytes = 14 * PAGE_BYTES));
        for (int i = 0; i < 4; i++) submit(&s, prompt(0, common, i, 70), FEW_TOKENS);
        step(&s);
        assert_int_equal(info_of(&s).running, common ? 4 : 3);
        assert_int_equal(finish(&s).preemptions, 0);
    }
    pli_model_free(model);
}

TEST(the_youngest_is_preempted_and_gives_the_same_tokens) {
    pli_model *model = small_model();
    const pli_request_options *options =
        REQUEST(.max_tokens = PLI_SET(100), .ignore_eos = true, .temperature = PLI_SET(2),
                .seed = 3, .logprobs = true);
    server s = serve_with(model, SERVING(.cache_bytes = 5 * PAGE_BYTES));
    for (int i = 0; i < 2; i++) submit(&s, prompt(0, 0, i, 4), options);
    for (int i = 0; i < 100; i++) step(&s);
    assert_true(s.outputs[0].ended && s.outputs[1].count == 61);
    pli_generator_info info = finish(&s);
    assert_true(info.preemptions == 1 && info.prompt_tokens == 8 && info.shared_tokens == 0);
    /* Only the page that the other request took is computed again. */
    assert_int_equal(info.prefill_tokens, 8 + 33);
    assert_as_alone(model, prompt(0, 0, 1, 4), options, &s.outputs[1]);
    pli_model_free(model);
}

/* The third waits for the second, which looks for a new source when the first is cancelled. */
TEST(a_request_never_waits_for_itself) {
    pli_model *model = small_model();
    server s = serve(model, 0, 8);
    submit(&s, prompt(0, 40, 0, 70), FEW_TOKENS);
    for (int i = 1; i < 3; i++) submit(&s, prompt(0, 60, i, 70), FEW_TOKENS);
    step(&s);
    assert_ok(pli_generator_cancel(s.generator, 0));
    for (int i = 0; i < 20; i++) step(&s);
    assert_true(s.outputs[1].ended && s.outputs[2].ended);
    assert_int_equal(finish(&s).prefill_tokens, 70 + 10);
    pli_model_free(model);
}

TEST(a_small_cache_lowers_the_context_or_is_refused) {
    pli_model *model = small_model();
    assert_null(pli_generator_new(model, &SERVING(.cache_bytes = PAGE_BYTES - 1)));
    assert_error_has("too small", "a context of 1 needs 3072");
    assert_null(pli_generator_new(model, &SERVING(.cache_bytes = PAGE_BYTES, .context = 33)));
    assert_null(pli_generator_new(model, &SERVING(.cache_bytes = -1)));
    server s = serve_with(model, SERVING(.cache_bytes = 2 * PAGE_BYTES));
    assert_int_equal(info_of(&s).context, 64);
    token_row row = prompt(0, 0, 0, 65);
    assert_true(pli_generator_submit(s.generator, row.ids, 65, NULL, NULL));
    assert_error_has("more than the context of 64");
    assert_true(pli_generator_submit(s.generator, row.ids, 9, REQUEST(.beams = 2), NULL));
    assert_error_has("2 beams of 64 tokens");
    for (int i = 0; i < 2; i++) submit(&s, prompt(0, 50, i, 60), REQUEST(.ignore_eos = true));
    assert_true(finish(&s).cache_bytes <= 2 * PAGE_BYTES && s.outputs[1].count == 4);
    pli_model_free(model);
}

TEST(an_update_of_the_weights_drops_all_that_was_computed) {
    pli_model *model = small_model();
    pli_train_options training = {.size = sizeof training, .learning_rate = PLI_SET(0.1)};
    pli_trainer *trainer = pli_trainer_new(model, &training);
    const pli_request_options *scored =
        REQUEST(.max_tokens = PLI_SET(5), .ignore_eos = true, .logprobs = true);
    server s = serve(model, 0, 0);
    token_row ended = prompt(0, 0, 0, 40), running = prompt(0, 0, 1, 40);
    ask(&s, ended);
    submit(&s, running, scored);
    step(&s);
    pli_data *data = tiny_records(TINY_LENGTHS(9));
    assert_ok(pli_trainer_step(trainer, data, NULL, NULL));
    submit(&s, ended, scored);
    assert_int_equal(finish(&s).shared_tokens, 0);
    assert_as_alone(model, ended, scored, &s.outputs[2]);
    running.ids[running.count++] = s.outputs[1].ids[0];
    assert_memory_equal(alone(model, running, scored).logprobs, s.outputs[1].logprobs + 1,
                        4 * sizeof(float));
    pli_data_free(data);
    pli_trainer_free(trainer);
    pli_model_free(model);
}

TEST(only_requests_with_the_same_salt_share) {
    static const char *const salts[] = {NULL, "", "a", "b"};
    pli_model *model = small_model();
    server s = serve(model, 0, 0);
    for (int round = 0; round < 2; round++) { /* with running requests, and with ended ones */
        for (int i = 0; i < COUNT_OF(salts); i++)
            submit(&s, prompt(0, 0, 0, 40),
                   REQUEST(.max_tokens = PLI_SET(4), .ignore_eos = true, .cache_salt = salts[i]));
        assert_int_equal(drain(&s).shared_tokens, round * COUNT_OF(salts) * 39);
    }
    submit(&s, prompt(0, 0, 0, 40), REQUEST(.max_tokens = PLI_SET(1), .cache_salt = "c"));
    assert_int_equal(finish(&s).shared_tokens, COUNT_OF(salts) * 39);
    assert_as_alone(model, prompt(0, 0, 0, 40), FEW_TOKENS, &s.outputs[7]);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(alternating_chats_keep_their_histories),
        cmocka_unit_test(the_least_recently_used_pages_are_evicted_from_the_end),
        cmocka_unit_test(without_memory_of_its_own_it_keeps_the_latest_prefix),
        cmocka_unit_test(a_full_cache_is_not_copied_for_each_new_peak),
        cmocka_unit_test(a_window_keeps_a_system_prompt_and_the_end_of_a_prompt),
        cmocka_unit_test(requests_wait_for_memory_unless_they_share_it),
        cmocka_unit_test(the_youngest_is_preempted_and_gives_the_same_tokens),
        cmocka_unit_test(a_request_never_waits_for_itself),
        cmocka_unit_test(a_small_cache_lowers_the_context_or_is_refused),
        cmocka_unit_test(an_update_of_the_weights_drops_all_that_was_computed),
        cmocka_unit_test(only_requests_with_the_same_salt_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
