/* One GGUF file, of version 2 or 3: a header, typed keys, a list of tensors, and then their data.
 */
#ifndef PLIANT_LM_LOAD_GGUF_FILE_H
#define PLIANT_LM_LOAD_GGUF_FILE_H

#include "base/map.h"
#include "base/mapping.h"
#include "lm/common/settings.h"
#include "lm/common/span.h"
#include "lm/load/gguf/tensor_type.h"

#define GGUF_MAGIC "GGUF"

enum { GGUF_MAX_RANK = 4 };

/* The types of values, by their numbers in a file. */
typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_VALUE_TYPES
} gguf_value_type;

typedef struct {
    gguf_value_type type;
    size_t count;
    const char *items; /* in the file */
} gguf_array;

typedef struct gguf_file gguf_file;

typedef struct {
    const char *name;
    const gguf_file *file;
    gguf_tensor_type type;
    int rank;
    int64_t sizes[GGUF_MAX_RANK]; /* the length of a row comes first; 1 past the rank */
    size_t begin, bytes;          /* in the file; no bytes if the type is one that Pliant lacks */
} gguf_tensor;

struct gguf_file {
    const char *path;
    mapping contents;
    size_t header_bytes;
    settings_file metadata; /* each key with its value, but an array's is an empty list */
    map arrays;
    gguf_tensor *tensors; /* in the order of their data */
    int tensor_count;
};

/* Reads the header of a file whose path and contents are set, and checks that its tensors fill the
 * rest. The file must not move afterwards. Close it even after a failure. */
pli_status gguf_file_parse(gguf_file *file, arena *memory);
void gguf_file_close(gguf_file *file);

/* Finds an array of strings or of numbers. If the key is absent, the array is empty. Any other
 * value sets an error in the metadata's status. */
gguf_array gguf_file_array(gguf_file *file, const char *key, bool of_strings);

double gguf_array_number(gguf_array numbers, size_t index);

/* Removes and returns the first string of an array that is not empty. */
span gguf_array_take(gguf_array *strings);

#endif
