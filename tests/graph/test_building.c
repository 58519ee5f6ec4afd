/* What constructors say about mistakes, which dtypes they give, and what they prove. */
#include "support/running.h"

#include "graph/graph.h"

#include <string.h>

/* `statement` fails in a new graph `g` that has x, ids and n. */
#define assert_rejected(statement, ...)                   \
    do {                                                  \
        g = rig_graph(r);                                 \
        x = pli_input(g, "x", "f32[n,6]");                \
        ids = pli_input(g, "ids", "i64[n]");              \
        n = pli_dim(x, 0);                                \
        statement;                                        \
        assert_refused(pli_graph_status(g), __VA_ARGS__); \
    } while (0)

RIG_TEST(an_error_shows_scopes_names_and_types) {
    pli_value *h = pli_name(pli_neg(pli_input(g, "x", "f32[n,768]")), "h");
    pli_scope_push(g, "block%d", 3);
    pli_scope_push(g, "attention");
    pli_scope_pop(g);
    pli_scope_push(g, "mlp");
    assert_null(pli_matmul(h, pli_state(g, "w_up", "f32[3072,768]")));
    assert_string_equal(pli_last_error(), "block3/mlp: matmul: inner sizes differ (768 and 3072)\n"
                                          "  h     f32[n,768]\n"
                                          "  w_up  f32[3072,768]");
}

RIG_TEST(the_first_error_reaches_compile_through_nulls) {
    pli_value *x = pli_input(g, "x", "f32[n,6]");
    pli_value *y = pli_softmax(pli_add(x, pli_sum(x, 2)), -1);
    y = pli_concat(0, PLI_VALUES(pli_rms_norm(y, NULL, 1e-5), pli_slice(y, 0, NULL, NULL, 1)));
    assert_null(pli_attention(y, y, y, NULL));
    assert_null(pli_neg(x));
    assert_null(pli_graph_fail(g, "a later mistake"));
    pli_output(g, "y", y);
    pli_require(pli_lt(pli_dim(y, 0), pli_int(g, 4)), "y");
    assert_int_equal(pli_rank(y) + pli_dtype_of(y), 0);
    pli_fail(PLI_ERROR_IO, "something else");
    assert_null(pli_compile(g, NULL));
    assert_refused(pli_last_status(), "sum: axis 2 is out of range for rank 2");
    assert_null(pli_graph_print(g));
}

TEST(a_null_graph_gives_null_values) {
    pli_scope_push(NULL, "scope");
    pli_scope_pop(NULL);
    assert_null(pli_input(NULL, "x", "f32"));
    assert_null(pli_size(NULL, "n", 0, 1));
    assert_null(
        pli_assign(pli_state(NULL, "s", "f32"), pli_add(pli_int(NULL, 1), pli_float(NULL, 1))));
    assert_null(pli_concat(0, 0, NULL));
    assert_int_equal(pli_prove(NULL), PLI_UNKNOWN);
    pli_output(NULL, "y", NULL);
    assert_null(pli_compile(NULL, NULL));
    assert_error_has("the graph is NULL");
}

RIG_TEST(bad_declarations_are_rejected) {
    pli_value *x, *ids, *n;
    assert_rejected(pli_input(g, "y", "float[3]"), "y: bad type \"float[3]\"", "expected bool");
    assert_rejected(pli_input(g, "y", "f32[3,]"), "expected a size");
    assert_rejected(pli_input(g, "y", "f32[3]x"), "unexpected \"x\"");
    assert_rejected(pli_input(g, "y", "f32[1,1,1,1,1,1,1,1,1]"), "limit of 8");
    assert_rejected(pli_input(g, "y", "f32[-1]"), "-1 is negative");
    assert_rejected(pli_input(g, "y", NULL), "bad type");
    assert_rejected(pli_input(g, NULL, "f32"), "needs a name");
    assert_rejected(pli_input(g, "x", "f32"), "the input x already exists");
    assert_rejected(pli_size(g, "n", 0, 9), "the symbol n already exists");
    assert_rejected(pli_size(g, "a b", 0, 9), "unlike \"a b\"");
    assert_rejected(pli_symbol(g, "m", 5, 4, 1), "from 5 to 4");
    assert_rejected((pli_state(g, "s", "f32"), pli_state(g, "s", "f64")), "s already has another");
    assert_rejected((pli_output(g, "y", n), pli_output(g, "y", ids)), "output y already exists");
    assert_rejected(pli_output(g, "y", NULL), "the output y is NULL");
    assert_rejected(pli_assign(x, x), "only a value from pli_state");
    assert_rejected(pli_assign(pli_state(g, "s", "f16[n,6]"), x), "dtype and shape", "f16[n,6]");
    assert_rejected(pli_assign(pli_state(g, "s", "f32[n,5]"), x), "sizes differ (5 and 6)");
    assert_rejected(for (int i = 0; i < 2; i++) pli_assign(pli_state(g, "s", "i64"), n),
                    "s is assigned twice");
}

