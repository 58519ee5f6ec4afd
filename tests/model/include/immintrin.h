/* Stands in for the compiler's header, so that the kernels for AVX-512, VNNI and AMX run with the
 * same bits on any CPU that has AVX2. Intrinsics up to AVX2, FMA and F16C are the real ones.
 *
 * To run another file of src/kernels over the model, list it and the names that it exports in
 * model.cmake. Its NAME becomes modelled_NAME, in all modelled files, so the set "amx-model" of
 * all_isas.c points at modelled kernels wherever `isa_amx` points at real ones.
 *
 * An intrinsic that is missing shows as an undeclared function. Add a LANEWISE line for it: the
 * result's type, its lanes, the name and parameters, and the value of lane `i`. */
#ifndef PLIANT_TESTS_MODEL_IMMINTRIN_H
#define PLIANT_TESTS_MODEL_IMMINTRIN_H

/* GCC's and Clang's headers for each extension ask for these. */
#define _IMMINTRIN_H_INCLUDED
#define __IMMINTRIN_H
// clang-format off
#include <nmmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
// clang-format on

#include "tiles.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#define MODEL static __attribute__((noinline, unused))
#define VECTOR(name, lane, bytes) typedef lane name __attribute__((vector_size(bytes), may_alias))

VECTOR(__m512, float, 64);
VECTOR(__m512i, long long, 64);
VECTOR(__m512bh, short, 64);
typedef uint16_t __mmask16;
typedef uint32_t __mmask32;
typedef uint64_t __mmask64;

// clang-format off
VECTOR(i8x16, int8_t, 16);    VECTOR(i8x32, int8_t, 32);    VECTOR(i8x64, int8_t, 64);
VECTOR(u8x32, uint8_t, 32);   VECTOR(u8x64, uint8_t, 64);
VECTOR(u16x16, uint16_t, 32); VECTOR(u16x32, uint16_t, 64);
VECTOR(i32x16, int32_t, 64);
VECTOR(u32x4, uint32_t, 16);  VECTOR(u32x8, uint32_t, 32);  VECTOR(u32x16, uint32_t, 64);
// clang-format on

#define LANEWISE(type, lanes, function, value)                            \
    MODEL type function {                                                 \
        lanes result = {0};                                               \
        for (int i = 0; i < (int)(sizeof result / sizeof result[0]); i++) \
            result[i] = (__typeof__(result[0]))(value);                   \
        return (type)result;                                              \
    }

/* Lane `i` of a vector, seen as `lanes`. */
#define AT(lanes, x) ((lanes)(x))[i]

/* For an intrinsic that is one expression on the compiler's own vectors. */
#define WHOLE(type, function, value) \
    static inline type function { return (type)(value); }

typedef union {
    __m512 whole;
    __m256 half[2];
} model_halves;

// clang-format off

/* ---- Memory. Lanes that a mask leaves out are not touched. ---- */

VECTOR(model_unaligned, char, 64) __attribute__((aligned(1)));

WHOLE(__m512i, _mm512_loadu_si512(const void *from), *(const model_unaligned *)from)
WHOLE(__m512, _mm512_loadu_ps(const void *from), *(const model_unaligned *)from)
static inline void _mm512_storeu_si512(void *to, __m512i a) { memcpy(to, &a, sizeof a); }
static inline void _mm512_storeu_ps(void *to, __m512 a) { memcpy(to, &a, sizeof a); }
#define _mm512_stream_ps _mm512_storeu_ps
LANEWISE(__m512, __m512, _mm512_maskz_loadu_ps(__mmask16 k, const void *from), k >> i & 1 ? ((const float *)from)[i] : 0)
LANEWISE(__m512i, u16x32, _mm512_maskz_loadu_epi16(__mmask32 k, const void *from), k >> i & 1 ? ((const uint16_t *)from)[i] : 0)

/* ---- Constants and moves ---- */

WHOLE(__m512i, _mm512_setzero_si512(void), (__m512i){0})
WHOLE(__m512, _mm512_setzero_ps(void), (__m512){0})
WHOLE(__m512, _mm512_set1_ps(float x), ((model_halves){.half = {_mm256_set1_ps(x), _mm256_set1_ps(x)}}).whole)
LANEWISE(__m512i, i32x16, _mm512_set1_epi32(int x), x)
#define _mm512_setr_epi32(...) ((__m512i)(i32x16){__VA_ARGS__})
LANEWISE(__m512i, u32x16, _mm512_broadcast_i32x4(__m128i a), ((u32x4)a)[i % 4])
LANEWISE(__m512, u32x16, _mm512_permutex2var_ps(__m512 a, __m512i from, __m512 b), ((u32x16)(AT(u32x16, from) & 16 ? b : a))[AT(u32x16, from) & 15])
WHOLE(__m512i, _mm512_permutex2var_epi32(__m512i a, __m512i from, __m512i b), _mm512_permutex2var_ps((__m512)a, from, (__m512)b))
LANEWISE(__m512i, u16x32, _mm512_permutex2var_epi16(__m512i a, __m512i from, __m512i b), ((u16x32)(AT(u16x32, from) & 32 ? b : a))[AT(u16x32, from) & 31])
LANEWISE(__m512, u32x16, _mm512_permute_ps(__m512 a, int from), ((u32x16)a)[i / 4 * 4 + (from >> i % 4 * 2 & 3)])
LANEWISE(__m512, u32x16, _mm512_shuffle_f32x4(__m512 a, __m512 b, int from), ((u32x16)(i < 8 ? a : b))[(from >> i / 4 * 2 & 3) * 4 + i % 4])
LANEWISE(__m512i, u8x64, _mm512_shuffle_epi8(__m512i a, __m512i from), AT(u8x64, from) & 128 ? 0 : ((u8x64)a)[i / 16 * 16 + (AT(u8x64, from) & 15)])

