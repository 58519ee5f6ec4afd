/* Finds the ops of spelled-out attention, from its second matmul back. See attention.h. */
#include "passes/attention.h"

#include <math.h>

enum {
    MOST_LINKS = 16,     /* views and casts in a row */
    MOST_ATTEMPTS = 256, /* at operands that might carry the scores */
    LARGEST_HEAD = 1024, /* each thread's workspace grows with it */
};

typedef struct {
    attention_match *m;
    int attempts_left;

    /* Where keys are repeated for groups of heads, the factor of the heads is split in two. */
    int split_factor;
    const sym *group;
} matcher;

/* An overflow of the list spoils the match, in match_with. */
static void note(attention_match *m, const pli_value *node) {
    if (m->node_count < MOST_MATCHED_NODES) m->nodes[m->node_count] = node;
    m->node_count++;
}

static bool is_real_cast(const pli_value *x) {
    return x->op == OP_cast && dtype_is_real(x->dtype) && dtype_is_real(x->args[0]->dtype);
}

static placement operand_of(placement p, int which) {
    p.node = p.node->args[which];
    if (p.node->rank == 0) p.count = 0;
    return p;
}

/* The op under any views and casts, which is noted with them. */
static placement source_of(attention_match *m, placement p) {
    for (int links = 0; links < MOST_LINKS; links++) {
        note(m, p.node);
        if (is_real_cast(p.node))
            p.node = p.node->args[0];
        else if (!descend_view(&p))
            break;
    }
    return p;
}

static bool is_constant(const attention_match *m, const pli_value *x, double wanted) {
    mask_reader r = mask_reader_for(m);
    scalar value;
    return constant_value(&r, x, &value) && value.real == wanted;
}

/* ---- The softmax ---- */

/* Whether `total` is this reduction of `terms` over one factor, which is or becomes the key. */
static bool reduces(attention_match *m, op_id op, placement total, const placement *terms) {
    const factor_set missing = factors_of(&m->softmax) & ~factors_of(&total);
    if (total.node->op != op || __builtin_popcount(missing) != 1) return false;
    const int key = __builtin_ctz(missing), axis = (int)total.node->attrs[0]->constant;
    if (m->key >= 0 && m->key != key) return false;
    m->key = key;
    for (int i = 0; i < total.count; i++)
        total.axis[total.order[i]] += total.axis[total.order[i]] >= axis;
    total.node = total.node->args[0];
    if (total.node->shape[axis] != m->softmax.size[key]) return false;
    place_on_axis(&total, axis, key, m->softmax.size[key]);
    total = source_of(m, total);
    return same_placement(&total, terms);
}

/* Whether x is the greatest of the scores. JAX takes the greater of that and minus infinity. */
static bool is_peak(attention_match *m, placement x, const placement *scores) {
    x = source_of(m, x);
    for (int i = 0; i < 2 && x.node->op == OP_max; i++)
        if (is_constant(m, x.node->args[i], -INFINITY)) x = source_of(m, operand_of(x, 1 - i));
    return reduces(m, OP_amax, x, scores);
}

/* Matches exp(s - max(s)) / sum(...), where the division may be a product with a reciprocal. */
static bool match_softmax(attention_match *m, placement *scores) {
    const placement powers = source_of(m, operand_of(m->softmax, 0));
    placement total = source_of(m, operand_of(m->softmax, 1));
    if (m->softmax.node->op == OP_mul) {
        if (total.node->op != OP_div || !is_constant(m, total.node->args[0], 1)) return false;
        total = source_of(m, operand_of(total, 1));
    }
    if (powers.node->op != OP_exp || !reduces(m, OP_sum, total, &powers)) return false;
    const placement shifted = source_of(m, operand_of(powers, 0));
    if (shifted.node->op != OP_sub) return false;
    *scores = operand_of(shifted, 0);
    const placement unrounded = source_of(m, *scores);
    return is_peak(m, operand_of(shifted, 1), &unrounded);
}

