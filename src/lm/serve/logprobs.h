/* Log-probabilities in the two forms of OpenAI's API. A tokenizer here may be NULL. Running out of
 * memory fails the text that is written to. */
#ifndef PLIANT_LM_SERVE_LOGPROBS_H
#define PLIANT_LM_SERVE_LOGPROBS_H

#include "lm/serve/engine.h"

/* The form of a chat. `top` is the number of alternatives in each row. */
void logprobs_write_chat(const pli_tokenizer *tokenizer, const logprob_rows *rows, int top,
                         text_buffer *out);

/* Where each token of a plain completion starts in its text. Starts as {0}. */
typedef struct {
    pli_detokenizer *detokenizer;
    size_t characters;
} text_offsets;

/* The form of a plain completion. `prompt` comes with a choice's first news, and is NULL after
 * that. `echo` is its text if the choice starts with it, and has no bytes otherwise. */
void logprobs_write_plain(const pli_tokenizer *tokenizer, const job_input *prompt, span echo,
                          const choice_news *news, int top, text_offsets *offsets,
                          text_buffer *out);

#endif
