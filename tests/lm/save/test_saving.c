/* Saving destroys nothing but the model's own earlier output. */
#include "base/file.h"
#include "base/memory.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <string.h>
#include <unistd.h>

static bool holds(const char *folder, const char *name) {
    return access(tiny_path(folder, name), F_OK) == 0;
}

static void assert_loads_as(const char *folder, pli_model *model) {
    pli_model *loaded = tiny_model_open(folder);
    tiny_scores wanted = tiny_probe(model), found = tiny_probe(loaded);
    assert_true(tiny_difference(&found, &wanted) == 0);
    pli_model_free(loaded);
}

static void train(pli_model *model) {
    pli_train_options options = {.learning_rate = PLI_SET(0.1)};
    assert_ok(tiny_train(model, tiny_records(TINY_LENGTHS(6)), options, 0).status);
}

static void assert_refused(pli_model *model, const char *folder) {
    assert_int_equal(pli_model_save(model, folder), PLI_ERROR_ARGUMENT);
    assert_error_has(folder, "already holds");
}

TEST(another_models_folder_is_refused) {
    const char *source = tiny_model_write((tiny_model){0});
    const char *whole = tiny_model_write((tiny_model){.dtype = PLI_BF16}),
               *adapter = testing_folder();
    const char *sharded = tiny_model_write((tiny_model){.sharded = true});
    const char *pickled = testing_folder(), *tokenizer = testing_folder();
    testing_write(pickled, "pytorch_model.bin", "", 0);
    testing_write(tokenizer, "tokenizer.json", "{}", 2);
    pli_model *model = tiny_model_open(source), *before = tiny_model_open(whole);
    pli_model *other = tiny_model_open(source);
    assert_ok(pli_model_add_adapter(other, NULL));
    assert_ok(pli_model_save(other, adapter));
    const char *folders[] = {whole, adapter, sharded, pickled, tokenizer};
    for (int adapted = 0; adapted <= 1; adapted++) {
        if (adapted) assert_ok(pli_model_add_adapter(model, NULL));
        for (int i = 0; i < COUNT_OF(folders); i++) assert_refused(model, folders[i]);
    }
    assert_loads_as(whole, before);
    assert_false(holds(whole, "adapter_config.json") || holds(adapter, "config.json"));
    pli_model_free(model);
    pli_model_free(before);
    pli_model_free(other);
}

TEST(a_model_saves_again_until_another_has_taken_the_folder) {
    const char *folder = testing_folder();
    testing_write(folder, "README.md", "", 0);
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){0}));
    assert_ok(pli_model_save(model, folder));
    testing_write(folder, "chat_template.jinja", "", 0);
    assert_int_equal(chmod(tiny_path(folder, "model.safetensors"), 0600), 0);
    train(model);
    assert_ok(pli_model_save(model, folder));
    assert_loads_as(folder, model);
    assert_true(holds(folder, "README.md") && holds(folder, "chat_template.jinja"));
    struct stat weights;
    assert_int_equal(stat(tiny_path(folder, "model.safetensors"), &weights), 0);
    assert_int_equal(weights.st_mode & 0777, 0600);
    testing_write(folder, "model.safetensors", "another's", 9);
    assert_refused(model, folder);
    pli_model_free(model);
}

TEST(a_merged_model_leaves_no_adapter_to_be_applied_again) {
    const char *source = tiny_model_write((tiny_model){0}), *folder = testing_folder();
    const char *theirs = testing_folder();
    pli_model *model = tiny_model_open(source);
    assert_ok(pli_model_add_adapter(model, NULL));
    train(model);
    assert_ok(pli_model_save(model, folder));
    assert_ok(pli_model_save(model, theirs));
    assert_ok(pli_model_merge_adapter(model));
    assert_ok(pli_model_save(model, folder));
    assert_false(holds(folder, "adapter_config.json") ||
                 holds(folder, "adapter_model.safetensors"));
    assert_loads_as(folder, model);
    pli_model_free(model);

    model = tiny_model_open(theirs);
    assert_ok(pli_model_merge_adapter(model));
    assert_refused(model, theirs);
    assert_ok(pli_model_add_adapter(model, NULL));
    assert_refused(model, theirs);
    pli_model_free(model);
}

