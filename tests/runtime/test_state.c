/* Updates of state: in place where that is safe, and always as if all happened at once. */
#include "support/running.h"

/* The reference evaluator has no plan to count copies in. */
static void assert_copies(const rig *r, int least, int most) {
    if (r->backend != PLI_BACKEND_REFERENCE) assert_in_range(rig_info(r).state_copies, least, most);
}

RIG_TEST(an_optimizer_step_is_in_place) {
    pli_value *w = pli_state(g, "w", "f32[n]"), *moment = pli_state(g, "moment", "f32[n]");
    pli_value *step = pli_state(g, "step", "i64"), *gradient = pli_input(g, "gradient", "f32[n]");
    pli_value *next = pli_assign(moment, pli_add(pli_mul(moment, pli_float(g, 0.5)), gradient));
    pli_assign(w, pli_sub(w, next));
    pli_assign(step, pli_add(step, pli_int(g, 1)));
    rig_compile(r, g);
    assert_copies(r, 0, 0);
    rig_set(r, "w", F32S(10, 20));
    rig_set(r, "moment", F32S(4, 8));
    rig_set(r, "step", I64(0));
    for (int i = 0; i < 2; i++) assert_ok(RUN(r, F32S(1, 2)));
    assert_state(r, "moment", "f32[2] 2.5 5");
    assert_state(r, "w", "f32[2] 4.5 9");
    assert_state(r, "step", "i64 2");
}

RIG_TEST(an_append_needs_no_room_for_the_cache) {
    pli_value *cache = pli_state(g, "cache", "f32[rows,2]"), *at = pli_input(g, "at", "i64[n]");
    pli_value *written = pli_index_copy(cache, 0, at, pli_input(g, "keys", "f32[n,2]"));
    pli_output(g, "read", pli_gather(pli_assign(cache, written), 0, at));
    rig_compile(r, g);
    assert_copies(r, 0, 0);
    assert_ok(pli_store_zeros(r->store, "cache", PLI_F32, SHAPE(100000, 2)));
    assert_ok(RUN(r, I64S(99999, 5, 99999), rig_counting(r, PLI_F32, SHAPE(3, 2))));
    assert_output(r, 0, "f32[3,2] 4 5 2 3 4 5");
    assert_true(number_at(rig_get(r, "cache"), 199999) == 5);
    assert_in_range(pli_runner_scratch_bytes(r->runner), 0, 4096);
}

RIG_TEST(results_may_hold_the_old_and_the_new_value) {
    pli_value *s = pli_state(g, "s", "f32[n]");
    pli_value *next = pli_assign(s, pli_sub(s, pli_mean(s, 0)));
    pli_output(g, "new", next);
    pli_output(g, "old", s);
    pli_output(g, "new again", next);
    pli_output(g, "both", pli_mul(pli_cumsum(next, 0), s));
    rig_compile(r, g);
    rig_set(r, "s", F32S(1, 2, 6));
    assert_ok(rig_run(r, 0, NULL));
    assert_output(r, 0, "f32[3] -2 -1 3");
    assert_output(r, 1, "f32[3] 1 2 6");
    assert_output(r, 2, "f32[3] -2 -1 3");
    assert_output(r, 3, "f32[3] -2 -6 0");
    assert_state(r, "s", "f32[3] -2 -1 3");
}

RIG_TEST(states_can_swap_and_rotate) {
    pli_value *a = pli_state(g, "a", "f32[2]"), *b = pli_state(g, "b", "f32[2]"),
              *c = pli_state(g, "c", "f32[2]"), *d = pli_state(g, "d", "f32[2]");
    pli_assign(a, b);
    pli_assign(b, c);
    pli_assign(c, a);
    pli_assign(d, d);
    rig_compile(r, g);
    assert_copies(r, 1, 3);
    rig_set(r, "a", F32S(1, 2));
    rig_set(r, "b", F32S(3, 4));
    rig_set(r, "c", F32S(5, 6));
    rig_set(r, "d", F32S(7, 8));
    assert_ok(rig_run(r, 0, NULL));
    assert_state(r, "a", "f32[2] 3 4");
    assert_state(r, "b", "f32[2] 5 6");
    assert_state(r, "c", "f32[2] 1 2");
    assert_state(r, "d", "f32[2] 7 8");
}

RIG_TEST(updates_that_read_other_elements_are_copied) {
    pli_value *reversed = pli_state(g, "reversed", "f32[n]");
    pli_value *turned = pli_state(g, "turned", "f32[2,2]");
    pli_value *squared = pli_state(g, "squared", "f32[2,2]");
    pli_value *order = pli_state(g, "order", "i64[3]");
    pli_assign(reversed, pli_slice(reversed, 0, NULL, NULL, -1));
    pli_assign(turned, pli_sub(turned, pli_transpose(turned, 0, 1)));
    pli_assign(squared, pli_matmul(squared, squared));
    pli_assign(order, pli_index_copy(order, 0, order, pli_arange(pli_int(g, 0), pli_int(g, 3))));
    rig_compile(r, g);
    assert_copies(r, 3, 4);
    rig_set(r, "reversed", F32S(1, 2, 3));
    rig_set(r, "turned", rig_counting(r, PLI_F32, SHAPE(2, 2)));
    rig_set(r, "squared", rig_counting(r, PLI_F32, SHAPE(2, 2)));
    rig_set(r, "order", I64S(1, 2, 0));
    assert_ok(rig_run(r, 0, NULL));
    assert_state(r, "reversed", "f32[3] 3 2 1");
    assert_state(r, "turned", "f32[2,2] 0 -1 1 0");
    assert_state(r, "squared", "f32[2,2] 2 3 6 11");
    assert_state(r, "order", "i64[3] 2 0 1");
}

