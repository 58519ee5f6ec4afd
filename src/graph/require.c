/* Requirements on a graph's sizes, and bounds on its indices. Each is proved while the graph is
 * built if possible, and otherwise checked in every call. */
#include "graph/graph.h"

#include <string.h>

enum { RANGE_DEPTH = 12 };

static pli_proof opposite(pli_proof proof) {
    return proof == PLI_UNKNOWN ? proof : proof == PLI_YES ? PLI_NO : PLI_YES;
}

static pli_proof prove(sym_pool *syms, const sym *left, relation kind, const sym *right) {
    if (kind == RELATION_LE) return sym_prove_le(syms, left, right);
    if (kind == RELATION_EQ) return sym_prove_eq(syms, left, right);
    if (kind == RELATION_NE) return opposite(sym_prove_eq(syms, left, right));
    const sym *zero = sym_constant(syms, 0);
    pli_proof nonzero = prove(syms, right, RELATION_NE, zero);
    return nonzero == PLI_YES ? sym_prove_eq(syms, sym_mod(syms, left, right), zero) : nonzero;
}

/* Whether this key has been seen before in the open block. A new key is recorded. */
static bool is_repeat(pli_graph *graph, const void *key, size_t bytes) {
    map *known = &open_rules(graph)->known;
    if (map_get(known, key, bytes)) return true;
    return !map_put(known, &graph->memory, key, bytes, graph) && !graph_out_of_memory(graph);
}

bool graph_add_requirement(pli_graph *graph, graph_requirement rule) {
    pli_proof proof = prove(&graph->syms, rule.left, rule.kind, rule.right);
    if (proof == PLI_YES || sym_is(rule.count, 0)) return true;
    if (rule.count->min > 0) rule.count = sym_constant(&graph->syms, 1);
    if (proof == PLI_NO && rule.count->min > 0) return false;
    intptr_t key[] = {rule.kind, (intptr_t)rule.left, (intptr_t)rule.right, (intptr_t)rule.count};
    if (is_repeat(graph, key, sizeof key)) return true;
    rule.what = rule.what ? arena_string(&graph->memory, rule.what) : graph_context(graph);
    return (rule.what && VEC_PUSH(&graph->memory, &open_rules(graph)->requirements, rule)) ||
           graph_out_of_memory(graph);
}

bool graph_require(pli_graph *graph, const sym *left, relation kind, const sym *right,
                   const sym *count) {
    return graph_add_requirement(
        graph, (graph_requirement){kind, left, right, count ? count : sym_constant(&graph->syms, 1),
                                   NULL});
}

const sym *graph_unify(pli_graph *graph, const sym *a, const sym *b, const char *what) {
    if (a == b) return a;
    if (graph_require(graph, a, RELATION_EQ, b, NULL))
        return sym_is_constant(b) || (!sym_is_constant(a) && b->weight < a->weight) ? b : a;
    graph_reject(graph, "%s differ (%s and %s)", what, graph_show(graph, a), graph_show(graph, b));
    return NULL;
}

/* ---- The values that an integer tensor can hold ---- */

typedef struct {
    const sym *min, *max; /* either may be NULL, for unknown */
    bool exact;           /* both ends occur, unless the tensor is empty */
    const sym *reached;   /* likewise, the greatest element is at least this; it may be NULL */
} value_range;

static const sym *both(sym_pool *syms, const sym *(*combine)(sym_pool *, const sym *, const sym *),
                       const sym *a, const sym *b) {
    return a && b ? combine(syms, a, b) : NULL;
}

static const sym *either(sym_pool *syms,
                         const sym *(*combine)(sym_pool *, const sym *, const sym *), const sym *a,
                         const sym *b) {
    return a && b ? combine(syms, a, b) : a ? a : b;
}

static value_range range_of(const pli_value *x, int depth);

/* Tensor arithmetic wraps. A sum that ends in range is right all the same, but min, max and where
 * would see the wrapped value, so they trust only sums that cannot overflow. */
