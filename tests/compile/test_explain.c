/* Explanations say what the program does, and their memory is what a runner takes. */
#include "support/running.h"

#include "graph/graph.h"
#include "pliant_explain.h"
#include "support/random_graph.h"

#include <jansson.h>
#include <string.h>

#define SIZES(...) \
    (&(pli_call_sizes){sizeof(pli_call_sizes), PLI_LIST_OF(pli_symbol_value, __VA_ARGS__), 1})

static const char *shown(rig *r, const pli_graph *g, pli_explanation_form form) {
    pli_explanation *e = pli_explain(g);
    assert_made(e);
    char *text = pli_explanation_print(e, form);
    assert_made(text);
    const char *kept = arena_string(&r->memory, text);
    pli_text_free(text);
    pli_explanation_free(e);
    return kept;
}

static void build_append(pli_graph *g) {
    pli_symbol(g, "n", 0, 64, 2);
    pli_value *x = pli_input(g, "x", "f32[n,8]"), *seen = pli_size(g, "seen", 0, INT64_MAX);
    pli_value *cache = pli_state(g, "cache", "f32[40,8]");
    pli_value *y = pli_tanh(pli_add(pli_matmul(x, pli_state(g, "w", "f32[8,8]")), x));
    pli_assign(cache, pli_index_copy(cache, 0, pli_arange(seen, pli_add(seen, pli_dim(x, 0))), y));
    pli_output(g, "p", pli_softmax(y, 1));
}

RIG_TEST(it_shows_symbols_checks_and_fusion) {
    build_append(g);
    int64_t compiles = pli_compile_count();
    assert_text_has(shown(r, g, PLI_EXPLAIN_TEXT), "0 <= n <= 64, a multiple of 2", "<= 40",
                    "cache: f32[40,8], assigned", "t0 = matmul(x, w)  f32[n,8] by f32[8,8]",
                    "kernel1: add tanh\n", "sub exp sum div mul", "forced copies of state: none",
                    "outputs  32*n\n");
    assert_text_has(shown(r, g, PLI_EXPLAIN_SOURCE), "static void kernel1(");
    assert_text_has(shown(r, g, PLI_EXPLAIN_DOT), "n0 -> n1;", "label=\"cache\"", "\\nadd tanh\"");
    assert_int_equal(pli_compile_count(), compiles);
}

RIG_TEST(it_says_why_a_state_is_copied) {
    pli_value *s = pli_state(g, "s", "f32[4]");
    pli_assign(s, pli_slice(s, 0, NULL, NULL, -1));
    rig_compile(r, g);
    assert_int_equal(rig_info(r).state_copies, 1);
    assert_text_has(shown(r, g, PLI_EXPLAIN_TEXT), "s, in step 1: its old value is still read");

    g = rig_graph(r);
    pli_value *at = pli_state(g, "at", "i64[3]");
    pli_output(g, "y", pli_gather(pli_input(g, "x", "f32[n]"), 0, pli_assign(at, pli_add(at, at))));
    assert_text_has(shown(r, g, PLI_EXPLAIN_TEXT), "at, in step", "may refuse the call");
}

RIG_TEST(names_stay_text) {
    pli_output(g, "caf\xc3\xa9",
               pli_neg(pli_input(g, "a\"];\\\n\033[2J&lt;\xff\xc2\x9b", "f32[n]")));
    assert_text_has(shown(r, g, PLI_EXPLAIN_TEXT),
                    "a\"];\\\\x0a\\x1b[2J&lt;\\xff\\xc2\\x9b: f32[n]", "caf\xc3\xa9");
    assert_text_has(shown(r, g, PLI_EXPLAIN_DOT), "label=\"a\\\"];\\\\\\\\x0a\\\\x1b[2J&amp;lt;");
    assert_null(strstr(shown(r, g, PLI_EXPLAIN_SOURCE), "&lt;"));
    json_t *root = json_loads(shown(r, g, PLI_EXPLAIN_JSON), 0, NULL);
    const char *name = NULL;
    assert_int_equal(json_unpack(root, "{s:[{s:s}]}", "outputs", "name", &name), 0);
    assert_string_equal(name, "caf\xc3\xa9");
    json_decref(root);
}

