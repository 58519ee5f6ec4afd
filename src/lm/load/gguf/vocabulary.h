/* A GGUF file's tokens, and those of them that have a role. */
#ifndef PLIANT_LM_LOAD_GGUF_VOCABULARY_H
#define PLIANT_LM_LOAD_GGUF_VOCABULARY_H

#include "lm/load/gguf/file.h"

#define TOKENIZER_KEY(name) "tokenizer.ggml." name

/* The values of tokenizer.ggml.token_type. */
typedef enum {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE,
} token_type;

typedef struct {
    span text; /* in the file */
    token_type type;
} gguf_token;

typedef struct {
    gguf_file *file;
    const char *kind; /* such as "gpt2"; "none" if the file has no tokenizer */
    gguf_token *tokens;
    int count;
    int bos, eos, eot, eom, unknown, padding; /* each is -1 if there is none */
} gguf_vocabulary;

/* Free the vocabulary even after a failure. */
pli_status gguf_vocabulary_read(gguf_vocabulary *vocabulary, gguf_file *file);
void gguf_vocabulary_free(gguf_vocabulary *vocabulary);

#endif
