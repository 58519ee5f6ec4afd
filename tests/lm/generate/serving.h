/* Driving a generator in a test, and keeping what its requests give. */
#ifndef PLIANT_TESTS_SERVING_H
#define PLIANT_TESTS_SERVING_H

#include "base/memory.h"
#include "base/scalar.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <string.h>

enum { MOST_REQUESTS = 64, MOST_TOKENS = 256 };

/* Of a tiny model's keys and values in f32. */
enum { PAGE_BYTES = 2 * 2 * 32 * 6 * sizeof(float) };

#define WINDOW_OF_9 \
    "{\"use_sliding_window\": true, \"sliding_window\": 9, \"max_window_layers\": 1}"

#define LONG_AFTER_20                                                                             \
    "{\"rope_scaling\": {\"rope_type\": \"longrope\", \"original_max_position_embeddings\": 20, " \
    "\"short_factor\": [1, 1, 1], \"long_factor\": [3, 5, 9]}}"

#define DELTA_NET(first_layer)                                                                    \
    "{\"layer_types\": [\"" first_layer "\", \"linear_attention\"], \"initializer_range\": 0.5, " \
    "\"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, \"linear_key_head_dim\": 5, "    \
    "\"linear_value_head_dim\": 3, \"partial_rotary_factor\": 1}"

#define REQUEST(...) (&(pli_request_options){.size = sizeof(pli_request_options), __VA_ARGS__})
#define FEW_TOKENS REQUEST(.max_tokens = PLI_SET(4), .ignore_eos = true)
#define SERVING(...) ((pli_generator_options){.size = sizeof(pli_generator_options), __VA_ARGS__})

/* A prompt, or all the sequences of a request end to end. */
typedef struct {
    int32_t ids[MOST_TOKENS];
    size_t count;
    bool ended;
    float logprobs[MOST_TOKENS], prompt_logprobs[MOST_TOKENS];
} token_row;

typedef struct {
    pli_generator *generator;
    token_row outputs[MOST_REQUESTS];
    int failures;
} server;

static inline server serve_with(pli_model *model, pli_generator_options options) {
    server s = {.generator = pli_generator_new(model, &options)};
    assert_made(s.generator);
    return s;
}

static inline server serve(pli_model *model, int batch_size, int chunk) {
    return serve_with(model, SERVING(.batch_size = batch_size, .chunk = chunk));
}

static inline pli_generator_info info_of(const server *s) {
    pli_generator_info info = {.size = sizeof info};
    assert_ok(pli_generator_get_info(s->generator, &info));
    return info;
}

static inline void copy_logprobs(float *into, const pli_logprobs *from) {
    for (size_t i = 0; i < from->count; i++) into[i] = from->values[i];
}

static inline void take_update(server *s, const pli_request_update *update) {
    token_row *row = &s->outputs[update->request];
    assert_true(!row->ended && row->count + update->count <= MOST_TOKENS);
    copy_logprobs(row->logprobs + row->count, &update->logprobs);
    copy_logprobs(row->prompt_logprobs, &update->prompt_logprobs);
    memcpy(row->ids + row->count, update->ids, update->count * sizeof *row->ids);
    row->count += update->count;
    const pli_generation *result = update->result;
    row->ended = update->error || (result && result->sequence + 1 == result->sequences);
    s->failures += update->error != NULL;
    if (!result) return;
    assert_true(result->sequence > 0 || result->count == row->count);
    size_t start = row->count - result->count;
    assert_memory_equal(result->ids, row->ids + start, result->count * sizeof *row->ids);
    for (size_t i = 0; i < result->logprobs.count; i++)
        assert_true(result->logprobs.values[i] == row->logprobs[start + i]);
}

static inline void step(server *s) {
    assert_ok(pli_generator_step(s->generator));
    for (const pli_request_update *update; (update = pli_generator_next_update(s->generator));)
        take_update(s, update);
}

static inline pli_generator_info drain(server *s) {
    do step(s);
    while (info_of(s).running + info_of(s).waiting > 0);
    return info_of(s);
}

static inline pli_generator_info finish(server *s) {
    pli_generator_info info = drain(s);
    pli_generator_free(s->generator);
    return info;
}

/* Prompts of one family have their first `common` tokens in common, and then differ at once. */
static inline token_row prompt(int family, size_t common, int own, size_t count) {
    token_row row = {.count = count};
    for (size_t i = 0; i < count; i++)
        row.ids[i] = (int32_t)int_mod(
            i == common ? own : random_bits(i < common ? -1 - family : own, (int64_t)i),
            TINY_VOCABULARY);
    return row;
}

static inline void submit(server *s, token_row row, const pli_request_options *options) {
    assert_ok(pli_generator_submit(s->generator, row.ids, row.count, options, NULL));
}

/* Runs one request to its end, and gives how many of its tokens were reused. */
static inline int64_t ask(server *s, token_row row) {
    int64_t before = info_of(s).shared_tokens;
    submit(s, row, FEW_TOKENS);
    return drain(s).shared_tokens - before;
}

static inline token_row alone(pli_model *model, token_row row, const pli_request_options *options) {
    server s = serve(model, 1, 0);
    submit(&s, row, options);
    assert_true(finish(&s).shared_tokens == 0 || options->num_return_sequences > 1);
    assert_int_equal(s.failures, 0);
    return s.outputs[0];
}

static inline void assert_as_alone(pli_model *model, token_row row,
                                   const pli_request_options *options, const token_row *found) {
    token_row wanted = alone(model, row, options);
    assert_true(found->ended && found->count > 0);
    assert_int_equal(found->count, wanted.count);
    assert_memory_equal(found->ids, wanted.ids, sizeof found->ids);
    assert_memory_equal(found->logprobs, wanted.logprobs, sizeof found->logprobs);
    assert_memory_equal(found->prompt_logprobs, wanted.prompt_logprobs, sizeof found->logprobs);
}

static inline pli_model *small_model(void) {
    return tiny_model_open(tiny_model_write((tiny_model){0}));
}

static inline pli_model *recurrent_model(const char *config, pli_backend backend) {
    pli_compile_options compile = {.size = sizeof compile, .backend = backend};
    pli_model_options options = {.size = sizeof options, .from_scratch = true, .compile = &compile};
    pli_model *model = pli_model_load(
        tiny_model_write((tiny_model){.family = "qwen3_5_text", .config = config}), &options);
    assert_made(model);
    return model;
}

#endif
