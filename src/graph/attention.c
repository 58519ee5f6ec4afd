/* Attention and its backward op: shape inference, gradients and the constructor. The operands are
 * listed in kernels/kernel_ops.h. */
#include "graph/attention.h"

#include "base/options.h"
#include "graph/ragged.h"

#include <math.h>
#include <string.h>

/* ---- Shape inference ---- */

static bool check_scales(pli_graph *g, const pli_value *codes, const pli_value *scales,
                         pli_dtype dtype) {
    if (codes->dtype != PLI_I8 || scales->dtype != PLI_F32 || dtype != PLI_F32 ||
        scales->rank != codes->rank - 1)
        return graph_reject(g, "key_scales and value_scales go with k and v of i8, and have their "
                               "shape without the last axis");
    for (int axis = 0; axis < scales->rank; axis++)
        if (!graph_unify(g, scales->shape[axis], codes->shape[axis],
                         "the sizes of k or v and its scales"))
            return false;
    return true;
}

static bool check_kinds(pli_graph *g, pli_value *const *args, pli_dtype dtype) {
    for (int i = ATTENTION_QUERIES; i <= ATTENTION_VALUES; i++) {
        const pli_value *scales = i == ATTENTION_QUERIES ? NULL : args[ATTENTION_SCALES_OF(i)];
        if (scales && !check_scales(g, args[i], scales, dtype)) return false;
        if (args[i]->rank != 4 || !(scales || (dtype == PLI_F64 ? args[i]->dtype == PLI_F64
                                                                : kernels_read(args[i]->dtype))))
            return graph_reject(
                g, "q, k and v must be floats with axes for tokens, heads and the head size");
    }
    if (args[ATTENTION_KEY_OFFSETS] && (args[ATTENTION_PAGE_TABLE] || args[ATTENTION_KEY_LENGTHS] ||
                                        !args[ATTENTION_QUERY_OFFSETS]))
        return graph_reject(
            g, "key_offsets needs query_offsets, and goes with neither key_lengths nor page_table");
    if (args[ATTENTION_PAGE_TABLE] && !args[ATTENTION_KEY_LENGTHS])
        return graph_reject(g, "page_table needs key_lengths");
    if (!args[ATTENTION_DROPOUT] != !args[ATTENTION_DROPOUT_KEYS])
        return graph_reject(g, "dropout and dropout_key go together");
    return expect_operand(g, args[ATTENTION_DROPOUT], "dropout", dtype, 0) &&
           expect_operand(g, args[ATTENTION_DROPOUT_KEYS], "dropout_key", PLI_I64, 1) &&
           expect_operand(g, args[ATTENTION_SCALE], "scale", dtype, 0) &&
           expect_operand(g, args[ATTENTION_SOFT_CAP], "soft_cap", dtype, 0) &&
           expect_operand(g, args[ATTENTION_POSITION_BIAS], "position_bias", dtype, 3) &&
           expect_operand(g, args[ATTENTION_MASK], "mask", PLI_BOOL, 4) &&
           expect_operand(g, args[ATTENTION_BIAS], "bias", dtype, 4) &&
           expect_operand(g, args[ATTENTION_QUERY_OFFSETS], "query_offsets", PLI_I64, 1) &&
           expect_operand(g, args[ATTENTION_KEY_OFFSETS], "key_offsets", PLI_I64, 1) &&
           expect_operand(g, args[ATTENTION_KEY_LENGTHS], "key_lengths", PLI_I64, 1) &&
           expect_operand(g, args[ATTENTION_PAGE_TABLE], "page_table", PLI_I64, 2);
}

static bool check_heads(pli_graph *g, pli_value *const *args) {
    const pli_value *q = args[ATTENTION_QUERIES], *k = args[ATTENTION_KEYS],
                    *v = args[ATTENTION_VALUES];
    for (int axis = 0; axis < 3; axis++)
        if (!graph_unify(g, k->shape[axis], v->shape[axis], "the sizes of k and v")) return false;
    if (q->shape[2] != k->shape[2] && !sym_exact_quotient(&g->syms, q->shape[2], k->shape[2]) &&
        !graph_require(g, q->shape[2], RELATION_MULTIPLE, k->shape[2], NULL))
        return graph_reject(g, "%s heads do not divide among %s kv heads",
                            graph_show(g, q->shape[2]), graph_show(g, k->shape[2]));
    const sym *scores[] = {q->shape[0], q->shape[2], q->shape[1], key_capacity(args)};
    for (int i = ATTENTION_MASK; i <= ATTENTION_BIAS; i++)
        for (int axis = 0; args[i] && axis < 4; axis++)
            if (!graph_unify(g, args[i]->shape[axis], scores[axis],
                             "the sizes of the mask or bias and the scores"))
                return false;
    return graph_unify(g, q->shape[3], k->shape[3], "the head sizes of q and k");
}

