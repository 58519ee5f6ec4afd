/* Local algebraic rewrites, none of which loses precision. They run while the graph is rebuilt,
 * which also removes dead nodes and common subexpressions. */
#include "passes/passes.h"

#include "base/scalar.h"

#include <string.h>

static bool constant_of(const pli_value *x, scalar *value) {
    while (def_of(x)->kind == CLASS_VIEW) x = x->args[0];
    if (x->op == OP_literal)
        value->real = x->literal;
    else if (x->op == OP_size && sym_is_constant(x->attrs[0]))
        value->integer = x->attrs[0]->constant;
    else if (x->op == OP_cast && constant_of(x->args[0], value))
        *value = scalar_cast(*value, x->args[0]->dtype, x->dtype);
    else
        return false;
    return true;
}

/* For reals, 0 and -0 differ. */
static bool is_constant(const pli_value *x, double wanted) {
    scalar value;
    if (!constant_of(x, &value)) return false;
    return dtype_is_real(x->dtype) ? f64_bits(value.real) == f64_bits(wanted)
                                   : value.integer == (int64_t)wanted;
}

static pli_value *without_identity(pli_value *node, double identity, bool commutes) {
    if (is_constant(node->args[1], identity)) return node->args[0];
    return commutes && is_constant(node->args[0], identity) ? node->args[1] : node;
}

static bool widens(const pli_value *x) {
    return x->op == OP_cast && dtype_holds(x->dtype, x->args[0]->dtype);
}

static pli_value *simplify_view(pli_value *node) {
    pli_value *x = node->args[0];
    /* Apply the view before the widening cast, so that a kernel may absorb the cast. */
    if (widens(x)) {
        pli_value *narrow = node_with_args(node, x->args);
        return narrow ? pli_cast(simplify_view(narrow), node->dtype) : NULL;
    }
    if (x->op != node->op) return node;
    if (node->op == OP_reshape) return reshape_to(x->args[0], node->rank, node->shape);
    if (node->op != OP_permute) return node;
    int axes[PLI_MAX_RANK];
    for (int i = 0; i < node->rank; i++)
        axes[i] = (int)x->attrs[node->attrs[i]->constant]->constant;
    return pli_permute(x->args[0], node->rank, axes);
}

/* A cast to 16 bits goes before a reshape, so that its nest has the shape of what it computes. It
 * can then be an epilogue before a split into heads, or hoist a head's norm before a merge. */
static pli_value *simplify_cast(pli_value *node) {
    const pli_value *x = node->args[0];
    if (widens(x)) return pli_cast(x->args[0], node->dtype);
    if (!dtype_is_half(node->dtype) || x->op != OP_reshape) return node;
    pli_value *narrow = pli_cast(x->args[0], node->dtype);
    return narrow ? reshape_to(narrow, x->rank, x->shape) : NULL;
}

/* The kernels widen 16-bit operands themselves, reading half the bytes. */
static pli_value *absorb_widening(pli_value *node, int first, int end) {
    pli_value *args[KERNEL_MAX_OPERANDS];
    for (int i = 0; i < node->arg_count; i++) {
        pli_value *x = node->args[i];
        const bool is_absorbed = i >= first && i < end && widens(x) && x->dtype == PLI_F32 &&
                                 kernels_read(x->args[0]->dtype);
        args[i] = is_absorbed ? x->args[0] : x;
    }
    return node_with_args(node, args);
}

/* Undoes simplify_view, so that only the elements under a broadcast are cast. */
static pli_value *cast_before_views(pli_value *x, pli_dtype dtype) {
    if (x->op != OP_reshape && x->op != OP_permute && x->op != OP_expand) return pli_cast(x, dtype);
    pli_value *operand = cast_before_views(x->args[0], dtype);
    return operand ? node_with_args(x, &operand) : NULL;
}

