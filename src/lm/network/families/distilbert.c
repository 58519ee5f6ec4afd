/* DistilBERT: BERT under other names, with no token types. */
#include "lm/network/families/bert.h"
#include "pliant_nn.h"

static const family_modules modules = {
    .base = "distilbert.",
    .blocks = "transformer.layer",
    BERT_EMBEDDINGS,
    .q = "attention.q_lin",
    .k = "attention.k_lin",
    .v = "attention.v_lin",
    .attention_out = "attention.out_lin",
    .mixer_norms.of_sum = "sa_layer_norm",
    .up = "ffn.lin1",
    .down = "ffn.lin2",
    .mlp_norms.of_sum = "output_layer_norm",
};

static const family_keys keys = {
    .width = "dim",
    .layers = "n_layers",
    .heads = "n_heads",
    .mlp_width = "hidden_dim",
    .positions = "max_position_embeddings",
    .activation = "activation",
};

static void configure(model_config *config, settings_file *file) {
    config->qkv_bias = config->out_bias = config->mlp_bias = config->norm_bias = true;
    dropout_setting *dropout = config->dropout;
    dropout[DROP_ATTENTION] = (dropout_setting){"attention_dropout", 0.1};
    dropout[DROP_EMBEDDING] = dropout[DROP_MLP] = (dropout_setting){"dropout", 0.1};
    dropout[DROP_CLASSIFIER] = (dropout_setting){"seq_classif_dropout", 0.2};
    (void)file;
}

static pli_value *classify(const network *net, pli_value *first) {
    const model_config *config = net->config;
    pli_value *x =
        network_linear(net, IN_HEAD, "pre_classifier", WEIGHT_DENSE, first, config->width, true);
    x = network_drop(net, DROP_CLASSIFIER, INT32_MAX, pli_relu(x));
    return network_linear(net, IN_HEAD, "classifier", WEIGHT_OUTPUT, x, config->labels, true);
}

const model_family family_distilbert = {
    .model_type = "distilbert",
    .modules = &modules,
    .keys = &keys,
    .configure = configure,
    .classify = classify,
    LIKE_BERT,
};
