/* Dropping the spaces that splitting into words leaves before punctuation, as in "it 's late ." */
#ifndef PLIANT_LM_TEXT_TOKENIZER_CLEANUP_H
#define PLIANT_LM_TEXT_TOKENIZER_CLEANUP_H

#include "lm/common/span.h"

/* `to` is never longer than `from`. */
typedef struct {
    const char *from, *to;
    bool only_in_wordpiece; /* the others replace at most 4 bytes */
} cleanup_rule;

/* Each rule is applied to what the one before it leaves. */
enum { CLEANUP_RULES = 11 };
extern const cleanup_rule cleanup_rules[CLEANUP_RULES];

/* Replaces every match in place. Returns how many bytes at the end may be the start of another. */
size_t cleanup_apply(const cleanup_rule *rule, text_buffer *text);

#endif
