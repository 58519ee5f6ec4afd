/* The kernels of a convolution and of its weights' gradient, at sizes that cut them into several
 * tiles, chunks and slices. tests/graph/test_convolution.c has the settings of windows. */
#include "harness.h"

#include "pliant_conv.h"

enum { GROUPS = 2, PADDING = 1 };

typedef struct {
    bool channels_first;
    pli_dtype dtype;
    int64_t stride; /* along the width */
} form;

typedef struct {
    int64_t rows, height, width, channels, outputs; /* the last two are of one group */
    int64_t taps[2];
} sizes;

static const form FORMS[] = {{true, PLI_F32, 1},
                             {false, PLI_F32, 1},
                             {true, PLI_BF16, 2},
                             {false, PLI_BF16, 1},
                             {false, PLI_F16, 2}};

static pli_value *stored_as(form f, pli_graph *g, const char *name, const char *const shapes[2]) {
    pli_value *x = declare(pli_input, g, name, f.dtype, shapes[f.channels_first]);
    return f.channels_first ? pli_permute(x, PLI_AXES(0, 2, 3, 1)) : x;
}

/* The weights are stored as x is, with outputs for rows. Results have their channels last. */
static pli_program *program_of(form f, bool wants_gradient) {
    pli_graph *g = pli_graph_new();
    pli_value *x = stored_as(f, g, "x", (const char *[]){"[n,h,w,2*c]", "[n,2*c,h,w]"}),
              *w = stored_as(f, g, "weights", (const char *[]){"[o,i,j,c]", "[o,c,i,j]"}),
              *dy = stored_as(f, g, "dy", (const char *[]){"[n,p,q,o]", "[n,o,p,q]"}),
              *padding[] = {pli_int(g, PADDING), pli_int(g, PADDING)};
    const pli_window_options o = {sizeof o, .strides = (int64_t[]){1, f.stride},
                                  .padding_before = padding, .padding_after = padding,
                                  .groups = GROUPS};
    pli_value *result = pli_convolution(x, pli_permute(w, PLI_AXES(1, 2, 3, 0)), NULL, &o),
              *y = result;
    if (wants_gradient) assert_ok(pli_vjp(1, &y, &dy, 1, &w, &result));
    pli_output(g, "result", result);
    char *text = pli_graph_print(g);
    assert_text_has(text, wants_gradient ? "patch_outer(" : "patch_matmul(");
    pli_text_free(text);
    pli_program *program = program_for(PLI_BACKEND_INTERPRETER, g);
    pli_graph_free(g);
    return program;
}

static array run_on(form f, bool wants_gradient, array x, array w, array dy) {
    array inputs[] = {x, w, dy};
    for (int i = 0; f.channels_first && i < LENGTH_OF(inputs); i++)
        inputs[i] = array_permuted(inputs[i], PLI_AXES(0, 3, 1, 2));
    return run(program_of(f, wants_gradient), LENGTH_OF(inputs), inputs);
}

static void assert_sums(const array *got, const double *expected, int64_t terms) {
    for (int64_t i = 0; i < got->count; i++)
        if (!array_is_near(got, i, expected[i], 0x1p-20 * (double)terms))
            fail_msg("entry %d is %g, not %g", (int)i, array_get(got, i), expected[i]);
}

static void check(form f, sizes s) {
    const int64_t height = s.height + 2 * PADDING - s.taps[0] + 1,
                  width = (s.width + 2 * PADDING - s.taps[1]) / f.stride + 1,
                  outputs = GROUPS * s.outputs, depth = s.taps[0] * s.taps[1] * s.channels;
    const array x = array_random(f.dtype, SHAPE(s.rows, s.height, s.width, GROUPS * s.channels)),
                w = array_random(f.dtype, SHAPE(outputs, s.taps[0], s.taps[1], s.channels)),
                dy = array_random(f.dtype, SHAPE(s.rows, height, width, outputs));
    const double *of_x = array_doubles(&x), *of_w = array_doubles(&w), *of_dy = array_doubles(&dy);
    double *y = array_zeros(PLI_F64, SHAPE(dy.count)).data,
           *dw = array_zeros(PLI_F64, SHAPE(w.count)).data;
    for (int64_t i = 0; i < dy.count; i++)
        for (int64_t tap = 0; tap < s.taps[0] * s.taps[1]; tap++) {
            const int64_t output = i % outputs, window = i / outputs,
                          down = window / width % height + tap / s.taps[1] - PADDING,
                          across = window % width * f.stride + tap % s.taps[1] - PADDING,
                          place = (window / width / height * s.height + down) * s.width + across,
                          in_x = (place * GROUPS + output / s.outputs) * s.channels,
                          in_w = output * depth + tap * s.channels;
            if (down < 0 || down >= s.height || across < 0 || across >= s.width) continue;
            for (int64_t c = 0; c < s.channels; c++) {
                y[i] += of_x[in_x + c] * of_w[in_w + c];
                dw[in_w + c] += of_x[in_x + c] * of_dy[i];
            }
        }
    const array sums = run_on(f, false, x, w, dy), gradient = run_on(f, true, x, w, dy);
    assert_int_equal(sums.count, dy.count);
    assert_int_equal(gradient.count, w.count);
    assert_sums(&sums, y, depth);
    assert_sums(&gradient, dw, s.rows * height * width);
    if (s.rows < 2) return;

    const array last = array_of(f.dtype, array_at(&x, x.count - x.count / s.rows),
                                SHAPE(1, s.height, s.width, GROUPS * s.channels)),
                alone = run_on(f, false, last, w,
                               array_zeros(f.dtype, SHAPE(1, height, width, outputs)));
    assert_true(array_is_part_of(&alone, &sums, sums.count - alone.count));
}

static void check_each_form(sizes s) {
    for (int i = 0; i < LENGTH_OF(FORMS); i++) {
        check(FORMS[i], s);
        arrays_free();
    }
}

TEST(many_positions_are_summed_in_slices) { check_each_form((sizes){3, 20, 71, 2, 2, {3, 2}}); }

TEST(a_deep_patch_is_summed_in_chunks) {
    check_each_form((sizes){2, 2, 9, 67, 5, {3, 3}});
    check_each_form((sizes){2, 1, 540, 1, 2, {1, 530}});
}

TEST(many_outputs_take_several_tiles) { check_each_form((sizes){2, 2, 9, 9, 261, {1, 2}}); }

TEST(seeded_sizes_match_direct_loops) {
    for (int i = 0; i < 3; i++)
        check_each_form((sizes){2,
                                1 + random_word() % 4,
                                1 + random_word() % 40,
                                1 + random_word() % 20,
                                1 + random_word() % 36,
                                {1 + random_word() % 3, 1 + random_word() % 3}});
}

TEST(any_size_may_be_zero) {
    check_each_form((sizes){0, 2, 3, 2, 2, {3, 3}});
    check_each_form((sizes){2, 0, 3, 2, 2, {1, 3}});
    check_each_form((sizes){2, 2, 3, 0, 2, {3, 3}});
    check_each_form((sizes){2, 2, 3, 2, 0, {3, 3}});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_positions_are_summed_in_slices),
        cmocka_unit_test(a_deep_patch_is_summed_in_chunks),
        cmocka_unit_test(many_outputs_take_several_tiles),
        cmocka_unit_test(seeded_sizes_match_direct_loops),
        cmocka_unit_test(any_size_may_be_zero),
    };
    return run_under_each_isa(tests, LENGTH_OF(tests));
}
