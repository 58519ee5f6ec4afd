/* Emits a nest's loops as CUDA C. The work is split into items, in one of the ways below. A team is
 * a group of threads that cooperate on one item.
 *
 *   elements      A thread takes one element, or a team does if it needs a reduction.
 *   vectors       A thread takes VECTOR columns, and loads and stores them at once.
 *   rows          A team does a row's reductions, and then shares out its columns.
 *   running sums  A warp takes a row, and scans WARP columns at a time.
 *   destinations  For scatters whose updates may collide. Each address belongs to one warp, which
 *                 scans the updates WARP at a time and applies its own in order. If an update
 *                 covers a row of columns, the warp's lanes take one column each.
 *
 * The host chooses the size of a team at each call: see runtime/cuda/thunks.c. */
#include "emit/emitter.h"

#include "runtime/cuda/arguments.h"

#include <stdio.h>

enum { COSTLY_BODY = 200, NAME_BYTES = 48 };

typedef struct {
    emitter base;
    uint64_t item_loops; /* the loops whose counters are fixed within one item */
    bool in_team;        /* whether the whole team runs the code being emitted */
    bool in_vector, has_product;
    nest_grid grid;
} cuda_emitter;

/* ---- Analysing the nest ---- */

static uint64_t depends_on(const loop_nest *nest, const sym *index) {
    uint64_t loops = 0;
    for (uint64_t rest = index->loops; rest; rest &= rest - 1) {
        const expr *value = nest->loops[__builtin_ctzll(rest)].value;
        loops |= value ? value->loops : rest & -rest;
    }
    return loops;
}

/* If the index is a constant times the column, plus terms that do not depend on the column, returns
 * that constant. Otherwise returns 0. */
static int64_t column_stride(const loop_nest *nest, const sym *index) {
    int64_t stride = 0;
    for (int i = 0; i < index->term_count; i++) {
        const sym *monomial = index->terms[i].monomial;
        if (!(depends_on(nest, monomial) & loop_bit(nest->column))) continue;
        if (monomial->kind != SYM_LOOP || monomial->index != nest->column) return 0;
        stride = index->terms[i].coefficient;
    }
    return stride;
}

/* Whether an access can be one aligned vector. A buffer always starts on a vector boundary, even
 * when it is one iteration's part of a loop's result. */
static bool is_vector_access(const loop_nest *nest, const buffer *b, const sym *index) {
    bool aligned = b->count->divisor % VECTOR == 0 && index->constant % VECTOR == 0;
    for (int i = 0; aligned && i < index->term_count; i++) {
        sym_term term = index->terms[i];
        aligned = (term.monomial->loops & loop_bit(nest->column)) ||
                  term.coefficient % VECTOR * (term.monomial->divisor % VECTOR) % VECTOR == 0;
    }
    return aligned && !format_of(b) && column_stride(nest, index) == 1;
}

static bool suits_vectors(const loop_nest *nest) {
    int cost = 0;
    for (int i = 0; i < nest->exprs.count; i++) {
        const expr *x = nest->exprs.items[i];
        if (x->kind == EXPR_REDUCE) return false;
        if (x->kind == EXPR_MAP && (x->loops & loop_bit(nest->column)))
            cost += op_table[x->op]->cost;
    }
    return cost < COSTLY_BODY && nest->mode == STORE_SET &&
           nest->loops[nest->column].extent->divisor % VECTOR == 0 &&
           is_vector_access(nest, nest->target, nest->address);
}

/* Whether columns can run in parallel. This must agree with plan_nest.splits_columns. */
static bool has_free_columns(const loop_nest *nest) {
    return !(nest->ordered & loop_bit(nest->column)) && !nest_reduces_rows(nest);
}

/* An empty nest gets no body, since its counters would divide by a literal 0 and draw a warning. */
static bool never_runs(const loop_nest *nest) {
    bool is_empty = sym_is(nest->loops[nest->column].extent, 0);
    for (int i = 0; i < nest->outer.count; i++)
        is_empty |= sym_is(nest->loops[nest->outer.items[i]].extent, 0);
    return is_empty;
}

static nest_division choose_division(const loop_nest *nest) {
    if (nest->mode == STORE_RUNNING) return BY_RUNNING_SUMS;
    if (nest->ordered)
        return has_free_columns(nest) && column_stride(nest, nest->address) ? BY_DESTINATION_ROWS
                                                                            : BY_DESTINATIONS;
    return nest_reduces_rows(nest) ? BY_ROWS : suits_vectors(nest) ? BY_VECTORS : BY_ELEMENTS;
}

