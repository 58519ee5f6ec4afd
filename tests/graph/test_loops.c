/* Variables, loops and conditions: what they compute, what they refuse, and what they cost. */
#include "support/running.h"

#include <string.h>

#define INT(value) pli_int(g, value)
#define BOOL(value) ((pli_tensor){.data = &(bool){value}, .dtype = PLI_BOOL})

static pli_value *entry(pli_value *x, pli_value *index) { return pli_gather(x, 0, index); }

RIG_TEST(a_scan_runs_at_every_length_from_one_compile) {
    pli_value *x = pli_input(g, "x", "f32[n]");
    pli_variable *sum = pli_variable_new(pli_float(g, 0.5));
    pli_value *step = pli_loop_begin(pli_dim(x, 0), NULL);
    pli_write(sum, pli_add(pli_read(sum), entry(x, step)));
    pli_variable *sums = pli_collect(pli_read(sum)), *indices = pli_collect(step);
    pli_output(g, "steps", pli_loop_end(g));
    pli_output(g, "sums", pli_read(sums));
    pli_output(g, "indices", pli_read(indices));
    pli_output(g, "sum", pli_read(sum));
    rig_compile(r, g);
    int64_t compiles = pli_compile_count();
    assert_ok(RUN(r, F32S(1, 2, 4)));
    assert_output(r, 0, "i64 3");
    assert_output(r, 1, "f32[3] 1.5 3.5 7.5");
    assert_output(r, 2, "i64[3] 0 1 2");
    assert_output(r, 3, "f32 7.5");
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(0))));
    assert_output(r, 0, "i64 0");
    assert_output(r, 1, "f32[0]");
    assert_output(r, 3, "f32 0.5");
    assert_ok(RUN(r, F32S(8)));
    assert_output(r, 1, "f32[1] 8.5");
    assert_int_equal(pli_compile_count(), compiles);
}

RIG_TEST(the_index_is_a_size) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *bound = pli_size(g, "step", 0, 100);
    pli_value *step = pli_loop_begin(bound, NULL);
    pli_value *prefix = pli_narrow(x, 0, INT(0), pli_add(step, INT(1)));
    pli_variable *sums = pli_collect(pli_sum(pli_cumsum(prefix, 0), 0));
    pli_loop_end(g);
    pli_output(g, "sums", pli_read(sums));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1, 2, 4), I64(3)));
    assert_output(r, 0, "f32[3] 1 4 11");
    assert_refused(RUN(r, F32S(1, 2, 4), I64(4)), "narrow(x)", "does not hold", "= 3");
}

/* Each row halves until it is below 1. */
static void build_halving(pli_graph *g) {
    pli_value *start = pli_input(g, "x", "f32[rows]"), *bound = pli_size(g, "bound", 0, INT64_MAX);
    pli_variable *x = pli_variable_new(start), *done = pli_variable_new(pli_lt(start, INT(1))),
                 *lengths = pli_variable_new(pli_cast(pli_lt(start, start), PLI_I64));
    pli_loop_begin(bound, done);
    pli_value *half = pli_mul(pli_read(x), pli_float(g, 0.5));
    pli_write_rows(x, half);
    pli_write_rows(lengths, pli_add(pli_read(lengths), INT(1)));
    /* This is false again in a row's next iteration, but the row must stay finished. */
    pli_write(done, pli_and(pli_lt(half, INT(1)), pli_ge(half, pli_float(g, 0.5))));
    pli_variable *halves = pli_collect(half);
    pli_output(g, "steps", pli_loop_end(g));
    pli_output(g, "x", pli_read(x));
    pli_output(g, "lengths", pli_read(lengths));
    pli_output(g, "halves", pli_read(halves));
}

RIG_TEST(rows_finish_on_their_own_and_the_last_ends_the_loop) {
    build_halving(g);
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(4, 1), I64(4)));
    assert_output(r, 0, "i64 3");
    assert_output(r, 1, "f32[2] 0.5 0.5");
    assert_output(r, 2, "i64[2] 3 1");
    assert_output(r, 3, "f32[4,2] 2 0.5 1 0 0.5 0 0 0");
    assert_ok(RUN(r, F32S(64, 0), I64(2)));
    assert_output(r, 0, "i64 2");
    assert_output(r, 3, "f32[2,2] 32 0 16 0");
    assert_ok(RUN(r, F32S(0, 0), I64(1)));
    assert_output(r, 0, "i64 0");
    assert_output(r, 3, "f32[1,2] 0 0");
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(0)), I64(3)));
    assert_output(r, 0, "i64 0");
}

