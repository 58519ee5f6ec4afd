/* A tokenizer.json in memory: its two big tables as arrays, and everything else as JSON. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_DOCUMENT_H
#define PLIANT_LM_TEXT_TOKENIZER_DOCUMENT_H

#include "lm/text/tokenizer/spec.h"

/* digits * 10^exponent, as the file spells it. */
typedef struct {
    uint64_t digits;
    int32_t exponent;
    bool negative;
} decimal_number;

typedef struct {
    span text;
    int32_t id;
    decimal_number score; /* if the document has scores */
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
    bool has_scores;    /* the vocabulary is a list, as Unigram's is, and not an object */
    bool lacks_stages;  /* it came from a vocab.txt, so a class must supply them */
    bool read_by_class; /* one of transformers' classes builds the model, and `tokenizers` does not
                         */
} tokenizer_document;

/* Unescapes strings in place, so the tables point into `file`. Free the document either way. */
pli_status tokenizer_document_parse(tokenizer_document *document, text_buffer *file);

/* The same for a vocab.txt, which has one WordPiece token on each line. */
pli_status tokenizer_document_parse_lines(tokenizer_document *document, const text_buffer *file);

void tokenizer_document_free(tokenizer_document *document);

#endif
