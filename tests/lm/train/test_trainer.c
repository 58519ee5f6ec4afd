/* pli_trainer: its updates, its losses, saving it, and what it refuses. */
#include "lm/train/trainer_fixtures.h"
#include "support/thread_ranks.h"

#include <math.h>

#define SGD(...) TINY_OPTIONS(.optimizer = PLI_SGD, .clip_norm = PLI_SET(0), __VA_ARGS__)

static const char *llama, *gpt2;

static void assert_close(double got, double wanted) {
    if (!(fabs(got - wanted) <= 2e-5 * fabs(wanted))) fail_msg("%.9g is not %.9g", got, wanted);
}

static void assert_same_models(pli_model *a, pli_model *b) {
    tiny_scores got = last_probe(a), wanted = last_probe(b),
                start = last_probe(load(llama, WITH(0)));
    assert_true(tiny_difference(&got, &wanted) < 1e-3 * tiny_difference(&start, &wanted));
}

TEST(steps_keep_the_optimizer_and_one_compile_as_a_run_does) {
    pli_model *whole = load(llama, WITH(0)), *stepped = load(llama, WITH(0));
    pli_train_options options =
        TINY_OPTIONS(.steps = PLI_SET(4), .learning_rate = PLI_SET(1e-2), .batch_size = 4,
                     .accumulate = 3, .keep_order = true, .weight_decay = 0.1,
                     .schedule = PLI_SCHEDULE_COSINE, .warmup = 1);
    tiny_run run = tiny_train(whole, related_records(), options, 0);
    pli_trainer *trainer = new_trainer(stepped, options);
    tiny_probe(stepped);
    int64_t compiles = pli_compile_count(), bytes = info_of(stepped).weight_bytes;
    for (int i = 0; i < 4; i++) {
        pli_train_progress got = take_step(trainer, related_records(), NULL).progress;
        assert_close(got.loss, run.steps[i].loss);
        assert_close(got.gradient_norm, run.steps[i].gradient_norm);
        assert_true(got.learning_rate == run.steps[i].learning_rate);
        assert_true(got.step == i + 1 && got.targets == RELATED_TARGETS);
        tiny_probe(stepped);
    }
    assert_int_equal(pli_compile_count() - compiles, 1);
    assert_int_equal(info_of(stepped).weight_bytes, bytes);
    pli_data *data = related_records();
    assert_int_equal(pli_trainer_step(trainer, data, NULL, NULL), PLI_ERROR_ARGUMENT);
    assert_error_has("all of its 4 steps");
    pli_data_free(data);
    pli_trainer_free(trainer);
    assert_same_models(stepped, whole);
}

/* ---- Weights and losses ---- */

static float weight_at(int64_t place) { return (float)((place * 7) % 5 - 2) / 2; }

static taken_step weighted_step(pli_trainer *trainer) {
    static const size_t counts[RELATED_RECORDS] = {7, 6, 6, 3, 5, 1, 0, 0, 3, 10};
    float values[RELATED_TARGETS];
    pli_token_weights weights[RELATED_RECORDS];
    for (int i = 0; i < RELATED_TARGETS; i++) values[i] = weight_at(i);
    for (size_t i = 0, first = 0; i < RELATED_RECORDS; first += counts[i++])
        weights[i] = (pli_token_weights){values + first, counts[i]};
    return take_step(trainer, related_records(), STEP(weights, RELATED_RECORDS));
}

/* What weighted_step lowers. It keeps the log-probabilities that it was given. */
static pli_status weighted_mean(void *seen, const pli_record_logprobs *records, double *value,
                                float *gradient) {
    *(tiny_scores *)seen = scores_of(records);
    *value = 0;
    for (int i = 0; i < RELATED_TARGETS; i++) {
        gradient[i] = -weight_at(i) / RELATED_TARGETS;
        *value += (double)gradient[i] * records->logprobs[i];
    }
    return PLI_OK;
}

static double weighted_loss(tiny_scores scores) {
    double loss = 0;
    for (int i = 0; i < RELATED_TARGETS; i++) loss -= weight_at(i) * (double)scores.logprobs[i];
    return loss / RELATED_TARGETS;
}

