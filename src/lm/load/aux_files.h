/* A model's auxiliary files, which are all but its weights, in memory: its configuration, its
 * tokenizer, its chat templates and its generation settings. */
#ifndef PLIANT_LM_LOAD_AUX_FILES_H
#define PLIANT_LM_LOAD_AUX_FILES_H

#include "lm/common/model_files.h"
#include "lm/models/provenance.h"

#define MODEL_CONFIG "config.json"
#define GENERATION_CONFIG "generation_config.json"
#define TOKENIZER_FILE "tokenizer.json"
#define TOKENIZER_CONFIG "tokenizer_config.json"
#define TEMPLATE_FOLDER "additional_chat_templates"

/* Whether a path within a model's folder is that of such a file. */
bool aux_files_use_name(const char *name);

/* Reads a folder's files, or makes them from a GGUF file. Free the set even after a failure. */
pli_status aux_files_read(aux_files *set, const char *path);
void aux_files_free(aux_files *set);

/* Reads the files in an adapter's folder, except for any config.json. */
pli_status aux_files_read_adapter(aux_files *set, const char *folder);

/* Adds to an adapter's set each file of its base model that the adapter does not replace. */
pli_status aux_files_inherit(aux_files *set, const aux_files *base);

/* Whether the two make the same tokenizer, with the same templates. */
bool aux_files_tokenize_alike(const aux_files *a, const aux_files *b);

/* NULL if there is none of that name. */
const pli_file *aux_files_find(const aux_files *set, const char *name);

/* Parses a file for editing, so integers stay integers. An absent file gives an empty object. */
pli_status aux_files_get_json(const aux_files *set, const char *name, json_t **object);

/* Adds or replaces a file. Takes the object, which is NULL if memory ran out. */
pli_status aux_files_put_json(aux_files *set, const char *name, json_t *object);

/* The set must not be empty. The result is valid until the set changes. */
static inline model_files aux_files_as_files(const aux_files *set) {
    return (model_files){set->folder, set->files.items, set->files.count};
}

#endif
