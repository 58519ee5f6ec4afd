/* Attention: the op, its definition in plain ops, and its constructor.
 * The operands are listed in kernels/kernels.h; the attributes are `causal` and the window. */
#include "graph/graph.h"

#include "base/options.h"
#include "kernels/kernels.h"

#include <math.h>
#include <string.h>

enum { CAUSAL, WINDOW, ATTRIBUTES };

static pli_value *all_but_last(pli_value *list) {
    return pli_slice(list, 0, NULL, pli_int(pli_graph_of(list), -1), 1);
}

static pli_value *all_but_first(pli_value *list) {
    return pli_slice(list, 0, pli_int(pli_graph_of(list), 1), NULL, 1);
}

static pli_value *row_lengths(pli_value *offsets) {
    return pli_sub(all_but_first(offsets), all_but_last(offsets));
}

/* The size of the last axis of a mask or a bias. */
static const sym *key_places(pli_value *const *args) {
    const pli_value *k = args[ATTENTION_KEYS], *table = args[ATTENTION_PAGE_TABLE];
    return table ? sym_mul(syms_of(k), table->shape[1], k->shape[1]) : k->shape[1];
}

/* ---- The rule ---- */

static bool expect(pli_graph *g, const pli_value *x, const char *name, pli_dtype dtype, int rank) {
    if (!x || (x->rank == rank && x->dtype == dtype)) return true;
    return graph_reject(g, "%s must be %s of rank %d, not %s of rank %d", name,
                        pli_dtype_name(dtype), rank, pli_dtype_name(x->dtype), x->rank);
}

static bool check_kinds(pli_graph *g, pli_value *const *args, pli_dtype dtype) {
    for (int i = ATTENTION_QUERIES; i <= ATTENTION_VALUES; i++)
        if (args[i]->rank != 4 ||
            !(dtype == PLI_F64 ? args[i]->dtype == PLI_F64 : kernels_read(args[i]->dtype)))
            return graph_reject(
                g, "q, k and v must be floats with axes for tokens, heads and the head size");
    if (args[ATTENTION_KEY_OFFSETS] && (args[ATTENTION_PAGE_TABLE] || args[ATTENTION_KEY_LENGTHS] ||
                                        !args[ATTENTION_QUERY_OFFSETS]))
        return graph_reject(
            g, "key_offsets needs query_offsets, and goes with neither key_lengths nor page_table");
    if (args[ATTENTION_PAGE_TABLE] && !args[ATTENTION_KEY_LENGTHS])
        return graph_reject(g, "page_table needs key_lengths");
    return expect(g, args[ATTENTION_SCALE], "scale", dtype, 0) &&
           expect(g, args[ATTENTION_MASK], "mask", PLI_BOOL, 4) &&
           expect(g, args[ATTENTION_BIAS], "bias", dtype, 4) &&
           expect(g, args[ATTENTION_QUERY_OFFSETS], "query_offsets", PLI_I64, 1) &&
           expect(g, args[ATTENTION_KEY_OFFSETS], "key_offsets", PLI_I64, 1) &&
           expect(g, args[ATTENTION_KEY_LENGTHS], "key_lengths", PLI_I64, 1) &&
           expect(g, args[ATTENTION_PAGE_TABLE], "page_table", PLI_I64, 2);
}

static bool check_heads(pli_graph *g, pli_value *const *args) {
    const pli_value *q = args[ATTENTION_QUERIES], *k = args[ATTENTION_KEYS],
                    *v = args[ATTENTION_VALUES];
    for (int axis = 0; axis < 3; axis++)
        if (!graph_unify(g, k->shape[axis], v->shape[axis], "the sizes of k and v")) return false;
    if (q->shape[2] != k->shape[2] &&
        !graph_require(g, q->shape[2], RELATION_MULTIPLE, k->shape[2], NULL))
        return graph_reject(g, "%s heads do not divide among %s kv heads",
                            graph_show(g, q->shape[2]), graph_show(g, k->shape[2]));
    const sym *scores[] = {q->shape[0], q->shape[2], q->shape[1], key_places(args)};
    for (int i = ATTENTION_MASK; i <= ATTENTION_BIAS; i++)
        for (int axis = 0; args[i] && axis < 4; axis++)
            if (!graph_unify(g, args[i]->shape[axis], scores[axis],
                             "the sizes of the mask or bias and the scores"))
                return false;
    return graph_unify(g, q->shape[3], k->shape[3], "the head sizes of q and k");
}

