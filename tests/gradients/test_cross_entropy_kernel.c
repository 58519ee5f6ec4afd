/* The fused cross-entropy kernel against plain loops, around the edges of its chunks. */
#include "gradients/harness.h"

enum { X, WEIGHT, BIAS, TOKEN_WEIGHTS, TARGETS };
enum { LOSS = TOKEN_WEIGHTS + 1 }; /* after the four gradients */

static pli_graph *graph_for(pli_dtype dtype) {
    pli_graph *g = pli_graph_new();
    pli_value *x[LOSS], *results[LOSS + 1];
    /* Gradients are of the widened operands, so that they are not rounded to 16 bits. */
    x[X] = pli_cast(typed_input(g, dtype, "[tokens,d]"), PLI_F32);
    x[WEIGHT] = pli_cast(typed_input(g, dtype, "[classes,d]"), PLI_F32);
    x[BIAS] = typed_input(g, PLI_F32, "[classes]");
    x[TOKEN_WEIGHTS] = typed_input(g, PLI_F32, "[tokens]");
    results[LOSS] = pli_linear_cross_entropy(x[X], x[WEIGHT], x[BIAS],
                                             typed_input(g, PLI_I32, "[tokens]"), x[TOKEN_WEIGHTS]);
    assert_ok(pli_gradients(results[LOSS], COUNT_OF(x), x, results));
    output_all(COUNT_OF(results), results);
    return g;
}

/* Every fifth token is left out, and holds NaN. */
static tensors problem_arguments(const pli_graph *g, int tokens, int d, int classes) {
    tensors x = arguments_for(g, SIZES(tokens, d, classes));
    for (int token = 0; token < tokens; token++) {
        bool left_out = token % 5 == 3;
        set(&x.items[TARGETS], token, left_out ? -100 : classes - 1 - token * 7 % classes);
        set(&x.items[TOKEN_WEIGHTS], token, left_out ? NAN : fabs(arbitrary(TOKEN_WEIGHTS, token)));
        for (int i = 0; left_out && i < d; i++) set(&x.items[X], token * d + i, NAN);
    }
    return x;
}

static void add(const pli_tensor *sum, int64_t index, double term) {
    ((double *)sum->data)[index] += term;
}

static void add_token(const pli_tensor *x, int64_t token, const pli_tensor *results) {
    int64_t classes = x[WEIGHT].shape[0], d = x[WEIGHT].shape[1],
            target = (int64_t)get(&x[TARGETS], token);
    if (target < 0) return;
    double *logits = calloc((size_t)classes, sizeof(double)), sum = 0,
           weight = get(&x[TOKEN_WEIGHTS], token);
    for (int64_t c = 0; c < classes; c++) {
        logits[c] = get(&x[BIAS], c);
        for (int64_t i = 0; i < d; i++)
            logits[c] += get(&x[X], token * d + i) * get(&x[WEIGHT], c * d + i);
        sum += exp(logits[c]);
    }
    add(&results[TOKEN_WEIGHTS], token, log(sum) - logits[target]);
    add(&results[LOSS], 0, weight * (log(sum) - logits[target]));
    for (int64_t c = 0; c < classes; c++) {
        double slope = weight * (exp(logits[c]) / sum - (c == target));
        add(&results[BIAS], c, slope);
        for (int64_t i = 0; i < d; i++) {
            add(&results[X], token * d + i, slope * get(&x[WEIGHT], c * d + i));
            add(&results[WEIGHT], c * d + i, slope * get(&x[X], token * d + i));
        }
    }
    free(logits);
}

static void check_and_free(pli_graph *g, tensors arguments) {
    const pli_tensor *x = arguments.items;
    tensors expected = zeros_shaped_like(
        LOSS + 1, (pli_tensor[]){x[X], x[WEIGHT], x[BIAS], x[TOKEN_WEIGHTS], {.rank = 0}});
    for (int64_t token = 0; token < x[X].shape[0]; token++) add_token(x, token, expected.items);
    assert_kernels_give(g, arguments, expected, 2e-5);
    tensors_free(arguments);
    tensors_free(expected);
    pli_graph_free(g);
}

static void check(pli_dtype dtype, int tokens, int d, int classes) {
    pli_graph *g = graph_for(dtype);
    check_and_free(g, problem_arguments(g, tokens, d, classes));
}

TEST(tokens_at_the_edges_of_chunks) {
    const int counts[] = {0, 1, 767, 768, 769, 1537};
    for (int i = 0; i < COUNT_OF(counts); i++) check(PLI_F32, counts[i], 5, 37);
}

TEST(odd_widths_and_numbers_of_classes) {
    check(PLI_F32, 9, 1, 1);
    check(PLI_F32, 9, 0, 3);
    check(PLI_F32, 770, 0, 3);
    check(PLI_F32, 97, 3, 1025);
    check(PLI_F32, 7, 301, 17);
    check(PLI_F32, 2, 4, 20011);
}

TEST(operands_of_16_bits) {
    check(PLI_BF16, 770, 9, 33);
    check(PLI_F16, 11, 32, 257);
}

TEST(logits_may_be_large_and_classes_ruled_out) {
    pli_graph *g = graph_for(PLI_F32);
    tensors arguments = problem_arguments(g, 3, 4, 40);
    set(&arguments.items[BIAS], 0, -INFINITY);
    set(&arguments.items[BIAS], 1, 200);
    check_and_free(g, arguments);
}

TEST(a_target_beyond_the_classes_is_refused) {
    pli_graph *g = graph_for(PLI_F32);
    pli_program *program = compile_for(g, PLI_BACKEND_INTERPRETER);
    pli_runner *runner = runner_with(1);
    tensors arguments = problem_arguments(g, 3, 4, 40);
    set(&arguments.items[TARGETS], 2, 40);
    pli_tensor results[LOSS + 1];
    assert_int_equal(
        pli_run(runner, program, arguments.count, arguments.items, COUNT_OF(results), results),
        PLI_ERROR_ARGUMENT);
    assert_error_has("target", "40");
    tensors_free(arguments);
    pli_runner_free(runner);
    pli_program_free(program);
    pli_graph_free(g);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_at_the_edges_of_chunks),
        cmocka_unit_test(odd_widths_and_numbers_of_classes),
        cmocka_unit_test(operands_of_16_bits),
        cmocka_unit_test(logits_may_be_large_and_classes_ruled_out),
        cmocka_unit_test(a_target_beyond_the_classes_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
