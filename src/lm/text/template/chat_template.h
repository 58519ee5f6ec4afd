/* A model's chat template, which its tokenizer holds. */
#ifndef PLIANT_LM_TEXT_TEMPLATE_CHAT_TEMPLATE_H
#define PLIANT_LM_TEXT_TEMPLATE_CHAT_TEMPLATE_H

#include "lm/common/held_error.h"
#include "lm/common/model_files.h"
#include "lm/text/template/template.h"

/* One of a model's templates. Starts as {0}. */
typedef struct {
    const char *path; /* NULL if there is no such template */
    parsed_template parsed;
    json_t *special_tokens;
    held_error unusable; /* This error is raised only when a chat needs the template. */
} chat_source;

/* Starts as {0}, which stands for no template. */
typedef struct {
    arena memory;
    chat_source default_source, listed_for_tools, additional_for_tools;
    bool exists; /* The folder has a template, though Pliant may be unable to use it. */
    json_t *special_tokens;
    bool eos_in_settings;   /* tokenizer_config.json itself has an eos_token. */
    int32_t configured_eos; /* The EOS that the model's configuration names, or -1. */
} chat_template;

/* Fails only if memory runs out. */
pli_status chat_template_load(chat_template *chat, const model_files *files);
void chat_template_free(chat_template *chat);

static inline bool chat_template_reads_date(const chat_template *chat) {
    return chat->default_source.parsed.reads_date || chat->listed_for_tools.parsed.reads_date ||
           chat->additional_for_tools.parsed.reads_date;
}

/* The template that transformers would choose for these variables. Those in
 * additional_chat_templates/ count only if `additional`. */
pli_status chat_choose(const chat_template *chat, const json_t *given, bool additional,
                       const chat_source **source);

/* `given` has "messages", and any other variables. Free the rendering's arena either way. */
pli_status chat_render(const chat_source *source, json_t *given, bool generation_prompt,
                       rendering *out);

/* Does the same with other messages in place of those in `given`, and takes their reference. */
pli_status chat_render_messages(const chat_source *source, json_t *given, json_t *messages,
                                bool generation_prompt, rendering *out);

#endif
