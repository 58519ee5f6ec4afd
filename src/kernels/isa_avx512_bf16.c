/* A matrix unit made of AVX512-BF16's vdpbf16ps, which adds two products to each of 16 sums: that
 * of an odd position along the depth, and then that of the even position before it. Each addition
 * rounds as a multiply-add does, and denormals count as zero. */
#include "kernels/isa_avx512_bf16.h"

#include "kernels/bf16_lanes.h"
#include "kernels/read_ahead.h"

#include <string.h>

enum {
    TILE_ROWS = 8, /* 16 sums cover the instruction's latency, which is 6 cycles on two pipes */
    BLOCK_PAIRS = UNIT_DEPTH / 2,
    STREAM_DEPTH = 128, /* a stream is multiplied this much at a time, while the next is fetched */
};

/* At most TILE_ROWS rows within one group of a left operand, times a panel. */
typedef struct {
    int64_t depth; /* a multiple of UNIT_DEPTH */
    const uint16_t *left, *right;
    int64_t right_stride; /* between rows, or 0 if the panel is packed */
    float *result;
    int64_t result_stride;
    bool accumulate;
    prefetcher *ahead;
    /* Only with a panel that is not packed: each pair of rows prefetches `next_bytes` of `next`. */
    const char *next;
    int64_t next_bytes;
} tile;

INLINE __m512 add_pairs(__m512 sums, __m512i left, __m512i right) {
    return _mm512_dpbf16_ps(sums, (__m512bh)left, (__m512bh)right);
}

/* Rows that are not packed are interleaved on the way, by other pipes than those that multiply. */
INLINE void add_outer_product(__m512 sums[TILE_ROWS][2], int rows, const uint16_t *left,
                              const uint16_t *right, int64_t stride, bool is_packed) {
    const __m512i loaded[2] = {_mm512_loadu_si512(right), _mm512_loadu_si512(right + stride)};
    __m512i weights[2];
    FOR_UNROLLED (v, 2)
        weights[v] = is_packed ? loaded[v] : interleave_rows(loaded[0], loaded[1], v);
    FOR_UNROLLED (r, rows) {
        int32_t pair;
        memcpy(&pair, left + r * UNIT_DEPTH, sizeof pair);
        FOR_UNROLLED (v, 2) sums[r][v] = add_pairs(sums[r][v], _mm512_set1_epi32(pair), weights[v]);
    }
}

INLINE void multiply_rows(tile t, int rows, bool is_packed) {
    const int64_t stride = is_packed ? PANEL : t.right_stride;
    __m512 sums[TILE_ROWS][2];
    FOR_UNROLLED (r, rows)
        FOR_UNROLLED (v, 2)
            sums[r][v] = t.accumulate ? _mm512_loadu_ps(t.result + r * t.result_stride + v * LANES)
                                      : _mm512_setzero_ps();
    for (int64_t k = 0; k < t.depth; k += UNIT_DEPTH, t.left += TILE_ELEMENTS) {
        prefetch_share(t.ahead);
        UNROLL_FOR_SPEED(2)
        for (int pair = 0; pair < BLOCK_PAIRS; pair++, t.right += 2 * stride) {
            if (is_packed) {
                __builtin_prefetch(t.left + TILE_ELEMENTS + pair * LANES);
            } else {
                __builtin_prefetch(t.next);
                __builtin_prefetch(t.next + t.next_bytes / 2);
                t.next += t.next_bytes;
            }
            add_outer_product(sums, rows, t.left + 2 * pair, t.right, stride, is_packed);
        }
    }
    FOR_UNROLLED (r, rows)
        FOR_UNROLLED (v, 2)
            _mm512_storeu_ps(t.result + r * t.result_stride + v * LANES, sums[r][v]);
}

#define DEFINE_TILES(rows)                                                      \
    static void packed_##rows(const tile *t) { multiply_rows(*t, rows, true); } \
    static void in_place_##rows(const tile *t) { multiply_rows(*t, rows, false); }
#define LIST_TILES(rows) [rows] = {in_place_##rows, packed_##rows},
#define FOR_EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)

FOR_EACH_HEIGHT(DEFINE_TILES)

/* Multiplies one group of at most UNIT_ROWS rows, in two nearly equal tiles if it needs two. */
INLINE void multiply_group(tile *t, int64_t rows) {
    static void (*const kernels[][2])(const tile *) = {FOR_EACH_HEIGHT(LIST_TILES)};
    const int64_t first = rows > TILE_ROWS ? rows / 2 : 0;
    if (first) {
        t->next_bytes /= 2;
        kernels[first][!t->right_stride](t);
        t->left += first * UNIT_DEPTH;
        t->result += first * t->result_stride;
        t->next += t->depth / 2 * t->next_bytes;
    }
    kernels[rows - first][!t->right_stride](t);
}

