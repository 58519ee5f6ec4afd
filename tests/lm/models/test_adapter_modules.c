/* Adapters that have whole modules, or LoRA on the embedding and the head. */
#include "lm/precision_fixtures.h"

#include <math.h>

#define ADAPTER(...) ((pli_adapter_options){sizeof(pli_adapter_options), .rank = 2, __VA_ARGS__})
#define WEIGHTS "adapter_model.safetensors"
#define KEY(name) "base_model.model." name

static const char *tied, *untied, *gpt2;

static pli_model *adapted(pli_model *model, pli_adapter_options options) {
    assert_ok(pli_model_add_adapter(model, &options));
    return model;
}

static tiny_run train(pli_model *model, pli_train_options options, int stop_after) {
    options.steps = (pli_optional_int)PLI_SET(2);
    options.learning_rate = (pli_optional_real)PLI_SET(0.05);
    tiny_run run = tiny_train(model, tiny_records(TINY_LENGTHS(3, 5)), options, stop_after);
    assert_ok(run.status);
    return run;
}

static double distance(tiny_scores a, tiny_scores b) { return tiny_difference(&a, &b); }

TEST(each_kind_is_trained_saved_loaded_and_merged) {
    const struct {
        const char *source;
        pli_adapter_options options;
        int64_t parameters;
        bool stays_tied;
    } kinds[] = {
        {tied, ADAPTER(.targets = "lm_head"), 2 * (12 + 32), false},
        {tied, ADAPTER(.targets = "lm_head", .ensure_weight_tying = true), 2 * (12 + 32), true},
        {tied, ADAPTER(.targets = "lm_head", .modules_to_save = "embed_tokens,norm"),
         2 * (12 + 32) + 32 * 12 + 12, false},
        {untied, ADAPTER(.targets = "embed_tokens", .modules_to_save = "1.mlp"),
         2 * (12 + 32) + 3 * 12 * 20, false},
        {gpt2,
         ADAPTER(.targets = "wpe", .modules_to_save = "wte,ln_f", .ensure_weight_tying = true),
         2 * (12 + 128) + 32 * 12 + 2 * 12, true},
    };
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        const char *adapter = testing_folder(), *merged = testing_folder();
        tiny_scores base = last_probe(load(kinds[i].source, WITH(0)));
        pli_model *model = adapted(load(kinds[i].source, WITH(0)), kinds[i].options);
        assert_same_bits(tiny_probe(model), base);
        assert_int_equal(info_of(model).adapter_parameters, kinds[i].parameters);
        tiny_run run = train(model, TINY_OPTIONS(.folder = adapter), 0);
        assert_int_equal(run.summary.trained_parameters, kinds[i].parameters);
        tiny_scores trained = tiny_probe(model);
        assert_true(distance(trained, base) > 0.01);
        assert_same_bits(last_probe(load(adapter, WITH(0))), trained);

        assert_ok(pli_model_merge_adapter(model));
        assert_int_equal(model->config.tied, kinds[i].stays_tied);
        tiny_scores in_memory = last_probe(model);
        assert_true(distance(in_memory, trained) < 2e-5);
        assert_ok(pli_merge(adapter, NULL, merged, NULL));
        assert_same_bits(last_probe(load(merged, WITH(0))), in_memory);
    }
}

static double second_loss(pli_train_options options, int stop_after) {
    pli_model *model =
        adapted(load(tied, WITH(0)), ADAPTER(.targets = "lm_head,embed_tokens",
                                             .modules_to_save = "norm", .dropout = .5));
    tiny_run run = train(model, options, stop_after);
    pli_model_free(model);
    return run.steps[run.count - 1].loss;
}

