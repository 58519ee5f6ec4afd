/* Mixtures of experts: a router sends each token to a few of many gated MLPs. */
#ifndef PLIANT_LM_NETWORK_EXPERTS_H
#define PLIANT_LM_NETWORK_EXPERTS_H

#include "lm/network/network.h"

/* Reads the number of experts, which is `count` if absent, and how many a token goes to. The family
 * then sets their width, and gives the block to its sparse layers. */
void experts_configure(model_config *config, settings_file *file, int count, int active);

block_function experts_block;

#endif
