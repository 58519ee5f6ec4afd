/* A convolution and its weights' gradient, as products with the input's patches (implicit GEMM).
 * A task takes one tile of the result. It packs the patches a chunk at a time, into its own cache,
 * and runs matmul's drivers on that. The chunks follow from the sizes alone, and so do the bits. */
#include "kernels/matmul.h"
#include "kernels/patches.h"
#include "kernels/work.h"

#include <string.h>

enum {
    TILE = 256,       /* the most rows or columns of a tile */
    CHUNK = 512,      /* the most terms that one matmul sums */
    SLICE_CHUNKS = 4, /* the fewest chunks that are worth a partial sum of their own */
    FEW_CHANNELS = 8, /* with fewer, patches are quicker to pack along their positions */
    OPERAND_FLOATS = (TILE + 16) * (CHUNK + 16),
    SUMS_FLOATS = TILE * (TILE + 16),
};

int64_t patch_workspace_floats(void) {
    return round_up(matmul_workspace_floats(), PANEL) + 2 * OPERAND_FLOATS + SUMS_FLOATS;
}

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
    patch_matrix patches;
    bool along_positions;
    int64_t groups, positions, depth, outputs; /* the last two are of one group */

    /* Tiles cut the outputs and one other axis: the positions, or a gradient's depth. */
    int64_t length, parts, output_parts, slices;
} patch_job;

typedef struct {
    cpu_context alone;
    int64_t slice, group;
    span part, outputs;
    float *left, *right, *sums;
    matrix product; /* what `sums` holds */
} tile;

static span part_of(int64_t length, int64_t parts, int64_t index) {
    return (span){part_begin(length, PANEL, parts, index),
                  part_begin(length, PANEL, parts, index + 1)};
}

static tile find_tile(const patch_job *job, int64_t task, int thread) {
    tile t = {cpu_of_thread(job->cpu, thread),
              .outputs = part_of(job->outputs, job->output_parts, task % job->output_parts)};
    task /= job->output_parts;
    t.group = task % job->groups;
    task /= job->groups;
    t.part = part_of(job->length, job->parts, task % job->parts);
    t.slice = task / job->parts;
    t.left = t.alone.workspace + round_up(matmul_workspace_floats(), PANEL);
    t.right = t.left + OPERAND_FLOATS;
    t.sums = t.right + OPERAND_FLOATS;
    return t;
}

/* Patches are packed as f32, which the matrix unit rounds back to the same bf16. */
static void add_product(const patch_job *job, tile *t, matrix left, strided right) {
    const strided *operands = job->problem->operands;
    const bool adds = t->product.data, is_bf16 = operands[PATCH_INPUT].dtype == PLI_BF16 &&
                                                 operands[PATCH_FACTOR].dtype == PLI_BF16;
    const int64_t columns = right.shape[1];
    t->product = (matrix){t->sums, PLI_F32, left.rows, columns, spread_stride(columns), 1};
    matmul_into(&t->alone, (matmul_problem){strided_matrix(left), right, .allows_bf16 = is_bf16},
                t->sums, t->product.row_stride, adds);
}

/* ---- The two products ---- */

static void store_by_channels(const patch_job *job, const tile *t, int64_t output) {
    const int64_t windows = job->patches.windows, outputs = job->groups * job->outputs;
    matrix run = t->product;
    for (int64_t at = t->part.begin; at < t->part.end; at += run.columns) {
        run.data = t->sums + (at - t->part.begin);
        run.columns = int_min(t->part.end - at, windows - at % windows);
        job->cpu->isa->copy(job->problem->results[0] + (at / windows * outputs + output) * windows +
                                at % windows,
                            windows, &run);
    }
}

static void multiply_task(void *context, int64_t task, int thread) {
    const patch_job *job = context;
    const bool channels_first = job->problem->attrs[PATCH_CHANNELS_FIRST];
    tile t = find_tile(job, task, thread);
    const int64_t output = t.group * job->outputs + t.outputs.begin,
                  outputs = job->groups * job->outputs, chunks = ceil_div(job->depth, CHUNK);
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        const patch_block b = {t.group, t.part, part_of(job->depth, chunks, chunk)};
        const matrix weights = left_block(&job->problem->operands[PATCH_FACTOR], 0, output,
                                          span_length(t.outputs), b.depth.begin, b.depth.end);
        if (channels_first) {
            add_product(job, &t, weights, pack_patch_panels(&job->patches, b, true, t.right));
        } else {
            const matrix rows = pack_patch_rows(&job->patches, b, job->along_positions, t.left);
            add_product(job, &t, job->along_positions ? transposed(rows) : rows,
                        strided_matrix(transposed(weights)));
        }
    }
    if (channels_first)
        store_by_channels(job, &t, output);
    else
        job->cpu->isa->copy(job->problem->results[0] + t.part.begin * outputs + output, outputs,
                            &t.product);
}

static float *slice_sums(const patch_job *job, int64_t slice) {
    return slice ? job->problem->scratch + (slice - 1) * job->groups * job->outputs * job->depth
                 : job->problem->results[0];
}

