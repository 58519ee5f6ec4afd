/* From the start of a process to its first token, with the model's file in the page cache; and the
 * peak memory of a process that prefills 512 tokens and decodes 64. */
#include "bench.h"

void bench_start(const bench_options *options) {
    fresh_job job = {.threads = options->threads};
    model_folder_new(&job.folder, options->shape, 1);
    for (job.weights = 0; job.weights < PRECISIONS; job.weights++) {
        if (!chosen(options, job.weights)) continue;
        report_section("start, %s, %s", options->shape, precisions[job.weights].name);
        series cold = {0}, warm = {0};
        job.wanted = (requests){.rows = 1, .shortest = 8};
        for (int round = 0; round < options->rounds; round++) {
            job.program_cache++;
            series_add(&cold, fresh_process_run(&job).seconds, 0);
            series_add(&warm, fresh_process_run(&job).seconds, 0);
        }
        report_costs("first token, empty program cache", &cold, "s", 2);
        report_costs("first token, warm program cache", &warm, "s", 0.5);
        job.program_cache++;
        job.wanted = (requests){.rows = 1, .shortest = 512, .steps = 64};
        fresh_result result = fresh_process_run(&job);
        report_peak_memory(&job, &result);
    }
    model_folder_remove(&job.folder);
}
