/* A program's kernels on the GPU, and the bundle of its plan and cubin that the cache keeps. */
#ifndef PLIANT_RUNTIME_CUDA_MODULE_H
#define PLIANT_RUNTIME_CUDA_MODULE_H

#include "runtime/cuda/arguments.h"
#include "runtime/cuda/driver.h"

/* The axis along which the right operand of a product with few rows is read. */
typedef enum { ALONG_DEPTH, ACROSS_COLUMNS, PRODUCT_FORMS } product_form;

enum { LEFT_DTYPES = 3, RIGHT_DTYPES = 4 };

#define LIBRARY_ID(name) CUDA_##name,
typedef enum {
    LIBRARY_KERNELS(LIBRARY_ID) CUDA_FEW_ROWS,
    CUDA_KERNEL_COUNT = CUDA_FEW_ROWS + PRODUCT_FORMS * LEFT_DTYPES * RIGHT_DTYPES
} library_kernel;

typedef uint64_t kernel_set; /* a bit for each library_kernel */

static inline kernel_set kernel_bit(library_kernel id) { return (kernel_set)1 << id; }

/* Each dtype is f16, bf16 or f32. The right one may also be OF_QUANTIZED. */
library_kernel few_rows_kernel(product_form form, pli_dtype left, int right);

/* The inverse of few_rows_kernel. The dtypes are those of arguments.h. */
void few_rows_describe(library_kernel id, product_form *form, int *left, int *right);

bool cuda_has_kernel(kernel_id id, uint32_t operands, int result);

/* A CUDA program's `code`. */
typedef struct {
    CUmodule module;
    CUfunction library[CUDA_KERNEL_COUNT]; /* NULL if the program has no use for it */
    CUfunction nests[];                    /* generated kernel i is nests[i - 1] */
} cuda_module;

/* Appends all of a bundle but the cubin, which must follow. */
void bundle_begin(text_buffer *out, const pli_program *plan, kernel_set kernels);

bool is_bundle(const char *bytes, size_t length);

/* Reads only the plan, which cannot then be run. `origin` begins any error message. */
pli_program *bundle_inspect(const char *origin, const char *bytes, size_t length);

/* Reads the plan and loads the cubin. The GPU must be open. */
pli_program *bundle_load(const char *origin, const char *bytes, size_t length);

#endif
