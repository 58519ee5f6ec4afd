/* A model's tokens, by id and by text. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_VOCAB_H
#define PLIANT_LM_TEXT_TOKENIZER_VOCAB_H

#include "base/map.h"
#include "lm/text/tokenizer/document.h"

enum { NO_TOKEN = -1 };

/* The longest token that is searched for in a text. It bounds the work at each position. */
enum { MAX_SEARCHED_BYTES = 4096 };

/* Starts as {0}. */
typedef struct {
    span *texts; /* by id; an unused id has NULL bytes */
    int32_t id_count;
    int32_t size; /* as `tokenizers` counts it, which is where the ids of added tokens start */
    map by_text;  /* to elements of `texts`; of two tokens with one text, the later */
} token_vocab;

pli_status vocab_load(token_vocab *vocab, const tokenizer_document *document, arena *memory);

static inline int32_t vocab_find(const token_vocab *vocab, span text) {
    const span *found = map_get(&vocab->by_text, text.bytes, text.length);
    return found ? (int32_t)(found - vocab->texts) : NO_TOKEN;
}

/* The tokens such as <0xE2> that spell a character that the vocabulary lacks. */
typedef struct {
    int32_t ids[256]; /* all NO_TOKEN without the model's "byte_fallback" */
} byte_tokens;

pli_status byte_tokens_load(byte_tokens *bytes, const token_vocab *vocab, const json_t *model);

static inline bool byte_tokens_spell(const byte_tokens *bytes, span text) {
    for (size_t i = 0; i < text.length; i++)
        if (bytes->ids[(uint8_t)text.bytes[i]] == NO_TOKEN) return false;
    return true;
}

#endif
