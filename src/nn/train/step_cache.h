/* What a step cache holds. */
#ifndef PLIANT_NN_TRAIN_STEP_CACHE_H
#define PLIANT_NN_TRAIN_STEP_CACHE_H

#include "nn/train/step_key.h"

enum { REMEMBERED_EVICTIONS = 1024, MISS_TEXT_BYTES = 512 };

typedef struct {
    step_key key;
    compiled_step step;
    int64_t last_used;
} cache_entry;

struct pli_step_cache {
    pli_cache_mode mode;
    size_t capacity;
    pli_compile_options compile;
    pli_runner *runner;

    cache_entry *entries;
    size_t entry_count, entry_capacity;
    uint64_t evicted[REMEMBERED_EVICTIONS]; /* a ring of the keys' hashes */

    pli_step_cache_info counts;
    char last_miss[MISS_TEXT_BYTES];
    double positions, padding;

    pli_field *statistics; /* of the latest step */
    int statistic_count;
};

/* step_request_fill, for a call on this cache. */
pli_status step_request_read(step_request *request, const pli_step_cache *cache,
                             const pli_train_state *state, const pli_objective *objective,
                             const pli_batch *batch, pli_step_program kind);

/* The request's program, compiled if need be. The entry is valid until the cache next changes. */
pli_status step_cache_find(pli_step_cache *cache, const step_request *request, cache_entry **entry);

void step_cache_remove(pli_step_cache *cache, cache_entry *entry);

/* Takes ownership of a list from mem_alloc and of its tensors, and frees the previous ones. */
void step_cache_keep_statistics(pli_step_cache *cache, int count, pli_field *statistics);

#endif
