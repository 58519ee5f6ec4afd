/* Added tokens: strings that are found in the text before the model sees it. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_ADDED_H
#define PLIANT_LM_TEXT_TOKENIZER_ADDED_H

#include "lm/text/tokenizer/normalizer.h"
#include "lm/text/tokenizer/vocab.h"

typedef struct {
    span text; /* after normalization, if `normalized` */
    int32_t id;
    bool normalized, special, single_word, lstrip, rstrip;
} added_token;

/* A trie over bytes. */
typedef struct {
    struct added_node *roots[256];
    bool has_tokens;
} added_set;

/* Starts as {0}. */
typedef struct {
    added_set raw, normalized;
    added_set lowered; /* `normalized`, for a text that is put in lower case first */
    map by_id, by_content;
    /* The last bytes of the characters that start a special token, or are punctuation in one. */
    bool telltale[256];
    bool has_normalized_special;
} added_tokens;

/* This key marks an entry that the settings added without an id, so no id is wrong for it. */
#define ANY_ID "any id"

pli_status added_load(added_tokens *result, const json_t *root, const token_vocab *vocab,
                      const normalizer *normalization, arena *memory);

static inline const added_token *added_with_id(const added_tokens *added, int32_t id) {
    return map_get(&added->by_id, &id, sizeof id);
}

/* An iterator over a text's added tokens, leftmost and longest first. Starts as {0}. */
typedef struct {
    const added_token *token;  /* NULL once the text is used up */
    size_t gap_start, gap_end; /* the ordinary text before it */
    size_t taken, searched, space_end;
    bool skips_special; /* set by the caller, to pass over special tokens */
    span mark;          /* likewise, to pass over those that have a character with this after it */
} added_match;

void added_next(const added_set *set, span text, added_match *match);

/* Whether a special token that is matched before normalization starts the nonempty text. */
bool added_starts_special(const added_tokens *added, span text);

/* Each spelling of a special token has at least one character for which this is true. */
bool added_is_telltale(const added_tokens *added, span character);

#endif
