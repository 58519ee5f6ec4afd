/* Running a graph as written. */
#include "graph/evaluate.h"

#include "runtime/plan.h"

int64_t flat_index(const pli_tensor *tensor, const int64_t *index) {
    int64_t flat = 0;
    for (int axis = 0; axis < tensor->rank; axis++) flat = flat * tensor->shape[axis] + index[axis];
    return flat;
}

scalar element_of(const pli_tensor *tensor, const int64_t *index) {
    return scalar_load(tensor->data, tensor->dtype, flat_index(tensor, index));
}

void next_index(const pli_tensor *tensor, int64_t *index) {
    for (int axis = tensor->rank - 1; axis >= 0 && ++index[axis] == tensor->shape[axis]; axis--)
        index[axis] = 0;
}

typedef struct {
    const pli_graph *graph;
    const int64_t *symbols;
    arena memory;
    pli_tensor *values; /* by id */
    bool overflow, writes_state;
} evaluation;

static int64_t value_of(evaluation *e, const sym *x) {
    return sym_evaluate(x, e->symbols, NULL, &e->overflow);
}

static int64_t *values_of(evaluation *e, int count, const sym *const *syms) {
    int64_t *values = ARENA_NEW(&e->memory, int64_t, count);
    for (int i = 0; values && i < count; i++) values[i] = value_of(e, syms[i]);
    return values;
}

/* Gives a node its tensor: `data`, or new memory. */
static pli_status place(evaluation *e, const pli_value *node, void *data) {
    int64_t bytes, *shape = values_of(e, node->rank, node->shape);
    if (!shape) return PLI_ERROR_MEMORY;
    TRY(shape_bytes(def_of(node)->name, node->dtype, node->rank, shape, &bytes));
    e->values[node->id] = (pli_tensor){data ? data : arena_alloc(&e->memory, (size_t)bytes, 1),
                                       node->dtype, node->rank, shape, NULL};
    return e->values[node->id].data ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status compute(evaluation *e, const pli_value *node) {
    const op_def *def = def_of(node);
    TRY(place(e, node, NULL));
    pli_tensor *args = ARENA_NEW(&e->memory, pli_tensor, node->arg_count);
    op_call call = {node, args, values_of(e, node->attr_count, node->attrs), &e->values[node->id]};
    if (!args || !call.attrs) return PLI_ERROR_MEMORY;
    if (e->overflow) return FAIL(PLI_ERROR_ARGUMENT, "a size overflows 64 bits");
    for (int i = 0; i < node->arg_count; i++) args[i] = e->values[node->args[i]->id];
    if (def->evaluate) {
        def->evaluate(&call);
        return PLI_OK;
    }
    int64_t index[PLI_MAX_RANK] = {0}, count = pli_tensor_count(call.result);
    for (int64_t i = 0; i < count; i++, next_index(call.result, index))
        scalar_store(call.result->data, node->dtype, i, def->element(&call, index));
    return PLI_OK;
}

static pli_status run_check(evaluation *e, const graph_check *check) {
    const pli_tensor *values = &e->values[check->value->id];
    int64_t min = value_of(e, check->min), limit = value_of(e, check->limit);
    for (int64_t i = 0, count = pli_tensor_count(values); i < count; i++) {
        int64_t value = scalar_load(values->data, values->dtype, i).integer;
        if (value < min || value >= limit)
            return plan_refuse_value(check->what, value, i, min, limit, e->writes_state);
    }
    return PLI_OK;
}

/* A state that is overwritten is read from a copy, since another's next value may be its old one.
 */
static pli_status place_state(evaluation *e, const graph_port *state, void *data) {
    TRY(place(e, state->value, state->next ? NULL : data));
    pli_tensor stored = e->values[state->value->id];
    stored.data = data;
    if (state->next) tensor_copy(e->values[state->value->id].data, stored.dtype, &stored);
    e->writes_state |= state->next != NULL;
    return PLI_OK;
}

static void write_out(const evaluation *e, const pli_value *node, void *destination) {
    if (node) tensor_copy(destination, node->dtype, &e->values[node->id]);
}

static pli_status evaluate(evaluation *e, void *const *addresses) {
    const pli_graph *graph = e->graph;
    void *const *states = addresses + graph->inputs.count, *const *outputs =
                                                               states + graph->states.count;
    graph_order order;
    e->values = ARENA_NEW(&e->memory, pli_tensor, graph->node_count);
    if (!e->values || !graph_walk(graph, &e->memory, &order)) return PLI_ERROR_MEMORY;
    for (int i = 0; i < graph->inputs.count; i++)
        TRY(place(e, graph->inputs.items[i]->value, addresses[i]));
    for (int i = 0; i < graph->states.count; i++)
        TRY(place_state(e, graph->states.items[i], states[i]));
    for (int i = 0, checked = 0; i < order.nodes.count; i++) {
        if (def_of(order.nodes.items[i])->kind != CLASS_STORED)
            TRY(compute(e, order.nodes.items[i]));
        for (; checked < graph->checks.count && order.check_ends[checked] == i + 1; checked++)
            TRY(run_check(e, &graph->checks.items[checked]));
    }
    for (int i = 0; i < graph->outputs.count; i++)
        write_out(e, graph->outputs.items[i]->value, outputs[i]);
    for (int i = 0; i < graph->states.count; i++)
        write_out(e, graph->states.items[i]->next, states[i]);
    return PLI_OK;
}

pli_status graph_evaluate(const void *graph, void *const *addresses, const int64_t *slots) {
    evaluation e = {.graph = graph, .symbols = slots};
    pli_status status = evaluate(&e, addresses);
    arena_free(&e.memory);
    return status;
}
