/* Matching the weights of a graph with the tensors of a checkpoint, and loading them. */
#include "lm/weights.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/tensor.h"

#include <fnmatch.h>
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

static checkpoint_tensor *find(const weight_loader *loader, const char *name) {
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

pli_status weights_check_tying(weight_loader *loader, model_config *config) {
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

static pli_dtype dtype_to_load(const weight_loader *loader, pli_dtype stored) {
    if (loader->wanted) return loader->wanted;
    return dtype_is_half(stored) ? stored : PLI_F32;
}

pli_dtype weights_main_dtype(const weight_loader *loader) {
    const checkpoint_tensor *embedding =
        find(loader, weight_of(loader->modules->token_embedding).text);
    pli_tensor view;
    bool found = embedding && checkpoint_view(embedding, &view) == PLI_OK;
    return dtype_to_load(loader, found ? view.dtype : PLI_F32);
}

static pli_status refuse_shape(const checkpoint_tensor *tensor, const pli_tensor *view, int rank,
                               const int64_t *shape) {
    text_buffer message = {0};
    tensor_print_type(&message, view->dtype, view->rank, view->shape);
    text_add(&message, ", but config.json implies the shape ");
    tensor_print_type(&message, view->dtype, rank, shape);
    pli_fail(PLI_ERROR_FORMAT, "%s: %s is %s", tensor->path, tensor->name, text_string(&message));
    text_free(&message);
    return PLI_ERROR_FORMAT;
}

static pli_status claim(weight_loader *loader, checkpoint_tensor *tensor, int rank,
                        const int64_t *shape) {
    pli_tensor view;
    TRY(checkpoint_view(tensor, &view));
    if (!has_shape(&view, rank, shape)) return refuse_shape(tensor, &view, rank, shape);
    if (!dtype_is_real(view.dtype))
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: %s is %s, and weights must be floating-point",
                    tensor->path, tensor->name, pli_dtype_name(view.dtype));
    if (tensor->load_as) return PLI_OK;
    tensor->load_as = dtype_to_load(loader, view.dtype);
    tensor->count = pli_tensor_count(&view);
    loader->parameters += tensor->count;
    return PLI_OK;
}

static pli_status refuse_missing(const weight_loader *loader, const char *name) {
    const family_modules *modules = loader->modules;
    bool is_head = strncmp(name, modules->head, strlen(modules->head)) == 0;
    return FAIL(PLI_ERROR_FORMAT, "%s: the weights lack the tensor %s%s%s", loader->source->folder,
                is_head ? "" : modules->base, name,
                is_head ? ", and config.json does not set tie_word_embeddings" : "");
}

static pli_value *declare(void *context, pli_graph *graph, const char *name, int rank,
                          const int64_t *shape) {
    weight_loader *loader = context;
    if (loader->error.status != PLI_OK) return NULL;
    checkpoint_tensor *tensor = find(loader, name);
    pli_status status = tensor ? claim(loader, tensor, rank, shape) : refuse_missing(loader, name);
    if (status != PLI_OK) {
        held_error_keep(&loader->error, status);
        return pli_graph_fail(graph, "%s", loader->error.message);
    }
    text_buffer type = {0};
    tensor_print_type(&type, tensor->load_as, rank, shape);
    pli_value *state = type.failed ? pli_graph_fail(graph, "%s", pli_last_error())
                                   : pli_state(graph, tensor->name, text_string(&type));
    text_free(&type);
    return state;
}

weight_source weights_source(weight_loader *loader) {
    return (weight_source){.declare = declare, .context = loader};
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
        if (!tensor->load_as && !is_redundant(tensor->name) && count++ == 0) first = tensor->name;
    }
    if (first)
        pli_report(PLI_LOG_WARNING, "%s: config.json has no use for %d of the tensors, such as %s",
                   source->folder, count, first);
}

static int largest_first(const void *a, const void *b) {
    int64_t x = (*(checkpoint_tensor *const *)a)->count,
            y = (*(checkpoint_tensor *const *)b)->count;
    return (x < y) - (x > y);
}

pli_status weights_load(const weight_loader *loader, pli_store *store) {
    checkpoint *source = loader->source;
    warn_of_leftovers(source);
    /* A tensor is in memory twice while it is copied, which matters least at the start. */
    qsort(source->tensors.items, (size_t)source->tensors.count, sizeof(checkpoint_tensor *),
          largest_first);
    for (int i = 0; i < source->tensors.count; i++) {
        const checkpoint_tensor *tensor = source->tensors.items[i];
        if (!tensor->load_as) continue;
        pli_tensor view;
        TRY(checkpoint_view(tensor, &view));
        TRY(pli_store_set(store, tensor->name, &view, tensor->load_as));
        pli_tensor_file_evict(tensor->file, tensor->name);
    }
    return PLI_OK;
}