static bool is_team_work(const cuda_emitter *c, const expr *x) {
    return x->kind == EXPR_REDUCE && !(x->loops & ~c->item_loops) &&
           c->grid.division != BY_DESTINATIONS && c->grid.division != BY_DESTINATION_ROWS;
}

static const sym *describe_reductions(cuda_emitter *c) {
    const loop_nest *nest = c->base.nest;
    sym_pool *syms = &c->base.task_list->graph->syms;
    const sym *longest = sym_constant(syms, 0);
    for (int i = 0; i < nest->exprs.count; i++) {
        const expr *x = nest->exprs.items[i];
        c->grid.any_reduction |= x->kind == EXPR_REDUCE;
        if (!is_team_work(c, x)) continue;
        c->grid.reductions++;
        c->grid.down_columns |= c->grid.division == BY_ELEMENTS && runs_down_columns(&c->base, x);
        longest = sym_max(syms, longest, nest->loops[x->loop].extent);
    }
    return longest;
}

/* ---- Counters ---- */

static void emit_around_extent(emitter *e, const char *before, int loop, const char *after) {
    text_add(e->out, before);
    emit_sym(e, e->nest->loops[loop].extent);
    text_add(e->out, after);
}

/* Declares the counters of the outer and column loops that are in `loops`, by decomposing the
 * row-major index `number`. */
static void emit_counters(emitter *e, uint64_t loops, const char *name, const char *number) {
    const loop_nest *nest = e->nest;
    if (loops) emit_line(e, "uint64_t %s = %s;", name, number);
    for (int i = nest->outer.count; i >= 0; i--) {
        int loop = i == nest->outer.count ? nest->column : nest->outer.items[i];
        if (!(loops & loop_bit(loop))) continue;
        loops &= ~loop_bit(loop);
        begin_line(e);
        text_printf(e->out, "const int64_t i%d = %s", loop, name);
        if (loops) emit_around_extent(e, " % ", loop, "; ");
        if (loops) text_add(e->out, name);
        if (loops) emit_around_extent(e, " /= ", loop, "");
        text_add(e->out, ";\n");
    }
}

/* Declares `row`, the outer counters, and the first of the item's `width` columns. */
static void emit_element_counters(emitter *e, int width) {
    const loop_nest *nest = e->nest;
    begin_line(e);
    emit_around_extent(e, "const uint64_t width = ", nest->column, "");
    text_printf(e->out, " / %d;\n", width);
    emit_line(e, "const int64_t row = %s;", nest->outer.count ? "item / width" : "0");
    emit_line(e, "int64_t i%d = (item - row * width) * %d;", nest->column, width);
    emit_counters(e, nest_outer_loops(nest), "rest", "row");
}

static void open_line(emitter *e, const char *line) {
    emit_line(e, "%s {", line);
    open_block(e);
}

/* ---- Values ---- */

static void accumulate(emitter *e, const expr *x, const char *term) {
    char sum[NAME_BYTES];
    snprintf(sum, sizeof sum, "sum%d", x->id);
    emit_map(e, op_table[x->op]->combine, accumulator_dtype(x), sum,
             (const char *[]){sum, term, NULL});
}

static void emit_terms(cuda_emitter *c, const expr *x, uint64_t open) {
    char term[NAME_BYTES];
    snprintf(term, sizeof term, "v%d", x->args[0]->id);
    bool was_in_team = c->in_team;
    c->in_team = false;
    declare(&c->base, x->args[0], open | loop_bit(x->loop));
    c->in_team = was_in_team;
    accumulate(&c->base, x, term);
    close_block(&c->base);
}

