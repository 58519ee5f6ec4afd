/* Matching a model's weights with the tensors of its files, and loading them. */
#include "lm/load/weights.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "lm/common/words.h"
#include "lm/load/stacks.h"
#include "lm/models/weight_formats.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char text[WEIGHT_NAME_BYTES];
} weight_name;

static weight_name weight_of(const char *module) {
    weight_name name;
    snprintf(name.text, sizeof name.text, "%s.weight", module);
    return name;
}

/* Files may have the family's prefix, lack it, or have that of a multimodal model. */
static file_tensor *find_under_any_prefix(const weight_loader *loader, const char *name) {
    const char *prefixes[] = {loader->modules->base, "", "model.language_model.",
                              "language_model.model.", "language_model."};
    file_tensor *tensor = NULL;
    for (int i = 0; !tensor && i < COUNT_OF(prefixes); i++) {
        char full[4 * WEIGHT_NAME_BYTES];
        snprintf(full, sizeof full, "%s%s", prefixes[i], name);
        tensor = weight_files_find(loader->source, full);
    }
    return tensor;
}

file_tensor *weights_find(const weight_loader *loader, const char *name) {
    /* transformers renames these as it loads, so files have either spelling. */
    static const char *const spellings[][2] = {{"LayerNorm.weight", "LayerNorm.gamma"},
                                               {"LayerNorm.bias", "LayerNorm.beta"},
                                               {".block_sparse_moe.", ".mlp."}};
    size_t prefix = strlen(loader->modules->base);
    if (strncmp(name, loader->modules->base, prefix) == 0) name += prefix;
    file_tensor *tensor = find_under_any_prefix(loader, name);
    for (int i = 0; !tensor && i < COUNT_OF(spellings); i++) {
        const char *found = strstr(name, spellings[i][0]);
        if (!found) continue;
        char other[3 * WEIGHT_NAME_BYTES];
        snprintf(other, sizeof other, "%.*s%s%s", (int)(found - name), name, spellings[i][1],
                 found + strlen(spellings[i][0]));
        tensor = find_under_any_prefix(loader, other);
    }
    return tensor;
}

static bool has_shape(const pli_tensor *tensor, int rank, const int64_t *shape) {
    return tensor->rank == rank && memcmp(tensor->shape, shape, (size_t)rank * sizeof *shape) == 0;
}

static bool hold_same_values(const weight_values *x, const weight_values *y) {
    const pli_tensor *a = &x->tensor, *b = &y->tensor;
    if (x->quantization != y->quantization || !has_shape(a, b->rank, b->shape)) return false;
    if (a->dtype == b->dtype)
        return x->bytes == y->bytes && (x->bytes == 0 || memcmp(a->data, b->data, x->bytes) == 0);
    if (x->quantization || !dtype_is_real(a->dtype) || !dtype_is_real(b->dtype)) return false;
    for (int64_t i = 0, count = pli_tensor_count(a); i < count; i++)
        if (scalar_load(a->data, a->dtype, i).real != scalar_load(b->data, b->dtype, i).real)
            return false;
    return true;
}

static pli_status compare(const weight_files *source, file_tensor *a, file_tensor *b, bool *equal) {
    weight_values x, y;
    TRY(weight_files_read(source, a, &x));
    TRY(weight_files_read(source, b, &y));
    *equal = hold_same_values(&x, &y);
    weight_files_evict(source, a);
    weight_files_evict(source, b);
    return PLI_OK;
}

pli_status weights_check_tying(const weight_loader *loader, model_config *config) {
    if (config->task != TASK_LANGUAGE_MODEL || !loader->modules->head) return PLI_OK;
    weight_name name = weight_of(loader->modules->token_embedding);
    file_tensor *embedding = weights_find(loader, name.text);
    file_tensor *head = weights_find(loader, weight_of(loader->modules->head).text);
    if (!config->tied && !head && config->may_lack_head) config->task = TASK_TRUNK;
    if (!config->tied || !head) return PLI_OK;
    if (!embedding) {
        weight_files *source = loader->source;
        bool put = map_put(&source->by_name, &source->memory, name.text, strlen(name.text), head);
        return put ? PLI_OK : PLI_ERROR_MEMORY;
    }
    return compare(loader->source, head, embedding, &config->tied);
}

