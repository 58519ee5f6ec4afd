/* What a resumed run takes from the saved one, and what a run that fails leaves to resume from. */
#include "base/file.h"
#include "base/memory.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define RECORDS tiny_records(TINY_LENGTHS(4, 9, 2, 7, 5))

static const char *llama;

static tiny_run train_on(const char *folder, pli_data *data, pli_train_options options,
                         int stop_after) {
    pli_model *model = tiny_model_open(folder);
    tiny_run run = tiny_train(model, data, options, stop_after);
    pli_model_free(model);
    return run;
}

static tiny_run train(pli_train_options options, int stop_after) {
    return train_on(llama, RECORDS, options, stop_after);
}

#define RESUME(...) TINY_OPTIONS(.folder = folder, .resume = true, __VA_ARGS__)

static void assert_same_bytes(const char *folder, const char *other_folder, const char *name) {
    text_buffer a = {0}, b = {0};
    assert_ok(file_read(tiny_path(folder, name), &a));
    assert_ok(file_read(tiny_path(other_folder, name), &b));
    assert_int_equal(a.length, b.length);
    assert_memory_equal(a.bytes, b.bytes, a.length);
    text_free(&a);
    text_free(&b);
}

static const pli_adapter_options adapter = {.size = sizeof adapter,
                                            .rank = 2,
                                            .alpha = 1.0 / 3,
                                            .targets = "v_proj,lm_head",
                                            .dropout = 0.2,
                                            .modules_to_save = "norm",
                                            .ensure_weight_tying = true};

/* None of these has its default. */
static pli_train_options unusual(const char *folder) {
    static const int64_t buckets[] = {6, 8};
    return (pli_train_options){.steps = PLI_SET(6),
                               .batch_size = 1,
                               .accumulate = 2,
                               .seed = UINT64_MAX,
                               .optimizer = PLI_SGD_MOMENTUM,
                               .learning_rate = PLI_SET(1.0 / 7),
                               .clip_norm = PLI_SET(0),
                               .momentum = PLI_SET(0.5),
                               .weight_decay = 0.1,
                               .schedule = PLI_SCHEDULE_COSINE,
                               .warmup = 2,
                               .dropout = PLI_SET(0.1),
                               .batching = PLI_BATCHING_BUCKETS,
                               .bucket_count = 2,
                               .buckets = buckets,
                               .max_length = 7,
                               .truncate = true,
                               .folder = folder,
                               .save_every = 4,
                               .note = "mine"};
}

TEST(a_resumed_run_has_its_own_options_and_adapter) {
    enum { WHOLE, ADAPTER, MERGED };
    for (int kind = WHOLE; kind <= MERGED; kind++) {
        const char *unbroken = testing_folder(), *folder = testing_folder();
        pli_train_options options = unusual(unbroken);
        options.adapter = kind == WHOLE ? NULL : &adapter;
        options.keep_order = options.merge = kind == MERGED;
        assert_ok(train(options, 0).status);
        options.folder = folder;
        assert_ok(train(options, 1).status);
        assert_ok(train(RESUME(), 2).status);
        tiny_run rest = train(RESUME(), 0);
        assert_true(rest.status == PLI_OK && rest.count == 3);
        assert_same_bytes(folder, unbroken, "checkpoint/run.state");
        assert_same_bytes(folder, unbroken,
                          kind == ADAPTER ? "adapter_model.safetensors" : "model.safetensors");

        bool has_adapter;
        char *note = pli_train_note(folder, &has_adapter);
        assert_string_equal(note, "mine");
        assert_true(has_adapter == (kind != WHOLE));
        pli_text_free(note);
    }
}

static tiny_run train_chat_in(const char *zone, const char *base, pli_train_options options) {
    static const char chat[] =
        "{\"prompt\": \"q\", \"completion\": [{\"role\": \"assistant\", \"content\": \"a\"}]}";
    setenv("TZ", zone, true);
    tzset();
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_json(data, chat, strlen(chat)));
    tiny_run run = train_on(base, data, options, 1);
    unsetenv("TZ");
    tzset();
    return run;
}

