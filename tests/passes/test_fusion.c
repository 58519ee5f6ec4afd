/* What the passes make of common graphs: how many thunks, kernels and bytes of scratch. */
#include "pliant_explain.h"
#include "pliant_nn.h"
#include "support/running.h"

#include <stdio.h>
#include <string.h>

static int steps_for(rig *r, pli_value *result) {
    pli_output(pli_graph_of(result), "result", result);
    rig_compile(r, pli_graph_of(result));
    return rig_info(r).steps;
}

static pli_value *rows(rig *r) { return pli_input(rig_graph(r), "x", "f32[n,64]"); }

static pli_value *weight(pli_value *x, const char *name, const char *type) {
    return pli_state(pli_graph_of(x), name, type);
}

RIG_TEST(row_reductions_are_one_thunk) {
    assert_int_equal(steps_for(r, pli_softmax(rows(r), -1)), 1);
    assert_int_equal(steps_for(r, pli_argmax(pli_tanh(rows(r)), -1)), 1);
    pli_value *x = rows(r);
    assert_int_equal(steps_for(r, pli_layer_norm(pli_add(x, x), weight(x, "gain", "bf16[64]"),
                                                 weight(x, "shift", "bf16[64]"), 1e-5)),
                     1);
}

RIG_TEST(views_and_gathers_cost_no_thunk) {
    pli_value *x = pli_slice(pli_transpose(pli_exp(rows(r)), 0, 1), 1, NULL, NULL, -2);
    assert_int_equal(steps_for(r, pli_sum(pli_flatten(x, 0, 1), 0)), 1);
    pli_value *places = pli_mod(pli_input(g, "places", "i64[n]"), pli_int(g, 9));
    assert_int_equal(steps_for(r, pli_sigmoid(pli_gather(
                                      pli_exp(pli_state(g, "table", "f32[9,64]")), 0, places))),
                     1);
}

RIG_TEST(clamped_indices_need_no_check) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *start = pli_input(g, "start", "i32");
    pli_value *length = pli_size(g, "length", 0, INT64_MAX), *zero = pli_int(g, 0);
    pli_value *last = pli_sub(pli_dim(x, 0), length);
    pli_value *window =
        pli_add(pli_max(pli_min(pli_cast(start, PLI_I64), last), zero), pli_arange(zero, length));
    pli_value *narrow = pli_min(pli_max(start, zero), pli_int(g, 2));
    pli_value *table = pli_arange(zero, pli_int(g, 3));
    assert_int_equal(steps_for(r, pli_add(pli_gather(x, 0, window), pli_gather(table, 0, narrow))),
                     1);
    const pli_tensor nine = {.data = &(int32_t){9}, .dtype = PLI_I32};
    assert_ok(RUN(r, F32S(1, 2, 3), nine, I64(2)));
    assert_output(r, 0, "f32[2] 4 5");
    assert_refused(RUN(r, F32S(1, 2, 3), nine, I64(4)), "gather");
}

RIG_TEST(an_index_that_may_have_wrapped_is_checked) {
    pli_value *places = pli_arange(pli_int(g, 0), pli_size(g, "n", 0, 200));
    pli_value *bytes = pli_min(pli_cast(places, PLI_I8), pli_int(g, 3));
    steps_for(r, pli_gather(pli_arange(pli_int(g, 0), pli_int(g, 200)), 0, bytes));
    assert_ok(RUN(r, I64(128)));
    assert_refused(RUN(r, I64(129)), "-128");
}

RIG_TEST(constants_reach_a_loop_with_no_thunk) {
    pli_value *root = pli_sqrt(pli_cast(pli_int(g, 16), PLI_F32));
    pli_variable *x = pli_variable_new(pli_input(g, "x", "f32[n]"));
    pli_loop_begin(pli_int(g, 2), NULL);
    pli_write(x, pli_div(pli_read(x), root));
    pli_loop_end(g);
    assert_int_equal(steps_for(r, pli_read(x)), 3); /* a copy, the loop and its body */
    assert_ok(RUN(r, F32S(32)));
    assert_output(r, 0, "f32[1] 2");
}

