/* Dequantising, and products of a few rows with quantised weights that stream from memory. Most
 * cores read fastest from several long sequential streams at once, so panels are interleaved. Part
 * of microkernels_integer.h. */

enum { STREAMS = 4, PREFETCH_DISTANCE = 1024 };

/* A burst of prefetches would stall the core, so each quad prefetches its share of a later
 * block. */
INLINE void prefetch_for_quad(weight_format kind, const char *later, int quad) {
    const int lines = 2 * code_bits(kind) + 1 + has_offsets(kind); /* cache lines in a block */
    FOR_UNROLLED (i, 3)
        if (quad * lines / BLOCK_QUADS + i < (quad + 1) * lines / BLOCK_QUADS)
            __builtin_prefetch(later + (quad * lines / BLOCK_QUADS + i) * CACHE_LINE);
}

/* ---- As floats ---- */

/* Returns vector `v` of row `k` of a block in f32. For narrow codes, `quad` holds the row's
 * quad. */
INLINE vec weights_at(weight_format kind, const char *codes, const ivec quad[PANEL_VECTORS],
                      const block_scales *scaling, int k, int v) {
    const ivec levels = with_bias(kind, quad[v], centre_of(kind) * has_offsets(kind));
    vec scaled =
        scaling->scales[k * groups_in_block(kind) / BLOCK_SIDE][v] *
        (code_bits(kind) == 8 ? vec_load_int8((const int8_t *)codes + k * PANEL + v * LANES)
                              : to_floats((ivec)((word_vec)levels << (24 - k % 4 * 8)) >> 24));
    if (has_offsets(kind)) scaled += scaling->offsets[v];
    return scaled;
}

/* Either stores a block's weights at `to`, or multiplies `left` by them and adds that to `to`. */
INLINE void visit_floats(weight_format kind, weight_format f, block_parts at, const char *later,
                         bool multiplies, const float *left, float *to) {
    const char *codes = at.codes;
    block_scales scaling;
    vec totals[PANEL_VECTORS];
    load_scales(kind, f, at, false, &scaling);
    if (multiplies)
        FOR_EACH_VECTOR (v) totals[v] = floats_at(to + v * LANES);
    for (int quad = 0; quad < BLOCK_QUADS; quad++) {
        ivec narrow[PANEL_VECTORS] = {0};
        if (multiplies) prefetch_for_quad(kind, later, quad);
        if (code_bits(kind) < 8) load_quad(kind, codes, quad, narrow);
        FOR_UNROLLED (i, 4)
            FOR_EACH_VECTOR (v) {
                const int k = (int)(4U * (unsigned)quad + (unsigned)i);
                const vec weights = weights_at(kind, codes, narrow, &scaling, k, v);
                if (multiplies)
                    totals[v] = vec_mul_add(vec_splat(left[k]), weights, totals[v]);
                else
                    store_floats(to + k * PANEL + v * LANES, weights);
            }
    }
    if (multiplies)
        FOR_EACH_VECTOR (v) store_floats(to + v * LANES, totals[v]);
}

INLINE void dequantize_as(weight_format kind, float *to, const char *panel, weight_format f,
                          int64_t first, int64_t blocks) {
    for (int64_t b = 0; b < blocks; b++)
        visit_floats(kind, f, parts_at(panel, offsets_of(f, first + b)), NULL, false, NULL,
                     to + b * BLOCK_SIDE * PANEL);
}

static inline void dequantize(float *to, const char *panel, weight_format f, int64_t first,
                              int64_t blocks) {
    WITH_CONSTANT_KIND(f, dequantize_as, to, panel, f, first, blocks);
}

/* ---- A row at a time ---- */

