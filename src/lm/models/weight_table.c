/* Listing a model's weights, and declaring them in graphs. */
#include "lm/models/weight_table.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/network/heads.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static pli_value *state(pli_graph *graph, const char *name, pli_dtype dtype, int rank,
                        const int64_t *shape) {
    char type[128];
    int length = snprintf(type, sizeof type, "%s[", pli_dtype_name(dtype));
    for (int axis = 0; axis < rank; axis++)
        length += snprintf(type + length, sizeof type - (size_t)length, "%s%" PRId64,
                           axis ? "," : "", shape[axis]);
    snprintf(type + length, sizeof type - (size_t)length, "]");
    return pli_state(graph, name, type);
}

static model_weight *find(const weight_table *table, const weight_spec *spec) {
    return map_get(&table->by_name, spec->name, strlen(spec->name));
}

/* ---- The list comes from a graph that is thrown away, so that the model is defined once ---- */

static bool is_tied_head(const weight_table *table, const weight_spec *spec) {
    return spec->role == WEIGHT_HEAD && table->config->tied;
}

static bool add_weight(weight_table *table, const weight_spec *spec) {
    model_weight *weight = ARENA_NEW(&table->memory, model_weight, 1);
    if (!weight) return false;
    weight->spec = *spec;
    memcpy(weight->first_module, spec->module, sizeof spec->module);
    if (spec->role == WEIGHT_HEAD) table->head = weight;
    return VEC_PUSH(&table->memory, &table->uses, weight) &&
           (is_tied_head(table, spec) || VEC_PUSH(&table->memory, &table->weights, weight)) &&
           map_put(&table->by_name, &table->memory, spec->name, strlen(spec->name), weight);
}

static pli_value *list_weight(void *context, pli_graph *graph, const weight_spec *spec) {
    weight_table *table = context;
    const model_weight *known = find(table, spec);
    if (known && memcmp(known->spec.shape, spec->shape, sizeof spec->shape) != 0)
        return pli_graph_fail(graph, "the weight %s is read with two shapes", spec->name);
    if (!known && !add_weight(table, spec)) {
        table->incomplete = true;
        return pli_graph_fail(graph, "%s", pli_last_error());
    }
    return state(graph, spec->name, PLI_F32, spec->rank, spec->shape);
}

static bool has_no_lora(void *context, pli_graph *graph, const weight_spec *spec,
                        lora_values *lora) {
    (void)context, (void)graph, (void)spec, (void)lora;
    return false;
}

pli_status weight_table_extend(weight_table *table, network_builder *build, const void *context) {
    pli_graph *graph = pli_graph_new();
    if (!graph) return pli_last_status();
    network net = {.graph = graph,
                   .config = table->config,
                   .weights = weight_table_source(table),
                   .arithmetic = PLI_COMPUTE_F32};
    net.weights.declare = list_weight;
    net.weights.declare_lora = has_no_lora;
    pli_symbol(graph, "offsets", 1, INT64_MAX, 1);
    pli_value *ids = pli_input(graph, "ids", "i64[tokens]");
    network_start(&net, PLI_KV_UNCACHED, ids, pli_input(graph, "offsets", "i64[offsets]"));
    build(&net, context);
    pli_status status = pli_graph_status(graph);
    pli_graph_free(graph);
    return table->incomplete ? mem_fail(sizeof(model_weight)) : status;
}

static void build_task(const network *net, const void *context) {
    (void)context;
    switch (net->config->task) {
    case TASK_LANGUAGE_MODEL: head_logits(net, trunk_layers(net, NULL)); break;
    case TASK_TRUNK: trunk_hidden_states(net, NULL); break;
    case TASK_CLASSIFIER: head_classify(net); break;
    }
}

