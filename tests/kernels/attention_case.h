/* One attention problem: its reference answer by plain loops, and each way of passing it to
 * Pliant. */
#ifndef PLIANT_TESTS_KERNELS_ATTENTION_CASE_H
#define PLIANT_TESTS_KERNELS_ATTENTION_CASE_H

#include "harness.h"

enum { MOST_ROWS = 8 };

typedef struct {
    int64_t heads, kv_heads, key_size, value_size;
} head_shape;

typedef struct {
    int rows;
    int64_t queries[MOST_ROWS], keys[MOST_ROWS];
} row_lengths;

typedef struct {
    head_shape head;
    row_lengths lengths;
    bool causal, masked, biased;
    int64_t window;                     /* 0 for none */
    float scale;                        /* 0 for the default */
    float soft_cap;                     /* 0 for none */
    int64_t table_width;                /* of the position bias; 0 for none */
    pli_dtype query_dtype, cache_dtype; /* f32 by default */
    pli_backend backend;

    /* with_data fills these in. The slots beyond a row's keys hold NaN. */
    int64_t tokens, slots;
    array q;          /* [tokens, heads, key_size] */
    array k, v;       /* [rows, slots, kv_heads, key_size or value_size] */
    array mask, bias; /* [heads, tokens, slots] */
    array table;      /* [heads, table_width] */
} attention_case;

static inline attention_case with_data(attention_case c) {
    if (!c.query_dtype) c.query_dtype = PLI_F32;
    if (!c.cache_dtype) c.cache_dtype = PLI_F32;
    c.tokens = c.slots = 0;
    for (int row = 0; row < c.lengths.rows; row++) {
        c.tokens += c.lengths.queries[row];
        if (c.lengths.keys[row] > c.slots) c.slots = c.lengths.keys[row];
    }
    head_shape h = c.head;
    c.q = array_random(c.query_dtype, SHAPE(c.tokens, h.heads, h.key_size));
    c.k = array_nans(c.cache_dtype, SHAPE(c.lengths.rows, c.slots, h.kv_heads, h.key_size));
    c.v = array_nans(c.cache_dtype, SHAPE(c.lengths.rows, c.slots, h.kv_heads, h.value_size));
    for (int i = 0; i < 2 * c.lengths.rows; i++) {
        const array *cache = i % 2 ? &c.v : &c.k;
        int64_t width = h.kv_heads * cache->shape[3];
        array live = array_random(c.cache_dtype, SHAPE(c.lengths.keys[i / 2], width));
        array_copy(cache, i / 2 * c.slots * width, &live, 0, live.count);
    }
    if (c.masked) c.mask = array_zeros(PLI_BOOL, SHAPE(h.heads, c.tokens, c.slots));
    if (c.biased) c.bias = array_random(PLI_F32, SHAPE(h.heads, c.tokens, c.slots));
    if (c.table_width) c.table = array_random(PLI_F32, SHAPE(h.heads, c.table_width));
    if (c.table_width > 3) ((float *)c.table.data)[1] = -INFINITY;
    for (int64_t i = 0; i < c.mask.count; i++) ((bool *)c.mask.data)[i] = random_word() % 4 != 0;
    for (int64_t i = 0; i < c.bias.count; i++)
        if (random_word() % 5 == 0) ((float *)c.bias.data)[i] = -INFINITY;
    return c;
}

/* ---- The expected values ---- */

typedef struct {
    int64_t row, token, position, head;
} query_index;

/* Returns -inf for a key that the query does not see. */
static inline double score_of(const attention_case *c, query_index at, int64_t key,
                              const double *query, const double *key_vector) {
    int64_t entry = (at.head * c->tokens + at.token) * c->slots + key;
    double dot = 0, bias = c->biased ? array_get(&c->bias, entry) : 0;
    if (c->table_width) {
        const int64_t reach = c->table_width / 2, offset = key - at.position;
        bias += array_get(&c->table, at.head * c->table_width + reach +
                                         (offset < -reach  ? -reach
                                          : offset > reach ? reach
                                                           : offset));
    }
    if ((c->causal && key > at.position) || (c->window && llabs(at.position - key) >= c->window) ||
        (c->masked && !((bool *)c->mask.data)[entry]) || bias == -INFINITY)
        return -INFINITY;
    for (int64_t d = 0; d < c->head.key_size; d++) dot += query[d] * key_vector[d];
    dot *= c->scale != 0 ? c->scale : 1 / sqrt(fmax((double)c->head.key_size, 1));
    return (c->soft_cap != 0 ? c->soft_cap * tanh(dot / c->soft_cap) : dot) + bias;
}