/* A small step of SGD lowers its loss by the rate times the square of the gradient's norm. */
TEST(weights_scale_each_tokens_loss_and_gradient) {
    pli_model *model = load(llama, WITH(0));
    pli_trainer *trainer = new_trainer(model, SGD(.learning_rate = PLI_SET(1e-4)));
    taken_step step = weighted_step(trainer);
    assert_close(step.progress.loss, weighted_loss(step.scores));
    double fall = step.progress.loss - weighted_loss(tiny_score(model, related_records(), 0, 0));
    assert_true(fabs(fall / (1e-4 * pow(step.progress.gradient_norm, 2)) - 1) < 0.02);
    pli_trainer_free(trainer);
    pli_model_free(model);
}

typedef struct {
    int batch_size;
    bool by_loss;
    pli_model *model; /* afterwards, of rank 0 */
    taken_step step;
} job;

static void step_rank(pli_communicator *ranks, void *context) {
    job *work = context;
    pli_model *model = load(llama, WITH(0));
    pli_trainer *trainer =
        new_trainer(model, SGD(.batch_size = work->batch_size, .communicator = ranks));
    tiny_scores seen;
    taken_step step =
        work->by_loss ? take_step(trainer, related_records(), STEP(.loss = weighted_mean, &seen))
                      : weighted_step(trainer);
    if (work->by_loss) assert_same_bits(seen, step.scores);
    pli_trainer_free(trainer);
    if (pli_communicator_rank(ranks) == 0)
        work->model = model, work->step = step;
    else
        pli_model_free(model);
}

/* One record at a time shares no prefix, so it is the reference for the batches that do. */
TEST(a_loss_micro_batches_and_ranks_all_give_one_update) {
    static const struct {
        int ranks, batch_size;
        bool by_loss;
    } cases[] = {{1, 10, false}, {1, 3, false}, {1, 10, true},
                 {1, 3, true},   {2, 4, false}, {3, 4, true}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        job alone = {.batch_size = 1}, other = {cases[i].batch_size, .by_loss = cases[i].by_loss};
        step_rank(NULL, &alone);
        thread_ranks_run(cases[i].ranks, step_rank, &other);
        assert_same_bits(other.step.scores, alone.step.scores);
        assert_close(other.step.progress.loss, alone.step.progress.loss);
        assert_close(other.step.progress.gradient_norm, alone.step.progress.gradient_norm);
        assert_same_models(other.model, alone.model);
    }
}

/* Rows then have far more keys than queries, or no queries at all. */
TEST(a_long_shared_prompt_gives_the_same_gradient_in_bf16) {
    enum { PROMPT = 36 };
    for (int place = 0; next_isa(&place);) {
        double norms[2];
        for (int shares = 0; shares < 2; shares++) {
            pli_model *model = load(llama, WITH(.compute = PLI_COMPUTE_BF16, .threads = 2));
            pli_trainer *trainer = new_trainer(model, SGD(.batch_size = shares ? 4 : 1));
            pli_data *data = pli_data_new();
            for (int row = 0; row < 4; row++) {
                int32_t ids[PROMPT + 3];
                for (int i = 0; i < COUNT_OF(ids); i++) ids[i] = i < PROMPT ? i % 29 : row / 2;
                assert_ok(pli_data_add_ids(data, ids, COUNT_OF(ids)));
            }
            norms[shares] = take_step(trainer, data, NULL).progress.gradient_norm;
            pli_trainer_free(trainer);
            pli_model_free(model);
        }
        assert_true(fabs(norms[1] / norms[0] - 1) < 0.005);
    }
}

TEST(a_prompt_is_scored_and_not_learned) {
    pli_model *model = load(llama, WITH(0));
    pli_trainer *trainer = new_trainer(model, TINY_OPTIONS(0));
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_completion(data, "abc", 3, "de", 2));
    const float values[] = {9, 9, 1, 2, 3};
    taken_step step = take_step(trainer, data, STEP(&(pli_token_weights){values, 5}, 1));
    const float *logprobs = step.scores.logprobs;
    assert_true(step.scores.count == 5 && step.progress.targets == 3 && logprobs[0] < 0);
    assert_close(step.progress.loss, -(logprobs[2] + 2 * logprobs[3] + 3 * logprobs[4]) / 3);
    pli_trainer_free(trainer);
    pli_model_free(model);
}

