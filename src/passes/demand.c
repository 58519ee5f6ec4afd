/* How a consumer asks for a node's values during fusion: element by element inside a loop nest (a
 * demand), or as a strided view of a buffer (a request). See fuser.h. */
#include "passes/fuser.h"

#include <string.h>

buffer *buffer_new(fuser *f, buffer_kind kind, const pli_value *like) {
    buffer *b = ARENA_NEW(f->memory, buffer, 1);
    *b = (buffer){kind, like->dtype, count_of(like), .number = f->task_list->buffers.count,
                  .panels = NO_PANELS};
    VEC_PUSH(f->memory, &f->task_list->buffers, b);
    return b;
}

buffer *buffer_of(fuser *f, const pli_value *node) {
    node_state *state = &f->nodes[node->id];
    if (!state->memory) state->memory = buffer_new(f, BUFFER_TEMPORARY, node);
    return state->memory;
}

const sym *row_major_address(sym_pool *syms, int rank, const sym *const *shape,
                             const sym *const *index) {
    const sym *address = sym_constant(syms, 0);
    for (int axis = 0; axis < rank; axis++)
        address = sym_add(syms, sym_mul(syms, address, shape[axis]), index[axis]);
    return sym_recombine(syms, address);
}

task *task_new(fuser *f, thunk_kind kind, int view_count, buffer *target) {
    task *t = ARENA_NEW(f->memory, task, 1);
    *t = (task){.kind = kind,
                .view_count = view_count,
                .views = ARENA_NEW(f->memory, buffer_view, view_count),
                .target_count = 1,
                .targets = arena_copy(f->memory, &target, sizeof(buffer *))};
    VEC_PUSH(f->memory, &f->task_list->tasks, t);
    return t;
}

/* ---- Nests ---- */

static int add_loop(loop_nest *nest, const sym *extent) {
    nest->loops[nest->loop_count].extent = extent;
    return nest->loop_count++;
}

nest_draft *nest_new(fuser *f, buffer *target, int rank, const sym *const *shape, int column_axis,
                     const sym **index) {
    nest_draft *draft = ARENA_NEW(f->memory, nest_draft, 1);
    loop_nest *nest = draft->nest = ARENA_NEW(f->memory, loop_nest, 1);
    draft->owner = task_new(f, THUNK_NEST, 0, target);
    draft->owner->nest = nest;
    nest->target = target;
    for (int axis = 0; axis < rank; axis++) {
        index[axis] = sym_constant(f->syms, 0);
        if (axis == column_axis || sym_is(shape[axis], 1)) continue;
        index[axis] = sym_loop(f->syms, nest->loop_count, shape[axis]);
        VEC_PUSH(f->memory, &nest->outer, add_loop(nest, shape[axis]));
    }
    nest->column = add_loop(nest, rank ? shape[column_axis] : sym_constant(f->syms, 1));
    if (rank) index[column_axis] = sym_loop(f->syms, nest->column, shape[column_axis]);
    for (int loop = 0; loop < nest->loop_count; loop++)
        draft->open_loops[loop] = nest_outer_loops(nest) | loop_bit(loop);
    return draft;
}

/* A variable gets an upper bound only if its range cannot be empty. Otherwise the bound could
 * simplify it out of an address, and the load be hoisted out of a loop that never runs. */
const sym *nest_add_variable(fuser *f, nest_draft *draft, const sym *extent, expr *value,
                             uint64_t around) {
    int loop = add_loop(draft->nest, extent);
    draft->nest->loops[loop].value = value;
    draft->open_loops[loop] = around | loop_bit(loop);
    if (value) draft->from_data |= loop_bit(loop);
    return sym_loop(f->syms, loop, extent->min > 0 ? extent : NULL);
}

