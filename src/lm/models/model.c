/* A loaded model: compiling its program when that is first needed, and changing its tensors. */
#include "lm/models/model.h"

#include "base/options.h"
#include "base/tensor.h"
#include "lm/models/arithmetic.h"
#include "lm/models/encoder_step.h"
#include "lm/models/ownership.h"
#include "lm/models/step.h"
#include "lm/models/weight_formats.h"

static pli_status check_dtype(const char *rule, pli_dtype dtype) {
    if (dtype == PLI_NO_DTYPE || dtype == PLI_F32 || dtype_is_half(dtype)) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "pli_model_options: %s, not %s", rule,
                dtype_is_valid(dtype) ? pli_dtype_name(dtype) : "an unknown dtype");
}

pli_status model_check_formats(const pli_model_options *options) {
    TRY(check_dtype("weights must be f32, bf16 or f16", options->weights));
    if (options->kv != PLI_I8) TRY(check_dtype("kv must be i8, f32, bf16 or f16", options->kv));
    TRY(weight_formats_check(options->quantization));
    return arithmetic_check(options->compute);
}

network model_network(pli_model *model, pli_graph *graph) {
    return (network){.graph = graph,
                     .config = &model->config,
                     .weights = weight_table_source(&model->weights),
                     .arithmetic = arithmetic_of(model),
                     .kv_dtype = arithmetic_kv_dtype(model, model->weights.request.compute)};
}

pli_status model_check_language_model(const pli_model *model) {
    const model_config *config = &model->config;
    if (config->task == TASK_LANGUAGE_MODEL) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "this %s model %s, so it cannot predict tokens; it can %s",
                config->family->model_type,
                config->family->encoder ? "is an encoder" : "has no lm_head",
                config->task == TASK_CLASSIFIER ? "classify, rerank or embed" : "embed");
}

pli_graph *pli_model_graph(pli_model *model) {
    if (model_check_owner(model, "pli_model_graph") != PLI_OK) return NULL;
    bool encodes = model->config.task != TASK_LANGUAGE_MODEL;
    if (encodes && held_error_raise(&model->sentence.unusable) != PLI_OK) return NULL;
    pli_graph *graph = pli_graph_new();
    if (graph && encodes) encoder_step_build_graph(graph, model, encoder_usual_head(model));
    if (graph && !encodes) step_build_graph(graph, model);
    return graph;
}

pli_status pli_model_prepare(pli_model *model) {
    TRY(model_check_owner(model, "pli_model_prepare"));
    if (model->config.task != TASK_LANGUAGE_MODEL)
        return encoder_step_prepare(model, encoder_usual_head(model));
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
    TRY(model_check_owner(model, function));
    if (!model->busy && !model->training) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%s: the model is %s", function,
                model->busy ? "generating or scoring" : "being trained");
}

void model_forget_program(pli_model *model) {
    model->layout_version++;
    pli_program_free(model->program);
    model->program = NULL;
    for (encoder_head head = 0; head < ENCODER_HEADS; head++) {
        pli_program_free(model->encoder_programs[head]);
        model->encoder_programs[head] = NULL;
    }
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

const pli_tokenizer *pli_model_tokenizer(const pli_model *model) {
    if (!model) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_model_tokenizer: the model is NULL");
        return NULL;
    }
    return held_error_raise(&model->no_tokenizer) == PLI_OK ? model->tokenizer : NULL;
}

static int64_t scratch_bytes(const pli_model *model) {
    int64_t bytes = pli_runner_scratch_bytes(model->runner);
    for (int i = 0; i < model->thread_runners.count; i++)
        bytes += pli_runner_scratch_bytes(model->thread_runners.items[i]);
    return bytes;
}

pli_status pli_model_get_info(const pli_model *model, pli_model_info *info) {
    TRY(model_check_owner(model, "pli_model_get_info"));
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
        .scratch_bytes = scratch_bytes(model),
        .adapter_parameters = weight_table_adapter_parameters(&model->weights),
    };
    return options_write(info, &ours, sizeof ours, "pli_model_info");
}
