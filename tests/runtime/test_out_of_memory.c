/* Each allocation fails in turn: the call says so and changes nothing. AddressSanitizer, where it
 * is on, shows that nothing leaks. */
#include "support/running.h"

#include "graph/graph.h"

#include <string.h>

/* Repeats `attempt` with its first allocation failing, then its second, until none fails. */
static void fail_each_allocation(rig *r, pli_status (*attempt)(rig *),
                                 void (*check_unchanged)(rig *)) {
    for (int64_t count = 0;; count++) {
        pli_fail(PLI_ERROR_IO, "a stale error");
        mem_fail_after(count);
        pli_status status = attempt(r);
        if (mem_fail_after(-1) >= 0) {
            assert_ok(status);
            assert_true(count > 0);
            return;
        }
        if (status != PLI_ERROR_MEMORY)
            fail_msg("allocation %d gave status %d: %s", (int)count, status, pli_last_error());
        assert_error_has("out of memory");
        if (check_unchanged) check_unchanged(r);
    }
}

static void build_step(pli_graph *g) {
    pli_scope_push(g, "step");
    pli_value *ids = pli_input(g, "ids", "i64[n]"), *seen = pli_size(g, "seen", 0, INT64_MAX);
    pli_value *w = pli_state(g, "w", "f32[40,2]"), *cache = pli_state(g, "cache", "f32[4]");
    pli_value *rows = pli_name(pli_gather(w, 0, ids), "rows");
    pli_value *end = pli_add(seen, pli_dim(ids, 0));
    pli_require(pli_lt(seen, pli_int(g, 3)), "room");
    pli_assign(cache, pli_index_copy(cache, 0, pli_arange(seen, end), pli_sum(rows, 1)));
    pli_output(g, "best", pli_amax(pli_matmul(rows, pli_transpose(w, 0, 1)), 1));
    pli_output(g, "twice", pli_concat(0, PLI_VALUES(ids, ids)));
}

/* Adds sums of a growing prefix of the weights to the cache, and takes the gradient of that. */
static void build_loop(pli_graph *g) {
    pli_value *ids = pli_input(g, "ids", "i64[n]"), *seen = pli_size(g, "seen", 0, INT64_MAX);
    pli_value *w = pli_state(g, "w", "f32[40,2]"), *gradient = NULL;
    pli_variable *cache = pli_state_variable(pli_state(g, "cache", "f32[4]"));
    pli_value *step = pli_loop_begin(pli_dim(ids, 0), NULL);
    pli_variable *count = pli_variable_beside(cache, pli_add(pli_sum(ids, 0), seen));
    pli_write(count, pli_add(pli_read(count), step));
    pli_value *prefix = pli_cumsum(pli_narrow(w, 0, seen, step), 0);
    pli_write(cache, pli_index_add(pli_read(cache), 0, step, pli_sum(prefix, PLI_ALL_AXES)));
    pli_loop_end(g);
    pli_gradients(pli_sum(pli_read(cache), 0), 1, &w, &gradient);
    pli_output(g, "count", pli_read(count));
    pli_output(g, "gradient", gradient);
}

static void fill_store(rig *r) {
    rig_set(r, "w", rig_counting(r, PLI_F32, SHAPE(40, 2)));
    rig_set(r, "cache", F32S(9, 9, 9, 9));
}

static void check_store(rig *r) {
    assert_true(same_tensors(rig_get(r, "w"), rig_counting(r, PLI_F32, SHAPE(40, 2))));
    assert_state(r, "cache", "f32[4] 9 9 9 9");
}

static pli_status attempt_text(rig *r) {
    pli_graph *g = pli_graph_new();
    if (!g) return pli_last_status();
    (r->graphs.items[0]->bodies.count ? build_loop : build_step)(g);
    char *text = pli_graph_print(g);
    pli_graph *copy = text ? pli_graph_parse(text, strlen(text)) : NULL;
    pli_status status = copy ? PLI_OK : pli_last_status();
    pli_graph_free(copy);
    pli_text_free(text);
    pli_graph_free(g);
    return status;
}

RIG_TEST(while_building_printing_and_parsing) { fail_each_allocation(r, attempt_text, NULL); }

/* Builds a graph whose arena has `room` bytes, and says whether it got another block. */
static bool grows_arena(size_t room, int64_t allocations, pli_status *status) {
    pli_graph *g = pli_graph_new();
    g->memory.next = arena_alloc(&g->memory, room, 1);
    g->memory.left = room;
    const struct arena_block *before = g->memory.blocks;
    mem_fail_after(allocations);
    build_step(g);
    bool failed = mem_fail_after(-1) < 0, grew = g->memory.blocks != before;
    *status = pli_graph_status(g);
    assert_int_equal(*status, failed ? PLI_ERROR_MEMORY : PLI_OK);
    pli_graph_free(g);
    return grew;
}

