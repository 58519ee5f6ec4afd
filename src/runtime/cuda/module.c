/* Writes and loads bundles, each of which is a plan and its cubin. */
#include "runtime/cuda/module.h"

#include "base/memory.h"
#include "runtime/image.h"

#include <stdio.h>
#include <string.h>

_Static_assert(CUDA_KERNEL_COUNT <= 64, "a kernel_set has a bit for each");
_Static_assert(OF_BOOL == (int)PLI_BOOL && OF_I32 == (int)PLI_I32 && OF_I64 == (int)PLI_I64 &&
                   OF_F16 == (int)PLI_F16 && OF_BF16 == (int)PLI_BF16 && OF_F32 == (int)PLI_F32 &&
                   OF_F64 == (int)PLI_F64 && OF_I8 == (int)PLI_I8 && OF_I16 == (int)PLI_I16 &&
                   OF_U8 == (int)PLI_U8 && OF_U64 == (int)PLI_U64 && MAX_AXES == PLI_MAX_RANK,
               "kernels see dtypes and ranks as the host does");

library_kernel few_rows_kernel(product_form form, pli_dtype left, int right) {
    return CUDA_FEW_ROWS + ((int)form * LEFT_DTYPES + OPERAND_INDEX(left)) * RIGHT_DTYPES +
           (right == OF_QUANTIZED ? RIGHT_DTYPES - 1 : right - OF_F16);
}

void few_rows_describe(library_kernel id, product_form *form, int *left, int *right) {
    int index = (int)id - CUDA_FEW_ROWS;
    *form = (product_form)(index / RIGHT_DTYPES / LEFT_DTYPES);
    *left = OF_F16 + index / RIGHT_DTYPES % LEFT_DTYPES;
    *right =
        index % RIGHT_DTYPES == RIGHT_DTYPES - 1 ? OF_QUANTIZED : OF_F16 + index % RIGHT_DTYPES;
}

/* ---- The bytes: this header, the plan's image, and the cubin ---- */

typedef struct {
    char magic[16];
    kernel_set kernels;
    uint64_t image_bytes;
} bundle_header;

static const bundle_header blank = {.magic = "pliant cubin 1"};

void bundle_begin(text_buffer *out, const pli_program *plan, kernel_set kernels) {
    size_t start = out->length;
    bundle_header header = blank;
    text_append(out, &header, sizeof header);
    image_write(out, plan);
    if (out->failed) return;
    header.kernels = kernels;
    header.image_bytes = out->length - start - sizeof header;
    memcpy(out->bytes + start, &header, sizeof header);
}

bool is_bundle(const char *bytes, size_t length) {
    return length >= sizeof blank && memcmp(bytes, blank.magic, sizeof blank.magic) == 0;
}

static pli_program *read_plan(const char *origin, const char *bytes, size_t length,
                              bundle_header *header) {
    if (is_bundle(bytes, length)) {
        memcpy(header, bytes, sizeof *header);
        if (header->image_bytes < length - sizeof *header)
            return image_read(origin, &cuda_device, bytes + sizeof *header, header->image_bytes);
    }
    pli_fail(PLI_ERROR_FORMAT, "%s is damaged: it is no CUDA program", origin);
    return NULL;
}

pli_program *bundle_inspect(const char *origin, const char *bytes, size_t length) {
    return read_plan(origin, bytes, length, &(bundle_header){.kernels = 0});
}

/* ---- Loading ---- */

static void unload(void *code) {
    cuda_module *loaded = code;
    if (loaded->module && driver.cuCtxPushCurrent_v2(gpu.context) == CUDA_SUCCESS) {
        driver.cuModuleUnload(loaded->module);
        cuda_leave();
    }
    mem_free(loaded);
}

#define LIBRARY_NAME(name) #name,

static pli_status find_library_kernel(cuda_module *loaded, library_kernel id) {
    static const char *const names[] = {LIBRARY_KERNELS(LIBRARY_NAME)};
    char name[32];
    product_form form;
    int left, right;
    if (id >= CUDA_FEW_ROWS) {
        few_rows_describe(id, &form, &left, &right);
        snprintf(name, sizeof name, "%s_%d_%d", form == ALONG_DEPTH ? "along" : "across", left,
                 right);
    }
    TRY(DRIVER(cuModuleGetFunction, &loaded->library[id], loaded->module,
               id < CUDA_FEW_ROWS ? names[id] : name));
    if (id != CUDA_attend && id != CUDA_query_gradients && id != CUDA_key_gradients) return PLI_OK;
    return DRIVER(cuFuncSetAttribute, loaded->library[id],
                  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, MAX_SHARED_BYTES);
}

static pli_status load_kernels(cuda_module *loaded, const void *cubin, int nests,
                               kernel_set kernels) {
    CUmodule module;
    TRY(DRIVER(cuModuleLoadData, &module, cubin));
    loaded->module = module;
    for (library_kernel id = 0; id < CUDA_KERNEL_COUNT; id++)
        if (kernels & kernel_bit(id)) TRY(find_library_kernel(loaded, id));
    for (int i = 0; i < nests; i++) {
        char name[32];
        snprintf(name, sizeof name, "nest%d", i + 1);
        TRY(DRIVER(cuModuleGetFunction, &loaded->nests[i], module, name));
    }
    return PLI_OK;
}

/* The driver gets an aligned copy that lives as long as the module, since it may load kernels
 * lazily. */
static pli_status load_code(pli_program *plan, const char *cubin, size_t bytes,
                            kernel_set kernels) {
    const void *copy = arena_copy(&plan->memory, cubin, bytes);
    if (copy)
        plan->code =
            mem_zeroed(1, sizeof(cuda_module) + (size_t)plan->kernel_count * sizeof(CUfunction));
    if (!plan->code) return PLI_ERROR_MEMORY;
    plan->release_code = unload;
    TRY(cuda_enter());
    pli_status status = load_kernels(plan->code, copy, plan->kernel_count, kernels);
    cuda_leave();
    return status;
}

pli_program *bundle_load(const char *origin, const char *bytes, size_t length) {
    bundle_header header;
    pli_program *plan = read_plan(origin, bytes, length, &header);
    if (!plan) return NULL;
    size_t start = sizeof header + header.image_bytes;
    if (load_code(plan, bytes + start, length - start, header.kernels) == PLI_OK) return plan;
    pli_program_free(plan);
    return NULL;
}
