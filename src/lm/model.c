/* Loading a model folder, and compiling its program when that is first needed. */
#include "lm/model.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/tensor.h"
#include "lm/adapter/files.h"
#include "lm/chat/chat_template.h"
#include "lm/initial_weights.h"
#include "lm/step.h"
#include "lm/weights.h"

#include <limits.h>
#include <stdlib.h>

static pli_status check_dtype(const char *what, pli_dtype dtype) {

    if (dtype == PLI_NO_DTYPE || dtype == PLI_F32 || dtype_is_half(dtype)) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "pli_model_options: %s must be f32, bf16 or f16, not %s", what,
                dtype_is_valid(dtype) ? pli_dtype_name(dtype) : "an unknown dtype");
}

static pli_status read_optional(pli_model *model, const model_files *files, const char *name,
                                settings_file *file) {
    const char *path = folder_path(&model->memory, files->folder, name);
    if (!path) return PLI_ERROR_MEMORY;
    return model_files_have(files, path) ? model_files_settings(files, path, file) : PLI_OK;
}

static pli_status read_settings(pli_model *model, const model_files *files) {
    TRY(model_files_settings(files, folder_path(&model->memory, files->folder, "config.json"),
                             &model->config_file));
    TRY(model_config_read(&model->config, &model->config_file, &model->memory));
    return read_optional(model, files, "generation_config.json", &model->generation_file);
}

/* Ids need no tokenizer, so one that is absent or unsupported fails only when text needs it. */
static pli_status load_tokenizer(pli_model *model, const model_files *files) {
    const char *path = folder_path(&model->memory, files->folder, "tokenizer.json");
    if (!path) return PLI_ERROR_MEMORY;
    if (!model_files_have(files, path)) {
        held_error_keep(&model->no_tokenizer,
                        FAIL(PLI_ERROR_IO, "%s has no tokenizer.json", files->folder));
        return PLI_OK;
    }
    model->tokenizer = model_files_tokenizer(files, path);
    if (model->tokenizer && files->held)
        return chat_template_load(tokenizer_chat_template(model->tokenizer), files);
    if (model->tokenizer) return PLI_OK;
    if (pli_last_status() != PLI_ERROR_UNSUPPORTED) return pli_last_status();
    held_error_keep(&model->no_tokenizer, PLI_ERROR_UNSUPPORTED);
    return PLI_OK;
}

static pli_status read_folder(pli_model *model, const model_files *files) {
    TRY(read_settings(model, files));
    if (files->held)
        return read_optional(model, files, "tokenizer_config.json", &model->tokenizer_file);
    char absolute[PATH_MAX];
    if (!realpath(files->folder, absolute)) return file_fail("open", files->folder);
    model->folder = arena_string(&model->memory, absolute);
    return model->folder ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status start_from_scratch(pli_model *model, const model_files *files,
                                     const pli_model_options *options) {
    TRY(read_folder(model, files));
    TRY(load_tokenizer(model, files));
    TRY(weight_table_init(&model->weights, &model->config));
    model->weights.int8 = options->quantization == PLI_QUANTIZATION_INT8;
    return initial_weights_fill(&model->weights, &model->config_file, options->seed,
                                options->weights ? options->weights : PLI_F32);
}

static pli_status copy_weights(pli_model *model, checkpoint *source,
                               const pli_model_options *options) {

    weight_loader loader = {source, model->config.family->modules, options->weights};
    TRY(weights_check_tying(&loader, &model->config));
    TRY(weight_table_init(&model->weights, &model->config));
    model->weights.int8 = options->quantization == PLI_QUANTIZATION_INT8;
    return weights_load(&loader, &model->weights);
}

static pli_status start_from_files(pli_model *model, const model_files *files,
                                   const pli_model_options *options) {

    /* A folder of GGUF files has no config.json, and its advice matters more than that. */
    checkpoint source;
    held_error unopened;
    held_error_keep(&unopened, checkpoint_open(&source, files));
    pli_status status = PLI_OK;
    if (unopened.status != PLI_ERROR_UNSUPPORTED) status = read_folder(model, files);
    if (status == PLI_OK) status = held_error_raise(&unopened);
    if (status == PLI_OK) status = load_tokenizer(model, files);
    if (status == PLI_OK) status = copy_weights(model, &source, options);
    checkpoint_close(&source);
    return status;
}

static pli_status start_from_adapter(pli_model *model, const char *folder,
                                     const pli_model_options *options) {

    char *base = adapter_find_base(folder);
    pli_status status =
        base ? start_from_files(model, &(model_files){.folder = base}, options) : pli_last_status();
    pli_text_free(base);
    return status == PLI_OK ? pli_model_load_adapter(model, folder) : status;
}

static pli_status start_runner(pli_model *model, const pli_model_options *options) {
    model->cache_dtype = options->kv             ? options->kv
                         : options->quantization ? PLI_F16
                                                 : weight_table_dtype(&model->weights);
    model->cache = pli_kv_cache_new(NULL);
    if (!model->cache) return pli_last_status();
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
    TRY(check_dtype("weights", options.weights));
    TRY(check_dtype("kv", options.kv));
    if ((unsigned)options.quantization > PLI_QUANTIZATION_INT8)
        return FAIL(PLI_ERROR_ARGUMENT, "%d is not a pli_quantization", (int)options.quantization);
    if (!folder) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_load: the folder is NULL");
    const model_files *files = &(model_files){folder, options.files, options.file_count};
    TRY(model_files_check(files));
    if (options.from_scratch)
        TRY(start_from_scratch(model, files, &options));
    else if (!files->held && adapter_stands_alone(folder))
        TRY(start_from_adapter(model, folder, &options));
    else
        TRY(start_from_files(model, files, &options));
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

pli_status model_widen(pli_model *model) {
    weight_table *table = &model->weights;
    for (int i = 0; i < table->weights.count; i++) {
        const char *name = table->weights.items[i]->spec.name;
        pli_tensor tensor;
        TRY(pli_store_describe(table->store, name, &tensor));
        if (tensor.dtype == PLI_F32) continue;
        model_forget_program(model);
        TRY(pli_store_get(table->store, name, &tensor));
        pli_status status = pli_store_set(table->store, name, &tensor, PLI_F32);
        pli_tensor_free(&tensor);
        TRY(status);
    }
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
    pli_tokenizer_free(model->tokenizer);
    settings_close(&model->generation_file);
    settings_close(&model->tokenizer_file);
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
        .kv = model->cache_dtype,
        .quantization = model->weights.int8 ? PLI_QUANTIZATION_INT8 : PLI_QUANTIZATION_NONE,
        .threads = pli_runner_threads(model->runner),
        .weight_bytes = pli_store_bytes(model->weights.store),
        .cache_bytes = cache.bytes,
        .scratch_bytes = pli_runner_scratch_bytes(model->runner),
        .adapter_parameters = weight_table_adapter_parameters(&model->weights),
    };
    return options_write(info, &ours, sizeof ours, "pli_model_info");
}
