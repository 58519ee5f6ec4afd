/* MPNet: RoBERTa with no token types, and a learned bias for the distance from query to key. */
#include "lm/network/blocks.h"
#include "lm/network/families/bert.h"

/* Distances up to 8 have a bucket each, and then each bucket begins where the distance's square has
 * doubled. The last begins at 91. Keys after the query have a second set of buckets. */
enum { EXACT_DISTANCES = 8, BUCKETS_A_SIDE = 16, REACH = 91 };

static const family_modules modules = {
    .base = "mpnet.",
    .blocks = "encoder.layer",
    BERT_EMBEDDINGS,
    .q = "attention.attn.q",
    .k = "attention.attn.k",
    .v = "attention.attn.v",
    .attention_out = "attention.attn.o",
    .mixer_norms.of_sum = "attention.LayerNorm",
    BERT_MLP,
};

/* [heads, 2 * REACH + 1]. All layers share it. */
static pli_value *position_bias(const network *net) {
    pli_graph *graph = net->graph;
    pli_value *offset = pli_arange(pli_int(graph, -REACH), pli_int(graph, REACH + 1));
    pli_value *bucket = pli_min(pli_abs(offset), pli_int(graph, EXACT_DISTANCES));
    for (int i = 1; i < BUCKETS_A_SIDE - EXACT_DISTANCES; i++) {
        pli_value *square = pli_int(graph, EXACT_DISTANCES * EXACT_DISTANCES << i);
        bucket = pli_add(bucket, pli_ge(pli_mul(offset, offset), square));
    }
    pli_value *is_after = pli_gt(offset, pli_int(graph, 0));
    bucket = pli_add(bucket, pli_mul(is_after, pli_int(graph, BUCKETS_A_SIDE)));
    const int *rows = net->config->own;
    weight_spec table = network_describe(net, NO_LAYER, "encoder.relative_attention_bias",
                                         WEIGHT_POSITIONS, *rows, net->config->heads);
    return pli_transpose(network_look_up(net, table, bucket, -1), 0, 1);
}

static pli_value *biased_attention(const network *net, int layer, pli_value *x, pli_value *kept) {
    projections flat = attention_project(net, layer, x);
    pli_attention_options options = {.position_bias = position_bias(net)};
    return attention_output(net, layer, attention_attend(net, layer, flat, options), kept);
}

static void configure(model_config *config, settings_file *file) {
    bert_configure_layers(config, file);
    config->padding_id = 1; /* whatever pad_token_id says */
    roberta_configure_positions(config, file);
    int *rows = config->own = model_config_allocate(config, file, sizeof *rows);
    if (rows)
        *rows = settings_int(file, file->root, "relative_attention_num_buckets", 2 * BUCKETS_A_SIDE,
                             2 * BUCKETS_A_SIDE);
    for (int i = 0; i < config->layer_count; i++) config->layers[i].mixer = biased_attention;
}

const model_family family_mpnet = {
    .model_type = "mpnet",
    .modules = &modules,
    .keys = &bert_keys,
    .configure = configure,
    .embed = roberta_embed,
    .classify = roberta_classify,
    LIKE_BERT,
};
