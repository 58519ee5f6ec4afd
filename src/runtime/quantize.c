/* Puts quantised weights in a store: by quantising floats, by converting GGUF blocks, or by copying
 * panels that are already packed. */
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/tensor.h"
#include "kernels/formats/format.h"
#include "kernels/integer_isa.h"
#include "runtime/device.h"

#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>

enum { WEIGHTS_PER_THREAD = 128 << 10 };

typedef struct packing {
    const char *name;
    const format_definition *format;
    const isa *set;
    int threads;
    stored_tensor tensor;
    int64_t outputs, depth;

    /* Fills one panel. Returns false if the source has a value that is not finite. */
    bool (*fill)(const struct packing *job, uint8_t *panel, int64_t first_output);
    const char *source;
    matrix floats; /* [outputs, depth], for quantize_panel */
    atomic_bool has_failed;
} packing;

static int64_t bytes_of_panel(const packing *job) {
    return panel_bytes(job->tensor.format, job->depth);
}

/* ---- Panels. Their memory starts as zeros, which pad the last one. ---- */

/* The kernels' copy is the fastest way to widen and transpose, but it reads neither f64 nor
 * misaligned data. */
static bool read_floats(const isa *set, float to[PANEL][SUPERBLOCK_DEPTH], matrix part) {
    if (part.columns % BLOCK_SIDE) memset(to, 0, sizeof(float[PANEL][SUPERBLOCK_DEPTH]));
    if (part.dtype != PLI_F64 && (uintptr_t)part.data % pli_dtype_size(part.dtype) == 0)
        set->copy((float *)to, SUPERBLOCK_DEPTH, &part);
    else
        for (int64_t row = 0; row < part.rows; row++)
            tensor_copy(to[row], PLI_F32,
                        &(pli_tensor){element_at(part.data, part.dtype, row * part.row_stride),
                                      part.dtype, 1, &part.columns, &part.column_stride});
    int finite = 1;
    for (int64_t row = 0; row < part.rows; row++)
#pragma omp simd reduction(& : finite)
        for (int64_t k = 0; k < part.columns; k++) finite &= fabsf(to[row][k]) < 0x1p126F;
    return finite;
}

static bool quantize_panel(const packing *job, uint8_t *panel, int64_t first_output) {
    const weight_format format = job->tensor.format;
    float weights[PANEL][SUPERBLOCK_DEPTH];
    for (int64_t k = 0; k < job->depth; k += SUPERBLOCK_DEPTH) {
        matrix part = job->floats;
        part.data = element_at(part.data, part.dtype,
                               first_output * part.row_stride + k * part.column_stride);
        part.rows = int_min(PANEL, job->outputs - first_output);
        part.columns = int_min(SUPERBLOCK_DEPTH, job->depth - k);
        if (!read_floats(job->set, weights, part)) return false;
        for (int64_t at = 0; at < part.columns; at += superblock_depth(format)) {
            int blocks =
                (int)ceil_div(int_min(superblock_depth(format), part.columns - at), BLOCK_SIDE);
            for (int column = 0; column < part.rows; column++) {
                superblock rounded;
                job->format->quantize(&rounded, weights[column] + at, blocks);
                superblock_pack(panel + header_start(format, (k + at) / BLOCK_SIDE), format, column,
                                &rounded, blocks);
            }
        }
    }
    return true;
}

static bool decode_panel(const packing *job, uint8_t *panel, int64_t first_output) {
    const weight_format format = job->tensor.format;
    const int64_t count = job->depth / superblock_depth(format);
    const int blocks = 1 << superblock_shift(format);
    for (int64_t i = 0; i < count; i++)
        for (int column = 0; column < int_min(PANEL, job->outputs - first_output); column++) {
            superblock decoded;
            job->format->decode(&decoded, (const uint8_t *)job->source +
                                              ((first_output + column) * count + i) *
                                                  job->format->gguf_bytes);
            superblock_pack(panel + header_start(format, i * blocks), format, column, &decoded,
                            blocks);
        }
    return panel_is_finite(panel, format, job->depth);
}