RIG_TEST(bad_operands_are_rejected) {
    pli_value *x, *ids, *n, *foreign = pli_input(g, "foreign", "i64");
    assert_rejected(pli_add(x, NULL), "add: operand 2 is NULL");
    assert_rejected(pli_add(x, foreign), "add: operand 2 belongs to another graph");
    assert_rejected(pli_slice(x, 0, foreign, NULL, 1), "a size of this graph");
    assert_rejected(pli_gt(x, pli_input(g, "y", "f32[5]")), "gt: sizes differ", "x  f32[n,6]");
    assert_rejected(pli_and(x, x), "and does not take f32");
    assert_rejected(pli_where(ids, n, n), "must be bool, not i64");
    assert_rejected(pli_cast(x, (pli_dtype)99), "99 is not a dtype");
    assert_rejected(pli_mod(n, pli_sub(n, n)), "division by zero");
    assert_rejected(pli_mul(pli_int(g, INT64_MAX), pli_int(g, 2)), "mul:", "overflows 64 bits");
    assert_rejected(pli_arange(n, pli_sum(ids, 0)), "arange: stop must be a size");
    assert_rejected(pli_reshape(x, PLI_VALUES(pli_int(g, -1), pli_int(g, -1))), "only one size");
    assert_rejected(pli_unflatten(x, 1, PLI_VALUES(pli_int(g, -1), pli_int(g, 4))),
                    "6 does not divide by 4");
    assert_rejected(pli_permute(x, PLI_AXES(1, 1)), "axis 1 is given twice");
    assert_rejected(pli_squeeze(x, 1), "axis 1 does not have size 1");
    assert_rejected(pli_expand(x, PLI_VALUES(n)), "rank 2 does not broadcast to rank 1");
    assert_rejected(pli_slice(x, 0, NULL, NULL, 0), "the step cannot be 0");
    assert_rejected(pli_narrow(x, 1, pli_int(g, 4), pli_int(g, 3)), "[4, 7)", "size 6");
    assert_rejected(pli_concat(0, PLI_VALUES(x, ids)), "concat:", "rank");
    assert_rejected(pli_pad(x, 0, pli_int(g, -1), n, n), "pad: the size -1 is negative");
    assert_rejected(pli_gather(x, 0, x), "indices must be integer");
    assert_rejected(pli_gather(x, 1, pli_int(g, 6)), "gather: index", "outside [0, 6)");
    assert_rejected(pli_matmul(x, n), "an operand is a scalar");
    assert_rejected(pli_argmax(pli_input(g, "y", "f32[0]"), 0), "the axis is empty");
    assert_rejected(pli_rope(x, ids, ids), "rope: expected x [..., heads, d]");
    assert_rejected(pli_attention(x, x, x, NULL), "attention: q, k and v need axes");
    assert_rejected(pli_require(pli_lt(n, pli_int(g, 0)), "room"), "room: this can never hold");
    assert_rejected(pli_require(pli_lt(ids, n), "room"), "must compare sizes");
    assert_rejected(for (int i = 0; i < 7; i++) x = pli_unsqueeze(x, 0), "rank 9");
}

RIG_TEST(scopes_may_nest_deeply_and_be_popped_too_often) {
    for (int i = 0; i < 1000; i++) pli_scope_push(g, "deep");
    for (int i = 0; i < 1001; i++) pli_scope_pop(g);
    pli_scope_push(g, "top");
    pli_graph_fail(g, "mistake %d", 7);
    assert_string_equal(pli_last_error(), "top: mistake 7");
}

RIG_TEST(a_symbol_needs_a_source) {
    pli_output(g, "y", pli_input(g, "x", "f32[2*n]"));
    assert_null(pli_compile(g, NULL));
    assert_error_has("nothing gives the symbol n its value");
}

static pli_value *operand(pli_graph *g, const char *name, const char *type) {
    if (strcmp(type, "size") == 0) return pli_size(g, name, 1, 9);
    return strcmp(type, "literal") == 0 ? pli_float(g, 2.5) : pli_input(g, name, type);
}

