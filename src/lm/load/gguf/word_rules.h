/* How each byte-level tokenizer cuts text into words. A file gives only the rule's name. */
#ifndef PLIANT_LM_LOAD_GGUF_WORD_RULES_H
#define PLIANT_LM_LOAD_GGUF_WORD_RULES_H

#include "base/text.h"

enum { MOST_WORD_PATTERNS = 5 };

typedef struct {
    const char *names[3];                     /* values of tokenizer.ggml.pre */
    const char *patterns[MOST_WORD_PATTERNS]; /* each cuts the parts that the one before left */
    bool nfc;                                 /* the original tokenizer normalises text so */
    bool ignore_merges;                       /* a word that is a token is not spelled and merged */
    bool add_bos;                             /* unless the file says otherwise */
} word_rule;

/* NULL if there is none of that name. */
const word_rule *word_rule_find(const char *name);

/* Appends "gpt-2, phi-2, ...". */
void word_rule_list(text_buffer *out);

#endif
