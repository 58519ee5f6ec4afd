/* Pliant's side of `make gpu-check`. It prints a workload's times as JSON, and leaves its weights,
 * inputs and results in a folder, for the peer to start from and to compare with.
 *
 * Usage: gpu_workloads kv-update|generate|train FOLDER [small] */
#include "base/clock.h"
#include "base/file.h"
#include "base/scalar.h"
#include "pliant_cuda.h"
#include "pliant_lm.h"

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

static void store_noise(pli_store *store, const char *name, int64_t rows, int64_t columns) {
    float *values = malloc((size_t)(rows * columns) * sizeof *values);
    need(values);
    for (int64_t i = 0; i < rows * columns; i++)
        values[i] = 0.1F * (float)(int32_t)random_bits(rows, i) * 0x1p-31F;
    need(!pli_store_set(store, name,
                        &(pli_tensor){values, PLI_F32, 2, (int64_t[]){rows, columns}, NULL},
                        PLI_BF16));
    free(values);
}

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

static void kv_update(pli_store *results) {
    enum { STEPS = 32 };
    pli_store *store = pli_store_new();
    pli_runner *runner = pli_runner_new(NULL);
    need(store && runner && !pli_runner_attach(runner, store));
    int64_t vocabulary = is_small ? 50 : 50000, width = is_small ? 16 : 5120,
            prompt = is_small ? 20 : 1024, ids[MOST_TOKENS], count = prompt + STEPS;
    draw_ids(ids, count, vocabulary);
    store_noise(store, "table", vocabulary, width);
    store_noise(store, "projection", 1024, width);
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
    pli_store_end_view(store, "cache");
    pli_program_free(program);
    pli_runner_free(runner);
    pli_store_free(store);
}

/* ---- Language models ---- */

/* A model of this shape with random weights. It is saved for the peer, in a folder named after the
 * workload. */
static pli_model *random_model(const char *shape, pli_dtype dtype) {
    char path[PATH_MAX];
    text_buffer config = {0};
    snprintf(path, sizeof path, "%s/%s.json", BENCH_SHAPES, is_small ? "tiny" : shape);
    need(!file_read(path, &config));
    snprintf(path, sizeof path, "%s/config.json", folder);
    FILE *copy = fopen(path, "w");
    need((copy && fputs(config.bytes, copy) >= 0 && fclose(copy) == 0) ||
         !file_fail("write", path));
    text_free(&config);
    pli_model_options options = {.size = sizeof options, .weights = dtype, .from_scratch = true};
    pli_model *model = pli_model_load(folder, &options);
    snprintf(path, sizeof path, "%s/%s", folder, workload);
    need(model && !pli_model_save(model, path));
    return model;
}

static void draw_tokens(const pli_model *model, int64_t *ids, int64_t count) {
    pli_model_info info = {.size = sizeof info};
    need(!pli_model_get_info(model, &info));
    draw_ids(ids, count, info.vocabulary);
}

/* Each record is the start of `ids`. */
static pli_data *records_of(const int64_t *ids, int64_t count, const int64_t *lengths) {
    pli_data *data = pli_data_new();
    int32_t narrow[MOST_TOKENS];
    for (int64_t record = 0; record < count; record++) {
        for (int64_t i = 0; i < lengths[record]; i++) narrow[i] = (int32_t)ids[i];
        need(!pli_data_add_ids(data, narrow, (size_t)lengths[record]));
    }
    return data;
}

/* ---- generate ---- */

static pli_status take_tokens(void *context, const pli_generation *result) {
    for (size_t i = 0; i < result->count; i++) ((int64_t *)context)[i] = result->ids[i];
    return PLI_OK;
}

static pli_status keep_logprobs(void *results, const pli_scores *scores) {
    keep(results, "logprobs",
         (pli_tensor){(void *)scores->logprobs, PLI_F32, 1, &(int64_t){(int64_t)scores->count},
                      NULL});
    return PLI_OK;
}

