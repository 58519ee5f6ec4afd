/* Weight formats and `compute`: what is rounded when, and one answer in each mode. */
#include "lm/precision_fixtures.h"

static const char *wide;

/* Chunks of one token are what decoding runs. */
static void assert_one_answer(pli_model *alone, pli_model *threaded) {
    tiny_scores whole = tiny_score(alone, tiny_records(TINY_LENGTHS(19, 2, 5)), 1, 0);
    assert_same_bits(whole, tiny_score(alone, tiny_records(TINY_LENGTHS(19, 2, 5)), 1, 1));
    assert_same_bits(whole, tiny_score(threaded, tiny_records(TINY_LENGTHS(19, 2, 5)), 3, 13));
    pli_model_free(alone);
    pli_model_free(threaded);
}

TEST(one_answer_in_each_format_on_each_instruction_set) {
    for (int place = 0; next_isa(&place);) {
        for (pli_quantization type = 1; pli_quantization_name(type); type++)
            assert_one_answer(load_quantized(wide, type, WITH(0)),
                              load_quantized(wide, type, WITH(.threads = 3)));
        for (pli_compute compute = PLI_COMPUTE_F32; compute <= PLI_COMPUTE_BF16; compute++) {
            assert_one_answer(
                load(wide, WITH(.weights = PLI_BF16, .compute = compute)),
                load(wide, WITH(.weights = PLI_BF16, .compute = compute, .threads = 3)));
            assert_one_answer(load(wide, WITH(INT4, .compute = compute)),
                              load(wide, WITH(INT4, .compute = compute, .threads = 3)));
        }
    }
}

TEST(one_answer_from_compiled_code) {
    pli_model_options options = {
        .weights = PLI_BF16, .compute = PLI_COMPUTE_BF16, .compile = &compiled};
    pli_model *alone = load(wide, options);
    options.threads = 3;
    assert_one_answer(alone, load(wide, options));
}

static void assert_runs(pli_model_options options, const char *compute, pli_dtype kv) {
    pli_model *model = load(wide, options);
    assert_string_equal(info_of(model).compute, compute);
    assert_string_equal(info_of(model).isa, pli_isa());
    assert_int_equal(info_of(model).kv, kv);
    pli_model_free(model);
}

TEST(the_default_follows_the_weights_and_the_cpu) {
    assert_runs(WITH(0), "f32", PLI_F32);
    assert_runs(WITH(.weights = PLI_F16), "f32", PLI_F16);
    for (int place = 0; next_isa(&place);)
        assert_runs(WITH(.weights = PLI_BF16), pli_has_matrix_unit() ? "bf16" : "f32", PLI_BF16);
    assert_runs(WITH(.weights = PLI_BF16, .compute = PLI_COMPUTE_F32), "f32", PLI_BF16);
    assert_runs(WITH(.compute = PLI_COMPUTE_BF16), "bf16", PLI_BF16);
    assert_runs(WITH(.compute = PLI_COMPUTE_BF16, .kv = PLI_F32), "bf16", PLI_F32);
    assert_runs(WITH(INT8), "int8", PLI_F16);
    assert_runs(WITH(INT4), "int8", PLI_F16);
    assert_runs(WITH(INT8, .compute = PLI_COMPUTE_F32), "f32", PLI_F16);
}

/* The same values as plain f32 weights are the reference. */
TEST(activations_are_rounded_a_little_or_with_f32_not_at_all) {
    for (pli_quantization type = 1; pli_quantization_name(type); type++) {
        pli_model *exact =
            load_quantized(wide, type, WITH(.compute = PLI_COMPUTE_F32, .kv = PLI_F32));
        tiny_scores packed = tiny_probe(exact);
        assert_ok(model_widen(exact));
        assert_int_equal(info_of(exact).quantization, PLI_QUANTIZATION_NONE);
        tiny_scores decoded = last_probe(exact);
        tiny_scores rounded = last_probe(load_quantized(wide, type, WITH(.kv = PLI_F32)));
        double exact_error = tiny_difference(&packed, &decoded);
        double rounding = tiny_difference(&rounded, &decoded);
        assert_true(exact_error < 2e-5 && rounding > 2e-4 && rounding < 0.1);
    }
    pli_model_options options = {.weights = PLI_BF16, .kv = PLI_F32, .compute = PLI_COMPUTE_F32};
    tiny_scores exact = last_probe(load(wide, options));
    options.compute = PLI_COMPUTE_BF16;
    tiny_scores rounded = last_probe(load(wide, options));
    assert_true(tiny_difference(&exact, &rounded) > 1e-4 &&
                tiny_difference(&exact, &rounded) < 0.03);
}

