/* The normalizer: stages that rewrite text before it is split into words. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_NORMALIZER_H
#define PLIANT_LM_TEXT_TOKENIZER_NORMALIZER_H

#include "lm/text/tokenizer/pattern.h"

typedef struct {
    int type;
    span text;       /* Prepend, Replace */
    pattern pattern; /* Replace */
    bool strip_left, strip_right;
} normalizer_stage;

/* Starts as {0}. */
typedef struct {
    normalizer_stage stages[MAX_STAGES];
    int count;
} normalizer;

pli_status normalizer_load(normalizer *result, const json_t *root, arena *memory);
void normalizer_free(normalizer *stages);

/* Rewrites *text, which may then point into either of the buffers. */
pli_status normalizer_run(const normalizer *stages, piece *text, text_buffer buffers[2],
                          pattern_scratch *scratch);

#endif
