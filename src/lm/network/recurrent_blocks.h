/* Mixers that keep a state for each row, in place of keys and values. */
#ifndef PLIANT_LM_NETWORK_RECURRENT_BLOCKS_H
#define PLIANT_LM_NETWORK_RECURRENT_BLOCKS_H

#include "lm/network/network.h"

/* What model_config.own points to in a family that has these blocks. */
typedef struct {
    int conv_width;
    bool biased;                                      /* all of short_conv_block's weights */
    int key_heads, key_size, value_heads, value_size; /* of gated_delta_block */
} recurrent_settings;

/* LFM2's convolution between two gates, in the module "conv". */
block_function short_conv_block;

/* Gated DeltaNet, in the module "linear_attn": a convolution, and then the gated delta rule. */
block_function gated_delta_block;

/* A model_family.draw for gated_delta_block. */
bool gated_delta_draw(const char *name, float uniform, float *value);

#endif
