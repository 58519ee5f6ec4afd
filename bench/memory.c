/* The memory workload: a large quantised model loads and generates in one new process, and takes a
 * step of LoRA in another. */
#include "bench.h"

#include <math.h>

enum { PROMPT = 512, STEPS = 16, RECORD = 64 };

static void measure_generating(fresh_job job) {
    report_section("memory, %s, generating", job.source.label);
    job.wanted = (requests){1, PROMPT, 0, STEPS};
    fresh_result result = fresh_process_run(&job);
    pli_throughput done = result.done;
    report_cost("parameters", result.sizes.parameters / 1e9, "billion", 0);
    report_cost("loading", result.load_seconds, "s", 0);
    report_cost("prefill 512", (double)done.prefill_tokens / done.prefill_seconds, "tokens/s", 0);
    report_cost("decode at 512", (double)done.decode_tokens / done.decode_seconds, "tokens/s", 0);
    report_peak_memory(&job, &result);
}

static void measure_training(fresh_job job) {
    report_section("memory, %s, a LoRA step on %d tokens", job.source.label, RECORD);
    job.wanted = (requests){1, RECORD, 0, 0};
    job.trains = true;
    fresh_result result = fresh_process_run(&job);
    pli_train_progress step = result.step;
    must((isfinite(step.loss) && isfinite(step.gradient_norm) && step.gradient_norm > 0) ||
         !pli_fail(PLI_ERROR_ARGUMENT, "the LoRA step has a loss of %g, and a gradient norm of %g",
                   step.loss, step.gradient_norm));
    report_cost("loss", step.loss, "", 0);
    report_cost("the step", step.seconds, "s", 0);
    report_cost("peak memory", result.peak_bytes / 1e6, "MB", 0);
}

void bench_memory(const bench_options *options) {
    const char *list = precisions_chosen(options, "Q4_K_M");
    for (precision kind; precision_next(&list, &kind);) {
        fresh_job job = {.source = model_prepare(options, "qwen3-4b", 1, &kind),
                         .profiles = options->profiles};
        measure_generating(job);
        measure_training(job);
    }
}
