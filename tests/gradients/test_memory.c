/* What backward passes keep in scratch, and that updates need no copy of the state. */
#include "gradients/harness.h"

#include "pliant_nn.h"

enum { LAYERS = 12, WIDTH = 8, HIDDEN = 64, TOKENS = 512 };

/* `results` may be NULL. */
static int64_t scratch_of(const pli_graph *g, const int64_t *sizes, tensors *results) {
    pli_program *program = compile_for(g, PLI_BACKEND_INTERPRETER);
    pli_runner *runner = runner_with(1);
    int64_t at_rest = pli_runner_scratch_bytes(runner);
    tensors arguments = arguments_for(g, sizes), found = run(runner, program, arguments);
    int64_t bytes = pli_runner_scratch_bytes(runner) - at_rest;
    if (results)
        *results = found;
    else
        tensors_free(found);
    tensors_free(arguments);
    pli_runner_free(runner);
    pli_program_free(program);
    return bytes;
}

TEST(attention_keeps_no_scores) {
    pli_graph *g = pli_graph_new();
    pli_value *x[3];
    for (int i = 0; i < COUNT_OF(x); i++) x[i] = typed_input(g, PLI_F32, "[n,2,4]");
    pli_attention_options options = {.size = sizeof options,
                                     .causal = true,
                                     .dropout = pli_float(g, 0.1),
                                     .dropout_key = pli_int(g, 1)};
    output_gradients(total(pli_sin(pli_attention(x[0], x[1], x[2], &options))), COUNT_OF(x), x);
    const int64_t length = 2048;
    assert_true(scratch_of(g, SIZES(length), NULL) - scratch_of(g, SIZES(1), NULL) <
                length * length / 4);
    pli_graph_free(g);
}

TEST(cross_entropy_keeps_the_logits_of_one_chunk) {
    pli_graph *g = pli_graph_new();
    pli_value *x = typed_input(g, PLI_F32, "[n,2]");
    pli_value *weight = typed_input(g, PLI_F32, "[classes,2]");
    pli_value *loss =
        pli_linear_cross_entropy(x, weight, NULL, typed_input(g, PLI_I64, "[n]"), NULL);
    output_gradients(pli_div(loss, pli_dim(x, 0)), PLI_VALUES(x, weight));
    const int64_t few = 1000, many = 8000, classes = 1000;
    assert_true(scratch_of(g, SIZES(many, classes), NULL) -
                    scratch_of(g, SIZES(few, classes), NULL) <
                (many - few) * classes / 10);
    pli_graph_free(g);
}

/* GELU in primitive ops, so that nothing is recomputed unless a test asks for it. */
static pli_value *spelled_out_gelu(pli_value *x) {
    pli_graph *g = x->graph;
    pli_value *rise = pli_add(pli_mul(pli_mul(x, x), pli_float(g, 0.044715)), pli_float(g, 1));
    return pli_mul(x, pli_sigmoid(pli_mul(pli_mul(x, rise), pli_float(g, 2 * sqrt(2 / M_PI)))));
}

static pli_value *block(pli_value *h, pli_value *const *weights) {
    pli_value *hidden = spelled_out_gelu(pli_linear(pli_rms_norm(h, NULL, 1e-5), weights[0], NULL));
    return pli_add(h, pli_mul(pli_linear(hidden, weights[1], NULL), pli_float(h->graph, 0.02)));
}

typedef enum { KEEP, RECOMPUTE, RECOMPUTE_NAMING_WEIGHTS } policy;

static pli_graph *stack_graph(int layers, policy chosen) {
    pli_graph *g = pli_graph_new();
    pli_value *h = typed_input(g, PLI_F32, "[n,d]"), *weights[2 * LAYERS];
    for (int i = 0; i < 2 * layers; i++)
        weights[i] = typed_input(g, PLI_F32, i % 2 ? "[d,hidden]" : "[hidden,d]");
    for (int i = 0; i < layers; i++) {
        pli_value **own = weights + 2 * i, *y = block(h, own);
        h = chosen == KEEP        ? y
            : chosen == RECOMPUTE ? pli_recompute(y, PLI_VALUES(h))
                                  : pli_recompute(y, PLI_VALUES(h, own[0], own[1]));
    }
    output_gradients(total(pli_sin(h)), 2 * layers, weights);
    return g;
}

TEST(recomputation_gives_the_same_in_less_scratch) {
    const int64_t *sizes = SIZES(TOKENS, WIDTH, HIDDEN);
    pli_graph *plain = stack_graph(LAYERS, KEEP);
    tensors expected, results;
    int64_t fixed = scratch_of(plain, SIZES(1, WIDTH, HIDDEN), NULL),
            kept = scratch_of(plain, sizes, &expected) - fixed;
    for (policy chosen = RECOMPUTE; chosen <= RECOMPUTE_NAMING_WEIGHTS; chosen++) {
        pli_graph *g = stack_graph(LAYERS, chosen);
        assert_in_range(scratch_of(g, sizes, &results) - fixed, 1, kept / 2);
        assert_all_close(results, expected, 1e-6);
        tensors_free(results);
        pli_graph_free(g);
    }
    tensors_free(expected);
    pli_graph_free(plain);
}

static int64_t scratch_with(pli_value *(*activation)(pli_value *), tensors *results) {
    pli_graph *g = pli_graph_new();
    pli_value *h = typed_input(g, PLI_F32, "[n,d]"), *weight = typed_input(g, PLI_F32, "[d,d]");
    for (int i = 0; i < LAYERS; i++)
        h = activation(pli_mul(pli_linear(h, weight, NULL), pli_float(g, 0.1)));
    output_gradients(total(pli_sin(h)), 1, &weight);
    int64_t bytes = scratch_of(g, SIZES(TOKENS, WIDTH), results);
    pli_graph_free(g);
    return bytes;
}

