/* Loading a model, and compiling its program when that is first needed. */
#include "lm/model.h"

#include "base/memory.h"
#include "base/options.h"
#include "base/tensor.h"
#include "lm/adapter/files.h"
#include "lm/arithmetic.h"
#include "lm/initial_weights.h"
#include "lm/model_text.h"
#include "lm/step.h"
#include "lm/weight_formats.h"
#include "lm/weights.h"

#include <string.h>

static pli_status check_dtype(const char *what, pli_dtype dtype) {
    if (dtype == PLI_NO_DTYPE || dtype == PLI_F32 || dtype_is_half(dtype)) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "pli_model_options: %s must be f32, bf16 or f16, not %s", what,
                dtype_is_valid(dtype) ? pli_dtype_name(dtype) : "an unknown dtype");
}

pli_status model_check_formats(const pli_model_options *options) {
    TRY(check_dtype("weights", options->weights));
    TRY(check_dtype("kv", options->kv));
    TRY(weight_formats_check(options->quantization));
    return arithmetic_check(options->compute);
}

static pli_status read_config(pli_model *model, const model_files *files) {
    TRY(model_files_settings(files, folder_path(&model->memory, files->folder, MODEL_CONFIG),
                             &model->config_file));
    return model_config_read(&model->config, &model->config_file, &model->memory);
}

static pli_status list_weights(pli_model *model, const pli_model_options *options) {
    weight_request request = {options->weights, options->quantization, options->compute,
                              options->threads};
    return weight_table_init(&model->weights, &model->config, request);
}

static pli_status draw_weights(pli_model *model, const model_origin *origin,
                               const pli_model_options *options) {
    TRY(read_config(model, &origin->files));
    TRY(model_text_load(model, origin));
    TRY(list_weights(model, options));
    return initial_weights_fill(&model->weights, &model->config_file, options->seed);
}

static pli_status copy_weights(pli_model *model, checkpoint *source,
                               const pli_model_options *options) {
    weight_loader loader = {source, model->config.family->modules};
    TRY(weights_check_tying(&loader, &model->config));
    TRY(list_weights(model, options));
    return weights_load(&loader, &model->weights);
}

static pli_status read_weights(pli_model *model, const model_origin *origin,
                               const pli_model_options *options) {
    held_error unread;
    held_error_keep(&unread, read_config(model, &origin->files));
    if (unread.status != PLI_OK && unread.status != PLI_ERROR_IO) return unread.status;
    checkpoint source;
    pli_status status = checkpoint_open(&source, origin, model->config_file.root);
    /* A folder of GGUF files has no config.json, and its advice matters more than that. */
    if (unread.status != PLI_OK && status != PLI_ERROR_UNSUPPORTED)
        status = held_error_raise(&unread);
    if (status == PLI_OK) status = model_text_load(model, origin);
    if (status == PLI_OK) status = copy_weights(model, &source, options);
    checkpoint_close(&source);
    return status;
}

/* GGUF's types are a way to store weights, and imply no precision for anything else. */
static void choose_kv_dtypes(pli_model *model, bool is_gguf, const pli_model_options *options) {
    const weight_table *table = &model->weights;
    bool has_gguf_types =
        weight_formats_have_gguf(table) || (is_gguf && !options->weights && !options->quantization);
    model->kv.given = options->kv;
    model->kv.usual = weight_formats_commonest(table) ? PLI_F16 : weight_table_dtype(table);
    model->kv.for_f32 = has_gguf_types ? PLI_F32 : model->kv.usual;
}

static pli_status start_from_files(pli_model *model, const model_files *files,
                                   const pli_model_options *options) {
    model_origin origin;
    pli_status status = origin_open(&origin, files);
    bool is_gguf = origin.gguf != NULL;
    if (status == PLI_OK)
        status = (options->from_scratch ? draw_weights : read_weights)(model, &origin, options);
    origin_close(&origin);
    TRY(status);
    choose_kv_dtypes(model, is_gguf, options);
    return PLI_OK;
}

static pli_status start_from_memory(pli_model *model, const model_files *files,
                                    const pli_model_options *options) {
    for (int i = 0; i < files->held_count && !options->from_scratch; i++)
        if (strcmp(files->held[i].name, ADAPTER_CONFIG) == 0)
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "%s has an " ADAPTER_CONFIG ", and an adapter is not read from memory",
                        files->folder);
    return start_from_files(model, files, options);
}

static pli_status start_from_disk(pli_model *model, const char *path,
                                  const pli_model_options *options) {
    bool adapted = !options->from_scratch && folder_holds(path, ADAPTER_CONFIG);
    bool is_elsewhere = adapted && base_model_is_elsewhere(path);
    if (is_elsewhere) TRY(base_model_find(&model->base, &model->memory, path, false));
    TRY(start_from_files(model, &(model_files){.folder = is_elsewhere ? model->base.path : path},
                         options));
    if (!is_elsewhere) TRY(base_model_at(&model->base, &model->memory, path));
    model->folder = model->base.path;
    if (options->from_scratch) model_note_change(model);
    return adapted ? pli_model_load_adapter(model, path) : PLI_OK;
}

static pli_status start_runner(pli_model *model, const pli_model_options *options) {
    TRY(arithmetic_apply(model));
    model->runner = pli_runner_new(
        &(pli_runner_options){.size = sizeof(pli_runner_options), .threads = options->threads});
    if (!model->runner) return pli_last_status();
    return pli_runner_attach(model->runner, model->weights.store);
}

