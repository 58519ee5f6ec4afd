/* The distributions that the host's function for one row of logits draws from. */
#include "support/testing.h"

#include <math.h>
#include <stdlib.h>

enum { LARGE = 1500, DRAWS = 2000 };

/* -1 if the logits are refused. */
static int choose(const float *logits, int count, pli_sampling rules, double draw) {
    void *scratch = malloc(pli_row_scratch_bytes(count));
    int choice = -1;
    pli_status status = pli_sample_row(logits, count, &rules, draw, scratch, &choice);
    assert_int_equal(status, choice < 0 ? PLI_ERROR_ARGUMENT : PLI_OK);
    free(scratch);
    return choice;
}

/* Evenly spaced draws measure each probability to within one draw, with no noise. */
static void assert_shares(const float *logits, int count, pli_sampling rules,
                          const double *weights) {
    int hits[LARGE] = {0};
    double total = 0;
    for (int i = 0; i < count; i++) total += weights[i];
    for (int i = 0; i < DRAWS; i++) hits[choose(logits, count, rules, (i + 0.5) / DRAWS)]++;
    for (int i = 0; i < count; i++)
        assert_true(weights[i] == 0 ? hits[i] == 0
                                    : fabs(hits[i] - DRAWS * weights[i] / total) < 1.01);
}

static pli_sampling rules_of(float temperature, int top_k, double top_p) {
    return (pli_sampling){sizeof(pli_sampling), temperature, .top_k = top_k, .top_p = top_p};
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
    assert_shares(logits, 5, rules_of(1, 0, 1e-30), (double[]){0, 1, 0, 0, 0});
    assert_shares(logits, 5, rules_of(1, 0, 0), (double[]){1, 4, 0, 3, 2});
    /* Top-p sees the shares that temperature and top-k leave. */
    assert_shares(logits, 5, rules_of(1, 3, 0.75), (double[]){0, 4, 0, 3, 0});
    assert_shares(logits, 5, rules_of(0.5F, 0, 0.75), (double[]){0, 16, 0, 9, 0});
}

TEST(min_p_and_typical_p_come_last) {
    const float logits[] = {logf(0.1F), logf(0.4F), -INFINITY, logf(0.3F), logf(0.2F)};
    pli_sampling rules = rules_of(1, 0, 1);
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
    static double weights[LARGE], by_k[LARGE], by_large_k[LARGE], by_p[LARGE];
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
        by_large_k[i] = i * 7 % LARGE < 300 ? weights[i] : 0;
        by_p[i] = ahead < 0.6 * total ? weights[i] : 0;
    }
    assert_shares(logits, LARGE, rules_of(1, 77, 1), by_k);
    assert_shares(logits, LARGE, rules_of(1, 300, 1), by_large_k);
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

TEST(bad_arguments_are_refused_and_change_nothing) {
    assert_int_equal(choose((float[]){1}, 0, rules_of(1, 0, 1), 0), -1);
    assert_error_has("classes, not 0");
    assert_int_equal(choose((float[]){1}, 1, rules_of(1, 0, 1), 1), -1);
    assert_error_has("the draw");
    const float rows[][2] = {{1, NAN}, {INFINITY, 1}, {-INFINITY, -INFINITY}};
    void *scratch = malloc(pli_row_scratch_bytes(2));
    for (int i = 0; i < 3; i++) {
        float row[] = {rows[i][0], rows[i][1]};
        assert_int_equal(pli_log_softmax_row(row, 2, scratch), PLI_ERROR_ARGUMENT);
        assert_error_has("not finite");
        assert_memory_equal(row, rows[i], sizeof row);
    }
    free(scratch);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_rule_shapes_the_distribution),
        cmocka_unit_test(min_p_and_typical_p_come_last),
        cmocka_unit_test(top_k_keeps_ties_and_top_p_cuts_them),
        cmocka_unit_test(cutoffs_agree_with_ranking),
        cmocka_unit_test(greedy_takes_the_first_best_and_notices_nan),
        cmocka_unit_test(bad_arguments_are_refused_and_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
