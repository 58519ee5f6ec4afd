/* The functions of an `integer_isa`, written once and built for each instruction set.
 *
 * The including file first defines the float vectors that microkernels.h needs; `ivec`, a vector of
 * int32 of the same width; INTEGER_ROWS and INTEGER_VECTORS, the size of a register tile; and:
 *   ivec_splat(p)             broadcasts the four bytes at p to each lane
 *   ivec_lookup(table, codes) uses each byte of `codes` as an index into 16 bytes
 *   ivec_interleave(rows, to) transposes [4, PANEL] bytes to [PANEL, 4]; if that permutes the
 *                             columns, ivec_order_columns must put them back in order
 *   ivec_dot(sums, w, a)      adds the products of bytes to sums, in the way that DOT names
 * It then puts INTEGER_MICROKERNELS in its `integer_isa`. */
#include "base/memory.h"
#include "kernels/integer_isa.h"
#include "kernels/read_ahead.h"
#include "kernels/unrolling.h"

#include <math.h>

#include <string.h>

/* The values of DOT, which says what ivec_dot does. */
#define DOT_SIGNED 1   /* each int32 gains four products of signed bytes */
#define DOT_UNSIGNED 2 /* the same, with unsigned weights */
/* Each int16 gains two products with unsigned weights, and ivec_add_pairs adds the two halves of
 * each int32. 8-bit weights could overflow an int16, so they use ivec_dot_bytes or
 * ivec_dot_shorts. */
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
 * `f` is a whole format, known only at run time. `kind` holds the fields of it that shape the inner
 * loop. It is a compile-time constant, so each kind gets its own specialised code. */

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

/* Integer sums use code - centre. Centring 5-bit codes keeps a sum of 16 products within an
 * int16. */
INLINE int centre_of(weight_format f) {
    return fills_bytes(f) ? 0 : code_bits(f) == 5 ? 16 : zero_code(f);
}

/* The bias that is added to centred codes, for instructions that need unsigned weights. */
INLINE int bias_of(weight_format f) {
    return DOT == DOT_SIGNED ? 0 : DOT == DOT_UNSIGNED && fills_bytes(f) ? 128 : centre_of(f);
}

/* Whether a tile works in int16 with Winograd's inner product, which halves the multiplications:
 *   a0 w0 + a1 w1 = (a0 + w1)(a1 + w0) - a0 a1 - w0 w1
 * The last two terms depend only on the row and on the column, and are computed once for each. */
INLINE bool uses_winograd(weight_format f, bool streams) {
    return DOT == DOT_PAIRS && fills_bytes(f) && !streams;
}

INLINE word_vec plane_bits(const char *plane, int first, int count, int to) {
    word_vec words = (word_vec)ivec_load(plane);
    words = first > to ? words >> (first - to) : words << (to - first);
    return words & (((1U << count) - 1) << to) * 0x01010101U;
}

/* Loads one quad of each column: its codes, or its levels if they fill bytes. 8-bit codes still
 * need ivec_order_columns. */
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

/* Sign-extends bytes 0 and 2 of each lane to int16, or bytes 1 and 3 if `odd`. */
INLINE ivec alternate_bytes(ivec bytes, int odd) {
    return (ivec)((short_vec)(odd ? (word_vec)bytes : (word_vec)bytes << 8) >> 8);
}

/* ---- A block's parts, and its scales ---- */

typedef struct {
    int64_t header, factors, codes;
} block_offsets;

typedef struct {
    const char *header, *factors, *codes;
} block_parts;

INLINE block_offsets offsets_of(weight_format f, int64_t b) {
    return (block_offsets){header_start(f, b), block_start(f, b),
                           block_start(f, b) + factor_bytes(f)};
}

/* The asm hides the pointers' origin. Otherwise GCC keeps a separate address for each load on the
 * stack. */
