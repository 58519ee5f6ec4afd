/* One model under each lifetime, attention of the user's own, gradients, and mistakes. */
#include "nn/kv_fixtures.h"

#include <math.h>

enum { TOKENS = 7, WINDOW = 3 };

typedef pli_value *model_function(pli_kv *kv, pli_value *x, pli_value *positions);

static pli_value *two_layers(pli_kv *kv, pli_value *x, pli_value *positions) {
    pli_graph *g = pli_graph_of(x);
    x = wave_layer(kv, "first", x, positions, ATTENTION(.window = pli_int(g, WINDOW)));
    return wave_layer(kv, "second", x, positions,
                      ATTENTION(.dropout = pli_float(g, 0.25), .dropout_key = pli_int(g, 9)));
}

/* The model on x [..., TOKENS], in chunks of this size. */
static pli_value *in_chunks(pli_kv *kv, model_function *model, pli_value *x, int chunk) {
    pli_graph *g = pli_graph_of(x);
    pli_value *parts[TOKENS];
    int count = 0;
    for (int start = 0; start < TOKENS; start += chunk) {
        pli_value *part = pli_slice(x, -1, pli_int(g, start), pli_int(g, start + chunk), 1);
        parts[count++] = model(kv, part, pli_kv_advance(kv, part, -1, NULL));
    }
    return pli_concat(-1, count, parts);
}

RIG_TEST(a_call_scoped_cache_equals_one_pass_and_so_do_its_gradients) {
    pli_value *x = pli_input(g, "x", "f32[a, b, 7]");
    output_with_gradient(x, in_chunks(cache_for(g, PLI_KV_UNCACHED, 0), two_layers, x, TOKENS),
                         "whole", "whole_gradient");
    output_with_gradient(x, in_chunks(cache_for(g, PLI_KV_CALL_SCOPED, 9), two_layers, x, 3),
                         "cached", "cached_gradient");
    rig_compile(r, g);
    assert_int_equal(rig_info(r).states, 0);
    for (int call = 0; call < 2; call++) {
        assert_ok(RUN(r, rig_noise(r, call, PLI_F32, SHAPE(2 - call, 3, TOKENS))));
        assert_true(same_tensors(r->outputs[0], r->outputs[2]));
        assert_close(r->outputs[1], r->outputs[3], 1e-5);
    }
    assert_ok(RUN(r, rig_noise(r, 0, PLI_F32, SHAPE(0, 3, TOKENS))));
}

RIG_TEST(a_call_scoped_cache_refuses_overflow) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *more = pli_input(g, "more", "f32[m]");
    pli_kv *kv = cache_for(g, PLI_KV_CALL_SCOPED, 4);
    pli_kv_advance(kv, x, 0, NULL);
    probe(kv, "layer", x, 0);
    pli_kv_advance(kv, more, 0, NULL);
    pli_output(g, "means", probe(kv, "layer", more, 0));
    rig_compile(r, g);
    assert_refused(RUN(r, F32S(0, 1, 2), F32S(3, 4)), "<= 4", "m = 2, n = 3");
    assert_ok(RUN(r, F32S(0, 1, 2), F32S(3)));
    assert_output(r, 0, "f32[1] 1.5");
}

/* Prompts of 2 and 3 tokens, padded with NaN, and then a ragged call of 2 and 1. */
RIG_TEST(padding_reaches_no_result_and_no_gradient) {
    pli_value *x = pli_input(g, "x", "f32[2, 3]"), *counts = pli_input(g, "counts", "i32[2]");
    pli_value *more = pli_input(g, "more", "f32[n]"), *offsets = pli_input(g, "offsets", "i32[3]");
    pli_kv *kv = cache_for(g, PLI_KV_CALL_SCOPED, 4);
    pli_kv_advance(kv, x, 1, ADVANCE(.counts = counts));
    pli_value *first = probe(kv, "layer", x, 0), *gradient = NULL;
    pli_output(g, "positions", pli_kv_advance(kv, more, 0, ADVANCE(.offsets = offsets)));
    pli_value *second = probe(kv, "layer", more, 0);
    pli_output(g, "first", first);
    pli_output(g, "second", second);
    assert_ok(
        pli_gradients(pli_add(pli_sum(first, PLI_ALL_AXES), pli_sum(second, 0)), 1, &x, &gradient));
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
    pli_tensor prompts = viewed(F32S(2, 4, NAN, 1, 3, 5), SHAPE(2, 3), NULL);
    pli_tensor lengths = VECTOR_OF(int32_t, PLI_I32, 2, 3);
    assert_ok(RUN(r, prompts, lengths, F32S(6, 8, 7), VECTOR_OF(int32_t, PLI_I32, 0, 2, 3)));
    assert_output(r, 0, "i64[3] 2 3 3");
    assert_output(r, 1, "f32[2,3] 2 3 0 1 2 3");
    assert_output(r, 2, "f32[3] 4 5 4");
    assert_close(r->outputs[3], F32S(25 / 12.0F, 13 / 12.0F, 0, 25 / 12.0F, 13 / 12.0F, 7 / 12.0F),
                 1e-5);
    assert_refused(RUN(r, prompts, lengths, F32S(6, 8, 7), VECTOR_OF(int32_t, PLI_I32, 0, 2, 2)),
                   "last offset");
}

