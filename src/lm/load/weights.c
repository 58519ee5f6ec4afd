/* Matching a model's weights with the tensors of its files, and loading them. */
#include "lm/load/weights.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "lm/models/weight_formats.h"

#include <fnmatch.h>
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

/* Files may have the family's prefix or lack it, and so may `name`. */
static file_tensor *find(const weight_loader *loader, const char *name) {
    size_t prefix = strlen(loader->modules->base);
    if (strncmp(name, loader->modules->base, prefix) == 0) name += prefix;
    char full[2 * WEIGHT_NAME_BYTES];
    snprintf(full, sizeof full, "%s%s", loader->modules->base, name);
    file_tensor *tensor = weight_files_find(loader->source, full);
    return tensor ? tensor : weight_files_find(loader->source, name);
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
    if (config->task != TASK_LANGUAGE_MODEL) return PLI_OK;
    weight_name name = weight_of(loader->modules->token_embedding);
    file_tensor *embedding = find(loader, name.text);
    file_tensor *head = find(loader, weight_of(loader->modules->head).text);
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

/* Adds the memory that the weight will take to *bytes. */
static pli_status claim(const weight_loader *loader, const weight_table *table,
                        model_weight *weight, double *bytes) {
    const weight_spec *spec = &weight->spec;
    file_tensor *tensor = find(loader, spec->name);
    if (!tensor)
        return FAIL(PLI_ERROR_FORMAT, "%s: the weights lack the tensor %s%s",
                    loader->source->folder, spec->name,
                    spec->role == WEIGHT_HEAD ? ", and config.json does not set tie_word_embeddings"
                                              : "");
    weight_values values;
    TRY(weight_files_describe(loader->source, tensor, &values));
    tensor->weight = weight;
    TRY(weights_check_tensor(tensor->path, tensor->name, &values.tensor,
                             loader->source->gguf ? "the metadata implies" : "config.json implies",
                             spec->rank, spec->shape));
    if (values.quantization && spec->rank != 2)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: %s is %s, and only a matrix may be quantised",
                    tensor->path, tensor->name, pli_quantization_name(values.quantization));
    *bytes += weight_formats_bytes(table, weight, &values);
    return PLI_OK;
}

/* What transformers used to save beside the weights, and the copy of a tied head. */
static bool is_redundant(const char *name) {
    static const char *const patterns[] = {"*.attn.bias", "*.attn.masked_bias",
                                           "*rotary_emb.inv_freq", "lm_head.weight"};
    for (int i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    return false;
}

/* Whether a tensor's name lies within that of a module whose weight the model uses. */
static bool is_in_used_module(const weight_loader *loader, const char *name) {
    weight_name head = weight_of(loader->modules->head ? loader->modules->head : "");
    for (const char *dot = name; (dot = strchr(dot + 1, '.')) && dot - name < WEIGHT_NAME_BYTES;) {
        char sibling[2 * WEIGHT_NAME_BYTES];
        snprintf(sibling, sizeof sibling, "%.*s.weight", (int)(dot - name), name);
        const file_tensor *tensor = find(loader, sibling);
        if ((tensor && tensor->weight) || strcmp(sibling, head.text) == 0) return true;
    }
    return false;
}

/* Another head, or blocks that the configuration leaves out, are no part of the model. A bias, a
 * scale or a factor of a layer that runs is, and the layer would be wrong without it. */
static pli_status check_leftovers(const weight_loader *loader) {
    const weight_files *source = loader->source;
    const char *first = NULL;
    int count = 0;
    for (int i = 0; i < source->tensors.count; i++) {
        const file_tensor *tensor = source->tensors.items[i];
        if (tensor->weight || is_redundant(tensor->name) || !*tensor->name) continue;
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

static int64_t elements_to_load(const void *item) {
    const file_tensor *tensor = *(file_tensor *const *)item;
    return tensor->weight ? weight_elements(tensor->weight) : 0;
}

static int largest_first(const void *a, const void *b) {
    int64_t x = elements_to_load(a), y = elements_to_load(b);
    return (x < y) - (x > y);
}

static pli_status find_final_gain(const weight_loader *loader, weight_table *table) {
    if (table->config->task != TASK_LANGUAGE_MODEL) return PLI_OK;
    double offset = table->config->family->norm == NORM_RMS_FROM_ONE;
    weight_values gains;
    file_tensor *norm = find(loader, weight_of(loader->modules->final_norm).text);
    TRY(weight_files_read(loader->source, norm, &gains));
    for (int64_t i = 0; i < gains.tensor.shape[0]; i++)
        table->final_gain =
            fmax(table->final_gain,
                 fabs(offset + scalar_load(gains.tensor.data, gains.tensor.dtype, i).real));
    table->final_gain *= table->config->logit_scale;
    return PLI_OK;
}

pli_status weights_load(const weight_loader *loader, weight_table *table) {
    weight_files *source = loader->source;
    double bytes = 0;
    for (int i = 0; i < table->weights.count; i++)
        TRY(claim(loader, table, table->weights.items[i], &bytes));
    TRY(check_leftovers(loader));
    TRY(weight_formats_check_fit(table, bytes));
    TRY(find_final_gain(loader, table));
    /* A tensor is in memory twice while it is copied, which matters least at the start. */
    qsort(source->tensors.items, (size_t)source->tensors.count, sizeof(file_tensor *),
          largest_first);
    for (int i = 0; i < source->tensors.count; i++) {
        file_tensor *tensor = source->tensors.items[i];
        if (!tensor->weight) continue;
        weight_values values;
        TRY(weight_files_read(source, tensor, &values));
        pli_status status = weight_formats_fill(table, tensor->weight, &values);
        if (status != PLI_OK) return FAIL(status, "%s: %s", tensor->path, pli_last_error());
        weight_files_evict(source, tensor);
    }
    return PLI_OK;
}
