/* The pairs of a word that could merge, given back lowest rank first and leftmost on ties. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_MERGE_QUEUE_H
#define PLIANT_LM_TEXT_TOKENIZER_MERGE_QUEUE_H

#include "pliant.h"

/* Each key has a rank in its high 32 bits, and a position in its low 32. */
typedef struct {
    uint64_t *keys;
    size_t count, capacity;
} merge_keys;

/* Starts as {0}. */
typedef struct {
    merge_keys heap;
    merge_keys *by_rank; /* NULL for a short word */
    uint32_t rank_count, sweep_rank;
    size_t sweep_index;
} merge_queue;

/* Readies an empty queue for a word. Ranks run from 1 to rank_count. */
pli_status merge_queue_start(merge_queue *queue, size_t word_length, uint32_t rank_count);
pli_status merge_queue_push(merge_queue *queue, uint32_t rank, int32_t position);

/* False once the queue is empty. */
bool merge_queue_pop(merge_queue *queue, uint32_t *rank, int32_t *position);
void merge_queue_free(merge_queue *queue);

#endif