/* Parses the printed formula, and evaluates it at n and m. */
static int64_t formula_at(rig *r, const pli_graph *g, int64_t n, int64_t m) {
    json_t *root = json_loads(shown(r, g, PLI_EXPLAIN_JSON), 0, NULL);
    const char *text =
        json_string_value(json_object_get(json_object_get(root, "memory"), "scratch"));
    sym_pool pool = {.memory = &r->memory};
    sym_symbol(&pool, "n", 0, INT64_MAX, 1);
    sym_symbol(&pool, "m", 0, INT64_MAX, 1);
    const sym *formula = sym_parse(&pool, &text, false);
    assert_made(formula);
    assert_string_equal(text, "");
    json_decref(root);
    return sym_evaluate(formula, (int64_t[]){n, m}, NULL, &(bool){false});
}

static void assert_predicts(rig *r, const pli_graph *g, pli_store *store, int64_t n, int64_t m,
                            int count, const pli_tensor *inputs) {
    pli_runner *runner = pli_runner_new(NULL);
    pli_tensor outputs[RIG_MOST_OUTPUTS];
    assert_ok(pli_runner_attach(runner, store));
    assert_ok(pli_run(runner, r->program, count, inputs, rig_info(r).outputs, outputs));
    int64_t output_bytes = 0;
    for (int i = 0; i < rig_info(r).outputs; i++) {
        output_bytes += pli_tensor_count(&outputs[i]) * (int64_t)pli_dtype_size(outputs[i].dtype);
        pli_tensor_free(&outputs[i]);
    }
    pli_explanation *e = pli_explain(g);
    pli_memory_need need = {.size = sizeof need};
    assert_ok(pli_explanation_memory(e, SIZES({"n", n}, {"m", m}), &need));
    /* The formula counts a branch even if it is not taken, and a frame that grows may overshoot by
     * half. */
    if (g->bodies.count)
        assert_in_range(pli_runner_scratch_bytes(runner), 0, need.scratch * 3 / 2);
    else
        assert_int_equal(need.scratch, pli_runner_scratch_bytes(runner));
    assert_int_equal(need.scratch, formula_at(r, g, n, m));
    assert_int_equal(need.outputs, output_bytes);
    pli_explanation_free(e);
    pli_runner_free(runner);
}

RIG_TEST(the_formula_is_the_measured_scratch) {
    static const int64_t sizes[][2] = {{2, 1}, {17, 3}, {RANDOM_MAX_N, RANDOM_MAX_M}};
    int with_no_blocks = 0;
    for (uint64_t seed = 0; seed < 30; seed++) {
        VEC_PUSH(&r->memory, &r->graphs, g = random_graph_new(seed, 10 + (int)seed).graph);
        with_no_blocks += g->bodies.count == 0;
        rig_compile(r, g);
        pli_store *store = random_graph_store(seed);
        for (int i = 0; i < COUNT_OF(sizes); i++) {
            pli_tensor inputs[RANDOM_INPUTS];
            random_graph_inputs(seed, sizes[i][0], sizes[i][1], inputs);
            assert_predicts(r, g, store, sizes[i][0], sizes[i][1], RANDOM_INPUTS, inputs);
            for (int j = 0; j < RANDOM_INPUTS; j++) pli_tensor_free(&inputs[j]);
        }
        pli_store_free(store);
    }
    assert_true(with_no_blocks >= 5);
}

static void build_loop(pli_graph *g) {
    pli_value *x = pli_input(g, "x", "f32[n,16]"), *gradient = NULL;
    pli_variable *h = pli_variable_new(x);
    pli_loop_begin(pli_size(g, "m", 0, 100), NULL);
    pli_value *scores = pli_matmul(pli_read(h), pli_transpose(x, 0, 1));
    pli_write(h, pli_matmul(pli_softmax(scores, 1), x));
    pli_loop_end(g);
    pli_gradients(pli_sum(pli_read(h), PLI_ALL_AXES), 1, &x, &gradient);
    pli_output(g, "gradient", gradient);
}

