/* safetensors files that carry a version and a checksum of everything in them. */
#ifndef PLIANT_NN_FILES_SEALED_FILE_H
#define PLIANT_NN_FILES_SEALED_FILE_H

#include "base/arena.h"

#define SEALED_CHECKSUM "pliant/checksum"

typedef struct {
    const char *noun; /* what messages call such a file */
    const char *version_name;
    int version;
} sealed_format;

typedef struct {
    pli_store *store;
    const char *name;
} store_view;

/* The tensors of a file to be. Starts as {0}. */
typedef struct {
    arena memory;
    VEC(const char *) names;
    VEC(pli_tensor) tensors;
    VEC(store_view) views;
} contents;

/* A view of a stored tensor, which ends with the contents. The name is not copied. */
pli_status contents_view(contents *all, pli_store *store, const char *name, pli_tensor *view);
void contents_free(contents *all);

/* A NULL name is taken for a failed allocation. Neither it nor the tensor is copied. */
pli_status contents_add(contents *all, const char *name, pli_tensor tensor);

/* A copy of some bytes as an i64 vector, padded with zeros. */
pli_status contents_add_words(contents *all, const char *name, const void *bytes, size_t length);
pli_status contents_add_integer(contents *all, const char *name, int64_t value);

pli_status sealed_write(const sealed_format *format, contents *all, const char *path);

/* Of a row-major tensor and its name. A sum of these does not depend on their order. */
uint64_t named_tensor_hash(const char *name, const pli_tensor *tensor);

pli_status sealed_check_version(const sealed_format *format, const pli_tensor_file *file);
pli_status sealed_check_sum(const sealed_format *format, const pli_tensor_file *file);

/* An i64 tensor of `least` entries or more, which may be misaligned: read it with sealed_word. */
pli_status sealed_read_words(const sealed_format *format, const pli_tensor_file *file,
                             const char *name, int64_t least, pli_tensor *words);
int64_t sealed_word(const pli_tensor *words, int64_t index);
pli_status sealed_read_integer(const sealed_format *format, const pli_tensor_file *file,
                               const char *name, int64_t *value);

/* Frees the file, and puts its path before the message of a failure. Returns `status`. */
pli_status sealed_close(pli_tensor_file *file, const char *path, pli_status status);

#endif
