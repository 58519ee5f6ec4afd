/* Questions about loop nests, and a task list as text. */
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

/* ---- Text ---- */

static void print_buffer(text_buffer *out, buffer *b) {
    static const char *const kinds[] = {"temporary", "input", "state", "output"};
    text_printf(out, "%s%d", kinds[resolve_alias(b)->kind], resolve_alias(b)->number);
}

static void print_element(text_buffer *out, buffer *b, const sym *index) {
    print_buffer(out, b);
    text_add(out, "[");
    sym_print(out, index);
    text_add(out, "]");
}

static void print_loop(text_buffer *out, const loop_nest *nest, int loop) {
    text_printf(out, " i%d < ", loop);
    sym_print(out, nest->loops[loop].extent);
    text_add(out, nest->ordered & loop_bit(loop) ? " in order;" : ";");
}

static void print_expr(text_buffer *out, const loop_nest *nest, const expr *e) {
    text_printf(out, "  v%d: %s = ", e->id, pli_dtype_name(e->dtype));
    if (e->kind == EXPR_INDEX)
        sym_print(out, e->index);
    else if (e->kind == EXPR_LITERAL)
        text_printf(out, "%g", e->literal);
    else if (e->kind == EXPR_LOAD)
        print_element(out, e->source, e->index);
    else
        text_add(out, e->kind == EXPR_PRODUCT ? "product" : op_table[e->op]->name);
    if (e->kind == EXPR_REDUCE) print_loop(out, nest, e->loop);
    for (int i = 0; i < 3 && e->args[i]; i++) text_printf(out, " v%d", e->args[i]->id);
    text_add(out, "\n");
}

static void print_nest(text_buffer *out, const loop_nest *nest) {
    static const char *const stores[] = {"=", "+=", "= running sum of"};
    text_add(out, "  for");
    for (int i = 0; i < nest->outer.count; i++) print_loop(out, nest, nest->outer.items[i]);
    print_loop(out, nest, nest->column);
    text_add(out, "\n");
    for (int i = nest->exprs.count - 1; i >= 0; i--) print_expr(out, nest, nest->exprs.items[i]);
    for (int loop = 0; loop < nest->loop_count; loop++)
        if (nest->loops[loop].value)
            text_printf(out, "  i%d = v%d\n", loop, nest->loops[loop].value->id);
    text_add(out, "  ");
    print_element(out, nest->target, nest->address);
    text_printf(out, " %s v%d\n", stores[nest->mode], nest->value->id);
}

void task_list_print(text_buffer *out, const task_list *s) {
    static const char *const kinds[] = {"loops", "matmul", "kernel", "copy", "check"};
    for (int i = 0; i < s->tasks.count; i++) {
        const task *t = s->tasks.items[i];
        text_add(out, t->node ? def_of(t->node)->name : kinds[t->kind]);
        for (int v = 0; v < t->view_count; v++) {
            if (!t->views[v].source) continue;
            text_add(out, " ");
            print_buffer(out, t->views[v].source);
        }
        for (int j = 0; j < t->target_count; j++) {
            if (!t->targets[j]) continue;
            text_add(out, " -> ");
            print_buffer(out, t->targets[j]);
        }
        if (t->joined) text_printf(out, ", joined with the next %d", t->joined);
        text_add(out, "\n");
        if (t->nest) print_nest(out, t->nest);
        if (!t->body) continue;
        task_list_print(out, t->body);
        text_add(out, "end of loop\n");
    }
}