/* The two time zones are a day apart. */
TEST(a_resumed_run_keeps_the_date_that_its_template_prints) {
    static const char template[] = "{{ strftime_now('%A') | lower }}"
                                   "{% for m in messages %}{{ m.content }}<eos>{% endfor %}";
    const char *base = tiny_model_write((tiny_model){0}), *folder = testing_folder();
    testing_write(base, "chat_template.jinja", template, strlen(template));
    pli_train_options options = TINY_OPTIONS(.steps = PLI_SET(3));
    tiny_run today = train_chat_in("EAST-12", base, options);
    options.folder = folder;
    tiny_run yesterday = train_chat_in("WEST+12", base, options);
    assert_true(yesterday.status == PLI_OK && today.steps[0].loss != yesterday.steps[0].loss);
    for (int i = 0; i < 2; i++) assert_ok(train_chat_in("EAST-12", base, RESUME()).status);
}

TEST(a_zero_that_is_given_is_no_absence) {
    const char *folder = testing_folder();
    assert_ok(train(unusual(folder), 1).status);
    assert_int_not_equal(train(RESUME(.given = PLI_GIVEN_SEED), 0).status, PLI_OK);
    assert_error_has("the seed was 18446744073709551615, and is now 0");
    assert_int_not_equal(train(RESUME(.given = PLI_GIVEN_OPTIMIZER), 0).status, PLI_OK);
    assert_error_has("the optimizer was SGD with momentum, and is now AdamW");

    tiny_run run = train(RESUME(.given = PLI_GIVEN_SCHEDULE | PLI_GIVEN_WARMUP, .epochs = 3), 1);
    assert_true(run.steps[0].learning_rate == 1.0 / 7 && run.steps[0].steps == 9);
    run = train(RESUME(), 0); /* what was changed is now the run's own */
    assert_true(run.count == 7 && run.steps[6].learning_rate == 1.0 / 7);
}

TEST(a_refused_run_leaves_the_model_without_its_adapter) {
    const char *folder = testing_folder();
    assert_ok(train(TINY_OPTIONS(.folder = folder, .adapter = &adapter), 0).status);
    pli_model *model = tiny_model_open(llama);
    assert_int_not_equal(tiny_train(model, RECORDS, RESUME(.batch_size = 3), 0).status, PLI_OK);
    pli_adapter_options other = adapter;
    other.dropout = 0;
    assert_ok(pli_model_add_adapter(model, &other));
    assert_int_not_equal(tiny_train(model, RECORDS, RESUME(), 0).status, PLI_OK);
    assert_error_has("the adapter's dropout was 0.2, and is now 0");
    pli_model_free(model);
}

static pli_status fail_at_step_2(void *context, const pli_train_progress *progress) {
    (void)context;
    return progress->step == 2 ? pli_fail(PLI_ERROR_IO, "the log is full") : PLI_OK;
}

static pli_status fail_after_training(void *context, int64_t step, double loss) {
    (void)context, (void)loss;
    return step ? pli_fail(PLI_ERROR_IO, "the log is full") : PLI_OK;
}

TEST(a_run_that_fails_saves_its_steps) {
    for (int merges = 0; merges < 2; merges++) {
        const char *folder = testing_folder();
        pli_train_options options = {.size = sizeof options,
                                     .batch_size = 1,
                                     .folder = folder,
                                     .save_every = merges ? 2 : 0,
                                     .merge = merges,
                                     .adapter = merges ? &adapter : NULL,
                                     .held_out = RECORDS,
                                     .on_step = merges ? NULL : fail_at_step_2,
                                     .on_evaluation = fail_after_training};
        pli_model *model = tiny_model_open(llama);
        pli_data *data = RECORDS;
        assert_int_equal(pli_train(model, data, &options, NULL), PLI_ERROR_IO);
        assert_error_has("the log is full", "holds step 2");
        pli_data_free(data);
        pli_data_free(options.held_out);
        pli_model_free(model);
        assert_int_equal(access(tiny_path(folder, "model.safetensors"), F_OK), 0);
        assert_int_equal(train(RESUME(), 0).steps[0].step, 3);
    }
}

/* ---- Divergence ---- */

