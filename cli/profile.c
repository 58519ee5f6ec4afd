/* The table of --profile, which adds launches up by kind and form. Sizes that vary from call to
 * call would give each launch a row of its own, so a form's first size counts only by its power of
 * four. */
#include "profile.h"

#include "pliant_explain.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ROWS = 512, ROWS_SHOWN = 20 };

typedef struct {
    char label[96];
    double seconds, flops, bytes;
    long long launches;
} profile_row;

static profile_row rows[MOST_ROWS];
static int row_count;
static double busy_seconds, latest_end; /* the first is the time in which any kernel ran */
static pthread_mutex_t rows_lock = PTHREAD_MUTEX_INITIALIZER;
static pli_trace *trace;

static void write_label(char *label, size_t room, const pli_kernel_profile *launch) {
    char *rest;
    long long size = strtoll(launch->form, &rest, 10), low = 1;
    while (low <= size / 4) low *= 4;
    if (size > 1)
        snprintf(label, room, "%s %lld..%lld%s", launch->kind, low > 2 ? low : 2, 4 * low - 1,
                 rest);
    else
        snprintf(label, room, "%s %s", launch->kind, launch->form);
}

static void add_launch(void *context, const pli_kernel_profile *launch) {
    (void)context;
    pli_trace_add(trace, launch);
    if (strcmp(launch->kind, "loop") == 0) return;
    char label[sizeof rows->label];
    write_label(label, sizeof label, launch);
    pthread_mutex_lock(&rows_lock);
    profile_row *row = rows;
    while (row < rows + row_count && strcmp(row->label, label) != 0) row++;
    if (row == rows + MOST_ROWS)
        snprintf((--row)->label, sizeof label, "others");
    else if (row == rows + row_count)
        memcpy(rows[row_count++].label, label, sizeof label);
    row->seconds += launch->seconds;
    row->flops += launch->flops;
    row->bytes += launch->bytes;
    row->launches++;
    double end = fmax(launch->start + launch->seconds, latest_end);
    busy_seconds += end - fmax(launch->start, latest_end);
    latest_end = end;
    pthread_mutex_unlock(&rows_lock);
}

void profile_begin(void) {
    memset(rows, 0, sizeof rows);
    row_count = 0;
    busy_seconds = 0;
    pli_set_profile_callback(add_launch, NULL);
}

static int slower_first(const void *a, const void *b) {
    double gap = ((const profile_row *)b)->seconds - ((const profile_row *)a)->seconds;
    return (gap > 0) - (gap < 0);
}

void profile_end(FILE *out, int threads) {
    pli_set_profile_callback(NULL, NULL);
    pli_ceilings *machine = pli_ceilings_new(threads);
    double flops = pli_measure_flops(machine), bandwidth = pli_measure_bandwidth(machine),
           total = 0;
    pli_ceilings_free(machine);
    qsort(rows, (size_t)row_count, sizeof *rows, slower_first);
    for (int i = 0; i < row_count; i++) total += rows[i].seconds;
    /* Calls on several threads at once divide the machine's time among them. */
    for (int i = 0; i < row_count; i++) rows[i].seconds *= busy_seconds / total;
    total = busy_seconds;
    fprintf(out, "kernels took %.3f s; ceilings: %.0f GFLOP/s, %.1f GB/s\n", total, flops / 1e9,
            bandwidth / 1e9);
    fprintf(out, "%6s %9s %9s %8s %7s %8s  %s\n", "time", "launches", "us each", "GFLOP/s", "GB/s",
            "ceiling", "kernel");
    for (const profile_row *row = rows; row < rows + row_count && row < rows + ROWS_SHOWN; row++) {
        double least = machine ? fmax(row->flops / flops, row->bytes / bandwidth) : 0;
        fprintf(out, "%5.1f%% %9lld %9.1f %8.1f %7.1f %7.0f%%  %s\n", 100 * row->seconds / total,
                row->launches, row->seconds / (double)row->launches * 1e6,
                row->flops / row->seconds / 1e9, row->bytes / row->seconds / 1e9,
                100 * least / row->seconds, row->label);
    }
}

pli_status profile_begin_trace(const char *path) {
    if (!(trace = pli_trace_new(path))) return pli_last_status();
    pli_set_profile_callback(pli_trace_add, trace);
    return PLI_OK;
}

pli_status profile_end_trace(pli_status status) {
    if (!trace) return status;
    pli_set_profile_callback(NULL, NULL);
    pli_status written = pli_trace_finish(trace);
    trace = NULL;
    return status == PLI_OK ? written : status;
}
