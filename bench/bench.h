/* The benchmarks. Machines are noisy, so each round measures the ceilings and then the workload,
 * and a result is the median over rounds of their ratio. */
#ifndef PLIANT_BENCH_BENCH_H
#define PLIANT_BENCH_BENCH_H

#include "pliant_lm.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_ROUNDS = 99 };

typedef struct {
    const char *name;
    pli_dtype dtype; /* none for int8 */
    double weight_bytes, cache_bytes;
} precision;

enum { BF16, F32, INT8, PRECISIONS };
extern const precision precisions[PRECISIONS];

typedef struct {
    int threads, rounds;
    const char *shape; /* a file of bench/shapes, without its ending */
    int weights;       /* one of `precisions`, or -1 for all that a workload has */
    bool long_run;
    pli_ceilings *machine;
} bench_options;

/* Ends the program with the library's message unless `ok`. */
static inline void must(bool ok) {
    if (ok) return;
    fprintf(stderr, "bench: %s\n", pli_last_error());
    exit(1);
}

/* ---- programs.c ---- */

/* A runner with this store, which may be NULL. */
pli_runner *runner_with(const bench_options *options, pli_store *store);

/* Fills a new f32 or bf16 matrix of the store with noise of about the size that training gives. */
void store_noise(pli_store *store, const char *name, pli_dtype dtype, int64_t rows,
                 int64_t columns);

/* A linear layer, whose f32 weight is added to the store. */
pli_value *noisy_linear(pli_graph *g, pli_store *store, pli_value *x, int64_t outputs);

pli_program *compile_and_free(pli_graph *g);

/* Runs a program, and frees its outputs. Gives the first if that is a scalar i64, and else 0. */
int64_t call(pli_runner *runner, const pli_program *program, int count, const pli_tensor *inputs,
             int output_count);

/* ---- report.c: each figure is printed, and kept for the JSON file ---- */

/* A value in each round and, for a rate, what the ceiling would have allowed in that round. */
typedef struct {
    int count;
    double values[MAX_ROUNDS], limits[MAX_ROUNDS];
} series;

void series_add(series *s, double value, double limit);

void report_begin(const bench_options *options);
void report_section(const char *format, ...) PLI_PRINTF(1, 2);

/* A target of 0 is none. A rate's is the least share of the ceiling, and a cost's is its most. */
void report_rate(const char *name, const series *s, const char *unit, const char *ceiling,
                 double target);
void report_costs(const char *name, const series *s, const char *unit, double target);
void report_cost(const char *name, double value, const char *unit, double target);

void report_save(const char *path);

/* ---- model.c ---- */

/* A temporary folder with a shape's configuration. */
typedef struct {
    char path[PATH_MAX / 2];
    int width, layers, query_width, kv_width, vocabulary;
    double layer_weights; /* in the matrices of all layers */
} model_folder;

/* It has `depth` times the shape's layers, and random weights in bf16. */
void model_folder_new(model_folder *folder, const char *shape, int depth);
void model_folder_remove(const model_folder *folder);

pli_model *model_load(const model_folder *folder, int weights, int threads);

/* For a token that sees `depth` keys, and of whose kind a share needs logits. */
double forward_flops(const model_folder *folder, double depth, double logits_share);
double weight_bytes(const model_folder *folder, int weights);
double cache_bytes(const model_folder *folder, int weights, double tokens);

/* Free them with mem_free. */
int32_t *random_ids(const model_folder *folder, int seed, int count);

/* Prompts of `shortest`, `shortest + longer` and so on tokens, each then decoded for `steps`. */
typedef struct {
    int rows, shortest, longer, steps;
} requests;

pli_throughput generate(pli_generator *generator, const model_folder *folder, requests wanted);

/* ---- fresh_process.c: for times from a process's start, and peaks of memory ---- */

typedef struct {
    model_folder folder;
    int weights, threads;
    requests wanted;
    int program_cache; /* which of the folder's program caches to use; 0 is none */
} fresh_job;

typedef struct {
    pli_throughput done;
    double seconds; /* from before the process began, to its last token */
    double compile_seconds, peak_bytes;
} fresh_result;

#define FRESH_PROCESS_FLAG "--fresh-process"

fresh_result fresh_process_run(const fresh_job *job);
void fresh_process_main(void);

/* Against what the weights and the job's live cache take. */
void report_peak_memory(const fresh_job *job, const fresh_result *result);

/* ---- Workloads ---- */

void bench_kv_update(const bench_options *options);
void bench_generate(const bench_options *options);
void bench_start(const bench_options *options);
void bench_train(const bench_options *options);
void bench_rollout(const bench_options *options);
void bench_overhead(const bench_options *options);
void bench_fine_tune(const bench_options *options);
void bench_scaling(const bench_options *options);

static inline bool chosen(const bench_options *options, int weights) {
    return options->weights < 0 || options->weights == weights;
}

#endif
