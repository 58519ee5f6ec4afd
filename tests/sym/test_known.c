/* Simplifications and proofs that the compiler counts on, and the limits of syms. */
#include "base/memory.h"
#include "support/testing.h"
#include "sym/formula.h"

#include <string.h>

static arena memory;
static sym_pool pool;

static const sym *try_parse(const char *text) { return sym_parse(&pool, &text, false); }

static const sym *parse(const char *text) {
    const sym *x = sym_parse(&pool, &text, false);
    assert_made(x);
    assert_string_equal(text, "");
    return x;
}

static const char *show(const sym *x) {
    text_buffer out = {0};
    sym_print(&out, x);
    const char *shown = arena_string(&memory, text_string(&out));
    text_free(&out);
    return shown;
}

/* n and m are sizes, p is positive, z is anything, w is a multiple of 8 up to 64, and two is 2. */
static int set_up(void **state) {
    (void)state;
    pool = (sym_pool){.memory = &memory};
    sym_symbol(&pool, "n", 0, INT64_MAX, 1);
    sym_symbol(&pool, "m", 0, INT64_MAX, 1);
    sym_symbol(&pool, "p", 1, INT64_MAX, 1);
    sym_symbol(&pool, "z", INT64_MIN, INT64_MAX, 1);
    sym_symbol(&pool, "w", 8, 64, 8);
    sym_symbol(&pool, "two", 2, 2, 1);
    return pool.status != PLI_OK;
}

static int tear_down(void **state) {
    (void)state;
    arena_free(&memory);
    return 0;
}

TEST(equal_values_get_one_form) {
    static const char *const pairs[][2] = {
        {"n + m - n", "m"},
        {"(n + 1)*(n - 1)", "n*n - 1"},
        {"m*n*p", "p*(n*m)"},
        {"(2 - 5) // 4", "-1"},
        {"(2 - 5) % 4", "1"},
        {"7 // -2", "-4"},
        {"7 % -2", "-1"},
        {"(6*z + 7) // 3", "2*z + 2"},
        {"(6*z + 7) % 3", "1"},
        {"z // 2 // 3", "z // 6"},
        {"z % 6 % 3", "z % 3"},
        {"(4*z + n % 4) // 8", "z // 2"},
        {"n*p // p", "n"},
        {"(n*p + m % p) // p", "n"},
        {"(n*p + n) // (p + 1)", "n"},
        {"w % 4", "0"},
        {"w // 65", "0"},
        {"min(n, n + m)", "n"},
        {"max(n, m)", "max(m, n)"},
        {"min(w, 100)", "w"},
        {"max(max(n - 1, 0) - 1, 0)", "max(n - 2, 0)"},
        {"(n < m)", "(m >= n + 1)"},
        {"(n == m)", "(m == n)"},
        {"((n < m) != 1)", "1 - (n < m)"},
        {"(((n < m) == 0) == 0)", "(n < m)"},
        {"min(min(min(n, 11), 7), 3)", "min(n, 3)"},
        {"n*n % (n + 5)", "25 % (n + 5)"},
        {"(p > 0) + (n != -1)", "2"},
        {"n*two*two", "4*n"},
    };
    for (int i = 0; i < COUNT_OF(pairs); i++)
        assert_string_equal(show(parse(pairs[i][0])), show(parse(pairs[i][1])));
}

TEST(printing_reads_like_python) {
    static const char *const texts[] = {"2*n + 1",    "5 - n",     "(n + 3) // 4", "-(n // 2)",
                                        "n // (2*p)", "3*(n % p)", "min(n, 6)",    "(z >= 0)"};
    for (int i = 0; i < COUNT_OF(texts); i++) assert_string_equal(show(parse(texts[i])), texts[i]);
}

TEST(proofs_say_yes_no_or_unknown) {
    static const struct {
        const char *a, *b;
        pli_proof at_most, equal;
    } claims[] = {
        {"n", "n + m", PLI_YES, PLI_UNKNOWN},
        {"n + p", "n", PLI_NO, PLI_NO},
        {"n", "m", PLI_UNKNOWN, PLI_UNKNOWN},
        {"0", "z", PLI_UNKNOWN, PLI_UNKNOWN},
        {"n", "n*p", PLI_YES, PLI_UNKNOWN},
        {"n // 2", "n", PLI_YES, PLI_UNKNOWN},
        {"z // 2", "z", PLI_UNKNOWN, PLI_UNKNOWN},
        {"z", "(z + 3) // 4 * 4", PLI_YES, PLI_UNKNOWN},
        {"p", "z % p", PLI_NO, PLI_NO},
        {"min(n, m)", "max(n, z)", PLI_YES, PLI_UNKNOWN},
        {"min(n, 6) + max(n - 6, 0)", "n", PLI_YES, PLI_UNKNOWN},
        {"w // 8 * 8", "w", PLI_YES, PLI_YES},
        {"2*n", "2*m + 1", PLI_UNKNOWN, PLI_NO},
        {"w", "12", PLI_UNKNOWN, PLI_NO},
        {"w", "64", PLI_YES, PLI_UNKNOWN},
        {"9223372036854775807", "-9223372036854775808", PLI_NO, PLI_NO},
        /* Their difference overflows, which is no proof and no error. */
        {"z + 9223372036854775807", "n - 5", PLI_UNKNOWN, PLI_UNKNOWN},
    };
    for (int i = 0; i < COUNT_OF(claims); i++) {
        const sym *a = parse(claims[i].a), *b = parse(claims[i].b);
        pli_proof equal = sym_prove_eq(&pool, a, b);
        if (sym_prove_le(&pool, a, b) != claims[i].at_most || equal != claims[i].equal ||
            pool.status != PLI_OK)
            fail_msg("%s against %s", claims[i].a, claims[i].b);
    }
}

