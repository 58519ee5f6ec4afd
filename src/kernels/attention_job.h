/* What attention's forward tasks share with the two ways of taking a tile: multiply-adds in
 * attention.c, and the matrix unit in attention_unit.c. */
#ifndef PLIANT_KERNELS_ATTENTION_JOB_H
#define PLIANT_KERNELS_ATTENTION_JOB_H

#include "kernels/attention_tiles.h"

#include <string.h>

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
    const strided *queries;
    int64_t rows, kv_heads, group, head_size, value_size;
    const matrix_unit *unit; /* or NULL */
    int64_t block_queries;
    int64_t blocks;       /* an upper bound, over all rows */
    int64_t most_queries; /* in a block */
    int64_t value_stride;
    int64_t tiles; /* when tiles are tasks of their own: of the longest row */
} attention_job;

/* Query i of a row is head i % group of token i / group. */
typedef struct {
    attention_row row;
    int64_t kv_head, first, count;
} query_block;

/* For some queries, a softmax over some keys and the values weighted by it. */
typedef struct {
    float *values;
    softmax_part *parts;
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

/* As many queries from `at` as lie evenly apart, up to `most`. It moves `at` past the token. */
static inline matrix take_queries(const attention_job *job, const query_block *block,
                                  attention_query *at, int64_t most) {
    const strided *q = job->queries;
    const int64_t first_head = block->kv_head * job->group;
    matrix run = {element_at(q->data, q->dtype,
                             block->row.batch * q->strides[0] + at->token * q->strides[1] +
                                 at->head * q->strides[2]),
                  q->dtype,
                  job->group == 1 ? most : int_min(first_head + job->group - at->head, most),
                  job->head_size,
                  q->strides[job->group == 1 ? 1 : 2],
                  q->strides[3]};
    at->token++;
    at->head = first_head;
    return run;
}

static inline partial_results from_query(const attention_job *job, partial_results all,
                                         int64_t first) {
    return (partial_results){all.values + first * job->value_stride, all.parts + first};
}

static inline void merge_results(const attention_job *job, partial_results total,
                                 partial_results tile, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float *to = total.values + i * job->value_stride,
              *from = tile.values + i * job->value_stride;
        if (tile.parts[i].sum == 0) continue;
        if (total.parts[i].sum != 0) {
            job->cpu->isa->merge(&total.parts[i], to, tile.parts[i], from, job->value_size);
            continue;
        }
        total.parts[i] = tile.parts[i];
        memcpy(to, from, (size_t)job->value_size * sizeof *to);
    }
}

/* ---- On the matrix unit. `memory` has unit_attention_floats, and keeps the block's queries. ----
 */

enum { UNIT_BLOCK_QUERIES = 12 * UNIT_SLICE_ROWS }; /* at most */

int64_t unit_attention_floats(int64_t head_size);
void unit_pack_queries(const attention_job *job, const query_block *block, float *memory);

/* Merges the tile's results into `out`. Meanwhile it fetches `next`. */
void unit_attend_tile(const attention_job *job, const query_block *block, const tile_place *place,
                      const tile_place *next, float *memory, partial_results out);

#endif
