/* A tokenizer.json in memory: its two big tables as arrays, and everything else as JSON. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_DOCUMENT_H
#define PLIANT_LM_TEXT_TOKENIZER_DOCUMENT_H

#include "lm/text/tokenizer/spec.h"

typedef struct {
    span text;
    int32_t id;
} vocab_entry;

typedef struct {
    span left, right;
} merge_entry;

/* Starts as {0}. In `root`, model.vocab and model.merges are left empty. */
typedef struct {
    json_t *root;
    vocab_entry *vocab;
    merge_entry *merges;
    size_t vocab_count, vocab_capacity, merge_count, merge_capacity;
} tokenizer_document;

/* Unescapes strings in place, so the tables point into `file`. Free the document either way. */
pli_status tokenizer_document_parse(tokenizer_document *document, text_buffer *file);
void tokenizer_document_free(tokenizer_document *document);

#endif
