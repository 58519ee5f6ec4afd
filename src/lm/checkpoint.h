/* The safetensors files of a model folder, one or many, seen as one set of named tensors. */
#ifndef PLIANT_LM_CHECKPOINT_H
#define PLIANT_LM_CHECKPOINT_H

#include "base/map.h"
#include "lm/model_files.h"

typedef struct {
    const char *name, *path;
    pli_tensor_file *file;
    struct model_weight *weight; /* the one that it holds, once that is known */
} checkpoint_tensor;

typedef struct {
    arena memory;
    const model_files *origin;
    const char *folder;
    VEC(pli_tensor_file *) files;
    VEC(checkpoint_tensor *) tensors;
    map by_name;
} checkpoint;

/* Close it even after a failure. */
pli_status checkpoint_open(checkpoint *source, const model_files *origin);
void checkpoint_close(checkpoint *source);

/* NULL if there is none of that name. */
checkpoint_tensor *checkpoint_find(const checkpoint *source, const char *name);

pli_status checkpoint_view(const checkpoint_tensor *tensor, pli_tensor *view);

#endif
