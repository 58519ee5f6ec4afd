/* What training computes: targets, batches, buckets, schedules, and the weights that it shares. */
#include "base/memory.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <math.h>
#include <string.h>

#define assert_near(a, b) assert_true(fabs((a) - (b)) < 2e-5)

/* Plain descent, so that equal weights afterwards mean equal gradients. */
#define DESCENT .optimizer = PLI_SGD, .learning_rate = PLI_SET(0.1), .clip_norm = PLI_SET(0)

typedef struct {
    tiny_run run;
    tiny_scores before, after;
} outcome;

static outcome train(tiny_model spec, pli_data *data, pli_train_options options) {
    pli_model *model = tiny_model_open(tiny_model_write(spec));
    outcome result = {.before = tiny_probe(model)};
    result.run = tiny_train(model, data, options, 0);
    assert_ok(result.run.status);
    result.after = tiny_probe(model);
    pli_model_free(model);
    return result;
}

static void assert_same_training(const outcome *a, const outcome *b) {
    assert_int_equal(a->run.count, b->run.count);
    for (int i = 0; i < a->run.count; i++) {
        assert_int_equal(a->run.steps[i].tokens, b->run.steps[i].tokens);
        assert_near(a->run.steps[i].loss, b->run.steps[i].loss);
    }
    assert_true(tiny_difference(&a->before, &a->after) > 1e-2);
    assert_near(tiny_difference(&a->after, &b->after), 0);
}

static pli_data *add_ids(pli_data *data, int count, const int32_t *ids) {
    assert_ok(pli_data_add_ids(data, ids, (size_t)count));
    return data;
}

#define ADD_IDS(data, ...) add_ids(data, PLI_LIST_OF(int32_t, __VA_ARGS__))

static double mean_loss(const tiny_scores *scores, size_t first) {
    double sum = 0;
    for (size_t i = first; i < scores->count; i++) sum -= scores->logprobs[i];
    return sum / (double)(scores->count - first);
}

TEST(packed_rows_see_only_themselves) {
    static const char *const families[] = {"gpt2", "qwen3"}; /* learned and rotary positions */
    for (int i = 0; i < COUNT_OF(families); i++) {
        pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.family = families[i]}));
        tiny_scores alone = tiny_score(model, tiny_records(TINY_LENGTHS(3, 2)), 1, 0);
        pli_train_options options = {.dropout = PLI_SET(0),
                                     .held_out = tiny_records(TINY_LENGTHS(3, 2))};
        tiny_run run = tiny_train(model, tiny_records(TINY_LENGTHS(3, 2)), options, 0);
        assert_ok(run.status);
        assert_true(run.count == 1 && run.steps[0].tokens == 3 && run.steps[0].record_tokens == 5);
        assert_near(run.steps[0].loss, mean_loss(&alone, 0));
        assert_near(run.summary.initial_eval_loss, mean_loss(&alone, 0));
        assert_true(run.summary.eval_loss < run.summary.initial_eval_loss);
        assert_int_equal(run.compiles, 2);
        pli_model_free(model);
    }
}

TEST(a_prompt_has_no_targets_and_texts_end_with_eos) {
    const char *folder = tiny_model_write((tiny_model){0});
    pli_model *model = tiny_model_open(folder);
    pli_data *same = ADD_IDS(ADD_IDS(pli_data_new(), 0, 1, 2, 3, 4, TINY_EOS), 5, 6, TINY_EOS);
    tiny_scores scores = tiny_score(model, same, 0, 0);
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_completion(data, "abc", 3, "de", 2));
    assert_ok(pli_data_add_text(data, "fg", 2));
    tiny_run run = tiny_train(model, data, TINY_OPTIONS(0), 0);
    assert_ok(run.status);
    assert_int_equal(run.steps[0].tokens, 3 + 2);
    assert_near(run.steps[0].loss, mean_loss(&scores, 2));

    static const char settings[] = "{\"eos_token\": {\"content\": \"z\"}}";
    testing_write(folder, "tokenizer_config.json", settings, strlen(settings));
    pli_model_free(model);
    model = tiny_model_open(folder);
    scores = tiny_score(model, ADD_IDS(pli_data_new(), 0, 25), 0, 0);
    data = pli_data_new();
    assert_ok(pli_data_add_text(data, "a", 1));
    assert_near(tiny_train(model, data, TINY_OPTIONS(0), 0).steps[0].loss, mean_loss(&scores, 0));
    pli_model_free(model);
}

