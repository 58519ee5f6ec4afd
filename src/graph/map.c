/* Elementwise ops and casts: promotion, broadcasting, and arithmetic on sizes. */
#include "graph/graph.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "pliant_math.h"

#include <float.h>
#include <math.h>

/* ---- The ops ---- */

/* The C library's lgamma writes a global variable. */
#define lgamma(x) lgamma_r(x, &(int){0})

// clang-format off
static double apply_to_reals(op_id op, double a, double b, double c) {
    switch (op) {
// NOLINTNEXTLINE(bugprone-branch-clone): rows of the table may agree
#define MAP(name, arity, types, cost, on_reals, on_integers, ...) case OP_##name: return (on_reals);
#include "graph/ops.def"
    default: return a;
    }
}

static int64_t apply_to_integers(op_id op, int width, int64_t a, int64_t b, int64_t c) {
    const bool is_u64 = false;
    switch (op) {
// NOLINTNEXTLINE(bugprone-branch-clone): rows of the table may agree
#define MAP(name, arity, types, cost, on_reals, on_integers, ...) case OP_##name: return (int64_t)(on_integers);
#include "graph/ops.def"
    default: return a;
    }
}

static int64_t apply_to_u64(op_id op, uint64_t a, uint64_t b, uint64_t c) {
    const bool is_u64 = true;
    const int width = 64;
    switch (op) {
// NOLINTNEXTLINE(bugprone-branch-clone): rows of the table may agree
#define MAP(name, arity, types, cost, on_reals, on_integers, ...) case OP_##name: return (int64_t)(on_integers);
#include "graph/ops.def"
    default: return (int64_t)a;
    }
}
// clang-format on

scalar map_apply(op_id op, pli_dtype dtype, const scalar *operands) {
    int last = op_table[op]->arity - 1;
    scalar a = operands[0], b = operands[last > 0], c = operands[last];
    const int width = 8 * (int)pli_dtype_size(dtype);
    if (dtype == PLI_U64)
        return (scalar){.integer = apply_to_u64(op, a.integer, b.integer, c.integer)};
    if (!dtype_is_real(dtype))
        return (scalar){.integer = apply_to_integers(op, width, a.integer, b.integer, c.integer)};
    double result = apply_to_reals(op, op == OP_where ? (double)a.integer : a.real, b.real, c.real);
    return op_table[op]->types == TYPES_COMPARE ? (scalar){.integer = result != 0}
                                                : (scalar){.real = result};
}

scalar map_result(op_id op, pli_dtype dtype, pli_dtype to, const scalar *operands) {
    if (op == OP_cast) return scalar_cast(operands[0], dtype, to);
    if (op == OP_bitcast) return scalar_bitcast(operands[0], dtype, to);
    return scalar_cast(map_apply(op, dtype, operands), dtype_is_real(to) ? PLI_F64 : PLI_I64, to);
}

static scalar map_element(const op_call *call, const int64_t *index) {
    const pli_value *node = call->node;
    scalar operands[3] = {{0}};
    for (int i = 0; i < node->arg_count; i++) operands[i] = element_of(&call->args[i], index);
    return map_apply(node->op, node->args[node->arg_count - 1]->dtype, operands);
}

/* Avoids a singularity by replacing the operand. Masking the result instead would leave NaN in
 * second derivatives. */
static pli_value *one_if(pli_value *at_pole, pli_value *x) {
    return pli_where(at_pole, pli_int(pli_graph_of(x), 1), x);
}

static pli_value *power_derivative(pli_value *base, pli_value *exponent) {
    pli_graph *g = base->graph;
    double power; /* a literal exponent is folded, so that a square's derivative needs no pow */
    if (literal_of(exponent->op == OP_cast ? exponent->args[0] : exponent, &power))
        return pli_mul(exponent, pli_pow(base, pli_float(g, power == 0 ? 0 : power - 1)));
    pli_value *flat = pli_eq(exponent, pli_int(g, 0)),
              *tiny = pli_lt(pli_abs(base), pli_float(g, FLT_MIN));
    return pli_mul(exponent,
                   pli_pow(one_if(pli_and(flat, tiny), base), pli_sub(exponent, pli_int(g, 1))));
}

