/* Scopes, loops and stores, which the C and the CUDA emitters share. Each expression is declared in
 * the outermost block in which all its loop variables exist, which hoists invariant code. */
#include "emit/emitter.h"

#include <stdio.h>

void open_block(emitter *e) { e->indent++; }

void close_block(emitter *e) {
    for (int i = 0; i < e->nest->exprs.count; i++)
        if (e->declared_at[i] == e->indent) e->declared_at[i] = 0;
    e->indent--;
    emit_line(e, "}");
}

/* Calls `visit` on each expression that `root` needs and that is not declared yet, inputs first. */
static void walk(emitter *e, const expr *root, bool *seen,
                 void (*visit)(emitter *, const expr *, void *), void *context) {
    if (seen[root->id] || e->declared_at[root->id]) return;
    seen[root->id] = true;
    expr *inputs[SYM_MAX_LOOPS];
    int count = e->per_column[root->id] ? 0 : expr_inputs(e->nest, root, inputs);
    for (int i = 0; i < count; i++) walk(e, inputs[i], seen, visit, context);
    visit(e, root, context);
}

void for_each_needed(emitter *e, const expr *root, void (*visit)(emitter *, const expr *, void *),
                     void *context) {
    bool seen[NEST_MAX_EXPRS] = {false};
    expr *inputs[SYM_MAX_LOOPS];
    int count = root ? 0 : index_inputs(e->nest, e->nest->address, inputs);
    for (int i = 0; i < count; i++) walk(e, inputs[i], seen, visit, context);
    walk(e, root ? root : e->nest->value, seen, visit, context);
}

static void declare_if_ready(emitter *e, const expr *x, void *open) {
    if ((x->loops & ~*(uint64_t *)open) || e->declared_at[x->id]) return;
    e->emit_value(e, x, *(uint64_t *)open);
    e->declared_at[x->id] = e->indent;
}

void declare(emitter *e, const expr *root, uint64_t open) {
    for_each_needed(e, root, declare_if_ready, &open);
}

void open_loop(emitter *e, int loop, const char *start) {
    begin_line(e);
    text_printf(e->out, "for (int64_t i%d = %s; i%d < ", loop, start, loop);
    emit_sym(e, e->nest->loops[loop].extent);
    text_printf(e->out, "; i%d++) {\n", loop);
    open_block(e);
}

pli_dtype accumulator_dtype(const expr *x) {
    return dtype_is_real(x->dtype) && (x->op == OP_sum || x->op == OP_prod) ? PLI_F64 : x->dtype;
}

typedef struct {
    int loop, preference;
} stride_vote;

static bool is_contiguous(const emitter *e, const sym *index, int loop) {
    for (int i = 0; i < index->term_count; i++) {
        sym_term term = index->terms[i];
        if (term.monomial->kind == SYM_LOOP && term.monomial->index == loop)
            return term.coefficient == 1 && !e->nest->loops[loop].value;
    }
    return false;
}

static void vote(emitter *e, const expr *x, void *context) {
    stride_vote *votes = context;
    const int column = e->nest->column;
    if (x->kind != EXPR_LOAD || !(x->loops & loop_bit(votes->loop)) ||
        !(x->loops & loop_bit(column)))
        return;
    const bool by_column = is_contiguous(e, x->index, column),
               by_loop = is_contiguous(e, x->index, votes->loop);
    /* A sliding window is contiguous along both, and the longer loop fills vectors better. */
    votes->preference += by_column && by_loop ? e->nest->loops[votes->loop].extent->max <
                                                    e->nest->loops[column].extent->max
                                              : by_column - by_loop;
}

bool runs_down_columns(emitter *e, const expr *x) {
    stride_vote votes = {x->loop, 0};
    for_each_needed(e, x->args[0], vote, &votes);
    return votes.preference > 0;
}

pli_dtype running_dtype(const loop_nest *nest) {
    return dtype_is_real(nest->target->dtype) ? PLI_F64 : nest->target->dtype;
}

void declare_running(emitter *e, const char *name) {
    const pli_dtype dtype = running_dtype(e->nest);
    begin_line(e);
    text_printf(e->out, "%s %s = ", value_type(dtype), name);
    emit_scalar(e, dtype, reduction_identity(e->nest->op, dtype));
    text_add(e->out, ";\n");
}

void emit_running_step(emitter *e, const char *earlier, const char *later) {
    emit_map(e, op_table[e->nest->op]->combine, running_dtype(e->nest), "total",
             (const char *[]){earlier, later, NULL});
}

void emit_store(emitter *e) {
    const loop_nest *nest = e->nest;
    pli_dtype dtype = nest->target->dtype, wide = dtype_is_half(dtype) ? PLI_F32 : dtype;
    char value[sizeof "v2147483647"];
    snprintf(value, sizeof value, "v%d", nest->value->id);
    begin_line(e);
    text_printf(e->out, "%s *const address = &", memory_type(dtype));
    emit_element(e, nest->target, nest->address);
    text_add(e->out, ";\n");
    if (nest->mode == STORE_RUNNING) emit_running_step(e, "total", value);
    if (nest->mode != STORE_COMBINE) {
        emit_line(e, "*address = %s;", nest->mode == STORE_SET ? value : "total");
        return;
    }
    begin_line(e);
    text_printf(e->out, "%s total = ", value_type(wide));
    emit_cast(e, dtype, wide, "*address");
    text_add(e->out, ", term = ");
    emit_cast(e, dtype, wide, value);
    text_add(e->out, ";\n");
    emit_map(e, op_table[nest->op]->combine, wide, "total",
             (const char *[]){"total", "term", NULL});
    begin_line(e);
    text_add(e->out, "*address = ");
    emit_cast(e, wide, dtype, "total");
    text_add(e->out, ";\n");
}

const expr *update_condition(const loop_nest *nest) {
    const expr *x = nest->value;
    if (nest->mode != STORE_SET || x->kind != EXPR_MAP || x->op != OP_where || x->args[0]->loops)
        return NULL;
    const expr *old = x->args[2];
    return old->kind == EXPR_LOAD && resolve_alias(old->source) == resolve_alias(nest->target) &&
                   old->index == nest->address
               ? x->args[0]
               : NULL;
}