TEST(a_head_with_dropout_has_the_same_losses_padded_and_resumed) {
    double ragged = second_loss(TINY_OPTIONS(0), 0);
    assert_true(fabs(second_loss(TINY_OPTIONS(.dropout = PLI_SET(0)), 0) - ragged) > 1e-4);
    pli_train_options padded = {.batching = PLI_BATCHING_BUCKETS,
                                .buckets = (int64_t[]){7},
                                .bucket_count = 1,
                                .recompute = true};
    assert_true(fabs(second_loss(padded, 0) - ragged) < 2e-5);
    const char *folder = testing_folder();
    second_loss(TINY_OPTIONS(.folder = folder), 1);
    assert_true(second_loss(TINY_OPTIONS(.folder = folder, .resume = true), 0) == ragged);
}

TEST(a_quantised_base_stays_packed_and_merges_to_f32) {
    const char *adapter = testing_folder(), *packed = testing_folder(), *merged = testing_folder();
    assert_ok(pli_convert(tied, packed, &WITH(sizeof(pli_model_options), INT4)));
    pli_model *model = adapted(load(packed, WITH(.compute = PLI_COMPUTE_F32, .kv = PLI_F32)),
                               ADAPTER(.targets = "lm_head", .modules_to_save = "0.mlp.up_proj"));
    train(model, TINY_OPTIONS(.folder = adapter), 0);
    for (int i = 0; i < model->weights.weights.count; i++) {
        const model_weight *weight = model->weights.weights.items[i];
        if (weight_is_layer_matrix(weight))
            assert_true(weight_formats_of(&model->weights, &weight->spec).quantization);
    }
    assert_ok(pli_merge(packed, adapter, merged, NULL));
    pli_model *whole = load(merged, WITH(0));
    assert_true(info_of(whole).weights == PLI_F32 && !info_of(whole).quantization);
    assert_true(distance(last_probe(whole), last_probe(model)) < 2e-5);
}

TEST(names_that_do_not_fit_are_refused) {
    const struct {
        pli_adapter_options options;
        const char *message;
    } cases[] = {
        {ADAPTER(.modules_to_save = "head"), "the module to save \"head\" is none of this model's"},
        {ADAPTER(.targets = "norm"), "the LoRA target \"norm\" is none of this model's"},
        {ADAPTER(.targets = "q_proj", .modules_to_save = "self_attn"), "cannot be both"},
        {ADAPTER(.targets = "lm_head", .modules_to_save = "embed_tokens",
                 .ensure_weight_tying = true),
         "cannot be both"},
    };
    pli_model *model = load(tied, WITH(0));
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(pli_model_add_adapter(model, &cases[i].options), PLI_ERROR_ARGUMENT);
        assert_error_has(cases[i].message);
        assert_int_equal(info_of(model).adapter_parameters, 0);
    }
    pli_model_free(model);
}

/* An adapter of one q_proj, with tables of 40 rows under these keys. They differ if `apart`. */
static const char *write_resized(const char *source, int count, const char *const *keys,
                                 bool apart) {
    static float values[41 * 12];
    for (int i = 0; i < COUNT_OF(values); i++) values[i] = sinf((float)(i * i));
    const char *folder = testing_folder();
    pli_model *model = adapted(load(source, WITH(0)), ADAPTER(.targets = "0.self_attn.q_proj"));
    assert_ok(pli_model_save(model, folder));
    pli_model_free(model);
    const char *names[4] = {KEY("model.layers.0.self_attn.q_proj.lora_A.weight"),
                            KEY("model.layers.0.self_attn.q_proj.lora_B.weight")};
    int64_t shapes[][2] = {{2, 12}, {12, 2}, {40, 12}, {40, 12}};
    pli_tensor tensors[4];
    for (int i = 0; i < 2 + count; i++) {
        if (i >= 2) names[i] = keys[i - 2];
        tensors[i] = (pli_tensor){values + (apart ? i : 0), PLI_F32, 2, shapes[i], NULL};
    }
    assert_ok(pli_tensor_file_write(tiny_path(folder, WEIGHTS), 2 + count, names, tensors));
    return folder;
}