static bool check_offsets(pli_graph *g, pli_value *offsets, const pli_value *tokens) {
    return graph_unify(g, tokens->shape[0], sym_constant(&g->syms, 1), "the batch size and 1") &&
           check_row_offsets(offsets, tokens->shape[1]);
}

static const sym *row_count(pli_value *const *args) {
    const pli_value *offsets = args[ATTENTION_QUERY_OFFSETS];
    return pli_rank(offsets) == 1 ? rows_between(offsets) : args[ATTENTION_QUERIES]->shape[0];
}

static bool check_rows(pli_graph *g, pli_value *const *args) {
    sym_pool *syms = &g->syms;
    pli_value *k = args[ATTENTION_KEYS], *offsets = args[ATTENTION_QUERY_OFFSETS],
              *key_offsets = args[ATTENTION_KEY_OFFSETS];
    pli_value *lengths = args[ATTENTION_KEY_LENGTHS], *table = args[ATTENTION_PAGE_TABLE];
    const pli_value *dropout_keys = args[ATTENTION_DROPOUT_KEYS];
    const sym *zero = sym_constant(syms, 0), *rows = row_count(args);
    if (dropout_keys &&
        !graph_unify(g, rows, dropout_keys->shape[0], "the numbers of rows and dropout keys"))
        return false;
    if (offsets && !check_offsets(g, offsets, args[ATTENTION_QUERIES])) return false;
    if (offsets && key_offsets)
        return graph_unify(g, offsets->shape[0], key_offsets->shape[0], "the numbers of offsets") &&
               check_offsets(g, key_offsets, k);
    if (!graph_unify(g, rows, (table ? table : k)->shape[0], "the numbers of rows")) return false;
    if (table && !graph_bound(table, zero, k->shape[0], "page")) return false;
    return !lengths ||
           (graph_unify(g, rows, lengths->shape[0], "the numbers of rows") &&
            graph_bound(lengths, zero, sym_plus(syms, key_capacity(args), 1), "key length"));
}

static bool check_position_bias(pli_graph *g, pli_value *const *args) {
    const pli_value *table = args[ATTENTION_POSITION_BIAS];
    if (!table) return true;
    if (!graph_require(g, sym_plus(&g->syms, table->shape[2], 1), RELATION_MULTIPLE,
                       sym_constant(&g->syms, 2), NULL))
        return graph_reject(g, "position_bias needs an odd number of entries for a head, not %s",
                            graph_show(g, table->shape[2]));
    return graph_unify(g, table->shape[0], row_count(args), "the numbers of rows") &&
           graph_unify(g, table->shape[1], args[ATTENTION_QUERIES]->shape[2],
                       "the numbers of heads of position_bias and q");
}

static bool infer_attention(pli_value *node) {
    pli_graph *g = node->graph;
    pli_value *const *args = node->args;
    const sym *causal = node->attrs[ATTENTION_CAUSAL], *window = node->attrs[ATTENTION_WINDOW];
    node->dtype = args[ATTENTION_QUERIES]->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    if (!sym_is(causal, 0) && !sym_is(causal, 1)) return graph_reject(g, "causal must be 0 or 1");
    return check_kinds(g, args, node->dtype) && check_heads(g, args) && check_rows(g, args) &&
           check_position_bias(g, args) && require_sizes(g, 1, &window);
}

static bool attention_result_type(const pli_value *tuple, int which, pli_value *result) {
    node_copy_type(result, tuple->args[ATTENTION_QUERIES]);
    result->dtype = tuple->dtype;
    result->rank = which == ATTENTION_RESULT ? 4 : 3;
    result->shape[3] = tuple->args[ATTENTION_VALUES]->shape[3];
    return true;
}

/* Attention with pages or scales is differentiated through its definition. Rows may share pages,
 * and the backward kernel's threads would then write the same gradients. */
static pli_value *attention_gradient(gradient_request *request) {
    pli_value *tuple = request->node, *args[ATTENTION_BACKWARD_OPERANDS];
    memcpy(args, tuple->args, ATTENTION_OPERANDS * sizeof(pli_value *));
    for (int which = 0; which < ATTENTION_GRADIENTS; which++) {
        if (request->result != ATTENTION_RESULT || args[ATTENTION_PAGE_TABLE] || has_scales(args) ||
            request->operand != ATTENTION_OPERAND_OF(which))
            continue;
        args[ATTENTION_GIVEN_RESULT] = result_of(tuple, ATTENTION_RESULT);
        args[ATTENTION_GIVEN_LOG_SUMS] = result_of(tuple, ATTENTION_LOG_SUMS);
        args[ATTENTION_GIVEN_COTANGENT] = request->cotangent;
        return result_of(node_of(OP_attention_backward, ATTENTION_BACKWARD_OPERANDS, args,
                                 ATTENTION_ATTRS, tuple->attrs),
                         which);
    }
    return gradient_of_definition(request);
}