/* x / (x^2 + other^2), with no square that could overflow. */
static pli_value *over_squared_norm(pli_value *x, pli_value *other) {
    pli_value *zero = pli_int(x->graph, 0), *norm = pli_max(pli_abs(x), pli_abs(other));
    norm = pli_stop_gradient(one_if(pli_or(pli_eq(norm, zero), pli_isinf(norm)), norm));
    x = pli_div(x, norm);
    other = pli_div(other, norm);
    return pli_div(pli_div(x, pli_add(pli_mul(x, x), pli_mul(other, other))), norm);
}

/* exp(a) / (exp(a) + exp(b)). Equal infinities have no difference. */
static pli_value *share_of_sum(pli_value *a, pli_value *b) {
    return pli_sigmoid(
        pli_where(pli_and(pli_eq(a, b), pli_isinf(a)), pli_int(a->graph, 0), pli_sub(a, b)));
}

/* The gradient of min and max: zero for the operand that lost, and half for each on a tie. */
static pli_value *extremum_gradient(pli_value *lost, pli_value *a, pli_value *b, pli_value *dy) {
    pli_graph *g = dy->graph;
    return pli_where(lost, pli_int(g, 0),
                     pli_where(pli_eq(a, b), pli_mul(dy, pli_float(g, 0.5)), dy));
}

// clang-format off
static pli_value *map_gradient(gradient_request *request) {
    pli_value *y = request->node, *dy = request->cotangent, *a = y->args[0], *b = y->args[y->arg_count > 1];
    bool first = request->operand == (y->op == OP_where);
    switch (y->op) {
#define N(value) pli_float(y->graph, value)
// NOLINTNEXTLINE(bugprone-branch-clone): rows of the table may agree
#define MAP(name, arity, types, cost, on_reals, on_integers, d_first, d_last) case OP_##name: return first ? (d_first) : (d_last);
#include "graph/ops.def"
#undef N
    default: return dy; /* a cast */
    }
}
// clang-format on

bool computes_in(map_types types, pli_dtype dtype) {
    if (dtype_is_half(dtype)) return false;
    switch (types) {
    case TYPES_NUMBER: return dtype != PLI_BOOL;
    case TYPES_REAL: return dtype_is_real(dtype);
    case TYPES_BITS: return !dtype_is_real(dtype);
    case TYPES_INTEGER: return dtype_is_integer(dtype);
    case TYPES_U64: return dtype == PLI_U64;
    default: return true;
    }
}

bool unify_operands(pli_value *node, int first, int *rank, const sym **shape) {
    for (int i = first; i < node->arg_count; i++) {
        const pli_value *arg = node->args[i];
        if (arg->rank == 0) continue;
        if (*rank != 0 && *rank != arg->rank)
            return graph_reject(node->graph, "ranks differ (%d and %d)", *rank, arg->rank);
        for (int axis = 0; axis < arg->rank; axis++) {
            shape[axis] = *rank ? graph_unify(node->graph, shape[axis], arg->shape[axis], "sizes")
                                : arg->shape[axis];
            if (!shape[axis]) return false;
        }
        *rank = arg->rank;
    }
    return true;
}

static bool stays_weak(const pli_value *node) {
    for (int i = 0; i < node->arg_count; i++)
        if (!node->args[i]->weak) return false;
    return node->dtype == PLI_F64 || node->dtype == PLI_I64 || node->dtype == PLI_BOOL;
}