/* Makes the axes of the softmax the factors. */
static bool begin_space(const matcher *t, pli_value *softmax) {
    placement *p = &t->m->softmax;
    if (!place_own_axes(softmax, p) || p->count + 2 > PLI_MAX_RANK) return false;
    const placement own = *p;
    p->count = 0;
    for (int f = 0; f < own.count; f++) {
        const bool splits = t->group && f == t->split_factor;
        if (splits)
            place_on_axis(p, p->count, p->count,
                          sym_exact_quotient(syms_of(softmax), own.size[f], t->group));
        place_on_axis(p, p->count, p->count, splits ? t->group : own.size[f]);
    }
    p->rank = p->count + 1;
    return regroup(p, softmax);
}

/* Finds the softmax under the views and casts of `weights`, and then places them. */
static bool place_weights(const matcher *t, pli_value *weights, int links_left, placement *p) {
    note(t->m, weights);
    if (weights->op == OP_div || weights->op == OP_mul) {
        const bool begun = begin_space(t, weights);
        *p = t->m->softmax;
        return begun;
    }
    const bool is_link = is_real_cast(weights) || def_of(weights)->kind == CLASS_VIEW;
    if (!is_link || links_left == 0 || !place_weights(t, weights->args[0], links_left - 1, p))
        return false;
    if (weights->op == OP_cast) p->node = weights;
    return weights->op == OP_cast || ascend_view(p, weights);
}

/* ---- The matmuls ---- */

/* One operand of a matmul, with `inner` as the factor that the product sums over. */
static placement matrix_of(placement product, int side, int inner) {
    product.node = product.node->args[side];
    const int axis = product.node->rank - 1 - side;
    place_on_axis(&product, axis, inner, product.node->shape[axis]);
    while (descend_view(&product)) continue;
    return product;
}

/* Takes a scalar factor off the queries or keys, which the kernel can then read where they were
 * made. A 16-bit operand stays one. */
static placement unscaled(attention_match *m, placement x) {
    placement inner = x;
    if (is_real_cast(inner.node)) inner.node = inner.node->args[0];
    while (descend_view(&inner)) continue;
    const pli_value *node = inner.node;
    if ((node->op != OP_mul && node->op != OP_div) || node->dtype != PLI_F32) return x;
    const int scaled = node->op == OP_mul && node->args[0]->rank == 0;
    inner.node = node->args[scaled];
    if (is_real_cast(inner.node) && x.node->dtype != PLI_F32) inner.node = inner.node->args[0];
    if (node->args[!scaled]->rank != 0 || inner.node->rank == 0 ||
        inner.node->dtype != x.node->dtype)
        return x;
    m->scales[m->scale_count++] = (early_scale){node->args[!scaled], node->op == OP_div};
    while (descend_view(&inner)) continue;
    return inner;
}

static bool match_first_product(attention_match *m, const placement *product) {
    const int side = product->axis[m->key] - (product->node->rank - 2), depth = product->rank - 1;
    if (!(factors_of(product) & factor_bit(m->key)) || side < 0) return false;
    m->key_depth = product->node->args[0]->shape[product->node->rank - 1];
    m->scale_count = 0;
    m->keys = unscaled(m, matrix_of(*product, side, depth));
    m->queries = unscaled(m, matrix_of(*product, 1 - side, depth));
    return true;
}

static bool may_carry_scores(const pli_value *node, int operand) {
    switch (node->op) {
    case OP_add:
    case OP_mul: return true;
    case OP_sub:
    case OP_div:
    case OP_tanh: return operand == 0;
    case OP_where: return operand > 0;
    default: return is_real_cast(node);
    }
}

