/* Copying a graph node by node: the frame of every graph-to-graph pass. */
#include "graph/graph.h"

#include "base/memory.h"

#include <inttypes.h>

typedef struct {
    const pli_graph *source;
    pli_graph *copy;
    arena memory;
    const int64_t *const *fixed; /* by symbol: its value from now on, or NULL */
    pli_value **copies;          /* by the source's ids */
} rebuilder;

static const sym *same_symbol(void *context, const sym *symbol) {
    const sym *copy = ((sym_pool *)context)->symbols.items[symbol->index];
    return copy->min == copy->max ? sym_constant(context, copy->min) : copy;
}

static const sym *import(const rebuilder *r, const sym *x) {
    return graph_failed(r->copy) ? sym_constant(&r->copy->syms, 0)
                                 : sym_rewrite(&r->copy->syms, x, same_symbol, &r->copy->syms);
}

static pli_value *copy_of(const rebuilder *r, const pli_value *node) {
    return node ? r->copies[node->id] : NULL;
}

static void copy_port(rebuilder *r, const graph_port *port) {
    if (graph_failed(r->copy)) return;
    const pli_value *node = port->value;
    const sym *shape[PLI_MAX_RANK];
    for (int axis = 0; axis < node->rank; axis++) shape[axis] = import(r, node->shape[axis]);
    r->copies[node->id] =
        port->symbol ? size_input_make(r->copy, r->copy->syms.symbols.items[port->symbol->index])
                     : port_make(r->copy, node->op, port->name, node->dtype, node->rank, shape);
}

static void copy_declarations(rebuilder *r) {
    const pli_graph *source = r->source;
    for (int i = 0; i < source->syms.symbols.count; i++) {
        const sym *symbol = source->syms.symbols.items[i];
        const int64_t *fixed = r->fixed ? r->fixed[i] : NULL;
        sym_symbol(&r->copy->syms, symbol->name, fixed ? *fixed : symbol->min,
                   fixed ? *fixed : symbol->max, symbol->divisor);
    }
    /* Requirements come first, so that they keep their wording. */
    for (int i = 0; i < source->requirements.count; i++) {
        graph_requirement rule = source->requirements.items[i];
        rule = (graph_requirement){rule.kind, import(r, rule.left), import(r, rule.right),
                                   import(r, rule.count), rule.what};
        if (!graph_add_requirement(r->copy, rule))
            graph_reject(r->copy, "%s: %s %s %s does not hold", rule.what,
                         graph_show(r->copy, rule.left), relation_name(rule.kind),
                         graph_show(r->copy, rule.right));
    }
    for (int i = 0; i < source->inputs.count; i++) copy_port(r, source->inputs.items[i]);
    for (int i = 0; i < source->states.count; i++) copy_port(r, source->states.items[i]);
}

static pli_value *copy_node(rebuilder *r, const pli_value *node) {
    pli_value **args = ARENA_NEW(&r->memory, pli_value *, node->arg_count);
    if (!args) {
        graph_out_of_memory(r->copy);
        return NULL;
    }
    const sym *attrs[PLI_MAX_RANK];
    for (int i = 0; i < node->arg_count; i++) args[i] = copy_of(r, node->args[i]);
    for (int i = 0; i < node->attr_count; i++) attrs[i] = import(r, node->attrs[i]);
    return pli_name(node_make((pli_value){.graph = r->copy,
                                          .op = node->op,
                                          .dtype = node->dtype,
                                          .literal = node->literal,
                                          .arg_count = node->arg_count,
                                          .args = args,
                                          .attr_count = node->attr_count,
                                          .attrs = attrs}),
                    node->name);
}

static void copy_body(rebuilder *r, const graph_order *order, pli_value *(*rewrite)(pli_value *)) {
    const pli_graph *source = r->source;
    for (int i = 0, checked = 0; i < order->nodes.count && !graph_failed(r->copy); i++) {
        const pli_value *node = order->nodes.items[i];
        if (def_of(node)->kind != CLASS_STORED) {
            pli_value *copy = copy_node(r, node);
            r->copies[node->id] = copy && rewrite ? rewrite(copy) : copy;
        }
        for (; checked < source->checks.count && order->check_ends[checked] == i + 1; checked++) {
            const graph_check *check = &source->checks.items[checked];
            graph_add_check(r->copy, (graph_check){copy_of(r, check->value), import(r, check->min),
                                                   import(r, check->limit), check->what});
        }
    }
    for (int i = 0; i < source->outputs.count; i++)
        pli_output(r->copy, source->outputs.items[i]->name,
                   copy_of(r, source->outputs.items[i]->value));
    for (int i = 0; i < source->states.count; i++) {
        const graph_port *state = source->states.items[i];
        if (state->next) pli_assign(copy_of(r, state->value), copy_of(r, state->next));
    }
}

static pli_graph *rebuild(const pli_graph *graph, pli_value *(*rewrite)(pli_value *node),
                          const int64_t *const *fixed) {
    rebuilder r = {.source = graph, .fixed = fixed, .copy = pli_graph_new()};
    if (!r.copy) return NULL;
    graph_order order;
    r.copies = ARENA_NEW(&r.memory, pli_value *, graph->node_count);
    if (r.copies && graph_walk(graph, &r.memory, &order)) {
        copy_declarations(&r);
        copy_body(&r, &order, rewrite);
    } else {
        graph_out_of_memory(r.copy);
    }
    arena_free(&r.memory);
    if (!graph_failed(r.copy)) return r.copy;
    pli_graph_status(r.copy);
    pli_graph_free(r.copy);
    return NULL;
}

pli_graph *graph_rebuild(const pli_graph *graph, pli_value *(*rewrite)(pli_value *node)) {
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
    pli_graph *copy = fixed && status == PLI_OK ? rebuild(graph, NULL, fixed) : NULL;
    mem_free(fixed);
    return copy;
}
