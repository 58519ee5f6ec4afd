/* What the server counts, and its form for Prometheus. */
#ifndef PLIANT_LM_SERVE_METRICS_H
#define PLIANT_LM_SERVE_METRICS_H

#include "base/text.h"
#include "pliant_lm.h"

#include <stdatomic.h>

enum { HISTOGRAM_BUCKETS = 12, HTTP_STATUSES = 600 };

typedef struct {
    int64_t counts[HISTOGRAM_BUCKETS]; /* cumulative */
    double sum;
} histogram;

void histogram_add(histogram *times, double seconds);

typedef struct {
    int places, open; /* requests that the model has yet to finish, and that are not yet sent */
    int64_t finished, cancelled;
    pli_generator_info generator;
    int64_t encoded_tokens;
    double encode_seconds;
    histogram first_token, duration;
} engine_counts;

/* `responses` has a count for each HTTP status. */
void metrics_write(const engine_counts *counts, _Atomic int64_t *responses, text_buffer *out);

#endif
