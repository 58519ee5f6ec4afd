/* pli_explain: runs the passes up to code generation, and describes the task list that results. The
 * user sees each task, and the thunk that it becomes, as a "step". */
#include "compile/explanation.h"

#include "base/memory.h"
#include "graph/loop.h"

#include <string.h>

/* ---- Printable strings ---- */

/* The length in bytes of the character at `text`, or 0 for a control character or bad UTF-8. */
static int printable_length(const unsigned char *text) {
    if (*text < 0x80) return *text >= ' ' && *text != 0x7f;
    int length = *text >= 0xf0 ? 4 : *text >= 0xe0 ? 3 : 2;
    uint32_t point = *text & (0xffU >> (length + 1));
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80) return 0;
        point = point << 6 | (text[i] & 0x3f);
    }
    static const uint32_t least[] = {0xa0, 0x800, 0x10000};
    bool valid = *text >= 0xc2 && *text <= 0xf4 && point >= least[length - 2] &&
                 point <= 0x10ffff && point >> 11 != 0xd800 >> 11;
    return valid ? length : 0;
}

/* Moves the text in c->scratch to the arena, escaping any byte that is not printable. */
static const char *keep_printable(compilation *c) {
    text_truncate(&c->kernel, 0);
    for (const unsigned char *at = (const unsigned char *)text_string(&c->scratch); *at;) {
        int length = printable_length(at);
        if (length)
            text_append(&c->kernel, at, (size_t)length);
        else
            text_printf(&c->kernel, "\\x%02x", *at);
        at += length ? length : 1;
    }
    text_truncate(&c->scratch, 0);
    return arena_string(&c->memory, text_string(&c->kernel));
}

#define PRINTABLE(c, ...) (text_printf(&(c)->scratch, __VA_ARGS__), keep_printable(c))

/* ---- Steps ---- */

typedef struct {
    compilation *c;
    const unit *u;
    const char **port_names; /* in a loop's body, the enclosing routine's names for its ports */
    map writers;             /* from a buffer, with aliases resolved, to its last_write */
} step_namer;

static const plan_port *port_at(const routine *code, int number) {
    if (number < code->inputs.count) return &code->inputs.items[number];
    number -= code->inputs.count;
    if (number < code->states.count) return &code->states.items[number];
    return &code->outputs.items[number - code->states.count];
}

/* A temporary is named after the step that first wrote it. */
typedef struct {
    const char *name;
    int step;
} last_write;

static shown_value value_in(step_namer *n, buffer *b, int writer, int nth) {
    buffer *root = resolve_alias(b);
    last_write *known = map_get(&n->writers, &root, sizeof(buffer *));
    if (!known) {
        known = arena_copy(&n->c->memory, &(last_write){.step = -1}, sizeof *known);
        map_put(&n->writers, &n->c->memory, &root, sizeof(buffer *), known);
        if (root->kind == BUFFER_TEMPORARY)
            known->name =
                nth ? PRINTABLE(n->c, "t%d.%d", writer, nth) : PRINTABLE(n->c, "t%d", writer);
        else if (n->port_names)
            known->name = n->port_names[root->number];
        else
            known->name = PRINTABLE(n->c, "%s", port_at(n->u->code, root->number)->name);
    }
    shown_value value = {known->name, root->kind != BUFFER_TEMPORARY && !n->port_names,
                         known->step};
    if (writer >= 0) known->step = writer;
    return value;
}

static void add_value(compilation *c, value_list *list, shown_value value) {
    for (int i = 0; i < list->count; i++)
        if (list->items[i].name == value.name) return;
    VEC_PUSH(&c->memory, list, value);
}

static void add_operations(compilation *c, const loop_nest *nest, const expr *x, bool *seen,
                           string_list *fused) {
    if (seen[x->id]) return;
    seen[x->id] = true;
    expr *inputs[SYM_MAX_LOOPS];
    int count = expr_inputs(nest, x, inputs);
    for (int i = 0; i < count; i++) add_operations(c, nest, inputs[i], seen, fused);
    if (x->kind == EXPR_MAP || x->kind == EXPR_REDUCE)
        VEC_PUSH(&c->memory, fused, op_table[x->op]->name);
    if (x->kind == EXPR_LOAD && count) VEC_PUSH(&c->memory, fused, "gather");
}

