/* The "model" of a tokenizer.json, which turns a word into tokens: BPE, WordPiece or Unigram. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_TOKEN_MODEL_H
#define PLIANT_LM_TEXT_TOKENIZER_TOKEN_MODEL_H

#include "lm/text/tokenizer/bpe.h"
#include "lm/text/tokenizer/unigram.h"
#include "lm/text/tokenizer/wordpiece.h"

typedef enum { MODEL_BPE, MODEL_WORDPIECE, MODEL_UNIGRAM } token_model_type;

/* Starts as {0}. It points into itself, so it must not move. */
typedef struct {
    token_model_type type;
    token_vocab vocab;
    union {
        bpe_model bpe;
        wordpiece_model wordpiece;
        unigram_model unigram;
    };
} token_model;

/* Older files do not name the type, so it is told from the model's other fields. */
pli_status token_model_type_of(const tokenizer_document *document, token_model_type *type);

pli_status token_model_load(token_model *model, const tokenizer_document *document, arena *memory);

/* Working memory that one thread reuses from word to word. Starts as {0}. */
typedef struct {
    bpe_scratch bpe;
    unigram_scratch unigram;
} token_model_scratch;

void token_model_scratch_free(token_model_scratch *scratch);

/* Appends the ids of a word, which is not empty. */
pli_status token_model_encode(const token_model *model, span word, token_model_scratch *scratch,
                              pli_tokens *tokens);

#endif
