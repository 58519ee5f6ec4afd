/* Matrix products. The op takes [batch..., m, k] and [batch..., k, n] in f32, bf16 or f16, and
 * gives f32. Other dtypes are multiplied and summed with plain ops. */
#include "graph/graph.h"

#include <string.h>

bool kernels_read(pli_dtype dtype) { return dtype == PLI_F32 || dtype_is_half(dtype); }

static bool infer_matmul(pli_value *node) {
    pli_graph *g = node->graph;
    const pli_value *a = node->args[0], *b = node->args[1];
    if (a->rank < 2 || a->rank != b->rank || !kernels_read(a->dtype) || !kernels_read(b->dtype))
        return graph_reject(g,
                            "the matmul op takes f32, bf16 or f16 operands of one rank, 2 or more");
    node_copy_type(node, a);
    node->dtype = PLI_F32;
    node->shape[a->rank - 1] = b->shape[a->rank - 1];
    for (int axis = 0; axis < a->rank - 2; axis++)
        if (!graph_unify(g, a->shape[axis], b->shape[axis], "batch sizes")) return false;
    return graph_unify(g, a->shape[a->rank - 1], b->shape[a->rank - 2], "inner sizes");
}

static scalar matmul_element(const op_call *call, const int64_t *index) {
    int last = call->node->rank - 1;
    int64_t in_a[PLI_MAX_RANK], in_b[PLI_MAX_RANK];
    memcpy(in_a, index, sizeof in_a);
    memcpy(in_b, index, sizeof in_b);
    double sum = 0;
    for (int64_t k = 0; k < call->args[0].shape[last]; k++) {
        in_a[last] = in_b[last - 1] = k;
        sum += element_of(&call->args[0], in_a).real * element_of(&call->args[1], in_b).real;
    }
    return (scalar){.real = sum};
}

static pli_value *transpose_matrix(pli_value *x) { return pli_transpose(x, -1, -2); }

static bool is_transposed(const pli_value *x) {
    return x->op == OP_permute && sym_is(x->attrs[x->rank - 1], x->rank - 2);
}

static bool is_stored(const pli_value *x) {
    return (is_transposed(x) ? x->args[0] : x)->op == OP_state;
}

/* A transposed operand, such as a linear layer's weight, gets its gradient as the transpose of a
 * product, so that the two transposes cancel. A stored weight stays on the right, where it can be
 * read packed. */
static pli_value *matmul_gradient(gradient_request *request) {
    pli_value *const *args = request->node->args;
    pli_value *(*product)(pli_value *, pli_value *) =
        args[0]->dtype == PLI_BF16 && args[1]->dtype == PLI_BF16 ? pli_matmul_bf16 : pli_matmul;
    pli_value *cotangent =
        product == pli_matmul ? request->cotangent : pli_cast(request->cotangent, PLI_BF16);
    pli_value *left = request->operand ? transpose_matrix(args[0]) : cotangent,
              *right = request->operand ? cotangent : transpose_matrix(args[1]);
    const bool swaps =
        is_transposed(args[request->operand]) && (request->operand || !is_stored(args[1]));
    return swaps ? transpose_matrix(product(transpose_matrix(right), transpose_matrix(left)))
                 : product(left, right);
}

const op_def op_matmul = {"matmul",
                          CLASS_KERNEL,
                          .arity = 2,
                          .infer = infer_matmul,
                          .element = matmul_element,
                          .gradient = matmul_gradient};

static pli_value *with_batch(pli_value *x, int batch_rank, const sym **shape) {
    shape[batch_rank] = x->shape[x->rank - 2];
    shape[batch_rank + 1] = x->shape[x->rank - 1];
    return broadcast_to(x, batch_rank + 2, shape);
}

/* Both have rank 2 or more. */
static pli_value *multiply(pli_value *a, pli_value *b, pli_dtype dtype) {
    if (!a || !b) return NULL;
    pli_graph *g = a->graph;
    if (!graph_unify(g, a->shape[a->rank - 1], b->shape[b->rank - 2], "inner sizes")) return NULL;
    const sym *shape[PLI_MAX_RANK];
    if (a->rank > 2 && b->rank == 2) { /* folding the batch into rows reads b only once */
        memcpy(shape, a->shape, sizeof shape);
        shape[a->rank - 1] = b->shape[1];
        return reshape_to(multiply(pli_flatten(a, 0, -2), b, dtype), a->rank, shape);
    }
    if (!kernels_read(dtype))
        return pli_sum(
            pli_mul(pli_unsqueeze(pli_cast(a, dtype), -1), pli_unsqueeze(pli_cast(b, dtype), -3)),
            -2);
    int rank = 0;
    if (!broadcast_shapes(g, &rank, shape, a->rank - 2, a->shape) ||
        !broadcast_shapes(g, &rank, shape, b->rank - 2, b->shape))
        return NULL;
    pli_value *left = with_batch(a, rank, shape), *right = with_batch(b, rank, shape);
    return node_of(OP_matmul, PLI_VALUES(left, right), 0, NULL);
}

/* The result is f32 if the kernels read `dtype`. */
static pli_value *multiply_any_rank(pli_value *a, pli_value *b, pli_dtype dtype) {
    if (!a || !b) return NULL;
    if (a->rank == 0 || b->rank == 0) return pli_graph_fail(a->graph, "an operand is a scalar");
    pli_value *product = multiply(a->rank == 1 ? pli_unsqueeze(a, 0) : a,
                                  b->rank == 1 ? pli_unsqueeze(b, 1) : b, dtype);
    if (a->rank == 1) product = pli_squeeze(product, -2);
    return b->rank == 1 ? pli_squeeze(product, -1) : product;
}

pli_value *pli_matmul(pli_value *a, pli_value *b) {
    OPERATION(g, "matmul", a, b);
    pli_dtype dtype = promote_values(PLI_VALUES(a, b));
    pli_value *left = dtype_is_real(a->dtype) ? a : pli_cast(a, dtype),
              *right = dtype_is_real(b->dtype) ? b : pli_cast(b, dtype);
    return pli_cast(multiply_any_rank(left, right, dtype), dtype);
}

/* Casting before a transpose reads along memory, and lets a gradient's transposes cancel. */
static pli_value *to_bf16(pli_value *x) {
    if (x->dtype == PLI_BF16) return x;
    if (x->op != OP_permute) return pli_cast(x, PLI_BF16);
    pli_value *inner = to_bf16(x->args[0]);
    return inner ? node_with_args(x, &inner) : NULL;
}

pli_value *pli_matmul_bf16(pli_value *a, pli_value *b) {
    OPERATION(g, "matmul_bf16", a, b);
    pli_value *left = to_bf16(a), *right = to_bf16(b);
    return multiply_any_rank(left, right, PLI_BF16);
}
