/* A token's log-probability has the same bits whether it is scored, searched or trained on. */
#include "lm/models/step.h"
#include "lm/precision_fixtures.h"

static const char *wide;

static tiny_run train_once(pli_model *model, int length) {
    pli_train_options options =
        TINY_OPTIONS(.steps = PLI_SET(1), .learning_rate = PLI_SET(2e-3), .dropout = PLI_SET(0));
    tiny_run run = tiny_train(model, tiny_records(1, &length), options, 0);
    assert_ok(run.status);
    return run;
}

/* Decodes the record a token at a time, and normalises the logits as beam search does. */
static void assert_searches_as_it_scores(pli_model *model, int length, const tiny_scores *scores) {
    pli_data *data = tiny_records(1, &length);
    const pli_record *record;
    assert_ok(pli_data_next(data, NULL, &record));
    assert_ok(pli_kv_cache_add_rows(model->cache, 1));
    void *scratch = mem_alloc(pli_row_scratch_bytes(TINY_VOCABULARY));
    for (int i = 0; i + 1 < length; i++) {
        step_results results;
        step_row row = {.ids = record->ids + i, .count = 1, .logit_count = 1};
        assert_ok(step_run(model, &row, 1, &results));
        float *logits = results.logits.data;
        assert_ok(pli_log_softmax_row(logits, TINY_VOCABULARY, scratch));
        assert_memory_equal(&logits[record->ids[i + 1]], &scores->logprobs[i], sizeof *logits);
        pli_tensor_free(&results.logits);
        pli_tensor_free(&results.logprobs);
    }
    mem_free(scratch);
    pli_kv_cache_drop_row(model->cache, 0);
    pli_data_free(data);
}

/* Training reports a mean, which is exact for one target or two. */
static void assert_one_answer(pli_model_options options, const char *adapted) {
    pli_model *model = load(wide, options);
    if (adapted)
        assert_ok(
            pli_model_add_adapter(model, &(pli_adapter_options){sizeof(pli_adapter_options),
                                                                .rank = 2, .targets = adapted}));
    train_once(model, 9); /* so that an adapter changes the result */
    for (int length = 2; length <= 3; length++) {
        tiny_scores scores = tiny_score(model, tiny_records(1, &length), 0, 0);
        assert_searches_as_it_scores(model, length, &scores);
        double scored = -(scores.logprobs[0] + scores.logprobs[1]) / (float)(length - 1);
        double trained = train_once(model, length).steps[0].loss;
        assert_memory_equal(&trained, &scored, sizeof scored);
    }
    pli_model_free(model);
}

#define BF16 .weights = PLI_BF16, .compute = PLI_COMPUTE_BF16

TEST(through_the_fused_loss) {
    for (int place = 0; next_isa(&place);) assert_one_answer(WITH(0), NULL);
    assert_one_answer(WITH(BF16), "q_proj,v_proj");
    assert_one_answer(WITH(INT4), "q_proj,v_proj");
}

TEST(with_lora_on_the_head) {
    assert_one_answer(WITH(0), "lm_head");
    assert_one_answer(WITH(BF16), "lm_head");
    assert_one_answer(WITH(INT8), "lm_head");
}

int main(void) {
    wide = write_wide_model();
    const struct CMUnitTest tests[] = {cmocka_unit_test(through_the_fused_loss),
                                       cmocka_unit_test(with_lora_on_the_head)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
