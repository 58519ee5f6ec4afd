/* The weights of a converted model: safetensors files that hold quantised matrices as the store
 * packs them. docs/reference/precision.md describes the format. */
#ifndef PLIANT_LM_LOAD_PACKED_FILE_H
#define PLIANT_LM_LOAD_PACKED_FILE_H

#include "lm/models/weight_table.h"
#include "lm/models/weight_values.h"

/* Not model.safetensors, in which transformers would miss the weights and draw them at random. */
#define PACKED_PART "packed-%d.safetensors"
#define PACKED_FIRST_PART "packed-1.safetensors"

enum { PACKED_PART_BYTES = 256 << 20 };

/* A part is copied before it is written, so each ends once it has `part_bytes`. */
pli_status packed_file_write(const weight_table *table, const char *folder, size_t part_bytes);

/* Refuses another version, and gives the number of parts. */
pli_status packed_file_check(const pli_tensor_file *file, const char *path, int *parts);

/* False for the tensors that describe the others. */
bool packed_file_is_weight(const char *name);

/* Gives a weight without reading it. `shape` is room for values->tensor.shape to point to. */
pli_status packed_file_describe(const pli_tensor_file *file, const char *path, const char *name,
                                int64_t shape[2], weight_values *values);

/* Reads those values, and refuses them if they are not what was written. */
pli_status packed_file_verify(const pli_tensor_file *file, const char *path, const char *name,
                              const weight_values *values);

#endif
