/* The ragged causal convolution against plain loops. Its inputs are whole numbers, so it is exact.
 */
#include "support/running.h"

#include "pliant_recurrent.h"

#include <stdio.h>

enum { CHANNELS = 19 };

typedef struct {
    pli_tensor x, taps, offsets, history;
} operands;

/* The row's input at a position, which is negative in its history. */
static double input_at(const operands *in, int64_t row, int64_t position, int64_t channel) {
    const int64_t kept = in->taps.shape[1] - 1, first = (int64_t)number_at(in->offsets, row);
    if (position >= 0) return number_at(in->x, (first + position) * CHANNELS + channel);
    return in->history.data
               ? number_at(in->history, ((row + 1) * kept + position) * CHANNELS + channel)
               : 0;
}

static void assert_convolved(const operands *in, const pli_tensor *results) {
    const int64_t kept = in->taps.shape[1] - 1, rows = in->offsets.shape[0] - 1;
    assert_int_equal(pli_tensor_count(&results[0]), pli_tensor_count(&in->x));
    assert_int_equal(pli_tensor_count(&results[1]), rows * kept * CHANNELS);
    for (int64_t i = 0; i < rows * CHANNELS; i++) {
        const int64_t row = i / CHANNELS, channel = i % CHANNELS,
                      first = (int64_t)number_at(in->offsets, row),
                      length = (int64_t)number_at(in->offsets, row + 1) - first;
        for (int64_t position = 0; position < length; position++) {
            double sum = 0;
            for (int64_t tap = 0; tap <= kept; tap++)
                sum += number_at(in->taps, channel * (kept + 1) + tap) *
                       input_at(in, row, position - kept + tap, channel);
            assert_true(number_at(results[0], (first + position) * CHANNELS + channel) == sum);
        }
        for (int64_t j = 0; j < kept; j++)
            assert_true(number_at(results[1], (row * kept + j) * CHANNELS + channel) ==
                        input_at(in, row, length - kept + j, channel));
    }
}

/* The outputs are the result and the new history, with a history and then without. */
static void compile_for_width(rig *r, const char *width) {
    char type[32];
    snprintf(type, sizeof type, "bf16[channels, %s]", width);
    pli_graph *g = rig_graph(r);
    pli_value *x = pli_input(g, "x", "f32[n, channels]"), *taps = pli_input(g, "taps", type),
              *offsets = pli_input(g, "offsets", "i64[ends]"),
              *history = pli_input(g, "history", "f32[rows, kept, channels]"), *next;
    pli_output(g, "continued", pli_causal_conv(x, taps, offsets, history, &next));
    pli_output(g, "continued_history", next);
    pli_output(g, "fresh", pli_causal_conv(x, taps, offsets, NULL, &next));
    pli_output(g, "fresh_history", next);
    rig_compile(r, g);
}

static void check_width(rig *r, int width) {
    const pli_tensor batches[] = {I64S(0, 9), I64S(0, 1, 1, 3, 6, 13), I64S(0, 0, 0), I64S(0)};
    for (int i = 0; i < COUNT_OF(batches); i++) {
        const int64_t rows = batches[i].shape[0] - 1, tokens = (int64_t)number_at(batches[i], rows);
        operands in = {rig_noise(r, 1, PLI_F32, SHAPE(tokens, CHANNELS)),
                       rig_noise(r, 2, PLI_BF16, SHAPE(CHANNELS, width)), batches[i],
                       rig_noise(r, 3, PLI_F32, SHAPE(rows, width - 1, CHANNELS))};
        assert_ok(RUN(r, in.x, in.taps, in.offsets, in.history));
        assert_convolved(&in, r->outputs);
        in.history.data = NULL;
        assert_convolved(&in, r->outputs + 2);
    }
}

RIG_TEST(rows_of_any_length_follow_their_histories) {
    compile_for_width(r, "4");
    check_width(r, 4);
    compile_for_width(r, "width");
    for (int width = 1; width <= 5; width += 2) check_width(r, width);
}

RIG_TEST(gradients_reach_the_inputs_the_taps_and_the_history) {
    pli_value *in[] = {pli_input(g, "x", "f32[n, 1]"), pli_input(g, "taps", "f32[1, 3]"),
                       pli_input(g, "history", "f32[rows, 2, 1]")};
    pli_value *out[2], *gradients[COUNT_OF(in)];
    out[0] = pli_causal_conv(in[0], in[1], pli_input(g, "offsets", "i32[ends]"), in[2], &out[1]);
    pli_value *cotangents[] = {pli_int(g, 1), pli_int(g, 1000)};
    assert_ok(pli_vjp(2, out, cotangents, COUNT_OF(in), in, gradients));
    for (int i = 0; i < COUNT_OF(in); i++) pli_output(g, &"abc"[i], gradients[i]);
    rig_compile(r, g);
    assert_ok(RUN(
        r, viewed(F32S(1, 2, 3, 4), SHAPE(4, 1), NULL), viewed(F32S(1, 10, 100), SHAPE(1, 3), NULL),
        viewed(F32S(5, 6, 7, 8), SHAPE(2, 2, 1), NULL), VECTOR_OF(int32_t, PLI_I32, 0, 3, 4)));
    assert_output(r, 0, "f32[4,1] 111 1110 1100 1100");
    assert_output(r, 1, "f32[1,3] 19 17 10");
    assert_output(r, 2, "f32[2,2,1] 1 11 1 1010");
}

RIG_TEST(bad_offsets_and_histories_are_refused) {
    compile_for_width(r, "2");
    const pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(3, 1)),
                     taps = rig_noise(r, 2, PLI_BF16, SHAPE(1, 2)),
                     history = rig_noise(r, 3, PLI_F32, SHAPE(2, 1, 1));
    assert_refused(RUN(r, x, taps, I64S(0, 4, 3), history), "causal_conv", "offset 4");
    assert_refused(RUN(r, x, taps, I64S(0, 1, 2), history), "last offset 2");
    assert_refused(RUN(r, x, taps, I64S(0, 3), history), "causal_conv");
    assert_refused(RUN(r, x, taps, I64S(0, 1, 3), viewed(history, SHAPE(2, 0, 1), NULL)),
                   "causal_conv");
    assert_null(pli_causal_conv(pli_input(g, "x", "f32[n, 2]"), pli_input(g, "taps", "f32[2, 0]"),
                                NULL, NULL, NULL));
    assert_refused(pli_graph_status(g), "the width must be 1 or more");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(rows_of_any_length_follow_their_histories),
        ON_EACH_BACKEND(gradients_reach_the_inputs_the_taps_and_the_history),
        ON(INTERPRETER, bad_offsets_and_histories_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
