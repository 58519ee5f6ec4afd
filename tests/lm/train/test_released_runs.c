/* Runs that the first release saved after step 2 go on with the losses that it gave unbroken.
 *
 * That release wrote the checkpoints and the losses in data/runs, which are never to be written
 * again. Each record, and each of the dropout rates, meets a default that has changed since. */
#include "base/file.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <jansson.h>
#include <math.h>
#include <unistd.h>

#define RUNS TEST_DATA "/runs"

static void copy_into(const char *folder, const char *source, const char *name) {
    text_buffer bytes = {0};
    assert_ok(file_read(tiny_path(source, name), &bytes));
    testing_write(folder, name, bytes.bytes, bytes.length);
    text_free(&bytes);
}

static const char *model_of(const char *family, const char *config) {
    const char *folder = tiny_model_write((tiny_model){.family = family, .config = config});
    copy_into(folder, RUNS, "tokenizer.json");
    copy_into(folder, RUNS, "tokenizer_config.json");
    return folder;
}

#define GPT2 model_of("gpt2", "{\"attn_pdrop\": 0.2, \"resid_pdrop\": 0.1}")
#define LLAMA model_of(NULL, "{\"attention_dropout\": 0.2}")

static const char *saved_run(const char *run) {
    const char *folder = testing_folder();
    copy_into(folder, run, "checkpoint.safetensors");
    return folder;
}

static tiny_run resume(const char *base, const char *adapter, pli_train_options options,
                       int stop_after) {
    pli_model *model = tiny_model_open(base);
    if (adapter) assert_ok(pli_model_load_adapter(model, adapter));
    options.resume = true;
    options.held_out = pli_data_open(RUNS "/records.jsonl", NULL);
    tiny_run run =
        tiny_train(model, pli_data_open(RUNS "/records.jsonl", NULL), options, stop_after);
    pli_model_free(model);
    return run;
}

static void assert_is(double got, const json_t *wanted) {
    if (!(fabs(got - json_real_value(wanted)) < 1e-5))
        fail_msg("%.9g is not %.9g", got, json_real_value(wanted));
}

/* First with what its note lacks, and then, from this release's save, with nothing. */
static void assert_resumes(const char *run, const char *base, const char *adapter,
                           pli_train_options options) {
    json_t *unbroken = json_load_file(tiny_path(run, "unbroken.json"), 0, NULL);
    const json_t *losses = json_object_get(unbroken, "losses");
    options.folder = saved_run(run);
    tiny_run first = resume(base, adapter, options, 2);
    assert_ok(first.status);
    tiny_run second = resume(base, NULL, TINY_OPTIONS(.folder = options.folder), 0);
    assert_ok(second.status);
    assert_int_equal(2 + first.count + second.count, json_array_size(losses));
    for (int i = 0; i < first.count + second.count; i++)
        assert_is((i < first.count ? first.steps[i] : second.steps[i - first.count]).loss,
                  json_array_get(losses, 2 + (size_t)i));
    assert_is(second.summary.eval_loss, json_object_get(unbroken, "eval_loss"));
    json_decref(unbroken);
}

/* --epochs 2 --batch-size 2 --optimizer sgd --lr 0.3 --schedule cosine --seed 4 */
TEST(a_whole_model_resumes) {
    assert_resumes(RUNS "/whole", GPT2, NULL, TINY_OPTIONS(.epochs = 2));
}

/* --steps 7 --adapter adapter --batch-size 3 --lr 0.05 --weight-decay 0.1 */
TEST(an_adapter_that_was_trained_further_resumes) {
    assert_resumes(RUNS "/adapter_further", LLAMA, RUNS "/adapter",
                   TINY_OPTIONS(.steps = PLI_SET(7)));
}

/* --adapter adapter --batch-size 1 --lr 0.05 --dropout 0.1 --schedule linear */
TEST(a_run_with_dropout_of_its_own_resumes) {
    assert_resumes(RUNS "/lora_dropout", LLAMA, RUNS "/adapter", TINY_OPTIONS(0));
}

TEST(an_adapter_beside_the_model_was_no_part_of_such_a_run) {
    const char *base = GPT2, *beside = testing_folder();
    pli_model *model = tiny_model_open(base);
    assert_ok(pli_model_add_adapter(model, NULL));
    assert_ok(pli_model_save(model, beside));
    pli_model_free(model);
    copy_into(base, beside, "adapter_config.json");
    copy_into(base, beside, "adapter_model.safetensors");
    assert_resumes(RUNS "/whole", base, NULL, TINY_OPTIONS(.epochs = 2));
}

TEST(what_such_a_note_lacks_is_asked_for) {
    tiny_run run =
        resume(LLAMA, NULL, TINY_OPTIONS(.folder = saved_run(RUNS "/adapter_further")), 0);
    assert_int_not_equal(run.status, PLI_OK);
    assert_error_has("give that adapter again");
    run = resume(GPT2, NULL, TINY_OPTIONS(.folder = saved_run(RUNS "/whole")), 0);
    assert_int_not_equal(run.status, PLI_OK);
    assert_error_has("give the steps or epochs again");
}

TEST(such_a_run_is_saved_with_the_tokenizer_that_it_was_trained_with) {
    const char *adapter = testing_folder(), *base = LLAMA;
    copy_into(adapter, RUNS "/adapter", "adapter_config.json");
    copy_into(adapter, RUNS "/adapter", "adapter_model.safetensors");
    copy_into(adapter, tiny_model_write((tiny_model){0}), "tokenizer.json");
    testing_write(adapter, "chat_template.jinja", "", 0);
    assert_resumes(RUNS "/adapter_further", base, adapter, TINY_OPTIONS(.steps = PLI_SET(7)));

    pli_train_options options = {.steps = PLI_SET(3), .folder = saved_run(RUNS "/adapter_further")};
    assert_ok(resume(base, adapter, options, 0).status);
    text_buffer saved = {0}, used = {0};
    assert_ok(file_read(tiny_path(options.folder, "tokenizer.json"), &saved));
    assert_ok(file_read(tiny_path(base, "tokenizer.json"), &used));
    assert_string_equal(saved.bytes, used.bytes);
    assert_int_equal(access(tiny_path(options.folder, "chat_template.jinja"), F_OK), -1);
    text_free(&saved);
    text_free(&used);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_whole_model_resumes),
        cmocka_unit_test(an_adapter_that_was_trained_further_resumes),
        cmocka_unit_test(a_run_with_dropout_of_its_own_resumes),
        cmocka_unit_test(an_adapter_beside_the_model_was_no_part_of_such_a_run),
        cmocka_unit_test(what_such_a_note_lacks_is_asked_for),
        cmocka_unit_test(such_a_run_is_saved_with_the_tokenizer_that_it_was_trained_with),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
