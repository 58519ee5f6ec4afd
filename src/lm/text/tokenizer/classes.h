/* The tokenizer classes of transformers, which keep a file's vocabulary and build the stages anew.
 */
#ifndef PLIANT_LM_TEXT_TOKENIZER_CLASSES_H
#define PLIANT_LM_TEXT_TOKENIZER_CLASSES_H

#include "lm/common/settings.h"

typedef enum { POSTPROCESS_AS_FILE, POSTPROCESS_NONE, POSTPROCESS_BOS } class_postprocessing;

typedef struct {
    const char *name;
    const char *stages;         /* as sections of a tokenizer.json; NULL to keep the file's */
    const char *special_tokens; /* its defaults, as in a tokenizer_config.json */
    bool byte_level;            /* or else it is SentencePiece's BPE */
    bool reads_legacy, keeps_unk;
    bool resets_special; /* its special tokens lose flags such as lstrip */
    class_postprocessing postprocessing;
} tokenizer_class;

/* Chooses the class as AutoTokenizer does, and gives `root`, a tokenizer.json, the stages that
 * follow from it and from the settings. `config` is the model's, or NULL. An error is left in the
 * settings' status. */
const tokenizer_class *tokenizer_class_apply(json_t *root, size_t vocabulary,
                                             settings_file *settings, const json_t *config);

#endif
