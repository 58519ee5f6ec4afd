/* The grouped matmul, which multiplies each group of rows by its own matrix, and the grouped outer
 * product, which is its weights' gradient. The gradients of either are again these two ops. */
#include "graph/attention.h"
#include "graph/ragged.h"

/* ---- What both ops share ---- */

static const sym *group_count(const pli_value *tuple) {
    return rows_between(tuple->args[GROUPED_OFFSETS]);
}

/* The offsets that group_by gives need no check of their values. Such a check could refuse a call
 * late, and states that are updated before it would then have to be copied. */
static bool check_group_offsets(pli_graph *g, pli_value *offsets, const sym *rows) {
    const sym *zero = sym_constant(&g->syms, 0), *limit = sym_plus(&g->syms, rows, 1);
    if (!graph_require(g, sym_constant(&g->syms, 2), RELATION_LE, offsets->shape[0], NULL))
        return graph_reject(g, "offsets need one entry more than there are groups, and one group");
    if (offsets->op == OP_result && offsets->args[0]->op == OP_group_by &&
        sym_is(offsets->attrs[0], GROUP_BY_OFFSETS)) {
        const sym *entries = offsets->args[0]->args[0]->shape[0];
        return graph_require(g, entries, RELATION_LE, rows, NULL) ||
               graph_reject(g, "the groups have %s rows, but x has %s", graph_show(g, entries),
                            graph_show(g, rows));
    }
    return graph_bound(offsets, zero, limit, "offset") &&
           graph_bound(pli_narrow(offsets, 0, pli_int(g, 0), pli_int(g, 1)), zero,
                       sym_constant(&g->syms, 1), "first offset") &&
           graph_bound(row_lengths(offsets), zero, limit, "group size");
}

static bool check_operands(pli_value *node) {
    pli_graph *g = node->graph;
    const pli_value *left = node->args[GROUPED_LEFT];
    node->dtype = left->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    for (int i = GROUPED_LEFT; i <= GROUPED_RIGHT; i++) {
        const pli_value *x = node->args[i];
        if (x->rank != 2 ||
            !(node->dtype == PLI_F64 ? x->dtype == PLI_F64 : kernels_read(x->dtype)))
            return graph_reject(g, "x must be floats [rows, in], and the weights floats "
                                   "[groups * out, in]");
    }
    return expect_operand(g, node->args[GROUPED_OFFSETS], "offsets", PLI_I64, 1) &&
           check_group_offsets(g, node->args[GROUPED_OFFSETS], left->shape[0]);
}

/* The kernels keep the number of each group's first task, in 64 bits. */
static const sym *grouped_scratch(const pli_value *tuple) {
    return sym_times(syms_of(tuple), tuple->args[GROUPED_OFFSETS]->shape[0], 2);
}

/* Each row's group as [rows, 1]. It is the number of groups for a row past the last offset. */
static pli_value *group_of_each_row(const pli_value *tuple) {
    return pli_unsqueeze(
        row_of_each_token(tuple->args[GROUPED_OFFSETS], pli_dim(tuple->args[GROUPED_LEFT], 0)), 1);
}

static pli_value *grouped_product(pli_value *x, pli_value *weights, pli_value *offsets,
                                  bool backward) {
    if (!x) return NULL;
    return result_of(node_of(OP_grouped_matmul, PLI_VALUES(x, weights, offsets),
                             ATTRS(sym_constant(syms_of(x), backward))),
                     0);
}

static pli_value *grouped_outer(pli_value *a, pli_value *b, pli_value *offsets) {
    return result_of(node_of(OP_grouped_outer, PLI_VALUES(a, b, offsets), 0, NULL), 0);
}

/* As for matmul, the gradients of a product of two bf16 operands are such products too. */
static pli_value *cotangent_for(const gradient_request *request) {
    pli_value *const *args = request->node->args;
    return args[GROUPED_LEFT]->dtype == PLI_BF16 && args[GROUPED_RIGHT]->dtype == PLI_BF16
               ? pli_cast(request->cotangent, PLI_BF16)
               : request->cotangent;
}

/* ---- grouped_matmul(x, weights, offsets; backward) ---- */

static bool is_backward(const pli_value *tuple) {
    return sym_is(tuple->attrs[GROUPED_BACKWARD], 1);
}

static const sym *outputs_of_group(const pli_value *tuple) {
    return sym_floor_div(syms_of(tuple), tuple->args[GROUPED_RIGHT]->shape[0], group_count(tuple));
}

static bool infer_grouped_matmul(pli_value *node) {
    pli_graph *g = node->graph;
    const pli_value *weights = node->args[GROUPED_RIGHT];
    if (!is_backward(node) && !sym_is(node->attrs[GROUPED_BACKWARD], 0))
        return graph_reject(g, "backward must be 0 or 1");
    if (!check_operands(node)) return false;
    if (!graph_require(g, weights->shape[0], RELATION_MULTIPLE, group_count(node), NULL))
        return graph_reject(g, "%s rows of weights do not divide among %s groups",
                            graph_show(g, weights->shape[0]), graph_show(g, group_count(node)));
    return graph_unify(g, node->args[GROUPED_LEFT]->shape[1],
                       is_backward(node) ? outputs_of_group(node) : weights->shape[1],
                       "inner sizes");
}

