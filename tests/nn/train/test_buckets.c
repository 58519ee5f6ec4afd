/* Padding, and the choice of buckets. */
#include "nn/fixtures.h"

#include "base/scalar.h"

static void assert_tensor(pli_tensor *tensor, const char *type, const void *data) {
    text_buffer printed = {0};
    tensor_print_type(&printed, tensor->dtype, tensor->rank, tensor->shape);
    assert_string_equal(text_string(&printed), type);
    assert_memory_equal(tensor->data, data,
                        (size_t)pli_tensor_count(tensor) * pli_dtype_size(tensor->dtype));
    text_free(&printed);
    pli_tensor_free(tensor);
}

TEST(any_axes_of_a_strided_tensor_are_padded) {
    int32_t values[] = {1, 2, 3, 4, 5, 6};
    pli_tensor transposed = {values, PLI_I32, 2, (int64_t[]){3, 2}, (int64_t[]){1, 3}}, padded,
               mask;
    assert_ok(pli_pad_tensor(&transposed, (int64_t[]){4, 3}, -1, &padded, &mask));
    assert_tensor(&padded, "i32[4,3]", (int32_t[]){1, 4, -1, 2, 5, -1, 3, 6, -1, -1, -1, -1});
    assert_tensor(&mask, "bool[4,3]", (bool[]){1, 1, 0, 1, 1, 0, 1, 1, 0, 0, 0, 0});
    assert_ok(pli_pad_tensor(&transposed, (int64_t[]){PLI_KEEP_SIZE, 3}, 0, &padded, &mask));
    assert_tensor(&padded, "i32[3,3]", (int32_t[]){1, 4, 0, 2, 5, 0, 3, 6, 0});
    assert_tensor(&mask, "bool[3]", (bool[]){1, 1, 0});
    assert_ok(pli_pad_tensor(&transposed, (int64_t[]){4, PLI_KEEP_SIZE}, 9, &padded, NULL));
    assert_tensor(&padded, "i32[4,2]", (int32_t[]){1, 4, 2, 5, 3, 6, 9, 9});
}

TEST(records_are_stacked_and_padded) {
    float values[] = {1, 2, 3, 4};
    pli_tensor records[] = {{values, PLI_F32, 2, (int64_t[]){2, 2}, NULL},
                            {NULL, PLI_F32, 2, (int64_t[]){0, 2}, NULL},
                            {values + 2, PLI_F32, 2, (int64_t[]){1, 2}, NULL}},
               padded, mask;
    assert_ok(pli_pad_records(3, records, (int64_t[]){4, 2, PLI_KEEP_SIZE}, 0, &padded, &mask));
    assert_tensor(&padded, "f32[4,2,2]", (float[16]){1, 2, 3, 4, 0, 0, 0, 0, 3, 4});
    assert_tensor(&mask, "bool[4,2]", (bool[8]){1, 1, 0, 0, 1});

    assert_refused(pli_pad_records(3, records, (int64_t[]){2, 2, 2}, 0, &padded, &mask),
                   "3 records do not fit 2 rows");
    assert_refused(pli_pad_records(3, records, (int64_t[]){3, 1, 2}, 0, &padded, &mask),
                   "record 0: axis 0 has size 2, which does not fit 1");
    assert_refused(pli_pad_records(3, records, (int64_t[]){3, PLI_KEEP_SIZE, 2}, 0, &padded, &mask),
                   "record 1", "record 0 has 2");
    assert_refused(pli_pad_records(0, records, (int64_t[]){3, 2, 2}, 0, &padded, &mask),
                   "0 records");
    assert_refused(pli_pad_tensor(records, NULL, 0, &padded, &mask), "sizes");
    assert_refused(pli_pad_tensor(records, (int64_t[]){INT64_MAX, 2}, 0, &padded, &mask),
                   "too large");
    records[2].dtype = PLI_I32;
    assert_refused(pli_pad_records(3, records, (int64_t[]){3, 2, 2}, 0, &padded, &mask),
                   "record 2 is i32");
    assert_refused(pli_pad_tensor(&records[2], (int64_t[]){2, 2}, 0.5, &padded, &mask),
                   "i32 cannot be padded with 0.5");
}

