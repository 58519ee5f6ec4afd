/* Attention on each matrix unit, on seeded random problems. The kernels are called directly, since
 * a graph rounds their results to bf16, which would hide most differences in bits. The tests of
 * threads and of NaNs also run on the sets without a unit. */
#include "arrays.h"
#include "kernels/kernels.h"

enum { Q, K, V, BIAS, RESULT, OUTPUTS };
enum { MOST_THREADS = 16, MOST_ROWS = 4, MOST_KEYS = 600, MOST_SIZE = 160 };

static const int thread_counts[] = {1, 2, 3, MOST_THREADS};
static cpu_context cpus[LENGTH_OF(thread_counts)];

static int64_t below(int64_t limit) { return random_word() % limit; }

/* A problem of one row, whose queries are aligned with its last keys. */
typedef struct {
    int64_t tokens, keys, heads, kv_heads, window, dropout_key;
    bool causal;
    float scale, dropout, soft_cap;
    array x[BIAS + 1], mask; /* [tokens or keys, heads, size], and [heads, tokens, keys] */
    array cotangent, table;
    int64_t *offsets; /* if not NULL, they split the tokens and the keys into MOST_ROWS rows */
} problem;

static int64_t any_size(void) {
    static const int64_t sizes[] = {1, 7, 16, 32, 33, 64, 80, MOST_SIZE};
    return sizes[below(LENGTH_OF(sizes) - (below(3) != 0))];
}

/* Most trials with many keys get few tokens. Every tenth gets many tokens, and few heads. */
static problem random_problem(int trial) {
    static const int64_t lengths[] = {1, 31, 32, 33, 70, 255, 256, 257, 300, 530};
    const bool large = trial % 10 == 9;
    problem p = {.keys = large ? 290 : lengths[below(LENGTH_OF(lengths))],
                 .kv_heads = large ? 1 : 1 + below(2),
                 .causal = below(4) != 0,
                 .dropout = below(5) ? 0 : 0.25F,
                 .dropout_key = trial};
    p.tokens = large ? 257 + below(40) : 1 + below(p.keys > 70 ? 20 : p.keys + 3);
    p.heads = p.kv_heads * (1 + (large ? trial / 10 % 2 : below(4)));
    p.window = below(3) == 0 ? 1 + below(below(2) ? 40 : 300) : 0;
    const int64_t size = large ? 9 : any_size(), value_size = large ? 34 : any_size();
    p.scale = (below(4) ? 1.0F : -3.0F) / sqrtf((float)size);
    p.x[Q] = array_random(PLI_BF16, SHAPE(p.tokens, p.heads, size));
    p.x[K] = array_random(PLI_BF16, SHAPE(p.keys, p.kv_heads, size));
    p.x[V] = array_random(PLI_BF16, SHAPE(p.keys, p.kv_heads, value_size));
    p.cotangent = array_random(PLI_F32, SHAPE(p.tokens, p.heads, value_size));
    for (int64_t i = 0; i < p.cotangent.count; i++) ((uint32_t *)p.cotangent.data)[i] &= 0xffff0000;
    if (below(4) == 0) p.x[BIAS] = array_random(PLI_F32, SHAPE(p.heads, p.tokens, p.keys));
    for (int64_t i = 0; i < p.x[BIAS].count; i++)
        if (below(6) == 0) ((float *)p.x[BIAS].data)[i] = -INFINITY;
    if (below(4) == 0) p.mask = array_zeros(PLI_BOOL, SHAPE(p.heads, p.tokens, p.keys));
    for (int64_t i = 0; i < p.mask.count; i++) ((bool *)p.mask.data)[i] = below(4) != 0;
    if (below(4) == 0) p.soft_cap = 0.5F * (float)(1 + below(4));
    if (below(4) == 0) p.table = array_random(PLI_F32, SHAPE(p.heads, 2 * below(40) + 1));
    return p;
}

/* ---- Running the kernels ---- */

static strided batch_of_one(const array *a) {
    const int64_t *n = a->shape;
    return (strided){
        a->data, a->dtype, 4, {1, n[0], n[1], n[2]}, .strides = {0, n[1] * n[2], n[2], 1}};
}

