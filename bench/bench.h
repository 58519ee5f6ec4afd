/* The benchmarks. Machines are noisy, so each round measures the ceilings and then the workload,
 * and a result is the median over rounds of their ratio. */
#ifndef PLIANT_BENCH_BENCH_H
#define PLIANT_BENCH_BENCH_H

#include "pliant_lm.h"

#include <limits.h>

enum { MAX_ROUNDS = 99 };

typedef struct {
    int threads, rounds;
} bench_options;

/* ---- main.c ---- */

/* Ends the program with the library's message unless `ok`. */
void must(bool ok);

/* A rate in each round, and the rate that the ceiling would have allowed in that round. */
typedef struct {
    int count;
    double rates[MAX_ROUNDS], limits[MAX_ROUNDS];
} series;

void series_add(series *s, double rate, double limit);
void series_print(const series *s, const char *name, const char *ceiling);
double median(const double *values, int count);

/* ---- llama.c ---- */

typedef struct {
    int width, layers, heads, kv_heads, mlp, vocabulary;
} llama_shape;

typedef struct {
    char path[PATH_MAX / 2], config[PATH_MAX], weights[PATH_MAX];
} model_folder;

/* A temporary folder with the configuration, and no weights yet. */
void model_folder_new(model_folder *folder, const llama_shape *shape);
void model_folder_remove(const model_folder *folder);

double layer_weights(const llama_shape *shape);

/* For a token that sees `depth` keys, and of whose kind a share needs logits. */
double forward_flops(const llama_shape *shape, double depth, double logits_share);

void add_random_record(pli_data *data, const llama_shape *shape, int seed, int length);

/* ---- Workloads ---- */

void bench_generate(const bench_options *options, pli_ceilings *machine);
void bench_train(const bench_options *options, pli_ceilings *machine);
void bench_rollout(const bench_options *options, pli_ceilings *machine);

#endif
