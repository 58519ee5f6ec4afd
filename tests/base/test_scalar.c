/* The scalar functions that generated code embeds, against libm and against their definitions. */
#include "base/memory.h"
#include "base/scalar.h"
#include "support/testing.h"

#include <float.h>
#include <math.h>

enum { SWEEP_STEP = 2039 }; /* a prime, so that the low bits vary too */

static float exp_of(float x) { return exp_f32(x); }
static float log_of(float x) { return log_f32(x); }
static float tanh_of(float x) { return tanh_f32(x); }
static float erf_of(float x) { return erf_f32(x); }

typedef struct {
    float (*ours)(float);
    double (*exact)(double);
    double most_ulps;
} accuracy;

static void check_at(const accuracy *wanted, float x) {
    double exact = wanted->exact(x);
    float ours = wanted->ours(x), rounded = (float)exact;
    double ulp = fmax(ldexp(FLT_EPSILON, isnormal(rounded) ? ilogb(exact) : -200), FLT_TRUE_MIN);
    bool right = isnan(exact)                   ? isnan(ours)
                 : isinf(rounded) || exact == 0 ? f32_bits(ours) == f32_bits(rounded)
                                                : fabs(ours - exact) <= wanted->most_ulps * ulp;
    if (!right) fail_msg("at %a: %a, not %a (%g ulps)", x, ours, exact, (ours - exact) / ulp);
}

/* A sweep of all floats, and every float near a place where some function changes its method. */
static void check_everywhere(accuracy wanted) {
    static const float edges[] = {0,  FLT_MIN,     0.34657359F, 0.70710678F, 0.8F,
                                  1,  1.41421356F, 10,          87.33654F,   88.72284F,
                                  89, 103.97208F,  104,         INFINITY};
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += SWEEP_STEP)
        check_at(&wanted, f32_from_bits((uint32_t)bits));
    for (int i = 0; i < COUNT_OF(edges); i++)
        for (int offset = -2000; offset <= 2000; offset++) {
            float x = f32_from_bits(f32_bits(edges[i]) + (uint32_t)offset);
            check_at(&wanted, x);
            check_at(&wanted, -x);
        }
}

TEST(exp_is_within_1_5_ulps) { check_everywhere((accuracy){exp_of, exp, 1.5}); }
TEST(log_is_within_1_5_ulps) { check_everywhere((accuracy){log_of, log, 1.5}); }
TEST(tanh_is_within_3_ulps) { check_everywhere((accuracy){tanh_of, tanh, 3}); }
TEST(erf_is_within_5_ulps) { check_everywhere((accuracy){erf_of, erf, 5}); }

TEST(limits_are_exact) {
    assert_true(exp_f32(0) == 1 && exp_f32(-INFINITY) == 0);
    assert_true(tanh_f32(20) == 1 && tanh_f32(-INFINITY) == -1);
    assert_true(erf_f32(6) == 1 && erf_f32(-INFINITY) == -1);
}

/* ---- 16-bit floats ---- */

typedef struct {
    int fraction_bits;
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);
} half_format;

/* By IEEE 754's definition. The pattern of infinity gives the power of two that it stands in for.
 */
static double magnitude_of(const half_format *format, int bits) {
    int exponent = bits >> format->fraction_bits, one = 1 << format->fraction_bits;
    int bias = (1 << (14 - format->fraction_bits)) - 1;
    return ldexp(bits % one + (exponent ? one : 0),
                 (exponent ? exponent : 1) - bias - format->fraction_bits);
}

static void check_narrowing(const half_format *format, float x, int bits) {
    assert_int_equal(format->narrow(x), bits);
    assert_int_equal(format->narrow(-x), bits | 0x8000);
}

