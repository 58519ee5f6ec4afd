/* What records and chats need to know of a tokenizer's special tokens. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_SPECIAL_TOKENS_H
#define PLIANT_LM_TEXT_TOKENIZER_SPECIAL_TOKENS_H

#include "lm/text/template/chat_template.h"
#include "lm/text/tokenizer/added.h"
#include "lm/text/tokenizer/postprocessor.h"

/* NULL for an ordinary token. */
const added_token *tokenizer_added_token(const pli_tokenizer *tokenizer, int32_t id);

/* The id of the added token with this text, or NO_TOKEN. */
int32_t tokenizer_added_id(const pli_tokenizer *tokenizer, span text);

const added_tokens *tokenizer_added_tokens(const pli_tokenizer *tokenizer);

/* Appends the ids that the text has without its marks, except that a special token stays ordinary
 * text if a mark follows any of its characters. The mark is one character. */
pli_status tokenizer_encode_marked(const pli_tokenizer *tokenizer, span text, span mark,
                                   pli_tokens *tokens);

/* Appends the bytes that a token, special or not, stands for in the middle of a text. */
pli_status tokenizer_token_bytes(const pli_tokenizer *tokenizer, int32_t id, text_buffer *out);

/* The ids that post-processing puts around a text. */
const postprocessor *tokenizer_frame(const pli_tokenizer *tokenizer);

chat_template *tokenizer_chat_template(const pli_tokenizer *tokenizer);

#endif