typedef struct {
    const double *q, *k, *v;
    double *scores;
} wide_operands;

static inline void attend_reference(const attention_case *c, const wide_operands *wide,
                                    query_index at, double *result) {
    head_shape h = c->head;
    int64_t keys = c->lengths.keys[at.row],
            first = at.row * c->slots * h.kv_heads + at.head / (h.heads / h.kv_heads);
    const double *query = wide->q + (at.token * h.heads + at.head) * h.key_size;
    double max = -INFINITY, total = 0;
    for (int64_t key = 0; key < keys; key++) {
        wide->scores[key] =
            score_of(c, at, key, query, wide->k + (first + key * h.kv_heads) * h.key_size);
        max = fmax(max, wide->scores[key]);
    }
    for (int64_t key = 0; key < keys; key++) {
        if (wide->scores[key] == -INFINITY) continue;
        double weight = exp(wide->scores[key] - max);
        total += weight;
        for (int64_t d = 0; d < h.value_size; d++)
            result[d] += weight * wide->v[(first + key * h.kv_heads) * h.value_size + d];
    }
    for (int64_t d = 0; total != 0 && d < h.value_size; d++) result[d] /= total;
}

static inline void assert_attention(const attention_case *c, array result) {
    head_shape h = c->head;
    assert_int_equal(result.dtype, c->query_dtype);
    assert_int_equal(result.count, c->tokens * h.heads * h.value_size);
    wide_operands wide = {array_doubles(&c->q), array_doubles(&c->k), array_doubles(&c->v),
                          array_zeros(PLI_F64, SHAPE(c->slots)).data};
    double *expected = array_zeros(PLI_F64, SHAPE(result.count)).data;
    for (query_index at = {0}; at.row < c->lengths.rows; at.row++)
        for (at.position = c->lengths.keys[at.row] - c->lengths.queries[at.row];
             at.position < c->lengths.keys[at.row]; at.position++, at.token++)
            for (at.head = 0; at.head < h.heads; at.head++)
                attend_reference(c, &wide, at,
                                 expected + (at.token * h.heads + at.head) * h.value_size);
    /* A score's rounding error grows with the scale, and the exponential passes it on. */
    double error = 3e-6 * fmax(1, fabsf(c->scale) * sqrt((double)h.key_size));
    /* A matrix unit rounds weights, which sum to 1, to bf16. Values are below 2. */
    if (c->query_dtype == PLI_BF16 && c->cache_dtype == PLI_BF16 && pli_has_matrix_unit())
        error += 2 * 0x1p-8;
    for (int64_t i = 0; i < result.count; i++)
        if (!array_is_near(&result, i, expected[i], error))
            fail_msg("token %d of %d, head %d, element %d is %.9g, not %.9g",
                     (int)(i / h.value_size / h.heads), (int)c->tokens,
                     (int)(i / h.value_size % h.heads), (int)(i % h.value_size),
                     array_get(&result, i), expected[i]);
}

/* ---- Programs: every size is symbolic, so one compile serves each form ---- */

typedef enum {
    DENSE,      /* a batch of rows with equal lengths */
    RAGGED,     /* flat keys, and key offsets */
    CONTIGUOUS, /* a cache for each row, and key lengths */
    PAGED,
    FAST_PAGED, /* the permuted pages that pliant.h recommends */
} cache_form;