pli_status weight_table_init(weight_table *table, const model_config *config,
                             weight_request request) {
    *table = (weight_table){.config = config, .store = pli_store_new(), .request = request};
    table->head = table->store ? ARENA_NEW(&table->memory, model_weight, 1) : NULL;
    if (!table->head) return PLI_ERROR_MEMORY;
    table->head->spec.role = WEIGHT_HEAD;
    TRY(weight_table_extend(table, build_task, NULL));
    return trunk_store_constants(config, table->store);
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

static int64_t elements_of(int rank, const int64_t *shape) {
    return pli_tensor_count(&(pli_tensor){.rank = rank, .shape = shape});
}

int64_t weight_elements(const model_weight *weight) {
    return elements_of(weight->spec.rank, weight->spec.shape);
}

int64_t weight_table_parameters(const weight_table *table) {
    int64_t count = 0;
    for (int i = 0; i < table->weights.count; i++)
        count += weight_elements(table->weights.items[i]);
    return count;
}

int64_t weight_table_adapter_parameters(const weight_table *table) {
    int64_t count = 0;
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(table, &place, &tensor);)
        if (!tensor.shared && (tensor.part != ADAPTER_COPY || tensor.weight->copy == COPY_TRAINED))
            count += elements_of(tensor.rank, tensor.shape);
    return count;
}

/* ---- An adapter's tensors ---- */

static const char *ending_of(const weight_spec *spec) {
    const char *dot = strrchr(spec->name, '.');
    return dot ? dot : spec->name + strlen(spec->name);
}

const model_weight *weight_table_main(const weight_table *table, const model_weight *weight) {
    weight_spec spec;
    snprintf(spec.name, sizeof spec.name, "%.*s.weight",
             (int)(ending_of(&weight->spec) - weight->spec.name), weight->spec.name);
    const model_weight *found = find(table, &spec);
    return found ? found : weight;
}

static tensor_name key_of(const weight_table *table, const model_weight *weight, const char *module,
                          adapter_part part) {
    const weight_spec *spec = &weight->spec;
    const char *inner = "", *end = ending_of(spec);
    if (part == ADAPTER_COPY)
        inner = weight_table_main(table, weight)->lora.rank ? ".base_layer" : "";
    else if (weight_is_looked_up(weight))
        end = part == LORA_A ? ".lora_embedding_A" : ".lora_embedding_B";
    else
        inner = part == LORA_A ? ".lora_A" : ".lora_B";
    tensor_name key;
    snprintf(key.text, sizeof key.text, "base_model.model.%s%s%.24s", module, inner, end);
    return key;
}

adapter_tensor weight_adapter_tensor(const weight_table *table, model_weight *weight,
                                     adapter_part part) {
    const weight_spec *spec = &weight->spec;
    adapter_tensor tensor = {weight, part, key_of(table, weight, spec->module, part), spec->rank,
                             .shape = {spec->shape[0], spec->shape[1], spec->shape[2]}};
    /* The adapter may have resized the vocabulary, while the spec stays that of the base. */
    if (spec->role == WEIGHT_TOKENS || spec->role == WEIGHT_HEAD)
        tensor.shape[0] = table->config->vocabulary;
    if (part != ADAPTER_COPY) {
        bool transposed = weight_is_transposed(table, weight);
        int64_t out = tensor.shape[transposed], in = tensor.shape[!transposed];
        tensor.shape[0] = part == LORA_A ? weight->lora.rank : out;
        tensor.shape[1] = part == LORA_A ? in : weight->lora.rank;
    }
    const peft_settings *peft = &table->peft;
    tensor.shared = spec->role == WEIGHT_HEAD &&
                    (part == ADAPTER_COPY ? peft->head_shares_copy : peft->head_shares_factors);
    adapter_part mirror = part == LORA_A ? LORA_B : part == LORA_B ? LORA_A : part;
    const model_weight *owner = tensor.shared ? weight_table_embedding(table) : weight;
    tensor.stored = key_of(table, owner, owner->first_module, tensor.shared ? mirror : part);
    return tensor;
}