/* An arena rarely allocates from the heap, so this sweeps the end of its block across everything
 * that a graph stores. The more room there is, the later the next block is requested. */
TEST(wherever_a_graphs_arena_runs_out) {
    pli_status status = PLI_ERROR_MEMORY;
    int64_t allocations = 0;
    for (size_t room = 16; status != PLI_OK; room += 16) {
        while (!grows_arena(room, allocations + 1, &status) && status != PLI_OK) allocations++;
        grows_arena(room, allocations, &(pli_status){PLI_OK});
    }
    assert_true(allocations > 0);
}

static void ignore_dump(void *context, const char *pass, double seconds, const char *text) {
    (void)context, (void)pass, (void)seconds, (void)text;
}

static pli_status attempt_compile(rig *r) {
    pli_compile_options options = {sizeof options, r->backend, .dump = ignore_dump};
    pli_program *program = pli_compile(r->graphs.items[0], &options);
    pli_status status = program ? PLI_OK : pli_last_status();
    pli_program_free(program);
    return status;
}

RIG_TEST(while_compiling) {
    build_step(g);
    fail_each_allocation(r, attempt_compile, NULL);
}

/* With a new runner each time, since a warm one allocates little. */
static pli_status attempt_run(rig *r) {
    pli_runner *runner = pli_runner_new(NULL);
    if (!runner) return pli_last_status();
    pli_tensor inputs[] = {viewed(I64S(1, 0, 2), SHAPE(2), (int64_t[]){2}), I64(1)};
    pli_status status = pli_runner_attach(runner, r->store);
    if (status == PLI_OK) status = pli_run(runner, r->program, 2, inputs, 2, r->outputs);
    pli_runner_free(runner);
    return status;
}

RIG_TEST(while_running) {
    build_step(g);
    rig_compile(r, g);
    fill_store(r);
    fail_each_allocation(r, attempt_run, check_store);
    assert_output(r, 0, "f32[2] 393 707");
    assert_state(r, "cache", "f32[4] 9 5 9 9");
}

RIG_TEST(with_a_loop) {
    build_loop(g);
    fail_each_allocation(r, attempt_text, NULL);
    fail_each_allocation(r, attempt_compile, NULL);
    rig_compile(r, g);
    fill_store(r);
    fail_each_allocation(r, attempt_run, check_store);
    assert_state(r, "cache", "f32[4] 9 14 9 9");
}

RIG_TEST(a_warm_call_allocates_only_its_results) {
    build_step(g);
    rig_compile(r, g);
    fill_store(r);
    assert_ok(RUN(r, I64S(1, 2), I64(0)));
    mem_fail_after(rig_info(r).outputs);
    assert_ok(RUN(r, I64S(3), I64(2)));
}

static pli_status attempt_set(rig *r) {
    return pli_store_set(r->store, "cache", &I64S(1), PLI_F32);
}
static pli_status attempt_resize(rig *r) { return pli_store_resize(r->store, "w", 1); }

static pli_status attempt_new_store(rig *r) {
    pli_store *store = pli_store_new();
    pli_status status = store ? pli_store_zeros(store, "s", PLI_I32, SHAPE(2)) : pli_last_status();
    if (status == PLI_OK) status = pli_store_get(store, "s", &r->outputs[0]);
    pli_store_free(store);
    return status;
}

RIG_TEST(while_changing_a_store) {
    fail_each_allocation(r, attempt_new_store, NULL);
    assert_output(r, 0, "i32[2] 0 0");
    fill_store(r);
    fail_each_allocation(r, attempt_set, check_store);
    assert_state(r, "cache", "f32[1] 1");
    fill_store(r);
    build_step(g);
    assert_ok(pli_prepare(r->runner, rig_compile(r, g)));
    fail_each_allocation(r, attempt_resize, check_store);
    assert_state(r, "w", "f32[1,2] 0 1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(REFERENCE, while_building_printing_and_parsing),
        cmocka_unit_test(wherever_a_graphs_arena_runs_out),
        ON_EACH_BACKEND(while_compiling),
        ON_EACH_BACKEND(while_running),
        ON(INTERPRETER, with_a_loop),
        ON(REFERENCE, with_a_loop),
        ON(NATIVE, a_warm_call_allocates_only_its_results),
        ON(INTERPRETER, while_changing_a_store),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
