/* The pliant program from outside: its output, messages and exit statuses. */
#include "base/memory.h"
#include "cli/command_runner.h"
#include "support/tiny_model.h"

#include <limits.h>
#include <stdlib.h>

static const char *counter; /* the folder of a model that counts through the alphabet */

TEST(help_and_version) {
    assert_prints(PLIANT("--version"), "pliant " PLI_VERSION "\n");
    assert_int_equal(PLIANT("--help"), 0);
    assert_text_has(out.bytes, "generate", "score", "tokenize");
    assert_int_equal(PLIANT("score", "--help"), 0);
    assert_text_has(out.bytes, "--text TEXT", "--chunk N");
    assert_null(strstr(out.bytes, "--temperature"));
    assert_int_equal(PLIANT("help", "convert"), 0);
    assert_text_has(out.bytes, "Usage: pliant convert", "|int8|int4");
    assert_fails(PLIANT("help", "translate"), 2, "unknown command \"translate\"");
}

TEST(wrong_usage_is_status_2) {
    assert_int_equal(PLIANT(NULL), 2);
    assert_fails(PLIANT("translate"), 2, "unknown command \"translate\"");
    assert_fails(PLIANT("generate", "--prompt", "a"), 2, "MODEL is missing");
    assert_fails(PLIANT("generate", counter), 2, "exactly one of --prompt, --ids and --data");
    assert_fails(PLIANT("score", counter, "--text=a", "--ids=1"), 2, "exactly one of");
    assert_fails(PLIANT("score", counter, "--text=a", "--text=b"), 2, "--text is given twice");
    assert_fails(PLIANT("score", counter, "--text", "a", "b"), 2, "unexpected argument \"b\"");
    assert_fails(PLIANT("score", counter, "--top-k=3"), 2, "unknown option --top-k");
    assert_fails(PLIANT("score", counter, "--text"), 2, "--text needs a value");
    assert_fails(PLIANT("score", counter, "--ids", "1,x"), 2, "not \"1,x\"");
    assert_fails(PLIANT("score", counter, "--ids=1", "--chunk=0"), 2, "--chunk needs");
    assert_fails(PLIANT("score", counter, "--ids=1", "--kv=f"), 2, "one of f32|bf16|f16");
    assert_fails(PLIANT("generate", counter, "--ids=1", "--top-p=nan"), 2, "from 0 to 1");
}

TEST(tokenize_needs_only_a_tokenizer) {
    char path[PATH_MAX];
    text_buffer tokenizer = {0};
    snprintf(path, sizeof path, "%s/tokenizer.json", counter);
    assert_ok(file_read(path, &tokenizer));
    const char *folder = testing_folder();
    testing_write(folder, "tokenizer.json", tokenizer.bytes, tokenizer.length);
    text_free(&tokenizer);

    assert_prints(PLIANT("tokenize", folder, "--text", "ab €"), "0,1,29,26,27,28\n");
    next_input = "{\"text\": \"c\"}\n{\"text\": \"\"}\n";
    int status = PLIANT("tokenize", folder, "--data", "-", "--json");
    assert_true(take_summary("compiles") == 0);
    assert_prints(status, "{\"ids\":[2],\"line\":1}\n{\"ids\":[],\"line\":2}\n");
}

TEST(generate_prints_text_or_json) {
    assert_prints(PLIANT("generate", counter, "--prompt=a", "--max-tokens=3", "--kv=int8"),
                  "bcd\n");
    assert_prints(PLIANT("generate", counter, "--prompt", "w", "--stop", "EN", "--stop", "q"),
                  "xyz€ \n");
    next_input = "{\"text\": \"a\"}\n{\"ids\": [29]}\n{\"prompt\": \"k\", \"completion\": \"z\"}\n";
    int status = PLIANT("generate", counter, "--data=-", "--json", "--max-tokens=2", "--kv=f16",
                        "--weights=bf16", "--device=cpu");
    assert_true(take_summary("compiles") == 1);
    assert_prints(status, "{\"ids\":[1,2],\"text\":\"bc\",\"stop\":\"length\",\"line\":1}\n"
                          "{\"ids\":[30,31],\"text\":\"END\",\"stop\":\"eos\",\"line\":2}\n"
                          "{\"ids\":[11,12],\"text\":\"lm\",\"stop\":\"length\",\"line\":3}\n");
}

