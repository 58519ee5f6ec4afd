/* Joins neighbouring loop nests of one shape, such as those that update a weight and its two
 * moments. The CPU runs them together, a strip at a time, so that what one writes is in the cache
 * when the next reads it, and threads wait for each other once.
 *
 * This follows the memory plan, since buffers that share memory have one number only then. */
#include "passes/passes.h"

typedef struct {
    const loop_nest *nest;
    const sym *rows, *columns;
    const sym *element; /* the row-major index of the current row and column */
} nest_shape;

static nest_shape shape_of(sym_pool *syms, const loop_nest *nest) {
    nest_shape s = {nest, sym_constant(syms, 1), nest->loops[nest->column].extent,
                    sym_constant(syms, 0)};
    for (int i = 0; i <= nest->outer.count; i++) {
        const int loop = i < nest->outer.count ? nest->outer.items[i] : nest->column;
        const sym *extent = nest->loops[loop].extent;
        s.element = sym_add(syms, sym_mul(syms, s.element, extent), sym_loop(syms, loop, extent));
        if (loop != nest->column) s.rows = sym_mul(syms, s.rows, extent);
    }
    return s;
}

/* Whether an access by `other` either misses what `writer` stores, or meets it only at the same row
 * and column. */
static bool is_aligned(const nest_shape *writer, const nest_shape *other, buffer *accessed,
                       const sym *index) {
    buffer *target = writer->nest->target;
    return !accessed || resolve_alias(accessed)->number != resolve_alias(target)->number ||
           (writer->nest->address == writer->element && index == other->element &&
            pli_dtype_size(accessed->dtype) == pli_dtype_size(target->dtype));
}

static bool all_aligned(const nest_shape *writer, const nest_shape *other) {
    const loop_nest *nest = other->nest;
    bool aligned = is_aligned(writer, other, nest->target, nest->address);
    for (int i = 0; aligned && i < nest->exprs.count; i++)
        aligned =
            is_aligned(writer, other, nest->exprs.items[i]->source, nest->exprs.items[i]->index);
    return aligned;
}

static bool is_parallel_nest(const task *t) {
    return t->kind == THUNK_NEST && !t->nest->ordered && t->nest->mode == STORE_SET;
}

static bool can_follow(const nest_shape *group, int count, const nest_shape *next) {
    bool fits = next->rows == group->rows && next->columns == group->columns;
    for (int i = 0; fits && i < count; i++)
        fits = all_aligned(&group[i], next) && all_aligned(next, &group[i]);
    return fits;
}

void join_nests(task_list *list) {
    nest_shape group[MAX_JOINED_NESTS];
    for (int position = 0, count = 0; position < list->tasks.count; position++) {
        const task *t = list->tasks.items[position];
        if (!is_parallel_nest(t)) {
            count = 0;
            continue;
        }
        const nest_shape shape = shape_of(&list->graph->syms, t->nest);
        if (count == MAX_JOINED_NESTS || (count && !can_follow(group, count, &shape))) count = 0;
        list->tasks.items[position - count]->joined = count;
        group[count++] = shape;
    }
}
