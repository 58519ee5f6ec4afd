/* Buffer assignment for symbolic sizes. Temporaries whose live ranges do not overlap share a bin.
 * In each call a bin is as large as its largest buffer, and the bins lie end to end in scratch
 * memory, so every offset is a formula of the call's sizes. */
#include "passes/passes.h"

#include "base/memory.h"
#include "passes/gap_tree.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* How well two sizes suit one bin, best first. */
enum { SAME_SIZE, SAME_GROWTH, BOTH_VARY, AFFINITIES };

/* The bins that have a given affinity to a size. */
typedef struct {
    uintptr_t affinity;
    const sym *shared; /* the size, or its first monomial */
} bin_group;

/* Each group that a bin is in costs work for each of its buffers. */
enum { MAX_GROUPS = 32 };

typedef struct {
    VEC(const sym *) sizes; /* of its buffers, in bytes */
    VEC(gap *) gaps;
    VEC(bin_group) groups;
    VEC(gap_tree *) trees; /* those that hold its gaps */
} bin;

/* Each group is a Fenwick tree of gap trees, so that its first free bin is found by bisection.
 * Counting bins from 1, tree n has the gaps of those above n - lowest_bit(n), up to n. If n is a
 * power of two it starts above n / 2, which keeps the first and busiest bins in few trees. */
typedef struct {
    bin_group group;
    uintptr_t n;
} tree_key;

typedef struct {
    arena *memory;
    VEC(bin) bins;
    map trees; /* by tree_key */
} planner;

/* Constant and symbolic sizes never share, since a small buffer could then keep a large one out of
 * the bin. */
static bin_group group_of(const sym *bytes, int affinity) {
    if (affinity == SAME_SIZE) return (bin_group){SAME_SIZE, bytes};
    if (sym_is_constant(bytes)) return (bin_group){SAME_GROWTH, NULL};
    return affinity == SAME_GROWTH ? (bin_group){SAME_GROWTH, bytes->terms[0].monomial}
                                   : (bin_group){BOTH_VARY, NULL};
}

static gap *gap_in(const planner *p, bin_group group, int n, const buffer *wanted) {
    const gap_tree *tree = map_get(&p->trees, &(tree_key){group, (uintptr_t)n}, sizeof(tree_key));
    return tree ? gap_tree_find(tree, wanted->first_write, wanted->last_use) : NULL;
}

/* The gap for the buffer in the first bin of the group that has one, or NULL. */
static gap *first_gap(const planner *p, bin_group group, const buffer *wanted) {
    int end = 1;
    for (; !gap_in(p, group, end, wanted); end *= 2)
        if (end >= p->bins.count) return NULL;
    int busy = end / 2;
    for (int step = end / 4; step; step /= 2)
        if (!gap_in(p, group, busy + step, wanted)) busy += step;
    return gap_in(p, group, busy + 1, wanted);
}

static void join_group(planner *p, int index, bin_group group) {
    bin *b = &p->bins.items[index];
    for (int i = 0; i < b->groups.count; i++)
        if (memcmp(&b->groups.items[i], &group, sizeof group) == 0) return;
    if (b->groups.count == MAX_GROUPS) return;
    VEC_PUSH(p->memory, &b->groups, group);
    for (tree_key key = {group, (uintptr_t)index + 1};; key.n += key.n & -key.n) {
        gap_tree *tree = map_get(&p->trees, &key, sizeof key);
        if (!tree) {
            tree = ARENA_NEW(p->memory, gap_tree, 1);
            map_put(&p->trees, p->memory, &key, sizeof key, tree);
        }
        VEC_PUSH(p->memory, &b->trees, tree);
        for (int i = 0; i < b->gaps.count; i++) gap_tree_put(tree, p->memory, b->gaps.items[i]);
        if (!(key.n & (key.n - 1))) return;
    }
}

static gap *add_gap(planner *p, gap range) {
    bin *b = &p->bins.items[range.bin];
    gap *added = arena_copy(p->memory, &range, sizeof range);
    VEC_PUSH(p->memory, &b->gaps, added);
    for (int i = 0; i < b->trees.count; i++) gap_tree_put(b->trees.items[i], p->memory, added);
    return added;
}