RIG_TEST(a_huge_bound_costs_nothing) {
    pli_variable *x = pli_variable_new(pli_input(g, "x", "i64")),
                 *done = pli_variable_new(pli_lt(INT(1), INT(0)));
    pli_loop_begin(INT(INT64_MAX), done);
    pli_value *n = pli_read(x), *odd = pli_eq(pli_mod(n, INT(2)), INT(1));
    pli_write(x, pli_where(odd, pli_add(pli_mul(n, INT(3)), INT(1)), pli_floor_div(n, INT(2))));
    pli_write(done, pli_eq(pli_read(x), INT(1)));
    pli_collect(n); /* never read, so never allocated */
    pli_output(g, "steps", pli_loop_end(g));
    rig_compile(r, g);
    assert_ok(RUN(r, I64(27)));
    assert_output(r, 0, "i64 111");
}

RIG_TEST(only_the_chosen_branch_runs_and_is_checked) {
    pli_value *table = pli_input(g, "table", "f32[n]"), *index = pli_input(g, "index", "i64");
    pli_variable *y = pli_variable_new(pli_float(g, -1)), *misses = pli_variable_new(INT(0));
    pli_if(pli_lt(index, pli_dim(table, 0)));
    pli_write(y, entry(table, index));
    pli_else(g);
    pli_write(misses, pli_add(pli_read(misses), INT(1)));
    pli_if_end(g);
    pli_output(g, "y", pli_read(y));
    pli_output(g, "misses", pli_read(misses));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(5, 6), I64(1)));
    assert_output(r, 0, "f32 6");
    assert_output(r, 1, "i64 0");
    assert_ok(RUN(r, F32S(5, 6), I64(2)));
    assert_output(r, 0, "f32 -1");
    assert_output(r, 1, "i64 1");
    assert_refused(RUN(r, F32S(5, 6), I64(-1)), "gather(table): index -1");
}

RIG_TEST(a_requirement_holds_in_a_block_with_no_results) {
    pli_value *n = pli_size(g, "n", 0, 9);
    pli_if(pli_input(g, "strict", "bool"));
    pli_require(pli_lt(n, INT(5)), "small");
    pli_if_end(g);
    rig_compile(r, g);
    assert_ok(RUN(r, I64(7), BOOL(false)));
    assert_ok(RUN(r, I64(4), BOOL(true)));
    assert_refused(RUN(r, I64(7), BOOL(true)), "small");
}

RIG_TEST(specializing_drops_a_block_that_its_sizes_rule_out) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *n = pli_dim(x, 0);
    pli_variable *first = pli_variable_new(pli_float(g, 9));
    pli_if(pli_gt(n, INT(0)));
    pli_write(first, entry(x, INT(0)));
    pli_if_end(g);
    pli_value *step = pli_loop_begin(n, NULL);
    pli_variable *copy = pli_collect(entry(x, step));
    pli_loop_end(g);
    pli_output(g, "y",
               pli_concat(0, PLI_VALUES(pli_read(copy), pli_unsqueeze(pli_read(first), 0))));
    static const char *const expected[] = {"f32[1] 9", "f32[2] 0 0", "f32[3] 0 1 0"};
    for (int64_t size = 0; size < COUNT_OF(expected); size++) {
        pli_graph *fixed = pli_graph_specialize(g, 1, &n, &size);
        assert_made(fixed);
        rig_compile(r, fixed);
        pli_graph_free(fixed);
        assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(size))));
        assert_output(r, 0, expected[size]);
    }
}

