/* For a front whose backward pass is a program of its own. pli_vjp would run the forward op again
 * there; these start from values that the forward program has saved. Only Pliant's own fronts use
 * this header. It is not installed, and may change in any release. */
#ifndef PLIANT_FRONTS_BACKWARD_H
#define PLIANT_FRONTS_BACKWARD_H

#include "pliant_sequence.h"

/* ---- Attention. `attended` is what pli_attention returned, with no page table. ---- */

/* What to save: the result before it is rounded to 16 bits, and the log of each query's softmax
 * denominator, as [..., queries, heads]. */
PLI_API pli_value *pli_attention_unrounded(pli_value *attended);
PLI_API pli_value *pli_attention_log_sums(pli_value *attended);

/* As pli_vjp of `attended`, which is not computed: `result` and `log_sums` stand for it. */
PLI_API pli_status pli_attention_vjp(pli_value *attended, pli_value *result, pli_value *log_sums,
                                     pli_value *cotangent, int count, pli_value *const *values,
                                     pli_value **gradients);

/* ---- Recurrent layers. The first four arguments are those of pli_rnn. ---- */

typedef struct {
    pli_value *outputs, *hidden, *memory;
} pli_rnn_results;

/* Each is [steps, directions, rows, ...]: a step's product with the weight, and its first states.
 */
typedef struct {
    pli_value *products, *hiddens, *memories;
} pli_rnn_history;

typedef struct {
    pli_value *inputs, *weight, *bias, *projection, *hidden, *memory;
} pli_rnn_gradients;

/* What a layer does not have is NULL. `history` may be NULL too. */
PLI_API pli_status pli_rnn_forward(pli_value *inputs, pli_value *weight, pli_value *places,
                                   const pli_rnn_options *options, pli_rnn_results *results,
                                   pli_rnn_history *history);

/* No token may have two places. */
PLI_API pli_status pli_rnn_backward(pli_value *inputs, pli_value *weight, pli_value *places,
                                    const pli_rnn_options *options, const pli_rnn_history *history,
                                    const pli_rnn_results *cotangents,
                                    pli_rnn_gradients *gradients);

#endif
