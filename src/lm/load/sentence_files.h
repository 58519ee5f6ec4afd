/* Reading what sentence-transformers saves beside a model. */
#ifndef PLIANT_LM_LOAD_SENTENCE_FILES_H
#define PLIANT_LM_LOAD_SENTENCE_FILES_H

#include "lm/load/module_list.h"
#include "lm/network/sentence.h"

/* Fills an empty `sentence` from the folder's files, or else as sentence-transformers sets up a
 * plain folder. `config_file` is config.json. `needs_weights` asks that each module with weights
 * has its file. Fails only if memory runs out: see `unusable`. */
pli_status sentence_files_read(sentence_config *sentence, const model_config *config,
                               const settings_file *config_file, const model_files *files,
                               bool needs_weights);

#endif
