/* Attention's gradients for one tile of keys, with f32 multiply-adds. A key's gradient is one chain
 * of them over the heads and the tokens, so it does not depend on the blocks.
 *
 * Masked terms have a zero coefficient, but zero times a NaN or an infinity is NaN. So sums that
 * come out as NaN are repeated without those terms. */
#include "kernels/attention_backward.h"

#include <string.h>

enum { BLOCK_TOKENS = 8 * SLICE_ROWS };

typedef struct {
    backward_block block;
    int64_t head_size, value_size;
    tile_panels keys_for_qk, keys_for_pv, values_for_qk;
    float *queries, *query_sums;
    float *key_sums, *value_sums; /* a row for each of the tile's keys, and a slice to spare */
    float *buffers[3];
    bool skips_zeros;
} float_tile;

static void lay_out(float_tile *t, workspace_cursor *at, int64_t head_size) {
    const int64_t width = round_up(head_size, PANEL);
    t->block.weights = take_floats(at, BLOCK_TOKENS * LEFT_STRIDE);
    t->block.score_gradients = take_floats(at, BLOCK_TOKENS * LEFT_STRIDE);
    t->block.deltas = take_floats(at, BLOCK_TOKENS);
    t->block.cotangents = take_floats(at, BLOCK_TOKENS * width);
    t->queries = take_floats(at, BLOCK_TOKENS * width);
    t->query_sums = take_floats(at, SLICE_ROWS * width);
    t->key_sums = take_floats(at, (KEY_TILE + SLICE_ROWS) * width);
    t->value_sums = take_floats(at, (KEY_TILE + SLICE_ROWS) * width);
    for (int i = 0; i < COUNT_OF(t->buffers); i++)
        t->buffers[i] = take_floats(at, tile_buffer_floats(head_size));
}

int64_t float_backward_floats(int64_t head_size) {
    workspace_cursor at = {0};
    lay_out(&(float_tile){0}, &at, head_size);
    return at.floats;
}

/* Adds the terms of a product whose coefficient is not zero, with the rounding of `pv`. */
static void add_nonzero_terms(const isa *set, const slice_product *p, int64_t rows,
                              int64_t row_stride, int64_t depth_stride) {
    for (int64_t row = 0; row < rows; row++)
        for (int k = p->begin; k < p->end; k++) {
            const float coefficient = p->left[row * row_stride + k * depth_stride];
            if (coefficient != 0)
                set->add_scaled(p->result + row * round_up(p->size, PANEL), coefficient, p->right,
                                k, p->size);
        }
}

/* ---- A slice of tokens ---- */

static void qk_slice(const backward_block *b, int64_t first, int count, key_range keys,
                     const float *rows, int64_t size, const tile_panels *right, float *result) {
    const int64_t stride = round_up(size, PANEL);
    slice_product product =
        product_over(keys, rows + first * stride, right, size, result + first * LEFT_STRIDE);
    product.left_stride = stride;
    prefetch_step(b->queue);
    b->set->qk[CACHE_INDEX(right->dtype)][count](&product);
}

/* pv_transposed takes whole slices of keys, so it reads a little beyond what these tokens see. */
static void clear_margins(float *rows, int64_t count, const slice_product *seen) {
    for (float *row = rows; row < rows + count * LEFT_STRIDE; row += LEFT_STRIDE) {
        memset(row + seen->end, 0, SLICE_ROWS * sizeof *row);
        for (int key = seen->begin - 1; key >= 0 && key > seen->begin - SLICE_ROWS; key--)
            row[key] = 0;
    }
}

static void differentiate_tokens(const float_tile *t, int64_t first, int count) {
    const backward_block *b = &t->block;
    const key_range keys = seen_by(b, first, count);
    if (keys.begin >= keys.end) return;
    qk_slice(b, first, count, keys, t->queries, t->head_size, &t->keys_for_qk, b->weights);
    qk_slice(b, first, count, keys, b->cotangents, t->value_size, &t->values_for_qk,
             b->score_gradients);
    prefetch_step(b->queue);
    differentiate_softmax(b, first, count, keys);
    const slice_product product = product_over(keys, b->score_gradients + first * LEFT_STRIDE,
                                               &t->keys_for_pv, t->head_size, t->query_sums);
    clear_margins(b->weights + first * LEFT_STRIDE, count, &product);
    clear_margins(b->score_gradients + first * LEFT_STRIDE, count, &product);
    prefetch_step(b->queue);
    if (!writes(b, ATTENTION_QUERIES)) return;
    b->set->pv[CACHE_INDEX(t->keys_for_pv.dtype)][count](&product);
    const int64_t floats = count * round_up(t->head_size, PANEL);
    if (b->set->has_nan(t->query_sums, floats)) {
        memset(t->query_sums, 0, (size_t)floats * sizeof(float));
        add_nonzero_terms(b->set, &product, count, LEFT_STRIDE, 1);
    }
    add_to_gradient(b, ATTENTION_QUERIES, first, count, t->query_sums);
}

