/* Loading what turns text into a model's tokens and back, and changing it for an adapter's. */
#include "lm/load/model_text.h"

#include "lm/load/adapter_files.h"
#include "lm/load/base_model.h"
#include "lm/load/end_tokens.h"
#include "lm/load/tokenizer_load.h"
#include "lm/models/adapter.h"
#include "lm/text/tokenizer/loading.h"

/* Ids need no tokenizer, so one that is absent or unsupported fails only when text needs it. */
typedef struct {
    pli_tokenizer *tokenizer;
    held_error no_tokenizer;
    settings_file generation_file;
} text_parts;

static pli_status read_optional(arena *memory, const model_files *files, const char *name,
                                settings_file *file) {
    const char *path = folder_path(memory, files->folder, name);
    if (!path) return PLI_ERROR_MEMORY;
    return model_files_have(files, path) ? model_files_settings(files, path, file) : PLI_OK;
}

static pli_status read_tokenizer(arena *memory, const folder_view *view, text_parts *parts) {
    const model_files *files = &view->files;
    const char *name = tokenizer_file_name(files), *path = folder_path(memory, files->folder, name);
    if (!path) return PLI_ERROR_MEMORY;
    if (!model_files_have(files, path)) {
        held_error_keep(&parts->no_tokenizer,
                        view->gguf
                            ? gguf_model_check_tokenizer(view->gguf)
                            : FAIL(PLI_ERROR_IO, "%s has no " TOKENIZER_FILE, files->folder));
        return PLI_OK;
    }
    /* A GGUF file says all that there is to say of its tokens. */
    parts->tokenizer =
        tokenizer_with_configured_eos(tokenizer_load_file(files, name, !view->gguf), files);
    if (parts->tokenizer) return PLI_OK;
    if (pli_last_status() != PLI_ERROR_UNSUPPORTED) return pli_last_status();
    held_error_keep(&parts->no_tokenizer, PLI_ERROR_UNSUPPORTED);
    return PLI_OK;
}

static void free_parts(text_parts *parts) {
    pli_tokenizer_free(parts->tokenizer);
    settings_close(&parts->generation_file);
}

/* Makes room to keep the old tokenizer, so that `install` cannot fail. */
static pli_status reserve(pli_model *model) {
    return VEC_PUSH(&model->memory, &model->old_tokenizers, NULL) ? PLI_OK : PLI_ERROR_MEMORY;
}

static bool replaces_tokenizer(const text_parts *parts) {
    return parts->tokenizer || parts->no_tokenizer.status != PLI_OK;
}

/* Moves the parts that were read into the model, and forgets its tokenizer. */
static void move_parts(pli_model *model, text_parts *parts) {
    if (replaces_tokenizer(parts)) {
        model->tokenizer = parts->tokenizer;
        model->no_tokenizer = parts->no_tokenizer;
    }
    if (parts->generation_file.root) {
        settings_close(&model->generation_file);
        model->generation_file = parts->generation_file;
    }
    *parts = (text_parts){0};
}

static void install(pli_model *model, text_parts *parts) {
    if (replaces_tokenizer(parts))
        model->old_tokenizers.items[model->old_tokenizers.count - 1] = model->tokenizer;
    move_parts(model, parts);
}

pli_status model_text_load(pli_model *model, const folder_view *view) {
    text_parts parts = {0};
    pli_status status =
        read_optional(&model->memory, &view->files, GENERATION_CONFIG, &parts.generation_file);
    if (status == PLI_OK) status = read_tokenizer(&model->memory, view, &parts);
    if (status == PLI_OK) status = reserve(model);
    if (status == PLI_OK) {
        settings_close(&model->generation_file);
        model->generation_file = (settings_file){0};
        install(model, &parts);
    }
    free_parts(&parts);
    return status;
}

void model_text_free(pli_model *model) {
    for (int i = 0; i < model->old_tokenizers.count; i++)
        pli_tokenizer_free(model->old_tokenizers.items[i]);
    pli_tokenizer_free(model->tokenizer);
    settings_close(&model->generation_file);
    aux_files_free(&model->adapter_files);
}

pli_status model_text_gather(const pli_model *model, aux_files *set) {
    const aux_files *held = &model->adapter_files;
    if (!held->files.count && !model->folder) return PLI_OK;
    if (held->files.count) set->folder = held->folder;
    TRY(held->files.count ? aux_files_inherit(set, held) : aux_files_read(set, model->folder));
    return end_tokens_write(model, set);
}

pli_status model_text_first_tokenizer(const pli_model *model, pli_tokenizer **tokenizer) {
    *tokenizer = NULL;
    aux_files set = {0};
    pli_status status = model->folder ? aux_files_read(&set, model->folder) : PLI_OK;
    if (status == PLI_OK && aux_files_find(&set, TOKENIZER_FILE)) {
        model_files files = aux_files_as_files(&set);
        *tokenizer = tokenizer_load_unconfigured(&files);
        if (!*tokenizer && pli_last_status() != PLI_ERROR_UNSUPPORTED) status = pli_last_status();
    }
    aux_files_free(&set);
    return status;
}

