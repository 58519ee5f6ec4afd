/* Attention's backward pass, as in FlashAttention. The weights are recomputed from the forward
 * pass's log-sum-exp. One kernel divides the queries among its blocks and another the keys, so
 * every sum has a fixed order and needs no atomics. */

enum { QUERY_TILE, COTANGENT_TILE, KEY_TILE, VALUE_TILE };

/* Computes FlashAttention's D: the dot product of each query's output with its cotangent. */
KERNEL(find_deltas, attention_arguments, BLOCK_THREADS) {
    const attention_operand *result = &a->operands[ATTENTION_GIVEN_RESULT],
                            *cotangent = &a->operands[ATTENTION_GIVEN_COTANGENT];
    FOR_EACH_WARP (index, a->queries) {
        attention_row row = {0};
        row.batch = index / a->heads / a->tokens;
        const attention_query query = {index / a->heads % a->tokens, (int)(index % a->heads)};
        const float *x = (const float *)result->data + query_offset(result, &row, query),
                    *y = (const float *)cotangent->data + query_offset(cotangent, &row, query);
        float sum = 0;
        for (int64_t at = lane_index(); at < a->value_size; at += WARP)
            sum = fmaf(x[at * result->strides[3]], y[at * cotangent->strides[3]], sum);
        sum = team_sum(sum, WARP);
        if (lane_index() == 0) a->partial[index] = sum;
    }
}

typedef struct {
    const attention_row *row;
    int64_t first_query, first_key;
    int owns_keys;
} tile_pair;

DEVICE void stage_tiles(const attention_arguments *a, const tile_pair *pair, int of_keys,
                        int64_t chunk) {
    if (of_keys) {
        stage_keys(a, tile_at(a, KEY_TILE), ATTENTION_KEYS, pair->row, pair->first_key, a->key_size,
                   chunk);
        stage_keys(a, tile_at(a, VALUE_TILE), ATTENTION_VALUES, pair->row, pair->first_key,
                   a->value_size, chunk);
    } else {
        stage_queries(a, tile_at(a, QUERY_TILE), ATTENTION_QUERIES, pair->row, pair->first_query,
                      a->key_size, chunk);
        stage_queries(a, tile_at(a, COTANGENT_TILE), ATTENTION_GIVEN_COTANGENT, pair->row,
                      pair->first_query, a->value_size, chunk);
    }
}

/* Computes the scores Q K^T, and dP = dO V^T. The chunk of the head at `kept` goes last, so that it
 * stays in the tiles. */
DEVICE void multiply_tiles(const attention_arguments *a, const tile_pair *pair, int is_first,
                           int64_t kept, float scores[OWNED], float dp[OWNED]) {
    const int own = pair->owns_keys ? KEY_TILE : QUERY_TILE, other = KEY_TILE - own,
              pitch = (int)a->pitch;
    int64_t chunk = kept;
    do {
        chunk = chunk + TILE_WIDTH < a->chunks * TILE_WIDTH ? chunk + TILE_WIDTH : 0;
        __syncthreads();
        if (is_first || a->chunks > 1) stage_tiles(a, pair, pair->owns_keys, chunk);
        stage_tiles(a, pair, !pair->owns_keys, chunk);
        __syncthreads();
        add_products(scores, tile_at(a, own), tile_at(a, other), pitch,
                     width_from(a->key_size, chunk));
        add_products(dp, tile_at(a, own + 1), tile_at(a, other + 1), pitch,
                     width_from(a->value_size, chunk));
    } while (chunk != kept);
}

/* A weight after dropout (P), and the gradient of its score before and after the soft cap (dS). */
typedef struct {
    float weight, ds, capped_ds;
} score_gradient;

DEVICE score_gradient differentiate(const attention_arguments *a, const attention_row *row,
                                    attention_query query, int64_t key, float scaled, float dp,
                                    float rate) {
    const attention_operand *log_sums = &a->operands[ATTENTION_GIVEN_LOG_SUMS];
    const float score = score_of(a, row, query, key, scaled);
    score_gradient gradient = {NO_WEIGHT, NO_WEIGHT, NO_WEIGHT};
    if (score == MINUS_INFINITY) return gradient;
    const float probability =
        expf(score - ((const float *)log_sums->data)[query_offset(log_sums, row, query)]);
    if (probability == 0) return gradient;
    gradient.weight = probability * dropout_factor(a, row, query, key, rate);
    gradient.ds = gradient.capped_ds =
        gradient.weight * dp - probability * a->partial[query_number(a, row, query)];
    if (has(a, ATTENTION_SOFT_CAP)) {
        const float bounded = tanh(scaled / scalar_of(a, ATTENTION_SOFT_CAP));
        gradient.ds *= 1 - bounded * bounded;
    }
    return gradient;
}