RIG_TEST(variables_change_at_once_and_nest) {
    pli_value *n = pli_size(g, "n", 0, 9);
    pli_variable *a = pli_variable_new(INT(0)), *b = pli_variable_new(INT(1)), *late = NULL;
    pli_value *outer = pli_loop_begin(n, NULL), *old = pli_read(a);
    pli_write(a, pli_read(b));
    pli_write(b, pli_add(old, pli_read(b)));
    pli_value *inner = pli_loop_begin(outer, NULL);
    late = pli_variable_beside(a, pli_full(INT(100), PLI_I64, PLI_VALUES(n)));
    pli_write(late, pli_index_add(pli_read(late), 0, inner, pli_read(a)));
    pli_loop_end(g);
    pli_loop_end(g);
    pli_output(g, "fibonacci", pli_read(a));
    pli_output(g, "late", pli_read(late));
    rig_compile(r, g);
    assert_ok(RUN(r, I64(5)));
    assert_output(r, 0, "i64 5");
    assert_output(r, 1, "i64[5] 111 110 108 105 100");
}

static void build_appending(pli_graph *g, bool early) {
    pli_value *ids = pli_input(g, "ids", "i64[n]"), *state = pli_state(g, "log", "f32[3]");
    if (early) pli_allow_early_writes(state);
    pli_value *step = pli_loop_begin(pli_dim(ids, 0), NULL);
    pli_variable *log = pli_state_variable(state);
    pli_value *found = entry(pli_state(g, "table", "f32[2]"), entry(ids, step));
    pli_write(log, pli_index_copy(pli_read(log), 0, step, found));
    pli_loop_end(g);
}

RIG_TEST(a_refused_iteration_leaves_the_state_as_it_was) {
    build_appending(g, false);
    rig_compile(r, g);
    rig_set(r, "table", F32S(5, 6));
    rig_set(r, "log", F32S(0, 0, 0));
    assert_refused(RUN(r, I64S(1, 2)), "index 2", "nothing was written");
    assert_refused(RUN(r, I64S(1, 1, 1, 1)), "does not hold", "step = 3");
    assert_state(r, "log", "f32[3] 0 0 0");
    assert_ok(RUN(r, I64S(1, 0)));
    assert_state(r, "log", "f32[3] 6 5 0");
}

RIG_TEST(early_writes_need_no_copy) {
    build_appending(g, true);
    char *text = pli_graph_print(g);
    pli_graph *parsed = pli_graph_parse(text, strlen(text));
    rig_compile(r, parsed);
    pli_graph_free(parsed);
    pli_text_free(text);
    assert_int_equal(rig_info(r).state_copies, 0);
    rig_set(r, "table", F32S(5, 6));
    rig_set(r, "log", F32S(0, 0, 0));
    assert_ok(RUN(r, I64S(1, 0)));
    assert_state(r, "log", "f32[3] 6 5 0");
}

/* The weight goes into panels, and then back when another program wants it plain. */
RIG_TEST(a_body_reads_weights_in_any_layout) {
    pli_tensor weight = rig_noise(r, 1, PLI_F32, SHAPE(40, 33)),
               x = rig_noise(r, 2, PLI_F32, SHAPE(3, 33));
    rig_set(r, "w", weight);
    for (int also_outside = 0; also_outside < 2; also_outside++, g = rig_graph(r)) {
        pli_value *rows = pli_input(g, "x", "f32[n,33]"), *w = pli_state(g, "w", "f32[40,33]");
        pli_value *flipped = pli_transpose(w, 0, 1), *step = pli_loop_begin(pli_dim(rows, 0), NULL);
        pli_variable *y = pli_variable_new(pli_full(INT(0), PLI_F32, PLI_VALUES(INT(40))));
        pli_if(pli_ge(step, INT(0)));
        pli_write(y, pli_matmul(entry(rows, step), flipped));
        pli_if_end(g);
        pli_variable *products = pli_collect(pli_read(y));
        pli_loop_end(g);
        pli_output(g, "products", pli_read(products));
        if (also_outside) pli_output(g, "sum", pli_sum(w, 0));
        rig_compile(r, g);
        assert_ok(RUN(r, x));
        assert_true(same_tensors(r->outputs[0], rig_product(r, x, weight, true)));
    }
}