TEST(a_conversation_computes_only_what_is_new) {
    static const char template[] = "{% for m in messages %}{{ m.content }}"
                                   "{{ ' a' if m.role == 'user' else ' ' }}{% endfor %}";
    const char *model = tiny_model_write((tiny_model){.counting = true});
    assert_fails(PLIANT("generate", model, "--chat"), 1, "has no chat template");
    testing_write(model, "chat_template.jinja", template, strlen(template));
    assert_prints(PLIANT("tokenize", model, "--chat", "--system=b", "--text=c"), "1,29,2,29,0\n");
    assert_prints(PLIANT("generate", model, "--chat", "--prompt=x", "--max-tokens=2"), "bc\n");
    next_input = "zzzzzzzzzz\r\n\nyy\n";
    assert_int_equal(PLIANT("generate", model, "--chat", "--max-tokens=2", "--json"), 0);
    assert_int_equal(summary_number("records"), 2);
    /* "zzzzzzzzzz a", and then from the answer's last token on: "c yy a". */
    assert_int_equal(take_summary("prefill_tokens"), 12 + 6);
    assert_text_has(out.bytes, "\"text\":\"bc\"");
}

/* Runs the command with no seed, and then with the one that it names. */
static void assert_seed_repeats(const char *model, const char *source, const char *input) {
#define SAMPLE(...)                                                                         \
    (next_input = input,                                                                    \
     PLIANT("generate", model, source, "--temperature=9", "--max-tokens=9", "--ignore-eos", \
            "--num-return-sequences=2", "--json", __VA_ARGS__))
    assert_int_equal(SAMPLE("--"), 0);
    char seed[32];
    snprintf(seed, sizeof seed, "%.0f", take_summary("seed"));
    assert_text_has(err.bytes, "--seed ", seed);
    assert_text_has(out.bytes, "\"sequence\":1,\"seed\":", seed);
    char *first = text_take(&out);
    for (int with_seed = 0; with_seed < 2; with_seed++) {
        assert_int_equal(with_seed ? SAMPLE("--seed", seed) : SAMPLE("--"), 0);
        take_summary("seed");
        size_t compared = with_seed ? out.length : strcspn(first, "]");
        assert_int_equal(strncmp(out.bytes, first, compared) == 0, with_seed);
    }
    mem_free(first);
    assert_int_equal(SAMPLE("--seed=0"), 0);
    assert_true(take_summary("seed") == 0);
    assert_text_has(out.bytes, "\"sequence\":1,\"seed\":3");
}

TEST(sampling_with_no_seed_names_a_new_one) {
    static const char template[] = "{% for m in messages %}{{ m.role }}{% endfor %}";
    const char *model = tiny_model_write((tiny_model){.counting = true});
    testing_write(model, "chat_template.jinja", template, strlen(template));
    assert_seed_repeats(model, "--data=-", "a\nb\n");
    assert_seed_repeats(model, "--chat", "a\nb\n");
}

TEST(ids_need_no_tokenizer) {
    const char *folder = tiny_model_write((tiny_model){.counting = true, .no_tokenizer = true});
    assert_prints(PLIANT("generate", folder, "--ids", "3, 28"), "29,30,31\n");
    assert_fails(PLIANT("generate", folder, "--prompt", "a"), 1, "has no tokenizer.json");
}

