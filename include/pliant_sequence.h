/* The classic sequence layers, built on the loops of pliant.h. Errors and option structs work as
 * there. They compute in f32, or in f64 if an operand is, and have gradients. */
#ifndef PLIANT_SEQUENCE_H
#define PLIANT_SEQUENCE_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With PyTorch's formulas and order of gates. */
typedef enum {
    PLI_CELL_LSTM, /* four gates: input, forget, cell, output */
    PLI_CELL_GRU,  /* three: reset, update, new */
    PLI_CELL_TANH, /* one, as for the next */
    PLI_CELL_RELU,
} pli_cell;

typedef struct {
    size_t size;
    pli_cell cell;
    pli_value *bias;       /* [directions, gates * width], added to the product with `weight` */
    pli_value *projection; /* [directions, out, width], for an LSTM; without it, out is width */
    pli_value *hidden;     /* [directions, rows, out]: the first hidden state; default zeros */
    pli_value *memory;     /* [directions, rows, width]: an LSTM's first cell state, likewise */
} pli_rnn_options;

/* One recurrent layer, in one direction or two. `inputs` [tokens, directions, gates * width] have
 * been through the layer's input weights already, and `weight` is [directions, gates * width, out].
 *
 * At each step, each row takes the token that `places` [steps, rows] names, or keeps its state if
 * that is -1. So tokens may be padded, ragged or packed. A second direction takes the steps in
 * reverse. The result is each token's hidden state, [tokens, directions, out], or zeros if no step
 * takes it. The last two arguments may be NULL, and receive the final states. */
PLI_API pli_value *pli_rnn(pli_value *inputs, pli_value *weight, pli_value *places,
                           const pli_rnn_options *options, pli_value **final_hidden,
                           pli_value **final_memory);

/* The connectionist temporal classification loss of each row, which is infinite, with no gradient,
 * if the row has too few steps for its target. `log_probs` is [steps, rows, classes], and both
 * lengths are [rows]. `targets` is [rows, longest], padded with anything, or all rows' targets in
 * one vector. `blank` is a class, as a size. */
PLI_API pli_value *pli_ctc_loss(pli_value *log_probs, pli_value *lengths, pli_value *targets,
                                pli_value *target_lengths, pli_value *blank);

#ifdef __cplusplus
}
#endif
#endif
