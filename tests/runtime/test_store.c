/* Stores: what goes in comes out, whatever layouts programs ask for in between. */
#include "support/running.h"

#include "runtime/store.h"

#include <math.h>
#include <string.h>

RIG_TEST(setting_copies_and_converts) {
    pli_tensor source =
        viewed(F32S(1.00390625F, -2.5F, 1.01171875F, 3e9F), SHAPE(2, 2), (int64_t[]){1, 2});
    assert_ok(pli_store_set(r->store, "halves", &source, PLI_BF16));
    assert_ok(pli_store_set(r->store, "whole", &source, PLI_I32));
    assert_ok(pli_store_set(r->store, "flags", &I64S(0, 256), PLI_BOOL));
    ((float *)source.data)[0] = 7;
    assert_state(r, "halves", "bf16[2,2] 1 1.015625 -2.5 3.00312166e+09");
    assert_state(r, "whole", "i32[2,2] 1 1 -2 2147483647");
    assert_state(r, "flags", "bool[2] 0 1");
    assert_int_equal(pli_store_bytes(r->store), 8 + 16 + 2);
    rig_set(r, "whole", I64(5));
    assert_state(r, "whole", "i64 5");
    assert_int_equal(pli_store_bytes(r->store), 8 + 8 + 2);
}

RIG_TEST(refusals_leave_the_store_alone) {
    pli_tensor copy, pair = F32S(1, 2);
    rig_set(r, "s", pair);
    rig_set(r, "scalar", I64(1));
    assert_ok(pli_store_borrow(r->store, "loan", &pair));
    assert_refused(pli_store_get(r->store, "other", &copy), "no tensor named other");
    assert_refused(pli_store_set(r->store, "s", NULL, PLI_F32), "s: the tensor is NULL");
    assert_refused(pli_store_set(r->store, "s", &pair, (pli_dtype)99), "99 is not a dtype");
    assert_refused(pli_store_set(r->store, NULL, &pair, PLI_F32), "the name is NULL");
    assert_refused(pli_store_zeros(NULL, "s", PLI_F32, SHAPE(1)), "the store is NULL");
    assert_refused(pli_store_zeros(r->store, "s", PLI_F32, SHAPE(INT64_MAX, 4)), "too large");
    assert_refused(pli_store_resize(r->store, "s", -1), "size -1");
    assert_refused(pli_store_resize(r->store, "scalar", 2), "a scalar cannot be resized");
    assert_refused(pli_store_resize(r->store, "loan", 2), "a borrowed tensor cannot be resized");
    assert_int_equal(pli_store_resize(r->store, "s", (int64_t)1 << 50), PLI_ERROR_MEMORY);
    pli_tensor strided = viewed(pair, SHAPE(2), (int64_t[]){0});
    pli_tensor misaligned = {(char *)pair.data + 1, PLI_F32, SHAPE(1), NULL};
    assert_refused(pli_store_borrow(r->store, "s", &strided), "row-major, aligned");
    assert_refused(pli_store_borrow(r->store, "s", &misaligned), "row-major, aligned");
    assert_state(r, "s", "f32[2] 1 2");
}

RIG_TEST(a_program_follows_a_state_that_is_resized_or_replaced) {
    pli_value *s = pli_state(g, "s", "f32[rows,2]");
    pli_assign(s, pli_add(s, pli_dim(s, 0)));
    rig_compile(r, g);
    assert_refused(rig_run(r, 0, NULL), "s: no attached store has this state (f32[rows,2])");
    rig_set(r, "s", rig_counting(r, PLI_F32, SHAPE(1, 2)));
    static const struct {
        int rows;
        const char *after;
    } calls[] = {{1, "f32[1,2] 1 2"}, {3, "f32[3,2] 4 5 3 3 3 3"},
                 {1, "f32[1,2] 5 6"}, {2, "f32[2,2] 7 8 2 2"},
                 {0, "f32[0,2]"},     {1, "f32[1,2] 1 1"}};
    for (int i = 0; i < COUNT_OF(calls); i++) {
        assert_ok(pli_store_resize(r->store, "s", calls[i].rows));
        assert_ok(rig_run(r, 0, NULL));
        assert_state(r, "s", calls[i].after);
    }
    rig_set(r, "s", I64S(1, 2));
    assert_refused(rig_run(r, 0, NULL), "s: expected f32[rows,2], got i64[2]");
    rig_set(r, "s", rig_counting(r, PLI_F32, SHAPE(1, 3)));
    assert_refused(rig_run(r, 0, NULL), "axis 1 should be 2");
    assert_ok(pli_store_borrow(r->store, "s", &(pli_tensor){NULL, PLI_F32, SHAPE(0, 2), NULL}));
    assert_ok(rig_run(r, 0, NULL));
}

