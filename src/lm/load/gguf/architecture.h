/* A GGUF model's architecture, as transformers' config.json would give it. */
#ifndef PLIANT_LM_LOAD_GGUF_ARCHITECTURE_H
#define PLIANT_LM_LOAD_GGUF_ARCHITECTURE_H

#include "lm/load/gguf/parts.h"

/* A divisor for each of RoPE's frequencies. It is a setting, though it is stored as a tensor. */
#define GGUF_ROPE_FACTORS "rope_freqs.weight"

typedef struct {
    json_t *config;
    bool interleaved_rope; /* a head's rows of q and k are in the order 0, n/2, 1, n/2 + 1, ... */
} gguf_architecture;

/* Refuses a file that is not a language model, and any setting that Pliant does not implement.
 * Release the config even after a failure. */
pli_status gguf_architecture_read(gguf_architecture *result, gguf_parts *parts);

#endif
