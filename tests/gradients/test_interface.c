/* Asking for gradients, dropout and specialised graphs: known answers, and refusals. */
#include "gradients/harness.h"

#define NUMBERS(...) PLI_LIST_OF(double, __VA_ARGS__)

/* `numbers` are the elements of all the arguments, then of all the results. Frees the graph. */
static void assert_maps(pli_graph *g, int count, const double *numbers) {
    tensors arguments = arguments_for(g, NULL);
    const double *end = numbers + count;
    for (int i = 0; i < arguments.count; i++)
        for (int64_t j = 0; j < pli_tensor_count(&arguments.items[i]); j++)
            set(&arguments.items[i], j, *numbers++);
    for (pli_backend backend = PLI_BACKEND_NATIVE; backend <= PLI_BACKEND_REFERENCE; backend++) {
        tensors results = run_once(g, backend, arguments);
        const double *expected = numbers;
        for (int i = 0; i < results.count; expected += pli_tensor_count(&results.items[i++]))
            assert_close(&results.items[i], expected,
                         results.items[i].dtype == PLI_F64 ? 1e-14 : 1e-6, "a result");
        assert_ptr_equal(expected, end);
        tensors_free(results);
    }
    tensors_free(arguments);
    pli_graph_free(g);
}

/* ---- Gradients ---- */

TEST(a_vjp_sums_over_its_outputs) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f64[2]"), *square = pli_mul(x, x), *gradient;
    pli_value *cotangents[] = {pli_input(g, "c", "f32[2]"), pli_float(g, 0.1), pli_int(g, 100),
                               pli_int(g, 1000)};
    assert_ok(pli_vjp(PLI_VALUES(square, total(square), x, x), cotangents, 1, &x, &gradient));
    output_all(1, &gradient);
    assert_maps(g, NUMBERS(2, 3, /* c */ 1, -1, /* gives */ 1104.4, 1094.6));
}

TEST(values_may_be_intermediate_repeated_or_the_loss) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f64"), *h = pli_mul(x, x), *loss = pli_mul(h, x);
    output_gradients(loss, PLI_VALUES(h, x, h, loss, pli_exp(loss)));
    output_gradients(loss, 1, &h);
    assert_maps(g, NUMBERS(2, /* gives */ 2, 12, 2, 1, 0, 2));
}

TEST(a_value_may_lie_inside_a_recomputed_block) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32"), *h = pli_mul(x, x), *y = pli_mul(h, x);
    pli_value *inner = pli_recompute(y, PLI_VALUES(x)),
              *loss = pli_recompute(pli_mul(inner, x), PLI_VALUES(x));
    output_gradients(loss, PLI_VALUES(h, x));
    output_gradients(loss, PLI_VALUES(y, inner));
    assert_maps(g, NUMBERS(2, /* gives */ 4, 32, 2, 2));
}

TEST(nothing_passes_stop_gradient) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[2]"), *stopped = pli_stop_gradient(pli_mul(x, x));
    output_gradients(total(pli_mul(stopped, x)), PLI_VALUES(x, stopped));
    output_gradients(total(stopped), 1, &x);
    assert_maps(g, NUMBERS(2, 3, /* gives */ 4, 9, 2, 3, 0, 0));
}

TEST(ties_share_equally) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[5]");
    output_gradients(pli_amax(x, 0), 1, &x);
    assert_maps(g, NUMBERS(7, 7, 1, 7, 7, /* gives */ 0.25, 0.25, 0, 0.25, 0.25));
}

TEST(powers_of_zero_have_finite_gradients) {
    pli_graph *g = pli_graph_new();
    pli_value *base = pli_input(g, "base", "f32[3]"), *exponent = pli_input(g, "power", "f32[3]");
    output_gradients(total(pli_pow(base, exponent)), PLI_VALUES(base, exponent));
    assert_maps(g, NUMBERS(0, 0, 0, /* to the */ 0, 1, 2, /* gives */ 0, 1, 0, 0, 0, 0));
}

