/* Pooling ragged rows, and the modules that follow, as a graph. */
#include "lm/network/sentence.h"

#include "lm/network/trunk.h"

#include <math.h>

/* Each is i64[rows]. A row's tokens from `first` up to `end` are pooled. */
typedef struct {
    pli_value *start, *first, *end;
} row_bounds;

static row_bounds bounds_of(const network *net, pli_value *skipped) {
    row_bounds rows = {.start = pli_slice(net->offsets, 0, NULL, pli_int(net->graph, -1), 1),
                       .end = pli_slice(net->offsets, 0, pli_int(net->graph, 1), NULL, 1)};
    rows.first = skipped ? pli_min(pli_add(rows.start, skipped), rows.end) : rows.start;
    return rows;
}

static pli_value *as_column(pli_value *x) { return pli_unsqueeze(x, 1); }

static pli_value *zeros(const network *net, pli_dtype dtype, int rank, pli_value *const *sizes) {
    return pli_full(pli_int(net->graph, 0), dtype, rank, sizes);
}

/* Tokens are added in order, so a row's sum is the same in any batch. */
static pli_value *pool_sum(const network *net, pooling_mode mode, row_bounds rows,
                           pli_value *hidden) {
    pli_value *row = network_row_of_each_token(net), *count = pli_dim(rows.end, 0);
    pli_value *token = pli_arange(pli_int(net->graph, 0), pli_dim(hidden, 0));
    pli_value *weights = pli_cast(pli_ge(token, pli_gather(rows.first, 0, row)), PLI_F32);
    if (mode == POOL_WEIGHTED_MEAN) {
        pli_value *position = pli_sub(token, pli_gather(rows.start, 0, row));
        weights = pli_mul(weights, pli_add(position, pli_int(net->graph, 1)));
    }
    pli_value *sums = pli_index_add(zeros(net, PLI_F32, PLI_VALUES(count, pli_dim(hidden, 1))), 0,
                                    row, pli_mul(hidden, as_column(weights)));
    pli_value *total = pli_index_add(zeros(net, PLI_F32, PLI_VALUES(count)), 0, row, weights);
    total = pli_max(total, pli_float(net->graph, 1e-9));
    return pli_div(sums, as_column(mode == POOL_MEAN_SQRT_LEN ? pli_sqrt(total) : total));
}

pli_value *sentence_mean_pool(const network *net, pli_value *hidden) {
    return pool_sum(net, POOL_MEAN, bounds_of(net, NULL), hidden);
}

/* Each row is read as far as the longest could be. The gather fuses, so nothing is padded. */
static pli_value *pool_max(const network *net, row_bounds rows, pli_value *hidden) {
    pli_graph *graph = net->graph;
    pli_value *longest = pli_min(pli_dim(hidden, 0), pli_int(graph, net->config->positions));
    pli_value *tokens = pli_add(as_column(rows.first), pli_arange(pli_int(graph, 0), longest));
    pli_value *inside = pli_lt(tokens, as_column(rows.end));
    pli_value *values = pli_gather(hidden, 0, pli_where(inside, tokens, as_column(rows.start)));
    return pli_amax(pli_where(pli_unsqueeze(inside, 2), values, pli_float(graph, -INFINITY)), 1);
}

/* If the prompt is all of a row, its first token is taken after all, and its last is zeros. */
static pli_value *single_token(const network *net, pooling_mode mode, row_bounds rows) {
    if (mode == POOL_LAST_TOKEN) return pli_sub(rows.end, pli_int(net->graph, 1));
    return pli_where(pli_lt(rows.first, rows.end), rows.first, rows.start);
}

/* `hidden` is NULL if no other mode needs all tokens, and the last layer then spares the rest. */
static pli_value *pool(const network *net, pooling_mode mode, row_bounds rows, pli_value *hidden) {
    if (mode == POOL_MAX) return pool_max(net, rows, hidden);
    if (mode != POOL_CLS && mode != POOL_LAST_TOKEN) return pool_sum(net, mode, rows, hidden);
    pli_value *tokens = single_token(net, mode, rows);
    pli_value *x = hidden ? only_tokens(tokens, hidden) : trunk_hidden_states(net, tokens);
    if (mode == POOL_CLS) return x;
    return pli_where(as_column(pli_lt(rows.first, rows.end)), x, pli_float(net->graph, 0));
}

/* ---- The modules ---- */

typedef struct {
    char text[WEIGHT_NAME_BYTES];
} part_name;

static part_name part_of(const sentence_module *module, const char *part) {
    part_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", module->folder, part);
    return name;
}

static pli_value *dense(const network *net, const sentence_module *module, pli_value *x) {
    pli_value *y = network_linear(net, IN_HEAD, part_of(module, "linear").text, WEIGHT_OUTPUT, x,
                                  module->width, module->biased);
    if (module->activation) y = module->activation(y);
    if (!module->residual) return y;
    int64_t width = 0;
    if (x && pli_constant_size(pli_dim(x, 1), &width) && width != module->width)
        x = network_linear(net, IN_HEAD, part_of(module, "residual").text, WEIGHT_OUTPUT, x,
                           module->width, false);
    return pli_add(y, x);
}

static pli_value *layer_norm(const network *net, const sentence_module *module, pli_value *x) {
    part_name name = part_of(module, "norm");
    pli_value *gain = network_declare(
        net, network_describe(net, IN_HEAD, name.text, WEIGHT_GAIN, module->width, 0));
    pli_value *bias = network_declare(
        net, network_describe(net, IN_HEAD, name.text, WEIGHT_BIAS, module->width, 0));
    return pli_layer_norm(x, gain, bias, 1e-5);
}

static pli_value *normalize(const network *net, pli_value *x) {
    pli_value *squares = pli_max(pli_sum(pli_mul(x, x), 1), pli_float(net->graph, 1e-24));
    return pli_div(x, as_column(pli_sqrt(squares)));
}

static pli_value *apply_module(const network *net, const sentence_module *module, int index,
                               pli_value *x) {
    switch (module->kind) {
    case MODULE_DENSE: return dense(net, module, x);
    case MODULE_LAYER_NORM: return layer_norm(net, module, x);
    case MODULE_NORMALIZE: return normalize(net, x);
    default:
        if (!net->row_keys || !module->dropout) return x;
        return pli_dropout(x, pli_float(net->graph, module->dropout),
                           pli_random_bits(net->row_keys, pli_int(net->graph, INT32_MIN + index)));
    }
}

pli_value *sentence_embed(const network *net, const sentence_config *sentence,
                          pli_value *prompt_lengths) {
    const pooling_mode *modes = sentence->pooling.items;
    row_bounds rows = bounds_of(net, sentence->skips_prompt ? prompt_lengths : NULL);
    bool needs_one_token = sentence->pooling.count == 1 && !net->token_keys &&
                           (modes[0] == POOL_CLS || modes[0] == POOL_LAST_TOKEN);
    pli_value *hidden = needs_one_token ? NULL : trunk_hidden_states(net, NULL), *x = NULL;
    for (int i = 0; i < sentence->pooling.count; i++) {
        pli_value *part = pool(net, modes[i], rows, hidden);
        x = i ? pli_concat(1, PLI_VALUES(x, part)) : part;
    }
    network by_row = *net; /* whose dropout has a key for each row */
    by_row.token_keys = net->row_keys;
    for (int i = 0; i < sentence->modules.count; i++)
        x = apply_module(&by_row, &sentence->modules.items[i], i, x);
    return x;
}
