/* Bans, seeds, several results for a prompt, and batches of thousands. */
#include "base/memory.h"
#include "base/scalar.h"
#include "base/text.h"
#include "lm/generate/generator.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define REQUEST(...) (&(pli_request_options){.size = sizeof(pli_request_options), __VA_ARGS__})
#define IDS(...) ((pli_tokens){(int32_t[]){__VA_ARGS__}, COUNT_OF(((int32_t[]){__VA_ARGS__})), 0})

enum { MOST_RESULTS = 8 };

typedef struct {
    int count;
    pli_generation results[MOST_RESULTS]; /* without their pointers */
    char texts[MOST_RESULTS][64];
    int64_t records;
} outcome;

static pli_status keep(void *context, const pli_generation *result) {
    outcome *all = context;
    assert_true(all->count < MOST_RESULTS);
    for (size_t i = 0; i < result->count; i++)
        all->texts[all->count][i] = (char)('a' + result->ids[i]);
    all->results[all->count++] = *result;
    return PLI_OK;
}

/* Spaces separate the prompts. */
static pli_status run(pli_model *model, const char *prompts, const pli_request_options *request,
                      outcome *all) {
    pli_data *data = pli_data_new();
    for (size_t length; (length = strcspn(prompts, " ")); prompts += length + !!prompts[length])
        assert_ok(pli_data_add_text(data, prompts, length));
    *all = (outcome){0};
    pli_generate_options options = {
        .size = sizeof options, .on_result = keep, .callback_context = all, .request = request};
    pli_throughput work = {.size = sizeof work};
    pli_status status = pli_generate(model, data, &options, &work);
    all->records = work.records;
    pli_data_free(data);
    return status;
}

static outcome generate(pli_model *model, const char *prompts, const pli_request_options *request) {
    outcome all;
    assert_ok(run(model, prompts, request, &all));
    return all;
}

static pli_model *model_with(bool counting, const char *settings) {
    return tiny_model_open(
        tiny_model_write((tiny_model){.counting = counting, .generation_config = settings}));
}

/* ---- Bans ---- */

TEST(repeated_ngrams_are_those_of_a_plain_search) {
    enum { LENGTH = 200, LETTERS = 3 };
    int32_t ids[LENGTH];
    for (int i = 0; i < LENGTH; i++) ids[i] = (int32_t)int_mod(random_bits(1, i % 70), LETTERS);
    int banned = 0;
    for (size_t n = 1; n < 12; n++)
        for (size_t count = 1; count <= LENGTH; count++) {
            float found[LETTERS] = {0}, wanted[LETTERS] = {0};
            token_bans_apply(&(token_bans){.ngram = n}, found, LETTERS,
                             &(pli_tokens){ids, count, 0}, 1);
            for (size_t i = 0; i + n <= count; i++)
                if (memcmp(ids + i, ids + count + 1 - n, (n - 1) * sizeof *ids) == 0)
                    wanted[ids[i + n - 1]] = -INFINITY;
            assert_memory_equal(found, wanted, sizeof found);
            banned += found[0] < 0;
        }
    assert_in_range(banned, 500, 2000);
}

