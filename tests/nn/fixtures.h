/* Small states, objectives and batches that the training tests share. */
#ifndef PLIANT_TESTS_NN_FIXTURES_H
#define PLIANT_TESTS_NN_FIXTURES_H

#include "pliant_nn.h"

#include "base/memory.h"
#include "base/tensor.h"
#include "nn/train/train_state.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

#define assert_near(got, expected, tolerance) near_at(got, expected, tolerance, __FILE__, __LINE__)
#define assert_refused(call, ...)                   \
    do {                                            \
        assert_int_equal(call, PLI_ERROR_ARGUMENT); \
        assert_error_has(__VA_ARGS__);              \
    } while (0)

#define VECTOR(dtype, data, length) \
    ((pli_tensor){(void *)(data), dtype, 1, (int64_t[]){length}, NULL})
#define FLOATS(...) \
    VECTOR(PLI_F32, ((float[]){__VA_ARGS__}), sizeof((float[]){__VA_ARGS__}) / sizeof(float))
#define BATCH(...) (&(pli_batch){sizeof(pli_batch), PLI_FIELDS(__VA_ARGS__), NULL, 0, 0})
#define NEW_RESULT \
    { .size = sizeof(pli_step_result) }

static inline void near_at(double got, double expected, double tolerance, const char *file,
                           int line) {
    if (!(fabs(got - expected) <= tolerance))
        fail_msg("%s:%d: %.17g is not within %g of %.17g", file, line, got, tolerance, expected);
}

static inline pli_step_cache *new_cache(pli_backend backend, pli_cache_mode mode, int capacity) {
    pli_compile_options compile = {.size = sizeof compile, .backend = backend};
    pli_step_cache_options options = {sizeof options, mode, capacity, 0, &compile};
    pli_step_cache *cache = pli_step_cache_new(&options);
    assert_made(cache);
    return cache;
}

static inline pli_step_cache_info cache_info(const pli_step_cache *cache) {
    pli_step_cache_info info = {.size = sizeof info};
    assert_ok(pli_step_cache_get_info(cache, &info));
    return info;
}

static inline pli_train_state_info state_info(const pli_train_state *state) {
    pli_train_state_info info = {.size = sizeof info};
    assert_ok(pli_train_state_get_info(state, &info));
    return info;
}

static inline void set_all(pli_train_state *state, pli_hyperparameter which, double value) {
    assert_ok(pli_train_state_set(state, PLI_ALL_GROUPS, which, value));
}

/* With no clipping. */
static inline pli_train_state *new_state(pli_optimizer optimizer, double rate) {
    pli_train_state_options options = {.size = sizeof options, .optimizer = optimizer};
    pli_train_state *state = pli_train_state_new(&options);
    assert_made(state);
    set_all(state, PLI_LEARNING_RATE, rate);
    return state;
}

static inline pli_status add_as(pli_train_state *state, const char *name, pli_tensor initial,
                                pli_parameter_role role, int group) {
    pli_parameter_options options = {sizeof options, role, group};
    return pli_train_state_add(state, name, &initial, &options);
}

/* Frees the copy. */
static inline double take_element(pli_tensor *copy, int64_t index) {
    scalar value = scalar_load(copy->data, copy->dtype, index);
    double real = scalar_cast(value, copy->dtype, PLI_F64).real;
    pli_tensor_free(copy);
    return real;
}

static inline double weight(const pli_train_state *state, const char *name, int64_t index) {
    pli_tensor copy;
    assert_ok(pli_store_get(pli_train_state_store(state), name, &copy));
    return take_element(&copy, index);
}

static inline double gradient(const pli_train_state *state, const char *name, int64_t index) {
    pli_tensor copy;
    assert_ok(pli_train_state_gradient(state, name, &copy));
    return take_element(&copy, index);
}

/* Each element of x is a target, whose loss is w * x. */
static inline pli_value *product_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *x = pli_step_field(step, "x", "f32[n]");
    pli_step_set_targets(step, pli_dim(x, 0));
    return pli_sum(pli_mul(x, pli_step_parameter(step, "w")), PLI_ALL_AXES);
}

/* A state, a cache and an objective. */
typedef struct {
    pli_train_state *state;
    pli_step_cache *cache;
    pli_objective *objective;
} trainer;

/* It trains one number, w = 1. */
static inline trainer new_trainer(pli_optimizer optimizer, double rate, pli_loss_function *loss) {
    trainer t = {new_state(optimizer, rate),
                 new_cache(PLI_BACKEND_INTERPRETER, PLI_CACHE_SYMBOLIC, 0),
                 pli_objective_new(loss, NULL)};
    assert_ok(add_as(t.state, "w", FLOATS(1), PLI_TRAINED, 0));
    return t;
}

static inline void use_cache(trainer *t, pli_backend backend, pli_cache_mode mode, int capacity) {
    pli_step_cache_free(t->cache);
    t->cache = new_cache(backend, mode, capacity);
}

static inline void trainer_free(trainer *t) {
    assert_int_equal(cache_info(t->cache).state_copies, 0);
    pli_train_state_free(t->state);
    pli_objective_free(t->objective);
    pli_step_cache_free(t->cache);
}

static inline pli_step_result train(trainer *t, const pli_batch *batch) {
    pli_step_result result = NEW_RESULT;
    assert_ok(pli_train_step(t->cache, t->state, t->objective, batch, &result));
    return result;
}

static inline pli_step_result compute(trainer *t, const pli_batch *batch) {
    pli_step_result result = NEW_RESULT;
    assert_ok(pli_compute_gradients(t->cache, t->state, t->objective, batch, &result));
    return result;
}

static inline pli_step_result evaluate(trainer *t, const pli_batch *batch) {
    pli_step_result result = NEW_RESULT;
    assert_ok(pli_evaluate_loss(t->cache, t->state, t->objective, batch, &result));
    return result;
}

static inline pli_step_result apply(trainer *t) {
    pli_step_result result = NEW_RESULT;
    assert_ok(pli_apply_gradients(t->cache, t->state, &result));
    return result;
}

static inline uint64_t hash_stored(uint64_t hash, pli_store *store, const char *name) {
    if (!name) return hash;
    pli_tensor copy;
    assert_ok(pli_store_get(store, name, &copy));
    hash = XXH3_64bits_withSeed(copy.data,
                                (size_t)pli_tensor_count(&copy) * pli_dtype_size(copy.dtype), hash);
    pli_tensor_free(&copy);
    return hash;
}

/* A hash of everything in a state. */
static inline uint64_t fingerprint(const pli_train_state *state) {
    size_t used = (size_t)state->group_count * sizeof state->hyperparameters[0];
    uint64_t hash = XXH3_64bits_withSeed(state->hyperparameters, used, state->structure.low64);
    for (int i = 0; i < COUNTER_COUNT; i++)
        hash = hash_stored(hash, state->private_store, counter_defs[i].name);
    for (int i = 0; i < state->parameters.count; i++) {
        const parameter *item = &state->parameters.items[i];
        hash = hash_stored(hash, state->store, item->name);
        hash = hash_stored(hash, state->private_store, item->gradient);
        for (int m = 0; m < MAX_MOMENTS; m++)
            hash = hash_stored(hash, state->private_store, item->moments[m]);
    }
    return hash;
}

#endif
