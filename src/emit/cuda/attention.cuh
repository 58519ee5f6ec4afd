/* Attention's forward pass, tiled as in FlashAttention. A block takes queries that share a kv head,
 * and visits only the keys that they can see. When there are too few queries to fill the device,
 * several blocks split the keys, as in Flash-Decoding. The number of splits does not depend on the
 * row's length, which is only in device memory. */

/* The online softmax's state. Each lane holds its own part of the sums. */
typedef struct {
    float max[OWNED], sum[OWNED];
    row_sums values;
} softmax_state;

DEVICE float base_of(float max) { return max == MINUS_INFINITY ? 0 : max; }

/* Adds one score from each lane to row j's online softmax, and returns this lane's weight. */
DEVICE float add_score(softmax_state *state, int j, float score) {
    const float max = fmaxf(state->max[j], team_max(score, WARP)), base = base_of(max),
                rescale = expf(state->max[j] - base),
                weight = score == MINUS_INFINITY ? NO_WEIGHT : expf(score - base);
    state->max[j] = max;
    state->sum[j] = fmaf(state->sum[j], rescale, weight);
    FOR_UNROLLED (i, LANE_ELEMENTS) state->values.at[j][i] *= rescale;
    return weight;
}

DEVICE void visit_keys(const attention_arguments *a, const work_item *item,
                       const attention_query queries[OWNED], key_range range,
                       softmax_state *state) {
    const attention_row *row = &item->row;
    const float scale = scalar_of(a, ATTENTION_SCALE), rate = scalar_of(a, ATTENTION_DROPOUT);
    const int pitch = (int)a->pitch, has_queries = queries[0].token < row->tokens;
    float *q = tile_at(a, 0), *k = tile_at(a, 1), *v = tile_at(a, 2);
    for (int64_t first = range.begin; first < range.end; first += TILE) {
        float products[OWNED] = {0};
        for (int64_t at = 0; at == 0 || at < a->key_size; at += TILE_WIDTH) {
            __syncthreads();
            if (first == range.begin || a->key_size > TILE_WIDTH)
                stage_queries(a, q, ATTENTION_QUERIES, row, item->first, a->key_size, at);
            stage_keys(a, k, ATTENTION_KEYS, row, first, a->key_size, at);
            if (at == 0) stage_keys(a, v, ATTENTION_VALUES, row, first, a->value_size, item->chunk);
            __syncthreads();
            if (has_queries) add_products(products, q, k, pitch, width_from(a->key_size, at));
        }
        if (!has_queries) continue;
        const int64_t key = first + lane_index();
        four_float weights;
        FOR_UNROLLED (j, OWNED) {
            weights.at[j] = NO_WEIGHT;
            if (queries[j].token >= row->tokens) continue;
            weights.at[j] =
                add_score(state, j, score_of(a, row, queries[j], key, products[j] * scale)) *
                dropout_factor(a, row, queries[j], key, rate);
        }
        add_weighted(&state->values, weights, v, pitch, width_from(a->value_size, item->chunk));
    }
}

/* A query's partial results are each split's maximum, then each one's sum, then each one's weighted
 * values. */
DEVICE float *partial_of(const attention_arguments *a, int64_t query) {
    return a->partial + query * a->splits * (2 + a->value_size);
}

DEVICE void store_query(const attention_arguments *a, const work_item *item, int64_t query,
                        float max, float sum, const float values[LANE_ELEMENTS]) {
    const int width = width_from(a->value_size, item->chunk),
              is_first = item->chunk == 0 && lane_index() == 0;
    if (a->splits > 1) {
        float *partial = partial_of(a, query);
        if (is_first) partial[item->split] = max;
        if (is_first) partial[a->splits + item->split] = sum;
        store_row(partial + 2 * a->splits + item->split * a->value_size + item->chunk, values, 1,
                  width);
        return;
    }
    float *result = a->results[ATTENTION_RESULT], *log_sums = a->results[ATTENTION_LOG_SUMS];
    if (result)
        store_row(result + query * a->value_size + item->chunk, values, sum == 0 ? 0 : 1 / sum,
                  width);
    if (log_sums && is_first) log_sums[query] = max + logf(sum);
}

DEVICE void attend_item(const attention_arguments *a, const work_item *item) {
    key_range range = keys_of_item(a, item);
    const int64_t share =
        ceil_div(ceil_div(int_max(range.end - range.begin, 0), TILE), a->splits) * TILE;
    range.begin += item->split * share;
    range.end = int_min(range.end, range.begin + share);

    attention_query queries[OWNED];
    softmax_state state = {{0}};
    FOR_UNROLLED (j, OWNED) {
        queries[j] = query_at(a, &item->row, item->first + owned_row(j));
        state.max[j] = MINUS_INFINITY;
    }
    visit_keys(a, item, queries, range, &state);
    FOR_UNROLLED (j, OWNED)
        if (queries[j].token < item->row.tokens)
            store_query(a, item, query_number(a, &item->row, queries[j]), state.max[j],
                        team_sum(state.sum[j], WARP), state.values.at[j]);
}

/* The last queries go first, since in causal attention they have the most to do. */
KERNEL(attend, attention_arguments, BLOCK_THREADS) {
    a = share_arguments(a);
    for (int64_t index = item_count(a) - 1 - blockIdx.x; index >= 0; index -= gridDim.x) {
        const work_item item = item_at(a, index, ATTENTION_QUERY_OFFSETS, group_of(a));
        if (item.first < item.row.tokens * group_of(a)) attend_item(a, &item);
    }
}

/* Combines the splits' partial results. A warp takes WARP elements of a query's output. */
KERNEL(merge_splits, attention_arguments, BLOCK_THREADS) {
    const int lane = lane_index(), splits = (int)a->splits;
    const int64_t size = a->value_size, parts = int_max(1, ceil_div(size, WARP));
    float *result = a->results[ATTENTION_RESULT], *log_sums = a->results[ATTENTION_LOG_SUMS];
    FOR_EACH_WARP (index, a->queries * parts) {
        const int64_t query = index / parts, at = index % parts * WARP + lane;
        const float *partial = partial_of(a, query);
        const float own_max = lane < splits ? partial[lane] : MINUS_INFINITY,
                    own_sum = lane < splits ? partial[splits + lane] : 0;
        const float max = team_max(own_max, WARP), weight = expf(own_max - base_of(max)),
                    sum = team_sum(own_sum * weight, WARP);
        float values[MAX_SPLITS], total = 0;
        FOR_UNROLLED (split, MAX_SPLITS)
            values[split] =
                split < splits && at < size ? partial[2 * splits + split * size + at] : 0;
        FOR_UNROLLED (split, MAX_SPLITS)
            if (split < splits)
                total = fmaf(__shfl_sync(ALL_LANES, weight, split), values[split], total);
        if (result && at < size) result[query * size + at] = sum == 0 ? 0 : total / sum;
        if (log_sums && at == 0) log_sums[query] = max + logf(sum);
    }
}
