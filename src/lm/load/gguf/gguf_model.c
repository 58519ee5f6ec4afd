/* Opening a GGUF file as a model, and reading its weights in transformers' layouts. */
#include "lm/load/gguf/gguf_model.h"

#include "base/pages.h"
#include "lm/common/held_error.h"
#include "lm/common/json_text.h"
#include "lm/load/gguf/architecture.h"
#include "lm/load/gguf/generation.h"
#include "lm/load/gguf/layout.h"
#include "lm/load/gguf/tokenizer_files.h"

struct gguf_model {
    gguf_parts parts;
    text_buffer config, generation;
    gguf_tokenizer_files tokenizer;
    held_error no_tokenizer;
    pli_file held[4];
    model_files files;
    model_config described; /* by `config`, for the matches */
    gguf_matches matches;
    char **copies; /* for each weight being read: its reordered or realigned copy, or NULL */
};

/* ---- Opening ---- */

static void hold(gguf_model *model, const char *name, const text_buffer *text) {
    model->held[model->files.held_count++] = (pli_file){name, text->bytes, text->length};
}

/* The settings are read as any config.json is, so that one place knows a model's weights. */
static pli_status match_weights(gguf_model *model, const gguf_settings *settings, int token_count) {
    settings_file file = {.root = settings->config, .path = model->parts.path};
    model_config *config = &model->described;
    TRY(model_config_read(config, &file, &model->parts.memory));
    TRY(gguf_tensors_match(&model->matches, &model->parts, config, settings));
    if (token_count > config->vocabulary)
        return FAIL(PLI_ERROR_FORMAT, "%s has %d tokens, but token_embd.weight has %d rows",
                    model->parts.path, token_count, config->vocabulary);
    model->copies = ARENA_NEW(&model->parts.memory, char *, model->matches.count);
    return model->copies ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status write_files(gguf_model *model, json_t *config,
                              const gguf_vocabulary *vocabulary) {
    model->files = (model_files){.folder = model->parts.path, .held = model->held};
    TRY(gguf_generation_write(vocabulary, config, &model->generation));
    json_text_print(&model->config, config, JSON_INDENT(2));
    TRY(buffer_status(&model->config));
    hold(model, "config.json", &model->config);
    hold(model, "generation_config.json", &model->generation);
    pli_status status = gguf_tokenizer_files_write(&model->tokenizer, vocabulary);
    held_error_keep(&model->no_tokenizer, status);
    if (status != PLI_OK) return status == PLI_ERROR_MEMORY ? status : PLI_OK;
    hold(model, "tokenizer.json", &model->tokenizer.tokenizer);
    hold(model, "tokenizer_config.json", &model->tokenizer.settings);
    return PLI_OK;
}

static pli_status describe(gguf_model *model) {
    gguf_file *first = model->parts.files[0];
    gguf_settings settings;
    gguf_vocabulary vocabulary = {0};
    pli_status status = gguf_architecture_read(&settings, &model->parts);
    if (status == PLI_OK) status = gguf_vocabulary_read(&vocabulary, first);
    if (status == PLI_OK) status = match_weights(model, &settings, vocabulary.count);
    if (status == PLI_OK) status = write_files(model, settings.config, &vocabulary);
    json_decref(settings.config);
    gguf_vocabulary_free(&vocabulary);
    mapping_evict(&first->contents, 0, first->header_bytes);
    return status;
}

gguf_model *gguf_model_open(const model_files *origin) {
    gguf_model *model = mem_zeroed(1, sizeof *model);
    if (model && gguf_parts_open(&model->parts, origin) == PLI_OK && describe(model) == PLI_OK)
        return model;
    gguf_model_free(model);
    return NULL;
}

void gguf_model_free(gguf_model *model) {
    if (!model) return;
    for (int i = 0; model->copies && i < model->matches.count; i++)
        pages_free(model->copies[i], model->matches.items[i].weight.bytes);
    text_free(&model->config);
    text_free(&model->generation);
    gguf_tokenizer_files_free(&model->tokenizer);
    gguf_parts_close(&model->parts);
    mem_free(model);
}

const model_files *gguf_model_files(const gguf_model *model) { return &model->files; }

pli_status gguf_model_check_tokenizer(const gguf_model *model) {
    return held_error_raise(&model->no_tokenizer);
}

int gguf_model_weight_count(const gguf_model *model) { return model->matches.count; }

const gguf_weight *gguf_model_weight(const gguf_model *model, int index) {
    return &model->matches.items[index].weight;
}

/* ---- Reading ---- */

static void evict_tensor(const gguf_tensor *tensor) {
    mapping_evict(&tensor->file->contents, tensor->begin, tensor->begin + tensor->bytes);
}

pli_status gguf_model_read(gguf_model *model, int index, const void **data) {
    const gguf_match *match = &model->matches.items[index];
    const gguf_weight *weight = &match->weight;
    const char *stored = match->tensor->file->contents.bytes + match->tensor->begin;
    if (!model->copies[index] && gguf_layout_needs_copy(match)) {
        page_source source = {0}; /* mapped, since malloc might keep the memory once it is freed */
        char *copy = model->copies[index] = pages_alloc(&source, weight->bytes);
        page_source_close(&source);
        if (!copy) return PLI_ERROR_MEMORY;
        pli_status status = gguf_layout_copy(match, copy);
        if (status != PLI_OK) {
            gguf_model_evict(model, index);
            return status;
        }
        evict_tensor(match->tensor);
    }
    *data = model->copies[index] ? model->copies[index] : stored;
    return PLI_OK;
}

void gguf_model_evict(gguf_model *model, int index) {
    const gguf_match *match = &model->matches.items[index];
    pages_free(model->copies[index], match->weight.bytes);
    model->copies[index] = NULL;
    evict_tensor(match->tensor);
}
