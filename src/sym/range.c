/* Derives each sym's range by interval arithmetic, and a known divisor by gcds. */
#include "sym/intern.h"

#include "base/scalar.h"

/* Wide enough for any product of two bounds. A magnitude of UNBOUNDED or more is infinite. */
typedef __int128 bound;
typedef struct {
    bound min, max;
} interval;

#define UNBOUNDED ((bound)INT64_MAX)

static bound smaller(bound a, bound b) { return a < b ? a : b; }
static bound larger(bound a, bound b) { return a > b ? a : b; }

/* Widens an interval until each end is finite, or infinite in its own direction. */
static interval fit(bound min, bound max) {
    return (interval){larger(-UNBOUNDED, smaller(min, UNBOUNDED - 1)),
                      smaller(UNBOUNDED, larger(max, 1 - UNBOUNDED))};
}

static interval range_of(const sym *x) { return fit(x->min, x->max); }

static interval add(interval a, interval b) {
    return fit(a.min == -UNBOUNDED || b.min == -UNBOUNDED ? -UNBOUNDED : a.min + b.min,
               a.max == UNBOUNDED || b.max == UNBOUNDED ? UNBOUNDED : a.max + b.max);
}

static interval corners(interval a, interval b, bound (*apply)(bound, bound)) {
    bound w = apply(a.min, b.min), x = apply(a.min, b.max), y = apply(a.max, b.min),
          z = apply(a.max, b.max);
    return fit(smaller(smaller(w, x), smaller(y, z)), larger(larger(w, x), larger(y, z)));
}

static bound multiply(bound a, bound b) { return a * b; }

/* For b > 0. */
static bound divide(bound a, bound b) {
    if (a == UNBOUNDED || a == -UNBOUNDED) return a;
    return b == UNBOUNDED ? -(a < 0) : int_floor_div((int64_t)a, (int64_t)b);
}

/* A zero divisor gives 0, which the ranges of quotients and remainders include. */
static interval quotient(interval a, interval b) {
    if (b.min < 0) {
        bound magnitude = larger(-a.min, a.max);
        return fit(-magnitude, magnitude);
    }
    interval result = corners(a, (interval){larger(b.min, 1), larger(b.max, 1)}, divide);
    return b.min > 0 ? result : fit(smaller(result.min, 0), larger(result.max, 0));
}

static interval remainder_of(interval a, interval b) {
    bound max = b.max == UNBOUNDED ? UNBOUNDED : larger(b.max - 1, 0);
    return fit(b.min == -UNBOUNDED ? -UNBOUNDED : smaller(b.min + 1, 0),
               a.min >= 0 ? smaller(max, a.max) : max);
}

int64_t sym_gcd(int64_t a, int64_t b) {
    uint64_t x = a < 0 ? -(uint64_t)a : (uint64_t)a, y = b < 0 ? -(uint64_t)b : (uint64_t)b;
    while (y) {
        uint64_t rest = x % y;
        x = y;
        y = rest;
    }
    return x > INT64_MAX ? (int64_t)1 << 62 : (int64_t)x;
}

static int64_t divisor_of_product(int64_t a, int64_t b) {
    int64_t product;
    return sym_gcd(__builtin_mul_overflow(a, b, &product) ? a : product, 0);
}

static interval range_of_sum(sym *x) {
    interval range = fit(x->constant, x->constant);
    x->divisor = sym_gcd(x->constant, 0);
    for (int i = 0; i < x->term_count; i++) {
        sym_term term = x->terms[i];
        range = add(range, corners(fit(term.coefficient, term.coefficient), range_of(term.monomial),
                                   multiply));
        x->divisor =
            sym_gcd(x->divisor, divisor_of_product(term.coefficient, term.monomial->divisor));
    }
    return range;
}

static interval range_of_binary(sym *x) {
    interval a = range_of(x->a), b = range_of(x->b);
    x->divisor = sym_gcd(x->a->divisor, x->b->divisor);
    switch (x->kind) {
    case SYM_PRODUCT:
        x->divisor = divisor_of_product(x->a->divisor, x->b->divisor);
        return corners(a, b, multiply);
    case SYM_FLOOR_DIV: {
        bool exact = x->b->min > 0 && sym_is_constant(x->b) && x->a->divisor % x->b->constant == 0;
        x->divisor = exact ? x->a->divisor / x->b->constant : 1;
        return quotient(a, b);
    }
    case SYM_MOD: return remainder_of(a, b);
    case SYM_MIN: return (interval){smaller(a.min, b.min), smaller(a.max, b.max)};
    default: return (interval){larger(a.min, b.min), larger(a.max, b.max)};
    }
}

void sym_derive_range(sym *x) {
    interval range = {0, 1};
    x->divisor = 1;
    if (x->kind == SYM_CONSTANT || x->kind == SYM_SUM)
        range = range_of_sum(x);
    else if (x->kind == SYM_LOOP)
        range.max = !x->a || x->a->max == INT64_MAX ? UNBOUNDED : larger((bound)x->a->max - 1, 0);
    else if (x->b)
        range = range_of_binary(x);
    if (x->kind == SYM_NAME) {
        range = range_of(x->a);
        x->divisor = x->a->divisor;
    }
    x->min = range.min == -UNBOUNDED ? INT64_MIN : (int64_t)range.min;
    x->max = (int64_t)range.max;
}