/* The kernel reads a bias as f32, in place even if it is broadcast. */
static pli_value *with_small_biases(pli_value *node) {
    pli_value *args[KERNEL_MAX_OPERANDS];
    for (int i = 0; i < node->arg_count; i++) {
        pli_value *x = node->args[i];
        const bool is_added = i == ATTENTION_BIAS || i == ATTENTION_POSITION_BIAS;
        args[i] = is_added && x && widens(x) ? cast_before_views(x->args[0], x->dtype) : x;
    }
    return node_with_args(node, args);
}

/* With q, k and v all in bf16, a matrix unit would round the attention weights to bf16. So queries
 * that were widened from bf16 keep their cast. */
static pli_value *simplify_attention(pli_value *node) {
    node = with_small_biases(node);
    if (!node) return NULL;
    const pli_value *q = node->args[ATTENTION_QUERIES];
    bool stays_wide = widens(q) && q->args[0]->dtype == PLI_BF16;
    return absorb_widening(node, stays_wide ? ATTENTION_KEYS : ATTENTION_QUERIES, ATTENTION_SCALE);
}

/* Threads split a reduction by its outputs, and a reduction of a whole vector has only one.
 * Reducing fixed blocks first (sums in f64) makes it parallel, with a result that does not depend
 * on the thread count. */
static pli_value *in_blocks(pli_value *node) {
    enum { LARGEST_BLOCK = 8192, SMALLEST_BLOCK = 256, WORTH_THREADS = 64 << 10 };
    pli_value *x = node->args[0];
    int64_t block = int_min(x->shape[0]->divisor & -x->shape[0]->divisor, LARGEST_BLOCK);
    if (x->rank != 1 || x->shape[0]->max < WORTH_THREADS || block < SMALLEST_BLOCK) return node;
    pli_value *wide = node->op == OP_sum && x->dtype == PLI_F32 ? pli_cast(x, PLI_F64) : x;
    pli_value *blocks =
        pli_unflatten(wide, 0, PLI_VALUES(pli_int(x->graph, -1), pli_int(x->graph, block)));
    pli_value *parts = node_of(node->op, PLI_VALUES(blocks), ATTRS(sym_constant(syms_of(x), 1)));
    return parts ? pli_cast(node_with_args(node, &parts), node->dtype) : NULL;
}

/* If x is a reshape that splits the columns of a matmul, or of elementwise ops on one, returns what
 * it reshapes. */
static pli_value *with_split_columns(const pli_value *x) {
    enum { MOST_OPS = 4 };
    pli_value *whole = x->op == OP_reshape ? x->args[0] : NULL;
    if (!whole || whole->rank == 0 || x->rank < 2 ||
        whole->shape[whole->rank - 1] != sym_product(syms_of(x), 2, x->shape + x->rank - 2) ||
        whole->shape[whole->rank - 1] == x->shape[x->rank - 1])
        return NULL;
    const pli_value *first = whole;
    for (int ops = 0; ops < MOST_OPS && def_of(first)->kind == CLASS_MAP; ops++)
        first = first->args[first->args[0]->rank == 0 && first->arg_count > 1];
    return first->op == OP_matmul ? whole : NULL;
}

/* Whether x is the same for all rows, and has an entry of its own for each column. */
static bool is_bias(const pli_value *x) {
    if (x->op != OP_expand) return false;
    const pli_value *row = x->args[0];
    return count_of(row) == sym_product(syms_of(x), 2, x->shape + x->rank - 2) &&
           row->shape[x->rank - 1] == x->shape[x->rank - 1] &&
           row->shape[x->rank - 2] == x->shape[x->rank - 2];
}

/* A bias or a scale on a product that was split into heads goes before the split. Its nest then has
 * the product's shape, and can be its epilogue. */
