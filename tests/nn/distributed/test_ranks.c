/* Train states on several ranks, which here are threads, compared with a single rank. */
#include "nn/fixtures.h"
#include "support/thread_ranks.h"

#include <stdio.h>

enum { WIDTH = 5, ROWS = 7, STEPS = 4, MOST_BATCHES = 3, NONE = -1 };

/* ---- A model whose tensors do not divide among the ranks, and its data ---- */

static const char *const trained[] = {"table", "bias", "gain"};

static pli_value *lookup_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *ids = pli_step_field(step, "ids", "i64[n]");
    pli_value *rows = pli_gather(pli_step_parameter(step, "table"), 0, ids);
    pli_value *y = pli_tanh(pli_add(pli_mul(rows, pli_step_parameter(step, "fixed")),
                                    pli_step_parameter(step, "bias")));
    pli_step_set_targets(step, pli_dim(ids, 0));
    pli_step_update(step, "latest", pli_sum(ids, 0));
    pli_step_statistic(step, "key", pli_step_batch_key(step));
    return pli_sum(pli_mul(pli_mul(y, y), pli_step_parameter(step, "gain")), PLI_ALL_AXES);
}

typedef struct {
    pli_optimizer optimizer;
    bool sharded;
    pli_backend backend;
    pli_cache_mode mode;
} setting;

static trainer new_model(pli_communicator *ranks, setting how) {
    pli_train_state_options options = {.size = sizeof options,
                                       .optimizer = how.optimizer,
                                       .communicator = ranks,
                                       .shard_optimizer = how.sharded};
    trainer t = {pli_train_state_new(&options), new_cache(how.backend, how.mode, 0),
                 pli_objective_new(lookup_loss, NULL)};
    float table[ROWS * WIDTH];
    for (int i = 0; i < ROWS * WIDTH; i++) table[i] = sinf((float)i);
    pli_tensor matrix = {table, PLI_F32, 2, (int64_t[]){ROWS, WIDTH}, NULL};
    assert_ok(add_as(t.state, "table", matrix, PLI_TRAINED, 0));
    assert_ok(add_as(t.state, "fixed", FLOATS(1, 2, 1, 2, 1), PLI_FROZEN, 0));
    assert_ok(add_as(t.state, "bias", VECTOR(PLI_F32, table, WIDTH), PLI_TRAINED, 1));
    assert_ok(add_as(t.state, "gain", VECTOR(PLI_F64, &(double){2}, 1), PLI_TRAINED, 1));
    assert_ok(add_as(t.state, "latest", (pli_tensor){.data = &(int64_t){0}, .dtype = PLI_I64},
                     PLI_MODEL_STATE, 0));
    set_all(t.state, PLI_LEARNING_RATE, 0.1);
    assert_ok(pli_train_state_set(t.state, 0, PLI_WEIGHT_DECAY, 0.1));
    return t;
}

static const setting plain = {.backend = PLI_BACKEND_INTERPRETER};
static const setting sharded = {.sharded = true, .backend = PLI_BACKEND_INTERPRETER};

static const int64_t ids[] = {3, 1, 4, 1, 5, 0, 2, 6, 5, 3, 5, 2, 0, 6, 1, 4};

#define IDS(first, count) BATCH({"ids", VECTOR(PLI_I64, ids + (first), count)})

/* The sizes of each rank's batches in each step: uneven, empty, and none at all. */
static const int shares[STEPS][3][MOST_BATCHES] = {
    {{2, 1, 3}, {4, 1, NONE}, {1, NONE}},
    {{0, NONE}, {5, NONE}, {2, 2, NONE}},
    {{3, NONE}, {NONE}, {0, NONE}},
    {{NONE}, {1, 0, NONE}, {NONE}},
};

static int size_of_share(int step, int rank) {
    int size = 0;
    for (int i = 0; i < MOST_BATCHES && shares[step][rank][i] != NONE; i++)
        size += shares[step][rank][i];
    return size;
}

static int start_of_share(int step, int rank) {
    return rank ? start_of_share(step, rank - 1) + size_of_share(step, rank - 1) : step;
}

static pli_step_result take_share(trainer *t, int step, int rank) {
    const int *sizes = shares[step][rank];
    if (sizes[0] == NONE) return apply(t);
    int first = start_of_share(step, rank), i = 0;
    for (; i + 1 < MOST_BATCHES && sizes[i + 1] != NONE; first += sizes[i++])
        compute(t, IDS(first, sizes[i]));
    return train(t, IDS(first, sizes[i]));
}

