/* Dtypes, conversions and strided copies. */
#include "base/tensor.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"

#include <inttypes.h>
#include <string.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
    [PLI_NO_DTYPE] = {"none", 0}, [PLI_BOOL] = {"bool", 1}, [PLI_I32] = {"i32", 4},
    [PLI_I64] = {"i64", 8},       [PLI_F16] = {"f16", 2},   [PLI_BF16] = {"bf16", 2},
    [PLI_F32] = {"f32", 4},       [PLI_F64] = {"f64", 8},   [PLI_I8] = {"i8", 1},
    [PLI_I16] = {"i16", 2},       [PLI_U8] = {"u8", 1},     [PLI_U16] = {"u16", 2},
    [PLI_U32] = {"u32", 4},       [PLI_U64] = {"u64", 8},
};

const char *pli_dtype_name(pli_dtype dtype) {
    return dtypes[dtype_is_valid(dtype) ? dtype : 0].name;
}

size_t pli_dtype_size(pli_dtype dtype) { return dtypes[dtype_is_valid(dtype) ? dtype : 0].size; }

pli_dtype pli_dtype_from_name(const char *name) {
    for (int i = 1; name && i < COUNT_OF(dtypes); i++)
        if (strcmp(name, dtypes[i].name) == 0) return (pli_dtype)i;
    return PLI_NO_DTYPE;
}

bool dtype_holds(pli_dtype wide, pli_dtype narrow) {
    if (narrow == wide || narrow == PLI_BOOL) return true;
    return dtypes[wide].size > dtypes[narrow].size &&
           dtype_is_real(wide) == dtype_is_real(narrow) &&
           (dtype_is_unsigned(narrow) || !dtype_is_unsigned(wide));
}

/* Keeps the bits that an integer dtype has, and extends them again. */
static inline int64_t wrapped(int64_t x, pli_dtype dtype) {
    const int width = 8 * (int)dtypes[dtype].size;
    return dtype_is_unsigned(dtype) ? (int64_t)zero_extend(x, width) : sign_extend(x, width);
}

typedef union {
    uint8_t boolean;
    uint16_t half;
    int64_t i64;
    float f32;
    double f64;
} stored_element;

static inline scalar load(const void *data, pli_dtype dtype, int64_t index) {
    stored_element element = {.i64 = 0};
    memcpy(&element, (const char *)data + index * (int64_t)dtypes[dtype].size, dtypes[dtype].size);
    switch (dtype) {
    case PLI_BOOL: return (scalar){.integer = element.boolean != 0};
    case PLI_F16: return (scalar){.real = f16_to_f32(element.half)};
    case PLI_BF16: return (scalar){.real = bf16_to_f32(element.half)};
    case PLI_F32: return (scalar){.real = element.f32};
    case PLI_F64: return (scalar){.real = element.f64};
    default: return (scalar){.integer = wrapped(element.i64, dtype)};
    }
}

static inline void store(void *data, pli_dtype dtype, int64_t index, scalar value) {
    stored_element element;
    switch (dtype) {
    case PLI_BOOL: element.boolean = value.integer != 0; break;
    case PLI_F16: element.half = f32_to_f16((float)value.real); break;
    case PLI_BF16: element.half = f32_to_bf16((float)value.real); break;
    case PLI_F32: element.f32 = (float)value.real; break;
    case PLI_F64: element.f64 = value.real; break;
    default: element.i64 = value.integer; break; /* the low bytes come first */
    }
    memcpy((char *)data + index * (int64_t)dtypes[dtype].size, &element, dtypes[dtype].size);
}

scalar scalar_load(const void *data, pli_dtype dtype, int64_t index) {
    return load(data, dtype, index);
}

void scalar_store(void *data, pli_dtype dtype, int64_t index, scalar value) {
    store(data, dtype, index, value);
}

static int64_t truncated(double x, pli_dtype dtype) {
    switch (dtype) {
    case PLI_BOOL: return x != 0;
    case PLI_I8: return real_to_i8(x);
    case PLI_I16: return real_to_i16(x);
    case PLI_I32: return real_to_i32(x);
    case PLI_U8: return real_to_u8(x);
    case PLI_U16: return real_to_u16(x);
    case PLI_U32: return real_to_u32(x);
    case PLI_U64: return (int64_t)real_to_u64(x);
    default: return real_to_i64(x);
    }
}

