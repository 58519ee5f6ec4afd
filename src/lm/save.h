/* Writing a model's folder. */
#ifndef PLIANT_LM_SAVE_H
#define PLIANT_LM_SAVE_H

#include "lm/model.h"

/* Refuses the folder that the model came from, and makes one that is missing. */
pli_status save_make_folder(const pli_model *model, const char *folder);

/* As pli_model_save for a model with no adapter, but quantised weights stay packed. */
pli_status save_as_held(pli_model *model, const char *folder);

/* Whether a file of this name is one that saving would replace, or would be read in place of one.
 */
bool save_uses_name(const char *name);

#endif
