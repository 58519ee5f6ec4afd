/* A model's chat template, which its tokenizer holds. */
#ifndef PLIANT_LM_CHAT_CHAT_TEMPLATE_H
#define PLIANT_LM_CHAT_CHAT_TEMPLATE_H

#include "lm/held_error.h"
#include "lm/model_files.h"
#include "lm/template/template.h"

/* Starts as {0}, which is none. */
typedef struct {
    arena memory;
    const char *path;
    parsed_template usual, for_tools;
    bool has_one_for_tools;
    json_t *special_tokens;
    held_error unusable; /* which matters only once there is a chat */
} chat_template;

/* Fails only if memory runs out. */
pli_status chat_template_load(chat_template *chat, const model_files *files);
void chat_template_free(chat_template *chat);

chat_template *tokenizer_chat_template(const pli_tokenizer *tokenizer);

/* `given` has "messages", and any other variables. Free the rendering's arena either way. */
pli_status chat_render(const chat_template *chat, json_t *given, bool generation_prompt,
                       rendering *out);

#endif
