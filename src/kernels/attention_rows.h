/* What attention's forward and backward kernels share: rows, visibility, and scores to weights. */
#ifndef PLIANT_KERNELS_ATTENTION_ROWS_H
#define PLIANT_KERNELS_ATTENTION_ROWS_H

#include "kernels/kernels.h"

enum { KEY_TILE = DEPTH_BLOCK };

typedef struct {
    int64_t index, batch;
    int64_t first_token, tokens;
    int64_t first_key, keys;
} attention_row;

/* Positions within a row. */
typedef struct {
    int64_t begin, end;
} key_range;

static inline int64_t list_entry(const strided *list, int64_t index) {
    return ((const int64_t *)list->data)[index * list->strides[0]];
}

static inline int64_t attention_row_count(const kernel_problem *problem) {
    const strided *offsets = optional_operand(problem, ATTENTION_QUERY_OFFSETS);
    return offsets ? offsets->shape[0] - 1 : problem->operands[ATTENTION_QUERIES].shape[0];
}

attention_row describe_row(const kernel_problem *problem, int64_t index);

/* The keys that the tokens from `first` to `last` can see, between them. */
static inline key_range visible_keys(const kernel_problem *problem, const attention_row *row,
                                     int64_t first, int64_t last) {
    if (!problem->attrs[ATTENTION_CAUSAL]) return (key_range){0, row->keys};
    int64_t shift = row->keys - row->tokens - row->first_token + 1,
            window = problem->attrs[ATTENTION_WINDOW];
    return (key_range){window ? int_max(int_max(first + shift, 0) - window, 0) : 0,
                       int_max(last + shift, 0)};
}

static inline key_range within_tile(key_range range, int64_t tile) {
    return (key_range){int_max(range.begin, tile * KEY_TILE),
                       int_min(range.end, (tile + 1) * KEY_TILE)};
}

typedef struct {
    const attention_row *row;
    int64_t token, head;
} attention_query;

/* Turns a query's products with a range of keys, at their places in one tile, into weights:
 * exp(score - max), or with `log_sum` exp(score - *log_sum). Masked keys get -0. */
softmax_part weigh_scores(const isa *set, const kernel_problem *problem, attention_query query,
                          key_range range, float *scores, const float *log_sum);

/* The first half of that: it applies any mask and bias, and says what is left to do. */
score_row masked_scores(const isa *set, const kernel_problem *problem, attention_query query,
                        key_range range, float *scores, const float *log_sum);

static inline float dropout_rate(const kernel_problem *problem) {
    const float *rate = problem->operands[ATTENTION_DROPOUT].data;
    return rate ? *rate : 0;
}

/* Applies dropout to weights, if there is any. */
void drop_weights(const isa *set, const kernel_problem *problem, attention_query query,
                  key_range range, float *weights);

#endif
