/* bench [--threads N] [--rounds N] [--profile] [WORKLOAD...] */
#include "bench.h"

#include "base/memory.h"
#include "base/pool.h"
#include "profile.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    void (*run)(const bench_options *, pli_ceilings *);
} workloads[] = {{"generate", bench_generate}, {"train", bench_train}, {"rollout", bench_rollout}};

void must(bool ok) {
    if (ok) return;
    fprintf(stderr, "bench: %s\n", pli_last_error());
    exit(1);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double quantile(const double *values, int count, double fraction) {
    double sorted[MAX_ROUNDS];
    memcpy(sorted, values, (size_t)count * sizeof *values);
    qsort(sorted, (size_t)count, sizeof *sorted, ascending);
    return sorted[(int)(fraction * (count - 1))];
}

double median(const double *values, int count) { return quantile(values, count, 0.5); }

void series_add(series *s, double rate, double limit) {
    s->rates[s->count] = rate;
    s->limits[s->count++] = limit;
}

void series_print(const series *s, const char *name, const char *ceiling) {
    double shares[MAX_ROUNDS];
    for (int i = 0; i < s->count; i++) shares[i] = 100 * s->rates[i] / s->limits[i];
    printf("  %-26s %8.1f tokens/s  %5.1f%% of %s (%.0f to %.0f)\n", name,
           median(s->rates, s->count), median(shares, s->count), ceiling,
           quantile(shares, s->count, 0), quantile(shares, s->count, 1));
}

static int usage(void) {
    fprintf(stderr,
            "usage: bench [--threads N] [--rounds N] [--profile] [WORKLOAD...]\nworkloads:");
    for (int i = 0; i < COUNT_OF(workloads); i++) fprintf(stderr, " %s", workloads[i].name);
    fprintf(stderr, "\n");
    return 2;
}

int main(int argc, char **argv) {
    setenv("PLIANT_CACHE_SIZE", "0", 1); /* compiles are timed */
    bench_options options = {.rounds = 5};
    unsigned chosen = 0;
    bool profiles = false;
    for (int i = 1; i < argc; i++) {
        int *number = strcmp(argv[i], "--threads") == 0  ? &options.threads
                      : strcmp(argv[i], "--rounds") == 0 ? &options.rounds
                                                         : NULL;
        int which = 0;
        while (which < COUNT_OF(workloads) && strcmp(argv[i], workloads[which].name) != 0) which++;
        if (number && i + 1 < argc)
            *number = (int)strtol(argv[++i], NULL, 10);
        else if (strcmp(argv[i], "--profile") == 0)
            profiles = true;
        else if (which < COUNT_OF(workloads))
            chosen |= 1U << which;
        else
            return usage();
    }
    if (options.rounds < 1 || options.rounds > MAX_ROUNDS) return usage();
    pli_runner *runner = pli_runner_new(
        &(pli_runner_options){.size = sizeof(pli_runner_options), .threads = options.threads});
    must(runner);
    options.threads = pli_runner_threads(runner);
    pli_runner_free(runner);

    pli_ceilings *machine = pli_ceilings_new(options.threads);
    must(machine);
    printf("Pliant %s, %s, %d threads; medians of %d rounds, with the range of shares\n",
           PLI_VERSION, pli_isa(), options.threads, options.rounds);
    printf("ceilings: %.0f GFLOP/s of FMA, %.1f GB/s read\n", pli_measure_flops(machine) / 1e9,
           pli_measure_bandwidth(machine) / 1e9);
    for (int i = 0; i < COUNT_OF(workloads); i++) {
        if (chosen && !(chosen >> i & 1)) continue;
        if (profiles) profile_begin();
        workloads[i].run(&options, machine);
        if (profiles) profile_end(stdout, options.threads);
    }
    pli_ceilings_free(machine);
    return 0;
}
