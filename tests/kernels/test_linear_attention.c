/* Linear attention's kernels against its definition, and their promise of one answer. */
#include "harness.h"

#include "pliant_recurrent.h"

enum { Q, K, V, LOG_DECAY, BETA, STATES, OFFSETS, OPERANDS, MOST_ROWS = 4 };

typedef struct {
    int64_t key_heads, heads, dk, dv;
    int rows;
    int64_t lengths[MOST_ROWS];
} sizes;

/* Between them these have whole and partial blocks of columns, and rows that end before, at and
 * after the end of a chunk of the backward kernel. */
static const sizes assorted[] = {
    {1, 1, 1, 1, 1, {1}},   {1, 2, 3, 67, 3, {2, 0, 1}}, {2, 4, 2, 3, 4, {17, 0, 16, 3}},
    {1, 1, 19, 2, 1, {35}}, {1, 1, 2, 64, 2, {1, 3}},    {2, 2, 3, 5, 2, {0, 0}},
    {1, 2, 3, 5, 0, {0}},   {1, 2, 0, 5, 1, {18}},       {1, 2, 3, 0, 1, {2}},
    {3, 0, 2, 2, 2, {1, 1}}};

/* Large enough to be shared among threads. */
static const sizes large = {2, 4, 33, 150, 4, {37, 0, 1, 50}};

typedef struct {
    array of[OPERANDS];
} operands;

static array random_within(float low, float high, int rank, const int64_t *shape) {
    array a = array_zeros(PLI_F32, rank, shape);
    for (int64_t i = 0; i < a.count; i++)
        ((float *)a.data)[i] = low + (high - low) * (float)(random_word() >> 8) * 0x1p-24F;
    return a;
}

static operands random_operands(sizes n) {
    int64_t offsets[MOST_ROWS + 1] = {0};
    for (int row = 0; row < n.rows; row++) offsets[row + 1] = offsets[row] + n.lengths[row];
    const int64_t tokens = offsets[n.rows];
    const float unit = 1 / sqrtf((float)n.dk + 1); /* longer keys would make the state diverge */
    return (operands){{random_within(-1, 1, SHAPE(tokens, n.key_heads, n.dk)),
                       random_within(-unit, unit, SHAPE(tokens, n.key_heads, n.dk)),
                       random_within(-1, 1, SHAPE(tokens, n.heads, n.dv)),
                       random_within(-0.3F, 0, SHAPE(tokens, n.heads)),
                       random_within(0, 1, SHAPE(tokens, n.heads)),
                       random_within(-1, 1, SHAPE(n.rows, n.heads, n.dk, n.dv)),
                       integer_list(n.rows + 1, offsets)}};
}

/* ---- Graphs ---- */

static pli_graph *graph_with(pli_value *x[OPERANDS]) {
    static const char *const inputs[OPERANDS][2] = {
        {"q", "f32[n, key_heads, dk]"}, {"k", "f32[n, key_heads, dk]"},
        {"v", "f32[n, heads, dv]"},     {"log_decay", "f32[n, heads]"},
        {"beta", "f32[n, heads]"},      {"states", "f32[slots, heads, dk, dv]"},
        {"offsets", "i64[ends]"}};
    pli_graph *g = pli_graph_new();
    for (int i = 0; i < OPERANDS; i++) x[i] = pli_input(g, inputs[i][0], inputs[i][1]);
    return g;
}

static pli_linear_attention_options options_of(pli_value *const *x) {
    return (pli_linear_attention_options){sizeof(pli_linear_attention_options),
                                          .log_decay = x[LOG_DECAY], .beta = x[BETA],
                                          .offsets = x[OFFSETS], .states = x[STATES]};
}

static pli_value *joined(int count, pli_value *const *values) {
    pli_value *flat[OPERANDS];
    for (int i = 0; i < count; i++) flat[i] = pli_flatten(values[i], 0, -1);
    return pli_concat(0, count, flat);
}

/* The outputs, and then the final states. */
static pli_value *results_with(pli_value *const *x, pli_linear_attention_options options) {
    pli_value *results[2];
    results[0] = pli_linear_attention(x[Q], x[K], x[V], &options, &results[1]);
    return joined(2, results);
}