/* ---- A block of tokens ---- */

static void add_to_keys(const float_tile *t, slice_product *p, int64_t key,
                        const float *coefficients, float *sums) {
    p->left = coefficients + key % KEY_TILE;
    p->result = sums + key % KEY_TILE * round_up(p->size, PANEL);
    if (t->skips_zeros)
        add_nonzero_terms(t->block.set, p, SLICE_ROWS, 1, LEFT_STRIDE);
    else
        t->block.set->pv_transposed(p);
}

static void differentiate_keys(const float_tile *t, const float *coefficients, const float *vectors,
                               int64_t size, float *sums) {
    const backward_block *b = &t->block;
    const tile_panels rows = tile_of_rows(vectors, round_up(size, PANEL));
    slice_product p = {.right = &rows, .size = size, .accumulate = true};
    const key_range all = seen_by(b, 0, b->count);
    for (int64_t key = all.begin; key < all.end; key += SLICE_ROWS) {
        const int64_t end = int_min(key + SLICE_ROWS, all.end);
        /* Finds the tokens that see some of these keys. Both bounds only move forward. */
        while (p.begin < b->count && seen_by(b, p.begin, 1).end <= key) p.begin++;
        while (p.end < b->count && seen_by(b, p.end, 1).begin < end) p.end++;
        prefetch_step(b->queue);
        add_to_keys(t, &p, key, coefficients, sums);
    }
}

static void differentiate_block(const float_tile *t) {
    const backward_block *b = &t->block;
    const matrix queries = token_rows(b, ATTENTION_QUERIES);
    const key_range seen = seen_by(b, 0, b->count);
    pace_prefetches(b->queue, 4 * ceil_div(b->count, SLICE_ROWS) +
                                  ceil_div(seen.end - seen.begin, SLICE_ROWS));
    copy_in_panels(b->set, t->queries, &queries);
    read_cotangents(b);
    for (int64_t first = 0; first < b->count; first += SLICE_ROWS)
        differentiate_tokens(t, first, (int)int_min(SLICE_ROWS, b->count - first));
    if (writes(b, ATTENTION_KEYS))
        differentiate_keys(t, b->score_gradients, t->queries, t->head_size, t->key_sums);
    if (writes(b, ATTENTION_VALUES))
        differentiate_keys(t, b->weights, b->cotangents, t->value_size, t->value_sums);
}

/* ---- The tile ---- */

/* Returns false if the sums for the keys or the values have a NaN. */
static bool sum_blocks(float_tile *t, float *const *sums, const int64_t *floats) {
    backward_block *b = &t->block;
    for (int i = 0; i < 2; i++) memset(sums[i], 0, (size_t)floats[i] * sizeof(float));
    for (b->count = 0; next_block(b, BLOCK_TOKENS);) differentiate_block(t);
    return !b->set->has_nan(sums[0], floats[0]) && !b->set->has_nan(sums[1], floats[1]);
}

void float_differentiate_tile(const backward_block *b, const tile_region *region, float *memory) {
    const strided *operands = b->problem->operands;
    float_tile t = {*b, operands[ATTENTION_KEYS].shape[3],
                    .value_size = operands[ATTENTION_VALUES].shape[3]};
    lay_out(&t, &(workspace_cursor){memory, 0}, int_max(t.head_size, t.value_size));
    t.keys_for_qk = tile_for_qk(b->set, region, ATTENTION_KEYS, true, t.buffers[0]);
    t.values_for_qk = tile_for_qk(b->set, region, ATTENTION_VALUES, true, t.buffers[1]);
    if (writes(b, ATTENTION_QUERIES))
        t.keys_for_pv = tile_for_pv(b->set, region, ATTENTION_KEYS, true, t.buffers[2]);
    const int64_t keys = b->keys.end - b->keys.begin;
    float *sums[] = {t.key_sums, t.value_sums};
    int64_t floats[2];
    for (int i = 0; i < 2; i++) {
        const int64_t stride = round_up(operands[ATTENTION_KEYS + i].shape[3], PANEL);
        sums[i] += b->keys.begin % KEY_TILE * stride;
        floats[i] = writes(b, ATTENTION_KEYS + i) ? keys * stride : 0;
    }
    if (!sum_blocks(&t, sums, floats)) {
        t.skips_zeros = true;
        t.block.part.writes &= KEY_GRADIENTS;
        sum_blocks(&t, sums, floats);
    }
    for (int i = 0; i < 2; i++)
        if (floats[i]) add_to_gradient(b, ATTENTION_KEYS + i, b->keys.begin, keys, sums[i]);
}