RIG_TEST(dtypes_promote_as_in_pytorch) {
    static const struct {
        pli_value *(*op)(pli_value *, pli_value *);
        const char *a, *b, *result;
    } cases[] = {
        {pli_add, "i32[2]", "i64[2]", "i64"},     {pli_add, "bool[2]", "i32[2]", "i32"},
        {pli_add, "i64[2]", "f16[2]", "f16"},     {pli_add, "f16[2]", "bf16[2]", "f32"},
        {pli_add, "f32[2]", "f64[2]", "f64"},     {pli_add, "f16[2]", "f64", "f16"},
        {pli_add, "i32[2]", "i64", "i32"},        {pli_add, "i64[2]", "f64", "f64"},
        {pli_add, "f32", "f64", "f64"},           {pli_mul, "bf16[2]", "literal", "bf16"},
        {pli_mul, "f16", "literal", "f16"},       {pli_mul, "i64[2]", "literal", "f32"},
        {pli_mul, "i32[2]", "size", "i32"},       {pli_mul, "bool[2]", "size", "i64"},
        {pli_div, "i64[2]", "i32[2]", "f32"},     {pli_div, "f16[2]", "size", "f16"},
        {pli_floor_div, "i32[2]", "size", "i32"}, {pli_lt, "f16[2]", "i64[2]", "bool"},
        {pli_max, "bool[2]", "bool[2]", "bool"},  {pli_xor, "bool[2]", "i32[2]", "i32"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        g = rig_graph(r);
        pli_value *a = operand(g, "a", cases[i].a), *b = operand(g, "b", cases[i].b);
        assert_string_equal(pli_dtype_name(pli_dtype_of(cases[i].op(a, b))), cases[i].result);
        assert_string_equal(pli_dtype_name(pli_dtype_of(cases[i].op(b, a))), cases[i].result);
    }
}

RIG_TEST(only_a_literal_1_broadcasts) {
    pli_value *a = pli_input(g, "a", "f32[n]"), *b = pli_input(g, "b", "f32[m]");
    pli_output(g, "y", pli_add(pli_add(a, b), pli_input(g, "c", "f32[1]")));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1, 2), F32S(10, 20), F32S(100)));
    assert_output(r, 0, "f32[2] 111 122");
    assert_refused(RUN(r, F32S(1, 2), F32S(10), F32S(100)), "add(a)", "n = 2", "m = 1");
}

RIG_TEST(proofs_use_declared_ranges_and_divisors) {
    pli_value *n = pli_symbol(g, "n", 8, 64, 8), *zero = pli_int(g, 0);
    assert_int_equal(pli_prove(pli_eq(pli_mod(n, pli_int(g, 4)), zero)), PLI_YES);
    assert_int_equal(pli_prove(pli_gt(n, pli_int(g, 64))), PLI_NO);
    assert_int_equal(pli_prove(pli_gt(n, pli_int(g, 8))), PLI_UNKNOWN);
    assert_int_equal(pli_prove(pli_or(pli_gt(n, pli_int(g, 8)), pli_not(pli_le(n, zero)))),
                     PLI_YES);
    int64_t value;
    assert_true(pli_constant_size(pli_sub(pli_add(n, pli_int(g, 3)), n), &value) && value == 3);
    assert_false(pli_constant_size(n, &value));
}

RIG_TEST(a_failed_graph_proves_nothing_new) {
    pli_value *open = pli_lt(pli_size(g, "n", 0, 9), pli_int(g, 5));
    assert_null(pli_neg(pli_int(g, INT64_MIN)));
    assert_int_equal(pli_prove(open), PLI_UNKNOWN);
}

RIG_TEST(indices_known_to_be_in_range_need_no_check) {
    pli_value *x = pli_input(g, "x", "f32[n,8]"), *ids = pli_input(g, "ids", "i64[m]");
    pli_gather(x, 1, pli_mod(ids, pli_int(g, 8)));
    pli_gather(x, 1, pli_min(pli_max(ids, pli_int(g, 0)), pli_int(g, 7)));
    pli_gather(x, 1, pli_argmax(x, 1));
    assert_int_equal(g->rules.checks.count + g->rules.requirements.count, 0);
    pli_gather(x, 1, pli_mod(ids, pli_int(g, 9)));
    pli_gather(x, 1, pli_min(ids, pli_int(g, 7)));
    assert_int_equal(g->rules.checks.count, 2);
}

RIG_TEST(an_index_that_wraps_is_not_trusted) {
    pli_value *x = pli_input(g, "x", "f32[4]"), *p = pli_size(g, "p", 0, INT64_MAX);
    pli_value *range = pli_add(pli_arange(pli_int(g, 0), pli_int(g, 2)), p);
    pli_output(g, "y", pli_gather(x, 0, pli_min(range, pli_int(g, 3))));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1, 2, 4, 8), I64(3)));
    assert_output(r, 0, "f32[2] 8 8");
    assert_refused(RUN(r, F32S(1, 2, 4, 8), I64(INT64_MAX)), "index -9223372036854775808");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(REFERENCE, an_error_shows_scopes_names_and_types),
        ON(REFERENCE, the_first_error_reaches_compile_through_nulls),
        cmocka_unit_test(a_null_graph_gives_null_values),
        ON(REFERENCE, bad_declarations_are_rejected),
        ON(REFERENCE, bad_operands_are_rejected),
        ON(REFERENCE, scopes_may_nest_deeply_and_be_popped_too_often),
        ON(REFERENCE, a_symbol_needs_a_source),
        ON(REFERENCE, dtypes_promote_as_in_pytorch),
        ON(INTERPRETER, only_a_literal_1_broadcasts),
        ON(REFERENCE, proofs_use_declared_ranges_and_divisors),
        ON(REFERENCE, a_failed_graph_proves_nothing_new),
        ON(REFERENCE, indices_known_to_be_in_range_need_no_check),
        ON_EACH_BACKEND(an_index_that_wraps_is_not_trusted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
