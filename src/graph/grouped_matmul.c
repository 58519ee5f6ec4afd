/* The grouped matmul. */
#include "graph/graph.h"

pli_value *pli_grouped_matmul(pli_value *x, pli_value *weights, pli_value *offsets) {
    OPERATION(g, "grouped_matmul", x, weights, offsets);
    pli_value *zero = pli_int(g, 0), *one = pli_int(g, 1),
              *groups = pli_sub(pli_dim(offsets, 0), one),
              *out = pli_floor_div(pli_dim(weights, 0), groups),
              *row = pli_unsqueeze(pli_arange(zero, pli_dim(x, 0)), 1);
    pli_value *group =
        pli_unsqueeze(pli_sum(pli_le(pli_slice(offsets, 0, one, NULL, 1), row), 1), 1);
    pli_value *own = pli_gather(
        weights, 0,
        pli_add(pli_mul(pli_min(group, pli_sub(groups, one)), out), pli_arange(zero, out)));
    return pli_where(pli_lt(group, groups),
                     pli_sum(pli_mul(pli_unsqueeze(widened(x), 1), widened(own)), 2), zero);
}
