/* Takes a mask apart, into conditions that need no buffer of queries by keys. Every value here is
 * spread, as factors.h describes. */
#include "passes/attention.h"

#include "base/scalar.h"

enum { FUEL = 4000, LARGEST_OFFSET = 1 << 30 };

mask_reader mask_reader_for(const attention_match *m) { return (mask_reader){m, FUEL}; }

const sym *query_count(const attention_match *m) {
    return m->query ? m->softmax.size[__builtin_ctz(m->query)]
                    : sym_constant(syms_of(m->softmax.node), 1);
}

const sym *key_count(const attention_match *m) { return m->softmax.size[m->key]; }

static const sym *reach_of(const attention_match *m) {
    return sym_max(syms_of(m->softmax.node), key_count(m), query_count(m));
}

const sym *distance_count(const attention_match *m) {
    sym_pool *syms = syms_of(m->softmax.node);
    return sym_plus(syms, sym_times(syms, reach_of(m), 2), 1);
}

/* The key that lines up with the first query. */
static const sym *first_position(const attention_match *m) {
    return sym_sub(syms_of(m->softmax.node), key_count(m), query_count(m));
}

static bool depends_on_tokens(const attention_match *m, const pli_value *x) {
    return varying_factors(x) & (m->query | factor_bit(m->key));
}

bool depends_on_pairs(const attention_match *m, const pli_value *x) {
    return varying_factors(x) & m->query && varying_factors(x) & factor_bit(m->key);
}

pli_value *without_expands(pli_value *x) {
    while (x->op == OP_expand) x = x->args[0];
    return x;
}

/* ---- Values that are one constant, or one of two ---- */

static scalar apply(const pli_value *node, const scalar *operands) {
    return map_result(node->op, node->args[node->arg_count - 1]->dtype, node->dtype, operands);
}

bool constant_value(mask_reader *r, const pli_value *x, scalar *value) {
    while (def_of(x)->kind == CLASS_VIEW) x = x->args[0];
    value->real = x->literal;
    if (def_of(x)->kind != CLASS_MAP)
        return x->op == OP_literal || pli_constant_size(x, &value->integer);
    scalar operands[3];
    for (int i = 0; i < x->arg_count; i++)
        if (r->fuel-- <= 0 || !constant_value(r, x->args[i], &operands[i])) return false;
    *value = apply(x, operands);
    return true;
}

static bool is_negation(const pli_value *x) {
    return x->op == OP_xor && x->dtype == PLI_BOOL && x->args[1]->op == OP_size &&
           sym_is(x->args[1]->attrs[0], 1);
}

pli_value *negated(pli_value *condition) {
    return condition && is_negation(condition) ? condition->args[0] : pli_not(condition);
}

/* Two conditions give four results. If three agree, a conjunction chooses the fourth. */
static two_values of_two_conditions(pli_value *const *conditions, const scalar *results) {
    for (int odd = 0; odd < 4; odd++) {
        const scalar usual = results[odd ^ 1];
        if (results[odd ^ 2].integer != usual.integer || results[odd ^ 3].integer != usual.integer)
            continue;
        return (two_values){pli_and(odd & 1 ? conditions[0] : negated(conditions[0]),
                                    odd & 2 ? conditions[1] : negated(conditions[1])),
                            {usual, results[odd]}};
    }
    return (two_values){0};
}

/* Evaluates an elementwise op for each outcome of its operands' conditions. */
static two_values of_operands(mask_reader *r, const pli_value *x) {
    scalar operands[4][3], results[4];
    pli_value *conditions[2];
    int count = 0;
    for (int i = 0; i < x->arg_count; i++) {
        two_values operand = {0};
        const bool is_constant = constant_value(r, x->args[i], operand.values);
        if (!is_constant) operand = as_two_values(r, x->args[i]);
        if (!is_constant && (!operand.condition || count == 2)) return (two_values){0};
        for (int outcome = 0; outcome < 4; outcome++)
            operands[outcome][i] = operand.values[!is_constant && outcome >> count & 1];
        if (!is_constant) conditions[count++] = operand.condition;
    }
    for (int outcome = 0; outcome < 4; outcome++) results[outcome] = apply(x, operands[outcome]);
    return count == 2   ? of_two_conditions(conditions, results)
           : count == 1 ? (two_values){conditions[0], {results[0], results[1]}}
                        : (two_values){0};
}

two_values as_two_values(mask_reader *r, pli_value *x) {
    x = without_expands(x);
    two_values found = {0};
    if (def_of(x)->kind == CLASS_MAP && r->fuel-- > 0) found = of_operands(r, x);
    if (found.condition || x->dtype != PLI_BOOL) return found;
    return (two_values){x, {{.integer = 0}, {.integer = 1}}};
}

