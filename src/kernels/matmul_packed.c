/* The matmul driver for a left operand that is converted and packed: to int8 for quantised weights,
 * or to bf16 for the matrix unit. An mc by kc block of it is packed once, for all threads and all
 * right operands. Each task then takes some panels of each right operand, and unpacks one chunk of
 * a panel's depth at a time into its L1 cache. With many rows, each thread instead packs and
 * multiplies blocks of its own.
 *
 * kc is normally the whole depth. If too few rows would then fit, the depth is split into several
 * passes, and partial sums are kept between them. */
#include "base/memory.h"
#include "kernels/integer_isa.h"
#include "kernels/matmul.h"
#include "kernels/matrix_unit.h"

#include <string.h>

enum {
    MC = 528,                 /* a multiple of every tile's height, as are the next two */
    MIN_MC = 96,              /* the depth is split if fewer rows than this would fit */
    SPLIT_MC = 240,           /* mc when the depth is split */
    OWN_MC = 256,             /* the most rows in a block that one thread takes alone */
    MIN_OWN_MC = 192,         /* with fewer rows for each thread, they share every block */
    NC = 4 * PANEL,           /* columns that go to the epilogue together */
    FEW_ROWS_NC = 48 * PANEL, /* NC for a memory-bound product, which needs long streams */
    SPLIT_NC = 1024,          /* NC when the depth is split */
    ROW_PADDING = 16,         /* spreads rows of sums over cache sets */
    STREAMED_ROWS = 3,        /* with more rows, it pays to unpack quantised weights */
    IN_PLACE_ROWS = 128,      /* and with more than these, to pack bf16 ones */
    STAGED_DEPTH = 512,
    PACK_TASK_ELEMENTS = 16 << 10,

    /* The parts of a workspace, in bytes. Threads that work together take the first two from the
     * shared workspace. */
    LEFT_BYTES = 1280 << 10,
    PARTIAL_BYTES = SPLIT_MC * (SPLIT_NC + ROW_PADDING) * (int)sizeof(float),
    BLOCK_BYTES = MC * (NC + ROW_PADDING) * (int)sizeof(float),
    RIGHT_BYTES = 32 << 10,
    UNPACKED_BYTES = 22 << 10, /* the part of RIGHT_BYTES that leaves room in L1 for the left */
};

typedef enum {
    ENGINE_NONE,
    ENGINE_UNIT,
    ENGINE_FLOAT_STREAM,
    ENGINE_INTEGER_STREAM,
    ENGINE_INTEGER
} engine;

typedef struct {
    const cpu_context *cpu;
    const integer_isa *integers;
    const matmul_problem *problems;
    int count;
    matmul_sizes size; /* `columns` is that of the widest problem */
    engine engine;
    int64_t tile_rows, left_bytes; /* left_bytes is the size of one block of one packed row */
    int64_t mc, chunk_depth, kc, row_blocks;

    /* Either the whole pool runs the job in the shared workspace, or one thread in its own. */
    int threads, area;

    /* The current pass. */
    int64_t batch, row, rows, from, to, column, columns;
    int64_t row_parts, column_parts;
} packed_job;

int64_t packed_matmul_workspace_floats(void) {
    return (LEFT_BYTES + PARTIAL_BYTES + BLOCK_BYTES + RIGHT_BYTES) / sizeof(float);
}

static char *workspace_at(const packed_job *job, int area, int64_t offset) {
    return (char *)workspace_of(job->cpu, area) + offset;
}

/* ---- Engines ---- */

