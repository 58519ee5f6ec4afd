/* Each allocation of each training call fails in turn: the call says so, and changes nothing. */
#include "nn/fixtures.h"

typedef struct {
    trainer t;
    const char *path;
} scene;

typedef pli_status action(scene *s);

/* Ends with the run in which nothing fails. */
static void fail_each_allocation(scene *s, action *act) {
    uint64_t before = fingerprint(s->t.state);
    int tensors = pli_store_count(pli_train_state_store(s->t.state));
    for (int64_t allowed = 0;; allowed++) {
        mem_fail_after(allowed);
        pli_status status = act(s);
        bool failed = mem_fail_after(-1) < 0;
        if (!failed) {
            assert_ok(status);
            assert_true(allowed > 0);
            return;
        }
        if (status != PLI_ERROR_MEMORY)
            fail_msg("allocation %d gave status %d: %s", (int)allowed, status, pli_last_error());
        assert_error_has("out of memory");
        assert_int_equal(fingerprint(s->t.state), before);
        assert_int_equal(pli_store_count(pli_train_state_store(s->t.state)), tensors);
    }
}

static pli_value *full_loss(pli_step *step, void *context) {
    pli_value *noise =
        pli_random_uniform(pli_step_batch_key(step), pli_int(pli_step_graph(step), 0), 0, NULL);
    pli_step_update(step, "noise", pli_add(pli_step_parameter(step, "noise"), noise));
    pli_step_statistic(step, "noise", noise);
    return product_loss(step, context);
}

static pli_status make_handles(scene *s) {
    (void)s;
    pli_train_state *state = pli_train_state_new(NULL);
    pli_step_cache *cache = pli_step_cache_new(NULL);
    pli_objective *objective = pli_objective_new(full_loss, NULL);
    pli_status status = state && cache && objective ? PLI_OK : pli_last_status();
    pli_objective_free(objective);
    pli_step_cache_free(cache);
    pli_train_state_free(state);
    return status;
}

static pli_status add_parameter(scene *s) {
    return add_as(s->t.state, "v", VECTOR(PLI_BF16, ((uint16_t[]){1, 2}), 2), PLI_TRAINED, 1);
}

static pli_status compute_gradients(scene *s) {
    return pli_compute_gradients(s->t.cache, s->t.state, s->t.objective, BATCH({"x", FLOATS(1, 2)}),
                                 NULL);
}

static pli_status evaluate_loss(scene *s) {
    return pli_evaluate_loss(s->t.cache, s->t.state, s->t.objective, BATCH({"x", FLOATS(1)}), NULL);
}

static pli_status apply_gradients(scene *s) {
    return pli_apply_gradients(s->t.cache, s->t.state, NULL);
}

static pli_status save(scene *s) { return pli_train_state_save(s->t.state, s->path, "note", 4); }

static pli_status load(scene *s) { return pli_train_state_load(s->t.state, s->path); }

static pli_status read_note(scene *s) {
    char *note = pli_checkpoint_note(s->path, NULL);
    pli_status status = note ? PLI_OK : pli_last_status();
    pli_text_free(note);
    return status;
}

static pli_status read_gradient(scene *s) {
    pli_tensor copy;
    pli_status status = pli_train_state_gradient(s->t.state, "w", &copy);
    pli_tensor_free(&copy);
    return status;
}

static pli_status pad(scene *s) {
    (void)s;
    pli_tensor padded = {0}, mask = {0};
    pli_status status = pli_pad_tensor(&FLOATS(1, 2), (int64_t[]){4}, 0, &padded, &mask);
    pli_tensor_free(&padded);
    pli_tensor_free(&mask);
    return status;
}

static pli_status choose_buckets(scene *s) {
    (void)s;
    static int64_t lengths[10000];
    for (int i = 0; i < COUNT_OF(lengths); i++) lengths[i] = i;
    return pli_choose_buckets(COUNT_OF(lengths), lengths, 2, (int64_t[2]){0}, &(int){0});
}

TEST(every_allocation_may_fail) {
    action *const actions[] = {make_handles,      add_parameter, compute_gradients,
                               compute_gradients, evaluate_loss, save,
                               apply_gradients,   load,          read_note,
                               read_gradient,     pad,           choose_buckets};
    for (pli_cache_mode mode = PLI_CACHE_SYMBOLIC; mode <= PLI_CACHE_PER_SHAPE; mode++) {
        scene s = {new_trainer(PLI_ADAMW, 0.1, full_loss),
                   testing_write(testing_folder(), "state", "", 0)};
        use_cache(&s.t, PLI_BACKEND_INTERPRETER, mode, 2);
        assert_ok(add_as(s.t.state, "noise", FLOATS(0), PLI_MODEL_STATE, 0));
        assert_ok(add_as(s.t.state, "base", FLOATS(1), PLI_FROZEN, 0));
        for (int i = 0; i < COUNT_OF(actions); i++) fail_each_allocation(&s, actions[i]);
        assert_int_equal(state_info(s.t.state).micro_batches, 2);
        trainer_free(&s.t);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
