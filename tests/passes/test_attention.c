/* Spelled-out attention becomes the attention op, with the same values and in linear memory. */
#include "gradients/harness.h"
#include "pliant_explain.h"

#include <float.h>

enum { DEPTH = 8 };

typedef enum { HEADS_APART, HEADS_IN_BATCH, GROUPS_IN_ROWS, LAYOUTS } layout;
typedef enum { SELF, CROSS, ONE_QUERY, KINDS } kind;
typedef enum { ON_QUERIES, ON_SCORES, NEGATED, AFTER_MASKS, CAPPED, SCALINGS } scaling;
typedef enum { LOWEST, MINUS_INFINITY, WHERE_ZERO, ADDED_LOWEST, ADDED_INFINITY, FILLS } fill;
typedef enum { NO_BIAS, KEY_BIAS, DISTANCE_BIAS, FULL_BIAS, BIASES } bias;

/* Bits of a set. */
typedef enum {
    CAUSAL,
    CAUSAL_FROM_THE_START,
    CAUSAL_BY_DATA,
    WINDOW,
    BAND,
    KEY_PADDING,
    PADDING_PRODUCT,
    SEGMENTS,
    CONDITIONS
} condition;

typedef struct {
    layout layout;
    kind kind;
    scaling scaling;
    fill fill;
    bias bias;
    unsigned conditions;
    bool masks_one_by_one;
    int kv_heads, group;
    pli_dtype dtype;
} variant;

typedef struct {
    variant is;
    pli_graph *g;
    pli_value *batch, *queries, *keys, *kv_heads, *group, *heads;
    pli_value *weights; /* once built */
} model;

static pli_value *number(const model *m, double value) { return pli_float(m->g, value); }

static pli_value *input(const model *m, pli_dtype dtype, int rank, pli_value *const *sizes) {
    char shape[48] = "";
    for (int i = 0; i < rank; i++)
        snprintf(shape + strlen(shape), sizeof shape - strlen(shape), "%c%s%s", i ? ',' : '[',
                 pli_size_text(sizes[i]), i == rank - 1 ? "]" : "");
    return typed_input(m->g, dtype, shape);
}

/* ---- Masks and biases, which broadcast to [batch, heads, queries, keys] ---- */

static pli_value *indices(const model *m, pli_value *count) {
    return pli_cast(pli_arange(pli_int(m->g, 0), count), PLI_I32);
}

/* The key's index less the query's. */
static pli_value *distance(const model *m) {
    return pli_sub(indices(m, m->keys), pli_unsqueeze(indices(m, m->queries), 1));
}

static pli_value *for_each(const model *m, pli_value *queries, pli_value *keys) {
    return pli_unsqueeze(input(m, PLI_F32, PLI_VALUES(m->batch, queries, keys)), 1);
}

static pli_value *build_condition(const model *m, condition which) {
    pli_value *one = pli_int(m->g, 1), *zero = pli_int(m->g, 0), *three = pli_int(m->g, 3);
    pli_value *past = pli_sub(m->keys, m->queries);
    switch (which) {
    case CAUSAL:
        return pli_ge(pli_add(pli_unsqueeze(indices(m, m->queries), 1), past), indices(m, m->keys));
    case CAUSAL_FROM_THE_START: {
        if (m->is.kind == ONE_QUERY) return pli_le(distance(m), zero);
        pli_value *all = indices(m, pli_add(m->keys, m->queries));
        pli_value *square = pli_not(pli_gt(all, pli_unsqueeze(all, 1)));
        return pli_narrow(pli_narrow(square, 0, zero, m->queries), 1, zero, m->keys);
    }
    case CAUSAL_BY_DATA:
        return pli_le(distance(m), pli_cast(pli_mul(for_each(m, one, one), three), PLI_I32));
    case WINDOW: return pli_not(pli_le(distance(m), pli_sub(past, three)));
    case BAND: return pli_lt(pli_abs(distance(m)), three);
    case KEY_PADDING: return pli_gt(for_each(m, one, m->keys), zero);
    case PADDING_PRODUCT:
        return pli_ne(pli_mul(pli_max(for_each(m, m->queries, one), zero),
                              pli_max(for_each(m, one, m->keys), zero)),
                      zero);
    default:
        return pli_eq(pli_sign(for_each(m, m->queries, one)), pli_sign(for_each(m, one, m->keys)));
    }
}

