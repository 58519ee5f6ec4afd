/* Reductions. Real sums are kept in f64 and rounded once. */
#include "graph/graph.h"

#include "base/scalar.h"
#include "pliant_math.h"

#include <math.h>
#include <string.h>

/* ---- The ops ---- */

scalar reduction_identity(op_id op, pli_dtype dtype) {
    const op_def *def = op_table[op];
    if (dtype_is_real(dtype)) return (scalar){.real = def->identity};
    if (dtype == PLI_BOOL) return (scalar){.integer = def->identity > 0};
    return scalar_cast((scalar){.real = def->identity}, PLI_F64, dtype);
}

/* The dtype that an op gives for elements of `dtype`. */
static pli_dtype reduced_dtype(op_id op, pli_dtype dtype) {
    const map_types types = op_table[op_table[op]->combine]->types;
    if (dtype_is_real(dtype)) return dtype;
    return types == TYPES_REAL                         ? PLI_F32
           : types == TYPES_NUMBER && dtype != PLI_U64 ? PLI_I64
                                                       : dtype;
}

int reduced_axis(pli_value *node) {
    const pli_value *x = node->args[0];
    node_copy_type(node, x);
    if (computes_in(op_table[def_of(node)->combine]->types, x->dtype) &&
        x->dtype == reduced_dtype(node->op, x->dtype))
        return axis_attr(node, 0, x->rank);
    graph_reject(node->graph, "%s does not take %s", def_of(node)->name, pli_dtype_name(x->dtype));
    return -1;
}

static bool infer_reduction(pli_value *node) {
    int axis = reduced_axis(node);
    if (axis < 0) return false;
    node->rank--;
    for (int i = axis; i < node->rank; i++) node->shape[i] = node->shape[i + 1];
    return true;
}

static scalar reduction_element(const op_call *call, const int64_t *index) {
    const pli_tensor *x = &call->args[0];
    int64_t axis = call->attrs[0], source[PLI_MAX_RANK];
    for (int i = 0; i < x->rank; i++) source[i] = i == axis ? 0 : index[i - (i > axis)];
    scalar total = reduction_identity(call->node->op, x->dtype);
    for (; source[axis] < x->shape[axis]; source[axis]++)
        total = map_apply(def_of(call->node)->combine, x->dtype,
                          (scalar[]){total, element_of(x, source)});
    return total;
}

static pli_value *sum_of_others(pli_value *x, int axis) {
    return pli_sub(pli_unsqueeze(pli_sum(x, axis), axis), x);
}

/* The product of the others, with no division by zero. A lone zero among them stays a factor,
 * since the second derivative goes through it. */
static pli_value *product_of_others(pli_value *x, int axis) {
    pli_value *zero = pli_int(x->graph, 0), *one = pli_int(x->graph, 1), *is_zero = pli_eq(x, zero);
    pli_value *nonzero = pli_where(is_zero, one, x), *other_zeros = sum_of_others(is_zero, axis);
    pli_value *rest = pli_div(pli_unsqueeze(pli_prod(nonzero, axis), axis), nonzero);
    pli_value *lone_zero = sum_of_others(pli_where(is_zero, x, zero), axis);
    return pli_where(pli_eq(other_zeros, zero), rest,
                     pli_where(pli_eq(other_zeros, one), pli_mul(rest, lone_zero), zero));
}

static pli_value *reduction_gradient(gradient_request *request) {
    pli_value *node = request->node, *x = node->args[0];
    int axis = (int)node->attrs[0]->constant;
    pli_value *spread = pli_unsqueeze(request->cotangent, axis);
    if (node->op == OP_sum) return broadcast_to(spread, x->rank, x->shape);
    if (node->op == OP_prod) return pli_mul(spread, product_of_others(x, axis));
    pli_value *won = pli_eq(x, pli_unsqueeze(node, axis)); /* tied elements share the gradient */
    return pli_where(won, pli_div(spread, pli_unsqueeze(pli_sum(won, axis), axis)),
                     pli_int(x->graph, 0));
}

#define REDUCTION(op, with, start)                          \
    const op_def op_##op = {#op,                            \
                            CLASS_REDUCTION,                \
                            .arity = 1,                     \
                            .attr_count = 1,                \
                            .infer = infer_reduction,       \
                            .element = reduction_element,   \
                            .gradient = reduction_gradient, \
                            .combine = OP_##with,           \
                            .identity = (start)};
#include "graph/ops.def"

/* ---- Constructors ---- */

/* Resolves *axis. For PLI_ALL_AXES it flattens x, and sets *axis to 0. */
static pli_value *select_axis(pli_value *x, int *axis) {
    if (*axis != PLI_ALL_AXES) return resolve_axis(x->graph, x->rank, axis) ? x : NULL;
    *axis = 0;
    return reshape_to(x, ATTRS(count_of(x)));
}

pli_value *reduce_along(op_id op, pli_value *x, int axis) {
    OPERATION(g, op_table[op]->name, x);
    pli_dtype dtype = reduced_dtype(op, x->dtype);
    pli_value *operand = widened(pli_cast(select_axis(x, &axis), dtype));
    return pli_cast(node_of(op, PLI_VALUES(operand), ATTRS(sym_constant(&g->syms, axis))), dtype);
}

#define REDUCTION(name, ...) \
    pli_value *pli_##name(pli_value *x, int axis) { return reduce_along(OP_##name, x, axis); }
#include "graph/ops.def"

pli_value *pli_reduce_and(pli_value *x, int axis) {
    OPERATION(g, "reduce_and", x);
    return pli_not(pli_reduce_or(pli_not(x), axis));
}

pli_value *pli_mean(pli_value *x, int axis) {
    OPERATION(g, "mean", x);
    pli_dtype dtype = dtype_is_real(x->dtype) ? x->dtype : PLI_F32;
    pli_value *values = widened(pli_cast(select_axis(x, &axis), dtype));
    return pli_cast(pli_div(pli_sum(values, axis), pli_dim(values, axis)), dtype);
}

/* The first position that holds the extreme, or a NaN. Two plain reductions vectorise better than
 * one that carries an index. */
static pli_value *position_of(const char *name, op_id extreme, pli_value *x, int axis) {
    OPERATION(g, name, x);
    pli_value *values = widened(select_axis(x, &axis));
    pli_value *best = reduce_along(extreme, values, axis);
    if (!best) return NULL;
    const sym *length = values->shape[axis];
    if (!graph_require(g, sym_constant(&g->syms, 1), RELATION_LE, length, count_of(best)))
        return pli_graph_fail(g, "the axis is empty");
    pli_value *found = pli_or(pli_eq(values, pli_unsqueeze(best, axis)), pli_ne(values, values));
    pli_value *last = size_value(g, sym_plus(&g->syms, length, -1));
    return pli_amin(pli_where(found, iota_along(g, values->rank, axis, length), last), axis);
}

pli_value *pli_argmax(pli_value *x, int axis) { return position_of("argmax", OP_amax, x, axis); }

pli_value *pli_argmin(pli_value *x, int axis) { return position_of("argmin", OP_amin, x, axis); }
