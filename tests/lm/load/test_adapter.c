/* LoRA adapters: new, trained, saved, loaded, merged and refused. */
#include "base/memory.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <jansson.h>

static pli_model_info info_of(const pli_model *model) {
    pli_model_info info = {.size = sizeof info};
    assert_ok(pli_model_get_info(model, &info));
    return info;
}

static pli_model *adapt(const char *folder, const char *targets) {
    pli_model *model = tiny_model_open(folder);
    pli_adapter_options options = {
        .size = sizeof options, .rank = 2, .alpha = 3, .targets = targets};
    assert_ok(pli_model_add_adapter(model, &options));
    return model;
}

static tiny_run train(pli_model *model, pli_train_options options, int stop_after) {
    options.epochs = 3;
    options.learning_rate = (pli_optional_real)PLI_SET(0.05);
    tiny_run run = tiny_train(model, tiny_records(TINY_LENGTHS(6, 9)), options, stop_after);
    assert_ok(run.status);
    return run;
}

/* Frees the model. */
static double distance(pli_model *model, const tiny_scores *wanted) {
    tiny_scores found = tiny_probe(model);
    pli_model_free(model);
    return tiny_difference(&found, wanted);
}

TEST(a_trained_adapter_is_saved_loaded_and_merged) {
    static const char *const families[] = {"gpt2", "llama"};
    for (int i = 0; i < COUNT_OF(families); i++) {
        const char *source = tiny_model_write((tiny_model){.family = families[i]});
        const char *folder = testing_folder(), *merged = testing_folder();
        pli_model *model = adapt(source, NULL);
        tiny_scores fresh = tiny_probe(model);
        assert_true(distance(tiny_model_open(source), &fresh) == 0);
        tiny_run run = train(model, TINY_OPTIONS(.folder = folder), 0);
        assert_int_equal(run.summary.trained_parameters, info_of(model).adapter_parameters);
        tiny_scores trained = tiny_probe(model);
        assert_true(distance(model, &fresh) > 0.1);

        model = tiny_model_open(source);
        tiny_probe(model); /* so that there is a program to replace */
        assert_ok(pli_model_load_adapter(model, folder));
        assert_true(distance(model, &trained) == 0);
        assert_true(distance(tiny_model_open(folder), &trained) == 0);

        for (int resume = 0; resume < 2; resume++) {
            model = adapt(source, NULL);
            train(model, TINY_OPTIONS(.folder = merged, .merge = true, .resume = resume), !resume);
            assert_int_equal(info_of(model).adapter_parameters, 0);
            pli_model_free(model);
        }
        assert_true(distance(tiny_model_open(merged), &trained) < 2e-5);
    }
}

TEST(the_base_stays_frozen_in_its_dtype) {
    pli_model *model =
        adapt(tiny_model_write((tiny_model){.dtype = PLI_BF16}), "q_proj, layers.1.mlp.up_proj");
    pli_model_info info = info_of(model);
    assert_int_equal(info.adapter_parameters, 2 * (2 * (12 + 12) + (12 + 20)));
    tiny_run run = train(model, TINY_OPTIONS(.folder = testing_folder()), 0);
    assert_true(run.steps[2].loss < run.steps[0].loss && info_of(model).weights == PLI_BF16);
    assert_true(run.summary.state_bytes <=
                2 * info.parameters + 4 * 4 * info.adapter_parameters + 4096);
    assert_ok(pli_model_merge_adapter(model));
    assert_int_equal(info_of(model).weights, PLI_F32);
    pli_model_free(model);
}

TEST(an_unknown_target_is_refused) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.family = "gpt2"}));
    pli_adapter_options options = {.size = sizeof options, .targets = "c_attn,proj"};
    assert_int_equal(pli_model_add_adapter(model, &options), PLI_ERROR_ARGUMENT);
    assert_error_has("\"proj\"", "attn.c_attn, attn.c_proj, mlp.c_fc, mlp.c_proj");
    assert_int_equal(info_of(model).adapter_parameters, 0);
    assert_ok(pli_model_add_adapter(model, NULL));
    assert_int_equal(pli_model_add_adapter(model, NULL), PLI_ERROR_ARGUMENT);
    pli_model_free(model);
}