INLINE block_parts parts_at(const char *panel, block_offsets offsets) {
    block_parts at = {panel + offsets.header, panel + offsets.factors, panel + offsets.codes};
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

/* With `centred`, the offsets are adjusted for codes from which centre_of(kind) was subtracted. */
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

/* ---- Quantising the left operand ---- */

static integer_layout layout(weight_format f, bool streams) {
    const int width = uses_winograd(f, streams) ? 2 : 1;
    return (integer_layout){(int64_t)sizeof(activation_block) + width * BLOCK_SIDE,
                            (int64_t)sizeof(unpacked_block) + width * BLOCK_QUADS * PLANE_BYTES,
                            bias_of(f) << 4 | groups_in_block(f) << 2 | width};
}

#include "kernels/microkernels_integer_quantize.h"

/* ---- Sums ---- */

/* These two functions do all the floating-point rounding, so every kernel must use them. */
INLINE vec add_group(weight_format kind, vec total, ivec sums, vec scales,
                     const activation_block *left) {
#if DOT == DOT_PAIRS
    if (!fills_bytes(kind)) sums = ivec_add_pairs(sums);
#endif
    total = vec_mul_add(to_floats(sums), scales * vec_splat(left->scale), total);
    return (void)kind, total;
}

INLINE vec add_offsets(vec total, vec offsets, const activation_block *left) {
    return vec_mul_add(offsets, vec_splat(left->sum), total);
}

/* ---- Many rows ---- */

INLINE void unpack_codes(weight_format kind, unpacked_block *to, const char *codes) {
    ivec compensation[PANEL_VECTORS] = {0};
    UNROLL_FOR_SPEED(2)
    for (int quad = 0; quad < BLOCK_QUADS; quad++) {
        ivec weights[PANEL_VECTORS];
        load_quad(kind, codes, quad, weights);
        if (code_bits(kind) == 8) ivec_order_columns(weights);
        FOR_EACH_VECTOR (v) {
            int8_t *plane = to->codes + quad * PLANE_BYTES + v * VECTOR_BYTES;
            ivec ready = with_bias(kind, weights[v], bias_of(kind));
            if (uses_winograd(kind, false)) {
                const ivec odd = alternate_bytes(weights[v], 1);
                ready = alternate_bytes(weights[v], 0);
                compensation[v] -= ivec_dot_shorts(ready, odd);
                memcpy(plane + BLOCK_QUADS * PLANE_BYTES, &odd, sizeof odd);
            }
            memcpy(plane, &ready, sizeof ready);
        }
    }
    if (uses_winograd(kind, false))
        FOR_EACH_VECTOR (v)
            memcpy(to->compensation + v * LANES, &compensation[v], sizeof *compensation);
}

INLINE void unpack_as(weight_format kind, char *to, const char *panel, weight_format f,
                      int64_t first, int64_t blocks) {
    const int groups = groups_in_block(kind);
    for (int64_t b = first; b < first + blocks; b++, to += layout(kind, false).right_bytes) {
        unpacked_block *unpacked = (unpacked_block *)(void *)to;
        const block_parts at = parts_at(panel, offsets_of(f, b));
        block_scales scaling;
        load_scales(kind, f, at, true, &scaling);
        FOR_EACH_VECTOR (v) {
            FOR_UNROLLED (g, groups)
                store_floats(unpacked->scales[g] + v * LANES, scaling.scales[g][v]);
            if (has_offsets(kind)) store_floats(unpacked->offsets + v * LANES, scaling.offsets[v]);
        }
        unpack_codes(kind, unpacked, at.codes);
    }
}

static void unpack(char *to, const char *panel, weight_format f, int64_t first, int64_t blocks) {
    WITH_CONSTANT_KIND(f, unpack_as, to, panel, f, first, blocks);
}

/* Spreads a product's prefetches evenly over the iterations of its loop. */
typedef struct {
    const char *next, *end;
    int64_t stride;
} prefetcher;

INLINE prefetcher prefetcher_for(const integer_product *p, int64_t iterations) {
    return (prefetcher){p->prefetch, p->prefetch + p->prefetch_bytes,
                        round_up(ceil_div(p->prefetch_bytes, iterations), CACHE_LINE)};
}

INLINE void prefetch_some(prefetcher *ahead) {
    if (ahead->next >= ahead->end) return;
    for (const char *end = ahead->next + ahead->stride; ahead->next < end;
         ahead->next += CACHE_LINE)
        __builtin_prefetch(ahead->next, 0, 2);
}

/* AMX defines no INTEGER_ROWS: it has its own loop for many rows, and leaves few rows to VNNI. */
#ifdef INTEGER_ROWS
INLINE ivec initial_sums(weight_format kind, const activation_block *left, int group) {
    return bias_of(kind) ? ivec_splat(&left->compensation[group]) : (ivec){0};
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

#define INTEGER_MICROKERNELS                                                                 \
    .tile_rows = INTEGER_ROWS, .layout = layout, .quantize = quantize_row, .unpack = unpack, \
    .multiply = multiply, .stream = stream