TEST(dropout_is_off_unless_asked_for_and_a_loss_sees_that_of_its_step) {
    pli_train_options choices[] = {TINY_OPTIONS(0), TINY_OPTIONS(.dropout = PLI_SET(0.2)),
                                   TINY_OPTIONS(.model_dropout = true)};
    for (int i = 0; i < COUNT_OF(choices); i++) {
        pli_model *model = with_adapter(load(gpt2, WITH(0)), LORA(.dropout = 0.3));
        pli_trainer *trainer = new_trainer(model, choices[i]);
        take_step(trainer, related_records(), NULL);
        tiny_scores seen, clean = tiny_score(model, related_records(), 0, 0);
        assert_same_bits(logprobs_of(trainer, related_records(), PLI_POLICY_CURRENT), clean);
        taken_step step = take_step(trainer, related_records(), STEP(.loss = weighted_mean, &seen));
        assert_same_bits(seen, step.scores);
        assert_int_equal(tiny_difference(&seen, &clean) > 0, i > 0);
        pli_trainer_free(trainer);
        pli_model_free(model);
    }
}

TEST(the_reference_is_the_model_with_its_adapter_off) {
    pli_adapter_options adapters[] = {
        LORA(0), LORA(.targets = "embed_tokens,q_proj", .ensure_weight_tying = true),
        LORA(.targets = "v_proj", .modules_to_save = "lm_head,norm")};
    for (int i = 0; i < COUNT_OF(adapters); i++) {
        pli_model *model = load(llama, i ? WITH(INT8) : WITH(0));
        tiny_scores base = tiny_score(model, related_records(), 0, 0);
        pli_trainer *trainer = new_trainer(with_adapter(model, adapters[i]), TINY_OPTIONS(0));
        for (int step = 0; step < 2; step++) take_step(trainer, related_records(), NULL);
        tiny_scores now = logprobs_of(trainer, related_records(), PLI_POLICY_CURRENT);
        assert_true(tiny_difference(&now, &base) > 1e-3);
        assert_same_bits(logprobs_of(trainer, related_records(), PLI_POLICY_REFERENCE), base);
        pli_trainer_free(trainer);
        pli_model_free(model);
    }
}

/* Such a head has no fused loss. Alone, a record's targets are one chunk of its loop. Five records
 * are three chunks of 170, so they need less than a row of logits for each target past one chunk.
 */
TEST(a_capped_or_adapted_head_holds_the_logits_of_a_chunk) {
    enum { VOCABULARY = 512, TARGETS = 4 * 127 + 2 };
    const char *gemma = tiny_model_write(
        (tiny_model){"gemma2", .config = "{\"vocab_size\": 512, \"num_hidden_layers\": 1}"});
    for (int lora = 0; lora < 2; lora++) {
        tiny_run runs[3];
        for (int i = 0; i < 3; i++) {
            pli_model *model = load(gemma, WITH(.from_scratch = true));
            if (lora) with_adapter(model, LORA(.targets = "lm_head", .dropout = 0.1));
            int batch_size = i == 0 ? 1 : 5;
            pli_data *data = i < 2 ? tiny_records(TINY_LENGTHS(128, 128, 128, 128, 3))
                                   : tiny_records(TINY_LENGTHS(128, 44));
            runs[i] =
                tiny_train(model, data,
                           TINY_OPTIONS(.batch_size = batch_size, .accumulate = 5 / batch_size), 0);
            assert_ok(runs[i].status);
            pli_model_free(model);
        }
        assert_close(runs[1].steps[0].loss, runs[0].steps[0].loss);
        assert_close(runs[1].steps[0].gradient_norm, runs[0].steps[0].gradient_norm);
        int64_t growth = runs[1].summary.scratch_bytes - runs[2].summary.scratch_bytes;
        assert_true(growth < (int64_t)sizeof(float) * VOCABULARY * (TARGETS - 170));
    }
}

/* ---- Saving ---- */

