/* Measures the machine's roofline: peak FLOP/s, by multiply-adds that touch no memory, and peak
 * bandwidth, by reads that do no arithmetic. */

#include "base/clock.h"
#include "base/memory.h"
#include "base/pages.h"
#include "base/pool.h"
#include "kernels/matrix_unit.h"

#include <stdlib.h>
#include <string.h>

enum {
    FMA_ITERATIONS = 16 << 20,
    UNIT_ITERATIONS = 2 << 20,
    PREFETCH_BYTES = 8192, /* shared among the streams */
    PASSES = 8,
    TRIALS = 5
};

/* Far beyond the last-level cache, and about the size of a small model's weights. */
static const size_t READ_BYTES = (size_t)256 << 20;

/* An access pattern is one of these numbers of streams per thread, with or without prefetching. */
static const size_t STREAM_COUNTS[] = {1, 3, 4, 6, 8};
enum { PATTERNS = 2 * COUNT_OF(STREAM_COUNTS) };

struct pli_ceilings {
    thread_pool *pool;
    const isa *isa;
    page_source pages;
    char *memory;
    int pattern;
    double results[POOL_MAX_THREADS];
};

static double seconds_for(pli_ceilings *c, pool_task *task) {
    double start = clock_seconds();
    pool_run(c->pool, pool_threads(c->pool), task, c);
    return clock_seconds() - start;
}

static void multiply_add(void *context, int64_t task, int thread) {
    (void)thread;
    pli_ceilings *c = context;
    c->results[task] = c->isa->run_at_peak(FMA_ITERATIONS);
}

static double rate_of(pli_ceilings *c, pool_task *task) {
    double seconds = seconds_for(c, task);
    return c->results[0] * pool_threads(c->pool) / seconds;
}

double pli_measure_flops(pli_ceilings *c) { return c ? rate_of(c, multiply_add) : 0; }

static void multiply_tiles(void *context, int64_t task, int thread) {
    (void)thread;
    pli_ceilings *c = context;
    c->results[task] = c->isa->unit->run_at_peak(UNIT_ITERATIONS);
}

double pli_measure_matrix_flops(pli_ceilings *c) {
    return c && c->isa->unit ? rate_of(c, multiply_tiles) : 0;
}

/* Streams that are a power of two apart would compete for the same banks of memory. */
static size_t stream_bytes(const pli_ceilings *c) {
    size_t lines =
        READ_BYTES / CACHE_LINE / (size_t)pool_threads(c->pool) / STREAM_COUNTS[c->pattern / 2];
    return (lines - lines / 61) * CACHE_LINE;
}

/* One word of each cache line brings in all of it. */
static void read_share(void *context, int64_t task, int thread) {
    (void)thread;
    pli_ceilings *c = context;
    size_t streams = STREAM_COUNTS[c->pattern / 2], length = stream_bytes(c),
           ahead = PREFETCH_BYTES / streams;
    const char *start = c->memory + (size_t)task * streams * length;
    uint64_t sum = 0, word;
    for (size_t at = 0; at < length; at += CACHE_LINE)
        for (const char *line = start + at, *end = line + length * streams; line < end;
             line += length) {
            if (c->pattern % 2) __builtin_prefetch(line + ahead);
            sum += *(uint64_t *)memcpy(&word, line, sizeof word);
        }
    c->results[task] = (double)sum;
}

double pli_measure_bandwidth(pli_ceilings *c) {
    if (!c) return 0;
    double seconds = 0;
    for (int pass = 0; pass < PASSES; pass++) seconds += seconds_for(c, read_share);
    size_t bytes = stream_bytes(c) * STREAM_COUNTS[c->pattern / 2] * (size_t)pool_threads(c->pool);
    return (double)bytes * PASSES / seconds;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The fastest access pattern differs between CPUs. It is chosen once, because taking the best of
 * several noisy trials in every measurement would overstate the bandwidth. */
static void choose_pattern(pli_ceilings *c) {
    double seconds[PATTERNS][TRIALS];
    for (int trial = 0; trial < TRIALS; trial++)
        for (c->pattern = 0; c->pattern < PATTERNS; c->pattern++)
            seconds[c->pattern][trial] = seconds_for(c, read_share);
    c->pattern = 0;
    for (int pattern = 0; pattern < PATTERNS; pattern++) {
        qsort(seconds[pattern], TRIALS, sizeof(double), ascending);
        if (seconds[pattern][TRIALS / 2] < seconds[c->pattern][TRIALS / 2]) c->pattern = pattern;
    }
}

pli_ceilings *pli_ceilings_new(int threads) {
    pli_runner *runner = pli_runner_new(&(pli_runner_options){sizeof(pli_runner_options), threads});
    pli_ceilings *c = runner ? mem_zeroed(1, sizeof *c) : NULL;
    if (c) c->pool = pool_new(pli_runner_threads(runner));
    pli_runner_free(runner);
    if (c && c->pool) c->isa = isa_select();
    if (c && c->isa) c->memory = pages_alloc(&c->pages, READ_BYTES);
    if (!c || !c->memory) {
        pli_ceilings_free(c);
        return NULL;
    }
    memset(c->memory, 1, READ_BYTES);
    choose_pattern(c);
    return c;
}

void pli_ceilings_free(pli_ceilings *c) {
    if (!c) return;
    pages_free(c->memory, READ_BYTES);
    page_source_close(&c->pages);
    pool_free(c->pool);
    mem_free(c);
}
