/* A graph's ports: declares its inputs, states and outputs, and assigns its states. */
#include "graph/graph.h"

#include <string.h>

static bool infer_port(pli_value *node) {
    return graph_reject(node->graph, "inputs and states must be declared");
}

const op_def op_input = {"input", CLASS_STORED, .infer = infer_port};
const op_def op_state = {"state", CLASS_STORED, .infer = infer_port};

graph_port *find_port(pli_graph *graph, port_group group, const char *name) {
    return map_get(&graph->ports[group], name, strlen(name));
}

static graph_port *find_or_add_port(pli_graph *graph, port_group group, const char *name,
                                    bool *is_new) {
    if (!name || !*name) {
        graph_reject(graph, "an input, state or output needs a name");
        return NULL;
    }
    graph_port *port = find_port(graph, group, name);
    *is_new = !port;
    if (port) return port;
    port = ARENA_NEW(&graph->memory, graph_port, 1);
    if (port) port->name = arena_string(&graph->memory, name);
    if (port &&
        !(port->name && map_put(&graph->ports[group], &graph->memory, name, strlen(name), port)))
        port = NULL;
    if (!port) graph_out_of_memory(graph);
    return port;
}

pli_value *port_make(pli_graph *graph, op_id op, const char *name, pli_dtype dtype, int rank,
                     const sym *const *shape) {
    bool is_new;
    graph_port *port =
        graph_failed(graph)
            ? NULL
            : find_or_add_port(graph, op == OP_input ? PORT_INPUT : PORT_STATE, name, &is_new);
    if (!port) return NULL;
    pli_value draft = {.graph = graph,
                       .id = graph->node_count,
                       .op = op,
                       .dtype = dtype,
                       .rank = rank,
                       .name = port->name};
    for (int axis = 0; axis < rank; axis++) draft.shape[axis] = shape[axis];
    if (!is_new) {
        const pli_value *old = port->value;
        if (op == OP_state && old->dtype == dtype && old->rank == rank &&
            memcmp(old->shape, draft.shape, sizeof draft.shape) == 0)
            return port->value;
        return pli_graph_fail(graph,
                              op == OP_state ? "the state %s already has another type"
                                             : "the input %s already exists",
                              name);
    }
    graph_block *current = graph->block; /* a port belongs to no block, wherever it is declared */
    graph->block = NULL;
    bool sound = require_sizes(graph, rank, shape);
    graph->block = current;
    if (!sound) return NULL;
    port->value = arena_copy(&graph->memory, &draft, sizeof draft);
    graph->node_count++;
    if (port->value &&
        VEC_PUSH(&graph->memory, op == OP_input ? &graph->inputs : &graph->states, port))
        return port->value;
    graph_out_of_memory(graph);
    return NULL;
}

static pli_value *declare(pli_graph *graph, op_id op, const char *name, const char *type) {
    if (!graph || graph_failed(graph)) return NULL;
    pli_value parsed = {0};
    const char *cursor = type ? type : "";
    pli_status status = parse_type(&graph->syms, &cursor, true, &parsed);
    if (status == PLI_OK && *cursor) status = FAIL(PLI_ERROR_FORMAT, "unexpected \"%s\"", cursor);
    if (status != PLI_OK)
        return pli_graph_fail(graph, "%s: bad type \"%s\": %s", name ? name : "", type ? type : "",
                              pli_last_error());
    return port_make(graph, op, name, parsed.dtype, parsed.rank, parsed.shape);
}

pli_value *pli_input(pli_graph *graph, const char *name, const char *type) {
    return declare(graph, OP_input, name, type);
}

pli_value *pli_state(pli_graph *graph, const char *name, const char *type) {
    return declare(graph, OP_state, name, type);
}

pli_value *size_input_make(pli_graph *graph, const sym *symbol) {
    if (!port_make(graph, OP_input, symbol->name, PLI_I64, 0, NULL)) return NULL;
    graph->inputs.items[graph->inputs.count - 1]->symbol = symbol;
    return size_value(graph, symbol);
}

pli_value *pli_size(pli_graph *graph, const char *name, int64_t min, int64_t max) {
    pli_value *size = pli_symbol(graph, name, min, max, 1);
    return size ? size_input_make(graph, size->attrs[0]) : NULL;
}

pli_value *pli_assign(pli_value *state, pli_value *next) {
    OPERATION(g, "assign", state, next);
    if (def_of(next)->result_count)
        return pli_graph_fail(g, "the new value is a tuple; take a result of it");
    if (state->op != OP_state)
        return pli_graph_fail(g, "only a value from pli_state can be assigned");
    if (g->block)
        return pli_graph_fail(g, "in a loop or an if, write to the state's pli_state_variable");
    if (next->weak) next = pli_cast(next, state->dtype);
    if (!next) return NULL;
    if (next->dtype != state->dtype || next->rank != state->rank)
        return pli_graph_fail(g, "the new value must have the state's dtype and shape");
    for (int axis = 0; axis < state->rank; axis++)
        if (!graph_unify(g, state->shape[axis], next->shape[axis], "sizes")) return NULL;
    graph_port *port = find_port(g, PORT_STATE, state->name);
    if (port->variable) return pli_graph_fail(g, "%s has a variable; write to that", state->name);
    if (port->next)
        return pli_graph_fail(
            g, "%s is assigned twice; build the second update on the first, and assign the last",
            state->name);
    port->next = next;
    return next;
}

void pli_allow_early_writes(pli_value *state) {
    if (state && state->op == OP_state)
        find_port(state->graph, PORT_STATE, state->name)->early_writes = true;
    else if (state)
        graph_reject(state->graph, "allow_early_writes: expected a value from pli_state");
}

void pli_output(pli_graph *graph, const char *name, pli_value *x) {
    bool is_new;
    graph_port *port =
        graph && !graph_failed(graph) ? find_or_add_port(graph, PORT_OUTPUT, name, &is_new) : NULL;
    if (!port) return;
    port->value = x;
    if (!is_new)
        graph_reject(graph, "the output %s already exists", name);
    else if (why_unusable(graph, x))
        graph_reject(graph, "the output %s %s", name, why_unusable(graph, x));
    else if (x->block)
        graph_reject(
            graph,
            "the output %s is made in a loop or an if; pass it out in a variable, or collect it",
            name);
    else if (def_of(x)->result_count)
        graph_reject(graph, "the output %s is a tuple", name);
    else if (!VEC_PUSH(&graph->memory, &graph->outputs, port))
        graph_out_of_memory(graph);
}
