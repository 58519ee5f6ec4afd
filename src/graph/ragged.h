/* Ragged rows, where row r has the tokens from offsets[r] to offsets[r + 1]. */
#ifndef PLIANT_GRAPH_RAGGED_H
#define PLIANT_GRAPH_RAGGED_H

#include "graph/graph.h"

/* Requires i64 offsets that start at 0, never fall, and end at the number of tokens. */
bool check_row_offsets(pli_value *offsets, const sym *tokens);

/* A caller's offsets as i64, or those of a single row if there are none. */
pli_value *offsets_or_one_row(pli_value *offsets, pli_value *tokens);

/* i64 [tokens] */
pli_value *row_of_each_token(pli_value *offsets, pli_value *tokens);

static inline const sym *rows_between(const pli_value *offsets) {
    return sym_plus(syms_of(offsets), offsets->shape[0], -1);
}

#endif
