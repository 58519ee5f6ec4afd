/* Quantises a row of activations, LANES blocks at a time. Each block's maximum and sums end in one
 * lane, which is faster than reducing each block on its own. Part of microkernels_integer.h. */

enum { BLOCK_VECTORS = BLOCK_SIDE / LANES };

/* The compiler turns each of the next two loops into one instruction or a few. */
INLINE ivec ivec_max(ivec a, ivec b) {
    int32_t x[LANES], y[LANES];
    memcpy(x, &a, sizeof a);
    memcpy(y, &b, sizeof b);
#pragma omp simd
    for (int i = 0; i < LANES; i++) x[i] = x[i] > y[i] ? x[i] : y[i];
    return ivec_load(x);
}

INLINE ivec ivec_low_bytes(const ivec words[4]) {
    int32_t x[4 * LANES];
    int8_t bytes[4 * LANES];
    FOR_UNROLLED (i, 4) memcpy(x + i * LANES, &words[i], sizeof *words);
#pragma omp simd
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = (int8_t)x[i];
    return ivec_load(bytes);
}

/* The even or the odd lanes of a and then of b. */
INLINE ivec ivec_alternate(ivec a, ivec b, int odd) {
    ivec chosen;
#if defined(__clang__)
    FOR_UNROLLED (i, LANES) chosen[i] = (2 * i < LANES ? a : b)[(2 * i + odd) % LANES];
    return chosen;
#else
    FOR_UNROLLED (i, LANES) chosen[i] = 2 * i + odd;
    return __builtin_shuffle(a, b, chosen);
#endif
}

/* Combines neighbouring lanes, until only `wanted` of the `count` vectors are left. */
INLINE void combine_neighbours(ivec *x, int count, int wanted, bool sums) {
    FOR_UNROLLED (round, __builtin_ctz((unsigned)(count / wanted)))
        FOR_UNROLLED (i, count >> (round + 1)) {
            const ivec even = ivec_alternate(x[2 * i], x[2 * i + 1], 0),
                       odd = ivec_alternate(x[2 * i], x[2 * i + 1], 1);
            x[i] = sums ? even + odd : ivec_max(even, odd);
        }
}

/* Magnitudes compare as integers, and NaN is then the largest. */
INLINE vec largest_magnitudes(const float *const blocks[LANES]) {
    ivec largest[LANES];
    FOR_UNROLLED (b, LANES) {
        largest[b] = ivec_load(blocks[b]) & INT32_MAX;
        FOR_UNROLLED (v, BLOCK_VECTORS - 1)
            largest[b] = ivec_max(largest[b], ivec_load(blocks[b] + (v + 1) * LANES) & INT32_MAX);
    }
    combine_neighbours(largest, LANES, 1, false);
    return (vec)largest[0];
}

/* Returns one vector of codes, from vector `first` of the batch and the three after it. */
INLINE ivec round_to_codes(const float *const blocks[LANES], const float *inverses, int first) {
    ivec words[4];
    FOR_UNROLLED (i, 4) {
        const int b = (first + i) / BLOCK_VECTORS, v = (first + i) % BLOCK_VECTORS;
        /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
        words[i] = (ivec)(floats_at(blocks[b] + v * LANES) * inverses[b] + 0x1.8p23F);
    }
    return ivec_low_bytes(words);
}

/* Each lane of `pairs` is two 16-bit sums of `count` codes each, to all of which 128 was added. */
INLINE ivec compensation_for(ivec pairs, int count, int bias) {
    const ivec front = (128 * count - (pairs & 0xffff)) * bias,
               back = (128 * count - (pairs >> 16)) * bias;
    if (DOT == DOT_PAIRS) return (front & 0xffff) | (ivec)((word_vec)back << 16);
    return front + back;
}

