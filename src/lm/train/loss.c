/* A model over whole rows with no cache, and what each task makes of its result. */
#include "lm/train/loss.h"

#include "lm/network/custom.h"
#include "lm/network/heads.h"
#include "lm/train/batch.h"

#include <math.h>

static pli_value *keys_of(pli_step *step, pli_value *records) {
    return pli_random_bits(pli_step_key(step), pli_cast(records, PLI_I64));
}

bool loss_has_dropout(const loss_definition *loss) {
    for (int place = 0; place < DROPOUT_PLACES; place++)
        if (loss->dropout.at[place]) return true;
    const pli_train_options *options = loss->options;
    if (options->task != PLI_TRAIN_EMBEDDER || (options->dropout.set && !options->dropout.value))
        return false;
    const sentence_config *sentence = &loss->model->sentence;
    for (int i = 0; i < sentence->modules.count; i++)
        if (sentence->modules.items[i].dropout) return true;
    return false;
}

/* Only attention can read another row's tokens, and each token's values must follow from the ids
 * before it, and not from its record's length or random numbers. */
bool loss_shares_prefixes(const loss_definition *loss) {
    const model_config *config = &loss->model->config;
    for (int layer = 0; layer < config->layer_count; layer++)
        if (config->layers[layer].is_recurrent) return false;
    return !config->long_after && !custom_definition(config) && !loss_has_dropout(loss);
}

static network start_network(pli_step *step, const loss_definition *loss, bool is_scored) {
    const pli_train_options *options = loss->options;
    pli_value *ids = token_batch_field(step, FIELD_IDS);
    pli_value *positions = token_batch_field(step, FIELD_POSITIONS);
    pli_value *records = token_batch_field(step, FIELD_ROW_RECORDS); /* also counts the rows */
    network net = {.graph = pli_step_graph(step),
                   .config = &loss->model->config,
                   .weights = weight_table_source(&loss->model->weights),
                   .arithmetic = options->compute,
                   .kv_dtype = loss->model->cache_dtype,
                   .imitates_cache = is_scored || (options->compute != PLI_COMPUTE_F32 &&
                                                   options->task == PLI_TRAIN_LANGUAGE_MODEL),
                   .recompute = options->recompute};
    network_start(&net, PLI_KV_UNCACHED, ids, token_batch_field(step, FIELD_OFFSETS));
    net.positions = positions;
    net.lengths = token_batch_field(step, FIELD_LENGTHS);
    net.types = token_batch_field(step, FIELD_TYPES);
    bool is_as_trained = pli_step_is_training(step) || loss->policy == POLICY_AS_TRAINED;
    if (loss_has_dropout(loss) && is_as_trained) {
        net.dropout = loss->dropout;
        net.row_keys = keys_of(step, records);
        pli_value *record_keys = keys_of(step, token_batch_field(step, FIELD_TOKEN_RECORDS));
        net.token_keys = pli_random_bits(record_keys, pli_cast(positions, PLI_I64));
    }
    return net;
}

static pli_value *next_token_loss(pli_step *step, const network *net) {
    pli_value *hidden = trunk_layers(net, NULL);
    pli_value *predictors = token_batch_field(step, FIELD_PREDICTORS);
    pli_value *targets = token_batch_field(step, FIELD_TARGETS);
    pli_step_set_targets(step, pli_sum(pli_ge(targets, pli_int(net->graph, 0)), 0));
    network head = network_at_tokens(net, predictors);
    return head_loss(&head, only_tokens(predictors, hidden), targets, NULL, NULL);
}

/* Gives the loss of the targets with a weight, or of the rest, and reports their log-probabilities.
 */
static pli_value *score_targets(pli_step *step, const network *net, pli_value *hidden,
                                bool weighted) {
    pli_value *predictors =
        token_batch_field(step, weighted ? FIELD_PREDICTORS : FIELD_SCORED_PREDICTORS);
    pli_value *targets = token_batch_field(step, weighted ? FIELD_TARGETS : FIELD_SCORED_TARGETS);
    pli_value *weights = weighted ? token_batch_field(step, FIELD_WEIGHTS) : NULL, *logprobs;
    network head = network_at_tokens(net, predictors);
    pli_value *sum =
        head_loss(&head, pli_gather(hidden, 0, predictors), targets, weights, &logprobs);
    pli_step_statistic(step, weighted ? "logprobs" : "scored_logprobs", logprobs);
    return sum;
}

