/* Rows, masks, biases and dropout. */
#include "kernels/attention_rows.h"

#include <math.h>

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

static const void *entries_for(const strided *x, attention_query query) {
    return element_at(x->data, x->dtype,
                      query.row->batch * x->strides[0] + query.head * x->strides[1] +
                          query.token * x->strides[2] + query.row->first_key * x->strides[3]);
}

softmax_part weigh_scores(const isa *set, const kernel_problem *problem, attention_query query,
                          key_range range, float *scores, const float *log_sum) {
    const strided *mask = optional_operand(problem, ATTENTION_MASK),
                  *bias = optional_operand(problem, ATTENTION_BIAS);
    int64_t tile = range.begin / KEY_TILE, base = tile * KEY_TILE;
    key_range own = within_tile(visible_keys(problem, query.row, query.token, query.token), tile);
    if (own.begin >= own.end) own = (key_range){base, base};
    float scale = *(const float *)problem->operands[ATTENTION_SCALE].data;
    if (mask || bias) {
        const uint8_t *allowed = mask ? entries_for(mask, query) : NULL;
        const float *terms = bias ? entries_for(bias, query) : NULL;
        for (int64_t key = own.begin; key < own.end; key++) {
            float term = terms ? terms[key * bias->strides[3]] : 0;
            bool masked = term == -INFINITY || (allowed && !allowed[key * mask->strides[3]]);
            scores[key - base] = masked ? -INFINITY : scores[key - base] * scale + term;
        }
        scale = 1;
    }
    return set->exponentiate(&(score_row){scores, scale, log_sum, (int)(own.begin - base),
                                          (int)(own.end - base), (int)(range.begin - base),
                                          (int)(range.end - base)});
}

void drop_weights(const isa *set, const kernel_problem *problem, attention_query query,
                  key_range range, float *weights) {
    const strided *rate = optional_operand(problem, ATTENTION_DROPOUT);
    if (!rate || *(const float *)rate->data == 0) return;
    const attention_row *row = query.row;
    int64_t position = query.token - row->first_token + row->keys - row->tokens;
    int64_t counter =
        wrap_add(wrap_mul(query.head, DROPOUT_HEAD_STEP), wrap_mul(position, DROPOUT_QUERY_STEP));
    set->drop(weights + range.begin % KEY_TILE, range.end - range.begin, *(const float *)rate->data,
              list_entry(&problem->operands[ATTENTION_DROPOUT_KEYS], row->index),
              wrap_add(counter, range.begin));
}