INLINE void add_activation_block(weight_format kind, weight_format f, block_parts at,
                                 const char *later, const activation_block *left, float *totals) {
    const char *codes = at.codes;
    const int groups = groups_in_block(kind), quads = BLOCK_QUADS / groups;
    ivec sums[2][PANEL_VECTORS];
    FOR_UNROLLED (g, groups) {
        FOR_EACH_VECTOR (v) sums[g][v] = initial_sums(kind, left, g);
        UNROLL_FOR_SPEED(8)
        for (int quad = g * quads; quad < (g + 1) * quads; quad++) {
            const ivec activations = ivec_splat(left->codes + 4 * quad);
            ivec weights[PANEL_VECTORS];
            prefetch_for_quad(kind, later, quad);
            load_quad(kind, codes, quad, weights);
            FOR_EACH_VECTOR (v)
                sums[g][v] = add_dots(kind, sums[g][v], with_bias(kind, weights[v], bias_of(kind)),
                                      activations);
        }
        if (code_bits(kind) == 8) ivec_order_columns(sums[g]);
    }
    block_scales scaling;
    load_scales(kind, f, at, true, &scaling);
    FOR_EACH_VECTOR (v) {
        vec total = floats_at(totals + v * LANES);
        FOR_UNROLLED (g, groups)
            total = add_group(kind, total, sums[g][v], scaling.scales[g][v], left);
        if (has_offsets(kind)) total = add_offsets(total, scaling.offsets[v], left);
        store_floats(totals + v * LANES, total);
    }
}

INLINE int64_t left_block_bytes(weight_format kind, bool quantized) {
    return quantized ? layout(kind, true).left_bytes : BLOCK_SIDE * (int64_t)sizeof(float);
}

/* One row times one panel. */
typedef struct {
    const char *left, *panel;
    float *totals;
} row_by_panel;

/* The products take turns, a block at a time. Blocks that start before `end` prefetch `distance`
 * bytes ahead. */
INLINE void stream_together(weight_format kind, bool quantized, const quantized_stream *p,
                            const row_by_panel *products, int count, int64_t distance,
                            int64_t end) {
    const weight_format f = p->format;
    const int64_t blocks = ceil_div(p->depth, BLOCK_SIDE),
                  in_superblock = (1 << superblock_shift(f)) - 1;
    for (int64_t b = 0, header = 0, start = 0; b < blocks; b++, start += block_bytes(f)) {
        if ((b & in_superblock) == 0) {
            header = start;
            start += header_bytes(f);
        }
        for (const row_by_panel *each = products; each < products + count; each++) {
            const void *left = each->left + b * left_block_bytes(kind, quantized);
            const block_parts at =
                parts_at(each->panel, (block_offsets){header, start, start + factor_bytes(f)});
            const char *later = at.codes + (start < end ? distance : 0);
            __asm__("" : "+r"(later)); /* as in parts_at */
            if (quantized)
                add_activation_block(kind, f, at, later, left, each->totals);
            else
                visit_floats(kind, f, at, later, true, left, each->totals);
        }
    }
}

INLINE void stream_as(weight_format kind, bool quantized, const quantized_stream *given) {
    const quantized_stream p = *given; /* a local copy, which no store can alias */
    const int64_t bytes = panel_bytes(p.format, p.depth),
                  row_bytes = ceil_div(p.depth, BLOCK_SIDE) * left_block_bytes(kind, quantized),
                  run = p.one_stream ? p.panels : ceil_div(p.panels, STREAMS),
                  distance = p.one_stream ? READ_AHEAD_BYTES : PREFETCH_DISTANCE;
    if (p.one_stream) read_ahead_of(&(read_ahead){p.right, .bytes = p.panels * bytes}, 0);
    for (int64_t row = 0; row < p.rows; row++)
        memset(p.result + row * p.result_stride, 0, (size_t)p.panels * PANEL * sizeof *p.result);
    for (int64_t first = 0; first < run; first++) {
        row_by_panel products[STREAM_ROWS * STREAMS];
        int count = 0;
        for (int64_t row = 0; row < p.rows; row++)
            for (int64_t index = first; index < p.panels; index += run)
                products[count++] =
                    (row_by_panel){p.left + row * row_bytes, p.right + index * bytes,
                                   p.result + row * p.result_stride + index * PANEL};
        stream_together(kind, quantized, &p, products, count, distance,
                        (p.panels - first) * bytes - distance);
    }
}

static void stream(const quantized_stream *p) { WITH_CONSTANT_KIND(p->format, stream_as, true, p); }

static inline void stream_floats(const quantized_stream *p) {
    WITH_CONSTANT_KIND(p->format, stream_as, false, p);
}
