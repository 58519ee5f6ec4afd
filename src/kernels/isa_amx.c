/* The matrix unit of x86-64 with AMX: eight tiles, each of 16 rows of 32 bf16 or 16 floats. */
#include <immintrin.h>

#include "base/memory.h"
#include "kernels/amx_tiles.h"
#include "kernels/avx512_transpose.h"
#include "kernels/matrix_unit.h"
#include "kernels/unrolling.h"

#include <float.h>
#include <math.h>

enum {
    LANES = 16,
    SIDE = 32, /* operands are packed in squares of this side: UNIT_DEPTH, and PANEL */
    TILE_ELEMENTS = UNIT_ROWS * UNIT_DEPTH,
    PAIR_ELEMENTS = 2 * PANEL, /* in two interleaved rows of a right operand */
    PAIR_BYTES = 2 * PAIR_ELEMENTS,
    RESIDENT_BYTES = 32 << 10, /* what can stay in the L1 cache while the other operand streams */
};

/* ---- Prefetching, spread over the iterations of a loop ---- */

typedef struct {
    const prefetch_list *tile;
    int64_t done, due, share; /* bytes of each panel */
} prefetcher;

INLINE prefetcher prefetcher_of(const prefetch_list *tile, int64_t iterations) {
    return (prefetcher){tile, 0, 0, tile && iterations ? ceil_div(tile->bytes, iterations) : 0};
}

INLINE void prefetch_share(prefetcher *p) {
    if (!p->share) return;
    p->due = int_min(p->due + p->share, p->tile->bytes);
    for (; p->done < p->due; p->done += CACHE_LINE)
        for (int i = 0; i < p->tile->count; i++)
            __builtin_prefetch(p->tile->panels[i] + p->done, 0, 2);
}

/* ---- Packing ---- */

/* At most SIDE lines of at most SIDE contiguous elements. The rest of the square reads as zero. */
typedef struct {
    const char *data;
    pli_dtype dtype;
    int64_t line_bytes;
    int lines;
    __mmask32 elements;
} square;

INLINE __m512i round_to_bf16(__m512 low, __m512 high) {
    return (__m512i)_mm512_cvtne2ps_pbh(high, low);
}

INLINE __m512i load_line(square s, int line) {
    if (line >= s.lines) return _mm512_setzero_si512();
    const char *at = s.data + line * s.line_bytes;
    if (s.dtype == PLI_BF16) return _mm512_maskz_loadu_epi16(s.elements, at);
    return round_to_bf16(_mm512_maskz_loadu_ps((__mmask16)s.elements, at),
                         _mm512_maskz_loadu_ps((__mmask16)(s.elements >> LANES), at + 64));
}

INLINE void store_interleaved(uint16_t *to, __m512i even, __m512i odd) {
    static const uint16_t order[PAIR_ELEMENTS] = {
        0,  32, 1,  33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39, 8,  40, 9,  41, 10, 42,
        11, 43, 12, 44, 13, 45, 14, 46, 15, 47, 16, 48, 17, 49, 18, 50, 19, 51, 20, 52, 21, 53,
        22, 54, 23, 55, 24, 56, 25, 57, 26, 58, 27, 59, 28, 60, 29, 61, 30, 62, 31, 63};
    for (int i = 0; i < PAIR_ELEMENTS; i += SIDE)
        _mm512_storeu_si512(to + i,
                            _mm512_permutex2var_epi16(even, _mm512_loadu_si512(order + i), odd));
}

INLINE void interleave_lines(uint16_t *to, square s) {
    for (int line = 0; line < SIDE; line += 2)
        store_interleaved(to + line * PANEL, load_line(s, line), load_line(s, line + 1));
}

/* Transposes the 16 lines from `first`, treating each as 16 pairs of elements. */
INLINE void transpose_pairs(uint16_t *to, int64_t stride, square s, int first) {
    __m512 pairs[LANES];
    FOR_UNROLLED (i, LANES) pairs[i] = (__m512)load_line(s, first + i);
    vec_transpose(pairs);
    FOR_UNROLLED (i, LANES) _mm512_storeu_si512(to + i * stride, (__m512i)pairs[i]);
}

/* The parameters that are constant while an operand is packed. */
typedef struct {
    bool is_left, along_depth; /* along_depth: whether a square's lines run along the depth */
    pli_dtype dtype;
} pack_form;