static pli_status load(pli_model *model, const char *folder, const pli_model_options *given) {
    pli_model_options options;
    TRY(options_read(&options, sizeof options, given, "pli_model_options"));
    TRY(options_read(&model->compile, sizeof model->compile, options.compile,
                     "pli_compile_options"));
    model->compile.size = sizeof model->compile;
    TRY(model_check_formats(&options));
    if (!folder) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_load: the folder is NULL");
    const model_files *files = &(model_files){folder, options.files, options.file_count};
    TRY(model_files_check(files));
    TRY(files->held ? start_from_memory(model, files, &options)
                    : start_from_disk(model, folder, &options));
    return start_runner(model, &options);
}

pli_model *pli_model_load(const char *folder, const pli_model_options *options) {
    pli_model *model = mem_zeroed(1, sizeof *model);
    if (!model || load(model, folder, options) == PLI_OK) return model;
    pli_model_free(model);
    return NULL;
}

pli_graph *pli_model_graph(pli_model *model) {
    if (!model) pli_fail(PLI_ERROR_ARGUMENT, "pli_model_graph: the model is NULL");
    pli_graph *graph = model ? pli_graph_new() : NULL;
    if (graph) step_build_graph(graph, model);
    return graph;
}

pli_status pli_model_prepare(pli_model *model) {
    if (!model) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_prepare: the model is NULL");
    if (!model->program) {
        TRY(arithmetic_apply(model));
        pli_graph *graph = pli_model_graph(model);
        if (!graph) return pli_last_status();
        model->program = pli_compile(graph, &model->compile);
        pli_graph_free(graph);
    }
    return model->program ? pli_kv_cache_prepare(model->cache, model->runner, model->program)
                          : pli_last_status();
}

pli_status model_check_idle(const pli_model *model, const char *function) {
    if (!model) return FAIL(PLI_ERROR_ARGUMENT, "%s: the model is NULL", function);
    if (!model->busy && !model->training) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%s: the model is %s", function,
                model->busy ? "generating or scoring" : "being trained");
}

void model_forget_program(pli_model *model) {
    pli_program_free(model->program);
    model->program = NULL;
}

void model_note_change(pli_model *model) {
    model->changed = true;
    model->base = (base_model){0};
    model->adapter_folder = (struct stat){0};
}

pli_status model_copy_tensor(pli_model *model, const char *from, const char *to, pli_dtype dtype) {
    pli_store *store = model->weights.store;
    pli_tensor tensor;
    model_forget_program(model);
    TRY(pli_store_get(store, from, &tensor));
    pli_status status = pli_store_set(store, to, &tensor, dtype);
    pli_tensor_free(&tensor);
    return status;
}

pli_status model_widen_tensor(pli_model *model, const char *name) {
    pli_tensor type;
    pli_weight_info format = {.size = sizeof format};
    TRY(pli_store_describe(model->weights.store, name, &type));
    TRY(pli_store_get_weight_info(model->weights.store, name, &format));
    if (type.dtype == PLI_F32 && !format.quantization) return PLI_OK;
    return model_copy_tensor(model, name, name, PLI_F32);
}

pli_status model_widen(pli_model *model) {
    const weight_table *table = &model->weights;
    for (int i = 0; i < table->weights.count; i++)
        TRY(model_widen_tensor(model, table->weights.items[i]->spec.name));
    model_note_change(model);
    return PLI_OK;
}

pli_status model_check_ids(const pli_model *model, const int32_t *ids, size_t count) {
    int vocabulary = model->config.vocabulary;
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= vocabulary)
            return FAIL(PLI_ERROR_ARGUMENT,
                        "the token id %d (at position %zu) is out of range for a vocabulary of %d",
                        ids[i], i, vocabulary);
    return PLI_OK;
}

void pli_model_free(pli_model *model) {
    if (!model) return;
    pli_runner_free(model->runner);
    pli_program_free(model->program);
    pli_kv_cache_free(model->cache);
    weight_table_free(&model->weights);
    model_text_free(model);
    settings_close(&model->config_file);
    arena_free(&model->memory);
    mem_free(model);
}

const pli_tokenizer *pli_model_tokenizer(const pli_model *model) {
    if (!model) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_model_tokenizer: the model is NULL");
        return NULL;
    }
    return held_error_raise(&model->no_tokenizer) == PLI_OK ? model->tokenizer : NULL;
}

pli_status pli_model_get_info(const pli_model *model, pli_model_info *info) {
    if (!model) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_get_info: the model is NULL");
    pli_kv_cache_info cache = {.size = sizeof cache};
    TRY(pli_kv_cache_get_info(model->cache, &cache));
    pli_model_info ours = {
        .family = model->config.family->model_type,
        .vocabulary = model->config.vocabulary,
        .context = model->config.positions,
        .parameters = weight_table_parameters(&model->weights),
        .weights = weight_table_dtype(&model->weights),
        .kv = arithmetic_kv_dtype(model, model->weights.request.compute),
        .quantization = weight_formats_commonest(&model->weights),
        .isa = arithmetic_isa(model),
        .compute = arithmetic_of_layers(model, arithmetic_of(model)),
        .threads = pli_runner_threads(model->runner),
        .weight_bytes = pli_store_bytes(model->weights.store),
        .cache_bytes = cache.bytes,
        .scratch_bytes = pli_runner_scratch_bytes(model->runner),
        .adapter_parameters = weight_table_adapter_parameters(&model->weights),
    };
    return options_write(info, &ours, sizeof ours, "pli_model_info");
}
