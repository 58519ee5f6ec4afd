/* What a step does: accumulation, padding, steps that are not applied, model state and keys. */
#include "nn/fixtures.h"

#define NO_FLOATS VECTOR(PLI_F32, NULL, 0)

TEST(micro_batches_are_weighted_by_their_targets) {
    for (pli_backend backend = PLI_BACKEND_NATIVE; backend <= PLI_BACKEND_REFERENCE; backend++) {
        trainer t = new_trainer(PLI_SGD, 0.25, product_loss);
        use_cache(&t, backend, PLI_CACHE_SYMBOLIC, 0);
        assert_int_equal(compute(&t, BATCH({"x", FLOATS(4)})).outcome, PLI_STEP_COMPUTED);
        pli_step_result result = compute(&t, BATCH({"x", FLOATS(2, 2, 2)}));
        assert_true(result.batch_loss == 2 && result.batch_targets == 3);
        assert_near(weight(t.state, "w", 0), 1, 0);
        assert_int_equal(state_info(t.state).micro_batches, 2);

        result = train(&t, BATCH({"x", NO_FLOATS}));
        assert_int_equal(result.outcome, PLI_STEP_APPLIED);
        assert_true(result.loss == 2.5 && result.targets == 4 && result.gradient_norm == 2.5);
        assert_near(gradient(t.state, "w", 0), 2.5, 0);
        assert_near(weight(t.state, "w", 0), 0.375, 0);
        assert_int_equal(cache_info(t.cache).misses, 1);

        compute(&t, BATCH({"x", FLOATS(1)})); /* a last, partial group */
        result = apply(&t);
        assert_true(result.outcome == PLI_STEP_APPLIED && result.loss == 0.375);
        assert_near(weight(t.state, "w", 0), 0.125, 0);
        pli_train_state_info info = state_info(t.state);
        assert_true(info.steps == 2 && info.updates == 2 && info.micro_batches == 0);
        if (backend == PLI_BACKEND_REFERENCE)
            use_cache(&t, backend, PLI_CACHE_SYMBOLIC, 0); /* it works out of place */
        trainer_free(&t);
    }
}

TEST(the_fused_step_equals_its_halves) {
    trainer fused = new_trainer(PLI_ADAMW, 0.1, product_loss),
            halves = new_trainer(PLI_ADAMW, 0.1, product_loss);
    for (int i = 0; i < 5; i++) {
        const pli_batch *batch = BATCH({"x", FLOATS(0.3F, (float)i, -1.7F)});
        train(&fused, batch);
        compute(&halves, BATCH({"x", FLOATS(NAN)}));
        pli_train_state_discard_gradients(halves.state);
        compute(&halves, batch);
        evaluate(&halves, BATCH({"x", FLOATS(9)}));
        apply(&halves);
        assert_int_equal(fingerprint(fused.state), fingerprint(halves.state));
    }
    trainer_free(&fused);
    trainer_free(&halves);
}

/* The loss is w * sqrt(w * x): finite at x = 0, where its gradient is not. */
static pli_value *root_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *x = pli_step_field(step, "x", "f32[n]"), *seen = pli_step_parameter(step, "seen");
    pli_value *w = pli_step_parameter(step, "w");
    pli_step_set_targets(step, pli_dim(x, 0));
    pli_step_update(step, "seen", pli_add(seen, pli_int(pli_step_graph(step), 1)));
    pli_step_statistic(step, "seen", seen);
    pli_step_statistic(step, "doubled", pli_add(x, x));
    return pli_sum(pli_mul(w, pli_sqrt(pli_mul(w, x))), PLI_ALL_AXES);
}

static trainer root_trainer(pli_backend backend) {
    trainer t = new_trainer(PLI_ADAMW, 0.01, root_loss);
    use_cache(&t, backend, PLI_CACHE_SYMBOLIC, 0);
    set_all(t.state, PLI_WEIGHT_DECAY, 0.5);
    assert_ok(add_as(t.state, "seen", FLOATS(0), PLI_MODEL_STATE, 0));
    return t;
}