TEST(an_activation_keeps_only_its_input_and_result) {
    tensors expected, results;
    int64_t spelled_out = scratch_with(spelled_out_gelu, &expected);
    assert_in_range(scratch_with(pli_gelu_tanh, &results), 1, spelled_out * 3 / 4);
    assert_all_close(results, expected, 1e-6);
    tensors_free(results);
    tensors_free(expected);
}

static int count_of_op(const pli_graph *g, const char *call) {
    char *text = pli_graph_print(g);
    int count = 0;
    for (const char *at = strstr(text, call); at; at = strstr(at + 1, call)) count++;
    pli_text_free(text);
    return count;
}

TEST(a_block_is_recomputed_when_its_input_is_older_than_the_weights) {
    pli_graph *plain = stack_graph(1, KEEP), *marked = stack_graph(1, RECOMPUTE);
    assert_int_equal(count_of_op(plain, "sigmoid"), 1);
    assert_int_equal(count_of_op(marked, "sigmoid"), 2);
    pli_graph_free(plain);
    pli_graph_free(marked);
}

static int nodes_with_a_shared_input(int layers) {
    pli_graph *g = pli_graph_new();
    pli_value *shared = typed_input(g, PLI_F32, "[n]"), *h = typed_input(g, PLI_F32, "[n]");
    for (int i = 0; i < layers; i++)
        h = pli_recompute(pli_sin(pli_mul(h, shared)), PLI_VALUES(h, shared));
    output_gradients(total(h), 1, &shared);
    int count = g->node_count;
    pli_graph_free(g);
    return count;
}

TEST(a_block_ends_at_its_inputs) {
    assert_true(nodes_with_a_shared_input(80) <= 2 * nodes_with_a_shared_input(40));
}

/* A graph that takes one step on a stack whose weights it adds to `store`. */
static pli_graph *sgd_graph(pli_store *store, policy chosen) {
    pli_graph *g = pli_graph_new();
    pli_value *h = pli_input(g, "x", "f32[n,8]"), *weights[2 * LAYERS], *gradients[2 * LAYERS];
    for (int i = 0; i < COUNT_OF(weights); i++) {
        char name[16];
        snprintf(name, sizeof name, "w%d", i);
        float initial[WIDTH * WIDTH];
        for (int j = 0; j < COUNT_OF(initial); j++) initial[j] = (float)arbitrary(i, j) / 2;
        pli_tensor tensor = {initial, PLI_F32, i % 2 ? 1 : 2, SIZES(WIDTH, WIDTH), NULL};
        assert_ok(pli_store_set(store, name, &tensor, PLI_F32));
        weights[i] = pli_state(g, name, i % 2 ? "f32[8]" : "f32[8,8]");
        if (i % 2 == 0) continue;
        pli_value *y = pli_tanh(pli_linear(h, weights[i - 1], weights[i]));
        h = chosen == KEEP ? y : pli_recompute(y, PLI_VALUES(h));
    }
    pli_value *loss = pli_mean(pli_mul(h, h), PLI_ALL_AXES);
    assert_ok(pli_gradients(loss, COUNT_OF(weights), weights, gradients));
    for (int i = 0; i < COUNT_OF(weights); i++)
        pli_assign(weights[i], pli_sub(weights[i], pli_mul(gradients[i], pli_float(g, 0.1))));
    output_all(1, &loss);
    return g;
}

enum { STEPS = 4 };

static void train(policy chosen, pli_backend backend, double losses[STEPS]) {
    pli_store *store = pli_store_new();
    pli_graph *g = sgd_graph(store, chosen);
    pli_program *program = compile_for(g, backend);
    if (backend != PLI_BACKEND_REFERENCE) assert_int_equal(info_of(program).state_copies, 0);
    pli_runner *runner = runner_with(2);
    assert_ok(pli_runner_attach(runner, store));
    tensors arguments = arguments_for(g, SIZES(19));
    for (int step = 0; step < STEPS; step++) {
        tensors results = run(runner, program, arguments);
        losses[step] = get(results.items, 0);
        tensors_free(results);
    }
    tensors_free(arguments);
    pli_runner_free(runner);
    pli_program_free(program);
    pli_graph_free(g);
    pli_store_free(store);
}

TEST(an_sgd_step_updates_in_place) {
    double expected[STEPS], losses[STEPS];
    train(KEEP, PLI_BACKEND_REFERENCE, expected);
    assert_true(expected[STEPS - 1] < 0.9 * expected[0]);
    for (policy chosen = KEEP; chosen <= RECOMPUTE; chosen++) {
        train(chosen, PLI_BACKEND_NATIVE, losses);
        assert_close(&(pli_tensor){losses, PLI_F64, 1, SIZES(STEPS), NULL}, expected, 1e-5,
                     "losses");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_keeps_no_scores),
        cmocka_unit_test(cross_entropy_keeps_the_logits_of_one_chunk),
        cmocka_unit_test(recomputation_gives_the_same_in_less_scratch),
        cmocka_unit_test(a_block_is_recomputed_when_its_input_is_older_than_the_weights),
        cmocka_unit_test(a_block_ends_at_its_inputs),
        cmocka_unit_test(an_activation_keeps_only_its_input_and_result),
        cmocka_unit_test(an_sgd_step_updates_in_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
