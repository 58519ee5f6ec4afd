/* Scratch memory as a formula. Temporaries whose lives do not overlap share a bin; a bin is as
 * large as its largest tenant at this call's sizes, and bins lie end to end. */
#include "passes/passes.h"

#include "base/memory.h"

typedef struct {
    VEC(const sym *) sizes; /* of its tenants, in bytes, each once */
    int busy_until;
} bin;

typedef VEC(bin) bin_list;

enum { UNRELATED, BOTH_VARY, SAME_GROWTH, SAME_SIZE };

/* A constant size and a symbolic one are kept apart: the small would deny the large its bin. */
static int affinity(const sym *a, const sym *b) {
    if (a == b) return SAME_SIZE;
    if (sym_is_constant(a) || sym_is_constant(b))
        return sym_is_constant(a) == sym_is_constant(b) ? SAME_GROWTH : UNRELATED;
    return a->terms[0].monomial == b->terms[0].monomial ? SAME_GROWTH : BOTH_VARY;
}

static int choose_bin(arena *memory, bin_list *bins, const sym *bytes, int position) {
    int best = bins->count, best_affinity = UNRELATED;
    for (int i = 0; i < bins->count; i++)
        for (int j = 0; bins->items[i].busy_until < position && j < bins->items[i].sizes.count;
             j++) {
            if (affinity(bytes, bins->items[i].sizes.items[j]) <= best_affinity) continue;
            best = i;
            best_affinity = affinity(bytes, bins->items[i].sizes.items[j]);
        }
    if (best == bins->count) VEC_PUSH(memory, bins, (bin){.busy_until = 0});
    if (best_affinity != SAME_SIZE) VEC_PUSH(memory, &bins->items[best].sizes, bytes);
    return best;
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

void plan_memory(schedule *s, formula_builder *formulas, pli_program *plan) {
    bin_list bins = {0};
    int first = s->graph->inputs.count + s->graph->states.count + s->graph->outputs.count;
    find_lifetimes(s);
    for (int position = 0; position < s->tasks.count; position++)
        for (int i = 0; i < TASK_MAX_TARGETS; i++) {
            buffer *b = s->tasks.items[position]->targets[i];
            if (!b || b->home || b->kind != BUFFER_TEMPORARY || b->first_write != position)
                continue;
            int chosen = choose_bin(
                s->memory, &bins,
                sym_times(&s->graph->syms, b->count, (int64_t)pli_dtype_size(b->dtype)), position);
            bins.items[chosen].busy_until = b->last_use;
            b->number = first + chosen;
        }
    plan->scratch_bytes = formula_constant(formulas, 0);
    for (int i = 0; i < bins.count; i++) {
        VEC_PUSH(&plan->memory, &plan->temporary_offsets, plan->scratch_bytes);
        plan->scratch_bytes = formula_apply(formulas, SYM_SUM, plan->scratch_bytes,
                                            size_of_bin(formulas, &bins.items[i]));
    }
}
