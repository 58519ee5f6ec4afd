/* safetensors files that carry a version and a checksum of everything in them. */
#ifndef PLIANT_NN_FILES_CHECKSUMMED_FILE_H
#define PLIANT_NN_FILES_CHECKSUMMED_FILE_H

#include "base/arena.h"

#define CHECKSUM_NAME "pliant/checksum"

typedef struct {
    const char *noun; /* what messages call such a file */
    const char *version_name;
    int version; /* the one that is written; earlier ones are read too */
} checksummed_format;

typedef struct {
    pli_store *store;
    const char *name;
} store_view;

/* The tensors to write to a file. Starts as {0}. */
typedef struct {
    arena memory;
    VEC(const char *) names;
    VEC(pli_tensor) tensors;
    VEC(store_view) views;
} tensor_list;

/* Views a stored tensor until the list is freed. The name is not copied. */
pli_status tensor_list_view(tensor_list *all, pli_store *store, const char *name, pli_tensor *view);
void tensor_list_free(tensor_list *all);

/* A NULL name counts as a failed allocation. Neither the name nor the tensor is copied. */
pli_status tensor_list_add(tensor_list *all, const char *name, pli_tensor tensor);

/* Adds a copy of some bytes as an i64 vector, padded with zeros. */
pli_status tensor_list_add_words(tensor_list *all, const char *name, const void *bytes,
                                 size_t length);
pli_status tensor_list_add_integer(tensor_list *all, const char *name, int64_t value);

pli_status checksummed_write(const checksummed_format *format, tensor_list *all, const char *path);

/* Hashes a row-major tensor with its name. A file's checksum is the sum of these hashes, so it does
 * not depend on the order of the tensors. */
uint64_t named_tensor_hash(const char *name, const pli_tensor *tensor);

pli_status checksummed_check_version(const checksummed_format *format, const pli_tensor_file *file);
pli_status checksummed_verify(const checksummed_format *format, const pli_tensor_file *file);

/* Finds an i64 tensor of at least `least` elements. It may be misaligned, so read it with
 * word_at. */
pli_status checksummed_read_words(const checksummed_format *format, const pli_tensor_file *file,
                                  const char *name, int64_t least, pli_tensor *words);
int64_t word_at(const pli_tensor *words, int64_t index);
pli_status checksummed_read_integer(const checksummed_format *format, const pli_tensor_file *file,
                                    const char *name, int64_t *value);

/* Frees the file, and puts its path before the message of a failure. Returns `status`. */
pli_status checksummed_close(pli_tensor_file *file, const char *path, pli_status status);

#endif
