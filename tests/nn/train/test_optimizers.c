/* The update rules against the same arithmetic on the host, and what a state holds. */
#include "nn/fixtures.h"

enum { ELEMENTS = 37, GROUPS = 2, STEPS = 12 };

static const char *const names[GROUPS] = {"a", "b"};

/* The gradient of each element is 2 w x. */
static pli_value *square_loss(pli_step *step, void *type) {
    pli_value *x = pli_step_field(step, "x", type);
    pli_value *a = pli_step_parameter(step, "a"), *b = pli_step_parameter(step, "b");
    return pli_sum(pli_mul(x, pli_add(pli_mul(a, a), pli_mul(b, b))), PLI_ALL_AXES);
}

typedef struct {
    double w, m, v;
} host_element;

static double hyper(const pli_train_state *state, int group, pli_hyperparameter which) {
    double value;
    assert_ok(pli_train_state_get(state, group, which, &value));
    return value;
}

static void host_update(host_element *e, double g, pli_optimizer optimizer,
                        const pli_train_state *state, int group, int t) {
    double rate = hyper(state, group, PLI_LEARNING_RATE),
           decay = hyper(state, group, PLI_WEIGHT_DECAY);
    if (optimizer != PLI_ADAMW) {
        double momentum = optimizer == PLI_SGD ? 0 : hyper(state, group, PLI_MOMENTUM);
        e->m = momentum * e->m + g + decay * e->w;
        e->w -= rate * e->m;
        return;
    }
    double beta1 = hyper(state, group, PLI_BETA1), beta2 = hyper(state, group, PLI_BETA2);
    e->m = beta1 * e->m + (1 - beta1) * g;
    e->v = beta2 * e->v + (1 - beta2) * g * g;
    e->w -= rate * decay * e->w +
            rate * e->m / (1 - pow(beta1, t)) /
                (sqrt(e->v / (1 - pow(beta2, t))) + hyper(state, group, PLI_EPSILON));
}

static void follow_host(pli_optimizer optimizer, pli_backend backend, pli_dtype dtype) {
    double tolerance = dtype == PLI_F64 ? 1e-12 : 1e-5, x[ELEMENTS];
    trainer t = {new_state(optimizer, 0.05), new_cache(backend, PLI_CACHE_SYMBOLIC, 0),
                 pli_objective_new(square_loss, dtype == PLI_F64 ? "f64[37]" : "f32[37]")};
    host_element host[GROUPS][ELEMENTS];
    double stored[ELEMENTS]; /* room for either dtype */
    for (int group = 0; group < GROUPS; group++) {
        for (int i = 0; i < ELEMENTS; i++) {
            host[group][i] = (host_element){.w = (i - 11 * group - 3) / 16.0};
            scalar_store(stored, dtype, i, (scalar){.real = host[group][i].w});
        }
        assert_ok(
            add_as(t.state, names[group], VECTOR(dtype, stored, ELEMENTS), PLI_TRAINED, 3 * group));
    }
    assert_ok(pli_train_state_set(t.state, 3, PLI_WEIGHT_DECAY, 0.25));
    if (optimizer == PLI_ADAMW) {
        assert_ok(pli_train_state_set(t.state, 3, PLI_BETA1, 0));
        assert_ok(pli_train_state_set(t.state, 0, PLI_BETA2, 0.95));
        assert_ok(pli_train_state_set(t.state, 0, PLI_EPSILON, 1e-3));
    }
    for (int step = 1; step <= STEPS; step++) {
        double limit = (double[]){0, 1, 1000}[step % 3], squares = 0;
        set_all(t.state, PLI_CLIP_NORM, limit);
        assert_ok(pli_train_state_set(t.state, 3, PLI_LEARNING_RATE, 0.1 / step));
        for (int i = 0; i < ELEMENTS; i++) {
            x[i] = (i * step % 7 + 1) / 8.0;
            scalar_store(stored, dtype, i, (scalar){.real = x[i]});
            for (int group = 0; group < GROUPS; group++)
                squares += pow(2 * host[group][i].w * x[i], 2);
        }
        double factor = limit ? fmin(1, limit / (sqrt(squares) + 1e-6)) : 1;
        for (int group = 0; group < GROUPS; group++)
            for (int i = 0; i < ELEMENTS; i++)
                host_update(&host[group][i], factor * 2 * host[group][i].w * x[i], optimizer,
                            t.state, 3 * group, step);
        pli_step_result result = train(&t, BATCH({"x", VECTOR(dtype, stored, ELEMENTS)}));
        assert_near(result.gradient_norm, sqrt(squares), 10 * tolerance);
        for (int group = 0; group < GROUPS; group++)
            for (int i = 0; i < ELEMENTS; i++)
                assert_near(weight(t.state, names[group], i), host[group][i].w, tolerance);
    }
    assert_int_equal(cache_info(t.cache).misses, 1);
    trainer_free(&t);
}

