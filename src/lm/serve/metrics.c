/* Prometheus's text format, version 0.0.4. */
#include "lm/serve/metrics.h"

#include "base/memory.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static const double bounds[HISTOGRAM_BUCKETS] = {0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                                 1,    2.5,   10,   30,  120,  INFINITY};

void histogram_add(histogram *times, double seconds) {
    for (int i = 0; i < HISTOGRAM_BUCKETS; i++) times->counts[i] += seconds <= bounds[i];
    times->sum += seconds;
}

static void describe(text_buffer *out, const char *name, const char *type, const char *help) {
    text_printf(out, "# HELP pliant_%s %s\n# TYPE pliant_%s %s\n", name, help, name, type);
}

static void write_histogram(text_buffer *out, const char *name, const char *help,
                            const histogram *times) {
    int last = HISTOGRAM_BUCKETS - 1;
    describe(out, name, "histogram", help);
    for (int i = 0; i < last; i++)
        text_printf(out, "pliant_%s_bucket{le=\"%g\"} %" PRId64 "\n", name, bounds[i],
                    times->counts[i]);
    text_printf(out, "pliant_%s_bucket{le=\"+Inf\"} %" PRId64 "\n", name, times->counts[last]);
    text_printf(out, "pliant_%s_sum %.15g\n", name, times->sum);
    text_printf(out, "pliant_%s_count %" PRId64 "\n", name, times->counts[last]);
}

void metrics_write(const engine_counts *counts, _Atomic int64_t *responses, text_buffer *out) {
    const pli_generator_info *batch = &counts->generator;
    const struct {
        const char *name;
        double value;
        const char *help;
    } rows[] = {
        {"requests_active", counts->places, "Requests that run or wait."},
        {"requests_finished_total", counts->finished,
         "Requests that the model finished or failed."},
        {"requests_cancelled_total", counts->cancelled, "Requests whose client hung up."},
        {"sequences_running", batch->running, "Sequences in the batch."},
        {"sequences_waiting", batch->waiting, "Sequences that wait for a place in the batch."},
        {"preemptions_total", batch->preemptions, "Times that a sequence gave up its memory."},
        {"prompt_tokens_total", batch->prompt_tokens, "Tokens of prompts, cached ones included."},
        {"cached_tokens_total", batch->shared_tokens, "Tokens of prompts from the prefix cache."},
        {"generated_tokens_total", batch->generated_tokens, "Tokens generated."},
        {"encoded_tokens_total", counts->encoded_tokens, "Tokens embedded or reranked."},
        {"cache_bytes", batch->cache_bytes, "Memory of the KV cache."},
        {"cache_evictions_total", batch->evictions, "Prefixes dropped from the cache."},
        {"compiles_total", pli_compile_count(), "Programs compiled by the process."},
    };
    for (int i = 0; i < COUNT_OF(rows); i++) {
        describe(out, rows[i].name, strstr(rows[i].name, "_total") ? "counter" : "gauge",
                 rows[i].help);
        text_printf(out, "pliant_%s %.0f\n", rows[i].name, rows[i].value);
    }
    write_histogram(out, "time_to_first_token_seconds", "From a request to its first token.",
                    &counts->first_token);
    write_histogram(out, "request_duration_seconds", "From a request to its last token.",
                    &counts->duration);
    describe(out, "responses_total", "counter", "HTTP responses, by status.");
    for (int status = 0; status < HTTP_STATUSES; status++)
        if (responses[status])
            text_printf(out, "pliant_responses_total{code=\"%d\"} %" PRId64 "\n", status,
                        (int64_t)responses[status]);
}
