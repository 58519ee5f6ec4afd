/* The normalizer: steps that rewrite text before it is split into words. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_NORMALIZER_H
#define PLIANT_LM_TEXT_TOKENIZER_NORMALIZER_H

#include "lm/text/tokenizer/pattern.h"

typedef struct {
    int type;
    span text;       /* Prepend, Replace */
    pattern pattern; /* Replace */
    bool strip_left, strip_right;
} normalizer_step;

/* Starts as {0}. */
typedef struct {
    normalizer_step steps[MAX_STEPS];
    int count;
} normalizer;

pli_status normalizer_load(normalizer *result, const json_t *root, arena *memory);
void normalizer_free(normalizer *steps);

/* Rewrites *text, which may then point into either of the buffers. */
pli_status normalizer_run(const normalizer *steps, piece *text, text_buffer buffers[2],
                          pattern_scratch *scratch);

#endif