static void emit_team_reduction(cuda_emitter *c, const expr *x, uint64_t open) {
    emitter *e = &c->base;
    const char *type = value_type(accumulator_dtype(x));
    bool may_be_sliced = c->grid.reductions == 1;
    if (may_be_sliced) {
        emit_line(e, "%s *const partials = (%s *)a->partials;", type, type);
        open_line(
            e,
            "if (a->merges) for (int slice = team.member; slice < a->slices; slice += team.size)");
        emit_line(e, "const %s partial = partials[item * a->slices + slice];", type);
        accumulate(e, x, "partial");
        close_block(e);
    }
    begin_line(e);
    text_printf(e->out, "const int64_t end%d = ", x->id);
    emit_around_extent(e, "is_active && !a->merges ? ", x->loop, " : 0;\n");
    emit_line(e, "#pragma unroll 4");
    emit_line(e,
              "for (int64_t i%d = blockIdx.y * team.size + team.member; i%d < end%d; i%d += "
              "gridDim.y * team.size) {",
              x->loop, x->loop, x->id, x->loop);
    open_block(e);
    emit_terms(c, x, open);

    open_line(e, "for (int half = team.size / 2; half > 0; half /= 2)");
    emit_line(e, "const %s other = shuffle_xor_%s(sum%d, half * team.member_stride);", type, type,
              x->id);
    accumulate(e, x, "other");
    close_block(e);
    if (!may_be_sliced) return;
    open_line(e, "if (gridDim.y > 1)");
    emit_line(e,
              "if (is_active && team.member == 0) partials[item * a->slices + blockIdx.y] = sum%d;",
              x->id);
    emit_line(e, "continue;");
    close_block(e);
}

static void emit_reduction(cuda_emitter *c, const expr *x, uint64_t open) {
    emitter *e = &c->base;
    begin_line(e);
    text_printf(e->out, "%s sum%d = ", value_type(accumulator_dtype(x)), x->id);
    emit_scalar(e, x->dtype, reduction_identity(x->op, x->dtype));
    text_add(e->out, ";\n");
    if (c->in_team) {
        emit_team_reduction(c, x, open);
    } else {
        open_loop(e, x->loop, "0");
        emit_terms(c, x, open);
    }
    emit_line(e, "const %s v%d = sum%d;", value_type(x->dtype), x->id, x->id);
}

static bool is_vector_load(const loop_nest *nest, const expr *x) {
    return x->kind == EXPR_PRODUCT ||
           (x->kind == EXPR_LOAD && is_vector_access(nest, x->source, x->index));
}

static void emit_value(emitter *e, const expr *x, uint64_t open) {
    cuda_emitter *c = (cuda_emitter *)e;
    if (x->kind == EXPR_REDUCE)
        emit_reduction(c, x, open);
    else if (c->in_vector && is_vector_load(e->nest, x))
        emit_line(e, "const %s v%d = four%d.at[lane]%s;", value_type(x->dtype), x->id, x->id,
                  x->dtype == PLI_BOOL ? " != 0" : "");
    else if (x->kind != EXPR_PRODUCT)
        emit_declaration(e, x);
    else if (c->has_product)
        emit_line(e, "const float v%d = product;", x->id);
    else
        emit_line(e, "const float v%d = product_at(&a->product, row, i%d);", x->id,
                  e->nest->column);
}

static void emit_element_body(emitter *e) {
    declare(e, NULL, nest_outer_loops(e->nest) | loop_bit(e->nest->column));
    emit_store(e);
}

/* ---- The ways of dividing the work ---- */

static void emit_vector_load(emitter *e, const expr *x, void *unused) {
    (void)unused;
    if (!is_vector_load(e->nest, x)) return;
    const char *type = memory_type(x->dtype);
    begin_line(e);
    text_printf(e->out, "const four_%s four%d = ", type, x->id);
    if (x->kind == EXPR_PRODUCT) {
        text_printf(e->out, "four_products_at(&a->product, row, i%d)", e->nest->column);
    } else {
        text_printf(e->out, "*(const four_%s *)&", type);
        emit_element(e, x->source, x->index);
    }
    text_add(e->out, ";\n");
}

static void emit_vectors(cuda_emitter *c) {
    emitter *e = &c->base;
    const loop_nest *nest = e->nest;
    const char *type = memory_type(nest->target->dtype);
    emit_element_counters(e, VECTOR);
    declare(e, NULL, nest_outer_loops(nest));
    for_each_needed(e, NULL, emit_vector_load, NULL);
    begin_line(e);
    text_printf(e->out, "four_%s stored, *const address = (four_%s *)&", type, type);
    emit_element(e, nest->target, nest->address);
    text_add(e->out, ";\n");
    open_line(e, "FOR_UNROLLED(lane, VECTOR)");
    c->in_vector = true;
    declare(e, NULL, c->item_loops);
    c->in_vector = false;
    emit_line(e, "stored.at[lane] = v%d;", nest->value->id);
    emit_line(e, "i%d++;", nest->column);
    close_block(e);
    emit_line(e, "*address = stored;");
}

