/* Following the axes of a tensor through views, for passes that recognise what a front has spelled
 * out. A space has a few independent indices, its factors. Whatever views lie between two ops, each
 * axis of a tensor in the space is some of those factors, merged in row-major order. */
#ifndef PLIANT_PASSES_FACTORS_H
#define PLIANT_PASSES_FACTORS_H

#include "graph/graph.h"

/* A node, and where in it each factor is. The node does not vary along the factors that it lacks.
 * No factor has the constant size 1. */
typedef struct {
    pli_value *node;
    int rank;                       /* of the space */
    int count, order[PLI_MAX_RANK]; /* the factors that it has, in row-major order */

    /* By factor. Under a slice, the node has `extent` entries, of which `size` from `start` count.
     */
    int axis[PLI_MAX_RANK];
    const sym *size[PLI_MAX_RANK], *extent[PLI_MAX_RANK], *start[PLI_MAX_RANK];
} placement;

typedef unsigned factor_set; /* bit f for factor f */

static inline factor_set factor_bit(int factor) { return 1U << factor; }
factor_set factors_of(const placement *p);
factor_set factors_on_axis(const placement *p, int axis);
bool same_placement(const placement *a, const placement *b);

/* Begins a space whose factors are the node's own axes. False if one has the constant size 0. */
bool place_own_axes(pli_value *node, placement *p);

/* Makes `factor`, of this size, the only one on an axis. */
void place_on_axis(placement *p, int axis, int factor, const sym *size);

/* Keeps the order of the elements, and takes the axes of `node`. False if one splits a factor. */
bool regroup(placement *p, pli_value *node);

/* These move from a view to its operand, and from the operand to a reshape or a permute of it. They
 * return false, and change nothing, for any other op or if a factor would be split. */
bool descend_view(placement *p);
bool ascend_view(placement *p, pli_value *view);

/* ---- Spread values have an axis for each factor, of size 1 where they do not vary. One that
 * varies along none is a scalar. ---- */

/* The operand under all the node's views, spread. No element is copied. */
pli_value *spread_view(placement p);

/* The same, but elementwise ops are built again on their spread operands. So each part of a formula
 * has only the factors that it depends on. */
pli_value *spread_formula(placement p);

/* The inverse of spreading: x with the shape of p's node. */
pli_value *gathered_as(pli_value *x, const placement *p);

factor_set varying_factors(const pli_value *spread);

/* The elementwise op of `node`, on spread operands that need not have one shape. */
pli_value *map_spread(const pli_value *node, pli_value *const *args);

#endif
