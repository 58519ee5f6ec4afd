/* Replaces spelled-out attention with the attention op. See attention.h. */
#include "passes/attention.h"
#include "passes/recognize.h"

#include <math.h>
#include <string.h>

/* ---- From spread values to the op's axes ---- */

typedef struct {
    const attention_match *m;
    pli_graph *g;
    factor_set batch, kv_heads, heads, key, depth;
    pli_value *args[ATTENTION_OPERANDS];
} builder;

/* The factors with keys of their own are the batch, but for the last, which gives the kv heads. The
 * heads are that one, and the factors besides the queries that share their keys. A lone factor that
 * masks vary along is taken for the batch, since they could not be merged with the heads in place.
 */
static builder builder_for(const attention_match *m, factor_set of_masks) {
    builder b = {m, m->softmax.node->graph, .key = factor_bit(m->key),
                 .depth = factor_bit(m->softmax.count)};
    const factor_set outer = factors_of(&m->softmax) & ~b.key & ~m->query;
    const factor_set own = outer & (factors_of(&m->keys) | factors_of(&m->values));
    b.kv_heads =
        __builtin_popcount(own) > 1 || own & ~of_masks ? factor_bit(31 - __builtin_clz(own)) : 0;
    b.batch = own & ~b.kv_heads;
    b.heads = outer & ~b.batch;
    return b;
}

/* Lists the factors of each axis in turn, the kv heads first within theirs, and then all others. */
static void order_factors(const builder *b, int count, const factor_set *axes, int *order) {
    factor_set left = factor_bit(b->m->softmax.rank) - 1;
    for (int axis = 0; axis <= count; axis++)
        for (factor_set next; (next = left & (axis < count ? axes[axis] : left));) {
            *order = __builtin_ctz(next & b->kv_heads ? b->kv_heads : next);
            left &= ~factor_bit(*order++);
        }
}

#define AXES_OF(...) PLI_LIST_OF(factor_set, __VA_ARGS__)

/* Broadcasts x to the factors of each axis, and merges those. The last axis has one factor, with
 * `last` entries. */
static pli_value *with_axes(const builder *b, pli_value *x, const sym *last, int count,
                            const factor_set *axes) {
    sym_pool *syms = &b->g->syms;
    const int rank = b->m->softmax.rank;
    const sym *sizes[PLI_MAX_RANK], *shape[PLI_MAX_RANK];
    for (int f = 0; f < rank; f++) sizes[f] = sym_constant(syms, 1);
    for (int axis = 0; axis < count; axis++) {
        shape[axis] = sym_constant(syms, 1);
        for (factor_set rest = axes[axis]; rest; rest &= rest - 1) {
            const int f = __builtin_ctz(rest);
            sizes[f] = axis == count - 1 ? last : b->m->softmax.size[f];
            shape[axis] = sym_mul(syms, shape[axis], sizes[f]);
        }
    }
    int order[PLI_MAX_RANK];
    order_factors(b, count, axes, order);
    return reshape_to(pli_permute(broadcast_to(x, rank, sizes), rank, order), count, shape);
}

static pli_value *as_scores(const builder *b, pli_value *x) {
    return with_axes(b, x, key_count(b->m), AXES_OF(b->batch, b->heads, b->m->query, b->key));
}

static pli_value *as_queries(const builder *b, pli_value *x, const sym *depth) {
    return with_axes(b, x, depth, AXES_OF(b->batch, b->m->query, b->heads, b->depth));
}

static pli_value *as_keys(const builder *b, pli_value *x, const sym *depth) {
    return with_axes(b, x, depth, AXES_OF(b->batch, b->key, b->kv_heads, b->depth));
}

/* The inverse of as_queries. y has the factors of the second matmul, in another order. */
static pli_value *spread_result(const builder *b, pli_value *y) {
    placement p = b->m->result;
    order_factors(b, AXES_OF(b->batch, b->m->query, b->heads, b->depth), p.order);
    return y && regroup(&p, y) ? spread_view(p) : NULL;
}

/* ---- Masks and biases ---- */

static pli_value *sum_of(pli_value *a, pli_value *b) { return a && b ? pli_add(a, b) : a ? a : b; }

static pli_value *fill_where_false(pli_value *mask, double fill) {
    return mask ? term_as_bias(&(score_term){mask, .fill = fill}) : NULL;
}

