/* Attention's forward and backward kernels against plain loops, around the edges of their blocks.
 */
#include "gradients/harness.h"

enum { MOST_ROWS = 4, MOST_KEYS = 600 };
enum { Q, K, V, BIAS, TABLE, COTANGENT, MASK };
enum { QUERY_OFFSETS = MASK + 1, KEY_OFFSETS, KEY_LENGTHS, DROPOUT_KEYS };
enum { RESULT = TABLE + 1 }; /* after the five gradients */

typedef struct {
    int rows, tokens[MOST_ROWS], keys[MOST_ROWS]; /* a batch has the sizes of its first row */
    int heads, kv_heads, d, dv, window;
    bool ragged, causal, masked, biased;
    double dropout, soft_cap;
    int table_width; /* of the position bias; 0 for none */
    pli_dtype dtype;
} problem;

/* ---- The graph and its arguments ---- */

/* The index of a row's first token within the whole batch. */
static int first_token(const problem *p, int row) {
    return row ? first_token(p, row - 1) + p->tokens[p->ragged ? row - 1 : 0] : 0;
}

static int first_key(const problem *p, int row) {
    return row ? first_key(p, row - 1) + p->keys[p->ragged ? row - 1 : 0] : 0;
}

static pli_graph *graph_for(const problem *p) {
    pli_graph *g = pli_graph_new();
    pli_dtype dtype = p->dtype ? p->dtype : PLI_F32;
    /* Gradients are of the widened operands, so that they are not rounded to 16 bits. */
    pli_value *x[TABLE + 1];
    x[Q] = pli_cast(typed_input(g, dtype, "[b,n,h,d]"), PLI_F32);
    x[K] = pli_cast(typed_input(g, dtype, "[b,m,kv,d]"), PLI_F32);
    x[V] = pli_cast(typed_input(g, dtype, "[b,m,kv,dv]"), PLI_F32);
    x[BIAS] = typed_input(g, PLI_F32, "[b,h,n,m]");
    x[TABLE] = typed_input(g, PLI_F32, "[h,w]");
    pli_value *cotangent = typed_input(g, PLI_F32, "[b,n,h,dv]");
    pli_value *mask = typed_input(g, PLI_BOOL, "[b,h,n,m]");
    pli_value *query_offsets = typed_input(g, PLI_I64, "[r+1]");
    pli_value *key_offsets = typed_input(g, PLI_I64, "[r+1]");
    pli_value *key_lengths = typed_input(g, PLI_I64, "[r]");
    pli_value *dropout_keys = typed_input(g, PLI_I64, "[r]");
    pli_value *own[BIAS + 2];
    for (int i = Q; i <= BIAS + 1; i++) {
        own[i] = i <= BIAS ? x[i] : mask;
        if (p->ragged) own[i] = pli_squeeze(own[i], 0);
    }
    pli_attention_options options = {.size = sizeof options,
                                     .causal = p->causal,
                                     .window = p->window ? pli_int(g, p->window) : NULL,
                                     .mask = p->masked ? own[BIAS + 1] : NULL,
                                     .bias = p->biased ? own[BIAS] : NULL,
                                     .query_offsets = p->ragged ? query_offsets : NULL,
                                     .key_offsets = p->ragged ? key_offsets : NULL,
                                     .key_lengths = p->ragged ? NULL : key_lengths,
                                     .dropout = p->dropout ? pli_float(g, p->dropout) : NULL,
                                     .dropout_key = p->dropout ? dropout_keys : NULL,
                                     .soft_cap = p->soft_cap ? pli_float(g, p->soft_cap) : NULL,
                                     .position_bias = p->table_width ? x[TABLE] : NULL};
    pli_value *y = pli_attention(own[Q], own[K], own[V], &options), *results[RESULT + 1];
    results[RESULT] = p->ragged ? pli_unsqueeze(y, 0) : y;
    assert_ok(pli_vjp(1, &results[RESULT], &cotangent, COUNT_OF(x), x, results));
    output_all(COUNT_OF(results), results);
    return g;
}

