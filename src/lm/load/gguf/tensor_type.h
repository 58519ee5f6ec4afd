/* The element types of GGUF's tensors. */
#ifndef PLIANT_LM_LOAD_GGUF_TENSOR_TYPE_H
#define PLIANT_LM_LOAD_GGUF_TENSOR_TYPE_H

#include "base/text.h"

typedef struct {
    char name[24];
    pli_quantization quantization;
    pli_dtype dtype;                /* f32 for a quantised type, and none if Pliant lacks it */
    int block_weights, block_bytes; /* 0 if Pliant lacks it */
} gguf_tensor_type;

gguf_tensor_type gguf_tensor_type_of(uint32_t number);

/* Appends the names of the supported types: "F32, F16, ...". */
void gguf_tensor_type_list(text_buffer *out);

#endif
