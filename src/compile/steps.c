/* Tasks as a plan's steps: syms become slots, and buffers numbers. */
#include "compile/compilation.h"

static slot slot_of(compilation *c, const sym *x) { return formula_of(&c->formulas, x); }

static const plan_view *write_views(compilation *c, const task *t) {
    plan_view *views = ARENA_NEW(&c->plan->memory, plan_view, t->view_count);
    for (int i = 0; i < t->view_count; i++) {
        const buffer_view *view = &t->views[i];
        views[i] = (plan_view){.buffer = NO_BUFFER};
        if (!view->source) continue;
        views[i] = (plan_view){home_of(view->source)->number, view->dtype, view->rank,
                               .offset = slot_of(c, view->offset)};
        for (int axis = 0; axis < view->rank; axis++) {
            views[i].shape[axis] = slot_of(c, view->shape[axis]);
            views[i].strides[axis] = slot_of(c, view->strides[axis]);
        }
    }
    return views;
}

static slot iterations(compilation *c, const loop_nest *nest, uint64_t loops) {
    slot count = formula_constant(&c->formulas, 1);
    for (bool first = true; loops; loops &= loops - 1, first = false) {
        slot extent = slot_of(c, nest->loops[__builtin_ctzll(loops)].extent);
        count = first ? extent : formula_apply(&c->formulas, SYM_PRODUCT, count, extent);
    }
    return count;
}

/* An estimate: the cost of the whole body, times the iterations of its busiest place. */
static slot work_of(compilation *c, const loop_nest *nest) {
    uint64_t outer = nest_outer_loops(nest);
    slot most = iterations(c, nest, outer | loop_bit(nest->column));
    int64_t cost = 1;
    for (int i = 0; i < nest->exprs.count; i++) {
        const expr *x = nest->exprs.items[i];
        if (x->loops & ~outer) cost += x->kind == EXPR_MAP ? op_table[x->op]->cost : 1;
        if (x->kind == EXPR_REDUCE)
            most = formula_apply(&c->formulas, SYM_MAX, most,
                                 iterations(c, nest, outer | x->loops | loop_bit(x->loop)));
    }
    return formula_apply(&c->formulas, SYM_PRODUCT, most, formula_constant(&c->formulas, cost));
}

static plan_nest describe_nest(compilation *c, const loop_nest *nest) {
    plan_nest described = {.context = nest, .function = interpret_nest};
    if (nest->is_epilogue) return described;
    described.rows = iterations(c, nest, nest_outer_loops(nest));
    described.columns = iterations(c, nest, loop_bit(nest->column));
    described.row_group = iterations(c, nest, nest_outer_loops(nest) & nest->ordered);
    described.work = work_of(c, nest);
    described.splits_columns =
        !(nest->ordered & loop_bit(nest->column)) && !nest_reduces_rows(nest);
    return described;
}

static int number_of(buffer *b) { return b ? home_of(b)->number : NO_BUFFER; }

static void describe_kernel(compilation *c, const task *t, plan_step *step) {
    step->kernel.id = def_of(t->node)->kernel;
    for (int i = 0; i < KERNEL_MAX_ATTRS; i++)
        step->kernel.attrs[i] = i < t->node->attr_count ? slot_of(c, t->node->attrs[i])
                                                        : formula_constant(&c->formulas, 0);
    for (int i = 0; i < KERNEL_MAX_RESULTS; i++) step->kernel.results[i] = number_of(t->targets[i]);
    step->kernel.scratch = number_of(t->targets[KERNEL_MAX_RESULTS]);
    if (step->kernel.id != KERNEL_ATTENTION) return;
    slot widest = formula_apply(&c->formulas, SYM_MAX, step->views[ATTENTION_KEYS].shape[3],
                                step->views[ATTENTION_VALUES].shape[3]);
    c->plan->widest_head = formula_apply(&c->formulas, SYM_MAX, c->plan->widest_head, widest);
}

static plan_step describe_task(compilation *c, const task *t) {
    plan_step step = {.kind = t->kind, .view_count = t->view_count, .views = write_views(c, t)};
    if (t->nest) step.nest = describe_nest(c, t->nest);
    switch (t->kind) {
    case STEP_MATMUL: step.matmul.panel_stride = slot_of(c, t->views[1].panel_stride); break;
    case STEP_KERNEL: describe_kernel(c, t, &step); break;
    case STEP_COPY:
        step.copy.from = step.views[0].buffer;
        step.copy.to = number_of(t->targets[0]);
        step.copy.bytes = slot_of(c, sym_times(&c->graph->syms, t->targets[0]->count,
                                               (int64_t)pli_dtype_size(t->targets[0]->dtype)));
        break;
    case STEP_CHECK:
        step.check.min = slot_of(c, t->check->min);
        step.check.limit = slot_of(c, t->check->limit);
        step.check.what = arena_string(&c->plan->memory, t->check->what);
        break;
    default: break;
    }
    return step;
}

void write_steps(compilation *c) {
    for (int i = 0; i < c->schedule.tasks.count; i++)
        VEC_PUSH(&c->plan->memory, &c->plan->steps, describe_task(c, c->schedule.tasks.items[i]));
    c->plan->state_copies = c->schedule.state_copies;
}