/* Compiles the graph, checks it against the graph as written, and gives its number of thunks. */
static int checked_steps(rig *r, pli_graph *g, pli_tensor a, pli_tensor b) {
    const pli_backend own = r->backend;
    pli_tensor wanted[4];
    r->backend = PLI_BACKEND_REFERENCE;
    rig_compile(r, g);
    assert_ok(RUN(r, a, b));
    for (int i = 0; i < rig_info(r).outputs; i++) wanted[i] = rig_copy(r, r->outputs[i]);
    r->backend = own;
    rig_compile(r, g);
    assert_ok(RUN(r, a, b));
    for (int i = 0; i < rig_info(r).outputs; i++)
        assert_true(same_tensors(r->outputs[i], wanted[i]));
    return rig_info(r).steps;
}

RIG_TEST(a_transposed_product_is_turned_unless_it_is_read_as_it_is) {
    pli_value *x = pli_input(g, "x", "f32[n,6]"), *y = pli_input(g, "y", "f32[n,4]");
    pli_value *product = pli_matmul(pli_transpose(x, 0, 1), y);
    pli_value *heads = pli_unflatten(product, 0, PLI_VALUES(pli_int(g, 2), pli_int(g, 3)));
    pli_output(g, "turned", pli_permute(pli_cast(heads, PLI_BF16), PLI_AXES(2, 0, 1)));
    const pli_tensor a = rig_noise(r, 1, PLI_F32, SHAPE(5, 6)),
                     b = rig_noise(r, 2, PLI_F32, SHAPE(5, 4));
    assert_int_equal(checked_steps(r, g, a, b), 1);
    pli_output(g, "plain", product);
    assert_int_equal(checked_steps(r, g, a, b), 2);
}

/* The generated code of the nests, without the prelude that defines their helpers. */
static bool nests_divide(rig *r, pli_value *result) {
    pli_output(pli_graph_of(result), "result", result);
    pli_explanation *explanation = pli_explain(pli_graph_of(result));
    char *source = pli_explanation_print(explanation, PLI_EXPLAIN_SOURCE);
    assert_made(source);
    const char *nests = strstr(arena_string(&r->memory, source), "kernel1(");
    pli_text_free(source);
    pli_explanation_free(explanation);
    assert_non_null(nests);
    return strstr(nests, "int_floor_div(") || strstr(nests, " / ");
}

static pli_value *flattened_across(rig *r, const char *type) {
    pli_value *x = pli_input(rig_graph(r), "x", type);
    return pli_exp(pli_flatten(pli_transpose(x, 0, 1), 1, 2));
}

RIG_TEST(no_element_costs_a_division) {
    assert_false(nests_divide(r, flattened_across(r, "f32[b,8,n]")));
    assert_false(nests_divide(r, flattened_across(r, "f32[b,8,5]")));
    assert_true(nests_divide(r, flattened_across(r, "f32[b,8,2]"))); /* it is a shift */

    pli_value *x = pli_input(g, "x", "f32[a,b]"), *y = pli_input(g, "y", "f32[c,d]"), *gradient,
              *product = pli_mul(pli_exp(y), pli_exp(x));
    assert_ok(pli_vjp(1, &product, &product, 1, &x, &gradient));
    assert_false(nests_divide(r, gradient));
}

RIG_TEST(a_bias_for_each_head_is_an_epilogue) {
    pli_value *x = pli_input(g, "x", "f32[n,6]"), *w = pli_input(g, "w", "f32[6,6]");
    pli_value *sizes[] = {pli_int(g, 2), pli_int(g, 3)};
    pli_value *bias = pli_reshape(pli_narrow(w, 0, sizes[0], pli_int(g, 1)), 2, sizes);
    pli_value *heads = pli_add(pli_unflatten(pli_matmul(x, w), 1, 2, sizes), bias);
    pli_output(g, "y", pli_div(heads, pli_float(g, 4)));
    assert_int_equal(checked_steps(r, g, rig_noise(r, 1, PLI_F32, SHAPE(5, 6)),
                                   rig_noise(r, 2, PLI_F32, SHAPE(6, 6))),
                     1);
}

RIG_TEST(a_light_op_on_a_shared_tensor_gets_no_buffer) {
    pli_value *x = pli_input(g, "x", "f32[n,6]"), *w = pli_input(g, "w", "f32[6,6]");
    pli_value *product = pli_matmul(x, w), *square = pli_mul(product, product);
    pli_output(g, "rows", pli_sum(pli_add(square, product), 1));
    pli_output(g, "columns", pli_sum(square, 0));
    assert_int_equal(checked_steps(r, g, rig_noise(r, 1, PLI_F32, SHAPE(5, 6)),
                                   rig_noise(r, 2, PLI_F32, SHAPE(6, 6))),
                     3);
}