static value_range unwrapped_range_of(const pli_value *x, int depth) {
    value_range range = range_of(x, depth);
    while (def_of(x)->kind == CLASS_VIEW) x = x->args[0];
    bool may_wrap = x->op == OP_add || x->op == OP_sub || x->op == OP_mul;
    return may_wrap && range.min && (range.min->min == INT64_MIN || range.max->max == INT64_MAX)
               ? (value_range){0}
               : range;
}

static value_range range_of_arithmetic(const pli_value *x, value_range a, value_range b) {
    sym_pool *syms = syms_of(x);
    if (!a.min || !a.max || !b.min || !b.max) return (value_range){0};
    bool exact = a.exact && b.exact && (a.min == a.max || b.min == b.max);
    if (x->op == OP_add)
        return (value_range){sym_add(syms, a.min, b.min), sym_add(syms, a.max, b.max), exact,
                             a.exact   ? sym_add(syms, a.max, b.min)
                             : b.exact ? sym_add(syms, a.min, b.max)
                                       : NULL};
    if (x->op == OP_sub)
        return (value_range){sym_sub(syms, a.min, b.max), sym_sub(syms, a.max, b.min),
                             .exact = exact};
    if (a.min->min < 0 || b.min->min < 0) return (value_range){0};
    return (value_range){sym_mul(syms, a.min, b.min), sym_mul(syms, a.max, b.max), .exact = exact};
}

static value_range range_of_choice(const pli_value *x, int depth) {
    sym_pool *syms = syms_of(x);
    value_range a = unwrapped_range_of(x->args[x->arg_count - 2], depth),
                b = unwrapped_range_of(x->args[x->arg_count - 1], depth);
    if (x->op == OP_min)
        return (value_range){both(syms, sym_min, a.min, b.min), either(syms, sym_min, a.max, b.max),
                             .exact = false};
    if (x->op == OP_max)
        return (value_range){either(syms, sym_max, a.min, b.min), both(syms, sym_max, a.max, b.max),
                             .exact = false};
    return (value_range){both(syms, sym_min, a.min, b.min), both(syms, sym_max, a.max, b.max),
                         .exact = false};
}

static value_range range_of_quotient(const pli_value *x, int depth) {
    const value_range a = unwrapped_range_of(x->args[0], depth),
                      b = unwrapped_range_of(x->args[1], depth);
    if (!a.min || !a.max || !b.min || b.min != b.max || b.min->min <= 0) return (value_range){0};
    return (value_range){sym_floor_div(syms_of(x), a.min, b.min),
                         sym_floor_div(syms_of(x), a.max, b.min), .exact = false};
}

/* These results are positions along the last axis of their op's first operand. */
static value_range range_of_result(const pli_value *x) {
    const pli_value *tuple = x->args[0];
    const bool permutes = tuple->op == OP_argsort ||
                          (tuple->op == OP_group_by && !sym_is(x->attrs[0], GROUP_BY_OFFSETS));
    if (!permutes && tuple->op != OP_top_k && tuple->op != OP_sample) return (value_range){0};
    const pli_value *operand = tuple->args[0];
    return (value_range){sym_constant(syms_of(x), 0),
                         sym_plus(syms_of(x), operand->shape[operand->rank - 1], -1),
                         .exact = permutes};
}

/* As if x's dtype held every integer. */
static value_range unbounded_range_of(const pli_value *x, int depth) {
    sym_pool *syms = syms_of(x);
    value_range range = {0};
    switch (x->op) {
    case OP_cast: return unwrapped_range_of(x->args[0], depth);
    case OP_size: return (value_range){x->attrs[0], x->attrs[0], .exact = true};
    case OP_iota:
        return (value_range){sym_constant(syms, 0), sym_plus(syms, x->shape[0], -1), .exact = true};
    case OP_reshape:
    case OP_permute:
    case OP_expand: return range_of(x->args[0], depth);
    case OP_slice:
        range = range_of(x->args[0], depth);
        return (value_range){range.min, range.max, .exact = false};
    case OP_add:
    case OP_sub:
    case OP_mul:
        return range_of_arithmetic(x, range_of(x->args[0], depth), range_of(x->args[1], depth));
    case OP_min:
    case OP_max:
    case OP_where: return range_of_choice(x, depth);
    case OP_mod:
        range = unwrapped_range_of(x->args[1], depth);
        if (!range.min || !range.max || range.min->min <= 0) return (value_range){0};
        return (value_range){sym_constant(syms, 0), sym_plus(syms, range.max, -1), .exact = false};
    case OP_floor_div: return range_of_quotient(x, depth);
    case OP_result: return range_of_result(x);
    case OP_amin:
    case OP_amax:
        if (x->args[0]->shape[x->attrs[0]->constant]->min > 0)
            range = unwrapped_range_of(x->args[0], depth);
        return (value_range){range.min, range.max, .exact = false};
    default: return range;
    }
}

