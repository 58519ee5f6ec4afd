/* The dense MLP, plain or gated. */
#include "lm/network/blocks.h"

static pli_value *widen(const network *net, int layer, const char *module, pli_value *x,
                        int64_t width) {
    return network_linear(net, layer, module, WEIGHT_LINEAR, x, width, net->config->mlp_bias);
}

static pli_value *activations(const network *net, int layer, pli_value *x) {
    const family_modules *modules = net->config->family->modules;
    activation_function *activate = net->config->activation;
    int64_t width = net->config->mlp_width;
    if (modules->gate_up) {
        pli_value *both = widen(net, layer, modules->gate_up, x, 2 * width);
        pli_value *gate = activate(columns_of(both, 0, width));
        return pli_mul(gate, columns_of(both, width, width));
    }
    if (!modules->gate) return activate(widen(net, layer, modules->up, x, width));
    pli_value *gate = activate(widen(net, layer, modules->gate, x, width));
    return pli_mul(gate, widen(net, layer, modules->up, x, width));
}

pli_value *mlp_block(const network *net, int layer, pli_value *x, pli_value *kept) {
    const model_config *config = net->config;
    pli_value *inner = activations(net, layer, only_tokens(kept, x));
    inner = network_drop(net, DROP_WITHIN_MLP, -1 - layer, inner);
    return network_linear(net, layer, config->family->modules->down, WEIGHT_RESIDUAL, inner,
                          config->width, config->mlp_bias);
}
