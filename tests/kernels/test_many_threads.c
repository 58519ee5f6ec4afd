/* A product of one row is divided evenly among 16 and 64 threads. Its epilogue sees each task. */
#include "base/memory.h"
#include "kernels/kernels.h"
#include "support/testing.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { DEPTH = 1024, MOST_COLUMNS = 4864 };

typedef struct {
    _Atomic int64_t tasks, columns, widest;
} division;

static void note_task(void *context, int64_t row_begin, int64_t row_end, int64_t column_begin,
                      int64_t column_end, const float *block, int64_t block_stride) {
    (void)row_begin, (void)row_end, (void)block, (void)block_stride;
    division *d = context;
    const int64_t width = column_end - column_begin;
    d->tasks++;
    d->columns += width;
    for (int64_t seen = 0; seen < width;)
        if (atomic_compare_exchange_weak(&d->widest, &seen, width)) break;
}

static void check(const cpu_context *cpu, void *zeros, pli_dtype dtype, weight_format format,
                  int64_t columns) {
    division d = {0};
    matmul_problem problem = {strided_matrix((matrix){zeros, dtype, 1, DEPTH, DEPTH, 1}),
                              strided_matrix((matrix){zeros, dtype, DEPTH, columns, PANEL, 1}),
                              .epilogue = note_task, .context = &d};
    problem.right.panel_stride = PANEL * DEPTH;
    problem.right.format = format;
    matmul_run(cpu, &problem, 1);
    const int64_t threads = pool_threads(cpu->pool), panels = columns / PANEL;
    assert_int_equal(d.columns, columns);
    assert_true(d.tasks >= int_min(threads, panels));
    assert_true(ceil_div(d.tasks, threads) * d.widest <= ceil_div(panels, threads) * PANEL);
}

TEST(no_thread_gets_more_than_its_share_of_the_panels) {
    static const int64_t widths[] = {576, 1024, 1536, 3072, MOST_COLUMNS};
    void *zeros = mem_zeroed(MOST_COLUMNS, DEPTH * sizeof(float));
    for (int threads = 16; threads <= 64; threads *= 4) {
        cpu_context cpu = {isa_select(), pool_new(threads), NULL, matmul_workspace_floats()};
        cpu.workspace = aligned_alloc(
            CACHE_LINE, (size_t)round_up((threads + 1) * cpu.workspace_floats * 4, CACHE_LINE));
        for (int i = 0; i < COUNT_OF(widths); i++) {
            check(&cpu, zeros, PLI_F32, 0, widths[i]);
            check(&cpu, zeros, PLI_BF16, 0, widths[i]);
            check(&cpu, zeros, PLI_F32, 8 | FORMAT_INT8_ACTIVATIONS, widths[i]);
            check(&cpu, zeros, PLI_F32, 4 | FORMAT_INT8_ACTIVATIONS, widths[i]);
        }
        free(cpu.workspace);
        pool_free(cpu.pool);
    }
    mem_free(zeros);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_thread_gets_more_than_its_share_of_the_panels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
