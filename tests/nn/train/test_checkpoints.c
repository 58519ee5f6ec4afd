/* Saving and resuming. */
#include "nn/fixtures.h"

#include "base/file.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RECORDS = 7, MICRO_BATCHES = 3, POSITIONS = 3 * RECORDS, WARM_UP = 4 };

static const char *new_path(void) {
    return testing_write(testing_folder(), "state.safetensors", "", 0);
}

static pli_value *noisy_loss(pli_step *step, void *context) {
    (void)context;
    pli_graph *g = pli_step_graph(step);
    pli_value *x = pli_step_field(step, "x", "f32[n,2]"), *mean = pli_step_parameter(step, "mean");
    pli_step_update(step, "mean", pli_mul(pli_add(mean, pli_mean(x, 0)), pli_float(g, 0.5)));
    pli_value *h = pli_dropout(pli_sub(x, mean), pli_float(g, 0.3), pli_step_batch_key(step));
    h = pli_add(pli_mul(h, pli_step_parameter(step, "w")), pli_step_parameter(step, "bias"));
    h = pli_sub(h, pli_step_parameter(step, "base"));
    pli_step_set_targets(step, pli_dim(x, 0));
    return pli_sum(pli_mul(h, h), PLI_ALL_AXES);
}

typedef struct {
    const char *name;
    pli_tensor initial;
    pli_parameter_role role;
    int group;
} model_tensor;

/* `change` replaces the tensor of its name, or is added if there is none. With no dtype it removes
 * that tensor. */
static pli_train_state *changed_model(pli_optimizer optimizer, int64_t seed, model_tensor change) {
    const model_tensor tensors[] = {{"w", FLOATS(1, 2), PLI_TRAINED, 0},
                                    {"bias", FLOATS(0.5F), PLI_TRAINED, 1},
                                    {"base", FLOATS(3, 4), PLI_FROZEN, 0},
                                    {"mean", FLOATS(0, 0), PLI_MODEL_STATE, 0}};
    pli_train_state_options options = {sizeof options, optimizer, .seed = seed};
    pli_train_state *state = pli_train_state_new(&options);
    for (int i = 0; i < COUNT_OF(tensors); i++)
        if (!change.name || strcmp(change.name, tensors[i].name) != 0)
            assert_ok(add_as(state, tensors[i].name, tensors[i].initial, tensors[i].role,
                             tensors[i].group));
    if (change.initial.dtype)
        assert_ok(add_as(state, change.name, change.initial, change.role, change.group));
    return state;
}

static trainer noisy_trainer(int64_t seed) {
    return (trainer){changed_model(PLI_ADAMW, seed, (model_tensor){0}),
                     new_cache(PLI_BACKEND_INTERPRETER, PLI_CACHE_SYMBOLIC, 0),
                     pli_objective_new(noisy_loss, NULL)};
}

/* Epochs in different orders, with warm-up. Steps and epochs end at different positions. */
static void train_between(trainer *t, int64_t position, int64_t end) {
    if (position == 0) { /* a resumed state has these from its checkpoint */
        assert_ok(pli_train_state_set(t->state, 1, PLI_WEIGHT_DECAY, 0.25));
        set_all(t->state, PLI_CLIP_NORM, 1);
    }
    for (; position < end; position++) {
        int64_t record = position * (position / RECORDS + 2) % RECORDS,
                step = state_info(t->state).steps;
        float x[2 * RECORDS];
        for (int i = 0; i < COUNT_OF(x); i++) x[i] = (float)((i + 3 * record) % 5) / 4;
        if (step < WARM_UP) set_all(t->state, PLI_LEARNING_RATE, 0.03125 * (double)(step + 1));
        const pli_batch *batch = BATCH({"x", {x, PLI_F32, 2, (int64_t[]){record + 1, 2}, NULL}});
        ((position + 1) % MICRO_BATCHES ? compute : train)(t, batch);
    }
}

static int64_t saved_position(const char *path) {
    int64_t position = -1;
    size_t length;
    char *note = pli_checkpoint_note(path, &length);
    assert_made(note);
    assert_int_equal(length, sizeof position);
    memcpy(&position, note, sizeof position);
    pli_text_free(note);
    return position;
}