/* A few rows get a streaming kernel, which gives the same bits as the kernel for many rows. */
static engine engine_for(const isa *set, const matmul_problem *problem) {
    const strided *right = &problem->right;
    const matmul_sizes size = sizes_of(problem);
    const bool quantizes = right->format & FORMAT_INT8_ACTIVATIONS;
    if (size.depth == 0) return ENGINE_NONE;
    if (right->format && !right->panels_cross_rows) {
        if (size.rows <= STREAMED_ROWS &&
            size.rows * round_up(size.depth, BLOCK_SIDE) <= LEFT_BYTES / (int64_t)sizeof(float))
            return quantizes ? ENGINE_INTEGER_STREAM : ENGINE_FLOAT_STREAM;
        return quantizes ? ENGINE_INTEGER : ENGINE_NONE;
    }
    const bool is_bf16 = problem->left.dtype == PLI_BF16 && right->dtype == PLI_BF16;
    if (problem->left.dtype == PLI_F16) return ENGINE_NONE; /* bf16 would lose three of its bits */
    /* A transposed weight's scales change along the depth, so integer sums cannot be used. */
    return set->unit && (quantizes || is_bf16 || problem->allows_bf16) ? ENGINE_UNIT : ENGINE_NONE;
}

static bool is_integer(engine e) { return e == ENGINE_INTEGER || e == ENGINE_INTEGER_STREAM; }
static bool is_stream(engine e) { return e == ENGINE_FLOAT_STREAM || e == ENGINE_INTEGER_STREAM; }

/* The low bits hold the engine, and the others the format of the quantised activations. */
int packed_left_form(const isa *set, const matmul_problem *problem) {
    const engine e = engine_for(set, problem);
    if (!is_integer(e)) return e;
    return (int)e | integer_isa_of(set)->layout(problem->right.format, is_stream(e)).left_key << 4;
}

static void describe_engine(packed_job *job) {
    job->engine = engine_for(job->cpu->isa, job->problems);
    job->tile_rows = 1;
    job->left_bytes = BLOCK_SIDE * sizeof(float);
    job->chunk_depth = BLOCK_SIDE;
    if (job->engine == ENGINE_UNIT) {
        job->tile_rows = UNIT_ROWS;
        job->left_bytes = UNIT_DEPTH * sizeof(uint16_t);
        job->chunk_depth = RIGHT_BYTES / (PANEL * sizeof(uint16_t));
    } else if (is_integer(job->engine)) {
        integer_layout layout =
            job->integers->layout(job->problems->right.format, is_stream(job->engine));
        if (!is_stream(job->engine)) job->tile_rows = job->integers->tile_rows;
        job->left_bytes = layout.left_bytes;
        job->chunk_depth = UNPACKED_BYTES / layout.right_bytes * BLOCK_SIDE;
    }
}

/* Whether the products run on AMX, which is several times as fast as any vector instructions. */
static bool uses_tile_registers(const packed_job *job) {
    return job->engine == ENGINE_UNIT ? !job->cpu->isa->unit->multiply_in_place
                                      : job->integers->begin != NULL;
}

/* ---- The left operand: [tiles, blocks, tile_rows] ---- */

static int64_t tile_bytes(const packed_job *job) {
    return ceil_div(job->to - job->from, BLOCK_SIDE) * job->tile_rows * job->left_bytes;
}

static char *left_at(const packed_job *job, int64_t row, int64_t k) {
    return workspace_at(job, job->area,
                        row / job->tile_rows * tile_bytes(job) +
                            (k - job->from) / BLOCK_SIDE * job->tile_rows * job->left_bytes);
}

static void pack_blocks(const packed_job *job, char *to, const float *row, int64_t blocks) {
    if (job->engine == ENGINE_FLOAT_STREAM)
        memcpy(to, row, (size_t)(blocks * job->left_bytes));
    else
        job->integers->quantize(to, job->tile_rows * job->left_bytes, row, blocks,
                                job->problems->right.format, is_stream(job->engine));
}

/* Whole blocks of f32 are read in place, and the rest through a zero-padded copy. */
static void pack_row(const packed_job *job, char *to, matrix row) {
    const int64_t whole =
        row.dtype == PLI_F32 && row.column_stride == 1 ? row.columns / BLOCK_SIDE : 0;
    pack_blocks(job, to, row.data, whole);
    for (int64_t k = whole * BLOCK_SIDE; k < row.columns; k += STAGED_DEPTH) {
        _Alignas(CACHE_LINE) float staged[STAGED_DEPTH];
        matrix part = row;
        part.data = element_at(row.data, row.dtype, k * row.column_stride);
        part.columns = int_min(STAGED_DEPTH, row.columns - k);
        job->cpu->isa->copy(staged, 0, &part);
        for (int64_t i = part.columns; i % BLOCK_SIDE; i++) staged[i] = 0;
        pack_blocks(job, to + k / BLOCK_SIDE * job->tile_rows * job->left_bytes, staged,
                    ceil_div(part.columns, BLOCK_SIDE));
    }
}