static pli_value *build_bias(const model *m) {
    pli_value *one = pli_int(m->g, 1);
    switch (m->is.bias) {
    case KEY_BIAS: return for_each(m, one, m->keys);
    case DISTANCE_BIAS:
        return pli_mul(pli_cast(pli_min(pli_abs(distance(m)), pli_int(m->g, 2)), PLI_F32),
                       input(m, PLI_F32, PLI_VALUES(m->heads, one, one)));
    default: return input(m, PLI_F32, PLI_VALUES(m->heads, m->queries, m->keys));
    }
}

/* With groups in the rows, the scores are [group, batch, kv heads, queries, keys], as in JAX. */
static pli_value *like_scores(const model *m, pli_value *x) {
    x = pli_expand(x, PLI_VALUES(m->batch, m->heads, m->queries, m->keys));
    if (m->is.layout != GROUPS_IN_ROWS) return x;
    x = pli_reshape(x, PLI_VALUES(m->batch, m->kv_heads, m->group, m->queries, m->keys));
    return pli_permute(x, PLI_AXES(2, 0, 1, 3, 4));
}

static pli_value *masked(const model *m, pli_value *scores, pli_value *mask) {
    pli_value *lowest = number(m, m->is.dtype == PLI_BF16 ? -0x1.fep127 : -FLT_MAX);
    pli_value *infinite = number(m, -INFINITY), *zero = number(m, 0);
    pli_value *ones = pli_cast(mask, m->is.dtype);
    switch (m->is.fill) {
    case LOWEST: return pli_where(like_scores(m, mask), scores, lowest);
    case MINUS_INFINITY: return pli_where(like_scores(m, pli_not(mask)), infinite, scores);
    case WHERE_ZERO: return pli_where(pli_eq(like_scores(m, ones), zero), number(m, -1e10), scores);
    case ADDED_LOWEST:
        return pli_add(scores, like_scores(m, pli_mul(pli_sub(number(m, 1), ones), lowest)));
    default:
        return pli_add(like_scores(m, pli_cast(pli_where(mask, zero, infinite), m->is.dtype)),
                       scores);
    }
}

static pli_value *with_masks(const model *m, pli_value *scores) {
    pli_value *all = NULL;
    for (condition which = 0; which < CONDITIONS; which++) {
        if (!(m->is.conditions >> which & 1)) continue;
        pli_value *mask = build_condition(m, which);
        if (m->is.masks_one_by_one) scores = masked(m, scores, mask);
        all = all ? pli_and(all, mask) : mask;
    }
    return all && !m->is.masks_one_by_one ? masked(m, scores, all) : scores;
}

/* ---- The layers ---- */

/* As JAX spells it, with every step rounded. */
static pli_value *softmax_by_steps(pli_value *x) {
    pli_value *peak = pli_max(pli_float(pli_graph_of(x), -INFINITY), pli_amax(x, -1));
    pli_value *powers = pli_exp(pli_sub(x, pli_stop_gradient(pli_unsqueeze(peak, -1))));
    return pli_div(powers, pli_unsqueeze(pli_sum(powers, -1), -1));
}

static pli_value *weights_for(model *m, pli_value *scores) {
    pli_value *two = number(m, 2);
    if (m->is.scaling == ON_SCORES) scores = pli_div(scores, pli_sqrt(number(m, DEPTH)));
    if (m->is.scaling == NEGATED) scores = pli_mul(number(m, -0.25), scores);
    if (m->is.scaling == CAPPED) scores = pli_mul(pli_tanh(pli_div(scores, two)), two);
    if (m->is.bias) scores = pli_add(scores, like_scores(m, pli_cast(build_bias(m), m->is.dtype)));
    scores = with_masks(m, scores);
    if (m->is.scaling == AFTER_MASKS) scores = pli_div(scores, number(m, 4));
    return m->weights =
               m->is.layout == HEADS_APART ? pli_softmax(scores, -1) : softmax_by_steps(scores);
}

