/* Walks over a sym's tree: searching, rewriting and evaluating. */
#include "sym/intern.h"

#include "base/scalar.h"

#include <string.h>

bool sym_any_atom(const sym *x, bool (*visit)(void *context, const sym *atom), void *context) {
    for (int i = 0; i < x->term_count; i++)
        for (const sym *m = x->terms[i].monomial; m; m = sym_other_factors(m)) {
            const sym *atom = sym_first_factor(m);
            if (visit(context, atom)) return true;
            for (int j = 0; j < atom->symbol_count; j++)
                if (visit(context, atom->symbols[j])) return true;
            if (atom->kind == SYM_LOOP || atom->kind == SYM_NAME) continue;
            if (atom->a && sym_any_atom(atom->a, visit, context)) return true;
            if (atom->b && sym_any_atom(atom->b, visit, context)) return true;
        }
    return false;
}

const sym *sym_rewrite(sym_pool *pool, const sym *x, const sym **names,
                       const sym *(*leaf)(void *context, const sym *atom), void *context) {
    if (x->kind == SYM_SYMBOL || x->kind == SYM_LOOP) return leaf(context, x);
    if (x->kind == SYM_NAME) {
        if (names && !names[x->index])
            names[x->index] = sym_name(pool, sym_rewrite(pool, x->a, names, leaf, context));
        return names ? names[x->index] : x;
    }
    if (x->kind == SYM_CONSTANT || x->kind == SYM_SUM) {
        const sym *sum = sym_constant(pool, x->constant);
        for (int i = 0; i < x->term_count; i++) {
            const sym *monomial = sym_rewrite(pool, x->terms[i].monomial, names, leaf, context);
            sum = sym_add(pool, sum, sym_times(pool, monomial, x->terms[i].coefficient));
        }
        return sum;
    }
    const sym *a = sym_rewrite(pool, x->a, names, leaf, context);
    return sym_combine(pool, x->kind, a, x->b ? sym_rewrite(pool, x->b, names, leaf, context) : a);
}

const sym *sym_combine(sym_pool *pool, sym_kind kind, const sym *a, const sym *b) {
    switch (kind) {
    case SYM_SUM: return sym_add(pool, a, b);
    case SYM_PRODUCT: return sym_mul(pool, a, b);
    case SYM_FLOOR_DIV: return sym_floor_div(pool, a, b);
    case SYM_MOD: return sym_mod(pool, a, b);
    case SYM_MIN: return sym_min(pool, a, b);
    case SYM_MAX: return sym_max(pool, a, b);
    case SYM_NONNEGATIVE: return sym_le(pool, sym_constant(pool, 0), a);
    default: return sym_eq(pool, a, sym_constant(pool, 0));
    }
}

typedef struct {
    int index;
    const sym *value;
} replacement;

static const sym *replace(void *context, const sym *atom) {
    const replacement *wanted = context;
    return atom->kind == SYM_LOOP && atom->index == wanted->index ? wanted->value : atom;
}

const sym *sym_replace_loop(sym_pool *pool, const sym *x, int index, const sym *value) {
    return x->loops >> index & 1 ? sym_rewrite(pool, x, NULL, replace, &(replacement){index, value})
                                 : x;
}

int64_t sym_apply(sym_kind kind, int64_t a, int64_t b, bool *overflow) {
    int64_t result = a;
    switch (kind) {
    case SYM_SUM: *overflow |= __builtin_add_overflow(a, b, &result); break;
    case SYM_PRODUCT: *overflow |= __builtin_mul_overflow(a, b, &result); break;
    case SYM_FLOOR_DIV: *overflow |= a == INT64_MIN && b == -1; return int_floor_div(a, b);
    case SYM_MOD: return int_mod(a, b);
    case SYM_MIN: return int_min(a, b);
    case SYM_MAX: return int_max(a, b);
    case SYM_NONNEGATIVE: return a >= 0;
    case SYM_IS_ZERO: return a == 0;
    default: break;
    }
    return result;
}

typedef struct {
    int64_t value;
    bool known;
} name_value;

typedef struct {
    const int64_t *symbols, *loops;
    name_value *names; /* by index */
    bool overflow;
} evaluation;

static int64_t evaluate(evaluation *e, const sym *x) {
    if (x->kind == SYM_SYMBOL) return e->symbols[x->index];
    if (x->kind == SYM_LOOP) return e->loops[x->index];
    if (x->kind == SYM_NAME) {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a size with a name has the table. */
        if (!e->names[x->index].known) e->names[x->index] = (name_value){evaluate(e, x->a), true};
        return e->names[x->index].value;
    }
    if (x->a) {
        int64_t a = evaluate(e, x->a);
        return sym_apply(x->kind, a, x->b ? evaluate(e, x->b) : 0, &e->overflow);
    }
    int64_t sum = x->constant;
    for (int i = 0; i < x->term_count; i++) {
        int64_t value = evaluate(e, x->terms[i].monomial);
        value = sym_apply(SYM_PRODUCT, x->terms[i].coefficient, value, &e->overflow);
        sum = sym_apply(SYM_SUM, sum, value, &e->overflow);
    }
    return sum;
}

/* This is a separate function so that only sizes with names pay for the table on the stack. */
static __attribute__((noinline)) int64_t evaluate_with_names(evaluation *e, const sym *x) {
    name_value names[SYM_MAX_NAMES];
    e->names = memset(names, 0, (size_t)x->last_name * sizeof *names);
    int64_t value = evaluate(e, x);
    e->names = NULL;
    return value;
}

int64_t sym_evaluate(const sym *x, const int64_t *symbols, const int64_t *loops, bool *overflow) {
    evaluation e = {symbols, loops, NULL, false};
    int64_t value = x->last_name ? evaluate_with_names(&e, x) : evaluate(&e, x);
    *overflow |= e.overflow;
    return value;
}
