/* Which weights are rounded to what, and storing them so. docs/reference/precision.md gives the
 * rules. */
#include "lm/models/weight_formats.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"

#include <math.h>

enum { FINGERPRINT_SAMPLES = 1024 };

/* The format of the few matrices whose rounding costs most. The head's error goes straight into the
 * logits. */
#define FINE_FORMAT PLI_QUANTIZATION_INT8

typedef struct {
    pli_quantization quantization;
    pli_dtype dtype; /* if there is none */
} weight_format;

static pli_quantization_info info_of(pli_quantization quantization) {
    pli_quantization_info info = {.size = sizeof info};
    pli_quantization_get_info(quantization, &info);
    return info;
}

pli_status weight_formats_check(pli_quantization quantization) {
    if (!quantization) return PLI_OK;
    const char *name = pli_quantization_name(quantization);
    if (!name) return FAIL(PLI_ERROR_ARGUMENT, "%d is not a pli_quantization", (int)quantization);
    if (info_of(quantization).gguf_type < 0) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "Pliant reads %s from GGUF files, but cannot round to it",
                name);
}

/* ---- Choosing ---- */

/* A large gain in the final norm magnifies the head's rounding. Noise of deviation s in the logits
 * costs about s * s / 2 of the perplexity, and the worst case puts the whole norm on that gain. */
static bool is_too_sensitive(const weight_table *table, const pli_tensor *head) {
    enum { SAMPLES = 1 << 16 };
    const double most_loss = 0.01, step_per_deviation = 2.2 / 127; /* 2.2: the largest of 32 */
    uint64_t count = (uint64_t)pli_tensor_count(head);
    double squares = 0, gain = table->final_gain;
    for (int i = 0; gain > 0 && i < SAMPLES; i++) {
        int64_t index = (int64_t)((uint64_t)random_bits(0, i) % count);
        squares += pow(scalar_load(head->data, head->dtype, index).real, 2);
    }
    double rounding_variance = squares / SAMPLES * step_per_deviation * step_per_deviation / 12;
    return gain * gain * table->config->width * rounding_variance / 2 > most_loss;
}

static weight_format choose(const weight_table *table, const model_weight *weight,
                            const weight_values *values) {
    const weight_request *request = &table->request;
    pli_quantization asked = request->quantization;
    pli_dtype saved = values->tensor.dtype;
    pli_dtype dtype = request->dtype ? request->dtype : dtype_is_half(saved) ? saved : PLI_F32;
    /* With grouped-query attention the value projection is small, and its error reaches several
     * heads. */
    if (asked && weight->spec.role == WEIGHT_VALUES &&
        table->config->kv_heads < table->config->heads)
        return (weight_format){.quantization = FINE_FORMAT};
    if (asked && weight_is_layer_matrix(weight)) return (weight_format){.quantization = asked};
    /* Rounding an embedding or a head a second time would lose more, and save little. */
    if (values->quantization && (asked || !request->dtype))
        return (weight_format){.quantization = values->quantization};
    if (asked && weight_is_head(table, weight))
        return values->tensor.data && is_too_sensitive(table, &values->tensor)
                   ? (weight_format){.dtype = dtype_is_half(dtype) ? dtype : PLI_F16}
                   : (weight_format){.quantization = FINE_FORMAT};
    /* Only looking up reads this embedding, so rounding it gains memory and no speed. */
    if (asked && weight->spec.role == WEIGHT_TOKENS &&
        info_of(asked).bits < info_of(FINE_FORMAT).bits)
        return (weight_format){.quantization = asked};
    return (weight_format){.dtype = dtype};
}

double weight_formats_bytes(const weight_table *table, const model_weight *weight,
                            const weight_values *values) {
    weight_values type = *values;
    type.tensor.data = NULL;
    weight_format format = choose(table, weight, &type);
    return (double)weight_elements(weight) * (format.quantization
                                                  ? info_of(format.quantization).bits / 8
                                                  : (double)pli_dtype_size(format.dtype));
}

pli_status weight_formats_check_fit(const weight_table *table, double bytes) {
    size_t wanted = (size_t)fmin(bytes, 0x1p63);
    if (mem_fits(wanted)) return PLI_OK;
    mem_fail(wanted);
    return FAIL(PLI_ERROR_MEMORY, "the weights do not fit%s: %s",
                table->request.quantization ? "" : " (quantised ones are smaller)",
                pli_last_error());
}

