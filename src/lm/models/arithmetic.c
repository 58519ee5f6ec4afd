/* From the option `compute`, the weights' formats and the machine to a model's arithmetic. */
#include "lm/models/arithmetic.h"

#include "lm/models/weight_formats.h"

#include <stdlib.h>
#include <string.h>

pli_status arithmetic_check(pli_compute compute) {
    if ((unsigned)compute < COMPUTES) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%d is not a pli_compute", (int)compute);
}

static bool is_on_gpu(const pli_model *model) {
    const pli_compile_options *compile = &model->compile;
    if (compile->device || compile->backend != PLI_BACKEND_NATIVE)
        return compile->device == PLI_DEVICE_CUDA;
    const char *setting = getenv("PLIANT_DEVICE");
    return setting && strcmp(setting, "cuda") == 0;
}

const char *arithmetic_isa(const pli_model *model) { return is_on_gpu(model) ? "cuda" : pli_isa(); }

static bool multiplies_only_bf16(const weight_table *table) {
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        pli_tensor type = {0};
        pli_store_describe(table->store, weight->spec.name, &type);
        if (type.dtype != PLI_BF16 &&
            (weight_is_layer_matrix(weight) || weight_is_head(table, weight)))
            return false;
    }
    return true;
}

pli_compute arithmetic_for(const pli_model *model, pli_compute compute) {
    if (compute != PLI_COMPUTE_AUTO) return compute;
    if (is_on_gpu(model)) return PLI_COMPUTE_F32;
    /* Attention is a large part of an encoder's work, and bf16 adds little to int8's error. */
    if (weight_formats_commonest(&model->weights))
        return model->config.family->encoder && pli_has_matrix_unit() ? PLI_COMPUTE_BF16
                                                                      : PLI_COMPUTE_AUTO;
    /* Without a matrix unit, rounding to bf16 would lose digits and gain no speed. */
    return pli_has_matrix_unit() && multiplies_only_bf16(&model->weights) ? PLI_COMPUTE_BF16
                                                                          : PLI_COMPUTE_F32;
}

pli_dtype arithmetic_kv_dtype(const pli_model *model, pli_compute compute) {
    if (model->kv.given) return model->kv.given;
    if (compute == PLI_COMPUTE_F32) return model->kv.for_f32;
    return arithmetic_for(model, compute) == PLI_COMPUTE_BF16 ? PLI_BF16 : model->kv.usual;
}

const char *arithmetic_name(pli_compute arithmetic) {
    static const char *const names[COMPUTES] = {
        [PLI_COMPUTE_AUTO] = "int8", [PLI_COMPUTE_F32] = "f32", [PLI_COMPUTE_BF16] = "bf16"};
    return names[arithmetic];
}

const char *arithmetic_of_layers(const pli_model *model, pli_compute arithmetic) {
    bool is_integer = arithmetic == PLI_COMPUTE_BF16 && !is_on_gpu(model) &&
                      weight_formats_commonest(&model->weights);
    return arithmetic_name(is_integer ? PLI_COMPUTE_AUTO : arithmetic);
}

pli_status arithmetic_apply(pli_model *model) {
    pli_dtype dtype = arithmetic_kv_dtype(model, model->weights.request.compute);
    if (dtype != model->cache_dtype) {
        pli_kv_cache *cache = pli_kv_cache_new(NULL);
        if (!cache) return pli_last_status();
        pli_kv_cache_free(model->cache);
        model->cache = cache;
        model->cache_dtype = dtype;
    }
    return weight_formats_apply_compute(&model->weights);
}