static matrix left_rows(const packed_job *job, int64_t row, int64_t rows) {
    const strided *left = &job->problems->left;
    return left_block(left, batch_offset(left, job->batch), job->row + row, rows, job->from,
                      job->to);
}

static void pack_task(void *context, int64_t task, int thread) {
    (void)thread;
    const packed_job *job = context;
    const int64_t begin = part_begin(job->rows, job->tile_rows, job->row_parts, task),
                  end = part_begin(job->rows, job->tile_rows, job->row_parts, task + 1);
    if (job->engine == ENGINE_UNIT) {
        const matrix rows = left_rows(job, begin, end - begin);
        job->cpu->isa->unit->pack_left((uint16_t *)(void *)left_at(job, begin, job->from), &rows);
        return;
    }
    if (end % job->tile_rows) memset(left_at(job, end, job->from), 0, (size_t)tile_bytes(job));
    for (int64_t row = begin; row < end; row++)
        pack_row(job, left_at(job, row, job->from) + row % job->tile_rows * job->left_bytes,
                 left_rows(job, row, 1));
}

/* ---- A panel ---- */

typedef struct {
    const strided *right;
    int64_t row, rows, column; /* `row` counts from the start of the pass */
    float *sums;
    int64_t stride;
    char *buffer;
} panel_task;

/* Prefetches the bytes that follow: this panel's next chunk, or the next panel's first. */
static void integer_chunk(const packed_job *job, const panel_task *t, int64_t k, int64_t end) {
    const weight_format format = t->right->format;
    const char *panel = quantized_panel(t->right, t->column);
    const int64_t blocks = ceil_div(end - k, BLOCK_SIDE);
    job->integers->unpack(t->buffer, panel, format, k / BLOCK_SIDE, blocks);
    job->integers->multiply(&(integer_product){
        format, t->rows, blocks, left_at(job, t->row, k), tile_bytes(job), t->buffer, t->sums,
        t->stride, k > 0, panel + panel_bytes(format, end), panel_bytes(format, job->chunk_depth)});
}

/* Whether it is the transpose of a row-major matrix, as a linear layer's weight is until packed. */
static bool has_contiguous_columns(const strided *right) {
    const int64_t *strides = right->strides + right->rank - 2;
    return is_strided(right) && strides[0] == 1 && right->panel_stride == PANEL * strides[1];
}

/* Returns the share of the next panel to prefetch beside the piece at depth `k`, or NULL if that
 * panel is not one run of memory. */
static const char *next_run(const strided *right, const matrix *piece, int64_t k) {
    if (has_dense_panels(right)) return element_at(piece->data, piece->dtype, piece->rows * PANEL);
    if (!has_contiguous_columns(right) || piece->column_stride != right->shape[right->rank - 2])
        return NULL;
    return element_at(piece->data, piece->dtype, right->panel_stride + k * (PANEL - 1));
}

/* Whether the unit reads a piece of bf16 panel faster as it is than after packing it. */
static bool unit_reads_in_place(const matrix_unit *unit, const panel_task *t, const matrix *piece) {
    return unit->multiply_in_place && t->rows <= IN_PLACE_ROWS && has_dense_panels(t->right) &&
           piece->dtype == PLI_BF16 && piece->columns == PANEL && piece->rows % UNIT_DEPTH == 0;
}

