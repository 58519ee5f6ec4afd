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
    /* If the keys are split among tasks, a round takes `tiles` tiles of each row, from
     * `first_tile`. Otherwise `tiles` is 0. The longest row has `all_tiles`. */
    int64_t tiles, first_tile, all_tiles;
    strided results;
} attention_job;

/* Queries of one row that share a kv head. Query i of a row is head i % group of token i /
 * group. */
typedef struct {
    attention_row row;
    int64_t kv_head, first, count;
} query_block;

/* What to prefetch while a tile is computed. */
typedef struct {
    tile_region tile;
    prefetch_queue rows;
} next_work;

/* The online softmax's state for some queries: its statistics and its unnormalised outputs. */
typedef struct {
    float *values;
    softmax_stats *stats;
} partial_results;

static inline query_cursor first_query(const attention_job *job, const query_block *block) {
    const int64_t first_head = block->kv_head * job->group;
    return (query_cursor){&block->row, block->row.first_token + block->first / job->group,
                          first_head + block->first % job->group, first_head, job->group};
}

/* Moves `at` past `count` queries, and returns those of `keys` that some of them see. */
static inline key_range pass_queries(const attention_job *job, query_cursor *at, int64_t count,
                                     key_range keys) {
    const int64_t first = at->token;
    int64_t last = first;
    for (int64_t i = 0; i < count; i++) last = take_query(at).token;
    return common_keys(visible_keys(job->problem, at->row, first, last), keys);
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

/* `queries` may be in unit_query_buffer. */
void unit_pack_queries(const attention_job *job, const matrix *queries, float *memory);
float *unit_query_buffer(const attention_job *job, float *memory);

/* Writes the tile's results to `out`, or merges them into it, and prefetches `next` meanwhile. */
void unit_attend_tile(const attention_job *job, const query_block *block, const tile_region *region,
                      next_work *next, float *memory, partial_results out, bool merges);

#endif
