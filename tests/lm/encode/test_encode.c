/* Embedding, reranking and classifying. tests/peers compares the values with other tools'. */
#include "base/memory.h"
#include "base/text.h"
#include "lm/encode/encoding.h"

#include <pthread.h>

static const int lengths[] = {1, 2, 38, 3, 16, 17, 15, 1, 31, 32, 33, 7, 4, 5, 8, 9, 38, 38, 2, 24};

static pli_data *mixed_rows(int first, int count) {
    pli_data *data = pli_data_new();
    for (int r = first; r < first + count; r++) {
        int32_t ids[64];
        for (int i = 0; i < lengths[r]; i++) ids[i] = (7 * r + i * i) % 30;
        assert_ok(pli_data_add_ids(data, ids, (size_t)lengths[r]));
    }
    return data;
}

static void check_one_answer(const char *folder, pli_encoder_task task, pli_model_options loading) {
    enum { ALL = COUNT_OF(lengths) };
    loading.size = sizeof loading;
    loading.threads = 3;
    pli_model *model = pli_model_load(folder, &loading);
    assert_made(model);
    int64_t compiles = pli_compile_count();
    assert_ok(pli_model_prepare(model));
    assert_int_equal(pli_compile_count() - compiles, 1);
    encodings whole = run_task(model, task, NULL, mixed_rows(0, ALL), OPTIONS(0));
    assert_true(whole.values[0][0] != whole.values[1][0]);
    assert_same_bits(run_task(model, task, NULL, mixed_rows(0, ALL), OPTIONS(.batch_size = 1)),
                     whole);
    assert_same_bits(run_task(model, task, NULL, mixed_rows(0, ALL), OPTIONS(.batch_size = 3)),
                     whole);
    assert_same_bits(run_task(model, task, NULL, mixed_rows(0, ALL), OPTIONS(.batch_tokens = 1)),
                     whole);
    assert_same_bits(run_task(model, task, NULL, mixed_rows(0, ALL), OPTIONS(.batch_tokens = 49)),
                     whole);
    encodings tail = run_task(model, task, NULL, mixed_rows(5, ALL - 5), OPTIONS(0));
    assert_memory_equal(tail.values, whole.values[5], (ALL - 5) * sizeof *tail.values);
    assert_ok(run_task(model, task, NULL, mixed_rows(0, 0), OPTIONS(0)).status);
    assert_int_equal(pli_compile_count() - compiles, 1);
    pli_model_free(model);

    loading.threads = 1;
    model = pli_model_load(folder, &loading);
    assert_same_bits(run_task(model, task, NULL, mixed_rows(0, ALL), OPTIONS(0)), whole);
    pli_model_free(model);
}

TEST(an_embedding_has_the_same_bits_in_any_batch_and_precision) {
    const char *folder = tiny_encoder_write(
        ENCODER(.modules = "Pooling Dense Normalize",
                .files = {{"1_Pooling/config.json",
                           "{'pooling_mode': ['cls', 'max', 'mean', 'weightedmean', 'lasttoken']}"},
                          {"2_Dense/config.json", "{'in_features': 160, 'out_features': 9}"}}));
    check_one_answer(folder, PLI_TASK_EMBED, (pli_model_options){0});
    check_one_answer(folder, PLI_TASK_EMBED,
                     (pli_model_options){.weights = PLI_BF16, .compute = PLI_COMPUTE_BF16});
    check_one_answer(folder, PLI_TASK_EMBED,
                     (pli_model_options){.quantization = PLI_QUANTIZATION_INT8});
}

TEST(so_have_the_logits_with_a_window_or_a_position_bias) {
    check_one_answer(tiny_encoder_write(ENCODER(.family = "modernbert", .classifier = true)),
                     PLI_TASK_CLASSIFY, (pli_model_options){.quantization = PLI_QUANTIZATION_INT4});
    check_one_answer(tiny_encoder_write(ENCODER(.family = "mpnet", .classifier = true)),
                     PLI_TASK_CLASSIFY, (pli_model_options){.weights = PLI_F16});
}