static inline pli_value *declare_scores(pli_graph *g, const char *name, pli_dtype dtype,
                                        cache_form form) {
    if (form != DENSE) return declare(pli_input, g, name, dtype, "[h, t, slots]");
    return pli_transpose(declare(pli_input, g, name, dtype, "[h, rows, t, slots]"), 0, 1);
}

static inline pli_program *compile_case(const attention_case *c, cache_form form) {
    static const char *const shapes[][2] = {
        [DENSE] = {"[rows, s, g, d]", "[rows, s, g, e]"},
        [RAGGED] = {"[s, g, d]", "[s, g, e]"},
        [CONTIGUOUS] = {"[rows, s, g, d]", "[rows, s, g, e]"},
        [PAGED] = {"[pages, s, g, d]", "[pages, s, g, e]"},
        [FAST_PAGED] = {"[pages, g, d, s]", "[pages, g, s, e]"}};
    pli_graph *g = pli_graph_new();
    pli_value *q =
        declare(pli_input, g, "q", c->query_dtype, form == DENSE ? "[rows, t, h, d]" : "[t, h, d]");
    pli_value *k = declare(pli_input, g, "k", c->cache_dtype, shapes[form][0]);
    pli_value *v = declare(pli_input, g, "v", c->cache_dtype, shapes[form][1]);
    if (form == FAST_PAGED) {
        k = pli_permute(k, PLI_AXES(0, 3, 1, 2));
        v = pli_permute(v, PLI_AXES(0, 2, 1, 3));
    }
    pli_attention_options options = {.size = sizeof options, .causal = c->causal};
    if (form != DENSE) options.query_offsets = pli_input(g, "query_offsets", "i64[bounds]");
    if (form == RAGGED) options.key_offsets = pli_input(g, "key_offsets", "i64[key_bounds]");
    if (form >= CONTIGUOUS) options.key_lengths = pli_input(g, "key_lengths", "i64[rows]");
    if (form >= PAGED) options.page_table = pli_input(g, "page_table", "i64[rows, row_pages]");
    if (c->window) options.window = pli_size(g, "window", 0, INT64_MAX);
    if (c->scale != 0) options.scale = pli_input(g, "scale", "f32");
    if (c->masked) options.mask = declare_scores(g, "mask", PLI_BOOL, form);
    if (c->biased) options.bias = declare_scores(g, "bias", PLI_F32, form);
    if (c->soft_cap != 0) options.soft_cap = pli_input(g, "soft_cap", "f32");
    if (c->table_width) options.position_bias = pli_input(g, "table", "f32[h, width]");
    return compile_for(c->backend ? c->backend : kernel_backend(), g,
                       pli_attention(q, k, v, &options));
}

/* ---- Arguments ---- */

/* Positions in a program's arguments, in the forms that have them. */
enum { QUERY_OFFSETS = 3, KEY_OFFSETS = 4, KEY_LENGTHS = 4, PAGE_TABLE = 5 };

typedef struct {
    array items[MOST_INPUTS];
    int count;
} arguments;

static inline array offsets_of(int rows, const int64_t *lengths) {
    array offsets = array_zeros(PLI_I64, SHAPE(rows + 1));
    int64_t *items = offsets.data;
    for (int row = 0; row < rows; row++) items[row + 1] = items[row] + lengths[row];
    return offsets;
}

/* The rows' pages are interleaved, and in reverse order in memory. Page 0 holds no key, and spare
 * entries point to it. */
static inline array page_table_of(const attention_case *c, int64_t page_size) {
    int64_t row_pages = c->slots / page_size + 1, next = 1;
    array table = array_zeros(PLI_I64, SHAPE(c->lengths.rows, row_pages));
    for (int64_t page = row_pages - 1; page >= 0; page--)
        for (int row = 0; row < c->lengths.rows; row++)
            if (page * page_size < c->lengths.keys[row])
                ((int64_t *)table.data)[row * row_pages + page] = next++;
    return table;
}

