/* The pre-tokenizers of byte-level BPE models. A GGUF file gives only the name of its own. */
#ifndef PLIANT_LM_LOAD_GGUF_PRETOKENIZERS_H
#define PLIANT_LM_LOAD_GGUF_PRETOKENIZERS_H

#include "base/text.h"

enum { MAX_SPLIT_PATTERNS = 5 };

typedef struct {
    const char *names[4];                     /* values of tokenizer.ggml.pre */
    const char *patterns[MAX_SPLIT_PATTERNS]; /* each splits the parts that the one before left */
    bool nfc;                                 /* the original tokenizer applies NFC */
    bool ignore_merges; /* a word that is in the vocabulary skips the merges */
    bool add_bos;       /* unless the file says otherwise */
} gguf_pretokenizer;

/* NULL if there is none of that name. */
const gguf_pretokenizer *gguf_pretokenizer_find(const char *name);

/* Appends "gpt-2, phi-2, ...". */
void gguf_pretokenizer_list(text_buffer *out);

#endif
