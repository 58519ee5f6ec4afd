/* Results whose size depends on data, as bounded results with a count. */
#include "graph/graph.h"

#include "pliant_math.h"

/* The places of the mask's true elements, and then those of the others. As every element gets a
 * place of its own, no two updates of the scatter meet. */
static pli_value *true_places_first(pli_value *mask, pli_value *count) {
    pli_graph *g = mask->graph;
    pli_value *places = iota_of(g, mask->shape[0]), *so_far = pli_cumsum(mask, 0);
    pli_value *destinations =
        pli_where(mask, pli_sub(so_far, pli_int(g, 1)), pli_add(count, pli_sub(places, so_far)));
    return pli_scatter(zeros_like(places), 0, destinations, places);
}

pli_value *pli_compress(pli_value *x, pli_value *mask, pli_value **count) {
    if (count) *count = NULL;
    OPERATION(g, "compress", x, mask);
    if (mask->dtype != PLI_BOOL || mask->rank > x->rank)
        return pli_graph_fail(g, "the mask must be bool, with the leading axes of x");
    for (int axis = 0; axis < mask->rank; axis++)
        if (!graph_unify(g, x->shape[axis], mask->shape[axis], "the sizes of x and the mask"))
            return NULL;
    pli_value *rows = mask->rank ? pli_flatten(x, 0, mask->rank - 1) : pli_unsqueeze(x, 0);
    mask = reshape_to(mask, ATTRS(count_of(mask)));
    pli_value *total = pli_sum(mask, 0);
    if (!rows || !total) return NULL;
    pli_value *is_real = pli_lt(iota_along(g, rows->rank, 0, mask->shape[0]), total);
    pli_value *result = pli_where(is_real, pli_gather(rows, 0, true_places_first(mask, total)),
                                  pli_cast(pli_int(g, 0), x->dtype));
    if (count && result) *count = total;
    return result;
}

pli_value *pli_nonzero(pli_value *x, pli_value **count) {
    if (count) *count = NULL;
    OPERATION(g, "nonzero", x);
    const sym *elements = count_of(x);
    pli_value *mask = reshape_to(pli_cast(x, PLI_BOOL), ATTRS(elements)), *indices[PLI_MAX_RANK];
    pli_value *rest = pli_unsqueeze(pli_compress(iota_of(g, elements), mask, count), 1);
    if (x->rank == 0) return broadcast_to(rest, ATTRS(elements, sym_constant(&g->syms, 0)));
    for (int axis = x->rank - 1; axis > 0; axis--) {
        indices[axis] = pli_mod(rest, pli_dim(x, axis));
        rest = pli_floor_div(rest, pli_dim(x, axis));
    }
    indices[0] = rest;
    return pli_concat(1, x->rank, indices);
}
