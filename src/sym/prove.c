/* Proves inequalities, and uses the proofs to simplify comparisons, min and max.
 *
 * To show x >= 0, replace one atom at a time by its worst case, until x's range decides it. */
#include "sym/intern.h"

/* Limits on one proof. A name's definition refers to earlier names, and unfolding more than a few
 * of them rarely helps. */
enum { PROOF_FUEL = 64, PROOF_UNFOLDINGS = 3 };

typedef struct {
    sym_pool *pool;
    int fuel, unfoldings_left;
} prover;

static bool is_nonnegative(prover *p, const sym *x);

/* The order of elimination: an atom goes before the atoms inside it or inside its definition, and a
 * loop variable before a symbol. */
static bool goes_before(const sym *a, const sym *b) {
    if (a->last_name != b->last_name) return a->last_name > b->last_name;
    if (a->weight != b->weight) return a->weight > b->weight;
    return a->kind > b->kind;
}

static const sym *atom_to_eliminate(const sym *x) {
    const sym *best = NULL;
    for (int i = 0; i < x->term_count; i++)
        for (const sym *m = x->terms[i].monomial; m; m = sym_other_factors(m)) {
            const sym *atom = sym_first_factor(m);
            if (!best || goes_before(atom, best)) best = atom;
        }
    return best;
}

static bool holds_at(prover *p, const sym *rest, const sym *factor, const sym *value) {
    return is_nonnegative(p, sym_add(p->pool, rest, sym_mul(p->pool, factor, value)));
}

/* rest + factor * (a // d), scaled by d, with d * (a // d) between a - d + 1 and a. */
static bool holds_for_quotient(prover *p, const sym *rest, const sym *factor, const sym *atom,
                               bool lowest) {
    int64_t d = atom->b->constant, slack = d - sym_gcd(atom->a->divisor, d);
    const sym *scaled_rest = sym_plus(p->pool, sym_times(p->pool, rest, d), d - 1);
    return holds_at(p, scaled_rest, factor, lowest ? sym_plus(p->pool, atom->a, -slack) : atom->a);
}

static bool holds_by_structure(prover *p, const sym *rest, const sym *factor, const sym *atom,
                               bool lowest) {
    switch (atom->kind) {
    case SYM_MIN:
    case SYM_MAX:
        if (lowest == (atom->kind == SYM_MAX))
            return holds_at(p, rest, factor, atom->a) || holds_at(p, rest, factor, atom->b);
        return holds_at(p, rest, factor, atom->a) && holds_at(p, rest, factor, atom->b);
    case SYM_FLOOR_DIV:
        if (sym_is_constant(atom->b) && atom->b->constant > 0)
            return holds_for_quotient(p, rest, factor, atom, lowest);
        return !lowest && atom->a->min >= 0 && holds_at(p, rest, factor, atom->a);
    case SYM_MOD:
        return !lowest &&
               ((atom->b->min > 0 && holds_at(p, rest, factor, sym_plus(p->pool, atom->b, -1))) ||
                (atom->a->min >= 0 && holds_at(p, rest, factor, atom->a)));
    case SYM_LOOP:
        return !lowest && atom->a && holds_at(p, rest, factor, sym_plus(p->pool, atom->a, -1));
    case SYM_NAME: return p->unfoldings_left-- > 0 && holds_at(p, rest, factor, atom->a);
    default: return false;
    }
}

static bool is_nonnegative(prover *p, const sym *x) {
    if (x->min >= 0) return true;
    if (x->max < 0 || p->fuel-- <= 0) return false;
    const sym *atom = atom_to_eliminate(x), *factor, *rest;
    if (!atom || !sym_isolate(p->pool, x, atom, &factor, &rest)) return false;
    bool lowest = factor->min >= 0; /* which end of the atom's range is the worst case */
    if (!lowest && factor->max > 0) return false;
    if (holds_by_structure(p, rest, factor, atom, lowest)) return true;
    int64_t end = lowest ? atom->min : atom->max;
    return end != INT64_MIN && end != INT64_MAX &&
           holds_at(p, rest, factor, sym_constant(p->pool, end));
}

/* If an expression grew too large during a proof, the proof fails, but that is not an error. */
static bool conclude(sym_pool *pool, bool proved) {
    proved &= pool->status == PLI_OK;
    if (pool->status != PLI_ERROR_MEMORY) pool->status = PLI_OK;
    return proved;
}

/* Whether a + gap <= b is certain. */
static bool proves(sym_pool *pool, const sym *a, int64_t gap, const sym *b) {
    if (pool->status != PLI_OK) return false;
    if (sym_is_constant(a) && sym_is_constant(b)) return (__int128)a->constant + gap <= b->constant;
    prover p = {pool, PROOF_FUEL, PROOF_UNFOLDINGS};
    return conclude(pool, is_nonnegative(&p, sym_plus(pool, sym_sub(pool, b, a), -gap)));
}

