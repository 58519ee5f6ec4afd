/* The functions of pliant_math.h against the C library's, from the tiniest numbers to overflow. */
#include "pliant_math.h"
#include "pliant_nn.h"
#include "support/running.h"

#include <float.h>
#include <math.h>

static const struct {
    const char *name;
    pli_value *(*ours)(pli_value *);
    double (*wanted)(double);
} functions[] = {
    {"tan", pli_tan, tan},       {"sinh", pli_sinh, sinh},    {"cosh", pli_cosh, cosh},
    {"exp2", pli_exp2, exp2},    {"log2", pli_log2, log2},    {"log10", pli_log10, log10},
    {"log1p", pli_log1p, log1p}, {"expm1", pli_expm1, expm1}, {"trunc", pli_trunc, trunc},
};

static void assert_near(const char *name, double x, double got, double exact) {
    float wanted = (float)exact;
    bool right = isfinite(wanted) ? fabs(got - wanted) <= 8 * FLT_EPSILON * fabsf(wanted) + FLT_MIN
                 : isnan(wanted)  ? isnan(got)
                                  : got == wanted;
    if (!right) fail_msg("%s(%g) is %.9g, not %.9g", name, x, got, wanted);
}

RIG_TEST(each_function_is_within_a_few_roundings) {
    static const float sizes[] = {0,    1e-30F, 1e-8F, 3e-4F, 0.3F, 0.999F,   1,  1.001F,
                                  2.5F, 8,      30,    89,    1000, INFINITY, NAN};
    float x[2 * COUNT_OF(sizes)];
    for (int i = 0; i < COUNT_OF(x); i++) x[i] = i % 2 ? -sizes[i / 2] : sizes[i / 2];
    pli_value *input = pli_input(g, "x", "f32[n]");
    for (int i = 0; i < COUNT_OF(functions); i++)
        pli_output(g, functions[i].name, functions[i].ours(input));
    rig_compile(r, g);
    assert_ok(RUN(r, (pli_tensor){x, PLI_F32, 1, (int64_t[]){COUNT_OF(x)}, NULL}));
    for (int i = 0; i < COUNT_OF(functions); i++)
        for (int j = 0; j < COUNT_OF(x); j++)
            assert_near(functions[i].name, x[j], number_at(r->outputs[i], j),
                        functions[i].wanted(x[j]));
}

RIG_TEST(sums_of_exponentials_do_not_overflow) {
    pli_value *a = pli_input(g, "a", "f32[n]"), *b = pli_input(g, "b", "f32[n]");
    pli_output(g, "pairs", pli_logaddexp(a, b));
    pli_output(g, "all", pli_logsumexp(a, PLI_ALL_AXES));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1000, -INFINITY, 1000), F32S(1000, -INFINITY, 0)));
    assert_near("logaddexp", 1000, number_at(r->outputs[0], 0), 1000 + M_LN2);
    assert_near("logaddexp", -INFINITY, number_at(r->outputs[0], 1), -INFINITY);
    assert_near("logaddexp", 0, number_at(r->outputs[0], 2), 1000);
    assert_near("logsumexp", 1000, number_at(r->outputs[1], 0), 1000 + M_LN2);
}

RIG_TEST(integers_keep_their_differences_and_their_signs) {
    pli_value *x = pli_input(g, "x", "i64[n]");
    pli_output(g, "variance", pli_variance(pli_add(x, pli_int(g, 1LL << 40)), 0, pli_int(g, 1)));
    pli_output(g, "fmod", pli_fmod(x, pli_int(g, -3)));
    pli_output(g, "finite", pli_isfinite(x));
    rig_compile(r, g);
    assert_ok(RUN(r, I64S(-4, 1, 6)));
    assert_output(r, 0, "f32 25");
    assert_output(r, 1, "i64[3] -1 1 0");
    assert_output(r, 2, "bool[3] 1 1 1");
}

RIG_TEST(a_negative_target_has_no_loss) {
    pli_value *targets = pli_input(g, "targets", "i64[n]");
    pli_value *hot = pli_one_hot(targets, pli_int(g, 2), PLI_F32);
    pli_output(g, "hot", hot);
    pli_output(g, "loss", pli_cross_entropy(hot, targets));
    rig_compile(r, g);
    assert_ok(RUN(r, I64S(1, -100)));
    assert_output(r, 0, "f32[2,2] 0 1 0 0");
    assert_near("cross_entropy", 1, number_at(r->outputs[1], 0), log1p(exp(-1)));
    assert_true(number_at(r->outputs[1], 1) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(each_function_is_within_a_few_roundings),
        ON(INTERPRETER, sums_of_exponentials_do_not_overflow),
        ON(INTERPRETER, integers_keep_their_differences_and_their_signs),
        ON(INTERPRETER, a_negative_target_has_no_loss)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
