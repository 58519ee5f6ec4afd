/* The first k entries of each row's stable order, with no sort of the rest. A heap holds the best
 * so far, with the worst of them on top, so most entries cost one comparison. */
#include "kernels/sort_key.h"

enum { TASK_ENTRIES = 16384 };

/* An entry comes later if its key is greater, or if the keys are equal and its index is. */
typedef struct {
    uint64_t *keys;
    int64_t *indices;
} heap;

typedef struct {
    const kernel_problem *problem;
    int64_t rows, length, k, task_rows;
} top_k_job;

static bool comes_later(heap h, int64_t place, uint64_t key, int64_t index) {
    return h.keys[place] != key ? h.keys[place] > key : h.indices[place] > index;
}

/* Puts an entry at `place` or below it, in a heap of `count` entries. */
static void sift_down(heap h, int64_t count, int64_t place, uint64_t key, int64_t index) {
    for (int64_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && comes_later(h, child + 1, h.keys[child], h.indices[child]);
        if (!comes_later(h, child, key, index)) break;
        h.keys[place] = h.keys[child];
        h.indices[place] = h.indices[child];
    }
    h.keys[place] = key;
    h.indices[place] = index;
}

static void select_row(const top_k_job *job, int64_t row) {
    const strided *x = &job->problem->operands[0];
    const int64_t k = job->k;
    const uint64_t flip = job->problem->attrs[SORT_DESCENDING] ? UINT64_MAX : 0;
    heap h = {(uint64_t *)job->problem->scratch + row * k,
              (int64_t *)job->problem->results[0] + row * k};
    for (int64_t i = k - 1; i >= 0; i--) sift_down(h, k, i, sort_key(x, row, i) ^ flip, i);
    for (int64_t i = k; i < job->length; i++) {
        uint64_t key = sort_key(x, row, i) ^ flip;
        if (key < h.keys[0]) sift_down(h, k, 0, key, i);
    }
    for (int64_t last = k - 1; last > 0; last--) {
        int64_t latest = h.indices[0];
        sift_down(h, last, 0, h.keys[last], h.indices[last]);
        h.indices[last] = latest;
    }
}

static void top_k_task(void *context, int64_t task, int thread) {
    (void)thread;
    const top_k_job *job = context;
    int64_t first = task * job->task_rows;
    for (int64_t row = first; row < int_min(first + job->task_rows, job->rows); row++)
        select_row(job, row);
}

static void top_k_run(const cpu_context *cpu, const kernel_problem *problem) {
    const int64_t *shape = problem->operands[0].shape;
    top_k_job job = {problem, shape[0], shape[1], problem->attrs[TOP_K_COUNT], 0};
    if (job.k == 0) return;
    job.task_rows = ceil_div(TASK_ENTRIES, job.length);
    pool_run(cpu->pool, ceil_div(job.rows, job.task_rows), top_k_task, &job);
}

const cpu_kernel top_k_on_cpu = {.run = top_k_run};