static encodings embed_in_int8(const char *folder, pli_compute compute) {
    pli_model *model =
        pli_model_load(folder, &(pli_model_options){.size = sizeof(pli_model_options),
                                                    .quantization = PLI_QUANTIZATION_INT8,
                                                    .compute = compute});
    assert_made(model);
    encodings all = run_task(model, PLI_TASK_EMBED, NULL, mixed_rows(2, 1), OPTIONS(0));
    pli_model_free(model);
    return all;
}

TEST(a_quantised_encoder_attends_in_bf16_only_on_a_matrix_unit) {
    const char *folder = tiny_encoder_write(ENCODER(.modules = "Pooling"));
    encodings usual = embed_in_int8(folder, PLI_COMPUTE_AUTO),
              rounded = embed_in_int8(folder, PLI_COMPUTE_BF16);
    assert_int_equal(usual.values[0][0] == rounded.values[0][0], pli_has_matrix_unit());
}

TEST(a_text_is_its_ids) {
    pli_model *model = tiny_model_open(tiny_encoder_write(ENCODER(0)));
    assert_same_bits(embed(model, RECORDS("a b c", ""), OPTIONS(0)),
                     embed(model,
                           RECORDS("{'ids': [2, 4, 5, 6, 3]}",
                                   "{'input_ids': [1, 2, 3, 1], 'attention_mask': [0, 1, 1, 0]}"),
                           OPTIONS(0)));
    pli_model_free(model);
}

TEST(a_pair_is_its_ids_and_types_and_a_score_is_the_sigmoid_of_its_logit) {
    pli_model *model = tiny_model_open(
        tiny_encoder_write(ENCODER(.classifier = true, .config = "'num_labels': 1")));
    pli_data *pair = pli_data_new();
    assert_ok(pli_data_add_pair(pair, "a b", 3, "c", 1));
    encodings logits = run_task(model, PLI_TASK_CLASSIFY, NULL, pair, OPTIONS(0));
    encodings given =
        run_task(model, PLI_TASK_CLASSIFY, NULL,
                 RECORDS("{'ids': [2, 4, 5, 3, 6, 3], 'token_type_ids': [0, 0, 0, 0, 1, 1]}",
                         "{'ids': [2, 4, 5, 3, 6, 3]}"),
                 OPTIONS(0));
    assert_true(logits.values[0][0] == given.values[0][0]);
    assert_true(logits.values[0][0] != given.values[1][0]);

    encodings score = run_task(model, PLI_TASK_RERANK, "a b", RECORDS("c"), OPTIONS(0));
    assert_int_equal(score.count, 1);
    assert_float_equal(score.values[0][0], 1 / (1 + expf(-logits.values[0][0])), 1e-6);
    assert_same_bits(run_task(model, PLI_TASK_RERANK, NULL,
                              RECORDS("{'query': 'a b', 'passage': 'c'}"), OPTIONS(0)),
                     score);
    assert_int_not_equal(run_task(model, PLI_TASK_RERANK, NULL, RECORDS("c"), OPTIONS(0)).status,
                         0);
    assert_error_has("only \"text\"", "--query");
    run_task(model, PLI_TASK_RERANK, "a", RECORDS("{'ids': [4]}"), OPTIONS(0));
    assert_error_has("ids are used as given");
    run_task(model, PLI_TASK_RERANK, "\xff", RECORDS("a"), OPTIONS(0));
    assert_error_has("the query is not valid UTF-8");
    pli_model_free(model);
}