TEST(a_gradient_has_the_dtype_of_its_value) {
    pli_graph *g = pli_graph_new();
    pli_value *x[3], *gradients[3];
    x[0] = pli_input(g, "a", "bf16[2]");
    x[1] = pli_input(g, "b", "f16[2]");
    x[2] = pli_input(g, "c", "f64");
    pli_value *loss = pli_add(pli_matmul(x[0], x[1]), total(pli_mul(x[0], x[2])));
    assert_ok(pli_gradients(loss, COUNT_OF(x), x, gradients));
    for (int i = 0; i < COUNT_OF(x); i++) assert_int_equal(gradients[i]->dtype, x[i]->dtype);
    output_all(COUNT_OF(x), gradients);
    assert_maps(g, NUMBERS(1, 2, 3, 4, 0.5, /* gives */ 3.5, 4.5, 1, 2, 3));
}

TEST(a_token_weight_keeps_its_precision) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f64[1]"), *weight = pli_input(g, "weight", "f64[2,1]");
    output_all(PLI_VALUES(
        pli_linear_cross_entropy(x, weight, NULL, pli_input(g, "t", "i64"), pli_float(g, 0.1))));
    assert_maps(g, NUMBERS(0, 1, 1, 0, /* gives */ 0.1 * log(2)));
}

TEST(a_masked_nan_reaches_no_result_or_gradient) {
    pli_graph *g = pli_graph_new();
    pli_value *q = pli_input(g, "q", "f32[2,1,1]");
    pli_value *k = pli_input(g, "k", "f32[3,1,1]");
    pli_value *v = pli_input(g, "v", "f32[3,1,1]");
    pli_attention_options options = {.size = sizeof options,
                                     .mask = pli_input(g, "mask", "bool[2,3]")};
    pli_value *y = pli_attention(q, k, v, &options);
    output_all(1, &y);
    output_gradients(total(y), PLI_VALUES(q, k, v));
    assert_maps(g, NUMBERS(0, 0, /* k */ 0, 0, 0, /* v */ 2, 4, NAN, /* mask */ 1, 1, 0, 0, 0, 0,
                           /* gives */ 3, 0, /* q */ 0, 0, /* k */ 0, 0, 0, /* v */ 0.5, 0.5, 0));
}

typedef enum {
    LOSS_IS_A_VECTOR,
    LOSS_IS_AN_INTEGER,
    LOSS_IS_NULL,
    VALUE_IS_AN_INTEGER,
    VALUE_IS_FOREIGN,
    VALUE_IS_NULL,
    VALUES_ARE_NULL,
    COTANGENT_IS_TOO_LONG,
    COTANGENT_IS_NULL,
    COTANGENT_IS_FOREIGN,
    MISTAKES
} mistake;

static pli_status make_mistake(mistake which, pli_graph *g, pli_graph *other, pli_value **found) {
    pli_value *x = pli_input(g, "x", "f32[2]"), *ids = pli_input(g, "ids", "i64[2]"),
              *foreign = pli_input(other, "x", "f32[2]"), *none = NULL;
    switch (which) {
    case LOSS_IS_A_VECTOR: return pli_gradients(x, 1, &x, found);
    case LOSS_IS_AN_INTEGER: return pli_gradients(total(ids), 1, &x, found);
    case LOSS_IS_NULL: return pli_gradients(NULL, 1, &x, found);
    case VALUE_IS_AN_INTEGER: return pli_gradients(total(x), 1, &ids, found);
    case VALUE_IS_FOREIGN: return pli_gradients(total(x), 1, &foreign, found);
    case VALUE_IS_NULL: return pli_gradients(total(x), 1, &none, found);
    case VALUES_ARE_NULL: return pli_gradients(total(x), 1, NULL, found);
    case COTANGENT_IS_TOO_LONG:
        return pli_vjp(1, &x, (pli_value *[]){pli_input(g, "c", "f32[3]")}, 1, &x, found);
    case COTANGENT_IS_NULL: return pli_vjp(1, &x, &none, 1, &x, found);
    default: return pli_vjp(1, &x, &foreign, 1, &x, found);
    }
}

