/* pli_matmul_bf16: operands and cotangents are rounded, and sums and gradients are f32. */
#include "support/running.h"

RIG_TEST(operands_are_rounded_and_the_product_is_not) {
    pli_output(g, "y", pli_matmul_bf16(pli_input(g, "a", "f32[k]"), pli_input(g, "b", "f32[k]")));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(257, 1), F32S(1, 1.001F)));
    assert_output(r, 0, "f32 257");
}

/* bf16 has no 257, so a sum of ones in it would stop at 256. */
RIG_TEST(gradients_are_summed_in_f32) {
    enum { USES = 259 };
    pli_value *w = pli_input(g, "w", "f32[2,1]"), *x = pli_input(g, "x", "f32[n,1]"), *gradient;
    pli_value *loss = pli_sum(pli_matmul_bf16(x, pli_transpose(w, 0, 1)), PLI_ALL_AXES);
    for (int i = 0; i < USES; i++) {
        pli_value *row = pli_gather(x, 0, pli_arange(pli_int(g, i), pli_int(g, i + 1)));
        loss = pli_add(loss, pli_sum(pli_matmul_bf16(row, pli_transpose(w, 0, 1)), PLI_ALL_AXES));
    }
    assert_ok(pli_gradients(loss, 1, &w, &gradient));
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
    assert_ok(RUN(r, viewed(F32S(3, 4), SHAPE(2, 1), NULL),
                  viewed(F32S(1), SHAPE(302, 1), (int64_t[]){0, 0})));
    assert_output(r, 0, "f32[2,1] 561 561");
}

RIG_TEST(the_gradient_of_a_rounded_value_itself_has_its_dtype) {
    pli_value *w = pli_cast(pli_input(g, "w", "f32[k]"), PLI_BF16), *gradient;
    assert_ok(pli_gradients(pli_matmul_bf16(pli_input(g, "x", "f32[k]"), w), 1, &w, &gradient));
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1, 1), F32S(2, 257)));
    assert_output(r, 0, "bf16[2] 2 256");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(operands_are_rounded_and_the_product_is_not),
        ON(INTERPRETER, gradients_are_summed_in_f32),
        ON(INTERPRETER, the_gradient_of_a_rounded_value_itself_has_its_dtype),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
