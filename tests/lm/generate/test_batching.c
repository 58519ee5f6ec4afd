/* One compile and one answer, however records are cut into chunks, batched or threaded. */
#include "base/memory.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <string.h>

enum { NEW_TOKENS = 36 };

static const int lengths[] = {33, 1, 90, 2, 32, 65, 7, 31};

static const struct {
    int batch_size, chunk;
} schedules[] = {{1, 1}, {1, 0}, {3, 5}, {2, 32}, {8, 33}, {0, 0}};

typedef struct {
    int count;
    int32_t ids[COUNT_OF(lengths)][NEW_TOKENS];
} continuations;

static pli_status collect(void *context, const pli_generation *result) {
    continuations *all = context;
    assert_int_equal(result->index, all->count);
    assert_null(result->text);
    memcpy(all->ids[all->count++], result->ids, result->count * sizeof *result->ids);
    return PLI_OK;
}

static pli_generate_options sampling(continuations *all) {
    return (pli_generate_options){.size = sizeof(pli_generate_options),
                                  .max_tokens = PLI_SET(NEW_TOKENS),
                                  .temperature = PLI_SET(1),
                                  .seed = 1,
                                  .repetition_penalty = PLI_SET(1.2),
                                  .on_result = collect,
                                  .callback_context = all};
}

/* Sampled rows meet EOS at different times, so they leave and join in the middle of a batch. */
static continuations sample(pli_model *model, int batch_size, int chunk) {
    continuations all = {0};
    pli_generate_options options = sampling(&all);
    options.batch_size = batch_size;
    options.chunk = chunk;
    pli_data *data = tiny_records(COUNT_OF(lengths), lengths);
    assert_ok(pli_generate(model, data, &options, NULL));
    pli_data_free(data);
    return all;
}

static void assert_one_answer(tiny_model spec) {
    spec.no_tokenizer = true;
    const char *folder = tiny_model_write(spec);
    tiny_scores first_scores;
    continuations first_tokens;
    for (int threads = 1; threads <= 3; threads += 2) {
        int64_t compiles = pli_compile_count();
        pli_model_options options = {.size = sizeof options, .threads = threads};
        pli_model *model = pli_model_load(folder, &options);
        assert_made(model);
        for (int i = 0; i < COUNT_OF(schedules); i++) {
            int rows = schedules[i].batch_size, chunk = schedules[i].chunk;
            tiny_scores scores =
                tiny_score(model, tiny_records(COUNT_OF(lengths), lengths), rows, chunk);
            continuations tokens = sample(model, rows, chunk);
            if (threads == 1 && i == 0) first_scores = scores, first_tokens = tokens;
            assert_int_equal(scores.count, 253);
            assert_memory_equal(scores.logprobs, first_scores.logprobs, sizeof scores.logprobs);
            assert_memory_equal(&tokens, &first_tokens, sizeof tokens);
        }
        assert_int_equal(pli_compile_count(), compiles + 1);
        pli_model_free(model);
    }
}

TEST(gpt2_in_f32) { assert_one_answer((tiny_model){.family = "gpt2"}); }

TEST(qwen3_in_bf16_with_a_window) {
    assert_one_answer((tiny_model){
        .family = "qwen3",
        .dtype = PLI_BF16,
        .config =
            "{\"use_sliding_window\": true, \"sliding_window\": 9, \"max_window_layers\": 1}"});
}

static pli_model *small_model(void) {
    pli_model *model = tiny_model_interpret(tiny_model_write((tiny_model){.no_tokenizer = true}));
    assert_made(model);
    return model;
}

TEST(records_too_short_to_score_give_empty_results) {
    pli_model *model = small_model();
    tiny_scores scores = tiny_score(model, tiny_records(TINY_LENGTHS(0, 3, 1, 0)), 0, 0);
    assert_true(scores.records == 4 && scores.count == 2);
    pli_model_free(model);
}

TEST(pages_are_reused) {
    enum { PAGE_BYTES = 2 * 2 * 32 * 6 * sizeof(float) }; /* layers, k and v, slots, head size */
    pli_model *model = small_model();
    pli_model_info info = {.size = sizeof info};
    tiny_score(model, tiny_records(TINY_LENGTHS(40, 40, 40, 40, 40, 40)), 2, 0);
    assert_ok(pli_model_get_info(model, &info));
    assert_int_equal(info.cache_bytes, (4 + 1) * PAGE_BYTES); /* one takes padding */
    pli_model_free(model);
}

TEST(prefill_and_decode_are_counted_apart) {
    pli_model *model = small_model();
    pli_data *data = tiny_records(TINY_LENGTHS(5, 20, 1));
    pli_generate_options options = {
        .size = sizeof options, .chunk = 8, .max_tokens = PLI_SET(4), .ignore_eos = true};
    pli_throughput work = {.size = sizeof work};
    assert_ok(pli_generate(model, data, &options, &work));
    assert_true(work.records == 3 && work.prefill_tokens == 26 && work.decode_tokens == 9);
    assert_true(work.prefill_seconds > 0 && work.decode_seconds > 0);
    pli_data_free(data);
    pli_model_free(model);
}

static pli_status generate_briefly(pli_model *model, int64_t allocations, continuations *all) {
    *all = (continuations){0};
    pli_generate_options options = sampling(all);
    options.max_tokens.value = 2;
    pli_data *data = tiny_records(TINY_LENGTHS(3, 2));
    mem_fail_after(allocations);
    pli_status status = pli_generate(model, data, &options, NULL);
    mem_fail_after(-1);
    pli_data_free(data);
    return status;
}

TEST(a_failed_allocation_harms_no_later_call) {
    pli_model *model = small_model();
    continuations wanted, found;
    assert_ok(generate_briefly(model, -1, &wanted));
    pli_status status = PLI_ERROR_MEMORY;
    int64_t allocations = 0;
    for (; status != PLI_OK; allocations++) {
        /* A new model, so that its cache has yet to grow. */
        pli_model_free(model);
        model = small_model();
        assert_ok(pli_model_prepare(model));
        status = generate_briefly(model, allocations, &found);
        assert_true(status == PLI_OK || status == PLI_ERROR_MEMORY);
        assert_ok(generate_briefly(model, -1, &found));
        assert_memory_equal(&found, &wanted, sizeof found);
    }
    assert_true(allocations > 10);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gpt2_in_f32),
        cmocka_unit_test(qwen3_in_bf16_with_a_window),
        cmocka_unit_test(records_too_short_to_score_give_empty_results),
        cmocka_unit_test(pages_are_reused),
        cmocka_unit_test(prefill_and_decode_are_counted_apart),
        cmocka_unit_test(a_failed_allocation_harms_no_later_call),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