static pli_step_result take_whole(trainer *t, int step, int ranks) {
    return train(t, IDS(step, start_of_share(step, ranks) - step));
}

static void assert_same_weights(const trainer *t, const trainer *alone) {
    for (int i = 0; i < COUNT_OF(trained); i++) {
        double error = 0, norm = 0;
        for (int64_t j = 0; j < state_parameter(t->state, trained[i])->elements; j++) {
            double wanted = weight(alone->state, trained[i], j);
            error = hypot(error, weight(t->state, trained[i], j) - wanted);
            norm = hypot(norm, wanted);
        }
        assert_near(error, 0, 1e-5 * norm);
    }
}

/* Every rank has the bits of rank 0. */
static void assert_replicas_equal(pli_communicator *ranks, const trainer *t) {
    pli_store *store = pli_train_state_store(t->state);
    uint64_t own = 0;
    for (int i = 0; i < pli_store_count(store); i++)
        own = hash_stored(own, store, pli_store_name(store, i));
    uint64_t first = own;
    assert_ok(pli_communicator_broadcast(ranks, 0, &first, sizeof first));
    assert_int_equal(own, first);
}

/* ---- Steps ---- */

static void follow_one_process(pli_communicator *ranks, void *how) {
    setting chosen = *(setting *)how;
    trainer t = new_model(ranks, chosen);
    chosen.backend = PLI_BACKEND_INTERPRETER;
    trainer alone = new_model(NULL, chosen);
    for (int step = 0; step < STEPS; step++) {
        pli_step_result got = take_share(&t, step, pli_communicator_rank(ranks));
        pli_step_result wanted = take_whole(&alone, step, pli_communicator_ranks(ranks));
        assert_int_equal(got.outcome, PLI_STEP_APPLIED);
        assert_true(got.targets == wanted.targets);
        assert_near(got.loss, wanted.loss, 1e-5 * wanted.loss);
        assert_near(got.gradient_norm, wanted.gradient_norm, 1e-5 * wanted.gradient_norm);
        assert_same_weights(&t, &alone);
        assert_replicas_equal(ranks, &t);
        if (!chosen.sharded)
            assert_near(gradient(t.state, "bias", 4), gradient(alone.state, "bias", 4), 1e-5);
    }
    assert_true(weight(t.state, "latest", 0) == (double)ids[3]); /* only rank 1 had targets */
    if (chosen.mode == PLI_CACHE_SYMBOLIC) assert_int_equal(cache_info(t.cache).misses, 2);
    assert_int_equal(apply(&t).outcome, PLI_STEP_NO_TARGETS);
    assert_same_weights(&t, &alone);
    trainer_free(&t);
    trainer_free(&alone);
}

TEST(ranks_give_the_weights_of_one_process) {
    for (int ranks = 2; ranks <= 3; ranks++)
        for (int optimizer = PLI_ADAMW; optimizer <= PLI_SGD_MOMENTUM; optimizer++)
            for (int shards = 0; shards < 2; shards++)
                thread_ranks_run(ranks, follow_one_process,
                                 &(setting){optimizer, shards, PLI_BACKEND_INTERPRETER,
                                            ranks == 2 ? PLI_CACHE_SYMBOLIC : PLI_CACHE_PER_SHAPE});
    thread_ranks_run(2, follow_one_process, &(setting){.sharded = true});
}

static void count_bytes_and_keys(pli_communicator *ranks, void *context) {
    (void)context;
    trainer t = new_model(ranks, sharded), whole = new_model(ranks, plain);
    double bytes = (double)state_info(t.state).optimizer_bytes;
    int64_t all = state_info(whole.state).optimizer_bytes;
    assert_int_equal(pli_store_bytes(whole.state->private_store) -
                         pli_store_bytes(t.state->private_store),
                     all - (int64_t)bytes);
    assert_near(bytes, (double)all / 2, 16); /* each tensor has an odd element */
    assert_ok(pli_communicator_sum(ranks, 1, &bytes));
    assert_true(bytes == (double)all);

    int64_t key = *(int64_t *)train(&t, IDS(0, 1)).statistics->tensor.data, first = key;
    assert_ok(pli_communicator_broadcast(ranks, 0, &first, sizeof first));
    assert_int_equal(key == first, pli_communicator_rank(ranks) == 0);
    pli_tensor copy;
    assert_int_equal(pli_train_state_gradient(t.state, "bias", &copy), PLI_ERROR_UNSUPPORTED);
    trainer_free(&t);
    trainer_free(&whole);
}

