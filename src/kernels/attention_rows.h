/* What attention's forward and backward kernels share: the rows of a batch, the keys that a token
 * can see, and the conversion of scores to weights. */
#ifndef PLIANT_KERNELS_ATTENTION_ROWS_H
#define PLIANT_KERNELS_ATTENTION_ROWS_H

#include "kernels/kernels.h"

enum { KEY_TILE = CHUNK_DEPTH };

typedef struct {
    int64_t index, batch;
    int64_t first_token, tokens;
    int64_t first_key, keys;
} attention_row;

/* A range of key positions within a row. */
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

/* Returns the keys that at least one of the tokens from `first` to `last` can see. */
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

/* Turns a query's scores for a range of keys into weights, in place: exp(score - max), or exp(score
 * - *log_sum) if that is given. `scores` is indexed by position in the tile. Masked keys get -0. */
softmax_stats scores_to_weights(const isa *set, const kernel_problem *problem,
                                attention_query query, key_range range, float *scores,
                                const float *log_sum);

/* The first half of scores_to_weights: applies any mask and bias, and returns the row to
 * exponentiate. */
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
