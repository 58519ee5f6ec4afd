/* Symbolic integers, or "syms". They are interned sums of products, so equal forms are equal
 * pointers.
 *
 * Division rounds down, as in Python. Rewrites assume that no divisor is zero, which the caller
 * must ensure. A constructor never returns NULL. If memory runs out, or a result is too large, it
 * returns zero and sets the pool's `status`, which the pool's owner checks. */
#ifndef PLIANT_SYM_SYM_H
#define PLIANT_SYM_SYM_H

#include "base/map.h"
#include "base/text.h"

enum { SYM_MAX_LOOPS = 64 };

typedef enum {
    SYM_CONSTANT,
    SYM_SUM,
    SYM_PRODUCT,
    /* Atoms, from here on. */
    SYM_SYMBOL, /* bound once per call */
    SYM_LOOP,   /* the variable of a loop */
    SYM_FLOOR_DIV,
    SYM_MOD,
    SYM_MIN,
    SYM_MAX,
    SYM_NONNEGATIVE, /* a >= 0, as 0 or 1 */
    SYM_IS_ZERO,
    SYM_NAME, /* abbreviates the long size `a`, which has no loop variable */
} sym_kind;

typedef struct sym sym;

typedef struct {
    int64_t coefficient;
    const sym *monomial; /* an atom or a product */
} sym_term;

struct sym {
    sym_kind kind;
    /* Operands. A product is its first atom times the rest; a loop's `a` is its extent, or NULL. */
    const sym *a, *b;
    int index; /* of a symbol, a loop or a name */
    const char *name;
    bool declared; /* the user declared this symbol, so it can be looked up by name */

    /* Every kind can be read as constant + terms. */
    int64_t constant;
    int term_count;
    const sym_term *terms;

    int64_t min, max;    /* INT64_MIN and INT64_MAX mean unbounded */
    int64_t divisor;     /* the value is a multiple of this; 0 for the constant 0 */
    uint64_t loops;      /* bit i: depends on loop i */
    int weight;          /* the number of nodes in its tree; a name counts as one */
    int unfolded_weight; /* likewise with names unfolded; it saturates */
    int depth;           /* of its tree, with names unfolded */
    int last_name;       /* 1 + the highest index of a name in it, or 0 */
    bool divides;        /* it contains a division by something that is not constant */

    /* The symbols that a name depends on. */
    const sym *const *symbols;
    int symbol_count;
};

/* Initialise with {.memory = ...}. */
typedef struct {
    arena *memory;
    map interned, by_name;
    VEC(const sym *) symbols, names;
    pli_status status;
} sym_pool;

/* ---- Construction ---- */

const sym *sym_constant(sym_pool *pool, int64_t value);

/* A new symbol. With a NULL name it cannot be looked up. */
const sym *sym_symbol(sym_pool *pool, const char *name, int64_t min, int64_t max, int64_t divisor);
const sym *sym_find(const sym_pool *pool, const char *name, size_t length);

/* A new symbol whose name is only for messages.  */
const sym *sym_local(sym_pool *pool, const char *name, int64_t min, int64_t max);

/* Loop variable `index`, in [0, extent). A NULL extent promises only that it is not negative. */
const sym *sym_loop(sym_pool *pool, int index, const sym *extent);

