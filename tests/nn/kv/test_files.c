/* Saved caches: the stored format, other models, and damage. */
#include "base/file.h"
#include "nn/files/checksummed_file.h"
#include "nn/kv_fixtures.h"

#include <string.h>

#define VERSION_1 TEST_DATA "/caches/version1.safetensors"

static const char *new_path(void) { return testing_write(testing_folder(), "cache", "", 0); }

/* The file has this model's rows of 100, 0 and 3 tokens, each with its position as its value. */
RIG_TEST(version_1_still_loads) {
    pli_value *x = pli_input(g, "x", "f32[rows, n]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, SIZED(pli_kv_options, .dtype = PLI_BF16));
    pli_value *positions = pli_kv_advance(kv, x, 1, NULL);
    pli_output(g, "near", probe(kv, "near", x, 4));
    pli_output(g, "all", wave_layer(kv, "all", x, positions, NULL));
    rig_compile(r, g);
    rig_set(r, "weight", F32S(1, 2));
    pli_kv_cache *loaded = pli_kv_cache_new(NULL), *made = CACHE(.rows = 3);
    assert_ok(feed_positions(r, made, 0, 99));
    assert_ok(feed_positions(r, made, 0, 1));
    assert_ok(feed_positions(r, made, 2, 3));
    assert_ok(pli_kv_cache_load(loaded, VERSION_1, r->store));
    assert_int_equal(pli_kv_cache_rewind_limit(loaded, 0), 99);

    pli_tensor next = viewed(F32S(100, 0, 3), SHAPE(3, 1), NULL);
    assert_ok(RUN_CACHED(r, made, CALL(.tokens = 1), next));
    pli_tensor wanted = rig_copy(r, r->outputs[1]);
    assert_ok(RUN_CACHED(r, loaded, CALL(.tokens = 1), next));
    assert_output(r, 0, "f32[3,1] 98.5 0 1.5");
    for (int row = 0; row < 3; row++)
        assert_float_equal(number_at(r->outputs[1], row), number_at(wanted, row), 1e-2);
    pli_kv_cache_free(loaded);
    pli_kv_cache_free(made);
}

static void assert_unchanged(rig *r, pli_kv_cache *cache) {
    assert_ok(feed_positions(r, cache, 0, 1));
    assert_output(r, 0, "f32[1,1] 1");
    pli_kv_cache_free(cache);
}

RIG_TEST(another_model_is_refused) {
    probe_program(r, "layer", 0);
    pli_kv_cache *cache = CACHE(.rows = 1), *small = CACHE(.capacity = 4);
    const char *path = new_path();
    rig_set(r, "weight", F32S(1, 2));
    assert_ok(feed_positions(r, cache, 0, 5));
    assert_ok(pli_kv_cache_save(cache, path, r->store));
    assert_ok(pli_kv_cache_rewind(cache, 0, 2));

    assert_refused(pli_kv_cache_load(small, path, r->store), "5 tokens", "capacity is 4");
    assert_refused(pli_kv_cache_load(cache, VERSION_1, r->store), "another model", "no layer");
    assert_refused(pli_kv_cache_load(cache, path, NULL), "another model");
    rig_set(r, "weight", F32S(1, 3));
    assert_refused(pli_kv_cache_load(cache, path, r->store), path, "another model", "weights");
    assert_unchanged(r, cache);
    pli_kv_cache_free(small);
}

/* One layer of one token, with a right checksum. */
static const char *forge(int version, int64_t length, int64_t origin) {
    tensor_list all = {0};
    pli_tensor token = viewed(F32S(7), SHAPE(1, 1, 1), NULL);
    const char *path = new_path();
    assert_ok(tensor_list_add(&all, "pliant/kv/keys/0/layer", token));
    assert_ok(tensor_list_add(&all, "pliant/kv/values/0/layer", token));
    assert_ok(tensor_list_add_words(&all, "pliant/kv/lengths", &length, sizeof length));
    assert_ok(tensor_list_add_words(&all, "pliant/kv/origins/0", &origin, sizeof origin));
    assert_ok(tensor_list_add_integer(&all, "pliant/kv/model", 0));
    assert_ok(
        checksummed_write(&(checksummed_format){"", "pliant/kv/version", version}, &all, path));
    arena_free(&all.memory);
    return path;
}

RIG_TEST(damage_is_refused) {
    probe_program(r, "layer", 0);
    pli_kv_cache *cache = pli_kv_cache_new(NULL);
    assert_ok(pli_kv_cache_load(cache, forge(1, 1, 0), NULL));
    assert_ok(pli_kv_cache_reset(cache, 0));
    assert_ok(feed_positions(r, cache, 0, 2));

    assert_int_equal(pli_kv_cache_load(cache, forge(3, 1, 0), NULL), PLI_ERROR_UNSUPPORTED);
    assert_error_has("version 3");
    assert_int_equal(pli_kv_cache_load(cache, forge(1, 1000, 0), NULL), PLI_ERROR_FORMAT);
    assert_int_equal(pli_kv_cache_load(cache, forge(1, -1, 0), NULL), PLI_ERROR_FORMAT);
    assert_int_equal(pli_kv_cache_load(cache, forge(1, 33, 32), NULL), PLI_ERROR_FORMAT);
    assert_int_equal(pli_kv_cache_load(cache, "no such file", NULL), PLI_ERROR_IO);
    assert_int_equal(pli_kv_cache_load(cache, TEST_DATA "/checkpoints/version1.safetensors", NULL),
                     PLI_ERROR_FORMAT);

    text_buffer file = {0};
    assert_ok(file_read(forge(1, 1, 0), &file));
    *(char *)memmem(file.bytes, file.length, &(float){7}, sizeof(float)) ^= 1;
    const char *folder = testing_folder();
    assert_int_equal(
        pli_kv_cache_load(cache, testing_write(folder, "changed", file.bytes, file.length), NULL),
        PLI_ERROR_FORMAT);
    assert_error_has("checksum");
    assert_int_equal(
        pli_kv_cache_load(cache, testing_write(folder, "cut", file.bytes, file.length - 1), NULL),
        PLI_ERROR_FORMAT);
    text_free(&file);
    assert_unchanged(r, cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(INTERPRETER, version_1_still_loads),
        ON(INTERPRETER, another_model_is_refused),
        ON(INTERPRETER, damage_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
