/* pliant generate: log-probabilities and speculation. */
#include "cli/command_runner.h"
#include "support/tiny_model.h"

static const char *model;

static json_t *line_of_output(int index) {
    const char *line = out.bytes;
    while (index-- > 0) line = strchr(line, '\n') + 1;
    json_t *object = json_loads(line, JSON_DISABLE_EOF_CHECK, NULL);
    assert_non_null(object);
    return object;
}

static json_t *item(const json_t *object, const char *key, size_t index) {
    json_t *found = json_array_get(json_object_get(object, key), index);
    assert_non_null(found);
    return found;
}

TEST(log_probabilities_are_those_of_score) {
    assert_int_equal(
        PLIANT("generate", model, "--ids=3", "--max-tokens=2", "--top-logprobs=2", "--json"), 0);
    json_t *generated = line_of_output(0);
    assert_int_equal(PLIANT("score", model, "--ids=3,4,5", "--json"), 0);
    json_t *scored = line_of_output(0);
    for (size_t i = 0; i < 2; i++) {
        const json_t *best = json_array_get(item(generated, "top_logprobs", i), 0);
        assert_true(json_equal(item(generated, "logprobs", i), item(scored, "logprobs", i)));
        assert_true(json_equal(json_object_get(best, "logprob"), item(scored, "logprobs", i)));
        assert_true(json_equal(json_object_get(best, "id"), item(generated, "ids", i)));
    }
    assert_int_equal(PLIANT("generate", model, "--ids=3", "--max-tokens=1", "--logprobs"), 0);
    json_t *plain = json_loads(out.bytes + strlen("e\n"), JSON_DECODE_ANY, NULL);
    assert_true(json_equal(plain, item(scored, "logprobs", 0)));
    assert_fails(PLIANT("generate", model, "--ids=3", "--top-logprobs=2"), 1, "needs --json");
    json_decref(plain);
    json_decref(generated);
    json_decref(scored);
}

TEST(speculation_changes_only_the_summary) {
    const char *const ways[] = {"lookup", model};
    for (int i = 0; i < 2; i++) {
        assert_int_equal(PLIANT("generate", model, "--prompt=abcdefghijabcde", "--max-tokens=6",
                                "--json", "--speculate", ways[i], "--draft-tokens=1"),
                         0);
        assert_text_has(out.bytes, "\"text\":\"fghijk\"", "\"accepted_tokens\":2,");
    }
    assert_fails(PLIANT("generate", model, "--ids=3", "--draft-tokens=2"), 1, "needs --speculate");
    assert_fails(PLIANT("generate", model, "--ids=3", "--speculate", testing_folder()), 1,
                 "--speculate: ");
}

int main(void) {
    model = tiny_model_write((tiny_model){.counting = true});
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(log_probabilities_are_those_of_score),
        cmocka_unit_test(speculation_changes_only_the_summary),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
