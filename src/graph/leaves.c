/* Where values come from and go to: arguments, state, results, sizes, literals and ranges. */
#include "graph/graph.h"

#include <inttypes.h>
#include <string.h>

/* ---- Ops ---- */

static bool infer_port(pli_value *node) {
    return graph_reject(node->graph, "inputs and states must be declared");
}

const op_def op_input = {"input", CLASS_STORED, .infer = infer_port};
const op_def op_state = {"state", CLASS_STORED, .infer = infer_port};

static bool infer_size(pli_value *node) {
    node->weak = true;
    if (node->dtype == PLI_I64 ||
        (node->dtype == PLI_BOOL && node->attrs[0]->min >= 0 && node->attrs[0]->max <= 1))
        return true;
    return graph_reject(node->graph, "a size is an i64, or a bool that is 0 or 1");
}

static scalar size_element(const op_call *call, const int64_t *index) {
    (void)index;
    return (scalar){.integer = call->attrs[0]};
}

const op_def op_size = {"size", CLASS_SCALAR, .attr_count = 1, .infer = infer_size,
                        .element = size_element};

static bool infer_literal(pli_value *node) {
    node->dtype = PLI_F64;
    node->weak = true;
    return true;
}

static scalar literal_element(const op_call *call, const int64_t *index) {
    (void)index;
    return (scalar){.real = call->node->literal};
}

const op_def op_literal = {"literal", CLASS_SCALAR, .infer = infer_literal,
                           .element = literal_element};

static bool infer_iota(pli_value *node) {
    node->dtype = PLI_I64;
    node->rank = 1;
    node->shape[0] = node->attrs[0];
    return require_sizes(node->graph, 1, node->shape);
}

static scalar iota_element(const op_call *call, const int64_t *index) {
    (void)call;
    return (scalar){.integer = index[0]};
}

const op_def op_iota = {"iota", CLASS_SCALAR, .attr_count = 1, .infer = infer_iota,
                        .element = iota_element};

/* ---- Sizes ---- */

pli_value *size_value(pli_graph *graph, const sym *size) {
    return node_make((pli_value){
        .graph = graph, .op = OP_size, .dtype = PLI_I64, .attr_count = 1, .attrs = &size});
}

const sym *size_of(pli_graph *graph, const pli_value *value, const char *role) {
    if (!why_unusable(graph, value) && value->op == OP_size) return value->attrs[0];
    if (pli_graph_of(value) == graph && value->op == OP_size)
        graph_reject(graph, "%s %s", role, why_unusable(graph, value));
    graph_reject(
        graph, "%s must be a size of this graph: pli_int, pli_dim, pli_size, or arithmetic on them",
        role);
    return NULL;
}

bool sizes_of(pli_graph *graph, int count, pli_value *const *values, const sym **sizes) {
    if (count < 0 || count > PLI_MAX_RANK || (count && !values)) {
        graph_reject(graph, "a shape needs 0 to %d sizes, not %d", PLI_MAX_RANK,
                     values ? count : -1);
        return false;
    }
    for (int i = 0; i < count; i++) {
        sizes[i] = size_of(graph, values[i], "each entry of a shape");
        if (!sizes[i]) return false;
    }
    return true;
}

bool require_sizes(pli_graph *graph, int count, const sym *const *sizes) {
    for (int i = 0; i < count; i++)
        if (!graph_require(graph, sym_constant(&graph->syms, 0), RELATION_LE, sizes[i], NULL))
            return graph_reject(graph, "the size %s is negative", graph_show(graph, sizes[i]));
    return true;
}

pli_value *pli_int(pli_graph *graph, int64_t value) {
    return graph ? size_value(graph, sym_constant(&graph->syms, value)) : NULL;
}

pli_value *pli_float(pli_graph *graph, double value) {
    return node_make((pli_value){.graph = graph, .op = OP_literal, .literal = value});
}

pli_value *pli_dim(pli_value *x, int axis) {
    OPERATION(g, "dim", x);
    return resolve_axis(g, x->rank, &axis) ? size_value(g, x->shape[axis]) : NULL;
}

bool pli_constant_size(const pli_value *size, int64_t *value) {
    if (!size || size->op != OP_size || !sym_is_constant(size->attrs[0])) return false;
    if (value) *value = size->attrs[0]->constant;
    return true;
}

bool literal_of(const pli_value *x, double *value) {
    int64_t size;
    bool is_size = pli_constant_size(x, &size);
    *value = is_size ? (double)size : x->literal;
    return is_size || x->op == OP_literal;
}

pli_value *pli_symbol(pli_graph *graph, const char *name, int64_t min, int64_t max,
                      int64_t divisor) {
    if (!graph || graph_failed(graph)) return NULL;
    if (!name || !*name || sym_name_length(name) != strlen(name))
        return pli_graph_fail(graph, "a symbol's name is letters, digits and _, unlike \"%s\"",
                              name ? name : "");
    if (sym_find(&graph->syms, name, strlen(name)))
        return pli_graph_fail(graph, "the symbol %s already exists", name);
    if (min > max || divisor < 1)
        return pli_graph_fail(
            graph, "%s: no symbol runs from %" PRId64 " to %" PRId64 " in steps of %" PRId64, name,
            min, max, divisor);
    return size_value(graph, sym_symbol(&graph->syms, name, min, max, divisor));
}

pli_value *iota_of(pli_graph *graph, const sym *length) {
    return node_make((pli_value){.graph = graph, .op = OP_iota, .attr_count = 1, .attrs = &length});
}

pli_value *iota_along(pli_graph *graph, int rank, int axis, const sym *length) {
    const sym *shape[PLI_MAX_RANK];
    for (int i = 0; i < rank; i++) shape[i] = i == axis ? length : sym_constant(&graph->syms, 1);
    return reshape_to(iota_of(graph, length), rank, shape);
}

pli_value *pli_arange(pli_value *start, pli_value *stop) {
    OPERATION(g, "arange", start, stop);
    const sym *first = size_of(g, start, "start"), *end = size_of(g, stop, "stop");
    if (!first || !end) return NULL;
    pli_value *steps =
        iota_of(g, sym_abbreviate(&g->syms, sym_max(&g->syms, sym_sub(&g->syms, end, first),
                                                    sym_constant(&g->syms, 0))));
    return sym_is(first, 0) ? steps : pli_add(steps, start);
}

pli_value *pli_full(pli_value *fill, pli_dtype dtype, int rank, pli_value *const *sizes) {
    OPERATION(g, "full", fill);
    return pli_expand(pli_cast(fill, dtype), rank, sizes);
}

/* ---- Ports ---- */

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
