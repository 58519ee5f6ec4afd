/* Finding out once what a model can do, so that no request has to ask it. */
#include "lm/serve/service.h"

#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/models/model.h"
#include "lm/text/chat/reply_parser.h"
#include "lm/text/tokenizer/special_tokens.h"

#include <inttypes.h>

/* The model's own name comes first. */
static const char *name_at(const pli_server_options *options, int index) {
    if (index == 0) return options->name ? options->name : "default";
    return options->adapters[index - 1].name;
}

pli_status service_check_names(const pli_server_options *options) {
    if (options->adapter_count < 0 || (options->adapter_count && !options->adapters))
        return FAIL(PLI_ERROR_ARGUMENT, "adapters does not hold adapter_count (%d) adapters",
                    options->adapter_count);
    for (int i = 0; i <= options->adapter_count; i++) {
        const char *name = name_at(options, i);
        if (!name || !*name || utf8_valid_length(span_of(name)) < strlen(name))
            return FAIL(PLI_ERROR_ARGUMENT, "a model's or adapter's name is empty, or not UTF-8");
        for (int j = 0; j < i; j++)
            if (strcmp(name, name_at(options, j)) == 0)
                return FAIL(PLI_ERROR_ARGUMENT, "two models have the name \"%s\"", name);
    }
    return PLI_OK;
}

static pli_status study_tokenizer(served_model *served) {
    static const char *const tags[] = {REASONING_START, REASONING_END, TOOL_CALL_START,
                                       TOOL_CALL_END};
    if (!served->tokenizer) return PLI_OK;
    for (int i = 0; i < COUNT_OF(tags); i++) {
        int32_t id = tokenizer_added_id(served->tokenizer, span_of(tags[i]));
        if (id != NO_TOKEN) TRY(pli_tokens_append(&served->tags, &id, 1));
    }
    return tool_support_find(served->tokenizer, &served->tools);
}

static pli_status add_model(service *self, const pli_model *model,
                            const pli_server_options *options) {
    int index = self->model_count++;
    served_model *served = &self->models[index];
    served->name = arena_string(&self->memory, name_at(options, index));
    if (!served->name) return PLI_ERROR_MEMORY;
    served->tokenizer = pli_model_tokenizer(model);
    if (index == 0) return study_tokenizer(served);
    TRY(held_error_raise(&self->cannot_generate));
    served->adapter =
        pli_generator_load_adapter(self->generator, options->adapters[index - 1].folder);
    if (!served->adapter) {
        pli_fail(pli_last_status(), "the adapter %s: %s", served->name, pli_last_error());
        return pli_last_status();
    }
    served->tokenizer = pli_adapter_tokenizer(served->adapter);
    return study_tokenizer(served);
}

static void study_encoder(service *self, const pli_model *model) {
    pli_encoder_info info = {.size = sizeof info};
    held_error_keep(&self->cannot_embed,
                    pli_model_get_encoder_info(model, PLI_TASK_EMBED, NULL, &info));
    self->embedding_width = model->sentence.width;
    int modules = model->sentence.modules.count;
    self->normalizes =
        modules && model->sentence.modules.items[modules - 1].kind == MODULE_NORMALIZE;
    pli_status status = pli_model_get_encoder_info(model, PLI_TASK_RERANK, NULL, &info);
    if (status == PLI_OK && info.count != 1)
        status = FAIL(PLI_ERROR_ARGUMENT, "the model gives %" PRId64 " scores for a text, not one",
                      info.count);
    held_error_keep(&self->cannot_rerank, status);
}

static pli_status open_generator(service *self, pli_model *model,
                                 const pli_generator_options *options) {
    self->generator = pli_generator_new(model, options);
    if (!self->generator) return pli_last_status();
    pli_generator_info info = {.size = sizeof info};
    TRY(pli_generator_get_info(self->generator, &info));
    self->context = info.context;
    /* OpenAI's API has no top-k, so transformers' default of 50 must not apply. */
    settings_file file = model->generation_file;
    self->default_top_k = settings_int(&file, file.root, "top_k", 0, 0);
    return file.status;
}

pli_status service_open(service *self, pli_model *model, const pli_server_options *options) {
    TRY(model_check_idle(model, "pli_server_start"));
    self->vocabulary = model->config.vocabulary;
    self->truncates = options->truncate;
    self->created = time(NULL);
    study_encoder(self, model);
    held_error_keep(&self->cannot_generate, model_check_language_model(model));
    TRY(pli_model_prepare(model));
    if (self->cannot_generate.status == PLI_OK)
        TRY(open_generator(self, model, options->generator));
    self->models = ARENA_NEW(&self->memory, served_model, 1 + (size_t)options->adapter_count);
    if (!self->models) return PLI_ERROR_MEMORY;
    while (self->model_count <= options->adapter_count) TRY(add_model(self, model, options));
    return PLI_OK;
}

void service_free(service *self) {
    for (int i = 0; i < self->model_count; i++) pli_tokens_free(&self->models[i].tags);
    pli_generator_free(self->generator);
    arena_free(&self->memory);
}

const served_model *service_find(const service *self, span name) {
    for (int i = 0; i < self->model_count; i++)
        if (span_is(name, self->models[i].name)) return &self->models[i];
    return NULL;
}

void service_describe(const service *self, const served_model *only, text_buffer *out) {
    if (!only) {
        text_add(out, "{\"object\":\"list\",\"data\":[");
        for (int i = 0; i < self->model_count; i++) {
            text_add(out, i ? "," : "");
            service_describe(self, &self->models[i], out);
        }
        text_add(out, "]}");
        return;
    }
    text_add(out, "{\"id\":");
    json_text_quote(out, only->name, strlen(only->name));
    text_printf(out, ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"pliant\"",
                self->created);
    if (self->generator) text_printf(out, ",\"max_model_len\":%" PRId64, self->context);
    text_add(out, "}");
}
