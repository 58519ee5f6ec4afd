/* Lowers each op to the expressions of a loop nest, or to tasks of its own. See fuser.h. */
#include "passes/fuser.h"

/* ---- Indices ---- */

/* Computes the position in its first operand that a gather reads or a scatter writes. */
static void indexed_position(fuser *f, nest_draft *draft, const pli_value *node, int first,
                             const sym *const *index, const sym **position) {
    const pli_value *x = node->args[0];
    for (int axis = 0; axis < x->rank; axis++) {
        const pli_value *indices = node->args[first + axis];
        position[axis] = affine_value(indices, index);
        if (!position[axis])
            position[axis] = nest_add_variable(f, draft, x->shape[axis],
                                               demand_element(f, draft, indices, index), 0);
    }
}

/* ---- Expressions ---- */

static void lower_scalar(const pli_value *node, const demand *wanted) {
    wanted->element->kind = node->op == OP_literal ? EXPR_LITERAL : EXPR_INDEX;
    wanted->element->literal = node->literal;
    if (node->op != OP_literal)
        wanted->element->index = node->op == OP_iota ? wanted->index[0] : node->attrs[0];
}

static void lower_reduction(fuser *f, const pli_value *node, const demand *wanted) {
    const pli_value *x = node->args[0];
    int64_t axis = node->attrs[0]->constant;
    const sym *index[PLI_MAX_RANK];
    wanted->draft->reductions++;
    wanted->element->kind = EXPR_REDUCE;
    wanted->element->loop = wanted->draft->nest->loop_count;
    const sym *counter =
        nest_add_variable(f, wanted->draft, x->shape[axis], NULL, wanted->element->loops);
    for (int i = 0; i < x->rank; i++)
        index[i] = i == axis ? counter : wanted->index[i - (i > axis)];
    wanted->element->args[0] = demand_element(f, wanted->draft, x, index);
}

/* Makes the demanded expression equal to an element of `node`, by a cast to the same dtype. */
static void forward(fuser *f, const demand *wanted, const pli_value *node,
                    const sym *const *index) {
    wanted->element->kind = EXPR_MAP;
    wanted->element->op = OP_cast;
    wanted->element->args[0] = demand_element(f, wanted->draft, node, index);
}

void lower_inline(fuser *f, const pli_value *node, const demand *wanted) {
    const sym *source[PLI_MAX_RANK];
    wanted->element->op = node->op;
    switch (def_of(node)->kind) {
    case CLASS_SCALAR: lower_scalar(node, wanted); break;
    case CLASS_REDUCTION: lower_reduction(f, node, wanted); break;
    case CLASS_VIEW: forward(f, wanted, node, wanted->index); break;
    case CLASS_GATHER:
        indexed_position(f, wanted->draft, node, 1, wanted->index, source);
        forward(f, wanted, node->args[0], source);
        break;
    default:
        wanted->element->kind = EXPR_MAP;
        for (int i = 0; i < node->arg_count; i++)
            wanted->element->args[i] =
                demand_element(f, wanted->draft, node->args[i], wanted->index);
    }
}

void lower_epilogue(fuser *f, const pli_value *matmul, nest_draft *draft, expr *element) {
    task *t = draft->owner;
    element->kind = EXPR_PRODUCT;
    draft->nest->is_epilogue = true;
    t->kind = THUNK_MATMUL;
    t->view_count = 2;
    t->views = ARENA_NEW(f->memory, buffer_view, 2);
    request_view(f, &t->views[0], matmul->args[0], NOT_A_WEIGHT);
    request_view(f, &t->views[1], matmul->args[1], OUTPUTS_IN_COLUMNS);
}

/* ---- Tasks ---- */

static int last_varying_axis(const pli_value *node) {
    int axis = node->rank - 1;
    while (axis > 0 && sym_is(node->shape[axis], 1)) axis--;
    return axis;
}

/* Adds a nest that loops over the node's elements and stores them in row-major order. */
static nest_draft *nest_over(fuser *f, const pli_value *node, int column_axis, const sym **index) {
    nest_draft *draft =
        nest_new(f, buffer_of(f, node), node->rank, node->shape, column_axis, index);
    draft->nest->address = row_major_address(f->syms, node->rank, node->shape, index);
    return draft;
}

static void lower_elements(fuser *f, const pli_value *node) {
    demand root = {.element = ARENA_NEW(f->memory, expr, 1)};
    root.draft = nest_over(
        f, node, node->op == OP_matmul ? node->rank - 1 : last_varying_axis(node), root.index);
    loop_nest *nest = root.draft->nest;
    *root.element = (expr){.dtype = node->dtype};
    for (int axis = 0; axis < node->rank; axis++) root.element->loops |= root.index[axis]->loops;
    nest->value = root.element;
    VEC_PUSH(f->memory, &nest->exprs, root.element);
    if (node->op == OP_matmul)
        lower_epilogue(f, node, root.draft, root.element);
    else
        lower_inline(f, node, &root);
}

static void lower_running(fuser *f, const pli_value *node) {
    const sym *index[PLI_MAX_RANK];
    nest_draft *draft = nest_over(f, node, (int)node->attrs[0]->constant, index);
    draft->nest->mode = STORE_RUNNING;
    draft->nest->op = node->op;
    draft->nest->ordered = loop_bit(draft->nest->column);
    draft->nest->value = demand_element(f, draft, node->args[0], index);
}

