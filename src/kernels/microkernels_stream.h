/* Microkernels for products of so few rows that memory bandwidth limits them, as in a GEMV. Most
 * cores read fastest from several long sequential streams at once, so each kernel interleaves a
 * few. Part of microkernels.h. */

enum { BURST_BYTES = 512, PREFETCH_DISTANCE = 512, STREAMS = 3, SPARE_VECTORS = 4 };

/* ---- A right operand with contiguous rows: consecutive panels form a stream ---- */

typedef struct {
    int64_t first, count, apart;
} panel_set;

INLINE const char *panel_element(const stream_product *p, pli_dtype dtype, int64_t element) {
    return (const char *)p->right + element * element_bytes(dtype);
}

/* Converting to f32 takes so many instructions that out-of-order execution cannot hide the
 * loads. */
INLINE bool needs_prefetch(pli_dtype dtype) { return dtype != PLI_F32; }

INLINE void multiply_burst(const stream_product *p, pli_dtype dtype, int rows, panel_set set,
                           int64_t k, int64_t depth, read_ahead *ahead) {
    for (int64_t i = 0, panel = set.first; i < set.count; i++, panel += set.apart) {
        int64_t element = panel * p->panel_stride + k * p->right_stride;
        const char *right = panel_element(p, dtype, element);
        int64_t stride = p->right_stride, row_bytes = stride * element_bytes(dtype);
        read_ahead_of(ahead, element * element_bytes(dtype));
        bool prefetches =
            needs_prefetch(dtype) && (stride == PANEL || strip_vectors(rows) == PANEL_VECTORS);
        multiply(&(tile_product){.depth = depth,
                                 .left = p->left + k,
                                 .left_stride = p->left_stride,
                                 .right = right,
                                 .right_stride = stride,
                                 .prefetch = prefetches ? right + depth * row_bytes : NULL,
                                 .prefetch_stride = row_bytes,
                                 .result = p->result + panel * PANEL,
                                 .result_stride = STREAM_STRIDE,
                                 .accumulate = k > 0},
                 dtype, rows);
    }
}

INLINE void stream_in_bursts(const stream_product *p, pli_dtype dtype, int rows, panel_set set,
                             read_ahead *ahead) {
    const int64_t burst = BURST_BYTES / (PANEL * element_bytes(dtype));
    int64_t k = 0;
    for (; k + burst <= p->depth; k += burst) multiply_burst(p, dtype, rows, set, k, burst, ahead);
    for (; k < p->depth; k++) multiply_burst(p, dtype, rows, set, k, 1, ahead);
}

/* When the sums of all streams fit in registers, the streams alternate after every row of a
 * panel. */
INLINE void stream_in_registers(const stream_product *p, pli_dtype dtype, int rows, panel_set set) {
    const tile_form form = {dtype, rows, PANEL_VECTORS, p->left_stride, 1};
    const int64_t row_bytes = PANEL * element_bytes(dtype),
                  apart_bytes = set.apart * p->panel_stride * element_bytes(dtype);
    const char *right = panel_element(p, dtype, set.first * p->panel_stride);
    vec sums[STREAMS][TILE_ROWS][PANEL_VECTORS];
    FOR_UNROLLED (s, STREAMS) clear_sums(sums[s], form);
    for (int64_t k = 0; k < p->depth; k++, right += row_bytes)
        FOR_UNROLLED (s, STREAMS) {
            if (needs_prefetch(dtype))
                __builtin_prefetch(right + s * apart_bytes + PREFETCH_DISTANCE, 0, 2);
            add_outer_product(sums[s], form, p->left + k, right + s * apart_bytes);
        }
    FOR_UNROLLED (s, STREAMS)
        store_sums(p->result + (set.first + s * set.apart) * PANEL, STREAM_STRIDE, sums[s], form);
}

INLINE void stream_panels(const stream_product *given, pli_dtype dtype, int rows) {
    const stream_product local = *given, *p = &local; /* a local copy, which no store can alias */
    const bool sums_fit = STREAMS * rows * PANEL_VECTORS + SPARE_VECTORS <= ACCUMULATORS;
    /* The panels of an unpacked matrix are side by side, so each of its rows is a stream
     * already. */
    const bool is_dense = p->right_stride == PANEL, alone = is_dense && p->one_stream;
    const int64_t panels = p->columns / PANEL, streams = alone ? 1 : STREAMS,
                  run = is_dense ? panels / streams : 0;
    read_ahead ahead = {p->right,
                        .bytes = alone ? panels * p->panel_stride * element_bytes(dtype) : 0};
    for (int64_t i = 0; i <= run; i++) {
        panel_set set = i < run ? (panel_set){i, streams, run}
                                : (panel_set){run * streams, panels - run * streams, 1};
        if (sums_fit && !alone && i < run)
            stream_in_registers(p, dtype, rows, set);
        else if (set.count > 0)
            stream_in_bursts(p, dtype, rows, set, &ahead);
    }
}

/* ---- A right operand with contiguous columns: each lane streams whole columns ---- */

typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

INLINE void add_row_of_columns(vec sums[STREAM_ROWS], const stream_product *p, int rows, int64_t k,
                               vec weights) {
    FOR_UNROLLED (r, rows)
        sums[r] = vec_mul_add(vec_splat(p->left[r * p->left_stride + k]), weights, sums[r]);
}

/* bf16 is transposed as 32-bit pairs, before it is converted to f32. */
INLINE void add_square(vec sums[STREAM_ROWS], const stream_product *p, pli_dtype dtype, int rows,
                       int64_t k, const char *start, int64_t lane_bytes) {
    vec square[LANES];
    FOR_UNROLLED (i, LANES)
        square[i] = vec_load(start + i * lane_bytes, dtype == PLI_BF16 ? PLI_F32 : dtype, 0);
    /* A core that prefers one stream does not follow this many by itself. */
    if (p->one_stream)
        FOR_UNROLLED (i, LANES) __builtin_prefetch(start + i * lane_bytes + PREFETCH_DISTANCE);
    else if (needs_prefetch(dtype))
        FOR_UNROLLED (i, LANES)
            __builtin_prefetch(start + i * lane_bytes + PREFETCH_DISTANCE / 2, 0, 2);
    vec_transpose(square);
    UNROLL_FOR_SPEED(16)
    for (int i = 0; i < LANES; i++) {
        if (dtype != PLI_BF16) add_row_of_columns(sums, p, rows, k + i, square[i]);
        if (dtype != PLI_BF16) continue;
        add_row_of_columns(sums, p, rows, k + 2 * i, (vec)((vec_bits)square[i] << 16));
        add_row_of_columns(sums, p, rows, k + 2 * i + 1, (vec)((vec_bits)square[i] & 0xffff0000U));
    }
}

/* Each of the chains * LANES streams takes `run` consecutive columns, starting at column
 * `first`. */
INLINE void stream_runs(const stream_product *p, pli_dtype dtype, int rows, int chains,
                        int64_t first, int64_t run) {
    const int burst = dtype == PLI_BF16 ? 2 * LANES : LANES;
    const int64_t bytes = element_bytes(dtype), column_bytes = p->right_stride * bytes,
                  lane_bytes = run * column_bytes, chain_bytes = LANES * lane_bytes;
    for (int64_t column = first; column < first + run; column++) {
        const char *start = (const char *)p->right + column * column_bytes;
        vec sums[2][STREAM_ROWS] = {0};
        int64_t k = 0;
        for (; k + burst <= p->depth; k += burst) UNROLL_FOR_SPEED(2)
        for (int chain = 0; chain < chains; chain++)
            add_square(sums[chain], p, dtype, rows, k, start + chain * chain_bytes + k * bytes,
                       lane_bytes);
        FOR_UNROLLED (chain, chains) {
            for (int64_t rest = k; rest < p->depth; rest++) {
                vec weights = vec_splat(0);
                for (int i = 0; i < LANES; i++)
                    weights[i] =
                        load_one(start + chain * chain_bytes + i * lane_bytes, dtype, rest);
                add_row_of_columns(sums[chain], p, rows, rest, weights);
            }
            FOR_UNROLLED (r, rows) {
                float lanes[LANES];
                vec_store(lanes, sums[chain][r]);
                for (int i = 0; i < LANES; i++)
                    p->result[r * STREAM_STRIDE + (chain * LANES + i) * run + column] = lanes[i];
            }
        }
    }
}

INLINE void stream_columns(const stream_product *given, pli_dtype dtype, int rows) {
    const stream_product local = *given;
    /* A single dependency chain of multiply-adds would not keep up with memory. */
    const int chains = rows == 1 && dtype != PLI_F32 ? 2 : 1, streams = chains * LANES;
    /* Streams that are an odd number of columns apart seldom collide in one set of the cache. */
    for (int64_t done = 0, all = local.columns / streams, run; done < all; done += run) {
        run = (all - done - 1) | 1;
        stream_runs(&local, dtype, rows, chains, done * streams, run);
    }
}

#define DEFINE_STREAM(kernel, name, dtype, rows) \
    static void kernel##_##name##_##rows(const stream_product *p) { kernel(p, dtype, rows); }

#define FOR_EACH_STREAM_OF(X, rows)         \
    X(stream_panels, f16, PLI_F16, rows)    \
    X(stream_columns, f16, PLI_F16, rows)   \
    X(stream_panels, bf16, PLI_BF16, rows)  \
    X(stream_columns, bf16, PLI_BF16, rows) \
    X(stream_panels, f32, PLI_F32, rows)    \
    X(stream_columns, f32, PLI_F32, rows)
#define FOR_EACH_STREAM(X)   \
    FOR_EACH_STREAM_OF(X, 1) \
    FOR_EACH_STREAM_OF(X, 2) FOR_EACH_STREAM_OF(X, 3) FOR_EACH_STREAM_OF(X, 4)

FOR_EACH_STREAM(DEFINE_STREAM)