/* Keys after the last visible one are skipped. A row that sees none keeps them all. */
static pli_value *key_lengths_for(const builder *b, pli_value *of_keys) {
    pli_value *keys = size_value(b->g, key_count(b->m)), *zero = pli_int(b->g, 0);
    const factor_set heads = varying_factors(of_keys) & b->heads ? b->heads : 0;
    pli_value *visible = with_axes(b, of_keys, key_count(b->m), AXES_OF(b->batch, heads, b->key));
    pli_value *ends = pli_add(iota_of(b->g, key_count(b->m)), pli_int(b->g, 1));
    pli_value *lengths = pli_amax(pli_where(visible, ends, zero), 2);
    lengths = pli_amax(pli_where(pli_gt(lengths, zero), lengths, keys), 1);
    return pli_min(pli_max(lengths, zero), keys); /* which proves their range */
}

typedef struct {
    mask_parts masks;
    pli_value *bias, *table;
    bool averages; /* a query that sees no key gives the mean of the values, rather than NaN */
} score_plan;

/* A mask hides keys if its fill is minus infinity, or is far below any score and stands alone. Any
 * other is added, since then the sums decide among the masked keys. */
static bool plan_scores(const attention_match *m, const score_form *form, score_plan *plan) {
    for (const score_term *term = form->terms; term < form->terms + form->term_count; term++) {
        mask_reader r = mask_reader_for(m);
        plan->averages = form->term_count == 1 && !term->bias && isfinite(term->fill) &&
                         term->fill <= (term->replaces ? BELOW_ANY_SCORE : ABSORBS_ANY_SCORE);
        const bool hides = term->mask && (plan->averages || term->fill == -INFINITY);
        if (!hides && !is_additive(term)) return false;
        if (hides) split_mask(&r, term->mask, &plan->masks);
        pli_value *bias = hides ? term->bias : term_as_bias(term);
        pli_value *table = bias && depends_on_pairs(m, bias) ? by_distance(&r, bias) : NULL;
        plan->table = sum_of(plan->table, table);
        plan->bias = sum_of(plan->bias, table ? NULL : bias);
    }
    plan->table = sum_of(plan->table, fill_where_false(plan->masks.of_distances, -INFINITY));
    return true;
}

/* Sets the op's masks and biases. Returns whether some query may then see no key. */
static bool set_score_operands(builder *b, score_plan *plan) {
    mask_parts *masks = &plan->masks;
    /* The kernel measures distances from a row's last key, which key lengths would move. */
    const bool has_positions = masks->causal || plan->table;
    if (masks->of_keys && !has_positions)
        b->args[ATTENTION_KEY_LENGTHS] = key_lengths_for(b, masks->of_keys);
    /* As a bias, a mask of keys alone gives the mean by itself. */
    if (plan->averages && !has_positions && !masks->of_pairs && !masks->of_queries) {
        b->args[ATTENTION_BIAS] = as_scores(b, fill_where_false(masks->of_keys, -0x1p100));
        return false;
    }
    pli_value *mask = masks->of_keys && masks->of_pairs ? pli_and(masks->of_keys, masks->of_pairs)
                      : masks->of_keys                  ? masks->of_keys
                                                        : masks->of_pairs;
    b->args[ATTENTION_MASK] = as_scores(b, mask);
    b->args[ATTENTION_BIAS] = as_scores(b, plan->bias);
    b->args[ATTENTION_POSITION_BIAS] =
        with_axes(b, plan->table, distance_count(b->m), AXES_OF(b->batch, b->heads, b->key));
    return mask || plan->bias || plan->table || masks->of_queries ||
           (masks->causal &&
            sym_prove_le(&b->g->syms, query_count(b->m), key_count(b->m)) != PLI_YES);
}

/* ---- The op ---- */

static pli_value *attend(const builder *b, bool causal, const sym *window) {
    sym_pool *syms = &b->g->syms;
    return node_of(OP_attention, ATTENTION_OPERANDS, b->args,
                   ATTRS(sym_constant(syms, causal), window ? window : sym_constant(syms, 0)));
}

