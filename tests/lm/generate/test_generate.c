/* When generation stops and what it streams, on a model that counts through the alphabet. */
#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <string.h>

/* What the callbacks saw: each piece of text and "|", then "[text/token count/reason]". */
static text_buffer transcript;

static pli_status note_text(void *context, int64_t index, const char *text, size_t length) {
    (void)index;
    text_printf(context, "%.*s|", (int)length, text);
    return PLI_OK;
}

static pli_status note_result(void *context, const pli_generation *result) {
    text_printf(context, "[%s/%zu/%s]", result->text, result->count,
                pli_stop_reason_name(result->stop));
    return PLI_OK;
}

static pli_model *counter(const char *config, const char *generation_config) {
    tiny_model spec = {.counting = true, .config = config, .generation_config = generation_config};
    pli_model *model = tiny_model_interpret(tiny_model_write(spec));
    assert_made(model);
    return model;
}

/* Commas separate the prompts. */
static pli_status generate(pli_model *model, const char *prompts, pli_generate_options options) {
    pli_data *data = pli_data_new();
    for (const char *end = prompts; *end || end == prompts; prompts = end + 1) {
        end = strchrnul(prompts, ',');
        assert_ok(pli_data_add_text(data, prompts, (size_t)(end - prompts)));
    }
    options.size = sizeof options;
    options.on_result = note_result;
    options.callback_context = &transcript;
    text_truncate(&transcript, 0);
    pli_status status = pli_generate(model, data, &options, NULL);
    pli_data_free(data);
    return status;
}

#define OPTIONS(...) ((pli_generate_options){__VA_ARGS__})
#define STOPS(...) \
    .stops = (const char *[]){__VA_ARGS__}, .stop_count = COUNT_OF(((const char *[]){__VA_ARGS__}))

static void assert_gives(pli_model *model, const char *prompts, pli_generate_options options,
                         const char *wanted) {
    assert_ok(generate(model, prompts, options));
    assert_string_equal(text_string(&transcript), wanted);
}

TEST(each_reason_to_stop) {
    pli_model *model = counter(NULL, NULL);
    assert_gives(model, "y", OPTIONS(.on_text = note_text), "z|€| |END|[z€ END/7/eos]");
    assert_gives(model, "y", OPTIONS(.max_tokens = PLI_SET(7)), "[z€ END/7/eos]");
    assert_gives(model, "y", OPTIONS(.max_tokens = PLI_SET(9), .ignore_eos = true),
                 "[z€ ENDab/9/length]");
    assert_gives(model, "y", OPTIONS(.max_tokens = PLI_SET(3)), "[z\uFFFD/3/length]");
    assert_gives(model, "a", OPTIONS(.max_tokens = PLI_SET(0)), "[/0/length]");
    assert_gives(model, "ab,abcde", OPTIONS(.context = 5), "[cde/3/context][/0/context]");
    pli_model_free(model);
}

TEST(a_continuation_keeps_its_leading_space) {
    text_buffer file = {0};
    const char *folder = tiny_model_write((tiny_model){.counting = true});
    assert_ok(file_read(TEST_DATA "/tokenizers/byte_fallback.json", &file));
    testing_write(folder, "tokenizer.json", file.bytes, file.length);
    text_free(&file);
    pli_model *model = tiny_model_open(folder);
    assert_gives(model, "aab", OPTIONS(.max_tokens = PLI_SET(1)), "[ ab/1/length]");
    pli_model_free(model);
}

TEST(stop_strings_are_never_streamed) {
    pli_model *model = counter(NULL, NULL);
    assert_gives(model, "a", OPTIONS(.on_text = note_text, STOPS("cdx", "fgh")),
                 "b|cde|[bcde/7/text]");
    assert_gives(model, "z", OPTIONS(.on_text = note_text, STOPS("€ E")), "[/5/text]");
    assert_gives(model, "z", OPTIONS(.on_text = note_text, STOPS("N")), "€| |E|[€ E/5/text]");
    assert_gives(model, "a", OPTIONS(.on_text = note_text, .max_tokens = PLI_SET(3), STOPS("cde")),
                 "b|cd|[bcd/3/length]");
    pli_model_free(model);
}

TEST(text_and_results_come_in_the_order_of_the_records) {
    pli_model *model = counter(NULL, NULL);
    assert_gives(model, "a,d,b", OPTIONS(.on_text = note_text, STOPS("f")),
                 "b|c|d|e|[bcde/5/text]e|[e/2/text]cde|[cde/4/text]");
    pli_model_free(model);
}

TEST(generation_config_overrides_config) {
    pli_model *model = counter("{\"eos_token_id\": 2}", "{\"eos_token_id\": [2, 9]}");
    assert_gives(model, "a,g", OPTIONS(0), "[bc/2/eos][hij/3/eos]");
    pli_model_free(model);

    model = counter("{\"eos_token_id\": 2}", "{\"max_new_tokens\": 4, \"stop_strings\": \"x\"}");
    assert_gives(model, "a,g,v", OPTIONS(0), "[bc/2/eos][hijk/4/length][w/2/text]");
    assert_gives(model, "g", OPTIONS(.max_tokens = PLI_SET(1)), "[h/1/length]");
    pli_model_free(model);

    model = counter("{\"max_length\": 4}", NULL);
    assert_gives(model, "ab", OPTIONS(0), "[cd/2/length]");
    assert_int_equal(generate(model, "abcd", OPTIONS(0)), PLI_ERROR_ARGUMENT);
    assert_error_has("max_length is 4");
    pli_model_free(model);
}

