/* Gather and scatter. Each op takes an index tensor for every axis; the public forms, such as
 * pli_gather and pli_index_add, pass iota for the axes that they do not index. */
#include "graph/graph.h"

#include "pliant_math.h"

/* ---- gather(x, indices...), scatter(x, updates, indices...) ---- */

static bool check_indices(pli_value *node, int first) {
    const pli_value *x = node->args[0];
    if (node->arg_count != first + x->rank)
        return graph_reject(node->graph, "%d index tensors were given for rank %d",
                            node->arg_count - first, x->rank);
    for (int axis = 0; axis < x->rank; axis++) {
        pli_value *indices = node->args[first + axis];
        if (indices->dtype != PLI_I64)
            return graph_reject(node->graph, "indices must be integers, not %s",
                                pli_dtype_name(indices->dtype));
        if (!graph_bound(indices, sym_constant(syms_of(node), 0), x->shape[axis], "index"))
            return false;
    }
    return true;
}

static int64_t indexed_position(const op_call *call, int first, const int64_t *index) {
    int64_t source[PLI_MAX_RANK];
    for (int axis = 0; axis < call->args[0].rank; axis++)
        source[axis] = element_of(&call->args[first + axis], index).integer;
    return flat_index(&call->args[0], source);
}

static bool infer_gather(pli_value *node) {
    node->dtype = node->args[0]->dtype;
    return check_indices(node, 1) && unify_operands(node, 1, &node->rank, node->shape);
}

static scalar gather_element(const op_call *call, const int64_t *index) {
    return scalar_load(call->args[0].data, call->node->dtype, indexed_position(call, 1, index));
}

static pli_value *gather_gradient(gradient_request *request) {
    pli_value *x = request->node->args[0], *sum = request->sum;
    request->sum = NULL;
    return pli_scatter_add_nd(sum ? sum : zeros_like(x), x->rank, request->node->args + 1,
                              request->cotangent);
}

const op_def op_gather = {"gather",
                          CLASS_GATHER,
                          ANY_COUNT,
                          .infer = infer_gather,
                          .element = gather_element,
                          .gradient = gather_gradient,
                          .cost = 1};

static bool infer_scatter(pli_value *node) {
    if (!check_indices(node, 2)) return false;
    node_copy_type(node, node->args[0]);
    if (node->args[1]->dtype != node->dtype)
        return graph_reject(node->graph, "the updates must be %s", pli_dtype_name(node->dtype));
    if ((node->op == OP_scatter_add || node->op == OP_scatter_mul) && node->dtype == PLI_BOOL)
        return graph_reject(node->graph, "bool cannot be added to or multiplied");
    int rank = 0;
    const sym *shape[PLI_MAX_RANK];
    if (!unify_operands(node, 1, &rank, shape)) return false;
    return rank == node->args[1]->rank ||
           graph_reject(node->graph, "the updates must have the shape of the indices");
}

static void evaluate_scatter(const op_call *call) {
    const pli_tensor *updates = &call->args[1], *result = call->result;
    tensor_copy(result->data, result->dtype, &call->args[0]);
    int64_t index[PLI_MAX_RANK] = {0}, count = pli_tensor_count(updates);
    for (int64_t i = 0; i < count; i++, next_index(updates, index)) {
        int64_t position = indexed_position(call, 2, index);
        scalar value = element_of(updates, index);
        if (call->node->op != OP_scatter)
            value =
                map_apply(def_of(call->node)->combine, result->dtype,
                          (scalar[]){scalar_load(result->data, result->dtype, position), value});
        scalar_store(result->data, result->dtype, position, value);
    }
}

/* For each axis of the updates, some index must be a one-to-one function of that axis. */
bool never_collides(const pli_value *scatter) {
    const pli_value *updates = scatter->args[1];
    const sym *index[PLI_MAX_RANK];
    uint64_t colliding = 0;
    for (int axis = 0; axis < updates->rank; axis++) {
        index[axis] = sym_loop(syms_of(scatter), axis, updates->shape[axis]);
        colliding |= index[axis]->loops;
    }
    for (int i = 2; i < scatter->arg_count; i++) {
        const sym *position = affine_value(scatter->args[i], index);
        for (int axis = 0; position && axis < updates->rank; axis++)
            if (follows_one_to_one(syms_of(scatter), position, index[axis]))
                colliding &= ~position->loops;
    }
    return !colliding;
}