/* An adapter of both layers' q_proj, with some settings replaced. */
static const char *write_adapter(const char *source, const char *changes) {
    const char *folder = testing_folder();
    pli_model *model = adapt(source, "q_proj");
    assert_ok(pli_model_save(model, folder));
    pli_model_free(model);
    const char *path = tiny_path(folder, "adapter_config.json");
    json_t *config = json_load_file(path, 0, NULL);
    assert_int_equal(json_object_update_new(config, json_loads(changes, 0, NULL)), 0);
    assert_int_equal(json_dump_file(config, path, 0), 0);
    json_decref(config);
    return folder;
}

TEST(settings_are_implemented_or_refused_by_name) {
    static const char *const cases[][2] = {
        {"{\"peft_type\": \"IA3\"}", "peft_type is \"IA3\""},
        {"{\"use_dora\": true}", "use_dora is true"},
        {"{\"bias\": \"some\"}", "bias must be none, all or lora_only"},
        {"{\"lora_bias\": true}", "lora_bias"},
        {"{\"modules_to_save\": [\"lm_head\"]}",
         "lacks the tensor base_model.model.lm_head.weight"},
        {"{\"modules_to_save\": \"lm_head\"}", "modules_to_save must be a list"},
        {"{\"task_type\": \"TOKEN_CLS\"}", "task_type is \"TOKEN_CLS\""},
        {"{\"task_type\": \"SEQ_CLS\"}", "has no classifier's last layer"},
        {"{\"remark\": 1}", "remark is 1"},
        {"{\"layers_to_transform\": [0, 1], \"layers_pattern\": \"h\"}", "selects no linear layer"},
        {"{\"layer_replication\": [[0, 1]]}", "layer_replication"},
        {"{\"target_parameters\": [\"w\"]}", "target_parameters"},
        {"{\"init_lora_weights\": \"pissa_niter_4\"}", "init_lora_weights"},
        {"{\"use_next_years_variant\": 1}", "use_next_years_variant"},
        {"{\"r\": 3}", "lora_A.weight is f32[2,12], but the model and adapter_config.json imply "
                       "the shape f32[3,12]"},
        {"{\"rank_pattern\": {\"1.self_attn.q_proj\": 0}}",
         "1.self_attn.q_proj must be a whole number"},
        {"{\"target_modules\": \"(\"}", "target_modules has \"(\""},
        {"{\"target_modules\": \"q_proj\"}", "selects no linear layer"},
        {"{\"target_modules\": \".*[qv]_proj\"}",
         "lacks the tensor base_model.model.model.layers.0.self_attn.v_proj"},
        {"{\"layers_to_transform\": 0}",
         "layers.1.self_attn.q_proj.lora_A.weight is no LoRA factor"},
    };
    const char *source = tiny_model_write((tiny_model){0});
    pli_model *model = tiny_model_open(source);
    int64_t bytes = info_of(model).weight_bytes;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *folder = write_adapter(source, cases[i][0]);
        assert_int_not_equal(pli_model_load_adapter(model, folder), PLI_OK);
        assert_error_has(folder, cases[i][1]);
        assert_true(info_of(model).adapter_parameters == 0 && info_of(model).weight_bytes == bytes);
    }
    const char *empty = testing_folder();
    testing_write(empty, "adapter_config.json", "{}", 2);
    assert_int_equal(pli_model_load_adapter(model, empty), PLI_ERROR_FORMAT);
    assert_error_has("peft_type is missing");
    const char *harmless =
        "{\"use_dora\": false, \"loftq_config\": {}, \"lora_dropout\": 0.1, \"remark\": 0}";
    assert_ok(pli_model_load_adapter(model, write_adapter(source, harmless)));
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trained_adapter_is_saved_loaded_and_merged),
        cmocka_unit_test(the_base_stays_frozen_in_its_dtype),
        cmocka_unit_test(an_unknown_target_is_refused),
        cmocka_unit_test(settings_are_implemented_or_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
