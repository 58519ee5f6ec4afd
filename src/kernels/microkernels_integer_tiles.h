/* The integer microkernel: a tile of quantised rows times an unpacked panel. Part of
 * microkernels_integer.h. */

enum { STRIP = INTEGER_VECTORS * LANES };

typedef vec tile_totals[INTEGER_ROWS][INTEGER_VECTORS];

typedef ivec tile_sums[INTEGER_ROWS][INTEGER_VECTORS];

/* Adds the products of the quad at `weights` with the quad at byte `k` of each row. Each operand is
 * loaded only once. */
INLINE void add_tile_quad(weight_format kind, int height, tile_sums sums,
                          const activation_block *const *rows, int k, const int8_t *weights) {
    const int parts = uses_winograd(kind, false) ? 2 : 1;
    /* The shorter operand stays in registers while the longer is loaded. */
    const bool holds_rows = height < INTEGER_VECTORS;
    const int outer = holds_rows ? INTEGER_VECTORS : height,
              inner = holds_rows ? height : INTEGER_VECTORS;
    ivec a[INTEGER_ROWS][2], w[INTEGER_VECTORS][2];
    FOR_UNROLLED (i, outer)
        FOR_UNROLLED (j, inner) {
            const int r = holds_rows ? j : i, v = holds_rows ? i : j;
            FOR_UNROLLED (part, parts) {
                if (v == 0) a[r][part] = ivec_splat(rows[r]->codes + part * BLOCK_SIDE + k);
                if (r > 0) continue;
                w[v][part] =
                    ivec_load(weights + part * BLOCK_QUADS * PLANE_BYTES + v * VECTOR_BYTES);
                if (parts == 1) w[v][part] = in_register(w[v][part]);
            }
            if (uses_winograd(kind, false))
                sums[r][v] = in_register(
                    sums[r][v] + ivec_dot_shorts((ivec)((short_vec)a[r][0] + (short_vec)w[v][1]),
                                                 (ivec)((short_vec)a[r][1] + (short_vec)w[v][0])));
            else
                sums[r][v] = add_dots(kind, sums[r][v], w[v][0], a[r][0]);
        }
}

INLINE void add_tile_group(weight_format kind, int height, tile_totals totals, const char *left,
                           const unpacked_block *right, int column, int group) {
    const int quads = BLOCK_QUADS / groups_in_block(kind);
    const activation_block *rows[INTEGER_ROWS];
    tile_sums sums;
    FOR_UNROLLED (r, height) {
        rows[r] = (const void *)(left + r * layout(kind, false).left_bytes);
        FOR_UNROLLED (v, INTEGER_VECTORS)
            sums[r][v] = uses_winograd(kind, false)
                             ? ivec_splat(rows[r]->compensation) +
                                   ivec_load(right->compensation + column + v * LANES)
                             : initial_sums(kind, rows[r], group);
    }
    UNROLL_FOR_SPEED(8)
    for (int quad = group * quads; quad < (group + 1) * quads; quad++)
        add_tile_quad(kind, height, sums, rows, 4 * quad,
                      right->codes + quad * PLANE_BYTES + 4 * column);
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, INTEGER_VECTORS) {
            const int at = column + v * LANES;
            vec total = add_group(kind, totals[r][v], sums[r][v],
                                  floats_at(right->scales[group] + at), rows[r]);
            if (has_offsets(kind))
                total = add_offsets(total, floats_at(right->offsets + at), rows[r]);
            totals[r][v] = total;
        }
}

/* Multiplies `height` rows of one tile, from the product's row `row`. */
INLINE void multiply_rows(weight_format kind, int height, const integer_product *p, int64_t row,
                          prefetcher *ahead) {
    const integer_layout sizes = layout(kind, false);
    for (int column = 0; column < PANEL; column += STRIP) {
        float *result = p->result + row * p->result_stride + column;
        const char *left = p->left + row / INTEGER_ROWS * p->left_stride +
                           row % INTEGER_ROWS * sizes.left_bytes,
                   *right = p->right;
        tile_totals totals;
        FOR_UNROLLED (r, height)
            FOR_UNROLLED (v, INTEGER_VECTORS)
                totals[r][v] = p->accumulate ? floats_at(result + r * p->result_stride + v * LANES)
                                             : vec_splat(0);
        for (int64_t b = 0; b < p->blocks; b++) {
            __asm__("" : "+r"(left), "+r"(right)); /* as in parts_at */
            prefetch_some(ahead);
            FOR_UNROLLED (g, groups_in_block(kind))
                add_tile_group(kind, height, totals, left, (const void *)right, column, g);
            left += INTEGER_ROWS * sizes.left_bytes;
            right += sizes.right_bytes;
        }
        FOR_UNROLLED (r, height)
            FOR_UNROLLED (v, INTEGER_VECTORS)
                store_floats(result + r * p->result_stride + v * LANES, totals[r][v]);
    }
}

/* The rows of a last, partial tile are taken in pairs. */
INLINE void multiply_as(weight_format kind, const integer_product *given) {
    const integer_product p = *given; /* a local copy, which no store can alias */
    const int64_t rows = round_up(p.rows, 2), tiles = rows / INTEGER_ROWS,
                  pairs = rows % INTEGER_ROWS / 2;
    prefetcher ahead = prefetcher_for(&p, (tiles + pairs) * p.blocks * (PANEL / STRIP));
    for (int64_t tile = 0; tile < tiles; tile++)
        multiply_rows(kind, INTEGER_ROWS, &p, tile * INTEGER_ROWS, &ahead);
    for (int64_t pair = 0; INTEGER_ROWS > 2 && pair < pairs; pair++)
        multiply_rows(kind, 2, &p, tiles * INTEGER_ROWS + 2 * pair, &ahead);
}

/* Once unpacked, formats differ only in their groups, their offsets and their bias. */
static void multiply(const integer_product *p) {
    if (fills_bytes(p->format))
        multiply_as(8, p);
    else if (groups_in_block(p->format) == 2)
        multiply_as(6 | FORMAT_HALF_GROUPS, p);
    else if (!has_offsets(p->format))
        multiply_as(4, p);
    else if (bias_of(p->format))
        multiply_as(5 | FORMAT_OFFSETS, p);
    else
        multiply_as(4 | FORMAT_OFFSETS, p);
}
