/* Embeddings, and the residual stream through the layers. */
#include "lm/network/trunk.h"

#include "base/error.h"

static pli_value *look_up(const network *net, const char *module, weight_role role, int rows,
                          pli_value *indices, int padding) {
    weight_spec table = network_describe(net, NO_LAYER, module, role, rows, net->config->width);
    return network_look_up(net, table, indices, padding);
}

pli_value *trunk_embed_at(const network *net, pli_value *positions, int rows, int padding) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    pli_value *x = times(look_up(net, modules->token_embedding, WEIGHT_TOKENS, config->vocabulary,
                                 net->ids, config->padding_id),
                         config->embedding_scale);
    if (modules->type_embedding) {
        pli_value *types = net->types ? net->types : pli_sub(net->ids, net->ids);
        x = pli_add(x, look_up(net, modules->type_embedding, WEIGHT_POSITIONS, config->token_types,
                               types, -1));
    }
    if (modules->position_embedding)
        x = pli_add(x, look_up(net, modules->position_embedding, WEIGHT_POSITIONS, rows, positions,
                               padding));
    return network_norm(net, NO_LAYER, modules->embedding_norm, x);
}

pli_value *trunk_embed(const network *net) {
    return trunk_embed_at(net, net->positions, net->config->positions, -1);
}

static pli_value *half_layer(const network *net, int layer, bool is_mlp, pli_value *x,
                             pli_value *kept) {
    const model_config *config = net->config;
    const layer_config *own = &config->layers[layer];
    norm_modules norms =
        is_mlp ? config->family->modules->mlp_norms : config->family->modules->mixer_norms;
    if (!is_mlp && own->lacks_first_norm) norms.before = NULL;
    pli_value *y = network_norm(net, layer, norms.before, x);
    y = network_norm(net, layer, norms.after,
                     (is_mlp ? own->mlp : own->mixer)(net, layer, y, kept));
    y = network_drop(net, is_mlp ? DROP_MLP : DROP_MIXER, 2 * layer + 1 + is_mlp, y);
    y = pli_add(only_tokens(kept, x), times(y, config->residual_scale));
    return network_norm(net, layer, norms.of_sum, y);
}

pli_value *trunk_layers(const network *net, pli_value *kept) {
    const model_family *family = net->config->family;
    int layers = net->config->layer_count;
    pli_value *x = (family->embed ? family->embed : trunk_embed)(net);
    x = network_drop(net, DROP_EMBEDDING, 0, x);
    if (layers == 0) return only_tokens(kept, x);
    for (int layer = 0; x && layer < layers; layer++) {
        pli_scope_push(net->graph, "%s.%d", family->modules->blocks, layer);
        pli_value *input = x;
        x = half_layer(net, layer, false, x, layer == layers - 1 ? kept : NULL);
        x = half_layer(net, layer, true, x, NULL);
        if (net->recompute) x = pli_recompute(x, 1, &input);
        pli_scope_pop(net->graph);
    }
    return x;
}

pli_value *trunk_final_norm(const network *net, pli_value *hidden) {
    return network_norm(net, NO_LAYER, net->config->family->modules->final_norm, hidden);
}

pli_value *trunk_hidden_states(const network *net, pli_value *kept) {
    return trunk_final_norm(net, trunk_layers(net, kept));
}

pli_status trunk_store_constants(const model_config *config, pli_store *store) {
    for (int i = 0; i < config->ropes.count; i++) {
        const rope_table *rope = config->ropes.items[i];
        pli_tensor tensor = {rope->frequencies, PLI_F32, 1, &(int64_t){rope->count}, NULL};
        TRY(pli_store_set(store, rope->name, &tensor, PLI_NO_DTYPE));
    }
    return PLI_OK;
}