/* A narrow integer may have wrapped unless its range is known to fit its dtype, and then has the
 * range of that. */
static value_range range_of(const pli_value *x, int depth) {
    if (dtype_is_real(x->dtype) || x->dtype == PLI_U64) return (value_range){0};
    value_range range = depth > 0 ? unbounded_range_of(x, depth - 1) : (value_range){0};
    range.exact |= range.min && range.min == range.max;
    if (x->dtype == PLI_I64) return range;
    const int64_t min = reduction_identity(OP_amax, x->dtype).integer,
                  max = reduction_identity(OP_amin, x->dtype).integer;
    if (range.min && range.max && range.min->min >= min && range.max->max <= max) return range;
    return (value_range){sym_constant(syms_of(x), min), sym_constant(syms_of(x), max),
                         .exact = false};
}

/* For a window whose start is clamped to [0, max(limit - length, 0)], as in JAX. The window is then
 * inside unless it is too long, which depends on sizes alone. */
static bool only_length_can_exceed(sym_pool *syms, value_range range, const sym *limit) {
    const sym *slack = range.reached ? sym_sub(syms, range.max, range.reached) : NULL;
    if (!slack || slack->kind != SYM_MAX || !(sym_is(slack->a, 0) || sym_is(slack->b, 0)))
        return false;
    const sym *last = sym_add(syms, range.reached, sym_add(syms, slack->a, slack->b));
    return sym_prove_le(syms, sym_plus(syms, last, 1), limit) == PLI_YES;
}

/* Devices check i32 and i64. A u64 that no i64 holds is beyond every limit. */
static pli_value *checkable(pli_value *x) {
    if (x->dtype == PLI_U64) x = pli_min(x, pli_int(x->graph, INT64_MAX));
    return pli_dtype_of(x) == PLI_I32 ? x : pli_cast(x, PLI_I64);
}

bool graph_add_check(pli_graph *graph, graph_check check) {
    check.value = checkable(check.value);
    if (!check.value) return false;
    const void *key[] = {check.value, check.min, check.limit};
    if (is_repeat(graph, key, sizeof key)) return true;
    check.what = arena_string(&graph->memory, check.what);
    return (check.what && VEC_PUSH(&graph->memory, &open_rules(graph)->checks, check)) ||
           graph_out_of_memory(graph);
}

static bool only_rearranges(const pli_value *x) {
    return x->op == OP_reshape || x->op == OP_expand || x->op == OP_permute ||
           (x->op == OP_cast && x->args[0]->dtype == PLI_I32 && x->dtype == PLI_I64);
}

