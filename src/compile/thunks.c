/* Turns each task into a thunk of the plan. Symbolic sizes become slots in the call's table of
 * sizes, and buffers become indices into its table of addresses. */
#include "compile/compilation.h"
#include "graph/loop.h"

static slot slot_of(unit *u, const sym *x) { return formula_of(&u->formulas, x); }

static slot optional_slot(unit *u, const sym *x) { return x ? slot_of(u, x) : NO_SLOT; }

static const plan_view *write_views(compilation *c, unit *u, const task *t) {
    plan_view *views = ARENA_NEW(&c->plan->memory, plan_view, t->view_count);
    for (int i = 0; i < t->view_count; i++) {
        const buffer_view *view = &t->views[i];
        views[i] = (plan_view){.buffer = NO_BUFFER};
        if (!view->source) continue;
        views[i] = (plan_view){resolve_alias(view->source)->number, view->dtype, view->rank,
                               .offset = slot_of(u, view->offset)};
        views[i].panel_stride = optional_slot(u, view->panel_stride);
        views[i].panels_cross_rows = optional_slot(u, view->panels_cross_rows);
        views[i].format = optional_slot(u, view->format);
        for (int axis = 0; axis < view->rank; axis++) {
            views[i].shape[axis] = slot_of(u, view->shape[axis]);
            views[i].strides[axis] = slot_of(u, view->strides[axis]);
        }
    }
    return views;
}

static slot iterations(unit *u, const loop_nest *nest, uint64_t loops) {
    slot count = formula_constant(&u->formulas, 1);
    for (bool first = true; loops; loops &= loops - 1, first = false) {
        slot extent = slot_of(u, nest->loops[__builtin_ctzll(loops)].extent);
        count = first ? extent : formula_apply(&u->formulas, SYM_PRODUCT, count, extent);
    }
    return count;
}

/* Estimates a nest's work as the cost of its whole body times its largest iteration count. */
static slot work_of(unit *u, const loop_nest *nest) {
    uint64_t outer = nest_outer_loops(nest);
    slot most = iterations(u, nest, outer | loop_bit(nest->column));
    int64_t cost = 1;
    for (int i = 0; i < nest->exprs.count; i++) {
        const expr *x = nest->exprs.items[i];
        if (x->loops & ~outer) cost += x->kind == EXPR_MAP ? op_table[x->op]->cost : 1;
        if (x->kind == EXPR_REDUCE)
            most = formula_apply(&u->formulas, SYM_MAX, most,
                                 iterations(u, nest, outer | x->loops | loop_bit(x->loop)));
    }
    return formula_apply(&u->formulas, SYM_PRODUCT, most, formula_constant(&u->formulas, cost));
}

static plan_nest describe_nest(unit *u, const loop_nest *nest) {
    plan_nest described = {.context = nest, .function = interpret_nest};
    if (nest->is_epilogue) return described;
    described.rows = iterations(u, nest, nest_outer_loops(nest));
    described.columns = iterations(u, nest, loop_bit(nest->column));
    described.row_group = iterations(u, nest, nest_outer_loops(nest) & nest->ordered);
    described.work = work_of(u, nest);
    described.element_bytes = nest_element_bytes(nest);
    described.splits_columns =
        !(nest->ordered & loop_bit(nest->column)) && !nest_reduces_rows(nest);
    return described;
}

static int number_of(buffer *b) { return b ? resolve_alias(b)->number : NO_BUFFER; }

static void describe_kernel(unit *u, const task *t, plan_thunk *thunk) {
    const op_def *def = def_of(t->node);
    thunk->kernel.id = def->kernel;
    for (int i = 0; i < def->attr_count; i++)
        thunk->kernel.attrs[i] = slot_of(u, t->node->attrs[i]);
    for (int i = 0; i < def->result_count; i++) thunk->kernel.results[i] = number_of(t->targets[i]);
    thunk->kernel.scratch = number_of(t->targets[def->result_count]);
    u->code->packs_patches |=
        def->kernel == KERNEL_patch_matmul || def->kernel == KERNEL_patch_outer;
    if (def->head_size)
        u->code->max_head_size = formula_apply(&u->formulas, SYM_MAX, u->code->max_head_size,
                                               slot_of(u, def->head_size(t->node)));
}

static slot bytes_of(unit *u, const sym *count, pli_dtype dtype) {
    return slot_of(u, sym_times(&u->task_list->graph->syms, count, (int64_t)pli_dtype_size(dtype)));
}