TEST(mistakes_are_named) {
    static const char *const messages[MISTAKES] = {
        [LOSS_IS_A_VECTOR] = "the loss must be a scalar",
        [LOSS_IS_AN_INTEGER] = "output 1 must be a float, not i64",
        [LOSS_IS_NULL] = "missing",
        [VALUE_IS_AN_INTEGER] = "value 1 must be a float, not i64",
        [VALUE_IS_FOREIGN] = "value 1 belongs to another graph",
        [VALUE_IS_NULL] = "value 1 is NULL",
        [VALUES_ARE_NULL] = "the list of values is missing",
        [COTANGENT_IS_TOO_LONG] = "(3 and 2)",
        [COTANGENT_IS_NULL] = "cotangent 1 is NULL",
        [COTANGENT_IS_FOREIGN] = "cotangent 1 belongs to another graph"};
    for (mistake which = 0; which < MISTAKES; which++) {
        pli_graph *g = pli_graph_new(), *other = pli_graph_new();
        pli_value *found = pli_int(g, 0);
        assert_int_equal(make_mistake(which, g, other, &found), PLI_ERROR_ARGUMENT);
        assert_error_has("gradients", messages[which]);
        assert_null(found);
        assert_int_equal(pli_graph_status(g), PLI_ERROR_ARGUMENT);
        pli_graph_free(g);
        pli_graph_free(other);
    }
}

TEST(an_earlier_error_is_passed_on) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[2,3]"), *found;
    assert_int_equal(pli_gradients(total(pli_matmul(x, x)), 1, &x, &found), PLI_ERROR_ARGUMENT);
    assert_error_has("matmul", "inner sizes");
    pli_graph_free(g);
}

/* A loss through most of the rules that build more than a node or two. */
static pli_value *varied_loss(pli_value *x, pli_value *ids) {
    pli_value *h = pli_index_copy(pli_pow(pli_gather(x, 0, ids), x), 0, ids, pli_cumsum(x, 0));
    pli_value *heads = pli_unsqueeze(pli_slice(h, 0, NULL, NULL, -1), 1);
    pli_attention_options options = {.size = sizeof options, .scale = pli_prod(x, PLI_ALL_AXES)};
    h = pli_squeeze(pli_attention(heads, heads, heads, &options), 1);
    h = pli_recompute(pli_max(pli_matmul(h, x), x), PLI_VALUES(x));
    return pli_add(pli_linear_cross_entropy(h, x, NULL, ids, NULL), pli_amax(h, PLI_ALL_AXES));
}

TEST(any_allocation_may_fail) {
    for (int64_t allowed = 0, left = -1; left < 0; allowed++) {
        pli_graph *g = pli_graph_new();
        pli_value *x = pli_input(g, "x", "f32[2,2]"), *found;
        pli_value *loss = varied_loss(x, pli_input(g, "ids", "i64[2]"));
        assert_made(loss);
        mem_fail_after(allowed);
        pli_status status = pli_gradients(loss, 1, &x, &found);
        left = mem_fail_after(-1);
        assert_int_equal(status, left < 0 ? PLI_ERROR_MEMORY : PLI_OK);
        assert_int_equal(found == NULL, left < 0);
        pli_graph_free(g);
    }
}

/* ---- Dropout ---- */

TEST(dropout_keeps_its_share_by_each_rows_key) {
    enum { X, RATE, KEYS, LENGTH = 10000 };
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[rows,n]"), *rate = pli_input(g, "rate", "f32");
    output_all(PLI_VALUES(pli_dropout(x, rate, pli_input(g, "keys", "i64[rows]"))));
    tensors arguments = arguments_for(g, SIZES(3, LENGTH));
    for (int i = 0; i < 3 * LENGTH; i++) set(&arguments.items[X], i, 1);
    set(&arguments.items[KEYS], 1, 1);
    const double rates[] = {0, 0.125, 0.75, 1};
    for (int r = 0; r < COUNT_OF(rates); r++) {
        set(&arguments.items[RATE], 0, rates[r]);
        tensors results = run_once(g, PLI_BACKEND_INTERPRETER, arguments);
        const float *y = results.items[0].data;
        double kept = 0, kept_in_both = 0, share = 1 - rates[r];
        for (int i = 0; i < LENGTH; i++) {
            assert_true(y[i] == 0 || fabs(y[i] * share - 1) < 1e-6);
            kept += y[i] != 0;
            kept_in_both += y[i] != 0 && y[LENGTH + i] != 0;
        }
        assert_true(fabs(kept - share * LENGTH) <= 4 * sqrt(LENGTH * share * (1 - share)));
        share *= share;
        assert_true(fabs(kept_in_both - share * LENGTH) <= 4 * sqrt(LENGTH * share * (1 - share)));
        assert_memory_equal(y, y + 2 * LENGTH, LENGTH * sizeof(float));
        tensors_free(results);
    }
    tensors_free(arguments);
    pli_graph_free(g);
}

