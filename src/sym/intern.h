/* Constructors that do not simplify, for use inside src/sym only. */
#ifndef PLIANT_SYM_INTERN_H
#define PLIANT_SYM_INTERN_H

#include "sym/sym.h"

enum { SYM_MAX_TERMS = 128, SYM_MAX_WEIGHT = 4096 };

/* Walks recurse, and evaluating keeps a value for each name, so the stack bounds these. */
enum { SYM_MAX_DEPTH = 16384, SYM_MAX_NAMES = 8192 };

/* A sum being collected. Initialise with {.pool = ...}. */
typedef struct {
    sym_pool *pool;
    int64_t constant;
    int count;
    sym_term terms[SYM_MAX_TERMS];
} sym_builder;

/* Adds coefficient * factor * monomial, where a NULL monomial stands for 1. */
void sym_builder_add(sym_builder *sum, int64_t coefficient, int64_t factor, const sym *monomial);
const sym *sym_builder_finish(sym_builder *sum);

/* An atom or a product, whose operands are already in canonical form. */
const sym *sym_intern(sym_pool *pool, sym_kind kind, const sym *a, const sym *b);

/* Multiply and divide monomials, with NULL for 1. sym_monomial_quotient returns false if `divisor`
 * has a factor that `m` lacks. */
const sym *sym_monomial_product(sym_pool *pool, const sym *a, const sym *b);
bool sym_monomial_quotient(sym_pool *pool, const sym *m, const sym *divisor, const sym **quotient);

/* A total order that depends on structure alone, never on which sym was made first. */
int sym_order(const sym *a, const sym *b);

/* Fills in min, max and divisor from the operands. */
void sym_derive_range(sym *x);
int64_t sym_gcd(int64_t a, int64_t b);

#endif
