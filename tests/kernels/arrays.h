/* Row-major test data in any dtype. Its conversions share no code with the library's. */
#ifndef PLIANT_TESTS_KERNELS_ARRAYS_H
#define PLIANT_TESTS_KERNELS_ARRAYS_H

#include "support/testing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SHAPE(...) PLI_LIST_OF(int64_t, __VA_ARGS__)
#define LENGTH_OF(list) ((int)(sizeof(list) / sizeof *(list)))

typedef struct {
    void *data;
    pli_dtype dtype;
    int rank;
    int64_t shape[PLI_MAX_RANK], count;
} array;

static struct {
    void *blocks[4096];
    int count;
} live_arrays;

/* Frees every array made so far. */
static inline void arrays_free(void) {
    while (live_arrays.count) free(live_arrays.blocks[--live_arrays.count]);
}

/* Allocates no spare byte, so that a sanitizer sees a read past the end. */
static inline array array_zeros(pli_dtype dtype, int rank, const int64_t *shape) {
    array a = {.dtype = dtype, .rank = rank, .count = 1};
    for (int axis = 0; axis < rank; axis++) a.count *= a.shape[axis] = shape[axis];
    a.data = calloc(a.count ? (size_t)a.count * pli_dtype_size(dtype) : 1, 1);
    assert_non_null(a.data);
    assert_true(live_arrays.count < LENGTH_OF(live_arrays.blocks));
    live_arrays.blocks[live_arrays.count++] = a.data;
    return a;
}

static inline pli_tensor array_tensor(const array *a) {
    return (pli_tensor){a->data, a->dtype, a->rank, a->shape, NULL};
}

static inline void *array_at(const array *a, int64_t index) {
    return (char *)a->data + index * (int64_t)pli_dtype_size(a->dtype);
}

static inline void array_copy(const array *to, int64_t to_index, const array *from,
                              int64_t from_index, int64_t count) {
    memcpy(array_at(to, to_index), array_at(from, from_index),
           (size_t)count * pli_dtype_size(from->dtype));
}

static inline array array_of(pli_dtype dtype, const void *data, int rank, const int64_t *shape) {
    array a = array_zeros(dtype, rank, shape);
    memcpy(a.data, data, (size_t)a.count * pli_dtype_size(dtype));
    return a;
}

#define INTEGERS(...) integer_list(SHAPE(__VA_ARGS__))

static inline array integer_list(int count, const int64_t *items) {
    return array_of(PLI_I64, items, SHAPE(count));
}

static inline array integer_scalar(int64_t value) { return array_of(PLI_I64, &value, 0, NULL); }

static inline array array_reshaped(array a, int rank, const int64_t *shape) {
    a.rank = rank;
    memcpy(a.shape, shape, (size_t)rank * sizeof *shape);
    return a;
}

static inline array array_permuted(array a, int rank, const int *axes) {
    int64_t shape[PLI_MAX_RANK], strides[PLI_MAX_RANK];
    for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= a.shape[axis--]) {
        strides[axis] = stride;
        shape[axis] = a.shape[axes[axis]];
    }
    array permuted = array_zeros(a.dtype, rank, shape);
    for (int64_t i = 0; i < a.count; i++) {
        int64_t source = 0;
        for (int64_t axis = rank - 1, rest = i; axis >= 0; rest /= shape[axis--])
            source += rest % shape[axis] * strides[axes[axis]];
        array_copy(&permuted, i, &a, source, 1);
    }
    return permuted;
}

/* ---- Reals ---- */

static inline int fraction_bits(pli_dtype dtype) {
    return dtype == PLI_F32 ? 23 : dtype == PLI_F16 ? 10 : 7;
}

static inline int exponent_bias(pli_dtype dtype) { return dtype == PLI_F16 ? 15 : 127; }

static inline double array_get(const array *a, int64_t index) {
    if (a->dtype == PLI_F32) return ((const float *)a->data)[index];
    int bits = ((const uint16_t *)a->data)[index], width = fraction_bits(a->dtype),
        bias = exponent_bias(a->dtype);
    int exponent = (bits & 0x7fff) >> width, fraction = bits & ((1 << width) - 1);
    double magnitude = exponent == 2 * bias + 1 ? (fraction ? NAN : INFINITY)
                       : exponent ? ldexp(fraction + (1 << width), exponent - bias - width)
                                  : ldexp(fraction, 1 - bias - width);
    return bits >> 15 ? -magnitude : magnitude;
}

/* For loops that read each element many times. */
static inline const double *array_doubles(const array *a) {
    double *values = array_zeros(PLI_F64, SHAPE(a->count)).data;
    for (int64_t i = 0; i < a->count; i++) values[i] = array_get(a, i);
    return values;
}

/* All bits set is a NaN in each real dtype. */
static inline array array_nans(pli_dtype dtype, int rank, const int64_t *shape) {
    array a = array_zeros(dtype, rank, shape);
    memset(a.data, 0xff, (size_t)a.count * pli_dtype_size(dtype));
    return a;
}

static inline uint32_t random_word(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

/* Magnitudes are from 1/8 to 2, with full mantissas, so that the order of a sum shows in its
 * bits. */
static inline array array_random(pli_dtype dtype, int rank, const int64_t *shape) {
    array a = array_zeros(dtype, rank, shape);
    int width = fraction_bits(dtype), sign_bit = dtype == PLI_F32 ? 31 : 15;
    for (int64_t i = 0; i < a.count; i++) {
        uint32_t word = random_word(), exponent = (uint32_t)exponent_bias(dtype) - (word >> 29 & 3);
        uint32_t bits = word >> 31 << sign_bit | exponent << width | (word & ((1U << width) - 1));
        if (dtype == PLI_F32)
            ((uint32_t *)a.data)[i] = bits;
        else
            ((uint16_t *)a.data)[i] = (uint16_t)bits;
    }
    return a;
}

/* ---- Comparing ---- */

/* Whether an element is within `error` of `expected`, after one rounding to its dtype. */
static inline bool array_is_near(const array *a, int64_t index, double expected, double error) {
    double rounding = ldexp(fabs(expected), -fraction_bits(a->dtype) - 1);
    if (a->dtype == PLI_F16 && expected != 0) rounding = fmax(rounding, 0x1p-25); /* subnormals */
    return fabs(array_get(a, index) - expected) <= error + rounding;
}

/* Whether `part` has the bits of `whole` from element `start` on. */
static inline bool array_is_part_of(const array *part, const array *whole, int64_t start) {
    return part->dtype == whole->dtype && start + part->count <= whole->count &&
           memcmp(part->data, array_at(whole, start),
                  (size_t)part->count * pli_dtype_size(part->dtype)) == 0;
}

static inline bool same_bits(array a, array b) {
    return a.count == b.count && array_is_part_of(&a, &b, 0);
}

#endif