static bool infer_map(pli_value *node) {
    const op_def *def = def_of(node);
    pli_dtype dtype = node->args[node->arg_count - 1]->dtype;
    if (!computes_in(def->types, dtype))
        return graph_reject(node->graph, "%s does not take %s", def->name, pli_dtype_name(dtype));
    for (int i = 0; i < node->arg_count; i++) {
        pli_dtype wanted = def->types == TYPES_SELECT && i == 0 ? PLI_BOOL : dtype;
        if (node->args[i]->dtype != wanted)
            return graph_reject(node->graph, "operand %d must be %s, not %s", i + 1,
                                pli_dtype_name(wanted), pli_dtype_name(node->args[i]->dtype));
    }
    node->dtype = def->types == TYPES_COMPARE ? PLI_BOOL : dtype;
    node->weak = stays_weak(node);
    return unify_operands(node, 0, &node->rank, node->shape);
}

#define MAP(op, operands, kinds, effort, reals, integers, ...) \
    const op_def op_##op = {#op,                               \
                            CLASS_MAP,                         \
                            .arity = (operands),               \
                            .infer = infer_map,                \
                            .element = map_element,            \
                            .gradient = map_gradient,          \
                            .types = TYPES_##kinds,            \
                            .cost = (effort),                  \
                            .on_reals = #reals,                \
                            .on_integers = #integers};
#include "graph/ops.def"

static bool infer_cast(pli_value *node) {
    pli_dtype dtype = node->dtype;
    node_copy_type(node, node->args[0]);
    node->dtype = dtype;
    node->weak = stays_weak(node);
    return dtype_is_valid(dtype) || graph_reject(node->graph, "%d is not a dtype", (int)dtype);
}

static scalar cast_element(const op_call *call, const int64_t *index) {
    return scalar_cast(element_of(&call->args[0], index), call->args[0].dtype, call->node->dtype);
}

const op_def op_cast = {"cast",
                        CLASS_MAP,
                        .arity = 1,
                        .infer = infer_cast,
                        .element = cast_element,
                        .gradient = map_gradient,
                        .cost = 1};

/* A cast that keeps a weakly typed value weak. */
static pli_value *convert(pli_value *x, pli_dtype dtype) {
    OPERATION(g, "cast", x);
    if (x->dtype == dtype) return x;
    if (x->op == OP_size && dtype == PLI_I64) return size_value(g, x->attrs[0]);
    return node_make(
        (pli_value){.graph = g, .op = OP_cast, .dtype = dtype, .arg_count = 1, .args = &x});
}

/* A weak value that is cast to f64 must stay f64, so stop_gradient is used to make it strong. */
pli_value *pli_cast(pli_value *x, pli_dtype dtype) {
    x = convert(x, dtype);
    return x && x->weak && dtype == PLI_F64 ? node_of(OP_stop_gradient, PLI_VALUES(x), 0, NULL) : x;
}

static bool infer_bitcast(pli_value *node) {
    const pli_dtype from = node->args[0]->dtype, to = node->dtype;
    if (!infer_cast(node)) return false;
    node->weak = false;
    return (from != PLI_BOOL && to != PLI_BOOL && pli_dtype_size(from) == pli_dtype_size(to)) ||
           graph_reject(node->graph, "the bits of %s cannot be read as %s", pli_dtype_name(from),
                        pli_dtype_name(to));
}

static void evaluate_bitcast(const op_call *call) {
    tensor_copy(call->result->data, call->args[0].dtype, &call->args[0]);
}

const op_def op_bitcast = {
    "bitcast", CLASS_MAP, .arity = 1, .infer = infer_bitcast, .evaluate = evaluate_bitcast,
    .cost = 0};

pli_value *pli_bitcast(pli_value *x, pli_dtype dtype) {
    OPERATION(g, "bitcast", x);
    if (x->dtype == dtype) return x;
    return node_make(
        (pli_value){.graph = g, .op = OP_bitcast, .dtype = dtype, .arg_count = 1, .args = &x});
}

pli_value *widened(pli_value *x) {
    return dtype_is_half(pli_dtype_of(x)) ? pli_cast(x, PLI_F32) : x;
}

/* ---- Promotion ---- */

static int category(pli_dtype dtype) {
    return dtype_is_real(dtype) + dtype_is_real(dtype) + dtype_is_integer(dtype);
}

