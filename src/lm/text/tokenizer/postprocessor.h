/* The post-processor, reduced to the ids that it puts around one text. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_POSTPROCESSOR_H
#define PLIANT_LM_TEXT_TOKENIZER_POSTPROCESSOR_H

#include "lm/text/tokenizer/spec.h"
#include "pliant_lm.h"

/* Starts as {0}. */
typedef struct {
    pli_tokens before, after;
    bool has_template;
} postprocessor;

pli_status postprocessor_load(postprocessor *result, const json_t *root, arena *memory);
void postprocessor_free(postprocessor *frame);

#endif
