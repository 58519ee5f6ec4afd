/* What tokenizer_config.json, special_tokens_map.json and added_tokens.json change in a
 * tokenizer.json, as AutoTokenizer reads them. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_CONFIGURE_H
#define PLIANT_LM_TEXT_TOKENIZER_CONFIGURE_H

#include "lm/common/model_files.h"
#include "lm/text/tokenizer/document.h"

/* What the settings say that a tokenizer.json cannot. Starts as {0}. */
typedef struct {
    json_t *named_tokens; /* the texts of "eos_token" and the like, for the caller to free */
    bool split_special;   /* the text of a special token is ordinary text */
    bool adds_bos;        /* BOS replaces the file's post-processor */
    bool infills;         /* "fill_token" asks for infilling, so a text that has it is refused */
} tokenizer_extras;

/* Applies whichever of the three files exist to the document. Messages name the file. */
pli_status tokenizer_configure(tokenizer_document *document, const model_files *files,
                               tokenizer_extras *extras);

#endif