static tensors problem_arguments(const problem *p, const pli_graph *g) {
    int batch = p->ragged ? 1 : p->rows;
    tensors x = arguments_for(g, SIZES(batch, first_token(p, p->rows) / batch, p->heads, p->d,
                                       first_key(p, p->rows) / batch, p->kv_heads, p->dv,
                                       p->table_width, p->rows));
    for (int row = 0; row < p->rows; row++) {
        set(&x.items[QUERY_OFFSETS], row + 1, first_token(p, row + 1));
        set(&x.items[KEY_OFFSETS], row + 1, first_key(p, row + 1));
        set(&x.items[KEY_LENGTHS], row, p->keys[row]);
        set(&x.items[DROPOUT_KEYS], row, 100 + row);
    }
    for (int64_t i = 0, count = pli_tensor_count(&x.items[MASK]); i < count; i++)
        set(&x.items[MASK], i, arbitrary(MASK, i) > -0.75);
    return x;
}

/* ---- Plain loops ---- */

typedef struct {
    const problem *p;
    const pli_tensor *x;
    int row, token, head;
} query;

static int position_of(query at) {
    return at.token + at.p->keys[at.row] - at.p->tokens[at.p->ragged ? at.row : 0];
}

static int64_t query_vector(query at) {
    return (first_token(at.p, at.row) + at.token) * at.p->heads + at.head;
}

static int64_t key_vector(query at, int key) {
    return (first_key(at.p, at.row) + key) * at.p->kv_heads +
           at.head * at.p->kv_heads / at.p->heads;
}

static int64_t score_place(query at, int key) {
    const int64_t *shape = at.x[BIAS].shape;
    if (!at.p->ragged)
        return ((at.row * shape[1] + at.head) * shape[2] + at.token) * shape[3] + key;
    return (at.head * shape[2] + first_token(at.p, at.row) + at.token) * shape[3] +
           first_key(at.p, at.row) + key;
}

static bool sees(query at, int key) {
    int distance = position_of(at) - key;
    if ((at.p->causal && distance < 0) || (at.p->window && abs(distance) >= at.p->window))
        return false;
    return !at.p->masked || get(&at.x[MASK], score_place(at, key)) != 0;
}

static int64_t table_place(query at, int key) {
    const int width = at.p->table_width;
    return at.head * width + int_min(int_max(key - position_of(at) + width / 2, 0), width - 1);
}

static double dropout_factor(query at, int key) {
    int64_t bits =
        random_bits((int64_t)get(&at.x[DROPOUT_KEYS], at.row),
                    at.head * DROPOUT_HEAD_STRIDE + position_of(at) * DROPOUT_QUERY_STRIDE + key);
    return ldexp((double)(bits & 0xffffff), -24) >= at.p->dropout ? 1 / (1 - at.p->dropout) : 0;
}

static double dot(const pli_tensor *a, int64_t a_vector, const pli_tensor *b, int64_t b_vector) {
    double sum = 0;
    for (int64_t i = 0, d = a->shape[3]; i < d; i++)
        sum += get(a, a_vector * d + i) * get(b, b_vector * d + i);
    return sum;
}

static void add_vector(const pli_tensor *sum, int64_t sum_vector, double factor,
                       const pli_tensor *x, int64_t x_vector) {
    for (int64_t i = 0, d = x->shape[3]; i < d; i++)
        ((double *)sum->data)[sum_vector * d + i] += factor * get(x, x_vector * d + i);
}

