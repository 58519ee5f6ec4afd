/* Scalar arithmetic shared by the library and by generated code, which embeds this file's text
 * and may be CUDA C++. The f32 functions have no branches or calls, so a loop over them vectorises,
 * and its tail gives the same bits as its body. */
#ifndef PLIANT_BASE_SCALAR_H
#define PLIANT_BASE_SCALAR_H

#include <stdint.h>

#define SCALAR static inline __attribute__((always_inline, unused))

/* ---- Integers: they wrap, division rounds down, and a zero divisor gives 0 ---- */

SCALAR int64_t wrap_add(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
SCALAR int64_t wrap_sub(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }
SCALAR int64_t wrap_mul(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
SCALAR int64_t int_min(int64_t a, int64_t b) { return a < b ? a : b; }
SCALAR int64_t int_max(int64_t a, int64_t b) { return a > b ? a : b; }

SCALAR int64_t int_floor_div(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return wrap_mul(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

SCALAR int64_t int_mod(int64_t a, int64_t b) {
    return b == 0 ? 0 : wrap_sub(a, wrap_mul(int_floor_div(a, b), b));
}

SCALAR uint64_t unsigned_div(uint64_t a, uint64_t b) { return b == 0 ? 0 : a / b; }
SCALAR uint64_t unsigned_mod(uint64_t a, uint64_t b) { return b == 0 ? 0 : a % b; }

/* For a >= 0 and b > 0. */
SCALAR int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
SCALAR int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

#define SATURATING(name, type, min, max)                                               \
    SCALAR type name(double x) {                                                       \
        return x != x ? 0 : x >= (double)(max) ? (max) : x <= (min) ? (min) : (type)x; \
    }
SATURATING(real_to_i8, int8_t, -128, 127)
SATURATING(real_to_i16, int16_t, -32768, 32767)
SATURATING(real_to_i32, int32_t, INT32_MIN, INT32_MAX)
SATURATING(real_to_i64, int64_t, INT64_MIN, INT64_MAX)
SATURATING(real_to_u8, uint8_t, 0, 255)
SATURATING(real_to_u16, uint16_t, 0, 65535)
SATURATING(real_to_u32, uint32_t, 0, ~(uint32_t)0)
SATURATING(real_to_u64, uint64_t, 0, ~(uint64_t)0)

/* ---- The bits of an integer of `width` bits. A shift's count is read as unsigned. ---- */

SCALAR uint64_t zero_extend(uint64_t x, int width) { return x & ~(uint64_t)0 >> (64 - width); }

SCALAR int64_t sign_extend(uint64_t x, int width) {
    return (int64_t)(x << (64 - width)) >> (64 - width);
}

SCALAR uint64_t shift_left(uint64_t x, uint64_t count, int width) {
    return count < (uint64_t)width ? x << count : 0;
}

SCALAR uint64_t shift_right_logical(uint64_t x, uint64_t count, int width) {
    return count < (uint64_t)width ? zero_extend(x, width) >> count : 0;
}

SCALAR int64_t shift_right_arithmetic(uint64_t x, uint64_t count, int width) {
    return sign_extend(x, width) >> (count < 63 ? count : 63);
}

/* Adds neighbouring fields of 1, 2 and 4 bits, and then all the bytes. */
SCALAR int count_ones(uint64_t x, int width) {
    x = zero_extend(x, width);
    x -= x >> 1 & 0x5555555555555555U;
    x = (x & 0x3333333333333333U) + (x >> 2 & 0x3333333333333333U);
    return (int)(((x + (x >> 4)) & 0x0f0f0f0f0f0f0f0fU) * 0x0101010101010101U >> 56);
}

/* Sets every bit below the highest one, so that only the leading zeros remain. */
SCALAR int count_leading_zeros(uint64_t x, int width) {
    x = zero_extend(x, width);
    x |= x >> 1;
    x |= x >> 2;
    x |= x >> 4;
    x |= x >> 8;
    x |= x >> 16;
    return count_ones(~(x | x >> 32), width);
}

/* ---- Random bits ---- */

/* SplitMix64's finaliser (Steele, Lea and Flood, 2014). */
SCALAR uint64_t scramble(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

/* The key enters twice, so that no key's stream is a shift of another's. */
SCALAR int64_t random_bits(int64_t key, int64_t counter) {
    const uint64_t golden = 0x9e3779b97f4a7c15U;
    uint64_t seed = scramble((uint64_t)key + golden);
    return (int64_t)scramble(scramble(seed + golden * (uint64_t)counter) ^ seed);
}

SCALAR void threefry_round(uint32_t *x, uint32_t *y, int rotation) {
    *x += *y;
    *y = (*y << rotation | *y >> (32 - rotation)) ^ *x;
}

/* Four rounds, and then the injection of two words of the key. */
SCALAR void threefry_group(uint32_t *x, uint32_t *y, int number, uint32_t first, uint32_t second) {
    threefry_round(x, y, number % 2 ? 13 : 17);
    threefry_round(x, y, number % 2 ? 15 : 29);
    threefry_round(x, y, number % 2 ? 26 : 16);
    threefry_round(x, y, number % 2 ? 6 : 24);
    *x += first;
    *y += second + (uint32_t)number;
}

/* Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). Word 0 is the high half. */
SCALAR uint64_t threefry(uint64_t key, uint64_t counter) {
    const uint32_t k0 = (uint32_t)(key >> 32), k1 = (uint32_t)key, k2 = k0 ^ k1 ^ 0x1bd11bdaU;
    uint32_t x = (uint32_t)(counter >> 32) + k0, y = (uint32_t)counter + k1;
    threefry_group(&x, &y, 1, k1, k2);
    threefry_group(&x, &y, 2, k2, k0);
    threefry_group(&x, &y, 3, k0, k1);
    threefry_group(&x, &y, 4, k1, k2);
    threefry_group(&x, &y, 5, k2, k0);
    return (uint64_t)x << 32 | y;
}

/* ---- 16-bit floats: narrowing rounds to nearest, ties to even ---- */

typedef union {
    float value;
    uint32_t bits;
} f32_parts;
typedef union {
    double value;
    uint64_t bits;
} f64_parts;

#define REINTERPRET(parts, from, x, to) \
    parts both;                         \
    both.from = x;                      \
    return both.to
SCALAR uint32_t f32_bits(float x) { REINTERPRET(f32_parts, value, x, bits); }
SCALAR float f32_from_bits(uint32_t bits) { REINTERPRET(f32_parts, bits, bits, value); }
SCALAR uint64_t f64_bits(double x) { REINTERPRET(f64_parts, value, x, bits); }
SCALAR double f64_from_bits(uint64_t bits) { REINTERPRET(f64_parts, bits, bits, value); }

SCALAR float bf16_to_f32(uint16_t x) { return f32_from_bits((uint32_t)x << 16); }

SCALAR uint16_t f32_to_bf16(float x) {
    uint32_t bits = f32_bits(x);
    uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
    return (uint16_t)((x != x ? bits | 0x400000U : rounded) >> 16);
}

SCALAR float f16_to_f32(uint16_t x) {
    uint32_t magnitude = x & 0x7fffU;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00U ? 224U << 23 : 112U << 23);
    uint32_t subnormal = f32_bits((float)(int32_t)magnitude * 0x1p-24F);
    return f32_from_bits((magnitude < 0x400U ? subnormal : normal) | (uint32_t)(x & 0x8000U) << 16);
}

SCALAR uint16_t f32_to_f16(float x) {
    uint32_t magnitude = f32_bits(x) & 0x7fffffffU;
    uint32_t normal = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    /* One ulp of 0.5 is the smallest f16, so this addition does the rounding. */
    uint32_t subnormal = f32_bits(f32_from_bits(magnitude) + 0.5F) - f32_bits(0.5F);
    uint32_t finite = magnitude < 113U << 23 ? subnormal : normal;
    uint32_t special = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    return (uint16_t)((magnitude >= 143U << 23 ? special : finite) |
                      ((f32_bits(x) >> 16) & 0x8000U));
}

/* ---- Reals ---- */

/* Python's % and //. */
SCALAR double real_mod(double a, double b) {
    double rest = __builtin_fmod(a, b);
    return rest == 0 ? __builtin_copysign(0.0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

SCALAR double real_floor_div(double a, double b) {
    if (b == 0) return a / b;
    double rest = __builtin_fmod(a, b);
    double quotient = __builtin_rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
    return __builtin_copysign(quotient, a / b);
}

SCALAR float mul_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

/* (e^r - 1 - r) / r^2 by Taylor's series, for |r| <= ln(2)/2. */
SCALAR float exp_tail(float r) {
    float sum = mul_add(r, 1.0F / 5040, 1.0F / 720);
    sum = mul_add(r, sum, 1.0F / 120);
    sum = mul_add(r, sum, 1.0F / 24);
    sum = mul_add(r, sum, 1.0F / 6);
    return mul_add(r, sum, 0.5F);
}

/* Splits x into n ln 2 + r, and returns e^r - 1. */
SCALAR float exp_reduce(float x, int32_t *n) {
    const float rounder = 0x1.8p23F;
    float shifted = mul_add(x, 1.44269504F, rounder);
    float whole = shifted - rounder;
    float r = mul_add(whole, 2.12194440e-4F, mul_add(whole, -0.693359375F, x));
    *n = (int32_t)(f32_bits(shifted) - f32_bits(rounder));
    return mul_add(r * r, exp_tail(r), r);
}

SCALAR float power_of_two(int32_t n) { return f32_from_bits(((uint32_t)n + 127U) << 23); }

SCALAR float exp_f32(float x) {
    /* Vanishing results take a harmless argument: computing an underflow is slow on some CPUs. */
    float bounded = x < -104.0F ? 0.0F : x;
    int32_t n;
    float fraction = exp_reduce(bounded > 89.0F ? 89.0F : bounded, &n) + 1.0F;
    float result = fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
    return x < -104.0F ? 0.0F : result;
}

SCALAR float tanh_f32(float x) {
    float magnitude = __builtin_fabsf(x);
    int32_t n;
    float fraction = exp_reduce(2.0F * (magnitude > 10.0F ? 10.0F : magnitude), &n);
    float grown = mul_add(fraction, power_of_two(n), power_of_two(n) - 1.0F); /* e^2x - 1 */
    return __builtin_copysignf(grown / (grown + 2.0F), x);
}

SCALAR float log_f32(float x) {
    const uint32_t root_half = 0x3f3504f3U;
    uint32_t bits = f32_bits(x * (x < 0x1p-126F ? 0x1p23F : 1.0F)) - root_half;
    float exponent = (float)((int32_t)bits >> 23) - (x < 0x1p-126F ? 23.0F : 0.0F);
    float f = f32_from_bits((bits & 0x7fffffU) + root_half) - 1.0F;
    /* log(1 + f) = 2 atanh(s), and 2s = f - sf. */
    float s = f / (2.0F + f), square = s * s;
    float odd_terms =
        mul_add(square, mul_add(square, mul_add(square, 2.0F / 9, 2.0F / 7), 2.0F / 5), 2.0F / 3);
    float result = mul_add(s, mul_add(square, odd_terms, -f), f);
    result = mul_add(exponent, 0.693359375F, mul_add(exponent, -2.12194440e-4F, result));
    float special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
    /* Whether x is positive and finite. Two comparisons of floats may keep GCC from vectorising. */
    return f32_bits(x) - 1U < 0x7f7fffffU ? result : special;
}

/* erf(a) = 1 - 2^(a q(a)), where q is a minimax fit up to 4, from which erf rounds to 1. The power
 * is split as 2^n (1 + f r(f)) with another such fit, so that small results keep their digits. */
SCALAR float erf_f32(float x) {
    const float rounder = 0x1.8p23F + 127; /* the sum's low bits are the biased exponent of 2^n */
    float a = __builtin_fabsf(x);
    a = a > 4.0F ? 4.0F : a;
    float q = mul_add(a, -5.87237203e-5F, 5.49627138e-4F);
    q = mul_add(a, q, -1.80577075e-3F);
    q = mul_add(a, q, -2.96953523e-4F);
    q = mul_add(a, q, 2.7875467e-2F);
    q = mul_add(a, q, -0.148329885F);
    q = mul_add(a, q, -0.918443456F);
    q = mul_add(a, q, -1.62790709F);
    float shifted = mul_add(a, q, rounder), f = mul_add(a, q, rounder - shifted);
    float r = mul_add(f, 1.54035297e-4F, 1.33907458e-3F);
    r = mul_add(f, r, 9.61823749e-3F);
    r = mul_add(f, r, 5.55035741e-2F);
    r = mul_add(f, r, 0.240226498F);
    r = mul_add(f, r, 0.693147188F);
    float power = f32_from_bits(f32_bits(shifted) << 23);
    return __builtin_copysignf(mul_add(f * r, power, power - 1.0F), x);
}

#endif
