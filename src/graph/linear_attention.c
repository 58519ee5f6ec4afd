/* Linear attention and its backward op: shape inference, gradients and the constructor. The
 * operands are listed in kernels/kernel_ops.h. */
#include "graph/linear_attention.h"

#include "base/memory.h"
#include "base/options.h"
#include "pliant_recurrent.h"

#include <string.h>

/* ---- Shape inference ---- */

static bool has_shape(pli_graph *g, const pli_value *x, const char *name, const pli_value *type,
                      const char *what) {
    if (!expect_operand(g, x, name, type->dtype, type->rank)) return false;
    for (int axis = 0; x && axis < type->rank; axis++)
        if (!graph_unify(g, x->shape[axis], type->shape[axis], what)) return false;
    return true;
}

static bool check_tokens(pli_value *node) {
    pli_graph *g = node->graph;
    pli_value *const *args = node->args;
    const pli_value *k = args[SCAN_KEYS], *v = args[SCAN_VALUES];
    node->dtype = v->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    if (!expect_operand(g, k, "k", node->dtype, 3) || !expect_operand(g, v, "v", node->dtype, 3))
        return false;
    if (k->shape[1] != v->shape[1] &&
        !graph_require(g, v->shape[1], RELATION_MULTIPLE, k->shape[1], NULL))
        return graph_reject(g, "%s value heads do not divide among %s key heads",
                            graph_show(g, v->shape[1]), graph_show(g, k->shape[1]));
    const pli_value gate = {.dtype = node->dtype, .rank = 2, .shape = {v->shape[0], v->shape[1]}};
    return has_shape(g, args[SCAN_QUERIES], "q", k, "the sizes of q and k") &&
           graph_unify(g, k->shape[0], v->shape[0], "the tokens of k and v") &&
           has_shape(g, args[SCAN_DECAY], "the decay", &gate, "the sizes of the decay and v") &&
           has_shape(g, args[SCAN_BETA], "beta", &gate, "the sizes of beta and v") &&
           check_row_offsets(args[SCAN_OFFSETS], v->shape[0]);
}

static pli_value states_type(const pli_value *node, const sym *count) {
    const pli_value *k = node->args[SCAN_KEYS], *v = node->args[SCAN_VALUES];
    return (pli_value){
        .dtype = node->dtype, .rank = 4, .shape = {count, v->shape[1], k->shape[2], v->shape[2]}};
}

static bool check_states(pli_value *node, const sym *count) {
    const pli_value type = states_type(node, count);
    return has_shape(node->graph, node->args[SCAN_STATES], "states", &type,
                     "the sizes of the states and [rows, value heads, dk, dv]");
}

/* Rows run at once and in place, so no row may use a slot that another writes. */
static bool check_slots(pli_graph *g, pli_value *const *args) {
    const sym *none = sym_constant(&g->syms, -1), *zero = sym_constant(&g->syms, 0),
              *slots = args[SCAN_STATES]->shape[0];
    const pli_value list = {
        .dtype = PLI_I64, .rank = 1, .shape = {rows_between(args[SCAN_OFFSETS])}};
    if (!graph_require(g, sym_constant(&g->syms, 1), RELATION_LE, slots, NULL))
        return graph_reject(g, "the pool of states needs at least one slot");
    for (int i = SCAN_READ_SLOTS; i <= SCAN_WRITE_SLOTS; i++)
        if (!has_shape(g, args[i], "a list of slots", &list, "the numbers of slots and rows") ||
            !graph_bound(args[i], none, slots, "slot"))
            return false;
    for (int i = SCAN_READ_SLOTS; i <= SCAN_WRITE_SLOTS; i++) {
        pli_value *writers = writers_of(args, args[i]);
        pli_value *clashes =
            pli_and(pli_ge(writers, pli_int(g, 0)), pli_ne(writers, iota_of(g, list.shape[0])));
        if (!graph_bound(pli_where(clashes, args[i], pli_int(g, -1)), none, zero,
                         "one row writes what another uses: slot"))
            return false;
    }
    return true;
}

