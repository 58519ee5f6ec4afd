/* The modules that a folder of sentence-transformers lists, and the names of its files. */
#ifndef PLIANT_LM_LOAD_MODULE_LIST_H
#define PLIANT_LM_LOAD_MODULE_LIST_H

#include "lm/common/model_files.h"

#define SENTENCE_MODULES "modules.json"
#define SENTENCE_MODEL_CONFIG "config_sentence_transformers.json"
#define SENTENCE_TRUNK_CONFIG "sentence_bert_config.json"

/* The first releases named the last of those after the model's family. */
enum { TRUNK_CONFIG_NAMES = 5 };
extern const char *const sentence_trunk_configs[TRUNK_CONFIG_NAMES];

/* The last part of a dotted path if that is in the package, such as "torch.nn.", else all of it. */
const char *python_class_name(const char *path, const char *package);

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
