/* Attention's QK and PV microkernels, for a slice of queries against one tile of keys. Part of
 * microkernels.h. */

enum { PREFETCH_INTERVAL = 4 };

/* Prefetches a tile's panels in order, or round-robin for a core that reads fastest from several
 * streams at once. */
typedef struct {
    const char *const *first, *const *at, *const *end;
    int64_t done, bytes; /* of the current panel */
    bool in_order;
} prefetcher;

INLINE prefetcher prefetcher_of(const prefetch_list *tile) {
    if (!tile) return (prefetcher){0};
    return (prefetcher){tile->panels, tile->panels,  tile->panels + tile->count, 0,
                        tile->bytes,  tile->in_order};
}

INLINE void prefetch_some(prefetcher *f, int bytes) {
    if (f->done >= f->bytes) return;
    if (f->in_order) {
        FOR_UNROLLED (line, bytes / CACHE_LINE)
            __builtin_prefetch(*f->at + f->done + line * CACHE_LINE);
        f->done += bytes;
        if (f->done >= f->bytes && ++f->at < f->end) f->done = 0;
        return;
    }
    for (int line = 0; line < bytes / CACHE_LINE; line++) {
        __builtin_prefetch(*f->at + f->done, 0, 2);
        if (++f->at < f->end) continue;
        f->at = f->first;
        f->done += CACHE_LINE;
    }
}

/* With 32 registers of half a panel each, a register tile spans two panels. That halves the
 * broadcasts, and gives a few rows enough independent sums to hide a multiply-add's latency. */
enum {
    SPANS_PANELS = (SLICE_ROWS + 1) * 2 * PANEL_VECTORS < ACCUMULATORS,
    SLICE_VECTORS = SPANS_PANELS ? 2 * PANEL_VECTORS : PANEL_VECTORS,
};

typedef vec slice_sums[SLICE_ROWS][SLICE_VECTORS];

/* Where a product has got to along its depth. The right operand's second panel is `gap` bytes after
 * its first. */
typedef struct {
    const float *left;
    const char *right;
    int64_t stride, gap;
    const float *scales[2]; /* with i8, for each panel */
    bool scales_rows;       /* a scale is for a row of the right operand, and not a column */
} slice_cursor;

INLINE vec load_right(const slice_cursor *at, tile_form form, int v) {
    const char *panel = at->right + v / PANEL_VECTORS * at->gap;
    const int column = v % PANEL_VECTORS * LANES;
    if (form.dtype != PLI_I8) return vec_load(panel, form.dtype, column);
    return vec_load_int8((const int8_t *)panel + column) *
           (at->scales_rows ? vec_splat(*at->scales[0])
                            : vec_load(at->scales[v / PANEL_VECTORS], PLI_F32, column));
}

/* Adds one outer product. The shorter operand stays in registers while the longer is loaded. */
INLINE void add_slice_product(slice_sums sums, tile_form form, slice_cursor *at) {
    vec held[SLICE_VECTORS];
    if (form.rows < form.vectors) {
        FOR_UNROLLED (r, form.rows) held[r] = vec_splat(at->left[r * form.row_stride]);
        FOR_UNROLLED (v, form.vectors) {
            const vec right = load_right(at, form, v);
            FOR_UNROLLED (r, form.rows) sums[r][v] = vec_accumulate(held[r], right, sums[r][v]);
        }
    } else {
        FOR_UNROLLED (v, form.vectors) held[v] = load_right(at, form, v);
        FOR_UNROLLED (r, form.rows) {
            const vec left = vec_splat(at->left[r * form.row_stride]);
            FOR_UNROLLED (v, form.vectors) sums[r][v] = vec_accumulate(left, held[v], sums[r][v]);
        }
    }
    at->left += form.depth_stride;
    at->right += at->stride;
    if (form.dtype == PLI_I8 && at->scales_rows) at->scales[0]++;
}

/* Adds `count` outer products, and prefetches as many bytes as it reads. Every dtype and number of
 * rows has its own copy of this, so only the loop that prefill runs is unrolled. */
INLINE void add_slice_products(slice_sums sums, tile_form form, slice_cursor at, int64_t count,
                               prefetcher *f) {
    if (form.rows == SLICE_ROWS && form.vectors == STRIP_VECTORS && f->done >= f->bytes) {
        UNROLL_FOR_SPEED(2)
        for (; count > 0; count--) add_slice_product(sums, form, &at);
    }
    while (count > 0) {
        const int64_t rest = f->done < f->bytes ? int_max(count - PREFETCH_INTERVAL, 0) : 0;
        prefetch_some(f, PREFETCH_INTERVAL * form.vectors * LANES * (int)cache_bytes(form.dtype));
        do add_slice_product(sums, form, &at);
        while (--count > rest);
    }
}

