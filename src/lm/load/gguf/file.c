/* Parsing a GGUF file's header, so that nothing it describes reaches outside the file. */
#include "lm/load/gguf/file.h"

#include "base/error.h"
#include "lm/common/unicode.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are used as the file has them");

enum { MAX_KEYS = 1 << 16, MAX_TENSORS = 1 << 16, LONGEST_NAME = 1024, HEADER_LIMIT_MIB = 256 };
enum { USUAL_ALIGNMENT = 32, LEAST_TENSOR_ENTRY_BYTES = 24 };

#define DAMAGED(file, format, ...) \
    FAIL(PLI_ERROR_FORMAT, "%s is damaged: " format, (file)->path, __VA_ARGS__)

/* ---- Values ---- */

/* A string's entry is its minimum size: that of its length field. */
static const size_t value_bytes[GGUF_VALUE_TYPES] = {
    [GGUF_U8] = 1,  [GGUF_I8] = 1,  [GGUF_U16] = 2, [GGUF_I16] = 2,
    [GGUF_U32] = 4, [GGUF_I32] = 4, [GGUF_F32] = 4, [GGUF_BOOL] = 1,
    [GGUF_U64] = 8, [GGUF_I64] = 8, [GGUF_F64] = 8, [GGUF_STRING] = 8,
};

double gguf_array_number(gguf_array numbers, size_t index) {
    union {
        uint64_t bits;
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
    } value = {0};
    size_t bytes = value_bytes[numbers.type];
    memcpy(&value, numbers.items + index * bytes, bytes);
    switch (numbers.type) {
    case GGUF_I8: return value.i8;
    case GGUF_I16: return value.i16;
    case GGUF_I32: return value.i32;
    case GGUF_I64: return (double)value.i64;
    case GGUF_F32: return value.f32;
    case GGUF_F64: return value.f64;
    default: return (double)value.bits;
    }
}

span gguf_array_take(gguf_array *strings) {
    uint64_t length;
    memcpy(&length, strings->items, sizeof length);
    span first = {strings->items + sizeof length, length};
    strings->items = first.bytes + length;
    strings->count--;
    return first;
}

gguf_array gguf_file_array(gguf_file *file, const char *key, bool of_strings) {
    const gguf_array *array = map_get(&file->arrays, key, strlen(key));
    if (array && (array->type == GGUF_STRING) == of_strings) return *array;
    if (json_object_get(file->metadata.root, key))
        settings_fail(&file->metadata, PLI_ERROR_FORMAT, "%s must be a list of %s", key,
                      of_strings ? "strings" : "numbers");
    return (gguf_array){0};
}

/* NULL if memory ran out. JSON has no infinity, so that becomes a string, which no reader of
 * numbers takes. */
static json_t *json_of(gguf_array one) {
    if (one.type == GGUF_STRING) {
        span text = gguf_array_take(&one);
        return json_stringn_nocheck(text.bytes, text.length);
    }
    double number = gguf_array_number(one, 0);
    if (one.type == GGUF_BOOL) return json_boolean(number != 0);
    return isfinite(number) ? json_real(number) : json_string(isnan(number) ? "NaN" : "infinity");
}

/* ---- Reading in order ---- */

typedef struct {
    gguf_file *file;
    arena *memory;
    size_t offset;
    const char *place; /* for messages */
} cursor;

static pli_status check_room(const cursor *in, uint64_t count, size_t item_bytes) {
    const gguf_file *file = in->file;
    if (count > (file->contents.length - in->offset) / item_bytes)
        return FAIL(PLI_ERROR_FORMAT, "%s is truncated: its %zu bytes end within %s", file->path,
                    file->contents.length, in->place);
    if (in->offset + count * item_bytes <= (size_t)HEADER_LIMIT_MIB << 20) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "%s: the header passes the limit of %d MiB within %s",
                file->path, HEADER_LIMIT_MIB, in->place);
}

static pli_status skip(cursor *in, uint64_t count, size_t item_bytes) {
    TRY(check_room(in, count, item_bytes));
    in->offset += count * item_bytes;
    return PLI_OK;
}

static pli_status read_unsigned(cursor *in, gguf_value_type type, uint64_t *number) {
    *number = 0;
    TRY(skip(in, 1, value_bytes[type]));
    memcpy(number, in->file->contents.bytes + in->offset - value_bytes[type], value_bytes[type]);
    return PLI_OK;
}

static pli_status read_values(cursor *in, gguf_value_type type, uint64_t count, gguf_array *array) {
    *array = (gguf_array){type, count, in->file->contents.bytes + in->offset};
    if (type != GGUF_STRING) return skip(in, count, value_bytes[type]);
    TRY(check_room(in, count, value_bytes[type]));
    for (uint64_t length; count > 0; count--) {
        TRY(read_unsigned(in, GGUF_U64, &length));
        TRY(skip(in, length, 1));
    }
    return PLI_OK;
}

