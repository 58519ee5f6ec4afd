/* Keeps syms in canonical form: interning (hash-consing), and sums and products of polynomials. */
#include "sym/intern.h"

#include "base/error.h"
#include "base/scalar.h"

#include <string.h>

static const sym zero = {.kind = SYM_CONSTANT, .weight = 1};

static const sym *give_up(sym_pool *pool, const char *why) {
    if (pool->status == PLI_OK)
        pool->status =
            why ? FAIL(PLI_ERROR_ARGUMENT, "an expression of sizes %s", why) : PLI_ERROR_MEMORY;
    return &zero;
}

static sym *allocate(sym_pool *pool, const sym *draft) {
    size_t terms = draft->kind == SYM_SUM ? (size_t)draft->term_count : 1;
    sym *x = arena_alloc(pool->memory, 1, sizeof *x + terms * sizeof(sym_term));
    if (!x) return NULL;
    *x = *draft;
    sym_term *own_terms = (sym_term *)(x + 1);
    x->terms = own_terms;
    if (draft->kind == SYM_SUM) {
        memcpy(own_terms, draft->terms, terms * sizeof(sym_term));
    } else if (draft->kind != SYM_CONSTANT) {
        own_terms[0] = (sym_term){1, x};
        x->term_count = 1;
    }
    return x;
}

static void inherit(sym *x, const sym *part) {
    if (!part) return;
    x->loops |= part->loops;
    x->weight += x->kind == SYM_NAME ? 0 : part->weight;
    x->unfolded_weight =
        (int)int_min(x->unfolded_weight + part->unfolded_weight, SYM_MAX_WEIGHT + 1);
    x->depth = (int)int_max(x->depth, part->depth + 1);
    x->last_name = (int)int_max(x->last_name, part->last_name);
    x->divides |= part->divides;
}

static const sym *intern(sym_pool *pool, sym draft) {
    if (pool->status != PLI_OK) return &zero;
    int64_t key[4 + 2 * SYM_MAX_TERMS];
    size_t words = 0;
    key[words++] = (int64_t)draft.index << 8 | draft.kind;
    key[words++] = draft.constant;
    key[words++] = (intptr_t)draft.a;
    key[words++] = (intptr_t)draft.b;
    for (int i = 0; i < draft.term_count; i++) {
        key[words++] = draft.terms[i].coefficient;
        key[words++] = (intptr_t)draft.terms[i].monomial;
    }
    const sym *known = map_get(&pool->interned, key, words * sizeof *key);
    if (known) return known;

    draft.weight = draft.unfolded_weight = 1;
    draft.divides =
        (draft.kind == SYM_FLOOR_DIV || draft.kind == SYM_MOD) && !sym_is_constant(draft.b);
    if (draft.kind != SYM_LOOP) inherit(&draft, draft.a);
    inherit(&draft, draft.b);
    for (int i = 0; i < draft.term_count; i++) inherit(&draft, draft.terms[i].monomial);
    if (draft.weight > SYM_MAX_WEIGHT || draft.depth > SYM_MAX_DEPTH ||
        (draft.kind == SYM_NAME && pool->names.count == SYM_MAX_NAMES))
        return give_up(pool, "is too long");
    sym_derive_range(&draft);
    if (draft.min == draft.max && draft.kind != SYM_CONSTANT) return sym_constant(pool, draft.min);

    sym *x = allocate(pool, &draft);
    return x && map_put(&pool->interned, pool->memory, key, words * sizeof *key, x)
               ? x
               : give_up(pool, NULL);
}

const sym *sym_constant(sym_pool *pool, int64_t value) {
    return value ? intern(pool, (sym){.kind = SYM_CONSTANT, .constant = value}) : &zero;
}

const sym *sym_intern(sym_pool *pool, sym_kind kind, const sym *a, const sym *b) {
    return intern(pool, (sym){.kind = kind, .a = a, .b = b});
}

const sym *sym_loop(sym_pool *pool, int index, const sym *extent) {
    return intern(
        pool, (sym){.kind = SYM_LOOP, .index = index, .a = extent, .loops = (uint64_t)1 << index});
}

