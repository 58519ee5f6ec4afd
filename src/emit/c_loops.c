/* Emits a nest's loops as C. Bodies are scalar code under `omp simd`, so one definition of each op
 * serves every vector width, and a loop's tail computes exactly what its body does. */
#include "emit/emitter.h"

#include <stdio.h>
#include <string.h>

enum { SUM_LANES = 16, COLUMN_BLOCK = 256, NAME_BYTES = 48 };

static void note_reduction(emitter *e, const expr *x, void *found) {
    *(bool *)found |= x->kind == EXPR_REDUCE && !e->per_column[x->id];
}

/* Whether the undeclared part of `root` is straight-line code, and so fit for a vector loop. */
static bool is_flat(emitter *e, const expr *root) {
    bool found = false;
    for_each_needed(e, root, note_reduction, &found);
    return !found;
}

/* ---- Reductions ---- */

static void declare_sums(emitter *e, const expr *x, int count) {
    emit_line(e, "%s sums%d[%d];", value_type(accumulator_dtype(x)), x->id, count);
    begin_line(e);
    text_printf(e->out, "for (int at = 0; at < %d; at++) sums%d[at] = ", count, x->id);
    emit_scalar(e, x->dtype, reduction_identity(x->op, x->dtype));
    text_add(e->out, ";\n");
}

/* Emits the update of sums[at] with the body's value, or with sums[other] if `other` is given. */
static void accumulate(emitter *e, const expr *x, const char *at, const char *other) {
    char sum[NAME_BYTES], term[NAME_BYTES];
    snprintf(sum, sizeof sum, "sums%d[%s]", x->id, at);
    if (other)
        snprintf(term, sizeof term, "sums%d[%s]", x->id, other);
    else
        snprintf(term, sizeof term, "v%d", x->args[0]->id);
    emit_map(e, op_table[x->op]->combine, accumulator_dtype(x), sum,
             (const char *[]){sum, term, NULL});
}

static void emit_reduction_body(emitter *e, const expr *x, uint64_t open, const char *at) {
    declare(e, x->args[0], open | loop_bit(x->loop));
    accumulate(e, x, at, NULL);
    close_block(e);
}

/* Term i goes to lane i % SUM_LANES at any vector width, and the lanes are added as a tree. */
static void emit_in_lanes(emitter *e, const expr *x, uint64_t open) {
    const sym *extent = e->nest->loops[x->loop].extent;
    emit_line(e, "{");
    open_block(e);
    emit_line(e, "int64_t start = 0;");
    begin_line(e);
    text_printf(e->out, "for (; start + %d <= ", SUM_LANES);
    emit_sym(e, extent);
    text_printf(e->out, "; start += %d)\n", SUM_LANES);
    emit_line(e, "#pragma omp simd");
    emit_line(e, "for (int64_t lane = 0; lane < %d; lane++) {", SUM_LANES);
    open_block(e);
    emit_line(e, "const int64_t i%d = start + lane;", x->loop);
    emit_reduction_body(e, x, open, "lane");
    if (extent->divisor % SUM_LANES != 0) {
        open_loop(e, x->loop, "start");
        emit_line(e, "const int64_t lane = i%d - start;", x->loop);
        emit_reduction_body(e, x, open, "lane");
    }
    for (int half = SUM_LANES / 2; half > 0; half /= 2) {
        char other[NAME_BYTES];
        snprintf(other, sizeof other, "lane + %d", half);
        emit_line(e, "#pragma omp simd");
        emit_line(e, "for (int lane = 0; lane < %d; lane++)", half);
        accumulate(e, x, "lane", other);
    }
    close_block(e);
}

static void emit_reduction(emitter *e, const expr *x, uint64_t open) {
    if (e->per_column[x->id]) {
        emit_line(e, "const %s v%d = sums%d[i%d - block];", value_type(x->dtype), x->id, x->id,
                  e->nest->column);
        return;
    }
    bool in_lanes = e->nest->loops[x->loop].extent->max >= SUM_LANES && is_flat(e, x->args[0]);
    declare_sums(e, x, in_lanes ? SUM_LANES : 1);
    if (in_lanes) {
        emit_in_lanes(e, x, open);
    } else {
        open_loop(e, x->loop, "0");
        emit_reduction_body(e, x, open, "0");
    }
    emit_line(e, "const %s v%d = sums%d[0];", value_type(x->dtype), x->id, x->id);
}

static void emit_value(emitter *e, const expr *x, uint64_t open) {
    if (x->kind == EXPR_REDUCE)
        emit_reduction(e, x, open);
    else
        emit_declaration(e, x);
}

/* ---- Reductions down columns: the column loop is contiguous in memory, so it goes inside ---- */

static bool suits_per_column(emitter *e, const expr *x) {
    if (x->kind != EXPR_REDUCE ||
        (x->loops & ~nest_outer_loops(e->nest)) != loop_bit(e->nest->column))
        return false;
    return runs_down_columns(e, x) && is_flat(e, x->args[0]);
}

static void note_per_column(emitter *e, const expr *x, void *found) {
    *(bool *)found |= suits_per_column(e, x);
}

static void open_columns(emitter *e, const char *begin, const char *end, bool vector) {
    if (vector) emit_line(e, "#pragma omp simd");
    emit_line(e, "for (int64_t i%d = %s; i%d < %s; i%d++) {", e->nest->column, begin,
              e->nest->column, end, e->nest->column);
    open_block(e);
}