static void add_query(query at, const pli_tensor *results) {
    const pli_tensor *x = at.x;
    int64_t own = query_vector(at);
    double weights[MOST_KEYS] = {0}, tanhs[MOST_KEYS] = {0}, sum = 0, scale = 1 / sqrt(at.p->d);
    for (int key = 0; key < at.p->keys[at.row]; key++) {
        if (!sees(at, key)) continue;
        double score = scale * dot(&x[Q], own, &x[K], key_vector(at, key));
        if (at.p->soft_cap) {
            tanhs[key] = tanh(score / at.p->soft_cap);
            score = at.p->soft_cap * tanhs[key];
        }
        if (at.p->biased) score += get(&x[BIAS], score_place(at, key));
        if (at.p->table_width) score += get(&x[TABLE], table_place(at, key));
        weights[key] = exp(score);
        sum += weights[key];
    }
    for (int key = 0; key < at.p->keys[at.row]; key++)
        if (weights[key] > 0)
            add_vector(&results[RESULT], own, weights[key] / sum * dropout_factor(at, key), &x[V],
                       key_vector(at, key));
    double share = dot(&results[RESULT], own, &x[COTANGENT], own);
    for (int key = 0; key < at.p->keys[at.row]; key++) {
        if (weights[key] == 0) continue;
        int64_t other = key_vector(at, key);
        double probability = weights[key] / sum, kept = probability * dropout_factor(at, key),
               slope = kept * dot(&x[COTANGENT], own, &x[V], other) - probability * share;
        const double factor = slope * scale * (1 - tanhs[key] * tanhs[key]);
        add_vector(&results[Q], own, factor, &x[K], other);
        add_vector(&results[K], other, factor, &x[Q], own);
        if (at.p->table_width) ((double *)results[TABLE].data)[table_place(at, key)] += slope;
        add_vector(&results[V], other, kept, &x[COTANGENT], own);
        if (at.p->biased) set(&results[BIAS], score_place(at, key), slope);
    }
}

static tensors by_plain_loops(const problem *p, tensors arguments) {
    tensors results = zeros_shaped_like(RESULT + 1, arguments.items);
    for (query at = {p, arguments.items, 0, 0, 0}; at.row < p->rows; at.row++)
        for (at.token = 0; at.token < p->tokens[p->ragged ? at.row : 0]; at.token++)
            for (at.head = 0; at.head < p->heads; at.head++) add_query(at, results.items);
    return results;
}

/* ---- Tests ---- */

static void check(problem p) {
    pli_graph *g = graph_for(&p);
    tensors arguments = problem_arguments(&p, g), expected = by_plain_loops(&p, arguments);
    assert_kernels_give(g, arguments, expected, 1e-5);
    tensors_free(arguments);
    tensors_free(expected);
    pli_graph_free(g);
}

TEST(rows_at_the_edges_of_blocks) {
    check((problem){
        4, {47, 48, 49, 7}, {47, 48, 49, 7}, 2, 2, 32, 64, .ragged = true, .causal = true});
    check((problem){1, {13}, {20}, 2, 1, 131, 260, .causal = true});
    check(
        (problem){4, {95, 96, 0, 97}, {95, 96, 0, 97}, 2, 1, 7, 5, .ragged = true, .causal = true});
    check(
        (problem){3, {255, 256, 257}, {255, 256, 257}, 1, 1, 3, 3, .ragged = true, .causal = true});
    check((problem){4, {1, 193, 5, 0}, {513, 1, 0, 9}, 2, 2, 17, 33, .ragged = true});
}

TEST(batches_with_key_lengths) {
    check((problem){3, {97}, {257, 0, 40}, 4, 2, 1, 1, .causal = true});
    check((problem){2, {20}, {256, 255}, 2, 1, 64, 64, .causal = false});
    check((problem){1, {3}, {30}, 1, 1, 301, 270, .causal = true});
}

TEST(windows_across_tiles) {
    check((problem){1, {200}, {530}, 2, 1, 5, 4, .causal = true, .window = 70});
    check((problem){1, {260}, {260}, 1, 1, 5, 4, .causal = true, .window = 1});
}

TEST(windows_on_both_sides) {
    check((problem){2, {290, 40}, {290, 9}, 2, 1, 5, 4, .ragged = true, .window = 20});
    check((problem){2, {50}, {530, 270}, 1, 1, 3, 4, .window = 1});
}

