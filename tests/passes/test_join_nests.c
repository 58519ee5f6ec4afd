/* Loop nests of one shape run together only where that changes no element. */
#include "support/running.h"

#include <string.h>

static void count_nests(void *count, const pli_kernel_profile *step) {
    *(int *)count += strcmp(step->kind, "fused") == 0;
}

/* Runs the graph at sizes of one strip and of many, beside the reference. Returns its launches. */
static int launches_of(rig *r, pli_graph *g) {
    static const int64_t shapes[][2] = {{0, 5}, {1, 1}, {1, 70001}, {3, 30011}, {4001, 37}};
    static const char *const states[] = {"a", "b"};
    pli_program *fused = rig_compile(r, g);
    r->backend = PLI_BACKEND_REFERENCE;
    pli_program *reference = rig_compile(r, g);
    r->backend = PLI_BACKEND_NATIVE;
    int launches = 0;
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        pli_tensor expected[COUNT_OF(states)];
        for (int pass = 0; pass < 2; pass++) {
            for (int j = 0; j < COUNT_OF(states); j++)
                rig_set(r, states[j], rig_noise(r, j, PLI_F32, 2, shapes[i]));
            r->program = pass ? fused : reference;
            launches = 0;
            pli_set_profile_callback(count_nests, &launches);
            pli_status status = RUN(r, rig_noise(r, 9, PLI_F32, 2, shapes[i]));
            pli_set_profile_callback(NULL, NULL);
            assert_ok(status);
            for (int j = 0; j < COUNT_OF(states); j++)
                if (pass)
                    assert_true(same_tensors(rig_get(r, states[j]), expected[j]));
                else
                    expected[j] = rig_copy(r, rig_get(r, states[j]));
        }
    }
    return launches;
}

typedef struct {
    pli_value *x, *a, *b;
} operands;

static operands declare(pli_graph *g) {
    pli_value *x = pli_input(g, "x", "f32[n,m]"), *a = pli_state(g, "a", "f32[n,m]");
    return (operands){x, a, pli_state(g, "b", "f32[n,m]")};
}

static pli_value *flip(pli_value *x, int axis) { return pli_slice(x, axis, NULL, NULL, -1); }

RIG_TEST(updates_that_read_the_same_element_are_joined) {
    operands v = declare(g);
    pli_value *next = pli_assign(v.a, pli_add(v.a, v.x));
    pli_assign(v.b, pli_mul(v.b, next));
    assert_int_equal(launches_of(r, g), 1);
}

RIG_TEST(rows_are_joined_as_elements_are) {
    operands v = declare(g);
    pli_value *next = pli_assign(v.a, pli_add(v.a, flip(v.x, 0)));
    pli_assign(v.b, pli_add(pli_mul(v.b, next), flip(v.x, 1)));
    assert_int_equal(launches_of(r, g), 1);
}

RIG_TEST(a_nest_that_reads_other_elements_waits_for_them) {
    operands v = declare(g);
    pli_value *next = pli_assign(v.a, pli_add(v.a, flip(v.x, 0)));
    pli_assign(v.b, pli_mul(v.b, flip(next, 0)));
    assert_int_equal(launches_of(r, g), 2);
}

RIG_TEST(a_nest_does_not_overwrite_what_an_earlier_one_has_yet_to_read) {
    operands v = declare(g);
    pli_assign(v.b, pli_mul(v.b, flip(v.a, 0)));
    pli_assign(v.a, pli_add(v.a, flip(v.x, 0)));
    assert_int_equal(launches_of(r, g), 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(NATIVE, updates_that_read_the_same_element_are_joined),
        ON(NATIVE, rows_are_joined_as_elements_are),
        ON(NATIVE, a_nest_that_reads_other_elements_waits_for_them),
        ON(NATIVE, a_nest_does_not_overwrite_what_an_earlier_one_has_yet_to_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