pli_status weights_check_tensor(const char *path, const char *name, const pli_tensor *tensor,
                                const char *settings, int rank, const int64_t *shape) {
    if (!dtype_is_real(tensor->dtype))
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: %s is %s, and weights must be floating-point", path,
                    name, pli_dtype_name(tensor->dtype));
    if (has_shape(tensor, rank, shape)) return PLI_OK;
    text_buffer message = {0};
    tensor_print_type(&message, tensor->dtype, tensor->rank, tensor->shape);
    text_printf(&message, ", but %s the shape ", settings);
    tensor_print_type(&message, tensor->dtype, rank, shape);
    pli_fail(PLI_ERROR_FORMAT, "%s: %s is %s", path, name, text_string(&message));
    text_free(&message);
    return PLI_ERROR_FORMAT;
}

/* Checks the weight's tensor, and marks it as used. Gives the values' type. */
static pli_status claim(const weight_loader *loader, model_weight *weight, weight_values *values) {
    const weight_spec *spec = &weight->spec;
    file_tensor *tensor = weights_find(loader, spec->name);
    if (!tensor && spec->stacked) return stack_claim(loader, weight, values);
    if (!tensor)
        return FAIL(PLI_ERROR_FORMAT, "%s: the weights lack the tensor %s%s",
                    loader->source->folder, spec->name,
                    spec->role == WEIGHT_HEAD ? ", and config.json does not set tie_word_embeddings"
                                              : "");
    TRY(weight_files_describe(loader->source, tensor, values));
    tensor->weight = weight;
    TRY(weights_check_tensor(tensor->path, tensor->name, &values->tensor,
                             loader->source->gguf ? "the metadata implies" : "config.json implies",
                             spec->rank, spec->shape));
    if (values->quantization && spec->rank != 2)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: %s is %s, and only a matrix may be quantised",
                    tensor->path, tensor->name, pli_quantization_name(values->quantization));
    return PLI_OK;
}

/* What transformers used to save beside the weights, and the copy of a tied head. */
static bool is_redundant(const char *name) {
    static const char *const patterns[] = {"*.attn.bias", "*.attn.masked_bias",
                                           "*rotary_emb.inv_freq", "lm_head.weight",
                                           "*embeddings.position_ids"};
    return matches_any(name, patterns, COUNT_OF(patterns));
}

/* An encoder's pooler and pretraining heads, and the parts of a multimodal model that are not its
 * text model, are left out as a matter of course. */
static bool is_for_another_task(const model_config *config, const char *name) {
    static const char *const of_encoders[] = {"*pooler.*", "cls.*",  "lm_head.*",
                                              "vocab_*",   "head.*", "decoder.*"};
    return (config->family->encoder && matches_any(name, of_encoders, COUNT_OF(of_encoders))) ||
           (config->wrapper && multimodal_is_other_part(name));
}

/* Whether a tensor's name lies within that of a module whose weight the model uses. */
static bool is_in_used_module(const weight_loader *loader, const char *name) {
    weight_name head = weight_of(loader->modules->head ? loader->modules->head : "");
    for (const char *dot = name; (dot = strchr(dot + 1, '.')) && dot - name < WEIGHT_NAME_BYTES;) {
        char sibling[2 * WEIGHT_NAME_BYTES];
        snprintf(sibling, sizeof sibling, "%.*s.weight", (int)(dot - name), name);
        const file_tensor *tensor = weights_find(loader, sibling);
        if ((tensor && tensor->weight) || strcmp(sibling, head.text) == 0) return true;
    }
    return false;
}