static void emit_per_column(emitter *e, const expr *x, void *context) {
    (void)context;
    if (!suits_per_column(e, x)) return;
    char at[NAME_BYTES];
    snprintf(at, sizeof at, "i%d - block", e->nest->column);
    uint64_t open = nest_outer_loops(e->nest);
    declare_sums(e, x, COLUMN_BLOCK);
    open_loop(e, x->loop, "0");
    declare(e, x->args[0], open | loop_bit(x->loop));
    open_columns(e, "block", "block_end", true);
    emit_reduction_body(e, x, open | loop_bit(e->nest->column), at);
    close_block(e);
    e->per_column[x->id] = true;
}

/* ---- The nest ---- */

/* Scalar code keeps up with memory on 64-bit integers, and compiles much sooner. */
static bool is_index_arithmetic(const loop_nest *nest) {
    for (int i = 0; i < nest->exprs.count; i++)
        if (dtype_is_real(nest->exprs.items[i]->dtype) ||
            nest->exprs.items[i]->op == OP_random_bits || nest->exprs.items[i]->op == OP_threefry)
            return false;
    return nest->target->dtype == PLI_I64;
}

static void emit_row(emitter *e) {
    const loop_nest *nest = e->nest;
    declare(e, NULL, nest_outer_loops(nest));
    if (nest->is_epilogue)
        emit_line(e, "const float *const product = call->block + (row - call->row_begin) * "
                     "call->block_stride;");
    if (nest->mode == STORE_RUNNING) declare_running(e, "total");
    bool blocked = false;
    for_each_needed(e, NULL, note_per_column, &blocked);
    if (blocked) {
        emit_line(e, "for (int64_t block = first_column; block < last_column; block += %d) {",
                  COLUMN_BLOCK);
        open_block(e);
        emit_line(e, "const int64_t block_end = int_min(block + %d, last_column);", COLUMN_BLOCK);
        for_each_needed(e, NULL, emit_per_column, NULL);
    }
    open_columns(e, blocked ? "block" : "first_column", blocked ? "block_end" : "last_column",
                 !(nest->ordered & loop_bit(nest->column)) && is_flat(e, NULL) &&
                     !is_index_arithmetic(nest));
    declare(e, NULL, nest_outer_loops(nest) | loop_bit(nest->column));
    emit_store(e);
    close_block(e);
    if (blocked) close_block(e);
}

/* The outer loops' counters are computed by division for the first row, and then incremented with
 * carries. */
static void emit_rows(emitter *e) {
    const loop_nest *nest = e->nest;
    declare(e, NULL, 0);
    if (update_condition(nest)) emit_line(e, "if (!v%d) return;", update_condition(nest)->id);
    emit_line(e, "int64_t rest = call->row_begin;");
    for (int i = nest->outer.count - 1; i >= 0; i--) {
        int loop = nest->outer.items[i];
        begin_line(e);
        text_printf(e->out, "int64_t i%d = rest;", loop);
        if (i > 0) text_printf(e->out, " const int64_t n%d = ", loop);
        if (i > 0) emit_sym(e, nest->loops[loop].extent);
        text_printf(e->out, i > 0 ? "; i%d %%= n%d; rest /= n%d;\n" : "\n", loop, loop, loop);
    }
    emit_line(
        e,
        "for (int64_t row = call->row_begin, last_row = call->row_end; row < last_row; row++) {");
    open_block(e);
    emit_row(e);
    for (int i = nest->outer.count - 1; i >= 0; i--) {
        int loop = nest->outer.items[i];
        emit_line(e, i > 0 ? "if (++i%d < n%d) continue; else i%d = 0;" : "i%d++;", loop, loop,
                  loop);
    }
    close_block(e);
}

/* A load that may read quantised weights keeps a loop from vectorising. So this emits a second
 * version of the nest, which runs when all the buffers hold floats. */
static void emit_float_version(emitter *e) {
    for (int i = 0; i < e->nest->exprs.count; i++) {
        const buffer *source = e->nest->exprs.items[i]->source;
        if (!source || !format_of(source)) continue;
        if (!e->assumes_floats) begin_line(e);
        text_add(e->out, e->assumes_floats ? " && !" : "if (!");
        emit_sym(e, format_of(source));
        e->assumes_floats = true;
    }
    if (!e->assumes_floats) return;
    text_add(e->out, ") {\n");
    open_block(e);
    emit_rows(e);
    emit_line(e, "return;");
    close_block(e);
    e->assumes_floats = false;
    memset(e->per_column, 0, (size_t)e->nest->exprs.count * sizeof *e->per_column);
}

void emit_nest(text_buffer *out, text_buffer *scratch, task_list *list, const loop_nest *nest,
               kernel_parameters *parameters) {
    emitter e = {scratch,
                 list,
                 nest,
                 parameters,
                 emit_value,
                 .indent = 1,
                 .declared_at = ARENA_NEW(list->memory, int, nest->exprs.count),
                 .per_column = ARENA_NEW(list->memory, bool, nest->exprs.count)};
    text_truncate(scratch, 0);
    emit_float_version(&e);
    emit_rows(&e);

    /* The parameters are known only now, but are declared before the body. */
    e.out = out;
    for (int i = 0; i < e.buffers.count; i++)
        emit_line(&e, "%s *const b%d = call->addresses[call->buffers[%d]];",
                  memory_type(e.buffers.items[i]->dtype), i, i);
    for (int i = 0; i < parameters->sizes.count; i++)
        emit_line(&e, "const int64_t s%d = call->slots[call->sizes[%d]];", i, i);
    emit_line(&e,
              "const int64_t first_column = call->column_begin, last_column = call->column_end;");
    text_append(out, scratch->bytes, scratch->length);
    out->failed |= scratch->failed;
}
