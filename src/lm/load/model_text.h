/* A model's tokenizer and generation settings: its folder's, or its adapter's where that has any.
 */
#ifndef PLIANT_LM_LOAD_MODEL_TEXT_H
#define PLIANT_LM_LOAD_MODEL_TEXT_H

#include "lm/load/folder_view.h"
#include "lm/models/model.h"

pli_status model_text_load(pli_model *model, const folder_view *view);
void model_text_free(pli_model *model);

/* Gives a shallow copy of the model the tokenizer and the settings of an adapter's folder, where
 * that has its own. The copy must hold a reference to the settings that it has. */
pli_status model_text_for_adapter(pli_model *model, const char *folder, pli_model *copy);

/* Goes back from an adapter's tokenizer and settings to those of the model's own folder. */
pli_status model_text_revert(pli_model *model);

/* The files as the model uses them now. Free them even after a failure. */
pli_status model_text_gather(const pli_model *model, aux_files *set);

/* The tokenizer as the first release made it, for resuming that release's runs: from the
 * tokenizer.json of the model's own folder alone. NULL if it has none that Pliant can use. The
 * caller frees it. */
pli_status model_text_first_tokenizer(const pli_model *model, pli_tokenizer **tokenizer);

#endif
