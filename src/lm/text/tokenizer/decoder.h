/* The decoder: stages that turn tokens back into text, run here on one token at a time. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_DECODER_H
#define PLIANT_LM_TEXT_TOKENIZER_DECODER_H

#include "lm/text/tokenizer/cleanup.h"
#include "lm/text/tokenizer/pretokenizer.h"

typedef struct {
    int type;
    span text; /* Replace's content, Metaspace's marker, Strip's character or WordPiece's prefix */
    pattern pattern; /* Replace */
    prepend_scheme scheme;
    int32_t strip_start, strip_stop;
    bool cleans_up; /* WordPiece */
    const cleanup_rule *rule;
} decoder_stage;

enum { MAX_DECODER_STAGES = MAX_STAGES + CLEANUP_RULES };

/* Starts as {0}. */
typedef struct {
    decoder_stage stages[MAX_DECODER_STAGES];
    int count;
    bool joins_tokens; /* later stages then see a token in several parts */
} decoder;

/* `cleans_up` is transformers' clean_up_tokenization_spaces, which follows the file's stages. */
pli_status decoder_load(decoder *result, const json_t *root, bool cleans_up, arena *memory);
void decoder_free(decoder *stages);

/* What a stage remembers between tokens. */
typedef struct {
    bool started, past_first; /* whether one token has begun, and whether two have */
    bool in_byte_run;
    char held[4]; /* the start of a character, or of what a cleanup rule replaces */
    size_t held_length;
    int32_t left_to_strip, held_characters;
} decoder_state;

/* One text being decoded. All but `stages` starts as {0}. */
typedef struct {
    const decoder *stages;
    decoder_state states[MAX_DECODER_STAGES];
    text_buffer buffers[MAX_DECODER_STAGES], bytes, output;
    pattern_scratch patterns;
} decoder_stream;

/* Leaves the new text in `output`. A NULL token ends the text, and makes ready for another. A
 * failure leaves the states as they were. */
pli_status decoder_stream_push(decoder_stream *stream, const span *token);
void decoder_stream_free(decoder_stream *stream);

/* Appends the bytes that a token gives in the middle of a text. They may be part of a character. */
pli_status decoder_token_bytes(const decoder *stages, span token, text_buffer *out);

#endif
