/* The softmax and its backward pass. A score's lane comes from its position, so the order of a sum
 * is fixed. Part of microkernels.h. */

/* Several vectors go through each stage together, to hide the latency of its dependency chain. They
 * are part of one row, or SUM_LANES scores of each row of a group. */
enum {
    SUM_LANES = 16,
    SUM_VECTORS = SUM_LANES / LANES,
    ROW_VECTORS = 4,
    EXP_VECTORS = SUM_VECTORS == 1 ? SLICE_ROWS : ROW_VECTORS,
    GROUP_ROWS = EXP_VECTORS / SUM_VECTORS,
};

typedef vec lane_sums[SUM_VECTORS];

typedef int32_t vec_int __attribute__((vector_size(sizeof(vec))));

INLINE vec vec_select(vec_int chosen, vec a, vec b) {
    return (vec)((chosen & (vec_int)a) | (~chosen & (vec_int)b));
}

/* Returns `b` if either operand is NaN. */
#ifndef vec_max
#define vec_max(a, b) vec_select((a) > (b), a, b)
#endif

/* Computes e^x for x <= 0, so nothing overflows. Results too small to be normal become zero. The
 * polynomial is the best fit to 2^f for |f| <= 1/2 that is exact at 0, and is within 1e-7. */
INLINE void exp_nonpositive(vec *x, int count) {
    static const float terms[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                                  0.240222424F,   0.693147004F,   1};
    const vec rounder = vec_splat(0x1.8p23F + 127);
    vec shifted[EXP_VECTORS], fraction[EXP_VECTORS];
    FOR_UNROLLED (v, count) x[v] = vec_max(vec_splat(-127), x[v] * vec_splat(1.44269504F));
    FOR_UNROLLED (v, count) shifted[v] = x[v] + rounder;
    FOR_UNROLLED (v, count) fraction[v] = x[v] - (shifted[v] - rounder);
    FOR_UNROLLED (v, count) x[v] = vec_splat(terms[0]);
    FOR_UNROLLED (i, 5)
        FOR_UNROLLED (v, count) x[v] = vec_mul_add(x[v], fraction[v], vec_splat(terms[i + 1]));
    FOR_UNROLLED (v, count) x[v] *= (vec)((vec_bits)shifted[v] << 23);
}