INLINE void start_slice(slice_sums sums, tile_form form, const float *given, int64_t stride) {
    FOR_UNROLLED (r, form.rows)
        FOR_UNROLLED (v, form.vectors)
            sums[r][v] = given ? vec_load(given, PLI_F32, r * stride + v * LANES) : vec_splat(0);
}

INLINE void store_slice(float *result, int64_t stride, slice_sums sums, tile_form form) {
    FOR_UNROLLED (r, form.rows)
        FOR_UNROLLED (v, form.vectors) vec_store(result + r * stride + v * LANES, sums[r][v]);
}

INLINE const float *scales_from(const tile_panels *tile, pli_dtype dtype, unsigned key) {
    return dtype == PLI_I8 ? (const float *)(const void *)tile->scales[key / PANEL] + key % PANEL
                           : NULL;
}

/* Computes the scores of `vectors` vectors of keys from `key`, and returns the key after them. */
INLINE unsigned qk_strip(const slice_product *p, pli_dtype dtype, int rows, int vectors,
                         unsigned key, prefetcher *f) {
    const tile_form form = {dtype, rows, vectors, p->left_stride, 1};
    const char *const *panels = p->right->panels + key / PANEL;
    const int64_t bytes = cache_bytes(dtype), stride = p->right->stride * bytes,
                  gap = vectors > PANEL_VECTORS ? panels[1] - panels[0] : 0;
    slice_sums sums;
    start_slice(sums, form, NULL, 0);
    const slice_cursor at = {
        p->left, panels[0] + key % PANEL * bytes, stride, gap,
        .scales = {scales_from(p->right, dtype, key),
                   vectors > PANEL_VECTORS ? scales_from(p->right, dtype, key + PANEL) : NULL}};
    add_slice_products(sums, form, at, p->size, f);
    store_slice(p->result + key, LEFT_STRIDE, sums, form);
    return key + (unsigned)vectors * LANES;
}

INLINE void qk(const slice_product *given, pli_dtype dtype, int rows) {
    const slice_product p = *given;
    const int vectors = strip_vectors(rows), width = vectors * LANES;
    const unsigned end = (unsigned)p.end;
    /* Short rows would waste much of their time on the last half of a panel. */
    const bool trims = SPANS_PANELS && rows == SLICE_ROWS && dtype == PLI_F32;
    prefetcher f = prefetcher_of(p.prefetch);
    for (unsigned key = (unsigned)(p.begin / width * width); key < end;)
        if (trims && end - key <= LANES)
            key = qk_strip(&p, dtype, rows, 1, key, &f);
        else if (!SPANS_PANELS || end - key <= PANEL)
            key = qk_strip(&p, dtype, rows, vectors, key, &f);
        else if (trims && end - key <= PANEL + LANES)
            key = qk_strip(&p, dtype, rows, SLICE_VECTORS - 1, key, &f);
        else
            key = qk_strip(&p, dtype, rows, SLICE_VECTORS, key, &f);
}

/* Computes form.vectors vectors of the result from `column`, and returns the column after them. */
INLINE int64_t pv_strip(const slice_product *p, tile_form form, int64_t column, prefetcher *f) {
    const int64_t bytes = cache_bytes(form.dtype), stride = p->right->stride * bytes,
                  result_stride = round_up(p->size, PANEL);
    slice_sums sums;
    start_slice(sums, form, p->accumulate ? p->result + column : NULL, result_stride);
    for (unsigned key = (unsigned)p->begin, count; key < (unsigned)p->end; key += count) {
        count = (unsigned)int_min(PANEL - key % PANEL, (unsigned)p->end - key);
        add_slice_products(
            sums, form,
            (slice_cursor){p->left + key * form.depth_stride,
                           p->right->panels[key / PANEL] + key % PANEL * stride + column * bytes,
                           stride,
                           PANEL * bytes,
                           {scales_from(p->right, form.dtype, key)},
                           true},
            count, f);
    }
    store_slice(p->result + column, result_stride, sums, form);
    return column + form.vectors * LANES;
}

