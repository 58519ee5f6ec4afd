/* A session is what a runner holds on the GPU. A call first records its launches, which allocates
 * all that they need, and only then submits them. So running out of memory changes nothing. */
#ifndef PLIANT_RUNTIME_CUDA_SESSION_H
#define PLIANT_RUNTIME_CUDA_SESSION_H

#include "runtime/cuda/module.h"

#include <xxhash.h>

enum { DEVICE_ALIGNMENT = 256, VECTOR_BYTES = 16, CACHED_GRAPHS = 16, MAX_GRID_Y = 65535 };

/* Device memory, and a pinned staging buffer of the same size. */
typedef struct {
    char *host;
    region device;
} mirror;

typedef struct {
    uint32_t blocks, blocks_y, threads, shared_bytes;
} launch_shape;

typedef struct {
    CUfunction function; /* NULL for a product by cuBLASLt */
    launch_shape shape;
    size_t arguments; /* their offset in the session's arguments, or the product's index */
} launch;

/* result = left * right. Each is a batch of row-major matrices, and an operand may be
 * transposed. */
typedef struct {
    int64_t dtype, batches, rows, depth, columns;
    int64_t left_stride, left_batch_stride, left_transposed;
    int64_t right_stride, right_batch_stride, right_transposed;
    int64_t result_stride;
} product_shape;

typedef struct {
    product_shape shape;
    const void *left, *right;
    float *result;
    blas_algorithm algorithm;
} blas_product;

typedef struct {
    XXH128_hash_t launches;
    CUgraphExec graph; /* NULL until the same launches are submitted a second time */
    bool cannot_be_captured;
    uint64_t last_use;
} cached_graph;

#define LIST(type)              \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

#define LIST_RESERVE(list, more) \
    mem_reserve(&(list).items, &(list).capacity, (list).count + (more), sizeof *(list).items)

typedef struct {
    device_session base;
    CUstream stream;
    CUevent caller_ready;
    CUstream caller_stream;
    LIST(bool) device_results;
    pli_status (*allocate_result)(void *context, int index, pli_tensor *result);
    void *allocate_context;

    /* The status word, then the inputs, states and results that the caller has in host memory. */
    mirror ports;
    region scratch[PLI_MAX_NESTING + 1];
    region workspace; /* of one thunk */
    size_t workspace_used;
    LIST(void *) outgrown; /* replaced blocks that recorded launches may still use */
    LIST(char) seen;       /* a host copy of what a loop last read */
    LIST(int) places;      /* the port_place of each of the call's buffers */

    /* The recording. Its first failure is sticky: later attempts to record do nothing. */
    const pli_program *plan;
    pli_status failure;
    LIST(launch) launches;
    LIST(char) arguments;
    LIST(blas_product) products;
    bool was_submitted, has_looped;
    XXH128_hash_t whole_call; /* hash_tables, if the recording is a whole call; else 0 */

    mirror submitted_arguments;
    cached_graph graphs[CACHED_GRAPHS];
    uint64_t submissions;

    struct blas_session *blas; /* NULL until a product needs it */
} cuda_session;

/* ---- session.c ---- */

/* Returns the stack's session, which it creates if there is none. */
pli_status session_of(call_stack *stack, cuda_session **session);

/* Both lose the memory's contents if it must grow. */
pli_status session_reserve(cuda_session *s, region *memory, int64_t bytes);
pli_status session_reserve_mirror(cuda_session *s, mirror *memory, int64_t bytes);

/* Returns device memory that lasts until the thunk ends. After a failure the result must not be
 * used, but is not NULL. */
void *session_workspace(cuda_session *s, int64_t count, size_t item_bytes);

/* Call this only when the stream is idle and no recorded launch is pending. */
void session_free_outgrown(cuda_session *s);

static inline bool session_fail(cuda_session *s, pli_status status) {
    if (s->failure == PLI_OK) s->failure = status;
    return s->failure != PLI_OK;
}

/* ---- launches.c ---- */

static inline int64_t next_power_of_two(int64_t x) {
    return x <= 1 ? 1 : (int64_t)1 << (64 - __builtin_clzll((uint64_t)x - 1));
}

/* Returns enough blocks for `work` threads, or to fill the GPU. Grid sizes are rounded to powers of
 * two, so that one graph serves many calls. */
launch_shape shape_for(int64_t work, int threads);

/* record_launch also sets the `order` that begins the arguments. record_more appends to the last
 * launch's arguments. */
void record_launch(cuda_session *s, CUfunction function, launch_shape shape, const void *arguments,
                   size_t bytes);
void record_more(cuda_session *s, const void *arguments, size_t bytes);
void record_product(cuda_session *s, const blas_product *product);

static inline const cuda_module *module_of(const cuda_session *s) { return s->plan->code; }

#define RECORD(s, kernel, shape, arguments) \
    record_launch(s, module_of(s)->library[kernel], shape, &(arguments), sizeof(arguments))

/* Submits what was recorded since the last submission, or with `again` repeats that submission. */
pli_status submit_launches(cuda_session *s, bool again);

/* Downloads bytes `begin` to `end` of `ports`, waits for the stream, and refuses the call if a
 * check failed. */
pli_status await_launches(cuda_session *s, size_t begin, size_t end, bool writes_state);

/* Forgets the recording, and any failure. */
void discard_launches(cuda_session *s);

/* ---- thunks.c, and a file for each of the larger kernels ---- */

void record_thunk(cuda_session *s, const frame *own, const plan_thunk *thunk);
void record_copy(cuda_session *s, void *to, const void *from, int64_t bytes);
void record_fill(cuda_session *s, void *to, int64_t word, int64_t bytes);

/* The first launches a nest on its own. The second appends its arguments to another launch's. */
void record_nest(cuda_session *s, const frame *own, const plan_nest *nest, int64_t rows,
                 int64_t columns, product_view product);
void record_nest_arguments(cuda_session *s, const frame *own, const plan_nest *nest,
                           const nest_arguments *arguments);

void record_matmul(cuda_session *s, const frame *own, const plan_thunk *thunk);
void record_matmul_into(cuda_session *s, const strided *left, const strided *right, float *result,
                        int64_t stride, bool adds);
void record_attention(cuda_session *s, const kernel_problem *problem);
void record_attention_backward(cuda_session *s, const kernel_problem *problem);
void record_cross_entropy(cuda_session *s, const kernel_problem *problem);

/* ---- blas.c ---- */

pli_status blas_choose_algorithm(cuda_session *s, blas_product *product);
pli_status blas_launch(cuda_session *s, const blas_product *product);
void blas_close(struct blas_session *session);

#endif