/* x is [batch, kv heads, keys, depth]. */
static pli_value *repeated(const model *m, pli_value *x) {
    pli_value *depth = pli_dim(x, 3);
    x = pli_expand(pli_unsqueeze(x, 2),
                   PLI_VALUES(m->batch, m->kv_heads, m->group, m->keys, depth));
    return pli_flatten(x, m->is.layout == HEADS_IN_BATCH ? 0 : 1, 2);
}

/* Each of q, k and v is [batch, heads, tokens, depth]. */
static pli_value *attend(model *m, pli_value *q, pli_value *k, pli_value *v) {
    if (m->is.layout == GROUPS_IN_ROWS) {
        q = pli_transpose(pli_unflatten(q, 1, PLI_VALUES(m->kv_heads, m->group)), 2, 3);
        pli_value *scores = pli_matmul(pli_flatten(q, 2, 3), pli_transpose(k, 2, 3));
        scores = pli_unflatten(scores, 2, PLI_VALUES(m->queries, m->group));
        pli_value *weights = weights_for(m, pli_permute(scores, PLI_AXES(3, 0, 1, 2, 4)));
        weights = pli_flatten(pli_permute(weights, PLI_AXES(1, 2, 4, 0, 3)), 3, 4);
        return pli_matmul(pli_transpose(v, 2, 3), weights);
    }
    const int merged = m->is.layout == HEADS_IN_BATCH;
    pli_value *scores =
        pli_matmul(pli_flatten(q, 0, merged), pli_transpose(repeated(m, k), -1, -2));
    scores = pli_reshape(scores, PLI_VALUES(m->batch, m->heads, m->queries, m->keys));
    return pli_matmul(pli_flatten(weights_for(m, scores), 0, merged), repeated(m, v));
}

/* Its symbols are b, n and m, in that order. */
static model model_for(variant is) {
    model m = {is, .g = pli_graph_new()};
    m.batch = pli_size(m.g, "b", 0, INT64_MAX);
    m.keys = pli_size(m.g, "n", 0, INT64_MAX);
    m.queries = pli_size(m.g, "m", 0, INT64_MAX);
    if (is.kind != CROSS) m.queries = is.kind == SELF ? m.keys : pli_int(m.g, 1);
    m.kv_heads = pli_int(m.g, is.kv_heads);
    m.group = pli_int(m.g, is.group);
    m.heads = pli_mul(m.kv_heads, m.group);
    return m;
}

static pli_value *build(model *m) {
    pli_value *depth = pli_int(m->g, DEPTH), *value_depth = pli_int(m->g, m->is.group);
    pli_value *q = input(m, m->is.dtype, PLI_VALUES(m->batch, m->queries, m->heads, depth));
    pli_value *k = input(m, m->is.dtype, PLI_VALUES(m->batch, m->kv_heads, m->keys, depth));
    pli_value *v = input(m, m->is.dtype, PLI_VALUES(m->batch, m->keys, m->kv_heads, value_depth));
    if (m->is.scaling == ON_QUERIES) q = pli_mul(q, number(m, 0.25));
    return attend(m, pli_transpose(q, 1, 2), k, pli_transpose(v, 1, 2));
}

/* ---- Checks ---- */

static void keep_graph(void *kept, const char *pass, double seconds, const char *text) {
    (void)seconds;
    if (strcmp(pass, "recognize") == 0) *(char **)kept = strdup(text);
}

/* The graph after the pass. Free it. */
static char *recognized(const pli_graph *g) {
    char *text = NULL;
    pli_compile_options options = {sizeof options, PLI_BACKEND_INTERPRETER, keep_graph,
                                   .dump_context = &text};
    pli_program *program = pli_compile(g, &options);
    assert_made(program);
    pli_program_free(program);
    return text;
}

static bool is_recognized(const pli_graph *g) {
    char *text = recognized(g);
    const bool found = strstr(text, "= attention(") && !strstr(text, "= matmul(");
    free(text);
    return found;
}

static int64_t scratch_at(const pli_explanation *explanation, int64_t tokens) {
    const pli_symbol_value symbols[] = {{"b", 2}, {"n", tokens}, {"m", tokens}};
    pli_memory_need need = {.size = sizeof need};
    assert_ok(pli_explanation_memory(
        explanation,
        &(pli_call_sizes){sizeof(pli_call_sizes), COUNT_OF(symbols), .symbols = symbols}, &need));
    return need.scratch;
}

