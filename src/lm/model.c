/* Loading a model folder: everything is checked before anything is compiled or copied. */
#include "lm/model.h"

#include "base/memory.h"
#include "base/options.h"
#include "base/tensor.h"
#include "lm/step.h"
#include "lm/weights.h"

static pli_status check_dtype(const char *what, pli_dtype dtype) {
    if (dtype == PLI_NO_DTYPE || dtype == PLI_F32 || dtype_is_half(dtype)) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "pli_model_options: %s must be f32, bf16 or f16, not %s", what,
                dtype_is_valid(dtype) ? pli_dtype_name(dtype) : "an unknown dtype");
}

static pli_status read_settings(pli_model *model, const char *folder) {
    TRY(settings_open(&model->config_file, folder_path(&model->memory, folder, "config.json")));
    TRY(model_config_read(&model->config, &model->config_file, &model->memory));
    const char *path = folder_path(&model->memory, folder, "generation_config.json");
    if (!path) return PLI_ERROR_MEMORY;
    return path_exists(path) ? settings_open(&model->generation_file, path) : PLI_OK;
}

/* Ids need no tokenizer, so one that is absent or unsupported fails only when text needs it. */
static pli_status load_tokenizer(pli_model *model, const char *folder) {
    const char *path = folder_path(&model->memory, folder, "tokenizer.json");
    if (!path) return PLI_ERROR_MEMORY;
    if (!path_exists(path)) {
        held_error_keep(&model->no_tokenizer,
                        FAIL(PLI_ERROR_IO, "%s has no tokenizer.json", folder));
        return PLI_OK;
    }
    model->tokenizer = pli_tokenizer_load(path);
    if (model->tokenizer) return PLI_OK;
    if (pli_last_status() != PLI_ERROR_UNSUPPORTED) return pli_last_status();
    held_error_keep(&model->no_tokenizer, PLI_ERROR_UNSUPPORTED);
    return PLI_OK;
}

static pli_status compile(pli_model *model, weight_loader *loader,
                          const pli_compile_options *options) {
    pli_graph *graph = pli_graph_new();
    if (!graph) return pli_last_status();
    step_build_graph(graph, weights_source(loader), &model->cache);
    pli_status status = held_error_raise(&loader->error);
    if (status == PLI_OK) {
        model->program = pli_compile(graph, options);
        if (!model->program) status = pli_last_status();
    }
    pli_graph_free(graph);
    return status;
}

static pli_status build(pli_model *model, checkpoint *source, const pli_model_options *options) {
    weight_loader loader = {
        .source = source, .modules = model->config.family->modules, .wanted = options->weights};
    TRY(weights_check_tying(&loader, &model->config));
    model->weight_dtype = weights_main_dtype(&loader);
    TRY(kv_pages_init(&model->cache, &model->config,
                      options->kv ? options->kv : model->weight_dtype));
    TRY(compile(model, &loader, options->compile));
    model->parameters = loader.parameters;
    model->weights = pli_store_new();
    if (!model->weights) return pli_last_status();
    TRY(weights_load(&loader, model->weights));
    return transformer_store_constants(&model->config, model->weights);
}

static pli_status start_runner(pli_model *model, int threads) {
    pli_runner_options options = {.size = sizeof options, .threads = threads};
    model->runner = pli_runner_new(&options);
    if (!model->runner) return pli_last_status();
    TRY(pli_runner_attach(model->runner, model->weights));
    TRY(pli_runner_attach(model->runner, model->cache.store));
    return pli_prepare(model->runner, model->program);
}

static pli_status load(pli_model *model, const char *folder, const pli_model_options *given) {
    pli_model_options options;
    TRY(options_read(&options, sizeof options, given, "pli_model_options"));
    TRY(check_dtype("weights", options.weights));
    TRY(check_dtype("kv", options.kv));
    if (!folder) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_load: the folder is NULL");

    /* A folder of GGUF files has no config.json, and its advice matters more than that. */
    checkpoint source;
    held_error unopened;
    held_error_keep(&unopened, checkpoint_open(&source, folder));
    pli_status status = PLI_OK;
    if (unopened.status != PLI_ERROR_UNSUPPORTED) status = read_settings(model, folder);
    if (status == PLI_OK) status = held_error_raise(&unopened);
    if (status == PLI_OK) status = load_tokenizer(model, folder);
    if (status == PLI_OK) status = build(model, &source, &options);
    checkpoint_close(&source);
    return status == PLI_OK ? start_runner(model, options.threads) : status;
}

pli_model *pli_model_load(const char *folder, const pli_model_options *options) {
    pli_model *model = mem_zeroed(1, sizeof *model);
    if (!model || load(model, folder, options) == PLI_OK) return model;
    pli_model_free(model);
    return NULL;
}

void pli_model_free(pli_model *model) {
    if (!model) return;
    pli_runner_free(model->runner);
    pli_program_free(model->program);
    kv_pages_free(&model->cache);
    pli_store_free(model->weights);
    pli_tokenizer_free(model->tokenizer);
    settings_close(&model->generation_file);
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
    pli_model_info ours = {
        .family = model->config.family->model_type,
        .vocabulary = model->config.vocabulary,
        .context = model->config.positions,
        .parameters = model->parameters,
        .weights = model->weight_dtype,
        .kv = model->cache.dtype,
        .threads = pli_runner_threads(model->runner),
        .weight_bytes = pli_store_bytes(model->weights),
        .cache_bytes = pli_store_bytes(model->cache.store),
        .scratch_bytes = pli_runner_scratch_bytes(model->runner),
    };
    return options_write(info, &ours, sizeof ours, "pli_model_info");
}
