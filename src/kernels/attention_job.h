/* What attention's forward driver shares with its two ways of computing a tile: with multiply-adds
 * in attention.c, and on the matrix unit in attention_unit.c. */
#ifndef PLIANT_KERNELS_ATTENTION_JOB_H
#define PLIANT_KERNELS_ATTENTION_JOB_H

#include "kernels/attention_tiles.h"

#include <math.h>
#include <string.h>

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
    const strided *queries;
    int64_t rows, kv_heads, group, head_size, value_size;
    const matrix_unit *unit; /* or NULL */
    int64_t block_queries;
    int64_t blocks;      /* an upper bound, over all rows */
    int64_t max_queries; /* the most queries in any block */
    int64_t value_stride;
    int64_t tiles; /* the longest row's tiles if the keys are split among tasks, else 0 */
} attention_job;

/* Queries of one row that share a kv head. Query i of a row is head i % group of token i /
 * group. */
typedef struct {
    attention_row row;
    int64_t kv_head, first, count;
} query_block;

/* The online softmax's state for some queries: its statistics and its unnormalised outputs. */
typedef struct {
    float *values;
    softmax_stats *stats;
} partial_results;

static inline attention_query first_query(const attention_job *job, const query_block *block) {
    return (attention_query){&block->row, block->row.first_token + block->first / job->group,
                             block->kv_head * job->group + block->first % job->group};
}

static inline void next_query(const attention_job *job, const query_block *block,
                              attention_query *query) {
    if (++query->head < (block->kv_head + 1) * job->group) return;
    query->head -= job->group;
    query->token++;
}

/* Returns up to `most` evenly spaced queries from `at`, and moves `at` to the next token. */
static inline matrix take_queries(const attention_job *job, const query_block *block,
                                  attention_query *at, int64_t limit) {
    const strided *q = job->queries;
    const int64_t first_head = block->kv_head * job->group;
    matrix run = {element_at(q->data, q->dtype,
                             block->row.batch * q->strides[0] + at->token * q->strides[1] +
                                 at->head * q->strides[2]),
                  q->dtype,
                  job->group == 1 ? limit : int_min(first_head + job->group - at->head, limit),
                  job->head_size,
                  q->strides[job->group == 1 ? 1 : 2],
                  q->strides[3]};
    at->token++;
    at->head = first_head;
    return run;
}

static inline partial_results from_query(const attention_job *job, partial_results all,
                                         int64_t first) {
    return (partial_results){all.values + first * job->value_stride, all.stats + first};
}

static inline void clear_stats(softmax_stats *stats, int64_t count) {
    for (int64_t i = 0; i < count; i++) stats[i] = (softmax_stats){-INFINITY, 0};
}

static inline void merge_results(const attention_job *job, partial_results total,
                                 partial_results tile, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float *to = total.values + i * job->value_stride,
              *from = tile.values + i * job->value_stride;
        if (tile.stats[i].sum == 0) continue;
        if (total.stats[i].sum != 0) {
            job->cpu->isa->merge(&total.stats[i], to, tile.stats[i], from, job->value_size);
            continue;
        }
        total.stats[i] = tile.stats[i];
        memcpy(to, from, (size_t)job->value_size * sizeof *to);
    }
}

/* ---- attention_unit.c. `memory` holds unit_attention_floats, including the packed queries.
 * ---- */

enum { UNIT_BLOCK_QUERIES = 12 * UNIT_SLICE_ROWS }; /* at most */

int64_t unit_attention_floats(int64_t head_size);
void unit_pack_queries(const attention_job *job, const query_block *block, float *memory);

/* Writes the tile's results to `out`, or merges them into it, and prefetches `next` meanwhile. */
void unit_attend_tile(const attention_job *job, const query_block *block, const tile_region *region,
                      const tile_region *next, float *memory, partial_results out, bool merges);

#endif