/* The counting model goes through the alphabet. A dot is where it must choose another letter. */
TEST(the_file_bans_tokens_and_options_replace_its_lists) {
    static const char *const cases[][3] = {
        {"\"suppress_tokens\": [3, 99]", "b", "c."},
        {"\"begin_suppress_tokens\": [2]", "b", "."},
        {"\"begin_suppress_tokens\": [2]", "a", "bcde"},
        {"\"bad_words_ids\": [[1, 2, 3], [5]]", "b", "c."},
        {"\"bad_words_ids\": [[1, 2, 3], [5]]", "c", "de."},
        {"\"no_repeat_ngram_size\": 2", "dea", "bcd."},
        {"\"eos_token_id\": 3, \"bad_words_ids\": [[3]]", "b", "cd"},
        {"\"eos_token_id\": 3, \"min_length\": 3", "b", "c."},
        {"\"eos_token_id\": 3, \"min_length\": 3", "ab", "cd"},
        {"\"eos_token_id\": 3, \"min_length\": 9, \"min_new_tokens\": 1", "b", "cd"},
    };
    const pli_request_options *none =
        REQUEST(.min_tokens = PLI_SET(0), .no_repeat_ngram_size = PLI_SET(0), .ignore_eos = true,
                .suppress_tokens = &(pli_tokens){0}, .bad_words_ids = &(pli_tokens){0});
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char settings[128];
        snprintf(settings, sizeof settings, "{\"max_new_tokens\": 4, %s}", cases[i][0]);
        pli_model *model = model_with(true, settings);
        const char *prompt = cases[i][1];
        outcome all = generate(model, prompt, NULL);
        char *text = all.texts[0], *at = text;
        while (*at && *at == prompt[strlen(prompt) - 1] + 1 + (at - text)) at++;
        if (*at) memcpy(at, ".", 2);
        assert_string_equal(text, cases[i][2]);
        all = generate(model, "dea", none);
        assert_string_equal(all.texts[0], "bcde");
        pli_model_free(model);
    }
}

