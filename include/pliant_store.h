/* Stores. pliant.h includes this.
 *
 * Named tensors: weights, caches, counters. Programs in several threads may read one store at
 * once, but a call that assigns a tensor must be the only one that uses it. Setting a name again
 * replaces its tensor. A tensor moves to the device of the program that uses it. */
#ifndef PLIANT_STORE_H
#define PLIANT_STORE_H

#include "pliant_base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pli_store pli_store;

PLI_API pli_store *pli_store_new(void);
PLI_API void pli_store_free(pli_store *store);

/* Copies a tensor in, converted to `dtype` (PLI_NO_DTYPE: as it is). */
PLI_API pli_status pli_store_set(pli_store *store, const char *name, const pli_tensor *tensor,
                                 pli_dtype dtype);
PLI_API pli_status pli_store_zeros(pli_store *store, const char *name, pli_dtype dtype, int rank,
                                   const int64_t *shape);

/* Uses the caller's memory, which must be row-major, aligned, and outlive its use. */
PLI_API pli_status pli_store_borrow(pli_store *store, const char *name, const pli_tensor *tensor);

/* Changes the size of the first axis. Old entries stay, and new ones are zero. */
PLI_API pli_status pli_store_resize(pli_store *store, const char *name, int64_t size);

/* A row-major copy. Free it with pli_tensor_free. */
PLI_API pli_status pli_store_get(pli_store *store, const char *name, pli_tensor *copy);

/* A tensor's dtype and shape, with NULL for its data. The shape is valid until it is replaced. */
PLI_API pli_status pli_store_describe(pli_store *store, const char *name, pli_tensor *type);

/* The stored tensor itself, to read or write between calls, until the view ends. From then on the
 * tensor stays row-major, which is slower than the packed layout for a matmul of few rows. */
PLI_API pli_status pli_store_view(pli_store *store, const char *name, pli_tensor *view);

/* A viewed tensor stays in the host's memory, so a GPU must copy it at each call. This ends one
 * view: once all have ended, the tensor is free to move. Replacing or resizing a tensor ends all
 * its views, and those must not be ended again. */
PLI_API void pli_store_end_view(pli_store *store, const char *name);

/* Copies one entry of the first axis over another, on the device that holds the tensor. */
PLI_API pli_status pli_store_copy_entry(pli_store *store, const char *name, int64_t from,
                                        int64_t to);

/* Names are in the order in which they were first set, and valid as long as the store. */
PLI_API int pli_store_count(pli_store *store);
PLI_API const char *pli_store_name(pli_store *store, int index);
PLI_API bool pli_store_has(pli_store *store, const char *name);
PLI_API int64_t pli_store_bytes(pli_store *store);

/* -- Quantised weights --
 *
 * To a graph, a quantised matrix is f32 and holds the rounded values. It is read in its packed form
 * by pli_matmul (as the right operand, transposed or not), by gathers of its outputs and by
 * pli_linear_cross_entropy. For any other use it is decoded to f32, with a warning: in place if it
 * is assigned, viewed or has PLI_COMPUTE_F32, and otherwise as a copy. */

typedef enum {
    PLI_QUANTIZATION_NONE,
    PLI_QUANTIZATION_INT8, /* a scale for each 32 weights of an output */
    PLI_QUANTIZATION_INT4, /* a scale and a minimum for each 32 */
    PLI_QUANTIZATION_Q8_0, /* this and the rest are GGUF's types */
    PLI_QUANTIZATION_Q4_0,
    PLI_QUANTIZATION_Q4_1,
    PLI_QUANTIZATION_Q5_0,
    PLI_QUANTIZATION_Q5_1,
    PLI_QUANTIZATION_Q4_K,
    PLI_QUANTIZATION_Q5_K,
    PLI_QUANTIZATION_Q6_K,
    PLI_QUANTIZATION_IQ4_NL,
    PLI_QUANTIZATION_IQ4_XS,
} pli_quantization;

/* "int8", "Q4_K" and so on. NULL, with no error, for PLI_QUANTIZATION_NONE and past the last. */
PLI_API const char *pli_quantization_name(pli_quantization quantization);

typedef struct {
    size_t size;
    double bits;   /* of a weight in memory, scales included */
    int gguf_type; /* its number in GGUF files, or -1 for those that pli_store_quantize makes */
    int block_weights, block_bytes; /* in those files */
} pli_quantization_info;

PLI_API pli_status pli_quantization_get_info(pli_quantization quantization,
                                             pli_quantization_info *info);

/* How the activations that are multiplied by a weight are rounded. */
typedef enum {
    PLI_COMPUTE_AUTO, /* as its format allows: for a quantised one, each 32 of a row to int8 */
    PLI_COMPUTE_F32,  /* never */
    PLI_COMPUTE_BF16, /* for models: as AUTO, and to bf16 where the weight is not quantised */
} pli_compute;

typedef struct {
    size_t size;
    pli_quantization quantization;
    int output_axis; /* 0 for a weight of pli_linear, and 1 for the right operand of pli_matmul */
    pli_compute compute;
    int threads; /* for packing it; default: as for a runner */
} pli_weight_options;

/* Rounds a matrix of floats to int8 or int4. */
PLI_API pli_status pli_store_quantize(pli_store *store, const char *name, const pli_tensor *weight,
                                      const pli_weight_options *options);

/* The same to int8, with PLI_COMPUTE_F32. */
PLI_API pli_status pli_store_set_int8(pli_store *store, const char *name, const pli_tensor *weight,
                                      int output_axis);

/* Copies in the blocks of a GGUF type, stored output by output, and keeps their exact values. */
PLI_API pli_status pli_store_set_blocks(pli_store *store, const char *name, const int64_t shape[2],
                                        const void *data, size_t bytes,
                                        const pli_weight_options *options);

typedef struct {
    size_t size;
    int64_t bytes;
    pli_quantization quantization; /* the rest is zero if there is none */
    int output_axis;
    pli_compute compute;
} pli_weight_info;

PLI_API pli_status pli_store_get_weight_info(pli_store *store, const char *name,
                                             pli_weight_info *info);

/* These save and restore a quantised matrix's packed bytes, which are the same on every CPU. */
PLI_API pli_status pli_store_get_packed(pli_store *store, const char *name, void *data,
                                        size_t bytes);
PLI_API pli_status pli_store_set_packed(pli_store *store, const char *name, const int64_t shape[2],
                                        const void *data, size_t bytes,
                                        const pli_weight_options *options);

#ifdef __cplusplus
}
#endif
#endif
