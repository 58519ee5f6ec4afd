/* Attention's softmax for a matrix unit. With the generic one, it would take longer than QK and PV
 * together. A score's lane follows from its position, so the order of a sum is fixed. Part of
 * isa_avx512_bf16_operands.c. */

INLINE bool sees_all_from(const score_row *row, int key) {
    return key >= row->first && key + UNIT_DEPTH <= row->last;
}

/* Returns a mask of the UNIT_DEPTH keys from `key` that the row sees. */
INLINE __mmask32 seen_from(const score_row *row, int key) {
    if (sees_all_from(row, key)) return UINT32_MAX;
    int64_t first = int_min(int_max(row->first - key, 0), UNIT_DEPTH),
            last = int_min(int_max(row->last - key, 0), UNIT_DEPTH);
    return (__mmask32)(UINT64_MAX << first & ~(UINT64_MAX << last));
}

/* Leaves the sum of all lanes, or their maximum, in every lane. */
INLINE __m512 across_lanes(__m512 x, bool sums) {
    FOR_UNROLLED (round, 4) {
        __m512 others = round == 0   ? _mm512_shuffle_f32x4(x, x, 0x4e)
                        : round == 1 ? _mm512_shuffle_f32x4(x, x, 0xb1)
                        : round == 2 ? _mm512_permute_ps(x, 0x4e)
                                     : _mm512_permute_ps(x, 0xb1);
        x = sums ? _mm512_add_ps(x, others) : _mm512_max_ps(x, others);
    }
    return x;
}

/* Computes e^x for x <= 0 in the `live` lanes, and 0 in the others. Lanes whose result is too small
 * to be normal are removed from `live`. The polynomial is the best cubic fit to 2^f for |f| <= 1/2
 * that is exact at 0. It is within 1.1e-4, a 35th of what rounding to bf16 may lose. */