/* ---- Storing ---- */

static pli_weight_options options_for(const weight_table *table, const model_weight *weight,
                                      pli_quantization quantization) {
    return (pli_weight_options){
        .size = sizeof(pli_weight_options),
        .quantization = quantization,
        .output_axis = weight_is_layer_matrix(weight) && table->config->family->transposed_linear,
        .compute = table->request.compute == PLI_COMPUTE_F32 ? PLI_COMPUTE_F32 : PLI_COMPUTE_AUTO,
        .threads = table->request.threads};
}

static pli_status store_floats(weight_table *table, const model_weight *weight,
                               const pli_tensor *floats, weight_format format) {
    if (!format.quantization)
        return pli_store_set(table->store, weight->spec.name, floats, format.dtype);
    pli_weight_options options = options_for(table, weight, format.quantization);
    return pli_store_quantize(table->store, weight->spec.name, floats, &options);
}

static pli_status store_quantized(weight_table *table, const model_weight *weight,
                                  const weight_values *values) {
    pli_weight_options options = options_for(table, weight, values->quantization);
    return (values->packed ? pli_store_set_packed : pli_store_set_blocks)(
        table->store, weight->spec.name, weight->spec.shape, values->tensor.data, values->bytes,
        &options);
}

static int64_t fingerprint_of(const weight_values *values) {
    const pli_tensor *tensor = &values->tensor;
    pli_dtype dtype = values->quantization ? PLI_I32 : tensor->dtype;
    int64_t count = (int64_t)(values->bytes / pli_dtype_size(dtype)), fingerprint = 0;
    for (int64_t i = 0; i < count; i += count / FINGERPRINT_SAMPLES + 1)
        fingerprint = random_bits(fingerprint, scalar_load(tensor->data, dtype, i).integer);
    return fingerprint;
}

pli_status weight_formats_fill(weight_table *table, model_weight *weight,
                               const weight_values *values) {
    weight_format format = choose(table, weight, values);
    weight->fingerprint = fingerprint_of(values);
    if (!values->quantization) return store_floats(table, weight, &values->tensor, format);
    table->came_quantized = true;
    TRY(store_quantized(table, weight, values));
    if (format.quantization == values->quantization) return PLI_OK;
    pli_tensor decoded;
    TRY(pli_store_get(table->store, weight->spec.name, &decoded));
    pli_status status = store_floats(table, weight, &decoded, format);
    pli_tensor_free(&decoded);
    return status;
}

/* ---- What is stored ---- */

pli_weight_info weight_formats_of(const weight_table *table, const weight_spec *weight) {
    pli_weight_info info = {.size = sizeof info};
    pli_store_get_weight_info(table->store, weight->name, &info);
    return info;
}

static int64_t elements_in(const weight_table *table, pli_quantization quantization) {
    int64_t count = 0;
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        if (weight_formats_of(table, &weight->spec).quantization == quantization)
            count += weight_is_layer_matrix(weight) ? weight_elements(weight) : 1;
    }
    return count;
}

pli_quantization weight_formats_commonest(const weight_table *table) {
    pli_quantization commonest = PLI_QUANTIZATION_NONE;
    int64_t most = 0;
    for (pli_quantization each = 1; pli_quantization_name(each); each++) {
        int64_t count = elements_in(table, each);
        if (count > most) commonest = each, most = count;
    }
    return commonest;
}

bool weight_formats_have_gguf(const weight_table *table) {
    for (pli_quantization each = 1; pli_quantization_name(each); each++)
        if (info_of(each).gguf_type >= 0 && elements_in(table, each)) return true;
    return false;
}

pli_status weight_formats_apply_compute(weight_table *table) {
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        pli_weight_info info = weight_formats_of(table, &weight->spec);
        if (!info.quantization ||
            info.compute == options_for(table, weight, info.quantization).compute)
            continue;
        weight_values values = {.tensor.data = mem_alloc((size_t)info.bytes),
                                .bytes = (size_t)info.bytes,
                                .quantization = info.quantization,
                                .packed = true};
        if (!values.tensor.data) return PLI_ERROR_MEMORY;
        pli_status status =
            pli_store_get_packed(table->store, weight->spec.name, values.tensor.data, values.bytes);
        if (status == PLI_OK) status = store_quantized(table, weight, &values);
        mem_free(values.tensor.data);
        TRY(status);
    }
    return PLI_OK;
}
