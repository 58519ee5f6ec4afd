/* The loop op: checks of its operands against its body, and the types of its results. See
 * loop.h. */
#include "graph/loop.h"

#include "base/memory.h"

#include <stdio.h>

pli_graph *body_new(pli_graph *graph) {
    pli_graph *body = pli_graph_new();
    if (body && VEC_PUSH(&graph->memory, &graph->bodies, body)) return body;
    pli_graph_free(body);
    graph_out_of_memory(graph);
    return NULL;
}

bool body_is_sound(pli_graph *graph, pli_graph *body) {
    if (!graph_failed(body)) return true;
    return body->status == PLI_ERROR_MEMORY ? graph_out_of_memory(graph)
                                            : graph_reject(graph, "%s", body->error);
}

/* ---- Sizes of the body, seen from outside ---- */

static const sym *given_size(void *context, const sym *symbol) {
    const pli_value *loop = context;
    for (int i = 1; i < loop->body->inputs.count; i++)
        if (loop->body->inputs.items[i]->symbol == symbol) return loop->args[i]->attrs[0];
    if (symbol->min != symbol->max)
        graph_reject(loop->graph,
                     "the shapes that a loop takes, carries and collects cannot depend on %s",
                     symbol->name);
    return sym_constant(syms_of(loop), symbol->min);
}

static const sym *outer_size(const pli_value *loop, const sym *size) {
    const sym **names = size->last_name ? mem_zeroed((size_t)size->last_name, sizeof(sym *)) : NULL;
    if (size->last_name && !names) {
        graph_out_of_memory(loop->graph);
        return sym_constant(syms_of(loop), 0);
    }
    const sym *outer = sym_rewrite(syms_of(loop), size, names, given_size, (void *)loop);
    mem_free(names);
    return outer;
}

/* ---- Shape inference ---- */

static bool in_range(pli_graph *g, const sym *low, const sym *high, const sym *symbol) {
    sym_pool *syms = &g->syms;
    return ((symbol->min == INT64_MIN ||
             graph_require(g, sym_constant(syms, symbol->min), RELATION_LE, low, NULL)) &&
            (symbol->max == INT64_MAX ||
             graph_require(g, high, RELATION_LE, sym_constant(syms, symbol->max), NULL)) &&
            graph_require(g, low == high ? low : sym_constant(syms, 1), RELATION_MULTIPLE,
                          sym_constant(syms, symbol->divisor), NULL)) ||
           graph_reject(g, "%s leaves the range that the body declares", symbol->name);
}

static bool check_sizes(pli_value *loop) {
    pli_graph *g = loop->graph;
    const pli_graph *body = loop->body;
    int sizes = 0;
    for (int i = 0; i < body->inputs.count; i++) {
        const sym *symbol = body->inputs.items[i]->symbol;
        sizes += symbol != NULL;
        if (!symbol || i == 0) continue;
        const sym *size = size_of(g, loop->args[i], symbol->name);
        if (!size || !in_range(g, size, size, symbol)) return false;
    }
    if (sizes != body->syms.symbols.count || !sizes || !body->inputs.items[0]->symbol)
        return graph_reject(g, "each symbol of a body is an argument, and the first is the index");
    return require_sizes(g, 1, &loop->attrs[LOOP_BOUND]) &&
           in_range(g, sym_constant(&g->syms, 0), sym_plus(&g->syms, loop->attrs[LOOP_BOUND], -1),
                    body->inputs.items[0]->symbol);
}

static bool check_tensors(pli_value *loop) {
    for (int i = 1; i < loop->arg_count; i++) {
        const graph_port *port = body_port(loop->body, i);
        if (port->symbol) continue;
        if (!expect_operand(loop->graph, loop->args[i], port->name, port->value->dtype,
                            port->value->rank))
            return false;
        for (int axis = 0; axis < port->value->rank; axis++)
            if (!graph_unify(loop->graph, loop->args[i]->shape[axis],
                             outer_size(loop, port->value->shape[axis]), "sizes"))
                return false;
    }
    return true;
}

