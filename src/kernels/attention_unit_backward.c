/* Attention's gradients for one tile of keys, on the matrix unit.
 *
 * The gradients of the keys and the values are summed transposed, as [size, keys]. P and dS then
 * serve as right operands, and only the far smaller queries and cotangents need transposing.
 *
 * A masked term's zero coefficient would not cancel a NaN or an infinity in a query, a key or a
 * cotangent, so those are replaced with zeros. Where such a value is not masked, its coefficients
 * are NaN, so the NaN still propagates. */
#include "kernels/attention_backward.h"

#include <math.h>
#include <string.h>

enum {
    SPAN_TOKENS = 8 * UNIT_SLICE_ROWS, /* the depth of the products that sum over tokens */
    SPAN_PANEL = SPAN_TOKENS * PANEL,
};

/* The state for dK^T = Q^T dS, or for dV^T = dO^T P. The coefficients are dS or P. */
typedef struct {
    int operand, factor;    /* the operand to differentiate, and the other factor: Q or dO */
    uint16_t *for_qk;       /* the operand's tile, packed as for QK */
    uint16_t *coefficients; /* for each panel of keys, a right operand over a span's tokens */
    float *sums;            /* [size, LEFT_STRIDE] */
} kv_gradient;

typedef struct {
    const matrix_unit *unit;
    kv_gradient keys, values;
    uint16_t *keys_for_pv;
    uint16_t *vectors;          /* a left operand: a slice's Q or dO, or a span's transposed */
    uint16_t *packed_gradients; /* a slice's dS, as a left operand */
    float *weights, *score_gradients, *cotangents, *deltas, *query_sums, *gathered;
} unit_tile;

static unit_tile lay_out(workspace_cursor *at, int64_t head_size) {
    const int64_t width = round_up(head_size, PANEL);
    unit_tile t = {.keys = {.operand = ATTENTION_KEYS, ATTENTION_QUERIES},
                   .values = {.operand = ATTENTION_VALUES, ATTENTION_GIVEN_COTANGENT}};
    for (int i = 0; i < 2; i++) {
        kv_gradient *kv = i ? &t.values : &t.keys;
        kv->for_qk = take_bf16(at, KEY_TILE * width);
        kv->coefficients = take_bf16(at, TILE_PANELS * SPAN_PANEL);
        kv->sums = take_floats(at, width * LEFT_STRIDE);
    }
    t.keys_for_pv = take_bf16(at, KEY_TILE * width);
    t.vectors = take_bf16(at, SPAN_TOKENS * width);
    t.packed_gradients = take_bf16(at, UNIT_SLICE_ROWS * KEY_TILE);
    t.weights = take_floats(at, UNIT_SLICE_ROWS * LEFT_STRIDE);
    t.score_gradients = take_floats(at, UNIT_SLICE_ROWS * LEFT_STRIDE);
    t.cotangents = take_floats(at, UNIT_SLICE_ROWS * width);
    t.deltas = take_floats(at, UNIT_SLICE_ROWS);
    t.query_sums = take_floats(at, UNIT_SLICE_ROWS * width);
    t.gathered = take_floats(at, KEY_TILE * width);
    return t;
}

int64_t unit_backward_floats(int64_t head_size) {
    workspace_cursor at = {0};
    lay_out(&at, head_size);
    return at.floats;
}

static int64_t size_of(const backward_block *b, const kv_gradient *kv) {
    return b->problem->operands[kv->operand].shape[3];
}

/* ---- One slice of tokens ---- */

static void qk(const unit_tile *t, const backward_block *slice, const kv_gradient *kv,
               key_range keys, float *result) {
    const matrix vectors = token_rows(slice, kv->factor);
    const int64_t depth = round_up(vectors.columns, UNIT_DEPTH);
    t->unit->pack_left(t->vectors, &vectors);
    for (int64_t key = keys.begin; key < keys.end; key += PANEL) {
        prefetch_step(slice->queue);
        t->unit->multiply(&(unit_product){slice->count, depth, t->vectors, unit_left_stride(depth),
                                          kv->for_qk + qk_offset(key, depth),
                                          result + key % KEY_TILE, .result_stride = LEFT_STRIDE});
    }
}

/* Returns where the coefficients for a panel of keys start, for a span's token `first`. */
static int64_t coefficient_offset(int64_t key, int64_t first) {
    return key % KEY_TILE * SPAN_TOKENS + first * PANEL;
}

