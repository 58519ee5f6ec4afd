/* A tiny Llama decodes and trains on the CUDA device as on the CPU, each with one compile. */
#include "cuda/gpu.h"
#include "gpu/llama.h"
#include "gradients/harness.h"

enum { CPU, GPU, MOST_TOKENS = 64, STEPS = 20 };

static pli_compile_options options_for(int side) {
    return (pli_compile_options){.size = sizeof(pli_compile_options),
                                 .backend =
                                     side == GPU ? PLI_BACKEND_NATIVE : PLI_BACKEND_INTERPRETER};
}

static pli_tensor vector_of(int64_t *values, const int64_t *count) {
    return (pli_tensor){values, PLI_I64, 1, count, NULL};
}

/* ---- Decoding ---- */

static const llama decoder_shape = {40, 16, 2, 2, 1, 24, PLI_F32};

typedef struct {
    pli_store *store;
    pli_runner *runner;
    pli_program *program;
    pli_kv_cache *cache;
} decoder;

static decoder decoder_new(int side) {
    pli_compile_options options = options_for(side);
    decoder d = {
        pli_store_new(), runner_with(1), llama_compile_decoder(&decoder_shape, &options),
        pli_kv_cache_new(&(pli_kv_cache_options){.size = sizeof(pli_kv_cache_options), .rows = 1})};
    assert_made(d.program);
    assert_ok(llama_fill(&decoder_shape, d.store));
    assert_ok(pli_runner_attach(d.runner, d.store));
    return d;
}

static void decoder_free(decoder *d) {
    pli_kv_cache_free(d->cache);
    pli_program_free(d->program);
    pli_runner_free(d->runner);
    pli_store_free(d->store);
}

/* Gives each of the first rows its number of tokens, which count up from `first_id`. */
static pli_status append(decoder *d, int64_t first_id, int rows, const int64_t *tokens,
                         pli_tensor *results) {
    int64_t ids[MOST_TOKENS], offsets[4] = {0}, count = rows + 1;
    for (int row = 0; row < rows; row++) offsets[row + 1] = offsets[row] + tokens[row];
    for (int64_t i = 0; i < offsets[rows]; i++) ids[i] = first_id + i % 7;
    return pli_kv_cache_run(
        d->cache, &(pli_kv_call){.size = sizeof(pli_kv_call), .count = rows, .row_tokens = tokens},
        d->runner, d->program, 2,
        (pli_tensor[]){vector_of(ids, &offsets[rows]), vector_of(offsets, &count)}, 2, results);
}

/* Returns the first row's next token. */
static int64_t append_to_both(decoder *both, int64_t first_id, int rows, const int64_t *tokens) {
    pli_tensor results[2][2];
    for (int side = CPU; side <= GPU; side++)
        assert_ok(append(&both[side], first_id, rows, tokens, results[side]));
    assert_all_close((tensors){2, results[GPU], NULL}, (tensors){2, results[CPU], NULL}, 2e-5);
    int64_t next = (int64_t)get(&results[GPU][1], 0);
    for (int i = 0; i < 4; i++) pli_tensor_free(&results[i / 2][i % 2]);
    return next;
}

#define TOKENS(...) PLI_LIST_OF(int64_t, __VA_ARGS__)

TEST(a_decode_step_is_one_graph_at_every_length) {
    decoder both[] = {decoder_new(CPU), decoder_new(GPU)};
    int64_t compiles = pli_compile_count(), next = append_to_both(both, 3, TOKENS(58));
    for (int step = 0; step < 2; step++) next = append_to_both(both, next, TOKENS(1));
    stand_in_controls before = stand_in() ? *stand_in() : (stand_in_controls){0};
    for (int step = 0; step < 8; step++) next = append_to_both(both, next, TOKENS(1));
    append_to_both(both, 0, TOKENS(58));
    stand_in_controls between = stand_in() ? *stand_in() : before;
    for (int step = 0; step < 4; step++) next = append_to_both(both, next, TOKENS(1));
    if (stand_in()) { /* the cache has gained pages and moved, and its table has grown */
        assert_int_equal(stand_in()->kernel_launches, between.kernel_launches);
        assert_int_equal(stand_in()->graphs, between.graphs);
        assert_int_equal(stand_in()->graph_launches, between.graph_launches + 4);
        assert_in_range(between.graph_launches - before.graph_launches, 8, 9);
        assert_true(stand_in()->copied_bytes - between.copied_bytes < 4 * (32 << 10));
    }
    assert_int_equal(pli_compile_count(), compiles);
    for (int side = CPU; side <= GPU; side++) decoder_free(&both[side]);
}

