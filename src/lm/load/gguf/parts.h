/* A GGUF file together with the other parts that it was split into, if any. */
#ifndef PLIANT_LM_LOAD_GGUF_PARTS_H
#define PLIANT_LM_LOAD_GGUF_PARTS_H

#include "lm/common/model_files.h"
#include "lm/load/gguf/file.h"

enum { GGUF_MAX_PARTS = 4096 };

typedef struct {
    arena memory;
    const char *path;  /* of the part that was asked for */
    gguf_file **files; /* the first has the model's metadata */
    int count;
    gguf_file given;
    map tensors; /* by name */
} gguf_parts;

/* `origin` is the path of any part, or files in memory. Close the parts even after a failure. */
pli_status gguf_parts_open(gguf_parts *parts, const model_files *origin);
void gguf_parts_close(gguf_parts *parts);

static inline const gguf_tensor *gguf_parts_find(const gguf_parts *parts, const char *name) {
    return map_get(&parts->tensors, name, strlen(name));
}

#endif