INLINE void pack_square(uint16_t *to, int64_t group_stride, int groups, square s, pack_form form) {
    _Alignas(64) uint16_t interleaved[SIDE * SIDE];
    if (!form.along_depth) interleave_lines(form.is_left ? interleaved : to, s);
    if (!form.along_depth && !form.is_left) return;
    for (int group = 0; group < groups; group++, to += group_stride) {
        if (!form.along_depth)
            transpose_pairs(to, UNIT_DEPTH,
                            (square){(const char *)(interleaved + group * SIDE), PLI_BF16,
                                     PAIR_BYTES, LANES, UINT32_MAX},
                            0);
        else if (!form.is_left)
            transpose_pairs(to, PAIR_ELEMENTS, s, group * LANES);
        else
            for (int row = 0; row < UNIT_ROWS; row++)
                _mm512_storeu_si512(to + row * UNIT_DEPTH, load_line(s, group * UNIT_ROWS + row));
    }
}

/* Copies elements that are `stride` apart into contiguous lines. */
static const char *gather(float *to, const square *s, int count, int64_t stride) {
    for (int line = 0; line < s->lines; line++) {
        const void *from = s->data + line * s->line_bytes;
        for (int i = 0; i < count; i++)
            if (s->dtype == PLI_F32)
                to[line * SIDE + i] = ((const float *)from)[i * stride];
            else
                ((uint16_t *)(to + line * SIDE))[i] = ((const uint16_t *)from)[i * stride];
    }
    return (const char *)to;
}

/* The rows of `m` are the lines, so its memory is read in order. */
INLINE void pack_squares(uint16_t *to, matrix m, pack_form form, const prefetch_list *prefetch) {
    const int64_t bytes = element_bytes(form.dtype),
                  left_stride = unit_left_stride(form.along_depth ? m.columns : m.rows);
    prefetcher ahead = prefetcher_of(prefetch, ceil_div(m.rows, SIDE) * ceil_div(m.columns, SIDE));
    for (int64_t row = 0; row < m.rows; row += SIDE)
        for (int64_t column = 0; column < m.columns; column += SIDE) {
            int count = (int)int_min(SIDE, m.columns - column);
            square s = {(const char *)m.data +
                            (row * m.row_stride + column * m.column_stride) * bytes,
                        form.dtype, m.row_stride * bytes, (int)int_min(SIDE, m.rows - row),
                        UINT32_MAX >> (SIDE - count)};
            _Alignas(64) float gathered[SIDE * SIDE];
            if (m.column_stride != 1) {
                const square scattered = s;
                s.data = gather(gathered, &scattered, count, m.column_stride);
                s.line_bytes = SIDE * sizeof(float);
            }
            prefetch_share(&ahead);
            int64_t k = form.along_depth ? column : row, first = form.along_depth ? row : column;
            if (form.is_left)
                pack_square(to + first / UNIT_ROWS * left_stride + k * UNIT_ROWS, left_stride,
                            (form.along_depth ? s.lines : count) > UNIT_ROWS ? 2 : 1, s, form);
            else
                pack_square(to + k * PANEL, SIDE, 2, s, form);
        }
}

INLINE void pack_as(uint16_t *to, matrix m, bool is_left, bool along_depth,
                    const prefetch_list *prefetch) {
    if (m.dtype == PLI_F32)
        pack_squares(to, m, (pack_form){is_left, along_depth, PLI_F32}, prefetch);
    else
        pack_squares(to, m, (pack_form){is_left, along_depth, PLI_BF16}, prefetch);
}

INLINE void pack(uint16_t *to, const matrix *from, bool is_left, const prefetch_list *prefetch) {
    if (from->row_stride == 1 && from->column_stride != 1)
        pack_as(to, transposed(*from), is_left, !is_left, prefetch);
    else
        pack_as(to, *from, is_left, is_left, prefetch);
}

static void pack_left(uint16_t *to, const matrix *from) { pack(to, from, true, NULL); }

static void pack_right(uint16_t *to, const matrix *from, const prefetch_list *prefetch) {
    pack(to, from, false, prefetch);
}

/* ---- Products. Tiles 0 to 3 hold sums, 4 and 5 the left operand, and 6 and 7 the right. ---- */

