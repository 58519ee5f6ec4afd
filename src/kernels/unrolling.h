/* Inlining and unrolling macros, which specialise a generic microkernel for constant shapes. */
#ifndef PLIANT_KERNELS_UNROLLING_H
#define PLIANT_KERNELS_UNROLLING_H

#define INLINE static inline __attribute__((always_inline))
#define FOR_UNROLLED(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)

/* Unrolling that only affects speed. Sanitized builds skip it, since with a check at each access it
 * takes minutes to compile. */
#ifdef PREFERS_SMALL_CODE
#define UNROLL_FOR_SPEED(count)
#else
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_FOR_SPEED(count) PRAGMA(GCC unroll count)
#endif

#endif
