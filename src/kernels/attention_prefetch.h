/* Prefetching the rows that attention's next block will read and write. One head's rows are short
 * and far apart, so the hardware does not foresee them, and a short row of tokens would spend a
 * third of its time waiting for them. */
#ifndef PLIANT_KERNELS_ATTENTION_PREFETCH_H
#define PLIANT_KERNELS_ATTENTION_PREFETCH_H

#include "base/memory.h"
#include "kernels/kernels.h"

enum { QUEUED_RUNS = 8 };

/* Starts with a `count` of 0. */
typedef struct {
    int count;
    int64_t share; /* the bytes of one step */
    struct row_run {
        const char *next;
        int64_t rows, bytes, stride;
    } runs[QUEUED_RUNS];
} prefetch_queue;

/* The rows that are added last are prefetched first. Those that are not contiguous are left out. */
static inline void queue_rows(prefetch_queue *queue, matrix m) {
    const int64_t bytes = cache_bytes(m.dtype);
    if (m.column_stride == 1 && m.rows > 0 && m.columns > 0 && queue->count < QUEUED_RUNS)
        queue->runs[queue->count++] =
            (struct row_run){m.data, m.rows, m.columns * bytes, m.row_stride * bytes};
}

/* Spreads what is queued over this many calls of prefetch_step. */
static inline void pace_prefetches(prefetch_queue *queue, int64_t steps) {
    int64_t bytes = 0;
    for (int i = 0; i < queue->count; i++) bytes += queue->runs[i].rows * queue->runs[i].bytes;
    queue->share = ceil_div(bytes, steps);
}

static inline void prefetch_step(prefetch_queue *queue) {
    for (int64_t left = queue->share; left > 0 && queue->count > 0;) {
        struct row_run run = queue->runs[queue->count - 1];
        for (; left > 0 && run.rows > 0; left -= run.bytes, run.rows--, run.next += run.stride)
            for (int64_t at = 0; at < run.bytes; at += CACHE_LINE)
                __builtin_prefetch(run.next + at, 0, 2);
        queue->runs[queue->count - 1] = run;
        queue->count -= run.rows == 0;
    }
}

#endif