RIG_TEST(a_masked_nan_reaches_no_result_and_no_gradient) {
    pli_value *v = pli_input(g, "v", "f32[3, 1, 1]"), *mask = pli_input(g, "mask", "bool[2, 3]");
    pli_value *q = pli_input(g, "q", "f32[2, 1, 1]"), *gradients[2];
    pli_value *k =
        pli_full(pli_int(g, 0), PLI_F32, PLI_VALUES(pli_int(g, 3), pli_int(g, 1), pli_int(g, 1)));
    pli_value *y = pli_attention(q, k, v, ATTENTION(.mask = mask));
    assert_ok(pli_gradients(pli_sum(y, PLI_ALL_AXES), PLI_VALUES(q, v), gradients));
    pli_output(g, "y", y);
    pli_output(g, "q_gradient", pli_abs(gradients[0]));
    pli_output(g, "v_gradient", pli_abs(gradients[1]));
    rig_compile(r, g);
    assert_ok(RUN(r, viewed(F32S(2, 4, NAN), SHAPE(3, 1, 1), NULL),
                  viewed(VECTOR_OF(bool, PLI_BOOL, 1, 1, 0, 0, 0, 0), SHAPE(2, 3), NULL),
                  viewed(F32S(0, 0), SHAPE(2, 1, 1), NULL)));
    assert_output(r, 0, "f32[2,1,1] 3 0");
    assert_output(r, 1, "f32[2,1,1] 0 0");
    assert_output(r, 2, "f32[3,1,1] 0.5 0.5 0");
}

/* ---- Attention whose scores fall with distance, through a bias and in plain ops ---- */

static pli_value *distance_penalty(pli_kv *kv, pli_value *positions, pli_value **seen) {
    pli_graph *g = pli_graph_of(positions);
    pli_value *keys = pli_kv_key_positions(kv, pli_int(g, WINDOW));
    *seen = pli_ge(keys, pli_int(g, 0));
    return pli_cast(pli_sub(keys, pli_unsqueeze(positions, -1)), PLI_F32);
}

static pli_value *biased(pli_kv *kv, pli_value *x, pli_value *positions) {
    pli_graph *g = pli_graph_of(x);
    pli_value *seen, *bias = distance_penalty(kv, positions, &seen);
    pli_value *v = pli_unsqueeze(pli_unsqueeze(x, -1), -1), *zeros = pli_sub(v, v);
    pli_value *y =
        pli_kv_attention(kv, "layer", zeros, zeros, v,
                         ATTENTION(.window = pli_int(g, WINDOW), .bias = pli_unsqueeze(bias, -3)));
    return pli_squeeze(pli_squeeze(y, -1), -1);
}

static pli_value *by_hand(pli_kv *kv, pli_value *x, pli_value *positions) {
    pli_graph *g = pli_graph_of(x);
    pli_value *seen, *bias = distance_penalty(kv, positions, &seen), *keys, *values;
    pli_value *v = pli_unsqueeze(pli_unsqueeze(x, -1), -1);
    assert_ok(pli_kv_history(kv, "layer", v, v, pli_int(g, WINDOW), &keys, &values));
    pli_value *weights = pli_softmax(pli_where(seen, bias, pli_float(g, -INFINITY)), -1);
    return pli_squeeze(pli_matmul(weights, pli_squeeze(values, -1)), -1);
}

/* For values that count up by one. */
static void assert_discounted(pli_tensor x, pli_tensor y, int64_t first_position) {
    int64_t tokens = x.shape[x.rank - 1];
    for (int64_t i = 0; i < pli_tensor_count(&x); i++) {
        double sum = 0, total = 0;
        for (int back = 0; back < WINDOW && back <= first_position + i % tokens; back++) {
            sum += exp(-back) * (number_at(x, i) - back);
            total += exp(-back);
        }
        assert_true(fabs(number_at(y, i) - sum / total) < 1e-3);
    }
}

