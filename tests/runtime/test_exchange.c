/* Lending values to the host in the middle of a call. */
#include "support/running.h"

typedef struct {
    char events[16];
    int count;
    char fails_at;
    pli_tensor lent[2];
    int64_t counts[2];
    const float *watched;
    float seen[2]; /* the value of *watched at each offer */
} host;

static pli_status note(host *h, char event) {
    h->events[h->count++] = event;
    return event == h->fails_at ? pli_fail(PLI_ERROR_ARGUMENT, "the host says no") : PLI_OK;
}

static pli_status begin(void *context) { return note(context, '('); }

static pli_status offer(void *context, int index, const pli_tensor *value) {
    host *h = context;
    h->lent[index] = *value;
    if (h->watched) h->seen[index] = *h->watched;
    h->counts[index] = pli_tensor_count(value);
    return note(h, (char)('0' + index));
}

/* Only now are the values changed: each is doubled. */
static pli_status finish(void *context) {
    host *h = context;
    for (int i = 0; i < 2; i++)
        for (int64_t j = 0; j < h->counts[i]; j++) ((float *)h->lent[i].data)[j] *= 2;
    return note(h, ')');
}

static void set_host(rig *r, host *h) {
    pli_exchange_handler handler = {sizeof handler, begin, offer, finish, h};
    assert_ok(pli_runner_set_exchange_handler(r->runner, &handler));
}

static void compile_sums(rig *r, pli_graph *g) {
    pli_value *a = pli_state(g, "a", "f32[2]"), *b = pli_state(g, "b", "f32[2]");
    pli_value *x = pli_input(g, "x", "f32[n]");
    pli_value *picked = pli_gather(x, 0, pli_input(g, "ids", "i64[2]"));
    pli_value *once = pli_cumsum(picked, 0), *twice = pli_cumsum(once, 0), *sums[2];
    assert_ok(pli_exchange(PLI_VALUES(pli_add(a, twice), pli_add(b, once)), sums));
    pli_output(g, "total", pli_sum(pli_assign(b, sums[1]), 0));
    pli_output(g, "a", pli_assign(a, sums[0]));
    rig_set(r, "a", F32S(10, 20));
    rig_set(r, "b", F32S(100, 200));
    rig_compile(r, g);
}

RIG_TEST(values_are_offered_early_and_changed_in_place) {
    compile_sums(r, g);
    pli_tensor b;
    assert_ok(pli_store_view(r->store, "b", &b));
    host h = {.watched = b.data};
    set_host(r, &h);
    assert_ok(RUN(r, F32S(1, 2, 3), I64S(2, 0)));
    assert_string_equal(h.events, "(01)");
    assert_true(h.seen[0] == 100 && h.seen[1] == 103);
    assert_output(r, 0, "f32 614");
    assert_output(r, 1, "f32[2] 26 54");
    assert_state(r, "b", "f32[2] 206 408");
    assert_ptr_equal(h.lent[1].data, b.data);
    assert_int_equal(rig_info(r).state_copies, 0);
}

RIG_TEST(with_no_handler_values_stay) {
    compile_sums(r, g);
    assert_ok(RUN(r, F32S(1, 2, 3), I64S(2, 0)));
    assert_state(r, "a", "f32[2] 13 27");
}

RIG_TEST(the_host_can_refuse_after_the_checks) {
    host h = {.fails_at = '('};
    compile_sums(r, g);
    set_host(r, &h);
    assert_refused(RUN(r, F32S(1, 2, 3), I64S(3, 0)), "3");
    assert_string_equal(h.events, "");
    assert_refused(RUN(r, F32S(1, 2, 3), I64S(2, 0)), "the host says no");
    assert_string_equal(h.events, "(");
    assert_state(r, "a", "f32[2] 10 20");
    assert_state(r, "b", "f32[2] 100 200");
}

RIG_TEST(an_input_is_lent_as_a_copy) {
    host h = {0};
    pli_value *x = pli_input(g, "x", "f32[n]"), *results[2];
    assert_ok(pli_exchange(PLI_VALUES(x, x), results));
    pli_output(g, "y", pli_add(results[1], x));
    rig_compile(r, g);
    set_host(r, &h);
    assert_ok(RUN(r, F32S(1, 2)));
    assert_output(r, 0, "f32[2] 3 6");
}

static void assert_misplaced(pli_graph *g) {
    assert_null(pli_compile(g, NULL));
    assert_error_has("one exchange, after all its loops and checks");
}

RIG_TEST(nothing_that_can_refuse_may_follow) {
    pli_value *x = pli_input(g, "x", "i64[n]"), *y, *z;
    assert_ok(pli_exchange(1, &x, &y));
    pli_output(g, "y", pli_gather(x, 0, y));
    assert_misplaced(g);

    g = rig_graph(r);
    x = pli_input(g, "x", "f32");
    assert_ok(pli_exchange(1, &x, &y));
    assert_ok(pli_exchange(1, &y, &z));
    pli_output(g, "z", z);
    assert_misplaced(g);

    g = rig_graph(r);
    pli_variable *sum = pli_variable_new(pli_input(g, "x", "f32"));
    pli_loop_begin(pli_int(g, 3), NULL);
    assert_ok(pli_exchange(PLI_VALUES(pli_read(sum)), &y));
    pli_write(sum, y);
    pli_loop_end(g);
    pli_output(g, "sum", pli_read(sum));
    assert_misplaced(g);

    assert_refused(pli_exchange(0, &x, &y), "one value or more");
    assert_refused(pli_exchange(PLI_VALUES(NULL), &y), "NULL");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(NATIVE, values_are_offered_early_and_changed_in_place),
        ON(INTERPRETER, values_are_offered_early_and_changed_in_place),
        ON_EACH_BACKEND(with_no_handler_values_stay),
        ON(INTERPRETER, the_host_can_refuse_after_the_checks),
        ON(INTERPRETER, an_input_is_lent_as_a_copy),
        ON(INTERPRETER, nothing_that_can_refuse_may_follow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