RIG_TEST(loops_count_their_bodies) {
    build_loop(g);
    assert_text_has(shown(r, g, PLI_EXPLAIN_TEXT), "at most m steps", "matmul(^t");
    assert_text_has(shown(r, g, PLI_EXPLAIN_DOT), "subgraph cluster");
    rig_compile(r, g);
    pli_explanation *e = pli_explain(g);
    for (int64_t n = 16; n <= 64; n *= 2) {
        pli_runner *runner = pli_runner_new(NULL);
        pli_tensor inputs[] = {rig_noise(r, 1, PLI_F32, SHAPE(n, 16)), I64(3)}, gradient;
        assert_ok(pli_run(runner, r->program, 2, inputs, 1, &gradient));
        pli_memory_need need = {.size = sizeof need};
        assert_ok(pli_explanation_memory(e, SIZES({"n", n}, {"m", 3}), &need));
        int64_t measured = pli_runner_scratch_bytes(runner);
        assert_in_range(need.scratch, measured - measured / 20, measured + measured / 20);
        pli_tensor_free(&gradient);
        pli_runner_free(runner);
    }
    pli_explanation_free(e);
}

RIG_TEST(a_budget_gives_the_largest_call_that_is_allowed) {
    build_append(g);
    pli_explanation *e = pli_explain(g);
    pli_memory_need need = {.size = sizeof need};
    int64_t largest;
    assert_ok(pli_explanation_memory(e, SIZES({"n", 10}), &need));
    assert_int_equal(need.inputs, 10 * 32 + 8);
    assert_int_equal(need.states, (40 + 8) * 32);
    assert_int_equal(need.total, need.inputs + need.states + 2 * 10 * 32 + need.workspace);
    assert_ok(pli_explanation_largest(e, SIZES({"seen", 0}), "n", need.total, &largest));
    assert_int_equal(largest, 10);
    assert_ok(pli_explanation_largest(e, SIZES({"seen", 0}), "n", need.total - 1, &largest));
    assert_int_equal(largest, 8);
    assert_ok(pli_explanation_largest(e, SIZES({"seen", 5}), "n", INT64_MAX, &largest));
    assert_int_equal(largest, 34);
    assert_ok(pli_explanation_largest(e, SIZES({"n", 4}), "seen", INT64_MAX, &largest));
    assert_int_equal(largest, 36);
    assert_refused(pli_explanation_largest(e, NULL, "n", 100, &largest), "nothing fits in 100");
    assert_refused(pli_explanation_largest(e, NULL, "k", 100, &largest), "no symbol k");
    assert_refused(pli_explanation_memory(e, SIZES({"n", 66}), &need), "n = 66 is outside 0 to 64");
    pli_explanation_free(e);
}

RIG_TEST(each_allocation_may_fail) {
    build_loop(g);
    char *text = NULL;
    for (int64_t count = 0; !text; count++) {
        mem_fail_after(count);
        pli_explanation *e = pli_explain(g);
        text = e ? pli_explanation_print(e, PLI_EXPLAIN_TEXT) : NULL;
        assert_int_equal(mem_fail_after(-1) < 0, text == NULL);
        if (!text) assert_int_equal(pli_last_status(), PLI_ERROR_MEMORY);
        pli_explanation_free(e);
    }
    pli_text_free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(INTERPRETER, it_shows_symbols_checks_and_fusion),
        ON(INTERPRETER, it_says_why_a_state_is_copied),
        ON(INTERPRETER, names_stay_text),
        ON(INTERPRETER, the_formula_is_the_measured_scratch),
        ON(INTERPRETER, loops_count_their_bodies),
        ON(INTERPRETER, a_budget_gives_the_largest_call_that_is_allowed),
        ON(INTERPRETER, each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