TEST(a_resumed_trainer_goes_on_with_the_same_bits) {
    for (int lora = 0; lora < 2; lora++) {
        const char *folder = testing_folder();
        pli_model *model = load(gpt2, WITH(0)), *again = load(gpt2, WITH(0));
        if (lora) with_adapter(model, LORA(0));
        pli_trainer *trainer = new_trainer(
            model, TINY_OPTIONS(.warmup = 4, .batch_size = 3, .model_dropout = lora, .seed = 5));
        for (int i = 0; i < 2; i++) {
            weighted_step(trainer);
            assert_ok(pli_trainer_save(trainer, folder));
        }
        for (int i = 0; i < 2; i++) weighted_step(trainer);
        pli_train_options resuming =
            TINY_OPTIONS(sizeof resuming, .folder = folder, .resume = true);
        assert_null(pli_trainer_new(again, &resuming));
        assert_error_has("another run is saving");
        pli_trainer_free(trainer);

        assert_made(trainer = pli_trainer_new(again, &resuming));
        assert_int_equal(pli_trainer_steps(trainer), 2);
        for (int i = 0; i < 2; i++) weighted_step(trainer);
        assert_ok(pli_trainer_save(trainer, NULL));
        pli_trainer_free(trainer);
        assert_int_not_equal(tiny_train(again, related_records(), resuming, 0).status, PLI_OK);
        assert_error_has("the data was what a trainer is given");
        tiny_scores wanted = last_probe(model);
        assert_same_bits(last_probe(again), wanted);
        assert_same_bits(last_probe(load(folder, WITH(0))), wanted);
    }
}

TEST(it_saves_when_due_and_never_over_other_files_or_after_diverging) {
    const char *folder = testing_folder();
    pli_model *model = load(llama, WITH(0));
    pli_trainer *trainer = new_trainer(model, SGD(.folder = folder, .save_every = 2));
    for (int i = 0; i < 2; i++) take_step(trainer, related_records(), NULL);
    tiny_scores saved = tiny_probe(model);
    take_step(trainer, related_records(), STEP(.learning_rate = PLI_SET(1e9)));
    assert_int_not_equal(pli_trainer_save(trainer, gpt2), PLI_OK);
    assert_error_has("already holds");
    assert_int_not_equal(pli_trainer_save(trainer, NULL), PLI_OK);
    assert_error_has("diverged");
    assert_same_bits(last_probe(load(folder, WITH(0))), saved);
    pli_trainer_free(trainer);
    pli_model_free(model);
}

/* ---- Refusals ---- */

static pli_status calls_back(void *trainer, const pli_record_logprobs *records, double *value,
                             float *gradient) {
    (void)records;
    *value = *gradient = 1;
    return pli_trainer_save(trainer, NULL);
}

static pli_status is_infinite(void *context, const pli_record_logprobs *records, double *value,
                              float *gradient) {
    (void)context, (void)records;
    *value = INFINITY;
    *gradient = 1;
    return PLI_OK;
}

static void assert_refused(pli_trainer *trainer, const pli_trainer_step_options *options,
                           const char *reason) {
    pli_data *data = tiny_records(TINY_LENGTHS(3));
    assert_int_equal(pli_trainer_step(trainer, data, options, NULL), PLI_ERROR_ARGUMENT);
    assert_error_has(reason);
    pli_data_free(data);
}

TEST(a_refused_or_empty_step_changes_nothing) {
    pli_model *model = load(llama, WITH(0));
    pli_trainer *trainer = new_trainer(model, TINY_OPTIONS(0));
    tiny_scores before = tiny_probe(model);
    const float values[] = {1, 1, NAN};
    const pli_token_weights right[2] = {{values, 2}}, many = {values, 3}, bad = {values + 1, 2};
    assert_refused(trainer, STEP(&many, 1), "record 0 has 3 weights, and needs 2");
    assert_refused(trainer, STEP(&bad, 1), "nan at index 1");
    assert_refused(trainer, STEP(right, 2), "weights for 2 records");
    assert_refused(trainer, STEP(right, 1, is_infinite), "not both");
    assert_refused(trainer, STEP(.learning_rate = PLI_SET(-1)), "learning_rate");
    assert_refused(trainer, STEP(.loss = calls_back, trainer), "its own trainer");
    assert_int_equal(pli_trainer_steps(trainer), 0);
    const pli_record_logprobs *records;
    assert_int_not_equal(pli_trainer_logprobs(trainer, NULL, PLI_POLICY_REFERENCE, &records), 0);
    assert_error_has("this model has none");

    watch_warnings();
    taken_step step = take_step(trainer, related_records(), STEP(.loss = is_infinite));
    assert_int_equal(step.progress.outcome, PLI_STEP_NOT_FINITE);
    assert_text_has(warnings, "step 1 made no update");
    assert_int_equal(take_step(trainer, pli_data_new(), NULL).progress.outcome,
                     PLI_STEP_NO_TARGETS);
    step = take_step(trainer, tiny_records(TINY_LENGTHS(1, 0)), STEP(.loss = is_infinite));
    assert_int_equal(step.progress.outcome, PLI_STEP_NO_TARGETS);
    assert_same_bits(tiny_probe(model), before);

    with_adapter(model, LORA(0));
    assert_refused(trainer, NULL, "make a new one");
    pli_trainer_free(trainer);
    pli_model_free(model);
}

