/* Writing a model's folder. */
#ifndef PLIANT_LM_SAVE_SAVE_H
#define PLIANT_LM_SAVE_SAVE_H

#include "lm/save/save_folder.h"

/* As pli_model_save for a model with no adapter, but quantised weights stay packed. */
pli_status save_as_held(pli_model *model, const char *folder);

#endif
