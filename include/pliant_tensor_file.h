/* safetensors and npy files. pliant.h includes this. */
#ifndef PLIANT_TENSOR_FILE_H
#define PLIANT_TENSOR_FILE_H

#include "pliant_base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pli_tensor_file pli_tensor_file;

/* Maps a file, and checks its whole header. */
PLI_API pli_tensor_file *pli_tensor_file_open(const char *path);

/* The same for a file's bytes in memory, which must outlive it. `name` is for messages. */
PLI_API pli_tensor_file *pli_tensor_file_open_bytes(const char *name, const void *bytes,
                                                    size_t length);

PLI_API void pli_tensor_file_free(pli_tensor_file *file);
PLI_API int pli_tensor_file_count(const pli_tensor_file *file);
PLI_API const char *pli_tensor_file_name(const pli_tensor_file *file, int index);
PLI_API bool pli_tensor_file_has(const pli_tensor_file *file, const char *name);

/* A read-only view, valid until the file is freed. It may be misaligned. */
PLI_API pli_status pli_tensor_file_get(const pli_tensor_file *file, const char *name,
                                       pli_tensor *view);

/* Gives a tensor's pages back to the system, say once it is copied. Its view stays valid. */
PLI_API void pli_tensor_file_evict(const pli_tensor_file *file, const char *name);

/* Writes a file whole or not at all. */
PLI_API pli_status pli_tensor_file_write(const char *path, int count, const char *const *names,
                                         const pli_tensor *tensors);

/* NumPy's format. Reading gives a row-major copy, for pli_tensor_free. bf16 is written as f32. */
PLI_API pli_status pli_npy_read(const char *path, pli_tensor *tensor);
PLI_API pli_status pli_npy_write(const char *path, const pli_tensor *tensor);

/* Writes an f32 matrix a row at a time, to a file that can seek. It appears under its name whole
 * when it is committed, or not at all. Free the writer either way. */
typedef struct pli_npy_writer pli_npy_writer;

PLI_API pli_npy_writer *pli_npy_writer_open(const char *path, int64_t columns);
PLI_API pli_status pli_npy_writer_add(pli_npy_writer *writer, const float *row);
PLI_API pli_status pli_npy_writer_commit(pli_npy_writer *writer);
PLI_API void pli_npy_writer_free(pli_npy_writer *writer);

#ifdef __cplusplus
}
#endif
#endif
