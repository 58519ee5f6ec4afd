/* What a request may ask for: log-probabilities, penalties, biases and token masks. */
#include "lm/generate/serving.h"

#include <math.h>

static pli_model *compiled, *counting;

static tiny_scores score(token_row row) {
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_ids(data, row.ids, row.count));
    return tiny_score(compiled, data, 0, 0);
}

/* The second request could take its whole prompt from the first, if it wanted no scores. */
TEST(log_probabilities_are_the_scores_whatever_shapes_the_choice) {
    enum { GIVEN = 41, NEW = 9 };
    token_row row = prompt(0, 0, 0, GIVEN);
    const pli_request_options *options =
        REQUEST(.max_tokens = PLI_SET(NEW), .ignore_eos = true, .temperature = PLI_SET(3),
                .seed = 5, .frequency_penalty = 1, .logit_bias = &(pli_logit_bias){3, 4},
                .logit_bias_count = 1, .logprobs = true, .prompt_logprobs = true);
    server s = serve(compiled, 0, 7);
    for (int i = 0; i < 2; i++) submit(&s, row, options);
    finish(&s);
    assert_as_alone(compiled, row, options, &s.outputs[1]);
    for (int i = 0; i < NEW; i++) row.ids[row.count++] = s.outputs[1].ids[i];
    tiny_scores scores = score(row);
    assert_memory_equal(s.outputs[1].prompt_logprobs, scores.logprobs, (GIVEN - 1) * sizeof(float));
    assert_memory_equal(s.outputs[1].logprobs, scores.logprobs + GIVEN - 1, NEW * sizeof(float));
}

TEST(a_prompt_is_scored_with_no_new_token) {
    for (size_t given = 1; given <= 128; given += 127) {
        token_row row = prompt(0, 0, 1, given);
        token_row found =
            alone(compiled, row, REQUEST(.max_tokens = PLI_SET(0), .prompt_logprobs = true));
        tiny_scores scores = score(row);
        assert_true(found.ended && found.count == 0);
        assert_memory_equal(found.prompt_logprobs, scores.logprobs, sizeof found.prompt_logprobs);
    }
}

/* All of a vocabulary is the reference for any fewer. */
static void assert_likeliest(const pli_logprobs *few, const pli_logprobs *all, const int32_t *ids) {
    assert_true(few->top_count == 3 && all->top_count == TINY_VOCABULARY && few->count > 1);
    for (size_t i = 0; i < few->count; i++) {
        const pli_top_logprob *top = all->top + i * TINY_VOCABULARY;
        assert_memory_equal(few->top + 3 * i, top, 3 * sizeof *top);
        double total = 0;
        for (int k = 0; k < TINY_VOCABULARY; k++) {
            total += exp((double)top[k].logprob);
            assert_true(k == 0 || top[k].logprob <= top[k - 1].logprob);
            assert_true(top[k].id != ids[i] || top[k].logprob == few->values[i]);
        }
        assert_true(fabs(total - 1) < 1e-5);
    }
}

static const pli_generation *last_result(pli_model *model, token_row row, int top, server *s) {
    *s = serve(model, 0, 0);
    submit(s, row,
           REQUEST(.max_tokens = PLI_SET(4), .ignore_eos = true, .logprobs = true,
                   .prompt_logprobs = true, .top_logprobs = top));
    while (info_of(s).running + info_of(s).waiting) assert_ok(pli_generator_step(s->generator));
    return pli_generator_next_update(s->generator)->result;
}

TEST(alternatives_are_the_likeliest_in_order) {
    pli_model *models[] = {small_model(), small_model()};
    static server servers[2];
    token_row row = prompt(0, 0, 2, 6);
    const pli_generation *few = last_result(models[0], row, 3, &servers[0]);
    const pli_generation *all = last_result(models[1], row, PLI_MAX_TOP_LOGPROBS, &servers[1]);
    assert_likeliest(&few->logprobs, &all->logprobs, few->ids);
    assert_likeliest(&few->prompt_logprobs, &all->prompt_logprobs, row.ids + 1);
    for (size_t i = 0; i < few->count; i++)
        assert_int_equal(few->logprobs.top[3 * i].id, few->ids[i]);
    for (int i = 0; i < 2; i++) {
        pli_generator_free(servers[i].generator);
        pli_model_free(models[i]);
    }
}