#define LOAD_OPERAND(tile, from, stride_bytes, streams) \
    do {                                                \
        if (streams)                                    \
            TILE_LOAD_ONCE(tile, from, stride_bytes);   \
        else                                            \
            TILE_LOAD(tile, from, stride_bytes);        \
    } while (0)

#define START_SUMS(low, high, result, stride_bytes, accumulate) \
    do {                                                        \
        if (accumulate) {                                       \
            TILE_LOAD(low, result, stride_bytes);               \
            TILE_LOAD(high, (result) + LANES, stride_bytes);    \
        } else {                                                \
            _tile_zero(low);                                    \
            _tile_zero(high);                                   \
        }                                                       \
    } while (0)

#define STORE_SUMS(low, high, result, stride_bytes)       \
    do {                                                  \
        TILE_STORE(low, result, stride_bytes);            \
        TILE_STORE(high, (result) + LANES, stride_bytes); \
    } while (0)

/* Multiplies one group of UNIT_ROWS rows, or two. Tile registers are not renamed, so a load waits
 * for the last product that read its tile. Each load is therefore placed as late as possible. */
INLINE void multiply_groups(const unit_product *p, int64_t row, bool two, bool left_streams,
                            prefetcher *ahead) {
    const int64_t stride = p->result_stride * (int64_t)sizeof(float);
    const uint16_t *left = p->left + row / UNIT_ROWS * p->left_stride, *right = p->right;
    float *result = p->result + row * p->result_stride;
    START_SUMS(0, 1, result, stride, p->accumulate);
    if (two) START_SUMS(2, 3, result + UNIT_ROWS * p->result_stride, stride, p->accumulate);
    for (int64_t k = 0; k < p->depth; k += UNIT_DEPTH) {
        LOAD_OPERAND(4, left, TILE_ROW_BYTES, left_streams);
        LOAD_OPERAND(6, right, PAIR_BYTES, !left_streams);
        _tile_dpbf16ps(0, 4, 6);
        LOAD_OPERAND(7, right + PANEL, PAIR_BYTES, !left_streams);
        _tile_dpbf16ps(1, 4, 7);
        if (two) {
            LOAD_OPERAND(5, left + p->left_stride, TILE_ROW_BYTES, left_streams);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        prefetch_share(ahead);
        left += TILE_ELEMENTS;
        right += UNIT_DEPTH * PANEL;
    }
    STORE_SUMS(0, 1, result, stride);
    if (two) STORE_SUMS(2, 3, result + UNIT_ROWS * p->result_stride, stride);
}

INLINE void multiply_as(const unit_product *p, bool left_streams) {
    prefetcher ahead =
        prefetcher_of(p->prefetch, ceil_div(p->rows, 2 * UNIT_ROWS) * (p->depth / UNIT_DEPTH));
    int64_t row = 0;
    for (; row + UNIT_ROWS < p->rows; row += 2 * UNIT_ROWS)
        multiply_groups(p, row, true, left_streams, &ahead);
    if (row < p->rows) multiply_groups(p, row, false, left_streams, &ahead);
}

/* A small left operand stays in the L1 cache for the next panel. Otherwise the panel stays there
 * while the rows stream through. */
static void multiply(const unit_product *given) {
    const unit_product local = *given; /* a local copy, which no barrier forces to be reloaded */
    if (local.rows * local.depth * (int64_t)sizeof(uint16_t) > RESIDENT_BYTES)
        multiply_as(&local, true);
    else
        multiply_as(&local, false);
}

/* ---- Streaming. Tiles 0 to 5 hold sums, 6 the left operand, and 7 the right. ---- */

enum { STREAMS = 3, PREFETCH_DISTANCE = 2048 };

typedef struct {
    int64_t first, apart;
    int count;
} panel_set;

typedef uint16_t packed_blocks[STREAMS][UNIT_DEPTH * PANEL];

/* Packs pairs of rows `begin` to `end` of the depth block at `k`, for each panel of the set. */
INLINE void pack_pairs(packed_blocks to, const unit_stream *p, panel_set set, int64_t k, int begin,
                       int end) {
    for (int64_t row = 2 * begin; row < 2 * end; row += 2)
        FOR_UNROLLED (s, set.count) {
            const uint16_t *from =
                p->right + (set.first + s * set.apart) * p->panel_stride + (k + row) * PANEL;
            __builtin_prefetch((const char *)from + PREFETCH_DISTANCE, 0, 2);
            __builtin_prefetch((const char *)from + PREFETCH_DISTANCE + CACHE_LINE, 0, 2);
            const __m512i zero = _mm512_setzero_si512();
            store_interleaved(to[s] + row * PANEL,
                              k + row < p->depth ? _mm512_loadu_si512(from) : zero,
                              k + row + 1 < p->depth ? _mm512_loadu_si512(from + PANEL) : zero);
        }
}

/* Each product follows a share of the next block's packing. So memory is never left idle, and no
 * tile is loaded from stores that have yet to finish. */
#define STREAM_TILE(tile)                                                                     \
    if (tile < 2 * set.count) {                                                               \
        if (k + UNIT_DEPTH < p->depth)                                                        \
            pack_pairs(buffers[!now], p, set, k + UNIT_DEPTH, tile * LANES / (2 * set.count), \
                       (tile + 1) * LANES / (2 * set.count));                                 \
        TILE_LOAD(7, buffers[now][tile / 2] + tile % 2 * PANEL, PAIR_BYTES);                  \
        _tile_dpbf16ps(tile, 6, 7);                                                           \
    }

INLINE void stream_set(const unit_stream *p, panel_set set) {
    _Alignas(64) packed_blocks buffers[2];
    const int64_t stride = p->result_stride * (int64_t)sizeof(float), apart = set.apart * PANEL;
    float *result = p->result + set.first * PANEL;
    START_SUMS(0, 1, result, stride, false);
    START_SUMS(2, 3, result, stride, false);
    START_SUMS(4, 5, result, stride, false);
    pack_pairs(buffers[0], p, set, 0, 0, LANES);
    for (int64_t k = 0, now = 0; k < p->depth; k += UNIT_DEPTH, now = !now) {
        TILE_LOAD(6, p->left + k * UNIT_ROWS, TILE_ROW_BYTES);
        STREAM_TILE(0)
        STREAM_TILE(1)
        STREAM_TILE(2)
        STREAM_TILE(3)
        STREAM_TILE(4)
        STREAM_TILE(5)
    }
    STORE_SUMS(0, 1, result, stride);
    if (set.count > 1) STORE_SUMS(2, 3, result + apart, stride);
    if (set.count > 2) STORE_SUMS(4, 5, result + 2 * apart, stride);
}

static void stream(const unit_stream *given) {
    const unit_stream local = *given;
    const int64_t run = local.panels / STREAMS;
    for (int64_t i = 0; i < run; i++) stream_set(&local, (panel_set){i, run, STREAMS});
    if (local.panels % STREAMS == 2) stream_set(&local, (panel_set){run * STREAMS, 1, 2});
    if (local.panels % STREAMS == 1) stream_set(&local, (panel_set){run * STREAMS, 1, 1});
}

static double run_at_peak(int64_t rounds) {
    _Alignas(64) uint16_t operand[TILE_ELEMENTS];
    /* Zeros would draw less power than real work does, and let the clock run faster. */
    for (int i = 0; i < TILE_ELEMENTS; i++)
        operand[i] = (uint16_t)(0x3f00 | (scramble((uint64_t)i) & 0x80ff));
    tiles_configure_whole();
    TILE_LOAD(4, operand, TILE_ROW_BYTES);
    TILE_LOAD(5, operand, TILE_ROW_BYTES);
    TILE_LOAD(6, operand, TILE_ROW_BYTES);
    TILE_LOAD(7, operand, TILE_ROW_BYTES);
    for (int64_t round = 0; round < rounds; round++) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    tiles_release();
    return 2.0 * (2 * UNIT_ROWS) * UNIT_DEPTH * PANEL * (double)rounds;
}

#include "kernels/amx_softmax.h"

const matrix_unit amx_bf16 = {.begin = tiles_configure_whole,
                              .end = tiles_release,
                              .pack_left = pack_left,
                              .pack_right = pack_right,
                              .multiply = multiply,
                              .stream = stream,
                              .softmax = softmax,
                              .softmax_gradient = softmax_gradient,
                              .zero_nonfinite = zero_nonfinite,
                              .run_at_peak = run_at_peak};
