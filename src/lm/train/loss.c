/* A language model over whole rows with no cache, ending in the cross-entropy. */
#include "lm/train/loss.h"

#include "lm/models/heads.h"
#include "lm/train/batch.h"

static pli_value *keys_of(pli_step *step, pli_value *records) {
    return pli_random_bits(pli_step_key(step), pli_cast(records, PLI_I64));
}

static bool drops_any(dropout_rates rates) {
    for (int place = 0; place < DROPOUT_PLACES; place++)
        if (rates.at[place]) return true;
    return false;
}

pli_value *next_token_loss(pli_step *step, void *context) {
    const next_token_model *model = context;
    pli_graph *graph = pli_step_graph(step);
    pli_value *ids = token_batch_field(step, FIELD_IDS);
    pli_value *positions = token_batch_field(step, FIELD_POSITIONS);
    pli_value *records = token_batch_field(step, FIELD_ROW_RECORDS); /* also counts the rows */
    network net = {.graph = graph,
                   .config = model->weights->config,
                   .weights = weight_table_source(model->weights),
                   .arithmetic = model->arithmetic,
                   .kv_dtype = model->kv_dtype,
                   .imitates_cache = model->arithmetic != PLI_COMPUTE_F32,
                   .recompute = model->recompute};
    network_start(&net, PLI_KV_UNCACHED, ids, token_batch_field(step, FIELD_OFFSETS));
    net.positions = positions;
    net.lengths = token_batch_field(step, FIELD_LENGTHS);
    if (drops_any(model->dropout) && pli_step_is_training(step)) {
        net.dropout = model->dropout;
        net.row_keys = keys_of(step, records);
        pli_value *record_keys = keys_of(step, token_batch_field(step, FIELD_TOKEN_RECORDS));
        net.token_keys = pli_random_bits(record_keys, pli_cast(positions, PLI_I64));
    }
    pli_value *hidden = trunk_layers(&net, NULL);
    pli_value *predictors = token_batch_field(step, FIELD_PREDICTORS);
    if (predictors) hidden = pli_gather(hidden, 0, predictors);
    if (predictors && net.token_keys) net.token_keys = pli_gather(net.token_keys, 0, predictors);

    pli_value *targets = token_batch_field(step, FIELD_TARGETS);
    pli_step_set_targets(step, pli_sum(pli_ge(targets, pli_int(graph, 0)), 0));
    return head_loss(&net, hidden, targets);
}