static kernel_problem operands_of(problem *p) {
    kernel_problem k = {.attrs = {p->causal, p->window}};
    for (int i = Q; i <= V; i++) k.operands[i] = batch_of_one(&p->x[i]);
    k.operands[ATTENTION_BIAS] = batch_of_one(&p->x[BIAS]);
    k.operands[ATTENTION_MASK] = batch_of_one(&p->mask);
    k.operands[ATTENTION_SCALE].data = &p->scale;
    k.operands[ATTENTION_DROPOUT].data = &p->dropout;
    k.operands[ATTENTION_DROPOUT_KEYS].data = &p->dropout_key;
    k.operands[ATTENTION_SOFT_CAP].data = p->soft_cap != 0 ? &p->soft_cap : NULL;
    k.operands[ATTENTION_POSITION_BIAS] = (strided){p->table.data,
                                                    PLI_F32,
                                                    3,
                                                    {1, p->heads, p->table.shape[1]},
                                                    .strides = {0, p->table.shape[1], 1}};
    for (int i = ATTENTION_QUERY_OFFSETS; i <= ATTENTION_KEY_OFFSETS; i++)
        k.operands[i] = (strided){p->offsets, PLI_I64, 1, {MOST_ROWS + 1}, .strides = {1}};
    if (p->offsets) k.operands[ATTENTION_POSITION_BIAS].shape[0] = MOST_ROWS;
    return k;
}

typedef struct {
    array x[OUTPUTS], log_sums; /* four gradients, and the result */
    array table;                /* the position bias's gradient */
} outputs;

static outputs forward(const cpu_context *cpu, kernel_problem k) {
    const int64_t *n = k.operands[Q].shape;
    outputs out = {.x[RESULT] = array_nans(PLI_F32, SHAPE(n[1], n[2], k.operands[V].shape[3])),
                   .log_sums = array_nans(PLI_F32, SHAPE(n[1], n[2], 1))};
    k.results[ATTENTION_RESULT] = out.x[RESULT].data;
    k.results[ATTENTION_LOG_SUMS] = out.log_sums.data;
    attention_on_cpu.run(cpu, &k);
    return out;
}

/* `wanted` has a bit for each gradient. */
static outputs both_passes(const cpu_context *cpu, problem *p, unsigned wanted) {
    kernel_problem k = operands_of(p);
    outputs out = forward(cpu, k);
    k.operands[ATTENTION_GIVEN_RESULT] = batch_of_one(&out.x[RESULT]);
    k.operands[ATTENTION_GIVEN_LOG_SUMS] = batch_of_one(&out.log_sums);
    k.operands[ATTENTION_GIVEN_COTANGENT] = batch_of_one(&p->cotangent);
    for (int i = Q; i <= BIAS; i++) {
        if (!p->x[i].data || !(wanted >> i & 1)) continue;
        out.x[i] = array_nans(PLI_F32, 3, p->x[i].shape);
        k.results[i] = out.x[i].data;
    }
    if (p->table.data && wanted >> ATTENTION_POSITION_GRADIENT & 1) {
        out.table = array_nans(PLI_F32, 3, k.operands[ATTENTION_POSITION_BIAS].shape);
        k.results[ATTENTION_POSITION_GRADIENT] = out.table.data;
    }
    attention_backward_on_cpu.run(cpu, &k);
    return out;
}

/* ---- The reference. It also sums its terms' magnitudes, which bound the rounding error. ---- */

typedef struct {
    const double *x[V + 1], *cotangent;
    double *sums[OUTPUTS], *sizes[OUTPUTS];
} definition;

static bool sees(const problem *p, int64_t token, int64_t head, int64_t key) {
    int64_t distance = token + p->keys - p->tokens - key,
            index = (head * p->tokens + token) * p->keys + key;
    return !(p->causal && distance < 0) && !(p->window && llabs(distance) >= p->window) &&
           (!p->mask.data || ((bool *)p->mask.data)[index]) &&
           (!p->x[BIAS].data || array_get(&p->x[BIAS], index) != -INFINITY);
}