TEST(a_step_that_is_not_finite_or_has_no_targets_is_not_applied) {
    for (pli_backend backend = PLI_BACKEND_NATIVE; backend <= PLI_BACKEND_INTERPRETER; backend++) {
        trainer clean = root_trainer(PLI_BACKEND_INTERPRETER), t = root_trainer(backend);
        train(&clean, BATCH({"x", FLOATS(4)}));
        train(&t, BATCH({"x", FLOATS(4)}));

        assert_int_equal(train(&t, BATCH({"x", FLOATS(1, INFINITY)})).outcome, PLI_STEP_NOT_FINITE);
        pli_step_result result = train(&t, BATCH({"x", FLOATS(0)}));
        assert_true(result.outcome == PLI_STEP_NOT_FINITE && result.loss == 0);
        assert_int_equal(apply(&t).outcome, PLI_STEP_NO_TARGETS);
        assert_int_equal(compute(&t, BATCH({"x", FLOATS(-1)})).outcome, PLI_STEP_NOT_FINITE);
        assert_int_equal(train(&t, BATCH({"x", FLOATS(4)})).outcome, PLI_STEP_NOT_FINITE);
        result = train(&t, BATCH({"x", NO_FLOATS}));
        assert_true(result.outcome == PLI_STEP_NO_TARGETS && result.loss == 0);
        assert_near(weight(t.state, "seen", 0), 1, 0);

        /* Equal next steps show that the moments and the count of updates were left alone too. */
        train(&clean, BATCH({"x", FLOATS(90)}));
        assert_int_equal(train(&t, BATCH({"x", FLOATS(90)})).outcome, PLI_STEP_APPLIED);
        assert_near(weight(t.state, "w", 0), weight(clean.state, "w", 0), 0);
        assert_true(state_info(t.state).steps == 7 && state_info(t.state).updates == 2);
        trainer_free(&t);
        trainer_free(&clean);
    }
}

TEST(statistics_come_back_and_evaluation_changes_nothing) {
    trainer t = root_trainer(PLI_BACKEND_INTERPRETER);
    compute(&t, BATCH({"x", FLOATS(1)}));
    pli_step_result result = compute(&t, BATCH({"x", FLOATS(4, 9)}));
    assert_int_equal(result.statistic_count, 2);
    assert_string_equal(result.statistics[1].name, "doubled");
    assert_memory_equal(result.statistics[1].tensor.data, ((float[]){8, 18}), 2 * sizeof(float));
    assert_near(*(float *)result.statistics[0].tensor.data, 1, 0);

    uint64_t before = fingerprint(t.state);
    result = evaluate(&t, BATCH({"x", FLOATS(4, 16)}));
    assert_true(result.outcome == PLI_STEP_COMPUTED && result.loss == 3 && result.targets == 2);
    assert_near(*(float *)result.statistics[0].tensor.data, 2, 0);
    assert_int_equal(evaluate(&t, BATCH({"x", FLOATS(-1)})).outcome, PLI_STEP_NOT_FINITE);
    assert_int_equal(fingerprint(t.state), before);
    trainer_free(&t);
}

static pli_value *keyed_loss(pli_step *step, void *context) {
    pli_step_statistic(step, "step", pli_step_key(step));
    pli_step_statistic(step, "batch", pli_step_batch_key(step));
    pli_step_statistic(step, "training", pli_int(pli_step_graph(step), pli_step_is_training(step)));
    return product_loss(step, context);
}

static int64_t integer_statistic(pli_step_result result, int index) {
    return *(int64_t *)result.statistics[index].tensor.data;
}

TEST(keys_follow_the_seed_the_step_and_the_micro_batch) {
    int64_t keys[2 * 3 * 4], count = 0;
    for (int64_t seed = 0; seed < 2; seed++) {
        trainer t = new_trainer(PLI_SGD, 0, keyed_loss);
        pli_train_state_free(t.state);
        t.state = pli_train_state_new(
            &(pli_train_state_options){sizeof(pli_train_state_options), .seed = seed});
        assert_ok(add_as(t.state, "w", FLOATS(1), PLI_TRAINED, 0));
        for (int step = 0; step < 3; step++) {
            const pli_batch *batch =
                BATCH({"x", FLOATS(step == 1 ? NAN : 1)}); /* skipped steps count */
            pli_step_result result = evaluate(&t, batch);
            int64_t step_key = keys[count++] = integer_statistic(result, 0);
            assert_false(integer_statistic(result, 2));
            for (int i = 0; i < 3; i++) {
                result = i < 2 ? compute(&t, batch) : train(&t, batch);
                assert_int_equal(integer_statistic(result, 0), step_key);
                assert_true(integer_statistic(result, 2));
                keys[count++] = integer_statistic(result, 1);
            }
        }
        trainer_free(&t);
    }
    for (int i = 0; i < count; i++)
        for (int j = 0; j < i; j++) assert_int_not_equal(keys[i], keys[j]);
}

enum { VOCABULARY = 10, WIDTH = 4, EOS = 9 };