/* ---- Integers ---- */

WHOLE(__m512i, _mm512_add_epi32(__m512i a, __m512i b), (u32x16)a + (u32x16)b)
WHOLE(__m512i, _mm512_slli_epi32(__m512i a, unsigned count), count < 32 ? (u32x16)a << count : (u32x16){0})

/* VNNI: four products of an unsigned and a signed byte. The sum wraps. */
#define DOT_OF_BYTES(unsigned_lanes, a, signed_lanes, b)                     \
    (uint32_t)(((unsigned_lanes)a)[4 * i] * ((signed_lanes)b)[4 * i] +         \
               ((unsigned_lanes)a)[4 * i + 1] * ((signed_lanes)b)[4 * i + 1] + \
               ((unsigned_lanes)a)[4 * i + 2] * ((signed_lanes)b)[4 * i + 2] + \
               ((unsigned_lanes)a)[4 * i + 3] * ((signed_lanes)b)[4 * i + 3])
LANEWISE(__m512i, u32x16, _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b), AT(u32x16, sums) + DOT_OF_BYTES(u8x64, a, i8x64, b))
LANEWISE(__m256i, u32x8, _mm256_dpbusd_avx_epi32(__m256i sums, __m256i a, __m256i b), AT(u32x8, sums) + DOT_OF_BYTES(u8x32, a, i8x32, b))

/* ---- Conversions ---- */

/* To nearest, ties to even. Denormals become zeros, and NaNs quiet. */
static inline uint16_t model_bf16(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fffffff, upper = bits >> 16, lower = bits & 0xffff;
    if (magnitude < 0x800000) return (uint16_t)(upper & 0x8000);
    if (magnitude > 0x7f800000) return (uint16_t)(upper | 0x40);
    return (uint16_t)(upper + (lower > 0x8000 || (lower == 0x8000 && upper % 2)));
}

LANEWISE(__m512bh, u16x32, _mm512_cvtne2ps_pbh(__m512 high, __m512 low), model_bf16(i < 16 ? ((u32x16)low)[i] : ((u32x16)high)[i - 16]))
LANEWISE(__m512i, i32x16, _mm512_cvtepi8_epi32(__m128i a), AT(i8x16, a))
LANEWISE(__m512i, i32x16, _mm512_cvtepu16_epi32(__m256i a), AT(u16x16, a))
LANEWISE(__m512, __m512, _mm512_cvtepi32_ps(__m512i a), AT(i32x16, a))
LANEWISE(__m512, __m512, _mm512_cvtph_ps(__m256i a), _cvtsh_ss(AT(u16x16, a)))

/* ---- Floats ---- */

WHOLE(__m512, _mm512_add_ps(__m512 a, __m512 b), a + b)
LANEWISE(__m512, __m512, _mm512_max_ps(__m512 a, __m512 b), a[i] > b[i] ? a[i] : b[i])
LANEWISE(__m512, __m512, _mm512_mask_mul_ps(__m512 others, __mmask16 k, __m512 a, __m512 b), k >> i & 1 ? a[i] * b[i] : others[i])
LANEWISE(__m512, __m512, _mm512_maskz_mul_ps(__mmask16 k, __m512 a, __m512 b), k >> i & 1 ? a[i] * b[i] : 0)
/* An infinite exponent overrides even a NaN. */
LANEWISE(__m512, __m512, _mm512_maskz_scalef_ps(__mmask16 k, __m512 a, __m512 b), k >> i & 1 ? (isnan(a[i]) && isinf(b[i]) ? 1 : a[i]) * exp2(floor((double)b[i])) : 0)
#define _mm512_mask_cmp_ps_mask(k, a, b, predicate) (__mmask16)((k) & ( \
    _mm256_movemask_ps(_mm256_cmp_ps((model_halves){a}.half[0], (model_halves){b}.half[0], predicate)) | \
    _mm256_movemask_ps(_mm256_cmp_ps((model_halves){a}.half[1], (model_halves){b}.half[1], predicate)) << 8))

// clang-format on

static inline __attribute__((always_inline)) __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    model_halves x = {a}, y = {b}, z = {c};
    z.half[0] = _mm256_fmadd_ps(x.half[0], y.half[0], z.half[0]);
    z.half[1] = _mm256_fmadd_ps(x.half[1], y.half[1], z.half[1]);
    return z.whole;
}

static inline __m512 model_flush(__m512 x) {
    return (__m512)((u32x16)x & ((u32x16)(((u32x16)x & 0x7f800000) != 0) | 0x80000000));
}

/* The odd product is added first. Denormals count as zero, in the operands and in each sum. */
MODEL __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    for (int shift = 0; shift <= 16; shift += 16)
        sums = _mm512_fmadd_ps(model_flush((__m512)((u32x16)a << shift & 0xffff0000)),
                               model_flush((__m512)((u32x16)b << shift & 0xffff0000)),
                               model_flush(sums));
    return model_flush(sums);
}

#endif