/* Reads the name of a key or a tensor, which later messages then mention. */
static pli_status read_name(cursor *in, const char *list, const char **name) {
    gguf_array one;
    size_t start = in->offset;
    in->place = list;
    TRY(read_values(in, GGUF_STRING, 1, &one));
    span text = gguf_array_take(&one);
    bool valid =
        text.length > 0 && text.length <= LONGEST_NAME && utf8_valid_length(text) == text.length;
    for (size_t i = 0; valid && i < text.length; i++) valid = (uint8_t)text.bytes[i] >= ' ';
    if (!valid)
        return DAMAGED(in->file, "the name at byte %zu, in %s, is not text of 1 to %d bytes", start,
                       list, LONGEST_NAME);
    char *copy = ARENA_NEW(in->memory, char, text.length + 1);
    if (!copy) return PLI_ERROR_MEMORY;
    in->place = *name = memcpy(copy, text.bytes, text.length);
    return PLI_OK;
}

/* ---- The header ---- */

static pli_status read_version(cursor *in) {
    const gguf_file *file = in->file;
    span start = {file->contents.bytes, file->contents.length}, magic = span_of(GGUF_MAGIC);
    if (!span_starts_with(start, magic) && !span_starts_with(magic, start))
        return FAIL(PLI_ERROR_FORMAT, "%s is not a GGUF file: %s", file->path,
                    mapping_other_format(&file->contents, "it does not begin with " GGUF_MAGIC));
    uint64_t version;
    TRY(skip(in, magic.length, 1));
    TRY(read_unsigned(in, GGUF_U32, &version));
    if (version == 2 || version == 3) return PLI_OK;
    if (version && version % (1 << 24) == 0)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s is big-endian, and Pliant reads little-endian GGUF",
                    file->path);
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "%s is of GGUF version %" PRIu64 ", and Pliant reads versions 2 and 3", file->path,
                version);
}

static pli_status read_count(cursor *in, const char *what, int max, int *count) {
    uint64_t stated;
    TRY(read_unsigned(in, GGUF_U64, &stated));
    if (stated > (uint64_t)max)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s claims %" PRIu64 " %s, and the limit is %d",
                    in->file->path, stated, what, max);
    *count = (int)stated;
    return PLI_OK;
}

static pli_status read_value_type(cursor *in, gguf_value_type *type) {
    uint64_t number;
    TRY(read_unsigned(in, GGUF_U32, &number));
    if (number >= GGUF_VALUE_TYPES)
        return DAMAGED(in->file, "the key %s has the unknown type %" PRIu64, in->place, number);
    *type = (gguf_value_type)number;
    return PLI_OK;
}

static pli_status read_array(cursor *in, const char *key) {
    gguf_value_type type;
    uint64_t count;
    TRY(read_value_type(in, &type));
    if (type == GGUF_ARRAY)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: %s is a list of lists, which Pliant does not read",
                    in->file->path, key);
    TRY(read_unsigned(in, GGUF_U64, &count));
    gguf_array *array = ARENA_NEW(in->memory, gguf_array, 1);
    if (!array || !map_put(&in->file->arrays, in->memory, key, strlen(key), array))
        return PLI_ERROR_MEMORY;
    return read_values(in, type, count, array);
}

static pli_status read_key(cursor *in) {
    json_t *root = in->file->metadata.root;
    const char *key;
    gguf_value_type type;
    gguf_array one;
    TRY(read_name(in, "the metadata", &key));
    if (json_object_get(root, key)) return DAMAGED(in->file, "it has the key %s twice", key);
    TRY(read_value_type(in, &type));
    TRY(type == GGUF_ARRAY ? read_array(in, key) : read_values(in, type, 1, &one));
    json_t *value = type == GGUF_ARRAY ? json_array() : json_of(one);
    return json_object_set_new(root, key, value) == 0 ? PLI_OK : mem_fail(strlen(key));
}

/* ---- Tensors ---- */

static pli_status read_shape(cursor *in, gguf_tensor *tensor) {
    uint64_t rank;
    TRY(read_unsigned(in, GGUF_U32, &rank));
    if (rank > GGUF_MAX_RANK)
        return DAMAGED(in->file, "tensor %s has rank %" PRIu64 ", and the limit is %d",
                       tensor->name, rank, GGUF_MAX_RANK);
    tensor->rank = (int)rank;
    int64_t max_bytes = sizeof(float); /* ignoring empty axes, so that any product fits */
    for (int axis = 0; axis < GGUF_MAX_RANK; axis++) {
        uint64_t size = 1;
        if (axis < tensor->rank) TRY(read_unsigned(in, GGUF_U64, &size));
        if (size && __builtin_mul_overflow(max_bytes, size, &max_bytes))
            return DAMAGED(in->file, "the shape of tensor %s is too large", tensor->name);
        tensor->sizes[axis] = (int64_t)size;
    }
    return PLI_OK;
}

