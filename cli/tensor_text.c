/* Reading and printing tensors as text. Numbers pass through i64 or f64, and a store converts them.
 */
#include "tensor_text.h"

#include "console.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SHOWN_AT_EACH_END = 3, MOST_SHOWN_WHOLE = 100 };

typedef union {
    int64_t integer;
    double real;
} number;

static pli_dtype wide_dtype(pli_dtype dtype) {
    return dtype >= PLI_F16 && dtype <= PLI_F64 ? PLI_F64 : PLI_I64;
}

static bool holds(pli_dtype dtype, int64_t value) {
    const int width = dtype == PLI_BOOL ? 1 : 8 * (int)pli_dtype_size(dtype);
    const int64_t top = value >> (width - 1);
    const bool is_signed = pli_dtype_name(dtype)[0] == 'i';
    return top == 0 || top == (is_signed ? -1 : 1);
}

static bool read_number(const json_t *value, pli_dtype dtype, number *out) {
    if (wide_dtype(dtype) == PLI_F64) {
        out->real = json_number_value(value);
        return json_is_number(value);
    }
    out->integer = json_is_boolean(value) ? json_is_true(value) : json_integer_value(value);
    return (json_is_integer(value) || json_is_boolean(value)) && holds(dtype, out->integer);
}

static bool read_numbers(const json_t *value, pli_dtype dtype, int rank, const int64_t *shape,
                         number **next) {
    if (rank == 0) return read_number(value, dtype, (*next)++);
    bool fits = json_is_array(value) && json_array_size(value) == (size_t)*shape;
    for (size_t i = 0; fits && i < (size_t)*shape; i++)
        fits = read_numbers(json_array_get(value, i), dtype, rank - 1, shape + 1, next);
    return fits;
}

pli_status tensor_text_read(pli_store *store, const char *name, const char *text, pli_dtype dtype) {
    json_t *root = json_loads(text, JSON_DECODE_ANY, NULL);
    int64_t shape[PLI_MAX_RANK];
    number *numbers = calloc(strlen(text) + 1, sizeof *numbers), *next = numbers;
    pli_tensor wide = {.data = numbers, .dtype = wide_dtype(dtype), .shape = shape};
    for (json_t *part = root; json_is_array(part) && wide.rank < PLI_MAX_RANK;
         part = json_array_get(part, 0))
        shape[wide.rank++] = (int64_t)json_array_size(part);
    pli_status status;
    if (!numbers)
        status = pli_fail(PLI_ERROR_MEMORY, "out of memory");
    else if (root && read_numbers(root, dtype, wide.rank, shape, &next))
        status = pli_store_set(store, name, &wide, dtype);
    else
        status =
            pli_fail(PLI_ERROR_ARGUMENT,
                     "%s: \"%s\" is neither an .npy file nor %s numbers, such as [[1,2],[3,4]]",
                     name, text, pli_dtype_name(dtype));
    free(numbers);
    json_decref(root);
    return status;
}

static void print_number(number value, pli_dtype dtype, bool brief) {
    if (dtype == PLI_BOOL)
        fputs(value.integer ? "true" : "false", stdout);
    else if (dtype == PLI_U64)
        printf("%" PRIu64, (uint64_t)value.integer);
    else if (wide_dtype(dtype) == PLI_I64)
        printf("%" PRId64, value.integer);
    else if (brief)
        printf("%.7g", value.real);
    else if (dtype != PLI_F64 || !isfinite(value.real) || value.real == 0)
        console_print_json_float((float)value.real);
    else
        printf("%.17g", value.real);
}

static void print_numbers(const number *numbers, const pli_tensor *type, int axis, int64_t count,
                          bool brief) {
    if (axis == type->rank) {
        print_number(*numbers, type->dtype, brief);
        return;
    }
    int64_t size = type->shape[axis], each = size ? count / size : 0;
    bool cut = brief && size > 2 * SHOWN_AT_EACH_END &&
               (pli_tensor_count(type) > MOST_SHOWN_WHOLE || count == 0);
    putchar('[');
    for (int64_t i = 0; i < size; i++) {
        if (i) fputs(brief ? ", " : ",", stdout);
        if (cut && i == SHOWN_AT_EACH_END) {
            fputs("..., ", stdout);
            i = size - SHOWN_AT_EACH_END;
        }
        print_numbers(numbers + i * each, type, axis + 1, each, brief);
    }
    putchar(']');
}

pli_status tensor_text_print(const pli_tensor *tensor, bool brief) {
    pli_store *store = pli_store_new();
    pli_tensor wide;
    pli_status status =
        store ? pli_store_set(store, "x", tensor, wide_dtype(tensor->dtype)) : pli_last_status();
    if (status == PLI_OK) status = pli_store_view(store, "x", &wide);
    if (status == PLI_OK) print_numbers(wide.data, tensor, 0, pli_tensor_count(tensor), brief);
    pli_store_free(store);
    return status;
}