static double dropout_factor(const problem *p, int64_t token, int64_t head, int64_t key) {
    int64_t bits =
        random_bits(p->dropout_key, head * DROPOUT_HEAD_STRIDE +
                                        (token + p->keys - p->tokens) * DROPOUT_QUERY_STRIDE + key);
    return 0x1p-24 * (double)(bits & 0xffffff) >= p->dropout ? 1 / (1.0 - p->dropout) : 0;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void add_terms(const definition *d, int which, int64_t at, double factor, double size,
                      const double *terms, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        d->sums[which][at + i] += factor * terms[i];
        d->sizes[which][at + i] += fabs(size * terms[i]);
    }
}

static double biases_of(const problem *p, int64_t token, int64_t head, int64_t key) {
    const int64_t width = p->table.shape[1],
                  entry = key - (token + p->keys - p->tokens) + width / 2;
    double sum = 0;
    if (p->x[BIAS].data) sum += array_get(&p->x[BIAS], (head * p->tokens + token) * p->keys + key);
    if (p->table.data)
        sum += array_get(&p->table, head * width + int_min(int_max(entry, 0), width - 1));
    return sum;
}

static void define_query(const problem *p, const definition *d, int64_t token, int64_t head) {
    const int64_t n = p->x[K].shape[2], m = p->x[V].shape[2], own = token * p->heads + head,
                  kv_head = head / (p->heads / p->kv_heads),
                  line = (head * p->tokens + token) * p->keys;
    const double *q = d->x[Q] + own * n, *cotangent = d->cotangent + own * m;
    double weights[MOST_KEYS] = {0}, kept[MOST_KEYS], tanhs[MOST_KEYS], total = 0, delta_size = 0;
    for (int64_t key = 0, at = kv_head; key < p->keys; key++, at += p->kv_heads) {
        if (!sees(p, token, head, key)) continue;
        const double scaled = p->scale * dot(q, d->x[K] + at * n, n);
        tanhs[key] = p->soft_cap != 0 ? tanh(scaled / p->soft_cap) : 0;
        total += weights[key] = exp((p->soft_cap != 0 ? p->soft_cap * tanhs[key] : scaled) +
                                    biases_of(p, token, head, key));
    }
    for (int64_t key = 0, at = kv_head; key < p->keys; key++, at += p->kv_heads) {
        if (weights[key] == 0) continue;
        weights[key] /= total;
        kept[key] = weights[key] * dropout_factor(p, token, head, key);
        add_terms(d, RESULT, own * m, kept[key], kept[key], d->x[V] + at * m, m);
    }
    const double delta = dot(d->sums[RESULT] + own * m, cotangent, m);
    for (int64_t key = 0, at = kv_head; key < p->keys; key++, at += p->kv_heads)
        if (weights[key] != 0) delta_size += fabs(kept[key] * dot(cotangent, d->x[V] + at * m, m));
    for (int64_t key = 0, at = kv_head; key < p->keys; key++, at += p->kv_heads) {
        if (weights[key] == 0) continue;
        double gradient = kept[key] * dot(cotangent, d->x[V] + at * m, m) - weights[key] * delta,
               size = fabs(gradient) + weights[key] * delta_size;
        const double factor = p->scale * (1 - tanhs[key] * tanhs[key]);
        add_terms(d, Q, own * n, gradient * factor, size * factor, d->x[K] + at * n, n);
        add_terms(d, K, at * n, gradient * factor, size * factor, q, n);
        add_terms(d, V, at * m, kept[key], kept[key], cotangent, m);
        if (p->x[BIAS].data) add_terms(d, BIAS, line + key, gradient, size, &(double){1}, 1);
    }
}