const sym *sym_add(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_sub(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_mul(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_plus(sym_pool *pool, const sym *a, int64_t term);
const sym *sym_times(sym_pool *pool, const sym *a, int64_t factor);
const sym *sym_product(sym_pool *pool, int count, const sym *const *factors);
const sym *sym_floor_div(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_mod(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_min(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_max(sym_pool *pool, const sym *a, const sym *b);

/* Comparisons are 0 or 1, and constant where a proof exists. */
const sym *sym_le(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_lt(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_eq(sym_pool *pool, const sym *a, const sym *b);
const sym *sym_ne(sym_pool *pool, const sym *a, const sym *b);

/* Calls the constructor for `kind`. SYM_NONNEGATIVE and SYM_IS_ZERO ignore b. */
const sym *sym_combine(sym_pool *pool, sym_kind kind, const sym *a, const sym *b);

/* a / b if b divides it term by term, else NULL. */
const sym *sym_exact_quotient(sym_pool *pool, const sym *a, const sym *b);

/* ---- Names for long sizes ---- */

bool sym_is_long(const sym *x);

/* Returns x with its loop-free terms replaced by a name, if they are long. Call this on any size
 * that is computed from an earlier size that may be long. */
const sym *sym_abbreviate(sym_pool *pool, const sym *x);

/* A name for x, however short it is. */
const sym *sym_name(sym_pool *pool, const sym *x);

/* Whether the name depends only on declared symbols, so that its definition can be printed. */
bool sym_name_is_declared(const sym *name);

/* ---- Questions ---- */

static inline bool sym_is_constant(const sym *x) { return x->kind == SYM_CONSTANT; }
static inline bool sym_is(const sym *x, int64_t value) {
    return sym_is_constant(x) && x->constant == value;
}

pli_proof sym_prove_le(sym_pool *pool, const sym *a, const sym *b);
pli_proof sym_prove_eq(sym_pool *pool, const sym *a, const sym *b);

/* Splits x into *rest + *factor * atom, where neither part has `atom` as a factor. Returns false if
 * x has a higher power of `atom`. */
bool sym_isolate(sym_pool *pool, const sym *x, const sym *atom, const sym **factor,
                 const sym **rest);

/* A monomial is a linked list of atoms: these give its head, and its tail or NULL. */
static inline const sym *sym_first_factor(const sym *m) {
    return m->kind == SYM_PRODUCT ? m->a : m;
}
static inline const sym *sym_other_factors(const sym *m) {
    return m->kind == SYM_PRODUCT ? m->b : NULL;
}

/* Calls `visit` on each atom, nested ones included, until it returns true. Of a name's definition
 * it visits only the symbols. */
bool sym_any_atom(const sym *x, bool (*visit)(void *context, const sym *atom), void *context);

/* ---- Rewriting ---- */

/* Rebuilds x in `pool`, with each symbol and loop variable replaced by what `leaf` returns. `names`
 * memoises the result for each name of x's pool, by index, and starts as NULLs. If `names` is NULL,
 * names are left as they are. */
const sym *sym_rewrite(sym_pool *pool, const sym *x, const sym **names,
                       const sym *(*leaf)(void *context, const sym *atom), void *context);
const sym *sym_replace_loop(sym_pool *pool, const sym *x, int index, const sym *value);

/* Folds (x // d) * d + x % d back into x, which undoes a reshape in an address. */
const sym *sym_recombine(sym_pool *pool, const sym *x);

/* ---- Values and text ---- */

/* One operation on values. Overflow wraps, and sets *overflow. */
int64_t sym_apply(sym_kind kind, int64_t a, int64_t b, bool *overflow);
int64_t sym_evaluate(const sym *x, const int64_t *symbols, const int64_t *loops, bool *overflow);

/* These print in Python's syntax. sym_print_with_names writes names as $0, $1 and so on. sym_print
 * writes their definitions instead, unless x would be too long to read. */
typedef void sym_printer(text_buffer *out, const sym *x);
sym_printer sym_print, sym_print_with_names;

/* Parses an expression at *cursor and moves past it. If `declare` is set, unknown identifiers
 * become new non-negative symbols. On bad text, returns NULL and sets the thread's error. */
const sym *sym_parse(sym_pool *pool, const char **cursor, bool declare);

/* The length of the identifier at `string`; 0 if there is none. */
size_t sym_name_length(const char *string);

/* Sets the thread's error to the two phrases and a quotation from the unread `rest`. */
void sym_syntax_error(const char *problem, const char *detail, const char *rest);

#endif
