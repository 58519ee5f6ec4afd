/* The functions of an `integer_isa`, written once and built for each instruction set.
 *
 * The including file first defines the float vectors that microkernels.h needs; `ivec`, as wide a
 * vector of int32; INTEGER_ROWS and INTEGER_VECTORS, the size of a tile; and:
 *   ivec_splat(p)             the four bytes at p, in each lane
 *   ivec_lookup(table, codes) each byte of `codes` as an index into 16 bytes
 *   ivec_interleave(rows, to) [4, PANEL] bytes as [PANEL, 4], if need be with ivec_order_columns
 *   ivec_dot(sums, w, a)      adds the products of bytes to sums, as DOT says
 * It then puts INTEGER_MICROKERNELS in its `integer_isa`. */
#include "base/memory.h"
#include "kernels/integer_isa.h"
#include "kernels/unrolling.h"

#include <math.h>
#include <string.h>

/* What DOT may be. */
#define DOT_SIGNED 1   /* four products of signed bytes go to each int32 */
#define DOT_UNSIGNED 2 /* the same, with unsigned weights */
/* Two products, with unsigned weights, go to each int16, and ivec_join adds the two halves of each
 * int32. Whole bytes could overflow that, so they go through ivec_dot_bytes or ivec_dot_shorts. */
#define DOT_PAIRS 3

#if DOT != DOT_PAIRS
#define ivec_dot_shorts(a, b) ((a) | (b)) /* never reached */
#define in_register(x) (x)
#endif

#ifndef ivec_order_columns
#define ivec_order_columns(vectors) (void)(vectors)
#endif

enum { PANEL_VECTORS = PANEL / LANES, VECTOR_BYTES = sizeof(vec), LARGEST_BYTE = 127 };

#define FOR_EACH_VECTOR(v) UNROLL_FOR_SPEED(8) for (int v = 0; (v) < PANEL_VECTORS; (v)++)

typedef int16_t short_vec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t word_vec __attribute__((vector_size(VECTOR_BYTES)));

INLINE ivec ivec_load(const void *data) {
    ivec loaded;
    memcpy(&loaded, data, sizeof loaded);
    return loaded;
}

INLINE vec floats_at(const float *data) { return (vec)ivec_load(data); }
INLINE void store_floats(float *data, vec value) { memcpy(data, &value, sizeof value); }
INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }

/* ---- Codes ----
 *
 * `f` is a whole format, known at run time. A `kind` is the part of one that shapes the inner loop,
 * as a constant, so that each gets its own code. */

#define WITH_CONSTANT_KIND(format, function, ...)               \
    do {                                                        \
        if ((format)&FORMAT_NONLINEAR)                          \
            function(4 | FORMAT_NONLINEAR, __VA_ARGS__);        \
        else if (code_bits(format) == 4 && has_offsets(format)) \
            function(4 | FORMAT_OFFSETS, __VA_ARGS__);          \
        else if (code_bits(format) == 4)                        \
            function(4, __VA_ARGS__);                           \
        else if (code_bits(format) == 5 && has_offsets(format)) \
            function(5 | FORMAT_OFFSETS, __VA_ARGS__);          \
        else if (code_bits(format) == 5)                        \
            function(5, __VA_ARGS__);                           \
        else if (code_bits(format) == 6)                        \
            function(6 | FORMAT_HALF_GROUPS, __VA_ARGS__);      \
        else                                                    \
            function(8, __VA_ARGS__);                           \
    } while (0)

/* Whether levels take a whole signed byte. Other codes are small and unsigned. */
INLINE bool fills_bytes(weight_format f) { return code_bits(f) == 8 || (f & FORMAT_NONLINEAR); }

/* Integer sums are of code - centre. Centring 5 bits keeps a sum of 16 products within an int16. */
INLINE int centre_of(weight_format f) {
    return fills_bytes(f) ? 0 : code_bits(f) == 5 ? 16 : zero_code(f);
}

/* By how much the weights that ivec_dot takes exceed that. */
INLINE int bias_of(weight_format f) {
    return DOT == DOT_SIGNED ? 0 : DOT == DOT_UNSIGNED && fills_bytes(f) ? 128 : centre_of(f);
}

/* Such tiles take int16, by Winograd's inner product, which halves the multiplications:
 *   a0 w0 + a1 w1 = (a0 + w1)(a1 + w0) - a0 a1 - w0 w1
 * The last two terms belong to a row and to a column, and are found once for each. */