DEVICE void differentiate_queries(const attention_arguments *a, const work_item *item) {
    const attention_row *row = &item->row;
    const key_range range = keys_of_item(a, item);
    const float scale = scalar_of(a, ATTENTION_SCALE), rate = scalar_of(a, ATTENTION_DROPOUT);
    const int width = width_from(a->key_size, item->chunk);
    float *bias_gradient = item->chunk == 0 ? a->results[ATTENTION_BIAS_GRADIENT] : 0;
    attention_query queries[OWNED];
    FOR_UNROLLED (j, OWNED) queries[j] = query_at(a, row, item->first + owned_row(j));
    row_sums sums = {{{0}}};
    for (int64_t first = range.begin; first < range.end; first += TILE) {
        const tile_pair pair = {row, item->first, first, 0};
        const int64_t key = first + lane_index();
        float scores[OWNED] = {0};
        four_float gradients = {{0}};
        multiply_tiles(a, &pair, first == range.begin, item->chunk, scores, gradients.at);
        FOR_UNROLLED (j, OWNED) {
            const score_gradient gradient =
                differentiate(a, row, queries[j], key, scores[j] * scale, gradients.at[j], rate);
            gradients.at[j] = gradient.ds;
            if (bias_gradient && gradient.capped_ds != 0)
                bias_gradient[((row->batch * a->heads + queries[j].head) * a->tokens +
                               row->first_token + queries[j].token) *
                                  a->mask_keys +
                              row->first_key + key] = gradient.capped_ds;
        }
        add_weighted(&sums, gradients, tile_at(a, KEY_TILE), (int)a->pitch, width);
    }
    float *gradient = a->results[ATTENTION_QUERIES];
    FOR_UNROLLED (j, OWNED)
        if (gradient && queries[j].token < row->tokens)
            store_row(gradient + query_number(a, row, queries[j]) * a->key_size + item->chunk,
                      sums.at[j], scale, width);
}

KERNEL(query_gradients, attention_arguments, BLOCK_THREADS) {
    a = share_arguments(a);
    for (int64_t index = item_count(a) - 1 - blockIdx.x; index >= 0; index -= gridDim.x) {
        const work_item item = item_at(a, index, ATTENTION_QUERY_OFFSETS, group_of(a));
        if (item.first < item.row.tokens * group_of(a)) differentiate_queries(a, &item);
    }
}

DEVICE void store_keys(const attention_arguments *a, const work_item *item, int which, int64_t size,
                       const row_sums *sums, float factor) {
    const attention_row *row = &item->row;
    FOR_UNROLLED (j, OWNED) {
        const int64_t key = item->first + owned_row(j),
                      number = (row->key_batch * a->keys + row->first_key + key) * a->kv_heads +
                               row->kv_head;
        if (a->results[which] && key < row->keys)
            store_row(a->results[which] + number * size + item->chunk, sums->at[j], factor,
                      width_from(size, item->chunk));
    }
}

DEVICE void differentiate_keys(const attention_arguments *a, const work_item *item) {
    const attention_row *row = &item->row;
    const float scale = scalar_of(a, ATTENTION_SCALE), rate = scalar_of(a, ATTENTION_DROPOUT);
    const int64_t aligned = item->first + row->tokens - row->keys; /* aligned with the first key */
    const int64_t earliest = a->causal ? aligned : a->window ? aligned - a->window + 1 : 0;
    const int64_t begin = int_max(earliest, 0) * group_of(a),
                  end =
                      (a->window ? int_min(row->tokens, aligned + TILE + a->window) : row->tokens) *
                      group_of(a);
    row_sums key_sums = {{{0}}}, value_sums = {{{0}}};
    for (int64_t first = begin; first < end; first += TILE) {
        const tile_pair pair = {row, first, item->first, 1};
        const attention_query query = query_at(a, row, first + lane_index());
        four_float weights = {{0}}, gradients = {{0}};
        multiply_tiles(a, &pair, first == begin, item->chunk, weights.at, gradients.at);
        FOR_UNROLLED (j, OWNED) {
            const score_gradient gradient =
                differentiate(a, row, query, item->first + owned_row(j), weights.at[j] * scale,
                              gradients.at[j], rate);
            weights.at[j] = gradient.weight;
            gradients.at[j] = gradient.ds;
        }
        add_weighted(&key_sums, gradients, tile_at(a, QUERY_TILE), (int)a->pitch,
                     width_from(a->key_size, item->chunk));
        add_weighted(&value_sums, weights, tile_at(a, COTANGENT_TILE), (int)a->pitch,
                     width_from(a->value_size, item->chunk));
    }
    store_keys(a, item, ATTENTION_KEYS, a->key_size, &key_sums, scale);
    store_keys(a, item, ATTENTION_VALUES, a->value_size, &value_sums, 1);
}

KERNEL(key_gradients, attention_arguments, BLOCK_THREADS) {
    a = share_arguments(a);
    for (int64_t index = blockIdx.x; index < item_count(a); index += gridDim.x) {
        const work_item item = item_at(a, index, ATTENTION_KEY_OFFSETS, 1);
        if (item.first < item.row.keys) differentiate_keys(a, &item);
    }
}