static bool copy_panel(const packing *job, uint8_t *panel, int64_t first_output) {
    memcpy(panel, job->source + first_output / PANEL * bytes_of_panel(job),
           (size_t)bytes_of_panel(job));
    return panel_is_finite(panel, job->tensor.format, job->depth);
}

static void fill_task(void *context, int64_t panel, int thread) {
    (void)thread;
    packing *job = context;
    if (!job->fill(job, (uint8_t *)job->tensor.data + panel * bytes_of_panel(job), panel * PANEL))
        job->has_failed = true;
}

static pli_status fill_panels(void *context) {
    packing *job = context;
    thread_pool *pool = pool_new(
        (int)int_min(job->threads, ceil_div(job->outputs * job->depth, WEIGHTS_PER_THREAD)));
    if (!pool) return PLI_ERROR_MEMORY;
    pool_run(pool, ceil_div(job->outputs, PANEL), fill_task, job);
    pool_free(pool);
    if (!job->has_failed) return PLI_OK;
    if (job->source)
        return FAIL(PLI_ERROR_FORMAT, "%s has a block of %s whose scale is NaN or infinite",
                    job->name, job->format->name);
    return FAIL(PLI_ERROR_ARGUMENT, "%s has a value that is NaN or too large for %s weights",
                job->name, job->format->name);
}

/* ---- The public functions ---- */

static pli_status begin(packing *job, pli_store *store, const char *name, const int64_t *shape,
                        const pli_weight_options *given) {
    pli_weight_options options;
    TRY(store_check_arguments(store, name));
    TRY(options_read(&options, sizeof options, given, "pli_weight_options"));
    TRY(choose_threads(&options.threads));
    *job = (packing){name, format_find(options.quantization), isa_select(),
                     .threads = options.threads};
    if (!job->set) return pli_last_status();
    if (!job->format)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: %d is no quantization", name,
                    (int)options.quantization);
    if ((unsigned)options.compute > PLI_COMPUTE_BF16)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: %d is no pli_compute", name, (int)options.compute);
    if (!shape || (unsigned)options.output_axis > 1)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s: %s weights need a matrix of floats, and an output axis of 0 or 1", name,
                    job->format->name);
    TRY(store_describe(&job->tensor, name, PLI_F32, 2, shape));
    job->outputs = shape[options.output_axis];
    job->depth = shape[1 - options.output_axis];
    if (job->tensor.bytes == 0) return PLI_OK; /* it stays f32 */
    if (job->tensor.bytes > (size_t)INT64_MAX / (BLOCK_SIDE * BLOCK_SIDE))
        return mem_fail(job->tensor.bytes); /* its padding could overflow */
    job->tensor.panel_axis = options.output_axis;
    job->tensor.format = job->format->layout |
                         (weight_format)options.quantization << FORMAT_ID_SHIFT |
                         (options.compute == PLI_COMPUTE_F32 ? 0 : FORMAT_INT8_ACTIVATIONS);
    job->tensor.bytes = job->tensor.capacity =
        (size_t)(ceil_div(job->outputs, PANEL) * bytes_of_panel(job));
    return PLI_OK;
}

static pli_status finish(packing *job, pli_store *store) {
    return store_add_filled(store, job->name, &job->tensor, job->tensor.format ? fill_panels : NULL,
                            job);
}

pli_status pli_store_quantize(pli_store *store, const char *name, const pli_tensor *weight,
                              const pli_weight_options *options) {
    int64_t bytes;
    packing job;
    TRY(store_check_arguments(store, name));
    TRY(tensor_bytes(name, weight, &bytes));
    TRY(placement_check_on_host(name, weight->data));
    TRY(begin(&job, store, name,
              weight->rank == 2 && dtype_is_real(weight->dtype) ? weight->shape : NULL, options));
    if (!job.format->quantize)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s: Pliant reads %s weights, but does not round to them", name,
                    job.format->name);
    const int64_t *strides = weight->strides ? weight->strides : (int64_t[]){weight->shape[1], 1};
    job.floats = (matrix){weight->data,     weight->dtype, weight->shape[0],
                          weight->shape[1], strides[0],    strides[1]};
    if (job.tensor.panel_axis == 1) job.floats = transposed(job.floats);
    job.fill = quantize_panel;
    return finish(&job, store);
}

