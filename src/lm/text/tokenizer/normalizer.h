/* The normalizer: stages that rewrite text before it is split into words. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_NORMALIZER_H
#define PLIANT_LM_TEXT_TOKENIZER_NORMALIZER_H

#include "lm/text/tokenizer/charsmap.h"
#include "lm/text/tokenizer/pattern.h"

typedef struct {
    int type;
    span text;             /* Prepend, Replace */
    pattern pattern;       /* Replace */
    const charsmap *rules; /* Precompiled */
    bool strip_left, strip_right;
} normalizer_stage;

/* A BertNormalizer becomes up to this many stages. */
enum { BERT_STAGES = 5 };

/* Starts as {0}. */
typedef struct {
    normalizer_stage stages[BERT_STAGES * MAX_STAGES];
    int count;
    bool has_lowercase; /* whether the file has a stage of the type Lowercase */
} normalizer;

pli_status normalizer_load(normalizer *result, const json_t *root, arena *memory);
void normalizer_free(normalizer *stages);

/* Rewrites *text, which may then point into either of the buffers. `lowercase` puts a Lowercase
 * stage first, unless there is one already. */
pli_status normalizer_run(const normalizer *stages, bool lowercase, piece *text,
                          text_buffer buffers[2], pattern_scratch *scratch);

#endif
