/* The train workload, one epoch of AdamW on a small Llama in unsorted batches of eight rows; and
 * fine-tuning, on the first of those batches. */
#include "bench.h"

#include "base/memory.h"

enum { ROWS = 8, FINE_TUNING_BATCHES = 3 };

static const int lengths[] = {
#include "train_lengths.inc"
};

/* The backward pass is twice the forward one, less the gradients of frozen weights. An adapter's
 * own arithmetic, and work that is done again, do not count. */
static double needed_flops(const model_sizes *sizes, int records, bool frozen) {
    double flops = 0;
    for (int i = 0; i < records; i++)
        flops += (lengths[i] - 1) * (3 * forward_flops(sizes, (depths){1, lengths[i] - 1}, 1) -
                                     (frozen ? 2 * sizes->used_weights : 0));
    return flops;
}

/* Frees the model. */
static pli_train_summary train(pli_model *model, const model_sizes *sizes, int records, bool lora) {
    must(!lora || !pli_model_add_adapter(model, NULL));
    pli_data *data = random_records(sizes, records, lengths);
    pli_train_options settings = {.size = sizeof settings, .batch_size = ROWS, .keep_order = true};
    pli_train_summary summary = {.size = sizeof summary};
    must(!pli_train(model, data, &settings, &summary));
    pli_data_free(data);
    pli_model_free(model);
    return summary;
}

static void measure(const bench_options *options, const model_source *source, int records,
                    bool lora, double target) {
    series rates = {0}, compiles = {0}, compiling = {0};
    pli_train_summary done = {0};
    arithmetic_ceiling arithmetic = {0};
    report_profile_begin(options);
    for (int round = 0; round < options->rounds; round++) {
        pli_model *model = model_load(source);
        model_sizes sizes = model_sizes_of(model);
        arithmetic = model_ceiling(model);
        int64_t count = pli_compile_count();
        double seconds = pli_compile_seconds(), before = arithmetic.measure(options->machine);
        done = train(model, &sizes, records, lora);
        double flops = (before + arithmetic.measure(options->machine)) / 2;
        double tokens = (double)done.record_tokens;
        series_add(&rates, tokens / done.seconds,
                   flops / needed_flops(&sizes, records, lora) * tokens);
        series_add(&compiles, (double)(pli_compile_count() - count), 0);
        series_add(&compiling, pli_compile_seconds() - seconds, 0);
    }
    report_rate("real tokens", &rates, "tokens/s", arithmetic.name, target);
    report_costs("compiles", &compiles, "", 1);
    report_costs("compiling", &compiling, "s", 0);
    report_cost("state and scratch", (double)(done.state_bytes + done.scratch_bytes) / 1e6, "MB",
                0);
    report_profile_end(options);
}

void bench_train(const bench_options *options) {
    bench_options fixed = {.threads = options->threads};
    model_source source = model_prepare(&fixed, "small", 1, &(precision){.dtype = PLI_F32});
    report_section("train");
    measure(options, &source, COUNT_OF(lengths), false, 0.7);
}

/* bf16 stands for mixed precision. Quantised weights stay packed, and so take only an adapter. */
void bench_fine_tune(const bench_options *options) {
    const char *list = precisions_chosen(options, "bf16,int4");
    for (precision kind; precision_next(&list, &kind);) {
        bench_options own = *options;
        if (kind.dtype == PLI_BF16 && !own.compute) own.compute = PLI_COMPUTE_BF16;
        model_source source = model_prepare(&own, "smollm2", 1, &kind);
        for (int lora = !kind.dtype; lora < 2; lora++) {
            if (!measure_chosen(options, lora ? "lora" : "full", true)) continue;
            report_section("fine-tune, %s, %s", source.label, lora ? "LoRA" : "full");
            measure(options, &source, FINE_TUNING_BATCHES * ROWS, lora, 0);
        }
    }
}