static void emit_running_sum(emitter *e) {
    const loop_nest *nest = e->nest;
    const char *type = value_type(running_dtype(nest));
    declare_running(e, "carried");
    open_line(
        e, "for (int64_t column = team.member; column - team.member < a->columns; column += WARP)");
    emit_line(e, "const int64_t i%d = int_min(column, a->columns - 1);", nest->column);
    declare(e, NULL, nest_outer_loops(nest) | loop_bit(nest->column));
    emit_line(e, "%s total = v%d;", type, nest->value->id);
    open_line(e, "for (int distance = 1; distance < WARP; distance *= 2)");
    emit_line(e, "const %s earlier = __shfl_up_sync(ALL_LANES, total, distance);", type);
    emit_line(e, "if (lane_index() >= distance)");
    emit_running_step(e, "earlier", "total");
    close_block(e);
    emit_running_step(e, "carried", "total");
    emit_line(e, "carried = __shfl_sync(ALL_LANES, total, WARP - 1);");
    begin_line(e);
    text_add(e->out, "if (column < a->columns) ");
    emit_element(e, nest->target, nest->address);
    text_add(e->out, " = total;\n");
    close_block(e);
}

/* Every thread of a block must reach every barrier, so idle teams repeat the last item. */
static void emit_teams(cuda_emitter *c) {
    emitter *e = &c->base;
    const loop_nest *nest = e->nest;
    bool by_elements = c->grid.division == BY_ELEMENTS;
    emit_line(e, "const thread_team team = team_of(a);");
    open_line(e, "for (int64_t first = (int64_t)blockIdx.x * team.teams; first < a->items; "
                 "first += (int64_t)gridDim.x * team.teams)");
    emit_line(e, "const int is_active = first + team.index < a->items;");
    emit_line(e, "const int64_t item = is_active ? first + team.index : a->items - 1;");
    if (by_elements) {
        emit_element_counters(e, 1);
    } else {
        emit_line(e, "const int64_t row = item;");
        emit_counters(e, nest_outer_loops(nest), "rest", "row");
    }
    c->in_team = true;
    for (int i = 0; i < nest->exprs.count; i++)
        if (is_team_work(c, nest->exprs.items[i])) declare(e, nest->exprs.items[i], c->item_loops);
    c->in_team = false;
    emit_line(e, "if (!is_active%s) continue;", by_elements ? " || team.member" : "");
    declare(e, NULL, c->item_loops);
    if (by_elements) {
        emit_store(e);
    } else if (c->grid.division == BY_RUNNING_SUMS) {
        emit_running_sum(e);
    } else {
        begin_line(e);
        text_printf(e->out, "for (int64_t i%d = team.member; i%d < ", nest->column, nest->column);
        emit_around_extent(e, "", nest->column, "; ");
        text_printf(e->out, "i%d += team.size) {\n", nest->column);
        open_block(e);
        emit_element_body(e);
        close_block(e);
    }
    close_block(e);
}

static void emit_destinations(cuda_emitter *c) {
    emitter *e = &c->base;
    const loop_nest *nest = e->nest;
    bool by_rows = c->grid.division == BY_DESTINATION_ROWS;
    uint64_t column = loop_bit(nest->column), all = nest_outer_loops(nest) | column,
             sequential = (nest->ordered & all) | (has_free_columns(nest) ? 0 : column);
    open_line(e, "FOR_EACH_WARP(work, a->items * a->team)");
    emit_line(e, "const int64_t item = work / a->team, parts = %s;",
              by_rows ? "ceil_div(a->columns, WARP)" : "1");
    emit_counters(e, all & ~sequential & ~(by_rows ? column : 0), "rest", "item / parts");
    open_line(e, "for (int64_t first = 0; first < a->updates; first += WARP)");
    emit_line(e, "int is_ours = first + lane_index() < a->updates;");
    open_line(e, "if (is_ours && a->team > 1)");
    emit_counters(e, sequential, "update", "first + lane_index()");
    if (by_rows) emit_line(e, "const int64_t i%d = 0;", nest->column);
    expr *inputs[SYM_MAX_LOOPS];
    for (int i = index_inputs(nest, nest->address, inputs); i-- > 0;) declare(e, inputs[i], all);
    begin_line(e);
    text_add(e->out, "is_ours = owner_of(");
    emit_sym(e, nest->address);
    text_add(e->out, ", a->team) == (work & (a->team - 1));\n");
    close_block(e);
    open_line(e, "for (uint32_t ours = __ballot_sync(ALL_LANES, is_ours); ours; ours &= ours - 1)");
    emit_counters(e, sequential, "update", "first + __ffs((int)ours) - 1");
    if (by_rows)
        emit_line(e, "const int64_t i%d = item %% parts * WARP + lane_index();", nest->column);
    emit_line(e, by_rows ? "if (i%d >= a->columns) break;" : "if (lane_index()) break;",
              nest->column);
    emit_element_body(e);
    for (int i = 0; i < 3; i++) close_block(e);
}

