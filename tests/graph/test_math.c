/* The functions of pliant_math.h against the C library's, from the tiniest numbers to overflow. */
#include "pliant_math.h"
#include "pliant_nn.h"
#include "support/running.h"

#include <float.h>
#include <math.h>

static double log_gamma(double x) { return lgamma_r(x, &(int){0}); }

static const struct {
    const char *name;
    pli_value *(*ours)(pli_value *);
    double (*wanted)(double);
} functions[] = {
    {"tan", pli_tan, tan},
    {"sinh", pli_sinh, sinh},
    {"cosh", pli_cosh, cosh},
    {"exp2", pli_exp2, exp2},
    {"log2", pli_log2, log2},
    {"log10", pli_log10, log10},
    {"log1p", pli_log1p, log1p},
    {"expm1", pli_expm1, expm1},
    {"trunc", pli_trunc, trunc},
    {"asin", pli_asin, asin},
    {"acos", pli_acos, acos},
    {"atan", pli_atan, atan},
    {"asinh", pli_asinh, asinh},
    {"acosh", pli_acosh, acosh},
    {"atanh", pli_atanh, atanh},
    {"cbrt", pli_cbrt, cbrt},
    {"erfc", pli_erfc, erfc},
    {"lgamma", pli_lgamma, log_gamma},
    {"round_away", pli_round_away, round},
};

static void assert_near(const char *name, double x, double got, double exact) {
    float wanted = (float)exact;
    bool right = isfinite(wanted) ? fabs(got - wanted) <= 8 * FLT_EPSILON * fabsf(wanted) + FLT_MIN
                 : isnan(wanted)  ? isnan(got)
                                  : got == wanted;
    if (!right) fail_msg("%s(%g) is %.9g, not %.9g", name, x, got, wanted);
}

RIG_TEST(each_function_is_within_a_few_roundings) {
    static const float sizes[] = {0,      1e-30F, 1e-8F, 3e-4F, 0.3F,     0.999F, 1,
                                  1.001F, 2.5F,   8,     30,    89,       1000,   0.49999997F,
                                  0.5F,   1.7F,   4.3F,  1e30F, INFINITY, NAN};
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

RIG_TEST(erfinv_inverts_erf) {
    pli_value *x = pli_input(g, "x", "f64[n]");
    pli_output(g, "wide", pli_erfinv(x));
    pli_output(g, "narrow", pli_erfinv(pli_cast(x, PLI_F32)));
    rig_compile(r, g);
    const pli_tensor given = VECTOR_OF(double, PLI_F64, 1, -1, 1.5, 0, 0x1p-70, 0.25, -0.5, 0.875,
                                       1 - 0x1p-9, 0x1p-20 - 1, 1 - 0x1p-24, 1 - 0x1p-53);
    assert_ok(RUN(r, given));
    for (int i = 0; i < given.shape[0]; i++) {
        const double wanted = number_at(given, i), y = number_at(r->outputs[0], i);
        const double tail = 1 - fabs(wanted);
        if (tail > 0x1p-30 || tail <= 0)
            assert_near("erfinv", wanted, number_at(r->outputs[1], i), y);
        assert_true(tail < 0 ? isnan(y) : fabs(erf(y) - wanted) <= 1e-15 * fabs(wanted));
        assert_true(tail < 0 || fabs(erfc(fabs(y)) - tail) <= 1e-13 * tail);
    }
}

RIG_TEST(digamma_has_its_known_values) {
    const double euler = 0.5772156649015329, at_half = -euler - 2 * M_LN2;
    const double wanted[] = {-euler, at_half, at_half + 2, 4 - euler + M_PI_2 - 3 * M_LN2,
                             100 * M_LN2};
    pli_output(g, "y", pli_digamma(pli_input(g, "x", "f64[n]")));
    rig_compile(r, g);
    assert_ok(RUN(r, VECTOR_OF(double, PLI_F64, 1, 0.5, -0.5, -0.25, 0x1p100, 0, -3)));
    for (int i = 0; i < COUNT_OF(wanted); i++)
        assert_true(fabs(number_at(r->outputs[0], i) - wanted[i]) < 1e-13);
    assert_true(number_at(r->outputs[0], 5) == -INFINITY && isnan(number_at(r->outputs[0], 6)));
}

RIG_TEST(angles_and_neighbours_agree_at_the_edges) {
    static const float edges[] = {0, -0.0F, 0x1p-149F, 1, -2.5F, FLT_MAX, -INFINITY, INFINITY, NAN};
    enum { EDGES = COUNT_OF(edges), PAIRS = EDGES * EDGES };
    pli_value *x = pli_input(g, "x", "f32[n]"), *column = pli_unsqueeze(x, 1);
    pli_output(g, "angle", pli_atan2(column, x));
    pli_output(g, "next", pli_nextafter(column, x));
    pli_output(g, "half", pli_nextafter(pli_cast(x, PLI_F16), pli_int(g, 9)));
    rig_compile(r, g);
    assert_ok(RUN(r, {(void *)edges, PLI_F32, 1, (int64_t[]){EDGES}, NULL}));
    for (int i = 0; i < PAIRS; i++) {
        const float a = edges[i / EDGES], b = edges[i % EDGES], next = nextafterf(a, b);
        const double got = number_at(r->outputs[1], i);
        assert_near("atan2", a, number_at(r->outputs[0], i), atan2f(a, b));
        assert_true(isnan(next) ? isnan(got) : got == next && !signbit(got) == !signbit(next));
    }
    assert_true(number_at(r->outputs[2], 0) == 0x1p-24 &&
                number_at(r->outputs[2], 3) == 1 + 0x1p-10);
}

RIG_TEST(running_reductions_start_from_their_identities) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *bytes = pli_cast(x, PLI_I8);
    pli_output(g, "max", pli_cummax(bytes, 0));
    pli_output(g, "min", pli_cummin(pli_cast(bytes, PLI_U8), 0));
    pli_output(g, "product", pli_cumprod(bytes, 0));
    pli_output(g, "any", pli_cummax(pli_gt(x, pli_int(g, 0)), 0));
    pli_output(g, "sums", pli_logcumsumexp(x, 0));
    pli_output(g, "and", pli_reduce_and(bytes, 0));
    pli_output(g, "or", pli_reduce_or(bytes, 0));
    pli_output(g, "xor", pli_reduce_xor(pli_lt(x, pli_int(g, 0)), 0));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(-INFINITY, -2000, -2000, 3, 1000)));
    assert_output(r, 0, "i8[5] -128 -128 -128 3 127");
    assert_output(r, 1, "u8[5] 128 128 128 3 3");
    assert_true(number_at(r->outputs[2], 4) == -128.0 * 128 * 128 * 3 * 127);
    assert_output(r, 3, "bool[5] 0 0 0 1 1");
    const double sums[] = {-INFINITY, -2000, -2000 + M_LN2, 3, 1000};
    for (int i = 0; i < COUNT_OF(sums); i++)
        assert_near("logcumsumexp", i, number_at(r->outputs[4], i), sums[i]);
    assert_output(r, 5, "i8 0");
    assert_output(r, 6, "i8 -1");
    assert_output(r, 7, "bool 1");
    assert_ok(RUN(r, F32S(7, 14)));
    assert_output(r, 5, "i8 6");
}

