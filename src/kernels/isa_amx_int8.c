/* Integer kernels for AMX. Each group of 32 weights has its own scale, so a tile's sums are stored
 * after every product, and scaled in vector registers while the next products run. Products of a
 * few rows go to AVX-512 VNNI, which gives the same bits. */
#include "kernels/isa_avx512_integer.h"

#include "kernels/amx_tiles.h"

#define DOT DOT_SIGNED
#include "kernels/microkernels_integer.h"

/* The number of stored tiles in flight. Reading one too soon would stall until its store
 * finished. */
enum { IN_FLIGHT = 4 };

typedef struct {
    _Alignas(CACHE_LINE) int32_t rows[TILE_HEIGHT][LANES];
} stored_tile;

/* Tiles 0 and 1 hold sums, 2 and 3 activations, and 4 and 5 weights. */
static void begin(weight_format format) {
    const int depth = BLOCK_SIDE / groups_in_block(format);
    const tile_config config = {
        .palette = 1,
        .row_bytes = {TILE_ROW_BYTES, TILE_ROW_BYTES, depth, depth, TILE_ROW_BYTES, TILE_ROW_BYTES},
        .rows = {TILE_HEIGHT, TILE_HEIGHT, TILE_HEIGHT, TILE_HEIGHT, depth / 4, depth / 4}};
    tiles_configure(&config);
}

/* 16 rows by 16 columns over the whole depth, which has `groups` groups of weights. */
typedef struct {
    const char *left, *right;
    int64_t column, groups;
} strip;

INLINE const activation_block *left_block(weight_format kind, const strip *s, int64_t index,
                                          int row) {
    return (const void *)(s->left + (index / groups_in_block(kind) * TILE_HEIGHT + row) *
                                        layout(kind, false).left_bytes);
}

INLINE const unpacked_block *right_block(weight_format kind, const strip *s, int64_t index) {
    return (const void *)(s->right +
                          index / groups_in_block(kind) * layout(kind, false).right_bytes);
}

#define MULTIPLY_TILES(sums, activations, weights)                    \
    do {                                                              \
        _tile_zero(sums);                                             \
        TILE_LOAD(activations, left, layout(kind, false).left_bytes); \
        TILE_LOAD(weights, right, PLANE_BYTES);                       \
        _tile_dpbssd(sums, activations, weights);                     \
    } while (0)

/* Starts the product for group `index`, and stores the sums of the one before. Tile registers are
 * not renamed, so groups alternate between two sets of them. */
INLINE void issue(weight_format kind, const strip *s, int64_t index, stored_tile *stored) {
    const int64_t k = index % groups_in_block(kind) * BLOCK_SIDE / 2;
    if (index < s->groups) {
        const int8_t *left = left_block(kind, s, index, 0)->codes + k,
                     *right = right_block(kind, s, index)->codes + k * PANEL + 4 * s->column;
        if (index % 2)
            MULTIPLY_TILES(1, 3, 5);
        else
            MULTIPLY_TILES(0, 2, 4);
    }
    if (index == 0 || index > s->groups) return;
    if (index % 2)
        TILE_STORE(0, stored + (index - 1) % IN_FLIGHT, TILE_ROW_BYTES);
    else
        TILE_STORE(1, stored + (index - 1) % IN_FLIGHT, TILE_ROW_BYTES);
}

INLINE void add_stored(weight_format kind, const strip *s, int64_t index, const stored_tile *stored,
                       vec totals[TILE_HEIGHT]) {
    const unpacked_block *right = right_block(kind, s, index);
    const vec scales = floats_at(right->scales[index % groups_in_block(kind)] + s->column);
    FOR_UNROLLED (r, TILE_HEIGHT) {
        const activation_block *left = left_block(kind, s, index, r);
        totals[r] =
            add_group(kind, totals[r], ivec_load(stored[index % IN_FLIGHT].rows[r]), scales, left);
        if (has_offsets(kind))
            totals[r] = add_offsets(totals[r], floats_at(right->offsets + s->column), left);
    }
}

INLINE void multiply_as(weight_format kind, const integer_product *given) {
    enum { LAG = IN_FLIGHT - 1 };
    const integer_product p = *given; /* a local copy, which no store can alias */
    const int64_t tiles = ceil_div(p.rows, TILE_HEIGHT), groups = p.blocks * groups_in_block(kind);
    prefetcher ahead = prefetcher_for(&p, tiles * PANEL_VECTORS * groups);
    stored_tile stored[IN_FLIGHT];
    for (int64_t part = 0; part < tiles * PANEL_VECTORS; part++) {
        const int64_t tile = part / PANEL_VECTORS;
        const strip s = {p.left + tile * p.left_stride, p.right, part % PANEL_VECTORS * LANES,
                         groups};
        float *result = p.result + tile * TILE_HEIGHT * p.result_stride + s.column;
        vec totals[TILE_HEIGHT];
        FOR_UNROLLED (r, TILE_HEIGHT)
            totals[r] = p.accumulate ? floats_at(result + r * p.result_stride) : vec_splat(0);
        for (int64_t index = 0; index < groups + LAG; index++) {
            issue(kind, &s, index, stored);
            prefetch_some(&ahead);
            if (index >= LAG) add_stored(kind, &s, index - LAG, stored, totals);
        }
        FOR_UNROLLED (r, TILE_HEIGHT) store_floats(result + r * p.result_stride, totals[r]);
    }
}

static void multiply(const integer_product *p) {
    if (groups_in_block(p->format) == 2)
        multiply_as(6 | FORMAT_HALF_GROUPS, p);
    else if (has_offsets(p->format))
        multiply_as(4 | FORMAT_OFFSETS, p);
    else
        multiply_as(8, p);
}

static integer_layout either_layout(weight_format f, bool streams) {
    return (streams ? integer_avx512_vnni.layout : layout)(f, streams);
}

static void either_quantize(char *to, int64_t stride, const float *row, int64_t blocks,
                            weight_format f, bool streams) {
    (streams ? integer_avx512_vnni.quantize : quantize_row)(to, stride, row, blocks, f, streams);
}

static void stream(const quantized_stream *p) { integer_avx512_vnni.stream(p); }

const integer_isa integer_amx = {.name = "amx-int8",
                                 .supported = cpu_has_amx,
                                 .tile_rows = TILE_HEIGHT,
                                 .layout = either_layout,
                                 .quantize = either_quantize,
                                 .unpack = unpack,
                                 .floats = &floats_512,
                                 .begin = begin,
                                 .end = tiles_release,
                                 .multiply = multiply,
                                 .stream = stream};
