/* Speculation saves steps when its guesses are right, stops when they are not, and changes nothing.
 */
#include "lm/generate/serving.h"

#define TOKENS(count, ...) \
    REQUEST(.max_tokens = PLI_SET(count), .ignore_eos = true, .logprobs = true, __VA_ARGS__)

typedef struct {
    int steps;
    int64_t drafted, accepted;
} outcome;

static outcome speculate(pli_model *model, pli_generator_options options, token_row row,
                         const pli_request_options *request) {
    server s = serve_with(model, options);
    submit(&s, row, request);
    int steps = 0;
    for (; !s.outputs[0].ended; steps++) step(&s);
    pli_generator_info info = finish(&s);
    assert_as_alone(model, row, request, &s.outputs[0]);
    assert_int_equal(info.generated_tokens, s.outputs[0].count);
    return (outcome){steps, info.draft_tokens, info.accepted_tokens};
}

static pli_model *counting_model(void) {
    return tiny_model_open(tiny_model_write((tiny_model){.counting = true}));
}

static token_row counted(size_t count) {
    token_row row = {.count = count};
    for (size_t i = 0; i < count; i++) row.ids[i] = (int32_t)(i % TINY_VOCABULARY);
    return row;
}

TEST(lookup_copies_up_to_the_very_end_and_no_further) {
    pli_model *model = counting_model();
    pli_generator_options lookup = SERVING(.prompt_lookup = true);
    outcome found = speculate(model, lookup, counted(42), TOKENS(1000, .seed = 0));
    assert_true(found.steps < 15 && found.accepted == 128 - 42 - found.steps);
    assert_int_equal(found.drafted, found.accepted);
    const char *stop = "op";
    found = speculate(model, lookup, counted(42), TOKENS(50, .stops = &stop, .stop_count = 1));
    assert_in_range(found.accepted, 1, found.drafted - 1);
    assert_true(speculate(model, lookup, counted(58), REQUEST(.logprobs = true)).accepted > 0);
    lookup.max_draft_tokens = 1;
    assert_int_equal(speculate(model, lookup, counted(42), TOKENS(21, .seed = 0)).steps, 11);
    pli_model_free(model);
}

/* A draft with the same weights draws the same random numbers, and so is always right. */
TEST(a_draft_model_agrees_when_sampling_too) {
    const char *folder = tiny_model_write((tiny_model){0});
    pli_model *model = pli_model_load(folder, NULL), *draft = pli_model_load(folder, NULL);
    outcome found =
        speculate(model, SERVING(.draft_model = draft), prompt(0, 0, 0, 9),
                  TOKENS(100, .temperature = PLI_SET(1.5), .seed = 4, .presence_penalty = 1));
    assert_true(found.steps < 40 && found.accepted == found.drafted);
    pli_model_free(draft);
    pli_model_free(model);
}

TEST(it_backs_off_when_guesses_are_wrong) {
    pli_model *model = small_model(), *draft = counting_model();
    const pli_request_options *noise = TOKENS(100, .temperature = PLI_SET(50), .seed = 1);
    assert_in_range(speculate(model, SERVING(.prompt_lookup = true), counted(20), noise).drafted, 0,
                    20);
    noise = TOKENS(100, .frequency_penalty = 0.5);
    assert_in_range(speculate(model, SERVING(.draft_model = draft), counted(20), noise).drafted, 1,
                    20);
    pli_model_free(draft);
    pli_model_free(model);
}

TEST(guesses_stop_where_a_record_becomes_long) {
    const char *folder = tiny_model_write((tiny_model){.config = LONG_AFTER_20});
    pli_model *model = tiny_model_open(folder), *draft = tiny_model_open(folder);
    for (size_t given = 10; given < 21; given++)
        assert_true(
            speculate(model, SERVING(.draft_model = draft), counted(given), TOKENS(16, .seed = 0))
                .accepted > 0);
    pli_model_free(draft);
    pli_model_free(model);
}

TEST(a_failed_allocation_spoils_no_result) {
    pli_model *model = counting_model(), *draft = counting_model();
    token_row wanted = alone(model, counted(9), TOKENS(5, .seed = 0));
    bool starved = true;
    for (int64_t allocations = 0; starved; allocations += 1 + allocations / 64) {
        server s = serve_with(model, SERVING(.draft_model = draft, .cache_bytes = PAGE_BYTES));
        for (int i = 0; i < 2; i++) submit(&s, counted(9), TOKENS(5, .seed = 0));
        mem_fail_after(allocations);
        while (info_of(&s).running + info_of(&s).waiting > 0) pli_generator_step(s.generator);
        starved = mem_fail_after(-1) < 0;
        finish(&s);
        int same = 0;
        for (int i = 0; i < 2; i++)
            same += !memcmp(s.outputs[i].ids, wanted.ids, sizeof wanted.ids);
        assert_true(same + s.failures >= 2 && s.failures <= 1);
    }
    pli_model_free(draft);
    pli_model_free(model);
}

TEST(wrong_settings_are_refused_and_leave_both_models_free) {
    pli_model *model = small_model(), *draft = small_model();
    pli_model_options drawn = {.size = sizeof drawn, .from_scratch = true};
    pli_model *other =
        pli_model_load(tiny_model_write((tiny_model){.config = "{\"vocab_size\": 40}"}), &drawn);
    const struct {
        pli_generator_options options;
        const char *message;
    } cases[] = {
        {SERVING(.draft_model = model), "the model itself"},
        {SERVING(.draft_model = other), "the same tokenizer"},
        {SERVING(.draft_model = draft, .prompt_lookup = true), "not both"},
        {SERVING(.draft_model = draft, .max_draft_tokens = 33), "from 1 to 32"},
        {SERVING(.max_draft_tokens = 2), "needs a way"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_null(pli_generator_new(model, &cases[i].options));
        assert_error_has(cases[i].message);
    }
    server s = serve_with(model, SERVING(.draft_model = draft));
    assert_null(pli_generator_new(draft, NULL));
    finish(&s);
    assert_int_equal(alone(draft, counted(1), FEW_TOKENS).count, 4);
    pli_model_free(other);
    pli_model_free(draft);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lookup_copies_up_to_the_very_end_and_no_further),
        cmocka_unit_test(a_draft_model_agrees_when_sampling_too),
        cmocka_unit_test(it_backs_off_when_guesses_are_wrong),
        cmocka_unit_test(guesses_stop_where_a_record_becomes_long),
        cmocka_unit_test(a_failed_allocation_spoils_no_result),
        cmocka_unit_test(wrong_settings_are_refused_and_leave_both_models_free),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
