/* The command line of the benchmarks. */
#include "bench.h"

#include "base/memory.h"
#include "profile.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const precision precisions[PRECISIONS] = {
    {"bf16", PLI_BF16, 2, 2}, {"f32", PLI_F32, 4, 4}, {"int8", PLI_NO_DTYPE, 1.0625, 2}};

static const struct {
    const char *name;
    void (*run)(const bench_options *);
    bool by_default;
} workloads[] = {
    {"kv-update", bench_kv_update, true},  {"generate", bench_generate, true},
    {"start", bench_start, true},          {"train", bench_train, true},
    {"rollout", bench_rollout, true},      {"overhead", bench_overhead, true},
    {"fine-tune", bench_fine_tune, false}, {"scaling", bench_scaling, false},
};

static int usage(void) {
    fputs("usage: bench [OPTION...] [WORKLOAD...]\n"
          "  --threads N\n"
          "  --rounds N       default 5\n"
          "  --shape NAME     smollm2 (the default), gpt2, qwen3 or small: see bench/shapes\n"
          "  --weights TYPE   bf16, f32 or int8; default: each\n"
          "  --long           generate's slow measures at every precision and in every round\n"
          "  --profile        after each workload, the kernels that took longest\n"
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
    bool profiles;
    const char *json;
} command_line;

static bool read_count(const char *text, int *count, int most) {
    char *end;
    long value = strtol(text, &end, 10);
    *count = (int)value;
    return !*end && value >= 1 && value <= most;
}

static bool read_option(command_line *line, const char *name, const char *value) {
    bench_options *options = &line->options;
    if (strcmp(name, "--threads") == 0) return read_count(value, &options->threads, INT_MAX);
    if (strcmp(name, "--rounds") == 0) return read_count(value, &options->rounds, MAX_ROUNDS);
    if (strcmp(name, "--shape") == 0) return (options->shape = value);
    if (strcmp(name, "--json") == 0) return (line->json = value);
    if (strcmp(name, "--weights") != 0) return false;
    for (options->weights = 0; options->weights < PRECISIONS; options->weights++)
        if (strcmp(value, precisions[options->weights].name) == 0) return true;
    return false;
}

static bool read_word(command_line *line, const char *word) {
    if (strcmp(word, "--profile") == 0) return line->profiles = true;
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
    command_line line = {.options = {.rounds = 5, .shape = "smollm2", .weights = -1}};
    for (int i = 1; i < argc; i++) {
        if (read_word(&line, argv[i])) continue;
        if (i + 1 == argc || !read_option(&line, argv[i], argv[i + 1])) return usage();
        i++;
    }
    bench_options *options = &line.options;
    pli_runner *runner = runner_with(options, NULL);
    options->threads = pli_runner_threads(runner);
    pli_runner_free(runner);

    options->machine = pli_ceilings_new(options->threads);
    must(options->machine);
    report_begin(options);
    for (int i = 0; i < COUNT_OF(workloads); i++) {
        if (line.named ? !(line.named >> i & 1) : !workloads[i].by_default) continue;
        if (line.profiles) profile_begin();
        workloads[i].run(options);
        if (line.profiles) profile_end(stdout, options->threads);
        if (line.json) report_save(line.json);
    }
    pli_ceilings_free(options->machine);
    return 0;
}
