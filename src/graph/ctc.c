/* The CTC loss (Graves et al., 2006), by the forward algorithm in a loop over the steps.
 *
 * A row has a slot for each label of its target, and one more. A slot has two states: the blank
 * before its label, and the label. All rows' slots lie in one vector. */
#include "graph/ragged.h"
#include "pliant_sequence.h"

#include <math.h>

/* The log-probability of an impossible state. It is finite, so that the loop needs no special cases
 * to keep NaN out of its sums and gradients. */
static const double NEVER = -1e30;

typedef struct {
    pli_value *rows, *positions, *labels; /* of each slot; one with no label has the blank */
    pli_value *ends;                      /* each row's last slot */
} slot_table;

static slot_table lay_slots(pli_value *targets, pli_value *target_lengths, pli_value *blank) {
    pli_graph *g = targets->graph;
    pli_value *zero = pli_int(g, 0), *one = pli_int(g, 1), *rows = pli_dim(target_lengths, 0),
              *total = size_value(g, count_of(targets)), *count = pli_add(total, rows),
              *slots = pli_arange(zero, count),
              *room = targets->rank == 2 ? pli_full(pli_dim(targets, 1), PLI_I64, 1, &rows)
                                         : target_lengths,
              *offsets = pli_pad(pli_cumsum(pli_add(room, one), 0), 0, one, zero, zero);
    pli_check(pli_sum(room, 0), total, pli_add(total, one), "ctc_loss: the targets' total length");
    slot_table t = {.rows = row_of_each_token(offsets, count)};
    t.positions = pli_sub(slots, pli_gather(offsets, 0, t.rows));
    t.ends = pli_add(pli_narrow(offsets, 0, zero, rows), target_lengths);
    pli_value *flat = pli_pad(pli_flatten(targets, 0, -1), 0, zero, one, blank);
    t.labels = pli_where(pli_lt(t.positions, pli_gather(target_lengths, 0, t.rows)),
                         pli_gather(flat, 0, pli_sub(slots, t.rows)), blank);
    return t;
}

/* Each slot's entry in the slot before it, or `fill` for the first of a row. */
static pli_value *previous(const slot_table *t, pli_value *x, pli_value *fill) {
    pli_graph *g = pli_graph_of(fill);
    pli_value *zero = pli_int(g, 0), *padded = pli_pad(x, 0, pli_int(g, 1), zero, fill);
    return pli_where(pli_eq(t->positions, zero), fill, pli_narrow(padded, 0, zero, pli_dim(x, 0)));
}

/* pli_logaddexp, for finite operands. */
static pli_value *log_sum(pli_value *a, pli_value *b) {
    pli_value *ratio = pli_exp(pli_neg(pli_abs(pli_sub(a, b))));
    return pli_add(pli_max(a, b), pli_log(pli_add(ratio, pli_int(pli_graph_of(a), 1))));
}

/* Each step's log-probability of each slot's class, or 0 past the row's length. */
static pli_value *emissions(const slot_table *t, pli_value *log_probs, pli_value *limits,
                            pli_value *classes) {
    pli_graph *g = log_probs->graph;
    pli_value *zero = pli_int(g, 0),
              *times = pli_unsqueeze(pli_arange(zero, pli_dim(log_probs, 0)), 1),
              *found = pli_gather_nd(log_probs, PLI_VALUES(times, t->rows, classes));
    return pli_max(pli_where(pli_lt(times, limits), found, zero), pli_float(g, NEVER));
}

static pli_value *forward_algorithm(const slot_table *t, pli_value *log_probs, pli_value *lengths,
                                    pli_value *blank) {
    pli_graph *g = log_probs->graph;
    pli_value *zero = pli_int(g, 0), *never = pli_cast(pli_float(g, NEVER), log_probs->dtype),
              *steps = pli_dim(log_probs, 0), *limits = pli_gather(lengths, 0, t->rows),
              *of_labels = emissions(t, log_probs, limits, t->labels),
              *of_blanks = emissions(t, log_probs, limits, blank),
              *may_skip = pli_ne(t->labels, previous(t, t->labels, blank)),
              *start = pli_where(pli_eq(t->positions, zero), zero, never);
    pli_variable *blanks = pli_variable_new(start),
                 *labels = pli_variable_new(pli_expand(never, PLI_VALUES(pli_dim(start, 0))));

    pli_value *step = pli_loop_begin(steps, NULL), *moves = pli_lt(step, limits),
              *in_blank = pli_read(blanks), *in_label = pli_read(labels),
              *before = previous(t, in_label, never), *to_blank = log_sum(in_blank, before),
              *to_label = log_sum(in_label, pli_where(may_skip, to_blank, in_blank));
    pli_write(blanks,
              pli_where(moves, pli_add(to_blank, pli_gather(of_blanks, 0, step)), in_blank));
    pli_write(labels,
              pli_where(moves, pli_add(to_label, pli_gather(of_labels, 0, step)), in_label));
    pli_loop_end(g);

    pli_value *total = log_sum(pli_gather(pli_read(blanks), 0, t->ends),
                               pli_gather(previous(t, pli_read(labels), never), 0, t->ends));
    return pli_where(pli_lt(total, pli_float(g, NEVER / 2)), pli_float(g, -INFINITY), total);
}

static bool check_lengths(pli_value *lengths, const sym *rows, const sym *most, const char *noun) {
    pli_graph *g = lengths->graph;
    return expect_operand(g, lengths, noun, PLI_I64, 1) &&
           graph_unify(g, lengths->shape[0], rows, "the numbers of lengths and rows") &&
           graph_bound(lengths, sym_constant(&g->syms, 0), sym_plus(&g->syms, most, 1), noun);
}

pli_value *pli_ctc_loss(pli_value *log_probs, pli_value *lengths, pli_value *targets,
                        pli_value *target_lengths, pli_value *blank) {
    OPERATION(g, "ctc_loss", log_probs, lengths, targets, target_lengths, blank);
    if (log_probs->rank != 3 || !dtype_is_real(log_probs->dtype))
        return pli_graph_fail(g, "log_probs must be floats [steps, rows, classes]");
    if (targets->rank < 1 || targets->rank > 2 || !dtype_is_integer(targets->dtype) ||
        !dtype_is_integer(lengths->dtype) || !dtype_is_integer(target_lengths->dtype))
        return pli_graph_fail(g, "lengths must be integers, and targets integers of rank 1 or 2");
    const sym *rows = log_probs->shape[1];
    lengths = pli_cast(lengths, PLI_I64);
    targets = pli_cast(targets, PLI_I64);
    target_lengths = pli_cast(target_lengths, PLI_I64);
    if (graph_failed(g) || !size_of(g, blank, "blank") ||
        !graph_bound(blank, sym_constant(&g->syms, 0), log_probs->shape[2], "blank") ||
        !check_lengths(lengths, rows, log_probs->shape[0], "length") ||
        !check_lengths(target_lengths, rows, targets->shape[targets->rank - 1], "target length") ||
        (targets->rank == 2 &&
         !graph_unify(g, targets->shape[0], rows, "the numbers of targets and rows")))
        return NULL;
    const slot_table t = lay_slots(targets, target_lengths, blank);
    pli_value *wide = widened(log_probs);
    if (!graph_bound(t.labels, sym_constant(&g->syms, 0), log_probs->shape[2], "label"))
        return NULL;
    return pli_neg(forward_algorithm(&t, wide, lengths, blank));
}
