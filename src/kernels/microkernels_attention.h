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
            __builtin_prefetch(*f->at + f->done + line * CACHE_LINE, 0, 2);
        f->done += bytes;
        if (f->done >= f->bytes && ++f->at < f->end) f->done = 0;
        return;
    }
    UNROLL_FOR_SPEED(8)
    for (int line = 0; line < bytes / CACHE_LINE; line++) {
        __builtin_prefetch(*f->at + f->done, 0, 2);
        if (++f->at < f->end) continue;
        f->at = f->first;
        f->done += CACHE_LINE;
    }
}

INLINE tile_form form_of(pli_dtype dtype, int rows, int64_t row_stride, int64_t depth_stride) {
    return (tile_form){dtype, rows, strip_vectors(rows), row_stride, depth_stride};
}

/* Adds `count` outer products, and prefetches as many bytes as it reads. */
INLINE void add_outer_products(tile_sums sums, tile_form form, const float *left, const char *right,
                               int64_t stride, int64_t count, prefetcher *f) {
    for (; count >= PREFETCH_INTERVAL; count -= PREFETCH_INTERVAL) {
        prefetch_some(f, PREFETCH_INTERVAL * form.vectors * LANES * (int)element_bytes(form.dtype));
        UNROLL_FOR_SPEED(4)
        for (int k = 0; k < PREFETCH_INTERVAL; k++, left += form.depth_stride, right += stride)
            add_outer_product(sums, form, left, right);
    }
    for (; count > 0; count--, left += form.depth_stride, right += stride)
        add_outer_product(sums, form, left, right);
}

INLINE void qk(const slice_product *given, pli_dtype dtype, int rows) {
    const slice_product p = *given;
    const tile_form form = form_of(dtype, rows, SLICE_CHUNK, 1);
    const int width = form.vectors * LANES;
    const int64_t bytes = element_bytes(dtype), stride = p.right->stride * bytes;
    prefetcher f = prefetcher_of(p.prefetch);
    for (int key = p.begin / width * width; key < p.end; key += width) {
        tile_sums sums;
        clear_sums(sums, form);
        const char *right = p.right->panels[key / PANEL] + key % PANEL * bytes;
        for (int64_t d = 0; d < p.size; d += SLICE_CHUNK)
            add_outer_products(sums, form, p.left + d * SLICE_ROWS, right + d * stride, stride,
                               int_min(SLICE_CHUNK, p.size - d), &f);
        store_sums(p.result + key, LEFT_STRIDE, sums, form);
    }
}

INLINE void pv_as(const slice_product *given, tile_form form) {
    const slice_product p = *given;
    const int64_t bytes = element_bytes(form.dtype), stride = p.right->stride * bytes;
    prefetcher f = prefetcher_of(p.prefetch);
    for (int64_t column = 0; column < p.size; column += form.vectors * LANES) {
        tile_sums sums;
        clear_sums(sums, form);
        for (unsigned key = (unsigned)p.begin, count; key < (unsigned)p.end; key += count) {
            count = (unsigned)int_min(PANEL - key % PANEL, (unsigned)p.end - key);
            add_outer_products(sums, form, p.left + key * form.depth_stride,
                               p.right->panels[key / PANEL] + key % PANEL * stride + column * bytes,
                               stride, count, &f);
        }
        store_sums(p.result + column, round_up(p.size, PANEL), sums, form);
    }
}

INLINE void pv(const slice_product *p, pli_dtype dtype, int rows) {
    pv_as(p, form_of(dtype, rows, LEFT_STRIDE, 1));
}

static void pv_transposed(const slice_product *p) {
    pv_as(p, form_of(PLI_F32, SLICE_ROWS, 1, LEFT_STRIDE));
}

#define DEFINE_SLICE(kernel, name, dtype, rows) \
    static void kernel##_##name##_##rows(const slice_product *p) { kernel(p, dtype, rows); }

#define FOR_EACH_SLICE_OF(X, rows) \
    X(qk, f16, PLI_F16, rows)      \
    X(pv, f16, PLI_F16, rows)      \
    X(qk, bf16, PLI_BF16, rows)    \
    X(pv, bf16, PLI_BF16, rows) X(qk, f32, PLI_F32, rows) X(pv, f32, PLI_F32, rows)
#define FOR_EACH_SLICE(X)   \
    FOR_EACH_SLICE_OF(X, 1) \
    FOR_EACH_SLICE_OF(X, 2) \
    FOR_EACH_SLICE_OF(X, 3) FOR_EACH_SLICE_OF(X, 4) FOR_EACH_SLICE_OF(X, 5) FOR_EACH_SLICE_OF(X, 6)

FOR_EACH_SLICE(DEFINE_SLICE)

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