TEST(scores_round_trip) {
    const char *folder = tiny_model_write((tiny_model){0});
    pli_model *model = pli_model_load(folder, NULL);
    pli_data *data = pli_data_new();
    assert_made(model);
    assert_ok(pli_data_add_text(data, "pliant", 6));
    tiny_scores wanted = tiny_score(model, data, 0, 0);
    pli_model_free(model);

    assert_int_equal(PLIANT("score", folder, "--text", "pliant", "--json"), 0);
    assert_true(take_summary("state_bytes") > 0);
    json_t *result = json_loads(out.bytes, 0, NULL), *list = json_object_get(result, "logprobs");
    assert_int_equal(json_array_size(list), 5);
    for (size_t i = 0; i < 5; i++)
        assert_true((float)json_number_value(json_array_get(list, i)) == wanted.logprobs[i]);
    json_decref(result);
}

static void assert_model_refused(const char *folder, const char *message) {
    assert_fails(PLIANT("score", folder, "--ids", "1,2"), 1, message);
}

TEST(a_bad_model_is_status_1) {
    assert_model_refused(tiny_model_write((tiny_model){.config = "{\"vocab_size\": 40}"}),
                         "embed_tokens.weight is f32[32,12]");
    assert_model_refused(tiny_model_write((tiny_model){.family = "mamba"}), "\"mamba\"");
    static const char *const files[] = {"config.json", "tokenizer.json", "model.safetensors"};
    for (int i = 0; i < 3; i++) {
        const char *folder = tiny_model_write((tiny_model){0});
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, files[i]);
        assert_int_equal(truncate(path, i == 2 ? 5000 : 100), 0);
        assert_model_refused(folder, files[i]);
        assert_int_equal(unlink(path), 0);
        if (i != 1) assert_model_refused(folder, files[i]);
    }
}

TEST(bad_input_is_status_1) {
    assert_fails(PLIANT("generate", counter, "--ids", "1,32"), 1,
                 "id 32 (at position 1) is out of");
    assert_fails(PLIANT("score", counter, "--ids", "4294967297"), 1, "4294967297 is out of range");
    assert_fails(PLIANT("score", counter, "--data", "absent.jsonl"), 1, "absent.jsonl");
    char record[256];
    snprintf(record, sizeof record, "\n{\"text\": \"%129s\"}", "");
    next_input = record;
    assert_fails(PLIANT("generate", counter, "--data", "-"), 1,
                 "standard input:2: the prompt has 129 tokens, more than the context of 128");
    setenv("CUDA_VISIBLE_DEVICES", "", 1); /* so that this machine lacks a driver or a GPU */
    assert_fails(PLIANT("score", counter, "--ids=1", "--device=cuda"), 1, "CUDA");
}

TEST(a_failed_write_is_status_1) {
    next_output_path = "/dev/full";
    assert_fails(PLIANT("generate", counter, "--prompt=a"), 1, "standard output: No space left");
    next_output_path = "/dev/full";
    assert_fails(PLIANT("--version"), 1, "cannot write to standard output");
}

static int write_model(void **state) {
    (void)state;
    counter = tiny_model_write((tiny_model){.counting = true});
    return setenv("HF_HUB_OFFLINE", "1", true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(help_and_version),
        cmocka_unit_test(wrong_usage_is_status_2),
        cmocka_unit_test(tokenize_needs_only_a_tokenizer),
        cmocka_unit_test(generate_prints_text_or_json),
        cmocka_unit_test(a_conversation_computes_only_what_is_new),
        cmocka_unit_test(sampling_with_no_seed_names_a_new_one),
        cmocka_unit_test(ids_need_no_tokenizer),
        cmocka_unit_test(scores_round_trip),
        cmocka_unit_test(a_bad_model_is_status_1),
        cmocka_unit_test(bad_input_is_status_1),
        cmocka_unit_test(a_failed_write_is_status_1),
    };
    int failed = cmocka_run_group_tests(tests, write_model, NULL);
    text_free(&out);
    text_free(&err);
    return failed;
}
