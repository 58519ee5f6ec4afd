/* What attention's backward kernel shares with its form for the matrix unit. */
#ifndef PLIANT_KERNELS_ATTENTION_BACKWARD_H
#define PLIANT_KERNELS_ATTENTION_BACKWARD_H

#include "kernels/attention_tiles.h"

/* A block's queries, or the gradients of its results, in the forms for `score` and for `mix`. */
typedef struct {
    int64_t size;
    float *slices, *rows;
} token_vectors;

/* Some tokens of one head, against one tile of keys. */
typedef struct {
    const isa *set;
    const kernel_problem *problem;
    attention_row row;
    int64_t kv_head, head, token, count;
    int64_t tile;
    tile_panels keys_to_score, keys_to_mix, values_to_score;
    token_vectors queries, cotangents;
    float *weights, *slopes; /* [count, KEY_TILE]: probabilities, and the gradients of the scores */
    float *sums;             /* one slice's share of a gradient */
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

/* What some of the block's tokens see of the tile. */
static inline key_range seen_by(const backward_block *b, int64_t first, int64_t count) {
    return within_tile(
        visible_keys(b->problem, &b->row, b->token + first, b->token + first + count - 1), b->tile);
}

/* The gradient has the shape of operand `which`, and is row-major. */
static inline float *gradient_row(const backward_block *b, int which, int64_t index) {
    const int64_t *shape = b->problem->operands[which].shape;
    int64_t place =
        which == ATTENTION_QUERIES
            ? (b->row.batch * shape[1] + b->token + index) * shape[2] + b->head
            : (key_batch(b) * shape[1] + b->row.first_key + index) * shape[2] + b->kv_head;
    return b->problem->results[which] + place * shape[3];
}

static inline const float *log_sum_of(const backward_block *b, int64_t i) {
    const strided *log_sums = &b->problem->operands[ATTENTION_GIVEN_LOG_SUMS];
    return (const float *)log_sums->data + b->row.batch * log_sums->strides[0] +
           (b->token + i) * log_sums->strides[1] + b->head * log_sums->strides[2];
}

/* A token's result times that result's gradient, which `cotangents.rows` holds. */
float share_of(const backward_block *b, int64_t i);

/* On entry `weights` has q.k, and `slopes` the cotangent dotted with each value. */
void differentiate_softmax(const backward_block *b, int64_t i, key_range keys);

/* Takes all the heads and tokens that see a tile. `memory` has unit_backward_floats. */
int64_t unit_backward_floats(int64_t head_size);
void unit_differentiate_tile(const backward_block *b, const tile_place *place, float *memory)
    __attribute__((nonnull));

#endif
