/* A priority queue of merges. A short word uses a binary heap. A long word uses a bucket queue,
 * with a list for each rank, which a sweep visits in linear time. It needs the heap only for a pair
 * whose rank the sweep has reached already. */
#include "lm/text/tokenizer/merge_queue.h"

#include "base/memory.h"

#include <stdlib.h>

/* A sweep visits every rank, so it pays only if the word is not much shorter than the list of
 * ranks. */
enum { SHORTEST_SWEPT_WORD = 256, MAX_RANKS_PER_SYMBOL = 8 };

static void sift_up(uint64_t *keys, size_t hole, uint64_t key) {
    for (; hole > 0 && keys[(hole - 1) / 2] > key; hole = (hole - 1) / 2)
        keys[hole] = keys[(hole - 1) / 2];
    keys[hole] = key;
}

/* Pops the least key. Moving the hole down to a leaf before sifting up avoids a branch on the
 * keys. */
static uint64_t take_least(merge_keys *heap) {
    uint64_t *keys = heap->keys, least = keys[0];
    size_t count = --heap->count, hole = 0;
    for (size_t child = 1; child < count; hole = child, child = 2 * hole + 1) {
        child += keys[child + 1] < keys[child];
        keys[hole] = keys[child];
    }
    sift_up(keys, hole, keys[count]);
    return least;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

/* A list is in order already, unless several merges produce the same token of its pair. */
static void put_in_order(merge_keys *list) {
    for (size_t i = 1; i < list->count; i++)
        if (list->keys[i] < list->keys[i - 1]) {
            qsort(list->keys, list->count, sizeof *list->keys, compare_keys);
            return;
        }
}

static void end_sweep(merge_queue *queue) {
    if (!queue->by_rank) return;
    for (size_t rank = queue->sweep_rank; rank <= queue->rank_count; rank++)
        mem_free(queue->by_rank[rank].keys);
    mem_free(queue->by_rank);
    queue->by_rank = NULL;
}

/* The least key in the lists, or NULL. */
static const uint64_t *peek_sweep(merge_queue *queue) {
    while (queue->by_rank) {
        merge_keys *list = &queue->by_rank[queue->sweep_rank];
        if (queue->sweep_index < list->count) return &list->keys[queue->sweep_index];
        if (queue->sweep_rank == queue->rank_count) break;
        mem_free(list->keys);
        queue->sweep_rank++;
        queue->sweep_index = 0;
        put_in_order(list + 1);
    }
    end_sweep(queue);
    return NULL;
}

pli_status merge_queue_start(merge_queue *queue, size_t word_length, uint32_t rank_count) {
    if (word_length < SHORTEST_SWEPT_WORD || word_length < rank_count / MAX_RANKS_PER_SYMBOL)
        return PLI_OK;
    *queue = (merge_queue){.heap = queue->heap, .rank_count = rank_count};
    queue->by_rank = mem_zeroed((size_t)rank_count + 1, sizeof *queue->by_rank);
    return queue->by_rank ? PLI_OK : PLI_ERROR_MEMORY;
}

pli_status merge_queue_push(merge_queue *queue, uint32_t rank, int32_t position) {
    bool is_ahead = queue->by_rank && rank > queue->sweep_rank;
    merge_keys *list = is_ahead ? &queue->by_rank[rank] : &queue->heap;
    if (list->count == list->capacity &&
        !mem_reserve(&list->keys, &list->capacity, list->count + 1, sizeof *list->keys))
        return PLI_ERROR_MEMORY;
    uint64_t key = (uint64_t)rank << 32 | (uint32_t)position;
    if (is_ahead)
        list->keys[list->count++] = key;
    else
        sift_up(list->keys, list->count++, key);
    return PLI_OK;
}

bool merge_queue_pop(merge_queue *queue, uint32_t *rank, int32_t *position) {
    const uint64_t *listed = peek_sweep(queue);
    uint64_t key;
    if (listed && (!queue->heap.count || *listed < queue->heap.keys[0])) {
        key = *listed;
        queue->sweep_index++;
    } else if (queue->heap.count) {
        key = take_least(&queue->heap);
    } else {
        return false;
    }
    *rank = (uint32_t)(key >> 32);
    *position = (int32_t)(key & INT32_MAX);
    return true;
}

void merge_queue_free(merge_queue *queue) {
    end_sweep(queue);
    mem_free(queue->heap.keys);
}
