/* pli_slice against Python's rules, with bounds that are omitted, constant or symbolic. */
#include "support/running.h"

#include <inttypes.h>
#include <stdio.h>

enum { LONGEST = 6, OMITTED = 1000 };

static const int64_t steps[] = {1,  2,  3,  7,  1 << 30,    INT64_MAX,
                                -1, -2, -3, -7, -(1 << 30), -INT64_MAX};

/* Clamps a bound as Python's slice.indices does. */
static int64_t clamped(int64_t bound, int64_t length, int64_t step, bool is_start) {
    int64_t lowest = step > 0 ? 0 : -1, highest = lowest + length;
    if (bound == OMITTED) return is_start == (step > 0) ? lowest : highest;
    if (bound < 0) bound += length;
    return bound < lowest ? lowest : bound > highest ? highest : bound;
}

static void check_slice(pli_tensor got, int64_t length, int64_t start, int64_t stop, int64_t step) {
    int64_t count = 0, end = clamped(stop, length, step, false);
    bool right = true;
    for (__int128 i = clamped(start, length, step, true); step > 0 ? i < end : i > end; i += step) {
        right &= count < got.shape[0] && ((int64_t *)got.data)[count] == i;
        count++;
    }
    if (!right || count != got.shape[0])
        fail_msg("range(%" PRId64 ")[%" PRId64 ":%" PRId64 ":%" PRId64 "] is wrong", length, start,
                 stop, step);
}

static void output_each_step(pli_value *x, pli_value *start, pli_value *stop, int group) {
    for (int i = 0; i < COUNT_OF(steps); i++) {
        char name[32];
        snprintf(name, sizeof name, "%d.%d", group, i);
        pli_output(pli_graph_of(x), name, pli_slice(x, 0, start, stop, steps[i]));
    }
}

RIG_TEST(symbolic_bounds_follow_python) {
    pli_value *x = pli_input(g, "x", "i64[n]");
    pli_value *start = pli_size(g, "start", INT64_MIN, INT64_MAX);
    pli_value *stop = pli_size(g, "stop", INT64_MIN, INT64_MAX);
    output_each_step(x, start, stop, 0);
    output_each_step(x, NULL, stop, 1);
    output_each_step(x, start, NULL, 2);
    rig_compile(r, g);
    for (int64_t n = 0; n <= LONGEST; n++)
        for (int64_t first = -n - 2; first <= n + 2; first++)
            for (int64_t end = -n - 2; end <= n + 2; end++) {
                assert_ok(RUN(r, rig_counting(r, PLI_I64, SHAPE(n)), I64(first), I64(end)));
                for (int i = 0; i < 3 * COUNT_OF(steps); i++)
                    check_slice(r->outputs[i], n, i / COUNT_OF(steps) == 1 ? OMITTED : first,
                                i / COUNT_OF(steps) == 2 ? OMITTED : end,
                                steps[i % COUNT_OF(steps)]);
            }
}

static pli_value *bound_of(pli_graph *g, int64_t bound) {
    return bound == OMITTED ? NULL : pli_int(g, bound);
}

static void check_constant_bounds(rig *r, const char *type, int64_t shortest, int64_t longest) {
    static const int64_t bounds[] = {OMITTED, INT64_MIN, -5, -4, -1, 0, 1, 3, 4, INT64_MAX};
    for (int i = 0; i < COUNT_OF(bounds) * COUNT_OF(bounds); i++) {
        int64_t start = bounds[i / COUNT_OF(bounds)], stop = bounds[i % COUNT_OF(bounds)];
        pli_graph *g = rig_graph(r);
        output_each_step(pli_input(g, "x", type), bound_of(g, start), bound_of(g, stop), 0);
        rig_compile(r, g);
        for (int64_t n = shortest; n <= longest; n++) {
            assert_ok(RUN(r, rig_counting(r, PLI_I64, SHAPE(n))));
            for (int j = 0; j < COUNT_OF(steps); j++)
                check_slice(r->outputs[j], n, start, stop, steps[j]);
        }
    }
}

RIG_TEST(constant_bounds_follow_python) {
    check_constant_bounds(r, "i64[n]", 0, LONGEST);
    check_constant_bounds(r, "i64[4]", 4, 4);
    check_constant_bounds(r, "i64[0]", 0, 0);
}

RIG_TEST(slices_of_slices_stay_small) {
    pli_value *x = pli_input(g, "x", "i64[n]");
    for (int i = 0; i < 50; i++) x = pli_slice(x, 0, pli_int(g, 1), pli_int(g, -1), 1);
    pli_output(g, "middle", x);
    rig_compile(r, g);
    assert_ok(RUN(r, rig_counting(r, PLI_I64, SHAPE(103))));
    assert_output(r, 0, "i64[3] 50 51 52");
    assert_ok(RUN(r, rig_counting(r, PLI_I64, SHAPE(7))));
    assert_output(r, 0, "i64[0]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(symbolic_bounds_follow_python),
        ON(INTERPRETER, constant_bounds_follow_python),
        ON(REFERENCE, constant_bounds_follow_python),
        ON_EACH_BACKEND(slices_of_slices_stay_small),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
