/* Prefetching for a kernel that reads one long run of memory in order. */
#ifndef PLIANT_KERNELS_READ_AHEAD_H
#define PLIANT_KERNELS_READ_AHEAD_H

#include "base/memory.h"
#include "base/scalar.h"
#include "kernels/unrolling.h"

/* Over twice what a core can read in the time of one miss, and a small part of the L1 cache. */
enum { READ_AHEAD_BYTES = 8 << 10 };

/* Initialise the first two fields. If they are zero, nothing is prefetched. */
typedef struct {
    const char *start;
    int64_t bytes, done;
} read_ahead;

/* Call this every few cache lines, with the number of bytes that have been read. */
INLINE void read_ahead_of(read_ahead *run, int64_t position) {
    for (const int64_t due = int_min(position + READ_AHEAD_BYTES, run->bytes); run->done < due;
         run->done += CACHE_LINE)
        __builtin_prefetch(run->start + run->done);
}

#endif
