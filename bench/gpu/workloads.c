/* Pliant's side of `make gpu-check`. It prints a workload's times as JSON, and leaves its weights,
 * inputs and results in a folder, for the peer to start from and to compare with.
 *
 * Usage: gpu_workloads kv-update|generate|train FOLDER [small] */
#include "base/clock.h"
#include "base/scalar.h"
#include "llama.h"
#include "pliant_cuda.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ROUNDS = 7, MOST_TOKENS = 4096, BATCH_ROWS = 8 };

static const char *workload, *folder;
static bool is_small; /* a rehearsal, at sizes that the stand-in can run */
static int rounds;

static void need(bool ok) {
    if (ok) return;
    fprintf(stderr, "%s: %s\n", workload, pli_last_error());
    exit(1);
}

static pli_tensor vector_of(const int64_t *values, const int64_t *count) {
    return (pli_tensor){(void *)values, PLI_I64, 1, count, NULL};
}

static void keep(pli_store *store, const char *name, pli_tensor tensor) {
    need(!pli_store_set(store, name, &tensor, PLI_NO_DTYPE));
}

static void save(pli_store *store, const char *part) {
    int count = pli_store_count(store);
    const char **names = calloc((size_t)count, sizeof *names);
    pli_tensor *tensors = calloc((size_t)count, sizeof *tensors);
    need(names && tensors);
    for (int i = 0; i < count; i++)
        need(!pli_store_view(store, names[i] = pli_store_name(store, i), &tensors[i]));
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s.%s.safetensors", folder, workload, part);
    need(!pli_tensor_file_write(path, count, names, tensors));
    for (int i = 0; i < count; i++) pli_store_end_view(store, names[i]);
    free(names);
    free(tensors);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The first round warms up. */
static void print_median(const char *name, double *seconds) {
    qsort(seconds + 1, (size_t)rounds - 1, sizeof *seconds, ascending);
    printf("\"%s\": %.9f, ", name, seconds[(rounds + 1) / 2]);
}

static void draw_ids(int64_t *ids, int64_t count, int64_t vocabulary) {
    for (int64_t i = 0; i < count; i++) ids[i] = int_mod(random_bits(0, i), vocabulary);
}

/* ---- kv-update ---- */

static pli_value *stored(pli_graph *g, pli_store *store, const char *name) {
    pli_tensor x;
    char type[64];
    need(!pli_store_describe(store, name, &x));
    snprintf(type, sizeof type, "bf16[%d,%d]", (int)x.shape[0], (int)x.shape[1]);
    return pli_state(g, name, type);
}

static pli_program *compile_update(pli_store *store) {
    pli_graph *g = pli_graph_new();
    pli_value *ids = pli_input(g, "ids", "i64[1,n]"), *seen = pli_size(g, "seen", 0, INT64_MAX);
    pli_value *cache = pli_state(g, "cache", "bf16[1,8,1056,128]");
    pli_value *keys = pli_linear(pli_gather(stored(g, store, "table"), 0, ids),
                                 stored(g, store, "projection"), NULL);
    keys = pli_transpose(pli_unflatten(keys, -1, PLI_VALUES(pli_int(g, 8), pli_int(g, 128))), 1, 2);
    pli_value *end = pli_add(seen, pli_dim(ids, 1)), *positions = pli_arange(seen, end);
    pli_assign(cache, pli_index_copy(cache, 2, positions, keys));
    pli_output(g, "seen", end);
    pli_output(g, "positions", positions);
    pli_output(g, "offset", pli_max(pli_sub(seen, pli_int(g, 1055)), pli_int(g, 0)));
    pli_program *program = pli_compile(g, NULL);
    pli_graph_free(g);
    return program;
}

static void update(pli_runner *runner, const pli_program *program, int64_t *ids, int64_t seen,
                   int64_t count) {
    pli_tensor inputs[] = {{ids + seen, PLI_I64, 2, (int64_t[]){1, count}, NULL},
                           {.data = &seen, .dtype = PLI_I64}},
               results[3];
    need(!pli_run(runner, program, 2, inputs, 3, results));
    for (int i = 0; i < 3; i++) pli_tensor_free(&results[i]);
}

static void kv_update(pli_runner *runner, pli_store *store, pli_store *results) {
    enum { STEPS = 32 };
    int64_t vocabulary = is_small ? 50 : 50000, width = is_small ? 16 : 5120,
            prompt = is_small ? 20 : 1024, ids[MOST_TOKENS], count = prompt + STEPS;
    draw_ids(ids, count, vocabulary);
    need(!random_tensor(store, "table", PLI_BF16, vocabulary, width, 0.1F) &&
         !random_tensor(store, "projection", PLI_BF16, 1024, width, 0.1F));
    save(store, "weights");
    need(!pli_store_zeros(store, "cache", PLI_BF16, 4, (int64_t[]){1, 8, 1056, 128}));
    pli_program *program = compile_update(store);
    need(program);
    double prefill[MOST_ROUNDS], step[MOST_ROUNDS];
    for (int round = 0; round < rounds; round++) {
        double start = clock_seconds();
        update(runner, program, ids, 0, prompt);
        prefill[round] = clock_seconds() - start;
        for (int64_t seen = prompt; seen < count; seen++) update(runner, program, ids, seen, 1);
        step[round] = (clock_seconds() - start - prefill[round]) / STEPS;
    }
    print_median("prefill", prefill);
    print_median("step", step);
    pli_tensor cache;
    need(!pli_store_view(store, "cache", &cache));
    keep(results, "cache", cache);
    keep(results, "ids", vector_of(ids, &count));
    pli_program_free(program);
}

/* ---- generate ---- */

/* Sets the id after these. With `results`, it keeps the logits under that name. */
static void append(pli_kv_cache *cache, pli_runner *runner, const pli_program *program,
                   int64_t *ids, int64_t count, pli_store *results, const char *name) {
    pli_tensor inputs[] = {vector_of(ids, &count),
                           vector_of((int64_t[]){0, count}, (int64_t[]){2})},
               outputs[2];
    need(!pli_kv_cache_run(cache, &(pli_kv_call){.size = sizeof(pli_kv_call), .tokens = count},
                           runner, program, 2, inputs, 2, outputs));
    ids[count] = *(const int64_t *)outputs[1].data;
    if (results) keep(results, name, outputs[0]);
    for (int i = 0; i < 2; i++) pli_tensor_free(&outputs[i]);
}

static const llama small_llama = {64, 32, 2, 4, 2, 48, PLI_F32};

static void keep_shape(pli_store *results, const llama *shape) {
    keep(results, "heads", (pli_tensor){.data = (void *)&shape->heads, .dtype = PLI_I32});
}

static void generate(pli_runner *runner, pli_store *store, pli_store *results) {
    llama shape = is_small ? small_llama : (llama){49152, 576, 30, 9, 3, 1536, PLI_BF16};
    shape.dtype = PLI_BF16;
    int64_t prompt = is_small ? 20 : 512, steps = is_small ? 3 : 64, ids[MOST_TOKENS],
            count = prompt + steps;
    draw_ids(ids, prompt, shape.vocabulary);
    need(!llama_fill(&shape, store));
    save(store, "weights");
    pli_program *program = llama_compile_decoder(&shape, NULL);
    pli_kv_cache *cache =
        pli_kv_cache_new(&(pli_kv_cache_options){.size = sizeof(pli_kv_cache_options), .rows = 1});
    need(program && cache);
    double prefill[MOST_ROUNDS], decode[MOST_ROUNDS];
    for (int round = 0; round < rounds; round++) {
        need(!pli_kv_cache_reset(cache, 0));
        double start = clock_seconds();
        append(cache, runner, program, ids, prompt, round ? NULL : results, "first logits");
        prefill[round] = clock_seconds() - start;
        for (int64_t at = prompt; at < count; at++)
            append(cache, runner, program, ids + at, 1, round ? NULL : results, "last logits");
        decode[round] = (clock_seconds() - start - prefill[round]) / (double)steps;
    }
    print_median("prefill", prefill);
    print_median("decode", decode);
    keep(results, "prompt", vector_of(ids, &prompt));
    keep(results, "continuation", vector_of(ids + prompt, &steps));
    keep_shape(results, &shape);
    pli_kv_cache_free(cache);
    pli_program_free(program);
}

/* ---- train: each row is a beginning of the same ids ---- */

static const int64_t all_lengths[] = {
#include "train_lengths.inc"
};

static double train_step(pli_step_cache *cache, pli_train_state *state,
                         const pli_objective *objective, const int64_t *text,
                         const int64_t *lengths) {
    static int64_t ids[MOST_TOKENS], targets[MOST_TOKENS];
    int64_t offsets[BATCH_ROWS + 1] = {0}, *tokens = &offsets[BATCH_ROWS];
    for (int row = 0; row < BATCH_ROWS; row++) {
        offsets[row + 1] = offsets[row] + lengths[row];
        for (int64_t i = 0; i < lengths[row]; i++) {
            ids[offsets[row] + i] = text[i];
            targets[offsets[row] + i] = i + 1 < lengths[row] ? text[i + 1] : -1;
        }
    }
    pli_batch batch = {.size = sizeof batch,
                       PLI_FIELDS({"ids", vector_of(ids, tokens)},
                                  {"targets", vector_of(targets, tokens)},
                                  {"offsets", vector_of(offsets, (int64_t[]){BATCH_ROWS + 1})})};
    pli_step_result result = {.size = sizeof result};
    need(!pli_train_step(cache, state, objective, &batch, &result));
    return result.loss;
}

static void train(pli_store *store, pli_store *results) {
    enum { LENGTHS = sizeof all_lengths / sizeof *all_lengths, LONGEST = 512 };
    llama shape = is_small ? small_llama : (llama){4096, 256, 4, 4, 4, 768, PLI_F32};
    int64_t text[LONGEST], lengths[LENGTHS], steps = is_small ? 3 : LENGTHS / BATCH_ROWS;
    for (int i = 0; i < LENGTHS; i++)
        lengths[i] = is_small ? 2 + all_lengths[i] % 5 : all_lengths[i];
    draw_ids(text, LONGEST, shape.vocabulary);
    need(!llama_fill(&shape, store));
    save(store, "weights");
    pli_train_state *state = llama_train_state(store);
    pli_objective *objective = pli_objective_new(llama_loss, &shape);
    pli_step_cache *cache = pli_step_cache_new(NULL);
    need(state && objective && cache);
    double seconds[MOST_ROUNDS], losses[LENGTHS / BATCH_ROWS];
    for (int round = 0; round < rounds; round++) {
        double start = clock_seconds();
        for (int64_t step = 0; step < steps; step++)
            losses[step] = train_step(cache, state, objective, text, lengths + step * BATCH_ROWS);
        seconds[round] = (clock_seconds() - start) / (double)steps;
        if (round == 0) keep(results, "losses", (pli_tensor){losses, PLI_F64, 1, &steps, NULL});
    }
    print_median("step", seconds);
    keep(results, "text", vector_of(text, (int64_t[]){LONGEST}));
    keep(results, "lengths",
         (pli_tensor){lengths, PLI_I64, 2, (int64_t[]){steps, BATCH_ROWS}, NULL});
    keep_shape(results, &shape);
    pli_step_cache_free(cache);
    pli_objective_free(objective);
    pli_train_state_free(state);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("Usage: gpu_workloads kv-update|generate|train FOLDER [small]\n", stderr);
        return 2;
    }
    workload = argv[1];
    folder = argv[2];
    is_small = argc > 3;
    rounds = is_small ? 2 : MOST_ROUNDS;
    setenv("PLIANT_DEVICE", "cuda", 1);
    pli_store *store = pli_store_new(), *results = pli_store_new();
    pli_runner *runner = pli_runner_new(NULL);
    need(store && results && runner && !pli_runner_attach(runner, store));
    printf("{");
    if (strcmp(workload, "train") == 0)
        train(store, results);
    else
        (strcmp(workload, "generate") == 0 ? generate : kv_update)(runner, store, results);
    save(results, "results");
    printf("\"compiles\": %d, \"compile seconds\": %.3f, \"device\": \"%s\"}\n",
           (int)pli_compile_count(), pli_compile_seconds(), pli_cuda_name());
    pli_runner_free(runner);
    pli_store_free(store);
    pli_store_free(results);
    return 0;
}
