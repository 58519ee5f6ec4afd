/* A model's files of weights, one or many and in any format, seen as one set of named tensors. */
#ifndef PLIANT_LM_LOAD_WEIGHT_FILES_H
#define PLIANT_LM_LOAD_WEIGHT_FILES_H

#include "base/map.h"
#include "lm/load/origin.h"
#include "lm/models/weight_values.h"

#define CHECKPOINT_SINGLE "model.safetensors"
#define CHECKPOINT_INDEX "model.safetensors.index.json"
#define CHECKPOINT_NAME_KEY "transformers_weights"

typedef struct {
    const char *name, *path;
    pli_tensor_file *file;       /* NULL in a GGUF model, */
    int index;                   /* where it has this number */
    int64_t shape[2];            /* of a packed matrix */
    struct model_weight *weight; /* the one that it holds, once that is known */
} checkpoint_tensor;

typedef struct {
    arena memory;
    const model_files *origin;
    gguf_model *gguf;
    bool packed; /* the files are a converted model's */
    const char *folder;
    VEC(pli_tensor_file *) files;
    VEC(checkpoint_tensor *) tensors;
    map by_name;
} checkpoint;

/* Whether a file of this name holds or lists a whole model's weights. */
bool checkpoint_uses_name(const char *name);

/* Whether a folder has a config.json and weights for it, be they of a kind that Pliant reads or
 * not. */
bool checkpoint_is_in(const char *folder);

/* Gives the file that config.json names in place of the usual ones, or NULL. */
pli_status checkpoint_named_file(const json_t *config, const char **name, bool *is_index);

/* Opens the files that transformers would. `config` may be NULL. Close it even after a failure. */
pli_status checkpoint_open(checkpoint *source, const model_origin *given, const json_t *config);
void checkpoint_close(checkpoint *source);

/* NULL if there is none of that name. */
checkpoint_tensor *checkpoint_find(const checkpoint *source, const char *name);

/* Describing gives values whose data must not be used. Reading gives them whole, until the tensor
 * is evicted, which gives their memory back. */
pli_status checkpoint_describe(const checkpoint *source, checkpoint_tensor *tensor,
                               weight_values *values);
pli_status checkpoint_read(const checkpoint *source, checkpoint_tensor *tensor,
                           weight_values *values);
void checkpoint_evict(const checkpoint *source, const checkpoint_tensor *tensor);

#endif
