/* KV caches and train states on the CUDA device: one copy of each, which files and refusals keep.
 */
#include "cuda/gpu.h"
#include "gradients/harness.h"
#include "pliant_nn.h"

enum { CPU, GPU, VOCABULARY = 40, WIDTH = 16, MOST_TOKENS = 64 };

static pli_tensor vector_of(int64_t *values, const int64_t *count) {
    return (pli_tensor){values, PLI_I64, 1, count, NULL};
}

static pli_store *store_with_table(void) {
    float table[VOCABULARY * WIDTH];
    for (int i = 0; i < VOCABULARY * WIDTH; i++) table[i] = sinf((float)i);
    pli_store *store = pli_store_new();
    assert_ok(pli_store_set(store, "table",
                            &(pli_tensor){table, PLI_F32, 3, SIZES(VOCABULARY, 2, WIDTH / 2), NULL},
                            PLI_F32));
    return store;
}

static pli_value *look_up(pli_value *ids) {
    return pli_gather(pli_state(pli_graph_of(ids), "table", "f32[40,2,8]"), 0, ids);
}

/* ---- One layer of attention over ragged rows ---- */

typedef struct {
    pli_store *store;
    pli_runner *runner;
    pli_program *program;
    pli_kv_cache *cache;
} decoder;

static decoder decoder_new(int side, pli_dtype dtype) {
    pli_graph *g = pli_graph_new();
    pli_symbol(g, "offsets", 1, INT64_MAX, 1);
    pli_value *ids = pli_input(g, "ids", "i64[tokens]"), *x = look_up(ids);
    pli_kv_advance_options rows = {sizeof rows, .offsets = pli_input(g, "offsets", "i64[offsets]")};
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED,
                            &(pli_kv_options){sizeof(pli_kv_options), .dtype = dtype});
    pli_kv_advance(kv, ids, 0, &rows);
    pli_output(g, "y", pli_kv_attention(kv, "layer", x, x, x, NULL));
    pli_compile_options options = {
        sizeof options, .backend = side == GPU ? PLI_BACKEND_NATIVE : PLI_BACKEND_INTERPRETER};
    decoder d = {
        store_with_table(), runner_with(1), pli_compile(g, &options),
        pli_kv_cache_new(&(pli_kv_cache_options){.size = sizeof(pli_kv_cache_options), .rows = 1})};
    pli_graph_free(g);
    assert_made(d.program);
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
                         pli_tensor *result) {
    int64_t ids[MOST_TOKENS], offsets[4] = {0}, count = rows + 1;
    for (int row = 0; row < rows; row++) offsets[row + 1] = offsets[row] + tokens[row];
    for (int64_t i = 0; i < offsets[rows]; i++) ids[i] = first_id + i % 7;
    return pli_kv_cache_run(
        d->cache, &(pli_kv_call){.size = sizeof(pli_kv_call), .count = rows, .row_tokens = tokens},
        d->runner, d->program, 2,
        (pli_tensor[]){vector_of(ids, &offsets[rows]), vector_of(offsets, &count)}, 1, result);
}

static void append_to_both(decoder *both, int64_t first_id, int rows, const int64_t *tokens) {
    pli_tensor results[2];
    for (int side = CPU; side <= GPU; side++)
        assert_ok(append(&both[side], first_id, rows, tokens, &results[side]));
    assert_all_close((tensors){1, &results[GPU], NULL}, (tensors){1, &results[CPU], NULL}, 2e-5);
    for (int side = CPU; side <= GPU; side++) pli_tensor_free(&results[side]);
}

#define TOKENS(...) PLI_LIST_OF(int64_t, __VA_ARGS__)

static void check_rows(pli_dtype dtype) {
    decoder both[] = {decoder_new(CPU, dtype), decoder_new(GPU, dtype)};
    const char *path = testing_write(testing_folder(), "cache", "", 0);
    pli_tensor result;
    append_to_both(both, 5, TOKENS(35));
    for (int side = CPU; side <= GPU; side++) assert_ok(pli_kv_cache_fork(both[side].cache, 0, 1));
    append_to_both(both, 9, TOKENS(1, 6));
    assert_int_equal(append(&both[GPU], 38, TOKENS(2, 2), &result), PLI_ERROR_ARGUMENT);
    assert_error_has("40 (entry 2) is outside [0, 40)", "nothing was written");
    append_to_both(both, 1, TOKENS(1, 1));
    assert_ok(pli_kv_cache_save(both[GPU].cache, path, both[GPU].store));
    assert_ok(pli_kv_cache_load(both[GPU].cache, path, both[GPU].store));
    append_to_both(both, 2, TOKENS(2, 1));
    for (int side = CPU; side <= GPU; side++) decoder_free(&both[side]);
}

TEST(rows_fork_survive_a_refusal_and_come_back_from_a_file) {
    check_rows(PLI_F32);
    check_rows(PLI_I8);
}

/* ---- Training ---- */

static pli_value *sum_of_squares(pli_step *step, void *context) {
    (void)context;
    pli_value *x = look_up(pli_step_field(step, "ids", "i64[n]"));
    return pli_sum(pli_mul(x, x), PLI_ALL_AXES);
}

TEST(a_train_state_is_on_the_gpu_once_after_a_checkpoint) {
    int64_t live = stand_in() ? stand_in()->live_bytes : 0;
    pli_store *store = store_with_table();
    pli_train_state *state = pli_train_state_new(
        &(pli_train_state_options){.size = sizeof(pli_train_state_options), .store = store});
    assert_ok(pli_train_state_add(state, "table", NULL, NULL));
    pli_objective *objective = pli_objective_new(sum_of_squares, NULL);
    pli_step_cache *cache = pli_step_cache_new(NULL);
    const char *path = testing_write(testing_folder(), "checkpoint", "", 0);
    pli_batch batch = {.size = sizeof batch,
                       PLI_FIELDS({"ids", vector_of((int64_t[]){3, 4}, SIZES(2))})};
    pli_step_result first = {.size = sizeof first}, second = first;
    assert_ok(pli_train_step(cache, state, objective, &batch, &first));
    assert_ok(pli_train_state_save(state, path, NULL, 0));
    assert_ok(pli_train_state_load(state, path));
    assert_ok(pli_train_step(cache, state, objective, &batch, &second));
    assert_true(second.loss < first.loss);
    pli_step_cache_free(cache);
    pli_train_state_info info = {.size = sizeof info};
    assert_ok(pli_train_state_get_info(state, &info));
    if (stand_in()) assert_int_equal(stand_in()->live_bytes - live, info.bytes);
    pli_objective_free(objective);
    pli_train_state_free(state);
    pli_store_free(store);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_fork_survive_a_refusal_and_come_back_from_a_file),
        cmocka_unit_test(a_train_state_is_on_the_gpu_once_after_a_checkpoint)};
    return RUN_ON_GPU(tests, argc, argv);
}