/* Whether token i's cotangent has a NaN or an infinity. A finite delta rules that out. */
static bool has_nonfinite_cotangent(const backward_block *slice, int64_t i) {
    const int64_t size = slice->problem->operands[ATTENTION_VALUES].shape[3];
    for (int64_t d = 0; !isfinite(slice->deltas[i]) && d < size; d++)
        if (!isfinite(slice->cotangents[i * round_up(size, PANEL) + d])) return true;
    return false;
}

static void differentiate_fused(const unit_tile *t, const backward_block *slice, int64_t first,
                                key_range keys) {
    score_row rows[UNIT_SLICE_ROWS];
    bool nonfinite[UNIT_SLICE_ROWS];
    masked_scores_of(slice, 0, (int)slice->count, keys, rows);
    for (int64_t i = 0; i < slice->count; i++) nonfinite[i] = has_nonfinite_cotangent(slice, i);
    const int64_t offset = coefficient_offset(keys.begin, first);
    t->unit->softmax_gradient(&(unit_softmax_gradient){
        rows, (int)slice->count, t->score_gradients, slice->deltas, nonfinite,
        scalar_operand(slice->problem, ATTENTION_SCALE), t->packed_gradients,
        t->keys.coefficients + offset, t->values.coefficients + offset, SPAN_PANEL});
}

/* Dropout, a soft cap and the gradient of a bias need the weights in f32. */
static void differentiate_in_f32(const unit_tile *t, const backward_block *slice, int64_t first,
                                 key_range keys) {
    const int64_t start = keys.begin % KEY_TILE, count = keys.end - keys.begin;
    for (int64_t i = 0; i < slice->count; i += SLICE_ROWS)
        differentiate_softmax(slice, i, (int)int_min(SLICE_ROWS, slice->count - i), keys);
    for (int64_t i = 0; i < slice->count; i++) {
        if (!has_nonfinite_cotangent(slice, i)) continue;
        float *weights = t->weights + i * LEFT_STRIDE + start;
        for (int64_t k = 0; k < count; k++) weights[k] = weights[k] == 0 ? 0 : NAN;
    }
    matrix part = {t->score_gradients + start, PLI_F32, slice->count, count, LEFT_STRIDE, 1};
    t->unit->pack_left(t->packed_gradients, &part);
    for (int64_t key = keys.begin; key < keys.end; key += PANEL) {
        part.columns = int_min(PANEL, keys.end - key);
        part.data = t->score_gradients + key % KEY_TILE;
        t->unit->pack_right(t->keys.coefficients + coefficient_offset(key, first), &part, NULL);
        part.data = t->weights + key % KEY_TILE;
        t->unit->pack_right(t->values.coefficients + coefficient_offset(key, first), &part, NULL);
    }
}

static void add_to_queries(const unit_tile *t, const backward_block *slice, key_range keys) {
    const int64_t size = size_of(slice, &t->keys), stride = round_up(size, PANEL),
                  depth = round_up(keys.end - keys.begin, UNIT_DEPTH);
    for (int64_t column = 0; column < size; column += PANEL)
        t->unit->multiply(&(unit_product){slice->count, depth, t->packed_gradients,
                                          unit_left_stride(depth),
                                          t->keys_for_pv + pv_offset(keys.begin, column),
                                          t->query_sums + column, .result_stride = stride});
    add_to_gradient(slice, ATTENTION_QUERIES, 0, slice->count, t->query_sums);
}

/* Returns the keys that the slice at token `first` sees, extended back to the start of a panel, or
 * an empty range. */
static key_range seen_by_slice(const backward_block *span, int64_t first) {
    key_range seen = seen_by(span, first, int_min(UNIT_SLICE_ROWS, span->count - first));
    return seen.begin < seen.end ? from_panel_start(seen) : (key_range){0, 0};
}

static void differentiate_slice(const unit_tile *t, const backward_block *span, int64_t first) {
    const key_range keys = seen_by_slice(span, first);
    if (keys.begin == keys.end) return;
    backward_block slice = *span;
    slice.token += first;
    slice.count = int_min(UNIT_SLICE_ROWS, span->count - first);
    qk(t, &slice, &t->keys, keys, t->weights);
    qk(t, &slice, &t->values, keys, t->score_gradients);
    read_cotangents(&slice);
    if (dropout_rate(slice.problem) != 0 || needs_score_gradients(slice.problem))
        differentiate_in_f32(t, &slice, first, keys);
    else
        differentiate_fused(t, &slice, first, keys);
    if (writes(span, ATTENTION_QUERIES)) add_to_queries(t, &slice, keys);
}

