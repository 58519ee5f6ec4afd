/* The generate workload: a model with random weights, loaded from a folder and run on the same
 * continuous batch as `pliant generate`. */
#include "bench.h"

enum { PREFILL = 512, DECODE = 64, DEEP = 4096, ROWS = 16, MEAN_DEPTH = 256 };

typedef struct {
    const bench_options *options;
    const model_folder *folder;
    int weights;
    pli_model *model;
} subject;

static pli_generator *generator_for(const subject *s, int chunk) {
    pli_generator_options options = {.size = sizeof options, .batch_size = ROWS, .chunk = chunk};
    pli_generator *generator = pli_generator_new(s->model, &options);
    must(generator);
    return generator;
}

/* With no prompt remembered, and all of them in one step, so that each later step has every row. */
static pli_throughput generate_afresh(const subject *s, requests wanted) {
    pli_generator *generator = generator_for(s, ROWS * MEAN_DEPTH);
    pli_throughput done = generate(generator, s->folder, wanted);
    pli_generator_free(generator);
    return done;
}

static double decode_rate(pli_throughput done) {
    return (double)done.decode_tokens / done.decode_seconds;
}

static void measure_prefill(const subject *s) {
    series rates = {0};
    double flops = forward_flops(s->folder, (PREFILL + 1) / 2.0, 1.0 / PREFILL);
    generate_afresh(s, (requests){1, PREFILL, 0, 1});
    for (int round = 0; round < s->options->rounds; round++) {
        double before = pli_measure_flops(s->options->machine);
        pli_throughput done = generate_afresh(s, (requests){1, PREFILL, 0, 0});
        series_add(&rates, (double)done.prefill_tokens / done.prefill_seconds,
                   (before + pli_measure_flops(s->options->machine)) / 2 / flops);
    }
    report_rate("prefill 512", &rates, "tokens/s", "FMA rate", 0.8);
}

/* The generator remembers the prompt, so it is computed only before the first round. */
static void measure_decode(const subject *s, const char *name, int depth) {
    series rates = {0};
    double bytes = weight_bytes(s->folder, s->weights) +
                   cache_bytes(s->folder, s->weights, depth + DECODE / 2.0);
    pli_generator *generator = generator_for(s, 0);
    generate(generator, s->folder, (requests){1, depth, 0, 1});
    for (int round = 0; round < s->options->rounds; round++) {
        double before = pli_measure_bandwidth(s->options->machine);
        double rate = decode_rate(generate(generator, s->folder, (requests){1, depth, 0, DECODE}));
        series_add(&rates, rate, (before + pli_measure_bandwidth(s->options->machine)) / 2 / bytes);
    }
    pli_generator_free(generator);
    report_rate(name, &rates, "tokens/s", "bandwidth", 0.85);
}

static void measure_rows(const subject *s, int rounds) {
    series rates = {0};
    requests mixed = {ROWS, MEAN_DEPTH / ROWS, 2 * MEAN_DEPTH / ROWS, DECODE};
    double flops = forward_flops(s->folder, MEAN_DEPTH + DECODE / 2.0, 1);
    for (int round = 0; round < rounds; round++) {
        double rate = decode_rate(generate_afresh(s, mixed));
        series_add(&rates, rate, pli_measure_flops(s->options->machine) / flops);
    }
    report_rate("decode of 16 rows", &rates, "tokens/s", "FMA rate", 0.6);
}

static void measure(const bench_options *options, const model_folder *folder, int weights) {
    int64_t compiles = pli_compile_count();
    double compile_seconds = pli_compile_seconds();
    subject s = {options, folder, weights, model_load(folder, weights, options->threads)};
    report_section("generate, %s, %s", options->shape, precisions[weights].name);
    measure_prefill(&s);
    measure_decode(&s, "decode", 1);
    measure_decode(&s, "decode at 512", PREFILL);
    if (options->long_run || weights == BF16) { /* these two are mostly their long prompts */
        measure_decode(&s, "decode at 4096", DEEP);
        measure_rows(&s, options->long_run ? options->rounds : 1);
    }
    report_cost("compiles", (double)(pli_compile_count() - compiles), "", 1);
    report_cost("compiling", pli_compile_seconds() - compile_seconds, "s", 0);
    pli_model_free(s.model);
}

void bench_generate(const bench_options *options) {
    model_folder folder;
    model_folder_new(&folder, options->shape, 1);
    for (int weights = 0; weights < PRECISIONS; weights++)
        if (chosen(options, weights)) measure(options, &folder, weights);
    model_folder_remove(&folder);
}
