/* A model's files of weights, one or many and in any format, seen as one set of named tensors. */
#ifndef PLIANT_LM_LOAD_WEIGHT_FILES_H
#define PLIANT_LM_LOAD_WEIGHT_FILES_H

#include "base/map.h"
#include "lm/load/folder_view.h"
#include "lm/models/weight_values.h"

#define WEIGHTS_SINGLE "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"
#define WEIGHTS_NAME_KEY "transformers_weights"

typedef struct {
    const char *name, *path;
    size_t prefix;               /* the bytes of the name that its file leaves out */
    pli_tensor_file *file;       /* NULL in a GGUF model */
    int index;                   /* its number in a GGUF model */
    int64_t shape[2];            /* of a packed matrix */
    struct model_weight *weight; /* the model's weight that it fills, once that is known */
} file_tensor;

typedef struct {
    arena memory;
    const model_files *model;
    gguf_model *gguf;
    bool packed; /* the files are a converted model's */
    const char *folder;
    VEC(pli_tensor_file *) files;
    VEC(file_tensor *) tensors;
    map by_name;
} weight_files;

/* Whether a file of this name holds or lists a whole model's weights. */
bool weight_files_use_name(const char *name);

/* Whether a folder has a config.json and weights for it, even of a kind that Pliant cannot read. */
bool weight_files_are_in(const char *folder);

/* Gives the file that config.json names in place of the usual ones, or NULL. */
pli_status weight_files_named_by(const json_t *config, const char **name, bool *is_index);

/* Opens the files that transformers would. `config` may be NULL. Close it even after a failure. */
pli_status weight_files_open(weight_files *source, const folder_view *given, const json_t *config);

/* Adds the tensors in a module's own folder within `files`, each named FOLDER.NAME. */
pli_status weight_files_add_module(weight_files *source, const model_files *files,
                                   const char *folder);

void weight_files_close(weight_files *source);

/* NULL if there is none of that name. */
file_tensor *weight_files_find(const weight_files *source, const char *name);

/* Describing gives values whose data must not be used. Reading gives them whole, until the tensor
 * is evicted, which gives their memory back. */
pli_status weight_files_describe(const weight_files *source, file_tensor *tensor,
                                 weight_values *values);
pli_status weight_files_read(const weight_files *source, file_tensor *tensor,
                             weight_values *values);
void weight_files_evict(const weight_files *source, const file_tensor *tensor);

#endif
