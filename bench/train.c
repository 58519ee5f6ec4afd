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
static double needed_flops(const model_folder *folder, int records, bool frozen) {
    double flops = 0;
    for (int i = 0; i < records; i++)
        flops += (lengths[i] - 1) * (3 * forward_flops(folder, lengths[i] / 2.0, 1) -
                                     (frozen ? forward_flops(folder, 0, 1) : 0));
    return flops;
}

static pli_train_summary train(const bench_options *options, const model_folder *folder,
                               int records, bool lora) {
    pli_model *model = model_load(folder, F32, options->threads);
    must(!lora || !pli_model_add_adapter(model, NULL));
    pli_data *data = pli_data_new();
    for (int i = 0; i < records; i++) {
        int32_t *ids = random_ids(folder, i, lengths[i]);
        must(!pli_data_add_ids(data, ids, (size_t)lengths[i]));
        mem_free(ids);
    }
    pli_train_options settings = {.size = sizeof settings, .batch_size = ROWS, .keep_order = true};
    pli_train_summary summary = {.size = sizeof summary};
    must(!pli_train(model, data, &settings, &summary));
    pli_data_free(data);
    pli_model_free(model);
    return summary;
}

static void measure(const bench_options *options, const model_folder *folder, int records,
                    bool lora, double target) {
    series rates = {0}, compiles = {0}, compiling = {0};
    pli_train_summary done = {0};
    for (int round = 0; round < options->rounds; round++) {
        int64_t count = pli_compile_count();
        double seconds = pli_compile_seconds(), before = pli_measure_flops(options->machine);
        done = train(options, folder, records, lora);
        double flops = (before + pli_measure_flops(options->machine)) / 2;
        double tokens = (double)done.record_tokens;
        series_add(&rates, tokens / done.seconds,
                   flops / needed_flops(folder, records, lora) * tokens);
        series_add(&compiles, (double)(pli_compile_count() - count), 0);
        series_add(&compiling, pli_compile_seconds() - seconds, 0);
    }
    report_rate("real tokens", &rates, "tokens/s", "FMA rate", target);
    report_costs("compiles", &compiles, "", 1);
    report_costs("compiling", &compiling, "s", 0);
    report_cost("state and scratch", (double)(done.state_bytes + done.scratch_bytes) / 1e6, "MB",
                0);
}

void bench_train(const bench_options *options) {
    model_folder folder;
    model_folder_new(&folder, "small", 1);
    report_section("train");
    measure(options, &folder, COUNT_OF(lengths), false, 0.7);
    model_folder_remove(&folder);
}

void bench_fine_tune(const bench_options *options) {
    model_folder folder;
    model_folder_new(&folder, options->shape, 1);
    for (int lora = 0; lora < 2; lora++) {
        report_section("fine-tune, %s, %s", options->shape, lora ? "LoRA" : "full");
        measure(options, &folder, FINE_TUNING_BATCHES * ROWS, lora, 0);
    }
    model_folder_remove(&folder);
}
