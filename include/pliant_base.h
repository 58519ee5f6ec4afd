/* Errors, logging and tensors, which every other header uses. pliant.h includes this. */
#ifndef PLIANT_BASE_H
#define PLIANT_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PLI_API __attribute__((visibility("default")))
#define PLI_PRINTF(string, first) __attribute__((format(printf, string, first)))

/* ---- Errors and logging ---------------------------------------------------------------------- */

typedef enum {
    PLI_OK = 0,
    PLI_ERROR_ARGUMENT,    /* a wrong shape, type, name, index or option */
    PLI_ERROR_MEMORY,      /* not enough memory */
    PLI_ERROR_IO,          /* a file or a download is missing or unreadable */
    PLI_ERROR_FORMAT,      /* a file or text is damaged */
    PLI_ERROR_UNSUPPORTED, /* valid, but beyond what Pliant implements */
    PLI_ERROR_COMPILER,    /* the system's C compiler, or NVRTC, failed */
    PLI_ERROR_DEVICE,      /* a GPU or its driver failed; state on it may be lost */
} pli_status;

/* The message and status of this thread's latest failure. The next one overwrites the message. */
PLI_API const char *pli_last_error(void);
PLI_API pli_status pli_last_status(void);

typedef enum { PLI_LOG_WARNING, PLI_LOG_INFO } pli_log_level;
typedef void pli_log_callback(void *context, pli_log_level level, const char *message);

/* Messages are dropped until a callback is set. Set it before other threads use Pliant. It is
 * called on the thread that has the message, perhaps on several at once, and must use no Pliant
 * object. */
PLI_API void pli_set_log_callback(pli_log_callback *callback, void *context);

/* For layers and libraries built on Pliant: fail and log the way the core does. pli_fail
 * returns `status`, and its arguments may include pli_last_error(). */
PLI_API pli_status pli_fail(pli_status status, const char *format, ...) PLI_PRINTF(2, 3);
PLI_API void pli_report(pli_log_level level, const char *format, ...) PLI_PRINTF(2, 3);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum {
    PLI_NO_DTYPE = 0, /* in options: the default */
    PLI_BOOL,         /* one byte */
    PLI_I32,
    PLI_I64,
    PLI_F16,
    PLI_BF16,
    PLI_F32,
    PLI_F64,
    PLI_I8,
    PLI_I16,
    PLI_U8,
    PLI_U16,
    PLI_U32,
    PLI_U64,
} pli_dtype;

#define PLI_MAX_RANK 8

PLI_API const char *pli_dtype_name(pli_dtype dtype);
PLI_API pli_dtype pli_dtype_from_name(const char *name); /* PLI_NO_DTYPE if unknown */
PLI_API size_t pli_dtype_size(pli_dtype dtype);

/* A view of memory, at any alignment. A scalar has rank 0: `{.data = &x, .dtype = PLI_I64}`. */
typedef struct {
    void *data;
    pli_dtype dtype;
    int rank;
    const int64_t *shape;
    const int64_t *strides; /* in elements, of any sign; NULL means row-major */
} pli_tensor;

PLI_API int64_t pli_tensor_count(const pli_tensor *tensor);

/* Frees a tensor that Pliant returned (from pli_run or pli_store_get), in any thread, and clears
 * the struct. Until then it outlives whatever made it. Not for views. */
PLI_API void pli_tensor_free(pli_tensor *tensor);

#ifdef __cplusplus
}
#endif
#endif