static void generate(pli_store *results) {
    pli_model *model = random_model("smollm2", PLI_BF16);
    int64_t prompt = is_small ? 20 : 512, steps = is_small ? 3 : 64, ids[MOST_TOKENS],
            count = prompt + steps + 1;
    draw_tokens(model, ids, prompt);
    pli_generate_options options = {.size = sizeof options,
                                    .max_tokens = PLI_SET(steps + 1),
                                    .ignore_eos = true,
                                    .on_result = take_tokens,
                                    .callback_context = ids + prompt};
    double prefill[MOST_ROUNDS], decode[MOST_ROUNDS];
    for (int round = 0; round < rounds; round++) {
        pli_data *data = records_of(ids, 1, &prompt);
        pli_throughput done = {.size = sizeof done};
        need(!pli_generate(model, data, &options, &done));
        prefill[round] = done.prefill_seconds;
        decode[round] = done.decode_seconds / (double)done.decode_tokens;
        pli_data_free(data);
    }
    print_median("prefill", prefill);
    print_median("decode", decode);
    keep(results, "prompt", vector_of(ids, &prompt));
    keep(results, "continuation", vector_of(ids + prompt, &(int64_t){steps + 1}));
    pli_data *whole = records_of(ids, 1, &count);
    need(!pli_score(model, whole,
                    &(pli_score_options){.size = sizeof(pli_score_options),
                                         .on_result = keep_logprobs,
                                         .callback_context = results},
                    NULL));
    pli_data_free(whole);
    pli_model_free(model);
}

/* ---- train: each round is an epoch ---- */

static const int64_t all_lengths[] = {
#include "train_lengths.inc"
};

enum { LENGTHS = sizeof all_lengths / sizeof *all_lengths, LONGEST = 512 };

typedef struct {
    int64_t steps; /* in an epoch */
    double seconds[MOST_ROUNDS], losses[LENGTHS / BATCH_ROWS];
} training_log;

static pli_status log_step(void *context, const pli_train_progress *progress) {
    training_log *log = context;
    log->seconds[(progress->step - 1) / log->steps] += progress->seconds / (double)log->steps;
    if (progress->step <= log->steps) log->losses[progress->step - 1] = progress->loss;
    return PLI_OK;
}

static void train(pli_store *results) {
    pli_model *model = random_model("small", PLI_F32);
    training_log log = {.steps = is_small ? 3 : LENGTHS / BATCH_ROWS};
    int64_t text[LONGEST], lengths[LENGTHS];
    for (int i = 0; i < LENGTHS; i++)
        lengths[i] = is_small ? 2 + all_lengths[i] % 5 : all_lengths[i];
    draw_tokens(model, text, LONGEST);
    pli_data *data = records_of(text, log.steps * BATCH_ROWS, lengths);
    pli_train_options options = {.size = sizeof options,
                                 .epochs = rounds,
                                 .batch_size = BATCH_ROWS,
                                 .keep_order = true,
                                 .learning_rate = PLI_SET(1e-3),
                                 .on_step = log_step,
                                 .callback_context = &log};
    need(!pli_train(model, data, &options, NULL));
    print_median("step", log.seconds);
    keep(results, "losses", (pli_tensor){log.losses, PLI_F64, 1, &log.steps, NULL});
    keep(results, "text", vector_of(text, (int64_t[]){LONGEST}));
    keep(results, "lengths",
         (pli_tensor){lengths, PLI_I64, 2, (int64_t[]){log.steps, BATCH_ROWS}, NULL});
    pli_data_free(data);
    pli_model_free(model);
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
    pli_store *results = pli_store_new();
    need(results);
    printf("{");
    (strcmp(workload, "train") == 0      ? train
     : strcmp(workload, "generate") == 0 ? generate
                                         : kv_update)(results);
    save(results, "results");
    printf("\"compiles\": %d, \"compile seconds\": %.3f, \"device\": \"%s\"}\n",
           (int)pli_compile_count(), pli_compile_seconds(), pli_cuda_name());
    pli_store_free(results);
    return 0;
}
