/* The pre-tokenizer: stages that cut normalized text into the words that the model sees. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_PRETOKENIZER_H
#define PLIANT_LM_TEXT_TOKENIZER_PRETOKENIZER_H

#include "lm/text/tokenizer/pattern.h"

typedef enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend_scheme;

/* The settings that Metaspace has as a pre-tokenizer and as a decoder. */
pli_status metaspace_load(const json_t *spec, arena *memory, span *marker, prepend_scheme *scheme);

/* Every type of stage does some of these, in this order: write each space as a marker, prefix the
 * marker, split at white space or a pattern, and spell the parts in the byte alphabet. */
typedef struct {
    span marker; /* if empty, spaces stay and nothing is prefixed */
    prepend_scheme scheme;
    bool split_spaces, split_punctuation;
    pattern pattern; /* if not compiled, it does not split the text */
    int behavior;
    bool invert, spell_bytes;
} pretokenizer_stage;

/* Starts as {0}. */
typedef struct {
    pretokenizer_stage stages[MAX_STAGES];
    int count;
} pretokenizer;

pli_status pretokenizer_load(pretokenizer *result, const json_t *root, arena *memory);
void pretokenizer_free(pretokenizer *stages);

/* One thread's use of a pre-tokenizer. The buffers start as {0}. */
typedef struct {
    const pretokenizer *stages;
    pattern_scratch *patterns;
    pli_status (*take_word)(void *context, span word);
    void *context;
    text_buffer marked[MAX_STAGES], spelled[MAX_STAGES];
} word_splitter;

/* Calls take_word for each word in order. No word is empty. */
pli_status word_splitter_run(word_splitter *splitter, piece text);
void word_splitter_free(word_splitter *splitter);

#endif
