/* BERT: an encoder with learned positions and token types, and a norm after each sum. */
#include "lm/models/network.h"

static const family_modules modules = {
    .base = "bert.",
    .token_embedding = "embeddings.word_embeddings",
    .position_embedding = "embeddings.position_embeddings",
    .type_embedding = "embeddings.token_type_embeddings",
    .embedding_norm = "embeddings.LayerNorm",
    .blocks = "encoder.layer",
    .q = "attention.self.query",
    .k = "attention.self.key",
    .v = "attention.self.value",
    .attention_out = "attention.output.dense",
    .mixer_norms.of_sum = "attention.output.LayerNorm",
    .up = "intermediate.dense",
    .down = "output.dense",
    .mlp_norms.of_sum = "output.LayerNorm",
};

static const family_keys keys = {
    .width = "hidden_size",
    .layers = "num_hidden_layers",
    .heads = "num_attention_heads",
    .mlp_width = "intermediate_size",
    .positions = "max_position_embeddings",
    .epsilon = "layer_norm_eps",
    .activation = "hidden_act",
};

static void configure(model_config *config, settings_file *file) {
    config->qkv_bias = config->out_bias = config->mlp_bias = config->norm_bias = true;
    config->token_types = settings_int(file, file->root, "type_vocab_size", 2, 1);
    dropout_setting hidden = {"hidden_dropout_prob", 0.1}, *dropout = config->dropout;
    dropout[DROP_ATTENTION] = (dropout_setting){"attention_probs_dropout_prob", 0.1};
    dropout[DROP_EMBEDDING] = dropout[DROP_MIXER] = dropout[DROP_MLP] = hidden;
    dropout[DROP_CLASSIFIER] = hidden;
    if (settings_value(file->root, "classifier_dropout"))
        dropout[DROP_CLASSIFIER].key = "classifier_dropout";
}

static pli_value *classify(const network *net, pli_value *first) {
    const model_config *config = net->config;
    pli_value *pooled = pli_tanh(
        network_linear(net, NO_LAYER, "pooler.dense", WEIGHT_DENSE, first, config->width, true));
    pooled = network_drop(net, DROP_CLASSIFIER, INT32_MAX, pooled);
    return network_linear(net, IN_HEAD, "classifier", WEIGHT_OUTPUT, pooled, config->labels, true);
}

const model_family family_bert = {
    .model_type = "bert",
    .modules = &modules,
    .keys = &keys,
    .norm = NORM_LAYER,
    .encoder = true,
    .padding_row = true,
    .configure = configure,
    .classify = classify,
    .absent.positions = 512,
    .absent.has_padding_id = true,
    .absent.epsilon = 1e-12,
    .absent.activation = "gelu",
};