static pli_status note_saved_model(void *context, const pli_train_progress *progress) {
    const char **folder = context;
    if (progress->step == 2 && access(tiny_path(*folder, "checkpoint/run.state"), F_OK) == 0)
        *folder = NULL;
    return PLI_OK;
}

static bool saves_before_its_end(double save_seconds) {
    const char *folder = testing_folder();
    pli_model *model = tiny_model_open(llama);
    pli_data *data = RECORDS;
    pli_train_options options = {.size = sizeof options,
                                 .steps = PLI_SET(2),
                                 .folder = folder,
                                 .save_seconds = save_seconds,
                                 .on_step = note_saved_model,
                                 .callback_context = &folder};
    assert_ok(pli_train(model, data, &options, NULL));
    pli_data_free(data);
    pli_model_free(model);
    return folder == NULL;
}

TEST(a_long_run_saves_unasked) {
    assert_true(saves_before_its_end(1e-9));
    assert_false(saves_before_its_end(1e9));
}

TEST(a_run_that_diverges_leaves_its_last_good_save) {
    static const struct {
        pli_optimizer optimizer;
        double rate;
        int64_t steps, save_every;
        bool merges;
    } cases[] = {
        {PLI_SGD, 1e30, 2, 0, false}, /* no later step shows it */
        {PLI_SGD, 1e30, 30, 1, false}, {PLI_SGD, 1e30, 30, 0, false},
        {PLI_ADAMW, 5e4, 2, 0, false}, /* its norms overflow, and give a finite loss */
        {PLI_ADAMW, 2e3, 2, 0, false}, /* the weights are within their limit, but not the loss */
        {PLI_ADAMW, 1e30, 2, 0, true},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *folder = testing_folder(), *twin = testing_folder();
        pli_train_options good = {.optimizer = cases[i].optimizer,
                                  .clip_norm = PLI_SET(0),
                                  .folder = twin,
                                  .merge = cases[i].merges,
                                  .adapter = cases[i].merges ? &adapter : NULL};
        assert_ok(train(good, 0).status);
        good.folder = folder;
        assert_ok(train(good, 0).status);
        tiny_run run =
            train(RESUME(.learning_rate = PLI_SET(cases[i].rate), .steps = PLI_SET(cases[i].steps),
                         .save_every = cases[i].save_every),
                  0);
        assert_int_not_equal(run.status, PLI_OK);
        assert_error_has("training diverged", "holds step 1");
        assert_same_bytes(folder, twin, "checkpoint/run.state");
        assert_same_bytes(folder, twin, "model.safetensors");
    }
}

/* An untied model in which every value of a tensor's first row is this one. */
static const char *model_with(const char *name, float value) {
    const char *folder = tiny_model_write((tiny_model){.head = TINY_HEAD_OWN});
    pli_tensor_file *file = pli_tensor_file_open(tiny_path(folder, "model.safetensors"));
    const char *names[32];
    pli_tensor tensors[32];
    float changed[TINY_VOCABULARY * 12];
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        names[i] = pli_tensor_file_name(file, i);
        assert_ok(pli_tensor_file_get(file, names[i], &tensors[i]));
        if (strcmp(names[i], name) != 0) continue;
        tensors[i].data = memcpy(changed, tensors[i].data,
                                 (size_t)pli_tensor_count(&tensors[i]) * sizeof *changed);
        for (int j = 0; j < 12; j++) changed[j] = value;
    }
    assert_ok(pli_tensor_file_write(tiny_path(folder, "model.safetensors"),
                                    pli_tensor_file_count(file), names, tensors));
    pli_tensor_file_free(file);
    return folder;
}

static pli_data *texts(const char *const *each) {
    pli_data *data = pli_data_new();
    for (; *each; each++) assert_ok(pli_data_add_text(data, *each, strlen(*each)));
    return data;
}

#define TEXTS(...) texts((const char *[]){__VA_ARGS__, NULL})

