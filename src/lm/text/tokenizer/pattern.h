/* Strings and regular expressions to search for, compiled by PCRE2. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_PATTERN_H
#define PLIANT_LM_TEXT_TOKENIZER_PATTERN_H

#include "lm/text/tokenizer/spec.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Starts as {0}. */
typedef struct {
    pcre2_code *code;
    bool has_jit;
    bool is_one_character; /* so that no match can straddle two parts of a text */
} pattern;

pli_status pattern_from_literal(pattern *result, span literal);
pli_status pattern_from_pcre2(pattern *result, const char *source);

/* Reads a stage's "pattern": {"String": ...} or {"Regex": ...}. */
pli_status pattern_load(pattern *result, const json_t *stage, arena *memory);
void pattern_free(pattern *compiled);

/* Working memory that one thread uses for any pattern. Starts as {0}. */
typedef struct {
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
    size_t stack_bytes;
} pattern_scratch;

void pattern_scratch_free(pattern_scratch *scratch);

/* An iterator over the matches in valid UTF-8. Starts as {0}. */
typedef struct {
    size_t start, end;
    bool found;
} pattern_match;

/* Moves on to the next match. After the last, `found` is false and both offsets are the length. */
pli_status pattern_next(const pattern *compiled, span text, pattern_scratch *scratch,
                        pattern_match *match);

/* Appends the text with every match replaced, and sets the length of the result's head (see
 * `piece`). */
pli_status pattern_replace(const pattern *compiled, piece input, span replacement,
                           pattern_scratch *scratch, text_buffer *out, size_t *head);

#endif
