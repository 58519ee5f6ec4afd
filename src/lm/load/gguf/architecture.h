/* One of GGUF's architectures: how its keys become a config.json, and how its tensors differ from
 * the weights of transformers' model. Each is one file in architectures/. */
#ifndef PLIANT_LM_LOAD_GGUF_ARCHITECTURE_H
#define PLIANT_LM_LOAD_GGUF_ARCHITECTURE_H

#include "lm/load/gguf/translation.h"

/* Where the file has this row or column of a weight. It must be a permutation. */
typedef int64_t gguf_order(const model_config *config, int64_t index);

/* How a tensor differs from its weight. Members may be NULL. */
typedef struct {
    gguf_order *row;                /* of the first axis, and so also of a vector's elements */
    gguf_order *column;             /* of a matrix */
    double (*value)(double stored); /* a norm's is "minus one" in a family of NORM_RMS_FROM_ONE */
} gguf_fixup;

/* A matrix that some files have in place of two, with one's rows below the other's. */
typedef struct {
    const char *gguf_name;
    int64_t (*rows)(const model_config *config);
    bool is_lower; /* which of the two the module is */
} gguf_merged;

/* Both names lack the prefix of the model or the layer. They are those of a module, such as
 * "conv.in_proj" and "shortconv.in_proj", or of one tensor, such as "linear_attn.A_log" and
 * "ssm_a". */
typedef struct {
    const char *name;
    const char *gguf_name; /* NULL for the usual name of that member of family_modules */
    gguf_fixup fixup;
    gguf_merged merged;
} gguf_module;

typedef struct {
    const char *name; /* general.architecture */
    /* Reads the keys, and calls gguf_translate_sizes. Any key that it leaves unread is refused. */
    void (*translate)(gguf_translation *work);
    /* Those that family_modules lacks or that differ from the usual, up to one with no name. It may
     * be NULL. */
    const gguf_module *modules;
} gguf_architecture;

/* Queries and keys of an architecture whose RoPE rotates adjacent pairs. */
extern const gguf_module gguf_interleaved_heads[];

typedef struct {
    const gguf_architecture *architecture;
    json_t *config;
    int draft_layers; /* follow the model's layers, and only speculative decoding reads them */
} gguf_settings;

/* Refuses a file that is not a language model, and any setting that Pliant does not implement.
 * Release the config even after a failure. */
pli_status gguf_architecture_read(gguf_settings *result, gguf_parts *parts);

#endif