TEST(rows_fork_survive_a_refusal_and_come_back_from_a_file) {
    decoder both[] = {decoder_new(CPU), decoder_new(GPU)};
    const char *path = testing_write(testing_folder(), "cache", "", 0);
    pli_tensor results[2];
    append_to_both(both, 5, TOKENS(35));
    for (int side = CPU; side <= GPU; side++) assert_ok(pli_kv_cache_fork(both[side].cache, 0, 1));
    append_to_both(both, 9, TOKENS(1, 6));
    assert_int_equal(append(&both[GPU], 38, TOKENS(2, 2), results), PLI_ERROR_ARGUMENT);
    assert_error_has("40 (entry 2) is outside [0, 40)", "nothing was written");
    append_to_both(both, 1, TOKENS(1, 1));
    assert_ok(pli_kv_cache_save(both[GPU].cache, path, both[GPU].store));
    assert_ok(pli_kv_cache_load(both[GPU].cache, path, both[GPU].store));
    append_to_both(both, 2, TOKENS(2, 1));
    for (int side = CPU; side <= GPU; side++) decoder_free(&both[side]);
}

/* ---- Training ---- */

static llama trainer_shape = {24, 16, 1, 2, 1, 24, PLI_F32};

/* Each row counts upwards, which a model can learn. */
static double train_step(pli_step_cache *cache, pli_train_state *state,
                         const pli_objective *objective, int step) {
    int64_t ids[MOST_TOKENS], targets[MOST_TOKENS], count = 3;
    int64_t offsets[] = {0, 2 + step % 3, 5 + step * 7 % 32};
    for (int64_t i = 0; i < offsets[2]; i++) {
        ids[i] = (step + i) % trainer_shape.vocabulary;
        targets[i] = i + 1 == offsets[1] ? -1 : (ids[i] + 1) % trainer_shape.vocabulary;
    }
    pli_batch batch = {.size = sizeof batch,
                       PLI_FIELDS({"ids", vector_of(ids, &offsets[2])},
                                  {"targets", vector_of(targets, &offsets[2])},
                                  {"offsets", vector_of(offsets, &count)})};
    pli_step_result result = {.size = sizeof result};
    assert_ok(pli_train_step(cache, state, objective, &batch, &result));
    assert_int_equal(result.outcome, PLI_STEP_APPLIED);
    return result.loss;
}

static void train(int side, double losses[STEPS]) {
    pli_compile_options options = options_for(side);
    pli_store *store = pli_store_new();
    assert_ok(llama_fill(&trainer_shape, store));
    pli_train_state *state = llama_train_state(store);
    assert_ok(pli_train_state_set(state, PLI_ALL_GROUPS, PLI_LEARNING_RATE, 1e-2));
    pli_objective *objective = pli_objective_new(llama_loss, &trainer_shape);
    pli_step_cache *cache = pli_step_cache_new(&(pli_step_cache_options){
        .size = sizeof(pli_step_cache_options), .threads = 1, .compile = &options});
    const char *path = testing_write(testing_folder(), "checkpoint", "", 0);
    int64_t compiles = pli_compile_count(), live = stand_in() ? stand_in()->live_bytes : 0;
    for (int step = 0; step < STEPS; step++) {
        losses[step] = train_step(cache, state, objective, step);
        if (step != STEPS / 2) continue;
        assert_ok(pli_train_state_save(state, path, NULL, 0));
        assert_ok(pli_train_state_load(state, path));
    }
    assert_int_equal(pli_compile_count(), compiles + 1);
    pli_step_cache_free(cache);
    pli_train_state_info info = {.size = sizeof info};
    assert_ok(pli_train_state_get_info(state, &info));
    if (side == GPU && stand_in()) /* one copy, which has gone back after the checkpoint */
        assert_int_equal(stand_in()->live_bytes - live, info.bytes);
    pli_objective_free(objective);
    pli_train_state_free(state);
    pli_store_free(store);
}

TEST(twenty_training_steps_follow_the_cpu) {
    double losses[2][STEPS];
    for (int side = CPU; side <= GPU; side++) train(side, losses[side]);
    assert_close(&(pli_tensor){losses[GPU], PLI_F64, 1, SIZES(STEPS), NULL}, losses[CPU], 1e-4,
                 "losses");
    assert_true(losses[GPU][STEPS - 1] < 0.8 * losses[GPU][0]);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_decode_step_is_one_graph_at_every_length),
        cmocka_unit_test(rows_fork_survive_a_refusal_and_come_back_from_a_file),
        cmocka_unit_test(twenty_training_steps_follow_the_cpu)};
    return RUN_ON_GPU(tests, argc, argv);
}
