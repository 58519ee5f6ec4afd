/* Loading the tensors of a model's files as its weights. */
#ifndef PLIANT_LM_LOAD_WEIGHTS_H
#define PLIANT_LM_LOAD_WEIGHTS_H

#include "lm/load/weight_files.h"
#include "lm/models/weight_table.h"

typedef struct {
    weight_files *source;
    const family_modules *modules;
} weight_loader;

/* The tensor that a file has for the weight of this name, or NULL. */
file_tensor *weights_find(const weight_loader *loader, const char *name);

/* Corrects config->tied for files that hold a head of their own, or nothing but the head. */
pli_status weights_check_tying(const weight_loader *loader, model_config *config);

/* Refuses a file's tensor unless it is real and has this shape. `settings` says what asks for the
 * shape, as in "config.json implies". */
pli_status weights_check_tensor(const char *path, const char *name, const pli_tensor *tensor,
                                const char *settings, int rank, const int64_t *shape);

/* Checks one weight's tensor, and copies it. */
pli_status weights_load_one(const weight_loader *loader, weight_table *table, model_weight *weight);

/* Checks every weight of the table and the tensors left over, then copies the weights. */
pli_status weights_load(const weight_loader *loader, weight_table *table);

#endif
