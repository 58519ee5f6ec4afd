/* Maps an index through views, and recognises integer tensors that are affine in their index. */
#include "graph/graph.h"

#include "base/scalar.h"

enum { AFFINE_DEPTH = 4 };

const pli_value *through_views(const pli_value *node, const sym **index) {
    for (; def_of(node)->kind == CLASS_VIEW; node = node->args[0]) {
        const sym *source[PLI_MAX_RANK] = {NULL};
        def_of(node)->source_index(node, index, source);
        for (int axis = 0; axis < PLI_MAX_RANK; axis++) /* chained slices add up to long offsets */
            index[axis] = source[axis] ? sym_abbreviate(syms_of(node), source[axis]) : NULL;
    }
    return node;
}

static const sym *formula_at(const pli_value *node, const sym *const *index, int depth) {
    sym_pool *syms = syms_of(node);
    const sym *own[PLI_MAX_RANK] = {NULL};
    for (int axis = 0; axis < node->rank; axis++) own[axis] = index[axis];
    node = through_views(node, own);
    if (node->op == OP_iota || node->op == OP_size)
        return node->op == OP_iota ? own[0] : node->attrs[0];
    if ((node->op != OP_add && node->op != OP_sub && node->op != OP_mul) || depth == 0) return NULL;
    const sym *a = formula_at(node->args[0], own, depth - 1),
              *b = a ? formula_at(node->args[1], own, depth - 1) : NULL;
    if (b && node->op == OP_mul)
        return sym_is_constant(b) && int_max(b->constant, -(b->constant + 1)) < INT32_MAX
                   ? sym_mul(syms, a, b)
                   : NULL;
    return !b ? NULL : node->op == OP_add ? sym_add(syms, a, b) : sym_sub(syms, a, b);
}

const sym *affine_value(const pli_value *node, const sym *const *index) {
    return formula_at(node, index, AFFINE_DEPTH);
}

bool follows_one_to_one(sym_pool *syms, const sym *position, const sym *counter) {
    const sym *stride, *start;
    return counter->kind == SYM_LOOP && position->loops == counter->loops &&
           sym_isolate(syms, position, counter, &stride, &start) && !start->loops &&
           sym_is_constant(stride);
}
