/* Caches of i8: what they round to, in each lifetime, and what they refuse. */
#include "nn/kv_fixtures.h"

static pli_kv *cache_of(pli_graph *g, pli_kv_lifetime lifetime, pli_dtype dtype) {
    pli_value *capacity = lifetime == PLI_KV_CALL_SCOPED ? pli_int(g, 50) : NULL;
    return pli_kv_new(g, lifetime, SIZED(pli_kv_options, .capacity = capacity, .dtype = dtype));
}

RIG_TEST(each_head_is_rounded_to_multiples_of_its_own_scale) {
    pli_value *x = pli_input(g, "x", "f32[heads, 4]");
    output_with_gradient(x, pli_kv_round(x, PLI_I8), "rounded", "gradient");
    rig_compile(r, g);
    assert_ok(RUN(r, viewed(F32S(254, -3.1F, 0.9F, 5, 0, 0, 0, 0, -63.5F, 0.3F, 0.2F, 1),
                            SHAPE(3, 4), NULL)));
    assert_output(r, 0, "f32[3,4] 254 -4 0 4 0 0 0 0 -63.5 0.5 0 1");
    assert_output(r, 1, "f32[3,4] 508 -8 0 8 0 0 0 0 -127 1 0 2");
    assert_ok(RUN(r, viewed(F32S(1, NAN, 2, 3, 1, INFINITY, 2, 3), SHAPE(2, 4), NULL)));
    for (int i = 0; i < 8; i++) assert_true(isnan(number_at(r->outputs[0], i)));
}

/* x [rows, n] -> attention of waves, and the sum of the keys that another layer holds. */
static void compile_layers(rig *r, pli_kv_lifetime lifetime, pli_dtype dtype) {
    pli_graph *g = rig_graph(r);
    pli_value *x = pli_input(g, "x", "f32[rows, n]"), *keys, *values;
    pli_kv *kv = cache_of(g, lifetime, dtype);
    pli_value *positions = pli_kv_advance(kv, x, 1, NULL), *k = waves(x, positions, 2, 4, 0.2);
    pli_output(g, "y", wave_layer(kv, "layer", x, positions, NULL));
    assert_ok(pli_kv_history(kv, "own", k, k, NULL, &keys, &values));
    pli_output(g, "held", pli_narrow(keys, 1, pli_int(g, 0), pli_dim(x, 1)));
    pli_output(g, "rounded", pli_kv_round(k, PLI_I8));
    rig_compile(r, g);
}

RIG_TEST(every_lifetime_holds_those_values) {
    const pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(2, 40));
    pli_kv_cache *cache = CACHE(.rows = 2);
    compile_layers(r, PLI_KV_CALLER_OWNED, PLI_I8);
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 40), x));
    const pli_tensor owned = rig_copy(r, r->outputs[0]);
    assert_true(same_tensors(r->outputs[1], r->outputs[2]));
    /* Four pages of two kv heads: a byte for each element, and four for each scale. */
    assert_int_equal(info_of(cache).live_bytes, 4 * 32 * 2 * (3 + 5 + 4 + 4 + 4 * 4));
    assert_int_equal(info_of(cache).layers, 2);
    for (int i = 0; i < 2; i++) {
        compile_layers(r, i ? PLI_KV_UNCACHED : PLI_KV_CALL_SCOPED, PLI_I8);
        assert_ok(RUN(r, x));
        assert_true(same_tensors(r->outputs[0], owned));
        assert_true(same_tensors(r->outputs[1], r->outputs[2]));
    }
    compile_layers(r, PLI_KV_UNCACHED, PLI_F32);
    assert_ok(RUN(r, x));
    assert_false(same_tensors(r->outputs[0], owned));
    assert_close(owned, r->outputs[0], 0.01);
    pli_kv_cache_free(cache);
}

