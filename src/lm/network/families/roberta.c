/* RoBERTa and XLM-R: BERT with positions that begin after the padding id, and another head. */
#include "lm/network/families/bert.h"
#include "lm/network/trunk.h"

static const family_modules modules = {.base = "roberta.",
                                       .blocks = "encoder.layer",
                                       BERT_EMBEDDINGS,
                                       BERT_TYPES,
                                       BERT_ATTENTION,
                                       BERT_MLP};

void roberta_configure_positions(model_config *config, settings_file *file) {
    if (config->padding_id >= 0 && config->positions > config->padding_id + 1)
        config->positions -= config->padding_id + 1;
    else
        settings_fail(file, PLI_ERROR_FORMAT,
                      "positions begin after pad_token_id, so it must be a token, and at least 2 "
                      "below max_position_embeddings (%d)",
                      config->positions);
}

static void configure(model_config *config, settings_file *file) {
    bert_configure(config, file);
    roberta_configure_positions(config, file);
}

/* A padding token within a text has the padding id as its position, and is not counted. */
pli_value *roberta_embed(const network *net) {
    int padding = net->config->padding_id;
    pli_value *padding_id = pli_int(net->graph, padding);
    pli_value *counts = pli_cast(pli_ne(net->ids, padding_id), PLI_I64);
    pli_value *so_far = pli_cumsum(counts, 0);
    pli_value *token = pli_arange(pli_int(net->graph, 0), pli_dim(net->ids, 0));
    pli_value *before_row = pli_gather(pli_sub(so_far, counts), 0, pli_sub(token, net->positions));
    pli_value *positions = pli_add(pli_mul(pli_sub(so_far, before_row), counts), padding_id);
    return trunk_embed_at(net, positions, net->config->positions + padding + 1, padding);
}

pli_value *roberta_classify(const network *net, pli_value *first) {
    const model_config *config = net->config;
    pli_value *x = network_drop(net, DROP_CLASSIFIER, INT32_MAX - 1, first);
    x = network_linear(net, IN_HEAD, "classifier.dense", WEIGHT_OUTPUT, x, config->width, true);
    x = network_drop(net, DROP_CLASSIFIER, INT32_MAX, pli_tanh(x));
    return network_linear(net, IN_HEAD, "classifier.out_proj", WEIGHT_OUTPUT, x, config->labels,
                          true);
}

#define LIKE_ROBERTA                                                                         \
    .modules = &modules, .keys = &bert_keys, .configure = configure, .embed = roberta_embed, \
    .classify = roberta_classify, .absent.padding_id = 1, LIKE_BERT

const model_family family_roberta = {.model_type = "roberta", LIKE_ROBERTA};
const model_family family_xlm_roberta = {.model_type = "xlm-roberta", LIKE_ROBERTA};
