/* Running an encoder in a test, and keeping its results. */
#ifndef PLIANT_TESTS_LM_ENCODE_ENCODING_H
#define PLIANT_TESTS_LM_ENCODE_ENCODING_H

#include "support/testing.h"
#include "support/tiny_encoder.h"
#include "support/tiny_model.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MOST_RECORDS = 64, MOST_VALUES = 6 * TINY_ENCODER_WIDTH };

typedef struct {
    pli_status status;
    size_t records, count, truncated;
    float values[MOST_RECORDS][MOST_VALUES];
    size_t tokens[MOST_RECORDS];
    const char *labels[MOST_RECORDS];
} encodings;

#define OPTIONS(...) ((pli_encode_options){__VA_ARGS__})
#define ENCODER(...) ((tiny_encoder){__VA_ARGS__})

static inline pli_status keep_encoding(void *context, const pli_encoding *result) {
    encodings *kept = context;
    assert_int_equal(result->index, kept->records);
    assert_true(kept->records < MOST_RECORDS && result->count <= MOST_VALUES);
    memcpy(kept->values[kept->records], result->values, result->count * sizeof(float));
    kept->tokens[kept->records] = result->tokens;
    kept->labels[kept->records++] = result->label;
    kept->count = result->count;
    kept->truncated += result->truncated;
    return PLI_OK;
}

/* Frees the data. */
static inline encodings run_task(pli_model *model, pli_encoder_task task, const char *query,
                                 pli_data *data, pli_encode_options options) {
    encodings kept = {0};
    options.size = sizeof options;
    options.on_result = keep_encoding;
    options.callback_context = &kept;
    kept.status =
        task == PLI_TASK_RERANK
            ? pli_rerank(model, query, query ? strlen(query) : 0, data, &options, NULL)
            : (task == PLI_TASK_EMBED ? pli_embed : pli_classify)(model, data, &options, NULL);
    pli_data_free(data);
    return kept;
}

/* Each is a text, or if it begins with a brace, JSON with ' for ". */
#define RECORDS(...) records_of((const char *[]){__VA_ARGS__, NULL})

static inline pli_data *records_of(const char *const *records) {
    pli_data *data = pli_data_new();
    for (; *records; records++) {
        char line[512];
        size_t length = (size_t)snprintf(line, sizeof line, "%s", *records);
        for (char *quote = line; *line == '{' && (quote = strchr(quote, '\''));) *quote = '"';
        assert_ok((*line == '{' ? pli_data_add_json : pli_data_add_text)(data, line, length));
    }
    return data;
}

static inline encodings embed(pli_model *model, pli_data *data, pli_encode_options options) {
    return run_task(model, PLI_TASK_EMBED, NULL, data, options);
}

static inline void assert_same_bits(encodings got, encodings wanted) {
    assert_ok(got.status);
    assert_ok(wanted.status);
    assert_true(got.records > 0 && got.count > 0 && isfinite(got.values[0][0]));
    assert_int_equal(got.records, wanted.records);
    assert_memory_equal(got.values, wanted.values, sizeof got.values);
}

#endif
