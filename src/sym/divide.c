/* Simplifies floor divisions and remainders of symbolic integers. */
#include "sym/intern.h"

#include "base/scalar.h"

typedef struct {
    const sym *quotient, *remainder;
} division;

static int degree(const sym *monomial) {
    return monomial ? 1 + degree(sym_other_factors(monomial)) : 0;
}

static sym_term leading_term(const sym *x) {
    sym_term lead = {x->constant, NULL};
    for (int i = 0; i < x->term_count; i++)
        if (degree(x->terms[i].monomial) > degree(lead.monomial)) lead = x->terms[i];
    return lead;
}

/* a = quotient * b + remainder, taking out the terms that b's leading term divides. */
static division divide_terms(sym_pool *pool, const sym *a, const sym *b) {
    sym_term lead = leading_term(b);
    sym_builder sum = {.pool = pool};
    if (!lead.monomial) sum.constant = int_floor_div(a->constant, lead.coefficient);
    for (int i = 0; i < a->term_count; i++) {
        const sym *monomial;
        if (int_mod(a->terms[i].coefficient, lead.coefficient) == 0 &&
            sym_monomial_quotient(pool, a->terms[i].monomial, lead.monomial, &monomial))
            sym_builder_add(&sum, int_floor_div(a->terms[i].coefficient, lead.coefficient), 1,
                            monomial);
    }
    const sym *quotient = sym_builder_finish(&sum);
    return (division){quotient, sym_sub(pool, a, sym_mul(pool, quotient, b))};
}

const sym *sym_exact_quotient(sym_pool *pool, const sym *a, const sym *b) {
    if (sym_is(b, 0)) return NULL;
    division parts = divide_terms(pool, a, b);
    return sym_is(parts.remainder, 0) ? parts.quotient : NULL;
}

static bool is_remainder(sym_pool *pool, const sym *x, const sym *b) {
    return sym_is(x, 0) || (sym_prove_le(pool, sym_constant(pool, 0), x) == PLI_YES &&
                            sym_prove_le(pool, b, x) == PLI_NO);
}

static division divide(sym_pool *pool, const sym *a, const sym *b);

/* Divides by the constant b, once no term of `a` is a multiple of it. */
static division divide_by_constant(sym_pool *pool, const sym *a, const sym *b) {
    int64_t d = b->constant;
    for (int i = 0; i < a->term_count; i++) { /* (g*u + v) // (g*e) is u // e, if 0 <= v < g */
        const sym *g = sym_constant(pool, sym_gcd(a->terms[i].coefficient, d));
        if (g->constant <= 1) continue;
        division low = divide_terms(pool, a, g);
        if (!is_remainder(pool, low.remainder, g)) continue;
        division high = divide(pool, low.quotient, sym_constant(pool, d / g->constant));
        return (division){high.quotient,
                          sym_add(pool, sym_mul(pool, high.remainder, g), low.remainder)};
    }
    int64_t inner = a->b && sym_is_constant(a->b) ? a->b->constant : 0, both;
    division result;
    if (a->kind == SYM_FLOOR_DIV && inner > 0 && !__builtin_mul_overflow(inner, d, &both))
        result.quotient = sym_floor_div(pool, a->a, sym_constant(pool, both));
    else
        result.quotient = sym_intern(pool, SYM_FLOOR_DIV, a, b);
    if (a->divisor % d == 0)
        result.remainder = sym_constant(pool, 0);
    else if (a->kind == SYM_MOD && inner > 0 && inner % d == 0)
        result.remainder = sym_mod(pool, a->a, b);
    else
        result.remainder = sym_intern(pool, SYM_MOD, a, b);
    return result;
}

static division divide(sym_pool *pool, const sym *a, const sym *b) {
    if (sym_is(b, 0)) return (division){b, b};
    if (sym_is_constant(b) && b->constant < 0) {
        division mirrored = divide(pool, sym_times(pool, a, -1), sym_times(pool, b, -1));
        return (division){mirrored.quotient, sym_times(pool, mirrored.remainder, -1)};
    }
    division whole = divide_terms(pool, a, b);
    if (is_remainder(pool, whole.remainder, b)) return whole;
    if (!sym_is_constant(b)) {
        if (is_remainder(pool, a, b)) return (division){sym_constant(pool, 0), a};
        if (whole.remainder->weight > a->weight) whole = (division){sym_constant(pool, 0), a};
    }
    division rest;
    if (sym_is_constant(b))
        rest = divide_by_constant(pool, whole.remainder, b);
    else if (!sym_is(whole.quotient, 0)) /* b's other terms may have left more to take out */
        rest = divide(pool, whole.remainder, b);
    else
        rest = (division){sym_intern(pool, SYM_FLOOR_DIV, a, b), sym_intern(pool, SYM_MOD, a, b)};
    if (sym_is_constant(rest.quotient)) /* range analysis found its value */
        rest.remainder = sym_sub(pool, whole.remainder, sym_mul(pool, rest.quotient, b));
    return (division){sym_add(pool, whole.quotient, rest.quotient), rest.remainder};
}

const sym *sym_floor_div(sym_pool *pool, const sym *a, const sym *b) {
    return divide(pool, a, b).quotient;
}

const sym *sym_mod(sym_pool *pool, const sym *a, const sym *b) {
    return divide(pool, a, b).remainder;
}

static const sym *recombine_once(sym_pool *pool, const sym *x) {
    for (int i = 0; i < x->term_count; i++)
        for (const sym *m = x->terms[i].monomial; m; m = sym_other_factors(m)) {
            const sym *atom = sym_first_factor(m), *factor, *rest;
            if (atom->kind != SYM_MOD || !sym_isolate(pool, x, atom, &factor, &rest)) continue;
            const sym *whole = sym_mul(pool, sym_floor_div(pool, atom->a, atom->b), atom->b);
            const sym *folded =
                sym_add(pool, rest, sym_mul(pool, factor, sym_sub(pool, atom->a, whole)));
            if (folded->weight < x->weight) return folded;
        }
    return x;
}

const sym *sym_recombine(sym_pool *pool, const sym *x) {
    for (const sym *before = NULL; x != before;) {
        before = x;
        x = recombine_once(pool, x);
    }
    return x;
}
