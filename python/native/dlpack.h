/* The binary layout of DLPack 1.x, as far as Pliant uses it. Distributions still package 0.x. */
#ifndef PLIANT_PYTHON_DLPACK_H
#define PLIANT_PYTHON_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR = 1, DL_CPU = 1, DL_CUDA = 2, DL_PINNED_CPU = 3, DL_READ_ONLY = 1, DL_COPIED = 2 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

/* In a capsule named "dltensor". */
typedef struct dl_legacy {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_legacy *self);
} dl_legacy;

/* In a capsule named "dltensor_versioned". */
typedef struct dl_managed {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_managed *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_managed;

/* A type's `__dlpack_c_exchange_api__`. Its functions return 0, or set a Python exception. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate;
    int (*from_object)(void *object, dl_managed **tensor);
    int (*to_object)(dl_managed *tensor, void **object);
    void *view_object;
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} dl_exchange;

#endif
