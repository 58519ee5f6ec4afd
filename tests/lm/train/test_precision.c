/* Mixed precision, and adapters on weights that stay packed. */
#include "base/file.h"
#include "lm/precision_fixtures.h"

#include <math.h>

static const char *wide, *gpt2;

static pli_data *records(void) { return tiny_records(TINY_LENGTHS(12, 7)); }

static pli_model *adapted(pli_model *model) {
    assert_ok(pli_model_add_adapter(
        model, &(pli_adapter_options){sizeof(pli_adapter_options), .rank = 2}));
    return model;
}

static pli_train_options steps(int count) {
    return TINY_OPTIONS(.steps = PLI_SET(count), .learning_rate = PLI_SET(2e-3),
                        .dropout = PLI_SET(0), .keep_order = true);
}

static tiny_run train(pli_model *model, pli_train_options options) {
    tiny_run run = tiny_train(model, records(), options, 0);
    assert_ok(run.status);
    return run;
}

/* Only the last sums differ. One activation that was rounded otherwise would show a hundred times
 * as much. */
static void assert_trains_as_it_scores(pli_model *model) {
    train(model, steps(1));
    tiny_scores scores = tiny_probe(model);
    double loss = 0;
    for (size_t i = 0; i < scores.count; i++) loss -= scores.logprobs[i] / (double)scores.count;
    assert_true(fabs(train(model, steps(1)).steps[0].loss - loss) < 1e-6);
    pli_model_free(model);
}

TEST(training_rounds_what_scoring_rounds) {
    for (int place = 0; next_isa(&place);) {
        assert_trains_as_it_scores(adapted(load(wide, WITH(INT8))));
        assert_trains_as_it_scores(load(gpt2, WITH(.compute = PLI_COMPUTE_BF16)));
    }
    assert_trains_as_it_scores(adapted(load(gpt2, WITH(INT4))));
    assert_trains_as_it_scores(adapted(load(wide, WITH(INT4, .compute = PLI_COMPUTE_BF16))));
    assert_trains_as_it_scores(
        adapted(load(wide, WITH(.weights = PLI_BF16, .compute = PLI_COMPUTE_BF16))));
    assert_trains_as_it_scores(load(gpt2, WITH(.compute = PLI_COMPUTE_BF16, .kv = PLI_F16)));
}

static void assert_stays_packed(pli_model *model, pli_train_options options) {
    int64_t base = info_of(model).weight_bytes;
    watch_warnings();
    tiny_run run = train(adapted(model), options);
    assert_string_equal(warnings, "");
    assert_string_equal(run.summary.compute, "int8");
    assert_true(run.steps[run.count - 1].loss < run.steps[0].loss);
    int64_t adapter = info_of(model).adapter_parameters * (int64_t)sizeof(float);
    assert_int_equal(info_of(model).weight_bytes, base + adapter);
    assert_true(run.summary.state_bytes <= base + 4 * adapter);
}

TEST(an_adapter_trains_saves_and_reloads_on_packed_weights) {
    for (pli_quantization type = 1; pli_quantization_name(type); type++) {
        pli_train_options options = steps(2);
        options.folder = testing_folder();
        options.recompute = type % 2;
        pli_model *model = load_quantized(wide, type, WITH(0));
        assert_stays_packed(model, options);
        pli_model *again = load_quantized(wide, type, WITH(0));
        assert_ok(pli_model_load_adapter(again, options.folder));
        assert_same_bits(last_probe(again), last_probe(model));
    }
}

TEST(a_tied_head_and_transposed_weights_stay_packed_too) {
    const char *llama = tiny_model_write((tiny_model){0});
    pli_model *models[] = {load(gpt2, WITH(INT4, .from_scratch = true, .compile = &compiled)),
                           load(llama, WITH(INT8, .from_scratch = true))};
    for (int i = 0; i < COUNT_OF(models); i++) {
        assert_stays_packed(models[i], steps(2));
        pli_model_free(models[i]);
    }
}

TEST(packed_weights_give_the_gradients_of_their_values) {
    pli_model_options exact = {INT4, .compute = PLI_COMPUTE_F32};
    pli_model *packed = adapted(load(wide, exact)), *decoded = adapted(load(wide, exact));
    pli_model *rounding = adapted(load(wide, WITH(INT4)));
    assert_ok(model_widen(decoded));
    tiny_run found = train(packed, steps(2)), wanted = train(decoded, steps(2));
    tiny_run near = train(rounding, steps(2));
    for (int i = 0; i < 2; i++) {
        double norm = wanted.steps[i].gradient_norm;
        assert_true(fabs(found.steps[i].gradient_norm / norm - 1) < 1e-4);
        assert_true(fabs(near.steps[i].gradient_norm / norm - 1) < 0.03);
    }
    pli_model_free(packed);
    pli_model_free(decoded);
    pli_model_free(rounding);
}

