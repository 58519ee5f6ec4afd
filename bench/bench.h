/* The benchmarks. Machines are noisy, so each round measures the machine's ceilings (its peak
 * FLOP/s and bandwidth) and then the workload. A result is the median of their ratio over
 * rounds. */
#ifndef PLIANT_BENCH_BENCH_H
#define PLIANT_BENCH_BENCH_H

#include "pliant_lm.h"

#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_ROUNDS = 99 };

typedef struct {
    int threads, rounds;
    /* Each is NULL for the workload's default. `weights` and `only` are comma-separated lists. */
    const char *shape; /* a file of bench/shapes, without ".json" */
    const char *model; /* a folder or a GGUF file, in place of a shape */
    const char *weights, *only;
    pli_compute compute;
    bool long_run, profiles;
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

/* Fills a new f32 or bf16 matrix of the store with noise of about the magnitude of trained
 * weights. */
void store_noise(pli_store *store, const char *name, pli_dtype dtype, int64_t rows,
                 int64_t columns);

/* A linear layer, whose f32 weight is added to the store. */
pli_value *noisy_linear(pli_graph *g, pli_store *store, pli_value *x, int64_t outputs);

pli_program *compile_and_free(pli_graph *g);

/* Runs a program, and frees its outputs. Gives the first if that is a scalar i64, and else 0. */
int64_t call(pli_runner *runner, const pli_program *program, int count, const pli_tensor *inputs,
             int output_count);

/* ---- report.c: each figure is printed, and kept for the JSON file ---- */

/* A measurement from each round and, for a rate, the ceiling's bound on it in that round. */
typedef struct {
    int count;
    double values[MAX_ROUNDS], limits[MAX_ROUNDS];
} series;

void series_add(series *s, double value, double limit);

void report_begin(const bench_options *options);
void report_section(const char *format, ...) PLI_PRINTF(1, 2);

/* A rate's target is its minimum share of the ceiling, and a cost's is its maximum. 0 is none. The
 * first function returns the median share. */
double report_rate(const char *name, const series *s, const char *unit, const char *ceiling,
                   double target);
void report_costs(const char *name, const series *s, const char *unit, double target);
void report_cost(const char *name, double value, const char *unit, double target);

void report_save(const char *path);

/* With --profile, these bracket a measure, and the second prints its table of kernels. */
void report_profile_begin(const bench_options *options);
void report_profile_end(const bench_options *options);

/* ---- precision.c ---- */

typedef struct {
    char name[16];                 /* empty for a model's weights as they are stored */
    pli_dtype dtype;               /* PLI_NO_DTYPE for weights as stored, or quantised */
    pli_quantization quantization; /* of most matrices */
    bool from_gguf;                /* the type is one that only a GGUF file gives */
    bool mixed;                    /* some matrices have more bits, as in Q4_K_M */
} precision;

/* Takes the first name off a comma-separated list. False at its end. An unknown name is fatal. */
bool precision_next(const char **list, precision *kind);

/* The list that the command line asks for, or else `usual`. */
const char *precisions_chosen(const bench_options *options, const char *usual);

/* AMX has targets of its own. On any other CPU, products are set against the FMA rate. */
bool runs_on_amx(void);

/* The fastest arithmetic that products can use. */
typedef struct {
    const char *name;
    double (*measure)(pli_ceilings *);
    bool is_matrix_unit;
} arithmetic_ceiling;

/* `compute` is what activations are rounded to, as in pli_model_info. */
arithmetic_ceiling ceiling_for(const char *compute);

/* ---- random_gguf.c ---- */

/* A Llama or a Qwen3 with a tied head, no tokenizer, and random blocks for its matrices. */
void random_gguf_write(const char *path, json_t *shape, const precision *kind);

/* ---- sizes.c ---- */

typedef struct {
    int layers, query_width, kv_width, vocabulary;
    int full_layers, window_layers, window; /* of those with attention */
    int last_layer_keys;                    /* the most that a query sees there */
    double parameters, weight_bytes;        /* as the loaded model holds them */
    double dense_bytes, expert_bytes;       /* of the layers' matrices and the head */
    double active_share;                    /* of the experts, for one token */
    double used_weights;                    /* by a token that needs logits */
    double logit_weights;                   /* those that other tokens do without */
    double state_bytes;                     /* of one row, in all recurrent layers */
    pli_dtype dtype, kv_dtype;
    bool quantized;
} model_sizes;

model_sizes model_sizes_of(pli_model *model);

/* Some tokens of a row, by their places in it from 1. Both ends are included. */
typedef struct {
    int first, last;
} depths;

/* The mean FLOPs for these tokens, if this share of them need logits. */
double forward_flops(const model_sizes *sizes, depths at, double logits_share);

/* The mean bytes of keys, values and recurrent state that these tokens read. */
double cache_bytes(const model_sizes *sizes, depths at);

/* The bytes of weights that one step reads to decode this many rows. */
double weight_bytes_read(const model_sizes *sizes, int rows);

/* ---- model.c ---- */

/* A model on disk, and how to load it. */
typedef struct {
    char path[PATH_MAX], label[NAME_MAX];
    precision kind;
    pli_compute compute;
    int threads;
} model_source;

/* Returns the model of --model, or else one with random weights, which is written once to the
 * scratch folder. Its shape is --shape or `usual_shape`, with `depth` times as many layers. */
model_source model_prepare(const bench_options *options, const char *usual_shape, int depth,
                           const precision *kind);

/* A temporary folder, which lasts until the program ends. */
const char *scratch_folder(void);

pli_model *model_load(const model_source *source);
arithmetic_ceiling model_ceiling(const pli_model *model);

/* Free the ids with mem_free. */
int32_t *random_ids(const model_sizes *sizes, int seed, int count);

/* Records of random ids. */
pli_data *random_records(const model_sizes *sizes, int count, const int *lengths);

/* Prompts of `shortest`, `shortest + longer` and so on tokens, each then decoded for `steps`. */
typedef struct {
    int rows, shortest, longer, steps;
} requests;

pli_throughput generate(pli_generator *generator, const model_sizes *sizes, requests wanted);

/* ---- fresh_process.c: for times from a process's start, and peaks of memory ---- */

typedef struct {
    model_source source;
    requests wanted;
    bool trains;                  /* one step of LoRA on the first prompt, in place of generating */
    bool profiles;                /* the process prints a table of its kernels as it ends */
    char program_cache[PATH_MAX]; /* empty for none */
} fresh_job;

typedef struct {
    model_sizes sizes;
    pli_throughput done;
    pli_train_progress step;
    double seconds; /* from before the process began, to its last token */
    double load_seconds, compile_seconds, peak_bytes;
} fresh_result;

#define FRESH_PROCESS_FLAG "--fresh-process"

fresh_result fresh_process_run(const fresh_job *job);
void fresh_process_main(void);

/* Reports peak memory against a target: the job's KV cache plus its GGUF file, or plus its loaded
 * weights for a folder. */
void report_peak_memory(const fresh_job *job, const fresh_result *result);

/* ---- Workloads ---- */

void bench_kv_update(const bench_options *options);
void bench_generate(const bench_options *options);
void bench_families(const bench_options *options);
void bench_start(const bench_options *options);
void bench_train(const bench_options *options);
void bench_rollout(const bench_options *options);
void bench_overhead(const bench_options *options);
void bench_fine_tune(const bench_options *options);
void bench_scaling(const bench_options *options);
void bench_many_cores(const bench_options *options);
void bench_memory(const bench_options *options);
void bench_speculate(const bench_options *options);

/* Whether --only names this measure. Without that option it returns `usually`. */
bool measure_chosen(const bench_options *options, const char *name, bool usually);

#endif