INLINE float sum_of_lanes(const lane_sums sums) {
    quad parts[SUM_LANES / 4];
    memcpy(parts, sums, sizeof parts);
    const quad sum = (parts[0] + parts[2]) + (parts[1] + parts[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float larger_of(float a, float b) { return a > b ? a : b; }

/* No lane may be NaN. */
INLINE float max_of_lanes(vec x) {
    quad parts[LANES / 4];
    memcpy(parts, &x, sizeof parts);
    FOR_UNROLLED (i, LANES / 4 - 1)
#pragma omp simd
        for (int lane = 0; lane < 4; lane++)
            parts[0][lane] = larger_of(parts[0][lane], parts[i + 1][lane]);
    return larger_of(larger_of(parts[0][0], parts[0][2]), larger_of(parts[0][1], parts[0][3]));
}

/* Scales the scores, masks those that their row does not see, and finds each row's maximum. */
INLINE void scale_scores(const score_row *rows, int height, int from, int to,
                         softmax_stats *stats) {
    const vec lowest = vec_splat(-INFINITY), factor = vec_splat(rows->scale);
    float *scores = rows->scores;
    int first = rows->first, last = rows->last; /* the keys that all rows see */
    vec greatest[GROUP_ROWS];
    vec_bits lanes;
    FOR_UNROLLED (lane, LANES) lanes[lane] = (uint32_t)lane;
    FOR_UNROLLED (r, height) {
        greatest[r] = lowest;
        first = rows[r].first > first ? rows[r].first : first;
        last = rows[r].last < last ? rows[r].last : last;
    }
    for (int at = from; at < to; at += LANES) {
        vec scaled[GROUP_ROWS];
        FOR_UNROLLED (r, height)
            scaled[r] = vec_load(scores, PLI_F32, r * LEFT_STRIDE + at) * factor;
        if (at < first || at + LANES > last)
            FOR_UNROLLED (r, height)
                scaled[r] = vec_select(lanes + (uint32_t)(at - rows[r].first) <
                                           (uint32_t)(rows[r].last - rows[r].first),
                                       scaled[r], lowest);
        FOR_UNROLLED (r, height) {
            vec_store(scores + r * LEFT_STRIDE + at, scaled[r]);
            greatest[r] = vec_max(scaled[r], greatest[r]);
        }
    }
    FOR_UNROLLED (r, height)
        stats[r].max = rows[r].given_max ? *rows[r].given_max : max_of_lanes(greatest[r]);
}

/* Turns `width` vectors of each of `height` rows into weights. */
INLINE void exponentiate_vectors(float *scores, int height, int width, const vec *shifts,
                                 lane_sums *sums) {
    vec weights[EXP_VECTORS];
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, width)
            weights[r * width + v] =
                vec_load(scores, PLI_F32, r * LEFT_STRIDE + v * LANES) - shifts[r];
    exp_nonpositive(weights, height * width);
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, width) {
            float *at = scores + r * LEFT_STRIDE + v * LANES;
            const vec weight = weights[r * width + v];
            vec_store(at, vec_select(vec_load(at, PLI_F32, 0) == vec_splat(-INFINITY),
                                     vec_splat(-0.0F), weight));
            sums[r][v % SUM_VECTORS] += weight;
        }
}

INLINE void exponentiate_group(const score_row *rows, int height, softmax_stats *stats) {
    int from = rows->from / SUM_LANES * SUM_LANES, to = (int)round_up(rows->to, SUM_LANES);
    float *scores = rows->scores;
    scale_scores(rows, height, from, to, stats);
    vec shifts[GROUP_ROWS];
    lane_sums sums[GROUP_ROWS] = {0};
    FOR_UNROLLED (r, height) shifts[r] = vec_splat(stats[r].max == -INFINITY ? 0 : stats[r].max);
    for (; height == 1 && from + ROW_VECTORS * LANES <= to; from += ROW_VECTORS * LANES)
        exponentiate_vectors(scores + from, 1, ROW_VECTORS, shifts, sums);
    for (; from < to; from += SUM_LANES)
        exponentiate_vectors(scores + from, height, SUM_VECTORS, shifts, sums);
    FOR_UNROLLED (r, height) stats[r].sum = sum_of_lanes(sums[r]);
}

static softmax_stats exponentiate(const score_row *row) {
    softmax_stats stats;
    exponentiate_group(row, 1, &stats);
    return stats;
}

static void exponentiate_rows(const score_row *rows, int count, softmax_stats *stats) {
    int r = 0;
    for (; GROUP_ROWS > 1 && r + GROUP_ROWS <= count; r += GROUP_ROWS)
        exponentiate_group(rows + r, GROUP_ROWS, stats + r);
    for (; r < count; r++) stats[r] = exponentiate(rows + r);
}

static void normalize(float *result, int64_t result_stride, const matrix *values,
                      const softmax_stats *stats) {
    const matrix m = *values;
    const float *row = m.data;
    for (int64_t r = 0; r < m.rows; r++, row += m.row_stride, result += result_stride) {
        if (stats[r].sum == 0) {
            memset(result, 0, (size_t)m.columns * sizeof *result);
            continue;
        }
        const float factor = 1 / stats[r].sum;
        int64_t c = 0;
        for (; c + LANES <= m.columns; c += LANES)
            vec_store(result + c, vec_load(row, PLI_F32, c) * factor);
        for (; c < m.columns; c++) result[c] = row[c] * factor;
    }
}

static void add_rows(float *totals, int64_t totals_stride, const matrix *values) {
    const matrix m = *values;
    const float *row = m.data;
    for (int64_t r = 0; r < m.rows; r++, row += m.row_stride, totals += totals_stride) {
        int64_t c = 0;
        for (; c + LANES <= m.columns; c += LANES)
            vec_store(totals + c, vec_load(totals, PLI_F32, c) + vec_load(row, PLI_F32, c));
        for (; c < m.columns; c++) totals[c] += row[c];
    }
}

static void drop(float *weights, int64_t count, float rate, int64_t key, int64_t counter) {
    float rescale = rate < 1 ? 1 / (1 - rate) : 0;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        float draw = (float)(int32_t)(random_bits(key, wrap_add(counter, i)) & 0xffffff) * 0x1p-24F;
        weights[i] *= draw >= rate ? rescale : 0;
    }
}

static void softmax_backward(float *gradients, const score_row *rows, int count,
                             const float *probabilities, const float *deltas, float scale) {
    const int from = rows->from / LANES * LANES, to = rows->to;
    const float *dropped = rows->scores;
    for (int r = 0; r < count; r++) {
        const vec delta = vec_splat(deltas[r]);
        for (int at = r * LEFT_STRIDE + from; at < r * LEFT_STRIDE + to; at += LANES) {
            const vec probability = vec_load(probabilities, PLI_F32, at),
                      gradient = scale * (vec_load(dropped, PLI_F32, at) *
                                              vec_load(gradients, PLI_F32, at) -
                                          probability * delta);
            vec_store(gradients + at,
                      vec_select(probability == vec_splat(0), vec_splat(0), gradient));
        }
    }
}

static void merge(softmax_stats *total, float *total_values, softmax_stats stats,
                  const float *values, int64_t count) {
    bool larger = stats.max > total->max;
    float smaller = exp_f32(larger ? total->max - stats.max : stats.max - total->max);
    float old_weight = larger ? smaller : 1, new_weight = larger ? 1 : smaller;
    total->max = larger ? stats.max : total->max;
    total->sum = mul_add(stats.sum, new_weight, total->sum * old_weight);
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        total_values[i] = mul_add(values[i], new_weight, total_values[i] * old_weight);
}
