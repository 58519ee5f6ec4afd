/* Variables, which carry values through loops and ifs. A block that uses a variable gets its own
 * binding of it, which becomes a state of the block's body. */
#include "graph/loop.h"

static binding *push_binding(pli_variable *variable, graph_block *block, pli_value *value) {
    binding *bound = value ? pli_graph_allocate(variable->graph, sizeof *bound) : NULL;
    if (!bound) return NULL;
    *bound = (binding){variable, block, variable->innermost, value, value};
    return variable->innermost = bound;
}

bool variable_start(pli_variable *variable, pli_value *initial) {
    return push_binding(variable, variable->scope, initial);
}

pli_variable *variable_make(pli_graph *graph, pli_value *initial) {
    pli_variable *variable = pli_graph_allocate(graph, sizeof *variable);
    if (!variable) return NULL;
    *variable = (pli_variable){.graph = graph, .scope = graph->block};
    return !initial || variable_start(variable, initial) ? variable : NULL;
}

static binding *bind_in(pli_variable *variable, graph_block *block) {
    if (variable->innermost->block == block) return variable->innermost;
    pli_graph *g = variable->graph;
    const binding *outer = bind_in(variable, block->outer);
    pli_value *entering = outer ? placeholder_like(g, outer->value) : NULL;
    binding *bound = push_binding(variable, block, entering);
    if (!entering || !bound) return NULL;
    entering->block = block;
    return VEC_PUSH(&g->memory, &block->bindings, bound) || graph_out_of_memory(g) ? bound : NULL;
}

static bool is_usable(const pli_variable *variable) {
    if (!variable || graph_failed(variable->graph)) return false;
    if (!block_is_open(variable->graph, variable->scope))
        return graph_reject(variable->graph, "a variable was made in a block that has ended");
    return variable->innermost ||
           graph_reject(variable->graph, "what a loop collects can be used only after its end");
}

binding *variable_bind(pli_variable *variable) {
    return is_usable(variable) ? bind_in(variable, variable->graph->block) : NULL;
}

pli_variable *pli_variable_new(pli_value *initial) {
    OPERATION(g, "variable", initial);
    if (initial->weak && dtype_is_real(initial->dtype)) initial = pli_cast(initial, PLI_F32);
    return initial ? variable_make(g, initial) : NULL;
}

/* ---- Hoisting a value into an outer block ---- */

static bool is_closed_index(void *graph, const sym *atom) {
    const pli_graph *g = graph;
    if (atom->kind != SYM_SYMBOL || atom->declared) return false;
    for (const graph_block *block = g->block; block; block = block->outer)
        if (block->index == atom) return false;
    return true;
}

static pli_value *remake(pli_value *node, pli_value *const *remade) {
    pli_graph *g = node->graph;
    bool varies = def_of(node)->kind == CLASS_STORED;
    for (int i = 0; i < node->attr_count; i++)
        varies |= sym_any_atom(node->attrs[i], is_closed_index, g);
    if (varies) return pli_graph_fail(g, "the initial value depends on a step or on a variable");
    pli_value **args = pli_graph_allocate(g, (size_t)node->arg_count * sizeof(pli_value *));
    for (int i = 0; args && i < node->arg_count; i++)
        args[i] = node->args[i] ? remade[node->args[i]->id] : NULL;
    return args ? node_with_args(node, args) : NULL;
}

static pli_value *hoist(pli_value *x) {
    pli_graph *g = x->graph;
    arena memory = {0};
    node_list nodes = {0};
    pli_value **remade = ARENA_NEW(&memory, pli_value *, g->node_count);
    if (!remade || !graph_walk_from(&memory, 1, &x, 0, &nodes)) graph_out_of_memory(g);
    for (int i = 0; remade && i < nodes.count && !graph_failed(g); i++) {
        pli_value *node = nodes.items[i];
        remade[node->id] = block_is_open(g, node->block) ? node : remake(node, remade);
    }
    x = remade && !graph_failed(g) ? remade[x->id] : NULL;
    arena_free(&memory);
    return x;
}

pli_variable *pli_variable_beside(pli_variable *other, pli_value *initial) {
    OPERATION(g, "variable_beside", initial);
    if (!other || other->graph != g) graph_reject(g, "the other variable is not of this graph");
    if (!is_usable(other)) return NULL;
    graph_block *current = g->block;
    g->block = other->scope;
    pli_variable *variable = pli_variable_new(hoist(initial));
    g->block = current;
    return variable;
}

pli_variable *pli_state_variable(pli_value *state) {
    OPERATION(g, "state_variable", state);
    graph_port *port = state->op == OP_state ? find_port(g, PORT_STATE, state->name) : NULL;
    if (!port || (port->next && !port->variable)) {
        graph_reject(g, "expected a value from pli_state that is not assigned");
        return NULL;
    }
    if (port->variable) return port->variable;
    graph_block *current = g->block;
    g->block = NULL;
    port->variable = variable_make(g, state);
    g->block = current;
    if (port->variable) port->variable->state = port;
    return port->variable;
}

/* ---- Reading and writing ---- */

pli_value *pli_read(pli_variable *variable) {
    const binding *bound = variable_bind(variable);
    return bound ? bound->value : NULL;
}

static pli_value *conform(pli_value *x, const pli_value *like) {
    if (x->weak) return broadcast_to(pli_cast(x, like->dtype), like->rank, like->shape);
    if (x->dtype != like->dtype || x->rank != like->rank)
        return pli_graph_fail(x->graph, "the new value must have the variable's dtype and shape");
    for (int axis = 0; axis < like->rank; axis++)
        if (!graph_unify(x->graph, like->shape[axis], x->shape[axis], "sizes")) return NULL;
    return reshape_to(x, like->rank, like->shape);
}

static pli_value *replace_value(pli_variable *variable, pli_value *x) {
    OPERATION(g, "write", pli_read(variable), x);
    binding *bound = variable->innermost;
    x = conform(x, bound->entering);
    if (x && variable->state && !bound->block) variable->state->next = x;
    return x ? bound->value = x : NULL;
}

void pli_write(pli_variable *variable, pli_value *x) { replace_value(variable, x); }
