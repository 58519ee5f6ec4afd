/* Figures, as lines of text and as JSON. */
#include "bench.h"

#include "base/file.h"
#include "profile.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static json_t *results, *section;

typedef struct {
    double least, median, most;
} spread;

void series_add(series *s, double value, double limit) {
    s->values[s->count] = value;
    s->limits[s->count++] = limit;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static spread spread_of(const double *values, int count) {
    double sorted[MAX_ROUNDS];
    memcpy(sorted, values, (size_t)count * sizeof *values);
    qsort(sorted, (size_t)count, sizeof *sorted, ascending);
    return (spread){sorted[0], (sorted[(count - 1) / 2] + sorted[count / 2]) / 2,
                    sorted[count - 1]};
}

static json_t *spread_json(spread s) {
    return json_pack("{sf sf sf}", "median", s.median, "least", s.least, "most", s.most);
}

void report_begin(const bench_options *options) {
    double gflops = pli_measure_flops(options->machine) / 1e9;
    double bandwidth = pli_measure_bandwidth(options->machine) / 1e9;
    double matrix_gflops = pli_measure_matrix_flops(options->machine) / 1e9;
    printf("Pliant %s, %s with %s integers, %d threads; medians of %d rounds, and their ranges\n",
           PLI_VERSION, pli_isa(), pli_integer_isa(), options->threads, options->rounds);
    printf("ceilings: %.0f GFLOP/s of FMA, ", gflops);
    if (pli_has_matrix_unit()) printf("%.0f GFLOP/s on the matrix unit, ", matrix_gflops);
    printf("%.1f GB/s read\n", bandwidth);
    results =
        json_pack("{si ss ss si s{sf sf sf} s{}}", "version", 1, "isa", pli_isa(), "integer_isa",
                  pli_integer_isa(), "threads", options->threads, "ceilings", "gflops", gflops,
                  "matrix_gflops", matrix_gflops, "gb_per_second", bandwidth, "workloads");
}

void report_section(const char *format, ...) {
    char name[2 * NAME_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    printf("%s\n", name);
    section = json_object();
    json_object_set_new(json_object_get(results, "workloads"), name, section);
}

static json_t *begin_figure(const char *name, const series *s, const char *unit) {
    spread value = spread_of(s->values, s->count);
    int decimals = value.median >= 100 || value.median == (int)value.median ? 0 : 2;
    printf("  %-34s %8.*f %-9s", name, decimals, value.median, unit);
    json_t *figure =
        json_pack("{ss si so}", "unit", unit, "rounds", s->count, "value", spread_json(value));
    json_object_set_new(section, name, figure);
    return figure;
}

static void end_figure(json_t *figure, double target, bool met) {
    if (target) {
        printf("%s", met ? ", met" : ", MISSED");
        json_object_update_new(figure, json_pack("{sf sb}", "target", target, "met", met));
    }
    printf("\n");
}

double report_rate(const char *name, const series *s, const char *unit, const char *ceiling,
                   double target) {
    if (!s->count) return 0;
    double shares[MAX_ROUNDS];
    for (int i = 0; i < s->count; i++) shares[i] = s->values[i] / s->limits[i];
    spread share = spread_of(shares, s->count);
    json_t *figure = begin_figure(name, s, unit);
    json_object_update_new(figure,
                           json_pack("{ss so}", "ceiling", ceiling, "share", spread_json(share)));
    printf(" %.1f%% of %s", 100 * share.median, ceiling);
    if (s->count > 1)
        printf(" (%.0f to %.0f)", 100 * share.least, 100 * share.most);
    else
        printf(" (one round)");
    if (target) printf(" target %.0f%%", 100 * target);
    end_figure(figure, target, share.median >= target);
    return share.median;
}

void report_costs(const char *name, const series *s, const char *unit, double target) {
    spread cost = spread_of(s->values, s->count);
    json_t *figure = begin_figure(name, s, unit);
    if (s->count > 1) printf(" (%.4g to %.4g)", cost.least, cost.most);
    if (target) printf(" target at most %.4g", target);
    end_figure(figure, target, cost.median <= target);
}

void report_cost(const char *name, double value, const char *unit, double target) {
    report_costs(name, &(series){.count = 1, .values = {value}}, unit, target);
}

void report_profile_begin(const bench_options *options) {
    if (options->profiles) profile_begin();
}

void report_profile_end(const bench_options *options) {
    if (options->profiles) profile_end(stdout, options->threads);
}

void report_save(const char *path) {
    file_draft draft;
    must(!file_draft_open(&draft, path));
    json_dumpf(results, draft.stream, JSON_INDENT(1) | JSON_REAL_PRECISION(5));
    fputc('\n', draft.stream);
    must(!file_draft_commit(&draft));
}
