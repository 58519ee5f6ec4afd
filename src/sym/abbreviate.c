/* Abbreviates long sizes with names, like let-bindings. In a chain such as x = concat(x, x[-1:]),
 * each size uses the previous one twice, so its tree would double with every link. A name counts as
 * one node, so the chain grows linearly. */
#include "sym/intern.h"

/* These are far below the pool's limits, to leave room to add and multiply a few such sizes. */
enum { LONG_WEIGHT = 64, LONG_TERMS = 32 };

bool sym_is_long(const sym *x) { return x->weight > LONG_WEIGHT || x->term_count > LONG_TERMS; }

typedef struct {
    sym_pool *pool;
    VEC(const sym *) symbols;
} symbol_set;

static bool add_symbol(void *context, const sym *atom) {
    symbol_set *set = context;
    if (atom->kind != SYM_SYMBOL) return false;
    for (int i = set->symbols.count; i-- > 0;)
        if (set->symbols.items[i] == atom) return false;
    return !VEC_PUSH(set->pool->memory, &set->symbols, atom);
}

const sym *sym_name(sym_pool *pool, const sym *x) {
    if (x->weight == 1 || x->loops) return x;
    const sym *known = sym_intern(pool, SYM_NAME, x, NULL);
    if (known->kind != SYM_NAME || known->symbols) return known;

    sym *name = (sym *)known; /* It is new, so nothing has seen it yet. */
    symbol_set set = {.pool = pool};
    if (sym_any_atom(x, add_symbol, &set) || !VEC_PUSH(pool->memory, &pool->names, known)) {
        pool->status = PLI_ERROR_MEMORY;
        return sym_constant(pool, 0);
    }
    name->symbols = set.symbols.items;
    name->symbol_count = set.symbols.count;
    name->index = pool->names.count - 1;
    name->last_name = pool->names.count;
    /* Prove the sign now, since later proofs cannot afford to unfold the whole chain of names. */
    if (x->min < 0 && sym_prove_le(pool, sym_constant(pool, 0), x) == PLI_YES) name->min = 0;
    return name;
}

const sym *sym_abbreviate(sym_pool *pool, const sym *x) {
    if (!sym_is_long(x)) return x;
    sym_builder fixed = {.pool = pool, .constant = x->constant};
    for (int i = 0; i < x->term_count; i++)
        if (!x->terms[i].monomial->loops)
            sym_builder_add(&fixed, x->terms[i].coefficient, 1, x->terms[i].monomial);
    const sym *part = sym_builder_finish(&fixed);
    return sym_is_long(part) ? sym_add(pool, sym_sub(pool, x, part), sym_name(pool, part)) : x;
}

bool sym_name_is_declared(const sym *name) {
    for (int i = 0; i < name->symbol_count; i++)
        if (!name->symbols[i]->declared) return false;
    return true;
}