TEST(wrong_settings_are_refused_by_name) {
    int32_t every[TINY_VOCABULARY];
    for (int i = 0; i < TINY_VOCABULARY; i++) every[i] = i;
    const pli_tokens *all_tokens = &(pli_tokens){every, TINY_VOCABULARY, 0};
    const struct {
        const char *settings;
        const pli_request_options *request;
        const char *message;
    } cases[] = {
        {NULL, REQUEST(.suppress_tokens = all_tokens), "ban them all"},
        {NULL, REQUEST(.suppress_tokens = all_tokens, .beams = 2), "ban them all"},
        {NULL, REQUEST(.suppress_tokens = &IDS(32)), "suppress_tokens has the id 32"},
        {NULL, REQUEST(.bad_word_count = 1), "bad_word_count"},
        {NULL, REQUEST(.min_p = PLI_SET(1.5)), "min_p must be from 0 to 1"},
        {NULL, REQUEST(.typical_p = PLI_SET(0)), "typical_p"},
        {NULL, REQUEST(.min_tokens = PLI_SET(-1)), "min_tokens"},
        {NULL, REQUEST(.length_penalty = PLI_SET(2)), "set beams"},
        {NULL, REQUEST(.length_penalty = PLI_SET(NAN), .beams = 2), "length_penalty"},
        {NULL, REQUEST(.num_return_sequences = -1), "num_return_sequences must be"},
        {NULL, REQUEST(.num_return_sequences = 3, .beams = 2), "as many beams"},
        {"{\"max_new_tokens\": 1}", REQUEST(.num_return_sequences = 33, .beams = 33), "only 32"},
        {"{\"num_return_sequences\": 3}", NULL, "num_return_sequences is 3"},
        {"{\"bad_words_ids\": [1, 2]}", NULL, "bad_words_ids has 1, which is not a list"},
        {"{\"bad_words_ids\": [[1, 32]]}", NULL, "bad_words_ids has the id 32"},
        {"{\"suppress_tokens\": [\"a\"]}", NULL, "generation_config.json: suppress_tokens"},
        {"{\"do_sample\": true, \"min_p\": 2}", NULL, "generation_config.json: min_p"},
        {"{\"num_beams\": 2, \"early_stopping\": \"soon\"}", NULL, "early_stopping"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        pli_model *model = model_with(true, cases[i].settings);
        outcome all;
        assert_int_not_equal(run(model, "a", cases[i].request, &all), PLI_OK);
        assert_error_has(cases[i].message);
        assert_int_equal(all.count, 0);
        pli_model_free(model);
    }
}

/* ---- Seeds and sequences ---- */

#define SAMPLING \
    "{\"do_sample\": true, \"temperature\": 9, \"max_new_tokens\": 12, \"eos_token_id\": null"

TEST(a_call_with_no_seed_has_a_new_one_and_reports_it) {
    pli_model *model = model_with(false, SAMPLING "}");
    outcome first = generate(model, "a b", NULL), second = generate(model, "a", NULL);
    assert_string_not_equal(first.texts[0], second.texts[0]);
    assert_true(first.results[0].sampled && first.results[0].seed < UINT64_C(1) << 53);
    second = generate(model, "b", REQUEST(.seed = first.results[1].seed));
    assert_string_equal(first.texts[1], second.texts[0]);

    first = generate(model, "a", REQUEST(.has_seed = true));
    second = generate(model, "a", REQUEST(.has_seed = true));
    assert_string_equal(first.texts[0], second.texts[0]);
    assert_true(first.results[0].seed == 0);
    assert_false(generate(model, "a", REQUEST(.temperature = PLI_SET(0))).results[0].sampled);
    pli_model_free(model);
}

TEST(an_option_of_sampling_makes_a_greedy_model_sample) {
    pli_model *model = model_with(false, "{\"max_new_tokens\": 3, \"temperature\": 0}");
    const pli_request_options *requests[] = {
        REQUEST(.top_k = PLI_SET(9)), REQUEST(.top_p = PLI_SET(0.9)),
        REQUEST(.min_p = PLI_SET(0.1)), REQUEST(.typical_p = PLI_SET(0.9))};
    for (int i = 0; i < COUNT_OF(requests); i++)
        assert_true(generate(model, "a", requests[i]).results[0].sampled);
    pli_model_free(model);
}

TEST(each_sample_of_a_record_is_delivered) {
    pli_model *model = model_with(false, SAMPLING ", \"num_return_sequences\": 3}");
    outcome all = generate(model, "abcdefghijk b", REQUEST(.seed = 10));
    assert_true(all.count == 6 && all.records == 2);
    for (int i = 0; i < all.count; i++) {
        const pli_generation *result = &all.results[i];
        assert_true(result->index == i / 3 && result->sequence == i % 3 && result->sequences == 3);
        assert_int_equal(result->seed, 10 + i);
        outcome alone = generate(model, i < 3 ? "abcdefghijk" : "b",
                                 REQUEST(.seed = result->seed, .num_return_sequences = 1));
        assert_string_equal(all.texts[i], alone.texts[0]);
        assert_string_not_equal(all.texts[i], all.texts[(i + 1) % 6]);
    }
    pli_model_free(model);
}

static void note_updates(pli_generator *generator, text_buffer *seen) {
    for (const pli_request_update *update; (update = pli_generator_next_update(generator));)
        text_printf(seen, "%" PRId64 ".%" PRId64 ":%zu%s ", update->request, update->sequence,
                    update->count,
                    update->result  ? "!"
                    : update->error ? "?"
                                    : "");
}

TEST(a_request_gives_one_sequence_after_another) {
    pli_model *model = model_with(false, SAMPLING "}");
    pli_generator *generator = pli_generator_new(model, NULL);
    int32_t rest[TINY_VOCABULARY - 2];
    for (int i = 0; i < COUNT_OF(rest); i++) rest[i] = 2 + i;
    const pli_request_options *requests[] = {
        REQUEST(.max_tokens = PLI_SET(2), .num_return_sequences = 3),
        REQUEST(.max_tokens = PLI_SET(2), .num_return_sequences = 2, .beams = 3),
        REQUEST(.max_tokens = PLI_SET(0), .num_return_sequences = 2),
        REQUEST(.max_tokens = PLI_SET(0), .num_return_sequences = 2, .beams = 2),
        REQUEST(.num_return_sequences = 2, .no_repeat_ngram_size = PLI_SET(1),
                .suppress_tokens = &(pli_tokens){rest, COUNT_OF(rest), 0}),
        REQUEST(.num_return_sequences = 20),
    };
    for (int i = 0; i < COUNT_OF(requests); i++)
        assert_ok(pli_generator_submit(generator, (int32_t[]){1}, 1, requests[i], NULL));
    text_buffer seen = {0};
    for (int step = 0; step < 3; step++) {
        assert_ok(pli_generator_step(generator));
        note_updates(generator, &seen);
        if (step == 0) assert_ok(pli_generator_cancel(generator, 5));
    }
    assert_string_equal(text_string(&seen), "0.0:1 2.0:0! 2.1:0! 3.0:0! 3.1:0! 4.0:1 5.0:1 "
                                            "0.0:1! 0.1:2! 0.2:2! 1.0:2! 1.1:2! 4.0:0? ");
    assert_null(generator->batch.all.first);
    text_free(&seen);
    pli_generator_free(generator);
    pli_model_free(model);
}

TEST(requests_with_no_seed_differ) {
    pli_model *model = model_with(false, SAMPLING "}");
    pli_generator *generator = pli_generator_new(model, NULL);
    for (int i = 0; i < 2; i++)
        assert_ok(pli_generator_submit(generator, (int32_t[]){1}, 1, NULL, NULL));
    outcome all = {0};
    for (int step = 0; step < 12; step++) assert_ok(pli_generator_step(generator));
    for (const pli_request_update *update; (update = pli_generator_next_update(generator));)
        keep(&all, update->result);
    assert_true(all.count == 2 && all.results[0].seed != all.results[1].seed);
    assert_string_not_equal(all.texts[0], all.texts[1]);
    pli_generator_free(generator);
    pli_model_free(model);
}

/* ---- Large batches ---- */

/* Each family of prompts has 12 tokens in common, and the families are shuffled. */
TEST(a_request_finds_its_prefix_without_meeting_every_other) {
    enum { ROWS = 2048, DEPTH = 2 * 11, FAMILIES = TINY_VOCABULARY, COMMON = 12 };
    pli_model *model = pli_model_load(tiny_model_write((tiny_model){.no_tokenizer = true}), NULL);
    pli_generator_options options = {.size = sizeof options, .batch_size = ROWS};
    pli_generator *generator = pli_generator_new(model, &options);
    assert_made(generator);
    for (int row = 0; row < ROWS; row++) {
        int32_t ids[COMMON + 1] = {(int32_t)int_mod(random_bits(0, row), FAMILIES)};
        ids[COMMON] = (int32_t)int_mod(random_bits(1, row), TINY_VOCABULARY);
        assert_ok(pli_generator_submit(generator, ids, COMMON + 1,
                                       REQUEST(.max_tokens = PLI_SET(1)), NULL));
    }
    for (int results = 0; results < ROWS;) {
        assert_ok(pli_generator_step(generator));
        while (pli_generator_next_update(generator)) results++;
    }
    assert_int_equal(generator->batch.throughput.prefill_tokens, FAMILIES * COMMON + ROWS);
    assert_in_range(generator->batch.prefix_probes, ROWS, ROWS * DEPTH);
    pli_generator_free(generator);
    pli_model_free(model);
}

TEST(rows_of_the_cache_are_reused_by_later_requests_and_beams) {
    pli_model *model = model_with(false, "{\"max_new_tokens\": 4}");
    pli_generator_options options = {.size = sizeof options, .batch_size = 2};
    pli_generator *generator = pli_generator_new(model, &options);
    for (int32_t id = 0; id < 10; id++)
        assert_ok(pli_generator_submit(generator, &id, 1, REQUEST(.beams = 3), NULL));
    while (generator->batch.all.first) {
        assert_ok(pli_generator_step(generator));
        while (pli_generator_next_update(generator)) continue;
    }
    assert_in_range(pli_kv_cache_rows(model->cache), 2 * 3, 3 * 3);
    pli_generator_free(generator);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(repeated_ngrams_are_those_of_a_plain_search),
        cmocka_unit_test(the_file_bans_tokens_and_options_replace_its_lists),
        cmocka_unit_test(wrong_settings_are_refused_by_name),
        cmocka_unit_test(a_call_with_no_seed_has_a_new_one_and_reports_it),
        cmocka_unit_test(an_option_of_sampling_makes_a_greedy_model_sample),
        cmocka_unit_test(each_sample_of_a_record_is_delivered),
        cmocka_unit_test(a_request_gives_one_sequence_after_another),
        cmocka_unit_test(requests_with_no_seed_differ),
        cmocka_unit_test(a_request_finds_its_prefix_without_meeting_every_other),
        cmocka_unit_test(rows_of_the_cache_are_reused_by_later_requests_and_beams),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