INLINE __m512 exponential(__m512 x, __mmask16 *live) {
    const __m512 log2_e = _mm512_set1_ps(1.44269504F), rounder = _mm512_set1_ps(0x1.8p23F);
    const __m512 whole = _mm512_fmadd_ps(x, log2_e, rounder) - rounder,
                 fraction = _mm512_fmadd_ps(x, log2_e, -whole);
    __m512 power =
        _mm512_fmadd_ps(_mm512_set1_ps(0.0550089516F), fraction, _mm512_set1_ps(0.242211014F));
    power = _mm512_fmadd_ps(power, fraction, _mm512_set1_ps(0.693282902F));
    power = _mm512_fmadd_ps(power, fraction, _mm512_set1_ps(1));
    *live = _mm512_mask_cmp_ps_mask(*live, whole, _mm512_set1_ps(-125), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(*live, power, whole);
}

INLINE __m512 shift_for(float max) { return _mm512_set1_ps(max == -INFINITY ? 0 : max); }

/* Returns where a row starts in a packed left operand. */
INLINE int64_t left_offset(const score_row *all, int row) {
    return row / UNIT_ROWS * unit_left_stride(all->to - all->from) + row % UNIT_ROWS * UNIT_DEPTH;
}

INLINE void scale_block(float *scores, __mmask32 seen, __m512 scale, __m512 greatest[2]) {
    FOR_UNROLLED (v, 2) {
        __m512 scaled =
            _mm512_mask_mul_ps(_mm512_set1_ps(-INFINITY), (__mmask16)(seen >> v * LANES),
                               _mm512_loadu_ps(scores + v * LANES), scale);
        _mm512_storeu_ps(scores + v * LANES, scaled);
        greatest[v] = _mm512_max_ps(scaled, greatest[v]);
    }
}

/* Scales the scores, masks the keys that the row does not see, and returns the maximum. */
INLINE float scale_scores(const score_row row) {
    const __m512 lowest = _mm512_set1_ps(-INFINITY), scale = _mm512_set1_ps(row.scale);
    __m512 greatest[2] = {lowest, lowest};
    for (int key = row.from; key < row.to; key += UNIT_DEPTH)
        if (sees_all_from(&row, key)) /* the usual case, which needs no mask */
            scale_block(row.scores + key, UINT32_MAX, scale, greatest);
        else
            scale_block(row.scores + key, seen_from(&row, key), scale, greatest);
    return across_lanes(_mm512_max_ps(greatest[0], greatest[1]), false)[0];
}

/* All rows' maxima are found first, to hide the latency of each reduction. */
static void softmax(const score_row *rows, int count, uint16_t *weights_left,
                    softmax_stats *stats) {
    for (int r = 0; r < count; r++) stats[r].max = scale_scores(rows[r]);
    for (int r = 0; r < count; r++) {
        const score_row row = rows[r];
        const __m512 shift = shift_for(stats[r].max);
        __m512 sum = _mm512_setzero_ps();
        uint16_t *to = weights_left + left_offset(rows, r);
        for (int key = row.from; key < row.to; key += UNIT_DEPTH, to += TILE_ELEMENTS) {
            __m512 weights[2];
            FOR_UNROLLED (v, 2)
                weights[v] = exponential(_mm512_loadu_ps(row.scores + key + v * LANES) - shift,
                                         &(__mmask16){UINT16_MAX});
            sum += weights[0] + weights[1];
            _mm512_storeu_si512(to, round_to_bf16(weights[0], weights[1]));
        }
        stats[r].sum = across_lanes(sum, true)[0];
    }
}

/* The values that are constant along a row of the softmax's backward pass. */
typedef struct {
    score_row row;
    const float *weight_gradients;
    __m512 scale, shift, minus_delta;
    __m512 one; /* or NaN, for a row whose weights must be NaN */
} gradient_row;

typedef struct {
    __m512i weights, gradients;
} gradient_block;

/* A padding row repeats the last real row, but sees no key. */
INLINE gradient_row gradient_row_of(const unit_softmax_gradient *slice, int r) {
    const int real = (int)int_min(r, slice->count - 1);
    const float delta = slice->deltas[real];
    score_row row = slice->rows[real];
    if (r != real) row.first = row.last = 0;
    /* Subtracting a NaN maximum would give masked keys a NaN weight. */
    const bool has_max = !isnan(*row.given_max);
    return (gradient_row){row,
                          slice->weight_gradients + real * LEFT_STRIDE,
                          _mm512_set1_ps(row.scale),
                          shift_for(has_max ? *row.given_max : -FLT_MAX),
                          _mm512_set1_ps(-delta * slice->factor),
                          _mm512_set1_ps(has_max && !slice->nonfinite[real] ? 1 : NAN)};
}

INLINE gradient_block differentiate_block(const gradient_row *g, int key, __m512 factor) {
    const __mmask32 seen = seen_from(&g->row, key);
    __m512 weights[2], gradients[2];
    FOR_UNROLLED (v, 2) {
        const int at = key + v * LANES;
        __mmask16 live = (__mmask16)(seen >> v * LANES);
        weights[v] = exponential(_mm512_loadu_ps(g->row.scores + at) * g->scale - g->shift, &live);
        weights[v] = _mm512_maskz_mul_ps(live, weights[v], g->one);
        gradients[v] = _mm512_maskz_mul_ps(
            live, weights[v],
            _mm512_fmadd_ps(_mm512_loadu_ps(g->weight_gradients + at), factor, g->minus_delta));
    }
    return (gradient_block){round_to_bf16(weights[0], weights[1]),
                            round_to_bf16(gradients[0], gradients[1])};
}

static void softmax_gradient(const unit_softmax_gradient *given) {
    const unit_softmax_gradient slice = *given;
    const __m512 factor = _mm512_set1_ps(slice.factor);
    for (int r = 0; r < UNIT_SLICE_ROWS; r += 2) {
        const gradient_row upper = gradient_row_of(&slice, r),
                           lower = gradient_row_of(&slice, r + 1);
        int64_t left = left_offset(slice.rows, r), right = r * PANEL;
        for (int key = upper.row.from; key < upper.row.to; key += UNIT_DEPTH) {
            gradient_block even = differentiate_block(&upper, key, factor),
                           odd = differentiate_block(&lower, key, factor);
            _mm512_storeu_si512(slice.gradients_left + left, even.gradients);
            _mm512_storeu_si512(slice.gradients_left + left + UNIT_DEPTH, odd.gradients);
            store_interleaved(slice.gradients_right + right, even.gradients, odd.gradients);
            store_interleaved(slice.weights_right + right, even.weights, odd.weights);
            left += TILE_ELEMENTS;
            right += slice.panel_stride;
        }
    }
}

static void zero_nonfinite(uint16_t *packed, int64_t count) {
    enum { EXPONENT = 0x7f80 };
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        packed[i] = (packed[i] & EXPONENT) == EXPONENT ? 0 : packed[i];
}
