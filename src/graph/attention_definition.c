/* Attention written in primitive ops. This is its reference, its f64 implementation, and the source
 * of any gradient that the backward kernel lacks. Each token gets its own copy of its row's keys,
 * which is slow but easy to trust. */
#include "graph/attention.h"

#include <math.h>
#include <string.h>

static pli_value *all_but_last(pli_value *list) {
    return pli_slice(list, 0, NULL, pli_int(pli_graph_of(list), -1), 1);
}

static pli_value *all_but_first(pli_value *list) {
    return pli_slice(list, 0, pli_int(pli_graph_of(list), 1), NULL, 1);
}

pli_value *row_lengths(pli_value *offsets) {
    return pli_sub(all_but_first(offsets), all_but_last(offsets));
}

const sym *key_capacity(pli_value *const *args) {
    const pli_value *k = args[ATTENTION_KEYS], *table = args[ATTENTION_PAGE_TABLE];
    return table ? sym_mul(syms_of(k), table->shape[1], k->shape[1]) : k->shape[1];
}

typedef struct {
    pli_value *row, *position, *length; /* [tokens, 1]: each token's row, position and key count */
    pli_value *first_key;               /* [tokens, 1], with key offsets */
    pli_value *key;                     /* [1, keys]: each key's position */
} token_layout;

static token_layout lay_out_tokens(pli_graph *g, pli_value *const *args) {
    pli_value *q = args[ATTENTION_QUERIES], *offsets = args[ATTENTION_QUERY_OFFSETS],
              *key_offsets = args[ATTENTION_KEY_OFFSETS];
    pli_value *token = iota_along(g, 2, 0, sym_mul(&g->syms, q->shape[0], q->shape[1])), *row_end;
    token_layout layout = {.key = iota_along(g, 2, 1, key_capacity(args)),
                           .length = pli_dim(args[ATTENTION_KEYS], 1)};
    if (offsets) {
        layout.row = pli_unsqueeze(pli_sum(pli_le(all_but_first(offsets), token), 1), 1);
        row_end = pli_gather(all_but_first(offsets), 0, layout.row);
    } else {
        layout.row = pli_floor_div(token, pli_dim(q, 1));
        row_end = pli_mul(pli_add(layout.row, pli_int(g, 1)), pli_dim(q, 1));
    }
    if (key_offsets) layout.first_key = pli_gather(key_offsets, 0, layout.row);
    if (key_offsets || args[ATTENTION_KEY_LENGTHS])
        layout.length = pli_gather(
            key_offsets ? row_lengths(key_offsets) : args[ATTENTION_KEY_LENGTHS], 0, layout.row);
    if (key_offsets) layout.key = pli_sub(layout.key, layout.first_key);
    layout.position = pli_add(pli_sub(token, row_end), layout.length);
    return layout;
}

/* Gathers the keys or values of each token's row, as [tokens, keys, heads, d]. */
static pli_value *keys_by_token(pli_value *const *args, const token_layout *layout,
                                pli_value *cache) {
    pli_graph *g = cache->graph;
    pli_value *heads = pli_dim(args[ATTENTION_QUERIES], 2), *row = pli_squeeze(layout->row, 1),
              *table = args[ATTENTION_PAGE_TABLE];
    if (table)
        cache = pli_flatten(pli_gather(cache, 0, pli_gather(table, 0, row)), 1, 2);
    else if (!args[ATTENTION_KEY_OFFSETS])
        cache = pli_gather(cache, 0, row);
    pli_value *kv_head =
        pli_floor_div(pli_mul(pli_arange(pli_int(g, 0), heads), pli_dim(cache, 2)), heads);
    return widened(pli_gather(cache, 2, kv_head));
}

/* Rearranges [batch, heads, tokens, keys] as [batch * tokens, keys, heads]. */
static pli_value *by_token(pli_value *scores) {
    return pli_flatten(pli_permute(scores, PLI_AXES(0, 2, 3, 1)), 0, 1);
}

/* Gives each pair's entry of the position bias, as [tokens, keys, heads]. */
static pli_value *position_bias(pli_value *table, const token_layout *layout) {
    pli_graph *g = table->graph;
    pli_value *last = pli_sub(pli_dim(table, 2), pli_int(g, 1)),
              *entry = pli_add(pli_sub(layout->key, layout->position),
                               pli_floor_div(last, pli_int(g, 2)));
    entry = pli_min(pli_max(entry, pli_int(g, 0)), last);
    return pli_gather_nd(table, PLI_VALUES(pli_unsqueeze(layout->row, 2),
                                           iota_of(g, table->shape[1]), pli_unsqueeze(entry, 2)));
}

