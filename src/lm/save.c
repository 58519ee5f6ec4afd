/* Saving a model for transformers, or its adapter for peft, straight from the store. */
#include "lm/save.h"

#include "base/file.h"
#include "base/host.h"
#include "base/memory.h"
#include "lm/adapter/adapter.h"
#include "lm/adapter/files.h"
#include "lm/hub/paths.h"
#include "lm/json_text.h"
#include "lm/origin.h"
#include "lm/packed_file.h"
#include "lm/weight_formats.h"

#include <string.h>
#include <sys/stat.h>

#define CONFIG "config.json"
#define TOKENIZER_CONFIG "tokenizer_config.json"
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"

/* Copied as they are, where the source has them. */
static const char *const kept_files[] = {
    "generation_config.json", "tokenizer.json",    TOKENIZER_CONFIG, "special_tokens_map.json",
    "added_tokens.json",      "vocab.json",        "merges.txt",     "tokenizer.model",
    "chat_template.jinja",    "chat_template.json"};

bool save_uses_name(const char *name) {
    static const char *const own[] = {
        CONFIG, WEIGHTS, WEIGHTS_INDEX, PACKED_FIRST_PART, ADAPTER_CONFIG, ADAPTER_WEIGHTS};
    for (int i = 0; i < COUNT_OF(own) + COUNT_OF(kept_files); i++)
        if (strcmp(name, i < COUNT_OF(own) ? own[i] : kept_files[i - COUNT_OF(own)]) == 0)
            return true;
    return false;
}

pli_status save_make_folder(const pli_model *model, const char *folder) {
    if (!folder || !*folder) return FAIL(PLI_ERROR_ARGUMENT, "the folder to save in has no name");
    if (!model->folder)
        return FAIL(PLI_ERROR_UNSUPPORTED, "a model that was loaded from memory cannot be saved");
    TRY(host_allow_write("save in", folder));
    char inside[PATH_MAX];
    TRY(path_print(inside, "%s/", folder));
    TRY(path_make_parents(inside));
    struct stat source, target;
    if (stat(inside, &target) != 0) return file_fail("save in", folder);
    if (stat(model->folder, &source) == 0 && source.st_dev == target.st_dev &&
        source.st_ino == target.st_ino)
        return FAIL(PLI_ERROR_ARGUMENT, "%s is the model's own folder; save to another", folder);
    return PLI_OK;
}

static pli_status write_text(const char *folder, const char *name, const text_buffer *text) {
    if (text->failed) return mem_fail(text->length);
    char path[PATH_MAX];
    file_draft draft;
    TRY(path_print(path, "%s/%s", folder, name));
    TRY(file_draft_open(&draft, path));
    fwrite(text_string(text), 1, text->length, draft.stream);
    return file_draft_commit(&draft);
}

/* Takes the value, which is NULL if memory ran out. */
static pli_status write_json(const char *folder, const char *name, json_t *value) {
    text_buffer text = {0};
    json_text_print(&text, value, JSON_INDENT(2));
    text_add(&text, "\n");
    pli_status status = write_text(folder, name, &text);
    text_free(&text);
    json_decref(value);
    return status;
}

/* transformers infers an unnamed class from config.json, which an adapter's folder lacks. The text
 * is edited, since it may hold integers too large to parse and print again. */
static void name_tokenizer_class(const pli_model *model, text_buffer *settings) {
    const char *usual = model->config.family->absent.tokenizer_class, *text = text_string(settings);
    const char *first_key = strchr(text, '"');
    if (!usual || !first_key || strstr(text, "\"tokenizer_class\"")) return;
    text_buffer edited = {0};
    text_append(&edited, text, (size_t)(first_key - text));
    text_printf(&edited, "\"tokenizer_class\": \"%s\", %s", usual, first_key);
    text_free(settings);
    *settings = edited;
}

/* A tokenizer may be larger than model_files_read allows on disk. */
static pli_status read_source(const model_files *files, const char *path, text_buffer *text) {
    return files->held ? model_files_read(files, path, text) : file_read(path, text);
}

static pli_status keep_file(const pli_model *model, const model_files *files, const char *folder,
                            const char *name) {
    char source[PATH_MAX];
    TRY(path_print(source, "%s/%s", files->folder, name));
    if (!model_files_have(files, source)) return PLI_OK;
    text_buffer text = {0};
    pli_status status = read_source(files, source, &text);
    if (adapter_is_present(model) && strcmp(name, TOKENIZER_CONFIG) == 0)
        name_tokenizer_class(model, &text);
    if (status == PLI_OK) status = write_text(folder, name, &text);
    text_free(&text);
    return status;
}