static pli_value *scored_loss(pli_step *step, network net, const loss_definition *loss) {
    weight_table *table = &loss->model->weights;
    model_config base = *net.config;
    if (loss->policy == POLICY_REFERENCE) {
        base.vocabulary = (int)weight_table_embedding(table)->spec.shape[0];
        net.config = &base;
        net.weights = weight_table_base_source(table);
    }
    if (loss_shares_prefixes(loss)) {
        net.key_tokens = token_batch_field(step, FIELD_KEY_TOKENS);
        net.key_offsets = token_batch_field(step, FIELD_KEY_OFFSETS);
    }
    pli_step_set_targets(step, pli_sum(token_batch_field(step, FIELD_DIVISOR), 0));
    pli_value *hidden = trunk_layers(&net, NULL);
    pli_value *sum = score_targets(step, &net, hidden, true);
    score_targets(step, &net, hidden, false);
    return sum;
}

/* Each argument has one value for each record. `is_right` may be NULL. */
static pli_value *sum_over_records(pli_step *step, pli_value *losses, pli_value *is_right) {
    pli_step_set_targets(step, pli_dim(losses, 0));
    if (is_right && !pli_step_is_training(step))
        pli_step_statistic(step, "right", pli_sum(pli_cast(is_right, PLI_F32), 0));
    return pli_sum(losses, 0);
}

static pli_value *choice_loss(pli_step *step, pli_value *logits, pli_value *targets) {
    pli_value *chosen = pli_cast(pli_argmax(logits, 1), PLI_I32);
    return sum_over_records(step, pli_cross_entropy(logits, targets), pli_eq(chosen, targets));
}

/* log(1 + exp(x)) - x y. The two sides are written apart, so that nothing overflows and the slope
 * at zero is right. */
static pli_value *binary_cross_entropy(pli_graph *graph, pli_value *x, pli_value *y) {
    pli_value *zero = pli_float(graph, 0), *is_positive = pli_gt(x, zero);
    pli_value *small = pli_exp(pli_where(is_positive, pli_neg(x), x));
    pli_value *softplus =
        pli_add(pli_where(is_positive, x, zero), pli_log(pli_add(small, pli_float(graph, 1))));
    return pli_sub(softplus, pli_mul(x, y));
}

static pli_value *classifier_loss(pli_step *step, const network *net, pli_problem_type problem) {
    pli_graph *graph = net->graph;
    pli_value *logits =
        pli_gather(head_classify(net), 0, token_batch_field(step, FIELD_PREDICTORS));
    if (problem == PLI_PROBLEM_SINGLE_LABEL)
        return choice_loss(step, logits, token_batch_field(step, FIELD_TARGETS));
    pli_value *wanted = token_batch_values(step, net->config->labels);
    if (problem == PLI_PROBLEM_REGRESSION) {
        pli_value *error = pli_sub(logits, wanted);
        return sum_over_records(step, pli_mean(pli_mul(error, error), 1), NULL);
    }
    pli_value *mistakes =
        pli_ne(pli_gt(logits, pli_float(graph, 0)), pli_gt(wanted, pli_float(graph, 0.5)));
    return sum_over_records(step, pli_mean(binary_cross_entropy(graph, logits, wanted), 1),
                            pli_eq(pli_sum(mistakes, 1), pli_int(graph, 0)));
}

/* Each anchor chooses its positive among all the documents of the batch, by cosine similarity. */
static pli_value *ranking_loss(pli_step *step, const network *net, const loss_definition *loss) {
    pli_value *x =
        sentence_embed(net, &loss->model->sentence, token_batch_field(step, FIELD_PROMPT_LENGTHS));
    pli_value *squares = pli_max(pli_sum(pli_mul(x, x), 1), pli_float(net->graph, 1e-24));
    x = pli_div(x, pli_unsqueeze(pli_sqrt(squares), 1));
    pli_value *anchors = pli_gather(x, 0, token_batch_field(step, FIELD_PREDICTORS));
    pli_value *documents = pli_gather(x, 0, token_batch_field(step, FIELD_DOCUMENTS));
    pli_value *cosines = pli_matmul(anchors, pli_transpose(documents, 0, 1));
    /* A rank may have no documents, and a softmax needs a column. This one is never chosen. */
    pli_value *logits = pli_pad(times(cosines, loss->options->scale), 1, pli_int(net->graph, 0),
                                pli_int(net->graph, 1), pli_float(net->graph, -INFINITY));
    return choice_loss(step, logits, token_batch_field(step, FIELD_TARGETS));
}

pli_value *task_loss(pli_step *step, void *context) {
    const loss_definition *loss = context;
    bool is_scored =
        loss->options->task == PLI_TRAIN_LANGUAGE_MODEL && token_batch_field(step, FIELD_DIVISOR);
    network net = start_network(step, loss, is_scored);
    if (is_scored) return scored_loss(step, net, loss);
    switch (loss->options->task) {
    case PLI_TRAIN_CLASSIFIER: return classifier_loss(step, &net, loss->options->problem_type);
    case PLI_TRAIN_EMBEDDER: return ranking_loss(step, &net, loss);
    default: return next_token_loss(step, &net);
    }
}
