/* The fused loss, the op on logits and the host's function give one log-probability. */
#include "support/running.h"

#include <math.h>

RIG_TEST(every_route_gives_the_same_bits) {
    enum { TOKENS = 70, WIDTH = 5 };
    pli_value *x = pli_mul(pli_input(g, "x", "f32[n,d]"), pli_float(g, 0.03));
    pli_value *w = pli_input(g, "w", "f32[classes,d]");
    pli_value *targets = pli_mod(pli_arange(pli_int(g, 0), pli_dim(x, 0)), pli_dim(w, 0));
    pli_value *logits = pli_matmul(x, pli_transpose(w, 0, 1));
    pli_output(g, "fused", pli_linear_log_probs(x, w, NULL, targets));
    pli_output(g, "given", pli_log_probs(logits, targets));
    pli_output(g, "logits", logits);
    pli_output(g, "plain", pli_log_softmax(logits, 1));
    rig_compile(r, g);
    static const int widths[] = {1, 15, 16, 17, 1000};
    for (int i = 0; i < COUNT_OF(widths); i++) {
        const int classes = widths[i];
        assert_ok(RUN(r, rig_noise(r, 1, PLI_F32, SHAPE(TOKENS, WIDTH)),
                      rig_noise(r, 2, PLI_F32, SHAPE(classes, WIDTH))));
        assert_true(same_tensors(r->outputs[0], r->outputs[1]));
        void *scratch = arena_alloc(&r->memory, 1, pli_row_scratch_bytes(classes));
        for (int64_t token = 0; token < TOKENS; token++) {
            float *row = (float *)r->outputs[2].data + token * classes;
            int64_t target = token % classes;
            assert_ok(pli_log_softmax_row(row, classes, scratch));
            assert_memory_equal(&row[target], (float *)r->outputs[0].data + token, sizeof *row);
            assert_true(fabs(row[target] - number_at(r->outputs[3], token * classes + target)) <
                        1e-5);
        }
    }
}

RIG_TEST(a_row_with_no_target_gives_zero_whatever_it_holds) {
    pli_value *x = pli_input(g, "x", "f32[n,2]"), *targets = pli_input(g, "targets", "i64[n]");
    pli_value *w = pli_full(pli_int(g, 1), PLI_F32, PLI_VALUES(pli_int(g, 1), pli_int(g, 2)));
    pli_output(g, "given", pli_log_probs(x, targets));
    pli_output(g, "fused", pli_linear_log_probs(x, w, NULL, pli_min(targets, pli_int(g, 0))));
    rig_compile(r, g);
    assert_ok(RUN(r, viewed(F32S(NAN, 1, 0, -200), SHAPE(2, 2), NULL), I64S(-100, 1)));
    assert_output(r, 0, "f32[2] 0 -200");
    assert_output(r, 1, "f32[2] 0 0");
    assert_refused(RUN(r, viewed(F32S(0, 1), SHAPE(1, 2), NULL), I64S(2)), "target 2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(INTERPRETER, every_route_gives_the_same_bits),
        ON_EACH_BACKEND(a_row_with_no_target_gives_zero_whatever_it_holds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