INLINE bool takes_shorts(weight_format f, bool streams) {
    return DOT == DOT_PAIRS && fills_bytes(f) && !streams;
}

INLINE word_vec plane_bits(const char *plane, int first, int count, int to) {
    word_vec words = (word_vec)ivec_load(plane);
    words = first > to ? words >> (first - to) : words << (to - first);
    return words & (((1U << count) - 1) << to) * 0x01010101U;
}

/* A quad of each column: its codes, or its levels if they fill bytes. 8-bit ones still need
 * ivec_order_columns. */
INLINE void load_quad(weight_format kind, const char *codes, int quad, ivec to[PANEL_VECTORS]) {
    if (code_bits(kind) == 8) {
        ivec_interleave(codes + quad * PLANE_BYTES, to);
        return;
    }
    const int high_bits = code_bits(kind) - 4, first = quad * high_bits;
    static const uint64_t table[] = {NONLINEAR_LOW, NONLINEAR_HIGH};
    FOR_EACH_VECTOR (v) {
        const char *start = codes + v * VECTOR_BYTES;
        word_vec words = plane_bits(start + quad / 2 * PLANE_BYTES, quad % 2 * 4, 4, 0);
        if (high_bits)
            words |=
                plane_bits(start + (LOW_PLANES + first / 8) * PLANE_BYTES, first % 8, high_bits, 4);
        to[v] =
            kind & FORMAT_NONLINEAR ? ivec_lookup((const int8_t *)table, (ivec)words) : (ivec)words;
    }
}

INLINE ivec with_bias(weight_format kind, ivec codes, int bias) {
    typedef uint8_t wrapping __attribute__((vector_size(VECTOR_BYTES)));
    return (ivec)((wrapping)codes + (uint8_t)(bias - centre_of(kind)));
}

/* Bytes 0 and 2 of each lane as int16, or bytes 1 and 3. */
INLINE ivec alternate_bytes(ivec bytes, int odd) {
    return (ivec)((short_vec)(odd ? (word_vec)bytes : (word_vec)bytes << 8) >> 8);
}

/* ---- A block's parts, and its scales ---- */

typedef struct {
    int64_t header, factors, codes;
} block_places;

typedef struct {
    const char *header, *factors, *codes;
} block_parts;

INLINE block_places places_of(weight_format f, int64_t b) {
    return (block_places){header_place(f, b), block_place(f, b),
                          block_place(f, b) + factor_bytes(f)};
}

/* If GCC could see through these pointers, it would keep each load's own place on the stack. */
INLINE block_parts parts_at(const char *panel, block_places places) {
    block_parts at = {panel + places.header, panel + places.factors, panel + places.codes};
    __asm__("" : "+r"(at.header), "+r"(at.factors), "+r"(at.codes));
    return at;
}

typedef struct {
    vec scales[2][PANEL_VECTORS], offsets[PANEL_VECTORS];
} block_scales;

INLINE vec header_vector(weight_format f, const char *header, int index) {
    const uint16_t *halves = (const uint16_t *)(const void *)header + index;
    return f & FORMAT_BF16_SCALES ? vec_load_bf16(halves) : vec_load_f16(halves);
}

/* With `centred`, the offsets suit levels less centre_of(kind). */
INLINE void load_scales(weight_format kind, weight_format f, block_parts at, bool centred,
                        block_scales *to) {
    const int groups = groups_in_block(kind);
    const int8_t *factors = (const int8_t *)at.factors;
    FOR_EACH_VECTOR (v) {
        FOR_UNROLLED (g, groups) {
            to->scales[g][v] = header_vector(f, at.header, v * LANES);
            if (f & FORMAT_SUPERBLOCKS)
                to->scales[g][v] *= vec_load_int8(factors + g * PANEL + v * LANES);
        }
        if (!has_offsets(kind)) continue;
        to->offsets[v] = header_vector(f, at.header, PANEL + v * LANES);
        if (f & FORMAT_SUPERBLOCKS)
            to->offsets[v] *= vec_load_int8(factors + groups * PANEL + v * LANES);
        if (centred && centre_of(kind)) to->offsets[v] += to->scales[0][v] * (float)centre_of(kind);
    }
}

/* ---- Rounding the left operand ---- */

