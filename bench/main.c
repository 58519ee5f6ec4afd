/* The command line of the benchmarks. */
#include "bench.h"

#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    void (*run)(const bench_options *);
    bool by_default;
    bool profiles_each_measure;
} workloads[] = {
    {"kv-update", bench_kv_update, true, true},   {"generate", bench_generate, true, true},
    {"start", bench_start, true, true},           {"train", bench_train, true, true},
    {"rollout", bench_rollout, true, false},      {"overhead", bench_overhead, true, false},
    {"fine-tune", bench_fine_tune, false, true},  {"scaling", bench_scaling, false, true},
    {"memory", bench_memory, false, true},        {"families", bench_families, false, true},
    {"speculate", bench_speculate, false, false}, {"many-cores", bench_many_cores, false, true},
};

static const char measures[] = "prefill,decode,decode-512,decode-4096,rows,full,lora";

static int usage(void) {
    fputs("usage: bench [OPTION...] [WORKLOAD...]\n"
          "  --threads N\n"
          "  --rounds N       default 5\n"
          "  --shape NAME     one of bench/shapes; default: smollm2, and qwen3-4b for memory\n"
          "  --model PATH     a model's folder or GGUF file, in place of a shape\n"
          "  --weights LIST   some of f32,bf16,f16,int8,int4, or of GGUF's types, such as\n"
          "                   Q8_0,Q4_0,Q6_K,Q4_K_M; default: the workload's own\n"
          "  --compute MODE   auto (the default), f32 or bf16\n"
          "  --only LIST      measures of generate (prefill,decode,decode-512,decode-4096,rows)\n"
          "                   and of fine-tune (full,lora)\n"
          "  --long           generate's slow measures at every precision and in every round\n"
          "  --profile        after each measure, the kernels that took longest\n"
          "  --json FILE\n"
          "workloads, with those that run only by name in brackets:\n ",
          stderr);
    for (int i = 0; i < COUNT_OF(workloads); i++)
        fprintf(stderr, workloads[i].by_default ? " %s" : " [%s]", workloads[i].name);
    fputs("\n", stderr);
    return 2;
}

typedef struct {
    bench_options options;
    unsigned named; /* a bit for each workload */
    const char *json;
} command_line;

/* Whether a comma-separated list has `word`, which ends at a comma or a NUL. */
static bool list_has(const char *list, const char *word) {
    size_t length = strcspn(word, ",");
    for (; list; list = strchr(list, ',')) {
        list += *list == ',';
        if (strcspn(list, ",") == length && strncmp(list, word, length) == 0) return true;
    }
    return false;
}

bool measure_chosen(const bench_options *options, const char *name, bool usually) {
    return options->only ? list_has(options->only, name) : usually;
}

static bool read_measures(const char *list, bench_options *options) {
    for (options->only = list; list; list = strchr(list, ','))
        if (!list_has(measures, list += *list == ',')) return false;
    return true;
}

static bool read_weights(const char *list, bench_options *options) {
    options->weights = list;
    for (precision kind; precision_next(&list, &kind);)
        if (!*kind.name) return false;
    return true;
}

static bool read_compute(const char *name, bench_options *options) {
    static const char *const names[] = {
        [PLI_COMPUTE_AUTO] = "auto", [PLI_COMPUTE_F32] = "f32", [PLI_COMPUTE_BF16] = "bf16"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        options->compute = (pli_compute)i;
        if (strcmp(name, names[i]) == 0) return true;
    }
    return false;
}

static bool read_count(const char *text, int *count, int max) {
    char *end;
    long value = strtol(text, &end, 10);
    *count = (int)value;
    return !*end && value >= 1 && value <= max;
}

static bool read_option(command_line *line, const char *name, const char *value) {
    bench_options *options = &line->options;
    if (strcmp(name, "--threads") == 0) return read_count(value, &options->threads, INT_MAX);
    if (strcmp(name, "--rounds") == 0) return read_count(value, &options->rounds, MAX_ROUNDS);
    if (strcmp(name, "--shape") == 0) return (options->shape = value);
    if (strcmp(name, "--json") == 0) return (line->json = value);
    if (strcmp(name, "--model") == 0) return (options->model = value);
    if (strcmp(name, "--weights") == 0) return read_weights(value, options);
    if (strcmp(name, "--compute") == 0) return read_compute(value, options);
    return strcmp(name, "--only") == 0 && read_measures(value, options);
}

static bool read_word(command_line *line, const char *word) {
    if (strcmp(word, "--profile") == 0) return line->options.profiles = true;
    if (strcmp(word, "--long") == 0) return line->options.long_run = true;
    for (int i = 0; i < COUNT_OF(workloads); i++)
        if (strcmp(word, workloads[i].name) == 0) return line->named |= 1U << i;
    return false;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], FRESH_PROCESS_FLAG) == 0) {
        fresh_process_main();
        return 0;
    }
    setenv("PLIANT_CACHE_SIZE", "0", 1); /* compiles are timed */
    setvbuf(stdout, NULL, _IOLBF, 0);
    command_line line = {.options = {.rounds = 5}};
    for (int i = 1; i < argc; i++) {
        if (read_word(&line, argv[i])) continue;
        if (i + 1 == argc || !read_option(&line, argv[i], argv[i + 1])) return usage();
        i++;
    }
    bench_options *options = &line.options;
    if (options->shape && options->model) return usage();
    pli_runner *runner = runner_with(options, NULL);
    options->threads = pli_runner_threads(runner);
    pli_runner_free(runner);

    options->machine = pli_ceilings_new(options->threads);
    must(options->machine);
    report_begin(options);
    for (int i = 0; i < COUNT_OF(workloads); i++) {
        if (line.named ? !(line.named >> i & 1) : !workloads[i].by_default) continue;
        if (!workloads[i].profiles_each_measure) report_profile_begin(options);
        workloads[i].run(options);
        if (!workloads[i].profiles_each_measure) report_profile_end(options);
        if (line.json) report_save(line.json);
    }
    pli_ceilings_free(options->machine);
    return 0;
}
