/* The many-cores workload: how well each kernel's tasks would fill 16 and 64 cores.
 *
 * Each job's tasks run one at a time, and are timed. They are dealt to imaginary threads as the
 * pool would deal them, and the job's span is the time of the thread that finishes last. The spans
 * bound the speed-up. They leave out memory bandwidth and the cost of starting a job.
 *
 * Linear attention deals its own tasks, and so counts here as if it had only one. */
#include "bench.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/pool.h"

#include <math.h>
#include <string.h>

enum { PROMPT = 512, STEPS = 8, ROWS = 16, MAX_KERNELS = 128, KERNELS_SHOWN = 12 };

typedef struct {
    char label[96];
    double launches, jobs, tasks;
    double work, saved; /* seconds; `saved` is the work less the span */
} census;

static census kernels[MAX_KERNELS], current;
static int kernel_count;
static bool is_counting;

/* The linker sends the library's calls of pool_run to the second of these. */
void real_pool_run(thread_pool *pool, int64_t count, pool_task *task,
                   void *context) __asm__("__real_pool_run");
void counted_pool_run(thread_pool *pool, int64_t count, pool_task *task,
                      void *context) __asm__("__wrap_pool_run");

void counted_pool_run(thread_pool *pool, int64_t count, pool_task *task, void *context) {
    if (!is_counting || pool_threads(pool) == 1 || count <= 1) {
        real_pool_run(pool, count, task, context);
        return;
    }
    const int threads = (int)fmin(pool_threads(pool), (double)count);
    int64_t next[POOL_MAX_THREADS] = {0}, end[POOL_MAX_THREADS] = {0};
    double busy[POOL_MAX_THREADS] = {0}, span = 0;
    for (int64_t i = 0, begin = 0; i < threads; i++) {
        next[i] = begin;
        end[i] = begin += count / threads + (i < count % threads);
    }
    for (int64_t done = 0; done < count; done++) {
        int idlest = 0;
        for (int i = 1; i < threads; i++)
            if (busy[i] < busy[idlest]) idlest = i;
        int owner = idlest;
        while (next[owner] == end[owner]) owner = (owner + 1) % threads;
        const double start = clock_seconds();
        task(context, next[owner]++, idlest);
        const double seconds = clock_seconds() - start;
        busy[idlest] += seconds;
        span = fmax(span, busy[idlest]);
        current.work += seconds;
    }
    current.saved -= span;
    for (int i = 0; i < threads; i++) current.saved += busy[i];
    current.jobs++;
    current.tasks += (double)count;
}

static void add_to(census *total, const census *part) {
    total->launches += part->launches;
    total->jobs += part->jobs;
    total->tasks += part->tasks;
    total->work += part->work;
    total->saved += part->saved;
}

static void add_launch(void *context, const pli_kernel_profile *launch) {
    (void)context;
    snprintf(current.label, sizeof current.label, "%s %s", launch->kind, launch->form);
    int i = 0;
    while (i < kernel_count && strcmp(kernels[i].label, current.label) != 0) i++;
    if (i == MAX_KERNELS) strcpy(kernels[--i].label, "others");
    if (i == kernel_count)
        memcpy(kernels[kernel_count++].label, current.label, sizeof current.label);
    /* The dealing is not the kernel's time. A launch without a job is all one task. */
    if (!current.jobs) current.work = launch->seconds;
    current.launches = 1;
    add_to(&kernels[i], &current);
    current = (census){0};
}

static double span_of(const census *c) { return c->work - c->saved; }

static int longer_span_first(const void *a, const void *b) {
    return (span_of(b) > span_of(a)) - (span_of(b) < span_of(a));
}

static void begin_census(void) {
    memset(kernels, 0, sizeof kernels);
    kernel_count = 0;
    current = (census){0};
    pli_set_profile_callback(add_launch, NULL);
}

/* `alone` is the time on one thread, which the first census of each measure sets. Smaller tasks
 * repeat some work, so the speed-up is taken against that. */
static void end_census(const char *name, int steps, bool prints_kernels, double *alone) {
    pli_set_profile_callback(NULL, NULL);
    census all = {0};
    for (int i = 0; i < kernel_count; i++) add_to(&all, &kernels[i]);
    if (!all.jobs) {
        *alone = all.work;
        return;
    }
    char figure[64];
    snprintf(figure, sizeof figure, "%s, speed-up", name);
    report_cost(figure, *alone / span_of(&all), "times", 0);
    snprintf(figure, sizeof figure, "%s, jobs in a step", name);
    report_cost(figure, all.jobs / steps, "", 0);
    if (!prints_kernels) return;
    qsort(kernels, (size_t)kernel_count, sizeof *kernels, longer_span_first);
    printf("%10s %9s %9s %9s  %s\n", "of span", "us each", "tasks", "speed-up", "kernel");
    for (const census *k = kernels; k < kernels + kernel_count && k < kernels + KERNELS_SHOWN; k++)
        printf("%9.1f%% %9.1f %9.0f %9.1f  %s\n", 100 * span_of(k) / span_of(&all),
               1e6 * span_of(k) / k->launches, k->jobs ? k->tasks / k->launches : 1,
               k->work / span_of(k), k->label);
}

/* Returns how many rows got a token. */
static int step(pli_generator *generator) {
    int rows = 0;
    must(!pli_generator_step(generator));
    while (pli_generator_next_update(generator)) rows++;
    return rows;
}

/* The first pass touches the cache's pages and every thread's workspace. */
static void count_generating(const bench_options *options, pli_model *model, int rows,
                             double alone[2]) {
    const model_sizes sizes = model_sizes_of(model);
    pli_generator *generator =
        pli_generator_new(model, &(pli_generator_options){sizeof(pli_generator_options),
                                                          .batch_size = ROWS, .chunk = PROMPT});
    must(generator);
    generate(generator, &sizes, (requests){1, PROMPT, 0, 1});
    pli_request_options request = {sizeof request, .max_tokens = PLI_SET(STEPS + 1),
                                   .temperature = PLI_SET(0), .ignore_eos = true};
    for (int row = 0; row < rows; row++) {
        int32_t *ids = random_ids(&sizes, 1 + row, PROMPT / rows);
        must(!pli_generator_submit(generator, ids, (size_t)(PROMPT / rows), &request, NULL));
        mem_free(ids);
    }
    begin_census();
    for (int waiting = rows; waiting > 0;) waiting -= step(generator);
    if (rows == 1) end_census("prefill 512", 1, options->profiles, &alone[0]);
    begin_census();
    for (int i = 0; i < STEPS; i++) step(generator);
    end_census(rows == 1 ? "decode at 512" : "16 rows", STEPS, options->profiles, &alone[1]);
    pli_generator_free(generator);
}

void bench_many_cores(const bench_options *options) {
    static const int thread_counts[] = {1, 16, 64};
    double one_row[2] = {0}, many_rows[2] = {0};
    const char *list = precisions_chosen(options, "bf16");
    for (precision kind; precision_next(&list, &kind);)
        for (int i = 0; i < COUNT_OF(thread_counts); i++) {
            model_source source = model_prepare(options, "llama1024", 1, &kind);
            source.threads = thread_counts[i];
            pli_model *model = model_load(&source);
            if (source.threads > 1)
                report_section("many-cores, %s, %d threads, estimated", source.label,
                               source.threads);
            is_counting = true;
            count_generating(options, model, 1, one_row);
            if (measure_chosen(options, "rows", true))
                count_generating(options, model, ROWS, many_rows);
            is_counting = false;
            pli_model_free(model);
        }
}