TEST(optimizers_follow_their_definitions) {
    for (pli_optimizer optimizer = PLI_ADAMW; optimizer <= PLI_SGD_MOMENTUM; optimizer++) {
        follow_host(optimizer, PLI_BACKEND_INTERPRETER, PLI_F64);
        follow_host(optimizer, PLI_BACKEND_NATIVE, PLI_F32);
    }
}

TEST(a_rate_costs_no_compile_in_any_bucket) {
    trainer t = new_trainer(PLI_SGD, 0, product_loss);
    use_cache(&t, PLI_BACKEND_INTERPRETER, PLI_CACHE_PER_SHAPE, 0);
    const double rates[] = {0.5, 0.25, 0.125, 0}, expected[] = {0.5, 0.25, 0.125, 0.125};
    int64_t compiles = pli_compile_count();
    for (int i = 0; i < 4; i++) {
        set_all(t.state, PLI_LEARNING_RATE, rates[i]);
        train(&t, BATCH({"x", i % 2 ? FLOATS(1, 1, 1, 1) : FLOATS(1, 1)}));
        assert_near(weight(t.state, "w", 0), expected[i], 0);
    }
    assert_int_equal(pli_compile_count() - compiles, 2);
    trainer_free(&t);
}

TEST(a_bf16_weight_is_trained_as_its_f32_master) {
    const uint16_t one = 0x3f80;
    trainer t = new_trainer(PLI_ADAMW, 1e-4, product_loss);
    pli_train_state_free(t.state);
    t.state = new_state(PLI_ADAMW, 1e-4);
    assert_ok(add_as(t.state, "w", VECTOR(PLI_BF16, &one, 1), PLI_TRAINED, 0));
    assert_ok(add_as(t.state, "frozen", VECTOR(PLI_BF16, &one, 1), PLI_FROZEN, 0));
    for (int i = 0; i < 100; i++) train(&t, BATCH({"x", FLOATS(1)}));
    assert_near(weight(t.state, "w", 0), 0.99, 1e-5);
    pli_train_state_info info = state_info(t.state);
    assert_int_equal(info.parameter_bytes, 4 + 2);
    assert_int_equal(pli_store_bytes(pli_train_state_store(t.state)), 4 + 2);
    assert_int_equal(info.gradient_bytes, 4);
    assert_int_equal(info.optimizer_bytes, 8);
    assert_int_equal(info.bytes, 18);
    assert_int_equal(info.trained_elements, 1);
    trainer_free(&t);
}

enum { SIDE = 64 };

/* As model code that was written for inference has it. */
static pli_value *project(pli_graph *g, pli_value *x) {
    return pli_linear(pli_linear(x, pli_state(g, "w", "f32[64,64]"), NULL),
                      pli_state(g, "base", "bf16[64,64]"), NULL);
}

static pli_value *projection_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *y = project(pli_step_graph(step), pli_step_field(step, "x", "f32[n,64]"));
    return pli_sum(pli_mul(y, y), PLI_ALL_AXES);
}

TEST(weights_train_in_place_and_serve_between_steps) {
    static float values[SIDE * SIDE];
    for (int i = 0; i < SIDE * SIDE; i++) values[i] = sinf((float)i * (float)i) / 8;
    pli_tensor matrix = {values, PLI_F32, 2, (int64_t[]){SIDE, SIDE}, NULL};
    pli_tensor x = {values, PLI_F32, 2, (int64_t[]){3, SIDE}, NULL}, y;
    pli_store *store = pli_store_new();
    assert_ok(pli_store_set(store, "w", &matrix, PLI_BF16));
    assert_ok(pli_store_set(store, "base", &matrix, PLI_BF16));
    trainer t = {pli_train_state_new(
                     &(pli_train_state_options){sizeof(pli_train_state_options), .store = store}),
                 new_cache(PLI_BACKEND_NATIVE, PLI_CACHE_SYMBOLIC, 0),
                 pli_objective_new(projection_loss, NULL)};
    assert_ok(pli_train_state_add(t.state, "w", NULL, NULL));
    assert_ok(pli_train_state_add(
        t.state, "base", NULL,
        &(pli_parameter_options){sizeof(pli_parameter_options), .role = PLI_FROZEN}));
    set_all(t.state, PLI_LEARNING_RATE, 1e-3);

    pli_graph *g = pli_graph_new();
    pli_output(g, "y", project(g, pli_input(g, "x", "f32[n,64]")));
    pli_program *serve = pli_compile(g, NULL);
    pli_runner *runner = pli_runner_new(NULL);
    assert_ok(pli_runner_attach(runner, store));
    int64_t compiles = pli_compile_count(), bytes = pli_store_bytes(store);
    double previous = INFINITY, base = weight(t.state, "base", 5);
    for (int step = 0; step < 4; step++) {
        assert_ok(pli_run(runner, serve, 1, &x, 1, &y));
        double served = 0;
        for (int i = 0; i < 3 * SIDE; i++) served += pow(((float *)y.data)[i], 2);
        pli_tensor_free(&y);
        assert_near(train(&t, BATCH({"x", x})).loss, served, 1e-5 * served);
        assert_true(served < previous);
        previous = served;
    }
    assert_int_equal(pli_compile_count() - compiles, 1);
    assert_near(weight(t.state, "base", 5), base, 0);
    trainer_free(&t);
    assert_int_equal(pli_store_bytes(store), bytes);
    pli_runner_free(runner);
    pli_program_free(serve);
    pli_graph_free(g);
    pli_store_free(store);
}