static pli_value *results_of(pli_value *const *x) { return results_with(x, options_of(x)); }

static pli_value *noise_like(pli_value *x, int key) {
    pli_value *shape[PLI_MAX_RANK];
    for (int axis = 0; axis < pli_rank(x); axis++) shape[axis] = pli_dim(x, axis);
    pli_graph *g = pli_graph_of(x);
    return pli_random_normal(pli_int(g, key), pli_int(g, 0), pli_rank(x), shape);
}

static pli_value *loss_of(pli_value *results) {
    return pli_sum(pli_mul(results, noise_like(results, OPERANDS)), 0);
}

static pli_value *results_and_gradients(pli_value *const *x, pli_linear_attention_options options) {
    pli_value *wanted[OFFSETS], *all[OPERANDS] = {results_with(x, options)};
    int count = 0;
    for (int i = 0; i < OFFSETS; i++)
        if (x[i]) wanted[count++] = x[i];
    assert_ok(pli_gradients(loss_of(all[0]), count, wanted, all + 1));
    return joined(1 + count, all);
}

/* Bit i of `omitted` leaves operand i out. */
static pli_program *compile_all(pli_backend backend, int omitted) {
    pli_value *x[OPERANDS];
    pli_graph *g = graph_with(x);
    for (int i = 0; i < OPERANDS; i++)
        if (omitted >> i & 1) x[i] = NULL;
    return compile_for(backend, g, results_and_gradients(x, options_of(x)));
}

static pli_program *compile_forward(void) {
    pli_value *x[OPERANDS];
    pli_graph *g = graph_with(x);
    return compile_for(PLI_BACKEND_INTERPRETER, g, results_of(x));
}

static void assert_near(array got, array expected) {
    assert_int_equal(got.count, expected.count);
    for (int64_t i = 0; i < got.count; i++) {
        const double right = array_get(&expected, i);
        if (!array_is_near(&got, i, right, 2e-5 * (1 + fabs(right))))
            fail_msg("element %d is %.9g, not %.9g", (int)i, array_get(&got, i), right);
    }
}

static void assert_follows(const pli_program *program, const pli_program *reference, int count,
                           const array *inputs) {
    array expected = {0};
    assert_ok(try_run(1, reference, &expected, count, inputs));
    assert_near(run(program, count, inputs), expected);
}

/* ---- Values and gradients ---- */

TEST(values_and_gradients_follow_the_definition) {
    static const int omissions[] = {0, 1 << BETA, 1 << LOG_DECAY | 1 << STATES};
    for (int i = 0; i < LENGTH_OF(assorted); i++) {
        const operands x = random_operands(assorted[i]);
        for (int j = 0; j < (i < 3 ? LENGTH_OF(omissions) : 1); j++)
            assert_follows(compile_all(PLI_BACKEND_INTERPRETER, omissions[j]),
                           compile_all(PLI_BACKEND_REFERENCE, omissions[j]), OPERANDS, x.of);
    }
}

/* Each operand moves along a random direction, in f64. Each gradient comes from a kernel that is
 * asked for no other. */
TEST(gradients_agree_with_finite_differences) {
    const operands given = random_operands((sizes){1, 2, 3, 4, 2, {18, 2}});
    for (int i = 0; i < OFFSETS; i++) {
        pli_value *x[OPERANDS], *gradient, *losses[2];
        pli_graph *g = graph_with(x);
        assert_ok(pli_gradients(loss_of(results_of(x)), PLI_VALUES(x[i]), &gradient));
        for (int j = 0; j < OFFSETS; j++) x[j] = pli_cast(x[j], PLI_F64);
        pli_value *middle = x[i],
                  *step = pli_mul(pli_cast(noise_like(x[i], i), PLI_F64), pli_float(g, 1e-6));
        for (int side = 0; side < 2; side++) {
            x[i] = side ? pli_add(middle, step) : pli_sub(middle, step);
            losses[side] = loss_of(results_of(x));
        }
        pli_value *change = pli_mul(pli_sum(pli_mul(gradient, step), PLI_ALL_AXES), pli_int(g, 2));
        pli_value *ratio = pli_cast(pli_div(change, pli_sub(losses[1], losses[0])), PLI_F32);
        array found = {0};
        assert_ok(
            try_run(1, compile_for(PLI_BACKEND_INTERPRETER, g, ratio), &found, OPERANDS, given.of));
        assert_true(array_is_near(&found, 0, 1, 1e-4));
    }
}