static int wait_for(pid_t child) {
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

TEST(resuming_in_another_process_gives_the_bits_of_the_unbroken_run) {
    const char *path = new_path();
    trainer unbroken = noisy_trainer(5);
    train_between(&unbroken, 0, POSITIONS);
    for (int64_t stop = 0; stop < POSITIONS; stop++) {
        pid_t child = fork();
        if (child == 0) {
            trainer first = noisy_trainer(5);
            train_between(&first, 0, stop);
            _exit(pli_train_state_save(first.state, path, &stop, sizeof stop));
        }
        assert_int_equal(wait_for(child), 0);
        trainer second = noisy_trainer(99);
        train_between(&second, 0, 4); /* none of this may show */
        assert_ok(pli_train_state_load(second.state, path));
        train_between(&second, saved_position(path), POSITIONS);
        assert_int_equal(fingerprint(second.state), fingerprint(unbroken.state));
        assert_near(weight(second.state, "w", 1), weight(unbroken.state, "w", 1), 0);
        trainer_free(&second);
    }
    trainer_free(&unbroken);
}

/* Written in the middle of a step by the first release, and never to be written again. */
TEST(a_version_1_checkpoint_resumes) {
    const char *path = TEST_DATA "/checkpoints/version1.safetensors";
    trainer unbroken = noisy_trainer(5), resumed = noisy_trainer(99);
    train_between(&unbroken, 0, POSITIONS);
    assert_ok(pli_train_state_load(resumed.state, path));
    assert_int_equal(saved_position(path), 14);
    assert_int_equal(state_info(resumed.state).micro_batches, 2);
    train_between(&resumed, 14, POSITIONS);
    for (int i = 0; i < 2; i++)
        assert_near(weight(resumed.state, "w", i), weight(unbroken.state, "w", i), 1e-5);
    assert_near(weight(resumed.state, "bias", 0), weight(unbroken.state, "bias", 0), 1e-5);
    trainer_free(&unbroken);
    trainer_free(&resumed);
}

static pli_value *tied_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *embedding = pli_step_parameter(step, "w"),
              *head = pli_state(pli_step_graph(step), "w", "f32[1]");
    pli_step_statistic(step, "embedding", embedding);
    pli_step_statistic(step, "head", head);
    return pli_sum(pli_mul(embedding, head), 0);
}

TEST(tied_weights_stay_tied) {
    const char *path = new_path();
    trainer t = new_trainer(PLI_SGD, 0.1, tied_loss), resumed = new_trainer(PLI_SGD, 0, tied_loss);
    assert_ok(pli_store_set(pli_train_state_store(t.state), "w", &FLOATS(3), PLI_NO_DTYPE));
    train(&t, NULL);
    assert_near(gradient(t.state, "w", 0), 6, 0);
    assert_ok(pli_train_state_save(t.state, path, NULL, 0));
    assert_ok(pli_train_state_load(resumed.state, path));
    for (int step = 0; step < 2; step++) {
        pli_step_result result = train(&resumed, NULL);
        for (int i = 0; i < 2; i++)
            assert_near(*(float *)result.statistics[i].tensor.data, step ? 1.92 : 2.4, 1e-6);
    }
    trainer_free(&t);
    trainer_free(&resumed);
}

static void assert_load_fails(pli_train_state *state, const char *path, pli_status status,
                              const char *message) {
    uint64_t before = fingerprint(state);
    assert_int_equal(pli_train_state_load(state, path), status);
    assert_error_has(path, message);
    assert_int_equal(fingerprint(state), before);
    pli_train_state_free(state);
}

