/* What the driver of attention's backward pass shares with its two ways of computing a tile. */
#ifndef PLIANT_KERNELS_ATTENTION_BACKWARD_H
#define PLIANT_KERNELS_ATTENTION_BACKWARD_H

#include "kernels/attention_tiles.h"

enum { KEY_GRADIENTS = 1 << ATTENTION_KEYS | 1 << ATTENTION_VALUES };

/* A task's part of one kv head of one row: the terms of some tokens and some keys, which it adds to
 * the gradients that it `writes`. */
typedef struct {
    attention_row row;
    int64_t kv_head;
    int64_t first_token, end_token;
    key_range keys;
    unsigned writes; /* a bit for each gradient */
} backward_part;

/* A block of tokens of one head, against the part's keys in one tile. */
typedef struct {
    const isa *set;
    const kernel_problem *problem;
    backward_part part;
    const backward_part *following; /* the part that this thread is likely to take next, or NULL */
    int64_t group, head, token, count;
    key_range keys;
    prefetch_queue *queue;
    float *weights, *score_gradients; /* P and dS, each [count, KEY_TILE] */
    float *cotangents;                /* dO, in rows of whole panels */
    float *deltas;
} backward_block;

static inline bool writes(const backward_block *b, int gradient) {
    return b->part.writes >> gradient & 1;
}

/* Moves to the next block of at most `tokens` tokens, and returns false after the last. Begin with
 * a `count` of 0. It queues what the block after that one needs. */
bool next_block(backward_block *b, int64_t tokens);

static inline matrix token_rows(const backward_block *b, int which) {
    return rows_of(&b->problem->operands[which], b->part.row.batch, b->token, b->count, b->head);
}

static inline int64_t key_batch(const kernel_problem *problem, const attention_row *row) {
    return optional_operand(problem, ATTENTION_KEY_OFFSETS) ? 0 : row->index;
}

/* Returns the keys of the tile that `count` of the block's tokens can see, from token `first`
 * on. */
static inline key_range seen_by(const backward_block *b, int64_t first, int64_t count) {
    return common_keys(
        visible_keys(b->problem, &b->part.row, b->token + first, b->token + first + count - 1),
        b->keys);
}

/* The gradient has the shape of operand `which`, and is row-major. */
static inline float *gradient_row(const backward_block *b, int which, int64_t index) {
    const int64_t *shape = b->problem->operands[which].shape;
    int64_t row =
        which == ATTENTION_QUERIES
            ? (b->part.row.batch * shape[1] + b->token + index) * shape[2] + b->head
            : (key_batch(b->problem, &b->part.row) * shape[1] + b->part.row.first_key + index) *
                      shape[2] +
                  b->part.kv_head;
    return b->problem->results[which] + row * shape[3];
}

static inline const float *log_sum_of(const backward_block *b, int64_t i) {
    const strided *log_sums = &b->problem->operands[ATTENTION_GIVEN_LOG_SUMS];
    return (const float *)log_sums->data + b->part.row.batch * log_sums->strides[0] +
           (b->token + i) * log_sums->strides[1] + b->head * log_sums->strides[2];
}

/* Fills in `cotangents`, and `deltas` with FlashAttention's D: the dot product of each token's
 * output with its cotangent. */
void read_cotangents(const backward_block *b);

/* Adds rows of whole panels to those of a gradient, from row `first` as gradient_row counts them.
 */
void add_to_gradient(const backward_block *b, int which, int64_t first, int64_t count,
                     const float *rows);

/* Whether anything needs the gradients of the final scores, before they become those of QK. */
static inline bool needs_score_gradients(const kernel_problem *problem) {
    return problem->results[ATTENTION_BIAS_GRADIENT] ||
           problem->results[ATTENTION_POSITION_GRADIENT] ||
           optional_operand(problem, ATTENTION_SOFT_CAP);
}

/* masked_scores for at most UNIT_SLICE_ROWS tokens, each with its log-sum-exp as the maximum. */
void masked_scores_of(const backward_block *b, int64_t first, int count, key_range keys,
                      score_row *rows);

/* For at most SLICE_ROWS tokens, turns the scores in `weights` into P, and the dP in
 * `score_gradients` into dS. */
void differentiate_softmax(const backward_block *b, int64_t first, int count, key_range keys);

/* These handle all of a part's heads and tokens for one tile, with multiply-adds or on the matrix
 * unit. `memory` holds the floats that the function before each counts. */
int64_t float_backward_floats(int64_t head_size);
void float_differentiate_tile(const backward_block *b, const tile_region *region, float *memory)
    __attribute__((nonnull));
int64_t unit_backward_floats(int64_t head_size);
void unit_differentiate_tile(const backward_block *b, const tile_region *region, float *memory)
    __attribute__((nonnull));

#endif