RIG_TEST(a_cache_of_floats_and_one_of_i8_refuse_each_other) {
    const pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(1, 3));
    const char *path = testing_write(testing_folder(), "cache", "", 0);
    pli_kv_cache *codes = CACHE(.rows = 1), *floats = CACHE(.rows = 1);
    compile_layers(r, PLI_KV_CALLER_OWNED, PLI_F16);
    assert_ok(RUN_CACHED(r, floats, CALL(.tokens = 3), x));
    assert_ok(pli_kv_cache_save(floats, path, NULL));
    compile_layers(r, PLI_KV_CALLER_OWNED, PLI_I8);
    assert_ok(RUN_CACHED(r, codes, CALL(.tokens = 3), x));
    assert_refused(RUN_CACHED(r, floats, CALL(.tokens = 3), x), "another model", "i8");
    assert_refused(pli_kv_cache_load(codes, path, NULL), "another model", "i8");
    assert_ok(pli_kv_cache_save(codes, path, NULL));
    assert_refused(pli_kv_cache_load(floats, path, NULL), "another model", "i8");
    assert_int_equal(pli_kv_cache_length(floats, 0), 3);
    pli_kv_cache_free(codes);
    pli_kv_cache_free(floats);
}

RIG_TEST(attention_with_scales_has_the_gradients_of_the_product) {
    for (int i = 0; i < 2; i++) {
        g = rig_graph(r);
        pli_value *q = pli_input(g, "q", i ? "f64[2, n, 2, 4]" : "f32[2, n, 2, 4]"),
                  *scales = pli_input(g, "scales", "f32[2, n, 2]"),
                  *codes = pli_cast(pli_mul(pli_sin(q), pli_float(g, 9)), PLI_I8),
                  *product = pli_mul(pli_cast(codes, PLI_F32), pli_unsqueeze(scales, -1));
        output_with_gradient(
            scales,
            pli_attention(q, codes, codes, ATTENTION(.key_scales = scales, .value_scales = scales)),
            "y", "dy");
        output_with_gradient(scales, pli_attention(q, product, product, NULL), "z", "dz");
        rig_compile(r, g);
        assert_ok(RUN(r, rig_noise(r, 1, i ? PLI_F64 : PLI_F32, SHAPE(2, 5, 2, 4)),
                      rig_noise(r, 2, PLI_F32, SHAPE(2, 5, 2))));
        assert_true(same_tensors(r->outputs[0], r->outputs[2]));
        assert_close(r->outputs[1], r->outputs[3], 1e-5);
    }
}

RIG_TEST(codes_and_scales_must_go_together) {
    static const struct {
        const char *keys, *scales, *message;
    } cases[] = {{"i8[5, 2, 4]", NULL, "with its scales"},
                 {"f32[5, 2, 4]", "f32[5, 2]", "go with k and v of i8"},
                 {"i8[5, 2, 4]", "f32[5, 2, 1]", "without the last axis"},
                 {"i8[5, 2, 4]", "f32[6, 2]", "its scales"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        g = rig_graph(r);
        pli_value *q = pli_input(g, "q", "f32[5, 2, 4]"), *k = pli_input(g, "k", cases[i].keys),
                  *scales = cases[i].scales ? pli_input(g, "scales", cases[i].scales) : NULL;
        assert_fails(pli_attention(q, k, q, ATTENTION(.key_scales = scales)), cases[i].message);
    }
    assert_fails(cache_of(rig_graph(r), PLI_KV_CALLER_OWNED, PLI_U8), "a float or i8");
    assert_fails(pli_kv_round(pli_input(rig_graph(r), "x", "f32[4]"), PLI_I32), "a float or i8");
    pli_value *x;
    pli_kv *kv = advanced(r, PLI_KV_CALLER_OWNED, "f32[1, n]", &x);
    assert_fails(wave_layer(kv, "layer", x, x, ATTENTION(.key_scales = x)), "the cache sets");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(each_head_is_rounded_to_multiples_of_its_own_scale),
        ON(INTERPRETER, every_lifetime_holds_those_values),
        ON(INTERPRETER, a_cache_of_floats_and_one_of_i8_refuse_each_other),
        ON(INTERPRETER, attention_with_scales_has_the_gradients_of_the_product),
        ON(REFERENCE, attention_with_scales_has_the_gradients_of_the_product),
        ON(INTERPRETER, codes_and_scales_must_go_together),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
