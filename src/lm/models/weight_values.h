/* The values of one weight on their way from a file to the store. */
#ifndef PLIANT_LM_MODELS_WEIGHT_VALUES_H
#define PLIANT_LM_MODELS_WEIGHT_VALUES_H

#include "pliant.h"

typedef struct {
    /* Row-major floats. For a quantised weight, its type as f32, with its bytes as the data. */
    pli_tensor tensor;
    size_t bytes;
    pli_quantization quantization;
    bool packed; /* the bytes are for pli_store_set_packed, and not for pli_store_set_blocks */
} weight_values;

static inline weight_values weight_values_of(pli_tensor floats) {
    return (weight_values){.tensor = floats,
                           .bytes =
                               (size_t)pli_tensor_count(&floats) * pli_dtype_size(floats.dtype)};
}

#endif
