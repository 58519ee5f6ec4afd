/* All the records of a data set, tokenized and checked. */
#ifndef PLIANT_LM_TRAIN_DATASET_H
#define PLIANT_LM_TRAIN_DATASET_H

#include "lm/models/model.h"

typedef struct {
    size_t start; /* among the set's tokens */
    int32_t length;
    int32_t targets;
    /* A classifier's record is one row and its labels. An embedder's is a row for each text. */
    int32_t first_row, rows, labels;
    size_t first_label;
} dataset_record;

typedef struct {
    int32_t length, prompt_length;
} dataset_row;

typedef struct {
    int32_t index;
    float value;
} dataset_label;

enum { DATASET_MOST_END_TOKENS = 8 };

/* Starts as {0}. */
typedef struct {
    pli_tokens tokens;
    bool *is_target; /* for each token */
    size_t flag_capacity;
    dataset_record *records;
    size_t count, capacity;
    int64_t fingerprint;   /* of every token and boundary */
    bool may_lack_targets; /* set it before reading */

    /* The tokens that its targets end texts and turns with, in the order of first use. */
    int32_t end_tokens[DATASET_MOST_END_TOKENS];
    int end_token_count;

    /* A classifier or an embedder has these in place of `is_target`. */
    pli_tokens types;
    dataset_row *rows;
    dataset_label *labels;
    size_t row_count, row_capacity, label_count, label_capacity;
    int label_width; /* the values that a record's labels stand for; 0 if it has one class */
} dataset;

typedef struct {
    int64_t max_length;
    const char *limit_name; /* what sets max_length, for a message */
    bool truncate;
} length_limit;

/* Gives the data this model's EOS, for a tokenizer that names none. dataset_read calls it. */
void dataset_choose_eos(pli_data *data, const pli_model *model);

/* Refuses a set with no targets, unless it may lack them. Free it even after a failure. */
pli_status dataset_read(dataset *set, const pli_model *model, const pli_tokenizer *tokenizer,
                        pli_data *data, length_limit limit);
void dataset_free(dataset *set);

static inline bool dataset_is_target(const dataset *set, const dataset_record *record,
                                     int32_t position) {
    return position < record->length && set->is_target[record->start + (size_t)position];
}

pli_status dataset_count_lengths(const dataset *set, int64_t *distinct);

#endif
