/* The heads of language models and of classifiers. */
#include "lm/network/heads.h"

#include "lm/network/decoder_classifier.h"

static pli_value *head_input(const network *net, pli_value *hidden) {
    return times(trunk_final_norm(net, hidden), net->config->logit_scale);
}

pli_value *head_logits(const network *net, pli_value *hidden) {
    const model_config *config = net->config;
    if (config->family->logits) return config->family->logits(net, hidden);
    if (!config->family->modules->head) return hidden;
    pli_value *logits = network_linear(net, IN_HEAD, config->family->modules->head, WEIGHT_HEAD,
                                       head_input(net, hidden), config->vocabulary, false);
    double cap = config->logit_soft_cap;
    return cap ? times(pli_tanh(times(logits, 1 / cap)), cap) : logits;
}

/* Gives the operands of the fused loss, or false if the logits are more than one product. Adding an
 * adapter's factors to the matrix would unpack it. */
static bool fuse_head(const network *net, pli_value *hidden, pli_value **x, pli_value **weight) {
    const model_config *config = net->config;
    if (!config->family->modules->head) return false;
    weight_spec spec = network_describe(net, IN_HEAD, config->family->modules->head, WEIGHT_HEAD,
                                        config->vocabulary, config->width);
    if (config->logit_soft_cap || network_has_lora(net, &spec)) return false;
    *x = head_input(net, hidden);
    *weight = network_declare(net, spec);
    if (network_runs_in_bf16(net, &spec))
        *x = pli_cast(*x, PLI_BF16), *weight = pli_cast(*weight, PLI_BF16);
    return true;
}

pli_value *head_log_probs(const network *net, pli_value *hidden, pli_value *targets) {
    pli_value *x, *weight;
    if (fuse_head(net, hidden, &x, &weight)) return pli_linear_log_probs(x, weight, NULL, targets);
    return pli_log_probs(head_logits(net, hidden), targets);
}

/* A loop's gradient computes each iteration again, so logits exist for one chunk at a time. The
 * chunks are equal, and the last is filled up with the last token. */
static pli_value *log_probs_by_chunks(const network *net, pli_value *hidden, pli_value *targets) {
    enum { CHUNK_TOKENS = 192 };
    if (!net->config->family->modules->head) return head_log_probs(net, hidden, targets);
    pli_graph *graph = net->graph;
    pli_value *zero = pli_int(graph, 0), *one = pli_int(graph, 1), *tokens = pli_dim(hidden, 0);
    pli_value *last = pli_sub(tokens, one);
    pli_value *chunks = pli_add(pli_floor_div(last, pli_int(graph, CHUNK_TOKENS)), one);
    pli_value *size = pli_add(pli_floor_div(pli_max(last, zero), pli_max(chunks, one)), one);

    pli_value *first = pli_mul(pli_loop_begin(chunks, NULL), size);
    pli_value *rows = pli_min(pli_add(pli_arange(zero, size), first), last);
    network chunk = network_at_tokens(net, rows);
    pli_variable *all = pli_collect(
        head_log_probs(&chunk, pli_gather(hidden, 0, rows), pli_gather(targets, 0, rows)));
    pli_loop_end(graph);
    return pli_gather(pli_flatten(pli_read(all), 0, 1), 0, pli_arange(zero, tokens));
}

pli_value *head_loss(const network *net, pli_value *hidden, pli_value *targets, pli_value *weights,
                     pli_value **log_probs) {
    pli_value *x, *weight, *unwanted;
    if (!log_probs) log_probs = &unwanted;
    if (fuse_head(net, hidden, &x, &weight))
        return pli_linear_cross_entropy_with_log_probs(x, weight, NULL, targets, weights,
                                                       log_probs);
    *log_probs = log_probs_by_chunks(net, hidden, targets);
    return pli_neg(pli_sum(weights ? pli_mul(*log_probs, weights) : *log_probs, 0));
}

pli_value *head_classify(const network *net) {
    const model_config *config = net->config;
    if (!config->family->classify) return decoder_classify(net);
    pli_value *firsts = pli_slice(net->offsets, 0, NULL, pli_int(net->graph, -1), 1);
    if (config->classifies_all_tokens) firsts = NULL;
    pli_value *hidden = net->token_keys ? only_tokens(firsts, trunk_hidden_states(net, NULL))
                                        : trunk_hidden_states(net, firsts);
    network by_row = *net; /* whose dropout has a key for each row */
    by_row.token_keys = net->row_keys;
    return config->family->classify(&by_row, hidden);
}
