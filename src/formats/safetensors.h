/* What the safetensors reader and writer share. A file is a little-endian u64 N, then N bytes of
 * JSON that describe the tensors, then their row-major data. */
#ifndef PLIANT_FORMATS_SAFETENSORS_H
#define PLIANT_FORMATS_SAFETENSORS_H

#include "pliant.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are used as the file has them");

enum { SAFETENSORS_LENGTH_BYTES = 8, SAFETENSORS_LONGEST_HEADER = 100000000 };

#define SAFETENSORS_METADATA "__metadata__"

typedef struct {
    const char *name;
    int bits;
    pli_dtype dtype; /* PLI_NO_DTYPE where Pliant has none */
} safetensors_dtype;

/* NULL for a name that is newer than this release. */
const safetensors_dtype *safetensors_dtype_named(const char *name);
const char *safetensors_dtype_name(pli_dtype dtype);

#endif
