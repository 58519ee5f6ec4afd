/* Opening the records and the model of a command line. */
#include "inputs.h"

#include "console.h"
#include "outputs.h"

#include <inttypes.h>
#include <string.h>

static pli_status add_ids(pli_data *data, const char *list) {
    pli_tokens tokens = {0};
    pli_status status = arguments_read_ids(list, &tokens);
    if (status == PLI_OK) status = pli_data_add_ids(data, tokens.ids, tokens.count);
    pli_tokens_free(&tokens);
    return status;
}

/* Frees the data if it fails. */
static pli_data *as_chats(pli_data *data, const arguments *given) {
    pli_chat_options options = {sizeof options, given->system, given->chat_variables};
    if (data && given->template_as_is) pli_data_take_template_as_is(data);
    if (!data || !given->chat || pli_data_set_chat(data, &options) == PLI_OK) return data;
    pli_data_free(data);
    return NULL;
}

static pli_data_format format_named(const char *name) {
    static const char *const names[] = {
        [PLI_DATA_JSON] = "json", [PLI_DATA_TEXT] = "text",       [PLI_DATA_CSV] = "csv",
        [PLI_DATA_TSV] = "tsv",   [PLI_DATA_PARQUET] = "parquet", [PLI_DATA_UNQUOTED] = "unquoted"};
    for (pli_data_format format = PLI_DATA_JSON; format <= PLI_DATA_UNQUOTED; format++)
        if (is(name, names[format])) return format;
    return is(name, "jsonl") ? PLI_DATA_JSON : PLI_DATA_DEFAULT;
}

pli_data *inputs_open_files(const arguments *given, const file_list *files) {
    pli_data_options options = {.size = sizeof options,
                                .format = format_named(given->format),
                                .columns = given->columns,
                                .encoding = given->encoding,
                                .mix_splits = !files->expanded};
    return as_chats(pli_data_open_files(files->paths, (size_t)files->count, &options), given);
}

pli_data *inputs_open_data(const arguments *given) {
    if (given->data) return inputs_open_files(given, &given->data_files);
    pli_data *data = pli_data_new();
    if (!data) return NULL;
    pli_status status = given->ids ? add_ids(data, given->ids)
                                   : pli_data_add_text(data, given->text, strlen(given->text));
    if (status == PLI_OK) return as_chats(data, given);
    pli_data_free(data);
    return NULL;
}

void inputs_print_place(const arguments *given, const char *file, int64_t line) {
    if (!file) return;
    bool in_folder = !is(given->data, "-") && !is(given->data, file);
    if (in_folder || given->data_files.count > 1) {
        fputs(",\"file\":", stdout);
        console_print_json_name(file);
    }
    printf(",\"line\":%" PRId64, line);
}

static char *find_folder(const char *name, const char *revision, bool skip_weights) {
    pli_hub_options options = {.size = sizeof options,
                               .revision = revision,
                               .skip_weights = skip_weights,
                               .progress = console_progress};
    return pli_hub_resolve(name, &options);
}

char *inputs_find_adapter(const arguments *given, bool skip_weights) {
    char *folder = find_folder(given->adapter, given->adapter_revision, skip_weights);
    if (!folder) pli_fail(pli_last_status(), "--adapter: %s", pli_last_error());
    return folder;
}

pli_tokenizer *inputs_load_tokenizer(const arguments *given) {
    char *folder = find_folder(given->model, given->revision, true);
    char *adapter = folder && given->adapter ? inputs_find_adapter(given, true) : NULL;
    pli_tokenizer *tokenizer = adapter ? pli_tokenizer_load_adapted(folder, adapter)
                               : folder && !given->adapter ? pli_tokenizer_load(folder)
                                                           : NULL;
    pli_text_free(adapter);
    pli_text_free(folder);
    return tokenizer;
}

static pli_dtype dtype_named(const char *name) {
    return name ? pli_dtype_from_name(name) : PLI_NO_DTYPE;
}

char *inputs_find_model(const arguments *given) {
    return find_folder(given->model, given->revision, given->from_scratch);
}

pli_model_options inputs_model_options(const arguments *given) {
    return (pli_model_options){
        .size = sizeof(pli_model_options),
        .weights = dtype_named(given->weights),
        .quantization = arguments_quantization(given->weights),
        .compute = is(given->compute, "f32")    ? PLI_COMPUTE_F32
                   : is(given->compute, "bf16") ? PLI_COMPUTE_BF16
                                                : PLI_COMPUTE_AUTO,
        .kv = given->kv && strcmp(given->kv, "int8") == 0 ? PLI_I8 : dtype_named(given->kv),
        .threads = (int)given->threads.value,
        .from_scratch = given->from_scratch,
        .seed = (uint64_t)given->seed.value};
}

/* Loading a model applies an adapter that is in its folder. */
static bool has_adapter(const pli_model *model) {
    pli_model_info info = {.size = sizeof info};
    return pli_model_get_info(model, &info) == PLI_OK && info.adapter_parameters > 0;
}

pli_model *inputs_load_model(const arguments *given) {
    pli_model_options options = inputs_model_options(given);
    char *folder = inputs_find_model(given);
    char *adapter = folder && given->adapter ? inputs_find_adapter(given, false) : NULL;
    pli_model *model =
        folder && (adapter || !given->adapter) ? pli_model_load(folder, &options) : NULL;
    pli_status status = model ? PLI_OK : pli_last_status();
    if (model && adapter && !(outputs_same_file(folder, adapter) && has_adapter(model)))
        status = pli_model_load_adapter(model, adapter);
    pli_text_free(adapter);
    pli_text_free(folder);
    if (status == PLI_OK && given->program)
        status = pli_model_use_program(model, pli_program_load(given->program));
    if (status == PLI_OK) return model;
    pli_model_free(model);
    return NULL;
}
