/* The reference evaluator, which runs a graph node by node with no optimisation. See evaluate.h. */
#include "graph/evaluate.h"

#include "graph/loop.h"
#include "runtime/plan.h"

#include <inttypes.h>
#include <string.h>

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
    pli_tensor *values; /* by id; for a loop, `data` is an array of its results' addresses */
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

/* Sets a node's tensor to `data` or, if that is NULL, to new memory. */
static pli_status place(evaluation *e, const pli_value *node, void *data) {
    int64_t bytes, *shape = values_of(e, node->rank, node->shape);
    if (!shape) return PLI_ERROR_MEMORY;
    TRY(shape_bytes(def_of(node)->name, node->dtype, node->rank, shape, &bytes));
    e->values[node->id] = (pli_tensor){data ? data : arena_alloc(&e->memory, (size_t)bytes, 1),
                                       node->dtype, node->rank, shape, NULL};
    return e->values[node->id].data ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status run_loop(evaluation *e, const pli_value *loop);

static pli_status compute(evaluation *e, const pli_value *node) {
    const op_def *def = def_of(node);
    if (node->body) return run_loop(e, node);
    if (node->op == OP_result)
        return place(e, node,
                     ((void **)e->values[node->args[0]->id].data)[node->attrs[0]->constant]);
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

/* An assigned state is read from a copy, since its old value may be another state's new value. */
static pli_status place_state(evaluation *e, const graph_port *state, void *data) {
    TRY(place(e, state->value, state->next ? NULL : data));
    pli_tensor stored = e->values[state->value->id];
    stored.data = data;
    if (state->next) tensor_copy(e->values[state->value->id].data, stored.dtype, &stored);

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
        for (; checked < graph->rules.checks.count && order.check_ends[checked] == i + 1; checked++)
            TRY(run_check(e, &graph->rules.checks.items[checked]));
    }
    for (int i = 0; i < graph->outputs.count; i++)
        write_out(e, graph->outputs.items[i]->value, outputs[i]);
    for (int i = 0; i < graph->states.count; i++)
        write_out(e, graph->states.items[i]->next, states[i]);
    return PLI_OK;
}

/* ---- Loops ---- */

/* Checks a body's requirements. The runner checks the main graph's before the evaluator starts. */
static pli_status check_requirements(evaluation *e) {
    for (int i = 0; i < e->graph->rules.requirements.count; i++) {
        const graph_requirement *rule = &e->graph->rules.requirements.items[i];
        int64_t left = value_of(e, rule->left), right = value_of(e, rule->right);
        if (value_of(e, rule->count) && !relation_holds(rule->kind, left, right))
            return FAIL(PLI_ERROR_ARGUMENT,
                        "%s: %" PRId64 " %s %" PRId64 " does not hold (step = %" PRId64 ")",
                        rule->what, left, relation_name(rule->kind), right, e->symbols[0]);
    }
    return PLI_OK;
}

typedef struct {
    const pli_value *loop;
    int64_t *symbols;
    void **addresses, **results;
    int64_t *result_bytes;
} loop_run;

static pli_status allocate_result(evaluation *e, const loop_run *run, int which) {
    pli_value type = {0};
    def_of(run->loop)->result_type(run->loop, which, &type);
    int64_t *shape = values_of(e, type.rank, type.shape);
    if (!shape) return PLI_ERROR_MEMORY;
    TRY(shape_bytes("loop", type.dtype, type.rank, shape, &run->result_bytes[which]));
    run->results[which] = arena_alloc(&e->memory, (size_t)run->result_bytes[which], 1);
    return run->results[which] ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status enter_loop(evaluation *e, const loop_run *run) {
    const pli_graph *body = run->loop->body;
    TRY(allocate_result(e, run, LOOP_ITERATIONS));
    for (int i = 0; i < body->outputs.count; i++)
        TRY(allocate_result(e, run, stack_result(body, i)));
    for (int i = 1; i < run->loop->arg_count; i++) {
        const graph_port *port = body_port(body, i);
        const pli_tensor *operand = &e->values[run->loop->args[i]->id];
        run->addresses[i] = operand->data;
        if (port->symbol) run->symbols[port->symbol->index] = *(int64_t *)operand->data;
        if (!port->next) continue;
        TRY(allocate_result(e, run, final_result(body, i)));
        run->addresses[i] = run->results[final_result(body, i)];
        tensor_copy(run->addresses[i], operand->dtype, operand);
    }
    return PLI_OK;
}

static pli_status run_iteration(const evaluation *outer, const loop_run *run, int64_t index,
                                int64_t bound) {
    const pli_graph *body = run->loop->body;
    run->symbols[0] = index;
    for (int i = 0, which = stack_result(body, 0); i < body->outputs.count; i++, which++)
        run->addresses[body_port_count(body) + i] =
            (char *)run->results[which] + index * (run->result_bytes[which] / bound);
    evaluation e = {.graph = body, .symbols = run->symbols, .writes_state = outer->writes_state};
    pli_status status = check_requirements(&e);
    if (status == PLI_OK) status = evaluate(&e, run->addresses);
    arena_free(&e.memory);
    return status;
}

static bool has_finished(const loop_run *run) {
    if (flags_port(run->loop) == NO_FLAGS) return false;
    int which = final_result(run->loop->body, flags_port(run->loop));
    return !memchr(run->results[which], 0, (size_t)run->result_bytes[which]);
}

static pli_status run_loop(evaluation *e, const pli_value *loop) {
    int results = result_count_of(loop);
    loop_run run = {loop, ARENA_NEW(&e->memory, int64_t, loop->body->syms.symbols.count),
                    ARENA_NEW(&e->memory, void *, loop->arg_count + results),
                    ARENA_NEW(&e->memory, void *, results),
                    ARENA_NEW(&e->memory, int64_t, results)};
    if (!run.symbols || !run.addresses || !run.results || !run.result_bytes)
        return PLI_ERROR_MEMORY;
    e->values[loop->id].data = run.results;
    TRY(enter_loop(e, &run));
    int64_t bound = value_of(e, loop->attrs[LOOP_BOUND]), count = bound,
            *taken = run.results[LOOP_ITERATIONS];
    if (loop->args[LOOP_COUNT]) count = *(int64_t *)e->values[loop->args[LOOP_COUNT]->id].data;
    if (count > bound) count = bound;
    for (; *taken < count && !has_finished(&run); ++*taken)
        TRY(run_iteration(
            e, &run, sym_is(loop->attrs[LOOP_REVERSED], 1) ? count - 1 - *taken : *taken, bound));
    return PLI_OK;
}

pli_status graph_evaluate(const void *graph, void *const *addresses, const int64_t *slots) {
    evaluation e = {.graph = graph, .symbols = slots};
    for (int i = 0; i < e.graph->states.count; i++)
        e.writes_state |= e.graph->states.items[i]->next != NULL;
    pli_status status = evaluate(&e, addresses);
    arena_free(&e.memory);
    return status;
}