scalar scalar_cast(scalar value, pli_dtype from, pli_dtype to) {
    if (dtype_is_real(from) && !dtype_is_real(to))
        return (scalar){.integer = truncated(value.real, to)};
    if (from == PLI_U64 && dtype_is_real(to))
        value.real =
            to == PLI_F64 ? (double)(uint64_t)value.integer : (float)(uint64_t)value.integer;
    else if (!dtype_is_real(from) && dtype_is_real(to))
        value.real = to == PLI_F64 ? (double)value.integer : (float)value.integer;
    switch (to) {
    case PLI_BOOL: return (scalar){.integer = value.integer != 0};
    case PLI_F16: return (scalar){.real = f16_to_f32(f32_to_f16((float)value.real))};
    case PLI_BF16: return (scalar){.real = bf16_to_f32(f32_to_bf16((float)value.real))};
    case PLI_F32: return (scalar){.real = (float)value.real};
    case PLI_F64: return value;
    default: return (scalar){.integer = wrapped(value.integer, to)};
    }
}

scalar scalar_bitcast(scalar value, pli_dtype from, pli_dtype to) {
    stored_element element;
    store(&element, from, 0, value);
    return load(&element, to, 0);
}

int64_t pli_tensor_count(const pli_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count = wrap_mul(count, tensor->shape[axis]);
    return count;
}

pli_status shape_bytes(const char *name, pli_dtype dtype, int rank, const int64_t *shape,
                       int64_t *bytes) {
    if (!dtype_is_valid(dtype))
        return FAIL(PLI_ERROR_ARGUMENT, "%s: %d is not a dtype", name, (int)dtype);
    if (rank < 0 || rank > PLI_MAX_RANK)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: rank %d is outside 0 to %d", name, rank, PLI_MAX_RANK);
    if (rank > 0 && !shape) return FAIL(PLI_ERROR_ARGUMENT, "%s: the shape is NULL", name);
    int64_t span = (int64_t)dtypes[dtype].size; /* skips empty axes, so that strides fit too */
    bool empty = false;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0)
            return FAIL(PLI_ERROR_ARGUMENT, "%s: axis %d has size %" PRId64, name, axis,
                        shape[axis]);
        empty |= shape[axis] == 0;
        if (__builtin_mul_overflow(span, int_max(shape[axis], 1), &span) || span > INT64_MAX / 4)
            return FAIL(PLI_ERROR_ARGUMENT, "%s: the shape is too large", name);
    }
    *bytes = empty ? 0 : span;
    return PLI_OK;
}

pli_status tensor_bytes(const char *name, const pli_tensor *tensor, int64_t *bytes) {
    if (!tensor) return FAIL(PLI_ERROR_ARGUMENT, "%s: the tensor is NULL", name);
    TRY(shape_bytes(name, tensor->dtype, tensor->rank, tensor->shape, bytes));
    if (*bytes && !tensor->data) return FAIL(PLI_ERROR_ARGUMENT, "%s: the data is NULL", name);
    return PLI_OK;
}

/* Splits a tensor into leading strided axes and a contiguous tail. Returns the number of leading
 * axes, and sets *run to the number of elements in the tail. */
static int strided_axes(const pli_tensor *tensor, int64_t *run) {
    int axes = tensor->rank;
    for (*run = 1; axes > 0; *run *= tensor->shape[--axes])
        if (tensor->strides && tensor->shape[axes - 1] != 1 && tensor->strides[axes - 1] != *run)
            break;
    return axes;
}

bool tensor_is_plain(const pli_tensor *tensor) {
    int64_t run;
    return ((uintptr_t)tensor->data & (dtypes[tensor->dtype].size - 1)) == 0 &&
           strided_axes(tensor, &run) == 0;
}