RIG_TEST(two_states_may_get_one_value) {
    pli_value *a = pli_state(g, "a", "f32[2]"), *b = pli_state(g, "b", "f32[2]");
    pli_assign(a, pli_assign(b, pli_add(a, b)));
    rig_compile(r, g);
    rig_set(r, "a", F32S(1, 2));
    rig_set(r, "b", F32S(10, 20));
    assert_ok(rig_run(r, 0, NULL));
    assert_state(r, "a", "f32[2] 11 22");
    assert_state(r, "b", "f32[2] 11 22");
}

RIG_TEST(a_check_on_the_new_value_still_changes_nothing) {
    pli_value *cursor = pli_state(g, "cursor", "i64[2]"), *table = pli_input(g, "table", "f32[n]");
    pli_value *moved = pli_index_add(cursor, 0, pli_int(g, 1), pli_int(g, 1));
    pli_output(g, "y", pli_gather(table, 0, pli_assign(cursor, moved)));
    rig_compile(r, g);
    rig_set(r, "cursor", I64S(0, 1));
    assert_ok(RUN(r, F32S(5, 6, 7)));
    assert_output(r, 0, "f32[2] 5 7");
    assert_refused(RUN(r, F32S(5, 6, 7)), "index 3", "nothing was written");
    assert_null(r->outputs[0].data);
    assert_state(r, "cursor", "i64[2] 0 2");
}

RIG_TEST(an_input_may_alias_borrowed_state) {
    pli_value *x = pli_input(g, "x", "f32[4]"), *s = pli_state(g, "s", "f32[4]");
    pli_output(g, "sums", pli_add(pli_cumsum(pli_assign(s, pli_add(s, x)), 0), x));
    rig_compile(r, g);
    float memory[] = {1, 2, 4, 8, 16};
    assert_ok(pli_store_borrow(r->store, "s", &(pli_tensor){memory + 1, PLI_F32, SHAPE(4), NULL}));
    assert_ok(RUN(r, {memory, PLI_F32, SHAPE(4), NULL}));
    assert_output(r, 0, "f32[4] 4 11 25 53");
    assert_memory_equal(memory, ((float[]){1, 3, 6, 12, 24}), sizeof memory);
}

RIG_TEST(an_input_may_be_a_view_of_assigned_state) {
    pli_value *x = pli_input(g, "x", "f32[2]"), *s = pli_state(g, "s", "f32[2]");
    pli_output(g, "y", pli_add(pli_cumsum(pli_assign(s, pli_neg(s)), 0), x));
    rig_compile(r, g);
    rig_set(r, "s", F32S(1, 2));
    pli_tensor view;
    assert_ok(pli_store_view(r->store, "s", &view));
    assert_ok(RUN(r, view));
    assert_output(r, 0, "f32[2] 0 -1");
    assert_refused(pli_run(r->runner, r->program, 1, &view, 1, &view), "overlap");
    assert_int_equal(view.rank, 1);
}

RIG_TEST(an_assigned_state_may_not_share_memory_with_another) {
    pli_value *a = pli_state(g, "a", "f32[2]");
    pli_output(g, "y", pli_add(pli_assign(a, pli_neg(a)), pli_state(g, "b", "f32[2]")));
    rig_compile(r, g);
    float memory[] = {1, 2, 3};
    assert_ok(pli_store_borrow(r->store, "a", &(pli_tensor){memory, PLI_F32, SHAPE(2), NULL}));
    assert_ok(pli_store_borrow(r->store, "b", &(pli_tensor){memory + 1, PLI_F32, SHAPE(2), NULL}));
    assert_refused(rig_run(r, 0, NULL), "a and b share memory");
    assert_memory_equal(memory, ((float[]){1, 2, 3}), sizeof memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(an_optimizer_step_is_in_place),
        ON_EACH_BACKEND(an_append_needs_no_room_for_the_cache),
        ON_EACH_BACKEND(results_may_hold_the_old_and_the_new_value),
        ON_EACH_BACKEND(states_can_swap_and_rotate),
        ON_EACH_BACKEND(updates_that_read_other_elements_are_copied),
        ON_EACH_BACKEND(two_states_may_get_one_value),
        ON_EACH_BACKEND(a_check_on_the_new_value_still_changes_nothing),
        ON_EACH_BACKEND(an_input_may_alias_borrowed_state),
        ON_EACH_BACKEND(an_input_may_be_a_view_of_assigned_state),
        ON_EACH_BACKEND(an_assigned_state_may_not_share_memory_with_another),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