/* Whichever operand the patches are, they are copied along memory. */
static void outer_task(void *context, int64_t task, int thread) {
    const patch_job *job = context;
    const patch_matrix cotangents =
        patches_of_rows(job->cpu->isa, &job->problem->operands[PATCH_FACTOR], job->groups);
    const patch_matrix *sources[] = {&cotangents, &job->patches};
    const int left = job->along_positions, right = !left;
    tile t = find_tile(job, task, thread);
    const int64_t chunks = ceil_div(job->positions, CHUNK);
    for (int64_t chunk = part_begin(chunks, 1, job->slices, t.slice);
         chunk < part_begin(chunks, 1, job->slices, t.slice + 1); chunk++) {
        const span positions = part_of(job->positions, chunks, chunk);
        const patch_block blocks[] = {{t.group, positions, t.outputs},
                                      {t.group, positions, t.part}};
        add_product(job, &t, pack_patch_rows(sources[left], blocks[left], true, t.left),
                    pack_patch_panels(sources[right], blocks[right], false, t.right));
    }
    const matrix sums = job->along_positions ? transposed(t.product) : t.product;
    const int64_t output = t.group * job->outputs + t.outputs.begin;
    job->cpu->isa->copy(slice_sums(job, t.slice) + output * job->depth + t.part.begin, job->depth,
                        &sums);
}

static void add_slices_task(void *context, int64_t task, int thread) {
    (void)thread;
    const patch_job *job = context;
    const int64_t begin = task * TASK_WEIGHTS,
                  count = int_min(TASK_WEIGHTS, job->groups * job->outputs * job->depth - begin);
    for (int64_t slice = 1; slice < job->slices; slice++)
        job->cpu->isa->add(slice_sums(job, 0) + begin, slice_sums(job, slice) + begin, count);
}

/* ---- The kernels ---- */

static patch_job job_for(const cpu_context *cpu, const kernel_problem *problem, int output_axis) {
    const strided *x = &problem->operands[PATCH_INPUT];
    patch_job job = {cpu, problem, patches_of_windows(cpu ? cpu->isa : NULL, x, problem->attrs),
                     .groups = problem->attrs[PATCH_GROUPS], .slices = 1};
    job.along_positions =
        problem->attrs[PATCH_CHANNELS_FIRST] || job.patches.channels < FEW_CHANNELS;
    job.positions = x->shape[0] * job.patches.windows;
    job.depth = job.patches.taps * job.patches.channels;
    job.outputs = problem->operands[PATCH_FACTOR].shape[output_axis] / job.groups;
    return job;
}

static double flops_of(const patch_job *job) {
    return 2 * (double)job->positions * (double)job->depth * (double)(job->groups * job->outputs);
}

/* Cuts an axis into more parts, so that with `others` tasks for each the threads get equal shares.
 */
static int64_t evened(int64_t length, int64_t parts, int64_t others, int64_t threads) {
    return int_min(ceil_div(round_up(parts * others, threads), others), ceil_div(length, PANEL));
}

/* The outputs are cut further only as a last resort, since each part packs the patches again. */
static void run_tiles(patch_job *job, int64_t length, int64_t terms, pool_task *task) {
    const int64_t sums = length * job->groups * job->outputs, others = job->slices * job->groups;
    if (sums == 0) return;
    if (terms == 0) {
        memset(job->problem->results[0], 0, (size_t)sums * sizeof(float));
        return;
    }
    const double worthwhile = 1 + flops_of(job) / (4.0 * STREAM_ROWS * TASK_WEIGHTS);
    const int64_t available = pool_threads(job->cpu->pool),
                  threads = worthwhile < (double)available ? (int64_t)worthwhile : available;
    job->length = length;
    job->output_parts = ceil_div(job->outputs, TILE);
    job->parts = evened(length, ceil_div(length, TILE), others * job->output_parts, threads);
    if (others * job->parts * job->output_parts < threads)
        job->output_parts = evened(job->outputs, job->output_parts, others * job->parts, threads);
    pool_run(threads > 1 ? job->cpu->pool : NULL, others * job->parts * job->output_parts, task,
             job);
}

static void patch_matmul_run(const cpu_context *cpu, const kernel_problem *problem) {
    patch_job job = job_for(cpu, problem, 0);
    run_tiles(&job, job.positions, job.depth, multiply_task);
}

/* A small gradient has too few tiles for the threads, so slices of the positions are summed apart.
 */
static void patch_outer_run(const cpu_context *cpu, const kernel_problem *problem) {
    patch_job job = job_for(cpu, problem, 2);
    const int64_t count = job.groups * job.outputs * job.depth;
    job.slices = int_min(int_min(1 + PATCH_PARTIAL_FLOATS / int_max(count, 1), PATCH_MAX_SLICES),
                         int_max(job.positions / (SLICE_CHUNKS * CHUNK), 1));
    run_tiles(&job, job.depth, job.positions, outer_task);
    if (job.slices > 1) pool_run(cpu->pool, ceil_div(count, TASK_WEIGHTS), add_slices_task, &job);
}

static void describe(kernel_work *work, const kernel_problem *problem, bool is_outer) {
    const patch_job job = job_for(NULL, problem, is_outer ? 2 : 0);
    const int64_t outputs = job.groups * job.outputs;
    const pli_dtype dtype = problem->operands[PATCH_INPUT].dtype;
    work->kind = is_outer ? "convolution backward" : "convolution";
    work->flops = flops_of(&job);
    work->bytes += (double)outputs * (double)(is_outer ? job.depth : job.positions) * sizeof(float);
    write_form(work, job.positions, job.depth, outputs, pli_dtype_name(dtype));
}

static void patch_matmul_describe(kernel_work *work, const kernel_problem *problem) {
    describe(work, problem, false);
}

static void patch_outer_describe(kernel_work *work, const kernel_problem *problem) {
    describe(work, problem, true);
}

const cpu_kernel patch_matmul_on_cpu = {patch_matmul_run, patch_matmul_describe};
const cpu_kernel patch_outer_on_cpu = {patch_outer_run, patch_outer_describe};