/* Takes the buffer's live range out of the gap. */
static void split_gap(planner *p, gap *around, const buffer *wanted) {
    const bin *b = &p->bins.items[around->bin];
    const gap after = {wanted->last_use + 1, around->last, around->bin};
    around->last = wanted->first_write - 1;
    for (int i = 0; i < b->trees.count; i++) gap_tree_put(b->trees.items[i], p->memory, around);
    if (after.first <= after.last) add_gap(p, after);
}

static int choose_bin(planner *p, const sym *bytes, const buffer *wanted) {
    gap *chosen = NULL;
    for (int i = 0; p->bins.count && !chosen && i < AFFINITIES; i++)
        chosen = first_gap(p, group_of(bytes, i), wanted);
    if (!chosen) {
        VEC_PUSH(p->memory, &p->bins, (bin){0});
        chosen = add_gap(p, (gap){0, INT_MAX, p->bins.count - 1});
    }
    split_gap(p, chosen, wanted);
    for (int i = AFFINITIES - 1; i >= 0; i--) join_group(p, chosen->bin, group_of(bytes, i));
    bin *b = &p->bins.items[chosen->bin];
    if (!b->sizes.count || b->sizes.items[b->sizes.count - 1] != bytes)
        VEC_PUSH(p->memory, &b->sizes, bytes);
    return chosen->bin;
}

typedef struct {
    buffer *temporary;
    double bytes;
} sized_buffer;

/* Large buffers are assigned first, so that a small, long-lived one does not occupy a large bin. */
static int larger_first(const void *left, const void *right) {
    const sized_buffer *a = left, *b = right;
    if (a->bytes != b->bytes) return a->bytes < b->bytes ? 1 : -1;
    int earlier = a->temporary->first_write - b->temporary->first_write;
    return earlier ? earlier : a->temporary->number - b->temporary->number;
}

static slot size_of_bin(formula_builder *formulas, const bin *b) {
    slot bytes = formula_of(formulas, b->sizes.items[0]),
         line = formula_constant(formulas, CACHE_LINE);
    for (int i = 1; i < b->sizes.count; i++)
        bytes = formula_apply(formulas, SYM_MAX, bytes, formula_of(formulas, b->sizes.items[i]));
    slot padded =
        formula_apply(formulas, SYM_SUM, bytes, formula_constant(formulas, CACHE_LINE - 1));
    return formula_apply(formulas, SYM_PRODUCT,
                         formula_apply(formulas, SYM_FLOOR_DIV, padded, line), line);
}

void plan_memory(task_list *list, formula_builder *formulas, routine *code) {
    planner p = {.memory = list->memory};
    int first = list->graph->inputs.count + list->graph->states.count + list->graph->outputs.count;
    find_live_ranges(list);
    sized_buffer *by_size = ARENA_NEW(list->memory, sized_buffer, list->buffers.count);
    size_t count = 0;
    for (int i = first; i < list->buffers.count; i++) {
        buffer *b = list->buffers.items[i];
        if (!b->alias_of && b->last_write >= 0)
            by_size[count++] = (sized_buffer){b, typical_bytes(list, b)};
    }
    qsort(by_size, count, sizeof *by_size, larger_first);
    for (size_t i = 0; i < count; i++) {
        buffer *b = by_size[i].temporary;
        const sym *bytes =
            sym_times(&list->graph->syms, b->count, (int64_t)pli_dtype_size(b->dtype));
        b->number = first + choose_bin(&p, bytes, b);
    }
    code->scratch_bytes = formula_constant(formulas, 0);
    for (int i = 0; i < p.bins.count; i++) {
        VEC_PUSH(formulas->result_memory, &code->temporary_offsets, code->scratch_bytes);
        code->scratch_bytes = formula_apply(formulas, SYM_SUM, code->scratch_bytes,
                                            size_of_bin(formulas, &p.bins.items[i]));
    }
}
