/* The generate and families workloads: a model that is loaded from its files, and run on the same
 * continuous batch as `pliant generate`. */
#include "bench.h"

#include "base/memory.h"

enum { PREFILL = 512, DECODE = 64, DEEP = 4096, ROWS = 16, MEAN_DEPTH = 256 };

typedef struct {
    const bench_options *options;
    pli_model *model;
    model_sizes sizes;
    arithmetic_ceiling arithmetic;
    bool is_compared; /* its targets are relative to the shares of another model */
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
    return 8 * weight_bytes_read(&s->sizes, 1) / s->sizes.used_weights;
}

static double arithmetic_rate(const subject *s) {
    return s->arithmetic.measure(s->options->machine);
}

/* The FMA ceiling gives no target for integer or matrix-unit products. Their targets are set
 * against peers. */
static bool runs_on_fma(const subject *s) {
    return !s->sizes.quantized && !s->arithmetic.is_matrix_unit;
}

/* Ends a measure, and returns its share of the ceiling. */
static double report(const subject *s, const char *name, const series *rates, const char *ceiling,
                     double target) {
    double share = report_rate(name, rates, "tokens/s", ceiling, s->is_compared ? 0 : target);
    report_profile_end(s->options);
    return share;
}

static double measure_prefill(const subject *s) {
    series rates = {0};
    double flops = forward_flops(&s->sizes, (depths){1, PREFILL}, 1.0 / PREFILL);
    generate_afresh(s, (requests){1, PREFILL, 0, 1});
    report_profile_begin(s->options);
    for (int round = 0; round < s->options->rounds; round++) {
        double before = arithmetic_rate(s);
        pli_throughput done = generate_afresh(s, (requests){1, PREFILL, 0, 0});
        series_add(&rates, (double)done.prefill_tokens / done.prefill_seconds,
                   (before + arithmetic_rate(s)) / 2 / flops);
    }
    return report(s, "prefill 512", &rates, s->arithmetic.name, runs_on_fma(s) ? 0.8 : 0);
}

/* The prompt stays in the prefix cache, so it is computed only before the first round. */
static double measure_decode(const subject *s, const char *name, int depth) {
    series rates = {0};
    double bytes = weight_bytes_read(&s->sizes, 1) +
                   cache_bytes(&s->sizes, (depths){depth + 1, depth + DECODE});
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
    return report(s, name, &rates, "bandwidth", target);
}

/* On AMX 16 rows cost little more than one, so one row's rate is the yardstick. With experts they
 * share few of their weights, and so are bound by memory on any CPU. */
static void measure_rows(const subject *s, int rounds) {
    series rates = {0};
    requests mixed = {ROWS, MEAN_DEPTH / ROWS, 2 * MEAN_DEPTH / ROWS, DECODE};
    requests lone = {1, MEAN_DEPTH, 0, DECODE};
    depths at = {MEAN_DEPTH + 1, MEAN_DEPTH + DECODE};
    bool has_experts = s->sizes.expert_bytes > 0, matrix_unit = s->arithmetic.is_matrix_unit;
    double bytes = weight_bytes_read(&s->sizes, ROWS) / ROWS + cache_bytes(&s->sizes, at);
    report_profile_begin(s->options);
    for (int round = 0; round < rounds; round++) {
        double rate = decode_rate(generate_afresh(s, mixed));
        series_add(&rates, rate,
                   has_experts   ? pli_measure_bandwidth(s->options->machine) / bytes
                   : matrix_unit ? decode_rate(generate_afresh(s, lone))
                                 : arithmetic_rate(s) / forward_flops(&s->sizes, at, 1));
    }
    const char *ceiling = has_experts   ? "bandwidth"
                          : matrix_unit ? "one row's rate"
                                        : s->arithmetic.name;
    double target = s->sizes.quantized || has_experts ? 0 : matrix_unit ? 8 : 0.6;
    report(s, "decode of 16 rows", &rates, ceiling, target);
}

/* Each is a share of its ceiling, or 0 if it was not measured. */
typedef struct {
    double prefill, decode;
} shares;

static void compare(const char *name, double share, double of_llama) {
    series one = {.count = 1, .values = {100 * share}, .limits = {100 * of_llama}};
    if (share) report_rate(name, &one, "%", "Llama's", 0.8);
}

/* `llama` is NULL, or the shares that this model is to come within a fifth of. */
static shares measure(const bench_options *options, const model_source *source,
                      const shares *llama) {
    int64_t compiles = pli_compile_count();
    double compile_seconds = pli_compile_seconds();
    subject s = {.options = options, .model = model_load(source), .is_compared = llama};
    s.sizes = model_sizes_of(s.model);
    s.arithmetic = model_ceiling(s.model);
    report_section("generate, %s", source->label);
    report_cost("mean size of a weight", bits_per_weight(&s), "bits", 0);
    shares found = {0};
    if (measure_chosen(options, "prefill", true)) found.prefill = measure_prefill(&s);
    if (measure_chosen(options, "decode", true)) measure_decode(&s, "decode", 1);
    if (measure_chosen(options, "decode-512", true))
        found.decode = measure_decode(&s, "decode at 512", PREFILL);
    /* These two measures spend most of their time on long prompts, so they do not always run. */
    bool slow = options->long_run || (s.sizes.dtype == PLI_BF16 && !s.sizes.quantized);
    if (measure_chosen(options, "decode-4096", slow)) measure_decode(&s, "decode at 4096", DEEP);
    if (measure_chosen(options, "rows", slow))
        measure_rows(&s, options->long_run || options->only ? options->rounds : 1);
    if (llama) compare("share in prefill 512", found.prefill, llama->prefill);
    if (llama) compare("share in decode at 512", found.decode, llama->decode);
    report_cost("compiles", (double)(pli_compile_count() - compiles), "", 1);
    report_cost("compiling", pli_compile_seconds() - compile_seconds, "s", 0);
    pli_model_free(s.model);
    return found;
}

void bench_generate(const bench_options *options) {
    const char *list = precisions_chosen(options, "bf16,f32,int8,int4");
    for (precision kind; precision_next(&list, &kind);) {
        model_source source = model_prepare(options, "smollm2", 1, &kind);
        measure(options, &source, NULL);
    }
}

/* A Llama, and then each of the other families, or else the one that the command line names. */
void bench_families(const bench_options *options) {
    static const char *const shapes[] = {"gemma3", "qwen3-moe", "lfm2", "qwen3.5"};
    bench_options own = *options;
    if (!own.only) own.only = "prefill,decode-512";
    bench_options of_llama = own;
    of_llama.shape = of_llama.model = NULL;
    const char *list = options->weights ? options->weights : "bf16,int4";
    for (precision kind; precision_next(&list, &kind);) {
        model_source source = model_prepare(&of_llama, "llama1024", 1, &kind);
        shares llama = measure(&of_llama, &source, NULL);
        for (int i = 0; i < (own.shape || own.model ? 1 : COUNT_OF(shapes)); i++) {
            source = model_prepare(&own, shapes[i], 1, &kind);
            measure(&own, &source, &llama);
        }
    }
}
