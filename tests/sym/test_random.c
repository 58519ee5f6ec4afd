/* Seeded random expressions, each built twice: as a sym, and as plain numbers at sample points. */
#include "base/memory.h"
#include "base/scalar.h"
#include "support/testing.h"
#include "sym/formula.h"

#include <inttypes.h>
#include <math.h>

enum { ROUNDS = 500, SYMBOLS = 4, LOOPS = 2, POINTS = 24, EXPRESSIONS = 28, LARGEST = 1 << 24 };

typedef struct {
    const sym *form;
    int64_t values[POINTS];
    uint32_t undefined; /* bit i: point i divides by zero, or is outside a loop */
} expression;

typedef struct {
    int64_t seed, draws;
    arena memory;
    sym_pool pool;
    int64_t symbols[POINTS][SYMBOLS], loops[POINTS][LOOPS];
    expression made[EXPRESSIONS];
    int count;
} world;

#define FOR_POINTS(point, undefined)             \
    for (int point = 0; point < POINTS; point++) \
        if (!((undefined) >> point & 1))

static int64_t draw(world *w, int64_t min, int64_t max) {
    return min + (int64_t)((uint64_t)random_bits(w->seed, w->draws++) % (uint64_t)(max - min + 1));
}

static void require(const world *w, bool holds, const char *what, const sym *a, const sym *b) {
    if (holds) return;
    text_buffer out = {0};
    sym_print(&out, a);
    text_add(&out, "  and  ");
    sym_print(&out, b);
    fail_msg("seed %" PRId64 ": %s: %s", w->seed, what, text_string(&out));
}

/* ---- Making expressions ---- */

static void add_symbol(world *w, int index) {
    int64_t divisor = draw(w, 0, 2) ? 1 : draw(w, 2, 6);
    int64_t low = draw(w, 0, 2) ? draw(w, 0, 1) : draw(w, -9, 4), high = low + draw(w, 0, 9);
    int64_t min = draw(w, 0, 7) ? low * divisor : INT64_MIN;
    int64_t max = draw(w, 0, 1) ? high * divisor : INT64_MAX;
    expression *x = &w->made[w->count++];
    x->form = sym_symbol(&w->pool, (char[]){(char)('a' + index), '\0'}, min, max, divisor);
    if (min == INT64_MIN) low -= 20;
    if (max == INT64_MAX) high += 20;
    FOR_POINTS(i, 0) {
        int64_t value = draw(w, 0, 2) ? draw(w, low, high) : draw(w, 0, 1) ? low : high;
        x->values[i] = w->symbols[i][index] = value * divisor;
    }
}

static expression constant(world *w, int64_t value) {
    expression x = {.form = sym_constant(&w->pool, value)};
    FOR_POINTS(i, 0) x.values[i] = value;
    return x;
}

static expression pick(world *w) { return w->made[draw(w, 0, w->count - 1)]; }

static void add_loop(world *w, int index) {
    expression extent = draw(w, 0, 3) ? pick(w) : constant(w, draw(w, 1, 12));
    expression x = {.form = sym_loop(&w->pool, index, extent.form), .undefined = extent.undefined};
    FOR_POINTS(i, 0) {
        int64_t last = extent.values[i] - 1;
        if (last < 0) x.undefined |= 1U << i;
        x.values[i] = w->loops[i][index] = last > 0 && draw(w, 0, 2) ? draw(w, 0, last) : last;
    }
    w->made[w->count++] = x;
}

typedef enum { ADD, SUB, MUL, DIV, MOD, MIN, MAX, LE, LT, EQ, NE } operation;

static const sym *(*const constructors[])(sym_pool *, const sym *, const sym *) = {
    sym_add, sym_sub, sym_mul, sym_floor_div, sym_mod, sym_min,
    sym_max, sym_le,  sym_lt,  sym_eq,        sym_ne};

/* Doubles hold these numbers exactly, and share no code with the library's division. */
static double apply(operation op, double a, double b) {
    switch (op) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return floor(a / b);
    case MOD: return a - b * floor(a / b);
    case MIN: return fmin(a, b);
    case MAX: return fmax(a, b);
    case LE: return a <= b;
    case LT: return a < b;
    case EQ: return a == b;
    default: return a != b;
    }
}

static expression combine(world *w, operation op, expression a, expression b) {
    expression x = {.form = constructors[op](&w->pool, a.form, b.form),
                    .undefined = a.undefined | b.undefined};
    FOR_POINTS(i, x.undefined) {
        double value = apply(op, (double)a.values[i], (double)b.values[i]);
        if (fabs(value) <= LARGEST)
            x.values[i] = (int64_t)value;
        else
            x.undefined |= 1U << i;
    }
    return x;
}

static expression operand(world *w) {
    return draw(w, 0, 2) ? pick(w) : constant(w, draw(w, -6, 12));
}

/* Some expressions are addresses such as reshapes make, since those have the most rewrites. */
static expression random_expression(world *w) {
    expression a = draw(w, 0, 9) ? pick(w) : operand(w);
    expression b = operand(w);
    if (draw(w, 0, 4)) return combine(w, (operation)draw(w, ADD, draw(w, 0, 2) ? MAX : NE), a, b);
    if (draw(w, 0, 2)) return combine(w, ADD, combine(w, MUL, a, b), pick(w));
    expression stride = draw(w, 0, 1) ? b : operand(w);
    expression rows = combine(w, MUL, combine(w, DIV, a, b), stride);
    return combine(w, ADD, rows, combine(w, MOD, a, b));
}