TEST(mixed_precision_rounds_and_keeps_f32_weights) {
    pli_model *plain = load(gpt2, WITH(0)), *mixed = load(gpt2, WITH(0));
    pli_train_options options = steps(4);
    tiny_run wanted = train(plain, options);
    options.compute = PLI_COMPUTE_BF16;
    tiny_probe(mixed); /* so that it has a program and a cache to give up */
    tiny_run found = train(mixed, options);
    assert_string_equal(wanted.summary.compute, "f32");
    assert_string_equal(found.summary.compute, "bf16");
    for (int i = 0; i < 4; i++) {
        double error = fabs(found.steps[i].loss - wanted.steps[i].loss);
        assert_true(error > 1e-6 && error < 0.01);
        assert_true(fabs(found.steps[i].gradient_norm / wanted.steps[i].gradient_norm - 1) < 0.02);
    }
    const char *folder = testing_folder();
    assert_int_equal(info_of(mixed).weights, PLI_F32);
    assert_ok(pli_model_save(mixed, folder));
    assert_same_bits(last_probe(mixed),
                     last_probe(load(folder, WITH(.compute = PLI_COMPUTE_BF16))));
    pli_model_free(plain);
}

TEST(training_all_weights_decodes_them_and_says_so) {
    pli_model *model = load(gpt2, WITH(INT4));
    watch_warnings();
    assert_string_equal(train(model, steps(1)).summary.compute, "f32");
    assert_text_has(warnings, "decodes the quantised ones to f32");
    assert_null(strstr(warnings, "another layout"));
    assert_int_equal(info_of(model).quantization, PLI_QUANTIZATION_NONE);
    pli_model_free(model);
}

static tiny_run run_in(const char *folder, pli_model_options loading, int last, bool resume) {
    pli_model *model = adapted(load(gpt2, loading));
    pli_train_options options = steps(last);
    options.folder = folder;
    options.resume = resume;
    tiny_run run = tiny_train(model, records(), options, 0);
    pli_model_free(model);
    return run;
}

TEST(a_resumed_run_keeps_its_arithmetic) {
    const pli_model_options starts[] = {
        {INT4}, {INT4, .compute = PLI_COMPUTE_F32}, {.compute = PLI_COMPUTE_BF16}};
    for (int i = 0; i < COUNT_OF(starts); i++) {
        const char *folder = testing_folder();
        pli_model_options later = starts[i];
        tiny_run whole = run_in(NULL, starts[i], 3, false);
        assert_ok(run_in(folder, starts[i], 1, false).status);
        later.compute = starts[i].compute == PLI_COMPUTE_F32 ? PLI_COMPUTE_BF16 : PLI_COMPUTE_F32;
        assert_int_equal(run_in(folder, later, 3, true).status, PLI_ERROR_ARGUMENT);
        assert_error_has("the arithmetic was", whole.summary.compute);
        later.compute = PLI_COMPUTE_AUTO;
        tiny_run rest = run_in(folder, later, 3, true);
        assert_ok(rest.status);
        assert_string_equal(rest.summary.compute, whole.summary.compute);
        assert_true(rest.count == 2 && rest.steps[1].loss == whole.steps[2].loss);
    }
}

TEST(a_run_on_bf16_weights_keeps_its_arithmetic_on_another_cpu) {
    for (int first = 0; next_isa(&first);) {
        const char *folder = testing_folder(), *compute = pli_has_matrix_unit() ? "bf16" : "f32";
        assert_string_equal(run_in(folder, WITH(.weights = PLI_BF16), 1, false).summary.compute,
                            compute);
        for (int later = 0; next_isa(&later);) {
            tiny_run rest = run_in(folder, WITH(.weights = PLI_BF16), 1 + later, true);
            assert_ok(rest.status);
            assert_string_equal(rest.summary.compute, compute);
        }
    }
}

TEST(a_run_is_not_resumed_on_weights_of_another_format) {
    const char *folder = testing_folder();
    assert_ok(run_in(folder, WITH(INT4), 1, false).status);
    assert_int_equal(run_in(folder, WITH(INT8), 2, true).status, PLI_ERROR_ARGUMENT);
    assert_error_has("in int4", "in int8");
}

/* Written after step 1 by the first release, and never to be written again. */
TEST(a_version_1_run_on_int8_weights_resumes_in_f32) {
    const char *folder = testing_folder();
    text_buffer saved = {0};
    assert_ok(file_read(TEST_DATA "/checkpoints/run_version1_int8.safetensors", &saved));
    testing_write(folder, "checkpoint.safetensors", saved.bytes, saved.length);
    text_free(&saved);
    tiny_run rest = run_in(folder, WITH(INT8), 3, true);
    assert_ok(rest.status);
    assert_string_equal(rest.summary.compute, "f32");
    assert_float_equal(rest.steps[1].loss, 3.68920851, 1e-5); /* as that release went on */
}

int main(void) {
    wide = write_wide_model();
    gpt2 = tiny_model_write((tiny_model){.family = "gpt2"});
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(training_rounds_what_scoring_rounds),
        cmocka_unit_test(an_adapter_trains_saves_and_reloads_on_packed_weights),
        cmocka_unit_test(a_tied_head_and_transposed_weights_stay_packed_too),
        cmocka_unit_test(packed_weights_give_the_gradients_of_their_values),
        cmocka_unit_test(mixed_precision_rounds_and_keeps_f32_weights),
        cmocka_unit_test(training_all_weights_decodes_them_and_says_so),
        cmocka_unit_test(a_resumed_run_keeps_its_arithmetic),
        cmocka_unit_test(a_run_on_bf16_weights_keeps_its_arithmetic_on_another_cpu),
        cmocka_unit_test(a_run_is_not_resumed_on_weights_of_another_format),
        cmocka_unit_test(a_version_1_run_on_int8_weights_resumes_in_f32),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
