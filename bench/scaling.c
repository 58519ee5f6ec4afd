/* The scaling workload: ten times the prompt, the batch and the layers. Time should grow as the
 * arithmetic does, so the share of the ceiling should hold; memory should grow as the weights and
 * the live cache do. */
#include "bench.h"

#include "base/memory.h"

enum { FACTOR = 10, PROMPT = 512, ROWS = 16, ROW_PROMPT = 32, STEPS = 16 };

static void measure(const bench_options *options, const char *name, const fresh_job *job) {
    pli_model *model = model_load(&job->source);
    arithmetic_ceiling arithmetic = model_ceiling(model);
    report_section("scaling, %s, %s: %d layers, prompts %d x %d", job->source.label, name,
                   model_sizes_of(model).layers, job->wanted.rows, job->wanted.shortest);
    pli_model_free(model);
    int prompt = job->wanted.shortest;
    depths decoded = {prompt + 1, prompt + STEPS};
    double before = arithmetic.measure(options->machine);
    fresh_result result = fresh_process_run(job);
    pli_throughput done = result.done;
    const model_sizes *sizes = &result.sizes;
    double bandwidth = pli_measure_bandwidth(options->machine);
    double flops = (before + arithmetic.measure(options->machine)) / 2;
    double bytes = weight_bytes_read(sizes, 1) + cache_bytes(sizes, decoded);
    bool lone = job->wanted.rows == 1;
    series prefill = {0}, decode = {0};
    series_add(&prefill, (double)done.prefill_tokens / done.prefill_seconds,
               flops / forward_flops(sizes, (depths){1, prompt}, 1.0 / prompt));
    series_add(&decode, (double)done.decode_tokens / done.decode_seconds,
               lone ? bandwidth / bytes : flops / forward_flops(sizes, decoded, 1));

    report_rate("prefill", &prefill, "tokens/s", arithmetic.name, 0);
    report_rate("decode", &decode, "tokens/s", lone ? "bandwidth" : arithmetic.name, 0);
    report_cost("compiling", result.compile_seconds, "s", 0);
    report_peak_memory(job, &result);
}

void bench_scaling(const bench_options *options) {
    const struct {
        const char *name;
        requests wanted;
    } cases[] = {
        {"usual prompt", {1, PROMPT, 0, STEPS}},
        {"long prompt", {1, FACTOR * PROMPT, 0, STEPS}},
        {"usual batch", {ROWS, ROW_PROMPT, 0, STEPS}},
        {"large batch", {FACTOR * ROWS, ROW_PROMPT, 0, STEPS}},
    };
    must(!options->model || !pli_fail(PLI_ERROR_ARGUMENT, "scaling needs a shape, not --model"));
    const char *list = precisions_chosen(options, "bf16");
    for (precision kind; precision_next(&list, &kind);) {
        fresh_job job = {.source = model_prepare(options, "smollm2", 1, &kind),
                         .profiles = options->profiles};
        for (int i = 0; i < COUNT_OF(cases); i++) {
            job.wanted = cases[i].wanted;
            measure(options, cases[i].name, &job);
        }
        job.source = model_prepare(options, "smollm2", FACTOR, &kind);
        job.wanted = cases[0].wanted;
        measure(options, "deep model", &job);
    }
}
