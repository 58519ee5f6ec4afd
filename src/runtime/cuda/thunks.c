/* Turns thunks into launches: chooses the grids of generated nests, and records the small
 * kernels. */
#include "runtime/cpu.h"
#include "runtime/cuda/session.h"

enum {
    BYTES_PER_THREAD = 16,
    CHECKS_PER_THREAD = 16,
    TERMS_PER_THREAD = 4,
    TERMS_IN_A_SLICE = 16, /* the minimum for each thread */
    UPDATES_PER_WARP = 2,
    WARPS_PER_PROCESSOR = 64,
};

/* ---- Nests ---- */

void record_nest_arguments(cuda_session *s, const frame *own, const plan_nest *nest,
                           const nest_arguments *arguments) {
    if (arguments) record_more(s, arguments, sizeof *arguments);
    for (int i = 0; i < nest->buffer_count; i++)
        record_more(s, &own->addresses[nest->buffers[i]], sizeof(void *));
    for (int i = 0; i < nest->size_count; i++)
        record_more(s, &own->slots[nest->sizes[i]], sizeof(int64_t));
}

static void launch_nest(cuda_session *s, const frame *own, const plan_nest *nest,
                        launch_shape shape, const nest_arguments *a) {
    record_launch(s, module_of(s)->nests[nest->kernel - 1], shape, a, sizeof *a);
    record_nest_arguments(s, own, nest, NULL);
}

/* A team is as large as an item's work allows, but no larger than it takes to fill the GPU. */
static launch_shape form_teams(nest_arguments *a, int64_t length, bool down_columns) {
    int64_t to_fill = (int64_t)gpu.processors * WARPS_PER_PROCESSOR * WARP / a->items,
            max_team = down_columns ? BLOCK_THREADS / int_min(WARP, next_power_of_two(a->items))
                       : a->items < gpu.processors ? MAX_BLOCK_THREADS
                                                   : BLOCK_THREADS;
    int64_t team =
        int_min(ceil_div(length, TERMS_PER_THREAD), int_max(to_fill, down_columns ? 1 : WARP));
    a->team = (int32_t)int_min(next_power_of_two(team), max_team);
    int threads = (int)int_max(a->team, BLOCK_THREADS);
    a->member_stride = down_columns ? threads / a->team : 1;
    launch_shape shape = shape_for(a->items * a->team, threads);
    shape.shared_bytes =
        a->team * a->member_stride > WARP ? (uint32_t)threads * sizeof(int64_t) : 0;
    return shape;
}

static void record_reduction(cuda_session *s, const frame *own, const plan_nest *nest,
                             nest_arguments *a) {
    int64_t reduced = own->slots[nest->grid.reduced];
    launch_shape shape =
        form_teams(a, int_max(reduced, nest->grid.division == BY_ROWS ? a->columns : 0),
                   nest->grid.down_columns);
    int64_t slices =
        int_min(2 * gpu.processors / shape.blocks, reduced / a->team / TERMS_IN_A_SLICE);
    if (nest->grid.reductions == 1 && slices > 1) {
        launch_shape sliced = shape;
        sliced.blocks_y = (uint32_t)(a->slices = (int32_t)next_power_of_two(slices));
        a->partials = session_workspace(s, a->items * a->slices, sizeof(int64_t));
        launch_nest(s, own, nest, sliced, a);
        a->merges = true;
    }
    launch_nest(s, own, nest, shape, a);
}

static launch_shape divide_destinations(const frame *own, const plan_nest *nest, int64_t rows,
                                        nest_arguments *a) {
    int64_t group = own->slots[nest->row_group];
    bool by_rows = nest->grid.division == BY_DESTINATION_ROWS;
    a->updates = by_rows || nest->splits_columns ? group : group * a->columns;
    a->items = by_rows ? rows / group * ceil_div(a->columns, WARP) : rows * a->columns / a->updates;
    int64_t warps = (int64_t)gpu.processors * WARPS_PER_PROCESSOR;
    a->team = (int32_t)next_power_of_two(int_min(a->updates / UPDATES_PER_WARP, warps / a->items));
    return shape_for(a->items * a->team * WARP, BLOCK_THREADS);
}

void record_nest(cuda_session *s, const frame *own, const plan_nest *nest, int64_t rows,
                 int64_t columns, product_view product) {
    if (rows == 0 || columns == 0) return;
    nest_arguments a = {.items = rows,
                        .columns = columns,
                        .team = 1,
                        .member_stride = 1,
                        .slices = 1,
                        .product = product};
    launch_shape shape;
    switch (nest->grid.division) {
    case BY_DESTINATIONS:
    case BY_DESTINATION_ROWS: shape = divide_destinations(own, nest, rows, &a); break;
    case BY_RUNNING_SUMS:
        a.team = WARP;
        shape = shape_for(rows * WARP, BLOCK_THREADS);
        break;
    default:
        if (nest->grid.division != BY_ROWS)
            a.items *= nest->grid.division == BY_VECTORS ? columns / VECTOR : columns;
        if (nest->grid.reductions) {
            record_reduction(s, own, nest, &a);
            return;
        }
        shape = shape_for(a.items, BLOCK_THREADS);
    }
    launch_nest(s, own, nest, shape, &a);
}