/* Each is stored with its first and last axes swapped, and its tokens in reverse. */
TEST(views_of_the_operands_follow_the_definition) {
    pli_program *programs[2];
    for (int i = 0; i < 2; i++) {
        pli_value *x[OPERANDS];
        pli_graph *g = graph_with(x);
        for (int j = 0; j < OFFSETS; j++) {
            pli_value *stored = pli_neg(pli_slice(pli_transpose(x[j], 0, -1), -1, NULL, NULL, -1));
            x[j] = pli_transpose(pli_slice(pli_neg(stored), -1, NULL, NULL, -1), 0, -1);
        }
        programs[i] = compile_for(i ? PLI_BACKEND_REFERENCE : PLI_BACKEND_INTERPRETER, g,
                                  results_and_gradients(x, options_of(x)));
    }
    assert_follows(programs[0], programs[1], OPERANDS, random_operands(assorted[1]).of);
}

/* ---- One answer ---- */

static array entries(array a, int64_t first, int64_t count) {
    const int64_t each = a.count / a.shape[0];
    a.data = array_at(&a, first * each);
    a.shape[0] = count;
    a.count = count * each;
    return a;
}

TEST(a_row_has_the_same_bits_alone_and_in_any_chunks) {
    const operands x = random_operands(large);
    const pli_program *program = compile_forward();
    const array whole = run(program, OPERANDS, x.of);
    const int64_t *offsets = x.of[OFFSETS].data, width = large.heads * large.dv;
    for (int row = 0; row < large.rows; row++) {
        array state = entries(x.of[STATES], row, 1);
        for (int64_t first = offsets[row], count = 0; first < offsets[row + 1];
             first += count, count = 3 * count + 1) {
            count = count < offsets[row + 1] - first ? count : offsets[row + 1] - first;
            operands part = {{[STATES] = state, [OFFSETS] = INTEGERS(0, count)}};
            for (int i = 0; i < STATES; i++) part.of[i] = entries(x.of[i], first, count);
            array results = {0};
            assert_ok(try_run(2, program, &results, OPERANDS, part.of));
            const array outputs = entries(results, 0, count * width);
            assert_true(array_is_part_of(&outputs, &whole, first * width));
            state.data = array_at(&results, outputs.count);
        }
        assert_true(array_is_part_of(&state, &whole, x.of[V].count + row * state.count));
    }
}

TEST(gradients_have_the_same_bits_at_any_thread_count_and_in_any_batch) {
    pli_value *values[OPERANDS], *gradient;
    pli_graph *g = graph_with(values);
    const pli_linear_attention_options options = options_of(values);
    pli_value *y = pli_linear_attention(values[Q], values[K], values[V], &options, NULL);
    assert_ok(pli_vjp(1, &y, &values[V], PLI_VALUES(values[K]), &gradient));
    const pli_program *program = compile_for(PLI_BACKEND_INTERPRETER, g, gradient);
    operands x = random_operands(large);
    const array whole = run(program, OPERANDS, x.of);
    const int64_t count = large.lengths[large.rows - 1], first = whole.shape[0] - count;
    for (int i = 0; i < STATES; i++) x.of[i] = entries(x.of[i], first, count);
    x.of[STATES] = entries(x.of[STATES], large.rows - 1, 1);
    x.of[OFFSETS] = INTEGERS(0, count);
    assert_true(same_bits(run(program, OPERANDS, x.of), entries(whole, first, count)));
}

/* ---- Pools of states ---- */

static pli_linear_attention_options with_slots(pli_graph *g, pli_value *const *x) {
    pli_linear_attention_options options = options_of(x);
    options.read_slots = pli_input(g, "read", "i64[rows]");
    options.write_slots = pli_input(g, "write", "i64[rows]");
    return options;
}

typedef struct {
    array of[OPERANDS + 2];
} pooled_operands;