const sym *sym_symbol(sym_pool *pool, const char *name, int64_t min, int64_t max, int64_t divisor) {
    sym *x = allocate(pool, &(sym){.kind = SYM_SYMBOL,
                                   .index = pool->symbols.count,
                                   .name = name ? arena_string(pool->memory, name) : "_",
                                   .declared = name != NULL,
                                   .min = min,
                                   .max = max,
                                   .divisor = divisor,
                                   .weight = 1,
                                   .unfolded_weight = 1});
    if (!x || !x->name || !VEC_PUSH(pool->memory, &pool->symbols, x) ||
        (name && !map_put(&pool->by_name, pool->memory, name, strlen(name), x)))
        return give_up(pool, NULL);
    if (min == max) { /* a call still binds the symbol, but arithmetic sees a constant */
        x->constant = min;
        x->term_count = 0;
    }
    return x;
}

const sym *sym_find(const sym_pool *pool, const char *name, size_t length) {
    return map_get(&pool->by_name, name, length);
}

const sym *sym_local(sym_pool *pool, const char *name, int64_t min, int64_t max) {
    sym *x = (sym *)sym_symbol(pool, NULL, min, max, 1);
    if (x->kind == SYM_SYMBOL) x->name = name;
    return x;
}

static int compare(int64_t a, int64_t b) { return (a > b) - (a < b); }

int sym_order(const sym *a, const sym *b) {
    if (a == b || !a || !b) return (a != NULL) - (b != NULL);
    int order = compare(b->kind == SYM_PRODUCT, a->kind == SYM_PRODUCT);
    if (!order) order = compare(a->kind, b->kind);
    if (!order) order = compare(b->index, a->index);
    if (!order) order = compare(a->constant, b->constant);
    if (!order) order = compare(a->term_count, b->term_count);
    for (int i = 0; !order && a->kind == SYM_SUM && i < a->term_count; i++) {
        order = sym_order(a->terms[i].monomial, b->terms[i].monomial);
        if (!order) order = compare(a->terms[i].coefficient, b->terms[i].coefficient);
    }
    if (!order) order = sym_order(a->a, b->a);
    return order ? order : sym_order(a->b, b->b);
}

static void accumulate(sym_pool *pool, int64_t *total, int64_t a, int64_t b) {
    if (__builtin_add_overflow(*total, (__int128)a * b, total)) give_up(pool, "overflows 64 bits");
}

/* The index of the first term that does not sort before `monomial`. The search probes the last term
 * first, since terms mostly arrive in order. */
static int lower_bound(const sym_builder *sum, const sym *monomial) {
    int low = 0, high = sum->count;
    for (int probe = high - 1; low < high; probe = (low + high) / 2)
        if (sym_order(sum->terms[probe].monomial, monomial) < 0)
            low = probe + 1;
        else
            high = probe;
    return low;
}

void sym_builder_add(sym_builder *sum, int64_t coefficient, int64_t factor, const sym *monomial) {
    if (sum->pool->status != PLI_OK) return;
    if (!monomial) {
        accumulate(sum->pool, &sum->constant, coefficient, factor);
        return;
    }
    int at = lower_bound(sum, monomial);
    if (at == sum->count || sum->terms[at].monomial != monomial) {
        if (sum->count == SYM_MAX_TERMS) {
            give_up(sum->pool, "has too many terms");
            return;
        }
        memmove(&sum->terms[at + 1], &sum->terms[at],
                (size_t)(sum->count++ - at) * sizeof(sym_term));
        sum->terms[at] = (sym_term){0, monomial};
    }
    accumulate(sum->pool, &sum->terms[at].coefficient, coefficient, factor);
}