static void check_own_attention(rig *r, model_function *model) {
    pli_graph *g = rig_graph(r);
    pli_value *x = pli_input(g, "x", "f32[a, b, 7]");
    pli_output(g, "whole", in_chunks(cache_for(g, PLI_KV_UNCACHED, 0), model, x, TOKENS));
    pli_output(g, "cached", in_chunks(cache_for(g, PLI_KV_CALL_SCOPED, 8), model, x, 4));
    pli_output(g, "owned", in_chunks(cache_for(g, PLI_KV_CALLER_OWNED, 0), model, x, TOKENS));
    rig_compile(r, g);
    pli_kv_cache *cache = CACHE(.rows = 4);
    pli_tensor values = rig_counting(r, PLI_F32, SHAPE(2, 2, TOKENS));
    for (int position = 0; position < 300; position += TOKENS) {
        assert_ok(RUN_CACHED(r, cache, CALL(.tokens = TOKENS), values));
        for (int i = 0; i < 3; i++) assert_discounted(values, r->outputs[i], i == 2 ? position : 0);
        for (int i = 0; i < 4 * TOKENS; i++) ((float *)values.data)[i] += TOKENS;
    }
    pli_kv_cache_free(cache);
}

RIG_TEST(a_bias_follows_the_positions_of_the_keys) { check_own_attention(r, biased); }
RIG_TEST(attention_can_be_written_in_other_ops) { check_own_attention(r, by_hand); }

RIG_TEST(ragged_rows_take_a_bias_too) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *offsets = pli_input(g, "offsets", "i64[3]");
    for (pli_kv_lifetime lifetime = 0; lifetime <= PLI_KV_UNCACHED; lifetime++) {
        pli_kv *kv = cache_for(g, lifetime, 5);
        pli_value *positions = pli_kv_advance(kv, x, 0, ADVANCE(.offsets = offsets));
        pli_output(g, (char[]){(char)('a' + lifetime), 0}, biased(kv, x, positions));
    }
    rig_compile(r, g);
    pli_kv_cache *cache = CACHE(.rows = 2);
    pli_tensor values = rig_counting(r, PLI_F32, SHAPE(8));
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 4), values, I64S(0, 4, 8)));
    for (int i = 0; i < 3; i++)
        assert_discounted(viewed(values, SHAPE(2, 4), NULL), r->outputs[i], 0);
    pli_kv_cache_free(cache);
}

/* ---- Mistakes ---- */

RIG_TEST(mistakes_are_named) {
    pli_value *x = pli_input(g, "x", "f32[n]");
    assert_fails(probe(cache_for(g, PLI_KV_UNCACHED, 0), "a", x, 0), "pli_kv_advance first");
    assert_fails(pli_kv_new(rig_graph(r), PLI_KV_CALL_SCOPED, NULL), "needs a capacity");
    assert_fails(pli_kv_new(rig_graph(r), (pli_kv_lifetime)7, NULL), "lifetime");

    pli_kv *kv = advanced(r, PLI_KV_CALL_SCOPED, "f32[n]", &x);
    assert_made(probe(kv, "a", x, 0));
    assert_fails(probe(kv, "a", x, 0), "pli_kv_attention(a)", "a name of its own");
    kv = advanced(r, PLI_KV_CALL_SCOPED, "f32[n]", &x);
    assert_made(pli_kv_advance(kv, x, 0, NULL));
    assert_fails(probe(kv, "a", x, 0), "did not run");
    kv = advanced(r, PLI_KV_UNCACHED, "f32[n]", &x);
    assert_fails(pli_kv_advance(kv, x, 0, NULL), "only once");
    kv = advanced(r, PLI_KV_CALL_SCOPED, "f32[n]", &x);
    assert_fails(pli_kv_advance(kv, x, 1, NULL), "token_axis 1");
    kv = advanced(r, PLI_KV_CALL_SCOPED, "f32[2, 3]", &x);
    assert_fails(probe(kv, "a", pli_transpose(x, 0, 1), 0), "k must be", "2 leading axes");
    kv = advanced(r, PLI_KV_CALLER_OWNED, "f64[n]", &x);
    assert_fails(probe(kv, "a", x, 0), "f32, bf16 or f16");
    kv = advanced(r, PLI_KV_CALLER_OWNED, "f32[n]", &x);
    assert_fails(pli_kv_attention(kv, "a", x, x, x, ATTENTION(.key_lengths = x)), "the cache sets");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(NATIVE, a_call_scoped_cache_equals_one_pass_and_so_do_its_gradients),
        ON(INTERPRETER, a_call_scoped_cache_refuses_overflow),
        ON_EACH_BACKEND(padding_reaches_no_result_and_no_gradient),
        ON(INTERPRETER, a_masked_nan_reaches_no_result_and_no_gradient),
        ON(INTERPRETER, a_bias_follows_the_positions_of_the_keys),
        ON(INTERPRETER, attention_can_be_written_in_other_ops),
        ON(INTERPRETER, ragged_rows_take_a_bias_too),
        ON(INTERPRETER, mistakes_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
