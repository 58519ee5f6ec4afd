/* Streams records through an encoder's program, holding only a few steps of them at a time. */
#ifndef PLIANT_LM_ENCODE_STREAM_H
#define PLIANT_LM_ENCODE_STREAM_H

#include "lm/data/data.h"
#include "lm/encode/input_rules.h"

typedef struct {
    const input_rules *rules;
    text_shape shape;
    encoder_head head;
    bool wants_scores;
    size_t batch_size, batch_tokens;
    size_t thread_tokens; /* the most in a step that one thread runs alone */

    /* Receives each result in turn. It may change the values, which are result->values. */
    pli_status (*deliver)(void *context, pli_encoding *result, float *values);
    void *context;
} stream_plan;

/* Adds to `work`, even if it fails. */
pli_status stream_run(pli_model *model, pli_data *data, const stream_plan *plan,
                      pli_throughput *work);

#endif