static pli_value *scatter_gradient(gradient_request *request) {
    pli_value *const *indices = request->node->args + 2;
    pli_value *x = request->node->args[0], *updates = request->node->args[1],
              *zero = pli_int(x->graph, 0);
    bool adds = request->node->op == OP_scatter_add;
    if (request->operand == 0)
        return adds ? request->cotangent
                    : pli_scatter_nd(request->cotangent, x->rank, indices, zero);
    pli_value *reached = pli_gather_nd(request->cotangent, x->rank, indices);
    if (adds || never_collides(request->node)) return reached;
    /* Scattering each update's serial number shows which updates were overwritten by later ones. */
    pli_value *numbers =
        reshape_to(iota_of(x->graph, count_of(updates)), updates->rank, updates->shape);
    pli_value *winners =
        pli_scatter_nd(broadcast_to(zero, x->rank, x->shape), x->rank, indices, numbers);
    return pli_where(pli_eq(pli_gather_nd(winners, x->rank, indices), numbers), reached, zero);
}

const op_def op_scatter = {"scatter",
                           CLASS_KERNEL,
                           ANY_COUNT,
                           .infer = infer_scatter,
                           .evaluate = evaluate_scatter,
                           .gradient = scatter_gradient};

/* An update's gradient has the product of the other factors, which is found without dividing by
 * zero. */
static pli_value *product_gradient(gradient_request *request) {
    pli_value *const *args = request->node->args, *const *indices = args + 2;
    pli_value *x = args[0], *dy = request->cotangent, *zero = pli_int(x->graph, 0);
    const int rank = x->rank;
    if (request->operand == 0) return pli_scatter_mul_nd(dy, rank, indices, args[1]);
    pli_value *is_zero = pli_eq(args[1], zero);
    pli_value *nonzero = pli_where(is_zero, pli_int(x->graph, 1), args[1]);
    pli_value *zeros =
        pli_scatter_add_nd(broadcast_to(zero, rank, x->shape), rank, indices, is_zero);
    pli_value *rest = pli_mul(dy, pli_scatter_mul_nd(x, rank, indices, nonzero));
    return pli_where(pli_eq(pli_gather_nd(zeros, rank, indices), is_zero),
                     pli_div(pli_gather_nd(rest, rank, indices), nonzero), zero);
}

/* The old element and the updates that tie for the result share its gradient. */
static pli_value *extremum_gradient(gradient_request *request) {
    pli_value *y = request->node, *const *indices = y->args + 2, *zero = pli_int(y->graph, 0);
    pli_value *stays = pli_eq(y->args[0], y);
    pli_value *wins = pli_eq(y->args[1], pli_gather_nd(y, y->rank, indices));
    pli_value *share = pli_div(
        request->cotangent, pli_scatter_add_nd(pli_cast(stays, PLI_I64), y->rank, indices, wins));
    return request->operand == 0 ? pli_where(stays, share, zero)
                                 : pli_where(wins, pli_gather_nd(share, y->rank, indices), zero);
}

#define COMBINING_SCATTER(with, rule)                               \
    const op_def op_scatter_##with = {"scatter_" #with,             \
                                      CLASS_KERNEL,                 \
                                      ANY_COUNT,                    \
                                      .infer = infer_scatter,       \
                                      .evaluate = evaluate_scatter, \
                                      .gradient = (rule),           \
                                      .combine = OP_##with};
COMBINING_SCATTER(add, scatter_gradient)
COMBINING_SCATTER(mul, product_gradient)
COMBINING_SCATTER(min, extremum_gradient)
COMBINING_SCATTER(max, extremum_gradient)

/* ---- Constructors. `updates` is NULL for a gather. ---- */

