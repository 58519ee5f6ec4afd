/* The distributions that sampling draws from, and stop strings. */
#include "lm/generate/sampler.h"
#include "lm/generate/stop_strings.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

enum { LARGE = 1500, DRAWS = 2000 };

static int32_t choose(const float *logits, int count, sampling_rules rules, double draw) {
    static float copy[LARGE];
    arena memory = {0};
    token_sampler sampler;
    assert_ok(token_sampler_init(&sampler, count, &memory));
    memcpy(copy, logits, (size_t)count * sizeof *copy);
    int32_t id = token_sampler_choose(&sampler, copy, &rules, draw);
    arena_free(&memory);
    return id;
}

/* Evenly spaced draws measure each probability to within one draw, with no noise. */
static void assert_shares(const float *logits, int count, sampling_rules rules,
                          const double *weights) {
    int hits[LARGE] = {0};
    double total = 0;
    for (int i = 0; i < count; i++) total += weights[i];
    for (int i = 0; i < DRAWS; i++) hits[choose(logits, count, rules, (i + 0.5) / DRAWS)]++;
    for (int i = 0; i < count; i++)
        assert_true(weights[i] == 0 ? hits[i] == 0
                                    : fabs(hits[i] - DRAWS * weights[i] / total) < 1.01);
}

static sampling_rules rules_of(float temperature, int top_k, double top_p) {
    return (sampling_rules){
        .temperature = temperature, .top_k = top_k, .top_p = top_p, .typical_p = 1};
}

TEST(each_rule_shapes_the_distribution) {
    const float logits[] = {logf(0.2F), logf(0.8F), -INFINITY, logf(0.6F), logf(0.4F)};
    assert_shares(logits, 5, rules_of(0, 0, 1), (double[]){0, 1, 0, 0, 0});
    assert_shares(logits, 5, rules_of(1, 0, 1), (double[]){1, 4, 0, 3, 2});
    assert_shares(logits, 5, rules_of(1, 99, 1), (double[]){1, 4, 0, 3, 2});
    assert_shares(logits, 5, rules_of(0.5F, 0, 1), (double[]){1, 16, 0, 9, 4});
    assert_shares(logits, 5, rules_of(1e-30F, 0, 1), (double[]){0, 1, 0, 0, 0});
    assert_shares(logits, 5, rules_of(1, 2, 1), (double[]){0, 4, 0, 3, 0});
    assert_shares(logits, 5, rules_of(1, 0, 0.75), (double[]){0, 4, 0, 3, 2});
    assert_shares(logits, 5, rules_of(1, 0, 0), (double[]){0, 1, 0, 0, 0});
    /* Top-p sees the shares that temperature and top-k leave. */
    assert_shares(logits, 5, rules_of(1, 3, 0.75), (double[]){0, 4, 0, 3, 0});
    assert_shares(logits, 5, rules_of(0.5F, 0, 0.75), (double[]){0, 16, 0, 9, 0});
}

TEST(min_p_and_typical_p_come_last) {
    const float logits[] = {logf(0.1F), logf(0.4F), -INFINITY, logf(0.3F), logf(0.2F)};
    sampling_rules rules = rules_of(1, 0, 1);
    rules.min_p = 0.3F;
    assert_shares(logits, 5, rules, (double[]){0, 4, 0, 3, 2});
    rules.temperature = 0.5F;
    assert_shares(logits, 5, rules, (double[]){0, 16, 0, 9, 0});

    /* The entropy is 1.28, and the surprisals are 2.30, 0.92, 1.20 and 1.61. */
    rules = rules_of(1, 0, 1);
    rules.typical_p = 0.45;
    assert_shares(logits, 5, rules, (double[]){0, 0, 0, 3, 2});
    rules.typical_p = 0.55;
    assert_shares(logits, 5, rules, (double[]){0, 4, 0, 3, 2});
    rules.min_p = 0.6F;
    assert_shares(logits, 5, rules, (double[]){0, 4, 0, 0, 0});
}

TEST(top_k_keeps_ties_and_top_p_cuts_them) {
    const float logits[] = {0, -0.0F, 0, 0, -9};
    assert_shares(logits, 5, rules_of(1, 2, 1), (double[]){1, 1, 1, 1, 0});
    assert_shares(logits, 5, rules_of(1, 0, 0.4), (double[]){1, 1, 0, 0, 0});
}

TEST(cutoffs_agree_with_ranking) {
    static float logits[LARGE];
    static double weights[LARGE], by_k[LARGE], by_p[LARGE];
    double total = 0;
    for (int i = 0; i < LARGE; i++) {
        /* Distinct, and close enough together that every digit of their keys matters. */
        int rank = i * 7 % LARGE;
        logits[i] = rank < 200 ? 3 - 1e-6F * (float)rank : 1 - 0.01F * (float)rank;
        total += weights[i] = exp((double)logits[i]);
    }
    for (int i = 0; i < LARGE; i++) {
        double ahead = 0;
        for (int j = 0; j < LARGE; j++) ahead += logits[j] > logits[i] ? weights[j] : 0;
        by_k[i] = i * 7 % LARGE < 77 ? weights[i] : 0;
        by_p[i] = ahead < 0.6 * total ? weights[i] : 0;
    }
    assert_shares(logits, LARGE, rules_of(1, 77, 1), by_k);
    assert_shares(logits, LARGE, rules_of(1, 0, 0.6), by_p);
}

TEST(greedy_takes_the_first_best_and_notices_nan) {
    static float logits[LARGE];
    logits[LARGE - 1] = 2;
    assert_int_equal(choose(logits, LARGE, rules_of(0, 0, 1), 0), LARGE - 1);
    logits[600] = logits[601] = 2;
    assert_int_equal(choose(logits, LARGE, rules_of(0, 0, 1), 0), 600);
    logits[3] = NAN;
    assert_int_equal(choose(logits, LARGE, rules_of(0, 0, 1), 0), -1);
    logits[3] = INFINITY;
    assert_int_equal(choose(logits, LARGE, rules_of(1, 0, 1), 0), -1);
}

TEST(a_token_is_penalized_once) {
    arena memory = {0};
    token_sampler sampler;
    assert_ok(token_sampler_init(&sampler, 3, &memory));
    for (int round = 0; round < 2; round++) {
        float logits[] = {4, -4, 4};
        token_sampler_penalize(&sampler, logits, 2, (int32_t[]){0, 1, 0, 1, 0}, 5);
        assert_memory_equal(logits, ((float[]){2, -8, 4}), sizeof logits);
    }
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
        cmocka_unit_test(each_rule_shapes_the_distribution),
        cmocka_unit_test(min_p_and_typical_p_come_last),
        cmocka_unit_test(top_k_keeps_ties_and_top_p_cuts_them),
        cmocka_unit_test(cutoffs_agree_with_ranking),
        cmocka_unit_test(greedy_takes_the_first_best_and_notices_nan),
        cmocka_unit_test(a_token_is_penalized_once),
        cmocka_unit_test(draws_are_uniform_across_seeds_and_steps),
        cmocka_unit_test(text_that_may_begin_a_stop_string_is_held_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
