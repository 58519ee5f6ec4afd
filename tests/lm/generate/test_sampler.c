/* The repetition penalty, each step's random number, and stop strings. */
#include "lm/generate/sampler.h"
#include "lm/generate/stop_strings.h"
#include "support/testing.h"

#include <string.h>

TEST(a_token_is_penalized_once) {
    arena memory = {0};
    token_sampler sampler;
    assert_ok(token_sampler_init(&sampler, 3, &memory));
    pli_tokens row = {(int32_t[]){0, 1, 0, 1, 0}, 5, 0};
    for (int round = 0; round < 2; round++) {
        float logits[] = {4, -4, 4};
        token_sampler_penalize(&sampler, logits, &(logit_penalties){.repetition = 2}, &row, 3);
        assert_memory_equal(logits, ((float[]){2, -8, 4}), sizeof logits);
    }
    /* The bias comes first, and the prompt counts only for the repetition penalty. */
    row = (pli_tokens){(int32_t[]){2, 0, 0, 1, 0}, 5, 0};
    float logits[] = {4, -4, 4};
    logit_penalties all = {2, 0.5F, 0.25F, &(pli_logit_bias){2, 6}, 1};
    token_sampler_penalize(&sampler, logits, &all, &row, 2);
    assert_memory_equal(logits, ((float[]){1, -8.75F, 5}), sizeof logits);
    arena_free(&memory);
}

TEST(draws_are_uniform_across_seeds_and_steps) {
    int cells[4][4] = {0};
    for (uint64_t seed = 0; seed < 16000; seed++)
        cells[(int)(4 * token_sampler_draw(seed, 1))][(int)(4 * token_sampler_draw(seed + 1, 0))]++;
    for (int i = 0; i < 16; i++) assert_in_range(cells[i / 4][i % 4], 850, 1150);
}

TEST(text_that_may_begin_a_stop_string_is_held_back) {
    stop_strings stops = {(const char *[]){"aab", "xyz", "y!"}, 3};
    static const struct {
        const char *piece;
        size_t clear;
    } steps[] = {{"1a", 1}, {"a", 1}, {"a", 2}, {"c", 5}, {"", 5}, {"xy", 5}};
    text_buffer text = {0};
    size_t clear = 0;
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        text_add(&text, steps[i].piece);
        assert_false(stop_strings_scan(&stops, &text, &clear));
        assert_int_equal(clear, steps[i].clear);
    }
    text_add(&text, "!aab");
    assert_true(stop_strings_scan(&stops, &text, &clear));
    assert_string_equal(text.bytes, "1aaacx");
    assert_int_equal(clear, text.length);
    text_free(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_is_penalized_once),
        cmocka_unit_test(draws_are_uniform_across_seeds_and_steps),
        cmocka_unit_test(text_that_may_begin_a_stop_string_is_held_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
