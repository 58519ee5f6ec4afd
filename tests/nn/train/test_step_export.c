/* An exported training step, run with the runtime's calls alone, against pli_train_step. */
#include "nn/fixtures.h"

#include <stdio.h>

enum { OUTPUTS = 7, LOSS = 2 }; /* one statistic, then the step's results */

static pli_value *noisy_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *x = pli_step_field(step, "x", "f32[n]"),
              *rate = pli_float(pli_step_graph(step), 0.25);
    pli_value *kept = pli_dropout(x, rate, pli_step_batch_key(step));
    pli_value *y =
        pli_add(pli_mul(kept, pli_step_parameter(step, "w")), pli_step_parameter(step, "b"));
    pli_step_set_targets(step, pli_dim(x, 0));
    pli_step_statistic(step, "kept", kept);
    pli_step_update(step, "seen", pli_add(pli_step_parameter(step, "seen"), pli_dim(x, 0)));
    return pli_sum(pli_mul(pli_mul(y, y), pli_step_parameter(step, "fixed")), PLI_ALL_AXES);
}

static pli_store *load_store(const char *path) {
    pli_tensor_file *file = pli_tensor_file_open(path);
    pli_store *store = pli_store_new();
    assert_made(file);
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        pli_tensor view;
        assert_ok(pli_tensor_file_get(file, pli_tensor_file_name(file, i), &view));
        assert_ok(pli_store_set(store, pli_tensor_file_name(file, i), &view, PLI_NO_DTYPE));
    }
    pli_tensor_file_free(file);
    return store;
}

static void *stored(pli_store *store, const char *name) {
    pli_tensor view;
    assert_ok(pli_store_view(store, name, &view));
    return view.data;
}

TEST(an_exported_step_continues_training_bit_for_bit) {
    trainer t = new_trainer(PLI_ADAMW, 0.1, noisy_loss);
    use_cache(&t, PLI_BACKEND_NATIVE, PLI_CACHE_SYMBOLIC, 0);
    assert_ok(add_as(t.state, "b", FLOATS(0.5), PLI_TRAINED, 1));
    assert_ok(add_as(t.state, "fixed", FLOATS(2), PLI_FROZEN, 0));
    assert_ok(add_as(t.state, "seen", FLOATS(0), PLI_MODEL_STATE, 0));
    set_all(t.state, PLI_CLIP_NORM, 0.5);
    static const float values[] = {1, -2, 3, 0.5F, 4, -1, 2};
    train(&t, BATCH({"x", VECTOR(PLI_F32, values, 3)}));
    compute(&t, BATCH({"x", VECTOR(PLI_F32, values, 2)}));

    char path[512], state_path[512];
    snprintf(path, sizeof path, "%s/step.so", testing_folder());
    snprintf(state_path, sizeof state_path, "%s/state.safetensors", testing_folder());
    const pli_batch *shapes = BATCH({"x", VECTOR(PLI_F32, NULL, 1)});
    uint64_t before = fingerprint(t.state);
    assert_ok(pli_export_train_step(t.state, t.objective, shapes, path, state_path, NULL));
    assert_int_equal(fingerprint(t.state), before);

    pli_program *program = pli_program_load(path);
    pli_program_info info = {.size = sizeof info};
    assert_ok(pli_program_get_info(program, &info));
    assert_int_equal(info.state_copies, 0);
    pli_store *store = load_store(state_path);
    pli_runner *runner = pli_runner_new(NULL);
    assert_ok(pli_runner_attach(runner, store));
    static const int sizes[] = {7, 1, 4, 0, 5, 2};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        pli_tensor x = VECTOR(PLI_F32, values, sizes[i]), outputs[OUTPUTS];
        bool ends = i != 1;
        *(bool *)stored(store, "pliant/ends_step") = ends;
        *(double *)stored(store, "pliant/learning_rate/1") = 0.1 / (i + 1);
        assert_ok(pli_train_state_set(t.state, 1, PLI_LEARNING_RATE, 0.1 / (i + 1)));
        pli_step_result wanted = (ends ? train : compute)(&t, BATCH({"x", x}));
        assert_ok(pli_run(runner, program, 1, &x, OUTPUTS, outputs));
        assert_true(*(double *)outputs[LOSS].data == wanted.loss);
        for (int j = 0; j < OUTPUTS; j++) pli_tensor_free(&outputs[j]);
        for (const char *const *name = (const char *[]){"w", "b", "seen", NULL}; *name; name++)
            assert_true(*(float *)stored(store, *name) == weight(t.state, *name, 0));
    }
    assert_int_equal(*(int64_t *)stored(store, "pliant/updates"), 5);
    pli_runner_free(runner);
    pli_store_free(store);
    pli_program_free(program);

    assert_refused(pli_export_train_step(t.state, t.objective, shapes, path, path, NULL), "both");
    assert_refused(pli_export_train_step(t.state, t.objective, NULL, path, NULL, NULL),
                   "no field named x");
    assert_refused(pli_export_train_step(t.state, NULL, shapes, path, NULL, NULL), "NULL");
    trainer_free(&t);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_exported_step_continues_training_bit_for_bit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
