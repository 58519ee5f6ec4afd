/* Matching a model's weights with the tensors of a checkpoint, and loading them. */
#include "lm/weights.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"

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
static checkpoint_tensor *find(const weight_loader *loader, const char *name) {
    size_t prefix = strlen(loader->modules->base);
    if (strncmp(name, loader->modules->base, prefix) == 0) name += prefix;
    char full[2 * WEIGHT_NAME_BYTES];
    snprintf(full, sizeof full, "%s%s", loader->modules->base, name);
    checkpoint_tensor *tensor = checkpoint_find(loader->source, full);
    return tensor ? tensor : checkpoint_find(loader->source, name);
}

static bool has_shape(const pli_tensor *tensor, int rank, const int64_t *shape) {
    return tensor->rank == rank && memcmp(tensor->shape, shape, (size_t)rank * sizeof *shape) == 0;
}

static pli_status compare(const checkpoint_tensor *a, const checkpoint_tensor *b, bool *equal) {
    pli_tensor x, y;
    TRY(checkpoint_view(a, &x));
    TRY(checkpoint_view(b, &y));
    size_t bytes = (size_t)pli_tensor_count(&x) * pli_dtype_size(x.dtype);
    *equal = x.dtype == y.dtype && has_shape(&x, y.rank, y.shape) &&
             (bytes == 0 || memcmp(x.data, y.data, bytes) == 0);
    pli_tensor_file_evict(a->file, a->name);
    pli_tensor_file_evict(b->file, b->name);
    return PLI_OK;
}

pli_status weights_check_tying(const weight_loader *loader, model_config *config) {
    weight_name name = weight_of(loader->modules->token_embedding);
    checkpoint_tensor *embedding = find(loader, name.text);
    checkpoint_tensor *head = find(loader, weight_of(loader->modules->head).text);
    if (!config->tied || !head) return PLI_OK;
    if (!embedding) {
        checkpoint *source = loader->source;
        bool put = map_put(&source->by_name, &source->memory, name.text, strlen(name.text), head);
        return put ? PLI_OK : PLI_ERROR_MEMORY;
    }
    TRY(compare(head, embedding, &config->tied));
    if (!config->tied)
        pli_report(PLI_LOG_WARNING, "%s: tie_word_embeddings is ignored, since %s differs from %s",
                   loader->source->folder, head->name, embedding->name);
    return PLI_OK;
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

static pli_status claim(const weight_loader *loader, model_weight *weight) {
    const weight_spec *spec = &weight->spec;
    checkpoint_tensor *tensor = find(loader, spec->name);
    if (!tensor)
        return FAIL(PLI_ERROR_FORMAT, "%s: the weights lack the tensor %s%s",
                    loader->source->folder, spec->name,
                    spec->role == WEIGHT_HEAD ? ", and config.json does not set tie_word_embeddings"
                                              : "");
    pli_tensor view;
    TRY(checkpoint_view(tensor, &view));
    tensor->weight = weight;
    return weights_check_tensor(tensor->path, tensor->name, &view, "config.json implies",
                                spec->rank, spec->shape);
}

/* What transformers used to save beside the weights, and the copy of a tied head. */
static bool is_redundant(const char *name) {
    static const char *const patterns[] = {"*.attn.bias", "*.attn.masked_bias",
                                           "*rotary_emb.inv_freq", "lm_head.weight"};
    for (int i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    return false;
}

static void warn_of_leftovers(const checkpoint *source) {
    const char *first = NULL;
    int count = 0;
    for (int i = 0; i < source->tensors.count; i++) {
        const checkpoint_tensor *tensor = source->tensors.items[i];
        if (!tensor->weight && !is_redundant(tensor->name) && count++ == 0) first = tensor->name;
    }
    if (first)
        pli_report(PLI_LOG_WARNING, "%s: config.json has no use for %d of the tensors, such as %s",
                   source->folder, count, first);
}

static int64_t elements_to_load(const void *item) {
    const checkpoint_tensor *tensor = *(checkpoint_tensor *const *)item;
    return tensor->weight ? weight_elements(tensor->weight) : 0;
}

static int largest_first(const void *a, const void *b) {
    int64_t x = elements_to_load(a), y = elements_to_load(b);
    return (x < y) - (x > y);
}

static double real_at(const pli_tensor *x, int64_t index) {
    return scalar_load(x->data, x->dtype, index).real;
}

/* A large gain in the final norm magnifies the head's rounding. Noise of deviation s in the logits
 * costs about s * s / 2 of the perplexity, and the worst case puts the whole norm on that gain. */
static pli_status judge_head(const weight_loader *loader, weight_table *table) {
    enum { SAMPLES = 1 << 16 };
    const double most_loss = 0.01, step_per_deviation = 2.2 / 127; /* 2.2: the largest of 32 */
    model_weight *const *listed = table->weights.items;
    while (!weight_is_head(table, *listed)) listed++;
    const model_weight *head = *listed;
    char norm[WEIGHT_NAME_BYTES];
    snprintf(norm, sizeof norm, "%s.weight", loader->modules->final_norm);
    pli_tensor gains, values;
    TRY(checkpoint_view(find(loader, norm), &gains));
    TRY(checkpoint_view(find(loader, head->spec.name), &values));
    double gain = 0, squares = 0;
    for (int64_t i = 0; i < gains.shape[0]; i++) gain = fmax(gain, fabs(real_at(&gains, i)));
    for (int i = 0; i < SAMPLES; i++)
        squares += pow(real_at(&values, (int64_t)((uint64_t)random_bits(0, i) %
                                                  (uint64_t)weight_elements(head))),
                       2);
    double rounding_variance = squares / SAMPLES * step_per_deviation * step_per_deviation / 12;
    table->fine_head = gain * gain * (double)gains.shape[0] * rounding_variance / 2 > most_loss;
    return PLI_OK;
}

static pli_dtype dtype_for(const weight_loader *loader, const pli_tensor *saved) {
    return loader->wanted ? loader->wanted : dtype_is_half(saved->dtype) ? saved->dtype : PLI_F32;
}

pli_status weights_load(const weight_loader *loader, weight_table *table) {
    checkpoint *source = loader->source;
    for (int i = 0; i < table->weights.count; i++) TRY(claim(loader, table->weights.items[i]));
    warn_of_leftovers(source);
    if (table->int8) TRY(judge_head(loader, table));
    /* A tensor is in memory twice while it is copied, which matters least at the start. */
    qsort(source->tensors.items, (size_t)source->tensors.count, sizeof(checkpoint_tensor *),
          largest_first);
    pli_tensor view;
    TRY(checkpoint_view(source->tensors.items[0], &view));
    TRY(weight_table_admit(table, dtype_for(loader, &view)));
    for (int i = 0; i < source->tensors.count; i++) {
        const checkpoint_tensor *tensor = source->tensors.items[i];
        if (!tensor->weight) continue;
        TRY(checkpoint_view(tensor, &view));
        TRY(weight_table_fill(table, tensor->weight, &view, dtype_for(loader, &view)));
        pli_tensor_file_evict(tensor->file, tensor->name);
    }
    return PLI_OK;
}