/* ---- Formulas of the distance from a query to a key ---- */

/* An integer that is a sum of multiples of the query's and the key's index, and a rest that depends
 * on neither. Indices are taken to fit in 32 bits. */
typedef struct {
    bool is_linear;
    int64_t per_query, per_key;
    const sym *rest; /* NULL unless it is a size */
} linear_form;

static bool is_index(const pli_value *x) {
    return x->op == OP_reshape && x->args[0]->op == OP_iota &&
           __builtin_popcount(varying_factors(x)) == 1;
}

static linear_form plus_multiple(sym_pool *syms, linear_form a, int64_t sign, linear_form b) {
    return (linear_form){
        a.is_linear && b.is_linear, wrap_add(a.per_query, wrap_mul(sign, b.per_query)),
        wrap_add(a.per_key, wrap_mul(sign, b.per_key)),
        a.rest && b.rest ? sym_add(syms, a.rest, sym_times(syms, b.rest, sign)) : NULL};
}

/* Adding such sizes cannot overflow. */
static bool is_modest(const sym *size) {
    bool modest =
        size->term_count <= 4 && int_max(size->constant, ~size->constant) < LARGEST_OFFSET;
    for (int i = 0; modest && i < size->term_count; i++)
        modest = int_max(size->terms[i].coefficient, ~size->terms[i].coefficient) < LARGEST_OFFSET;
    return modest;
}

static linear_form as_linear(mask_reader *r, pli_value *x) {
    const attention_match *m = r->match;
    sym_pool *syms = syms_of(x);
    const linear_form zero = {true, .rest = sym_constant(syms, 0)};
    x = without_expands(x);
    linear_form form = {0};
    if ((x->dtype == PLI_I32 || x->dtype == PLI_I64) && r->fuel-- > 0) {
        if (x->op == OP_size) form = (linear_form){true, .rest = x->attrs[0]};
        if (x->op == OP_cast) form = as_linear(r, x->args[0]);
        if (x->op == OP_neg) form = plus_multiple(syms, zero, -1, as_linear(r, x->args[0]));
        if (x->op == OP_add || x->op == OP_sub)
            form = plus_multiple(syms, as_linear(r, x->args[0]), x->op == OP_add ? 1 : -1,
                                 as_linear(r, x->args[1]));
        if (is_index(x) && depends_on_tokens(m, x))
            form = (linear_form){true, varying_factors(x) == m->query,
                                 varying_factors(x) != m->query, zero.rest};
    }
    if (form.rest && !is_modest(form.rest)) form.rest = NULL;
    form.is_linear |= dtype_is_integer(x->dtype) && !depends_on_tokens(m, x);
    return form;
}

/* An integer itself, or for a comparison its right side less its left. */
static linear_form linear_content(mask_reader *r, pli_value *x) {
    if (def_of(x)->kind != CLASS_MAP || def_of(x)->types != TYPES_COMPARE) return as_linear(r, x);
    return plus_multiple(syms_of(x), as_linear(r, x->args[1]), -1, as_linear(r, x->args[0]));
}

/* For each entry of a position bias, the key's index less the query's. */
static pli_value *distances(const attention_match *m) {
    pli_graph *g = m->softmax.node->graph;
    return pli_add(iota_along(g, m->softmax.rank, m->key, distance_count(m)),
                   size_value(g, sym_sub(&g->syms, first_position(m), reach_of(m))));
}

/* Within a formula that is known to depend on the distance alone, the query may be taken as 0. */
static pli_value *along_distances(mask_reader *r, pli_value *x, bool is_known) {
    const attention_match *m = r->match;
    x = without_expands(x);
    if (!depends_on_tokens(m, x)) return x;
    if (is_index(x) && is_known)
        return varying_factors(x) == m->query ? pli_int(x->graph, 0) : distances(m);
    if (def_of(x)->kind != CLASS_MAP || r->fuel-- <= 0) return NULL;
    if (!is_known) {
        const linear_form form = linear_content(r, x);
        is_known = form.is_linear && wrap_add(form.per_query, form.per_key) == 0;
    }
    pli_value *args[3];
    for (int i = 0; i < x->arg_count; i++) args[i] = along_distances(r, x->args[i], is_known);
    return map_spread(x, args);
}

pli_value *by_distance(mask_reader *r, pli_value *x) { return along_distances(r, x, false); }

/* ---- Conjunctions ---- */

static void require_too(pli_value **all, pli_value *condition) {
    *all = *all ? pli_and(*all, condition) : condition;
}