TEST(the_label_is_that_of_the_greatest_logit) {
    pli_model *model = tiny_model_open(tiny_encoder_write(ENCODER(.classifier = true)));
    encodings got = run_task(model, PLI_TASK_CLASSIFY, NULL, mixed_rows(0, 12), OPTIONS(0));
    assert_int_equal(got.count, 3);
    for (size_t r = 0; r < 12; r++) {
        const float *logits = got.values[r];
        float greatest = fmaxf(logits[0], fmaxf(logits[1], logits[2]));
        assert_string_equal(got.labels[r], greatest == logits[0]   ? "no"
                                           : greatest == logits[1] ? "maybe"
                                                                   : "yes");
    }
    assert_null(pli_model_label(model, 3));
    assert_int_equal(embed(model, RECORDS("a"), OPTIONS(0)).count, TINY_ENCODER_WIDTH);
    pli_model_free(model);
}

TEST(a_long_text_is_refused_after_the_results_before_it_or_else_cut) {
    pli_model *model = tiny_model_open(tiny_encoder_write(ENCODER(0)));
    encodings got = embed(model, RECORDS("a", "a b c", "a b c d", "b"), OPTIONS(.max_length = 5));
    assert_int_equal(got.status, PLI_ERROR_ARGUMENT);
    assert_error_has("record 2: the record has 6 tokens, but the limit is 5", "--truncate");
    assert_int_equal(got.records, 2);

    got = embed(model, RECORDS("a b c d", "a b c", "{'ids': [4, 5, 6, 7, 8, 9]}"),
                OPTIONS(.max_length = 5, .truncate = true));
    assert_int_equal(got.truncated, 2);
    assert_same_bits(
        got, embed(model, RECORDS("a b c", "a b c", "{'ids': [4, 5, 6, 7, 8]}"), OPTIONS(0)));
    pli_model_free(model);
}

TEST(dimensions_are_cut_before_they_are_normalized) {
    pli_model *model = tiny_model_open(tiny_encoder_write(ENCODER(0)));
    encodings whole = embed(model, RECORDS("a b"), OPTIONS(0));
    encodings cut = embed(model, RECORDS("a b"), OPTIONS(.dimensions = 2, .normalize = true));
    assert_int_equal(cut.count, 2);
    for (int i = 0; i < 2; i++)
        assert_float_equal(cut.values[0][i],
                           whole.values[0][i] / hypotf(whole.values[0][0], whole.values[0][1]),
                           1e-6);
    pli_model_free(model);
}

TEST(a_decoder_embeds_and_still_scores) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.family = "qwen3"}));
    tiny_scores before = tiny_probe(model);
    assert_same_bits(embed(model, mixed_rows(0, 6), OPTIONS(0)),
                     embed(model, mixed_rows(0, 6), OPTIONS(.batch_size = 1)));
    tiny_scores after = tiny_probe(model);
    assert_true(tiny_difference(&before, &after) == 0);
    pli_model_free(model);
}