/* Four rows, of which the second is empty, and five slots. */
static pooled_operands pooled(array read, array write) {
    const sizes n = {1, 2, 2, 65, 4, {1, 0, 2, 1}};
    pooled_operands x = {{[OPERANDS] = read, write}};
    memcpy(x.of, random_operands(n).of, sizeof(operands));
    x.of[STATES] = random_within(-1, 1, SHAPE(5, n.heads, n.dk, n.dv));
    return x;
}

TEST(slots_follow_the_definition) {
    pli_program *programs[2];
    for (int i = 0; i < 2; i++) {
        pli_value *x[OPERANDS], *gradient;
        pli_graph *g = graph_with(x);
        pli_value *results = results_with(x, with_slots(g, x));
        assert_ok(pli_gradients(loss_of(results), PLI_VALUES(x[STATES]), &gradient));
        programs[i] = compile_for(i ? PLI_BACKEND_REFERENCE : PLI_BACKEND_INTERPRETER, g,
                                  joined(PLI_VALUES(results, gradient)));
    }
    const pooled_operands cases[] = {pooled(INTEGERS(3, 1, 0, 4), INTEGERS(3, 1, 0, 4)),
                                     pooled(INTEGERS(2, 2, -1, 2), INTEGERS(0, 4, 1, -1)),
                                     pooled(INTEGERS(0, -1, 0, -1), INTEGERS(-1, 2, -1, 3))};
    for (int i = 0; i < LENGTH_OF(cases); i++)
        assert_follows(programs[0], programs[1], OPERANDS + 2, cases[i].of);
}

static array stored_pool(void) {
    pli_tensor pool;
    assert_ok(pli_store_get(harness.store, "pool", &pool));
    const array copy = array_of(PLI_F32, pool.data, pool.rank, pool.shape);
    pli_tensor_free(&pool);
    return copy;
}

static pli_program *compile_with_stored_pool(void) {
    pli_value *values[OPERANDS], *final;
    pli_graph *g = graph_with(values);
    pli_linear_attention_options options = with_slots(g, values);
    options.states = pli_state(g, "pool", "f32[slots, heads, dk, dv]");
    pli_value *y = pli_linear_attention(values[Q], values[K], values[V], &options, &final);
    pli_assign(options.states, final);
    return compile_for(PLI_BACKEND_INTERPRETER, g, y);
}

/* States of this size are written past the caches, if their rows are aligned. */
TEST(large_states_have_the_same_bits_in_a_pool) {
    for (int64_t dv = 128; dv <= 129; dv++) {
        const sizes n = {1, 2, 512, dv, 2, {1, 2}};
        pooled_operands x = {{[OPERANDS] = INTEGERS(0, 1), INTEGERS(2, 3)}};
        memcpy(x.of, random_operands(n).of, sizeof(operands));
        array expected = {0}, outputs = {0};
        assert_ok(try_run(1, compile_forward(), &expected, OPERANDS, x.of));
        const array before = array_zeros(PLI_F32, SHAPE(4, n.heads, n.dk, n.dv));
        array_copy(&before, 0, &x.of[STATES], 0, x.of[STATES].count);
        x.of[STATES] = before;
        const pli_tensor pool = array_tensor(&before);
        assert_ok(pli_store_set(harness.store, "pool", &pool, PLI_F32));
        assert_ok(try_run(3, compile_with_stored_pool(), &outputs, OPERANDS + 2, x.of));
        const array written = entries(stored_pool(), 2, 2);
        assert_true(array_is_part_of(&outputs, &expected, 0));
        assert_true(array_is_part_of(&written, &expected, outputs.count));
        arrays_free();
    }
}

