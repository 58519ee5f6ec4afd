/* Included first in llama.cpp's sources. gcc 12 takes _tile_loadconfig to read 8 of the
 * configuration's 64 bytes, and drops the stores to the rest, so the first tile instruction faults.
 */
#ifdef __AMX_TILE__
#include <immintrin.h>
#undef _tile_loadconfig
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#endif
