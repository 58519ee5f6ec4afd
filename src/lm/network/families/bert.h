/* What the descendants of BERT share. */
#ifndef PLIANT_LM_NETWORK_FAMILIES_BERT_H
#define PLIANT_LM_NETWORK_FAMILIES_BERT_H

#include "lm/network/network.h"

/* Groups of members of a family_modules. */
#define BERT_EMBEDDINGS                                     \
    .token_embedding = "embeddings.word_embeddings",        \
    .position_embedding = "embeddings.position_embeddings", \
    .embedding_norm = "embeddings.LayerNorm"
#define BERT_TYPES .type_embedding = "embeddings.token_type_embeddings"
#define BERT_ATTENTION                                                                   \
    .q = "attention.self.query", .k = "attention.self.key", .v = "attention.self.value", \
    .attention_out = "attention.output.dense", .mixer_norms.of_sum = "attention.output.LayerNorm"
#define BERT_MLP \
    .up = "intermediate.dense", .down = "output.dense", .mlp_norms.of_sum = "output.LayerNorm"

extern const family_keys bert_keys;

/* Members of a model_family. */
#define LIKE_BERT                                                                      \
    .norm = NORM_LAYER, .encoder = true, .padding_row = true, .absent.positions = 512, \
    .absent.has_padding_id = true, .absent.epsilon = 1e-12, .absent.activation = "gelu"

/* Biases everywhere, and BERT's names for dropout. */
void bert_configure_layers(model_config *config, settings_file *file);

/* The same, with token types and classifier_dropout. */
void bert_configure(model_config *config, settings_file *file);

/* ---- RoBERTa's positions, which begin after the padding id ---- */

/* Leaves in config->positions only those that tokens can have. */
void roberta_configure_positions(model_config *config, settings_file *file);
pli_value *roberta_embed(const network *net);

pli_value *roberta_classify(const network *net, pli_value *first);

#endif
