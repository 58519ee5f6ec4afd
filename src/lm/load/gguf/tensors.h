/* Matching a GGUF file's tensors with the weights of the model that its settings describe. */
#ifndef PLIANT_LM_LOAD_GGUF_TENSORS_H
#define PLIANT_LM_LOAD_GGUF_TENSORS_H

#include "lm/load/gguf/gguf_model.h"
#include "lm/load/gguf/parts.h"
#include "lm/models/config.h"

typedef struct {
    gguf_weight weight;
    const gguf_tensor *tensor;
    int interleaved_head; /* the size of the heads whose halves are interleaved, or 0 */
} gguf_match;

typedef VEC(gguf_match) gguf_matches;

/* Refuses a tensor that is missing, left over, or of the wrong shape or type. The list is kept in
 * the parts' memory. */
pli_status gguf_tensors_match(gguf_matches *matches, gguf_parts *parts, const model_config *config,
                              bool interleaved_rope);

#endif