enum { OPTIONAL_OPERANDS = (1U << ATTENTION_OPERANDS) - (1U << ATTENTION_MASK) };

static const sym *head_size(const pli_value *tuple) {
    return sym_max(syms_of(tuple), tuple->args[ATTENTION_KEYS]->shape[3],
                   tuple->args[ATTENTION_VALUES]->shape[3]);
}

const op_def op_attention = {KERNEL_OP_DEF(attention),
                             .optional_args = OPTIONAL_OPERANDS,
                             .first_omitted = ATTENTION_SOFT_CAP,
                             .omitted_count = ATTENTION_LATER_OPERANDS,
                             .infer = infer_attention,
                             .gradient = attention_gradient,
                             .result_type = attention_result_type,
                             .define = define_attention,
                             .head_size = head_size};

/* ---- The backward op ---- */

static bool infer_attention_backward(pli_value *node) {
    pli_graph *g = node->graph;
    if (!infer_attention(node)) return false;
    if (node->args[ATTENTION_PAGE_TABLE] || has_scales(node->args))
        return graph_reject(g, "the backward op takes no page table and no scales");
    for (int i = ATTENTION_GIVEN_RESULT; i < ATTENTION_BACKWARD_OPERANDS; i++) {
        pli_value type;
        attention_result_type(
            node, i == ATTENTION_GIVEN_LOG_SUMS ? ATTENTION_LOG_SUMS : ATTENTION_RESULT, &type);
        if (!expect_operand(g, node->args[i], "each of the last three operands", type.dtype,
                            type.rank))
            return false;
        for (int axis = 0; axis < type.rank; axis++)
            if (!graph_unify(g, type.shape[axis], node->args[i]->shape[axis], "sizes"))
                return false;
    }
    return true;
}

static bool attention_backward_result_type(const pli_value *tuple, int which, pli_value *result) {
    const pli_value *like = tuple->args[ATTENTION_OPERAND_OF(which)];
    if (!like) return graph_reject(tuple->graph, "there is no bias to have a gradient");
    node_copy_type(result, like);
    result->dtype = tuple->dtype;
    return true;
}

static pli_value *define_attention_backward(pli_value *tuple, int which) {
    pli_value *args[ATTENTION_OPERANDS];
    for (int i = 0; i < ATTENTION_OPERANDS; i++) args[i] = widened(tuple->args[i]);
    gradient_request request = {
        node_of(OP_attention, ATTENTION_OPERANDS, args, ATTENTION_ATTRS, tuple->attrs),
        tuple->args[ATTENTION_GIVEN_COTANGENT], ATTENTION_OPERAND_OF(which), ATTENTION_RESULT,
        .sum = NULL};
    return request.node ? gradient_of_definition(&request) : NULL;
}

static pli_value *attention_backward_gradient(gradient_request *request) {
    bool unread =
        request->operand == ATTENTION_GIVEN_RESULT || request->operand == ATTENTION_GIVEN_LOG_SUMS;
    return unread ? NULL : gradient_of_definition(request); /* the definition recomputes both */
}

const op_def op_attention_backward = {KERNEL_OP_DEF(attention_backward),
                                      .optional_args = OPTIONAL_OPERANDS,
                                      .first_omitted = ATTENTION_SOFT_CAP,
                                      .omitted_count = ATTENTION_LATER_OPERANDS,
                                      .infer = infer_attention_backward,
                                      .gradient = attention_backward_gradient,
                                      .result_type = attention_backward_result_type,
                                      .define = define_attention_backward,
                                      .head_size = head_size};

/* ---- The constructor ---- */

/* Flattens all but the last three axes into one batch axis. */
static pli_value *with_one_batch_axis(pli_value *x) {
    return pli_rank(x) == 3 ? pli_unsqueeze(x, 0) : pli_flatten(x, 0, -4);
}

static pli_value *as_scores(pli_value *x, const pli_value *q, pli_value *const *args) {
    const sym *shape[PLI_MAX_RANK];
    memcpy(shape, q->shape, sizeof shape);
    shape[q->rank - 3] = q->shape[q->rank - 2];
    shape[q->rank - 2] = q->shape[q->rank - 3];
    shape[q->rank - 1] = key_capacity(args);
    return with_one_batch_axis(broadcast_to(x, q->rank, shape));
}

static pli_value *as_i64(pli_value *x) {
    return dtype_is_integer(pli_dtype_of(x)) ? pli_cast(x, PLI_I64) : x;
}

