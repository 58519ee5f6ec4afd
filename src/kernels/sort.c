/* A stable argsort of each row. Entries become unsigned keys that order as they do: short rows are
 * then sorted by insertion, and long ones a byte at a time. */
#include "kernels/sort_key.h"

#include <string.h>

enum { SHORT_ROW = 48, BUCKETS = 256, TASK_ENTRIES = 4096 };

typedef struct {
    uint64_t *keys;
    int64_t *order;
} entries;

typedef struct {
    const kernel_problem *problem;
    int64_t rows, length, task_rows;
} sort_job;

static void insertion_sort(entries e, int64_t length) {
    for (int64_t i = 1; i < length; i++) {
        uint64_t key = e.keys[i];
        int64_t place = i;
        for (; place > 0 && e.keys[place - 1] > key; place--) {
            e.keys[place] = e.keys[place - 1];
            e.order[place] = e.order[place - 1];
        }
        e.keys[place] = key;
        e.order[place] = i;
    }
}

static void sort_by_byte(entries to, entries from, int64_t length, int shift) {
    int64_t next[BUCKETS + 1] = {0};
    for (int64_t i = 0; i < length; i++) next[(from.keys[i] >> shift) % BUCKETS + 1]++;
    for (int bucket = 1; bucket < BUCKETS; bucket++) next[bucket] += next[bucket - 1];
    for (int64_t i = 0; i < length; i++) {
        int64_t place = next[(from.keys[i] >> shift) % BUCKETS]++;
        to.keys[place] = from.keys[i];
        to.order[place] = from.order[i];
    }
}

static void sort_row(const sort_job *job, int64_t row) {
    const strided *x = &job->problem->operands[0];
    int64_t length = job->length, *result = (int64_t *)job->problem->results[0] + row * length;
    uint64_t *scratch = (uint64_t *)job->problem->scratch + row * length * SORT_SCRATCH_WORDS;
    entries own = {scratch, result}, spare = {scratch + length, (int64_t *)scratch + 2 * length};
    uint64_t flip = job->problem->attrs[SORT_DESCENDING] ? UINT64_MAX : 0, varying = 0;
    for (int64_t i = 0; i < length; i++) {
        own.keys[i] = sort_key(x, row, i) ^ flip;
        own.order[i] = i;
        varying |= own.keys[i] ^ own.keys[0];
    }
    if (length <= SHORT_ROW) insertion_sort(own, length);
    for (int shift = 0; length > SHORT_ROW && shift < 64; shift += 8) {
        if ((varying >> shift) % BUCKETS == 0) continue;
        entries sorted = spare;
        sort_by_byte(sorted, own, length, shift);
        spare = own;
        own = sorted;
    }
    if (own.order != result) memcpy(result, own.order, (size_t)length * sizeof *result);
}

static void sort_task(void *context, int64_t task, int thread) {
    (void)thread;
    const sort_job *job = context;
    int64_t first = task * job->task_rows;
    for (int64_t row = first; row < int_min(first + job->task_rows, job->rows); row++)
        sort_row(job, row);
}

static void sort_run(const cpu_context *cpu, const kernel_problem *problem) {
    sort_job job = {problem, problem->operands[0].shape[0], problem->operands[0].shape[1], 0};
    if (job.length == 0) return;
    job.task_rows = ceil_div(TASK_ENTRIES, job.length);
    pool_run(cpu->pool, ceil_div(job.rows, job.task_rows), sort_task, &job);
}

const cpu_kernel argsort_on_cpu = {.run = sort_run};