static void populate(world *w, bool with_loops) {
    for (int i = 0; i < SYMBOLS; i++) add_symbol(w, i);
    for (int loops = 0; w->count < EXPRESSIONS;) {
        if (with_loops && loops < LOOPS && w->count >= SYMBOLS + 3 * loops + 2)
            add_loop(w, loops++);
        expression x = random_expression(w);
        assert_int_equal(w->pool.status, PLI_OK);
        if (x.form->weight < 40 && __builtin_popcount(x.undefined) < POINTS)
            w->made[w->count++] = x;
    }
}

static void for_each_expression(bool with_loops, void (*check)(world *, const expression *)) {
    for (int seed = 0; seed < ROUNDS; seed++) {
        world w = {.seed = seed + with_loops * ROUNDS, .pool.memory = &w.memory};
        populate(&w, with_loops);
        for (int i = 0; i < w.count; i++) check(&w, &w.made[i]);
        assert_int_equal(w.pool.status, PLI_OK);
        arena_free(&w.memory);
    }
}

/* ---- Checks ---- */

static void has_values(const world *w, const sym *form, const expression *x, const char *what) {
    FOR_POINTS(i, x->undefined) {
        bool overflow = false;
        int64_t value = sym_evaluate(form, w->symbols[i], w->loops[i], &overflow);
        require(w, value == x->values[i] && !overflow, what, x->form, form);
        require(w, form->min <= value && value <= form->max, "range", x->form, form);
        require(w, form->divisor ? value % form->divisor == 0 : value == 0, "divisor", x->form,
                form);
    }
}

static void check_value(world *w, const expression *x) {
    has_values(w, x->form, x, "value");
    has_values(w, sym_recombine(&w->pool, x->form), x, "recombined");
}

TEST(simplified_forms_keep_their_value_range_and_divisor) {
    for_each_expression(false, check_value);
    for_each_expression(true, check_value);
}

static void check_proof(const world *w, pli_proof proof, operation op, const expression *a,
                        const expression *b) {
    FOR_POINTS(i, a->undefined | b->undefined) {
        bool holds = apply(op, (double)a->values[i], (double)b->values[i]) != 0;
        require(w, proof != (holds ? PLI_NO : PLI_YES), op == LE ? "<=" : "==", a->form, b->form);
    }
}

/* The hardest false claim is one that only just fails, so each pair is also shifted until it
 * does. */
static void check_proofs(world *w, const expression *a) {
    expression b = operand(w);
    check_proof(w, sym_prove_le(&w->pool, a->form, b.form), LE, a, &b);
    check_proof(w, sym_prove_eq(&w->pool, a->form, b.form), EQ, a, &b);
    int64_t excess = -LARGEST;
    FOR_POINTS(i, a->undefined | b.undefined) excess = int_max(excess, a->values[i] - b.values[i]);
    expression below = combine(w, ADD, b, constant(w, excess - 1));
    expression touching = combine(w, ADD, b, constant(w, excess));
    check_proof(w, sym_prove_le(&w->pool, a->form, below.form), LE, a, &below);
    check_proof(w, sym_prove_eq(&w->pool, a->form, touching.form), EQ, a, &touching);
}

TEST(no_proof_is_wrong) {
    for_each_expression(false, check_proofs);
    for_each_expression(true, check_proofs);
}

static void check_text(world *w, const expression *x) {
    text_buffer text = {0};
    sym_print(&text, x->form);
    const char *cursor = text_string(&text);
    const sym *parsed = sym_parse(&w->pool, &cursor, false);
    assert_made(parsed);
    assert_string_equal(cursor, "");
    text_free(&text);
    require(w, parsed == x->form, "parsing changed the form", x->form, parsed);
}

TEST(printing_and_parsing_give_the_same_sym) { for_each_expression(false, check_text); }

static void check_formula(world *w, const expression *x) {
    formula_code code = {.symbol_count = SYMBOLS};
    slot result = formula_of(&(formula_builder){&code, &w->memory, &w->memory, {0}}, x->form);
    int64_t *slots = ARENA_NEW(&w->memory, int64_t, formulas_slot_count(&code));
    FOR_POINTS(i, x->undefined) {
        for (int j = 0; j < SYMBOLS; j++) slots[j] = w->symbols[i][j];
        require(w, formulas_run(&code, slots) && slots[result] == x->values[i], "formula", x->form,
                x->form);
    }
}

TEST(formulas_compute_the_value) { for_each_expression(false, check_formula); }

static void check_replacement(world *w, const expression *x) {
    int point = (int)draw(w, 0, POINTS - 1);
    expression there = *x;
    there.undefined |= ~(1U << point);
    const sym *value = sym_constant(&w->pool, w->loops[point][LOOPS - 1]);
    const sym *replaced = sym_replace_loop(&w->pool, x->form, LOOPS - 1, value);
    assert_int_equal(replaced->loops >> (LOOPS - 1), 0);
    has_values(w, replaced, &there, "replaced");
}

TEST(replacing_a_loop_by_its_value_changes_nothing) {
    for_each_expression(true, check_replacement);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(simplified_forms_keep_their_value_range_and_divisor),
        cmocka_unit_test(no_proof_is_wrong),
        cmocka_unit_test(printing_and_parsing_give_the_same_sym),
        cmocka_unit_test(formulas_compute_the_value),
        cmocka_unit_test(replacing_a_loop_by_its_value_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