static void unit_chunk(const packed_job *job, const panel_task *t, int64_t k, int64_t end) {
    const isa *set = job->cpu->isa;
    uint16_t *packed = (uint16_t *)(void *)t->buffer;
    _Alignas(CACHE_LINE) float square[PANEL * PANEL];
    prefetch_list next = {.count = 0};
    unit_product product = {t->rows,
                            round_up(end - k, UNIT_DEPTH),
                            (const uint16_t *)(void *)left_at(job, t->row, k),
                            tile_bytes(job) / (int64_t)sizeof(uint16_t),
                            packed,
                            t->sums,
                            t->stride,
                            k > 0,
                            &next};
    for (int64_t at = k, offset = batch_offset(t->right, job->batch); at < end;) {
        const matrix piece = right_piece(set, t->right, offset, at, end, t->column, square);
        const int64_t bytes = piece.rows * PANEL * element_bytes(piece.dtype);
        const char *run = next_run(t->right, &piece, at);
        if (run) next = (prefetch_list){{run}, 1, .bytes = bytes};
        if (unit_reads_in_place(set->unit, t, &piece)) { /* and so the piece is the whole chunk */
            product.right = piece.data;
            set->unit->multiply_in_place(&product, PANEL);
            return;
        }
        /* With few rows, most of the time goes to packing. */
        set->unit->pack_right(packed + (at - k) * PANEL, &piece,
                              next.count && t->rows <= UNIT_ROWS ? &next : NULL);
        at += piece.rows;
    }
    if (!next.count || t->rows <= UNIT_ROWS) product.prefetch = NULL;
    set->unit->multiply(&product);
}

/* With at most UNIT_ROWS rows, the matrix unit can take bf16 panels as they stream from memory. */
static bool unit_can_stream(const packed_job *job, const panel_task *t) {
    return job->rows <= UNIT_ROWS && job->kc == job->size.depth && t->right->dtype == PLI_BF16 &&
           (has_dense_panels(t->right) || has_contiguous_columns(t->right));
}

/* ---- Tasks ---- */

static void multiply_columns(const packed_job *job, panel_task t, int64_t end_column) {
    if (is_stream(job->engine)) {
        (is_integer(job->engine) ? job->integers->stream : job->integers->floats->stream)(
            &(quantized_stream){t.right->format, t.rows, job->size.depth,
                                ceil_div(end_column - t.column, PANEL), left_at(job, t.row, 0),
                                quantized_panel(t.right, t.column), t.sums, t.stride,
                                prefers_one_stream(job->cpu->isa)});
        return;
    }
    if (job->engine == ENGINE_UNIT && unit_can_stream(job, &t)) {
        const int64_t panels = (end_column - t.column) / PANEL;
        const matrix first = right_piece(job->cpu->isa, t.right, batch_offset(t.right, job->batch),
                                         0, job->size.depth, t.column, NULL);
        const matrix_unit *unit = job->cpu->isa->unit;
        (has_dense_panels(t.right) ? unit->stream : unit->stream_columns)(&(unit_stream){
            t.rows, job->size.depth, panels, (const uint16_t *)(void *)left_at(job, t.row, 0),
            first.data, t.right->panel_stride, t.sums, t.stride});
        t.column += panels * PANEL;
        t.sums += panels * PANEL;
    }
    for (; t.column < end_column; t.column += PANEL, t.sums += PANEL)
        for (int64_t k = job->from; k < job->to; k += job->chunk_depth)
            (job->engine == ENGINE_UNIT ? unit_chunk : integer_chunk)(
                job, &t, k, int_min(k + job->chunk_depth, job->to));
}

