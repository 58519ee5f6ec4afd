/* Matching a GGUF file's tensors with the weights of the model that its settings describe. */
#ifndef PLIANT_LM_LOAD_GGUF_TENSORS_H
#define PLIANT_LM_LOAD_GGUF_TENSORS_H

#include "lm/load/gguf/architecture.h"
#include "lm/load/gguf/gguf_model.h"

typedef struct {
    gguf_weight weight;
    const gguf_tensor *tensor;
    gguf_fixup fixup;
    const model_config *config;
} gguf_match;

typedef VEC(gguf_match) gguf_matches;

/* Refuses a tensor that is missing, left over, or of the wrong shape or type. The list is kept in
 * the parts' memory, and refers to the configuration. */
pli_status gguf_tensors_match(gguf_matches *matches, gguf_parts *parts, const model_config *config,
                              const gguf_settings *settings);

#endif