static pli_value *by_indices(op_id op, pli_value *x, int count, pli_value *const *indices,
                             pli_value *updates) {
    pli_graph *g = x->graph;
    if (count != x->rank || (count && !indices))
        return pli_graph_fail(g, "%d index tensors were given for rank %d", indices ? count : 0,
                              x->rank);
    for (int axis = 0; axis < count; axis++)
        if (pli_graph_of(indices[axis]) != g || !dtype_is_integer(indices[axis]->dtype))
            return pli_graph_fail(g, "indices must be integer tensors of this graph, not %s",
                                  pli_dtype_name(pli_dtype_of(indices[axis])));
    int rank, used = 0;
    const sym *shape[PLI_MAX_RANK];
    if (!broadcast_shape(count, indices, &rank, shape)) return NULL;
    pli_value *args[2 + PLI_MAX_RANK];
    args[used++] = x;
    if (updates) args[used++] = broadcast_to(pli_cast(updates, x->dtype), rank, shape);
    for (int axis = 0; axis < count; axis++)
        args[used++] = broadcast_to(pli_cast(indices[axis], PLI_I64), rank, shape);
    return node_of(op, used, args, 0, NULL);
}

/* The axes of `indices` take the place of `axis`. */
static pli_value *by_slices(const char *name, op_id op, pli_value *x, int axis, pli_value *indices,
                            pli_value *updates) {
    OPERATION(g, name, x, indices, op == OP_gather ? indices : updates);
    if (!resolve_axis(g, x->rank, &axis)) return NULL;
    int rank = x->rank - 1 + indices->rank;
    if (rank > PLI_MAX_RANK)
        return pli_graph_fail(g, "rank %d is above the limit of %d", rank, PLI_MAX_RANK);
    pli_value *all[PLI_MAX_RANK];
    for (int i = axis + 1; i < x->rank; i++) indices = pli_unsqueeze(indices, -1);
    for (int i = 0; i < x->rank; i++)
        all[i] = i == axis ? indices
                           : iota_along(g, rank, i < axis ? i : i + rank - x->rank, x->shape[i]);
    return by_indices(op, x, x->rank, all, updates);
}

/* `indices` has the result's shape, and its other axes index themselves. */
static pli_value *by_elements(const char *name, op_id op, pli_value *x, int axis,
                              pli_value *indices, pli_value *updates) {
    OPERATION(g, name, x, indices, op == OP_gather ? indices : updates);
    if (!resolve_axis(g, x->rank, &axis)) return NULL;
    if (indices->rank != x->rank)
        return pli_graph_fail(g, "the indices must have rank %d", x->rank);
    pli_value *all[PLI_MAX_RANK];
    for (int i = 0; i < x->rank; i++)
        all[i] = i == axis ? indices : iota_along(g, x->rank, i, indices->shape[i]);
    return by_indices(op, x, x->rank, all, updates);
}

pli_value *pli_gather(pli_value *x, int axis, pli_value *indices) {
    return by_slices("gather", OP_gather, x, axis, indices, NULL);
}

pli_value *pli_index_copy(pli_value *x, int axis, pli_value *indices, pli_value *updates) {
    return by_slices("index_copy", OP_scatter, x, axis, indices, updates);
}

pli_value *pli_index_add(pli_value *x, int axis, pli_value *indices, pli_value *updates) {
    return by_slices("index_add", OP_scatter_add, x, axis, indices, updates);
}

pli_value *pli_gather_along(pli_value *x, int axis, pli_value *indices) {
    return by_elements("gather_along", OP_gather, x, axis, indices, NULL);
}

pli_value *pli_scatter(pli_value *x, int axis, pli_value *indices, pli_value *updates) {
    return by_elements("scatter", OP_scatter, x, axis, indices, updates);
}

pli_value *pli_scatter_add(pli_value *x, int axis, pli_value *indices, pli_value *updates) {
    return by_elements("scatter_add", OP_scatter_add, x, axis, indices, updates);
}

pli_value *pli_gather_nd(pli_value *x, int count, pli_value *const *indices) {
    OPERATION(g, "gather_nd", x);
    return by_indices(OP_gather, x, count, indices, NULL);
}

pli_value *pli_scatter_nd(pli_value *x, int count, pli_value *const *indices, pli_value *updates) {
    OPERATION(g, "scatter_nd", x, updates);
    return by_indices(OP_scatter, x, count, indices, updates);
}

#define SCATTER_ND(with)                                                                   \
    pli_value *pli_scatter_##with##_nd(pli_value *x, int count, pli_value *const *indices, \
                                       pli_value *updates) {                               \
        OPERATION(g, "scatter_" #with "_nd", x, updates);                                  \
        return by_indices(OP_scatter_##with, x, count, indices, updates);                  \
    }
SCATTER_ND(add)
SCATTER_ND(mul)
SCATTER_ND(min)
SCATTER_ND(max)