TEST(sharding_halves_the_moments_and_ranks_have_their_own_keys) {
    thread_ranks_run(2, count_bytes_and_keys, NULL);
}

/* ---- Overlap ---- */

enum { LAYERS = 4, SIDE = 768 };

static pli_value *deep_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *x = pli_step_field(step, "x", "f32[n,768]");
    for (char name[] = "0"; *name < '0' + LAYERS; ++*name)
        x = pli_tanh(pli_linear(x, pli_step_parameter(step, name), NULL));
    return pli_sum(x, PLI_ALL_AXES);
}

static _Thread_local int64_t sent_at_last_matmul;

static void note_matmul(void *context, const pli_kernel_profile *launch) {
    (void)context;
    if (strcmp(launch->kind, "matmul") == 0) sent_at_last_matmul = thread_ranks_bytes_sent();
}

static void train_deep(pli_communicator *ranks, void *context) {
    pli_train_state_options options = {
        .size = sizeof options, .optimizer = PLI_SGD, .communicator = ranks};
    trainer t = {pli_train_state_new(&options),
                 new_cache(PLI_BACKEND_NATIVE, PLI_CACHE_SYMBOLIC, 0),
                 pli_objective_new(deep_loss, NULL)};
    pli_tensor filled = {&(float){1.0F / SIDE}, PLI_F32, 2, (int64_t[]){SIDE, SIDE},
                         (int64_t[]){0, 0}};
    for (char name[] = "0"; *name < '0' + LAYERS; ++*name)
        assert_ok(add_as(t.state, name, filled, PLI_TRAINED, 0));
    filled.data = &(float){1};
    filled.shape = (int64_t[]){3, SIDE};
    train(&t, BATCH({"x", filled}));
    int64_t layer_bytes = sizeof(float) * SIDE * SIDE;
    assert_true(sent_at_last_matmul >= layer_bytes / 2);
    assert_in_range(thread_ranks_bytes_sent(), LAYERS * layer_bytes, LAYERS * layer_bytes + 1024);
    for (char name[] = "0"; *name < '0' + LAYERS; ++*name) {
        double first = gradient(t.state, name, 0);
        assert_true(first > 0 && gradient(t.state, name, SIDE * SIDE - 1) == first);
    }
    assert_replicas_equal(ranks, &t);
    trainer_free(&t);
    (void)context;
}

TEST(gradients_travel_while_the_backward_pass_runs) {
    pli_set_profile_callback(note_matmul, NULL);
    thread_ranks_run(2, train_deep, NULL);
    pli_set_profile_callback(NULL, NULL);
}

/* A loop can refuse a call, so all of it comes before the ranks' vote. */
static pli_value *looping_loss(pli_step *step, void *context) {
    (void)context;
    pli_graph *g = pli_step_graph(step);
    pli_value *x = pli_step_field(step, "x", "f32[n]"), *w = pli_step_parameter(step, "w");
    pli_variable *power =
        pli_variable_new(pli_full(pli_int(g, 1), PLI_F32, PLI_VALUES(pli_int(g, 1))));
    pli_loop_begin(pli_dim(x, 0), NULL);
    pli_write(power, pli_mul(pli_read(power), w));
    pli_loop_end(g);
    return pli_sum(pli_read(power), 0);
}

static void train_loop(pli_communicator *ranks, void *context) {
    (void)context;
    pli_train_state_options options = {
        .size = sizeof options, .optimizer = PLI_SGD, .communicator = ranks};
    pli_train_state *state = pli_train_state_new(&options);
    pli_step_cache *cache = new_cache(PLI_BACKEND_INTERPRETER, PLI_CACHE_SYMBOLIC, 0);
    pli_objective *objective = pli_objective_new(looping_loss, NULL);
    assert_ok(add_as(state, "w", FLOATS(2), PLI_TRAINED, 0));
    pli_tensor x = pli_communicator_rank(ranks) ? FLOATS(0, 0, 0) : FLOATS(0, 0);
    assert_ok(pli_train_step(cache, state, objective, BATCH({"x", x}), NULL));
    assert_true(gradient(state, "w", 0) == (2 * 2 + 3 * 2 * 2) / 2.0);
    pli_train_state_free(state);
    pli_step_cache_free(cache);
    pli_objective_free(objective);
}

