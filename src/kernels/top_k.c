/* The first k entries of each row's stable order, with no sort of the rest. A heap holds the best
 * so far, with the worst of them on top, so most entries cost one comparison. */
#include "kernels/top_k.h"

enum { TASK_ENTRIES = 16384 };

typedef struct {
    const kernel_problem *problem;
    int64_t rows, length, k, task_rows;
} top_k_job;

static bool comes_later(top_k_heap h, int64_t place, uint64_t key, int64_t index) {
    return h.keys[place] != key ? h.keys[place] > key : h.indices[place] > index;
}

/* Puts an entry at `place` or below it, in a heap of `count` entries. */
static void sift_down(top_k_heap h, int64_t count, int64_t place, uint64_t key, int64_t index) {
    for (int64_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && comes_later(h, child + 1, h.keys[child], h.indices[child]);
        if (!comes_later(h, child, key, index)) break;
        h.keys[place] = h.keys[child];
        h.indices[place] = h.indices[child];
    }
    h.keys[place] = key;
    h.indices[place] = index;
}

void top_k_select(const strided *x, int64_t row, int64_t k, bool descending, top_k_heap heap) {
    const uint64_t flip = descending ? UINT64_MAX : 0;
    const int64_t length = x->shape[1];
    for (int64_t i = k - 1; i >= 0; i--) sift_down(heap, k, i, sort_key(x, row, i) ^ flip, i);
    for (int64_t i = k; i < length; i++) {
        uint64_t key = sort_key(x, row, i) ^ flip;
        if (key < heap.keys[0]) sift_down(heap, k, 0, key, i);
    }
}

static void order_row(const top_k_job *job, int64_t row) {
    const kernel_problem *problem = job->problem;
    const int64_t k = job->k;
    top_k_heap h = {(uint64_t *)problem->scratch + row * k,
                    (int64_t *)problem->results[0] + row * k};
    top_k_select(&problem->operands[0], row, k, problem->attrs[SORT_DESCENDING], h);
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
        order_row(job, row);
}

static void top_k_run(const cpu_context *cpu, const kernel_problem *problem) {
    const int64_t *shape = problem->operands[0].shape;
    top_k_job job = {problem, shape[0], shape[1], problem->attrs[TOP_K_COUNT], 0};
    if (job.k == 0) return;
    job.task_rows = ceil_div(TASK_ENTRIES, job.length);
    pool_run(cpu->pool, ceil_div(job.rows, job.task_rows), top_k_task, &job);
}

const cpu_kernel top_k_on_cpu = {.run = top_k_run};
