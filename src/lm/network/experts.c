/* Tokens are sorted by expert, so that each projection is one grouped matmul over packed weights.
 */
#include "lm/network/experts.h"

#include <stdio.h>
#include <string.h>

enum { MOST_EXPERTS = 1 << 16 };

void experts_configure(model_config *config, settings_file *file, int count, int active) {
    const json_t *root = file->root;
    const char *key = settings_value(root, "num_experts") ? "num_experts" : "num_local_experts";
    config->experts.count = settings_int(file, root, key, count, 1);
    config->experts.active = settings_int(file, root, "num_experts_per_tok", active, 1);
    if (config->experts.count > MOST_EXPERTS)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "%s is %d, and the limit is %d", key,
                      config->experts.count, MOST_EXPERTS);
    if (config->experts.active > config->experts.count)
        settings_fail(file, PLI_ERROR_FORMAT, "num_experts_per_tok (%d) is more than %s (%d)",
                      config->experts.active, key, config->experts.count);
    if (settings_flag(file, root, "output_router_logits", false) &&
        settings_real(file, root, "router_aux_loss_coef", 0.001, 0) > 0)
        config->untrainable = "output_router_logits, which adds a load-balancing loss,";
}

typedef struct {
    pli_value *experts, *weights; /* [tokens, active] */
} routes;

/* The router runs in f32, since rounding would change which experts are chosen. */
static routes route(const network *net, int layer, pli_value *x) {
    const model_config *config = net->config;
    network exact = *net;
    exact.arithmetic = PLI_COMPUTE_F32;
    pli_value *logits = network_linear(&exact, layer, config->family->modules->experts.router,
                                       WEIGHT_ROUTER, x, config->experts.count, false);
    pli_value *experts = pli_top_k(logits, 1, pli_int(net->graph, config->experts.active), true);
    if (config->experts.normalized)
        return (routes){experts, pli_softmax(pli_gather_along(logits, 1, experts), 1)};
    return (routes){experts, pli_gather_along(pli_softmax(logits, 1), 1, experts)};
}

static weight_spec describe_stack(const network *net, int layer, const char *projection,
                                  int64_t out, int64_t in) {
    const model_config *config = net->config;
    char module[WEIGHT_NAME_BYTES];
    snprintf(module, sizeof module, "%s.%s", config->family->modules->experts.list, projection);
    weight_spec stack =
        network_describe(net, layer, module, WEIGHT_EXPERTS, config->experts.count * out, in);
    stack.stacked = config->experts.count;
    stack.number_at = (int)(strlen(stack.name) - strlen(".weight") - strlen(projection));
    return stack;
}

static pli_value *project(const network *net, weight_spec stack, pli_value *x, pli_value *offsets) {
    pli_value *weights = network_declare(net, stack);
    if (network_runs_in_bf16(net, &stack))
        x = pli_cast(x, PLI_BF16), weights = pli_cast(weights, PLI_BF16);
    return pli_grouped_matmul(x, weights, offsets);
}

/* x has one row for each route, sorted by expert. */
static pli_value *run_experts(const network *net, int layer, pli_value *x, pli_value *offsets) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    int64_t outer = config->width, inner = config->experts.width;
    weight_spec gate = describe_stack(net, layer, modules->experts.gate, inner, outer);
    weight_spec up = describe_stack(net, layer, modules->experts.up, inner, outer);
    weight_spec down = describe_stack(net, layer, modules->experts.down, outer, inner);
    pli_value *gates = config->activation(project(net, gate, x, offsets));
    return project(net, down, pli_mul(gates, project(net, up, x, offsets)), offsets);
}

pli_value *experts_block(const network *net, int layer, pli_value *x, pli_value *kept) {
    pli_graph *graph = net->graph;
    x = only_tokens(kept, x);
    routes chosen = route(net, layer, x);
    pli_value *order, *offsets, *places;
    if (pli_group_by(chosen.experts, pli_int(graph, net->config->experts.count), &order, &offsets,
                     &places) != PLI_OK)
        return NULL;
    pli_value *tokens = pli_floor_div(order, pli_int(graph, net->config->experts.active));
    pli_value *results = run_experts(net, layer, pli_gather(x, 0, tokens), offsets);
    /* Gathering fixes the order of each token's sum, whatever else is in the batch. */
    pli_value *by_token = pli_gather(results, 0, places); /* [tokens, active, width] */
    return pli_sum(pli_mul(by_token, pli_unsqueeze(chosen.weights, 2)), 1);
}
