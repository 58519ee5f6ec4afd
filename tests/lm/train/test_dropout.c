/* The dropout that a model's and an adapter's files ask for, and MiCA's frozen factor. */
#include "base/memory.h"
#include "lm/train/train_options.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <math.h>
#include <string.h>

#define NO_PDROP "\"attn_pdrop\": 0, \"embd_pdrop\": 0, \"resid_pdrop\": 0"

static pli_data *records(void) { return tiny_records(TINY_LENGTHS(6, 9, 4)); }

static pli_model *open_with(const char *family, const char *config) {
    return tiny_model_open(tiny_model_write((tiny_model){.family = family, .config = config}));
}

static pli_model *with_lora(pli_model *model, double dropout) {
    pli_adapter_options options = {.size = sizeof options, .rank = 2, .dropout = dropout};
    assert_ok(pli_model_add_adapter(model, &options));
    return model;
}

/* Two steps, since a new adapter changes no loss in its first. Frees the model. */
static tiny_run train(pli_model *model, pli_train_options options) {
    options.epochs = 2;
    options.keep_order = true;
    options.optimizer = PLI_SGD;
    options.learning_rate = (pli_optional_real)PLI_SET(0.5);
    tiny_run run = tiny_train(model, records(), options, 0);
    assert_ok(run.status);
    pli_model_free(model);
    return run;
}

static double last_loss(pli_model *model, pli_train_options options) {
    return train(model, options).steps[1].loss;
}

static dropout_rates gpt2_rates(double attention, double embedding, double residual, double lora) {
    return (dropout_rates){{[DROP_ATTENTION] = attention,
                            [DROP_EMBEDDING] = embedding,
                            [DROP_MIXER] = residual,
                            [DROP_MLP] = residual,
                            [DROP_LORA] = lora}};
}

static void assert_rates(const pli_model *model, pli_train_options options, bool ignores_files,
                         dropout_rates wanted) {
    dropout_rates found = train_options_dropout(&options, model, ignores_files);
    assert_memory_equal(&found, &wanted, sizeof found);
}

TEST(the_option_replaces_the_rates_of_the_files) {
    pli_model *model = with_lora(open_with("gpt2", "{\"attn_pdrop\": 0.3, \"embd_pdrop\": 0}"), .4);
    assert_rates(model, TINY_OPTIONS(0), false, gpt2_rates(0.3, 0, 0.1, 0.4));
    assert_rates(model, TINY_OPTIONS(.dropout = PLI_SET(0)), false, (dropout_rates){0});
    pli_train_options half = {.dropout = PLI_SET(0.5)};
    assert_rates(model, half, false, gpt2_rates(0.5, 0.5, 0.5, 0.4));
    assert_rates(model, half, true, gpt2_rates(0.5, 0.5, 0.5, 0));
    assert_rates(model, TINY_OPTIONS(0), true, (dropout_rates){0});
    pli_model_free(model);

    model = open_with("qwen3", "{\"attention_dropout\": 0.2, \"resid_pdrop\": 0.3}");
    assert_rates(model, TINY_OPTIONS(0), false, (dropout_rates){.at[DROP_ATTENTION] = 0.2});
    assert_rates(model, half, false, (dropout_rates){.at[DROP_ATTENTION] = 0.5});
    pli_model_free(model);
}

TEST(each_rate_of_the_config_applies_in_training_alone) {
    static const char *const configs[] = {"{" NO_PDROP "}", "{" NO_PDROP ", \"attn_pdrop\": 0.3}",
                                          "{" NO_PDROP ", \"embd_pdrop\": 0.3}",
                                          "{" NO_PDROP ", \"resid_pdrop\": 0.3}"};
    tiny_run runs[COUNT_OF(configs)];
    for (int i = 0; i < COUNT_OF(configs); i++) {
        runs[i] = train(open_with("gpt2", configs[i]), TINY_OPTIONS(.held_out = records()));
        assert_true(runs[i].summary.initial_eval_loss == runs[0].summary.initial_eval_loss);
        for (int other = 0; other < i; other++)
            assert_true(fabs(runs[i].steps[0].loss - runs[other].steps[0].loss) > 1e-4);
    }
    assert_true(last_loss(open_with("gpt2", NULL), TINY_OPTIONS(.dropout = PLI_SET(0))) ==
                runs[0].steps[1].loss);
    assert_true(last_loss(open_with(NULL, "{\"attention_dropout\": 0.3}"), TINY_OPTIONS(0)) ==
                last_loss(open_with(NULL, NULL), TINY_OPTIONS(.dropout = PLI_SET(0.3))));
}

