/* ModernBERT: an encoder with RoPE, a gated MLP, norms before each half, and mostly local layers.
 */
#include "lm/network/rope.h"
#include "lm/network/sentence.h"
#include "lm/network/windows.h"

#include <float.h>
#include <string.h>

typedef struct {
    activation_function *activation;
    bool biased;
} head_settings;

static const family_modules modules = {.base = "model.",
                                       .token_embedding = "embeddings.tok_embeddings",
                                       .embedding_norm = "embeddings.norm",
                                       .blocks = "layers",
                                       .final_norm = "final_norm",
                                       .mixer_norms.before = "attn_norm",
                                       .qkv = "attn.Wqkv",
                                       .attention_out = "attn.Wo",
                                       .mlp_norms.before = "mlp_norm",
                                       .gate_up = "mlp.Wi",
                                       .down = "mlp.Wo"};

static const family_keys keys = {.width = "hidden_size",
                                 .layers = "num_hidden_layers",
                                 .heads = "num_attention_heads",
                                 .mlp_width = "intermediate_size",
                                 .positions = "max_position_embeddings",
                                 .epsilon = "norm_eps",
                                 .activation = "hidden_activation"};

static void configure_attention(model_config *config, settings_file *file) {
    const json_t *root = file->root, *ropes = rope_parameters(file);
    double theta = settings_real(file, root, "global_rope_theta", 160000, FLT_MIN);
    const rope_table *global =
        rope_read(config, file, settings_value(ropes, "full_attention"), theta, 0);
    if (!json_is_null(json_object_get(root, "local_rope_theta")))
        theta = settings_real(file, root, "local_rope_theta", 10000, FLT_MIN);
    const rope_table *local =
        rope_read(config, file, settings_value(ropes, "sliding_attention"), theta, 0);
    int reach = settings_int(file, root, "local_attention", 128, 0) / 2;
    reach = settings_int(file, root, "sliding_window", reach, 0);
    int period = settings_int(file, root, "global_attn_every_n_layers", 3, 1);
    for (int i = 0; i < config->layer_count; i++) {
        bool is_local = layer_type_is(config, file, i, "sliding_attention", i % period != 0);
        config->layers[i].window = is_local && reach < config->positions ? reach + 1 : 0;
        config->layers[i].rope = is_local ? local : global;
    }
    config->layers[0].lacks_first_norm = true;
}

static void configure(model_config *config, settings_file *file) {
    const json_t *root = file->root;
    configure_attention(config, file);
    config->qkv_bias = config->out_bias = settings_flag(file, root, "attention_bias", false);
    config->mlp_bias = settings_flag(file, root, "mlp_bias", false);
    config->norm_bias = settings_flag(file, root, "norm_bias", false);
    dropout_setting *dropout = config->dropout;
    dropout[DROP_ATTENTION].key = dropout[DROP_MIXER].key = "attention_dropout";
    dropout[DROP_EMBEDDING].key = "embedding_dropout";
    dropout[DROP_WITHIN_MLP].key = "mlp_dropout";
    dropout[DROP_CLASSIFIER].key = "classifier_dropout";
    const char *pooling = settings_string(file, root, "classifier_pooling", "cls");
    config->classifies_all_tokens = strcmp(pooling, "mean") == 0;
    if (!config->classifies_all_tokens && strcmp(pooling, "cls") != 0)
        settings_fail(file, PLI_ERROR_FORMAT, "classifier_pooling must be cls or mean");
    head_settings *head = config->own = model_config_allocate(config, file, sizeof *head);
    if (!head) return;
    head->activation = model_config_activation(file, "classifier_activation", "gelu");
    head->biased = settings_flag(file, root, "classifier_bias", false);
}

static pli_value *classify(const network *net, pli_value *x) {
    const model_config *config = net->config;
    const head_settings *head = config->own;
    if (config->classifies_all_tokens) x = sentence_mean_pool(net, x);
    x = network_linear(net, IN_HEAD, "head.dense", WEIGHT_DENSE, x, config->width, head->biased);
    x = network_norm(net, IN_HEAD, "head.norm", head->activation(x));
    x = network_drop(net, DROP_CLASSIFIER, INT32_MAX, x);
    return network_linear(net, IN_HEAD, "classifier", WEIGHT_OUTPUT, x, config->labels, true);
}

const model_family family_modernbert = {.model_type = "modernbert",
                                        .modules = &modules,
                                        .keys = &keys,
                                        .norm = NORM_LAYER,
                                        .encoder = true,
                                        .padding_row = true,
                                        .configure = configure,
                                        .classify = classify,
                                        .absent = {.positions = 8192,
                                                   .has_padding_id = true,
                                                   .padding_id = 50283,
                                                   .epsilon = 1e-5,
                                                   .activation = "gelu"}};
