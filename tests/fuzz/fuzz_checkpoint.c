/* Checkpoints: a refused one changes nothing, and an accepted one can train and be saved. The input
 * edits the stored checkpoint. */
#include "fuzz/fuzzing.h"
#include "nn/fixtures.h"

static pli_train_state *stored_model(void) {
    pli_train_state *state = new_state(PLI_ADAMW, 0.1);
    REQUIRE(add_as(state, "w", FLOATS(1, 2), PLI_TRAINED, 0) == PLI_OK);
    REQUIRE(add_as(state, "bias", FLOATS(0.5F), PLI_TRAINED, 1) == PLI_OK);
    REQUIRE(add_as(state, "base", FLOATS(3, 4), PLI_FROZEN, 0) == PLI_OK);
    REQUIRE(add_as(state, "mean", FLOATS(0, 0), PLI_MODEL_STATE, 0) == PLI_OK);
    return state;
}

static pli_value *loss(pli_step *step, void *context) {
    (void)context;
    pli_value *noise = pli_cast(pli_step_batch_key(step), PLI_F32);
    return pli_sum(pli_mul(noise, pli_step_parameter(step, "w")), 0);
}

static void use(pli_train_state *state, const char *path) {
    static pli_step_cache *cache;
    static pli_objective *objective;
    if (!cache) {
        cache = new_cache(PLI_BACKEND_INTERPRETER, PLI_CACHE_SYMBOLIC, 0);
        objective = pli_objective_new(loss, NULL);
    }
    for (int group = 0; group < 2; group++)
        for (pli_hyperparameter which = 0; which <= PLI_EPSILON; which++) {
            double value;
            REQUIRE(pli_train_state_get(state, group, which, &value) == PLI_OK);
            REQUIRE(pli_train_state_set(state, group, which, value) == PLI_OK);
        }
    REQUIRE(pli_compute_gradients(cache, state, objective, NULL, NULL) == PLI_OK);
    REQUIRE(pli_train_step(cache, state, objective, NULL, NULL) == PLI_OK);
    pli_train_state_info info = state_info(state);
    REQUIRE(info.steps > 0 && info.updates >= 0 && info.updates <= info.steps);
    REQUIRE(pli_train_state_save(state, path, NULL, 0) == PLI_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    const char *path = checksummed_scratch_file(&(checksummed_format){"", "pliant/version", 1},
                                                TEST_DATA "/checkpoints/version1.safetensors",
                                                (span){(const char *)bytes, length});
    if (!path) return 0;
    size_t note_length;
    char *note = pli_checkpoint_note(path, &note_length);
    if (made(note)) REQUIRE(note[note_length] == '\0');
    pli_text_free(note);
    pli_train_state *state = stored_model();
    uint64_t before = fingerprint(state);
    if (accepted(pli_train_state_load(state, path)))
        use(state, path);
    else
        REQUIRE(length > 0 && fingerprint(state) == before);
    pli_train_state_free(state);
    return 0;
}
