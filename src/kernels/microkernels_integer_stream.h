/* Dequantising, and products of a few rows with quantised weights that stream from memory. A core
 * reads fastest from several long sequential streams at once, so panels are interleaved. Part of
 * microkernels_integer.h. */

enum { STREAMS = 4, PREFETCH_DISTANCE = 1024 };

/* A burst of prefetches would stall the core, so each quad prefetches its share of a later
 * block. */
INLINE void prefetch_for_quad(weight_format kind, const char *codes, int quad) {
    const int lines = 2 * code_bits(kind) + 1 + has_offsets(kind); /* cache lines in a block */
    FOR_UNROLLED (i, 3)
        if (quad * lines / BLOCK_QUADS + i < (quad + 1) * lines / BLOCK_QUADS)
            __builtin_prefetch(
                codes + PREFETCH_DISTANCE + (quad * lines / BLOCK_QUADS + i) * CACHE_LINE, 0, 2);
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
INLINE void visit_floats(weight_format kind, weight_format f, block_parts at, bool multiplies,
                         const float *left, float *to) {
    const char *codes = at.codes;
    block_scales scaling;
    vec totals[PANEL_VECTORS];
    load_scales(kind, f, at, false, &scaling);
    if (multiplies)
        FOR_EACH_VECTOR (v) totals[v] = floats_at(to + v * LANES);
    for (int quad = 0; quad < BLOCK_QUADS; quad++) {
        ivec narrow[PANEL_VECTORS] = {0};
        if (multiplies) prefetch_for_quad(kind, codes, quad);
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
        visit_floats(kind, f, parts_at(panel, offsets_of(f, first + b)), false, NULL,
                     to + b * BLOCK_SIDE * PANEL);
}

static inline void dequantize(float *to, const char *panel, weight_format f, int64_t first,
                              int64_t blocks) {
    WITH_CONSTANT_KIND(f, dequantize_as, to, panel, f, first, blocks);
}

/* ---- A row at a time ---- */

INLINE void add_activation_block(weight_format kind, weight_format f, block_parts at,
                                 const activation_block *left, float *totals) {
    const char *codes = at.codes;
    const int groups = groups_in_block(kind), quads = BLOCK_QUADS / groups;
    ivec sums[2][PANEL_VECTORS];
    FOR_UNROLLED (g, groups) {
        FOR_EACH_VECTOR (v) sums[g][v] = initial_sums(kind, left, g);
        UNROLL_FOR_SPEED(8)
        for (int quad = g * quads; quad < (g + 1) * quads; quad++) {
            const ivec activations = ivec_splat(left->codes + 4 * quad);
            ivec weights[PANEL_VECTORS];
            prefetch_for_quad(kind, codes, quad);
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

INLINE void stream_as(weight_format kind, bool quantized, const quantized_stream *given) {
    const quantized_stream p = *given; /* a local copy, which no store can alias */
    const int64_t blocks = ceil_div(p.depth, BLOCK_SIDE), bytes = panel_bytes(p.format, p.depth),
                  run = ceil_div(p.panels, STREAMS);
    const int64_t left_bytes =
        quantized ? layout(kind, true).left_bytes : BLOCK_SIDE * (int64_t)sizeof(float);
    for (int64_t row = 0; row < p.rows; row++)
        memset(p.result + row * p.result_stride, 0, (size_t)p.panels * PANEL * sizeof *p.result);
    for (int64_t first = 0; first < run; first++)
        for (int64_t b = 0; b < blocks; b++) {
            const block_offsets offsets = offsets_of(p.format, b);
            for (int64_t row = 0; row < p.rows; row++) {
                const void *left = p.left + (row * blocks + b) * left_bytes;
                float *totals = p.result + row * p.result_stride;
                for (int64_t index = first; index < p.panels; index += run) {
                    const block_parts at = parts_at(p.right + index * bytes, offsets);
                    if (quantized)
                        add_activation_block(kind, p.format, at, left, totals + index * PANEL);
                    else
                        visit_floats(kind, p.format, at, true, left, totals + index * PANEL);
                }
            }
        }
}

static void stream(const quantized_stream *p) { WITH_CONSTANT_KIND(p->format, stream_as, true, p); }

static inline void stream_floats(const quantized_stream *p) {
    WITH_CONSTANT_KIND(p->format, stream_as, false, p);
}