/* Training through n iterations over a cache of n rows needs memory in proportion to n. */
RIG_TEST(the_gradient_keeps_no_copy_of_a_cache_for_each_iteration) {
    enum { STEPS = 256, WIDTH = 64 };
    pli_value *x = pli_input(g, "x", "f32[n,64]"), *n = pli_dim(x, 0), *gradient;
    pli_variable *cache = pli_variable_new(pli_mul(x, INT(0))),
                 *sum = pli_variable_new(pli_float(g, 0));
    pli_value *step = pli_loop_begin(n, NULL);
    pli_write(cache, pli_index_copy(pli_read(cache), 0, step, entry(x, step)));
    pli_value *largest = pli_amax(pli_mul(pli_read(cache), pli_read(cache)), PLI_ALL_AXES);
    pli_write(sum, pli_add(pli_read(sum), largest));
    pli_loop_end(g);
    assert_ok(pli_gradients(pli_read(sum), 1, &x, &gradient));
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(STEPS, WIDTH))));
    for (int i = 0; i < STEPS * WIDTH; i++)
        assert_true(number_at(r->outputs[0], i) == (i % WIDTH == WIDTH - 1 ? 2 * i : 0));
    assert_true(pli_runner_scratch_bytes(r->runner) < 12 * STEPS * WIDTH * (int64_t)sizeof(float));
}

/* The overwritten entries must be saved before the update, even if a check needs the update
 * early. */
RIG_TEST(a_differentiated_loop_still_updates_in_place) {
    enum { CAPACITY = 1 << 20 };
    pli_value *x = pli_input(g, "x", "f32[n]"), *size = pli_size(g, "size", 1, INT64_MAX),
              *gradient;
    pli_variable *cache = pli_variable_new(pli_full(INT(0), PLI_F32, 1, &size));
    pli_value *step = pli_loop_begin(pli_dim(x, 0), NULL);
    pli_write(cache, pli_index_copy(pli_read(cache), 0, step, pli_cast(step, PLI_F32)));
    pli_value *chosen = entry(x, pli_cast(entry(pli_read(cache), step), PLI_I64));
    pli_variable *squares = pli_collect(pli_mul(chosen, chosen));
    pli_loop_end(g);
    assert_ok(pli_gradients(pli_sum(pli_read(squares), 0), 1, &x, &gradient));
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1, 2, 3), I64(CAPACITY)));
    assert_output(r, 0, "f32[3] 2 4 6");
    assert_true(pli_runner_scratch_bytes(r->runner) < CAPACITY * (int64_t)sizeof(float) * 3 / 2);
}

RIG_TEST(gradients_of_bf16_weights_are_summed_in_f32) {
    pli_value *w = pli_input(g, "w", "bf16"), *gradient;
    pli_loop_begin(INT(1024), NULL);
    pli_variable *copies = pli_collect(pli_cast(w, PLI_F32));
    pli_loop_end(g);
    assert_ok(pli_gradients(pli_sum(pli_read(copies), 0), 1, &w, &gradient));
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
    assert_ok(RUN(r, rig_counting(r, PLI_BF16, 0, NULL)));
    assert_output(r, 0, "bf16 1024");
}

/* ---- Mistakes ---- */

typedef struct {
    pli_graph *graph;
    pli_value *x, *step, *inside;
    pli_variable *outer, *inner;
} open_loop;

static open_loop begin_loop(rig *r) {
    pli_graph *g = rig_graph(r);
    open_loop loop = {g, pli_input(g, "x", "f32[n,2]"), .outer = NULL};
    loop.outer = pli_variable_new(loop.x);
    loop.step = pli_loop_begin(pli_dim(loop.x, 0), NULL);
    loop.inside = pli_exp(pli_read(loop.outer));
    loop.inner = pli_variable_new(loop.inside);
    return loop;
}

#define assert_mistake(ends_first, statement, ...)      \
    do {                                                \
        open_loop loop = begin_loop(r);                 \
        g = loop.graph;                                 \
        if (ends_first) pli_loop_end(g);                \
        assert_ok(pli_graph_status(g));                 \
        statement;                                      \
        assert_null(pli_compile(g, NULL));              \
        assert_refused(pli_last_status(), __VA_ARGS__); \
    } while (0)

