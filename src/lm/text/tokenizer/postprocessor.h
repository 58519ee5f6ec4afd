/* The post-processor: the special tokens around one text or a pair, and each token's type. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_POSTPROCESSOR_H
#define PLIANT_LM_TEXT_TOKENIZER_POSTPROCESSOR_H

#include "lm/text/tokenizer/vocab.h"
#include "pliant_lm.h"

/* These stand for the texts among a template's ids. */
enum { FIRST_TEXT = -2, SECOND_TEXT = -3 };

typedef struct {
    pli_tokens ids, types;
} token_template;

/* Starts as {0}. */
typedef struct {
    token_template single, pair; /* `pair` is empty if the file has none that can be used */
    pli_tokens before, after;    /* the ids of `single` on each side of the text */
} postprocessor;

/* Templates in short: A and B are the texts, < and > are the opening and closing tokens, and what
 * follows a | has type 1. */
typedef struct {
    const char *single, *pair;
} template_shape;

extern const template_shape plain_shape, bert_shape, roberta_shape;

pli_status postprocessor_load(postprocessor *result, const json_t *root, arena *memory);

/* Either token may be NO_TOKEN, and is then left out. */
pli_status postprocessor_from_shape(postprocessor *result, const template_shape *shape,
                                    int32_t opening, int32_t closing);
void postprocessor_free(postprocessor *frame);

#endif
