/* Finds the tokens and keys of attention's rows, and applies soft caps, masks, biases and
 * dropout to scores. */
#include "kernels/attention_rows.h"

attention_row describe_row(const kernel_problem *problem, int64_t index) {
    const strided *query_offsets = optional_operand(problem, ATTENTION_QUERY_OFFSETS);
    const strided *key_offsets = optional_operand(problem, ATTENTION_KEY_OFFSETS);
    const strided *key_lengths = optional_operand(problem, ATTENTION_KEY_LENGTHS);
    attention_row row = {.index = index,
                         .batch = index,
                         .tokens = problem->operands[ATTENTION_QUERIES].shape[1],
                         .keys = problem->operands[ATTENTION_KEYS].shape[1]};
    if (query_offsets) {
        row.batch = 0;
        row.first_token = list_entry(query_offsets, index);
        row.tokens = list_entry(query_offsets, index + 1) - row.first_token;
    }
    if (key_offsets) {
        row.first_key = list_entry(key_offsets, index);
        row.keys = list_entry(key_offsets, index + 1) - row.first_key;
    }
    if (key_lengths) row.keys = list_entry(key_lengths, index);
    return row;
}

static const void *entries_for(const strided *x, attention_query query, int64_t key) {
    if (!x->data) return NULL;
    return element_at(x->data, x->dtype,
                      query.row->batch * x->strides[0] + query.head * x->strides[1] +
                          query.token * x->strides[2] +
                          (query.row->first_key + key) * x->strides[3]);
}

int find_bias_runs(const kernel_problem *problem, attention_query query, key_range range,
                   bias_run runs[BIAS_RUNS]) {
    const int64_t width = problem->operands[ATTENTION_POSITION_BIAS].shape[2],
                  first = position_in_row(query.row, query.token) - width / 2,
                  edges[BIAS_RUNS + 1] = {range.begin, first, first + width, range.end};
    int count = 0;
    for (int i = 0; i < BIAS_RUNS; i++) {
        const key_range keys = {int_max(edges[i], range.begin), int_min(edges[i + 1], range.end)};
        if (keys.begin < keys.end)
            runs[count++] =
                (bias_run){keys, int_min(int_max(keys.begin - first, 0), width - 1), i == 1};
    }
    return count;
}

static void add_position_bias(const isa *set, const kernel_problem *problem, attention_query query,
                              key_range range, float *scores, float scale) {
    const strided *table = &problem->operands[ATTENTION_POSITION_BIAS];
    const float *entries = (const float *)table->data + query.row->index * table->strides[0] +
                           query.head * table->strides[1];
    bias_run runs[BIAS_RUNS];
    for (int i = 0, count = find_bias_runs(problem, query, range, runs); i < count; i++)
        set->mask_scores(scores + runs[i].keys.begin % KEY_TILE,
                         runs[i].keys.end - runs[i].keys.begin, scale,
                         &(score_masks){.bias = entries + runs[i].entry * table->strides[2],
                                        .bias_stride = runs[i].step * table->strides[2]});
}

/* Applies the soft cap, the biases and the mask to the scores of `keys`, and returns the factor
 * that is still to be applied. */
static float modify_scores(const isa *set, const kernel_problem *problem, attention_query query,
                           key_range keys, float *scores) {
    const strided *mask = &problem->operands[ATTENTION_MASK],
                  *bias = &problem->operands[ATTENTION_BIAS];
    float scale = scalar_operand(problem, ATTENTION_SCALE), *seen = scores + keys.begin % KEY_TILE;
    if (optional_operand(problem, ATTENTION_SOFT_CAP)) {
        set->scaled_tanh(seen, seen, soft_cap_factor(problem), keys.end - keys.begin);
        scale = scalar_operand(problem, ATTENTION_SOFT_CAP);
    }
    if (optional_operand(problem, ATTENTION_POSITION_BIAS)) {
        add_position_bias(set, problem, query, keys, scores, scale);
        scale = 1;
    }
    if (!mask->data && !bias->data) return scale;
    set->mask_scores(seen, keys.end - keys.begin, scale,
                     &(score_masks){entries_for(mask, query, keys.begin),
                                    entries_for(bias, query, keys.begin), mask->strides[3],
                                    bias->strides[3]});
    return 1;
}

void masked_scores(const isa *set, const kernel_problem *problem, const query_cursor *first,
                   int count, key_range range, float *scores, score_row *restrict rows) {
    const int64_t base = range.begin / KEY_TILE * KEY_TILE;
    const float scale = scalar_operand(problem, ATTENTION_SCALE);
    int64_t token = first->token, heads = first->first_head + first->heads - first->head;
    for (int i = 0; i < count; token++, heads = first->heads) {
        key_range own = common_keys(visible_keys(problem, first->row, token, token), range);
        if (own.begin >= own.end) own = (key_range){base, base};
        for (; heads > 0 && i < count; heads--, i++)
            rows[i] = (score_row){scores + i * LEFT_STRIDE,
                                  scale,
                                  NULL,
                                  (int)(own.begin - base),
                                  (int)(own.end - base),
                                  (int)(range.begin - base),
                                  (int)(range.end - base)};
    }
    if (!optional_operand(problem, ATTENTION_SOFT_CAP) &&
        !optional_operand(problem, ATTENTION_POSITION_BIAS) &&
        !optional_operand(problem, ATTENTION_MASK) && !optional_operand(problem, ATTENTION_BIAS))
        return;
    query_cursor at = *first;
    for (int i = 0; i < count; i++)
        rows[i].scale =
            modify_scores(set, problem, take_query(&at),
                          (key_range){base + rows[i].first, base + rows[i].last}, rows[i].scores);
}

void drop_weights(const isa *set, const kernel_problem *problem, query_cursor at, int count,
                  key_range range, float *weights) {
    for (int i = 0; i < count; i++) {
        const attention_query query = take_query(&at);
        const int64_t counter =
            wrap_add(wrap_mul(query.head, DROPOUT_HEAD_STRIDE),
                     wrap_mul(position_in_row(at.row, query.token), DROPOUT_QUERY_STRIDE));
        set->drop(weights + i * LEFT_STRIDE + range.begin % KEY_TILE, range.end - range.begin,
                  dropout_rate(problem),
                  list_entry(&problem->operands[ATTENTION_DROPOUT_KEYS], at.row->index),
                  wrap_add(counter, range.begin));
    }
}