RIG_TEST(scatters_combine_repeated_updates) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *at = pli_input(g, "at", "i64[m]");
    pli_value *updates = pli_input(g, "updates", "f32[m]");
    pli_output(g, "mul", pli_scatter_mul_nd(x, 1, &at, updates));
    pli_output(g, "min", pli_scatter_min_nd(pli_cast(x, PLI_BF16), 1, &at, updates));
    pli_output(g, "max", pli_scatter_max_nd(pli_cast(x, PLI_I16), 1, &at, updates));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(2, 3, 4), I64S(0, 2, 0), F32S(5, 1, -1)));
    assert_output(r, 0, "f32[3] -10 3 4");
    assert_output(r, 1, "bf16[3] -1 3 1");
    assert_output(r, 2, "i16[3] 5 3 4");
}

RIG_TEST(a_selection_is_padded_with_zeros_and_counted) {
    pli_value *x = pli_input(g, "x", "f32[n,2]"), *count;
    pli_output(g, "indices", pli_nonzero(x, &count));
    pli_output(g, "count", count);
    pli_output(g, "rows", pli_compress(x, pli_gt(pli_sum(x, 1), pli_int(g, 0)), &count));
    pli_output(g, "row count", count);
    rig_compile(r, g);
    const pli_tensor numbers = F32S(0, NAN, -0.0F, 0, 3, 4);
    assert_ok(RUN(r, viewed(numbers, SHAPE(3, 2), NULL)));
    assert_output(r, 0, "i64[6,2] 0 1 2 0 2 1 0 0 0 0 0 0");
    assert_output(r, 1, "i64 3");
    assert_output(r, 2, "f32[3,2] 3 4 0 0 0 0");
    assert_output(r, 3, "i64 1");
    assert_ok(RUN(r, viewed(numbers, SHAPE(0, 2), NULL)));
    assert_output(r, 0, "i64[0,2]");
    assert_output(r, 1, "i64 0");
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
    assert_ok(RUN(r, I64S(INT64_MIN)));
    assert_output(r, 1, "i64[1] -2");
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
        ON_EACH_BACKEND(erfinv_inverts_erf),
        ON_EACH_BACKEND(digamma_has_its_known_values),
        ON_EACH_BACKEND(angles_and_neighbours_agree_at_the_edges),
        ON_EACH_BACKEND(running_reductions_start_from_their_identities),
        ON_EACH_BACKEND(scatters_combine_repeated_updates),
        ON_EACH_BACKEND(a_selection_is_padded_with_zeros_and_counted),
        ON_EACH_BACKEND(sums_of_exponentials_do_not_overflow),
        ON(INTERPRETER, integers_keep_their_differences_and_their_signs),
        ON(INTERPRETER, a_negative_target_has_no_loss)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