const sym *sym_builder_finish(sym_builder *sum) {
    int count = 0;
    for (int i = 0; i < sum->count; i++)
        if (sum->terms[i].coefficient) sum->terms[count++] = sum->terms[i];
    sum->count = count;
    if (count == 0) return sym_constant(sum->pool, sum->constant);
    if (count == 1 && sum->constant == 0 && sum->terms[0].coefficient == 1)
        return sum->terms[0].monomial;
    return intern(sum->pool, (sym){.kind = SYM_SUM,
                                   .constant = sum->constant,
                                   .term_count = count,
                                   .terms = sum->terms});
}

const sym *sym_monomial_product(sym_pool *pool, const sym *a, const sym *b) {
    if (!a || !b) return a ? a : b;
    if (sym_order(sym_first_factor(a), sym_first_factor(b)) > 0)
        return sym_monomial_product(pool, b, a);
    return sym_intern(pool, SYM_PRODUCT, sym_first_factor(a),
                      sym_monomial_product(pool, sym_other_factors(a), b));
}

bool sym_monomial_quotient(sym_pool *pool, const sym *m, const sym *divisor, const sym **quotient) {
    *quotient = m;
    if (!m || !divisor) return !divisor;
    if (sym_first_factor(m) == sym_first_factor(divisor))
        return sym_monomial_quotient(pool, sym_other_factors(m), sym_other_factors(divisor),
                                     quotient);
    if (!sym_monomial_quotient(pool, sym_other_factors(m), divisor, quotient)) return false;
    *quotient = sym_monomial_product(pool, sym_first_factor(m), *quotient);
    return true;
}

/* Adds x * factor * monomial. */
static void add_multiple(sym_builder *sum, const sym *x, int64_t factor, const sym *monomial) {
    if (factor == 0) return;
    if (x->constant) sym_builder_add(sum, x->constant, factor, monomial);
    for (int i = 0; i < x->term_count; i++)
        sym_builder_add(sum, x->terms[i].coefficient, factor,
                        sym_monomial_product(sum->pool, x->terms[i].monomial, monomial));
}

static const sym *combine(sym_pool *pool, const sym *a, const sym *b, int64_t factor) {
    sym_builder sum = {.pool = pool};
    add_multiple(&sum, a, 1, NULL);
    add_multiple(&sum, b, factor, NULL);
    return sym_builder_finish(&sum);
}

const sym *sym_add(sym_pool *pool, const sym *a, const sym *b) { return combine(pool, a, b, 1); }

const sym *sym_sub(sym_pool *pool, const sym *a, const sym *b) { return combine(pool, a, b, -1); }

const sym *sym_plus(sym_pool *pool, const sym *a, int64_t term) {
    return combine(pool, a, sym_constant(pool, term), 1);
}

const sym *sym_times(sym_pool *pool, const sym *a, int64_t factor) {
    return combine(pool, &zero, a, factor);
}

const sym *sym_mul(sym_pool *pool, const sym *a, const sym *b) {
    sym_builder sum = {.pool = pool};
    add_multiple(&sum, a, b->constant, NULL);
    for (int i = 0; i < b->term_count; i++)
        add_multiple(&sum, a, b->terms[i].coefficient, b->terms[i].monomial);
    return sym_builder_finish(&sum);
}

const sym *sym_product(sym_pool *pool, int count, const sym *const *factors) {
    const sym *product = sym_constant(pool, 1);
    for (int i = 0; i < count; i++) product = sym_mul(pool, product, factors[i]);
    return product;
}

bool sym_isolate(sym_pool *pool, const sym *x, const sym *atom, const sym **factor,
                 const sym **rest) {
    sym_builder with = {.pool = pool}, without = {.pool = pool, .constant = x->constant};
    for (int i = 0; i < x->term_count; i++) {
        const sym *quotient, *again;
        if (!sym_monomial_quotient(pool, x->terms[i].monomial, atom, &quotient))
            sym_builder_add(&without, x->terms[i].coefficient, 1, x->terms[i].monomial);
        else if (sym_monomial_quotient(pool, quotient, atom, &again))
            return false;
        else
            sym_builder_add(&with, x->terms[i].coefficient, 1, quotient);
    }
    *factor = sym_builder_finish(&with);
    *rest = sym_builder_finish(&without);
    return true;
}