static inline array paged(const attention_case *c, const array *cache, const array *table,
                          int64_t page_size) {
    int64_t width = cache->shape[2] * cache->shape[3];
    array pages = array_nans(cache->dtype,
                             SHAPE(table->count + 1, page_size, cache->shape[2], cache->shape[3]));
    for (int row = 0; row < c->lengths.rows; row++)
        for (int64_t key = 0; key < c->lengths.keys[row]; key++) {
            int64_t page = ((int64_t *)table->data)[row * table->shape[1] + key / page_size];
            array_copy(&pages, (page * page_size + key % page_size) * width, cache,
                       (row * c->slots + key) * width, width);
        }
    return pages;
}

static inline array flattened(const attention_case *c, const array *cache) {
    const int64_t *offsets = offsets_of(c->lengths.rows, c->lengths.keys).data;
    int64_t width = cache->shape[2] * cache->shape[3];
    array flat = array_zeros(cache->dtype,
                             SHAPE(offsets[c->lengths.rows], cache->shape[2], cache->shape[3]));
    for (int row = 0; row < c->lengths.rows; row++)
        array_copy(&flat, offsets[row] * width, cache, row * c->slots * width,
                   c->lengths.keys[row] * width);
    return flat;
}

/* Lays a mask or a bias out over the form's key slots. Entries that must not matter are true or
 * NaN. */
static inline array spread_scores(const attention_case *c, const array *scores, cache_form form,
                                  int64_t slots) {
    if (form == DENSE)
        return array_reshaped(*scores,
                              SHAPE(c->head.heads, c->lengths.rows, c->lengths.queries[0], slots));
    array spread = array_nans(scores->dtype, SHAPE(c->head.heads, c->tokens, slots));
    if (spread.dtype == PLI_BOOL) memset(spread.data, true, (size_t)spread.count);
    for (int64_t head = 0, line = 0; head < c->head.heads; head++)
        for (int64_t row = 0, first = 0; row < c->lengths.rows; first += c->lengths.keys[row++])
            for (int64_t i = 0; i < c->lengths.queries[row]; i++, line++)
                array_copy(&spread, line * slots + (form == RAGGED ? first : 0), scores,
                           line * c->slots, c->lengths.keys[row]);
    return spread;
}

static inline arguments arguments_of(const attention_case *c, cache_form form, int64_t page_size) {
    const row_lengths *lengths = &c->lengths;
    arguments a = {{c->q, c->k, c->v}, 3};
    int64_t slots = c->slots;
    if (form == DENSE)
        a.items[0] = array_reshaped(
            c->q, SHAPE(lengths->rows, lengths->queries[0], c->head.heads, c->head.key_size));
    else
        a.items[a.count++] = offsets_of(lengths->rows, lengths->queries);
    if (form == RAGGED) {
        a.items[1] = flattened(c, &c->k);
        a.items[2] = flattened(c, &c->v);
        a.items[a.count++] = offsets_of(lengths->rows, lengths->keys);
        slots = a.items[1].shape[0];
    }
    if (form >= CONTIGUOUS) a.items[a.count++] = integer_list(lengths->rows, lengths->keys);
    if (form >= PAGED) {
        array table = a.items[a.count++] = page_table_of(c, page_size);
        a.items[1] = paged(c, &c->k, &table, page_size);
        a.items[2] = paged(c, &c->v, &table, page_size);
        slots = table.shape[1] * page_size;
    }
    if (form == FAST_PAGED) {
        a.items[1] = array_permuted(a.items[1], PLI_AXES(0, 2, 3, 1));
        a.items[2] = array_permuted(a.items[2], PLI_AXES(0, 2, 1, 3));
    }
    if (c->window) a.items[a.count++] = integer_scalar(c->window);
    if (c->scale != 0) a.items[a.count++] = array_of(PLI_F32, &c->scale, 0, NULL);
    if (c->masked) a.items[a.count++] = spread_scores(c, &c->mask, form, slots);
    if (c->biased) a.items[a.count++] = spread_scores(c, &c->bias, form, slots);
    if (c->soft_cap != 0) a.items[a.count++] = array_of(PLI_F32, &c->soft_cap, 0, NULL);
    if (c->table_width) a.items[a.count++] = c->table;
    return a;
}

#endif