static const char *const tables[] = {KEY("lm_head.weight"), KEY("model.embed_tokens.weight")};

TEST(a_resized_vocabulary_needs_both_tables) {
    pli_model *model = load(untied, WITH(0));
    tiny_scores before = tiny_probe(model);
    assert_int_equal(pli_model_load_adapter(model, write_resized(untied, 1, tables, false)),
                     PLI_ERROR_FORMAT);
    assert_error_has("from 32 to 40 tokens", "lacks the resized model.embed_tokens.weight");
    assert_int_equal(info_of(model).vocabulary, 32);
    assert_same_bits(last_probe(model), before);

    assert_null(try_to_load(write_resized(tied, 2, tables, true), WITH(0)));
    assert_error_has("differ, but this model ties them");
    model = load(write_resized(tied, 1, tables, false), WITH(0));
    assert_int_equal(info_of(model).vocabulary, 40);
    assert_same_bits(last_probe(model),
                     last_probe(load(write_resized(tied, 2, tables, false), WITH(0))));
}

TEST(a_run_resumes_only_with_its_own_frozen_tables) {
    const char *folder = testing_folder(), *own = write_resized(untied, 2, tables, false);
    pli_model *model = load(own, WITH(0));
    train(model, TINY_OPTIONS(.folder = folder), 1);
    pli_model_free(model);

    pli_train_options resume = {.folder = folder, .resume = true};
    model = load(write_resized(untied, 2, tables, true), WITH(0));
    assert_int_equal(tiny_train(model, tiny_records(TINY_LENGTHS(3, 5)), resume, 0).status,
                     PLI_ERROR_ARGUMENT);
    assert_error_has("what the adapter has frozen");
    pli_model_free(model);

    model = load(untied, WITH(0));
    train(model, resume, 0);
    pli_model *unbroken = load(own, WITH(0));
    train(unbroken, TINY_OPTIONS(0), 0);
    assert_same_bits(last_probe(model), last_probe(unbroken));
}

TEST(a_merge_that_runs_out_of_memory_loses_nothing) {
    const char *folder = testing_folder();
    pli_model *model = load(write_resized(tied, 2, tables, false), WITH(0));
    assert_ok(pli_model_merge_adapter(model));
    adapted(model, ADAPTER(.targets = "lm_head", .modules_to_save = "embed_tokens"));
    train(model, TINY_OPTIONS(0), 0);
    tiny_scores trained = tiny_probe(model);
    int failures = 0;
    for (;; failures++) {
        mem_fail_after(failures);
        pli_status status = pli_model_merge_adapter(model);
        mem_fail_after(-1);
        if (status == PLI_OK) break;
        assert_same_bits(tiny_probe(model), trained);
    }
    assert_true(failures > 2);
    assert_ok(pli_model_save(model, folder));
    pli_model_free(model);
    assert_true(distance(last_probe(load(folder, WITH(0))), trained) < 2e-5);
}

static int write_models(void **state) {
    (void)state;
    tied = tiny_model_write((tiny_model){0});
    untied = tiny_model_write((tiny_model){.head = TINY_HEAD_OWN});
    gpt2 = tiny_model_write((tiny_model){.family = "gpt2"});
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_kind_is_trained_saved_loaded_and_merged),
        cmocka_unit_test(a_head_with_dropout_has_the_same_losses_padded_and_resumed),
        cmocka_unit_test(a_quantised_base_stays_packed_and_merges_to_f32),
        cmocka_unit_test(names_that_do_not_fit_are_refused),
        cmocka_unit_test(a_resized_vocabulary_needs_both_tables),
        cmocka_unit_test(a_run_resumes_only_with_its_own_frozen_tables),
        cmocka_unit_test(a_merge_that_runs_out_of_memory_loses_nothing),
    };
    return cmocka_run_group_tests(tests, write_models, NULL);
}
