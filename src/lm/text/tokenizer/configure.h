/* What tokenizer_config.json, special_tokens_map.json and added_tokens.json change in a
 * tokenizer.json, as AutoTokenizer reads them. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_CONFIGURE_H
#define PLIANT_LM_TEXT_TOKENIZER_CONFIGURE_H

#include "lm/common/model_files.h"
#include "lm/text/tokenizer/classes.h"

/* What the settings say that a tokenizer.json cannot. Starts as {0}. */
typedef struct {
    json_t *named_tokens; /* the texts of "eos_token" and the like, for the caller to free */
    bool split_special;   /* the text of a special token is ordinary text */
    bool truncates_left;
    bool hides_types;  /* the model is not given token type ids */
    bool cleans_up;    /* decoding drops spaces before punctuation, unless the model is BPE */
    size_t max_length; /* 0 for no limit */
    const tokenizer_class *class; /* NULL if there are no settings */
} tokenizer_extras;

/* Applies whichever of the three files exist to the document. Messages name the file. */
pli_status tokenizer_configure(tokenizer_document *document, const model_files *files,
                               tokenizer_extras *extras);

#endif
