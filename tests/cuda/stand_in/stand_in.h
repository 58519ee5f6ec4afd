/* A stand-in for NVIDIA's driver, NVRTC and cuBLASLt, which runs kernels on the CPU. It is stricter
 * than a GPU, and ends the process at any fault:
 *
 *   - The host cannot touch device memory, nor a kernel anything but a live block's own bytes.
 *   - New memory is full of NaN, and every access must be aligned.
 *   - A stream does nothing until something waits for it.
 *   - All lanes of a warp, or threads of a block, must meet at the same shuffle or barrier.
 *   - Two threads may not use one word of shared memory, one writing, with no barrier between.
 *
 * STAND_IN_FAST=1 leaves out the checks of each access. STAND_IN_NVRTC names the real NVRTC, which
 * must then compile each source for sm_80 and sm_90 with no warning.
 *
 * This is what a test may ask of it. */
#ifndef PLIANT_TESTS_STAND_IN_H
#define PLIANT_TESTS_STAND_IN_H

#include <stdint.h>

typedef struct {
    int64_t capacity;         /* of device memory, in bytes */
    int64_t allocations_left; /* before all fail; negative for no limit */
    int refuses_capture;

    int64_t live_bytes, allocations, copied_bytes; /* copied to or from the host */
    int64_t kernel_launches, products;             /* that were not part of a graph */
    int64_t tensor_core_products;                  /* of those */
    int64_t graphs, graph_launches;
} stand_in_controls;

#define STAND_IN_CONTROLS "stand_in"

#endif