RIG_TEST(one_entry_is_copied_over_another) {
    rig_set(r, "x", rig_counting(r, PLI_I32, SHAPE(3, 2)));
    assert_ok(pli_store_copy_entry(r->store, "x", 2, 0));
    assert_refused(pli_store_copy_entry(r->store, "x", 1, 3), "x: cannot copy entry 1 to 3");
    assert_refused(pli_store_copy_entry(r->store, "y", 0, 0), "no tensor named y");
    assert_state(r, "x", "i32[3,2] 4 5 2 3 4 5");
}

RIG_TEST(the_first_attached_store_wins) {
    pli_output(g, "y", pli_add(pli_state(g, "a", "i64"), pli_state(g, "b", "i64")));
    rig_compile(r, g);
    pli_store *second = pli_store_new();
    assert_ok(pli_store_set(second, "a", &I64(10), PLI_NO_DTYPE));
    assert_ok(pli_store_set(second, "b", &I64(20), PLI_NO_DTYPE));
    assert_ok(pli_runner_attach(r->runner, second));
    assert_ok(rig_run(r, 0, NULL));
    assert_output(r, 0, "i64 30");
    rig_set(r, "a", I64(1));
    assert_ok(rig_run(r, 0, NULL));
    assert_output(r, 0, "i64 21");
    pli_runner_detach(r->runner, second);
    pli_store_free(second);
    assert_refused(pli_prepare(r->runner, r->program), "b: no attached store");
}

/* ---- Packed weights ---- */

enum { ROWS = 70, COLUMNS = 45 }; /* neither fills its last panel */

static bool is_packed(const rig *r) { return store_find(r->store, "w")->panel_axis != NO_AXIS; }

/* x @ w, or x @ w.T. */
static pli_program *compile_product(rig *r, const char *type, bool transposed) {
    pli_graph *g = rig_graph(r);
    pli_value *w = pli_state(g, "w", type), *x = pli_input(g, "x", "f32[n,k]");
    pli_output(g, "y", pli_matmul(x, transposed ? pli_transpose(w, 0, 1) : w));
    return rig_compile(r, g);
}

static void check_product(rig *r, pli_program *program, pli_tensor w, bool transposed) {
    pli_tensor x = rig_noise(r, 2, PLI_F32, SHAPE(3, w.shape[transposed]));
    r->program = program;
    assert_ok(RUN(r, x));
    assert_true(same_tensors(r->outputs[0], rig_product(r, x, w, transposed)));
    assert_true(same_tensors(rig_get(r, "w"), w));
}

RIG_TEST(a_packed_weight_reads_back_as_it_was_set) {
    static const char *const types[] = {"f16[70,45]", "bf16[70,45]", "f32[70,45]"};
    for (int i = 0; i < 2 * COUNT_OF(types); i++) {
        pli_tensor w = rig_noise(r, i, (pli_dtype)(PLI_F16 + i / 2), SHAPE(ROWS, COLUMNS));
        rig_set(r, "w", w);
        check_product(r, compile_product(r, types[i / 2], i % 2), w, i % 2);
        assert_true(is_packed(r));
    }
}

RIG_TEST(a_weight_that_is_released_while_it_is_packed_stays_whole) {
    for (int transposed = 0; transposed < 2; transposed++) {
        pli_tensor w = rig_counting(r, PLI_F32, SHAPE(1300, 1001));
        rig_set(r, "w", w);
        assert_ok(pli_prepare(r->runner, compile_product(r, "f32[1300,1001]", transposed)));
        assert_true(is_packed(r) && same_tensors(rig_get(r, "w"), w));
    }
}