/* Weights and their gradients are rounded to bf16, and each exponential is within 1.1e-4. */
static void assert_defined(const problem *p, const outputs *out, int trial) {
    definition d = {.cotangent = array_doubles(&p->cotangent)};
    for (int i = 0; i < OUTPUTS; i++) {
        const array *like = i == RESULT ? &p->cotangent : &p->x[i];
        if (i <= V) d.x[i] = array_doubles(like);
        d.sums[i] = array_zeros(PLI_F64, SHAPE(like->count)).data;
        d.sizes[i] = array_zeros(PLI_F64, SHAPE(like->count)).data;
    }
    for (int64_t i = 0; i < p->tokens * p->heads; i++)
        define_query(p, &d, i / p->heads, i % p->heads);
    for (int which = 0; which < OUTPUTS; which++)
        for (int64_t i = 0; i < out->x[which].count; i++) {
            double size = d.sizes[which][i],
                   error = (0x1p-8 + 3 * 1.1e-4) * size + (size ? 1e-6 : 0);
            if (!array_is_near(&out->x[which], i, d.sums[which][i], error))
                fail_msg("trial %d, output %d, element %d is %.9g, not %.9g within %.3g", trial,
                         which, (int)i, array_get(&out->x[which], i), d.sums[which][i], error);
        }
}

static void assert_same_outputs(const outputs *a, const outputs *b) {
    for (int i = 0; i < OUTPUTS; i++) assert_true(!a->x[i].data || same_bits(a->x[i], b->x[i]));
}

TEST(results_and_gradients_are_as_defined_at_any_thread_count) {
    for (int trial = 0; trial < 80; trial++) {
        problem p = random_problem(trial);
        unsigned wanted = below(3) ? 7 + 8 * (unsigned)below(2) : (unsigned)below(16);
        outputs out = both_passes(&cpus[0], &p, wanted),
                again = both_passes(&cpus[1 + trial % 2], &p, wanted);
        assert_defined(&p, &out, trial);
        assert_same_outputs(&out, &again);
        arrays_free();
    }
}

/* With many threads, the forward pass takes small blocks, and the backward pass splits long rows by
 * keys and by tokens. The rows here are a short one between two long ones, and an empty one. */
TEST(rows_that_threads_share_keep_their_bits) {
    for (int trial = 0; trial < 6; trial++) {
        problem p = random_problem(9);
        p.keys = p.tokens = 300 + below(60);
        p.heads = 1 + trial % 2;
        p.window = trial == 2 ? 100 : 0;
        p.mask = (array){0};
        for (int i = Q; i <= V; i++)
            p.x[i] = array_random(PLI_BF16, SHAPE(p.tokens, i == Q ? p.heads : 1, 48));
        p.cotangent = array_random(PLI_F32, SHAPE(p.tokens, p.heads, 48));
        p.x[BIAS] =
            trial % 3 ? (array){0} : array_random(PLI_F32, SHAPE(p.heads, p.tokens, p.keys));
        p.table = trial % 3 == 1 ? array_random(PLI_F32, SHAPE(p.heads, 21)) : (array){0};
        p.offsets = trial < 4 ? NULL : (int64_t[]){0, 150, 150, 155, p.tokens};
        outputs alone = both_passes(&cpus[0], &p, 31), shared = both_passes(&cpus[3], &p, 31);
        assert_same_outputs(&alone, &shared);
        assert_true(same_bits(alone.log_sums, shared.log_sums));
        assert_true(!p.table.data || same_bits(alone.table, shared.table));
        arrays_free();
    }
}

/* The tiles' results for this many heads do not fit in the workspace at once. The windows leave the
 * first round with some of its tiles, or with none. */
TEST(a_deep_row_is_decoded_in_rounds_with_the_same_bits) {
    enum { KV_HEADS = 8, GROUP = 12 };
    const int64_t tiles = cpus[0].workspace_floats / (KV_HEADS * GROUP * MOST_SIZE);
    problem p = {.causal = true, .scale = 1};
    p.x[Q] = array_random(PLI_BF16, SHAPE(1, KV_HEADS * GROUP, 2));
    p.x[K] = array_random(PLI_BF16, SHAPE(tiles * 256 + 9, 1, 2));
    p.x[V] = array_random(PLI_BF16, SHAPE(tiles * 256 + 9, 1, MOST_SIZE));
    for (int i = 0; i < 2; i++) {
        p.window = i ? 300 : (tiles / 2 + 2) * 256;
        kernel_problem k = operands_of(&p);
        for (int x = K; x <= V; x++)
            k.operands[x].shape[2] = KV_HEADS, k.operands[x].strides[2] = 0;
        assert_true(same_bits(forward(&cpus[3], k).x[RESULT], forward(&cpus[0], k).x[RESULT]));
    }
    arrays_free();
}

