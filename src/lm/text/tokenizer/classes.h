/* The tokenizer classes of transformers, which keep a file's vocabulary and build the stages anew.
 */
#ifndef PLIANT_LM_TEXT_TOKENIZER_CLASSES_H
#define PLIANT_LM_TEXT_TOKENIZER_CLASSES_H

#include "lm/common/settings.h"
#include "lm/text/tokenizer/postprocessor.h"
#include "lm/text/tokenizer/token_model.h"

typedef struct {
    const char *name;
    const char *stages;         /* as sections of a tokenizer.json; NULL to keep the file's */
    const char *special_tokens; /* its defaults, as in a tokenizer_config.json */
    token_model_type model;
    bool byte_level; /* or else its BPE is SentencePiece's */
    bool reads_legacy, keeps_unk;
    bool resets_special; /* its special tokens lose flags such as lstrip */
    bool gives_types;    /* its default model_input_names have token_type_ids */
    bool infills;        /* its "fill_token" asks for infilling */
    int unknown_id;      /* of its Unigram model */
    int extra_ids;       /* how many tokens such as <extra_id_0> it has by default */
    /* Unless it is NULL, this replaces the file's post-processor, with the tokens of two roles. */
    const template_shape *shape;
    const char *opening, *closing;
} tokenizer_class;

/* Chooses the class as AutoTokenizer does, and gives the document the stages that follow from it
 * and from the settings. `config` is the model's, or NULL. An error is left in the settings'
 * status. */
const tokenizer_class *tokenizer_class_apply(tokenizer_document *document, settings_file *settings,
                                             const json_t *config);

#endif
