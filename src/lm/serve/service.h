/* What a server offers: a model and its adapters, by name. It does not change while it serves, so
 * any thread may read it. */
#ifndef PLIANT_LM_SERVE_SERVICE_H
#define PLIANT_LM_SERVE_SERVICE_H

#include "base/arena.h"
#include "lm/common/held_error.h"
#include "lm/text/chat/tool_calls.h"

typedef struct {
    const char *name;
    const pli_adapter *adapter;     /* NULL for the model itself */
    const pli_tokenizer *tokenizer; /* may be NULL */
    tool_support tools;
    pli_tokens tags; /* those of reasoning and calls, if they are tokens */
} served_model;

/* Starts as {0}. */
typedef struct {
    arena memory;
    served_model *models;
    int model_count;
    pli_generator *generator; /* only for the engine */
    held_error cannot_generate, cannot_embed, cannot_rerank;
    int64_t vocabulary, context, embedding_width;
    int64_t default_top_k;
    bool normalizes; /* The model's embeddings have a length of 1. */
    bool truncates;
    int64_t created; /* in seconds since 1970 */
} service;

pli_status service_check_names(const pli_server_options *options);

/* Compiles what the model is mainly for. Free the service even after a failure. */
pli_status service_open(service *self, pli_model *model, const pli_server_options *options);
void service_free(service *self);

/* NULL if none has that name. */
const served_model *service_find(const service *self, span name);

/* Appends OpenAI's object for one model, or its list of all if `only` is NULL. */
void service_describe(const service *self, const served_model *only, text_buffer *out);

#endif
