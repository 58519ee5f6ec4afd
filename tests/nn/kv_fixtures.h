/* What the tests of KV caches share. */
#ifndef PLIANT_TESTS_KV_FIXTURES_H
#define PLIANT_TESTS_KV_FIXTURES_H

#include "pliant_nn.h"
#include "support/running.h"

#include <math.h>

#define SIZED(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})
#define CACHE(...) pli_kv_cache_new(SIZED(pli_kv_cache_options, __VA_ARGS__))
#define CALL(...) SIZED(pli_kv_call, __VA_ARGS__)
#define ADVANCE(...) SIZED(pli_kv_advance_options, __VA_ARGS__)
#define ATTENTION(...) SIZED(pli_attention_options, __VA_ARGS__)

static inline pli_value *window_of(pli_graph *g, int64_t size) {
    return size ? pli_int(g, size) : NULL;
}

static inline pli_kv *cache_for(pli_graph *g, pli_kv_lifetime lifetime, int64_t capacity) {
    pli_value *size = lifetime == PLI_KV_CALL_SCOPED ? pli_int(g, capacity) : NULL;
    return pli_kv_new(g, lifetime, SIZED(pli_kv_options, .capacity = size));
}

/* One head with q = k = 0, so that each result is the mean of the values that its query saw. */
static inline pli_value *probe(pli_kv *kv, const char *layer, pli_value *x, int64_t window) {
    pli_graph *g = pli_graph_of(x);
    pli_value *v = pli_unsqueeze(pli_unsqueeze(x, -1), -1);
    pli_value *zeros = pli_where(pli_eq(v, v), pli_float(g, 0), v); /* but a NaN stays */
    pli_value *mean =
        pli_kv_attention(kv, layer, zeros, zeros, v, ATTENTION(.window = window_of(g, window)));
    return pli_squeeze(pli_squeeze(mean, -1), -1);
}

/* A recurrent layer on x [batch..., tokens]: the sum of each row's values so far. */
static inline pli_value *running_sum(pli_kv *kv, const char *layer, pli_value *x) {
    pli_value *before = pli_kv_state(kv, layer, pli_dtype_of(x), 0, NULL);
    pli_kv_set_state(kv, layer, pli_add(before, pli_sum(x, -1)));
    return pli_add(pli_unsqueeze(before, -1), pli_cumsum(x, -1));
}

/* f32[rows, n] -> means and positions. */
static inline pli_program *probe_program(rig *r, const char *layer, int64_t window) {
    pli_graph *g = rig_graph(r);
    pli_value *x = pli_input(g, "x", "f32[rows, n]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_value *positions = pli_kv_advance(kv, x, 1, NULL);
    pli_output(g, "means", probe(kv, layer, x, window));
    pli_output(g, "positions", positions);
    return rig_compile(r, g);
}

/* x [...] -> [..., heads, size]: numbers that depend on x, on the position and on `salt`. */
static inline pli_value *waves(pli_value *x, pli_value *positions, int heads, int size,
                               double salt) {
    pli_graph *g = pli_graph_of(x);
    pli_value *phases =
        pli_mul(pli_arange(pli_int(g, 1), pli_int(g, 1 + heads * size)), pli_float(g, salt));
    pli_value *mixed =
        pli_add(x, pli_mul(pli_cast(positions, pli_dtype_of(x)), pli_float(g, 0.01)));
    return pli_unflatten(pli_sin(pli_mul(pli_unsqueeze(mixed, -1), phases)), -1,
                         PLI_VALUES(pli_int(g, heads), pli_int(g, size)));
}

/* Attention of 4 heads over 2, with values wider than keys, summed to the shape of x. */
static inline pli_value *wave_layer(pli_kv *kv, const char *layer, pli_value *x,
                                    pli_value *positions, const pli_attention_options *options) {
    pli_value *mixed =
        pli_kv_attention(kv, layer, waves(x, positions, 4, 3, 0.3), waves(x, positions, 2, 3, 0.7),
                         waves(x, positions, 2, 5, 0.11), options);
    return pli_sum(pli_sum(mixed, -1), -1);
}

static inline pli_status run_cached(rig *r, pli_kv_cache *cache, const pli_kv_call *call, int count,
                                    const pli_tensor *inputs) {
    for (int i = 0; i < RIG_MOST_OUTPUTS; i++) pli_tensor_free(&r->outputs[i]);
    return pli_kv_cache_run(cache, call, r->runner, r->program, count, inputs, rig_info(r).outputs,
                            r->outputs);
}
#define RUN_CACHED(r, cache, call, ...) \
    run_cached(r, cache, call, PLI_LIST_OF(pli_tensor, __VA_ARGS__))

/* Gives a probe program a vector for one row. */
static inline pli_status feed(rig *r, pli_kv_cache *cache, int row, pli_tensor x) {
    return RUN_CACHED(r, cache, CALL(.count = 1, .rows = &row, .tokens = x.shape[0]),
                      viewed(x, SHAPE(1, x.shape[0]), NULL));
}

/* The same with `count` values that are their own positions. */
static inline pli_status feed_positions(rig *r, pli_kv_cache *cache, int row, int64_t count) {
    int64_t start = pli_kv_cache_length(cache, row);
    pli_tensor x = rig_counting(r, PLI_F32, SHAPE(count));
    for (int64_t i = 0; i < count; i++) ((float *)x.data)[i] += (float)start;
    return feed(r, cache, row, x);
}

static inline pli_kv_cache_info info_of(const pli_kv_cache *cache) {
    pli_kv_cache_info info = {.size = sizeof info};
    assert_ok(pli_kv_cache_get_info(cache, &info));
    return info;
}

static inline void assert_close(pli_tensor a, pli_tensor b, double tolerance) {
    assert_true(pli_tensor_count(&a) == pli_tensor_count(&b) && pli_tensor_count(&a) > 0);
    double error = 0, norm = 0;
    for (int64_t i = 0; i < pli_tensor_count(&a); i++) {
        error = hypot(error, number_at(a, i) - number_at(b, i));
        norm = hypot(norm, number_at(b, i));
    }
    assert_true(error < tolerance * norm);
}

/* A new graph whose cache has advanced by its input `x`. */
static inline pli_kv *advanced(rig *r, pli_kv_lifetime lifetime, const char *type, pli_value **x) {
    pli_graph *g = rig_graph(r);
    pli_kv *kv = cache_for(g, lifetime, 8);
    *x = pli_input(g, "x", type);
    assert_made(pli_kv_advance(kv, *x, -1, NULL));
    return kv;
}

#define assert_fails(value, ...)       \
    do {                               \
        assert_null(value);            \
        assert_error_has(__VA_ARGS__); \
    } while (0)

static inline void output_with_gradient(pli_value *x, pli_value *y, const char *name,
                                        const char *gradient_name) {
    pli_value *gradient = NULL;
    assert_ok(pli_gradients(pli_sum(pli_mul(y, y), PLI_ALL_AXES), 1, &x, &gradient));
    pli_output(pli_graph_of(x), name, y);
    pli_output(pli_graph_of(x), gradient_name, gradient);
}

#endif
