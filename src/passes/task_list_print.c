/* Prints a task list, for the dump that follows each pass. */
#include "passes/task_list.h"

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
    text_printf(out, " %s v%d\n", nest->mode == STORE_SET ? "=" : op_table[nest->op]->name,
                nest->value->id);
}

void task_list_print(text_buffer *out, const task_list *list) {
    static const char *const kinds[] = {"loops", "matmul", "kernel", "copy", "check"};
    for (int i = 0; i < list->tasks.count; i++) {
        const task *t = list->tasks.items[i];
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