TEST(bad_records_and_options_are_refused_by_name) {
    static const struct {
        const char *record, *message;
        pli_encode_options options;
    } cases[] = {
        {"{'ids': []}", "the record has no tokens", {0}},
        {"{'ids': [30]}", "the token id 30 (at position 0) is out of range", {0}},
        {"{'ids': [4], 'token_type_ids': [2]}", "the token type 2 (at position 0)", {0}},
        {"{'ids': [4], 'token_type_ids': []}", "\"token_type_ids\" has 0 items", {0}},
        {"{'ids': [4]}", "take no prompt", {.prompt = "a "}},
        {"{'text': 'a', 'text_pair': 'b'}", "both \"text\" and \"text_pair\"", {0}},
        {"{'text': 7}", "\"text\" must be a string, not 7", {0}},
        {"{'messages': []}", "needs \"text\" or \"ids\", but has \"messages\"", {0}},
        {"a \xc3", "invalid UTF-8 at byte 2", {0}},
        {"a", "the maximum length is 41, but the model takes 1 to 40", {.max_length = 41}},
        {"a", "dimensions is 33, but the embedding has 32", {.dimensions = 33}},
        {"a", "cannot be negative", {.batch_tokens = -1}},
        {"a",
         "no prompt named \"title\"; it has \"query\", \"document\"",
         {.prompt_name = "title"}},
        {"a", "not both", {.prompt = "", .prompt_name = "query"}},
        {"a", "the prompt is not valid UTF-8", {.prompt = "\xff"}},
    };
    pli_model *model = tiny_model_open(tiny_encoder_write(ENCODER(0)));
    encodings before = embed(model, RECORDS("a b"), OPTIONS(0));
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_int_not_equal(embed(model, RECORDS(cases[i].record), cases[i].options).status,
                             PLI_OK);
        assert_error_has(cases[i].message);
    }
    run_task(model, PLI_TASK_CLASSIFY, NULL, RECORDS("a"), OPTIONS(0));
    assert_error_has("no head to classify with");
    assert_int_equal(pli_embed(model, NULL, NULL, NULL), PLI_ERROR_ARGUMENT);
    pli_data *data = RECORDS("a b");
    assert_int_equal(pli_score(model, data, NULL, NULL), PLI_ERROR_UNSUPPORTED);
    assert_error_has("is an encoder");
    assert_same_bits(embed(model, data, OPTIONS(0)), before);
    pli_model_free(model);
}

static pli_status embed_again(void *model, const pli_encoding *result) {
    (void)result;
    return embed(model, RECORDS("a"), OPTIONS(0)).status;
}

TEST(a_callback_ends_the_call_and_cannot_begin_another) {
    pli_model *model = tiny_model_open(tiny_encoder_write(ENCODER(0)));
    pli_data *data = RECORDS("a", "b c");
    pli_encode_options options = {sizeof options, .on_result = embed_again,
                                  .callback_context = model};
    pli_throughput work = {.size = sizeof work};
    assert_int_equal(pli_embed(model, data, &options, &work), PLI_ERROR_ARGUMENT);
    assert_error_has("in the middle of another call");
    assert_int_equal(work.records, 0);
    assert_int_equal(work.prefill_tokens, 7);
    pli_data_free(data);
    pli_model_free(model);
}

enum { LAST_WANTED = 10 };

typedef struct {
    pthread_t caller;
    int64_t count;
} arrivals;

static pli_status take_some(void *context, const pli_encoding *result) {
    arrivals *seen = context;
    assert_true(pthread_equal(pthread_self(), seen->caller));
    assert_int_equal(result->index, seen->count++);
    return result->index < LAST_WANTED ? PLI_OK : pli_fail(PLI_ERROR_ARGUMENT, "enough");
}

TEST(with_a_step_on_each_thread_results_reach_the_caller_in_order_until_it_stops) {
    pli_model_options loading = {.size = sizeof loading, .threads = 3};
    pli_model *model = pli_model_load(tiny_encoder_write(ENCODER(0)), &loading);
    assert_made(model);
    pli_data *data = mixed_rows(0, COUNT_OF(lengths));
    arrivals seen = {.caller = pthread_self()};
    pli_encode_options options = {sizeof options, .batch_size = 1, .on_result = take_some,
                                  .callback_context = &seen};
    assert_int_equal(pli_embed(model, data, &options, NULL), PLI_ERROR_ARGUMENT);
    assert_error_has("enough");
    assert_int_equal(seen.count, LAST_WANTED + 1);
    pli_data_free(data);

    encodings wanted = embed(model, mixed_rows(0, 4), OPTIONS(0));
    for (int64_t allowed = 0, left = -1; left < 0; allowed++) {
        data = mixed_rows(0, 4);
        mem_fail_after(allowed);
        encodings got = embed(model, data, OPTIONS(.batch_size = 1));
        left = mem_fail_after(-1);
        if (got.status != PLI_ERROR_MEMORY) assert_same_bits(got, wanted);
    }
    pli_model_free(model);
}