static bool check_flags(pli_value *loop) {
    const sym *reversed = loop->attrs[LOOP_REVERSED], *flags = loop->attrs[LOOP_FLAGS];
    if (!sym_is(reversed, 0) && !sym_is(reversed, 1))
        return graph_reject(loop->graph, "a loop's second attribute is 0 or 1");
    if (sym_is(flags, NO_FLAGS)) return true;
    const graph_port *state =
        sym_is_constant(flags) && flags->constant >= 0 && flags->constant < loop->body->states.count
            ? loop->body->states.items[flags->constant]
            : NULL;
    return (state && state->next && state->value->dtype == PLI_BOOL && sym_is(reversed, 0)) ||
           graph_reject(loop->graph, "flags are an assigned bool state of a loop that counts up");
}

static bool loop_result_type(const pli_value *loop, int which, pli_value *result) {
    const pli_graph *body = loop->body;
    result->dtype = PLI_I64;
    result->rank = 0;
    if (which == LOOP_ITERATIONS) return true;
    bool stacked = which >= stack_result(body, 0);
    const graph_port *port = stacked ? body->outputs.items[which - stack_result(body, 0)]
                                     : body->states.items[which - 1];
    if (!stacked && !port->next)
        return graph_reject(loop->graph, "the body does not assign %s", port->name);
    if (stacked && port->value->rank == PLI_MAX_RANK)
        return graph_reject(loop->graph, "rank %d is above the limit of %d", PLI_MAX_RANK + 1,
                            PLI_MAX_RANK);
    result->dtype = port->value->dtype;
    if (stacked) result->shape[result->rank++] = loop->attrs[LOOP_BOUND];
    for (int axis = 0; axis < port->value->rank; axis++)
        result->shape[result->rank++] = outer_size(loop, port->value->shape[axis]);
    return !graph_failed(loop->graph);
}

static bool infer_loop(pli_value *loop) {
    pli_graph *g = loop->graph;
    loop->dtype = PLI_F32; /* a float dtype makes autodiff visit the loop */
    if (!loop->body) return graph_reject(g, "a loop needs a body");
    if (loop->arg_count != body_port_count(loop->body))
        return graph_reject(g, "the loop has %d operands, and its body %d inputs and states",
                            loop->arg_count, body_port_count(loop->body));
    if (!expect_operand(g, loop->args[LOOP_COUNT], "the count", PLI_I64, 0) || !check_sizes(loop) ||
        !check_tensors(loop) || !check_flags(loop))
        return false;
    pli_value type;
    for (int i = 0; i < loop->body->outputs.count; i++)
        if (!loop_result_type(loop, stack_result(loop->body, i), &type)) return false;
    return true;
}

const op_def op_loop = {"loop",
                        CLASS_KERNEL,
                        ANY_COUNT,
                        LOOP_ATTRS,
                        1U << LOOP_COUNT,
                        .infer = infer_loop,
                        .result_count = ANY_COUNT,
                        .result_type = loop_result_type};

int result_count_of(const pli_value *node) {
    if (node->op == OP_exchange) return node->arg_count;
    return node->body ? stack_result(node->body, node->body->outputs.count)
                      : def_of(node)->result_count;
}

pli_value *loop_stack(pli_value *loop, pli_value *x) {
    pli_graph *body = loop->body;
    int output = 0;
    while (output < body->outputs.count && body->outputs.items[output]->value != x) output++;
    for (int number = output; output == body->outputs.count && !graph_failed(body); number++) {
        char name[16];
        snprintf(name, sizeof name, "%d", number);
        if (!find_port(body, PORT_OUTPUT, name)) pli_output(body, name, x);
    }
    return body_is_sound(loop->graph, body) ? result_of(loop, stack_result(body, output)) : NULL;
}