/* Leaves `begin` counted from the start of the data. */
static pli_status read_tensor(cursor *in, gguf_tensor *tensor) {
    uint64_t type, begin;
    TRY(read_name(in, "the list of tensors", &tensor->name));
    TRY(read_shape(in, tensor));
    TRY(read_unsigned(in, GGUF_U32, &type));
    TRY(read_unsigned(in, GGUF_U64, &begin));
    tensor->file = in->file;
    tensor->type = gguf_tensor_type_of((uint32_t)type);
    tensor->begin = begin;
    if (begin > INT64_MAX / 2)
        return DAMAGED(in->file, "tensor %s has the offset %" PRIu64, tensor->name, begin);
    int block = tensor->type.block_weights;
    const int64_t *sizes = tensor->sizes;
    if (!block) return PLI_OK;
    if (sizes[0] % block != 0)
        return DAMAGED(
            in->file, "tensor %s has rows of %" PRId64 ", which is no multiple of %s's block of %d",
            tensor->name, sizes[0], tensor->type.name, block);
    tensor->bytes =
        (size_t)(sizes[0] / block * sizes[1] * sizes[2] * sizes[3] * tensor->type.block_bytes);
    return PLI_OK;
}

static int compare_offsets(const void *first, const void *second) {
    const gguf_tensor *a = first, *b = second;
    if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
    if (a->bytes != b->bytes) return a->bytes < b->bytes ? -1 : 1;
    return strcmp(a->name, b->name);
}

static size_t round_up(size_t bytes, size_t alignment) {
    return (bytes + alignment - 1) / alignment * alignment;
}

/* Nothing but padding may lie between the tensors or after them, which catches a wrong type or
 * shape. The size of a tensor of an unsupported type is unknown, so the gap after it is not
 * checked. */
static pli_status place_tensors(gguf_file *file, size_t alignment) {
    size_t data_start = round_up(file->header_bytes, alignment), end = data_start;
    size_t length = file->contents.length;
    bool end_is_known = true;
    for (int i = 0; i < file->tensor_count; i++) {
        gguf_tensor *tensor = &file->tensors[i];
        if (tensor->begin % alignment != 0)
            return DAMAGED(file,
                           "the offset of tensor %s, %zu, is no multiple of the alignment, %zu",
                           tensor->name, tensor->begin, alignment);
        tensor->begin += data_start;
        if (tensor->begin < end)
            return DAMAGED(file, "tensors %s and %s overlap", tensor[-1].name, tensor->name);
        if (tensor->begin + tensor->bytes > length)
            return FAIL(PLI_ERROR_FORMAT,
                        "%s is truncated: it has %zu bytes, but tensor %s needs %zu", file->path,
                        length, tensor->name, tensor->begin + tensor->bytes);
        if (end_is_known && tensor->begin > round_up(end - data_start, alignment) + data_start)
            return DAMAGED(file, "a gap of %zu bytes comes before tensor %s", tensor->begin - end,
                           tensor->name);
        end = tensor->begin + tensor->bytes;
        end_is_known = tensor->type.block_weights != 0;
    }
    if (!end_is_known || length <= round_up(end, alignment)) return PLI_OK;
    return DAMAGED(file, "it has %zu bytes, but its header describes %zu", length, end);
}

static pli_status read_tensors(cursor *in, int count) {
    gguf_file *file = in->file;
    int alignment =
        settings_int(&file->metadata, file->metadata.root, "general.alignment", USUAL_ALIGNMENT, 1);
    TRY(file->metadata.status);
    if (alignment & (alignment - 1))
        return DAMAGED(file, "general.alignment is %d, which is no power of two", alignment);
    in->place = "the list of tensors";
    TRY(check_room(in, (uint64_t)count, LEAST_TENSOR_ENTRY_BYTES));
    file->tensors = ARENA_NEW(in->memory, gguf_tensor, count);
    if (!file->tensors) return PLI_ERROR_MEMORY;
    while (file->tensor_count < count) TRY(read_tensor(in, &file->tensors[file->tensor_count++]));
    file->header_bytes = in->offset;
    qsort(file->tensors, (size_t)count, sizeof *file->tensors, compare_offsets);
    return place_tensors(file, (size_t)alignment);
}

pli_status gguf_file_parse(gguf_file *file, arena *memory) {
    cursor in = {.file = file, .memory = memory, .place = "the header"};
    int tensors, keys;
    TRY(read_version(&in));
    TRY(read_count(&in, "tensors", MAX_TENSORS, &tensors));
    TRY(read_count(&in, "keys", MAX_KEYS, &keys));
    file->metadata = (settings_file){.root = json_object(), .path = file->path};
    if (!file->metadata.root) return mem_fail(sizeof(json_t));
    for (int i = 0; i < keys; i++) TRY(read_key(&in));
    return read_tensors(&in, tensors);
}

void gguf_file_close(gguf_file *file) {
    settings_close(&file->metadata);
    mapping_close(&file->contents);
}