TEST(ranks_may_loop_for_different_lengths) { thread_ranks_run(2, train_loop, NULL); }

/* ---- Refusals ---- */

static pli_status try_step(trainer *t, const pli_batch *batch) {
    return pli_train_step(t->cache, t->state, t->objective, batch, NULL);
}

static void refuse_steps(pli_communicator *ranks, void *how) {
    bool odd = pli_communicator_rank(ranks) == 1;
    trainer t = new_model(ranks, *(const setting *)how);
    train(&t, IDS(0, 2));
    compute(&t, IDS(2, 3));
    uint64_t before = fingerprint(t.state);
    const pli_batch *good = IDS(5, 2), *bad = BATCH({"ids", VECTOR(PLI_I64, &(int64_t){99}, 1)});

    assert_refused(try_step(&t, odd ? bad : good), "rank 1: ", "99");
    assert_refused(try_step(&t, odd ? BATCH({"x", FLOATS(1)}) : good), "rank 1: ", "ids");
    assert_refused(try_step(&t, bad), "99");
    assert_null(strstr(pli_last_error(), "rank"));
    assert_refused(odd ? pli_communicator_agree(ranks, pli_fail(PLI_ERROR_ARGUMENT, "no data"))
                       : try_step(&t, good),
                   "rank 1: no data");
    assert_refused(odd ? pli_communicator_sum(ranks, 0, NULL) : try_step(&t, good),
                   "rank 0 is ending a step while rank 1 is summing");
    set_all(t.state, PLI_LEARNING_RATE, odd ? 0.2 : 0.1);
    assert_refused(try_step(&t, good), "ranks 0 and 1 differ in their hyperparameters");
    set_all(t.state, PLI_LEARNING_RATE, 0.1);
    assert_int_equal(pli_train_state_save(t.state, "unused", NULL, 0), PLI_ERROR_UNSUPPORTED);

    assert_int_equal(fingerprint(t.state), before);
    assert_true(train(&t, good).targets == 15);
    trainer_free(&t);
}

TEST(a_refusal_on_one_rank_changes_nothing_on_any) {
    thread_ranks_run(3, refuse_steps, (void *)&plain);
    thread_ranks_run(3, refuse_steps, (void *)&sharded);
}

static void start_apart(pli_communicator *ranks, void *context) {
    (void)context;
    bool odd = pli_communicator_rank(ranks) == 1;
    trainer t = new_model(ranks, odd ? sharded : plain);
    assert_refused(try_step(&t, IDS(0, 1)), "differ in their optimizer, or in sharding it");
    trainer_free(&t);

    t = new_model(ranks, plain);
    pli_tensor other = FLOATS(1, 2, 1, 2, odd ? 3 : 1);
    assert_ok(pli_store_set(pli_train_state_store(t.state), "fixed", &other, 0));
    assert_refused(try_step(&t, IDS(0, 1)), "differ in their parameters' values");
    assert_ok(add_as(t.state, odd ? "a" : "b", FLOATS(1), PLI_TRAINED, 0));
    assert_refused(try_step(&t, IDS(0, 1)), "differ in their parameters' names");
    trainer_free(&t);
}

TEST(ranks_that_start_with_different_states_are_refused) { thread_ranks_run(2, start_apart, NULL); }

static void overflow_on_one(pli_communicator *ranks, void *context) {
    (void)context;
    pli_train_state_options options = {
        .size = sizeof options, .communicator = ranks, .shard_optimizer = true};
    trainer t = {pli_train_state_new(&options),
                 new_cache(PLI_BACKEND_INTERPRETER, PLI_CACHE_SYMBOLIC, 0),
                 pli_objective_new(product_loss, NULL)};
    assert_ok(add_as(t.state, "w", FLOATS(1), PLI_TRAINED, 0));
    pli_tensor x = FLOATS(pli_communicator_rank(ranks) ? INFINITY : 1);
    assert_int_equal(train(&t, BATCH({"x", x})).outcome, PLI_STEP_NOT_FINITE);
    assert_true(weight(t.state, "w", 0) == 1);
    assert_int_equal(train(&t, BATCH({"x", FLOATS(1)})).outcome, PLI_STEP_APPLIED);
    assert_true(weight(t.state, "w", 0) < 1);
    trainer_free(&t);
}

TEST(one_infinite_loss_skips_the_step_on_all) { thread_ranks_run(2, overflow_on_one, NULL); }

