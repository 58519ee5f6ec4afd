/* Inputs that become stored weights. */
#include "pliant_constants.h"
#include "support/running.h"

static const char *const names[] = {"w", "bias"};

static pli_constant_info info_of(const pli_constants *constants, const char *name) {
    pli_constant_info info = {.size = sizeof info};
    assert_ok(pli_constants_get_info(constants, name, &info));
    return info;
}

RIG_TEST(a_matrix_is_stored_as_its_matmuls_read_it) {
    pli_value *w = pli_input(g, "w", "f32[m,k]"), *x = pli_input(g, "x", "bf16[2,n,k]"),
              *bias = pli_input(g, "bias", "f32[m]");
    pli_output(g, "right", pli_add(pli_matmul_bf16(x, pli_transpose(w, 0, 1)), bias));
    pli_output(g, "left", pli_matmul_bf16(w, pli_transpose(x, 1, 2)));
    pli_tensor weight = rig_noise(r, 1, PLI_F32, SHAPE(40, 5)),
               rows = rig_noise(r, 2, PLI_BF16, SHAPE(2, 3, 5)),
               shift = rig_noise(r, 3, PLI_F32, SHAPE(40));
    rig_compile(r, g);
    assert_ok(RUN(r, weight, rows, shift));
    pli_tensor right = rig_copy(r, r->outputs[0]), left = rig_copy(r, r->outputs[1]);

    pli_constants *constants = pli_constants_new(g, 2, names, NULL);
    assert_made(constants);
    pli_constant_info matrix = info_of(constants, "w"), vector = info_of(constants, "bias");
    assert_true(!matrix.is_input && matrix.dtype == PLI_BF16 && vector.is_input && !vector.state);
    assert_string_equal(matrix.state, "constant/w");
    assert_ok(pli_constants_set(constants, r->store, "w", &weight));
    assert_ok(pli_constants_set(constants, r->store, "bias", &shift));
    assert_int_equal(pli_store_count(r->store), 1);
    rig_compile(r, pli_constants_graph(constants));
    pli_constants_free(constants);
    assert_ok(RUN(r, rows, shift));
    assert_true(same_tensors(r->outputs[0], right) && same_tensors(r->outputs[1], left));
}

RIG_TEST(merged_axes_make_a_matrix) {
    pli_value *w = pli_input(g, "w", "f32[2,2,2]"), *x = pli_input(g, "x", "f32[2]");
    pli_output(g, "stored", pli_matmul(x, pli_flatten(w, 1, 2)));
    pli_output(g, "other_axes", pli_matmul(pli_flatten(w, 0, 1), x));
    pli_output(g, "permuted", pli_matmul(x, pli_flatten(pli_transpose(w, 1, 2), 1, 2)));
    pli_constants *constants = pli_constants_new(g, 1, names, NULL);
    pli_tensor stored = viewed(F32S(1, 2, 3, 4, 5, 6, 7, 8), SHAPE(2, 2, 2), (int64_t[]){1, 2, 4});
    assert_ok(pli_constants_set(constants, r->store, "w", &stored));
    rig_compile(r, pli_constants_graph(constants));
    pli_constants_free(constants);
    assert_ok(
        RUN(r, viewed(F32S(10, 20, 30, 40, 50, 60, 70, 80), SHAPE(2, 2, 2), NULL), F32S(1, 0)));
    assert_output(r, 0, "f32[4] 1 5 3 7");
    assert_output(r, 1, "f32[4] 10 30 50 70");
    assert_output(r, 2, "f32[4] 10 30 20 40");
}

RIG_TEST(other_uses_read_the_input) {
    pli_value *w = pli_input(g, "w", "f32[2,2]"), *x = pli_input(g, "x", "f32[2]");
    pli_output(g, "stored", pli_matmul(x, pli_cast(w, PLI_BF16)));
    pli_output(g, "unrounded", pli_matmul(x, w));
    pli_output(g, "twice", pli_matmul(x, pli_cast(pli_cast(w, PLI_F16), PLI_BF16)));
    pli_output(g, "reversed", pli_matmul(x, pli_slice(pli_cast(w, PLI_BF16), 0, NULL, NULL, -1)));
    pli_constants *constants = pli_constants_new(g, 1, names, NULL);
    pli_tensor stored = viewed(F32S(1, 2, 3, 4), SHAPE(2, 2), NULL);
    assert_ok(pli_constants_set(constants, r->store, "w", &stored));
    rig_compile(r, pli_constants_graph(constants));
    pli_constants_free(constants);
    assert_ok(RUN(r, viewed(F32S(5, 6, 7, 8), SHAPE(2, 2), NULL), F32S(1, 0)));
    assert_output(r, 0, "f32[2] 1 2");
    assert_output(r, 1, "f32[2] 5 6");
    assert_output(r, 2, "f32[2] 5 6");
    assert_output(r, 3, "f32[2] 7 8");
}