TEST(any_allocation_may_fail) {
    const char *folder = tiny_encoder_write(
        ENCODER(.modules = "Pooling Dense",
                .files = {{"2_Dense/config.json", "{'in_features': 32, 'out_features': 3}"},
                          {"config_sentence_transformers.json",
                           "{'prompts': {'query': 'q '}, 'default_prompt_name': 'query'}"}}));
    pli_model *model = tiny_model_open(folder);
    encodings wanted = embed(model, RECORDS("a b", "{'text': 'c'}", "{'ids': [4]}"), OPTIONS(0));
    for (int64_t allowed = 0, left = -1; left < 0; allowed++) {
        pli_data *data = RECORDS("a b", "{'text': 'c'}", "{'ids': [4]}");
        mem_fail_after(allowed);
        encodings got = embed(model, data, OPTIONS(0));
        left = mem_fail_after(-1);
        if (got.status != PLI_ERROR_MEMORY) assert_same_bits(got, wanted);
    }
    pli_model_free(model);
    for (int64_t allowed = 0, left = -1; left < 0; allowed++) {
        mem_fail_after(allowed);
        model = tiny_model_interpret(folder);
        left = mem_fail_after(-1);
        pli_encoder_info info = {.size = sizeof info};
        if (model) assert_ok(pli_model_get_encoder_info(model, PLI_TASK_EMBED, NULL, &info));
        assert_true(model ? info.count == 3 : pli_last_status() == PLI_ERROR_MEMORY);
        pli_model_free(model);
    }
}

/* Tokenizing a longer text takes more allocations. */
static int64_t allocations_of_reranking(pli_model *model, int query_words, int documents) {
    enum { PLENTY = 1 << 30 };
    text_buffer query = {0};
    for (int i = 0; i < query_words; i++) text_add(&query, "a ");
    pli_data *data = pli_data_new();
    for (int i = 0; i < documents; i++) assert_ok(pli_data_add_text(data, "b", 1));
    mem_fail_after(PLENTY);
    encodings got = run_task(model, PLI_TASK_RERANK, query.bytes, data, OPTIONS(.truncate = true));
    int64_t count = PLENTY - mem_fail_after(-1);
    assert_ok(got.status);
    text_free(&query);
    return count;
}

TEST(a_query_is_tokenized_once) {
    pli_model *model = tiny_model_open(
        tiny_encoder_write(ENCODER(.classifier = true, .config = "'id2label': {'0': 'x'}")));
    allocations_of_reranking(model, 50, 8);
    int64_t more[2];
    for (int i = 0; i < 2; i++)
        more[i] = allocations_of_reranking(model, 500, 1 + 7 * i) -
                  allocations_of_reranking(model, 50, 1 + 7 * i);
    assert_true(more[0] > 0);
    assert_int_equal(more[1], more[0]);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_embedding_has_the_same_bits_in_any_batch_and_precision),
        cmocka_unit_test(so_have_the_logits_with_a_window_or_a_position_bias),
        cmocka_unit_test(a_quantised_encoder_attends_in_bf16_only_on_a_matrix_unit),
        cmocka_unit_test(a_text_is_its_ids),
        cmocka_unit_test(a_pair_is_its_ids_and_types_and_a_score_is_the_sigmoid_of_its_logit),
        cmocka_unit_test(the_label_is_that_of_the_greatest_logit),
        cmocka_unit_test(a_long_text_is_refused_after_the_results_before_it_or_else_cut),
        cmocka_unit_test(dimensions_are_cut_before_they_are_normalized),
        cmocka_unit_test(a_decoder_embeds_and_still_scores),
        cmocka_unit_test(bad_records_and_options_are_refused_by_name),
        cmocka_unit_test(a_callback_ends_the_call_and_cannot_begin_another),
        cmocka_unit_test(
            with_a_step_on_each_thread_results_reach_the_caller_in_order_until_it_stops),
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(a_query_is_tokenized_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