TEST(a_bad_batch_is_skipped_but_not_every_batch) {
    const char *broken = model_with("model.embed_tokens.weight", NAN), *folder = testing_folder();
    pli_train_options options = {
        .batch_size = 1, .keep_order = true, .folder = folder, .save_every = 1, .epochs = 30};
    tiny_run run = train_on(broken, TEXTS("ab"), options, 0);
    assert_true(run.status != PLI_OK && run.count == 16);
    assert_error_has("no step had a finite loss");
    options.epochs = 1;
    assert_int_not_equal(train_on(broken, TEXTS("ab"), options, 0).status, PLI_OK);
    assert_int_equal(rmdir(folder), 0);

    run = train_on(broken, TEXTS("ab", "bc", "ba"), options, 0);
    assert_true(run.status == PLI_OK && run.summary.skipped_steps == 2);
}

TEST(moments_that_overflow_are_divergence) {
    pli_train_options options = {.clip_norm = PLI_SET(0), .folder = testing_folder()};
    tiny_run run = train_on(model_with("model.norm.weight", 1e25F), RECORDS, options, 0);
    assert_true(run.status != PLI_OK && run.steps[0].outcome == PLI_STEP_APPLIED);
    assert_error_has("some weights or moments");
}

/* The adapter would be applied to weights that hold it already, or be deleted as stale. */
TEST(a_run_does_not_resume_over_what_was_saved_in_its_folder_since) {
    for (int adapted = 0; adapted <= 1; adapted++) {
        const char *folder = testing_folder();
        pli_model *model = tiny_model_open(llama);
        pli_train_options options = {.steps = PLI_SET(2), .folder = folder};
        options.adapter = adapted ? &adapter : NULL;
        assert_ok(tiny_train(model, RECORDS, options, 1).status);
        assert_ok(adapted ? pli_model_merge_adapter(model) : pli_model_add_adapter(model, NULL));
        assert_ok(pli_model_save(model, folder));
        pli_model_free(model);
        tiny_run run = train(RESUME(), 0);
        assert_int_equal(run.status, PLI_ERROR_ARGUMENT);
        assert_int_equal(run.count, 0);
        assert_error_has(adapted ? "holds model.safetensors" : "holds adapter_");
    }
}

static pli_status touch_weights(void *folder, const pli_train_progress *progress) {
    if (progress->step > 2) testing_write(folder, "model.safetensors", "", 0);
    return PLI_OK;
}

TEST(a_run_saves_again_though_its_weights_were_deleted_or_touched) {
    const char *folder = testing_folder();
    assert_ok(
        train(TINY_OPTIONS(.steps = PLI_SET(3), .save_every = 1, .folder = folder), 1).status);
    assert_int_equal(unlink(tiny_path(folder, "model.safetensors")), 0);
    pli_model *model = tiny_model_open(llama);
    pli_data *data = RECORDS;
    pli_train_options options = RESUME(.size = sizeof options, .on_step = touch_weights,
                                       .callback_context = (void *)folder);
    assert_ok(pli_train(model, data, &options, NULL));
    pli_model_free(tiny_model_open(folder));
    testing_write(folder, "model.safetensors", "another's", 9);
    assert_int_equal(pli_model_save(model, folder), PLI_ERROR_ARGUMENT);
    pli_data_free(data);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_resumed_run_has_its_own_options_and_adapter),
        cmocka_unit_test(a_resumed_run_keeps_the_date_that_its_template_prints),
        cmocka_unit_test(a_zero_that_is_given_is_no_absence),
        cmocka_unit_test(a_refused_run_leaves_the_model_without_its_adapter),
        cmocka_unit_test(a_run_that_fails_saves_its_steps),
        cmocka_unit_test(a_long_run_saves_unasked),
        cmocka_unit_test(a_run_that_diverges_leaves_its_last_good_save),
        cmocka_unit_test(a_bad_batch_is_skipped_but_not_every_batch),
        cmocka_unit_test(moments_that_overflow_are_divergence),
        cmocka_unit_test(a_run_does_not_resume_over_what_was_saved_in_its_folder_since),
        cmocka_unit_test(a_run_saves_again_though_its_weights_were_deleted_or_touched),
    };
    llama = tiny_model_write((tiny_model){0});
    return cmocka_run_group_tests(tests, NULL, NULL);
}
