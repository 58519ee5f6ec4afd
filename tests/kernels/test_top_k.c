/* top_k gives the start of argsort's order, ties and NaN included. */
#include "support/running.h"

#include <math.h>

RIG_TEST(ties_keep_their_order_and_nan_is_greatest) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *k = pli_size(g, "k", 0, INT64_MAX);
    pli_output(g, "greatest", pli_top_k(x, 0, k, true));
    pli_output(g, "least", pli_top_k(x, 0, k, false));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1, -0.0F, NAN, 1, 0, -INFINITY, 1), I64(4)));
    assert_output(r, 0, "i64[4] 2 0 3 6");
    assert_output(r, 1, "i64[4] 5 1 4 0");
    assert_refused(RUN(r, F32S(1, 2), I64(3)), "top_k", "k = 3");
}

RIG_TEST(seeded_rows_match_a_whole_sort) {
    static const int64_t sizes[][3] = {{0, 3, 0},   {1, 1, 1},     {5, 0, 2},     {40, 3, 0},
                                       {40, 3, 40}, {700, 50, 17}, {5000, 2, 300}};
    for (pli_dtype dtype = PLI_BOOL; dtype <= PLI_U64; dtype++) {
        g = rig_graph(r);
        pli_value *x = pli_cast(pli_input(g, "x", "f32[n,m]"), dtype);
        pli_value *k = pli_size(g, "k", 0, INT64_MAX);
        pli_output(g, "top", pli_top_k(x, 0, k, dtype % 2));
        pli_output(g, "sorted", pli_narrow(pli_argsort(x, 0, dtype % 2), 0, pli_int(g, 0), k));
        rig_compile(r, g);
        for (int i = 0; i < COUNT_OF(sizes); i++) {
            assert_ok(RUN(r, rig_noise(r, i, PLI_F32, 2, sizes[i]), I64(sizes[i][2])));
            assert_true(same_tensors(r->outputs[0], r->outputs[1]));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_EACH_BACKEND(ties_keep_their_order_and_nan_is_greatest),
                                       ON(INTERPRETER, seeded_rows_match_a_whole_sort)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