expr *demand_element(fuser *f, nest_draft *draft, const pli_value *node, const sym *const *index) {
    struct {
        const nest_draft *draft;
        const pli_value *node;
        const sym *index[PLI_MAX_RANK];
    } key = {.draft = draft};
    for (int axis = 0; axis < node->rank; axis++) key.index[axis] = index[axis];
    key.node = node = through_views(node, key.index);
    demand *wanted = map_get(&f->demands, &key, sizeof key);
    if (wanted) return wanted->element;

    wanted = ARENA_NEW(f->memory, demand, 1);
    *wanted = (demand){.draft = draft, .element = ARENA_NEW(f->memory, expr, 1)};
    *wanted->element = (expr){.id = draft->nest->exprs.count, .dtype = node->dtype};
    /* Until the expression is filled in, assume that it depends on every loop in its index. */
    for (int axis = 0; axis < node->rank && key.index[axis]; axis++) {
        wanted->index[axis] = key.index[axis];
        wanted->element->loops |= key.index[axis]->loops & ~draft->from_data;
        for (uint64_t rest = key.index[axis]->loops & draft->from_data; rest; rest &= rest - 1)
            wanted->element->loops |= draft->nest->loops[__builtin_ctzll(rest)].value->loops;
    }
    VEC_PUSH(f->memory, &draft->nest->exprs, wanted->element);
    VEC_PUSH(f->memory, &f->nodes[node->id].demands, wanted);
    map_put(&f->demands, f->memory, &key, sizeof key, wanted);
    return wanted->element;
}

/* ---- Views ---- */

/* Splits `address` into an offset and a stride for each of `loops`. Returns false if it is not
 * affine in them. */
static bool find_strides(sym_pool *syms, buffer_view *view, const sym *address,
                         const sym *const *loops) {
    for (int axis = 0; axis < view->rank; axis++) {
        view->strides[axis] = sym_constant(syms, 0);
        if (loops[axis]->kind == SYM_LOOP &&
            !sym_isolate(syms, address, loops[axis], &view->strides[axis], &address))
            return false;
        if (view->strides[axis]->loops) return false;
    }
    view->offset = address;
    return address->loops == 0;
}

/* If the view is all of the matrix `base`, perhaps transposed, returns the axis of `base` that its
 * columns run along. Otherwise returns NO_AXIS. */
static int whole_matrix_axis(const buffer_view *view, const pli_value *base) {
    if (view->rank != 2 || base->rank != 2 || !sym_is(view->offset, 0)) return NO_AXIS;
    for (int axis = 0; axis < 2; axis++)
        if (view->shape[1] == base->shape[axis] && view->shape[0] == base->shape[1 - axis] &&
            (sym_is(base->shape[1], 1) || sym_is(view->strides[axis], 1)) &&
            (sym_is(base->shape[0], 1) || view->strides[1 - axis] == base->shape[1]))
            return axis;
    return NO_AXIS;
}

void request_view(fuser *f, buffer_view *view, const pli_value *node, weight_role role) {
    *view = (buffer_view){.dtype = node->dtype, .rank = node->rank};
    const sym *loops[PLI_MAX_RANK], *index[PLI_MAX_RANK];
    for (int axis = 0; axis < PLI_MAX_RANK; axis++) {
        view->shape[axis] = axis < node->rank ? node->shape[axis] : sym_constant(f->syms, 1);
        index[axis] = loops[axis] = sym_loop(f->syms, axis, view->shape[axis]);
    }
    const pli_value *base = through_views(node, index);
    if (!find_strides(f->syms, view, row_major_address(f->syms, base->rank, base->shape, index),
                      loops)) {
        /* Copying what lies under a transpose reads along memory, and others can share the copy. */
        memcpy(index, loops, sizeof index);
        for (base = node; base->op == OP_permute; base = base->args[0]) {
            const sym *outer[PLI_MAX_RANK];
            memcpy(outer, index, sizeof outer);
            op_permute.source_index(base, outer, index);
        }
        find_strides(f->syms, view, row_major_address(f->syms, base->rank, base->shape, index),
                     loops);
    }
    view->source = buffer_of(f, base);
    const int axis = role == NOT_A_WEIGHT ? NO_AXIS : whole_matrix_axis(view, base);
    view_request request = {view, NO_PANELS, axis};
    if (axis != NO_AXIS)
        request.panels = (panel_request){role == OUTPUTS_IN_COLUMNS ? axis : 1 - axis,
                                         .either_axis = role != SLICED_OUTPUTS_IN_ROWS};
    VEC_PUSH(f->memory, &f->nodes[base->id].requests, request);
}

const pli_value *request_row_major(fuser *f, buffer_view *view, const pli_value *node) {
    while (node->op == OP_reshape || node->op == OP_barrier) node = node->args[0];
    *view = (buffer_view){
        buffer_of(f, node),       node->dtype,      1,
        sym_constant(f->syms, 0), {count_of(node)}, .strides = {sym_constant(f->syms, 1)}};
    VEC_PUSH(f->memory, &f->nodes[node->id].requests, (view_request){view, NO_PANELS, NO_AXIS});
    return node;
}
