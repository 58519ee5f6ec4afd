/* The model of AMX: each thread's tile registers, and the instructions on them. */
#include <immintrin.h>

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { TILES = 8, MOST_ROWS = 16, MOST_BYTES = 64, WORDS = MOST_BYTES / 4 };

typedef struct {
    int rows, bytes;
    union {
        uint8_t u8[MOST_BYTES];
        int8_t i8[MOST_BYTES];
        uint32_t u32[WORDS];
        float f32[WORDS];
    } row[MOST_ROWS]; /* zero beyond the shape */
} tile;

static _Thread_local tile tiles[TILES];

static void require(bool holds, const char *fault) {
    if (holds) return;
    fprintf(stderr, "AMX would fault: %s\n", fault);
    raise(SIGILL);
    abort();
}

void model_tile_release(void) { memset(tiles, 0, sizeof tiles); }

void model_tile_configure(const void *config) {
    const uint8_t *bytes = config;
    model_tile_release();
    if (bytes[0] == 0) return;
    require(bytes[0] == 1, "no such palette");
    for (int i = 1; i < 16; i++) require(bytes[i] == 0, "a reserved byte or the start row is set");
    for (int i = 0; i < 2 * TILES; i++) {
        int rows = bytes[48 + i], width = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
        require(rows <= MOST_ROWS && width <= MOST_BYTES && !rows == !width && (i < TILES || !rows),
                "no tile has this shape");
        if (i >= TILES) continue;
        tiles[i].rows = rows;
        tiles[i].bytes = width;
    }
}

static tile *configured(int index) {
    require(index >= 0 && index < TILES && tiles[index].rows, "the tile is not configured");
    return &tiles[index];
}

static tile *of_whole_words(int index) {
    tile *t = configured(index);
    require(t->bytes % 4 == 0, "the tile's rows are no multiple of 4 bytes");
    return t;
}

void model_tile_zero(int index) { memset(configured(index)->row, 0, sizeof tiles->row); }

void model_tile_load(int index, const void *from, int64_t stride) {
    tile *t = of_whole_words(index);
    for (int r = 0; r < t->rows; r++)
        memcpy(&t->row[r], (const char *)from + r * stride, (size_t)t->bytes);
}

void model_tile_store(int index, void *to, int64_t stride) {
    const tile *t = of_whole_words(index);
    for (int r = 0; r < t->rows; r++) memcpy((char *)to + r * stride, &t->row[r], (size_t)t->bytes);
}

static void check_product(int sums, int left, int right) {
    require(sums != left && sums != right && left != right, "a product names one tile twice");
    const tile *c = of_whole_words(sums), *a = of_whole_words(left), *b = of_whole_words(right);
    require(c->rows == a->rows && c->bytes == b->bytes && a->bytes == 4 * b->rows,
            "the shapes of a product's tiles do not match");
}

/* A product touches nothing but the tiles, so sanitizers would only slow it. */
#define UNCHECKED __attribute__((noinline, no_sanitize("address", "thread", "undefined")))

/* The even and the odd positions along the depth each form a chain of multiply-adds from zero. */
UNCHECKED static void add_bf16_products(tile *c, const tile *a, const tile *b) {
    typedef uint32_t words __attribute__((vector_size(32), aligned(4), may_alias));
    for (int m = 0; m < c->rows; m++)
        for (int first = 0; first < c->bytes / 4; first += 8) {
            __m256 even = {0}, odd = {0};
            for (int k = 0; k < b->rows; k++) {
                words x = (words){0} + a->row[m].u32[k], y = *(const words *)&b->row[k].u32[first];
                even = _mm256_fmadd_ps((__m256)(x << 16), (__m256)(y << 16), even);
                odd = _mm256_fmadd_ps((__m256)(x & 0xffff0000), (__m256)(y & 0xffff0000), odd);
            }
            __m256 both = even + odd;
            for (int n = first; n < first + 8 && n < c->bytes / 4; n++)
                c->row[m].f32[n] += both[n - first];
        }
}

/* Whatever MXCSR says, the hardware rounds to nearest, flushes denormals, and sets no flag. */
void model_tile_multiply_bf16(int sums, int left, int right) {
    enum { DENORMALS_ARE_ZERO = 0x40, ALL_EXCEPTIONS_MASKED = 0x1f80, FLUSH_TO_ZERO = 0x8000 };
    check_product(sums, left, right);
    unsigned control = _mm_getcsr();
    _mm_setcsr(DENORMALS_ARE_ZERO | ALL_EXCEPTIONS_MASKED | FLUSH_TO_ZERO);
    add_bf16_products(&tiles[sums], &tiles[left], &tiles[right]);
    _mm_setcsr(control);
}

UNCHECKED static void add_int8_products(tile *c, const tile *a, const tile *b, bool left_signed,
                                        bool right_signed) {
    for (int k = 0; k < a->bytes; k++) {
        int32_t y[WORDS];
        for (int n = 0; n < WORDS; n++)
            y[n] = right_signed ? b->row[k / 4].i8[4 * n + k % 4] : b->row[k / 4].u8[4 * n + k % 4];
        for (int m = 0; m < c->rows; m++) {
            int32_t x = left_signed ? a->row[m].i8[k] : a->row[m].u8[k];
#pragma omp simd
            for (int n = 0; n < WORDS; n++) c->row[m].u32[n] += (uint32_t)(x * y[n]);
        }
    }
}

void model_tile_multiply_int8(int sums, int left, int right, bool left_signed, bool right_signed) {
    check_product(sums, left, right);
    add_int8_products(&tiles[sums], &tiles[left], &tiles[right], left_signed, right_signed);
}