static inline void convert(void *to, pli_dtype to_dtype, const void *from, pli_dtype from_dtype,
                           int64_t count) {
    for (int64_t i = 0; i < count; i++) store(to, to_dtype, i, load(from, from_dtype, i));
}

static void copy_run(void *to, pli_dtype to_dtype, const void *from, pli_dtype from_dtype,
                     int64_t count) {
    /* Loading a model mostly takes the first three cases, whose constant dtypes let them
     * vectorise. */
    if (to_dtype == from_dtype)
        memcpy(to, from, (size_t)count * dtypes[to_dtype].size);
    else if (from_dtype == PLI_BF16 && to_dtype == PLI_F32)
        convert(to, PLI_F32, from, PLI_BF16, count);
    else if (from_dtype == PLI_F32 && to_dtype == PLI_BF16)
        convert(to, PLI_BF16, from, PLI_F32, count);
    else
        for (int64_t i = 0; i < count; i++)
            store(to, to_dtype, i, scalar_cast(load(from, from_dtype, i), from_dtype, to_dtype));
}

void tensor_copy(void *destination, pli_dtype dtype, const pli_tensor *source) {
    int64_t count = pli_tensor_count(source), run, offset = 0, index[PLI_MAX_RANK] = {0};
    int axes = strided_axes(source, &run);
    for (int64_t done = 0; done < count; done += run) {
        copy_run((char *)destination + done * (int64_t)dtypes[dtype].size, dtype,
                 (const char *)source->data + offset * (int64_t)dtypes[source->dtype].size,
                 source->dtype, run);
        for (int axis = axes - 1; axis >= 0; axis--) {
            if (++index[axis] < source->shape[axis]) {
                offset += source->strides[axis];
                break;
            }
            offset -= source->strides[axis] * (source->shape[axis] - 1);
            index[axis] = 0;
        }
    }
}

/* The header of a tensor that Pliant returns. It holds the shape, and the data follows it unless
 * `owner` holds the data. */
typedef struct {
    tensor_owner *owner;
    int64_t shape[];
} tensor_header;

static pli_status add_header(pli_tensor *tensor, tensor_owner *owner, const int64_t *shape,
                             size_t extra) {
    size_t shape_bytes = (size_t)tensor->rank * sizeof *shape;
    tensor_header *header = mem_alloc(sizeof *header + shape_bytes + extra);
    if (!header) return PLI_ERROR_MEMORY;
    header->owner = owner;
    if (shape_bytes) memcpy(header->shape, shape, shape_bytes);
    tensor->shape = header->shape;
    return PLI_OK;
}

pli_status tensor_allocate(pli_tensor *tensor, pli_dtype dtype, int rank, const int64_t *shape) {
    int64_t bytes;
    pli_tensor made = {.dtype = dtype, .rank = rank};
    TRY(shape_bytes("result", dtype, rank, shape, &bytes));
    TRY(add_header(&made, NULL, shape, CACHE_LINE + (size_t)bytes));
    char *data = (char *)(made.shape + rank);
    made.data = data + (-(uintptr_t)data & (CACHE_LINE - 1));
    *tensor = made;
    return PLI_OK;
}

pli_status tensor_adopt(pli_tensor *tensor, tensor_owner *owner, void *data, pli_dtype dtype,
                        int rank, const int64_t *shape) {
    pli_tensor made = {.data = data, .dtype = dtype, .rank = rank};
    TRY(add_header(&made, owner, shape, 0));
    *tensor = made;
    return PLI_OK;
}

void pli_tensor_free(pli_tensor *tensor) {
    if (!tensor) return;
    if (tensor->shape) {
        tensor_header *header = (tensor_header *)(void *)tensor->shape - 1;
        if (header->owner) header->owner->release(header->owner);
        mem_free(header);
    }
    *tensor = (pli_tensor){0};
}

void tensor_print_type(text_buffer *out, pli_dtype dtype, int rank, const int64_t *shape) {
    text_add(out, pli_dtype_name(dtype));
    for (int axis = 0; axis < rank; axis++)
        text_printf(out, "%c%" PRId64, axis ? ',' : '[', shape[axis]);
    if (rank) text_add(out, "]");
}