/* ---- Functions ---- */

static void emit_kernel_body(cuda_emitter *c) {
    emitter *e = &c->base;
    const expr *condition = update_condition(e->nest);
    if (condition && !c->grid.any_reduction) {
        declare(e, condition, 0);
        emit_line(e, "if (!v%d) return;", condition->id);
    }
    if (c->grid.division == BY_DESTINATIONS || c->grid.division == BY_DESTINATION_ROWS) {
        emit_destinations(c);
    } else if (c->grid.reductions || c->grid.division == BY_RUNNING_SUMS) {
        emit_teams(c);
    } else {
        open_line(e, "FOR_EACH_THREAD(item, a->items)");
        if (c->grid.division == BY_VECTORS) {
            emit_vectors(c);
        } else {
            emit_element_counters(e, 1);
            emit_element_body(e);
        }
        close_block(e);
    }
}

static void emit_epilogue_body(cuda_emitter *c) {
    emitter *e = &c->base;
    c->has_product = true;
    emit_line(e, "const int64_t i%d = column;", e->nest->column);
    emit_counters(e, nest_outer_loops(e->nest), "rest", "row");
    emit_element_body(e);
}

/* The parameters are known only once the bodies are written, but are declared before them. */
static void emit_function(emitter *e, const char *head, const char *body, size_t length) {
    text_printf(e->out, "%s {\n", head);
    for (int i = 0; i < e->buffers.count; i++) {
        const char *type = memory_type(e->buffers.items[i]->dtype);
        text_printf(e->out, "  %s *const b%d = (%s *)nest_word(a, %d);\n", type, i, type, i);
    }
    for (int i = 0; i < e->parameters->sizes.count; i++)
        text_printf(e->out, "  const int64_t s%d = nest_word(a, %d);\n", i, e->buffers.count + i);
    text_append(e->out, body, length);
}

const sym *emit_cuda_nest(text_buffer *out, text_buffer *scratch, task_list *list,
                          const loop_nest *nest, kernel_parameters *parameters, nest_grid *grid) {
    cuda_emitter c = {{scratch, list, nest, parameters, emit_value, .indent = 1,
                       .declared_at = ARENA_NEW(list->memory, int, nest->exprs.count),
                       .per_column = ARENA_NEW(list->memory, bool, nest->exprs.count)},
                      .grid.division = choose_division(nest)};
    bool by_rows = c.grid.division == BY_ROWS || c.grid.division == BY_RUNNING_SUMS;
    c.item_loops = nest_outer_loops(nest) | (by_rows ? 0 : loop_bit(nest->column));
    const sym *longest = describe_reductions(&c);
    *grid = c.grid;

    text_truncate(scratch, 0);
    if (!never_runs(nest)) emit_kernel_body(&c);
    close_block(&c.base);
    size_t kernel_length = scratch->length;
    if (nest->is_epilogue && !c.grid.any_reduction) {
        open_block(&c.base);
        if (!never_runs(nest)) emit_epilogue_body(&c);
        close_block(&c.base);
    }
    c.base.out = out;
    out->failed |= scratch->failed;
    if (out->failed) return longest;
    emit_function(&c.base, c.grid.reductions ? "NEST(MAX_BLOCK_THREADS)" : "NEST(BLOCK_THREADS)",
                  scratch->bytes, kernel_length);
    if (scratch->length > kernel_length)
        emit_function(&c.base, "EPILOGUE", scratch->bytes + kernel_length,
                      scratch->length - kernel_length);
    return longest;
}