TEST(padding_changes_nothing) {
    static const char *const configs[] = {"{\"pad_token_id\": 0}", "{\"pad_token_id\": 31}"};
    outcome ragged =
        train((tiny_model){0}, ADD_IDS(pli_data_new(), 5, 6, 7, TINY_EOS), TINY_OPTIONS(DESCENT));
    assert_int_equal(ragged.run.steps[0].tokens, 3);
    for (int i = 0; i < COUNT_OF(configs); i++)
        for (int64_t bucket = 4; bucket <= 16; bucket *= 2) {
            pli_train_options options = {DESCENT, .batching = PLI_BATCHING_BUCKETS,
                                         .buckets = &bucket, .bucket_count = 1};
            outcome padded = train((tiny_model){.config = configs[i]},
                                   ADD_IDS(pli_data_new(), 5, 6, 7, TINY_EOS), options);
            assert_same_training(&ragged, &padded);
            assert_near(padded.run.summary.padding_share, 1 - 4.0 / (double)bucket);
        }
}

static outcome train_gpt2(pli_train_options options) {
    options.epochs = 2;
    options.keep_order = true;
    return train((tiny_model){.family = "gpt2"}, tiny_records(TINY_LENGTHS(2, 4, 1, 9, 0, 3, 5)),
                 options);
}

TEST(batching_changes_neither_losses_nor_dropout) {
    outcome whole = train_gpt2(TINY_OPTIONS(DESCENT, .dropout = PLI_SET(0.2), .batch_size = 3));
    assert_true(whole.run.count == 6 && whole.run.steps[0].tokens == 4 &&
                whole.run.steps[2].tokens == 4);
    assert_true(whole.run.compiles == 1 && whole.run.summary.distinct_lengths == 7);

    outcome parts = train_gpt2(
        TINY_OPTIONS(DESCENT, .dropout = PLI_SET(0.2), .batch_size = 1, .accumulate = 3));
    assert_same_training(&whole, &parts);
    assert_true(parts.run.compiles == 1 && parts.run.steps[2].outcome == PLI_STEP_APPLIED);

    outcome padded = train_gpt2(TINY_OPTIONS(DESCENT, .dropout = PLI_SET(0.2), .batch_size = 3,
                                             .batching = PLI_BATCHING_BUCKETS,
                                             .buckets = (int64_t[]){200, 4, 12}, .bucket_count = 3,
                                             .held_out = tiny_records(TINY_LENGTHS(3, 3, 3, 20))));
    assert_same_training(&whole, &padded);
    assert_int_equal(padded.run.compiles, 2 + 1); /* the partial batch has no program of its own */
    assert_int_equal(padded.run.summary.state_bytes, whole.run.summary.state_bytes);

    outcome fitted = train_gpt2(TINY_OPTIONS(DESCENT, .dropout = PLI_SET(0.2), .batch_size = 3,
                                             .batching = PLI_BATCHING_BUCKETS, .recompute = true));
    assert_same_training(&whole, &fitted);
    assert_int_equal(fitted.run.compiles, 3);

    outcome plain = train_gpt2(TINY_OPTIONS(DESCENT, .dropout = PLI_SET(0), .batch_size = 3));
    outcome reseeded =
        train_gpt2(TINY_OPTIONS(DESCENT, .dropout = PLI_SET(0.2), .batch_size = 3, .seed = 1));
    assert_true(fabs(plain.run.steps[0].loss - whole.run.steps[0].loss) > 1e-3);
    assert_true(fabs(reseeded.run.steps[0].loss - whole.run.steps[0].loss) > 1e-3);
}