static bool grouped_matmul_result_type(const pli_value *tuple, int which, pli_value *result) {
    (void)which;
    node_copy_type(result, tuple->args[GROUPED_LEFT]);
    result->dtype = tuple->dtype;
    result->shape[1] =
        is_backward(tuple) ? tuple->args[GROUPED_RIGHT]->shape[1] : outputs_of_group(tuple);
    return true;
}

/* Each row gathers its group's matrix, as [rows, out, in]. Fused, that takes no memory. */
static pli_value *define_grouped_matmul(pli_value *tuple, int which) {
    (void)which;
    pli_graph *g = tuple->graph;
    const sym *outputs = outputs_of_group(tuple);
    pli_value *zero = pli_int(g, 0), *group = group_of_each_row(tuple),
              *last = size_value(g, sym_plus(&g->syms, group_count(tuple), -1)),
              *first = pli_mul(pli_min(pli_max(group, zero), last), size_value(g, outputs));
    pli_value *own = pli_gather(tuple->args[GROUPED_RIGHT], 0, pli_add(first, iota_of(g, outputs))),
              *x = pli_unsqueeze(widened(tuple->args[GROUPED_LEFT]), is_backward(tuple) ? 2 : 1);
    return pli_where(pli_le(group, last),
                     pli_sum(pli_mul(x, widened(own)), is_backward(tuple) ? 1 : 2), zero);
}

static pli_value *grouped_matmul_gradient(gradient_request *request) {
    pli_value *const *args = request->node->args;
    pli_value *cotangent = cotangent_for(request), *x = args[GROUPED_LEFT],
              *offsets = args[GROUPED_OFFSETS];
    const bool backward = is_backward(request->node);
    if (request->operand == GROUPED_LEFT)
        return grouped_product(cotangent, args[GROUPED_RIGHT], offsets, !backward);
    return backward ? grouped_outer(x, cotangent, offsets) : grouped_outer(cotangent, x, offsets);
}

const op_def op_grouped_matmul = {
    KERNEL_OP_DEF(grouped_matmul),       .infer = infer_grouped_matmul,
    .gradient = grouped_matmul_gradient, .result_type = grouped_matmul_result_type,
    .define = define_grouped_matmul,     .scratch = grouped_scratch,
    .weight_args = 1U << GROUPED_RIGHT,  .slices_weights = true};

/* ---- grouped_outer(a, b, offsets) ---- */

static bool infer_grouped_outer(pli_value *node) {
    return check_operands(node) &&
           graph_unify(node->graph, node->args[GROUPED_LEFT]->shape[0],
                       node->args[GROUPED_RIGHT]->shape[0], "the numbers of rows");
}

static bool grouped_outer_result_type(const pli_value *tuple, int which, pli_value *result) {
    (void)which;
    node_copy_type(result, tuple->args[GROUPED_RIGHT]);
    result->dtype = tuple->dtype;
    result->shape[0] =
        sym_mul(syms_of(tuple), group_count(tuple), tuple->args[GROUPED_LEFT]->shape[1]);
    return true;
}

/* Each group multiplies all rows, with the others' zeroed in both operands, so no NaN crosses. */
static pli_value *define_grouped_outer(pli_value *tuple, int which) {
    (void)which;
    pli_graph *g = tuple->graph;
    pli_value *zero = pli_int(g, 0),
              *own = pli_eq(group_of_each_row(tuple), iota_along(g, 3, 0, group_count(tuple)));
    return pli_matmul(pli_transpose(pli_where(own, widened(tuple->args[GROUPED_LEFT]), zero), 1, 2),
                      pli_where(own, widened(tuple->args[GROUPED_RIGHT]), zero));
}

static pli_value *grouped_outer_gradient(gradient_request *request) {
    pli_value *const *args = request->node->args;
    const bool of_right = request->operand == GROUPED_RIGHT;
    return grouped_product(args[of_right ? GROUPED_LEFT : GROUPED_RIGHT], cotangent_for(request),
                           args[GROUPED_OFFSETS], of_right);
}

const op_def op_grouped_outer = {
    KERNEL_OP_DEF(grouped_outer),       .infer = infer_grouped_outer,
    .gradient = grouped_outer_gradient, .result_type = grouped_outer_result_type,
    .define = define_grouped_outer,     .scratch = grouped_scratch};

/* ---- The constructor ---- */

pli_value *pli_grouped_matmul(pli_value *x, pli_value *weights, pli_value *offsets) {
    OPERATION(g, "grouped_matmul", x, weights, offsets);
    const bool is_f64 = x->dtype == PLI_F64 || weights->dtype == PLI_F64;
    return grouped_product(
        is_f64 ? pli_cast(x, PLI_F64) : x, is_f64 ? pli_cast(weights, PLI_F64) : weights,
        dtype_is_integer(offsets->dtype) ? pli_cast(offsets, PLI_I64) : offsets, false);
}
