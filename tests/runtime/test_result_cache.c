/* The reuse of freed results' memory. */
#include "support/running.h"

#include "base/memory.h"
#include "base/poison.h"
#include "base/scalar.h"
#include "runtime/result_cache.h"

#include <string.h>

static int allocations, releases;

static void *allocate(size_t bytes) {
    allocations++;
    return mem_alloc(bytes + CACHE_LINE);
}

static void release(void *data) {
    releases++;
    mem_free(data);
}

static size_t up_to_the_peak(size_t used, size_t peak) { return peak - used; }

static result_cache new_cache(void) {
    allocations = releases = 0;
    return (result_cache){allocate, release, .kept_bytes = up_to_the_peak};
}

static pli_tensor take(result_cache *cache, void *stream, int64_t bytes) {
    pli_tensor result;
    assert_ok(result_cache_allocate(cache, stream, &result, PLI_U8, 1, &bytes));
    assert_int_equal((uintptr_t)result.data % CACHE_LINE, 0);
    return result;
}

static void *address_for(result_cache *cache, void *stream, int64_t bytes) {
    pli_tensor result = take(cache, stream, bytes);
    void *data = result.data;
    pli_tensor_free(&result);
    return data;
}

TEST(the_smallest_block_that_fits_is_reused) {
    result_cache cache = new_cache();
    pli_tensor small = take(&cache, NULL, 6000), large = take(&cache, NULL, 8000);
    const void *of_small = small.data, *of_large = large.data;
    pli_tensor_free(&small);
    pli_tensor_free(&large);
    assert_ptr_equal(address_for(&cache, NULL, 5000), of_small);
    assert_ptr_equal(address_for(&cache, NULL, 7000), of_large);
    assert_int_equal(allocations, 2);

    address_for(&cache, &cache, 8000); /* in another stream */
    assert_int_equal(allocations, 3);
    address_for(&cache, &cache, 1000); /* it would waste most of a block */
    assert_int_equal(allocations, 4);
    result_cache_trim(&cache, 0);
    assert_int_equal(releases, 4);
}

TEST(the_oldest_blocks_make_room_for_new_ones) {
    result_cache cache = new_cache();
    pli_tensor results[4];
    for (int i = 0; i < 4; i++) results[i] = take(&cache, NULL, 1024);
    const void *latest = results[3].data;
    for (int i = 0; i < 4; i++) pli_tensor_free(&results[i]);
    assert_int_equal(releases, 0);
    address_for(&cache, NULL, 3072);
    assert_int_equal(releases, 3);
    assert_ptr_equal(address_for(&cache, NULL, 1024), latest);
    result_cache_trim(&cache, 0);
    assert_int_equal(releases, allocations);
}

TEST(live_results_never_share_memory) {
    enum { LIVE = 12, ROUNDS = 2000 };
    result_cache cache = new_cache();
    pli_tensor live[LIVE] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        const int i = (int)int_mod(random_bits(1, round), LIVE);
        for (int64_t at = 0; live[i].data && at < live[i].shape[0]; at++)
            assert_int_equal(((const char *)live[i].data)[at], i);
        pli_tensor_free(&live[i]);
        live[i] = take(&cache, NULL, int_mod(random_bits(2, round), 3000));
        memset(live[i].data, i, (size_t)live[i].shape[0]);
    }
    assert_true(allocations < ROUNDS / 2);
    for (int i = 0; i < LIVE; i++) pli_tensor_free(&live[i]);
    assert_int_equal(cache.used_bytes, 0);
    result_cache_trim(&cache, 0);
    assert_int_equal(releases, allocations);
}

/* A sanitizer must see each block freed, so it has no cache. */
#if !POISONING
RIG_TEST(a_large_result_takes_the_memory_of_the_last) {
    pli_output(g, "y", pli_arange(pli_int(g, 0), pli_size(g, "n", 0, INT32_MAX)));
    const pli_program *program = rig_compile(r, g);
    void *first = NULL, *others[3];
    int count = 0;
    for (int64_t n = 100000; n > 70000; n -= 10000) {
        pli_tensor y;
        assert_ok(pli_run(r->runner, program, 1, &(pli_tensor){&n, .dtype = PLI_I64}, 1, &y));
        assert_int_equal(y.shape[0], n);
        assert_int_equal(((const int64_t *)y.data)[n - 1], n - 1);
        if (!first) first = y.data;
        assert_ptr_equal(y.data, first);
        pli_tensor_free(&y);
        others[count++] =
            mem_alloc((size_t)n * sizeof n); /* it would take memory that was really freed */
    }
    while (count) mem_free(others[--count]);
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_smallest_block_that_fits_is_reused),
        cmocka_unit_test(the_oldest_blocks_make_room_for_new_ones),
        cmocka_unit_test(live_results_never_share_memory),
#if !POISONING
        ON(INTERPRETER, a_large_result_takes_the_memory_of_the_last),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