TEST(each_step_has_new_dropout_and_evaluation_none) {
    outcome still =
        train((tiny_model){0}, tiny_records(TINY_LENGTHS(12, 7)),
              TINY_OPTIONS(.steps = PLI_SET(2), .learning_rate = PLI_SET(0),
                           .dropout = PLI_SET(0.5), .held_out = tiny_records(TINY_LENGTHS(12, 7))));
    assert_true(fabs(still.run.steps[0].loss - still.run.steps[1].loss) > 1e-3);
    assert_near(still.run.summary.eval_loss, mean_loss(&still.before, 0));
}

TEST(a_step_with_no_targets_counts_but_updates_nothing) {
    tiny_run run = train((tiny_model){0}, tiny_records(TINY_LENGTHS(1, 3)),
                         TINY_OPTIONS(.batch_size = 1, .keep_order = true))
                       .run;
    assert_true(run.steps[0].outcome == PLI_STEP_NO_TARGETS && isnan(run.steps[0].loss));
    assert_true(run.steps[1].outcome == PLI_STEP_APPLIED && run.steps[1].step == 2);
    assert_int_equal(run.summary.skipped_steps, 1);
}

TEST(each_epoch_takes_each_record_once_in_a_new_order) {
    /* A step's count of targets has one bit for each of its records. */
    pli_data *data = tiny_records(TINY_LENGTHS(2, 3, 5, 9, 17));
    tiny_run run = train((tiny_model){0}, data, TINY_OPTIONS(.epochs = 3, .batch_size = 2)).run;
    assert_int_equal(run.count, 9);
    int64_t orders[3] = {0};
    for (int epoch = 0; epoch < 3; epoch++) {
        int64_t seen = 0;
        for (int i = 3 * epoch; i < 3 * epoch + 3; i++) {
            assert_int_equal(seen & run.steps[i].tokens, 0);
            seen |= run.steps[i].tokens;
            orders[epoch] = 32 * orders[epoch] + run.steps[i].tokens;
        }
        assert_int_equal(seen, 31);
    }
    assert_true(orders[0] != orders[1] && orders[1] != orders[2]);
}

TEST(schedules_cost_no_compile) {
    static const double rates[][6] = {[PLI_SCHEDULE_CONSTANT] = {0, 0.5, 1, 1, 1, 1},
                                      [PLI_SCHEDULE_LINEAR] = {0, 0.5, 1, 0.75, 0.5, 0.25},
                                      [PLI_SCHEDULE_COSINE] = {0, 0.5, 1, 0.853553, 0.5, 0.146447}};
    for (int kind = 0; kind < COUNT_OF(rates); kind++) {
        pli_train_options options = {
            .steps = PLI_SET(6), .warmup = 2, .schedule = (pli_schedule)kind};
        tiny_run run = train((tiny_model){0}, tiny_records(TINY_LENGTHS(4)), options).run;
        for (int i = 0; i < 6; i++) assert_near(run.steps[i].learning_rate / 5e-5, rates[kind][i]);
        assert_true(run.steps[1].loss == run.steps[0].loss &&
                    run.steps[2].loss < run.steps[1].loss);
        assert_int_equal(run.compiles, 1);
    }
}

TEST(half_weights_get_an_f32_master) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.dtype = PLI_BF16}));
    tiny_scores before = tiny_probe(model);
    assert_ok(tiny_train(model, tiny_records(TINY_LENGTHS(9)), TINY_OPTIONS(0), 0).status);
    tiny_scores after = tiny_probe(model);
    pli_model_info info = {.size = sizeof info};
    assert_ok(pli_model_get_info(model, &info));
    assert_true(info.weights == PLI_F32 && tiny_difference(&before, &after) > 0);
    pli_model_free(model);
}

typedef struct {
    pli_model *model;
    double next_loss;
} observer;

