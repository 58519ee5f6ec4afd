/* Dtypes, single elements, and tensors in the caller's memory. */
#ifndef PLIANT_BASE_TENSOR_H
#define PLIANT_BASE_TENSOR_H

#include "base/text.h"

static inline bool dtype_is_valid(pli_dtype dtype) { return dtype >= PLI_BOOL && dtype <= PLI_U64; }
static inline bool dtype_is_real(pli_dtype dtype) { return dtype >= PLI_F16 && dtype <= PLI_F64; }
static inline bool dtype_is_half(pli_dtype dtype) { return dtype == PLI_F16 || dtype == PLI_BF16; }
static inline bool dtype_is_unsigned(pli_dtype dtype) {
    return dtype >= PLI_U8 && dtype <= PLI_U64;
}
static inline bool dtype_is_integer(pli_dtype dtype) {
    return dtype == PLI_I32 || dtype == PLI_I64 || (dtype >= PLI_I8 && dtype <= PLI_U64);
}

/* Whether `wide` holds every value of `narrow`, and is of the same kind unless that is bool. */
bool dtype_holds(pli_dtype wide, pli_dtype narrow);

/* One element of any dtype: `real` for floats, `integer` for the rest. A u64 is held as its bits.
 */
typedef union {
    double real;
    int64_t integer;
} scalar;

/* These accept any alignment. */
scalar scalar_load(const void *data, pli_dtype dtype, int64_t index);
void scalar_store(void *data, pli_dtype dtype, int64_t index, scalar value);

/* Converts, and rounds or wraps to what `to` can hold. */
scalar scalar_cast(scalar value, pli_dtype from, pli_dtype to);

/* Reads the bits of a value as another dtype of the same size. */
scalar scalar_bitcast(scalar value, pli_dtype from, pli_dtype to);

/* Checks a dtype and a shape, and computes the size in bytes. Error messages start with `name`. */
pli_status shape_bytes(const char *name, pli_dtype dtype, int rank, const int64_t *shape,
                       int64_t *bytes);

/* The same for a caller's tensor, which must also have data unless it is empty. */
pli_status tensor_bytes(const char *name, const pli_tensor *tensor, int64_t *bytes);

/* Whether the tensor is row-major and aligned, so that kernels can read it in place. */
bool tensor_is_plain(const pli_tensor *tensor);

/* Writes the elements in row-major order, converted to `dtype`. */
void tensor_copy(void *destination, pli_dtype dtype, const pli_tensor *source);

/* Allocates shape and data together, for pli_tensor_free. The data is not initialised. */
pli_status tensor_allocate(pli_tensor *tensor, pli_dtype dtype, int rank, const int64_t *shape);

/* Like tensor_allocate, but for existing data. pli_tensor_free then calls owner->release. */
typedef struct tensor_owner {
    void (*release)(struct tensor_owner *owner);
} tensor_owner;

pli_status tensor_adopt(pli_tensor *tensor, tensor_owner *owner, void *data, pli_dtype dtype,
                        int rank, const int64_t *shape);

/* Prints "f32[2,3]". */
void tensor_print_type(text_buffer *out, pli_dtype dtype, int rank, const int64_t *shape);

#endif
