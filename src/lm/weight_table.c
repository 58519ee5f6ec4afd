/* Listing a model's weights, and declaring them in graphs. */
#include "lm/weight_table.h"

#include "base/error.h"
#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static pli_value *state(pli_graph *graph, const char *name, pli_dtype dtype, int rank,
                        const int64_t shape[2]) {
    char type[64];
    snprintf(type, sizeof type, rank == 2 ? "%s[%" PRId64 ",%" PRId64 "]" : "%s[%" PRId64 "]",
             pli_dtype_name(dtype), shape[0], shape[1]);
    return pli_state(graph, name, type);
}

static model_weight *find(const weight_table *table, const weight_spec *spec) {
    return map_get(&table->by_name, spec->name, strlen(spec->name));
}

/* ---- The list comes from a graph that is thrown away, so that the model is defined once ---- */

static pli_value *list_weight(void *context, pli_graph *graph, const weight_spec *spec) {
    weight_table *table = context;
    if (!find(table, spec)) {
        model_weight *weight = ARENA_NEW(&table->memory, model_weight, 1);
        if (!weight || !VEC_PUSH(&table->memory, &table->weights, weight) ||
            !map_put(&table->by_name, &table->memory, spec->name, strlen(spec->name), weight)) {
            table->incomplete = true;
            return pli_graph_fail(graph, "%s", pli_last_error());
        }
        weight->spec = *spec;
    }
    return state(graph, spec->name, PLI_F32, spec->rank, spec->shape);
}

pli_status weight_table_init(weight_table *table, const model_config *config,
                             weight_request request) {
    *table = (weight_table){.config = config, .store = pli_store_new(), .request = request};
    pli_graph *graph = table->store ? pli_graph_new() : NULL;
    if (!graph) return pli_last_status();
    transformer net = {.graph = graph,
                       .config = config,
                       .weights = weight_table_source(table),
                       .kv = pli_kv_new(graph, PLI_KV_UNCACHED, NULL),
                       .arithmetic = PLI_COMPUTE_F32};
    net.weights.declare = list_weight;
    pli_value *ids = pli_input(graph, "ids", "i32[tokens]");
    transformer_logits(&net,
                       transformer_trunk(&net, ids, pli_kv_advance(net.kv, ids, 0, NULL), NULL));
    pli_status status = pli_graph_status(graph);
    pli_graph_free(graph);
    if (table->incomplete) return mem_fail(sizeof(model_weight));
    return status == PLI_OK ? transformer_store_constants(config, table->store) : status;
}

void weight_table_free(weight_table *table) {
    pli_store_free(table->store);
    arena_free(&table->memory);
    *table = (weight_table){0};
}

/* ---- Sizes ---- */

pli_dtype weight_table_dtype(const weight_table *table) {
    pli_tensor type = {0};
    pli_store_describe(table->store, table->weights.items[0]->spec.name, &type);
    return type.dtype;
}

int64_t weight_elements(const model_weight *weight) {
    return weight->spec.shape[0] * (weight->spec.rank == 2 ? weight->spec.shape[1] : 1);
}

int64_t weight_table_parameters(const weight_table *table) {
    int64_t count = 0;
    for (int i = 0; i < table->weights.count; i++)
        count += weight_elements(table->weights.items[i]);
    return count;
}

int64_t weight_table_adapter_parameters(const weight_table *table) {
    int64_t count = 0;
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        count += weight->lora.rank * (weight->spec.shape[0] + weight->spec.shape[1]);
    }
    return count;
}

lora_factor weight_lora_factor(const weight_table *table, const model_weight *weight, int which) {
    bool transposed = table->config->family->transposed_linear;
    int64_t out = weight->spec.shape[transposed], in = weight->spec.shape[!transposed];
    int64_t rank = weight->lora.rank;
    lora_factor factor = {.shape = {which == LORA_A ? rank : out, which == LORA_A ? in : rank}};
    snprintf(factor.name, sizeof factor.name, "base_model.model.%s.lora_%s.weight",
             weight->spec.module, which == LORA_A ? "A" : "B");
    return factor;
}

/* ---- In a graph ---- */

static pli_value *declare_stored(void *context, pli_graph *graph, const weight_spec *spec) {
    const weight_table *table = context;
    pli_tensor type;
    if (pli_store_describe(table->store, spec->name, &type) != PLI_OK)
        return pli_graph_fail(graph, "%s", pli_last_error());
    return state(graph, spec->name, type.dtype, spec->rank, spec->shape);
}

static bool is_quantized(void *context, const weight_spec *spec) {
    const weight_table *table = context;
    pli_weight_info info = {.size = sizeof info};
    pli_store_get_weight_info(table->store, spec->name, &info);
    return info.quantization != PLI_QUANTIZATION_NONE;
}

static pli_value *declare_factor(const weight_table *table, pli_graph *graph,
                                 const model_weight *weight, int which) {
    lora_factor factor = weight_lora_factor(table, weight, which);
    return pli_transpose(state(graph, factor.name, PLI_F32, 2, factor.shape), 0, 1);
}

static bool declare_lora(void *context, pli_graph *graph, const weight_spec *spec,
                         lora_values *lora) {
    const weight_table *table = context;
    const model_weight *weight = find(table, spec);
    if (!weight->lora.rank) return false;
    lora->a = declare_factor(table, graph, weight, LORA_A);
    lora->b = declare_factor(table, graph, weight, LORA_B);
    lora->scale = weight->lora.scale;
    return true;
}

weight_source weight_table_source(weight_table *table) {
    return (weight_source){.declare = declare_stored,
                           .is_quantized = is_quantized,
                           .declare_lora = declare_lora,
                           .context = table};
}
