/* Horizontal fusion of matmuls that have the same left operand, such as the Q, K and V projections.
 * Each is moved up to follow the first, and they run together, so that the operand is rounded and
 * packed once. */
#include "kernels/kernels.h"
#include "passes/passes.h"

#include <string.h>

/* Moving a matmul up further than this would lengthen its result's live range too much. */
enum { MAX_MOVE = 32 };

static bool same_view(const buffer_view *a, const buffer_view *b) {
    bool same = a->source == b->source && a->rank == b->rank && a->offset == b->offset;
    for (int axis = 0; same && axis < a->rank; axis++)
        same = a->shape[axis] == b->shape[axis] && a->strides[axis] == b->strides[axis];
    return same;
}

static bool writes(const task *t, buffer *b) {
    for (int i = 0; b && i < t->target_count; i++)
        if (t->targets[i] && resolve_alias(t->targets[i]) == resolve_alias(b)) return true;
    return false;
}

static bool reads_result_of(const task *reader, const task *writer) {
    for (int i = 0; i < task_read_count(reader); i++)
        if (writes(writer, task_read(reader, i))) return true;
    return false;
}

/* Whether `later` overwrites anything that `earlier` reads or writes. */
static bool overwrites(const task *later, const task *earlier) {
    return reads_result_of(earlier, later) || writes(earlier, later->nest->target);
}

static bool same_loop(const loop_nest *a, int in_a, const loop_nest *b, int in_b) {
    return in_a == in_b && a->loops[in_a].extent == b->loops[in_b].extent;
}

/* Whether each element of `reader` reads only the element of `writer` at its own row and column. */
static bool reads_same_elements(const task *reader, const task *writer) {
    const loop_nest *own = reader->nest, *other = writer->nest;
    bool aligned = own->outer.count == other->outer.count &&
                   same_loop(own, own->column, other, other->column) &&
                   !(other->address->loops & ~(nest_outer_loops(other) | loop_bit(other->column)));
    for (int i = 0; aligned && i < own->outer.count; i++)
        aligned = same_loop(own, own->outer.items[i], other, other->outer.items[i]);
    for (int i = 0; i < task_read_count(reader); i++)
        if (writes(writer, task_read(reader, i)) &&
            (i < reader->view_count || !aligned ||
             own->exprs.items[i - reader->view_count]->index != other->address))
            return false;
    return true;
}

static bool can_join(task *const *tasks, int first, int end, int position) {
    const task *t = tasks[position];
    if (t->kind != THUNK_MATMUL || !same_view(t->views, tasks[first]->views)) return false;
    for (int i = first; i < position; i++)
        if (overwrites(t, tasks[i]) ||
            (i < end ? !reads_same_elements(t, tasks[i]) : reads_result_of(t, tasks[i])))
            return false;
    return true;
}

void join_matmuls(task_list *list) {
    task **tasks = list->tasks.items;
    for (int first = 0, end; first < list->tasks.count; first = end) {
        end = first + 1;
        if (tasks[first]->kind != THUNK_MATMUL) continue;
        for (int position = end;
             position < list->tasks.count && position - end <= MAX_MOVE &&
             end - first < MATMUL_MAX_JOINED && !task_can_refuse(tasks[position]);
             position++) {
            if (!can_join(tasks, first, end, position)) continue;
            task *t = tasks[position];
            memmove(tasks + end + 1, tasks + end, (size_t)(position - end) * sizeof(task *));
            tasks[end++] = t;
        }
        tasks[first]->joined = end - first - 1;
    }
}