TEST(a_pool_is_updated_in_place_unless_the_call_is_refused) {
    pli_value *values[OPERANDS];
    pli_graph *g = graph_with(values);
    const pli_program *pure =
        compile_for(PLI_BACKEND_INTERPRETER, g, results_with(values, with_slots(g, values)));
    const pli_program *program = compile_with_stored_pool();
    pli_program_info info = {.size = sizeof info};
    assert_ok(pli_program_get_info(program, &info));
    assert_int_equal(info.state_copies, 0);

    pooled_operands x = pooled(INTEGERS(3, 1, -1, 1), INTEGERS(3, 0, 2, -1));
    const array expected = run(pure, OPERANDS + 2, x.of);
    const pli_tensor first = array_tensor(&x.of[STATES]);
    assert_ok(pli_store_set(harness.store, "pool", &first, PLI_F32));
    array outputs = {0};
    assert_ok(try_run(2, program, &outputs, OPERANDS + 2, x.of));
    const array pool = stored_pool();
    assert_true(array_is_part_of(&outputs, &expected, 0));
    assert_true(array_is_part_of(&pool, &expected, outputs.count));

    const struct {
        int operand;
        array bad;
        const char *message;
    } cases[] = {{OPERANDS, INTEGERS(3, 1, 5, 1), "slot 5"},
                 {OPERANDS + 1, INTEGERS(3, -2, 2, -1), "slot -2"},
                 {OPERANDS, INTEGERS(3, 1, -1, 2), "one row writes what another uses: slot 2"},
                 {OPERANDS + 1, INTEGERS(3, 4, 2, 4), "one row writes what another uses: slot 4"},
                 {OFFSETS, INTEGERS(1, 1, 1, 3, 4), "first offset 1"},
                 {OFFSETS, INTEGERS(0, 1, 1, 3, 3), "last offset 3"},
                 {OFFSETS, INTEGERS(0, 2, 1, 3, 4), "row length -1"},
                 {OFFSETS, INTEGERS(0, 9, 1, 3, 4), "offset 9"},
                 {OFFSETS, INTEGERS(0, 4), "does not hold"}};
    for (int i = 0; i < LENGTH_OF(cases); i++) {
        pooled_operands wrong = x;
        wrong.of[cases[i].operand] = cases[i].bad;
        assert_int_equal(try_run(1, program, &outputs, OPERANDS + 2, wrong.of), PLI_ERROR_ARGUMENT);
        assert_error_has("linear_attention", cases[i].message);
        assert_true(same_bits(stored_pool(), pool));
    }
}

TEST(operands_that_do_not_fit_are_refused_as_the_graph_is_built) {
    static const char *const cases[][5] = {
        {"f32[n,2,4]", "f32[n,3,4]", "f32[1,3,4,4]", "f32[n,3]", "3 value heads do not divide"},
        {"f32[n,2,4]", "f32[n,2,5]", "f32[1,2,5,4]", "f32[n,2]", "sizes of the states"},
        {"f32[n,2,4]", "f32[n,2,4]", "f32[2,2,4,4]", "f32[n,2]", "sizes of the states"},
        {"f32[n,2,4]", "f32[n,2,4]", "f32[1,2,4,4]", "f32[n,3]", "2"},
        {"i64[n,2,4]", "f32[n,2,4]", "f32[1,2,4,4]", "f32[n,2]", "must be floats"}};
    for (int i = 0; i < LENGTH_OF(cases); i++) {
        pli_graph *g = pli_graph_new();
        pli_value *k = pli_input(g, "k", cases[i][0]), *v = pli_input(g, "v", cases[i][1]),
                  *final = k;
        const pli_linear_attention_options options = {sizeof options,
                                                      .states = pli_input(g, "s", cases[i][2]),
                                                      .beta = pli_input(g, "beta", cases[i][3])};
        assert_null(pli_linear_attention(k, k, v, &options, &final));
        assert_null(final);
        assert_int_equal(pli_graph_status(g), PLI_ERROR_ARGUMENT);
        assert_error_has("linear_attention", cases[i][4]);
        pli_graph_free(g);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_and_gradients_follow_the_definition),
        cmocka_unit_test(a_row_has_the_same_bits_alone_and_in_any_chunks),
        cmocka_unit_test(gradients_have_the_same_bits_at_any_thread_count_and_in_any_batch),
        cmocka_unit_test(large_states_have_the_same_bits_in_a_pool),
    };
    const struct CMUnitTest under_one_isa[] = {
        cmocka_unit_test(gradients_agree_with_finite_differences),
        cmocka_unit_test(views_of_the_operands_follow_the_definition),
        cmocka_unit_test(slots_follow_the_definition),
        cmocka_unit_test(a_pool_is_updated_in_place_unless_the_call_is_refused),
        cmocka_unit_test(operands_that_do_not_fit_are_refused_as_the_graph_is_built),
    };
    const int failures = cmocka_run_group_tests(under_one_isa, harness_start, harness_stop);
    return failures + run_under_each_isa(tests, LENGTH_OF(tests));
}
