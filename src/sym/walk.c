/* Walks over a sym's tree: searching, rewriting and evaluating. */
#include "sym/sym.h"

#include "base/scalar.h"

bool sym_any_atom(const sym *x, bool (*visit)(void *context, const sym *atom), void *context) {
    for (int i = 0; i < x->term_count; i++)
        for (const sym *m = x->terms[i].monomial; m; m = sym_other_factors(m)) {
            const sym *atom = sym_first_factor(m);
            if (visit(context, atom)) return true;
            if (atom->kind == SYM_LOOP) continue;
            if (atom->a && sym_any_atom(atom->a, visit, context)) return true;
            if (atom->b && sym_any_atom(atom->b, visit, context)) return true;
        }
    return false;
}

const sym *sym_rewrite(sym_pool *pool, const sym *x,
                       const sym *(*leaf)(void *context, const sym *atom), void *context) {
    if (x->kind == SYM_SYMBOL || x->kind == SYM_LOOP) return leaf(context, x);
    if (x->kind == SYM_CONSTANT || x->kind == SYM_SUM) {
        const sym *sum = sym_constant(pool, x->constant);
        for (int i = 0; i < x->term_count; i++) {
            const sym *monomial = sym_rewrite(pool, x->terms[i].monomial, leaf, context);
            sum = sym_add(pool, sum, sym_times(pool, monomial, x->terms[i].coefficient));
        }
        return sum;
    }
    const sym *a = sym_rewrite(pool, x->a, leaf, context);
    return sym_combine(pool, x->kind, a, x->b ? sym_rewrite(pool, x->b, leaf, context) : a);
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
    return x->loops >> index & 1 ? sym_rewrite(pool, x, replace, &(replacement){index, value}) : x;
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

int64_t sym_evaluate(const sym *x, const int64_t *symbols, const int64_t *loops, bool *overflow) {
    if (x->kind == SYM_SYMBOL) return symbols[x->index];
    if (x->kind == SYM_LOOP) return loops[x->index];
    if (x->a) {
        int64_t a = sym_evaluate(x->a, symbols, loops, overflow);
        return sym_apply(x->kind, a, x->b ? sym_evaluate(x->b, symbols, loops, overflow) : 0,
                         overflow);
    }
    int64_t sum = x->constant;
    for (int i = 0; i < x->term_count; i++) {
        int64_t value = sym_evaluate(x->terms[i].monomial, symbols, loops, overflow);
        sum = sym_apply(SYM_SUM, sum,
                        sym_apply(SYM_PRODUCT, x->terms[i].coefficient, value, overflow), overflow);
    }
    return sum;
}
