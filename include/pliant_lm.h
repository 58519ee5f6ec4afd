/* Language models: Hugging Face folders, tokenizers, generation and scoring. Link pliant_lm.
 * Errors and option structs work as in pliant.h. */
#ifndef PLIANT_LM_H
#define PLIANT_LM_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Finding a model ------------------------------------------------------------------------- */

typedef struct {
    size_t size;
    const char *revision; /* a branch, tag or commit; default "main" */
    bool skip_weights;    /* fetch only the configuration and the tokenizer */
    /* Called as a file downloads, lastly with done == total. */
    void (*progress)(void *context, const char *file, int64_t done, int64_t total);
    void *progress_context;
} pli_hub_options;

/* The folder of a model: `name` itself if it is a folder, else the snapshot of that hub model in
 * the standard cache, downloaded as needed. Free the path with pli_text_free. */
PLI_API char *pli_hub_resolve(const char *name, const pli_hub_options *options);

/* ---- Tokenizers ------------------------------------------------------------------------------ */

/* Any number of threads may use one at once. */
typedef struct pli_tokenizer pli_tokenizer;

/* A growing list of token ids. Start it as {0}. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} pli_tokens;

PLI_API pli_status pli_tokens_append(pli_tokens *tokens, const int32_t *ids, size_t count);
PLI_API void pli_tokens_free(pli_tokens *tokens);

/* `path` is a tokenizer.json, or a folder that holds one. */
PLI_API pli_tokenizer *pli_tokenizer_load(const char *path);
PLI_API void pli_tokenizer_free(pli_tokenizer *tokenizer);

/* Appends the ids of UTF-8 text. `post_process` adds what the file asks for, such as BOS. */
PLI_API pli_status pli_tokenizer_encode(const pli_tokenizer *tokenizer, const char *text,
                                        size_t length, bool post_process, pli_tokens *tokens);

/* Turns ids into text as they arrive, holding back bytes until they make whole characters. Special
 * tokens and ids beyond the vocabulary give no text. */
typedef struct pli_detokenizer pli_detokenizer;

PLI_API pli_detokenizer *pli_detokenizer_new(const pli_tokenizer *tokenizer);
PLI_API void pli_detokenizer_free(pli_detokenizer *detokenizer);

/* Each gives the text that is new, valid UTF-8 and NUL-terminated, until the next call. Finishing
 * turns what was held back into U+FFFD. */
PLI_API pli_status pli_detokenizer_push(pli_detokenizer *detokenizer, int32_t id, const char **text,
                                        size_t *length);
PLI_API pli_status pli_detokenizer_finish(pli_detokenizer *detokenizer, const char **text,
                                          size_t *length);

#ifdef __cplusplus
}
#endif
#endif