TEST(an_address_splits_back_into_its_loop_variables) {
    const sym *n = parse("n"), *m = parse("m");
    const sym *row = sym_loop(&pool, 0, n), *column = sym_loop(&pool, 1, m);
    const sym *address = sym_add(&pool, sym_mul(&pool, row, m), column);
    assert_ptr_equal(sym_floor_div(&pool, address, m), row);
    assert_ptr_equal(sym_mod(&pool, address, m), column);
    assert_int_equal(sym_prove_le(&pool, parse("n*m"), address), PLI_NO);
    assert_int_equal(sym_prove_le(&pool, column, n), PLI_UNKNOWN);
}

TEST(recombining_undoes_a_reshape) {
    assert_ptr_equal(sym_recombine(&pool, parse("z // p * p + z % p")), parse("z"));
    assert_ptr_equal(sym_recombine(&pool, parse("z // 12 * 24 + z // 4 % 3 * 8 + z % 4 * 2 + m")),
                     parse("2*z + m"));
}

TEST(exact_quotients_exist_only_term_by_term) {
    assert_ptr_equal(sym_exact_quotient(&pool, parse("6*n*m + 3*m"), parse("3*m")),
                     parse("2*n + 1"));
    assert_null(sym_exact_quotient(&pool, parse("6*n"), parse("4")));
    assert_null(sym_exact_quotient(&pool, parse("n"), parse("0")));
}

TEST(the_ends_of_the_integers_survive_as_text) {
    const sym *lowest = sym_constant(&pool, INT64_MIN), *n = parse("n");
    const sym *extremes[] = {lowest, sym_constant(&pool, INT64_MAX), sym_add(&pool, n, lowest),
                             sym_add(&pool, parse("m"), sym_mul(&pool, n, lowest))};
    for (int i = 0; i < COUNT_OF(extremes); i++)
        assert_ptr_equal(parse(show(extremes[i])), extremes[i]);
}

static void assert_unparsed(const char *text, const char *message) {
    assert_null(try_parse(text));
    assert_error_has(message);
    pool.status = PLI_OK;
}

TEST(overflow_while_building_is_an_error) {
    assert_unparsed("9223372036854775807 + 1", "overflows 64 bits");
    assert_unparsed("4294967296*n*4294967296", "overflows 64 bits");
    assert_unparsed("-9223372036854775808 // -1", "overflows 64 bits");
    assert_unparsed("n // (9223372036854775807 + 1)", "overflows 64 bits");
    assert_unparsed("9223372036854775808", "too large");
}

TEST(overflow_while_evaluating_is_reported) {
    static const struct {
        const char *text;
        int64_t z;
        bool overflows;
    } cases[] = {{"z*z", 3037000499, false},       {"z*z", 3037000500, true},
                 {"z + 1", INT64_MAX - 1, false},  {"z + 1", INT64_MAX, true},
                 {"-z", INT64_MIN, true},          {"z // (n - 1)", INT64_MIN, true},
                 {"z % (n - 1)", INT64_MIN, false}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const sym *x = parse(cases[i].text);
        int64_t slots[32] = {0};
        slots[parse("z")->index] = cases[i].z;
        bool overflow = false;
        sym_evaluate(x, slots, NULL, &overflow);
        assert_int_equal(overflow, cases[i].overflows);
        formula_code code = {.symbol_count = pool.symbols.count};
        formula_of(&(formula_builder){&code, &memory, &memory, {0}}, x);
        assert_int_equal(formulas_run(&code, slots), !cases[i].overflows);
    }
}

TEST(runaway_growth_is_an_error) {
    const sym *sum = parse("n + m + p + z + 1"), *power = sum;
    for (int i = 0; i < 8; i++) power = sym_mul(&pool, power, sum);
    assert_int_equal(pool.status, PLI_ERROR_ARGUMENT);
    assert_error_has("too many terms");

    pool.status = PLI_OK;
    const sym *nested = parse("z");
    for (int i = 0; i < 40; i++) nested = sym_floor_div(&pool, sym_mod(&pool, nested, sum), nested);
    assert_int_equal(pool.status, PLI_ERROR_ARGUMENT);
    assert_error_has("too long");
}

TEST(bad_text_says_where) {
    assert_unparsed("n + ", "expected a size at the end");
    assert_unparsed("(n + 1]", "expected ) at \"]\"");
    assert_unparsed("min(n)", "expected a comma");
    assert_unparsed("n + other", "unknown symbol at \"other\"");
    assert_unparsed("n // (m - m)", "division by zero");
    char deep[5000] = {0};
    assert_unparsed(memset(deep, '(', sizeof deep - 1), "too deeply nested");
}

TEST(a_name_may_have_any_length) {
    char name[1000] = {0};
    const char *cursor = memset(name, 'x', sizeof name - 1);
    const sym *declared = sym_parse(&pool, &cursor, true);
    assert_made(declared);
    assert_ptr_equal(parse(name), declared);
    assert_int_equal(declared->min, 0);
}

#define WITH_POOL(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_POOL(equal_values_get_one_form),
        WITH_POOL(printing_reads_like_python),
        WITH_POOL(proofs_say_yes_no_or_unknown),
        WITH_POOL(an_address_splits_back_into_its_loop_variables),
        WITH_POOL(recombining_undoes_a_reshape),
        WITH_POOL(exact_quotients_exist_only_term_by_term),
        WITH_POOL(the_ends_of_the_integers_survive_as_text),
        WITH_POOL(overflow_while_building_is_an_error),
        WITH_POOL(overflow_while_evaluating_is_reported),
        WITH_POOL(runaway_growth_is_an_error),
        WITH_POOL(bad_text_says_where),
        WITH_POOL(a_name_may_have_any_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