static pli_dtype promote(pli_dtype a, pli_dtype b) {
    if (!a || category(a) != category(b)) return category(a) > category(b) ? a : b;
    const pli_dtype candidates[] = {a, b, PLI_I16, PLI_I32, PLI_I64, PLI_F32};
    for (int i = 0; i < COUNT_OF(candidates); i++)
        if (dtype_holds(candidates[i], a) && dtype_holds(candidates[i], b)) return candidates[i];
    return PLI_F64; /* no integer holds both u64 and a signed one */
}

/* Tensors decide the dtype. Scalars matter only if they are of a higher category (bool < integer <
 * real), and weak values only if they are higher than both. */
pli_dtype promote_values(int count, pli_value *const *values) {
    enum { TENSORS, SCALARS, WEAK, TIERS };
    pli_dtype tiers[TIERS] = {PLI_NO_DTYPE}, result = PLI_NO_DTYPE;
    for (int i = 0; i < count; i++) {
        int tier = values[i]->weak ? WEAK : values[i]->rank == 0 ? SCALARS : TENSORS;
        tiers[tier] = promote(tiers[tier], values[i]->dtype);
    }
    for (int tier = 0; tier < TIERS; tier++) {
        if (result && category(tiers[tier]) <= category(result)) continue;
        result = result && tier == WEAK && dtype_is_real(tiers[tier]) ? PLI_F32 : tiers[tier];
    }
    return result;
}

/* ---- Arithmetic on sizes ---- */

static const sym *divide_sizes(pli_graph *g, op_id op, const sym *a, const sym *b) {
    if (graph_require(g, b, RELATION_NE, sym_constant(&g->syms, 0), NULL))
        return op == OP_mod ? sym_mod(&g->syms, a, b) : sym_floor_div(&g->syms, a, b);
    graph_reject(g, "division by zero");
    return NULL;
}

/* NULL if the result is not a size. */
static const sym *apply_to_sizes(pli_graph *g, op_id op, pli_dtype dtype, const sym *a,
                                 const sym *b, const sym *c) {
    sym_pool *syms = &g->syms;
    if (dtype_is_real(dtype)) return NULL;
    switch (op) {
    case OP_neg: return sym_times(syms, a, -1);
    case OP_abs: return sym_max(syms, a, sym_times(syms, a, -1));
    case OP_add: return sym_add(syms, a, b);
    case OP_sub: return sym_sub(syms, a, b);
    case OP_mul: return sym_mul(syms, a, b);
    case OP_floor_div:
    case OP_mod: return divide_sizes(g, op, a, b);
    case OP_min: return sym_min(syms, a, b);
    case OP_max: return sym_max(syms, a, b);
    case OP_eq: return sym_eq(syms, a, b);
    case OP_ne: return sym_ne(syms, a, b);
    case OP_lt: return sym_lt(syms, a, b);
    case OP_le: return sym_le(syms, a, b);
    case OP_and: return dtype == PLI_BOOL ? sym_min(syms, a, b) : NULL;
    case OP_or: return dtype == PLI_BOOL ? sym_max(syms, a, b) : NULL;
    case OP_xor: return dtype == PLI_BOOL ? sym_ne(syms, a, b) : NULL;
    case OP_where:
        if (dtype == PLI_BOOL)
            return sym_max(syms, sym_min(syms, a, b),
                           sym_min(syms, sym_sub(syms, sym_constant(syms, 1), a), c));
        return sym_add(syms, sym_mul(syms, a, b),
                       sym_mul(syms, sym_sub(syms, sym_constant(syms, 1), a), c));
    default: return NULL;
    }
}

