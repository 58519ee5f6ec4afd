/* What every kind of layer does in a graph: it checks its arguments, and takes its turn. */
#include "base/tensor.h"
#include "nn/kv/graph.h"

#include <string.h>

bool kv_enter(const pli_kv *kv, const char *function, const char *layer) {
    pli_scope_push(kv->graph, "%s%s%s%s", function, layer ? "(" : "", layer ? layer : "",
                   layer ? ")" : "");
    if (kv->advances == 0) pli_graph_fail(kv->graph, "call pli_kv_advance first");
    return pli_graph_status(kv->graph) == PLI_OK;
}

kv_layer *kv_find_layer(const pli_kv *kv, const char *name) {
    for (kv_layer *layer = kv->layers; name && layer; layer = layer->next)
        if (strcmp(layer->name, name) == 0) return layer;
    return NULL;
}

static kv_layer *find_or_add_layer(pli_kv *kv, const char *name, bool recurrent) {
    kv_layer *layer = kv_find_layer(kv, name);
    if (layer) return layer;
    layer = pli_graph_allocate(kv->graph, sizeof *layer + strlen(name) + 1);
    if (!layer) return NULL;
    memcpy(layer->name, name, strlen(name));
    layer->recurrent = recurrent;
    layer->next = kv->layers;
    return kv->layers = layer;
}

static const char *take_turn(const pli_kv *kv, kv_layer *layer, bool recurrent) {
    if (!layer) return "the layer needs a name";
    if (++layer->advances > kv->advances)
        return "this layer has run since the latest pli_kv_advance; give each layer a name of its "
               "own";
    if (layer->advances < kv->advances)
        return "this layer did not run after an earlier pli_kv_advance";
    if (layer->old_state) return "pli_kv_set_state did not follow this layer's last pli_kv_state";
    return layer->recurrent == recurrent ? NULL : "a layer keeps keys or a state, and not both";
}

kv_layer *kv_claim_layer(pli_kv *kv, const char *name, bool recurrent) {
    if (pli_block_depth(kv->graph) != kv->tokens.depth)
        pli_graph_fail(kv->graph, "a layer must run in the same loop or condition as its "
                                  "pli_kv_advance");
    kv_layer *layer = name && *name ? find_or_add_layer(kv, name, recurrent) : NULL;
    const char *fault = take_turn(kv, layer, recurrent);
    if (fault) pli_graph_fail(kv->graph, "%s", fault);
    return fault ? NULL : layer;
}

void kv_commit_if_complete(const pli_kv *kv) {
    for (const kv_layer *layer = kv->layers; layer; layer = layer->next)
        if (layer->advances != kv->advances || layer->old_state) return;
    if (kv->lengths) pli_write(kv->lengths, kv->tokens.lengths);
}

pli_value *kv_read_tokens(const pli_kv *kv, const char *name, pli_value *x, int trailing) {
    const kv_tokens *tokens = &kv->tokens;
    bool fits = pli_graph_of(x) == kv->graph && pli_rank(x) == tokens->rank + trailing &&
                dtype_is_real(pli_dtype_of(x));
    for (int axis = 0; fits && axis < tokens->rank; axis++) {
        pli_value *same = pli_eq(pli_dim(x, axis), tokens->shape[axis]);
        fits = pli_prove(same) != PLI_NO;
        if (fits) pli_require(same, "the tokens of a layer and of pli_kv_advance");
    }
    if (fits) return kv_without_padding(tokens, kv_with_rows(tokens, x));
    return pli_graph_fail(
        kv->graph,
        "%s must be floats, with the %d leading axes that pli_kv_advance was given and then %s",
        name, tokens->rank, trailing == 1 ? "channels" : "heads and their size");
}
