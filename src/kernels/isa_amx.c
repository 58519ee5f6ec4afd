/* The matrix unit of x86-64 with AMX: eight tiles, each of 16 rows of 32 bf16 or 16 floats. */
#include "kernels/isa_avx512_bf16.h"

#include "kernels/amx_tiles.h"
#include "kernels/bf16_lanes.h"

/* What can stay in the L1 cache while the other operand streams. */
enum { RESIDENT_BYTES = 32 << 10 };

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

/* A block is multiplied after the next is transposed, so that its stores have finished. */
static void multiply_lanes(const unit_stream *p, const uint16_t *columns, int64_t stride,
                           float sums[UNIT_ROWS][LANES]) {
    _Alignas(64) float buffers[2][LANES][LANES];
    _tile_zero(0);
    for (int64_t k = 0, now = 0; k < p->depth + UNIT_DEPTH; k += UNIT_DEPTH, now = !now) {
        if (k < p->depth) {
            __m512 pairs[LANES];
            load_pairs(pairs, columns + k, stride, p->depth - k);
            FOR_UNROLLED (i, LANES) _mm512_storeu_ps(buffers[now][i], pairs[i]);
        }
        if (k == 0) continue;
        TILE_LOAD(6, p->left + (k - UNIT_DEPTH) * UNIT_ROWS, TILE_ROW_BYTES);
        TILE_LOAD(7, buffers[!now][0], TILE_ROW_BYTES);
        _tile_dpbf16ps(0, 6, 7);
    }
    TILE_STORE(0, sums[0], TILE_ROW_BYTES);
}

static void stream_columns(const unit_stream *p) { stream_lanes(p, multiply_lanes); }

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

const matrix_unit amx_bf16 = {.begin = tiles_configure_whole,
                              .end = tiles_release,
                              .multiply = multiply,
                              .stream = stream,
                              .stream_columns = stream_columns,
                              .run_at_peak = run_at_peak,
                              BF16_OPERANDS};