/* Every value, and both sides of every boundary between two values. */
static void check_format(half_format format) {
    int infinity = 0x7fff >> format.fraction_bits << format.fraction_bits;
    for (int bits = 0; bits <= infinity; bits++) {
        float value = bits == infinity ? INFINITY : (float)magnitude_of(&format, bits);
        assert_int_equal(f32_bits(format.widen((uint16_t)bits)), f32_bits(value));
        assert_int_equal(f32_bits(format.widen((uint16_t)(bits | 0x8000))), f32_bits(-value));
        check_narrowing(&format, value, bits);
        if (bits == infinity) break;
        float middle = (float)((value + magnitude_of(&format, bits + 1)) / 2);
        check_narrowing(&format, nextafterf(middle, 0), bits);
        check_narrowing(&format, middle, bits + bits % 2);
        check_narrowing(&format, nextafterf(middle, INFINITY), bits + 1);
    }
    check_narrowing(&format, FLT_MAX, infinity);
    check_narrowing(&format, FLT_TRUE_MIN, 0);
    for (int bits = infinity + 1; bits <= 0x7fff; bits++)
        assert_true(isnan(format.widen((uint16_t)bits)));
    for (uint32_t payload = 1; payload < 1U << 23; payload = 2 * payload + (payload > 1 << 10))
        assert_true(isnan(format.widen(format.narrow(f32_from_bits(0xff800000U | payload)))));
}

static float widen_f16(uint16_t x) { return f16_to_f32(x); }
static uint16_t narrow_f16(float x) { return f32_to_f16(x); }
static float widen_bf16(uint16_t x) { return bf16_to_f32(x); }
static uint16_t narrow_bf16(float x) { return f32_to_bf16(x); }

TEST(f16_converts_exactly) { check_format((half_format){10, widen_f16, narrow_f16}); }
TEST(bf16_converts_exactly) { check_format((half_format){7, widen_bf16, narrow_bf16}); }

/* ---- Division and casts ---- */

TEST(division_rounds_down) {
    for (int a = -20; a <= 20; a++)
        for (int b = -7; b <= 7; b++) {
            int64_t quotient = b ? (int64_t)floor((double)a / b) : 0;
            assert_int_equal(int_floor_div(a, b), quotient);
            assert_int_equal(int_mod(a, b), b ? a - quotient * b : 0);
            if (b == 0) continue;
            assert_true(real_floor_div(a / 4.0, b / 4.0) == (double)quotient);
            assert_true(real_mod(a / 4.0, b / 4.0) == (double)(a - quotient * b) / 4);
        }
    assert_int_equal(int_floor_div(INT64_MIN, -1), INT64_MIN);
    assert_int_equal(int_mod(INT64_MIN, -1), 0);
    assert_int_equal(int_mod(INT64_MAX, INT64_MIN), -1);
    assert_true(real_floor_div(1, 0.1) == 9); /* 0.1 is a little over a tenth */
}

TEST(casts_to_integers_truncate_and_saturate) {
    assert_int_equal(real_to_i32(-2.9), -2);
    assert_int_equal(real_to_i32(3e9), INT32_MAX);
    assert_int_equal(real_to_i32(-INFINITY), INT32_MIN);
    assert_int_equal(real_to_i32(NAN), 0);
    assert_int_equal(real_to_i64(0x1p63 - 1024), INT64_MAX - 1023);
    assert_int_equal(real_to_i64(0x1p63), INT64_MAX);
    assert_int_equal(real_to_i64(-1e300), INT64_MIN);
    assert_int_equal(real_to_i64(NAN), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exp_is_within_1_5_ulps),
        cmocka_unit_test(log_is_within_1_5_ulps),
        cmocka_unit_test(tanh_is_within_3_ulps),
        cmocka_unit_test(erf_is_within_5_ulps),
        cmocka_unit_test(limits_are_exact),
        cmocka_unit_test(f16_converts_exactly),
        cmocka_unit_test(bf16_converts_exactly),
        cmocka_unit_test(division_rounds_down),
        cmocka_unit_test(casts_to_integers_truncate_and_saturate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