static bool infer_linear_attention(pli_value *node) {
    pli_graph *g = node->graph;
    pli_value *const *args = node->args;
    if (!check_tokens(node)) return false;
    if (!args[SCAN_READ_SLOTS] && !args[SCAN_WRITE_SLOTS])
        return check_states(node, rows_between(args[SCAN_OFFSETS]));
    if (!args[SCAN_READ_SLOTS] || !args[SCAN_WRITE_SLOTS] || !args[SCAN_STATES])
        return graph_reject(g, "read_slots and write_slots go together, and need states");
    return check_states(node, args[SCAN_STATES]->shape[0]) && check_slots(g, args);
}

static bool linear_attention_result_type(const pli_value *tuple, int which, pli_value *result) {
    const pli_value fresh = states_type(tuple, rows_between(tuple->args[SCAN_OFFSETS])),
                    *given = tuple->args[which == SCAN_OUTPUTS ? SCAN_VALUES : SCAN_STATES];
    node_copy_type(result, given ? given : &fresh);
    return true;
}

static pli_value *linear_attention_gradient(gradient_request *request) {
    pli_value *tuple = request->node, *args[SCAN_BACKWARD_OPERANDS];
    if (tuple->args[SCAN_READ_SLOTS]) return gradient_of_definition(request);
    memcpy(args, tuple->args, sizeof args);
    args[SCAN_COTANGENT] = pli_cast(request->cotangent, tuple->dtype);
    return result_of(node_of(OP_linear_attention_backward, SCAN_BACKWARD_OPERANDS, args,
                             ATTRS(sym_constant(syms_of(tuple), request->result))),
                     request->operand);
}

static const sym *scratch_of_blocks(const pli_value *tuple, const sym *blocks) {
    sym_pool *syms = syms_of(tuple);
    return sym_times(syms, sym_mul(syms, blocks, tuple->args[SCAN_KEYS]->shape[2]),
                     SCAN_MAX_COLUMNS);
}

static const sym *forward_scratch(const pli_value *tuple) {
    return scratch_of_blocks(tuple, sym_constant(syms_of(tuple), SCAN_MAX_WORKERS));
}

enum { OPTIONAL_OPERANDS = 1U << SCAN_BETA | 1U << SCAN_STATES };

const op_def op_linear_attention = {KERNEL_OP_DEF(linear_attention),
                                    .optional_args = OPTIONAL_OPERANDS | 1U << SCAN_READ_SLOTS |
                                                     1U << SCAN_WRITE_SLOTS,
                                    .infer = infer_linear_attention,
                                    .gradient = linear_attention_gradient,
                                    .result_type = linear_attention_result_type,
                                    .define = define_linear_attention,
                                    .scratch = forward_scratch,
                                    .updated_args = 1U << SCAN_STATES};

/* ---- The backward op ---- */

static bool infer_backward(pli_value *node) {
    const sym *of = node->attrs[SCAN_COTANGENT_OF];
    if (!sym_is(of, SCAN_OUTPUTS) && !sym_is(of, SCAN_FINAL_STATES))
        return graph_reject(node->graph, "linear attention has no result %s",
                            graph_show(node->graph, of));
    pli_value type;
    return check_tokens(node) && check_states(node, rows_between(node->args[SCAN_OFFSETS])) &&
           linear_attention_result_type(node, (int)of->constant, &type) &&
           has_shape(node->graph, node->args[SCAN_COTANGENT], "the cotangent", &type,
                     "the sizes of the cotangent and its result");
}

static bool backward_result_type(const pli_value *tuple, int which, pli_value *result) {
    if (!tuple->args[which])
        return graph_reject(tuple->graph, "operand %d is omitted, so it has no gradient",
                            which + 1);
    node_copy_type(result, tuple->args[which]);
    return true;
}

