/* The generate workload: a model of SmolLM2-135M's shape, with random weights, loaded from a folder
 * and run through the same functions as `pliant generate`. */
#include "bench.h"

#include "base/arena.h"
#include "base/memory.h"
#include "base/scalar.h"

#include <stdio.h>

enum {
    WIDTH = 576,
    LAYERS = 30,
    HEADS = 9,
    KV_HEADS = 3,
    KV_WIDTH = WIDTH / HEADS * KV_HEADS,
    MLP = 1536,
    VOCABULARY = 49152
};
enum { PREFILL = 512, DECODE = 64, DEEP = 4096, ROWS = 16, MEAN_DEPTH = 256 };

static const struct {
    const char *name;
    int64_t shape[2];
} layer_tensors[] = {
    {"self_attn.q_proj", {WIDTH, WIDTH}},    {"self_attn.k_proj", {KV_WIDTH, WIDTH}},
    {"self_attn.v_proj", {KV_WIDTH, WIDTH}}, {"self_attn.o_proj", {WIDTH, WIDTH}},
    {"mlp.gate_proj", {MLP, WIDTH}},         {"mlp.up_proj", {MLP, WIDTH}},
    {"mlp.down_proj", {WIDTH, MLP}},         {"input_layernorm", {WIDTH}},
    {"post_attention_layernorm", {WIDTH}},
};

static const llama_shape model_shape = {WIDTH, LAYERS, HEADS, KV_HEADS, MLP, VOCABULARY};

/* Each matrix is a different stretch of one pool of random numbers. */
static void write_weights(const char *path) {
    enum { COUNT = 2 + LAYERS * COUNT_OF(layer_tensors), POOL = VOCABULARY * WIDTH };
    static const int64_t table_shape[] = {VOCABULARY, WIDTH};
    arena memory = {0};
    uint16_t *noise = ARENA_NEW(&memory, uint16_t, POOL), ones[WIDTH];
    must(noise);
    for (int i = 0; i < POOL; i++)
        noise[i] = f32_to_bf16((float)(random_bits(0, i) % 1000) * 7e-5F);
    for (int i = 0; i < WIDTH; i++) ones[i] = f32_to_bf16(1);
    const char *names[COUNT] = {"model.embed_tokens.weight", "model.norm.weight"};
    pli_tensor tensors[COUNT] = {{noise, PLI_BF16, 2, table_shape, NULL},
                                 {ones, PLI_BF16, 1, table_shape + 1, NULL}};
    for (int i = 2; i < COUNT; i++) {
        char name[NAME_MAX];
        int layer = (i - 2) / COUNT_OF(layer_tensors), kind = (i - 2) % COUNT_OF(layer_tensors);
        const int64_t *shape = layer_tensors[kind].shape;
        snprintf(name, sizeof name, "model.layers.%d.%s.weight", layer, layer_tensors[kind].name);
        names[i] = arena_string(&memory, name);
        tensors[i] = (pli_tensor){shape[1] ? noise + i * 77777 : ones, PLI_BF16, shape[1] ? 2 : 1,
                                  shape, NULL};
    }
    must(!pli_tensor_file_write(path, COUNT, names, tensors));
    arena_free(&memory);
}

typedef struct {
    const char *name;
    pli_dtype dtype;
    double weight_bytes, cache_bytes;
} precision;

static const precision precisions[] = {
    {"bf16", PLI_BF16, 2, 2}, {"f32", PLI_F32, 4, 4}, {"int8", PLI_NO_DTYPE, 1.0625, 2}};

static double bytes_per_token(double depth, const precision *kind) {
    return (layer_weights(&model_shape) + (double)VOCABULARY * WIDTH) * kind->weight_bytes +
           2.0 * LAYERS * KV_WIDTH * depth * kind->cache_bytes;
}

/* Prompts of `shortest`, `shortest + step` and so on tokens, each followed by `steps` decode steps.
 */
static pli_throughput run(pli_model *model, int rows, int shortest, int step, int steps) {
    pli_data *data = pli_data_new();
    for (int row = 0; row < rows; row++)
        add_random_record(data, &model_shape, row, shortest + row * step);
    pli_generate_options options = {.size = sizeof options,
                                    .batch_size = rows,
                                    .max_tokens = PLI_SET(steps + 1),
                                    .temperature = PLI_SET(0),
                                    .ignore_eos = true};
    pli_throughput done = {.size = sizeof done};
    must(!pli_generate(model, data, &options, &done));
    pli_data_free(data);
    return done;
}

static double decode_rate(pli_throughput done) {
    return (double)done.decode_tokens / done.decode_seconds;
}

static void measure(const bench_options *options, pli_ceilings *machine, const char *folder,
                    const precision *kind) {
    int64_t compiles = pli_compile_count();
    double compile_seconds = pli_compile_seconds();
    pli_model *model =
        pli_model_load(folder, &(pli_model_options){.size = sizeof(pli_model_options),
                                                    .weights = kind->dtype,
                                                    .int8 = !kind->dtype,
                                                    .threads = options->threads});
    must(model && !pli_model_prepare(model));
    run(model, 1, PREFILL, 0, 1);
    series prefill = {0}, empty = {0}, middle = {0}, deep = {0}, batch = {0};
    for (int round = 0; round < options->rounds; round++) {
        double bandwidth = pli_measure_bandwidth(machine),
               rate = decode_rate(run(model, 1, 1, 0, DECODE));
        series_add(&empty, rate,
                   (bandwidth + pli_measure_bandwidth(machine)) / 2 /
                       bytes_per_token(DECODE / 2.0, kind));
        double flops = pli_measure_flops(machine);
        pli_throughput done = run(model, 1, PREFILL, 0, DECODE);
        series_add(&middle, decode_rate(done),
                   pli_measure_bandwidth(machine) / bytes_per_token(PREFILL + DECODE / 2.0, kind));
        series_add(&prefill, (double)done.prefill_tokens / done.prefill_seconds,
                   (flops + pli_measure_flops(machine)) / 2 /
                       forward_flops(&model_shape, (PREFILL + 1) / 2.0, 1.0 / PREFILL));
        if (round > 0 || kind->dtype != PLI_BF16)
            continue; /* these two are mostly their long prompts */
        rate = decode_rate(run(model, 1, DEEP, 0, DECODE));
        series_add(&deep, rate,
                   pli_measure_bandwidth(machine) / bytes_per_token(DEEP + DECODE / 2.0, kind));
        rate = decode_rate(run(model, ROWS, MEAN_DEPTH / ROWS, 2 * MEAN_DEPTH / ROWS, DECODE));
        series_add(&batch, rate,
                   pli_measure_flops(machine) /
                       forward_flops(&model_shape, MEAN_DEPTH + DECODE / 2.0, 1));
    }
    printf("generate, %s: %d compile in %.2f s\n", kind->name,
           (int)(pli_compile_count() - compiles), pli_compile_seconds() - compile_seconds);
    series_print(&prefill, "prefill 512", "FMA rate");
    series_print(&empty, "decode", "bandwidth");
    series_print(&middle, "decode at 512", "bandwidth");
    if (deep.count) series_print(&deep, "decode at 4096 (once)", "bandwidth");
    if (batch.count) series_print(&batch, "decode, 16 rows (once)", "FMA rate");
    pli_model_free(model);
}

void bench_generate(const bench_options *options, pli_ceilings *machine) {
    model_folder folder;
    model_folder_new(&folder, &model_shape);
    write_weights(folder.weights);
    for (int i = 0; i < COUNT_OF(precisions); i++)
        measure(options, machine, folder.path, &precisions[i]);
    model_folder_remove(&folder);
}
