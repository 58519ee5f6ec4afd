/* What the profile callback is told. Times are not checked, only their order. */
#include "support/running.h"

#include "base/text.h"

static void write_launch(void *context, const pli_kernel_profile *launch) {
    static double previous_end;
    assert_true(launch->seconds >= 0 && launch->start + launch->seconds >= previous_end);
    previous_end = launch->start + launch->seconds;
    text_printf(context, "%d %s %s: %g flops, %g bytes\n", launch->depth, launch->kind,
                launch->form, launch->flops, launch->bytes);
}

RIG_TEST(each_launch_comes_with_its_work) {
    pli_value *x = pli_input(g, "x", "f32[n,4]"), *w = pli_input(g, "w", "bf16[4,6]");
    pli_value *heads = pli_unsqueeze(x, 1);
    pli_output(g, "product", pli_matmul(x, w));
    pli_output(
        g, "mixed",
        pli_attention(heads, heads, heads,
                      &(pli_attention_options){sizeof(pli_attention_options), .causal = true}));
    pli_variable *y = pli_variable_new(x);
    pli_loop_begin(pli_int(g, 2), NULL);
    pli_write(y, pli_mul(pli_read(y), x));
    pli_loop_end(g);
    pli_output(g, "cube", pli_read(y));
    rig_compile(r, g);

    text_buffer seen = {0};
    pli_set_profile_callback(write_launch, &seen);
    assert_ok(
        RUN(r, rig_counting(r, PLI_F32, SHAPE(3, 4)), rig_counting(r, PLI_BF16, SHAPE(4, 6))));
    pli_set_profile_callback(NULL, NULL);
    size_t length = seen.length;
    assert_ok(
        RUN(r, rig_counting(r, PLI_F32, SHAPE(3, 4)), rig_counting(r, PLI_BF16, SHAPE(4, 6))));
    assert_int_equal(seen.length, length);
    assert_text_has(text_string(&seen), "0 matmul 3 x 4 x 6 bf16: 144 flops, 168 bytes\n");
    assert_text_has(text_string(&seen), "0 attention 3 x 1 x 4 f32: 96 flops, 192 bytes\n");
    assert_text_has(
        text_string(&seen),
        "0 flops, 144 bytes\n1 fused 1 x 12, 12 bytes each: 0 flops, 144 bytes\n0 loop");
    text_free(&seen);
}

int main(void) {
    const struct CMUnitTest tests[] = {ON(NATIVE, each_launch_comes_with_its_work)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
