/* Records the launches of attention and its gradients. No launch depends on a row's length. */
#include "kernels/attention_rows.h"
#include "runtime/cuda/session.h"

#include <string.h>

_Static_assert(sizeof(attention_arguments) % VECTOR_BYTES == 0 &&
                   sizeof(attention_arguments) <= ATTENTION_ARGUMENT_FLOATS * sizeof(float),
               "a block copies its arguments to shared memory as vectors");

enum { BLOCKS_PER_PROCESSOR = 2 };

/* Whether vector loads along `axis` are whole and aligned, at every position on the other axes. */
static bool has_vectors_along(const strided *x, int axis) {
    for (int other = 0; other < x->rank; other++)
        if (other != axis && x->shape[other] > 1 && x->strides[other] % PACKED) return false;
    return x->strides[axis] == 1 && x->shape[axis] % PACKED == 0 && x->shape[3] % PACKED == 0 &&
           address_of(x->data) % VECTOR_BYTES == 0;
}

static attention_operand describe_operand(const kernel_problem *problem, int which) {
    const strided *x = &problem->operands[which];
    attention_operand described = {.data = x->data, .dtype = (int32_t)x->dtype};
    if (!x->data) return described;
    memcpy(described.strides, x->strides, (size_t)x->rank * sizeof *x->strides);
    bool is_cache = (which == ATTENTION_KEYS || which == ATTENTION_VALUES) &&
                    !optional_operand(problem, ATTENTION_KEY_OFFSETS);
    described.reading = x->rank < 4                           ? READ_SINGLY
                        : has_vectors_along(x, 3)             ? READ_ALONG_HEAD
                        : is_cache && has_vectors_along(x, 1) ? READ_ALONG_KEYS
                                                              : READ_SINGLY;
    return described;
}

static attention_arguments describe(const kernel_problem *problem) {
    const int64_t *q = problem->operands[ATTENTION_QUERIES].shape,
                  *v = problem->operands[ATTENTION_VALUES].shape;
    attention_arguments a = {.rows = attention_row_count(problem),
                             .queries = q[0] * q[1] * q[2],
                             .tokens = q[1],
                             .heads = q[2],
                             .kv_heads = v[2],
                             .keys = v[1],
                             .mask_keys = problem->operands[ATTENTION_BIAS].shape[3],
                             .key_size = q[3],
                             .value_size = v[3],
                             .causal = problem->attrs[ATTENTION_CAUSAL],
                             .window = int_min(problem->attrs[ATTENTION_WINDOW], INT64_MAX / 4),
                             .reach = problem->operands[ATTENTION_POSITION_BIAS].shape[2] / 2,
                             .splits = 1};
    a.pitch = round_up(int_min(int_max(a.key_size, a.value_size), TILE_WIDTH), PACKED) + VECTOR;
    for (int i = 0; i < ATTENTION_BACKWARD_OPERANDS; i++)
        a.operands[i] = describe_operand(problem, i);
    for (int i = 0; i < ATTENTION_GRADIENTS; i++) a.results[i] = problem->results[i];
    return a;
}

/* This must agree with the numbering of item_at in attention_tiles.cuh. */
static int64_t count_blocks(const attention_arguments *a, int offsets, int64_t entries) {
    return a->operands[offsets].data ? entries / TILE + a->rows : ceil_div(entries, TILE) * a->rows;
}

static int64_t query_blocks(const attention_arguments *a) {
    return count_blocks(a, ATTENTION_QUERY_OFFSETS, a->tokens * (a->heads / a->kv_heads));
}

static void launch_items(cuda_session *s, library_kernel kernel, const attention_arguments *a,
                         int tiles) {
    int64_t items = a->blocks * a->kv_heads * a->chunks * a->splits;
    if (items == 0) return;
    launch_shape shape = shape_for(items * BLOCK_THREADS, BLOCK_THREADS);
    shape.shared_bytes =
        (uint32_t)(ATTENTION_FIXED_FLOATS + tiles * TILE * a->pitch) * sizeof(float);
    RECORD(s, kernel, shape, *a);
}

static int64_t chunks_of(int64_t size) { return int_max(1, ceil_div(size, TILE_WIDTH)); }

void record_attention(cuda_session *s, const kernel_problem *problem) {
    attention_arguments a = describe(problem);
    if (a.queries == 0 || a.rows == 0) return;
    a.blocks = query_blocks(&a);
    a.chunks = chunks_of(a.value_size);
    int64_t to_fill = BLOCKS_PER_PROCESSOR * gpu.processors / (a.blocks * a.kv_heads * a.chunks),
            tiles = a.operands[ATTENTION_PAGE_TABLE].data ? MAX_SPLITS : ceil_div(a.keys, TILE);
    a.splits = int_min(next_power_of_two(int_min(to_fill / 2 + 1, tiles)), MAX_SPLITS);
    if (a.splits > 1)
        a.partial =
            session_workspace(s, a.queries * a.splits, (size_t)(2 + a.value_size) * sizeof(float));
    launch_items(s, CUDA_attend, &a, FORWARD_TILES);
    if (a.splits > 1)
        RECORD(s, CUDA_merge_splits,
               shape_for(a.queries * round_up(int_max(a.value_size, 1), WARP), BLOCK_THREADS), a);
}

static void clear_gradient(cuda_session *s, const kernel_problem *problem, int which, int operand) {
    const int64_t *shape = problem->operands[operand].shape;
    if (problem->results[which])
        record_fill(s, problem->results[which], 0,
                    shape[0] * shape[1] * shape[2] * shape[3] * (int64_t)sizeof(float));
}

void record_attention_backward(cuda_session *s, const kernel_problem *problem) {
    attention_arguments a = describe(problem);
    clear_gradient(s, problem, ATTENTION_BIAS_GRADIENT, ATTENTION_BIAS);
    /* Some keys may then be visited by no block. */
    if (a.queries == 0 || a.operands[ATTENTION_KEY_LENGTHS].data) {
        clear_gradient(s, problem, ATTENTION_KEYS, ATTENTION_KEYS);
        clear_gradient(s, problem, ATTENTION_VALUES, ATTENTION_VALUES);
    }
    if (a.queries == 0 || a.rows == 0) return;
    a.partial = session_workspace(s, a.queries, sizeof(float));
    a.chunks = chunks_of(int_max(a.key_size, a.value_size));
    RECORD(s, CUDA_find_deltas, shape_for(a.queries * WARP, BLOCK_THREADS), a);
    a.blocks = query_blocks(&a);
    if (a.results[ATTENTION_QUERIES] || a.results[ATTENTION_BIAS_GRADIENT])
        launch_items(s, CUDA_query_gradients, &a, BACKWARD_TILES);
    a.blocks = count_blocks(&a, ATTENTION_KEY_OFFSETS, a.keys);
    if (a.results[ATTENTION_KEYS] || a.results[ATTENTION_VALUES])
        launch_items(s, CUDA_key_gradients, &a, BACKWARD_TILES);
}
