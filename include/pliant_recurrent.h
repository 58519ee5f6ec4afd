/* The ops of recurrent layers. Errors and option structs work as in pliant.h.
 *
 * Tokens are ragged: row r has tokens offsets[r] to offsets[r + 1], and NULL offsets make one row.
 * A row's results have the same bits in any batch, and however its tokens are split among calls. */
#ifndef PLIANT_RECURRENT_H
#define PLIANT_RECURRENT_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A depthwise causal convolution of x [tokens, channels] with taps [channels, width], the last of
 * which meets the token itself. `history` [rows, width - 1, channels] holds the inputs before each
 * row, oldest first, and NULL stands for zeros. `new_history`, if given, receives the history that
 * continues each row. Both results have x's dtype. */
PLI_API pli_value *pli_causal_conv(pli_value *x, pli_value *taps, pli_value *offsets,
                                   pli_value *history, pli_value **new_history);

typedef struct {
    size_t size;
    pli_value *log_decay; /* broadcasts to [tokens, value heads]; default 0 */
    pli_value *beta;      /* likewise; without it, the update is S += outer(k, v) */
    pli_value *offsets;   /* [rows + 1] */
    pli_value *states;    /* [rows, value heads, dk, dv]: each row's first S; default zeros */

    /* With these two, `states` is a pool [slots, value heads, dk, dv], and the final states are
     * that pool, updated. Row r starts from slot read_slots[r], or from zeros if that is -1, and
     * ends in slot write_slots[r], or nowhere if that is -1. A call in which a row writes a slot
     * that another row reads or writes is refused. A pool that is a state is updated in place. */
    pli_value *read_slots, *write_slots; /* [rows] */
} pli_linear_attention_options;

/* Gated linear attention and, with beta, the gated delta rule. Each value head of a row has a
 * matrix S [dk, dv], and each token in turn does this:
 *
 *     S *= exp(log_decay);   S += outer(k, beta * (v - k S));   result = q S
 *
 * q and k are [tokens, key heads, dk], and are neither scaled nor normalised here. v is [tokens,
 * value heads, dv], and value head h reads key head h / (value heads / key heads). The result has
 * v's shape and dtype. `final_states`, if given, receives each row's last S. States are f32, or f64
 * if q, k or v is. */
PLI_API pli_value *pli_linear_attention(pli_value *q, pli_value *k, pli_value *v,
                                        const pli_linear_attention_options *options,
                                        pli_value **final_states);

#ifdef __cplusplus
}
#endif
#endif
