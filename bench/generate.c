/* The generate workload: a model that is loaded from its files, and run on the same continuous
 * batch as `pliant generate`. */
#include "bench.h"

enum { PREFILL = 512, DECODE = 64, DEEP = 4096, ROWS = 16, MEAN_DEPTH = 256 };

typedef struct {
    const bench_options *options;
    pli_model *model;
    model_sizes sizes;
    arithmetic_ceiling arithmetic;
} subject;

static pli_generator *generator_for(const subject *s, int chunk) {
    pli_generator_options options = {.size = sizeof options, .batch_size = ROWS, .chunk = chunk};
    pli_generator *generator = pli_generator_new(s->model, &options);
    must(generator);
    return generator;
}

/* Uses a new generator, so the prefix cache is empty. All prompts are prefilled in one step, so
 * that every decode step has all the rows. */
static pli_throughput generate_afresh(const subject *s, requests wanted) {
    pli_generator *generator = generator_for(s, ROWS * MEAN_DEPTH);
    pli_throughput done = generate(generator, &s->sizes, wanted);
    pli_generator_free(generator);
    return done;
}

static double decode_rate(pli_throughput done) {
    return (double)done.decode_tokens / done.decode_seconds;
}

static double bits_per_weight(const subject *s) {
    return 8 * s->sizes.read_bytes / s->sizes.read_weights;
}

static double arithmetic_rate(const subject *s) {
    return s->arithmetic.measure(s->options->machine);
}

/* The FMA ceiling gives no target for integer or matrix-unit products. Their targets are set
 * against peers. */
static bool runs_on_fma(const subject *s) {
    return !s->sizes.quantized && !s->arithmetic.is_matrix_unit;
}

static void measure_prefill(const subject *s) {
    series rates = {0};
    double flops = forward_flops(&s->sizes, (PREFILL + 1) / 2.0, 1.0 / PREFILL);
    generate_afresh(s, (requests){1, PREFILL, 0, 1});
    report_profile_begin(s->options);
    for (int round = 0; round < s->options->rounds; round++) {
        double before = arithmetic_rate(s);
        pli_throughput done = generate_afresh(s, (requests){1, PREFILL, 0, 0});
        series_add(&rates, (double)done.prefill_tokens / done.prefill_seconds,
                   (before + arithmetic_rate(s)) / 2 / flops);
    }
    report_rate("prefill 512", &rates, "tokens/s", s->arithmetic.name, runs_on_fma(s) ? 0.8 : 0);
    report_profile_end(s->options);
}

/* The prompt stays in the prefix cache, so it is computed only before the first round. */
static void measure_decode(const subject *s, const char *name, int depth) {
    series rates = {0};
    double bytes = s->sizes.read_bytes + s->sizes.cache_bytes * (depth + DECODE / 2.0);
    pli_generator *generator = generator_for(s, 0);
    generate(generator, &s->sizes, (requests){1, depth, 0, 1});
    report_profile_begin(s->options);
    for (int round = 0; round < s->options->rounds; round++) {
        double before = pli_measure_bandwidth(s->options->machine);
        double rate = decode_rate(generate(generator, &s->sizes, (requests){1, depth, 0, DECODE}));
        series_add(&rates, rate, (before + pli_measure_bandwidth(s->options->machine)) / 2 / bytes);
    }
    pli_generator_free(generator);
    double target = bits_per_weight(s) >= 8 ? 0.85 : runs_on_amx() ? 0.75 : 0.7;
    report_rate(name, &rates, "tokens/s", "bandwidth", target);
    report_profile_end(s->options);
}

/* On a matrix unit 16 rows cost little more than one, so one row's rate is the yardstick. */
static void measure_rows(const subject *s, int rounds) {
    series rates = {0};
    requests mixed = {ROWS, MEAN_DEPTH / ROWS, 2 * MEAN_DEPTH / ROWS, DECODE};
    requests lone = {1, MEAN_DEPTH, 0, DECODE};
    bool matrix_unit = s->arithmetic.is_matrix_unit;
    double flops = forward_flops(&s->sizes, MEAN_DEPTH + DECODE / 2.0, 1);
    report_profile_begin(s->options);
    for (int round = 0; round < rounds; round++) {
        double rate = decode_rate(generate_afresh(s, mixed));
        series_add(&rates, rate,
                   matrix_unit ? decode_rate(generate_afresh(s, lone))
                               : arithmetic_rate(s) / flops);
    }
    double target = matrix_unit ? 8 : 0.6;
    report_rate("decode of 16 rows", &rates, "tokens/s",
                matrix_unit ? "one row's rate" : s->arithmetic.name,
                s->sizes.quantized ? 0 : target);
    report_profile_end(s->options);
}

static void measure(const bench_options *options, const model_source *source) {
    int64_t compiles = pli_compile_count();
    double compile_seconds = pli_compile_seconds();
    subject s = {.options = options, .model = model_load(source)};
    s.sizes = model_sizes_of(s.model);
    s.arithmetic = model_ceiling(s.model);
    report_section("generate, %s", source->label);
    report_cost("mean size of a weight", bits_per_weight(&s), "bits", 0);
    if (measure_chosen(options, "prefill", true)) measure_prefill(&s);
    if (measure_chosen(options, "decode", true)) measure_decode(&s, "decode", 1);
    if (measure_chosen(options, "decode-512", true)) measure_decode(&s, "decode at 512", PREFILL);
    /* These two measures spend most of their time on long prompts, so they do not always run. */
    bool slow = options->long_run || (s.sizes.dtype == PLI_BF16 && !s.sizes.quantized);
    if (measure_chosen(options, "decode-4096", slow)) measure_decode(&s, "decode at 4096", DEEP);
    if (measure_chosen(options, "rows", slow))
        measure_rows(&s, options->long_run || options->only ? options->rounds : 1);
    report_cost("compiles", (double)(pli_compile_count() - compiles), "", 1);
    report_cost("compiling", pli_compile_seconds() - compile_seconds, "s", 0);
    pli_model_free(s.model);
}

void bench_generate(const bench_options *options) {
    const char *list = precisions_chosen(options, "bf16,f32,int8,int4");
    for (precision kind; precision_next(&list, &kind);) {
        model_source source = model_prepare(options, "smollm2", 1, &kind);
        measure(options, &source);
    }
}