static void link_sizes(compilation *c, unit *u, const task *t, plan_loop *loop) {
    for (int i = 1; i < t->node->arg_count; i++) {
        const sym *symbol = body_port(t->node->body, i)->symbol;
        if (symbol)
            VEC_PUSH(&c->plan->memory, &loop->sizes,
                     (size_link){symbol->index, slot_of(u, t->node->args[i]->attrs[0])});
        const buffer *port = t->body->buffers.items[i];
        const buffer_view *view = &t->views[i];
        const sym *zero = sym_constant(&u->task_list->graph->syms, 0),
                  *layout[LAYOUT_SLOTS] = {view->panel_stride, view->strides[1], view->strides[0],
                                           view->format, view->panels_cross_rows};
        for (int j = 0; j < layout_slot_count(port->panels); j++)
            VEC_PUSH(&c->plan->memory, &loop->sizes,
                     (size_link){port->layout[j]->index, slot_of(u, layout[j] ? layout[j] : zero)});
    }
}

static const port_link *link_ports(compilation *c, unit *u, const task *t) {
    const pli_graph *body = t->node->body;
    int first_output = body_port_count(body);
    port_link *ports = ARENA_NEW(&c->plan->memory, port_link, first_output + body->outputs.count);
    for (int i = 0; i < first_output; i++) {
        buffer *b =
            body_port(body, i)->next ? t->targets[final_result(body, i)] : t->views[i].source;
        ports[i] = (port_link){number_of(b), formula_constant(&u->formulas, 0)};
    }
    for (int i = 0; i < body->outputs.count; i++) {
        pli_value stack = {0};
        def_of(t->node)->result_type(t->node, stack_result(body, i), &stack);
        const sym *count = sym_product(syms_of(t->node), stack.rank - 1, stack.shape + 1);
        ports[first_output + i] = (port_link){number_of(t->targets[stack_result(body, i)]),
                                              bytes_of(u, count, stack.dtype)};
    }
    return ports;
}

static const plan_loop *describe_loop(compilation *c, unit *u, const task *t) {
    const unit *body = c->units.items;
    while (body->task_list != t->body) body++;
    int port = flags_port(t->node);
    buffer *flags = port == NO_FLAGS ? NULL : t->targets[final_result(t->node->body, port)];
    plan_loop *loop = ARENA_NEW(&c->plan->memory, plan_loop, 1);
    *loop = (plan_loop){.body = body->code,
                        .count = number_of(t->views[LOOP_COUNT].source),
                        .flags = number_of(flags),
                        .iterations = number_of(t->targets[LOOP_ITERATIONS]),
                        .reversed = sym_is(t->node->attrs[LOOP_REVERSED], 1)};
    loop->bound = slot_of(u, t->node->attrs[LOOP_BOUND]);
    loop->flag_count = flags ? slot_of(u, flags->count) : NO_SLOT;
    loop->ports = link_ports(c, u, t);
    link_sizes(c, u, t, loop);
    return loop;
}

static plan_thunk describe_task(compilation *c, unit *u, const task *t) {
    plan_thunk thunk = {
        .kind = t->kind, .view_count = t->view_count, .views = write_views(c, u, t)};
    if (t->nest) thunk.nest = describe_nest(u, t->nest);
    switch (t->kind) {
    case THUNK_NEST:
    case THUNK_MATMUL: thunk.joined = t->joined; break;
    case THUNK_KERNEL: describe_kernel(u, t, &thunk); break;
    case THUNK_COPY:
        thunk.copy.from = thunk.views[0].buffer;
        thunk.copy.to = number_of(t->targets[0]);
        thunk.copy.bytes = bytes_of(u, t->targets[0]->count, t->targets[0]->dtype);
        break;
    case THUNK_CHECK:
        thunk.check.min = slot_of(u, t->check->min);
        thunk.check.limit = slot_of(u, t->check->limit);
        thunk.check.what = arena_string(&c->plan->memory, t->check->what);
        break;
    case THUNK_LOOP: thunk.loop = describe_loop(c, u, t); break;
    case THUNK_EXCHANGE: thunk.event = t->event; break;
    default: break;
    }
    return thunk;
}

void write_thunks(compilation *c, unit *u) {
    for (int i = 0; i < u->task_list->tasks.count; i++)
        VEC_PUSH(&c->plan->memory, &u->code->thunks,
                 describe_task(c, u, u->task_list->tasks.items[i]));
    c->plan->thunk_count += u->code->thunks.count;
}