static pli_value *define_backward(pli_value *tuple, int which) {
    pli_value *args[SCAN_OPERANDS] = {0};
    memcpy(args, tuple->args, SCAN_COTANGENT * sizeof(pli_value *));
    gradient_request request = {node_of(OP_linear_attention, SCAN_OPERANDS, args, 0, NULL),
                                tuple->args[SCAN_COTANGENT], which,
                                (int)tuple->attrs[SCAN_COTANGENT_OF]->constant, .sum = NULL};
    return request.node ? gradient_of_definition(&request) : NULL;
}

static const sym *backward_scratch(const pli_value *tuple) {
    sym_pool *syms = syms_of(tuple);
    const pli_value *k = tuple->args[SCAN_KEYS];
    const sym *tasks = sym_mul(syms, rows_between(tuple->args[SCAN_OFFSETS]), k->shape[1]),
              *workers = sym_min(syms, tasks, sym_constant(syms, SCAN_MAX_WORKERS)),
              *chunks = sym_floor_div(syms, k->shape[0], sym_constant(syms, SCAN_CHUNK));
    return scratch_of_blocks(tuple, sym_add(syms, sym_times(syms, workers, SCAN_BACKWARD_BLOCKS),
                                            sym_mul(syms, chunks, k->shape[1])));
}

const op_def op_linear_attention_backward = {KERNEL_OP_DEF(linear_attention_backward),
                                             .optional_args = OPTIONAL_OPERANDS,
                                             .infer = infer_backward,
                                             .result_type = backward_result_type,
                                             .define = define_backward,
                                             .scratch = backward_scratch};

/* ---- The constructor ---- */

static pli_value *as_slots(pli_value *x) {
    return dtype_is_integer(pli_dtype_of(x)) ? pli_cast(x, PLI_I64) : x;
}

pli_value *pli_linear_attention(pli_value *q, pli_value *k, pli_value *v,
                                const pli_linear_attention_options *options,
                                pli_value **final_states) {
    if (final_states) *final_states = NULL;
    OPERATION(g, "linear_attention", q, k, v);
    pli_linear_attention_options o;
    if (options_read(&o, sizeof o, options, "pli_linear_attention_options") != PLI_OK)
        return pli_graph_fail(g, "%s", pli_last_error());
    if (q->rank != 3 || k->rank != 3 || v->rank != 3 || !dtype_is_real(q->dtype) ||
        !dtype_is_real(k->dtype) || !dtype_is_real(v->dtype))
        return pli_graph_fail(g, "q, k and v must be floats [tokens, heads, head size]");
    pli_value *const given[] = {o.log_decay, o.beta, o.states, o.read_slots, o.write_slots};
    for (int i = 0; i < COUNT_OF(given); i++)
        if (given[i] && why_unusable(g, given[i]))
            return pli_graph_fail(g, "a tensor in the options %s", why_unusable(g, given[i]));

    const pli_dtype dtype = promote_values(PLI_VALUES(q, k, v)) == PLI_F64 ? PLI_F64 : PLI_F32;
    pli_value *tokens = pli_dim(v, 0),
              *decay = o.log_decay ? pli_exp(pli_cast(o.log_decay, dtype)) : pli_int(g, 1);
    pli_value *args[SCAN_OPERANDS] = {
        [SCAN_QUERIES] = pli_cast(q, dtype),
        [SCAN_KEYS] = pli_cast(k, dtype),
        [SCAN_VALUES] = pli_cast(v, dtype),
        [SCAN_DECAY] = broadcast_to(pli_cast(decay, dtype), 2, v->shape),
        [SCAN_BETA] = broadcast_to(pli_cast(o.beta, dtype), 2, v->shape),
        [SCAN_STATES] = pli_cast(o.states, dtype),
        [SCAN_OFFSETS] = tokens ? offsets_or_one_row(o.offsets, tokens) : NULL,
        [SCAN_READ_SLOTS] = as_slots(o.read_slots),
        [SCAN_WRITE_SLOTS] = as_slots(o.write_slots)};
    pli_value *tuple = node_of(OP_linear_attention, SCAN_OPERANDS, args, 0, NULL);
    if (final_states) *final_states = result_of(tuple, SCAN_FINAL_STATES);
    return pli_cast(result_of(tuple, SCAN_OUTPUTS), v->dtype);
}
