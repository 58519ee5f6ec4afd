/* Writes kernel launches as "complete" events in Chrome's Trace Event format. No string in them
 * comes from the user, so none needs escaping. */
#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "pliant_explain.h"

#include <unistd.h>

struct pli_trace {
    file_draft file;
    double start;
};

pli_trace *pli_trace_new(const char *path) {
    if (!path) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_trace_new: the path is NULL");
        return NULL;
    }
    pli_trace *trace = mem_zeroed(1, sizeof *trace);
    if (!trace || file_draft_open(&trace->file, path) != PLI_OK) {
        mem_free(trace);
        return NULL;
    }
    trace->start = clock_seconds();
    fputs("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n"
          "{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":1,\"args\":{\"name\":\"pliant\"}}",
          trace->file.stream);
    return trace;
}

static long long nanoseconds_at(const pli_trace *trace, double time) {
    return time > trace->start ? (long long)((time - trace->start) * 1e9) : 0;
}

/* Times are in microseconds. They are printed from integers, so that the locale's decimal separator
 * cannot appear. */
void pli_trace_add(void *trace, const pli_kernel_profile *launch) {
    if (!trace || !launch) return;
    long long start = nanoseconds_at(trace, launch->start),
              length = nanoseconds_at(trace, launch->start + launch->seconds) - start;
    fprintf(((pli_trace *)trace)->file.stream,
            ",\n{\"name\":\"%s\",\"ph\":\"X\",\"pid\":1,\"tid\":%d,\"ts\":%lld.%03lld,"
            "\"dur\":%lld.%03lld,\"args\":{\"form\":\"%s\",\"step\":%d,\"flops\":%.0f,"
            "\"bytes\":%.0f}}",
            launch->kind, (int)gettid(), start / 1000, start % 1000, length / 1000, length % 1000,
            launch->form, launch->step, launch->flops, launch->bytes);
}

pli_status pli_trace_finish(pli_trace *trace) {
    if (!trace) return FAIL(PLI_ERROR_ARGUMENT, "pli_trace_finish: the trace is NULL");
    fputs("\n]}\n", trace->file.stream);
    pli_status status = file_draft_commit(&trace->file);
    mem_free(trace);
    return status;
}