/* Offsets start at 0, never fall, and end at the number of tokens. */
static bool check_offsets(pli_graph *g, pli_value *offsets, const pli_value *tokens) {
    sym_pool *syms = &g->syms;
    const sym *zero = sym_constant(syms, 0), *one = sym_constant(syms, 1),
              *count = tokens->shape[1], *limit = sym_plus(syms, count, 1);
    if (!graph_require(g, one, RELATION_LE, offsets->shape[0], NULL))
        return graph_reject(g, "offsets need one entry more than there are rows");
    pli_value *last = size_value(g, sym_plus(syms, offsets->shape[0], -1));
    return graph_unify(g, tokens->shape[0], one, "the batch size and 1") &&
           graph_bound(offsets, zero, limit, "offset") &&
           graph_bound(pli_narrow(offsets, 0, pli_int(g, 0), pli_int(g, 1)), zero, one,
                       "first offset") &&
           graph_bound(pli_narrow(offsets, 0, last, pli_int(g, 1)), count, limit, "last offset") &&
           graph_bound(row_lengths(offsets), zero, limit, "row length");
}

static bool check_rows(pli_graph *g, pli_value *const *args) {
    sym_pool *syms = &g->syms;
    pli_value *k = args[ATTENTION_KEYS], *offsets = args[ATTENTION_QUERY_OFFSETS],
              *key_offsets = args[ATTENTION_KEY_OFFSETS];
    pli_value *lengths = args[ATTENTION_KEY_LENGTHS], *table = args[ATTENTION_PAGE_TABLE];
    const sym *zero = sym_constant(syms, 0), *rows = offsets ? sym_plus(syms, offsets->shape[0], -1)
                                                             : args[ATTENTION_QUERIES]->shape[0];
    if (offsets && !check_offsets(g, offsets, args[ATTENTION_QUERIES])) return false;
    if (key_offsets)
        return graph_unify(g, offsets->shape[0], key_offsets->shape[0], "the numbers of offsets") &&
               check_offsets(g, key_offsets, k);
    if (!graph_unify(g, rows, (table ? table : k)->shape[0], "the numbers of rows")) return false;
    if (table && !graph_bound(table, zero, k->shape[0], "page")) return false;
    return !lengths ||
           (graph_unify(g, rows, lengths->shape[0], "the numbers of rows") &&
            graph_bound(lengths, zero, sym_plus(syms, key_places(args), 1), "key length"));
}

static bool infer_attention(pli_value *node) {
    pli_graph *g = node->graph;
    pli_value *const *args = node->args;
    const sym *causal = node->attrs[CAUSAL], *window = node->attrs[WINDOW];
    node_copy_type(node, args[ATTENTION_QUERIES]);
    if (node->dtype != PLI_F64) node->dtype = PLI_F32;
    if (!sym_is(causal, 1) && !(sym_is(causal, 0) && sym_is(window, 0)))
        return graph_reject(g, "a window needs causal attention");
    if (!check_kinds(g, args, node->dtype) || !check_heads(g, args) || !check_rows(g, args))
        return false;
    node->shape[3] = args[ATTENTION_VALUES]->shape[3];
    return require_sizes(g, 1, &window);
}

/* ---- The definition. Each token gets its own copy of its row's keys: slow, and plain. ---- */

typedef struct {
    pli_value *row, *position, *length; /* [tokens, 1]: its row, its own position, its row's keys */
    pli_value *first_key;               /* [tokens, 1], with key offsets */
    pli_value *key;                     /* [1, places]: a key's position */
} token_layout;