TEST(only_three_bf16_operands_choose_the_unit) {
    isa plain = *cpus[0].isa;
    cpu_context without = cpus[0];
    plain.unit = NULL;
    without.isa = &plain;
    for (int wide = Q; wide <= V + 1; wide++) {
        problem p = {.scale = 0.25F};
        for (int i = Q; i <= V; i++)
            p.x[i] = array_random(i == wide ? PLI_F32 : PLI_BF16, SHAPE(i == Q ? 1 : 9, 1, 16));
        assert_int_equal(same_bits(forward(&cpus[0], operands_of(&p)).x[RESULT],
                                   forward(&without, operands_of(&p)).x[RESULT]),
                         wide <= V);
    }
    arrays_free();
}

/* ---- The same bits, however tokens arrive ---- */

/* Pages run backwards in memory, and what is not written holds NaN. */
static strided in_pages(const array *x, int64_t keys, int64_t page_size, bool by_key) {
    const int64_t heads = x->shape[1], size = x->shape[2], pages = ceil_div(x->shape[0], page_size);
    strided cache = {array_nans(PLI_BF16, SHAPE(pages, heads, page_size, size)).data,
                     PLI_BF16,
                     4,
                     {pages, page_size, heads, size},
                     .strides = {heads * page_size * size, by_key ? size : 1, page_size * size,
                                 by_key ? 1 : page_size}};
    const uint16_t *from = x->data;
    for (int64_t key = 0; key < keys; key++)
        for (int64_t i = 0; i < heads * size; i++)
            ((uint16_t *)cache.data)[(pages - 1 - key / page_size) * cache.strides[0] +
                                     key % page_size * cache.strides[1] +
                                     i / size * cache.strides[2] + i % size * cache.strides[3]] =
                *from++;
    return cache;
}

static strided list_of(array list) {
    return (strided){list.data, PLI_I64, 1, {list.count}, .strides = {1}};
}

/* Splits tokens [first, end) at `middle` into two ragged rows over one paged cache. */
static kernel_problem chunks_of(problem *p, int64_t first, int64_t middle, int64_t end) {
    kernel_problem k = operands_of(p);
    const int64_t page_size = below(2) ? 32 : 1 + below(70), pages = ceil_div(p->keys, page_size),
                  earlier = p->keys - p->tokens;
    const int64_t lengths[] = {p->causal ? int_max(earlier + middle, 0) : p->keys,
                               p->causal ? int_max(earlier + end, 0) : p->keys};
    array table = array_zeros(PLI_I64, SHAPE(pages));
    for (int64_t i = 0; i < pages; i++) ((int64_t *)table.data)[i] = pages - 1 - i;
    k.operands[ATTENTION_PAGE_TABLE] =
        (strided){table.data, PLI_I64, 2, {2, pages}, .strides = {0, 1}};
    k.operands[ATTENTION_KEY_LENGTHS] = list_of(integer_list(2, lengths));
    k.operands[ATTENTION_QUERY_OFFSETS] = list_of(INTEGERS(0, middle - first, end - first));
    k.operands[K] = in_pages(&p->x[K], lengths[1], page_size, below(4) == 0);
    k.operands[V] = in_pages(&p->x[V], lengths[1], page_size, below(4) != 0);
    k.operands[Q].data = array_at(&p->x[Q], first * k.operands[Q].strides[1]);
    k.operands[Q].shape[1] = end - first;
    if (p->mask.data) k.operands[ATTENTION_MASK].data = array_at(&p->mask, first * p->keys);
    if (p->x[BIAS].data) k.operands[ATTENTION_BIAS].data = array_at(&p->x[BIAS], first * p->keys);
    return k;
}