/* Problems of equal width are split alike, so an epilogue may read an earlier one's result. */
static void multiply_part(const packed_job *job, const matmul_problem *problem, int64_t task,
                          int thread) {
    const int64_t columns = int_min(job->columns, sizes_of(problem).columns - job->column),
                  row_part = task % job->row_parts, column_part = task / job->row_parts,
                  end =
                      job->column + part_begin(columns, PANEL, job->column_parts, column_part + 1),
                  width = job->rows <= UNIT_ROWS ? FEW_ROWS_NC : NC;
    panel_task t = {&problem->right,
                    part_begin(job->rows, job->tile_rows, job->row_parts, row_part),
                    .column =
                        job->column + part_begin(columns, PANEL, job->column_parts, column_part),
                    .sums = (float *)(void *)workspace_at(job, thread, LEFT_BYTES + PARTIAL_BYTES),
                    .stride = width + ROW_PADDING,
                    .buffer = workspace_at(job, thread, LEFT_BYTES + PARTIAL_BYTES + BLOCK_BYTES)};
    t.rows = part_begin(job->rows, job->tile_rows, job->row_parts, row_part + 1) - t.row;
    const int64_t row = job->batch * job->size.rows + job->row + t.row;
    for (; t.column < end; t.column += width) {
        const int64_t stop = int_min(t.column + width, end);
        if (job->kc < job->size.depth) {
            t.stride = SPLIT_NC + ROW_PADDING;
            t.sums = (float *)(void *)workspace_at(job, job->area, LEFT_BYTES) + t.row * t.stride +
                     (t.column - job->column);
        }
        const bool uses_integers = job->engine == ENGINE_INTEGER && job->integers->begin;
        if (job->engine == ENGINE_UNIT) job->cpu->isa->unit->begin();
        if (uses_integers) job->integers->begin(problem->right.format);
        multiply_columns(job, t, stop);
        if (job->engine == ENGINE_UNIT) job->cpu->isa->unit->end();
        if (uses_integers) job->integers->end();
        if (job->to == job->size.depth)
            problem->epilogue(problem->context, row, row + t.rows, t.column, stop, t.sums,
                              t.stride);
    }
}

static void multiply_task(void *context, int64_t task, int thread) {
    const packed_job *job = context;
    for (int i = 0; i < job->count; i++) multiply_part(job, &job->problems[i], task, thread);
}

static void run_tasks(packed_job *job, int64_t count, pool_task *task) {
    if (job->area == pool_threads(job->cpu->pool))
        pool_run(job->cpu->pool, count, task, job);
    else
        for (int64_t i = 0; i < count; i++) task(job, i, job->area);
}

/* Memory bounds a product of few rows, so each thread gets one long run of it. With more rows,
 * smaller tasks let a thread that is ahead help the others. */
static int64_t wanted_tasks(const packed_job *job) {
    if (job->threads == 1 || job->rows <= (uses_tile_registers(job) ? UNIT_ROWS : STREAM_ROWS))
        return job->threads;
    return int_max(job->threads * (int64_t)TASKS_PER_THREAD,
                   job->rows > UNIT_ROWS ? job->columns / NC : 0);
}

/* Columns are split before rows, since threads that share columns must each unpack them. */
static void choose_parts(packed_job *job) {
    const int64_t panels = ceil_div(job->columns, PANEL),
                  row_groups = ceil_div(job->rows, STREAM_ROWS);
    const double work = (double)row_groups * (double)(job->to - job->from) * (double)job->columns;
    int64_t tasks = wanted_tasks(job);
    if (work < (double)(tasks * TASK_WEIGHTS)) tasks = int_max(1, (int64_t)(work / TASK_WEIGHTS));
    if (tasks > job->threads) tasks -= tasks % job->threads;
    job->row_parts =
        int_max(1, int_min(ceil_div(tasks, panels), ceil_div(job->rows, job->tile_rows)));
    job->column_parts = int_min(ceil_div(tasks, job->row_parts), panels);
}

static void run_pass(packed_job *job) {
    job->row_parts = int_min(
        int_min(job->threads * (int64_t)TASKS_PER_THREAD, ceil_div(job->rows, job->tile_rows)),
        ceil_div(job->rows * (job->to - job->from), PACK_TASK_ELEMENTS));
    run_tasks(job, job->row_parts, pack_task);
    choose_parts(job);
    run_tasks(job, job->row_parts * job->column_parts, multiply_task);
}

/* Row blocks are numbered across batches. */
static void select_row_block(packed_job *job, int64_t index) {
    const int64_t block = index % job->row_blocks, rows = job->size.rows;
    job->batch = index / job->row_blocks;
    job->row = part_begin(rows, job->tile_rows, job->row_blocks, block);
    job->rows = part_begin(rows, job->tile_rows, job->row_blocks, block + 1) - job->row;
}

static void run_row_block(packed_job *job) {
    const matmul_sizes size = job->size;
    const int64_t width = job->kc < size.depth ? SPLIT_NC : size.columns;
    for (job->column = 0; job->column < size.columns; job->column += width) {
        job->columns = int_min(width, size.columns - job->column);
        for (job->from = 0; job->from < size.depth; job->from = job->to) {
            job->to = int_min(job->from + job->kc, size.depth);
            run_pass(job);
        }
    }
}

