/* BERT: an encoder with learned positions and token types, and a norm after each sum. */
#include "lm/network/families/bert.h"

static const family_modules modules = {.base = "bert.",
                                       .blocks = "encoder.layer",
                                       BERT_EMBEDDINGS,
                                       BERT_TYPES,
                                       BERT_ATTENTION,
                                       BERT_MLP};

const family_keys bert_keys = {
    .width = "hidden_size",
    .layers = "num_hidden_layers",
    .heads = "num_attention_heads",
    .mlp_width = "intermediate_size",
    .positions = "max_position_embeddings",
    .epsilon = "layer_norm_eps",
    .activation = "hidden_act",
};

void bert_configure_layers(model_config *config, settings_file *file) {
    (void)file;
    config->qkv_bias = config->out_bias = config->mlp_bias = config->norm_bias = true;
    dropout_setting hidden = {"hidden_dropout_prob", 0.1}, *dropout = config->dropout;
    dropout[DROP_ATTENTION] = (dropout_setting){"attention_probs_dropout_prob", 0.1};
    dropout[DROP_EMBEDDING] = dropout[DROP_MIXER] = dropout[DROP_MLP] = hidden;
    dropout[DROP_CLASSIFIER] = hidden;
}

void bert_configure(model_config *config, settings_file *file) {
    bert_configure_layers(config, file);
    config->token_types = settings_int(file, file->root, "type_vocab_size", 2, 1);
    if (settings_value(file->root, "classifier_dropout"))
        config->dropout[DROP_CLASSIFIER].key = "classifier_dropout";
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
    .keys = &bert_keys,
    .configure = bert_configure,
    .classify = classify,
    LIKE_BERT,
};
