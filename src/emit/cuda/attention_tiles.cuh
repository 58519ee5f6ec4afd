/* What attention's forward and backward kernels share. A block stages tiles of TILE queries and
 * TILE keys in shared memory as f32. It owns one of the two tiles, and each warp computes OWNED
 * rows of that. Each lane takes one row of the other tile. Heads wider than TILE_WIDTH are
 * processed in chunks. */

enum { WARPS = BLOCK_THREADS / WARP, OWNED = TILE / WARPS, LANE_ELEMENTS = TILE_WIDTH / WARP };

/* Copies the arguments to shared memory, since every thread reads them many times. */
DEVICE const attention_arguments *share_arguments(const attention_arguments *given) {
    if (threadIdx.x < sizeof *given / sizeof(four_int32_t))
        ((four_int32_t *)shared_memory)[threadIdx.x] = ((const four_int32_t *)given)[threadIdx.x];
    __syncthreads();
    return (const attention_arguments *)shared_memory;
}

DEVICE float *tile_at(const attention_arguments *a, int index) {
    return shared_memory + ATTENTION_FIXED_FLOATS + index * TILE * (int)a->pitch;
}

DEVICE int owned_row(int j) { return warp_index() + j * WARPS; }

/* ---- Rows and blocks ---- */

typedef struct {
    int64_t index, batch, key_batch, kv_head;
    int64_t first_token, tokens, first_key, keys;
} attention_row;

DEVICE int has(const attention_arguments *a, int which) { return a->operands[which].data != 0; }

DEVICE int64_t entry_of(const attention_arguments *a, int which, int64_t index) {
    return ((const int64_t *)a->operands[which].data)[index * a->operands[which].strides[0]];
}

DEVICE float scalar_of(const attention_arguments *a, int which) {
    return has(a, which) ? *(const float *)a->operands[which].data : 0;
}

DEVICE attention_row row_at(const attention_arguments *a, int64_t index, int64_t kv_head) {
    attention_row row = {index, index, index, kv_head, 0, a->tokens, 0, a->keys};
    if (has(a, ATTENTION_QUERY_OFFSETS)) {
        row.batch = 0;
        row.first_token = entry_of(a, ATTENTION_QUERY_OFFSETS, index);
        row.tokens = entry_of(a, ATTENTION_QUERY_OFFSETS, index + 1) - row.first_token;
    }
    if (has(a, ATTENTION_KEY_OFFSETS)) {
        row.key_batch = 0;
        row.first_key = entry_of(a, ATTENTION_KEY_OFFSETS, index);
        row.keys = entry_of(a, ATTENTION_KEY_OFFSETS, index + 1) - row.first_key;
    }
    if (has(a, ATTENTION_KEY_LENGTHS)) row.keys = entry_of(a, ATTENTION_KEY_LENGTHS, index);
    return row;
}

DEVICE int group_of(const attention_arguments *a) { return (int)a->heads / (int)a->kv_heads; }

/* What a thread block does at one time: a tile of one row and kv head. */
typedef struct {
    attention_row row;
    int64_t first; /* its first query or key, within the row */
    int64_t chunk; /* the first element of a head that it writes */
    int split;
} work_item;

/* Ragged row r begins at block offsets[r] * scale / TILE + r. That needs no table of blocks, and
 * wastes at most one block in each row. */
DEVICE work_item item_at(const attention_arguments *a, int64_t index, int offsets, int scale) {
    work_item item;
    item.split = (int)(index % a->splits);
    index /= a->splits;
    item.chunk = index % a->chunks * TILE_WIDTH;
    index /= a->chunks;
    const int64_t block = index / a->kv_heads;
    int64_t row = 0, first_block = 0;
    if (has(a, offsets)) {
        for (int64_t last = a->rows - 1; row < last;) {
            const int64_t middle = (row + last + 1) / 2,
                          begin = entry_of(a, offsets, middle) * scale / TILE + middle;
            if (begin > block) {
                last = middle - 1;
            } else {
                row = middle;
                first_block = begin;
            }
        }
    } else {
        row = block / (a->blocks / a->rows);
        first_block = row * (a->blocks / a->rows);
    }
    item.row = row_at(a, row, index % a->kv_heads);
    item.first = (block - first_block) * TILE;
    return item;
}

DEVICE int64_t item_count(const attention_arguments *a) {
    return a->blocks * a->kv_heads * a->chunks * a->splits;
}

/* Query i of a row is head i % group of token i / group. */
typedef struct {
    int64_t token; /* within the row; beyond its tokens if there is no such query */
    int head;
} attention_query;

DEVICE attention_query query_at(const attention_arguments *a, const attention_row *row, int64_t i) {
    const int group = group_of(a);
    const attention_query query = {i / group, (int)row->kv_head * group + (int)(i % group)};
    return query;
}

/* Returns the query's row-major index in [batch, tokens, heads]. */
DEVICE int64_t query_number(const attention_arguments *a, const attention_row *row,
                            attention_query query) {
    return (row->batch * a->tokens + row->first_token + query.token) * a->heads + query.head;
}