static integer_layout layout(weight_format f, bool streams) {
    const int width = takes_shorts(f, streams) ? 2 : 1;
    return (integer_layout){(int64_t)sizeof(rounded_block) + width * BLOCK_SIDE,
                            (int64_t)sizeof(expanded_block) + width * BLOCK_QUADS * PLANE_BYTES,
                            bias_of(f) << 4 | groups_in_block(f) << 2 | width};
}

/* Magnitudes compare as integers, and NaN is then the largest. */
INLINE float largest_magnitude(const float *values) {
    int32_t largest = 0;
#pragma omp simd reduction(max : largest)
    for (int k = 0; k < BLOCK_SIDE; k++) {
        int32_t magnitude = (int32_t)(f32_bits(values[k]) & 0x7fffffffU);
        largest = magnitude > largest ? magnitude : largest;
    }
    return f32_from_bits((uint32_t)largest);
}

/* Adding 128 makes the codes unsigned, so that a 64-bit word can hold four sums of them. */
INLINE void find_sums(rounded_block *to, const int8_t codes[BLOCK_SIDE], weight_format f) {
    const uint64_t alternate = 0x00ff00ff00ff00ffU;
    uint32_t pairs[2]; /* of each half block: two int16, for the front and the back of its quads */
    FOR_UNROLLED (half, 2) {
        uint64_t words[2], sums = 0;
        memcpy(words, codes + half * sizeof words, sizeof words);
        FOR_UNROLLED (i, 2) {
            words[i] ^= 0x8080808080808080U;
            sums += (words[i] & alternate) + (words[i] >> 8 & alternate);
        }
        pairs[half] = (uint32_t)sums + (uint32_t)(sums >> 32);
    }
    const uint32_t whole = pairs[0] + pairs[1];
    to->sum = to->scale * (float)((int32_t)((whole & 0xffff) + (whole >> 16)) - 128 * BLOCK_SIDE);
    for (int g = 0, groups = groups_in_block(f); g < groups; g++) {
        const uint32_t pair = groups == 1 ? whole : pairs[g];
        const int32_t shift = 128 * BLOCK_SIDE / 2 / groups,
                      front = (shift - (int32_t)(pair & 0xffff)) * bias_of(f),
                      back = (shift - (int32_t)(pair >> 16)) * bias_of(f);
        to->starts[g] = DOT == DOT_PAIRS
                            ? (int32_t)(((uint32_t)front & 0xffff) | (uint32_t)back << 16)
                            : front + back;
    }
}

/* The even ones of each quad, and then the odd. */
INLINE void store_shorts(rounded_block *to, const int8_t codes[BLOCK_SIDE]) {
    for (int at = 0; at < BLOCK_SIDE; at += VECTOR_BYTES) {
        const ivec bytes = ivec_load(codes + at), even = alternate_bytes(bytes, 0),
                   odd = alternate_bytes(bytes, 1), products = ivec_dot_shorts(even, odd);
        memcpy(to->codes + at, &even, sizeof even);
        memcpy(to->codes + BLOCK_SIDE + at, &odd, sizeof odd);
        FOR_UNROLLED (lane, LANES) to->starts[0] -= products[lane];
    }
}

static void round_row(char *to, int64_t stride, const float *row, int64_t blocks, weight_format f,
                      bool streams) {
    for (int64_t b = 0; b < blocks; b++, row += BLOCK_SIDE, to += stride) {
        rounded_block *block = (rounded_block *)(void *)to;
        const float largest = largest_magnitude(row);
        int8_t codes[BLOCK_SIDE] = {0};
        block->scale = largest < INFINITY ? 0 : NAN;
        if (largest > 0x1p-119F && largest < INFINITY) { /* else a quotient would not be normal */
            const float inverse = LARGEST_BYTE / largest;
            block->scale = largest / LARGEST_BYTE;
#pragma omp simd
            for (int k = 0; k < BLOCK_SIDE; k++) /* the sum's low bits are the nearest integer */
                codes[k] = (int8_t)f32_bits(row[k] * inverse + 0x1.8p23F);
        }
        find_sums(block, codes, f);
        if (takes_shorts(f, streams))
            store_shorts(block, codes);
        else
            memcpy(block->codes, codes, sizeof codes);
    }
}

/* ---- Sums ---- */