RIG_TEST(a_tied_weight_is_stored_once) {
    pli_value *table = pli_state(g, "w", "bf16[70,45]");
    pli_value *rows = pli_cast(pli_gather(table, 0, pli_input(g, "ids", "i64[n]")), PLI_F32);
    pli_output(g, "logits", pli_matmul(rows, pli_transpose(table, 0, 1)));
    rig_compile(r, g);
    pli_tensor w = rig_noise(r, 1, PLI_BF16, SHAPE(ROWS, COLUMNS));
    rig_set(r, "w", w);
    assert_ok(RUN(r, rig_counting(r, PLI_I64, SHAPE(ROWS))));
    assert_true(same_tensors(r->outputs[0], rig_product(r, w, w, true)));
    assert_true(is_packed(r));
    assert_int_equal(pli_store_bytes(r->store), 96 * COLUMNS * 2); /* three panels of 32 rows */
}

RIG_TEST(programs_that_want_different_layouts_settle_on_one) {
    pli_tensor w = rig_noise(r, 1, PLI_F32, SHAPE(ROWS, COLUMNS));
    rig_set(r, "w", w);
    pli_program *programs[] = {compile_product(r, "f32[70,45]", false),
                               compile_product(r, "f32[70,45]", true)};
    for (int i = 0; i < 2; i++) check_product(r, programs[i], w, i);
    uint64_t settled = r->store->version;
    for (int i = 0; i < 2; i++) check_product(r, programs[i], w, i);
    assert_int_equal(r->store->version, settled);
}

RIG_TEST(a_packed_weight_can_be_updated_and_resized) {
    pli_value *state = pli_state(g, "w", "f32[70,45]");
    pli_assign(state, pli_input(g, "next", "f32[70,45]"));
    pli_program *update = rig_compile(r, g), *product = compile_product(r, "f32[70,45]", true);
    pli_tensor first = rig_noise(r, 1, PLI_F32, SHAPE(ROWS, COLUMNS));
    pli_tensor second = rig_noise(r, 2, PLI_F32, SHAPE(ROWS, COLUMNS));
    rig_set(r, "w", first);
    check_product(r, product, first, true);
    r->program = update;
    assert_ok(RUN(r, second));
    check_product(r, product, second, true);

    rig_set(r, "w", first);
    check_product(r, product, first, true);
    assert_ok(pli_store_resize(r->store, "w", 33));
    check_product(r, compile_product(r, "f32[rows,45]", true),
                  viewed(first, SHAPE(33, COLUMNS), NULL), true);
}

RIG_TEST(a_viewed_weight_is_unpacked_and_stays_where_it_is) {
    pli_tensor w = rig_noise(r, 1, PLI_F32, SHAPE(ROWS, COLUMNS)), view;
    rig_set(r, "w", w);
    check_product(r, compile_product(r, "f32[70,45]", true), w, true);
    assert_ok(pli_store_view(r->store, "w", &view));
    for (int i = 0; i < 2; i++) {
        assert_true(same_tensors(view, w));
        ((float *)w.data)[i] = ((float *)view.data)[i] = 99;
        check_product(r, r->program, w, true);
    }
}

RIG_TEST(a_borrowed_weight_stays_the_callers) {
    pli_tensor w = rig_noise(r, 1, PLI_F32, SHAPE(ROWS, COLUMNS));
    assert_ok(pli_store_borrow(r->store, "w", &w));
    check_product(r, compile_product(r, "f32[70,45]", true), w, true);
    ((float *)w.data)[100] = 99;
    check_product(r, r->program, w, true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(REFERENCE, setting_copies_and_converts),
        ON(REFERENCE, refusals_leave_the_store_alone),
        ON_EACH_BACKEND(a_program_follows_a_state_that_is_resized_or_replaced),
        ON(NATIVE, one_entry_is_copied_over_another),
        ON(INTERPRETER, the_first_attached_store_wins),
        ON(INTERPRETER, a_packed_weight_reads_back_as_it_was_set),
        ON(INTERPRETER, a_weight_that_is_released_while_it_is_packed_stays_whole),
        ON(NATIVE, a_tied_weight_is_stored_once),
        ON(INTERPRETER, a_tied_weight_is_stored_once),
        ON_EACH_BACKEND(programs_that_want_different_layouts_settle_on_one),
        ON_EACH_BACKEND(a_packed_weight_can_be_updated_and_resized),
        ON(INTERPRETER, a_viewed_weight_is_unpacked_and_stays_where_it_is),
        ON_EACH_BACKEND(a_borrowed_weight_stays_the_callers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