/* Each token predicts the next, through one table that is embedding and head. */
static pli_value *next_token_loss(pli_step *step, void *context) {
    (void)context;
    pli_graph *g = pli_step_graph(step);
    pli_value *ids = pli_step_field(step, "ids", "i64[n]"),
              *table = pli_step_parameter(step, "table");
    pli_value *counts =
        pli_slice(pli_step_field(step, "mask", "bool[n]"), 0, pli_int(g, 1), NULL, 1);
    pli_value *targets =
        pli_where(counts, pli_slice(ids, 0, pli_int(g, 1), NULL, 1), pli_int(g, -1));
    pli_value *x = pli_gather(table, 0, pli_slice(ids, 0, NULL, pli_int(g, -1), 1));
    pli_step_set_targets(step, pli_sum(counts, 0));
    return pli_linear_cross_entropy(x, table, NULL, targets, NULL);
}

static trainer token_trainer(void) {
    float values[VOCABULARY * WIDTH];
    for (int i = 0; i < COUNT_OF(values); i++) values[i] = sinf((float)i);
    trainer t = new_trainer(PLI_SGD, 0, next_token_loss);
    assert_ok(add_as(t.state, "table",
                     (pli_tensor){values, PLI_F32, 2, (int64_t[]){VOCABULARY, WIDTH}, NULL},
                     PLI_TRAINED, 0));
    return t;
}

static pli_step_result train_on_padded_row(trainer *t, int64_t bucket, int pad_id) {
    pli_tensor ids, mask;
    assert_ok(pli_pad_tensor(&VECTOR(PLI_I64, ((int64_t[]){5, 6, 7, EOS}), 4), &bucket, pad_id,
                             &ids, &mask));
    pli_step_result result = train(t, BATCH({"ids", ids}, {"mask", mask}));
    pli_tensor_free(&ids);
    pli_tensor_free(&mask);
    return result;
}

TEST(neither_the_bucket_nor_the_pad_id_matters) {
    trainer plain = token_trainer(), t = token_trainer();
    use_cache(&t, PLI_BACKEND_INTERPRETER, PLI_CACHE_PER_SHAPE, 0);
    double loss = train_on_padded_row(&plain, 4, 0).loss;
    assert_true(loss > 1 && gradient(plain.state, "table", 5 * WIDTH) != 0);
    for (int pad_id = 0; pad_id <= EOS; pad_id += EOS)
        for (int64_t bucket = 4; bucket <= 16; bucket *= 2) {
            pli_step_result result = train_on_padded_row(&t, bucket, pad_id);
            assert_near(result.targets, 3, 0);
            assert_near(result.loss, loss, 1e-6);
            for (int i = 0; i < VOCABULARY * WIDTH; i++)
                assert_near(gradient(t.state, "table", i), gradient(plain.state, "table", i), 1e-6);
        }
    trainer_free(&plain);
    trainer_free(&t);
}

