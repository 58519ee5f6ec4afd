/* A model of AMX's tile instructions. Where the hardware would fault, it raises SIGILL. */
#ifndef PLIANT_TESTS_MODEL_TILES_H
#define PLIANT_TESTS_MODEL_TILES_H

#include <stdbool.h>
#include <stdint.h>

void model_tile_configure(const void *config);
void model_tile_release(void);
void model_tile_zero(int index);
void model_tile_load(int index, const void *from, int64_t stride);
void model_tile_store(int index, void *to, int64_t stride);
void model_tile_multiply_bf16(int sums, int left, int right);
void model_tile_multiply_int8(int sums, int left, int right, bool left_signed, bool right_signed);

#define _tile_loadconfig model_tile_configure
#define _tile_release model_tile_release
#define _tile_zero model_tile_zero
#define _tile_loadd model_tile_load
#define _tile_stream_loadd model_tile_load
#define _tile_stored model_tile_store
#define _tile_dpbf16ps model_tile_multiply_bf16
#define _tile_dpbssd(sums, left, right) model_tile_multiply_int8(sums, left, right, true, true)
#define _tile_dpbsud(sums, left, right) model_tile_multiply_int8(sums, left, right, true, false)
#define _tile_dpbusd(sums, left, right) model_tile_multiply_int8(sums, left, right, false, true)
#define _tile_dpbuud(sums, left, right) model_tile_multiply_int8(sums, left, right, false, false)

#endif