static void multiply_in_place(const unit_product *p, int64_t stride) {
    /* One run as long as the panel is prefetched evenly, by the loop over pairs. */
    const prefetch_list *list = p->prefetch;
    const bool is_even = stride && list && list->count == 1 && list->bytes == p->depth * CACHE_LINE;
    prefetcher ahead = prefetcher_of(is_even ? NULL : list,
                                     ceil_div(p->rows, TILE_ROWS) * (p->depth / UNIT_DEPTH));
    for (int64_t row = 0; row < p->rows; row += UNIT_ROWS)
        multiply_group(
            &(tile){p->depth, p->left + row / UNIT_ROWS * p->left_stride, p->right, stride,
                    p->result + row * p->result_stride, p->result_stride, p->accumulate, &ahead,
                    is_even ? list->panels[0] : (const char *)p->right, is_even ? PAIR_BYTES : 0},
            int_min(UNIT_ROWS, p->rows - row));
}

static void multiply(const unit_product *p) { multiply_in_place(p, 0); }

static void stream(const unit_stream *p) {
    const int64_t whole = p->depth / UNIT_DEPTH * UNIT_DEPTH;
    const uint16_t *end = p->right + p->panels * p->panel_stride;
    read_ahead_of(&(read_ahead){(const char *)p->right, .bytes = 2 * (end - p->right)}, 0);
    for (int64_t panel = 0; panel < p->panels; panel++) {
        const uint16_t *right = p->right + panel * p->panel_stride;
        float *result = p->result + panel * PANEL;
        for (int64_t k = 0; k < whole; k += STREAM_DEPTH) {
            const uint16_t *part = right + k * PANEL;
            const int64_t distance = 2 * (end - part) > READ_AHEAD_BYTES ? READ_AHEAD_BYTES : 0;
            multiply_group(&(tile){int_min(STREAM_DEPTH, whole - k), p->left + k * UNIT_ROWS, part,
                                   PANEL, result, p->result_stride, k > 0, &(prefetcher){0},
                                   (const char *)part + distance, PAIR_BYTES},
                           p->rows);
        }
        if (whole == p->depth && whole > 0) continue;
        _Alignas(CACHE_LINE) uint16_t rest[UNIT_DEPTH * PANEL];
        bf16_pack_right(
            rest, &(matrix){right + whole * PANEL, PLI_BF16, p->depth - whole, PANEL, PANEL, 1},
            NULL);
        multiply(&(unit_product){p->rows, round_up(p->depth - whole, UNIT_DEPTH),
                                 p->left + whole * UNIT_ROWS, .right = rest, result,
                                 p->result_stride, .accumulate = whole > 0});
    }
}

INLINE void multiply_lane_rows(const unit_stream *p, const uint16_t *columns, int64_t stride,
                               float sums[UNIT_ROWS][LANES], int rows) {
    __m512 totals[UNIT_ROWS];
    FOR_UNROLLED (r, rows) totals[r] = _mm512_setzero_ps();
    for (int64_t k = 0; k < p->depth; k += UNIT_DEPTH) {
        __m512 pairs[LANES];
        load_pairs(pairs, columns + k, stride, p->depth - k);
        FOR_UNROLLED (i, BLOCK_PAIRS)
            FOR_UNROLLED (r, rows) {
                int32_t pair;
                memcpy(&pair, p->left + k * UNIT_ROWS + r * UNIT_DEPTH + 2 * i, sizeof pair);
                totals[r] = add_pairs(totals[r], _mm512_set1_epi32(pair), (__m512i)pairs[i]);
            }
    }
    FOR_UNROLLED (r, rows) _mm512_storeu_ps(sums[r], totals[r]);
}

/* The left operand is padded to UNIT_ROWS, so a few heights serve all. */
static void multiply_lanes(const unit_stream *p, const uint16_t *columns, int64_t stride,
                           float sums[UNIT_ROWS][LANES]) {
    if (p->rows == 1)
        multiply_lane_rows(p, columns, stride, sums, 1);
    else if (p->rows <= UNIT_ROWS / 4)
        multiply_lane_rows(p, columns, stride, sums, UNIT_ROWS / 4);
    else if (p->rows <= UNIT_ROWS / 2)
        multiply_lane_rows(p, columns, stride, sums, UNIT_ROWS / 2);
    else
        multiply_lane_rows(p, columns, stride, sums, UNIT_ROWS);
}

static void stream_columns(const unit_stream *p) { stream_lanes(p, multiply_lanes); }

static double run_at_peak(int64_t rounds) {
    enum { SUMS = 2 * TILE_ROWS };
    static volatile int32_t seed = 0x3f55bf33; /* opaque, so that the loop cannot be folded away */
    __m512 sums[SUMS];
    const __m512i operand = _mm512_set1_epi32(seed);
    FOR_UNROLLED (i, SUMS) sums[i] = (__m512)_mm512_set1_epi32(seed);
    for (int64_t round = 0; round < rounds * BLOCK_PAIRS; round++)
        FOR_UNROLLED (i, SUMS) sums[i] = add_pairs(sums[i], operand, operand);
    float total = 0;
    FOR_UNROLLED (i, SUMS) total += sums[i][0];
    return total > 0 ? 2.0 * TILE_ROWS * UNIT_DEPTH * PANEL * (double)rounds : 0;
}

static void needs_no_setup(void) {}

const matrix_unit avx512_bf16 = {.begin = needs_no_setup,
                                 .end = needs_no_setup,
                                 .multiply = multiply,
                                 .multiply_in_place = multiply_in_place,
                                 .stream = stream,
                                 .stream_columns = stream_columns,
                                 .run_at_peak = run_at_peak,
                                 BF16_OPERANDS};