RIG_TEST(a_scatter_into_zeros_goes_into_what_it_is_added_to) {
    pli_value *x = pli_input(g, "x", "f32[n,6]"), *at = pli_input(g, "at", "i64[n,1]");
    pli_value *zeros = pli_full(pli_int(g, 0), PLI_F32, PLI_VALUES(pli_dim(x, 0), pli_dim(x, 1)));
    pli_output(g, "y", pli_add(pli_scatter_add(zeros, 1, at, pli_int(g, 1)), pli_mul(x, x)));
    const pli_tensor places = viewed(I64S(5, 0, 5), SHAPE(3, 1), NULL);
    /* The check, the updates, the square and the scatter. */
    assert_int_equal(checked_steps(r, g, rig_noise(r, 1, PLI_F32, SHAPE(3, 6)), places), 4);
}

RIG_TEST(nests_that_differ_in_a_seed_share_their_code) {
    pli_value *x = pli_input(g, "x", "u64[n]");
    pli_output(g, "first", pli_threefry(x, pli_int(g, 0x9e3779b9)));
    pli_output(g, "second", pli_threefry(x, pli_int(g, 0x7f4a7c15)));
    pli_input(g, "unused", "i64");
    checked_steps(r, g, VECTOR_OF(uint64_t, PLI_U64, 1, 2), I64(0));
    assert_int_equal(rig_info(r).kernels, 1);
}

RIG_TEST(a_matmul_takes_its_readers_as_an_epilogue) {
    pli_value *x = pli_input(g, "x", "f32[b,n,64]");
    pli_value *hidden =
        pli_gelu(pli_linear(x, weight(x, "w", "bf16[64,64]"), weight(x, "bias", "bf16[64]")));
    assert_int_equal(steps_for(r, pli_cast(pli_add(hidden, x), PLI_BF16)), 1);
    x = rows(r);
    pli_graph *graph = pli_graph_of(x);
    pli_value *heads = pli_unflatten(pli_linear(x, weight(x, "w", "f32[64,64]"), NULL), -1,
                                     PLI_VALUES(pli_int(graph, 2), pli_int(graph, 32)));
    assert_int_equal(steps_for(r, pli_cast(heads, PLI_BF16)), 1);
}

RIG_TEST(costly_work_is_not_repeated_by_a_broadcast) {
    pli_value *x = rows(r);
    assert_int_equal(steps_for(r, pli_mul(x, pli_cos(weight(x, "angles", "f32[64]")))), 2);
    x = rows(r);
    assert_int_equal(steps_for(r, pli_sub(x, pli_mean(x, 0))), 2);
}

RIG_TEST(the_norm_of_a_head_is_not_repeated_for_each_of_its_elements) {
    for (int casts = 0; casts < 2; casts++) {
        pli_value *x = pli_input(rig_graph(r), "x", "f32[n,4,16]");
        pli_value *flat = pli_flatten(pli_rms_norm(x, NULL, 1e-5), 1, 2);
        flat = casts ? pli_cast(flat, PLI_BF16) : pli_add(flat, weight(x, "bias", "f32[64]"));
        assert_int_equal(steps_for(r, flat), casts ? 1 : 2);
    }
}

RIG_TEST(sums_of_whole_tensors_share_kernels) {
    enum { TENSORS = 12 };
    pli_value *total = pli_float(g, 0);
    double expected = 0;
    for (int i = 0; i < TENSORS; i++) {
        char name[16];
        snprintf(name, sizeof name, "w%d", i);
        pli_tensor values = rig_noise(r, i, PLI_F32, SHAPE(512, 256));
        for (int64_t j = 0; j < pli_tensor_count(&values); j++) expected += number_at(values, j);
        rig_set(r, name, values);
        total = pli_add(total, pli_sum(pli_state(g, name, "f32[512,256]"), PLI_ALL_AXES));
    }
    assert_int_equal(steps_for(r, total), 2 * TENSORS + 1);
    assert_int_equal(rig_info(r).kernels, 3);
    assert_ok(rig_run(r, 0, NULL));
    assert_true(number_at(r->outputs[0], 0) == expected);
}

