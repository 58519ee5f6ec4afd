/* A GGUF file seen as a transformers model: its settings and its tokenizer as the files of a model
 * folder, and its tensors under transformers' names and in its layouts. */
#ifndef PLIANT_LM_LOAD_GGUF_GGUF_MODEL_H
#define PLIANT_LM_LOAD_GGUF_GGUF_MODEL_H

#include "lm/common/model_files.h"

typedef struct gguf_model gguf_model;

typedef struct {
    const char *name;      /* transformers', such as model.layers.0.self_attn.q_proj.weight */
    const char *gguf_name; /* for messages, as is the path */
    const char *path;
    int rank;
    int64_t shape[3];              /* as the model declares it */
    pli_quantization quantization; /* none for a tensor of floats */
    pli_dtype dtype;               /* f32, f16 or bf16; f32 for a quantised tensor */
    int output_axis;               /* for pli_store_set_blocks */
    size_t bytes;
} gguf_weight;

/* Whether `origin` is a GGUF model: a file that is named *.gguf or starts with GGUF's magic, or
 * files in memory of which one is named *.gguf. */
bool gguf_model_recognize(const model_files *origin);

/* Maps the file, and the other parts if it is split. Refuses a tensor that the model has no use
 * for. Files in memory must outlive the result. */
gguf_model *gguf_model_open(const model_files *origin);
void gguf_model_free(gguf_model *model);

/* Files in memory, which last until the model is freed: config.json, generation_config.json and,
 * if there is a tokenizer that Pliant can run, tokenizer.json and tokenizer_config.json. `folder`
 * is the GGUF file's path. */
const model_files *gguf_model_files(const gguf_model *model);

/* PLI_OK if those files have a tokenizer. If not, fails with the reason. */
pli_status gguf_model_check_tokenizer(const gguf_model *model);

int gguf_model_weight_count(const gguf_model *model);
const gguf_weight *gguf_model_weight(const gguf_model *model, int index);

/* Gives the weight's `bytes`: floats in the row-major order of `shape`, or blocks for
 * pli_store_set_blocks. They last until the weight is evicted or the model is freed. */
pli_status gguf_model_read(gguf_model *model, int index, const void **data);

/* Gives back the memory that reading a weight took. It may be read again. */
void gguf_model_evict(gguf_model *model, int index);

#endif