TEST(lora_dropout_is_the_same_in_every_batching) {
    const pli_train_options ways[] = {{.batch_size = 1, .accumulate = 3},
                                      {.batching = PLI_BATCHING_BUCKETS, .recompute = true}};
    double plain = last_loss(with_lora(open_with(NULL, NULL), 0), TINY_OPTIONS(0));
    double dropped = last_loss(with_lora(open_with(NULL, NULL), 0.5), TINY_OPTIONS(0));
    assert_true(fabs(dropped - plain) > 1e-3);
    for (int i = 0; i < COUNT_OF(ways); i++)
        assert_true(fabs(last_loss(with_lora(open_with(NULL, NULL), 0.5), ways[i]) - dropped) <
                    2e-5);
    assert_true(last_loss(with_lora(open_with(NULL, NULL), 0.5),
                          TINY_OPTIONS(.dropout = PLI_SET(0))) == plain);
}

TEST(a_rate_out_of_range_is_refused_by_name) {
    static const char *const configs[] = {"{\"embd_pdrop\": 1}", "{\"embd_pdrop\": \"0.1\"}"};
    for (int i = 0; i < COUNT_OF(configs); i++) {
        pli_model *model = open_with("gpt2", configs[i]);
        assert_int_equal(tiny_train(model, records(), TINY_OPTIONS(0), 0).status, PLI_ERROR_FORMAT);
        assert_error_has("config.json: embd_pdrop must be");
        pli_adapter_options options = {.size = sizeof options, .dropout = 1};
        assert_int_equal(pli_model_add_adapter(model, &options), PLI_ERROR_ARGUMENT);
        pli_model_free(model);
    }
}

static bool same_tensor(const char *a, const char *b, const char *name) {
    const char *folders[] = {a, b};
    pli_tensor_file *files[2];
    pli_tensor views[2];
    for (int i = 0; i < 2; i++) {
        files[i] = pli_tensor_file_open(tiny_path(folders[i], "adapter_model.safetensors"));
        assert_ok(pli_tensor_file_get(files[i], name, &views[i]));
    }
    size_t bytes = (size_t)pli_tensor_count(&views[0]) * sizeof(float);
    bool same = memcmp(views[0].data, views[1].data, bytes) == 0;
    for (int i = 0; i < 2; i++) pli_tensor_file_free(files[i]);
    return same;
}

TEST(mica_keeps_b_frozen_and_its_settings_are_saved) {
    const char *start = testing_folder(), *second = testing_folder(), *third = testing_folder();
    train(with_lora(open_with(NULL, NULL), 0.25), TINY_OPTIONS(.folder = start));
    const char *path = tiny_path(start, "adapter_config.json");
    json_t *config = json_load_file(path, 0, NULL);
    assert_int_equal(json_object_set_new(config, "init_lora_weights", json_string("mica")), 0);
    assert_int_equal(json_dump_file(config, path, 0), 0);
    json_decref(config);

    train(tiny_model_open(start), TINY_OPTIONS(.folder = second, .weight_decay = 0.1));
    pli_model *model = tiny_model_open(second);
    assert_rates(model, TINY_OPTIONS(0), false, (dropout_rates){.at[DROP_LORA] = 0.25});
    train(model, TINY_OPTIONS(.folder = third));
#define LAYER "base_model.model.model.layers.1.mlp.up_proj"
    assert_true(same_tensor(start, third, LAYER ".lora_B.weight"));
    assert_false(same_tensor(second, third, LAYER ".lora_A.weight"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_option_replaces_the_rates_of_the_files),
        cmocka_unit_test(each_rate_of_the_config_applies_in_training_alone),
        cmocka_unit_test(lora_dropout_is_the_same_in_every_batching),
        cmocka_unit_test(a_rate_out_of_range_is_refused_by_name),
        cmocka_unit_test(mica_keeps_b_frozen_and_its_settings_are_saved),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
