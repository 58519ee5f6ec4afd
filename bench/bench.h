/* The benchmarks. Machines are noisy, so each round measures the ceilings and then the workload,
 * and a result is the median over rounds of their ratio. */
#ifndef PLIANT_BENCH_BENCH_H
#define PLIANT_BENCH_BENCH_H

#include "pliant.h"

enum { MAX_ROUNDS = 99 };

typedef struct {
    int threads, rounds;
} bench_options;

/* ---- ceilings.c ---- */

typedef struct ceilings ceilings;

ceilings *ceilings_new(int threads);
void ceilings_free(ceilings *c);
double measure_flops(ceilings *c);     /* fused multiply-adds from registers, per second */
double measure_bandwidth(ceilings *c); /* bytes read from memory, per second */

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

/* ---- Workloads ---- */

void bench_generate(const bench_options *options, ceilings *machine);

#endif