TEST(a_bias_forces_or_bans_a_token) {
    token_row a = {.count = 1};
    pli_request_options options = *FEW_TOKENS;
    options.logit_bias_count = 1;
    options.logit_bias = &(pli_logit_bias){7, 1000};
    assert_memory_equal(alone(counting, a, &options).ids, ((int32_t[]){7, 7, 7, 7}), 16);
    options.logit_bias = &(pli_logit_bias){3, -INFINITY};
    token_row found = alone(counting, a, &options);
    assert_true(found.ids[0] == 1 && found.ids[1] == 2 && found.ids[2] != 3);
}

TEST(a_request_may_name_its_end_tokens) {
    const pli_tokens ends = {(int32_t[]){9, TINY_EOS + 100, 2}, 3, 0};
    token_row found = alone(counting, (token_row){{TINY_END}, .count = 1},
                            REQUEST(.end_tokens = &ends, .max_tokens = PLI_SET(9)));
    assert_true(found.count == 4 && found.ids[0] == TINY_EOS && found.ids[3] == 2);
}

/* Allows only the token 5 * (count + 1) + sequence. Request 1 fails, and request 2 allows none. */
static pli_status dictate(void *context, const pli_mask_query *query) {
    server *s = context;
    assert_true(query->vocabulary == TINY_VOCABULARY && query->mask[0] == UINT32_MAX);
    for (size_t i = 0; i < query->count; i++)
        assert_int_equal(query->ids[i], 5 * (i + 1) + (size_t)query->sequence);
    if (query->request == 1) return pli_generator_cancel(s->generator, 0);
    query->mask[0] =
        query->request == 2 ? 0 : 1U << (5 * ((int)query->count + 1) + query->sequence);
    return PLI_OK;
}

TEST(a_mask_decides_what_may_come_and_fails_alone) {
    server s = serve(counting, 0, 0);
    for (int i = 0; i < 3; i++)
        submit(&s, prompt(0, 0, 0, 1),
               REQUEST(.max_tokens = PLI_SET(3), .temperature = PLI_SET(1),
                       .num_return_sequences = 2, .token_mask = dictate, .token_mask_context = &s));
    assert_ok(pli_generator_step(s.generator));
    take_update(&s, pli_generator_next_update(s.generator));
    assert_non_null(strstr(pli_generator_next_update(s.generator)->error, "a token mask cannot"));
    assert_non_null(strstr(pli_generator_next_update(s.generator)->error, "ban them all"));
    finish(&s);
    assert_memory_equal(s.outputs[0].ids, ((int32_t[]){5, 10, 15, 6, 11, 16, 0}), 28);
}

TEST(wrong_options_are_refused_by_name) {
    const struct {
        const pli_request_options *options;
        const char *message;
    } cases[] = {
        {REQUEST(.presence_penalty = NAN), "presence_penalty must be"},
        {REQUEST(.frequency_penalty = 101), "frequency_penalty must be"},
        {REQUEST(.logit_bias_count = 1), "does not hold"},
        {REQUEST(.logit_bias_count = -1), "does not hold"},
        {REQUEST(.logit_bias = &(pli_logit_bias){32, 1}, .logit_bias_count = 1), "has the id 32"},
        {REQUEST(.logit_bias = &(pli_logit_bias){1, NAN}, .logit_bias_count = 1), "a bias is"},
        {REQUEST(.logprobs = true, .top_logprobs = 129), "top_logprobs must be"},
        {REQUEST(.top_logprobs = 1), "top_logprobs needs"},
        {REQUEST(.beams = 2, .logprobs = true), "logprobs in a search"},
        {REQUEST(.beams = 2, .presence_penalty = 1), "presence_penalty in a search"},
        {REQUEST(.beams = 2, .token_mask = dictate), "token_mask in a search"},
    };
    server s = serve(counting, 0, 0);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_true(pli_generator_submit(s.generator, (int32_t[]){1}, 1, cases[i].options, NULL));
        assert_error_has(cases[i].message);
    }
    assert_int_equal(finish(&s).prefill_tokens, 0);
}

int main(void) {
    compiled = pli_model_load(tiny_model_write((tiny_model){0}), NULL);
    counting = tiny_model_open(tiny_model_write((tiny_model){.counting = true}));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(log_probabilities_are_the_scores_whatever_shapes_the_choice),
        cmocka_unit_test(a_prompt_is_scored_with_no_new_token),
        cmocka_unit_test(alternatives_are_the_likeliest_in_order),
        cmocka_unit_test(a_bias_forces_or_bans_a_token),
        cmocka_unit_test(a_request_may_name_its_end_tokens),
        cmocka_unit_test(a_mask_decides_what_may_come_and_fails_alone),
        cmocka_unit_test(wrong_options_are_refused_by_name),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    pli_model_free(compiled);
    pli_model_free(counting);
    return failures;
}