TEST(chunks_pages_batches_and_decoding_give_the_bits_of_one_pass) {
    for (int trial = 0; trial < 60; trial++) {
        problem p = random_problem(trial);
        if (!p.causal || p.tokens > p.keys) { /* chunks would not know their positions */
            p.dropout = 0;
            p.table.data = NULL;
            if (!p.causal) p.window = 0;
        }
        outputs whole = forward(&cpus[0], operands_of(&p));
        for (int64_t first = 0, end; first < p.tokens; first = end) {
            end = int_min(p.tokens, first + 1 + (below(3) ? below(p.tokens) : 0));
            outputs part = forward(&cpus[below(LENGTH_OF(cpus))],
                                   chunks_of(&p, first, first + below(end - first + 1), end));
            assert_true(array_is_part_of(&part.x[RESULT], &whole.x[RESULT],
                                         first * p.heads * p.x[V].shape[2]));
            assert_true(array_is_part_of(&part.log_sums, &whole.log_sums, first * p.heads));
        }
        arrays_free();
    }
}

/* ---- NaNs and infinities ---- */

static void poison(const array *x, int64_t index) {
    static const float poisons[] = {NAN, INFINITY, -INFINITY};
    const int64_t width = x->shape[1] * x->shape[2];
    for (int64_t i = index * width; i < (index + 1) * width; i++)
        if (x->dtype == PLI_F32)
            ((float *)x->data)[i] = poisons[below(3)];
        else
            ((uint16_t *)x->data)[i] = f32_to_bf16(poisons[below(3)]);
}

TEST(what_is_masked_changes_no_bit) {
    for (int trial = 0; trial < 9; trial++) {
        problem p = random_problem(trial);
        p.dropout = trial % 3 ? 0 : 0.5F;
        p.mask = array_zeros(PLI_BOOL, SHAPE(p.heads, p.tokens, p.keys));
        for (int64_t i = 0; i < p.mask.count; i++)
            ((bool *)p.mask.data)[i] = i % p.keys % 5 != 1 && i / p.keys % p.tokens % 3 != 1;
        outputs clean = both_passes(&cpus[0], &p, 15);
        for (int i = 0; i < 2; i++) {
            for (int64_t key = 1; key < p.keys; key += 5) poison(&p.x[i ? K : V], key);
            for (int64_t token = 1; token < p.tokens; token += 3)
                poison(i ? &p.x[Q] : &p.cotangent, token);
        }
        outputs poisoned = both_passes(&cpus[1], &p, 15);
        assert_same_outputs(&poisoned, &clean);
        arrays_free();
    }
}

TEST(a_mask_or_a_bias_that_hides_nothing_changes_no_bit) {
    for (int trial = 0; trial < 6; trial++) {
        problem p = random_problem(trial);
        p.mask = p.x[BIAS] = (array){0};
        outputs plain = both_passes(&cpus[0], &p, 7);
        array *added = trial % 2 ? &p.mask : &p.x[BIAS];
        *added = array_zeros(trial % 2 ? PLI_BOOL : PLI_F32, SHAPE(p.heads, p.tokens, p.keys));
        if (trial % 2) memset(added->data, true, (size_t)added->count);
        outputs masked = both_passes(&cpus[0], &p, 7);
        assert_same_outputs(&masked, &plain);
        arrays_free();
    }
}

/* Rows from `begin` to `end` are NaN in their first element, and the others are finite. */
static void assert_nans(const array *x, int64_t begin, int64_t end) {
    for (int64_t i = 0; i < x->count; i++) {
        int64_t row = i / x->shape[2];
        if (row < begin || row >= end)
            assert_true(isfinite(array_get(x, i)));
        else if (i % x->shape[2] == 0)
            assert_true(isnan(array_get(x, i)));
    }
}

