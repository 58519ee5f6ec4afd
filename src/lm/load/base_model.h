/* The model that an adapter is for: finding it by the adapter's files, and naming it in them. */
#ifndef PLIANT_LM_LOAD_BASE_MODEL_H
#define PLIANT_LM_LOAD_BASE_MODEL_H

#include "lm/load/aux_files.h"

/* This file gives the path from an adapter's folder to its base model. The name in peft's settings
 * may be relative to some other folder. */
#define BASE_MODEL_HINT "pliant_base.json"

/* Describes the model at a path, or the one that an adapter names. Strings go in `memory`. */
pli_status base_model_at(base_model *base, arena *memory, const char *path);
pli_status base_model_find(base_model *base, arena *memory, const char *adapter_folder,
                           bool skip_weights);

/* Whether a folder has an adapter that applies to the model that it names, and not to one beside
 * it. */
bool base_model_is_elsewhere(const char *folder);

/* Adds the name and the revision to an adapter's settings. False if memory ran out. */
bool base_model_describe(const base_model *base, json_t *config);

/* Adds BASE_MODEL_HINT to the files for an adapter's folder, if that is of use. */
pli_status base_model_leave_hint(const base_model *base, const char *folder, aux_files *set);

#endif