static pli_value *before_split(pli_value *node) {
    pli_value *whole = NULL, *args[3];
    for (int i = 0; i < node->arg_count && !whole; i++) whole = with_split_columns(node->args[i]);
    if (!whole) return node;
    for (int i = 0; i < node->arg_count; i++) {
        pli_value *x = node->args[i];
        if (x->rank == 0 || (x->op == OP_reshape && x->args[0] == whole))
            args[i] = x->rank ? whole : x;
        else if (is_bias(x))
            args[i] = broadcast_to(reshape_to(x->args[0], 1, whole->shape + whole->rank - 1),
                                   whole->rank, whole->shape);
        else
            return node;
    }
    return reshape_to(node_with_args(node, args), node->rank, node->shape);
}

/* The gradient of a gather is a scatter into zeros, which can go into the other term instead. */
static pli_value *simplify_add(pli_value *node) {
    for (int i = 0; i < 2; i++) {
        pli_value *scatter = node->args[i], *other = node->args[!i];
        if (scatter->op == OP_scatter_add && is_constant(scatter->args[0], 0) &&
            other->rank == scatter->rank && never_collides(scatter))
            return pli_scatter_add_nd(other, other->rank, scatter->args + 2, scatter->args[1]);
    }
    return without_identity(node, -0.0, true);
}

/* Only ops that round correctly are folded, so that the result has the bits of generated code. */
static pli_value *folded(pli_value *node) {
    const op_def *def = def_of(node);
    if (def->kind != CLASS_MAP || node->op == OP_bitcast ||
        (def->types == TYPES_REAL && node->op != OP_div && node->op != OP_sqrt))
        return node;
    scalar operands[3];
    for (int i = 0; i < node->arg_count; i++)
        if (!constant_of(node->args[i], &operands[i])) return node;
    const scalar value =
        map_result(node->op, node->args[node->arg_count - 1]->dtype, node->dtype, operands);
    pli_value *number = dtype_is_real(node->dtype) ? pli_float(node->graph, value.real)
                                                   : pli_int(node->graph, value.integer);
    if (pli_dtype_of(number) != node->dtype) number = pli_cast(number, node->dtype);
    return broadcast_to(number, node->rank, node->shape);
}

static pli_value *rewrite(pli_value *node) {
    pli_value *const *args = node->args;
    switch (node->op) {
    case OP_reshape:
    case OP_permute:
    case OP_expand:
    case OP_slice: return simplify_view(node);
    case OP_stop_gradient:
    case OP_recompute: return args[0];
    case OP_add: return simplify_add(node);
    case OP_sub: return without_identity(node, 0, false);
    case OP_mul: return without_identity(node, 1, true);
    case OP_div: return without_identity(node, 1, false);
    case OP_pow:
        return is_constant(args[1], 2) ? pli_mul(args[0], args[0])
                                       : without_identity(node, 1, false);
    case OP_sum:
    case OP_amax:
    case OP_amin: return in_blocks(node);
    case OP_neg: return args[0]->op == OP_neg ? args[0]->args[0] : node;
    case OP_where:
        return is_constant(args[0], 1) ? args[1] : is_constant(args[0], 0) ? args[2] : node;
    case OP_cast: return simplify_cast(node);
    case OP_matmul:
    case OP_grouped_matmul:
    case OP_grouped_outer:
    case OP_cross_entropy: return absorb_widening(node, 0, 2);
    case OP_attention:
    case OP_attention_backward: return simplify_attention(node);
    case OP_result:
        return args[0]->dtype == PLI_F64 && args[0]->op != OP_exchange ? expand_definition(node)
                                                                       : node;
    default: return node;
    }
}

pli_value *simplify_node(void *context, pli_value *node) {
    (void)context;
    pli_value *simpler = folded(node);
    if (simpler == node) simpler = rewrite(node);
    if (simpler == node && (node->op == OP_add || node->op == OP_mul || node->op == OP_div))
        simpler = before_split(node);
    if (!simpler) return NULL;
    bool same_type = simpler->dtype == node->dtype && simpler->rank == node->rank &&
                     memcmp(simpler->shape, node->shape, (size_t)node->rank * sizeof(sym *)) == 0;
    return same_type ? simpler : node;
}