TEST(an_adapter_names_only_the_weights_that_it_was_trained_on) {
    const char *source = tiny_model_write((tiny_model){0});
    const char *old = testing_folder(), *tuned = testing_folder(), *adapter = testing_folder();
    pli_model *model = tiny_model_open(source);
    assert_ok(pli_model_save(model, old));
    train(model);
    assert_ok(pli_model_save(model, tuned));
    assert_ok(pli_model_add_adapter(model, NULL));
    train(model);
    assert_refused(model, old);
    assert_ok(pli_model_save(model, adapter));
    assert_loads_as(adapter, model);
    assert_ok(pli_model_save(model, tuned));
    assert_loads_as(tuned, model);

    assert_ok(pli_model_merge_adapter(model));
    assert_ok(pli_model_add_adapter(model, NULL));
    assert_ok(pli_model_save(model, adapter));
    assert_null(pli_model_load(adapter, NULL));
    assert_error_has("names no model");
    pli_model_free(model);
}

TEST(converting_keeps_further_templates) {
    const char *source = tiny_model_write((tiny_model){0}), *folder = testing_folder();
    assert_int_equal(mkdir(tiny_path(source, "additional_chat_templates"), 0777), 0);
    testing_write(source, "additional_chat_templates/rag.jinja", "", 0);
    assert_ok(pli_convert(source, folder, NULL));
    assert_true(holds(folder, "additional_chat_templates/rag.jinja"));
}

TEST(saving_over_leaves_no_part_of_the_old_model) {
    const char *source = tiny_model_write((tiny_model){0});
    const char *folder =
        tiny_model_write((tiny_model){.sharded = true, .generation_config = "{\"top_k\": 1}"});
    testing_write(folder, "notes.txt", "", 0);
    testing_write(folder, "model-00001-of-00002.safetensors", "", 0);
    for (int round = 0; round < 4; round++) {
        bool adapted = round == 1 || round == 2;
        pli_model *model = tiny_model_open(source);
        if (adapted) assert_ok(pli_model_add_adapter(model, NULL));
        train(model);
        assert_refused(model, folder);
        assert_error_has("overwrite=True");
        assert_ok(pli_model_save_over(model, folder));
        assert_loads_as(folder, model);
        assert_int_equal(holds(folder, "adapter_config.json"), adapted);
        assert_int_equal(holds(folder, "config.json"), !adapted);
        assert_int_equal(holds(folder, "model.safetensors"), !adapted);
        assert_false(holds(folder, "model.safetensors.index.json") ||
                     holds(folder, "model-00001-of-00002.safetensors") ||
                     holds(folder, "generation_config.json"));
        assert_ok(pli_model_save(model, folder));
        assert_int_equal(pli_model_save_over(model, source), PLI_ERROR_ARGUMENT);
        pli_model_free(model);
    }
    assert_true(holds(folder, "notes.txt"));
}

TEST(saving_an_adapter_over_another_keeps_its_base) {
    const char *folder = testing_folder();
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){0}));
    train(model);
    assert_ok(pli_model_save(model, folder));
    testing_write(folder, "adapter_model.bin", "", 0);
    assert_ok(pli_model_add_adapter(model, NULL));
    train(model);
    assert_ok(pli_model_save_over(model, folder));
    assert_loads_as(folder, model);
    assert_false(holds(folder, "adapter_model.bin"));
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(another_models_folder_is_refused),
        cmocka_unit_test(a_model_saves_again_until_another_has_taken_the_folder),
        cmocka_unit_test(a_merged_model_leaves_no_adapter_to_be_applied_again),
        cmocka_unit_test(an_adapter_names_only_the_weights_that_it_was_trained_on),
        cmocka_unit_test(converting_keeps_further_templates),
        cmocka_unit_test(saving_over_leaves_no_part_of_the_old_model),
        cmocka_unit_test(saving_an_adapter_over_another_keeps_its_base),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
