/* Reading what sentence-transformers saves beside a model. */
#ifndef PLIANT_LM_LOAD_SENTENCE_FILES_H
#define PLIANT_LM_LOAD_SENTENCE_FILES_H

#include "lm/common/model_files.h"
#include "lm/models/sentence.h"

#define SENTENCE_MODULES "modules.json"
#define SENTENCE_MODEL_CONFIG "config_sentence_transformers.json"
#define SENTENCE_TRUNK_CONFIG "sentence_bert_config.json"

/* Fills an empty `sentence` from the folder's files, or else as sentence-transformers sets up a
 * plain folder. `config_file` is config.json. `needs_weights` asks that each module with weights
 * has its file. Fails only if memory runs out: see `unusable`. */
pli_status sentence_files_read(sentence_config *sentence, const model_config *config,
                               const settings_file *config_file, const model_files *files,
                               bool needs_weights);

/* Whether a file at the top of a folder is one of those three. */
bool sentence_files_use_name(const char *name);

/* One entry of modules.json. */
typedef struct {
    const char *type;   /* the class's own name if it is sentence-transformers', else all of it */
    const char *folder; /* within the model's; "" for that itself */
} listed_module;

typedef VEC(listed_module) module_list;

/* The list is empty if the folder has no modules.json. */
pli_status sentence_files_list(const model_files *files, arena *memory, module_list *modules);

/* Asks for each file that reading the folder may need, by its path within the folder. `fetch` puts
 * it there if it can be had. A modules.json that is wrong is left for reading to explain. */
typedef pli_status file_fetcher(const void *context, const char *name, bool *found);
pli_status sentence_files_fetch(const char *folder, bool with_weights, file_fetcher *fetch,
                                const void *context);

#endif