bool graph_bound(pli_value *x, const sym *min, const sym *limit, const char *noun) {
    if (!x) return false;
    pli_graph *graph = x->graph;
    sym_pool *syms = &graph->syms;
    while (only_rearranges(x)) x = x->args[0];
    if (graph_failed(graph)) return false;
    value_range range = range_of(x, RANGE_DEPTH);
    const sym *end = range.min && range.max ? sym_plus(syms, range.max, 1) : NULL;
    /* The bounds overflow, so treat the range as unknown. */
    if (syms->status == PLI_ERROR_ARGUMENT) {
        syms->status = PLI_OK;
        end = NULL;
    }
    if (end && !range.exact && sym_prove_le(syms, min, range.min) == PLI_YES &&
        only_length_can_exceed(syms, range, limit)) {
        range = (value_range){range.min, range.reached, .exact = true};
        end = sym_plus(syms, range.max, 1);
    }
    if (end && range.exact) {
        const sym *count = count_of(x);
        return (graph_require(graph, min, RELATION_LE, range.min, count) &&
                graph_require(graph, end, RELATION_LE, limit, count)) ||
               graph_reject(graph, "%s values from %s to %s are outside [%s, %s)", noun,
                            graph_show(graph, range.min), graph_show(graph, range.max),
                            graph_show(graph, min), graph_show(graph, limit));
    }
    if (end && sym_prove_le(syms, min, range.min) == PLI_YES &&
        sym_prove_le(syms, end, limit) == PLI_YES)
        return true;
    text_buffer what = {0};
    text_printf(&what, "%s: %s", graph_context(graph), noun);
    bool added = what.failed ? graph_out_of_memory(graph)
                             : graph_add_check(graph, (graph_check){x, min, limit, what.bytes});
    text_free(&what);
    return added;
}

/* ---- The public functions ---- */

pli_proof pli_prove(const pli_value *condition) {
    if (!condition || condition->op != OP_size) return PLI_UNKNOWN;
    sym_pool *syms = syms_of(condition);
    pli_proof is_zero = sym_prove_eq(syms, condition->attrs[0], sym_constant(syms, 0));
    graph_failed(condition->graph);
    return opposite(is_zero);
}

/* The terms of x with this sign, made positive. */
static const sym *side_of(sym_pool *syms, const sym *x, int sign) {
    const sym *side = sym_times(
        syms, sym_constant(syms, (x->constant < 0) == (sign < 0) ? x->constant : 0), sign);
    for (int i = 0; i < x->term_count; i++)
        if ((x->terms[i].coefficient < 0) == (sign < 0))
            side = sym_add(syms, side,
                           sym_times(syms,
                                     sym_times(syms, x->terms[i].monomial, x->terms[i].coefficient),
                                     sign));
    return side;
}

void pli_require(pli_value *condition, const char *what) {
    if (!condition) return;
    pli_graph *graph = condition->graph;
    sym_pool *syms = &graph->syms;
    if (condition->op != OP_size || why_unusable(graph, condition)) {
        graph_reject(graph, "require: the condition %s",
                     condition->op != OP_size ? "must compare sizes, not tensors"
                                              : why_unusable(graph, condition));
        return;
    }
    const sym *holds = condition->attrs[0];
    graph_requirement rule = {RELATION_NE, holds, sym_constant(syms, 0), sym_constant(syms, 1),
                              what};
    /* A plain comparison is kept as its two sides, which the message then shows. */
    bool negated =
        holds->constant == 1 && holds->term_count == 1 && holds->terms[0].coefficient == -1;
    const sym *test = negated ? holds->terms[0].monomial : holds;
    if (test->kind == SYM_IS_ZERO || test->kind == SYM_NONNEGATIVE) {
        bool ordered = test->kind == SYM_NONNEGATIVE;
        int sign = ordered && !negated ? -1 : 1;
        rule.kind = ordered ? RELATION_LE : negated ? RELATION_NE : RELATION_EQ;
        rule.left = sym_plus(syms, side_of(syms, test->a, sign), ordered && negated);
        rule.right = side_of(syms, test->a, -sign);
    }
    keep_open_blocks(graph);
    if (!graph_add_requirement(graph, rule))
        graph_reject(graph, "%s: this can never hold", what ? what : "require");
    graph_failed(graph);
}

void pli_check(pli_value *x, pli_value *min, pli_value *limit, const char *what) {
    pli_graph *graph = pli_graph_of(x);
    if (!graph || graph_failed(graph)) return;
    if (!dtype_is_integer(x->dtype) || why_unusable(graph, x)) {
        graph_reject(graph, "check: the tensor %s",
                     dtype_is_integer(x->dtype) ? why_unusable(graph, x) : "must hold integers");
        return;
    }
    graph_check check = {x, size_of(graph, min, "min"), size_of(graph, limit, "limit"),
                         what ? what : "check: the value"};
    keep_open_blocks(graph);
    if (check.min && check.limit) graph_add_check(graph, check);
}
