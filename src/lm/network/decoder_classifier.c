/* One linear layer on each row's last token that is not padding. */
#include "lm/network/decoder_classifier.h"

#include "lm/network/trunk.h"

/* The tokens that count are numbered from 1 through the whole step, so the count at a row's end
 * is the number of its last one. A row of nothing but padding gives its first token. */
static pli_value *last_real_tokens(const network *net) {
    pli_graph *graph = net->graph;
    pli_value *zero = pli_int(graph, 0), *one = pli_int(graph, 1), *tokens = pli_dim(net->ids, 0);
    pli_value *is_real = pli_ne(net->ids, pli_int(graph, net->config->unclassified_id));
    pli_value *so_far = pli_cumsum(pli_cast(is_real, PLI_I64), 0);
    pli_value *by_number =
        pli_index_add(pli_full(zero, PLI_I64, PLI_VALUES(pli_add(tokens, one))), 0, so_far,
                      pli_where(is_real, pli_arange(zero, tokens), zero));
    pli_value *lasts = pli_sub(pli_slice(net->offsets, 0, one, NULL, 1), one);
    pli_value *starts = pli_slice(net->offsets, 0, NULL, pli_int(graph, -1), 1);
    return pli_max(pli_gather(by_number, 0, pli_gather(so_far, 0, lasts)), starts);
}

pli_value *decoder_classify(const network *net) {
    pli_value *tokens = last_real_tokens(net);
    pli_value *hidden = net->token_keys ? only_tokens(tokens, trunk_hidden_states(net, NULL))
                                        : trunk_hidden_states(net, tokens);
    network by_row = *net; /* whose dropout has a key for each row */
    by_row.token_keys = net->row_keys;
    return network_linear(&by_row, IN_HEAD, "score", WEIGHT_OUTPUT, hidden, net->config->labels,
                          false);
}
