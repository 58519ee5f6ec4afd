/* The train workload: one epoch of AdamW on a small Llama, in unsorted batches of eight rows. */
#include "bench.h"

#include "base/memory.h"

#include <stdio.h>

static const llama_shape shape = {
    .width = 256, .layers = 4, .heads = 4, .kv_heads = 4, .mlp = 768, .vocabulary = 4096};

static const int lengths[] = {
#include "train_lengths.inc"
};

/* The backward pass is twice the forward one. Work that is done again does not count. */
static double epoch_flops(void) {
    double flops = 0;
    for (int i = 0; i < COUNT_OF(lengths); i++)
        flops += 3 * (lengths[i] - 1) * forward_flops(&shape, lengths[i] / 2.0, 1);
    return flops;
}

static pli_train_summary train_epoch(const bench_options *options, const model_folder *folder) {
    pli_model *model =
        pli_model_load(folder->path, &(pli_model_options){.size = sizeof(pli_model_options),
                                                          .threads = options->threads,
                                                          .from_scratch = true});
    must(model);
    pli_data *data = pli_data_new();
    for (int i = 0; i < COUNT_OF(lengths); i++) add_random_record(data, &shape, i, lengths[i]);
    pli_train_summary summary = {.size = sizeof summary};
    must(!pli_train(model, data,
                    &(pli_train_options){.size = sizeof(pli_train_options), .keep_order = true},
                    &summary));
    pli_data_free(data);
    pli_model_free(model);
    return summary;
}

void bench_train(const bench_options *options, pli_ceilings *machine) {
    model_folder folder;
    model_folder_new(&folder, &shape);
    series epochs = {0};
    int64_t compiles = pli_compile_count();
    double compile_seconds = pli_compile_seconds();
    for (int round = 0; round < options->rounds; round++) {
        double flops = pli_measure_flops(machine);
        pli_train_summary done = train_epoch(options, &folder);
        double tokens = (double)done.record_tokens;
        series_add(&epochs, tokens / done.seconds,
                   (flops + pli_measure_flops(machine)) / 2 / epoch_flops() * tokens);
    }
    printf("train, f32: %d compile in %.2f s\n",
           (int)(pli_compile_count() - compiles) / options->rounds,
           (pli_compile_seconds() - compile_seconds) / options->rounds);
    series_print(&epochs, "one epoch", "FMA rate");
    model_folder_remove(&folder);
}