static void list_fused(compilation *c, const loop_nest *nest, string_list *fused) {
    bool *seen = ARENA_NEW(&c->memory, bool, nest->exprs.count);
    expr *indices[SYM_MAX_LOOPS];
    int count = index_inputs(nest, nest->address, indices);
    for (int i = 0; i < count; i++) add_operations(c, nest, indices[i], seen, fused);
    add_operations(c, nest, nest->value, seen, fused);
    if (nest->mode != STORE_SET || count)
        VEC_PUSH(&c->memory, fused,
                 op_table[nest->mode == STORE_SET ? OP_scatter : nest->op]->name);
}

static void print_view(text_buffer *out, const char *before, const buffer_view *view) {
    text_printf(out, "%s%s[", before, pli_dtype_name(view->dtype));
    for (int axis = 0; axis < view->rank; axis++) {
        text_add(out, axis ? "," : "");
        sym_print(out, view->shape[axis]);
    }
    text_add(out, "]");
}

static const char *size_of_task(compilation *c, const task *t) {
    text_buffer *out = &c->scratch;
    if (t->kind == THUNK_NEST) {
        for (int i = 0; i <= t->nest->outer.count; i++) {
            text_add(out, i ? "," : "[");
            int loop = i < t->nest->outer.count ? t->nest->outer.items[i] : t->nest->column;
            sym_print(out, t->nest->loops[loop].extent);
        }
        text_add(out, "]");
    } else if (t->kind == THUNK_LOOP) {
        text_add(out, "at most ");
        sym_print(out, t->node->attrs[LOOP_BOUND]);
        text_add(out, " steps");
    } else if (t->kind == THUNK_CHECK) {
        text_printf(out, "%s in [", t->check->what);
        sym_print(out, t->check->min);
        text_add(out, ", ");
        sym_print(out, t->check->limit);
        text_add(out, ")");
    } else if (t->kind == THUNK_EXCHANGE && !t->view_count) {
        text_add(out, t->event == EXCHANGE_BEGIN ? "begins" : "finishes");
    } else if (t->kind == THUNK_COPY) {
        print_view(
            out, "",
            &(buffer_view){.dtype = t->targets[0]->dtype, 1, .shape = {t->targets[0]->count}});
    } else {
        print_view(out, "", t->views);
        if (t->view_count > 1) print_view(out, " by ", &t->views[1]);
    }
    return keep_printable(c);
}

static const char *kind_of(const task *t) {
    switch (t->kind) {
    case THUNK_NEST: return "fused";
    case THUNK_MATMUL: return "matmul";
    case THUNK_COPY: return "copy";
    case THUNK_CHECK: return "check";
    case THUNK_LOOP: return "loop";
    default: return def_of(t->node)->name;
    }
}

static void list_steps(compilation *c, const task_list *list, const char **port_names,
                       step_list *steps);

static void list_body(step_namer *n, const task *t, shown_step *step) {
    const pli_graph *body = t->node->body;
    int ports = body_port_count(body);
    const char **names = ARENA_NEW(&n->c->memory, const char *, ports + body->outputs.count);
    for (int i = 0; i < ports + body->outputs.count; i++) {
        buffer *b = i >= ports                 ? t->targets[stack_result(body, i - ports)]
                    : body_port(body, i)->next ? t->targets[final_result(body, i)]
                                               : t->views[i].source;
        shown_value outer = b && i ? value_in(n, b, -1, 0) : (shown_value){.name = "index"};
        bool is_temporary = b && i && resolve_alias(b)->kind == BUFFER_TEMPORARY;
        names[i] = is_temporary ? PRINTABLE(n->c, "^%s", outer.name) : outer.name;
    }
    list_steps(n->c, t->body, names, &step->body);
}