/* The mean is attention with equal scores, which costs nothing in rows that do not need it. */
static pli_value *mean_of_values(const builder *given, pli_value *is_empty) {
    builder b = *given;
    const sym *one = sym_constant(&b.g->syms, 1);
    pli_value *zero = pli_cast(pli_int(b.g, 0), PLI_F32);
    memset(b.args, 0, sizeof b.args);
    b.args[ATTENTION_QUERIES] = with_axes(&b, zero, one, AXES_OF(b.batch, 0, b.heads, b.depth));
    b.args[ATTENTION_KEYS] = as_keys(&b, zero, one);
    b.args[ATTENTION_VALUES] = given->args[ATTENTION_VALUES];
    b.args[ATTENTION_SCALE] = pli_cast(pli_int(b.g, 1), PLI_F32);
    b.args[ATTENTION_KEY_LENGTHS] = pli_where(pli_amax(pli_flatten(is_empty, 1, 3), 1),
                                              size_value(b.g, key_count(b.m)), pli_int(b.g, 0));
    return result_of(attend(&b, false, NULL), ATTENTION_RESULT);
}

/* The op gives zeros for a query that sees no key, which the graph does only if there are none. */
static pli_value *with_empty_rows(const builder *b, const score_plan *plan, pli_value *tuple) {
    pli_graph *g = b->g;
    pli_value *log_sums = pli_unsqueeze(result_of(tuple, ATTENTION_LOG_SUMS), 3);
    pli_value *is_empty = pli_eq(log_sums, pli_float(g, -INFINITY));
    if (plan->masks.of_queries)
        is_empty = pli_or(
            is_empty, as_queries(b, negated(plan->masks.of_queries), sym_constant(&g->syms, 1)));
    is_empty = pli_and(is_empty, pli_gt(size_value(g, key_count(b->m)), pli_int(g, 0)));
    return pli_where(is_empty, plan->averages ? mean_of_values(b, is_empty) : pli_float(g, NAN),
                     result_of(tuple, ATTENTION_RESULT));
}

static pli_value *replace_attention(pli_value *product) {
    attention_match m;
    score_form form;
    score_plan plan = {0};
    if (!match_attention(product, &m) || !read_scores(&m, &form) || !plan_scores(&m, &form, &plan))
        return product;
    builder b =
        builder_for(&m, varying_factors(plan.masks.of_keys) | varying_factors(plan.masks.of_pairs) |
                            varying_factors(plan.bias));
    /* With bf16 queries, a matrix unit would round the weights, which only the graph may ask for.
     */
    pli_value *queries = spread_view(m.queries);
    b.args[ATTENTION_QUERIES] =
        as_queries(&b, m.rounds_weights ? queries : widened(queries), m.key_depth);
    b.args[ATTENTION_KEYS] = as_keys(&b, spread_view(m.keys), m.key_depth);
    b.args[ATTENTION_VALUES] = as_keys(&b, spread_view(m.values), m.value_depth);
    b.args[ATTENTION_SCALE] = form.scale;
    if (form.soft_cap != 0)
        b.args[ATTENTION_SOFT_CAP] = pli_cast(pli_float(b.g, form.soft_cap), PLI_F32);
    const bool may_be_empty = set_score_operands(&b, &plan);
    pli_value *tuple = attend(&b, plan.masks.causal, plan.masks.window);
    pli_value *y =
        may_be_empty ? with_empty_rows(&b, &plan, tuple) : result_of(tuple, ATTENTION_RESULT);
    return gathered_as(spread_result(&b, y), &m.result);
}

/* ---- Choosing the matmuls to replace ---- */

static bool is_matched(const attention_match *m, int end, const pli_value *node) {
    for (int i = 0; i < end; i++)
        if (m->nodes[i] == node) return true;
    return false;
}

/* Whether nothing else reads the scores or the weights. If something does, as their gradients do,
 * they must be computed anyway. */
static bool is_private(const attention_match *m, const int *uses) {
    int outside = -1; /* the second matmul's use */
    for (int i = 0; i < m->node_count; i++) {
        const pli_value *node = m->nodes[i];
        if (is_matched(m, i, node)) continue;
        outside += uses[node->id];
        for (int j = 0; j < node->arg_count; j++)
            outside -= is_matched(m, m->node_count, node->args[j]);
    }
    return outside == 0;
}

static bool ends_at(pli_value *product, const int *uses) {
    attention_match m;
    return match_attention(product, &m) && is_private(&m, uses);
}

const pattern spelled_out_attention = {OP_matmul, ends_at, replace_attention};
