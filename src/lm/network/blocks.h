/* The halves of a layer that families share. Each follows the module names and the configuration.
 */
#ifndef PLIANT_LM_NETWORK_BLOCKS_H
#define PLIANT_LM_NETWORK_BLOCKS_H

#include "lm/network/network.h"

block_function attention_block, mlp_block;

/* ---- The stages of attention_block, for a family that changes one ---- */

typedef struct {
    pli_value *q, *k, *v; /* [tokens, their heads * head size] */
} projections;

projections attention_project(const network *net, int layer, pli_value *x);

/* Norms, RoPE and attention, to [tokens, heads * head size]. `options` may add to the layer's. */
pli_value *attention_attend(const network *net, int layer, projections flat,
                            pli_attention_options options);

pli_value *attention_output(const network *net, int layer, pli_value *attended, pli_value *kept);

#endif
