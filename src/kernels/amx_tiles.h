/* AMX's tile instructions, for files that have included <immintrin.h>. A tile is named by a digit,
 * or by a macro for one, since GCC pastes it into the instruction.
 *
 * GCC 12 does not know which memory these instructions read, and would drop or move the stores that
 * fill it. So each has a compiler barrier on both sides. */
#ifndef PLIANT_KERNELS_AMX_TILES_H
#define PLIANT_KERNELS_AMX_TILES_H

#include <stdint.h>

enum { TILE_COUNT = 8, TILE_HEIGHT = 16, TILE_ROW_BYTES = 64 };

#define TILE_BARRIER(memory) __asm__ volatile("" : : "r"(memory) : "memory")

#define TILE_ACCESS(instruction, tile, memory, stride_bytes) \
    do {                                                     \
        __typeof__(&*(memory)) tile_memory_ = (memory);      \
        TILE_BARRIER(tile_memory_);                          \
        instruction(tile, tile_memory_, stride_bytes);       \
        TILE_BARRIER(tile_memory_);                          \
    } while (0)

#define TILE_LOAD(tile, from, stride_bytes) TILE_ACCESS(_tile_loadd, tile, from, stride_bytes)
#define TILE_STORE(tile, to, stride_bytes) TILE_ACCESS(_tile_stored, tile, to, stride_bytes)

/* For memory that is not read again soon, and should not push the rest out of the L1 cache. */
#define TILE_LOAD_ONCE(tile, from, stride_bytes) \
    TILE_ACCESS(_tile_stream_loadd, tile, from, stride_bytes)

typedef struct {
    _Alignas(64) uint8_t palette; /* 1 */
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_config;

/* Sets the shapes of this thread's tiles, and zeroes them. */
static inline void tiles_configure(const tile_config *config) {
    TILE_BARRIER(config);
    _tile_loadconfig(config);
    TILE_BARRIER(config);
}

static inline void tiles_configure_whole(void) {
    static const tile_config whole = {.palette = 1,
                                      .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                      .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    tiles_configure(&whole);
}

/* While a thread holds the tiles, Linux saves them at each context switch, and its core cannot
 * sleep. */
static inline void tiles_release(void) { _tile_release(); }

#endif