/* Parsed anew, since the model's own copy has every integer as a real. */
static pli_status read_config(const model_files *files, json_t **config) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/" CONFIG, files->folder));
    text_buffer text = {0};
    pli_status status = read_source(files, path, &text);
    if (status == PLI_OK) {
        json_error_t error;
        size_t mark = json_text_mark_bytes(text_string(&text), text.length);
        *config = json_parse(text_string(&text) + mark, text.length - mark, 0, &error);
        if (!*config) status = json_had_memory(&error);
        if (!*config && status == PLI_OK)
            status = FAIL(PLI_ERROR_FORMAT, "%s: line %d: %s", path, error.line, error.text);
    }
    text_free(&text);
    return status;
}

static pli_status write_config(const pli_model *model, const model_files *files,
                               const char *folder) {
    json_t *config;
    TRY(read_config(files, &config));
    pli_dtype dtype = weight_table_dtype(&model->weights);
    const char *name = dtype == PLI_F32 ? "float32" : dtype == PLI_BF16 ? "bfloat16" : "float16";
    /* Version 4 of transformers reads the second key. */
    json_t *changes = json_pack("{ss ss sb}", "dtype", name, "torch_dtype", name,
                                "tie_word_embeddings", model->config.tied);
    if (json_object_update_new(config, changes) == 0) return write_json(folder, CONFIG, config);
    json_decref(config);
    return mem_fail(sizeof(json_t));
}

typedef struct {
    arena memory;
    VEC(const char *) names;
    VEC(pli_tensor) views;
} tensor_list;

static pli_status list_tensor(tensor_list *list, pli_store *store, const char *name) {
    pli_tensor view;
    TRY(pli_store_view(store, name, &view));
    const char *copy = arena_string(&list->memory, name);
    bool added = copy && VEC_PUSH(&list->memory, &list->names, copy) &&
                 VEC_PUSH(&list->memory, &list->views, view);
    if (!added) pli_store_end_view(store, name);
    return added ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status list_tensors(tensor_list *list, const weight_table *table, bool adapter) {
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        if (!adapter) TRY(list_tensor(list, table->store, weight->spec.name));
        for (int which = 0; which < LORA_FACTORS && weight->lora.rank; which++)
            TRY(list_tensor(list, table->store, weight_lora_factor(table, weight, which).name));
    }
    return PLI_OK;
}

static pli_status write_tensors(const weight_table *table, const char *folder, bool adapter) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/%s", folder, adapter ? ADAPTER_WEIGHTS : WEIGHTS));
    tensor_list list = {0};
    pli_status status = list_tensors(&list, table, adapter);
    if (status == PLI_OK)
        status = pli_tensor_file_write(path, list.names.count, list.names.items, list.views.items);
    for (int i = 0; i < list.views.count; i++)
        pli_store_end_view(table->store, list.names.items[i]);
    arena_free(&list.memory);
    return status;
}

/* Readers prefer shards, and apply an adapter that they find beside a model. */
static pli_status refuse_rival(const char *folder, const char *name) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/%s", folder, name));
    if (!path_exists(path)) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%s would be read with the saved model; save to another folder",
                path);
}

/* The last of them makes the folder a model or an adapter, so they follow the weights. */
static pli_status write_settings(const pli_model *model, const char *folder) {
    model_origin origin;
    pli_status status = origin_open(&origin, &(model_files){.folder = model->folder});
    for (int i = 0; status == PLI_OK && i < COUNT_OF(kept_files); i++)
        status = keep_file(model, &origin.files, folder, kept_files[i]);
    if (status == PLI_OK)
        status = adapter_is_present(model)
                     ? write_json(folder, ADAPTER_CONFIG, adapter_describe(model))
                     : write_config(model, &origin.files, folder);
    origin_close(&origin);
    return status;
}

pli_status pli_model_save(pli_model *model, const char *folder) {
    if (!model) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_save: the model is NULL");
    TRY(save_make_folder(model, folder));
    bool adapter = adapter_is_present(model);
    if (!adapter) {
        TRY(refuse_rival(folder, WEIGHTS_INDEX));
        TRY(refuse_rival(folder, ADAPTER_CONFIG));
    }
    TRY(write_tensors(&model->weights, folder, adapter));
    return write_settings(model, folder);
}

pli_status save_as_held(pli_model *model, const char *folder) {
    if (!weight_formats_commonest(&model->weights)) return pli_model_save(model, folder);
    TRY(save_make_folder(model, folder));
    TRY(packed_file_write(&model->weights, folder, PACKED_PART_BYTES));
    return write_settings(model, folder);
}