static void leave_early(pli_communicator *ranks, void *context) {
    (void)context;
    trainer t = new_model(ranks, plain);
    for (int step = 0; step < 2; step++) train(&t, IDS(step, 2));
    uint64_t before = fingerprint(t.state);
    for (int attempt = 0; attempt < 2 && pli_communicator_rank(ranks) != 1; attempt++) {
        assert_int_equal(try_step(&t, IDS(2, 2)), PLI_ERROR_IO);
        assert_error_has("rank 1 has left");
        assert_int_equal(fingerprint(t.state), before);
    }
    trainer_free(&t);
}

static void lose_touch(pli_communicator *ranks, void *sends) {
    trainer t = new_model(ranks, plain);
    double before = weight(t.state, "bias", 1);
    if (pli_communicator_rank(ranks) == 1) thread_ranks_break_after(*(int *)sends);
    pli_status status = PLI_OK;
    for (int step = 0; step < 2 && status == PLI_OK; step++) status = try_step(&t, IDS(0, 2));
    assert_int_equal(status, PLI_ERROR_IO);
    assert_error_has("lost touch", "the cable is cut");
    assert_true(pli_communicator_is_broken(ranks));
    assert_int_equal(state_info(t.state).steps == 0, weight(t.state, "bias", 1) == before);
    trainer_free(&t);
}

TEST(a_rank_that_leaves_is_an_error_and_not_a_hang) {
    thread_ranks_run(3, leave_early, NULL);
    for (int sends = 0; sends < 9; sends++) thread_ranks_run(2, lose_touch, &sends);
}

/* ---- Checkpoints ---- */

static char path[512];

typedef struct {
    setting how;
    int step; /* the one to take; earlier ones are in the checkpoint */
} leg;

static void run_leg(pli_communicator *ranks, void *context) {
    const leg *own = context;
    int rank = pli_communicator_rank(ranks), count = pli_communicator_ranks(ranks);
    trainer t = new_model(ranks, own->how), alone = new_model(NULL, plain);
    if (own->step) assert_ok(pli_train_state_load(t.state, path));
    train(&t, IDS(own->step + rank * 6 / count, 6 / count));
    for (int step = 0; step <= own->step; step++) train(&alone, IDS(step, 6));
    assert_same_weights(&t, &alone);

    uint64_t before = fingerprint(t.state);
    assert_int_equal(pli_train_state_save(t.state, "/absent/file", NULL, 0), PLI_ERROR_IO);
    assert_error_has("/absent/file");
    if (own->step) {
        assert_int_equal(pli_train_state_load(t.state, rank == count - 1 ? "/absent/file" : path),
                         PLI_ERROR_IO);
        assert_int_equal(fingerprint(t.state), before);
    }
    assert_ok(pli_train_state_save(t.state, path, "note", 4));
    trainer_free(&t);
    trainer_free(&alone);
}

TEST(a_checkpoint_resumes_on_any_number_of_ranks) {
    static const int counts[] = {2, 3, 1, 2, 3, 1};
    snprintf(path, sizeof path, "%s/state.safetensors", testing_folder());
    for (int step = 0; step < COUNT_OF(counts); step++)
        thread_ranks_run(counts[step], run_leg, &(leg){step == 3 ? plain : sharded, step});
}

static void finish_saved_step(pli_communicator *ranks, void *context) {
    (void)context;
    trainer t = new_model(ranks, sharded), alone = new_model(NULL, plain);
    assert_ok(pli_train_state_load(t.state, path));
    assert_true(train(&t, IDS(3 + pli_communicator_rank(ranks), 1)).targets == 5);
    train(&alone, IDS(0, 5));
    assert_same_weights(&t, &alone);
    trainer_free(&t);
    trainer_free(&alone);
}

TEST(a_step_saved_half_way_counts_once) {
    snprintf(path, sizeof path, "%s/state.safetensors", testing_folder());
    trainer t = new_model(NULL, plain);
    compute(&t, IDS(0, 3));
    assert_ok(pli_train_state_save(t.state, path, NULL, 0));
    trainer_free(&t);
    thread_ranks_run(2, finish_saved_step, NULL);
}