static bool has_linear_scratch(const pli_graph *g) {
    pli_explanation *explanation = pli_explain(g);
    assert_made(explanation);
    const int64_t tokens = 1 << 20, bytes = scratch_at(explanation, tokens);
    const bool is_linear = scratch_at(explanation, 16 * tokens) <= 16 * bytes + 4096;
    pli_explanation_free(explanation);
    return is_linear;
}

/* Against the graph as it is written, with NaN in the same places. */
static void compare(const model *m, pli_backend backend, int seed) {
    static const int64_t all_sizes[][3] = {{2, 7, 4}, {3, 2, 5}, {1, 1, 1},
                                           {0, 2, 2}, {2, 0, 3}, {1, 3, 0}};
    pli_program *written = compile_for(m->g, PLI_BACKEND_REFERENCE),
                *ours = compile_for(m->g, backend);
    pli_runner *runner = runner_with(1);
    for (int i = 0; i < COUNT_OF(all_sizes); i++) {
        tensors arguments = arguments_for(m->g, all_sizes[i]);
        tensors wanted = run(runner, written, arguments), found = run(runner, ours, arguments);
        assert_int_equal(pli_tensor_count(found.items), pli_tensor_count(wanted.items));
        for (int64_t j = 0; j < pli_tensor_count(wanted.items); j++) {
            const double a = get(found.items, j), b = get(wanted.items, j);
            if (isnan(b) ? !isnan(a) : !(fabs(a - b) < (m->is.dtype == PLI_F32 ? 1e-5 : 0.04)))
                fail_msg("seed %d, sizes %d: element %ld is %g, not %g", seed, i, (long)j, a, b);
        }
        tensors_free(arguments);
        tensors_free(wanted);
        tensors_free(found);
    }
    pli_runner_free(runner);
    pli_program_free(written);
    pli_program_free(ours);
}

static int draw(int seed, int which, int count) {
    return (int)int_mod(random_bits(seed, which), count);
}

static variant random_variant(int seed) {
    return (variant){draw(seed, 0, LAYOUTS),
                     draw(seed, 1, KINDS),
                     draw(seed, 2, SCALINGS),
                     draw(seed, 3, FILLS),
                     draw(seed, 4, 2) ? NO_BIAS : draw(seed, 5, BIASES),
                     draw(seed, 6, 1 << CONDITIONS) & draw(seed, 7, 1 << CONDITIONS),
                     draw(seed, 8, 4) == 0,
                     1 + draw(seed, 9, 2),
                     1 + draw(seed, 10, 3),
                     draw(seed, 11, 4) ? PLI_F32 : PLI_BF16};
}

/* With a finite fill, a bias or a sum of masks decides among the masked keys, pair by pair. */
static bool needs_no_pairs(variant is) {
    const bool is_infinite = is.fill == MINUS_INFINITY || is.fill == ADDED_INFINITY;
    const bool is_sum = is.bias || (is.masks_one_by_one && is.fill == ADDED_LOWEST);
    return !(is.conditions >> SEGMENTS & 1) && is.bias != FULL_BIAS && (is_infinite || !is_sum);
}

static void check_variants(int first, int count, pli_backend backend) {
    for (int seed = first; seed < first + count; seed++) {
        model m = model_for(random_variant(seed));
        output_all(PLI_VALUES(build(&m)));
        if (!is_recognized(m.g)) fail_msg("seed %d is not recognised", seed);
        if (needs_no_pairs(m.is) && !has_linear_scratch(m.g))
            fail_msg("seed %d is quadratic", seed);
        compare(&m, backend, seed);
        pli_graph_free(m.g);
    }
}

TEST(variants_keep_their_values_in_linear_memory) {
    check_variants(0, 400, PLI_BACKEND_INTERPRETER);
}

TEST(generated_code_agrees) { check_variants(1000, 6, PLI_BACKEND_NATIVE); }

static const variant plain = {
    .conditions = 1 << CAUSAL, .kv_heads = 2, .group = 3, .dtype = PLI_F32};

/* The op's attributes are `causal` and `window`, and its seventh to ninth operands are about rows.
 */