/* Each part is computed straight into its region. */
static void lower_concat(fuser *f, const pli_value *node) {
    int64_t axis = node->attrs[0]->constant;
    const sym *start = node->shape[axis], *index[PLI_MAX_RANK];
    for (int i = node->arg_count - 1; i >= 0; i--) {
        const pli_value *part = node->args[i];
        start = sym_sub(f->syms, start, part->shape[axis]);
        nest_draft *draft = nest_new(f, buffer_of(f, node), part->rank, part->shape,
                                     last_varying_axis(part), index);
        draft->nest->value = demand_element(f, draft, part, index);
        index[axis] = sym_add(f->syms, index[axis], start);
        draft->nest->address = row_major_address(f->syms, node->rank, node->shape, index);
    }
}

/* The loops along which two updates may hit the same element. A loop is safe only if some axis of
 * the position is a one-to-one function of its counter. */
static uint64_t colliding_loops(fuser *f, const nest_draft *draft, int rank,
                                const sym *const *position) {
    uint64_t loops = draft->open_loops[draft->nest->column];
    for (int axis = 0; axis < rank; axis++) {
        if (__builtin_popcountll(position[axis]->loops) != 1) continue;
        int loop = __builtin_ctzll(position[axis]->loops);
        if (follows_one_to_one(f->syms, position[axis],
                               sym_loop(f->syms, loop, draft->nest->loops[loop].extent)))
            loops &= ~loop_bit(loop);
    }
    return loops;
}

/* A broadcast scalar becomes a fill. Anything else becomes a copy, which the in-place pass removes
 * where it can. */
void lower_initial_value(fuser *f, const pli_value *x, buffer *target) {
    const pli_value *source = x;
    while (def_of(source)->kind == CLASS_VIEW) source = source->args[0];
    if (source->rank > 0 || source == x) {
        request_row_major(f, task_new(f, THUNK_COPY, 1, target)->views, x);
        return;
    }
    const sym *index[PLI_MAX_RANK];
    nest_draft *draft = nest_new(f, target, x->rank, x->shape, last_varying_axis(x), index);
    draft->nest->address = row_major_address(f->syms, x->rank, x->shape, index);
    draft->nest->value = demand_element(f, draft, x, index);
}

static void lower_scatter(fuser *f, const pli_value *node) {
    const pli_value *updates = node->args[1];
    const sym *index[PLI_MAX_RANK], *position[PLI_MAX_RANK];
    nest_draft *draft = nest_new(f, buffer_of(f, node), updates->rank, updates->shape,
                                 last_varying_axis(updates), index);
    loop_nest *nest = draft->nest;
    nest->mode = node->op == OP_scatter ? STORE_SET : STORE_COMBINE;
    nest->op = node->op;
    nest->value = demand_element(f, draft, updates, index);
    indexed_position(f, draft, node, 2, index, position);
    nest->address = row_major_address(f->syms, node->rank, node->shape, position);
    nest->ordered = colliding_loops(f, draft, node->rank, position);

    /* The updates get a buffer of their own. Fused here, they might read elements that the scatter
     * has already overwritten. */
    while (def_of(updates)->kind == CLASS_VIEW) updates = updates->args[0];
    if (def_of(updates)->kind != CLASS_SCALAR) buffer_of(f, updates);
    lower_initial_value(f, node->args[0], buffer_of(f, node));
}

static void lower_result(fuser *f, const pli_value *node) {
    node_state *tuple = &f->nodes[node->args[0]->id];
    if (!tuple->results)
        tuple->results = ARENA_NEW(f->memory, buffer *, result_count_of(node->args[0]));
    tuple->results[node->attrs[0]->constant] = buffer_of(f, node);
}

/* As for a scatter, the in-place pass removes the copy where it can. */
static void request_updated(fuser *f, buffer_view *view, const pli_value *x, buffer *result) {
    if (!result) {
        request_row_major(f, view, x);
        return;
    }
    const sym *zero = sym_constant(f->syms, 0), *one = sym_constant(f->syms, 1);
    *view = (buffer_view){result, x->dtype, 1, zero, {count_of(x)}, .strides = {one}};
    lower_initial_value(f, x, result);
}

void lower_tuple(fuser *f, const pli_value *tuple) {
    task *t = task_new(f, THUNK_KERNEL, tuple->arg_count, NULL);
    t->node = tuple;
    const op_def *def = def_of(tuple);
    const weight_role weights = def->slices_weights ? SLICED_OUTPUTS_IN_ROWS : OUTPUTS_IN_ROWS;
    t->target_count = def->result_count + 1;
    t->targets = ARENA_NEW(f->memory, buffer *, t->target_count);
    for (int i = 0; i < def->result_count; i++) t->targets[i] = f->nodes[tuple->id].results[i];
    if (def->scratch) {
        t->targets[def->result_count] = buffer_new(f, BUFFER_TEMPORARY, tuple);
        t->targets[def->result_count]->count = def->scratch(tuple);
    }
    for (int i = 0; i < tuple->arg_count; i++)
        if (tuple->args[i] && def->updated_args >> i & 1)
            request_updated(f, &t->views[i], tuple->args[i], t->targets[def->result_count - 1]);
        else if (tuple->args[i])
            request_view(f, &t->views[i], tuple->args[i],
                         def->weight_args >> i & 1 ? weights : NOT_A_WEIGHT);
}

void lower_to_buffer(fuser *f, const pli_value *node) {
    switch (node->op) {
    case OP_cumsum:
    case OP_cumprod:
    case OP_cummax:
    case OP_cummin:
    case OP_logcumsumexp: lower_running(f, node); break;
    case OP_concat: lower_concat(f, node); break;
    case OP_scatter:
    case OP_scatter_add:
    case OP_scatter_mul:
    case OP_scatter_min:
    case OP_scatter_max: lower_scatter(f, node); break;
    case OP_result: lower_result(f, node); break;
    default: lower_elements(f, node);
    }
}