/* ---- An adapter's own tokenizer and settings ---- */

static pli_status read_adapter_parts(pli_model *model, const char *folder, aux_files *own,
                                     text_parts *parts) {
    TRY(aux_files_read_adapter(own, folder));
    if (!own->files.count) return PLI_OK;
    aux_files base = {0};
    pli_status status = model_text_gather(model, &base);
    if (status == PLI_OK) status = aux_files_inherit(own, &base);
    bool keeps_tokenizer = aux_files_tokenize_alike(own, &base);
    aux_files_free(&base);
    TRY(status);
    folder_view view = {.files = aux_files_as_files(own)};
    TRY(read_optional(&model->memory, &view.files, GENERATION_CONFIG, &parts->generation_file));
    return keeps_tokenizer ? PLI_OK : read_tokenizer(&model->memory, &view, parts);
}

static pli_status adapt(pli_model *model, const char *folder, aux_files *own, text_parts *parts) {
    TRY(read_adapter_parts(model, folder, own, parts));
    TRY(reserve(model));
    TRY(adapter_load(model, folder));
    install(model, parts);
    if (own->files.count) {
        aux_files_free(&model->adapter_files);
        model->adapter_files = *own;
        *own = (aux_files){0};
    }
    if (stat(folder, &model->adapter_folder) != 0) model->adapter_folder = (struct stat){0};
    return PLI_OK;
}

pli_status pli_model_load_adapter(pli_model *model, const char *folder) {
    TRY(adapter_check_absent(model, "pli_model_load_adapter"));
    if (!folder) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_load_adapter: the folder is NULL");
    aux_files own = {0};
    text_parts parts = {0};
    pli_status status = adapt(model, folder, &own, &parts);
    free_parts(&parts);
    aux_files_free(&own);
    return status;
}

pli_status model_text_for_adapter(pli_model *model, const char *folder, pli_model *copy) {
    aux_files own = {0};
    text_parts parts = {0};
    pli_status status = read_adapter_parts(model, folder, &own, &parts);
    if (status == PLI_OK) move_parts(copy, &parts);
    free_parts(&parts);
    aux_files_free(&own);
    return status;
}

pli_status model_text_revert(pli_model *model) {
    if (!model->adapter_files.files.count || !model->folder) return PLI_OK;
    folder_view view;
    pli_status status = folder_view_open(&view, &(model_files){.folder = model->folder});
    if (status == PLI_OK) status = model_text_load(model, &view);
    folder_view_close(&view);
    if (status == PLI_OK) aux_files_free(&model->adapter_files);
    return status;
}

/* ---- A tokenizer with no model ---- */

/* Replaces a base model's files with those of the adapter in `folder`, where it has any. */
static pli_status lay_over(aux_files *set, const char *folder) {
    aux_files base = *set;
    *set = (aux_files){0};
    pli_status status = aux_files_read_adapter(set, folder);
    if (status == PLI_OK) status = aux_files_inherit(set, &base);
    aux_files_free(&base);
    return status;
}

static pli_status gather_without_model(aux_files *set, const char *path) {
    if (!base_model_is_elsewhere(path)) return aux_files_read(set, path);
    base_model base;
    pli_status status = base_model_find(&base, &set->memory, path, true);
    if (status == PLI_OK) status = aux_files_read(set, base.path);
    /* An adapter with a tokenizer of its own can do without a model that is out of reach. */
    if (status != PLI_OK && (status != PLI_ERROR_IO || !folder_holds(path, TOKENIZER_FILE)))
        return status;
    return lay_over(set, path);
}

static pli_status load_adapted(aux_files *set, const char *path, const char *adapter,
                               text_parts *parts) {
    if (adapter && !folder_holds(adapter, ADAPTER_CONFIG))
        return FAIL(PLI_ERROR_IO, "%s has no " ADAPTER_CONFIG, adapter);
    TRY(gather_without_model(set, path));
    if (adapter) TRY(lay_over(set, adapter));
    if (!aux_files_find(set, TOKENIZER_FILE) && !aux_files_find(set, VOCAB_LINES_FILE))
        return FAIL(PLI_ERROR_IO, "%s has no " TOKENIZER_FILE, set->folder);
    TRY(read_tokenizer(&set->memory, &(folder_view){.files = aux_files_as_files(set)}, parts));
    return held_error_raise(&parts->no_tokenizer);
}

pli_tokenizer *pli_tokenizer_load_adapted(const char *path, const char *adapter) {
    if (!path) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_tokenizer_load_adapted: the path is NULL");
        return NULL;
    }
    aux_files set = {0};
    text_parts parts = {0};
    pli_tokenizer *tokenizer = NULL;
    if (load_adapted(&set, path, adapter, &parts) == PLI_OK) {
        tokenizer = parts.tokenizer;
        parts.tokenizer = NULL;
    }
    free_parts(&parts);
    aux_files_free(&set);
    return tokenizer;
}