static pli_value *layers(pli_value *x, int count) {
    for (int i = 0; i < count; i++) {
        char name[16];
        snprintf(name, sizeof name, "w%d", i);
        x = pli_add(x, pli_relu(pli_linear(pli_rms_norm(x, NULL, 1e-5),
                                           weight(x, name, "f32[64,64]"), NULL)));
    }
    return x;
}

RIG_TEST(depth_adds_no_kernels_and_no_scratch) {
    enum { SHALLOW = 3, DEEP = 30 };
    for (int i = 0; i < DEEP; i++) {
        char name[16];
        snprintf(name, sizeof name, "w%d", i);
        rig_set(r, name, rig_noise(r, i, PLI_F32, SHAPE(64, 64)));
    }
    pli_tensor x = rig_noise(r, 0, PLI_F32, SHAPE(100, 64));
    assert_int_equal(steps_for(r, layers(rows(r), SHALLOW)), 2 * SHALLOW);
    assert_ok(RUN(r, x));
    int kernels = rig_info(r).kernels;
    int64_t scratch = pli_runner_scratch_bytes(r->runner);
    assert_int_equal(steps_for(r, layers(rows(r), DEEP)), 2 * DEEP);
    assert_ok(RUN(r, x));
    assert_int_equal(rig_info(r).kernels, kernels);
    assert_int_equal(pli_runner_scratch_bytes(r->runner), scratch);
}

RIG_TEST(a_very_long_chain_is_cut_into_kernels) {
    enum { LENGTH = 20000 };
    pli_value *x = pli_input(g, "x", "i64[n]");
    for (int i = 0; i < LENGTH; i++) x = pli_add(x, pli_int(g, 1));
    assert_in_range(steps_for(r, x), 2, LENGTH / 100);
    assert_in_range(rig_info(r).kernels, 1, 3);
    assert_ok(RUN(r, I64S(0, 5)));
    assert_output(r, 0, "i64[2] 20000 20005");
}

static void note_pass(void *names, const char *pass, double seconds, const char *text) {
    assert_true(seconds >= 0);
    if (strcmp(pass, "fuse") == 0) assert_text_has(text, "exp v");
    if (strcmp(pass, "emit") == 0) assert_null(strstr(text, "*/ secret"));
    snprintf((char *)names + strlen(names), 16, "%s ", pass);
}

RIG_TEST(each_pass_can_be_dumped_and_names_stay_out_of_code) {
    char names[256] = "";
    pli_output(g, "*/ secret", pli_exp(pli_input(g, "*/ secret", "f32[n]")));
    pli_program *program = pli_compile(
        g, &(pli_compile_options){
               .size = sizeof(pli_compile_options), .dump = note_pass, .dump_context = names});
    assert_made(program);
    assert_string_equal(
        names, "simplify recognize fuse loops order in-place join signature plan emit build ");
    pli_program_free(program);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(INTERPRETER, a_transposed_product_is_turned_unless_it_is_read_as_it_is),
        ON(INTERPRETER, no_element_costs_a_division),
        ON(INTERPRETER, a_bias_for_each_head_is_an_epilogue),
        ON(INTERPRETER, a_light_op_on_a_shared_tensor_gets_no_buffer),
        ON(INTERPRETER, a_scatter_into_zeros_goes_into_what_it_is_added_to),
        ON(NATIVE, nests_that_differ_in_a_seed_share_their_code),
        ON(INTERPRETER, clamped_indices_need_no_check),
        ON(INTERPRETER, an_index_that_may_have_wrapped_is_checked),
        ON(INTERPRETER, constants_reach_a_loop_with_no_thunk),

        ON(INTERPRETER, row_reductions_are_one_thunk),
        ON(INTERPRETER, views_and_gathers_cost_no_thunk),
        ON(INTERPRETER, a_matmul_takes_its_readers_as_an_epilogue),
        ON(INTERPRETER, costly_work_is_not_repeated_by_a_broadcast),
        ON(INTERPRETER, the_norm_of_a_head_is_not_repeated_for_each_of_its_elements),
        ON(NATIVE, sums_of_whole_tensors_share_kernels),
        ON(NATIVE, depth_adds_no_kernels_and_no_scratch),
        ON(NATIVE, a_very_long_chain_is_cut_into_kernels),
        ON(NATIVE, each_pass_can_be_dumped_and_names_stay_out_of_code),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