/* ---- Copies and checks ---- */

static void record_bytes(cuda_session *s, copy_arguments a) {
    if (a.bytes)
        RECORD(s, CUDA_copy_bytes, shape_for(ceil_div(a.bytes, BYTES_PER_THREAD), BLOCK_THREADS),
               a);
}

void record_copy(cuda_session *s, void *to, const void *from, int64_t bytes) {
    record_bytes(s, (copy_arguments){.to = to, .from = from, .bytes = bytes});
}

void record_fill(cuda_session *s, void *to, int64_t word, int64_t bytes) {
    record_bytes(s, (copy_arguments){.to = to, .word = word, .bytes = bytes});
}

/* The text for a refusal is stored after the kernel's own arguments. */
static void record_check(cuda_session *s, const frame *own, const plan_thunk *thunk) {
    strided values = {0};
    cpu_resolve(own, thunk->views, &values);
    if (!values.data || values.shape[0] == 0) return;
    check_arguments a = {.values = values.data,
                         .dtype = values.dtype,
                         .count = values.shape[0],
                         .min = own->slots[thunk->check.min],
                         .limit = own->slots[thunk->check.limit]};
    RECORD(s, CUDA_check_range, shape_for(ceil_div(a.count, CHECKS_PER_THREAD), BLOCK_THREADS), a);
    record_more(s, &thunk->check.what, sizeof thunk->check.what);
}

/* ---- Sorting: passes alternate between two buffers, so that the last writes the result ---- */

static void record_sort(cuda_session *s, const kernel_problem *problem) {
    const strided *x = problem->operands;
    sort_arguments a = {.values = x->data,
                        .dtype = x->dtype,
                        .row_stride = x->strides[0],
                        .stride = x->strides[1],
                        .descending = problem->attrs[SORT_DESCENDING],
                        .count = x->shape[0] * x->shape[1],
                        .length = x->shape[1]};
    if (a.count == 0) return;
    uint64_t *scratch = (uint64_t *)(void *)problem->scratch,
             *keys[] = {scratch, scratch + a.count};
    int64_t *indices[] = {(int64_t *)(void *)problem->results[0], (int64_t *)scratch + 2 * a.count};
    for (int left = __builtin_ctzll((uint64_t)next_power_of_two(a.length)); left >= 0; left--) {
        a.keys = a.new_keys;
        a.indices = a.new_indices;
        a.new_keys = keys[left % 2];
        a.new_indices = indices[left % 2];
        RECORD(s, a.run ? CUDA_merge_runs : CUDA_make_keys, shape_for(a.count, BLOCK_THREADS), a);
        a.run = a.run ? 2 * a.run : 1;
    }
}

/* The compiler replaces any other op by its definition. */
static void (*const kernels[KERNEL_COUNT])(cuda_session *, const kernel_problem *) = {
    [KERNEL_attention] = record_attention,
    [KERNEL_attention_backward] = record_attention_backward,
    [KERNEL_cross_entropy] = record_cross_entropy,
    [KERNEL_argsort] = record_sort};

/* Many blocks would add to each entry of a position bias's gradient, in no fixed order. */
bool cuda_has_kernel(kernel_id id, uint32_t operands, int result) {
    const uint32_t scales = 1U << ATTENTION_KEY_SCALES | 1U << ATTENTION_VALUE_SCALES;
    return kernels[id] && !(id == KERNEL_attention && (operands & scales)) &&
           !(id == KERNEL_attention_backward && result == ATTENTION_POSITION_GRADIENT);
}

static void record_kernel(cuda_session *s, const frame *own, const plan_thunk *thunk) {
    kernel_problem problem = {0};
    cpu_resolve_kernel(own, thunk, &problem);
    kernels[thunk->kernel.id](s, &problem);
}

void record_thunk(cuda_session *s, const frame *own, const plan_thunk *thunk) {
    s->workspace_used = 0;
    switch (thunk->kind) {
    case THUNK_NEST:
        record_nest(s, own, &thunk->nest, own->slots[thunk->nest.rows],
                    own->slots[thunk->nest.columns], (product_view){0});
        break;
    case THUNK_MATMUL: record_matmul(s, own, thunk); break;
    case THUNK_KERNEL: record_kernel(s, own, thunk); break;
    case THUNK_COPY:
        record_copy(s, own->addresses[thunk->copy.to], own->addresses[thunk->copy.from],
                    own->slots[thunk->copy.bytes]);
        break;
    case THUNK_CHECK: record_check(s, own, thunk); break;
    default: session_fail(s, FAIL(PLI_ERROR_UNSUPPORTED, "the CUDA device cannot run this step"));
    }
}