static pli_value *key_for_each_row(pli_value *key, pli_value *const *args) {
    if (!key || key->rank > 0) return key && key->rank > 1 ? pli_flatten(key, 0, -1) : key;
    return pli_random_bits(key, iota_of(key->graph, row_count(args)));
}

/* Each row gets its own view of the table, so that no two threads add to one gradient. */
static pli_value *table_for_each_row(pli_value *table, pli_value *const *args) {
    if (!table) return NULL;
    return broadcast_to(table, ATTRS(row_count(args), table->shape[0], table->shape[1]));
}

static bool check_score_options(pli_graph *g, const pli_attention_options *o) {
    double cap;
    if (o->bias && o->bias->dtype == PLI_BOOL)
        return graph_reject(g, "the bias is bool: pass it as the mask");
    if (o->position_bias && (o->position_bias->rank != 2 || o->position_bias->dtype == PLI_BOOL))
        return graph_reject(g, "position_bias must be numbers, as [heads, 2 * reach + 1]");
    if (o->soft_cap && literal_of(o->soft_cap, &cap) && !(cap > 0 && isfinite(cap)))
        return graph_reject(g, "soft_cap must be finite and above 0, not %g", cap);
    return check_dropout_rate(o->dropout);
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

/* Brings q, k, v and their scales to the op's ranks and dtypes. Returns the dtype that it computes
 * in, or PLI_NO_DTYPE on an error. */
static pli_dtype read_vectors(pli_graph *g, pli_value **args) {
    const pli_dtype dtype = promote_values(3, args) == PLI_F64 ? PLI_F64 : PLI_F32;
    for (int i = ATTENTION_QUERIES; i <= ATTENTION_VALUES; i++) {
        pli_value **scales = i == ATTENTION_QUERIES ? NULL : &args[ATTENTION_SCALES_OF(i)];
        if (scales && *scales) {
            *scales = pli_cast(*scales, PLI_F32);
            if (!*scales || !check_scales(g, args[i], *scales, PLI_F32)) return PLI_NO_DTYPE;
            *scales = pli_squeeze(with_one_batch_axis(pli_unsqueeze(*scales, -1)), -1);
        } else if (!dtype_is_real(args[i]->dtype)) {
            pli_graph_fail(g, "q, k and v must be floats, except for k or v of i8 with its scales");
        }
        args[i] = with_one_batch_axis(args[i]);
    }
    if (dtype == PLI_F64) apply_scales(args);
    for (int i = ATTENTION_QUERIES; dtype == PLI_F64 && i <= ATTENTION_VALUES; i++)
        args[i] = pli_cast(args[i], dtype);
    return pli_graph_status(g) == PLI_OK ? dtype : PLI_NO_DTYPE;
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

    if (!check_score_options(g, &o)) return NULL;
    pli_value *args[ATTENTION_OPERANDS] = {q, k, v, [ATTENTION_KEY_SCALES] = o.key_scales,
                                           o.value_scales};
    const pli_dtype dtype = read_vectors(g, args);
    if (!dtype) return NULL;
    bool keys_follow_queries = !o.key_offsets && !o.page_table && k->rank == 3;
    args[ATTENTION_SCALE] =
        pli_cast(o.scale ? o.scale : pli_rsqrt(pli_max(pli_dim(q, -1), pli_int(g, 1))), dtype);
    args[ATTENTION_QUERY_OFFSETS] = as_i64(o.query_offsets);
    args[ATTENTION_KEY_OFFSETS] = as_i64(keys_follow_queries ? o.query_offsets : o.key_offsets);
    args[ATTENTION_KEY_LENGTHS] = as_i64(o.key_lengths);
    args[ATTENTION_PAGE_TABLE] = as_i64(o.page_table);
    args[ATTENTION_MASK] = as_scores(o.mask, q, args);
    args[ATTENTION_BIAS] = as_scores(pli_cast(o.bias, dtype), q, args);
    args[ATTENTION_DROPOUT] = pli_cast(o.dropout, dtype);
    args[ATTENTION_DROPOUT_KEYS] = key_for_each_row(as_i64(o.dropout_key), args);
    args[ATTENTION_SOFT_CAP] = pli_cast(o.soft_cap, dtype);
    args[ATTENTION_POSITION_BIAS] = table_for_each_row(pli_cast(o.position_bias, dtype), args);
    pli_value *result = result_of(node_of(OP_attention, ATTENTION_OPERANDS, args,
                                          ATTRS(sym_constant(&g->syms, o.causal), window)),
                                  ATTENTION_RESULT);

    const sym *shape[PLI_MAX_RANK];
    memcpy(shape, q->shape, sizeof shape);
    shape[q->rank - 1] = v->shape[v->rank - 1];
    return pli_cast(reshape_to(result, q->rank, shape), q->dtype);
}