TEST(a_literal_rate_is_from_0_to_1) {
    const double rates[] = {-0.1, 10, NAN};
    for (int i = 0; i < 2 * COUNT_OF(rates); i++) {
        pli_graph *g = pli_graph_new();
        pli_value *x = pli_input(g, "x", "f32[n,1,2]"), *rate = pli_float(g, rates[i / 2]);
        pli_attention_options options = {
            .size = sizeof options, .dropout = rate, .dropout_key = pli_int(g, 1)};
        assert_null(i % 2 ? pli_dropout(x, rate, pli_int(g, 1)) : pli_attention(x, x, x, &options));
        assert_error_has("rate must be from 0 to 1");
        pli_graph_free(g);
    }
}

/* ---- Specialisation ---- */

TEST(a_specialised_graph_takes_its_own_sizes_only) {
    pli_graph *g = pli_graph_new();
    pli_value *skipped = pli_size(g, "skipped", 0, 9), *x = pli_input(g, "x", "f32[n,m]");
    output_gradients(total(pli_sin(pli_slice(x, 0, skipped, NULL, 1))), 1, &x);
    pli_graph *fixed = pli_graph_specialize(g, PLI_VALUES(skipped, pli_dim(x, 0)), SIZES(2, 5));
    pli_program *program = compile_for(fixed, PLI_BACKEND_INTERPRETER);
    pli_runner *runner = runner_with(1);
    const int64_t own[][3] = {{2, 5, 3}, {2, 5, 0}}, others[][3] = {{2, 4, 3}, {3, 5, 3}};
    for (int i = 0; i < COUNT_OF(own); i++) {
        tensors good = arguments_for(g, own[i]), bad = arguments_for(g, others[i]);
        tensors expected = run_once(g, PLI_BACKEND_INTERPRETER, good),
                results = run(runner, program, good);
        assert_same_bits(results, expected);
        pli_tensor refused;
        assert_int_equal(pli_run(runner, program, bad.count, bad.items, 1, &refused),
                         PLI_ERROR_ARGUMENT);
        assert_error_has(i ? "skipped" : "x", i ? "3" : "4");
        tensors_free(good);
        tensors_free(bad);
        tensors_free(expected);
        tensors_free(results);
    }
    pli_runner_free(runner);
    pli_program_free(program);
    pli_graph_free(fixed);
    pli_graph_free(g);
}

TEST(impossible_specialisations_are_refused) {
    pli_graph *g = pli_graph_new();
    pli_value *n = pli_symbol(g, "n", 0, 64, 4), *x = pli_input(g, "x", "f32[n]");
    pli_require(pli_le(n, pli_int(g, 32)), "room");
    output_all(1, &x);
    assert_null(pli_graph_specialize(g, 1, &n, SIZES(68)));
    assert_error_has("n = 68");
    assert_null(pli_graph_specialize(g, 1, &n, SIZES(6)));
    assert_error_has("n = 6");
    assert_null(pli_graph_specialize(g, 1, &n, SIZES(36)));
    assert_error_has("room", "36");
    assert_null(pli_graph_specialize(g, PLI_VALUES(n, n), SIZES(4, 8)));
    assert_error_has("both 4 and 8");
    assert_null(pli_graph_specialize(g, 1, &x, SIZES(4)));
    assert_error_has("expected sizes");
    assert_ok(pli_graph_status(g));
    pli_graph_free(g);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_vjp_sums_over_its_outputs),
        cmocka_unit_test(values_may_be_intermediate_repeated_or_the_loss),
        cmocka_unit_test(a_value_may_lie_inside_a_recomputed_block),
        cmocka_unit_test(nothing_passes_stop_gradient),
        cmocka_unit_test(ties_share_equally),
        cmocka_unit_test(powers_of_zero_have_finite_gradients),
        cmocka_unit_test(a_gradient_has_the_dtype_of_its_value),
        cmocka_unit_test(a_token_weight_keeps_its_precision),
        cmocka_unit_test(a_masked_nan_reaches_no_result_or_gradient),
        cmocka_unit_test(mistakes_are_named),
        cmocka_unit_test(an_earlier_error_is_passed_on),
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(dropout_keeps_its_share_by_each_rows_key),
        cmocka_unit_test(a_literal_rate_is_from_0_to_1),
        cmocka_unit_test(a_specialised_graph_takes_its_own_sizes_only),
        cmocka_unit_test(impossible_specialisations_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