TEST(the_checkpoint_of_another_model_is_refused) {
    const char *path = TEST_DATA "/checkpoints/version1.safetensors";
    const struct {
        model_tensor change;
        const char *message;
    } cases[] = {
        {{"w", FLOATS(1, 2, 3), PLI_TRAINED, 0}, "w is f32[2] in the checkpoint, but f32[3]"},
        {{"w", VECTOR(PLI_F64, ((double[]){1, 2}), 2), PLI_TRAINED, 0}, "but f64[2]"},
        {{"w", FLOATS(1, 2), PLI_FROZEN, 0},
         "w is trained in group 0 in the checkpoint, but frozen"},
        {{"bias", FLOATS(1), PLI_TRAINED, 0}, "bias is trained in group 1"},
        {{"base", FLOATS(3, 5), PLI_FROZEN, 0}, "base is a frozen f32[2] with hash"},
        {{"base", FLOATS(3), PLI_FROZEN, 0}, "but a frozen f32[1]"},
        {{.name = "mean"}, "mean is in the checkpoint, but not in the train state"},
        {{"more", FLOATS(1), PLI_TRAINED, 0},
         "more is in the train state, but not in the checkpoint"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_load_fails(changed_model(PLI_ADAMW, 0, cases[i].change), path, PLI_ERROR_ARGUMENT,
                          cases[i].message);
    assert_load_fails(changed_model(PLI_SGD, 0, (model_tensor){0}), path, PLI_ERROR_ARGUMENT,
                      "for AdamW, and the train state for plain SGD");
}

TEST(files_that_are_no_whole_checkpoint_are_refused) {
    const char *folder = testing_folder(), *path = new_path(), *name = "pliant/version";
    const model_tensor same = {0};
    int64_t version = 2;
    assert_ok(
        pli_tensor_file_write(path, 1, &name, &(pli_tensor){.data = &version, .dtype = PLI_I64}));
    assert_load_fails(changed_model(PLI_ADAMW, 0, same), path, PLI_ERROR_UNSUPPORTED, "version 2");
    name = "w";
    assert_ok(pli_tensor_file_write(path, 1, &name, &FLOATS(1, 2)));
    assert_load_fails(changed_model(PLI_ADAMW, 0, same), path, PLI_ERROR_FORMAT,
                      "pliant/version is missing");
    assert_null(pli_checkpoint_note(path, NULL));
    unlink(path);
    assert_load_fails(changed_model(PLI_ADAMW, 0, same), path, PLI_ERROR_IO, "No such file");

    text_buffer file = {0};
    assert_ok(file_read(TEST_DATA "/checkpoints/version1.safetensors", &file));
    path = testing_write(folder, "cut", file.bytes, file.length - 1);
    assert_load_fails(changed_model(PLI_ADAMW, 0, same), path, PLI_ERROR_FORMAT, "");
    file.bytes[file.length - 3] ^= 1;
    path = testing_write(folder, "flipped", file.bytes, file.length);
    assert_load_fails(changed_model(PLI_ADAMW, 0, same), path, PLI_ERROR_FORMAT, "checksum");
    text_free(&file);
}

enum { LARGE = 1 << 18 };

static pli_train_state *large_model(pli_parameter_role role) {
    static const float zeros[LARGE];
    pli_train_state *state = new_state(PLI_SGD, 0);
    assert_ok(add_as(state, "large", VECTOR(PLI_F32, zeros, LARGE), role, 0));
    return state;
}

static rlim_t file_bytes(const char *path) {
    text_buffer file = {0};
    assert_ok(file_read(path, &file));
    rlim_t bytes = file.length;
    text_free(&file);
    return bytes;
}

TEST(frozen_tensors_are_not_copied_and_notes_are_kept_exactly) {
    const char *path = new_path(), bytes[] = "some\0bytes\xff and more";
    pli_train_state *state = large_model(PLI_FROZEN);
    for (size_t length = 0, got; length < sizeof bytes; length++) {
        assert_ok(pli_train_state_save(state, path, bytes, length));
        char *note = pli_checkpoint_note(path, &got);
        assert_int_equal(got, length);
        assert_true(note && memcmp(note, bytes, length) == 0 && note[length] == 0);
        pli_text_free(note);
    }
    assert_true(file_bytes(path) < 2000);
    assert_ok(pli_store_set(pli_train_state_store(state), "large", &FLOATS(1), PLI_NO_DTYPE));
    assert_refused(pli_train_state_save(state, path, NULL, 0), "large was added as f32[262144]");
    pli_train_state_free(state);
}

static void die(int signal_number) {
    (void)signal_number;
    raise(SIGKILL);
}

/* A limit on the size of files kills the saving process at a chosen byte. */
TEST(a_kill_during_a_save_leaves_a_whole_checkpoint) {
    enum { CUTS = 8 };
    const char *path = new_path();
    pli_train_state *state = large_model(PLI_TRAINED);
    int64_t position = 1;
    assert_ok(pli_train_state_save(state, path, &position, sizeof position));
    rlim_t whole = file_bytes(path);
    for (rlim_t cut = 0; cut <= CUTS + 1; cut++) {
        rlim_t limit = cut <= CUTS ? (whole - 1) * cut / CUTS : whole;
        pid_t child = fork();
        if (child == 0) {
            position = 2;
            signal(SIGXFSZ, die);
            set_all(state, PLI_LEARNING_RATE, 0.5);
            setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit, limit});
            _exit(pli_train_state_save(state, path, &position, sizeof position));
        }
        bool killed = WIFSIGNALED(wait_for(child));
        double rate;
        assert_int_equal(killed, limit < whole);
        assert_ok(pli_train_state_load(state, path));
        assert_ok(pli_train_state_get(state, 0, PLI_LEARNING_RATE, &rate));
        assert_near(rate, killed ? 0 : 0.5, 0);
        assert_int_equal(saved_position(path), killed ? 1 : 2);
    }
    pli_train_state_free(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(resuming_in_another_process_gives_the_bits_of_the_unbroken_run),
        cmocka_unit_test(a_version_1_checkpoint_resumes),
        cmocka_unit_test(tied_weights_stay_tied),
        cmocka_unit_test(the_checkpoint_of_another_model_is_refused),
        cmocka_unit_test(files_that_are_no_whole_checkpoint_are_refused),
        cmocka_unit_test(frozen_tensors_are_not_copied_and_notes_are_kept_exactly),
        cmocka_unit_test(a_kill_during_a_save_leaves_a_whole_checkpoint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
