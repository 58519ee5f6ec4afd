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

/* One head of `count` tokens or keys of x [batch, tokens, heads, size]. */
static inline matrix rows_of(const strided *x, int64_t batch, int64_t first, int64_t count,
                             int64_t head) {
    return (matrix){
        element_at(x->data, x->dtype,
                   batch * x->strides[0] + first * x->strides[1] + head * x->strides[2]),
        x->dtype,
        count,
        x->shape[3],
        x->strides[1],
        x->strides[3]};
}

/* A token's position among its row's keys. It is negative if the row has too few of those. */
static inline int64_t position_in_row(const attention_row *row, int64_t token) {
    return token - row->first_token + row->keys - row->tokens;
}

/* Returns the keys that at least one of the tokens from `first` to `last` can see. */
static inline key_range visible_keys(const kernel_problem *problem, const attention_row *row,
                                     int64_t first, int64_t last) {
    const int64_t given = problem->attrs[ATTENTION_WINDOW], widest = row->keys + row->tokens,
                  window = given ? int_min(given, widest) : widest,
                  end =
                      position_in_row(row, last) + (problem->attrs[ATTENTION_CAUSAL] ? 1 : window);
    return (key_range){int_max(position_in_row(row, first) + 1 - window, 0),
                       int_min(int_max(end, 0), row->keys)};
}

static inline key_range common_keys(key_range a, key_range b) {
    return (key_range){int_max(a.begin, b.begin), int_min(a.end, b.end)};
}

static inline key_range within_tile(key_range range, int64_t tile) {
    return common_keys(range, (key_range){tile * KEY_TILE, (tile + 1) * KEY_TILE});
}

typedef struct {
    const attention_row *row;
    int64_t token, head;
} attention_query;

/* Keys whose position biases are `step` apart in a head's table, from `entry` on. */
typedef struct {
    key_range keys;
    int64_t entry, step;
} bias_run;

enum { BIAS_RUNS = 3 };

/* Splits a range into the keys before the table's reach, within it and after it. Returns the number
 * of runs, none of which is empty. */
int find_bias_runs(const kernel_problem *problem, attention_query query, key_range range,
                   bias_run runs[BIAS_RUNS]);

/* An absent operand gives 0. */
static inline float scalar_operand(const kernel_problem *problem, int which) {
    const float *value = problem->operands[which].data;
    return value ? *value : 0;
}

/* The soft cap is this factor, a tanh, and then the cap as the scale. */
static inline float soft_cap_factor(const kernel_problem *problem) {
    return scalar_operand(problem, ATTENTION_SCALE) / scalar_operand(problem, ATTENTION_SOFT_CAP);
}

/* Consecutive queries of one row: `heads` heads of each token, starting at `first_head`. The first
 * token lacks the heads before `head`. */
typedef struct {
    const attention_row *row;
    int64_t token, head, first_head, heads;
} query_cursor;

static inline attention_query take_query(query_cursor *at) {
    const attention_query query = {at->row, at->token, at->head};
    if (++at->head == at->first_head + at->heads) at->head = at->first_head, at->token++;
    return query;
}

/* Applies any soft cap, mask and biases to the scores of `count` queries, and fills in the `rows`
 * to exponentiate. A query's scores are LEFT_STRIDE after the last one's, and are indexed by
 * position in the tile. */
void masked_scores(const isa *set, const kernel_problem *problem, const query_cursor *first,
                   int count, key_range range, float *scores, score_row *restrict rows);

static inline float dropout_rate(const kernel_problem *problem) {
    return scalar_operand(problem, ATTENTION_DROPOUT);
}

/* Applies dropout to the weights of `count` queries, which are laid out as those scores are. */
void drop_weights(const isa *set, const kernel_problem *problem, query_cursor at, int count,
                  key_range range, float *weights);

#endif