static pli_quantization held_as(const pli_model *model, const char *name) {
    pli_weight_info info = {.size = sizeof info};
    assert_ok(pli_store_get_weight_info(model->weights.store, name, &info));
    return info.quantization;
}

TEST(the_head_and_shared_values_keep_more_bits_than_int4) {
    pli_model *small = load(wide, WITH(INT4)), *large = load(wide, WITH(INT8));
    assert_int_equal(held_as(small, "model.layers.0.mlp.down_proj.weight"), PLI_QUANTIZATION_INT4);
    assert_int_equal(held_as(small, "model.embed_tokens.weight"), PLI_QUANTIZATION_INT4);
    assert_int_equal(held_as(small, "lm_head.weight"), PLI_QUANTIZATION_INT8);
    assert_int_equal(held_as(small, "model.layers.0.self_attn.v_proj.weight"),
                     PLI_QUANTIZATION_INT8);
    assert_int_equal(held_as(large, "model.embed_tokens.weight"), PLI_QUANTIZATION_NONE);
    assert_true(info_of(small).weight_bytes < info_of(small).parameters * 11 / 16);
    pli_model_free(small);
    pli_model_free(large);
}

TEST(a_format_that_cannot_be_made_is_refused_by_name) {
    assert_null(try_to_load(wide, WITH(.quantization = PLI_QUANTIZATION_Q4_K)));
    assert_error_has("Q4_K", "cannot round");
    assert_null(try_to_load(wide, WITH(.quantization = (pli_quantization)99)));
    assert_error_has("99 is not a pli_quantization");
    assert_null(try_to_load(wide, WITH(.compute = (pli_compute)3)));
    assert_error_has("3 is not a pli_compute");
}

/* Gives the export's path. */
static const char *export_from(pli_model *model) {
    const char *path = testing_write(testing_folder(), "model.so", "", 0);
    assert_ok(pli_model_export(model, path, NULL));
    return path;
}

TEST(an_export_keeps_its_arithmetic) {
    const char *tiny = tiny_model_write((tiny_model){.head = TINY_HEAD_OWN});
    pli_model *exact = load(tiny, WITH(INT8, .compute = PLI_COMPUTE_F32));
    pli_model *open = load(tiny, WITH(INT8));
    const char *unrounding = export_from(exact);
    assert_ok(pli_model_use_program(exact, pli_program_load(unrounding)));
    tiny_scores rounded = tiny_probe(open), wanted = tiny_probe(exact);
    assert_true(tiny_difference(&rounded, &wanted) > 1e-4);
    const char *rounding = export_from(open);

    /* The first release wrote this label, and rounded no activations. */
    pli_program *program = pli_program_load(unrounding);
    assert_text_has(pli_program_label(program),
                    "language model 1: llama with int8 and f32 weights, "
                    "its own head, f16 cache and the configuration ");
    assert_null(strstr(pli_program_label(program), "computing"));
    assert_ok(pli_model_use_program(open, program));
    assert_string_equal(info_of(open).compute, "f32");
    assert_same_bits(last_probe(open), wanted);

    assert_int_equal(pli_model_use_program(exact, pli_program_load(rounding)), PLI_ERROR_ARGUMENT);
    assert_error_has("computing in int8");
    assert_same_bits(last_probe(exact), wanted);
}

int main(void) {
    wide = write_wide_model();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_answer_in_each_format_on_each_instruction_set),
        cmocka_unit_test(one_answer_from_compiled_code),
        cmocka_unit_test(the_default_follows_the_weights_and_the_cpu),
        cmocka_unit_test(activations_are_rounded_a_little_or_with_f32_not_at_all),
        cmocka_unit_test(the_head_and_shared_values_keep_more_bits_than_int4),
        cmocka_unit_test(a_format_that_cannot_be_made_is_refused_by_name),
        cmocka_unit_test(an_export_keeps_its_arithmetic),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