TEST(bad_parameters_and_hyperparameters_are_refused) {
    trainer t = new_trainer(PLI_SGD, 0.1, product_loss);
    uint64_t before = fingerprint(t.state);
    int64_t id = 7;
    pli_tensor copy;
    assert_refused(add_as(t.state, "w", FLOATS(2), PLI_TRAINED, 0),
                   "w is in the train state already");
    assert_refused(add_as(t.state, "", FLOATS(2), PLI_TRAINED, 0), "needs a name");
    assert_refused(add_as(t.state, "pliant/seed", FLOATS(2), PLI_FROZEN, 0), "reserved");
    assert_refused(add_as(t.state, "v", FLOATS(2), 3, 0), "3 is not a role");
    assert_refused(add_as(t.state, "v", FLOATS(2), PLI_TRAINED, 256), "group 256");
    assert_refused(add_as(t.state, "v", VECTOR(PLI_I64, &id, 1), PLI_TRAINED, 0),
                   "i64[1] cannot be trained");
    assert_refused(add_as(t.state, "v", VECTOR(PLI_F32, NULL, 1), PLI_TRAINED, 0), "v", "NULL");
    assert_refused(pli_train_state_add(t.state, "v", NULL, NULL), "no tensor named v");
    assert_refused(pli_train_state_add(NULL, "v", NULL, NULL), "NULL");
    assert_refused(pli_train_state_set(t.state, 0, PLI_LEARNING_RATE, -1), "learning_rate", "-1");
    assert_refused(pli_train_state_set(t.state, 0, PLI_LEARNING_RATE, NAN), "nan");
    assert_refused(pli_train_state_set(t.state, -2, PLI_LEARNING_RATE, 1), "group -2");
    assert_refused(pli_train_state_set(t.state, 0, PLI_MOMENTUM, 0.5), "plain SGD has no momentum");
    assert_refused(pli_train_state_set(t.state, 0, PLI_CLIP_NORM, 1), "PLI_ALL_GROUPS");
    assert_refused(pli_train_state_set(t.state, 0, 99, 1), "99 is not a hyperparameter");
    assert_refused(pli_train_state_gradient(t.state, "v", &copy), "no parameter named v");
    assert_int_equal(fingerprint(t.state), before);
    assert_int_equal(pli_store_count(pli_train_state_store(t.state)), 1);

    train(&t, BATCH({"x", FLOATS(1)}));
    assert_refused(add_as(t.state, "v", FLOATS(2), PLI_TRAINED, 0), "training has begun");
    assert_ok(add_as(t.state, "v", FLOATS(2), PLI_FROZEN, 0));
    assert_refused(pli_train_state_gradient(t.state, "v", &copy), "v is not trained");
    assert_null(pli_train_state_new(
        &(pli_train_state_options){sizeof(pli_train_state_options), .optimizer = 9}));
    assert_error_has("9 is not an optimizer");
    trainer_free(&t);
}

static void outliers_are_the_trained_values_beyond_a_limit(void **unused) {
    (void)unused;
    pli_train_state *state = new_state(PLI_ADAMW, 0.05);
    assert_ok(add_as(state, "w", FLOATS(1, -2, 3, NAN, -INFINITY), PLI_TRAINED, 0));
    assert_ok(add_as(state, "frozen", FLOATS(NAN), PLI_FROZEN, 0));
    int64_t count;
    assert_ok(pli_train_state_count_outliers(state, 2, &count));
    assert_int_equal(count, 3);
    assert_ok(pli_train_state_count_outliers(state, INFINITY, &count));
    assert_int_equal(count, 2);
    assert_refused(pli_train_state_count_outliers(state, NAN, &count), "limit must be 0 or more");
    pli_train_state_free(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(optimizers_follow_their_definitions),
        cmocka_unit_test(a_rate_costs_no_compile_in_any_bucket),
        cmocka_unit_test(a_bf16_weight_is_trained_as_its_f32_master),
        cmocka_unit_test(weights_train_in_place_and_serve_between_steps),
        cmocka_unit_test(bad_parameters_and_hyperparameters_are_refused),
        cmocka_unit_test(outliers_are_the_trained_values_beyond_a_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
