/* Copies a graph node by node, rewriting each. Every graph-to-graph pass is built on this. */
#include "graph/copy.h"

#include "base/memory.h"

#include <inttypes.h>

typedef struct {
    const pli_graph *source;
    pli_graph *copy;
    node_rewrite rewrite;
    const int64_t *const *fixed; /* by symbol: the value to specialise it to, or NULL */
} rebuild_request;

static void copy_symbols(copier *c, const rebuild_request *r) {
    for (int i = 0; i < r->source->syms.symbols.count; i++) {
        const sym *symbol = r->source->syms.symbols.items[i];
        const int64_t *fixed = r->fixed ? r->fixed[i] : NULL;
        if (symbol->declared)
            c->symbols[i] = sym_symbol(&r->copy->syms, symbol->name, fixed ? *fixed : symbol->min,
                                       fixed ? *fixed : symbol->max, symbol->divisor);
    }
}

static void copy_port(copier *c, const graph_port *port) {
    if (graph_failed(c->target)) return;
    if (port->symbol)
        c->copies[port->value->id] = size_input_make(c->target, c->symbols[port->symbol->index]);
    else
        copy_as_port(c, port->value->op, port->name, port->value);
    if (port->early_writes) pli_allow_early_writes(copy_of(c, port->value));
}

static void copy_graph(void *context, arena *memory) {
    const rebuild_request *r = context;
    const pli_graph *source = r->source;
    graph_order order;
    graph_walk(source, memory, &order);
    copier c = copier_new(source, r->copy, memory);
    c.replays_loops = true;
    c.rewrite = r->rewrite;
    copy_symbols(&c, r);
    copy_requirements(&c, &source->rules);
    for (int i = 0; i < source->inputs.count; i++) copy_port(&c, source->inputs.items[i]);
    for (int i = 0; i < source->states.count; i++) copy_port(&c, source->states.items[i]);
    copy_nodes(&c, &order, &source->rules);
    for (int i = 0; i < source->outputs.count; i++)
        pli_output(r->copy, source->outputs.items[i]->name,
                   copy_of(&c, source->outputs.items[i]->value));
    for (int i = 0; i < source->states.count; i++) {
        const graph_port *state = source->states.items[i];
        if (state->next) pli_assign(copy_of(&c, state->value), copy_of(&c, state->next));
    }
}

static pli_graph *rebuild(const pli_graph *graph, node_rewrite rewrite,
                          const int64_t *const *fixed) {
    pli_graph *copy = graph_check_whole(graph) == PLI_OK ? pli_graph_new() : NULL;
    if (!copy) return NULL;
    with_scratch_arena(copy, copy_graph, &(rebuild_request){graph, copy, rewrite, fixed});
    if (!graph_failed(copy)) return copy;
    pli_graph_status(copy);
    pli_graph_free(copy);
    return NULL;
}

pli_graph *graph_rebuild(const pli_graph *graph, node_rewrite rewrite) {
    return rebuild(graph, rewrite, NULL);
}

static pli_status fix_symbol(const pli_graph *graph, const pli_value *size, const int64_t *value,
                             const int64_t **fixed) {
    if (pli_graph_of(size) != graph || size->op != OP_size)
        return FAIL(PLI_ERROR_ARGUMENT, "specialize: expected sizes of this graph");
    const sym *symbol = size->attrs[0];
    if (symbol->kind != SYM_SYMBOL) return PLI_OK;
    if (*value < symbol->min || *value > symbol->max || *value % symbol->divisor != 0)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s = %" PRId64 " is not among the values that it was declared with",
                    symbol->name, *value);
    if (fixed[symbol->index] && *fixed[symbol->index] != *value)
        return FAIL(PLI_ERROR_ARGUMENT, "%s cannot be both %" PRId64 " and %" PRId64, symbol->name,
                    *fixed[symbol->index], *value);
    fixed[symbol->index] = value;
    return PLI_OK;
}

pli_graph *pli_graph_specialize(const pli_graph *graph, int count, pli_value *const *sizes,
                                const int64_t *values) {
    pli_status status = pli_graph_status(graph);
    if (status == PLI_OK && count > 0 && (!sizes || !values))
        status = FAIL(PLI_ERROR_ARGUMENT, "specialize: the sizes or their values are NULL");
    const int64_t **fixed =
        status == PLI_OK ? mem_zeroed((size_t)graph->syms.symbols.count, sizeof(int64_t *)) : NULL;
    for (int i = 0; fixed && status == PLI_OK && i < count; i++)
        status = fix_symbol(graph, sizes[i], &values[i], fixed);
    pli_graph *copy = fixed && status == PLI_OK ? rebuild(graph, (node_rewrite){0}, fixed) : NULL;
    mem_free(fixed);
    return copy;
}