bool weight_table_next_adapter_tensor(const weight_table *table, int *place,
                                      adapter_tensor *tensor) {
    while (*place < table->uses.count * ADAPTER_PARTS) {
        model_weight *weight = table->uses.items[*place / ADAPTER_PARTS];
        adapter_part part = (adapter_part)((*place)++ % ADAPTER_PARTS);
        if (part == ADAPTER_COPY ? weight->copy == COPY_NONE : weight->lora.rank == 0) continue;
        *tensor = weight_adapter_tensor(table, weight, part);
        return true;
    }
    return false;
}

tensor_name weight_part_name(const weight_spec *stack, int expert) {
    tensor_name name;
    snprintf(name.text, sizeof name.text, "%.*s%d.%s", stack->number_at, stack->name, expert,
             stack->name + stack->number_at);
    return name;
}

const char *weight_base_name(const weight_table *table, const model_weight *weight) {
    return (is_tied_head(table, &weight->spec) ? weight_table_embedding(table) : weight)->spec.name;
}

tensor_name weight_current_name(const weight_table *table, model_weight *weight) {
    if (weight->copy) return weight_adapter_tensor(table, weight, ADAPTER_COPY).stored;
    tensor_name name;
    snprintf(name.text, sizeof name.text, "%s", weight_base_name(table, weight));
    return name;
}

/* ---- In a graph ---- */

static pli_value *declare_named(const weight_table *table, pli_graph *graph, const char *name,
                                const weight_spec *spec) {
    pli_tensor type;
    if (!name) return pli_graph_fail(graph, "the model had no weight %s at first", spec->name);
    if (pli_store_describe(table->store, name, &type) != PLI_OK)
        return pli_graph_fail(graph, "%s", pli_last_error());
    return state(graph, name, type.dtype, spec->rank, spec->shape);
}

static pli_value *declare_stored(void *context, pli_graph *graph, const weight_spec *spec) {
    model_weight *weight = find(context, spec);
    if (!weight) return declare_named(context, graph, NULL, spec);
    return declare_named(context, graph, weight_current_name(context, weight).text, spec);
}

static pli_value *declare_base(void *context, pli_graph *graph, const weight_spec *spec) {
    const model_weight *weight = find(context, spec);
    return declare_named(context, graph, weight ? weight_base_name(context, weight) : NULL, spec);
}

static bool is_stored_quantized(const weight_table *table, const char *name) {
    pli_weight_info info = {.size = sizeof info};
    pli_store_get_weight_info(table->store, name, &info);
    return info.quantization != PLI_QUANTIZATION_NONE;
}

static bool is_quantized(void *context, const weight_spec *spec) {
    model_weight *weight = find(context, spec);
    return weight && is_stored_quantized(context, weight_current_name(context, weight).text);
}

static bool is_base_quantized(void *context, const weight_spec *spec) {
    const model_weight *weight = find(context, spec);
    return weight && is_stored_quantized(context, weight_base_name(context, weight));
}

/* The transpose of a factor, which is how it multiplies. */
static pli_value *declare_factor(const weight_table *table, pli_graph *graph, model_weight *weight,
                                 adapter_part part) {
    adapter_tensor factor = weight_adapter_tensor(table, weight, part);
    if (factor.shared)
        return state(graph, factor.stored.text, PLI_F32, 2,
                     (int64_t[]){factor.shape[1], factor.shape[0]});
    return pli_transpose(state(graph, factor.stored.text, PLI_F32, 2, factor.shape), 0, 1);
}

static bool declare_lora(void *context, pli_graph *graph, const weight_spec *spec,
                         lora_values *lora) {
    const weight_table *table = context;
    model_weight *weight = find(table, spec);
    if (!weight || !weight->lora.rank) return false;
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

weight_source weight_table_base_source(weight_table *table) {
    return (weight_source){.declare = declare_base,
                           .is_quantized = is_base_quantized,
                           .declare_lora = has_no_lora,
                           .context = table};
}