/* Another head, or blocks that the configuration leaves out, are no part of the model. A bias, a
 * scale or a factor of a layer that runs is, and the layer would be wrong without it. */
static pli_status check_leftovers(const weight_loader *loader, const model_config *config) {
    const weight_files *source = loader->source;
    const file_tensor *tied_head =
        config->tied ? weights_find(loader, weight_of(loader->modules->head).text) : NULL;
    const char *first = NULL;
    int count = 0;
    for (int i = 0; i < source->tensors.count; i++) {
        const file_tensor *tensor = source->tensors.items[i];
        if (tensor->weight || is_redundant(tensor->name) || tensor == tied_head || !*tensor->name)
            continue;
        if (is_for_another_task(config, tensor->name)) continue;
        if (is_in_used_module(loader, tensor->name))
            return FAIL(PLI_ERROR_FORMAT,
                        "%s: config.json has no use for %s, and its layer would compute something "
                        "else without it",
                        tensor->path, tensor->name);
        if (count++ == 0) first = tensor->name;
    }
    if (first)
        pli_report(PLI_LOG_WARNING, "%s: config.json has no use for %d of the tensors, such as %s",
                   source->folder, count, first);
    return PLI_OK;
}

static int largest_first(const void *a, const void *b) {
    int64_t x = weight_elements(*(model_weight *const *)a);
    int64_t y = weight_elements(*(model_weight *const *)b);
    return (x < y) - (x > y);
}

static pli_status find_final_gain(const weight_loader *loader, weight_table *table) {
    if (table->config->task != TASK_LANGUAGE_MODEL || !loader->modules->final_norm) return PLI_OK;
    double offset = table->config->family->norm == NORM_RMS_FROM_ONE;
    weight_values gains;
    file_tensor *norm = weights_find(loader, weight_of(loader->modules->final_norm).text);
    TRY(weight_files_read(loader->source, norm, &gains));
    for (int64_t i = 0; i < gains.tensor.shape[0]; i++)
        table->final_gain =
            fmax(table->final_gain,
                 fabs(offset + scalar_load(gains.tensor.data, gains.tensor.dtype, i).real));
    table->final_gain *= table->config->logit_scale;
    return PLI_OK;
}

/* Copies a weight that has been claimed. */
static pli_status fill(const weight_loader *loader, weight_table *table, model_weight *weight) {
    file_tensor *tensor = weights_find(loader, weight->spec.name);
    if (!tensor) return stack_fill(loader, table, weight);
    weight_values values;
    TRY(weight_files_read(loader->source, tensor, &values));
    pli_status status = weight_formats_fill(table, weight, &values);
    if (status != PLI_OK) return FAIL(status, "%s: %s", tensor->path, pli_last_error());
    weight_files_evict(loader->source, tensor);
    return PLI_OK;
}

pli_status weights_load_one(const weight_loader *loader, weight_table *table,
                            model_weight *weight) {
    TRY(claim(loader, weight, &(weight_values){0}));
    return fill(loader, table, weight);
}

pli_status weights_load(const weight_loader *loader, weight_table *table) {
    double bytes = 0;
    size_t count = (size_t)table->weights.count;
    for (size_t i = 0; i < count; i++) {
        weight_values type;
        TRY(claim(loader, table->weights.items[i], &type));
        bytes += weight_formats_bytes(table, table->weights.items[i], &type);
    }
    TRY(check_leftovers(loader, table->config));
    TRY(weight_formats_check_fit(table, bytes));
    TRY(find_final_gain(loader, table));
    /* A tensor is in memory twice while it is copied, which matters least at the start. */
    model_weight **order =
        arena_copy(&loader->source->memory, table->weights.items, count * sizeof(model_weight *));
    if (!order) return PLI_ERROR_MEMORY;
    qsort(order, count, sizeof(model_weight *), largest_first);
    for (size_t i = 0; i < count; i++) TRY(fill(loader, table, order[i]));
    return PLI_OK;
}