RIG_TEST(the_axis_is_the_first_readers_unless_it_is_given) {
    pli_value *w = pli_input(g, "w", "bf16[64,32]"), *x = pli_input(g, "x", "f32[n,64]");
    pli_output(g, "y", pli_matmul(pli_matmul(x, w), pli_transpose(w, 0, 1)));
    pli_tensor weight = rig_noise(r, 1, PLI_BF16, SHAPE(64, 32));
    for (int axis = -1; axis <= 1; axis++) {
        pli_constant_options options = {sizeof options, .quantization = PLI_QUANTIZATION_INT4,
                                        .compute = PLI_COMPUTE_F32, .output_axes = &axis};
        pli_constants *constants = pli_constants_new(g, 1, names, &options);
        assert_ok(pli_constants_set(constants, r->store, "w", &weight));
        pli_weight_info held = {.size = sizeof held};
        assert_ok(pli_store_get_weight_info(r->store, "constant/w", &held));
        assert_true(held.quantization == PLI_QUANTIZATION_INT4 && held.compute == PLI_COMPUTE_F32);
        assert_int_equal(held.output_axis, axis != 0);
        pli_constants_free(constants);
    }
}

static pli_status status_of(const pli_graph *g, const char *name, pli_constant_options options) {
    options.size = sizeof options;
    pli_constants *constants = pli_constants_new(g, 1, &name, &options);
    pli_constants_free(constants);
    return constants ? PLI_OK : pli_last_status();
}

RIG_TEST(bad_arguments_are_refused) {
    pli_value *w = pli_input(g, "w", "f32[2,2]"), *taken = pli_input(g, "taken", "f32[2,2]");
    pli_size(g, "n", 0, 9);
    pli_state(g, "constant/taken", "f32[2,2]");
    pli_output(g, "y", pli_matmul(taken, w));
    const pli_constant_options none = {0};
    assert_refused(status_of(g, "v", none), "no input tensor named v");
    assert_refused(status_of(g, "n", none), "no input tensor named n");
    assert_refused(status_of(g, NULL, none), "NULL");
    assert_refused(status_of(NULL, "w", none), "NULL");
    assert_refused(status_of(g, "taken", none), "constant/taken");
    assert_refused(status_of(g, "w", (pli_constant_options){.dtype = PLI_I32}), "int8");
    assert_refused(status_of(g, "w", (pli_constant_options){.quantization = PLI_QUANTIZATION_Q4_K}),
                   "int8");
    assert_refused(status_of(g, "w", (pli_constant_options){.output_axes = (int[]){2}}), "axis");

    pli_constants *constants = pli_constants_new(g, 1, names, NULL);
    assert_refused(pli_constants_set(constants, r->store, "w", &F32S(1)), "w", "matrix of f32");
    assert_refused(pli_constants_set(constants, r->store, "taken", &F32S(1)), "not declared");
    pli_constants_free(constants);
}

RIG_TEST(each_allocation_may_fail) {
    pli_value *w = pli_input(g, "w", "f32[2,2]"), *ids = pli_input(g, "ids", "i64[n]");
    pli_output(g, "y", pli_matmul(w, pli_gather(w, 1, ids)));
    for (int64_t count = 0;; count++) {
        mem_fail_after(count);
        pli_status status = status_of(g, "w", (pli_constant_options){.dtype = PLI_F16});
        bool none_failed = mem_fail_after(-1) >= 0;
        assert_int_equal(status, none_failed ? PLI_OK : PLI_ERROR_MEMORY);
        if (none_failed) break;
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(a_matrix_is_stored_as_its_matmuls_read_it),
        ON(INTERPRETER, merged_axes_make_a_matrix),
        ON(INTERPRETER, other_uses_read_the_input),
        ON(INTERPRETER, the_axis_is_the_first_readers_unless_it_is_given),
        ON(INTERPRETER, bad_arguments_are_refused),
        ON(INTERPRETER, each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