/* Sets `causal` or `window` from a bound on the distance. Returns whether that says all of it. */
static bool take_bound(mask_reader *r, pli_value *condition, bool takes_window, mask_parts *parts) {
    const bool negates = is_negation(condition);
    pli_value *test = without_expands(negates ? condition->args[0] : condition);
    if (test->op != OP_lt && test->op != OP_le) return false;
    const linear_form form = linear_content(r, test);
    if (!form.is_linear || !form.rest || wrap_add(form.per_query, form.per_key) != 0) return false;

    /* The condition is `slack + sign * (key - position) >= 0`. */
    sym_pool *syms = syms_of(test);
    if (form.per_key != 1 && form.per_key != -1) return false;
    const int64_t sign = negates ? -form.per_key : form.per_key;
    const sym *slack = sym_plus(syms, sym_times(syms, form.rest, negates ? -1 : 1),
                                -(int64_t)((test->op == OP_lt) != negates));
    slack = sym_add(syms, slack, sym_times(syms, first_position(r->match), sign));
    const sym *zero = sym_constant(syms, 0);
    if (sign < 0) {
        parts->causal |= sym_prove_le(syms, slack, zero) == PLI_YES;
        return slack == zero;
    }
    if (!takes_window || parts->window || sym_prove_le(syms, zero, slack) != PLI_YES) return false;
    parts->window = sym_plus(syms, slack, 1);
    return true;
}

/* Whether a cast keeps every number but zero from becoming zero. */
static bool keeps_nonzero(const pli_value *cast) {
    const pli_dtype from = cast->args[0]->dtype;
    return dtype_holds(cast->dtype, from) || cast->dtype == PLI_BOOL || cast->dtype == PLI_BF16 ||
           (dtype_is_real(cast->dtype) && !dtype_is_real(from));
}

static bool is_zero(mask_reader *r, const pli_value *x) {
    scalar value;
    return constant_value(r, x, &value) && !scalar_cast(value, x->dtype, PLI_BOOL).integer;
}

enum { MOST_CONDITIONS = 32 };

typedef struct {
    int count;
    pli_value *items[MOST_CONDITIONS];
} condition_list;

/* Lists conditions that together say that x is not zero. A product is zero where a factor is. */
static void list_conditions(mask_reader *r, pli_value *x, condition_list *list) {
    if (!x) return;
    x = without_expands(x);
    const pli_value *denied = is_negation(x) ? without_expands(x->args[0]) : NULL;
    if (r->fuel-- > 0) {
        if ((x->op == OP_cast && keeps_nonzero(x)) || (x->op == OP_ne && is_zero(r, x->args[1]))) {
            list_conditions(r, x->args[0], list);
            return;
        }
        if (denied && denied->op == OP_eq && is_zero(r, denied->args[1])) {
            list_conditions(r, denied->args[0], list);
            return;
        }
        if (x->op == OP_mul || (x->op == OP_and && x->dtype == PLI_BOOL) ||
            (x->op == OP_where && is_zero(r, x->args[2]))) {
            list_conditions(r, x->args[0], list);
            list_conditions(r, x->args[1], list);
            return;
        }
    }
    scalar value;
    if (constant_value(r, x, &value) && !is_zero(r, x)) return;
    pli_value *condition = pli_cast(x, PLI_BOOL);
    const two_values two = condition ? as_two_values(r, condition) : (two_values){0};
    if (two.condition && two.values[0].integer != two.values[1].integer) {
        pli_value *simpler = two.values[1].integer ? two.condition : negated(two.condition);
        if (simpler != condition && r->fuel > 0) {
            list_conditions(r, simpler, list);
            return;
        }
    }
    if (list->count < MOST_CONDITIONS) list->items[list->count++] = NULL;
    require_too(&list->items[list->count - 1], condition);
}

void split_mask(mask_reader *r, pli_value *mask, mask_parts *parts) {
    const attention_match *m = r->match;
    condition_list list = {0};
    list_conditions(r, mask, &list);
    if (graph_failed(m->softmax.node->graph)) return;
    /* The kernel's window also hides later keys, so it needs causality to be known first. */
    for (int i = 0; i < list.count; i++) take_bound(r, list.items[i], false, parts);
    for (int i = 0; i < list.count; i++) {
        pli_value *condition = list.items[i];
        if (!depends_on_pairs(m, condition)) {
            require_too(varying_factors(condition) & m->query ? &parts->of_queries
                                                              : &parts->of_keys,
                        condition);
        } else if (!take_bound(r, condition, parts->causal, parts)) {
            pli_value *table = by_distance(r, condition);
            require_too(table ? &parts->of_distances : &parts->of_pairs, table ? table : condition);
        }
    }
}
