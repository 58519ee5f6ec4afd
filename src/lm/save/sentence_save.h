/* Saving what sentence-transformers keeps beside a model, so that it loads the result. */
#ifndef PLIANT_LM_SAVE_SENTENCE_SAVE_H
#define PLIANT_LM_SAVE_SENTENCE_SAVE_H

#include "lm/models/model.h"

/* Adds modules.json and the files of settings. The model must outlive the set. */
pli_status sentence_save_gather(const pli_model *model, aux_files *set);

/* The module whose own file has this weight, or NULL. */
const sentence_module *sentence_module_of(const sentence_config *sentence, const char *weight);

#endif