/* Stores the even codes as int16 and then the odd ones, and subtracts the row's Winograd term. */
INLINE void store_shorts(activation_block *to, const int8_t codes[BLOCK_SIDE]) {
    for (int at = 0; at < BLOCK_SIDE; at += VECTOR_BYTES) {
        const ivec bytes = ivec_load(codes + at), even = alternate_bytes(bytes, 0),
                   odd = alternate_bytes(bytes, 1), products = ivec_dot_shorts(even, odd);
        memcpy(to->codes + at, &even, sizeof even);
        memcpy(to->codes + BLOCK_SIDE + at, &odd, sizeof odd);
        FOR_UNROLLED (lane, LANES) to->compensation[0] -= products[lane];
    }
}

typedef struct {
    vec scales, sums;
    ivec compensations[2], codes[BLOCK_QUADS];
} quantized_batch;

/* Adding 128 makes the codes unsigned, so that a lane can hold two sums: of each quad's first two
 * codes, and of its last two. */
INLINE void find_sums(quantized_batch *batch, weight_format f) {
    const int bias = bias_of(f), count = BLOCK_SIDE / 2 / groups_in_block(f);
    ivec pairs[BLOCK_QUADS];
    FOR_UNROLLED (i, BLOCK_QUADS) {
        const word_vec quads = (word_vec)batch->codes[i] ^ 0x80808080U;
        pairs[i] = (ivec)((quads & 0x00ff00ffU) + (quads >> 8 & 0x00ff00ffU));
    }
    combine_neighbours(pairs, BLOCK_QUADS, 2, true);
    const ivec first = ivec_alternate(pairs[0], pairs[1], 0),
               second = ivec_alternate(pairs[0], pairs[1], 1), whole = first + second;
    batch->sums = batch->scales * to_floats((whole & 0xffff) + (whole >> 16) - 128 * BLOCK_SIDE);
    batch->compensations[0] =
        compensation_for(groups_in_block(f) == 1 ? whole : first, count, bias);
    batch->compensations[1] = compensation_for(second, count, bias);
}

/* The lanes after the first `count` repeat the last block. */
INLINE void quantize_batch(quantized_batch *batch, const float *row, int64_t count,
                           weight_format f) {
    const float *blocks[LANES];
    FOR_UNROLLED (b, LANES) blocks[b] = row + int_min(b, count - 1) * BLOCK_SIDE;
    const vec largest = largest_magnitudes(blocks);
    const ivec is_finite = largest < INFINITY,
               is_usual = is_finite & (largest > 0x1p-119F); /* quotients are normal */
    float inverses[LANES];
    store_floats(inverses, (vec)(is_usual & (ivec)((float)LARGEST_BYTE / largest)));
    __asm__("" : "+m"(inverses)); /* a broadcast from memory is cheaper than one from a lane */
    batch->scales = (vec)((is_usual & (ivec)(largest / (float)LARGEST_BYTE)) |
                          (~is_finite & (ivec)vec_splat(NAN)));
    FOR_UNROLLED (i, BLOCK_QUADS) batch->codes[i] = round_to_codes(blocks, inverses, 4 * i);
    find_sums(batch, f);
}

static void quantize_row(char *to, int64_t stride, const float *row, int64_t blocks,
                         weight_format f, bool streams) {
    for (; blocks > 0; blocks -= LANES, row += LANES * BLOCK_SIDE) {
        const int64_t count = int_min(LANES, blocks);
        quantized_batch batch;
        quantize_batch(&batch, row, count, f);
        for (int64_t b = 0; b < count; b++, to += stride) {
            activation_block *block = (void *)to;
            int8_t *codes = (int8_t *)batch.codes + b * BLOCK_SIDE;
            if (isnan(batch.scales[b])) memset(codes, 0, BLOCK_SIDE); /* they could be -128 */
            block->scale = batch.scales[b];
            block->sum = batch.sums[b];
            FOR_UNROLLED (g, 2) block->compensation[g] = batch.compensations[g][b];
            if (uses_winograd(f, streams))
                store_shorts(block, codes);
            else
                memcpy(block->codes, codes, BLOCK_SIDE);
        }
    }
}