static token_layout lay_out_tokens(pli_graph *g, pli_value *const *args) {
    pli_value *q = args[ATTENTION_QUERIES], *offsets = args[ATTENTION_QUERY_OFFSETS],
              *key_offsets = args[ATTENTION_KEY_OFFSETS];
    pli_value *token = iota_along(g, 2, 0, sym_mul(&g->syms, q->shape[0], q->shape[1])), *row_end;
    token_layout layout = {.key = iota_along(g, 2, 1, key_places(args)),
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

/* [tokens, places, heads, d] */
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

/* [batch, heads, tokens, places] as [batch * tokens, places, heads] */
static pli_value *by_token(pli_value *scores) {
    return pli_flatten(pli_permute(scores, PLI_AXES(0, 2, 3, 1)), 0, 1);
}

static pli_value *visible_keys(pli_value *node, const token_layout *layout) {
    pli_graph *g = node->graph;
    pli_value *window = size_value(g, node->attrs[WINDOW]), *zero = pli_int(g, 0),
              *distance = pli_sub(layout->position, layout->key);
    pli_value *visible = pli_and(pli_ge(layout->key, zero), pli_lt(layout->key, layout->length));
    if (sym_is(node->attrs[CAUSAL], 1))
        visible = pli_and(visible, pli_and(pli_ge(distance, zero),
                                           pli_or(pli_lt(distance, window), pli_eq(window, zero))));
    visible = pli_unsqueeze(visible, 2);
    if (node->args[ATTENTION_MASK])
        visible = pli_and(visible, by_token(node->args[ATTENTION_MASK]));
    if (node->args[ATTENTION_BIAS])
        visible =
            pli_and(visible, pli_ne(by_token(node->args[ATTENTION_BIAS]), pli_float(g, -INFINITY)));
    return visible;
}

static pli_value *define_attention(pli_value *node) {
    pli_graph *g = node->graph;
    pli_value *const *args = node->args;
    token_layout layout = lay_out_tokens(g, args);
    pli_value *zero = pli_int(g, 0), *lowest = pli_float(g, -INFINITY);
    pli_value *queries = pli_unsqueeze(pli_flatten(widened(args[ATTENTION_QUERIES]), 0, 1), 1);
    pli_value *scores =
        pli_mul(pli_sum(pli_mul(queries, keys_by_token(args, &layout, args[ATTENTION_KEYS])), 3),
                args[ATTENTION_SCALE]);
    if (args[ATTENTION_BIAS]) scores = pli_add(scores, by_token(args[ATTENTION_BIAS]));
    scores = pli_where(visible_keys(node, &layout), scores, lowest); /* [tokens, places, heads] */

    pli_value *masked = pli_eq(scores, lowest);
    pli_value *weights =
        pli_where(masked, zero, pli_exp(pli_sub(scores, pli_unsqueeze(pli_amax(scores, 1), 1))));
    pli_value *terms =
        pli_mul(pli_unsqueeze(weights, 3), keys_by_token(args, &layout, args[ATTENTION_VALUES]));
    pli_value *total = pli_unsqueeze(pli_sum(weights, 1), 2);
    pli_value *mixed = pli_div(pli_sum(pli_where(pli_unsqueeze(masked, 3), zero, terms), 1), total);
    return reshape_to(pli_where(pli_eq(total, zero), zero, mixed), node->rank, node->shape);
}

const op_def op_attention = {"attention",
                             CLASS_KERNEL,
                             ATTENTION_OPERANDS,
                             ATTRIBUTES,
                             .optional_args = ~0U << ATTENTION_MASK,
                             .infer = infer_attention,
                             .define = define_attention};

/* ---- The constructor ---- */

/* Makes one axis of all but the last three. */
static pli_value *with_one_batch_axis(pli_value *x) {
    return pli_rank(x) == 3 ? pli_unsqueeze(x, 0) : pli_flatten(x, 0, -4);
}

static pli_value *as_scores(pli_value *x, const pli_value *q, pli_value *const *args) {
    const sym *shape[PLI_MAX_RANK];
    memcpy(shape, q->shape, sizeof shape);
    shape[q->rank - 3] = q->shape[q->rank - 2];
    shape[q->rank - 2] = q->shape[q->rank - 3];
    shape[q->rank - 1] = key_places(args);
    return with_one_batch_axis(broadcast_to(x, q->rank, shape));
}

static pli_value *as_i64(pli_value *x) {
    return dtype_is_integer(pli_dtype_of(x)) ? pli_cast(x, PLI_I64) : x;
}

static bool check_batch_axes(pli_graph *g, const pli_value *q, const pli_value *k,
                             const pli_value *v, const pli_attention_options *o) {
    if (q->rank < 3 || k->rank < 3 || v->rank != k->rank)
        return graph_reject(g, "q, k and v need axes for tokens, heads and the head size");
    if (o->page_table && (k->rank != 4 || pli_rank(o->page_table) != 2))
        return graph_reject(g, "paged k and v are [pages, page size, kv heads, d], and the table "
                               "is [rows, pages of a row]");
    if (o->query_offsets && q->rank != 3)
        return graph_reject(g, "with query_offsets, q is [tokens, heads, d]");
    if (o->page_table || o->query_offsets) return true;
    if (k->rank != q->rank) return graph_reject(g, "q, k and v must have the same batch axes");
    for (int axis = 0; axis < q->rank - 3; axis++)
        if (!graph_unify(g, q->shape[axis], k->shape[axis], "batch sizes") ||
            !graph_unify(g, q->shape[axis], v->shape[axis], "batch sizes"))
            return false;
    return true;
}

pli_value *pli_attention(pli_value *q, pli_value *k, pli_value *v,
                         const pli_attention_options *options) {
    OPERATION(g, "attention", q, k, v);
    pli_attention_options o;
    if (options_read(&o, sizeof o, options, "pli_attention_options") != PLI_OK)
        return pli_graph_fail(g, "%s", pli_last_error());
    const sym *window = o.window ? size_of(g, o.window, "the window") : sym_constant(&g->syms, 0);
    if (!window || !check_batch_axes(g, q, k, v, &o)) return NULL;
    if (o.window && !graph_require(g, sym_constant(&g->syms, 1), RELATION_LE, window, NULL))
        return pli_graph_fail(g, "the window must be 1 or more");

    pli_dtype dtype = promote_values(PLI_VALUES(q, k, v)) == PLI_F64 ? PLI_F64 : PLI_F32;
    pli_value *args[ATTENTION_OPERANDS] = {q, k, v};
    for (int i = ATTENTION_QUERIES; i <= ATTENTION_VALUES; i++) {
        args[i] = with_one_batch_axis(dtype == PLI_F64 ? pli_cast(args[i], dtype) : args[i]);
        if (!args[i]) return NULL;
    }
    bool keys_follow_queries = !o.key_offsets && !o.page_table && k->rank == 3;
    args[ATTENTION_SCALE] =
        pli_cast(o.scale ? o.scale : pli_rsqrt(pli_max(pli_dim(q, -1), pli_int(g, 1))), dtype);
    args[ATTENTION_QUERY_OFFSETS] = as_i64(o.query_offsets);
    args[ATTENTION_KEY_OFFSETS] = as_i64(keys_follow_queries ? o.query_offsets : o.key_offsets);
    args[ATTENTION_KEY_LENGTHS] = as_i64(o.key_lengths);
    args[ATTENTION_PAGE_TABLE] = as_i64(o.page_table);
    args[ATTENTION_MASK] = as_scores(o.mask, q, args);
    args[ATTENTION_BIAS] = as_scores(pli_cast(o.bias, dtype), q, args);
    pli_value *result = node_of(OP_attention, ATTENTION_OPERANDS, args,
                                ATTRS(sym_constant(&g->syms, o.causal), window));

    const sym *shape[PLI_MAX_RANK];
    memcpy(shape, q->shape, sizeof shape);
    shape[q->rank - 1] = v->shape[v->rank - 1];
    return pli_cast(reshape_to(result, q->rank, shape), q->dtype);
}