TEST(soft_caps_and_position_biases) {
    check((problem){2, {50, 9}, {259, 9}, 2, 1, 5, 4, .ragged = true, .soft_cap = 0.5});
    check((problem){3, {40, 0, 7}, {270, 3, 5}, 4, 2, 3, 2, .ragged = true, .table_width = 41});
    check((problem){2,
                    {30},
                    {30, 20},
                    2,
                    2,
                    4,
                    4,
                    .causal = true,
                    .biased = true,
                    .soft_cap = 0.25,
                    .table_width = 1});
}

TEST(masks_and_biases) {
    check((problem){2, {98}, {259, 3}, 2, 1, 9, 6, .masked = true, .biased = true});
    check((problem){
        2, {7, 100}, {9, 270}, 2, 2, 4, 3, .ragged = true, .causal = true, .biased = true});
}

TEST(dropout_is_the_same_forward_and_backward) {
    check((problem){
        2, {97, 260}, {97, 260}, 2, 1, 5, 3, .ragged = true, .causal = true, .dropout = 0.25});
    check((problem){2,
                    {50},
                    {300, 20},
                    3,
                    1,
                    4,
                    4,
                    .causal = true,
                    .window = 61,
                    .masked = true,
                    .biased = true,
                    .dropout = 0.5});
    check((problem){2, {1}, {513, 31}, 4, 2, 16, 16, .causal = true, .dropout = 0.125});
}

TEST(operands_of_16_bits) {
    check((problem){
        2, {97, 3}, {258, 3}, 2, 1, 19, 7, .ragged = true, .causal = true, .dtype = PLI_BF16});
    check((problem){1, {33}, {70}, 2, 2, 32, 32, .dropout = 0.25, .dtype = PLI_F16});
}

static void fill_vector(const pli_tensor *x, int64_t vector, double value) {
    for (int64_t i = 0; i < x->shape[3]; i++) set(x, vector * x->shape[3] + i, value);
}

/* Masks every 5th key and 7th query wholly, and fills them and all masked biases with `filler`. */
static void hide(const problem *p, const pli_tensor *x, double filler) {
    for (query at = {p, x, 0, 0, 0}; at.row < p->rows; at.row++)
        for (at.token = 0; at.token < p->tokens[0]; at.token++)
            for (at.head = 0; at.head < p->heads; at.head++)
                for (int key = 0; key < p->keys[0]; key++) {
                    bool no_key = key % 5 == 0 || key >= p->keys[at.row],
                         no_query = at.token % 7 == 0;
                    if (no_key || no_query) set(&x[MASK], score_place(at, key), 0);
                    if (no_key) fill_vector(&x[K], key_vector(at, key), filler);
                    if (no_key) fill_vector(&x[V], key_vector(at, key), filler);
                    if (no_query) fill_vector(&x[Q], query_vector(at), filler);
                    if (no_query) fill_vector(&x[COTANGENT], query_vector(at), filler);
                    if (!sees(at, key)) set(&x[BIAS], score_place(at, key), filler);
                }
}

static void check_hiding(double soft_cap, int table_width) {
    problem p = {2,
                 {30},
                 {260, 17},
                 2,
                 1,
                 5,
                 3,
                 .causal = true,
                 .masked = true,
                 .biased = true,
                 .dropout = 0.25,
                 soft_cap,
                 table_width};
    pli_graph *g = graph_for(&p);
    tensors arguments = problem_arguments(&p, g);
    hide(&p, arguments.items, 1);
    tensors expected = by_plain_loops(&p, arguments);
    const double fillers[] = {NAN, INFINITY, -3e38};
    for (int i = 0; i < COUNT_OF(fillers); i++) {
        hide(&p, arguments.items, fillers[i]);
        assert_kernels_give(g, arguments, expected, 1e-5);
        tensors defined = run_once(g, PLI_BACKEND_REFERENCE, arguments);
        assert_all_close(defined, expected, 1e-5);
        tensors_free(defined);
    }
    tensors_free(arguments);
    tensors_free(expected);
    pli_graph_free(g);
}