TEST(a_nan_reaches_just_what_depends_on_it) {
    enum { TOKENS = 70, WINDOW = 5, BAD = 30, SINCE = BAD - WINDOW + 1, UNTIL = BAD + WINDOW };
    static const int64_t nan_rows[OUTPUTS][OUTPUTS][2] = {
        /* For each poisoned input, the rows of each output that must be NaN. */
        [Q] = {{BAD, BAD + 1}, {SINCE, BAD + 1}, {SINCE, BAD + 1}, [RESULT] = {BAD, BAD + 1}},
        [K] = {{BAD, UNTIL}, {SINCE, UNTIL}, {SINCE, UNTIL}, [RESULT] = {BAD, UNTIL}},
        [V] = {{BAD, UNTIL}, {SINCE, UNTIL}, {0, 0}, [RESULT] = {BAD, UNTIL}},
        [RESULT] = {{BAD, BAD + 1}, {SINCE, BAD + 1}, {SINCE, BAD + 1}}};
    for (int run = 0; run < 16; run++) {
        const int poisoned = run % 4 == BIAS ? RESULT : run % 4;
        problem p = {TOKENS,
                     TOKENS,
                     1,
                     1,
                     WINDOW,
                     .causal = true,
                     0.3F,
                     run & 4 ? 1e-6F : 0,
                     .cotangent = array_random(PLI_F32, SHAPE(TOKENS, 1, 8))};
        for (int i = Q; i <= V; i++) p.x[i] = array_random(PLI_BF16, SHAPE(TOKENS, 1, 8));
        if (run & 8) { /* the same window, as a mask */
            array mask = array_zeros(PLI_BOOL, SHAPE(1, TOKENS, TOKENS));
            for (int i = 0; i < mask.count; i++)
                ((bool *)mask.data)[i] = sees(&p, i / TOKENS, 0, i % TOKENS);
            p.mask = mask;
            p.window = p.causal = 0;
        }
        const array *x = poisoned == RESULT ? &p.cotangent : &p.x[poisoned];
        memset(array_at(x, BAD * 8), 0xff, pli_dtype_size(x->dtype));
        outputs out = both_passes(&cpus[0], &p, 7);
        for (int i = 0; i < OUTPUTS; i++)
            assert_nans(&out.x[i], nan_rows[poisoned][i][0], nan_rows[poisoned][i][1]);
        arrays_free();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_and_gradients_are_as_defined_at_any_thread_count),
        cmocka_unit_test(only_three_bf16_operands_choose_the_unit),
        cmocka_unit_test(chunks_pages_batches_and_decoding_give_the_bits_of_one_pass),
        cmocka_unit_test(a_mask_or_a_bias_that_hides_nothing_changes_no_bit),
    };
    const struct CMUnitTest for_any_set[] = {
        cmocka_unit_test(rows_that_threads_share_keep_their_bits),
        cmocka_unit_test(a_deep_row_is_decoded_in_rounds_with_the_same_bits),
        cmocka_unit_test(what_is_masked_changes_no_bit),
        cmocka_unit_test(a_nan_reaches_just_what_depends_on_it),
    };
    const int64_t floats = int_max(attention_workspace_floats(MOST_SIZE),
                                   attention_backward_workspace_floats(MOST_SIZE));
    const size_t bytes = (size_t)floats * (MOST_THREADS + 1) * sizeof(float);
    float *workspace = memset(malloc(bytes), 0xff, bytes); /* NaNs, in case any is read */
    int failures = 0;
    for (const isa *const *set = all_isas; *set; set++) {
        setenv("PLIANT_ISA", (*set)->name, 1);
        if ((*set)->supported && !(*set)->supported()) continue;
        for (int i = 0; i < LENGTH_OF(cpus); i++)
            cpus[i] = (cpu_context){*set, pool_new(thread_counts[i]), workspace, floats};
        if ((*set)->unit) failures += cmocka_run_group_tests_name((*set)->name, tests, NULL, NULL);
        failures += cmocka_run_group_tests_name((*set)->name, for_any_set, NULL, NULL);
        for (int i = 0; i < LENGTH_OF(cpus); i++) pool_free(cpus[i].pool);
    }
    free(workspace);
    return failures;
}
