/* The decoder: stages that turn tokens back into text, run here on one token at a time. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_DECODER_H
#define PLIANT_LM_TEXT_TOKENIZER_DECODER_H

#include "lm/text/tokenizer/pretokenizer.h"

typedef struct {
    int type;
    span text;       /* Replace's content, Metaspace's marker or Strip's character */
    pattern pattern; /* Replace */
    prepend_scheme scheme;
    int32_t strip_start, strip_stop;
} decoder_stage;

/* Starts as {0}. */
typedef struct {
    decoder_stage stages[MAX_STAGES];
    int count;
    bool joins_tokens; /* later stages then see a token in several parts */
} decoder;

pli_status decoder_load(decoder *result, const json_t *root, arena *memory);
void decoder_free(decoder *stages);

/* What a stage remembers between tokens. */
typedef struct {
    bool started, past_first; /* whether one token has begun, and whether two have */
    bool in_byte_run;
    char held[4]; /* the start of a character */
    size_t held_length;
    int32_t left_to_strip, held_characters;
} decoder_state;

/* One text being decoded. All but `stages` starts as {0}. */
typedef struct {
    const decoder *stages;
    decoder_state states[MAX_STAGES];
    text_buffer buffers[MAX_STAGES], bytes, output;
    pattern_scratch patterns;
} decoder_stream;

/* Leaves the new text in `output`. A NULL token ends the text, and makes ready for another. A
 * failure leaves the states as they were. */
pli_status decoder_stream_push(decoder_stream *stream, const span *token);
void decoder_stream_free(decoder_stream *stream);

#endif