/* ---- Row blocks that each thread packs for itself ---- */

typedef struct {
    packed_job job;
    int64_t parts;                    /* of the columns */
    int64_t packed[POOL_MAX_THREADS]; /* the block in each thread's workspace, or -1 */
} own_blocks;

static void own_block_task(void *context, int64_t task, int thread) {
    own_blocks *own = context;
    packed_job job = own->job;
    const int64_t block = task / own->parts;
    job.threads = 1;
    job.area = thread;
    select_row_block(&job, block);
    if (own->parts == 1) {
        run_row_block(&job);
        return;
    }
    job.columns = job.size.columns;
    job.to = job.size.depth;
    job.row_parts = 1;
    job.column_parts = own->parts;
    if (own->packed[thread] != block) pack_task(&job, 0, thread);
    own->packed[thread] = block;
    multiply_task(&job, task % own->parts, thread);
}

/* A block's columns are several tasks, so that a thread that is ahead can help one that is not. */
static void run_own_blocks(const packed_job *job) {
    own_blocks own;
    own.job = *job;
    own.parts = job->kc < job->size.depth || job->size.rows < MIN_OWN_MC
                    ? 1
                    : ceil_div(job->size.columns, NC);
    memset(own.packed, -1, (size_t)job->threads * sizeof *own.packed);
    pool_run(job->cpu->pool, job->size.batches * job->row_blocks * own.parts, own_block_task, &own);
}

static void choose_blocks(packed_job *job) {
    const int64_t blocks = ceil_div(job->size.depth, BLOCK_SIDE),
                  fitting =
                      LEFT_BYTES / (blocks * job->left_bytes) / job->tile_rows * job->tile_rows;
    job->mc = int_min(MC, fitting);
    job->kc = job->size.depth;
    if (fitting < int_min(MIN_MC, job->size.rows)) {
        job->mc = SPLIT_MC;
        job->kc = LEFT_BYTES / (SPLIT_MC * job->left_bytes) * BLOCK_SIDE;
    }
    /* The chunks of a pass are made equally deep. */
    const int64_t pass_blocks = ceil_div(job->kc, BLOCK_SIDE);
    job->chunk_depth =
        ceil_div(pass_blocks, ceil_div(pass_blocks, job->chunk_depth / BLOCK_SIDE)) * BLOCK_SIDE;
}

/* Whether each thread should take whole blocks of rows. What it packs then stays in its own cache,
 * and it waits for no other. It must unpack every panel itself, though, and AMX multiplies too fast
 * to repay that. */
static bool should_split_rows(const packed_job *job) {
    return !uses_tile_registers(job) && job->threads > 1 &&
           job->size.rows >= job->threads * (int64_t)MIN_OWN_MC;
}

void packed_matmul_run(const cpu_context *cpu, const matmul_problem *problems, int count) {
    const int threads = pool_threads(cpu->pool);
    packed_job job = {cpu,
                      integer_isa_of(cpu->isa),
                      problems,
                      count,
                      sizes_of(problems),
                      .threads = threads,
                      .area = threads};
    describe_engine(&job);
    choose_blocks(&job);
    /* There is room for the partial sums of only one problem. */
    if (count > 1 && job.kc < job.size.depth) {
        for (int i = 0; i < count; i++) packed_matmul_run(cpu, &problems[i], 1);
        return;
    }
    for (int i = 1; i < count; i++)
        job.size.columns = int_max(job.size.columns, sizes_of(&problems[i]).columns);
    const bool splits_rows = should_split_rows(&job);
    job.row_blocks = splits_rows
                         ? round_up(ceil_div(job.size.rows, int_min(job.mc, OWN_MC)), threads)
                         : ceil_div(job.size.rows, job.mc);
    if (splits_rows || (job.size.batches > 1 && job.size.batches >= threads)) {
        run_own_blocks(&job);
        return;
    }
    for (int64_t block = 0; block < job.size.batches * job.row_blocks; block++) {
        select_row_block(&job, block);
        run_row_block(&job);
    }
}
