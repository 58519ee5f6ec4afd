/* What a model remembers of the files that it came from, so that it can be saved. */
#ifndef PLIANT_LM_MODELS_PROVENANCE_H
#define PLIANT_LM_MODELS_PROVENANCE_H

#include "base/arena.h"
#include "pliant_lm.h"

/* The model that an adapter is for. Starts as {0}, which stands for weights that no file holds. */
typedef struct {
    const char *name; /* as the user or an adapter gave it */
    const char *path; /* of the folder or the GGUF file, absolute */
} base_model;

/* A model's configuration, tokenizer, templates and generation settings. Starts as {0}. */
typedef struct {
    arena memory;
    const char *folder; /* only a name in messages */
    VEC(pli_file) files;
} aux_files;

#endif