TEST(masks_that_skip_work_are_proved) {
    static const struct {
        kind kind;
        unsigned conditions;
        const char *wanted;
    } cases[] = {{SELF, 1 << CAUSAL, "_, _, _, _, _, _, _, _; 1, 0)"},
                 {SELF, 1 << CAUSAL_FROM_THE_START | 1 << PADDING_PRODUCT, "; 1, 0)"},
                 {CROSS, 1 << CAUSAL | 1 << WINDOW, "_, _, _, _, _, _, _, _; 1, 3)"},
                 {ONE_QUERY, 1 << CAUSAL_BY_DATA, ", _, _, %"}};
    for (int i = 0; i < COUNT_OF(cases) * FILLS; i++) {
        variant is = plain;
        is.kind = cases[i / FILLS].kind;
        is.conditions = cases[i / FILLS].conditions;
        is.fill = i % FILLS;
        model m = model_for(is);
        output_all(PLI_VALUES(build(&m)));
        char *text = recognized(m.g);
        assert_text_has(text, cases[i / FILLS].wanted);
        free(text);
        pli_graph_free(m.g);
    }
}

TEST(repeated_keys_are_read_in_place) {
    for (layout each = 0; each < LAYOUTS; each++) {
        variant is = plain;
        is.layout = each;
        is.scaling = ON_QUERIES;
        model m = model_for(is);
        output_all(PLI_VALUES(build(&m)));
        pli_program *program = compile_for(m.g, PLI_BACKEND_INTERPRETER);
        assert_int_equal(info_of(program).steps, 3); /* the scale, attention, and a transpose */
        pli_program_free(program);
        pli_graph_free(m.g);
    }
}

TEST(attention_in_a_loop_is_recognised) {
    model m = model_for(plain);
    pli_variable *sum = pli_variable_new(number(&m, 0));
    pli_value *step = pli_loop_begin(pli_int(m.g, 2), NULL);
    pli_write(sum, pli_add(pli_read(sum), pli_mul(pli_mean(build(&m), PLI_ALL_AXES), step)));
    pli_loop_end(m.g);
    output_all(PLI_VALUES(pli_read(sum)));
    assert_true(is_recognized(m.g));
    compare(&m, PLI_BACKEND_INTERPRETER, 0);
    pli_graph_free(m.g);
}

TEST(weights_that_something_else_reads_are_kept) {
    model m = model_for(plain);
    pli_value *y = build(&m);
    output_all(PLI_VALUES(y, pli_amax(m.weights, 2)));
    char *text = recognized(m.g);
    assert_null(strstr(text, "= attention("));
    free(text);
    pli_graph_free(m.g);
}

/* Each is nearly attention. The square shapes would let a wrong axis pass unnoticed. */
TEST(look_alikes_keep_their_meaning) {
    for (int which = 0; which < 6; which++) {
        model m = model_for(plain);
        pli_value *x = input(&m, PLI_F32, PLI_VALUES(m.keys, m.keys));
        pli_value *scores = pli_matmul(x, x), *visible = pli_gt(x, number(&m, 0));
        pli_value *powers = pli_exp(pli_sub(scores, pli_unsqueeze(pli_amax(scores, 1), 1)));
        pli_value *weights[] = {
            pli_softmax(scores, 0),
            pli_div(powers, pli_sum(powers, 1)),
            pli_softmax(pli_where(visible, scores, number(&m, -2)), 1),
            pli_softmax(pli_mul(scores, x), 1),
            pli_softmax(pli_tanh(pli_add(scores, x)), 1),
            pli_softmax(pli_neg(pli_where(visible, scores, number(&m, -1e9))), 1)};
        output_all(PLI_VALUES(pli_matmul(weights[which], x)));
        assert_false(is_recognized(m.g));
        pli_graph_free(m.g);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(variants_keep_their_values_in_linear_memory),
        cmocka_unit_test(generated_code_agrees),
        cmocka_unit_test(masks_that_skip_work_are_proved),
        cmocka_unit_test(repeated_keys_are_read_in_place),
        cmocka_unit_test(attention_in_a_loop_is_recognised),
        cmocka_unit_test(weights_that_something_else_reads_are_kept),
        cmocka_unit_test(look_alikes_keep_their_meaning)};
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