pli_status pli_store_set_int8(pli_store *store, const char *name, const pli_tensor *weight,
                              int output_axis) {
    return pli_store_quantize(store, name, weight,
                              &(pli_weight_options){sizeof(pli_weight_options),
                                                    PLI_QUANTIZATION_INT8, output_axis,
                                                    .compute = PLI_COMPUTE_F32});
}

static pli_status take_bytes(packing *job, const void *data, size_t bytes, size_t needed) {
    job->source = data;
    if (bytes != needed)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s: [%" PRId64 ", %" PRId64 "] in %s takes %zu bytes, not %zu", job->name,
                    job->tensor.shape[0], job->tensor.shape[1], job->format->name, needed, bytes);
    if (bytes && !data) return FAIL(PLI_ERROR_ARGUMENT, "%s: the data is NULL", job->name);
    return placement_check_on_host(job->name, data);
}

pli_status pli_store_set_blocks(pli_store *store, const char *name, const int64_t shape[2],
                                const void *data, size_t bytes, const pli_weight_options *options) {
    packing job;
    TRY(begin(&job, store, name, shape, options));
    const int64_t depth = superblock_depth(job.format->layout);
    if (!job.format->decode)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: %s is no type of GGUF's", name, job.format->name);
    if (job.depth % depth)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s: an output has %" PRId64 " weights, but %s has blocks of %" PRId64, name,
                    job.depth, job.format->name, depth);
    TRY(take_bytes(&job, data, bytes,
                   (size_t)(job.depth / depth * job.outputs * job.format->gguf_bytes)));
    job.fill = decode_panel;
    return finish(&job, store);
}

pli_status pli_store_set_packed(pli_store *store, const char *name, const int64_t shape[2],
                                const void *data, size_t bytes, const pli_weight_options *options) {
    packing job;
    TRY(begin(&job, store, name, shape, options));
    TRY(take_bytes(&job, data, bytes, job.tensor.bytes));
    job.fill = copy_panel;
    return finish(&job, store);
}

pli_status pli_store_get_packed(pli_store *store, const char *name, void *data, size_t bytes) {
    TRY(store_check_arguments(store, name));
    lock_to_read(&store->lock);
    const stored_tensor *tensor = store_find(store, name);
    pli_status status = !tensor           ? store_missing(name)
                        : !tensor->format ? FAIL(PLI_ERROR_ARGUMENT, "%s is not quantised", name)
                        : !data || bytes != tensor->bytes
                            ? FAIL(PLI_ERROR_ARGUMENT, "%s takes %zu bytes, not %zu", name,
                                   tensor->bytes, data ? bytes : 0)
                            : tensor->device->copy(data, tensor->data, bytes);
    lock_release(&store->lock);
    return status;
}

pli_status pli_store_get_weight_info(pli_store *store, const char *name, pli_weight_info *info) {
    TRY(store_check_arguments(store, name));
    lock_to_read(&store->lock);
    const stored_tensor *tensor = store_find(store, name);
    pli_weight_info known = {.bytes = tensor ? (int64_t)tensor->bytes : 0};
    if (tensor && tensor->format) {
        known.quantization = quantization_of(tensor->format);
        known.output_axis = tensor->panel_axis;
        known.compute =
            tensor->format & FORMAT_INT8_ACTIVATIONS ? PLI_COMPUTE_AUTO : PLI_COMPUTE_F32;
    }
    lock_release(&store->lock);
    return tensor ? options_write(info, &known, sizeof known, "pli_weight_info")
                  : store_missing(name);
}