DEVICE int64_t query_offset(const attention_operand *x, const attention_row *row,
                            attention_query query) {
    return row->batch * x->strides[0] + (row->first_token + query.token) * x->strides[1] +
           query.head * x->strides[2];
}

DEVICE int64_t key_offset(const attention_arguments *a, const attention_operand *x,
                          const attention_row *row, int64_t key) {
    const attention_operand *table = &a->operands[ATTENTION_PAGE_TABLE];
    int64_t page = row->key_batch, slot = row->first_key + key;
    if (table->data) {
        page =
            ((const int64_t *)
                 table->data)[row->index * table->strides[0] + key / a->keys * table->strides[1]];
        slot = key % a->keys;
    }
    return page * x->strides[0] + slot * x->strides[1] + row->kv_head * x->strides[2];
}

typedef struct {
    int64_t begin, end;
} key_range;

/* Returns the keys that an item's queries can see, starting at a tile boundary. */
DEVICE key_range keys_of_item(const attention_arguments *a, const work_item *item) {
    const attention_row *row = &item->row;
    key_range range = {0, row->keys};
    const int64_t shift = row->keys - row->tokens + 1;
    if (a->causal || a->window)
        range.end = int_min(row->keys, query_at(a, row, item->first + TILE - 1).token + shift +
                                           (a->causal ? 0 : a->window - 1));
    if (a->window)
        range.begin =
            int_max(query_at(a, row, item->first).token + shift - a->window, 0) / TILE * TILE;
    return range;
}

/* ---- Staging tiles. Absent rows, and the padding up to a whole vector, are zeros. ---- */

enum { ROW_THREADS = BLOCK_THREADS / TILE, TILE_VECTORS = TILE / PACKED };

DEVICE int width_from(int64_t size, int64_t chunk) {
    return (int)int_max(0, int_min(TILE_WIDTH, size - chunk));
}

DEVICE int staged_row(void) { return (int)threadIdx.x / ROW_THREADS; }

DEVICE void stage_row(float *tile, int pitch, const attention_operand *x, int is_present,
                      int64_t offset, int width) {
    for (int at = (int)threadIdx.x % ROW_THREADS * PACKED; at < width; at += ROW_THREADS * PACKED) {
        float *to = tile + staged_row() * pitch + at;
        if (is_present && x->reading != READ_ALONG_HEAD) {
#pragma unroll 1
            for (int i = 0; i < PACKED; i++)
                to[i] = at + i < width
                            ? load_real(x->data, x->dtype, offset + (at + i) * x->strides[3])
                            : 0;
            continue;
        }
        packed_floats v = {{0}};
        if (is_present) v = load_packed(x->data, x->dtype, offset + at);
        const four_float low = {{v.at[0], v.at[1], v.at[2], v.at[3]}},
                         high = {{v.at[4], v.at[5], v.at[6], v.at[7]}};
        ((four_float *)to)[0] = low;
        ((four_float *)to)[1] = high;
    }
}

DEVICE void stage_queries(const attention_arguments *a, float *tile, int which,
                          const attention_row *row, int64_t first, int64_t size, int64_t chunk) {
    const attention_operand *x = &a->operands[which];
    const attention_query query = query_at(a, row, first + staged_row());
    stage_row(tile, (int)a->pitch, x, query.token < row->tokens,
              query_offset(x, row, query) + chunk * x->strides[3], width_from(size, chunk));
}

/* A vector along the keys may read past the row's length, but no query sees those keys. */
DEVICE void stage_keys(const attention_arguments *a, float *tile, int which,
                       const attention_row *row, int64_t first, int64_t size, int64_t chunk) {
    const attention_operand *x = &a->operands[which];
    const int along_keys = x->reading == READ_ALONG_KEYS, width = width_from(size, chunk),
              pitch = (int)a->pitch,
              own = along_keys ? (int)threadIdx.x % TILE_VECTORS * PACKED : staged_row(),
              is_present = first + own < row->keys;
    const int64_t offset =
        is_present ? key_offset(a, x, row, first + own) + chunk * x->strides[3] : 0;
    if (!along_keys) {
        stage_row(tile, pitch, x, is_present, offset, width);
        return;
    }
    for (int at = (int)threadIdx.x / TILE_VECTORS; at < width; at += BLOCK_THREADS / TILE_VECTORS) {
        packed_floats v = {{0}};
        if (is_present) v = load_packed(x->data, x->dtype, offset + at * x->strides[3]);
        FOR_UNROLLED (i, PACKED) tile[(own + i) * pitch + at] = v.at[i];
    }
}

/* ---- Arithmetic on tiles ---- */

/* Adds the products of the warp's own rows with the lane's row of the other tile. The pitch is an
 * odd number of vectors, so the lanes' reads fall in different banks. */
