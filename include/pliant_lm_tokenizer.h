/* From text to token ids, and back. Part of pliant_lm.h. */
#ifndef PLIANT_LM_TOKENIZER_H
#define PLIANT_LM_TOKENIZER_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Any number of threads may use one at once. */
typedef struct pli_tokenizer pli_tokenizer;

/* A growing list of token ids. Start it as {0}. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} pli_tokens;

PLI_API pli_status pli_tokens_append(pli_tokens *tokens, const int32_t *ids, size_t count);
PLI_API void pli_tokens_free(pli_tokens *tokens);

/* `path` is a tokenizer.json or a vocab.txt, a folder that holds one, an adapter's folder, or a
 * GGUF file. */
PLI_API pli_tokenizer *pli_tokenizer_load(const char *path);

/* The tokenizer that the model at `path` has under the adapter in the folder `adapter`, whose own
 * files come first. `adapter` may be NULL. */
PLI_API pli_tokenizer *pli_tokenizer_load_adapted(const char *path, const char *adapter);

/* A tokenizer from the file's bytes. `name` is for messages. */
PLI_API pli_tokenizer *pli_tokenizer_load_bytes(const char *name, const void *bytes, size_t length);

PLI_API void pli_tokenizer_free(pli_tokenizer *tokenizer);

/* Appends the ids of UTF-8 text. `post_process` adds what the file asks for, such as BOS. */
PLI_API pli_status pli_tokenizer_encode(const pli_tokenizer *tokenizer, const char *text,
                                        size_t length, bool post_process, pli_tokens *tokens);

typedef struct {
    size_t size;
    /* The most ids to give, special tokens included, or 0 for no limit. Tokens are dropped from the
     * longer text first, on the tokenizer's `truncation_side`, as transformers drops them. */
    size_t max_length;
    bool lowercase;       /* lowers the text first, as sentence-transformers' do_lower_case does */
    bool no_post_process; /* leaves out special tokens such as [CLS] and [SEP] */
} pli_pair_options;

/* Encodes an encoder's input: a pair of texts, or one if `second` is NULL. Appends the ids to `ids`
 * and as many token type ids to `types`. The types are all 0 unless transformers would give them to
 * the model. `full_length` is set to the number of ids before truncation. `options`, `types` and
 * `full_length` may be NULL. */
PLI_API pli_status pli_tokenizer_encode_pair(const pli_tokenizer *tokenizer, const char *first,
                                             size_t first_length, const char *second,
                                             size_t second_length, const pli_pair_options *options,
                                             pli_tokens *ids, pli_tokens *types,
                                             size_t *full_length);

/* The `model_max_length` of the tokenizer's settings, or 0 if they give no limit. */
PLI_API size_t pli_tokenizer_max_length(const pli_tokenizer *tokenizer);

/* The text of a chat, by the template that came with the tokenizer; encode it with no
 * post-processing. `json` is {"messages": [{"role": "user", "content": "Hi"}]}, with any other
 * variables of the template, such as "tools". `generation_prompt` opens a turn of the assistant.
 * `length` may be NULL. Free the text with pli_text_free. */
PLI_API char *pli_tokenizer_render_chat(const pli_tokenizer *tokenizer, const char *json,
                                        bool generation_prompt, size_t *length);

/* Turns ids into text as they arrive, holding back bytes until they make whole characters. Special
 * tokens and ids beyond the vocabulary give no text. Its tokenizer must outlive it. One call at a
 * time. */
typedef struct pli_detokenizer pli_detokenizer;

PLI_API pli_detokenizer *pli_detokenizer_new(const pli_tokenizer *tokenizer);
PLI_API void pli_detokenizer_free(pli_detokenizer *detokenizer);

/* From now on, special tokens give their text too. */
PLI_API void pli_detokenizer_keep_special(pli_detokenizer *detokenizer);

/* The same for these tokens alone. The list must outlive the detokenizer. */
PLI_API void pli_detokenizer_keep_tokens(pli_detokenizer *detokenizer, const int32_t *ids,
                                         size_t count);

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
