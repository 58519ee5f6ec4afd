/* A loaded model, as the rest of this library sees it. */
#ifndef PLIANT_LM_MODEL_H
#define PLIANT_LM_MODEL_H

#include "lm/held_error.h"
#include "lm/kv_pages.h"
#include "pliant_lm.h"

struct pli_model {
    arena memory;
    model_config config;
    settings_file config_file;
    settings_file generation_file; /* has no root if the folder has no generation_config.json */
    pli_tokenizer *tokenizer;
    held_error no_tokenizer; /* why, if there is none */

    pli_store *weights;
    pli_dtype weight_dtype;
    int64_t parameters;
    kv_pages cache;
    pli_program *program;
    pli_runner *runner;
    bool busy; /* generating or scoring, so a callback must not begin either */
};

#endif
