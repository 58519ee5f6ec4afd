/* The transpose of a^T b is b^T a, which is as fast a product and needs no copy after it. JAX
 * writes the gradient of every weight the first way. */
#include "passes/factors.h"
#include "passes/recognize.h"

enum { MOST_LINKS = 4 };

static bool is_stored(const pli_value *x) {
    while (def_of(x)->kind == CLASS_VIEW) x = x->args[0];
    return x->op == OP_state;
}

/* Whether the transpose ends in the rows of a product that is worth turning, under views and at
 * most one cast. Unless `uses` is NULL, each of those must have no other reader. */
static bool find_product(pli_value *transpose, const int *uses, placement *whole, placement *p) {
    if (!place_own_axes(transpose, whole) || whole->count < 2) return false;
    *p = *whole;
    for (int links = 0, casts = 0; p->node->op != OP_matmul; links++) {
        if (p->node->op == OP_cast && casts++ == 0)
            p->node = p->node->args[0];
        else if (p->node->op == OP_slice || p->node->op == OP_expand || !descend_view(p))
            return false;
        if (links == MOST_LINKS || (uses && uses[p->node->id] > 1)) return false;
    }
    const int last = p->node->rank - 1;
    const pli_value *left = p->node->args[0];
    /* A stored matrix is read packed, and only as the right operand. */
    return p->axis[whole->count - 1] == last - 1 && factors_on_axis(p, last) &&
           left->op == OP_permute && !sym_is(left->attrs[last], last) && !is_stored(left) &&
           !is_stored(p->node->args[1]);
}

static bool ends_at(pli_value *transpose, const int *uses) {
    placement whole, product;
    return find_product(transpose, uses, &whole, &product);
}

static pli_value *turned(pli_value *x) { return pli_transpose(x, -1, -2); }

static pli_value *replace(pli_value *transpose) {
    placement whole, p;
    if (!find_product(transpose, NULL, &whole, &p)) return transpose;
    pli_value *left = turned(p.node->args[1]), *right = turned(p.node->args[0]);
    p.node =
        turned(pli_cast(node_of(OP_matmul, PLI_VALUES(left, right), 0, NULL), transpose->dtype));
    return p.node ? gathered_as(spread_view(p), &whole) : NULL;
}

const pattern transposed_product = {OP_permute, ends_at, replace};
