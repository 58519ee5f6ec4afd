/* The work and the bytes that a model needs, counted from its weights and its layers. */
#include "bench.h"

#include "lm/models/model.h"

#include <math.h>

/* For each number of its state, the delta rule decays it, reads it for the key, updates it, and
 * reads it for the query. */
enum { FLOPS_OF_A_STATE = 7 };

/* A snapshot is one more copy of a row's recurrent state. */
static double state_bytes_of(pli_model *model) {
    pli_graph *graph = pli_model_graph(model);
    pli_explanation *explanation = graph ? pli_explain(graph) : NULL;
    int64_t bytes[2];
    for (int i = 0; i < 2; i++) {
        pli_kv_sizes held = {.size = sizeof held, .rows = 1, .snapshots = i};
        must(explanation && !pli_kv_cache_bytes(explanation, &held, &bytes[i]));
    }
    pli_explanation_free(explanation);
    pli_graph_free(graph);
    return (double)(bytes[1] - bytes[0]);
}

static void count_layers(model_sizes *sizes, pli_model *model) {
    const model_config *config = &model->config;
    for (int i = 0; i < config->layer_count; i++) {
        const layer_config *layer = &config->layers[i];
        if (layer->is_recurrent) continue;
        if (layer->window) sizes->window = layer->window;
        ++*(layer->window ? &sizes->window_layers : &sizes->full_layers);
    }
    const layer_config *last = &config->layers[config->layer_count - 1];
    sizes->last_layer_keys = last->is_recurrent ? 0 : last->window ? last->window : INT_MAX;
    if (sizes->window_layers + sizes->full_layers < config->layer_count)
        sizes->state_bytes = state_bytes_of(model);
}

/* Every token needs what the last layer keeps for later ones: its keys and values, or all that goes
 * into its state. Only the tokens that need logits need the rest of that layer. */
static void count_weights(model_sizes *sizes, const pli_model *model) {
    const model_config *config = &model->config;
    const weight_table *table = &model->weights;
    int last = config->layer_count - 1;
    bool feeds_state = config->layers[last].is_recurrent;
    if (config->experts.count)
        sizes->active_share = (double)config->experts.active / config->experts.count;
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        const weight_spec *spec = &weight->spec;
        bool is_head = weight_is_head(table, weight);
        if (!is_head && (spec->layer < 0 || spec->rank < 2)) continue;
        pli_weight_info held = {.size = sizeof held};
        must(!pli_store_get_weight_info(table->store, spec->name, &held));
        *(spec->stacked ? &sizes->expert_bytes : &sizes->dense_bytes) += (double)held.bytes;
        sizes->quantized |= held.quantization != PLI_QUANTIZATION_NONE;
        double used = (double)weight_elements(weight) * (spec->stacked ? sizes->active_share : 1);
        sizes->used_weights += used;
        if (spec->layer == last && spec->role == WEIGHT_RESIDUAL) feeds_state = false;
        if (is_head || (spec->layer == last && !feeds_state)) sizes->logit_weights += used;
    }
    if (sizes->last_layer_keys) sizes->logit_weights -= 2.0 * config->width * sizes->kv_width;
}

model_sizes model_sizes_of(pli_model *model) {
    const model_config *config = &model->config;
    pli_model_info info = {.size = sizeof info};
    must(!pli_model_get_info(model, &info));
    model_sizes sizes = {.layers = config->layer_count,
                         .query_width = config->heads * config->head_size,
                         .kv_width = config->kv_heads * config->head_size,
                         .vocabulary = config->vocabulary,
                         .parameters = (double)info.parameters,
                         .weight_bytes = (double)info.weight_bytes,
                         .dtype = info.weights,
                         .kv_dtype = info.kv};
    count_layers(&sizes, model);
    count_weights(&sizes, model);
    return sizes;
}

/* The mean number of keys that these tokens see, if none sees more than `most`. */
static double keys_seen(depths at, int most) {
    double sum = 0;
    for (int depth = at.first; depth <= at.last; depth++) sum += fmin(depth, most);
    return sum / (at.last - at.first + 1);
}

static double keys_in_all_layers(const model_sizes *sizes, depths at) {
    return sizes->full_layers * keys_seen(at, INT_MAX) +
           sizes->window_layers * keys_seen(at, sizes->window);
}

double forward_flops(const model_sizes *sizes, depths at, double logits_share) {
    double for_a_key = 4.0 * sizes->query_width;
    double all = 2 * sizes->used_weights + for_a_key * keys_in_all_layers(sizes, at) +
                 FLOPS_OF_A_STATE * sizes->state_bytes / sizeof(float);
    double for_logits =
        2 * sizes->logit_weights + for_a_key * keys_seen(at, sizes->last_layer_keys);
    return all - (1 - logits_share) * for_logits;
}

double cache_bytes(const model_sizes *sizes, depths at) {
    double for_a_key = 2.0 * sizes->kv_width * (double)pli_dtype_size(sizes->kv_dtype);
    return for_a_key * keys_in_all_layers(sizes, at) + sizes->state_bytes;
}

/* Rows are taken to choose their experts independently and evenly. */
double weight_bytes_read(const model_sizes *sizes, int rows) {
    return sizes->dense_bytes + sizes->expert_bytes * (1 - pow(1 - sizes->active_share, rows));
}
