/* Memory for tensors: zeroed, page-aligned, and free until it is touched. */
#ifndef PLIANT_BASE_PAGES_H
#define PLIANT_BASE_PAGES_H

#include "pliant.h"

/* Blocks are cut from a larger reservation, so that tensors smaller than a huge page can share
 * one, yet each is given back on its own. Starts as {0}. */
typedef struct {
    char *next;
    size_t left;
} page_source;

void *pages_alloc(page_source *source, size_t bytes);
void pages_free(void *block, size_t bytes);
void page_source_close(page_source *source);

/* Gives back the whole pages in the first `bytes` of a block, which must not be read again. */
void pages_discard(void *block, size_t bytes);

#endif
