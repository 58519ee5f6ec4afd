/* What attention's backward pass shares with its variant for the matrix unit. */
#ifndef PLIANT_KERNELS_ATTENTION_BACKWARD_H
#define PLIANT_KERNELS_ATTENTION_BACKWARD_H

#include "kernels/attention_tiles.h"

/* A block's queries or cotangents (dO), copied in the layouts for `qk` (slices) and `pv` (rows). */
typedef struct {
    int64_t size;
    float *slices, *rows;
} token_vectors;

/* A block of tokens of one head, against one tile of keys. */
typedef struct {
    const isa *set;
    const kernel_problem *problem;
    attention_row row;
    int64_t kv_head, head, token, count;
    int64_t tile;
    tile_panels keys_for_qk, keys_for_pv, values_for_qk;
    token_vectors queries, cotangents;
    float *weights, *score_gradients; /* P and dS, each [count, KEY_TILE] */
    float *sums;                      /* one slice's contribution to a gradient */
    float *buffers[3];
} backward_block;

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

static inline matrix token_rows(const backward_block *b, int which) {
    return rows_of(&b->problem->operands[which], b->row.batch, b->token, b->count, b->head);
}

static inline int64_t key_batch(const backward_block *b) {
    return optional_operand(b->problem, ATTENTION_KEY_OFFSETS) ? 0 : b->row.index;
}

/* Returns the keys of the tile that `count` of the block's tokens can see, from token `first`
 * on. */
static inline key_range seen_by(const backward_block *b, int64_t first, int64_t count) {
    return within_tile(
        visible_keys(b->problem, &b->row, b->token + first, b->token + first + count - 1), b->tile);
}

/* The gradient has the shape of operand `which`, and is row-major. */
static inline float *gradient_row(const backward_block *b, int which, int64_t index) {
    const int64_t *shape = b->problem->operands[which].shape;
    int64_t row =
        which == ATTENTION_QUERIES
            ? (b->row.batch * shape[1] + b->token + index) * shape[2] + b->head
            : (key_batch(b) * shape[1] + b->row.first_key + index) * shape[2] + b->kv_head;
    return b->problem->results[which] + row * shape[3];
}

static inline const float *log_sum_of(const backward_block *b, int64_t i) {
    const strided *log_sums = &b->problem->operands[ATTENTION_GIVEN_LOG_SUMS];
    return (const float *)log_sums->data + b->row.batch * log_sums->strides[0] +
           (b->token + i) * log_sums->strides[1] + b->head * log_sums->strides[2];
}

/* FlashAttention's D: the dot product of token i's output with its cotangent, which must be in
 * `cotangents.rows`. */
float delta_of(const backward_block *b, int64_t i);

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

/* Handles all the heads and tokens that see a tile. `memory` holds unit_backward_floats. */
int64_t unit_backward_floats(int64_t head_size);
void unit_differentiate_tile(const backward_block *b, const tile_region *region, float *memory)
    __attribute__((nonnull));

#endif
