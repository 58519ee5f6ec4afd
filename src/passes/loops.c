/* Splits, merges and reorders the loops of a nest. No element's value changes, and neither does the
 * order of any sum. */
#include "passes/passes.h"

#include <string.h>

enum { SHORTEST_SPLIT_COLUMN = 8 };

typedef struct {
    task_list *task_list;
    sym_pool *syms;
    loop_nest *nest;
} reshaper;

/* The nest's i-th index: one for each expression, and then the address of the store. */
static const sym **index_at(loop_nest *nest, int i) {
    return i < nest->exprs.count ? &nest->exprs.items[i]->index : &nest->address;
}

static const sym *variable(const reshaper *r, int loop) {
    return sym_loop(r->syms, loop, r->nest->loops[loop].extent);
}

static int add_loop(reshaper *r, const sym *extent, int like) {
    int loop = r->nest->loop_count++;
    r->nest->loops[loop] = (nest_loop){.extent = extent};
    if (r->nest->ordered & loop_bit(like)) r->nest->ordered |= loop_bit(loop);
    return loop;
}

static const sym *replaced(const reshaper *r, const sym *index, int loop, const sym *value) {
    return sym_recombine(r->syms, sym_replace_loop(r->syms, index, loop, value));
}

static void replace_everywhere(reshaper *r, int loop, const sym *value) {
    for (int i = 0; i <= r->nest->exprs.count; i++) {
        const sym **index = index_at(r->nest, i);
        if (*index) *index = replaced(r, *index, loop, value);
    }
    nest_find_dependencies(r->nest);
}

static bool column_is_fixed(const loop_nest *nest) {
    return nest->is_epilogue || nest->mode == STORE_RUNNING;
}

/* ---- Splitting: a loop whose counter is divided by c becomes two, the inner of extent c ---- */

typedef struct {
    const reshaper *r;
    int loop;
    const sym *inner, *outer;
} split;

/* A shift vectorises, and so beats a short column. Any other division is slower still. */
static bool is_small_shift(const sym *divisor) {
    return sym_is_constant(divisor) && divisor->constant < SHORTEST_SPLIT_COLUMN &&
           __builtin_popcountll((uint64_t)divisor->constant) <= 1;
}

static bool can_split(const reshaper *r, int loop, const sym *inner) {
    if (loop != r->nest->column) return nest_outer_loops(r->nest) & loop_bit(loop);
    return !column_is_fixed(r->nest) && !nest_reduces_rows(r->nest) && !is_small_shift(inner);
}

static bool find_split(void *context, const sym *atom) {
    split *s = context;
    if ((atom->kind != SYM_FLOOR_DIV && atom->kind != SYM_MOD) || atom->b->loops) return false;
    for (int i = 0; i < atom->a->term_count; i++) {
        const sym *counter = atom->a->terms[i].monomial;
        if (counter->kind != SYM_LOOP || atom->a->terms[i].coefficient != 1 ||
            !can_split(s->r, counter->index, atom->b))
            continue;
        *s = (split){s->r, counter->index, atom->b,
                     sym_exact_quotient(s->r->syms, counter->a, atom->b)};
        if (s->outer && s->outer->min >= 0 && s->inner->min >= 0 && !sym_is(s->outer, 1))
            return true;
    }
    return false;
}

static bool split_once(reshaper *r) {
    loop_nest *nest = r->nest;
    split s = {.r = r};
    bool found = false;
    for (int i = 0; i <= nest->exprs.count && !found; i++)
        found = *index_at(nest, i) && sym_any_atom(*index_at(nest, i), find_split, &s);
    if (!found || nest->loop_count + 2 > SYM_MAX_LOOPS) return false;

    int high = add_loop(r, s.outer, s.loop), low = add_loop(r, s.inner, s.loop), at = 0;
    while (at < nest->outer.count && nest->outer.items[at] != s.loop) at++;
    VEC_PUSH(r->task_list->memory, &nest->outer, high);
    if (s.loop == nest->column) {
        nest->column = low;
    } else {
        memmove(&nest->outer.items[at + 1], &nest->outer.items[at],
                (size_t)(nest->outer.count - 1 - at) * sizeof(int));
        nest->outer.items[at] = high;
        nest->outer.items[at + 1] = low;
    }
    replace_everywhere(
        r, s.loop,
        sym_add(r->syms, sym_mul(r->syms, variable(r, high), s.inner), variable(r, low)));
    return true;
}

/* ---- Merging: the last outer loop joins the column loop, if no index uses them separately ---- */

static bool merge_once(reshaper *r) {
    loop_nest *nest = r->nest;
    if (nest->outer.count == 0 || column_is_fixed(nest) || nest->ordered ||
        nest->loop_count == SYM_MAX_LOOPS)
        return false;
    int row = nest->outer.items[nest->outer.count - 1], column = nest->column;
    const sym *width = nest->loops[column].extent,
              *extent = sym_mul(r->syms, nest->loops[row].extent, width);
    const sym *value = sym_sub(r->syms, sym_loop(r->syms, nest->loop_count, extent),
                               sym_mul(r->syms, variable(r, row), width));
    for (int i = 0; i <= nest->exprs.count; i++)
        if (*index_at(nest, i) &&
            replaced(r, *index_at(nest, i), column, value)->loops & loop_bit(row))
            return false;
    nest->column = add_loop(r, extent, column);
    nest->outer.count--;
    replace_everywhere(r, column, value);
    return true;
}

/* Threads divide the rows among them, so parallel loops go outermost. */
static void put_ordered_loops_last(loop_nest *nest) {
    int *outer = nest->outer.items;
    for (int i = 1; i < nest->outer.count; i++)
        for (int j = i; j > 0 && (nest->ordered & loop_bit(outer[j - 1])) &&
                        !(nest->ordered & loop_bit(outer[j]));
             j--) {
            int free_loop = outer[j];
            outer[j] = outer[j - 1];
            outer[j - 1] = free_loop;
        }
}

void reshape_loops(task_list *list) {
    for (int i = 0; i < list->tasks.count; i++) {
        reshaper r = {list, &list->graph->syms, list->tasks.items[i]->nest};
        if (!r.nest) continue;
        while (split_once(&r)) continue;
        while (merge_once(&r)) continue;
        put_ordered_loops_last(r.nest);
    }
}
