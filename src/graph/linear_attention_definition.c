/* Linear attention as a loop of primitive ops over the tokens. This is its reference, its f64
 * implementation, and what a device without the kernel runs. */
#include "graph/linear_attention.h"

#include <string.h>

pli_value *writers_of(pli_value *const *args, pli_value *slots) {
    pli_value *written = args[SCAN_WRITE_SLOTS];
    pli_graph *g = written->graph;
    pli_value *none = pli_int(g, -1), *one = pli_int(g, 1),
              *places = pli_add(pli_dim(args[SCAN_STATES], 0), one);
    pli_value *writers = pli_index_copy(pli_full(none, PLI_I64, PLI_VALUES(places)), 0,
                                        pli_add(written, one), iota_of(g, written->shape[0]));
    return pli_where(pli_eq(slots, none), none, pli_gather(writers, 0, pli_add(slots, one)));
}

/* states[indices], with `otherwise` where an index is -1. */
static pli_value *states_or(pli_value *states, pli_value *indices, pli_value *otherwise) {
    pli_value *zero = pli_int(pli_graph_of(indices), 0), *given = pli_ge(indices, zero);
    for (int axis = 1; axis < 4; axis++) given = pli_unsqueeze(given, -1);
    return pli_where(given, pli_gather(states, 0, pli_max(indices, zero)), otherwise);
}

/* Gathers the rows' states, applies the op to them, and scatters them. A row that keeps nothing
 * gives slot 0 the value that it has in the end anyway. */
static pli_value *through_slots(pli_value *tuple, int which) {
    pli_value *args[SCAN_OPERANDS], *pool = tuple->args[SCAN_STATES],
                                    *zero = pli_int(tuple->graph, 0);
    memcpy(args, tuple->args, sizeof args);
    args[SCAN_STATES] = states_or(pool, args[SCAN_READ_SLOTS], zero);
    args[SCAN_READ_SLOTS] = args[SCAN_WRITE_SLOTS] = NULL;
    pli_value *result = result_of(node_with_args(tuple, args), which);
    if (result && tuple->dtype == PLI_F64) result = expand_definition(result);
    if (which == SCAN_OUTPUTS) return result;
    pli_value *slots = pli_max(tuple->args[SCAN_WRITE_SLOTS], zero);
    return pli_index_copy(
        pool, 0, slots,
        states_or(result, writers_of(tuple->args, slots), pli_gather(pool, 0, slots)));
}

static pli_value *at_token(pli_value *x, pli_value *token) {
    return pli_narrow(x, 0, token, pli_int(pli_graph_of(x), 1));
}

/* A token's q or k for each value head, as [1, heads, dk, 1]. */
static pli_value *as_column(pli_value *x, pli_value *heads, pli_value *token) {
    pli_value *numbers = pli_arange(pli_int(x->graph, 0), heads);
    pli_value *key_heads = pli_floor_div(pli_mul(numbers, pli_dim(x, 1)), heads);
    return pli_unsqueeze(pli_gather(at_token(x, token), 1, key_heads), 3);
}

/* Takes one token on a state [1, heads, dk, dv], and gives its output. */
static pli_value *take_token(pli_value *const *args, pli_value *token, pli_value **state) {
    pli_value *heads = pli_dim(args[SCAN_VALUES], 1), *update = at_token(args[SCAN_VALUES], token);
    pli_value *key = as_column(args[SCAN_KEYS], heads, token),
              *decay = pli_unsqueeze(pli_unsqueeze(at_token(args[SCAN_DECAY], token), 2), 3);
    *state = pli_mul(*state, decay);
    if (args[SCAN_BETA])
        update = pli_mul(pli_unsqueeze(at_token(args[SCAN_BETA], token), 2),
                         pli_sub(update, pli_sum(pli_mul(key, *state), 2)));
    *state = pli_add(*state, pli_mul(key, pli_unsqueeze(update, 2)));
    return pli_sum(pli_mul(as_column(args[SCAN_QUERIES], heads, token), *state), 2);
}

pli_value *define_linear_attention(pli_value *tuple, int which) {
    if (tuple->args[SCAN_READ_SLOTS]) return through_slots(tuple, which);
    pli_value *const *args = tuple->args;
    pli_value *v = args[SCAN_VALUES], *tokens = pli_dim(v, 0), *first = args[SCAN_STATES];
    if (!first) {
        pli_value *final = result_of(tuple, SCAN_FINAL_STATES);
        first = final ? zeros_like(final) : NULL;
    }
    if (!tokens || sym_is(v->shape[0], 0)) return which == SCAN_OUTPUTS ? v : first;

    pli_value *rows = row_of_each_token(args[SCAN_OFFSETS], tokens);
    pli_variable *states = pli_variable_new(first);
    pli_value *token = pli_loop_begin(tokens, NULL), *row = at_token(rows, token);
    pli_value *state = pli_gather(pli_read(states), 0, row);
    pli_variable *outputs = pli_collect(pli_squeeze(take_token(args, token, &state), 0));
    pli_write(states, pli_index_copy(pli_read(states), 0, row, state));
    pli_loop_end(tuple->graph);
    return pli_read(which == SCAN_OUTPUTS ? outputs : states);
}
