/* Buffer assignment for symbolic sizes. Temporaries whose live ranges do not overlap share a bin.
 * In each call a bin is as large as its largest buffer, and the bins lie end to end in scratch
 * memory, so every offset is a formula of the call's sizes. */
#include "passes/passes.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    VEC(const sym *) sizes;      /* the distinct sizes of its buffers, in bytes */
    VEC(const buffer *) buffers; /* sorted by live range */
} bin;

typedef VEC(bin) bin_list;

enum { UNRELATED, BOTH_VARY, SAME_GROWTH, SAME_SIZE };

/* How well two sizes suit one bin. Constant and symbolic sizes never share, since a small buffer
 * could then keep a large one out of the bin. */
static int affinity(const sym *a, const sym *b) {
    if (a == b) return SAME_SIZE;
    if (sym_is_constant(a) || sym_is_constant(b))
        return sym_is_constant(a) == sym_is_constant(b) ? SAME_GROWTH : UNRELATED;
    return a->terms[0].monomial == b->terms[0].monomial ? SAME_GROWTH : BOTH_VARY;
}

/* The index at which `wanted` belongs among the bin's buffers, or -1 if its live range overlaps one
 * of theirs. */
static int insertion_point(const bin *b, const buffer *wanted) {
    int low = 0, high = b->buffers.count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (b->buffers.items[middle]->last_use < wanted->first_write)
            low = middle + 1;
        else
            high = middle;
    }
    return low < b->buffers.count && b->buffers.items[low]->first_write <= wanted->last_use ? -1
                                                                                            : low;
}

static int choose_bin(arena *memory, bin_list *bins, const sym *bytes, const buffer *wanted) {
    int best = bins->count, best_affinity = UNRELATED;
    for (int i = 0; i < bins->count && best_affinity != SAME_SIZE; i++) {
        if (insertion_point(&bins->items[i], wanted) < 0) continue;
        for (int j = 0; j < bins->items[i].sizes.count; j++) {
            if (affinity(bytes, bins->items[i].sizes.items[j]) <= best_affinity) continue;
            best = i;
            best_affinity = affinity(bytes, bins->items[i].sizes.items[j]);
        }
    }
    if (best == bins->count) VEC_PUSH(memory, bins, (bin){0});
    bin *chosen = &bins->items[best];
    if (best_affinity != SAME_SIZE) VEC_PUSH(memory, &chosen->sizes, bytes);
    int at = insertion_point(chosen, wanted);
    VEC_PUSH(memory, &chosen->buffers, wanted);
    memmove(chosen->buffers.items + at + 1, chosen->buffers.items + at,
            (size_t)(chosen->buffers.count - 1 - at) * sizeof(buffer *));
    chosen->buffers.items[at] = wanted;
    return best;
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
    bin_list bins = {0};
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
        b->number = first + choose_bin(list->memory, &bins,
                                       sym_times(&list->graph->syms, b->count,
                                                 (int64_t)pli_dtype_size(b->dtype)),
                                       b);
    }
    code->scratch_bytes = formula_constant(formulas, 0);
    for (int i = 0; i < bins.count; i++) {
        VEC_PUSH(formulas->result_memory, &code->temporary_offsets, code->scratch_bytes);
        code->scratch_bytes = formula_apply(formulas, SYM_SUM, code->scratch_bytes,
                                            size_of_bin(formulas, &bins.items[i]));
    }
}