DEVICE void add_products(float sums[OWNED], const float *own, const float *other, int pitch,
                         int width) {
#pragma unroll 4
    for (int at = 0; at < width; at += VECTOR) {
        const four_float y = *(const four_float *)(other + lane_index() * pitch + at);
        FOR_UNROLLED (j, OWNED) {
            const four_float x = *(const four_float *)(own + owned_row(j) * pitch + at);
            FOR_UNROLLED (i, VECTOR) sums[j] = fmaf(x.at[i], y.at[i], sums[j]);
        }
    }
}

/* A masked key's weight is -0. Its term is skipped, so a NaN in its value does no harm. */
#define NO_WEIGHT f32_from_bits(0x80000000U)

/* For each row that the warp owns, a lane holds elements lane, lane + WARP, and so on. */
typedef struct {
    float at[OWNED][LANE_ELEMENTS];
} row_sums;

/* Adds the weighted rows of the other tile to `sums`, as in PV. Lane i has the weights of row i. */
DEVICE void add_weighted(row_sums *sums, four_float weights, const float *other, int pitch,
                         int width) {
    four_float *all =
        (four_float *)(shared_memory + ATTENTION_ARGUMENT_FLOATS) + warp_index() * TILE;
    __syncwarp(ALL_LANES);
    all[lane_index()] = weights;
    __syncwarp(ALL_LANES);
#pragma unroll 4
    for (int row = 0; row < TILE; row++) {
        const four_float w = all[row];
        FOR_UNROLLED (i, LANE_ELEMENTS) {
            if (i * WARP >= width) break;
            const int at = i * WARP + lane_index();
            const float x = at < width ? other[row * pitch + at] : 0;
            FOR_UNROLLED (j, OWNED)
                if (f32_bits(w.at[j]) != f32_bits(NO_WEIGHT))
                    sums->at[j][i] = fmaf(w.at[j], x, sums->at[j][i]);
        }
    }
}

DEVICE void store_row(float *to, const float sums[LANE_ELEMENTS], float factor, int width) {
    FOR_UNROLLED (i, LANE_ELEMENTS)
        if (i * WARP + lane_index() < width) to[i * WARP + lane_index()] = sums[i] * factor;
}

/* ---- Scores ---- */

DEVICE int64_t position_of(const attention_row *row, attention_query query) {
    return query.token + row->keys - row->tokens;
}

DEVICE int64_t score_offset(const attention_operand *x, const attention_row *row,
                            attention_query query, int64_t key) {
    return row->batch * x->strides[0] + query.head * x->strides[1] +
           (row->first_token + query.token) * x->strides[2] +
           (row->first_key + key) * x->strides[3];
}

DEVICE float capped(const attention_arguments *a, float scaled) {
    const float cap = scalar_of(a, ATTENTION_SOFT_CAP);
    return has(a, ATTENTION_SOFT_CAP) ? cap * tanh(scaled / cap) : scaled;
}

DEVICE float with_bias(float score, float term) {
    return term == MINUS_INFINITY ? term : score + term;
}

/* Applies the soft cap, the masks and the biases. Returns minus infinity if the query does not see
 * the key. */
DEVICE float score_of(const attention_arguments *a, const attention_row *row, attention_query query,
                      int64_t key, float scaled) {
    const attention_operand *mask = &a->operands[ATTENTION_MASK],
                            *bias = &a->operands[ATTENTION_BIAS],
                            *table = &a->operands[ATTENTION_POSITION_BIAS];
    const int64_t distance = position_of(row, query) - key;
    if (query.token >= row->tokens || key >= row->keys || (a->causal && distance < 0) ||
        (a->window && int_max(distance, -distance) >= a->window))
        return MINUS_INFINITY;
    if (mask->data && !((const uint8_t *)mask->data)[score_offset(mask, row, query, key)])
        return MINUS_INFINITY;
    float score = capped(a, scaled);
    if (table->data) {
        const int64_t entry = a->reach - int_min(int_max(distance, -a->reach), a->reach);
        score = with_bias(
            score, ((const float *)
                        table->data)[row->index * table->strides[0] +
                                     query.head * table->strides[1] + entry * table->strides[2]]);
    }
    if (!bias->data) return score;
    return with_bias(score, ((const float *)bias->data)[score_offset(bias, row, query, key)]);
}

/* What dropout multiplies a weight by. */
DEVICE float dropout_factor(const attention_arguments *a, const attention_row *row,
                            attention_query query, int64_t key, float rate) {
    if (rate == 0) return 1;
    const int64_t counter = wrap_add(wrap_mul(query.head, DROPOUT_HEAD_STRIDE),
                                     wrap_mul(position_of(row, query), DROPOUT_QUERY_STRIDE)),
                  bits = random_bits(entry_of(a, ATTENTION_DROPOUT_KEYS, row->index),
                                     wrap_add(counter, key));
    return rate < 1 && (float)(int32_t)(bits & 0xffffff) * 0x1p-24F >= rate ? 1 / (1 - rate) : 0;
}