/* Whether a and b differ modulo some constant, as 2*n and 2*m + 1 do. */
static bool remainders_differ(sym_pool *pool, const sym *a, const sym *b) {
    if (pool->status != PLI_OK) return false;
    const sym *difference = sym_sub(pool, a, b);
    int64_t divisor = sym_sub(pool, difference, sym_constant(pool, difference->constant))->divisor;
    return conclude(pool, divisor > 1 && difference->constant % divisor != 0);
}

pli_proof sym_prove_le(sym_pool *pool, const sym *a, const sym *b) {
    if (a == b || proves(pool, a, 0, b)) return PLI_YES;
    return proves(pool, b, 1, a) ? PLI_NO : PLI_UNKNOWN;
}

pli_proof sym_prove_eq(sym_pool *pool, const sym *a, const sym *b) {
    pli_proof below = sym_prove_le(pool, a, b), above = sym_prove_le(pool, b, a);
    if (below == PLI_YES && above == PLI_YES) return PLI_YES;
    return below == PLI_NO || above == PLI_NO || remainders_differ(pool, a, b) ? PLI_NO
                                                                               : PLI_UNKNOWN;
}

const sym *sym_le(sym_pool *pool, const sym *a, const sym *b) {
    pli_proof proof = sym_prove_le(pool, a, b);
    if (proof != PLI_UNKNOWN) return sym_constant(pool, proof == PLI_YES);
    return sym_intern(pool, SYM_NONNEGATIVE, sym_sub(pool, b, a), NULL);
}

const sym *sym_lt(sym_pool *pool, const sym *a, const sym *b) {
    if (sym_is_constant(a) && sym_is_constant(b))
        return sym_constant(pool, a->constant < b->constant);
    return sym_le(pool, sym_plus(pool, a, 1), b);
}

static bool is_shifted_comparison(const sym *x) {
    if (x->term_count != 1 || x->terms[0].coefficient != 1) return false;
    sym_kind kind = x->terms[0].monomial->kind;
    return (kind == SYM_NONNEGATIVE || kind == SYM_IS_ZERO) &&
           (x->constant == 0 || x->constant == -1);
}

const sym *sym_eq(sym_pool *pool, const sym *a, const sym *b) {
    pli_proof proof = sym_prove_eq(pool, a, b);
    if (proof != PLI_UNKNOWN) return sym_constant(pool, proof == PLI_YES);
    const sym *difference = sym_sub(pool, a, b);
    if (difference->term_count && difference->terms[0].coefficient < 0)
        difference = sym_sub(pool, b, a);
    if (is_shifted_comparison(difference)) /* c == 1 is c, and c == 0 is 1 - c */
        return difference->constant ? difference->terms[0].monomial
                                    : sym_sub(pool, sym_constant(pool, 1), difference);
    return sym_intern(pool, SYM_IS_ZERO, difference, NULL);
}

const sym *sym_ne(sym_pool *pool, const sym *a, const sym *b) {
    return sym_sub(pool, sym_constant(pool, 1), sym_eq(pool, a, b));
}

/* Whether `kind` (min or max) of a and b is always a. */
static bool dominates(sym_pool *pool, sym_kind kind, const sym *a, const sym *b) {
    return kind == SYM_MIN ? proves(pool, a, 0, b) : proves(pool, b, 0, a);
}

/* In max(max(p, q) + k, other), q is redundant if other >= q + k. Dropping it keeps repeated
 * slicing from nesting ever deeper. */
static const sym *drop_redundant_operand(sym_pool *pool, sym_kind kind, const sym *x,
                                         const sym *other) {
    for (int i = 0; i < x->term_count; i++) {
        const sym *inner = x->terms[i].monomial;
        if (inner->kind != kind || x->terms[i].coefficient != 1) continue;
        const sym *rest = sym_sub(pool, x, inner);
        const sym *first = sym_add(pool, rest, inner->a), *second = sym_add(pool, rest, inner->b);
        if (dominates(pool, kind, other, first)) return second;
        if (dominates(pool, kind, other, second)) return first;
    }
    return x;
}

static const sym *extremum(sym_pool *pool, sym_kind kind, const sym *a, const sym *b) {
    if (a == b || dominates(pool, kind, a, b)) return a;
    if (dominates(pool, kind, b, a)) return b;
    const sym *simpler_a = drop_redundant_operand(pool, kind, a, b);
    const sym *simpler_b = drop_redundant_operand(pool, kind, b, simpler_a);
    if (simpler_a != a || simpler_b != b) return extremum(pool, kind, simpler_a, simpler_b);
    return sym_order(a, b) > 0 ? sym_intern(pool, kind, a, b) : sym_intern(pool, kind, b, a);
}

const sym *sym_min(sym_pool *pool, const sym *a, const sym *b) {
    return extremum(pool, SYM_MIN, a, b);
}

const sym *sym_max(sym_pool *pool, const sym *a, const sym *b) {
    return extremum(pool, SYM_MAX, a, b);
}