static bool match_scores(matcher *t, placement x) {
    attention_match *m = t->m;
    do note(m, x.node);
    while (descend_view(&x));
    if (x.node->op == OP_matmul) return match_first_product(m, &x);
    const int steps = m->step_count, nodes = m->node_count;
    for (int i = 0; i < x.node->arg_count && steps < MOST_SCORE_STEPS; i++) {
        if (!may_carry_scores(x.node, i) || x.node->args[i]->rank == 0) continue;
        if (x.node->dtype == PLI_F64 || t->attempts_left-- <= 0) return false;
        m->steps[steps] = (score_step){x, i};
        m->step_count = steps + 1;
        m->node_count = nodes;
        if (match_scores(t, operand_of(x, i))) return true;
    }
    return false;
}

static bool match_with(matcher t, pli_value *product, int side) {
    attention_match *m = t.m;
    placement weights, scores;
    m->key = -1;
    m->step_count = m->node_count = 0;
    if (!place_weights(&t, product->args[side], MOST_LINKS, &weights) || !match_softmax(m, &scores))
        return false;
    const int inner = product->rank - 1 - side;
    if (factors_on_axis(&weights, inner) != factor_bit(m->key)) return false;
    m->value_depth = product->shape[inner];
    m->result = weights;
    m->result.node = product;
    place_on_axis(&m->result, inner, weights.rank - 1, m->value_depth);
    m->values = matrix_of(m->result, 1 - side, m->key);
    m->rounds_weights = weights.node->dtype == PLI_BF16;
    return match_scores(&t, scores) && m->node_count <= MOST_MATCHED_NODES;
}

/* ---- Heads and queries ---- */

/* If the keys are a reshape that merges a broadcast axis into the heads, matches again with the
 * heads split, so that the kernel reads each key once for its whole group. */
static bool share_repeated_keys(matcher t, pli_value *product, int side) {
    const pli_value *merged = t.m->keys.node;
    if (merged->op != OP_reshape || merged->args[0]->op != OP_expand) return true;
    const pli_value *repeated = merged->args[0];
    const placement whole = t.m->softmax;
    for (int axis = 1; axis < repeated->rank; axis++) {
        t.group = repeated->shape[axis];
        const sym *heads = sym_mul(syms_of(merged), repeated->shape[axis - 1], t.group);
        if (!sym_is(repeated->args[0]->shape[axis], 1) || sym_is(t.group, 1) || heads == t.group)
            continue;
        for (t.split_factor = 0; t.split_factor < whole.count; t.split_factor++)
            if (whole.size[t.split_factor] == heads &&
                sym_exact_quotient(syms_of(merged), heads, t.group) &&
                match_with(t, product, side) &&
                !(factors_of(&t.m->keys) & factor_bit(t.split_factor + 1)))
                return true;
    }
    t.group = NULL;
    return match_with(t, product, side);
}

/* Of the factors that share their keys and values, the queries are the one that may be longest. */
static factor_set choose_query(const attention_match *m) {
    const factor_set others = factors_of(&m->keys) | factors_of(&m->values) | factor_bit(m->key);
    int best = -1;
    for (int f = 0; f < m->softmax.count; f++)
        if (!(others & factor_bit(f)) &&
            (best < 0 || m->softmax.size[f]->max >= m->softmax.size[best]->max))
            best = f;
    return best < 0 ? 0 : factor_bit(best);
}

/* A stored matrix is a weight, which a matmul reads packed. A depth that is long, or that varies
 * while the keys do not, makes the scores small beside the kernel's workspace. */
static bool suits_kernel(const attention_match *m, const placement *operand, const sym *depth) {
    if (operand->node->op == OP_state && operand->node->rank == 2) return false;
    return sym_is_constant(depth) ? depth->constant > 0 && depth->constant <= LARGEST_HEAD
                                  : !sym_is_constant(key_count(m));
}

bool match_attention(pli_value *product, attention_match *m) {
    const matcher t = {m, .attempts_left = MOST_ATTEMPTS};
    for (int side = 0; side < 2 && product->op == OP_matmul; side++) {
        if (!match_with(t, product, side) || !share_repeated_keys(t, product, side)) continue;
        m->query = choose_query(m);
        return suits_kernel(m, &m->keys, m->key_depth) &&
               suits_kernel(m, &m->values, m->value_depth);
    }
    return false;
}
