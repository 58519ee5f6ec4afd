/* A graph's leaves that have no memory: sizes, literals and ranges. */
#include "graph/graph.h"

#include <inttypes.h>
#include <string.h>

/* ---- Ops ---- */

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
    pli_value *offsets =
        iota_of(g, sym_abbreviate(&g->syms, sym_max(&g->syms, sym_sub(&g->syms, end, first),
                                                    sym_constant(&g->syms, 0))));
    return sym_is(first, 0) ? offsets : pli_add(offsets, start);
}

pli_value *pli_full(pli_value *fill, pli_dtype dtype, int rank, pli_value *const *sizes) {
    OPERATION(g, "full", fill);
    return pli_expand(pli_cast(fill, dtype), rank, sizes);
}