static void list_steps(compilation *c, const task_list *list, const char **port_names,
                       step_list *steps) {
    step_namer n = {c, c->units.items, port_names, {0}};
    while (n.u->task_list != list) n.u++;
    for (int position = 0; position < list->tasks.count; position++) {
        const task *t = list->tasks.items[position];
        shown_step step = {.kind = kind_of(t),
                           .size = size_of_task(c, t),
                           .kernel = n.u->code->thunks.items[position].nest.kernel};
        if (t->nest) list_fused(c, t->nest, &step.fused);
        for (int i = 0; i < task_read_count(t); i++)
            if (task_read(t, i)) add_value(c, &step.reads, value_in(&n, task_read(t, i), -1, 0));
        for (int i = 0; i < t->target_count; i++)
            if (t->targets[i])
                add_value(c, &step.writes,
                          value_in(&n, t->targets[i], position, step.writes.count));
        if (t->body) list_body(&n, t, &step);
        VEC_PUSH(&c->memory, steps, step);
    }
}

/* ---- Copies of state, entry checks and ports ---- */

static void list_copies(pli_explanation *e) {
    compilation *c = e->compiled;
    const task_list *list = &c->task_list;
    int commit = find_commit_point(list);
    for (int position = 0; position < list->tasks.count; position++) {
        const task *t = list->tasks.items[position];
        if (t->kind != THUNK_COPY || t->targets[0]->kind != BUFFER_STATE) continue;
        const buffer *from = resolve_alias(t->views->source), *state = t->targets[0];
        if (from->kind == BUFFER_INPUT || from->kind == BUFFER_STATE) continue;
        text_printf(&c->scratch, "%s, in step %d: ", port_at(&c->plan->main, state->number)->name,
                    position);
        if (from->first_write <= commit && !state->early_writes)
            text_printf(&c->scratch,
                        "step %d may refuse the call after step %d begins its new value", commit,
                        from->first_write);
        else
            text_printf(&c->scratch, "its old value is still read once step %d begins the new one",
                        from->first_write);
        VEC_PUSH(&c->memory, &e->copies, keep_printable(c));
    }
}

static void list_checks(pli_explanation *e) {
    compilation *c = e->compiled;
    for (int i = 0; i < c->graph->rules.requirements.count; i++) {
        const graph_requirement *rule = &c->graph->rules.requirements.items[i];
        sym_print(&c->scratch, rule->left);
        text_printf(&c->scratch, " %s ", relation_name(rule->kind));
        sym_print(&c->scratch, rule->right);
        if (!sym_is(rule->count, 1)) {
            text_add(&c->scratch, " if ");
            sym_print(&c->scratch, rule->count);
        }
        VEC_PUSH(&c->memory, &e->checks, PRINTABLE(c, " (%s)", rule->what));
    }
}

static void list_ports(pli_explanation *e) {
    compilation *c = e->compiled;
    const routine *code = &c->plan->main;
    for (int i = 0; i < first_temporary(code); i++) {
        const plan_port *port = port_at(code, i);
        int group = (i >= code->inputs.count) + (i >= code->inputs.count + code->states.count);
        VEC_PUSH(&c->memory, &e->ports[group],
                 (shown_port){PRINTABLE(c, "%s", port->name), port->type, port->assigned});
    }
}

static pli_status describe(void *explanation) {
    pli_explanation *e = explanation;
    compilation *c = e->compiled;
    text_truncate(&c->scratch, 0);
    list_checks(e);
    list_ports(e);
    list_steps(c, &c->task_list, NULL, &e->steps);
    list_copies(e);
    find_memory_formulas(e);
    if (c->scratch.failed || c->kernel.failed) return mem_fail(c->scratch.length);
    return graph_failed(c->graph) ? pli_graph_status(c->graph) : PLI_OK;
}

pli_explanation *pli_explain(const pli_graph *graph) {
    pli_explanation *e = mem_zeroed(1, sizeof *e);
    if (e) e->compiled = compilation_new(graph, NULL, NULL);
    if (e && e->compiled) {
        e->compiled->stops_at_source = true;
        if (!compilation_run(e->compiled) && !compilation_guard(e->compiled, describe, e)) return e;
    }
    pli_explanation_free(e);
    return NULL;
}

bool pli_explanation_state(const pli_explanation *explanation, int index, const char **name,
                           const char **type) {
    return explanation && index >= 0 && index < explanation->ports[PORT_STATE].count &&
           pli_program_state(explanation->compiled->plan, index, name, type) == PLI_OK;
}

void pli_explanation_free(pli_explanation *explanation) {
    if (explanation) compilation_free(explanation->compiled);
    mem_free(explanation);
}
