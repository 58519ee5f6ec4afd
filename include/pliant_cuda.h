/* Tensors that stay on the GPU. See docs/reference/cuda.md. To run a program there at all,
 * it is enough to compile it with PLI_DEVICE_CUDA.
 *
 * The inputs of such a program, and the tensors that its stores borrow, may be in device memory,
 * apart from sizes. A call has finished on the device when it returns. Every other tensor that
 * Pliant is given must be in the host's memory. A store's own functions wait for no stream, so
 * finish any work on a borrowed tensor before pli_store_get. */
#ifndef PLIANT_CUDA_H
#define PLIANT_CUDA_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    size_t size;

    /* A CUstream or cudaStream_t, or NULL for the legacy default stream. A call that uses the
     * caller's device memory comes after the work that is already in this stream. */
    void *stream;

    /* Which of the first results to leave in device memory. Such a result may be freed, with
     * pli_tensor_free, while work in `stream` still uses it, but not work in another stream. */
    int result_count;
    const bool *stays_on_device;

    /* Optional: gives the memory of each such result, which then stays the caller's. It sets
     * `result->data` to device memory for that dtype and shape, aligned to 16 bytes and ready for
     * the work that follows in `stream`, or fails with pli_fail. It is called on the thread that
     * runs the program, before anything is written, and must not use the runner or its stores. */
    pli_status (*allocate)(void *context, int index, pli_tensor *result);
    void *allocate_context;
} pli_cuda_options;

/* For the runner's later calls of CUDA programs. It is copied, but the stream must outlive those
 * calls. It needs no GPU. NULL restores the defaults. */
PLI_API pli_status pli_runner_set_cuda_options(pli_runner *runner, const pli_cuda_options *options);

/* The name of the GPU. NULL, with an error that says what is missing, if none can be used. */
PLI_API const char *pli_cuda_name(void);

#ifdef __cplusplus
}
#endif
#endif
