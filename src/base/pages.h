/* Memory for tensors: zeroed, page-aligned, and not resident until it is touched. */
#ifndef PLIANT_BASE_PAGES_H
#define PLIANT_BASE_PAGES_H

#include "pliant.h"

/* Blocks are cut from a larger reservation, so that tensors smaller than a huge page can share one,
 * yet each can be freed separately. Initialise with {0}. */
typedef struct {
    char *next;
    size_t left;
} page_source;

void *pages_alloc(page_source *source, size_t bytes);
void pages_free(void *block, size_t bytes);

/* Moves a block's pages to the start of a larger one, whose other bytes are zero. Nothing is
 * copied, and resident pages stay so: faulting them in again would cost more than most kernels that
 * fill them. It returns NULL and changes nothing if the block is small, or cannot be moved. */
void *pages_extend(page_source *source, void *block, size_t bytes, size_t new_bytes);

void page_source_close(page_source *source);

/* Returns the whole pages in a block's first `bytes` to the system. They must not be read again. */
void pages_discard(void *block, size_t bytes);

#endif
