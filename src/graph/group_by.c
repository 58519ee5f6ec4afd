/* Sorts entries into groups. */
#include "graph/graph.h"

pli_status pli_group_by(pli_value *indices, pli_value *groups, pli_value **order,
                        pli_value **offsets, pli_value **inverse) {
    pli_graph *g = pli_graph_of(indices);
    if (!g) return FAIL(PLI_ERROR_ARGUMENT, "group_by: the indices are NULL");
    pli_value *flat = reshape_to(indices, ATTRS(count_of(indices))), *zero = pli_int(g, 0),
              *one = pli_int(g, 1), *sorted = pli_argsort(flat, 0, false);
    pli_value *counts = pli_index_add(pli_full(zero, PLI_I64, 1, &groups), 0, flat, one);
    if (order) *order = sorted;
    if (offsets) *offsets = pli_pad(pli_cumsum(counts, 0), 0, one, zero, zero);
    if (inverse)
        *inverse = reshape_to(pli_argsort(sorted, 0, false), indices->rank, indices->shape);
    return pli_graph_status(g);
}