TEST(a_refused_batch_leaves_the_step_in_progress_as_it_was) {
    trainer t = token_trainer();
    set_all(t.state, PLI_LEARNING_RATE, 0.1);
    pli_field mask = {"mask", VECTOR(PLI_BOOL, ((bool[]){true, true, true}), 3)};
    pli_field ids = {"ids", VECTOR(PLI_I64, ((int64_t[]){1, 2, 3}), 3)};
    compute(&t, BATCH(ids, mask));
    uint64_t before = fingerprint(t.state);
    const struct {
        const pli_batch *batch;
        const char *message;
    } cases[] = {
        {BATCH({"ids", VECTOR(PLI_I64, ((int64_t[]){1, 77, 3}), 3)}, mask), "77"},
        {BATCH({"ids", VECTOR(PLI_I64, ((int64_t[]){1, 2, 78}), 3)}, mask), "78"},
        {BATCH({"ids", VECTOR(PLI_I64, ids.tensor.data, 2)}, mask), "mask: expected bool[n]"},
        {BATCH({"ids", VECTOR(PLI_I64, NULL, 3)}, mask), "ids: the data is NULL"},
        {BATCH({"ids", VECTOR(PLI_I64, NULL, -3)}, mask), "ids: axis 0 has size -3"},
        {BATCH({"ids", FLOATS(1, 2, 3)}, mask), "ids: expected i64[n], got f32[3]"},
        {BATCH(ids), "no field named mask"},
        {NULL, "no field named ids"},
        {BATCH(ids, mask, ids), "two fields named ids"},
        {BATCH(ids, {NULL, mask.tensor}), "field 1 of the batch has no name"},
        {&(pli_batch){.size = sizeof(pli_batch), .field_count = 2}, "NULL"},
        {&(pli_batch){.size = sizeof(pli_batch), .padding = 2}, "2 of 0 positions"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_refused(pli_train_step(t.cache, t.state, t.objective, cases[i].batch, NULL),
                       cases[i].message);
    assert_refused(
        pli_train_step(t.cache, t.state, t.objective, BATCH(ids, mask), &(pli_step_result){0}),
        "pli_step_result");
    assert_refused(pli_train_step(t.cache, t.state, NULL, BATCH(ids, mask), NULL),
                   "objective is NULL");
    assert_refused(pli_apply_gradients(NULL, t.state, NULL), "cache is NULL");
    assert_int_equal(fingerprint(t.state), before);
    trainer_free(&t);
}

/* With equal scores, each token's result is the mean of its row's values so far. */
static pli_value *probe_loss(pli_step *step, void *context) {
    (void)context;
    pli_graph *g = pli_step_graph(step);
    pli_value *offsets = pli_step_field(step, "offsets", "i64[bounds]");
    pli_value *one = pli_int(g, 1), *values = pli_step_parameter(step, "values");
    pli_value *v = pli_reshape(values, PLI_VALUES(pli_dim(values, 0), one, one));
    pli_value *zeros = pli_full(pli_int(g, 0), PLI_F32, PLI_VALUES(pli_dim(v, 0), one, one));
    pli_attention_options options = {
        .size = sizeof options, .causal = true, .query_offsets = offsets};
    pli_value *means = pli_attention(zeros, zeros, v, &options);
    pli_step_statistic(step, "means", means);
    return pli_sum(means, PLI_ALL_AXES);
}

TEST(packed_rows_do_not_see_each_other_forward_or_backward) {
    trainer t = new_trainer(PLI_SGD, 0, probe_loss);
    assert_ok(add_as(t.state, "values", FLOATS(0, 1, 2, 3, 4), PLI_TRAINED, 0));
    pli_step_result result =
        train(&t, BATCH({"offsets", VECTOR(PLI_I64, ((int64_t[]){0, 3, 5}), 3)}));
    const double means[] = {0, 0.5, 1, 3, 3.5},
                 gradients[] = {11 / 6.0, 5 / 6.0, 1 / 3.0, 1.5, 0.5};
    for (int i = 0; i < COUNT_OF(means); i++) {
        assert_near(((float *)result.statistics[0].tensor.data)[i], means[i], 1e-6);
        assert_near(gradient(t.state, "values", i), gradients[i], 1e-6);
    }
    trainer_free(&t);
}

static const char *const mistakes[] = {
    "the loss is NULL",
    "the loss must be a scalar",
    "the loss must be a real number",
    "no parameter named v",
    "w cannot be updated",
    "seen: the update must be",
    "the count of targets must be a scalar",
    "inputs or outputs of its own",
    "the input x already exists",
};

static pli_value *mistaken_loss(pli_step *step, void *context) {
    pli_value *loss = product_loss(step, NULL), *x = pli_step_field(step, "x", "f32[n]");
    switch (*(int *)context) {
    case 0: return NULL;
    case 1: return x;
    case 2: return pli_dim(x, 0);
    case 3: pli_step_parameter(step, "v"); break;
    case 4: pli_step_update(step, "w", x); break;
    case 5: pli_step_update(step, "seen", loss); break;
    case 6: pli_step_set_targets(step, x); break;
    case 7: pli_output(pli_step_graph(step), "x", x); break;
    default: pli_step_field(step, "x", "f32[m]");
    }
    return loss;
}

TEST(mistakes_in_a_loss_function_are_named) {
    trainer t = root_trainer(PLI_BACKEND_INTERPRETER);
    for (int i = 0; i < COUNT_OF(mistakes); i++) {
        pli_objective *objective = pli_objective_new(mistaken_loss, &i);
        assert_refused(pli_train_step(t.cache, t.state, objective, BATCH({"x", FLOATS(1)}), NULL),
                       mistakes[i]);
        pli_objective_free(objective);
    }
    assert_int_equal(cache_info(t.cache).programs, 0);
    pli_train_state *empty = pli_train_state_new(NULL);
    assert_refused(pli_apply_gradients(t.cache, empty, NULL), "no trained parameters");
    pli_train_state_free(empty);
    trainer_free(&t);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(micro_batches_are_weighted_by_their_targets),
        cmocka_unit_test(the_fused_step_equals_its_halves),
        cmocka_unit_test(a_step_that_is_not_finite_or_has_no_targets_is_not_applied),
        cmocka_unit_test(statistics_come_back_and_evaluation_changes_nothing),
        cmocka_unit_test(keys_follow_the_seed_the_step_and_the_micro_batch),
        cmocka_unit_test(neither_the_bucket_nor_the_pad_id_matters),
        cmocka_unit_test(a_refused_batch_leaves_the_step_in_progress_as_it_was),
        cmocka_unit_test(packed_rows_do_not_see_each_other_forward_or_backward),
        cmocka_unit_test(mistakes_in_a_loss_function_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