static pli_value *visible_keys(pli_value *node, const token_layout *layout) {
    pli_graph *g = node->graph;
    pli_value *window = size_value(g, node->attrs[ATTENTION_WINDOW]), *zero = pli_int(g, 0),
              *distance = pli_sub(layout->position, layout->key);
    pli_value *visible = pli_and(pli_ge(layout->key, zero), pli_lt(layout->key, layout->length));
    if (sym_is(node->attrs[ATTENTION_CAUSAL], 1))
        visible = pli_and(visible, pli_ge(distance, zero));
    if (!sym_is(node->attrs[ATTENTION_WINDOW], 0))
        visible = pli_and(visible, pli_or(pli_lt(pli_abs(distance), window), pli_eq(window, zero)));
    visible = pli_unsqueeze(visible, 2);
    if (node->args[ATTENTION_MASK])
        visible = pli_and(visible, by_token(node->args[ATTENTION_MASK]));
    if (node->args[ATTENTION_BIAS])
        visible =
            pli_and(visible, pli_ne(by_token(node->args[ATTENTION_BIAS]), pli_float(g, -INFINITY)));
    if (node->args[ATTENTION_POSITION_BIAS])
        visible =
            pli_and(visible, pli_ne(position_bias(node->args[ATTENTION_POSITION_BIAS], layout),
                                    pli_float(g, -INFINITY)));
    return visible;
}

static pli_value *dropout_bits(pli_value *const *args, const token_layout *layout) {
    pli_graph *g = args[ATTENTION_QUERIES]->graph;
    pli_value *heads =
        pli_mul(iota_of(g, args[ATTENTION_QUERIES]->shape[2]), pli_int(g, DROPOUT_HEAD_STRIDE));
    pli_value *pairs =
        pli_add(pli_mul(layout->position, pli_int(g, DROPOUT_QUERY_STRIDE)), layout->key);
    pli_value *keys = pli_unsqueeze(pli_gather(args[ATTENTION_DROPOUT_KEYS], 0, layout->row), 2);
    return pli_random_bits(keys, pli_add(pli_unsqueeze(pairs, 2), heads));
}

/* Masked operands are zeroed before they are multiplied, so that no NaN in them reaches a
 * gradient. */
static pli_value *selected(pli_value *wanted, pli_value *vectors) {
    return pli_where(pli_unsqueeze(wanted, 3), vectors, pli_int(pli_graph_of(vectors), 0));
}

void apply_scales(pli_value **args) {
    for (int i = ATTENTION_KEYS; i <= ATTENTION_VALUES; i++) {
        pli_value **scales = &args[ATTENTION_SCALES_OF(i)];
        if (*scales) args[i] = pli_mul(pli_cast(args[i], PLI_F32), pli_unsqueeze(*scales, -1));
        *scales = NULL;
    }
}

/* This leaves attention an op, so a device whose kernel takes no scales can still use that kernel.
 */
static pli_value *without_scales(pli_value *tuple, int which) {
    pli_value *args[ATTENTION_OPERANDS];
    memcpy(args, tuple->args, sizeof args);
    apply_scales(args);
    return result_of(node_of(OP_attention, ATTENTION_OPERANDS, args, ATTENTION_ATTRS, tuple->attrs),
                     which);
}

pli_value *define_attention(pli_value *tuple, int which) {
    if (has_scales(tuple->args)) return without_scales(tuple, which);
    pli_graph *g = tuple->graph;
    pli_value *const *args = tuple->args;
    token_layout layout = lay_out_tokens(g, args);
    pli_value *zero = pli_int(g, 0), *lowest = pli_float(g, -INFINITY),
              *visible = visible_keys(tuple, &layout);
    pli_value *queries =
        selected(visible, pli_unsqueeze(pli_flatten(widened(args[ATTENTION_QUERIES]), 0, 1), 1));
    pli_value *keys = selected(visible, keys_by_token(args, &layout, args[ATTENTION_KEYS]));
    pli_value *scores = pli_mul(pli_sum(pli_mul(queries, keys), 3), args[ATTENTION_SCALE]);
    pli_value *cap = args[ATTENTION_SOFT_CAP], *table = args[ATTENTION_POSITION_BIAS];
    if (cap) scores = pli_mul(pli_tanh(pli_div(scores, cap)), cap);
    if (table) scores = pli_add(scores, position_bias(table, &layout));
    if (args[ATTENTION_BIAS]) scores = pli_add(scores, by_token(args[ATTENTION_BIAS]));
    scores = pli_where(visible, scores, lowest); /* [tokens, keys, heads] */

    pli_value *open = pli_ne(scores, lowest), *max = pli_stop_gradient(pli_amax(scores, 1));
    pli_value *weights = pli_where(
        open, pli_exp(pli_where(open, pli_sub(scores, pli_unsqueeze(max, 1)), zero)), zero);
    pli_value *total = pli_sum(weights, 1),
              *divisor = pli_where(pli_eq(total, zero), pli_int(g, 1), total);
    if (which == ATTENTION_LOG_SUMS) return pli_add(max, pli_log(divisor));
    if (args[ATTENTION_DROPOUT])
        weights = dropout_by(weights, args[ATTENTION_DROPOUT], dropout_bits(args, &layout));
    pli_value *values = selected(open, keys_by_token(args, &layout, args[ATTENTION_VALUES]));
    return pli_div(pli_sum(pli_mul(pli_unsqueeze(weights, 3), values), 1),
                   pli_unsqueeze(divisor, 2));
}
