/* Analyses of loop nests and task lists that several passes share. */
#include "passes/task_list.h"

enum { TYPICAL_SIZE = 512 };

uint64_t nest_outer_loops(const loop_nest *nest) {
    uint64_t loops = 0;
    for (int i = 0; i < nest->outer.count; i++) loops |= loop_bit(nest->outer.items[i]);
    return loops;
}

int index_inputs(const loop_nest *nest, const sym *index, expr *inputs[SYM_MAX_LOOPS]) {
    int count = 0;
    for (uint64_t rest = index->loops; rest; rest &= rest - 1)
        if (nest->loops[__builtin_ctzll(rest)].value)
            inputs[count++] = nest->loops[__builtin_ctzll(rest)].value;
    return count;
}

int expr_inputs(const loop_nest *nest, const expr *e, expr *inputs[SYM_MAX_LOOPS]) {
    if (e->index) return index_inputs(nest, e->index, inputs);
    int count = 0;
    for (; count < 3 && e->args[count]; count++) inputs[count] = e->args[count];
    return count;
}

static uint64_t dependencies_of(const loop_nest *nest, expr *e, bool *done) {
    if (done[e->id]) return e->loops;
    done[e->id] = true;
    e->loops = e->kind == EXPR_PRODUCT ? nest_outer_loops(nest) | loop_bit(nest->column) : 0;
    for (uint64_t rest = e->index ? e->index->loops : 0; rest; rest &= rest - 1) {
        int loop = __builtin_ctzll(rest);
        e->loops |= nest->loops[loop].value ? dependencies_of(nest, nest->loops[loop].value, done)
                                            : loop_bit(loop);
    }
    for (int i = 0; i < 3 && e->args[i]; i++) e->loops |= dependencies_of(nest, e->args[i], done);
    if (e->kind == EXPR_REDUCE) e->loops &= ~loop_bit(e->loop);
    return e->loops;
}

void nest_find_dependencies(loop_nest *nest) {
    bool done[NEST_MAX_EXPRS] = {false};
    for (int i = 0; i < nest->exprs.count; i++) dependencies_of(nest, nest->exprs.items[i], done);
}

bool nest_reduces_rows(const loop_nest *nest) {
    for (int i = 0; i < nest->exprs.count; i++)
        if (nest->exprs.items[i]->kind == EXPR_REDUCE &&
            !(nest->exprs.items[i]->loops & ~nest_outer_loops(nest)))
            return true;
    return false;
}

int nest_element_bytes(const loop_nest *nest) {
    uint64_t all = nest_outer_loops(nest) | loop_bit(nest->column);
    size_t bytes = pli_dtype_size(nest->target->dtype);
    for (int i = 0; i < nest->exprs.count; i++) {
        const expr *e = nest->exprs.items[i];
        if (e->kind == EXPR_LOAD && e->loops == all) bytes += pli_dtype_size(e->dtype);
    }
    return (int)bytes;
}

double typical_bytes(task_list *list, const buffer *b) {
    const sym_pool *syms = &list->graph->syms;
    int64_t *values = list->typical ? NULL : ARENA_NEW(list->memory, int64_t, syms->symbols.count);
    for (int i = 0; values && i < syms->symbols.count; i++)
        values[i] = int_max(syms->symbols.items[i]->min,
                            int_min(TYPICAL_SIZE, syms->symbols.items[i]->max));
    if (values) list->typical = values;
    bool overflow = false;
    return (double)sym_evaluate(b->count, list->typical, NULL, &overflow) *
           (double)pli_dtype_size(b->dtype);
}

bool task_can_refuse(const task *t) {
    return t->kind == THUNK_CHECK || t->kind == THUNK_LOOP ||
           (t->kind == THUNK_EXCHANGE && t->event == EXCHANGE_BEGIN);
}

int find_commit_point(const task_list *list) {
    int position = list->tasks.count - 1;
    while (position >= 0 && !task_can_refuse(list->tasks.items[position])) position--;
    return position;
}