TEST(what_is_masked_has_no_effect) {
    check_hiding(0, 0);
    check_hiding(0.5, 9);
}

TEST(a_row_does_not_depend_on_its_place_in_the_batch) {
    problem
        alone = {1, {100}, {100}, 2, 1, 4, 4, .ragged = true, .causal = true, .dropout = 0.5},
        second = {
            2, {37, 100}, {37, 100}, 2, 1, 4, 4, .ragged = true, .causal = true, .dropout = 0.5};
    pli_graph *g = graph_for(&alone);
    tensors one = problem_arguments(&alone, g), two = problem_arguments(&second, g);
    set(&two.items[DROPOUT_KEYS], 1, get(&one.items[DROPOUT_KEYS], 0));
    const int moved[] = {Q, K, V, COTANGENT};
    for (int i = 0; i < COUNT_OF(moved); i++) {
        const pli_tensor *from = &one.items[moved[i]], *to = &two.items[moved[i]];
        int64_t count = pli_tensor_count(from);
        memcpy((float *)to->data + pli_tensor_count(to) - count, from->data,
               (size_t)count * sizeof(float));
    }
    tensors expected = run_once(g, PLI_BACKEND_INTERPRETER, one),
            results = run_once(g, PLI_BACKEND_INTERPRETER, two);
    for (int i = 0; i < COUNT_OF(moved); i++) {
        const pli_tensor *part = &expected.items[moved[i]], *whole = &results.items[moved[i]];
        int64_t count = pli_tensor_count(part);
        assert_memory_equal((float *)whole->data + pli_tensor_count(whole) - count, part->data,
                            (size_t)count * sizeof(float));
    }
    tensors_free(one);
    tensors_free(two);
    tensors_free(expected);
    tensors_free(results);
    pli_graph_free(g);
}

/* With q = 0 and v = 1, a result is the share of its keys that were kept, over 1 - rate. */
TEST(dropout_keeps_the_right_share) {
    problem p = {1, {200}, {500}, 1, 1, 1, 1, .dropout = 0.3};
    pli_graph *g = graph_for(&p);
    tensors arguments = problem_arguments(&p, g);
    for (int i = 0; i < p.tokens[0]; i++) set(&arguments.items[Q], i, 0);
    for (int i = 0; i < p.keys[0]; i++) set(&arguments.items[V], i, 1);
    tensors results = run_once(g, PLI_BACKEND_INTERPRETER, arguments);
    double mean = 0, variance = 0, expected_variance = p.dropout / (1 - p.dropout) / p.keys[0];
    for (int i = 0; i < p.tokens[0]; i++) {
        mean += get(&results.items[RESULT], i) / p.tokens[0];
        variance += pow(get(&results.items[RESULT], i) - 1, 2) / p.tokens[0];
    }
    assert_true(fabs(mean - 1) < 4 * sqrt(expected_variance / p.tokens[0]));
    assert_true(fabs(variance / expected_variance - 1) < 4 * sqrt(2.0 / p.tokens[0]));
    tensors_free(arguments);
    tensors_free(results);
    pli_graph_free(g);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_at_the_edges_of_blocks),
        cmocka_unit_test(batches_with_key_lengths),
        cmocka_unit_test(windows_across_tiles),
        cmocka_unit_test(windows_on_both_sides),
        cmocka_unit_test(soft_caps_and_position_biases),
        cmocka_unit_test(masks_and_biases),
        cmocka_unit_test(dropout_is_the_same_forward_and_backward),
        cmocka_unit_test(operands_of_16_bits),
        cmocka_unit_test(what_is_masked_has_no_effect),
        cmocka_unit_test(a_row_does_not_depend_on_its_place_in_the_batch),
        cmocka_unit_test(dropout_keeps_the_right_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
