/* Numbers of any dtype as unsigned keys that order as they do, with NaN as the greatest. */
#ifndef PLIANT_KERNELS_SORT_KEY_H
#define PLIANT_KERNELS_SORT_KEY_H

#include "base/tensor.h"
#include "kernels/kernels.h"

#include <math.h>

static inline uint64_t ordered_bits(uint64_t bits, uint64_t sign) {
    return bits ^ (bits & sign ? sign | (sign - 1) : sign);
}

/* The key of a float that is not NaN. Adding zero makes -0 and +0 one key. */
static inline uint32_t f32_number_key(float x) {
    uint32_t bits = f32_bits(x + 0.0F);
    return bits ^ ((0U - (bits >> 31)) | 0x80000000U);
}

static inline uint32_t f32_sort_key(float x) { return isnan(x) ? UINT32_MAX : f32_number_key(x); }

/* Of one entry of a matrix. A narrow float fills only the low bytes. */
static inline uint64_t sort_key(const strided *x, int64_t row, int64_t column) {
    int64_t place = row * x->strides[0] + column * x->strides[1];
    if (x->dtype == PLI_F32) return f32_sort_key(((const float *)x->data)[place]);
    scalar entry = scalar_load(x->data, x->dtype, place);
    if (dtype_is_unsigned(x->dtype)) return (uint64_t)entry.integer;
    if (!dtype_is_real(x->dtype)) return (uint64_t)entry.integer ^ (uint64_t)1 << 63;
    if (x->dtype != PLI_F64) return f32_sort_key((float)entry.real);
    return isnan(entry.real) ? UINT64_MAX
                             : ordered_bits(f64_bits(entry.real + 0.0), (uint64_t)1 << 63);
}

#endif