/* The two steps that round, and so the same in every kernel. */
INLINE vec add_group(weight_format kind, vec total, ivec sums, vec scales,
                     const rounded_block *left) {
#if DOT == DOT_PAIRS
    if (!fills_bytes(kind)) sums = ivec_join(sums);
#endif
    total = vec_mul_add(to_floats(sums), scales * vec_splat(left->scale), total);
    return (void)kind, total;
}

INLINE vec add_offsets(vec total, vec offsets, const rounded_block *left) {
    return vec_mul_add(offsets, vec_splat(left->sum), total);
}

/* ---- Many rows ---- */

INLINE void expand_codes(weight_format kind, expanded_block *to, const char *codes) {
    ivec starts[PANEL_VECTORS] = {0};
    UNROLL_FOR_SPEED(2)
    for (int quad = 0; quad < BLOCK_QUADS; quad++) {
        ivec weights[PANEL_VECTORS];
        load_quad(kind, codes, quad, weights);
        if (code_bits(kind) == 8) ivec_order_columns(weights);
        FOR_EACH_VECTOR (v) {
            int8_t *place = to->codes + quad * PLANE_BYTES + v * VECTOR_BYTES;
            ivec ready = with_bias(kind, weights[v], bias_of(kind));
            if (takes_shorts(kind, false)) {
                const ivec odd = alternate_bytes(weights[v], 1);
                ready = alternate_bytes(weights[v], 0);
                starts[v] -= ivec_dot_shorts(ready, odd);
                memcpy(place + BLOCK_QUADS * PLANE_BYTES, &odd, sizeof odd);
            }
            memcpy(place, &ready, sizeof ready);
        }
    }
    if (takes_shorts(kind, false))
        FOR_EACH_VECTOR (v) memcpy(to->starts + v * LANES, &starts[v], sizeof *starts);
}

INLINE void expand_as(weight_format kind, char *to, const char *panel, weight_format f,
                      int64_t first, int64_t blocks) {
    const int groups = groups_in_block(kind);
    for (int64_t b = first; b < first + blocks; b++, to += layout(kind, false).right_bytes) {
        expanded_block *expanded = (expanded_block *)(void *)to;
        const block_parts at = parts_at(panel, places_of(f, b));
        block_scales found;
        load_scales(kind, f, at, true, &found);
        FOR_EACH_VECTOR (v) {
            FOR_UNROLLED (g, groups)
                store_floats(expanded->scales[g] + v * LANES, found.scales[g][v]);
            if (has_offsets(kind)) store_floats(expanded->offsets + v * LANES, found.offsets[v]);
        }
        expand_codes(kind, expanded, at.codes);
    }
}

static void expand(char *to, const char *panel, weight_format f, int64_t first, int64_t blocks) {
    WITH_CONSTANT_KIND(f, expand_as, to, panel, f, first, blocks);
}

/* Spreads a product's prefetches over its turns. */
typedef struct {
    const char *next, *end;
    int64_t step;
} pacer;

INLINE pacer pacer_for(const integer_product *p, int64_t turns) {
    return (pacer){p->upcoming, p->upcoming + p->upcoming_bytes,
                   round_up(ceil_div(p->upcoming_bytes, turns), CACHE_LINE)};
}

INLINE void prefetch_some(pacer *ahead) {
    if (ahead->next >= ahead->end) return;
    for (const char *end = ahead->next + ahead->step; ahead->next < end; ahead->next += CACHE_LINE)
        __builtin_prefetch(ahead->next, 0, 2);
}

/* A matrix unit has its own loop for many rows, and leaves the rest to other instructions. */
#ifdef INTEGER_ROWS
INLINE ivec first_sums(weight_format kind, const rounded_block *left, int group) {
    return bias_of(kind) ? ivec_splat(&left->starts[group]) : (ivec){0};
}

INLINE ivec add_dots(weight_format kind, ivec sums, ivec weights, ivec activations) {
#if DOT == DOT_PAIRS
    if (fills_bytes(kind)) return ivec_dot_bytes(sums, weights, activations);
#endif
    (void)kind;
    return ivec_dot(sums, weights, activations);
}

#include "kernels/microkernels_integer_stream.h"
#include "kernels/microkernels_integer_tiles.h"
#endif

#define INTEGER_MICROKERNELS                                                           \
    .tile_rows = INTEGER_ROWS, .layout = layout, .round = round_row, .expand = expand, \
    .multiply = multiply, .stream = stream