/* ---- A span of tokens ---- */

static void add_to_keys(const unit_tile *t, const backward_block *span, const kv_gradient *kv,
                        key_range keys) {
    if (!writes(span, kv->operand)) return;
    const matrix vectors = transposed(token_rows(span, kv->factor));
    const int64_t left_stride = unit_left_stride(span->count);
    t->unit->pack_left(t->vectors, &vectors);
    t->unit->zero_nonfinite(t->vectors, ceil_div(vectors.rows, UNIT_ROWS) * left_stride);
    for (int64_t key = keys.begin; key < keys.end; key += PANEL) {
        /* The slices that see a panel are consecutive. */
        int64_t first = 0, depth = 0;
        for (int64_t token = 0; token < span->count; token += UNIT_SLICE_ROWS) {
            key_range seen = seen_by_slice(span, token);
            if (key < seen.begin || key >= seen.end) continue;
            if (depth == 0) first = token;
            depth += UNIT_SLICE_ROWS;
        }
        prefetch_step(span->queue);
        t->unit->multiply(
            &(unit_product){vectors.rows, depth, t->vectors + first * UNIT_ROWS, left_stride,
                            kv->coefficients + coefficient_offset(key, first),
                            kv->sums + key % KEY_TILE, LEFT_STRIDE, .accumulate = true});
    }
}

static void differentiate_span(const unit_tile *t, const backward_block *span) {
    const key_range seen = seen_by(span, 0, span->count);
    pace_prefetches(span->queue, ceil_div(span->count, UNIT_SLICE_ROWS) *
                                     ceil_div(seen.end - seen.begin, PANEL) * 2);
    for (int64_t first = 0; first < span->count; first += UNIT_SLICE_ROWS)
        differentiate_slice(t, span, first);
    add_to_keys(t, span, &t->keys, from_panel_start(seen));
    add_to_keys(t, span, &t->values, from_panel_start(seen));
}

/* ---- The tile ---- */

static void start_gradient(const unit_tile *t, const backward_block *b, const tile_region *region,
                           const kv_gradient *kv) {
    const key_range keys = from_panel_start(region->range);
    const int64_t size = size_of(b, kv), depth = round_up(keys.end - keys.begin, PANEL);
    tile_matrices tile;
    find_matrices(b->set, region, kv->operand, t->gathered, &tile);
    pack_tile_for_qk(t->unit, kv->for_qk, &tile, keys);
    for (int64_t row = 0; row < round_up(size, UNIT_ROWS); row++)
        memset(kv->sums + row * LEFT_STRIDE + keys.begin % KEY_TILE, 0,
               (size_t)depth * sizeof(float));
    if (kv != &t->keys || !writes(b, ATTENTION_QUERIES)) return;
    pack_tile_for_pv(t->unit, t->keys_for_pv, &tile, keys);
    for (int64_t column = 0; column < size; column += PANEL)
        t->unit->zero_nonfinite(t->keys_for_pv + pv_offset(keys.begin, column), depth * PANEL);
}

static void finish_gradient(const backward_block *b, key_range keys, const kv_gradient *kv) {
    if (!writes(b, kv->operand)) return;
    const int64_t *shape = b->problem->operands[kv->operand].shape;
    b->set->copy(gradient_row(b, kv->operand, keys.begin), shape[2] * shape[3],
                 &(matrix){kv->sums + keys.begin % KEY_TILE, PLI_F32, keys.end - keys.begin,
                           shape[3], 1, LEFT_STRIDE});
}

void unit_differentiate_tile(const backward_block *b, const tile_region *region, float *memory) {
    const strided *operands = b->problem->operands;
    unit_tile t =
        lay_out(&(workspace_cursor){memory, 0},
                int_max(operands[ATTENTION_KEYS].shape[3], operands[ATTENTION_VALUES].shape[3]));
    t.unit = b->set->unit;
    start_gradient(&t, b, region, &t.keys);
    start_gradient(&t, b, region, &t.values);
    backward_block span = *b;
    span.weights = t.weights;
    span.score_gradients = t.score_gradients;
    span.cotangents = t.cotangents;
    span.deltas = t.deltas;
    t.unit->begin();
    for (span.count = 0; next_block(&span, SPAN_TOKENS);) differentiate_span(&t, &span);
    t.unit->end();
    finish_gradient(b, region->range, &t.keys);
    finish_gradient(b, region->range, &t.values);
}
