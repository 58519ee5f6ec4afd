/* The start workload: the time from a process's start to its first token, with the model's file in
 * the page cache, and the peak memory of a process that prefills 512 tokens and decodes 64. */
#include "bench.h"

static void empty_program_cache(fresh_job *job) {
    static int count;
    snprintf(job->program_cache, sizeof job->program_cache, "%s/programs%d", scratch_folder(),
             count++);
}

void bench_start(const bench_options *options) {
    const char *list = precisions_chosen(options, "bf16,f32,int8,int4");
    for (precision kind; precision_next(&list, &kind);) {
        fresh_job job = {.source = model_prepare(options, "smollm2", 1, &kind),
                         .wanted = {.rows = 1, .shortest = 8}};
        report_section("start, %s", job.source.label);
        series cold = {0}, warm = {0};
        for (int round = 0; round < options->rounds; round++) {
            empty_program_cache(&job);
            series_add(&cold, fresh_process_run(&job).seconds, 0);
            series_add(&warm, fresh_process_run(&job).seconds, 0);
        }
        report_costs("first token, empty program cache", &cold, "s", 2);
        report_costs("first token, warm program cache", &warm, "s", 0.5);
        empty_program_cache(&job);
        job.profiles = options->profiles;
        job.wanted = (requests){.rows = 1, .shortest = 512, .steps = 64};
        fresh_result result = fresh_process_run(&job);
        report_peak_memory(&job, &result);
    }
}
