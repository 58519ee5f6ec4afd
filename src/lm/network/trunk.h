/* The part of a model that every task shares: its embeddings and its layers. */
#ifndef PLIANT_LM_NETWORK_TRUNK_H
#define PLIANT_LM_NETWORK_TRUNK_H

#include "lm/network/network.h"

/* After network_start: the hidden states f32[tokens, width], before the final norm. If `kept` lists
 * some tokens the result has only those, and the last layer spares the rest. Under dropout it must
 * be NULL. */
pli_value *trunk_layers(const network *net, pli_value *kept);

/* Applies the final norm, if the family has one, to any rows of those. */
pli_value *trunk_final_norm(const network *net, pli_value *hidden);

/* The two together: what transformers calls last_hidden_state. */
pli_value *trunk_hidden_states(const network *net, pli_value *kept);

/* The sum of the family's embeddings, with its norm. The table of positions is `rows` long, is read
 * at `positions`, and has the padding row `padding` or -1. */
pli_value *trunk_embed_at(const network *net, pli_value *positions, int rows, int padding);

/* The same at the tokens' own positions. */
pli_value *trunk_embed(const network *net);

/* Stores the states that the graph reads beside its weights. */
pli_status trunk_store_constants(const model_config *config, pli_store *store);

#endif