RIG_TEST(nothing_leaves_a_block_but_through_a_variable) {
    assert_mistake(true, pli_neg(loop.inside), "neg: operand 1 was made in a block that has ended");
    assert_mistake(true, pli_output(g, "y", loop.inside), "a block that has ended");
    assert_mistake(true, pli_add(loop.step, INT(1)), "a block that has ended");
    assert_mistake(true, pli_reshape(loop.x, PLI_VALUES(loop.step)), "a block that has ended");
    assert_mistake(true, pli_read(loop.inner), "a variable was made in a block that has ended");
    assert_mistake(false, pli_output(g, "y", loop.inside), "pass it out in a variable");
    assert_mistake(false, pli_read(pli_collect(loop.inside)), "only after its end");
    assert_mistake(false, pli_variable_beside(loop.outer, loop.inside), "depends on a step");
    assert_mistake(false, pli_variable_beside(loop.outer, pli_mul(loop.x, loop.step)),
                   "depends on a step");
    assert_mistake(false, pli_assign(pli_state(g, "s", "f32[n,2]"), loop.x), "pli_state_variable");
}

RIG_TEST(blocks_and_types_must_match) {
    assert_mistake(false, (void)0, "with no end");
    assert_mistake(true, pli_loop_end(g), "no loop is open");
    assert_mistake(true, pli_collect(loop.x), "no loop is open");
    assert_mistake(false, pli_if_end(g), "no if is open", "end the inner block first");
    assert_mistake(true, (pli_if(pli_lt(INT(0), INT(1))), pli_else(g), pli_else(g)),
                   "already has one");
    assert_mistake(true, pli_if(pli_lt(loop.x, loop.x)), "the condition must be bool of rank 0");
    assert_mistake(true, pli_loop_begin(loop.x, NULL), "the bound must be a size");
    assert_mistake(true, pli_loop_begin(INT(-1), NULL), "negative");
    assert_mistake(true, pli_loop_begin(INT(1), loop.outer), "bool variable");
    assert_mistake(false, pli_write(loop.outer, pli_cast(loop.x, PLI_BF16)), "dtype and shape");
    assert_mistake(false, pli_write(loop.outer, pli_concat(1, PLI_VALUES(loop.x, loop.x))),
                   "(2 and 4)");
    assert_mistake(false, pli_collect(pli_arange(INT(0), loop.step)), "the same at every step");
    assert_mistake(false, for (int i = 0; i < PLI_MAX_NESTING; i++) pli_loop_begin(INT(2), NULL),
                   "limit of 16");
}

RIG_TEST(a_value_can_be_made_again_after_its_block) {
    pli_value *x = pli_input(g, "x", "f32[n]");
    pli_if(pli_input(g, "never", "bool"));
    pli_value *three = INT(3);
    entry(x, three);
    pli_if_end(g);
    pli_output(g, "y", entry(x, three));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1, 2, 3, 4), BOOL(false)));
    assert_output(r, 0, "f32 4");
    assert_refused(RUN(r, F32S(1, 2, 3), BOOL(false)), "4 <= n does not hold");
}

int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(a_scan_runs_at_every_length_from_one_compile),
        ON_EACH_BACKEND(the_index_is_a_size),
        ON_EACH_BACKEND(rows_finish_on_their_own_and_the_last_ends_the_loop),
        ON_EACH_BACKEND(a_huge_bound_costs_nothing),
        ON_EACH_BACKEND(only_the_chosen_branch_runs_and_is_checked),
        ON_EACH_BACKEND(a_requirement_holds_in_a_block_with_no_results),
        ON(INTERPRETER, specializing_drops_a_block_that_its_sizes_rule_out),
        ON_EACH_BACKEND(variables_change_at_once_and_nest),
        ON_EACH_BACKEND(a_refused_iteration_leaves_the_state_as_it_was),
        ON(NATIVE, early_writes_need_no_copy),
        ON_EACH_BACKEND(a_body_reads_weights_in_any_layout),
        ON(NATIVE, the_gradient_keeps_no_copy_of_a_cache_for_each_iteration),
        ON(NATIVE, a_differentiated_loop_still_updates_in_place),
        ON(INTERPRETER, gradients_of_bf16_weights_are_summed_in_f32),
        ON(INTERPRETER, nothing_leaves_a_block_but_through_a_variable),
        ON(INTERPRETER, blocks_and_types_must_match),
        ON(INTERPRETER, a_value_can_be_made_again_after_its_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