static pli_value *fold_sizes(pli_graph *g, op_id op, pli_dtype dtype, int count,
                             pli_value *const *args) {
    for (int i = 0; i < count; i++)
        if (args[i]->op != OP_size) return NULL;
    if (op == OP_where && args[0]->dtype != PLI_BOOL) return NULL;
    const sym *size = apply_to_sizes(g, op, dtype, args[0]->attrs[0], args[count > 1]->attrs[0],
                                     args[count - 1]->attrs[0]);
    if (op_table[op]->types == TYPES_COMPARE) dtype = PLI_BOOL;
    if (size && dtype != PLI_BOOL) size = sym_abbreviate(&g->syms, size);
    return size ? node_make((pli_value){
                      .graph = g, .op = OP_size, .dtype = dtype, .attr_count = 1, .attrs = &size})
                : NULL;
}

/* ---- Constructors ---- */

static pli_dtype result_dtype(map_types types, int count, pli_value *const *values) {
    pli_dtype dtype = promote_values(count, values);
    if ((types == TYPES_NUMBER || types == TYPES_INTEGER) && dtype == PLI_BOOL) return PLI_I64;
    if (types == TYPES_U64 && dtype == PLI_I64 && values[0]->weak && values[count - 1]->weak)
        return PLI_U64;
    if (types != TYPES_REAL || dtype_is_real(dtype)) return dtype;
    return values[0]->weak && values[count - 1]->weak ? PLI_F64 : PLI_F32;
}

static pli_value *build(pli_graph *g, op_id op, int count, pli_value *const *values) {
    map_types types = op_table[op]->types;
    int first = types == TYPES_SELECT, rank; /* a condition is not promoted */
    pli_dtype dtype = result_dtype(types, count - first, values + first);
    pli_value *size = fold_sizes(g, op, dtype, count, values);
    if (size) return size;
    if (types == TYPES_SELECT && dtype == PLI_F64 && values[1]->weak && values[2]->weak &&
        !values[0]->weak)
        dtype = PLI_F32;

    const sym *shape[PLI_MAX_RANK];
    if (!broadcast_shape(count, values, &rank, shape)) return NULL;
    pli_value *args[3] = {NULL};
    for (int i = 0; i < count; i++) {
        /* As in PyTorch, only arithmetic takes a scalar at more than the result's precision. */
        bool rounds = types == TYPES_COMPARE || values[i]->rank > 0;
        pli_value *operand = rounds && i >= first ? convert(values[i], dtype) : values[i];
        args[i] = i < first ? operand : convert(operand, dtype_is_half(dtype) ? PLI_F32 : dtype);
        if (values[i]->rank) args[i] = broadcast_to(args[i], rank, shape);
    }
    pli_value *result = node_of(op, count, args, 0, NULL);
    return types == TYPES_COMPARE ? result : convert(result, dtype);
}

static pli_value *map_of(op_id op, int count, pli_value *const *values) {
    pli_graph *g = operation_begin(op_table[op]->name, count, values);
    pli_value *result = g ? build(g, op, count, values) : NULL;
    operation_end(&g);
    return result;
}

#define CONSTRUCTOR_1(name) \
    pli_value *pli_##name(pli_value *a) { return map_of(OP_##name, PLI_VALUES(a)); }
#define CONSTRUCTOR_2(name)                             \
    pli_value *pli_##name(pli_value *a, pli_value *b) { \
        return map_of(OP_##name, PLI_VALUES(a, b));     \
    }
#define CONSTRUCTOR_3(name)                                                   \
    pli_value *pli_##name(pli_value *condition, pli_value *a, pli_value *b) { \
        return map_of(OP_##name, PLI_VALUES(condition, a, b));                \
    }
#define MAP(name, arity, ...) CONSTRUCTOR_##arity(name)
#include "graph/ops.def"

pli_value *pli_gt(pli_value *a, pli_value *b) {
    OPERATION(g, "gt", a, b);
    return pli_lt(b, a);
}

pli_value *pli_ge(pli_value *a, pli_value *b) {
    OPERATION(g, "ge", a, b);
    return pli_le(b, a);
}

pli_value *pli_not(pli_value *a) {
    OPERATION(g, "not", a);
    pli_value *zero = pli_int(g, 0);
    return pli_xor(a, a->dtype == PLI_BOOL ? pli_eq(zero, zero) : pli_int(g, -1));
}