TEST(a_model_may_ask_for_sampling) {
    pli_model *model =
        counter(NULL, "{\"do_sample\": true, \"temperature\": 9, \"max_new_tokens\": 6}");
    const char *greedy = "[bcdefg/6/length]";
    assert_gives(model, "a", OPTIONS(.temperature = PLI_SET(0)), greedy);
    assert_gives(model, "a", OPTIONS(.top_k = PLI_SET(1)), greedy);
    assert_gives(model, "a", OPTIONS(.top_p = PLI_SET(0)), greedy);

    assert_ok(generate(model, "a", OPTIONS(.seed = 8)));
    char *alone = text_take(&transcript);
    assert_string_not_equal(alone, greedy);
    assert_ok(generate(model, "a,a", OPTIONS(.seed = 7)));
    assert_string_equal(strchr(transcript.bytes, ']') + 1, alone);
    assert_int_not_equal(strncmp(transcript.bytes, alone, strlen(alone)), 0);
    mem_free(alone);
    pli_model_free(model);
}

TEST(settings_that_would_change_the_tokens_are_refused) {
    pli_model *model = counter(NULL, "{\"top_h\": 0.1, \"num_beams\": 1, \"suppress_tokens\": []}");
    assert_ok(generate(model, "z", OPTIONS(0)));
    assert_int_equal(generate(model, "z", OPTIONS(.temperature = PLI_SET(1))),
                     PLI_ERROR_UNSUPPORTED);
    assert_error_has("generation_config.json: top_h");
    pli_model_free(model);

    static const char *const cases[][2] = {{"encoder_repetition_penalty", "1.5"},
                                           {"encoder_no_repeat_ngram_size", "2"},
                                           {"watermarking_config", "{\"bias\": 2}"},
                                           {"token_healing", "true"},
                                           {"force_words_ids", "[[1]]"},
                                           {"dola_layers", "\"high\""},
                                           {"max_time", "5"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char settings[64];
        snprintf(settings, sizeof settings, "{\"%s\": %s}", cases[i][0], cases[i][1]);
        model = counter(NULL, settings);
        assert_int_equal(generate(model, "z", OPTIONS(0)), PLI_ERROR_UNSUPPORTED);
        assert_error_has(cases[i][0]);
        pli_model_free(model);
    }
}

TEST(beams_follow_the_model_unless_they_are_set) {
    pli_model *model = counter(NULL, "{\"num_beams\": 3, \"max_new_tokens\": 3}");
    assert_gives(model, "a", OPTIONS(.on_text = note_text), "bcd|[bcd/3/length]");
    assert_gives(model, "a", OPTIONS(.on_text = note_text, .beams = 1), "b|c|d|[bcd/3/length]");
    assert_gives(model, "a", OPTIONS(.beams = 100, .context = 3), "[bc/2/context]");
    pli_model_free(model);

    model = counter(NULL, "{\"do_sample\": true, \"temperature\": 9, \"early_stopping\": false}");
    assert_gives(model, "z", OPTIONS(.beams = 2, .max_tokens = PLI_SET(6)), "[€ END/6/eos]");
    pli_model_free(model);

    model = counter(NULL, "{\"num_beam_groups\": 2}");
    assert_ok(generate(model, "z", OPTIONS(0)));
    assert_int_equal(generate(model, "z", OPTIONS(.beams = 2)), PLI_ERROR_UNSUPPORTED);
    assert_error_has("num_beam_groups");
    pli_model_free(model);
}

static pli_status refuse_text(void *context, int64_t index, const char *text, size_t length) {
    (void)context, (void)index, (void)text, (void)length;
    return pli_fail(PLI_ERROR_IO, "no more");
}

TEST(a_refusal_leaves_the_model_as_it_was) {
    pli_model *model = counter(NULL, NULL);
    const struct {
        const char *prompts;
        pli_generate_options options;
        const char *message, *delivered;
    } cases[] = {
        {"a,abcde,b",
         {.context = 4},
         "record 1: the prompt has 5 tokens, more than the context of 4",
         "[bcd/3/context]"},
        {"", {0}, "the prompt is empty", ""},
        {"a", {.temperature = PLI_SET(-1)}, "temperature", ""},
        {"a", {.top_p = PLI_SET(1.5)}, "top_p", ""},
        {"a", {.repetition_penalty = PLI_SET(0)}, "repetition_penalty", ""},
        {"a", {.chunk = -1}, "chunk (-1)", ""},
        {"a", {STOPS("")}, "empty", ""},
        {"a", {STOPS("\x82")}, "UTF-8", ""},
        {"a,b", {.on_text = refuse_text}, "no more", ""},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_int_not_equal(generate(model, cases[i].prompts, cases[i].options), PLI_OK);
        assert_error_has(cases[i].message);
        assert_string_equal(text_string(&transcript), cases[i].delivered);
        assert_gives(model, "z", OPTIONS(0), "[€ END/6/eos]");
    }
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_reason_to_stop),
        cmocka_unit_test(a_continuation_keeps_its_leading_space),
        cmocka_unit_test(stop_strings_are_never_streamed),
        cmocka_unit_test(text_and_results_come_in_the_order_of_the_records),
        cmocka_unit_test(generation_config_overrides_config),
        cmocka_unit_test(a_model_may_ask_for_sampling),
        cmocka_unit_test(settings_that_would_change_the_tokens_are_refused),
        cmocka_unit_test(beams_follow_the_model_unless_they_are_set),
        cmocka_unit_test(a_refusal_leaves_the_model_as_it_was),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    text_free(&transcript);
    return failed;
}