/* INT64_MAX if some length fits no bucket. */
static int64_t padded_total(int count, const int64_t *lengths, int bucket_count,
                            const int64_t *buckets) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        int64_t bucket = pli_bucket_for(bucket_count, buckets, lengths[i]);
        if (bucket < 0) return INT64_MAX;
        total += bucket;
    }
    return total;
}

static int64_t draw(int64_t key, int64_t counter, int64_t limit) {
    return int_mod(random_bits(key, counter), limit);
}

TEST(no_other_buckets_waste_less) {
    enum { SIZES = 9, MOST = 30 };
    for (int trial = 0; trial < 300; trial++) {
        int64_t sizes[SIZES] = {draw(trial, -1, 2)}, lengths[MOST], buckets[SIZES],
                best = INT64_MAX;
        for (int i = 1; i < SIZES; i++)
            sizes[i] = sizes[i - 1] + 1 + draw(trial, MOST + i, 1 + trial % 20);
        int count = 1 + trial % MOST, limit = 1 + (int)draw(trial, -2, SIZES), chosen;
        for (int i = 0; i < count; i++) lengths[i] = sizes[draw(trial, i, SIZES)];
        for (unsigned subset = 1; subset < 1U << SIZES; subset++) {
            chosen = 0;
            for (int i = 0; i < SIZES; i++)
                if (subset >> i & 1) buckets[chosen++] = sizes[i];
            if (chosen <= limit)
                best = int_min(best, padded_total(count, lengths, chosen, buckets));
        }
        assert_ok(pli_choose_buckets((size_t)count, lengths, limit, buckets, &chosen));
        assert_in_range(chosen, 1, limit);
        for (int i = 1; i < chosen; i++) assert_true(buckets[i - 1] < buckets[i]);
        assert_int_equal(padded_total(count, lengths, chosen, buckets), best);
    }
}

TEST(a_million_distinct_lengths_are_split_evenly) {
    enum { COUNT = 1000000, BUCKETS = 8, UNIT = 1 << 20 };
    static int64_t lengths[COUNT];
    for (int64_t i = 0; i < COUNT; i++) lengths[i] = (i * 7919 % COUNT + 1) * UNIT;
    int64_t buckets[BUCKETS];
    int chosen;
    assert_ok(pli_choose_buckets(COUNT, lengths, BUCKETS, buckets, &chosen));
    assert_int_equal(chosen, BUCKETS);
    for (int64_t i = 0; i < BUCKETS; i++)
        assert_int_equal(buckets[i], (i + 1) * (COUNT / BUCKETS) * UNIT);
}

TEST(impossible_buckets_are_refused) {
    int64_t buckets[2] = {8, 4};
    int chosen = -1;
    assert_int_equal(pli_bucket_for(2, buckets, 9), -1);
    assert_error_has("length of 9", "the largest is 8");
    assert_refused(pli_choose_buckets(2, (int64_t[]){3, -1}, 2, buckets, &chosen),
                   "length 1 is -1");
    assert_refused(pli_choose_buckets(2, (int64_t[]){3, INT64_MAX}, 1, buckets, &chosen),
                   "too large");
    assert_refused(pli_choose_buckets(1, (int64_t[]){3}, 0, buckets, &chosen), "0 buckets");
    assert_ok(pli_choose_buckets(0, NULL, 2, buckets, &chosen));
    assert_int_equal(chosen, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_axes_of_a_strided_tensor_are_padded),
        cmocka_unit_test(records_are_stacked_and_padded),
        cmocka_unit_test(no_other_buckets_waste_less),
        cmocka_unit_test(a_million_distinct_lengths_are_split_evenly),
        cmocka_unit_test(impossible_buckets_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