/* The data is the probe's, so its scores after one step are the next step's loss. */
static pli_status score_between_steps(void *context, const pli_train_progress *progress) {
    observer *self = context;
    assert_near(progress->loss, self->next_loss);
    tiny_scores scores = tiny_probe(self->model);
    self->next_loss = mean_loss(&scores, 0);
    assert_true(self->next_loss < progress->loss - 1e-2);
    assert_int_equal(pli_model_add_adapter(self->model, NULL), PLI_ERROR_ARGUMENT);
    assert_error_has("being trained");
    return progress->step < 4 ? PLI_OK : pli_fail(PLI_ERROR_IO, "that will do");
}

TEST(scoring_between_steps_sees_the_new_weights) {
    for (int adapted = 0; adapted < 2; adapted++) {
        int64_t compiles = pli_compile_count();
        observer self = {pli_model_load(tiny_model_write((tiny_model){0}), NULL), 0};
        assert_made(self.model);
        if (adapted) assert_ok(pli_model_add_adapter(self.model, NULL));
        tiny_scores scores = tiny_probe(self.model);
        self.next_loss = mean_loss(&scores, 0);
        pli_data *data = tiny_records(TINY_LENGTHS(12, 7));
        pli_train_options options = {.size = sizeof options,
                                     .epochs = 9,
                                     .learning_rate = PLI_SET(1e-2),
                                     .on_step = score_between_steps,
                                     .callback_context = &self};
        assert_int_equal(pli_train(self.model, data, &options, NULL), PLI_ERROR_IO);
        assert_error_has("that will do");
        assert_int_equal(pli_compile_count(), compiles + 2);
        pli_data_free(data);
        pli_model_free(self.model);
    }
}

TEST(wrong_options_are_refused) {
    const struct {
        pli_train_options options;
        const char *message;
    } cases[] = {
        {{.batch_size = -1}, "batch_size must be from 0"},
        {{.learning_rate = PLI_SET(NAN)}, "learning_rate must be"},
        {{.dropout = PLI_SET(1)}, "dropout must be below 1"},
        {{.momentum = PLI_SET(0.9)}, "this optimizer has none"},
        {{.optimizer = PLI_SGD, .momentum = PLI_SET(0.9)}, "this optimizer has none"},
        {{.steps = PLI_SET(1), .epochs = 1}, "not both"},
        {{.resume = true}, "need a folder"},
        {{.merge = true}, "no adapter"},
        {{.max_length = 129}, "128 positions (n_positions)"},
        {{.batching = PLI_BATCHING_BUCKETS, .bucket_count = 1, .buckets = (int64_t[]){0}},
         "a bucket must be"},
        {{.batching = PLI_BATCHING_BUCKETS, .bucket_count = 1, .buckets = (int64_t[]){8}},
         "record 1: the record has 9 tokens, more than the largest bucket of 8"},
    };
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.family = "gpt2"}));
    for (int i = 0; i < COUNT_OF(cases); i++) {
        tiny_run run = tiny_train(model, tiny_records(TINY_LENGTHS(8, 9)), cases[i].options, 0);
        assert_true(run.status == PLI_ERROR_ARGUMENT && run.compiles == 0);
        assert_error_has(cases[i].message);
    }
    pli_train_options cut = {.max_length = 5, .truncate = true};
    assert_int_equal(tiny_train(model, tiny_records(TINY_LENGTHS(3, 9)), cut, 0).summary.tokens,
                     2 + 4);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packed_rows_see_only_themselves),
        cmocka_unit_test(a_prompt_has_no_targets_and_texts_end_with_eos),
        cmocka_unit_test(padding_changes_nothing),
        cmocka_unit_test(batching_changes_neither_losses_nor_dropout),
        cmocka_unit_test(each_step_has_new_dropout_and_evaluation_none),
        cmocka_unit_test(a_step_with_no_targets_counts_but_updates_nothing),
        cmocka_unit_test(each_epoch_takes_each_record_once_in_a_new_order),
        cmocka_unit_test(schedules_cost_no_compile),
        cmocka_unit_test(half_weights_get_an_f32_master),
        cmocka_unit_test(scoring_between_steps_sees_the_new_weights),
        cmocka_unit_test(wrong_options_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