TEST(options_that_a_trainer_lacks_are_refused_by_name) {
    pli_model *model = load(llama, WITH(.weights = PLI_BF16));
    const struct {
        pli_train_options options;
        const char *reason;
    } cases[] = {
        {{.epochs = 2}, "epochs"},
        {{.merge = true}, "merge"},
        {{.batching = PLI_BATCHING_BUCKETS}, "buckets"},
        {{.task = PLI_TRAIN_EMBEDDER}, "task"},
        {{.scale = 2}, "scale"},
        {{.dropout = PLI_SET(0.1), .model_dropout = true}, "not both"},
        {{.schedule = PLI_SCHEDULE_LINEAR, .adapter = &LORA(.size = sizeof(pli_adapter_options))},
         "needs `steps`"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_null(try_trainer(model, cases[i].options));
        assert_error_has(cases[i].reason);
        assert_true(info_of(model).weights == PLI_BF16 && !info_of(model).adapter_parameters);
    }
    assert_null(pli_trainer_new(NULL, NULL));
    pli_model_free(model);
}

/* Once the programs exist, each allocation of a step fails in turn. */
TEST(a_step_that_runs_out_of_memory_changes_nothing) {
    pli_model *models[2];
    for (int fails = 0; fails < 2; fails++) {
        pli_trainer *trainer =
            new_trainer(models[fails] = load(llama, WITH(0)), TINY_OPTIONS(.batch_size = 6));
        tiny_scores seen;
        take_step(trainer, related_records(), STEP(.loss = weighted_mean, &seen));
        pli_status status = PLI_ERROR_MEMORY;
        for (int64_t allowed = 0; status != PLI_OK; allowed++) {
            assert_int_equal(status, PLI_ERROR_MEMORY);
            pli_data *data = related_records();
            mem_fail_after(fails ? allowed : -1);
            status = pli_trainer_step(trainer, data, STEP(.loss = weighted_mean, &seen), NULL);
            mem_fail_after(-1);
            pli_data_free(data);
        }
        pli_trainer_free(trainer);
    }
    assert_same_bits(last_probe(models[1]), last_probe(models[0]));
}

int main(void) {
    llama = tiny_model_write((tiny_model){0});
    gpt2 = tiny_model_write((tiny_model){.family = "gpt2"});
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_keep_the_optimizer_and_one_compile_as_a_run_does),
        cmocka_unit_test(weights_scale_each_tokens_loss_and_gradient),
        cmocka_unit_test(a_loss_micro_batches_and_ranks_all_give_one_update),
        cmocka_unit_test(a_long_shared_prompt_gives_the_same_gradient_in_bf16),
        cmocka_unit_test(a_prompt_is_scored_and_not_learned),
        cmocka_unit_test(dropout_is_off_unless_asked_for_and_a_loss_sees_that_of_its_step),
        cmocka_unit_test(the_reference_is_the_model_with_its_adapter_off),
        cmocka_unit_test(a_capped_or_adapted_head_holds_the_logits_of_a_chunk),
        cmocka_unit_test(a_resumed_trainer_goes_on_with_the_same_bits),
        cmocka_unit_test(it_saves_when_due_and_never_over_other_files_or_after_diverging),
        cmocka_unit_test(a_refused_or_empty_step_changes_nothing),
        cmocka_unit_test(options_that_a_trainer_lacks_are_refused_by_name),
        cmocka_unit_test(a_step_that_runs_out_of_memory_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
