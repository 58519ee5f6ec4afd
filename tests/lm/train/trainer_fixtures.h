/* What the tests of trainers share. */
#ifndef PLIANT_TESTS_LM_TRAIN_TRAINER_FIXTURES_H
#define PLIANT_TESTS_LM_TRAIN_TRAINER_FIXTURES_H

#include "lm/precision_fixtures.h"

#define STEP(...) \
    (&(pli_trainer_step_options){.size = sizeof(pli_trainer_step_options), __VA_ARGS__})

static inline pli_trainer *try_trainer(pli_model *model, pli_train_options options) {
    options.size = sizeof options;
    if (!options.learning_rate.set) options.learning_rate = (pli_optional_real)PLI_SET(1e-2);
    return pli_trainer_new(model, &options);
}

static inline pli_trainer *new_trainer(pli_model *model, pli_train_options options) {
    pli_trainer *trainer = try_trainer(model, options);
    assert_made(trainer);
    return trainer;
}

static inline tiny_scores scores_of(const pli_record_logprobs *records) {
    tiny_scores scores = {(int)records->records,
                          .count = (size_t)records->offsets[records->records]};
    assert_true(scores.count <= TINY_MOST_SCORES);
    memcpy(scores.logprobs, records->logprobs, scores.count * sizeof(float));
    return scores;
}

typedef struct {
    pli_train_progress progress;
    tiny_scores scores;
} taken_step;

/* This and the next free the data. */
static inline taken_step take_step(pli_trainer *trainer, pli_data *data,
                                   const pli_trainer_step_options *options) {
    const pli_trainer_result *result;
    assert_ok(pli_trainer_step(trainer, data, options, &result));
    pli_data_free(data);
    return (taken_step){*result->progress, scores_of(result->records)};
}

static inline tiny_scores logprobs_of(pli_trainer *trainer, pli_data *data, pli_policy policy) {
    const pli_record_logprobs *records;
    assert_ok(pli_trainer_logprobs(trainer, data, policy, &records));
    pli_data_free(data);
    return scores_of(records);
}

/* Each way in which a record can begin as the one before it does: it parts from it, repeats it, is
 * a prefix of it, extends it, shares one token, or has too few tokens to predict any. */
static inline pli_data *related_records(void) {
    static const char *const texts[] = {"abcdefgh", "abcdxyz", "abcdxyz", "abcd", "abcdxq",
                                        "aq",       "a",       "",        "zbcd", "zbcdefghijk"};
    pli_data *data = pli_data_new();
    for (int i = 0; i < COUNT_OF(texts); i++) {
        int32_t ids[16];
        for (size_t j = 0; j < strlen(texts[i]); j++) ids[j] = texts[i][j] - 'a';
        assert_ok(pli_data_add_ids(data, ids, strlen(texts[i])));
    }
    return data;
}

enum { RELATED_RECORDS = 10, RELATED_TARGETS = 41 };

static inline pli_model *with_adapter(pli_model *model, pli_adapter_options options) {
    options.size = sizeof options;
    if (!options.rank) options.rank = 2;
    assert_ok(pli_model_add_adapter(model, &options));
    return model;
}
#define LORA(...) ((pli_adapter_options){__VA_ARGS__})

#endif