/* The failure falls on whichever rank makes that allocation. */
static void run_short_of_memory(pli_communicator *ranks, void *spare) {
    trainer t = new_model(ranks, sharded);
    assert_ok(pli_step_cache_warm_up(t.cache, t.state, t.objective, IDS(0, 2), PLI_PROGRAM_TRAIN));
    uint64_t before = fingerprint(t.state);
    bool first = pli_communicator_rank(ranks) == 0;
    assert_ok(pli_communicator_agree(ranks, PLI_OK));
    if (first) mem_fail_after(*(int64_t *)spare);
    assert_ok(pli_communicator_agree(ranks, PLI_OK));
    pli_status stepped = try_step(&t, IDS(0, 2)), status = stepped;
    if (status == PLI_OK) status = pli_train_state_save(t.state, path, NULL, 0);
    if (status == PLI_OK) status = pli_train_state_load(t.state, path);
    if (first) *(int64_t *)spare = mem_fail_after(-1);
    assert_ok(pli_communicator_agree(ranks, PLI_OK));

    double failures = status != PLI_OK;
    assert_ok(pli_communicator_sum(ranks, 1, &failures));
    assert_true(failures == 0 || (failures == 2 && status == PLI_ERROR_MEMORY));
    if (stepped != PLI_OK) assert_int_equal(fingerprint(t.state), before);
    train(&t, IDS(0, 2));
    assert_replicas_equal(ranks, &t);
    trainer_free(&t);
}

TEST(any_allocation_may_fail_on_one_rank) {
    snprintf(path, sizeof path, "%s/state.safetensors", testing_folder());
    int64_t allowed = 0;
    for (int64_t left = -1; left < 0; allowed++) {
        left = allowed;
        thread_ranks_run(2, run_short_of_memory, &left);
    }
    assert_true(allowed > 20);
}

/* Each set of ranks in turn has no memory for its communicator. */
static void join_short_of_memory(pli_communicator *ranks, void *context) {
    (void)context;
    int rank = pli_communicator_rank(ranks);
    for (int failing = 0; failing < 1 << pli_communicator_ranks(ranks); failing++) {
        bool fails = failing >> rank & 1;
        thread_ranks_fail_after(fails ? 0 : 1);
        pli_communicator *another = thread_ranks_connect();
        assert_int_equal(thread_ranks_fail_after(-1), fails ? -1 : 0); /* it allocates only once */
        assert_int_equal(another == NULL, failing != 0);
        if (failing) assert_int_equal(pli_last_status(), PLI_ERROR_MEMORY);
        if (failing == 4 && !fails) assert_error_has("rank 2: out of memory");
        pli_communicator_free(another);
        assert_ok(pli_communicator_agree(ranks, PLI_OK));
    }
}

TEST(ranks_with_no_memory_to_join_fail_all) { thread_ranks_run(4, join_short_of_memory, NULL); }

TEST(a_process_alone_needs_no_transport) {
    pli_communicator *alone = pli_communicator_world();
    assert_made(alone);
    double value = 3;
    assert_int_equal(pli_communicator_ranks(alone), 1);
    assert_ok(pli_communicator_sum(alone, 1, &value));
    assert_true(value == 3);
    assert_refused(pli_communicator_broadcast(alone, 1, &value, 1), "rank 1 is outside 0 to 0");
    pli_communicator_free(alone);
    assert_null(pli_communicator_new(&(pli_transport){sizeof(pli_transport), .ranks = 2}));
    assert_error_has("needs send, receive and progress");
    assert_null(pli_communicator_new(NULL));
}

int main(void) {
    thread_ranks_take_allocator();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_give_the_weights_of_one_process),
        cmocka_unit_test(sharding_halves_the_moments_and_ranks_have_their_own_keys),
        cmocka_unit_test(gradients_travel_while_the_backward_pass_runs),
        cmocka_unit_test(ranks_may_loop_for_different_lengths),
        cmocka_unit_test(a_refusal_on_one_rank_changes_nothing_on_any),
        cmocka_unit_test(ranks_that_start_with_different_states_are_refused),
        cmocka_unit_test(one_infinite_loss_skips_the_step_on_all),
        cmocka_unit_test(a_rank_that_leaves_is_an_error_and_not_a_hang),
        cmocka_unit_test(a_checkpoint_resumes_on_any_number_of_ranks),
        cmocka_unit_test(a_step_saved_half_way_counts_once),
        cmocka_unit_test(any_allocation_may_fail_on_one_rank),
        cmocka_unit_test(ranks_with_no_memory_to_join_fail_all),
        cmocka_unit_test(a_process_alone_needs_no_transport),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
