/* The gradients of attention. Weights are computed again from the forward pass's log sums. One
 * kernel's blocks own queries and the other's own keys, so that every sum has a fixed order. */

enum { QUERY_TILE, COTANGENT_TILE, KEY_TILE, VALUE_TILE };

/* Each query's result times its cotangent. */
KERNEL(find_shares, attention_arguments, BLOCK_THREADS) {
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

DEVICE void stage_side(const attention_arguments *a, const tile_pair *pair, int of_keys,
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

/* Finds q.k, and the cotangent times each value. The chunk at `kept` goes last, so that it stays in
 * the tiles. */
DEVICE void multiply_tiles(const attention_arguments *a, const tile_pair *pair, int is_first,
                           int64_t kept, float scores[OWNED], float slopes[OWNED]) {
    const int own = pair->owns_keys ? KEY_TILE : QUERY_TILE, other = KEY_TILE - own,
              pitch = (int)a->pitch;
    int64_t chunk = kept;
    do {
        chunk = chunk + TILE_WIDTH < a->chunks * TILE_WIDTH ? chunk + TILE_WIDTH : 0;
        __syncthreads();
        if (is_first || a->chunks > 1) stage_side(a, pair, pair->owns_keys, chunk);
        stage_side(a, pair, !pair->owns_keys, chunk);
        __syncthreads();
        add_products(scores, tile_at(a, own), tile_at(a, other), pitch,
                     width_from(a->key_size, chunk));
        add_products(slopes, tile_at(a, own + 1), tile_at(a, other + 1), pitch,
                     width_from(a->value_size, chunk));
    } while (chunk != kept);
}

/* The weight after dropout, and the gradient of the score. */
typedef struct {
    float weight, slope;
} score_gradient;

DEVICE score_gradient differentiate(const attention_arguments *a, const attention_row *row,
                                    attention_query query, int64_t key, float scaled, float slope,
                                    float rate) {
    const attention_operand *log_sums = &a->operands[ATTENTION_GIVEN_LOG_SUMS];
    const float score = score_of(a, row, query, key, scaled);
    score_gradient gradient = {NO_WEIGHT, NO_WEIGHT};
    if (score == MINUS_INFINITY) return gradient;
    const float probability =
        expf(score - ((const float *)log_sums->data)[query_offset(log_sums, row, query)]);
    if (probability == 0) return gradient;
    gradient.weight = probability * dropout_factor(a, row, query, key, rate);
    gradient.slope =
        gradient.weight * slope - probability * a->partial[query_number(a, row, query)];
    return gradient;
}

DEVICE void differentiate_queries(const attention_arguments *a, const attention_unit *unit) {
    const attention_row *row = &unit->row;
    const key_range range = keys_of_unit(a, unit);
    const float scale = scalar_of(a, ATTENTION_SCALE), rate = scalar_of(a, ATTENTION_DROPOUT);
    const int width = width_from(a->key_size, unit->chunk);
    float *bias_gradient = unit->chunk == 0 ? a->results[ATTENTION_BIAS_GRADIENT] : 0;
    attention_query queries[OWNED];
    FOR_UNROLLED (j, OWNED) queries[j] = query_at(a, row, unit->first + owned_row(j));
    row_sums sums = {{{0}}};
    for (int64_t first = range.begin; first < range.end; first += TILE) {
        const tile_pair pair = {row, unit->first, first, 0};
        const int64_t key = first + lane_index();
        float scores[OWNED] = {0};
        four_float slopes = {{0}};
        multiply_tiles(a, &pair, first == range.begin, unit->chunk, scores, slopes.at);
        FOR_UNROLLED (j, OWNED) {
            slopes.at[j] =
                differentiate(a, row, queries[j], key, scores[j] * scale, slopes.at[j], rate).slope;
            if (bias_gradient && slopes.at[j] != 0)
                bias_gradient[((row->batch * a->heads + queries[j].head) * a->tokens +
                               row->first_token + queries[j].token) *
                                  a->mask_keys +
                              row->first_key + key] = slopes.at[j];
        }
        add_weighted(&sums, slopes, tile_at(a, KEY_TILE), (int)a->pitch, width);
    }
    float *gradient = a->results[ATTENTION_QUERIES];
    FOR_UNROLLED (j, OWNED)
        if (gradient && queries[j].token < row->tokens)
            store_row(gradient + query_number(a, row, queries[j]) * a->key_size + unit->chunk,
                      sums.at[j], scale, width);
}

KERNEL(query_gradients, attention_arguments, BLOCK_THREADS) {
    a = share_arguments(a);
    for (int64_t index = unit_count(a) - 1 - blockIdx.x; index >= 0; index -= gridDim.x) {
        const attention_unit unit = unit_at(a, index, ATTENTION_QUERY_OFFSETS, group_of(a));
        if (unit.first < unit.row.tokens * group_of(a)) differentiate_queries(a, &unit);
    }
}

DEVICE void store_keys(const attention_arguments *a, const attention_unit *unit, int which,
                       int64_t size, const row_sums *sums, float factor) {
    const attention_row *row = &unit->row;
    FOR_UNROLLED (j, OWNED) {
        const int64_t key = unit->first + owned_row(j),
                      number = (row->key_batch * a->keys + row->first_key + key) * a->kv_heads +
                               row->kv_head;
        if (a->results[which] && key < row->keys)
            store_row(a->results[which] + number * size + unit->chunk, sums->at[j], factor,
                      width_from(size, unit->chunk));
    }
}

DEVICE void differentiate_keys(const attention_arguments *a, const attention_unit *unit) {
    const attention_row *row = &unit->row;
    const float scale = scalar_of(a, ATTENTION_SCALE), rate = scalar_of(a, ATTENTION_DROPOUT);
    const int64_t aligned = unit->first + row->tokens - row->keys; /* the first key's own token */
    const int64_t begin = a->causal ? int_max(aligned, 0) * group_of(a) : 0,
                  end =
                      (a->window ? int_min(row->tokens, aligned + TILE + a->window) : row->tokens) *
                      group_of(a);
    row_sums key_sums = {{{0}}}, value_sums = {{{0}}};
    for (int64_t first = begin; first < end; first += TILE) {
        const tile_pair pair = {row, first, unit->first, 1};
        const attention_query query = query_at(a, row, first + lane_index());
        four_float weights = {{0}}, slopes = {{0}};
        multiply_tiles(a, &pair, first == begin, unit->chunk, weights.at, slopes.at);
        FOR_UNROLLED (j, OWNED) {
            const score_gradient gradient =
                differentiate(a, row, query, unit->first + owned_row(j), weights.at[j] * scale,
                              slopes.at[j], rate);
            weights.at[j] = gradient.weight;
            slopes.at[j] = gradient.slope;
        }
        add_weighted(&key_sums, slopes, tile_at(a, QUERY_TILE), (int)a->pitch,
                     width_from(a->key_size, unit->chunk));
        add_weighted(&value_sums, weights, tile_at(a, COTANGENT_TILE), (int)a->pitch,
                     width_from(a->value_size, unit->chunk));
    }
    store_keys(a, unit, ATTENTION_KEYS, a->key_size, &key_sums, scale);
    store_keys(a, unit, ATTENTION_VALUES, a->value_size, &value_sums, 1);
}

KERNEL(key_gradients, attention_arguments, BLOCK_THREADS) {
    a = share_arguments(a);
    for (int64_t index = blockIdx.x; index < unit_count(a); index += gridDim.x) {
        const attention_unit unit = unit_at(a, index, ATTENTION_KEY_OFFSETS, 1);
        if (unit.first < unit.row.keys) differentiate_keys(a, &unit);
    }
}