INLINE void pv_as(const slice_product *given, pli_dtype dtype, int rows, int64_t row_stride,
                  int64_t depth_stride) {
    const slice_product p = *given;
    prefetcher f = prefetcher_of(p.prefetch);
    int64_t column = 0;
    while (SPANS_PANELS && column + PANEL < p.size)
        column = pv_strip(&p, (tile_form){dtype, rows, SLICE_VECTORS, row_stride, depth_stride},
                          column, &f);
    while (column < p.size)
        column =
            pv_strip(&p, (tile_form){dtype, rows, strip_vectors(rows), row_stride, depth_stride},
                     column, &f);
}

INLINE void pv(const slice_product *p, pli_dtype dtype, int rows) {
    pv_as(p, dtype, rows, LEFT_STRIDE, 1);
}

static void pv_transposed(const slice_product *p) { pv_as(p, PLI_F32, SLICE_ROWS, 1, LEFT_STRIDE); }

#define DEFINE_SLICE(kernel, name, dtype, rows) \
    static void kernel##_##name##_##rows(const slice_product *p) { kernel(p, dtype, rows); }

#define LIST_SLICE(kernel, name, dtype, rows) \
    .kernel[CACHE_INDEX(dtype)][rows] = kernel##_##name##_##rows,

#define FOR_EACH_SLICE_OF(X, rows) \
    X(qk, i8, PLI_I8, rows)        \
    X(pv, i8, PLI_I8, rows)        \
    X(qk, f16, PLI_F16, rows)      \
    X(pv, f16, PLI_F16, rows)      \
    X(qk, bf16, PLI_BF16, rows)    \
    X(pv, bf16, PLI_BF16, rows) X(qk, f32, PLI_F32, rows) X(pv, f32, PLI_F32, rows)
#define FOR_EACH_SLICE(X)   \
    FOR_EACH_SLICE_OF(X, 1) \
    FOR_EACH_SLICE_OF(X, 2) \
    FOR_EACH_SLICE_OF(X, 3) FOR_EACH_SLICE_OF(X, 4) FOR_EACH_SLICE_OF(X, 5) FOR_EACH_SLICE_OF(X, 6)

FOR_EACH_SLICE(DEFINE_SLICE)

static void add_scaled(float *totals, float weight, const tile_panels *values, int key,
                       int64_t count) {
    const tile_form form = {.dtype = values->dtype};
    const int64_t bytes = cache_bytes(form.dtype);
    slice_cursor at = {.right = values->panels[key / PANEL] + key % PANEL * values->stride * bytes,
                       .scales = {scales_from(values, form.dtype, (unsigned)key)},
                       .scales_rows = true};
    for (int64_t i = 0; i < count; i += LANES, at.right += LANES * bytes)
        vec_store(totals + i, vec_mul_add(vec_splat(weight), load_right(&at, form, 0),
                                          vec_load(totals, PLI_F32, i)));
}

static void dequantize(float *to, int64_t stride, const matrix *codes, const matrix *scales) {
    const matrix m = *codes;
    const int64_t step = scales->column_stride,
                  in_vectors = m.column_stride == 1 && (step == 0 || step == 1) ? m.columns : 0;
    for (int64_t r = 0; r < m.rows; r++, to += stride) {
        const int8_t *row = (const int8_t *)m.data + r * m.row_stride;
        const float *factors = (const float *)scales->data + r * scales->row_stride;
        int64_t c = 0;
        for (; c + LANES <= in_vectors; c += LANES)
            vec_store(to + c, vec_load_int8(row + c) *
                                  (step ? vec_load(factors, PLI_F32, c) : vec_splat(*factors)));
        for (; c < m.columns; c++) to[c] = (float)row[c * m.column_stride] * factors[c * step];
    }
}

INLINE void mask_scores_as(float *scores, int64_t count, float scale, score_masks m) {
    if (m.bias) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            float term = m.bias[i * m.bias_stride], sum = scores[i] * scale + term;
            scores[i] = term == -INFINITY ? -INFINITY : sum;
        }
        scale = 1;
    }
    if (!m.allowed) return;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        float scaled = scores[i] * scale;
        scores[i] = m.allowed[i * m.allowed_stride] ? scaled : -INFINITY;
    }
}

static void mask_scores(float *scores, int64_t count, float scale, const score_masks *m) {
    if ((!m->allowed || m->allowed_stride == 1) && (!m->bias || m->bias_stride == 1))
        mask_scores_as(scores, count, scale, (score_masks){m->allowed, m->bias, 1, 1});
    else
        mask_scores_as(scores, count, scale, *m);
}
