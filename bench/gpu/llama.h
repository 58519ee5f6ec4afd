/* A Llama with tied embeddings, on the core's public headers alone. */
#ifndef PLIANT_BENCH_GPU_LLAMA_H
#define PLIANT_BENCH_GPU_LLAMA_H

#include "pliant_kv.h"
#include "pliant_nn.h"

typedef struct {
    int vocabulary, width, layers, heads, kv_heads, mlp_width;
    pli_dtype dtype; /* of weights and cached keys */
} llama;

/* The same random weights on every machine, under the names that torch_peer.py reads. */
pli_status llama_fill(const llama *shape, pli_store *store);

/* Random numbers from -scale to scale. */
pli_status random_tensor(pli_store *store, const char *name, pli_dtype dtype, int64_t rows,
                         int64_t columns, float scale);

/* Appends ragged rows to a caller-owned cache: (ids, offsets) -> (logits, next), the logits after
 * each row's last token and the greatest of them. */
pli_program *llama_compile_decoder(const llama *shape, const pli_compile_options *options);

/* A state that trains all of the store, and the loss for the fields ids, targets and offsets. */
pli_train_state *llama_train_state(pli_store *store);
pli_value *llama_loss(pli_step *step, void *shape);

#endif
