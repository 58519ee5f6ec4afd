/* Convolution and pooling against direct loops, on seeded settings. Each program runs at several
 * sizes. Inputs are whole numbers, so results are exact, and windows are full of ties. */
#include "support/running.h"

#include "base/scalar.h"
#include "pliant_conv.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MOST = PLI_MAX_SPATIAL_AXES, CALLS = 5 };

typedef struct {
    int64_t seed, draws;
    int axes;
    int64_t strides[MOST], dilations[MOST], input_dilations[MOST];
    int64_t before[MOST], after[MOST], sizes[MOST];
    bool symbolic_padding, symbolic_sizes;
    pli_value *before_values[MOST], *after_values[MOST], *size_values[MOST];

    int64_t lengths[MOST], counts[MOST]; /* in one call */
    pli_tensor arguments[3 * MOST + 4];
    int argument_count;
} setting;

static int64_t draw(setting *s, int64_t low, int64_t high) {
    return low + (int64_t)((uint64_t)random_bits(s->seed, s->draws++) % (uint64_t)(high - low + 1));
}

static pli_value *size_or_literal(pli_graph *g, bool symbolic, const char *name, int axis,
                                  int64_t min, int64_t value) {
    char own[16];
    snprintf(own, sizeof own, "%s%d", name, axis);
    return symbolic ? pli_size(g, own, min, 100) : pli_int(g, value);
}

static void draw_extents(setting *s, bool is_first) {
    for (int i = 0; i < s->axes; i++) {
        if (is_first || s->symbolic_sizes) s->sizes[i] = draw(s, 1, s->axes == 1 ? 5 : 3);
        if (!is_first && !s->symbolic_padding) continue;
        const bool pads = draw(s, 0, 3);
        s->before[i] = pads * draw(s, -2, 3);
        s->after[i] = pads * draw(s, -2, 3);
    }
}

static pli_window_options draw_options(setting *s, pli_graph *g) {
    s->axes = (int)"\1\1\1\2\2\3"[draw(s, 0, 5)];
    s->symbolic_padding = draw(s, 0, 2) == 0;
    s->symbolic_sizes = draw(s, 0, 2) == 0;
    const bool is_transposed = draw(s, 0, 3) == 0;
    draw_extents(s, true);
    for (int i = 0; i < s->axes; i++) {
        s->strides[i] = is_transposed ? 1 : draw(s, 1, 3);
        s->dilations[i] = draw(s, 1, 2);
        s->input_dilations[i] = is_transposed || draw(s, 0, 5) == 0 ? draw(s, 1, 3) : 1;
        s->before_values[i] = size_or_literal(g, s->symbolic_padding, "a", i, -9, s->before[i]);
        s->after_values[i] = size_or_literal(g, s->symbolic_padding, "z", i, -9, s->after[i]);
        s->size_values[i] = size_or_literal(g, s->symbolic_sizes, "k", i, 0, s->sizes[i]);
    }
    return (pli_window_options){.size = sizeof(pli_window_options),
                                .strides = s->strides,
                                .dilations = s->dilations,
                                .input_dilations = s->input_dilations,
                                .padding_before = s->before_values,
                                .padding_after = s->after_values};
}

static void add_number(setting *s, int64_t *number) {
    s->arguments[s->argument_count++] = (pli_tensor){.data = number, .dtype = PLI_I64};
}

/* The first two calls have an axis of 0 and of 1. */
static void begin_call(setting *s, int call) {
    draw_extents(s, false);
    s->argument_count = 0;
    for (int i = 0; i < s->axes; i++) {
        s->lengths[i] = call < 2 && i == s->seed % s->axes ? call : draw(s, 2, 14 - 3 * s->axes);
        const int64_t padded =
                          s->before[i] + s->after[i] +
                          (s->lengths[i] ? (s->lengths[i] - 1) * s->input_dilations[i] + 1 : 0),
                      span = (s->sizes[i] - 1) * s->dilations[i] + 1;
        s->counts[i] = padded < span ? 0 : (padded - span) / s->strides[i] + 1;
        if (s->symbolic_padding) add_number(s, &s->before[i]);
        if (s->symbolic_padding) add_number(s, &s->after[i]);
        if (s->symbolic_sizes) add_number(s, &s->sizes[i]);
    }
}

static int64_t product(const setting *s, const int64_t *sizes) {
    return sizes[0] * (s->axes > 1 ? sizes[1] : 1) * (s->axes > 2 ? sizes[2] : 1);
}

/* The row-major place in the input that a tap of a window reads, or -1 for padding. */
static int64_t place_of(const setting *s, int64_t window, int64_t tap) {
    int64_t place = 0, scale = 1;
    for (int i = s->axes - 1; i >= 0; i--) {
        const int64_t at = window % s->counts[i] * s->strides[i] +
                           tap % s->sizes[i] * s->dilations[i] - s->before[i];
        if (at < 0 || at % s->input_dilations[i] || at / s->input_dilations[i] >= s->lengths[i])
            return -1;
        place += at / s->input_dilations[i] * scale;
        scale *= s->lengths[i];
        window /= s->counts[i];
        tap /= s->sizes[i];
    }
    return place;
}

/* Adds an argument [first, middle..., last]. */
static pli_tensor add_noise(rig *r, setting *s, int64_t first, const int64_t *middle,
                            int64_t last) {
    int64_t shape[MOST + 2] = {first};
    memcpy(shape + 1, middle, (size_t)s->axes * sizeof *middle);
    shape[s->axes + 1] = last;
    const pli_tensor noise = rig_noise(r, (int)draw(s, 0, 1000), PLI_F32, s->axes + 2, shape);
    return s->arguments[s->argument_count++] = noise;
}

/* Declares an input [first, NAME0, NAME1..., last]. */
static pli_value *add_input(pli_graph *g, const setting *s, const char *name, const char *first,
                            int64_t last) {
    char type[64];
    int used = snprintf(type, sizeof type, "f32[%s", first);
    for (int i = 0; i < s->axes; i++)
        used += snprintf(type + used, sizeof type - (size_t)used, ",%s%d", name, i);
    snprintf(type + used, sizeof type - (size_t)used, ",%d]", (int)last);
    return pli_input(g, name, type);
}

static double *zeros_for(rig *r, pli_tensor like) {
    return ARENA_NEW(&r->memory, double, pli_tensor_count(&like) + 1);
}

static void assert_numbers(rig *r, const setting *s, int output, pli_tensor like,
                           const double *expected) {
    assert_int_equal(pli_tensor_count(&r->outputs[output]), pli_tensor_count(&like));
    for (int64_t i = 0; i < pli_tensor_count(&like); i++)
        if (number_at(r->outputs[output], i) != expected[i])
            fail_msg("seed %d: entry %d of output %d is %g, not %g", (int)s->seed, (int)i, output,
                     number_at(r->outputs[output], i), expected[i]);
}

static int seeds_for(const rig *r) {
    return r->backend == PLI_BACKEND_NATIVE ? 2 : r->backend == PLI_BACKEND_REFERENCE ? 12 : 90;
}

/* ---- Convolution ---- */

typedef struct {
    int64_t groups, batch_groups, channels, outputs; /* the last two are of one group */
} grouping;

/* The same values, as a view of a tensor in which `axis` is the last. */
static pli_value *with_innermost(pli_value *x, int axis) {
    return pli_transpose(pli_mul(pli_transpose(x, axis, -1), pli_int(pli_graph_of(x), 1)), axis,
                         -1);
}

/* The kernel comes as [channels, taps..., outputs]. */
static void build_convolution(pli_graph *g, setting *s, grouping *p) {
    pli_window_options o = draw_options(s, g);
    const int64_t groups = draw(s, 1, 3);
    const bool of_batch = draw(s, 0, 2) == 0;
    *p = (grouping){of_batch ? 1 : groups, of_batch ? groups : 1, draw(s, 1, 3), draw(s, 1, 3)};
    o.groups = p->groups;
    o.batch_groups = p->batch_groups;
    pli_value *in[] = {add_input(g, s, "x", "batch", p->groups * p->channels),
                       add_input(g, s, "w", "channels", groups * p->outputs)},
              *cotangent = add_input(g, s, "y", "rows", groups * p->outputs), *gradients[2];
    pli_value *kernel = in[1];
    for (int i = 0; i < s->axes; i++)
        kernel =
            pli_transpose(pli_narrow(kernel, i + 1, pli_int(g, 0), s->size_values[i]), i, i + 1);
    pli_value *x = with_innermost(in[0], (int)draw(s, 0, s->axes + 1)),
              *bias = pli_cast(pli_arange(pli_int(g, 0), pli_dim(kernel, -1)), PLI_F32),
              *y = pli_convolution(x, kernel, bias, &o);
    assert_ok(pli_vjp(1, &y, &cotangent, 2, in, gradients));
    pli_output(g, "y", y);
    pli_output(g, "dx", gradients[0]);
    pli_output(g, "dw", gradients[1]);
}

static void check_convolution(rig *r, setting *s, const grouping *p, int64_t rows) {
    const int64_t channels = p->groups * p->channels,
                  outputs = p->groups * p->batch_groups * p->outputs, taps = product(s, s->sizes),
                  windows = product(s, s->counts);
    const pli_tensor x = add_noise(r, s, rows * p->batch_groups, s->lengths, channels),
                     w = add_noise(r, s, p->channels, s->sizes, outputs),
                     dy = add_noise(r, s, rows, s->counts, outputs);
    double *y = zeros_for(r, dy), *dx = zeros_for(r, x), *dw = zeros_for(r, w);
    for (int64_t i = 0; i < rows * windows * outputs; i++) {
        const int64_t output = i % outputs, group = output / p->outputs,
                      row = i / outputs / windows + (p->batch_groups > 1 ? group * rows : 0);
        y[i] = (double)output;
        for (int64_t j = 0; j < p->channels * taps; j++) {
            const int64_t place = place_of(s, i / outputs % windows, j % taps),
                          in_w = j * outputs + output,
                          in_x = (row * product(s, s->lengths) + place) * channels + j / taps +
                                 (p->groups > 1 ? group * p->channels : 0);
            if (place < 0) continue;
            y[i] += number_at(x, in_x) * number_at(w, in_w);
            dx[in_x] += number_at(dy, i) * number_at(w, in_w);
            dw[in_w] += number_at(dy, i) * number_at(x, in_x);
        }
    }
    assert_ok(rig_run(r, s->argument_count, s->arguments));
    assert_memory_equal(r->outputs[0].shape, dy.shape, (size_t)dy.rank * sizeof *dy.shape);
    assert_numbers(r, s, 0, dy, y);
    assert_numbers(r, s, 1, x, dx);
    assert_numbers(r, s, 2, w, dw);
}

RIG_TEST(convolutions_and_their_gradients_match_direct_loops) {
    for (int seed = 0; seed < seeds_for(r); seed++) {
        setting s = {.seed = seed};
        grouping p;
        build_convolution(g = rig_graph(r), &s, &p);
        rig_compile(r, g);
        for (int call = 0; call < CALLS; call++) {
            begin_call(&s, call);
            check_convolution(r, &s, &p, call == 2 ? seed % 2 : 2);
        }
    }
}

RIG_TEST(other_dtypes_are_summed_widely_and_rounded_once) {
    const pli_tensor x = viewed(F32S(256, 1, 1), SHAPE(1, 3, 1), NULL);
    pli_value *input = pli_input(g, "x", "f32[1, n, 1]");
    const pli_dtype dtypes[] = {PLI_BF16, PLI_F16, PLI_F64, PLI_I32};
    for (int i = 0; i < COUNT_OF(dtypes); i++) {
        pli_value *one = pli_int(g, 1), *cast = pli_cast(input, dtypes[i]),
                  *kernel = pli_full(one, dtypes[i], PLI_VALUES(pli_int(g, 2), one, one)),
                  *bias = pli_full(one, dtypes[i], PLI_VALUES(one));
        pli_output(g, &"abcd"[i], pli_convolution(cast, kernel, bias, NULL));
    }
    rig_compile(r, g);
    assert_ok(RUN(r, x));
    assert_output(r, 0, "bf16[1,2,1] 258 3");
    assert_output(r, 1, "f16[1,2,1] 258 3");
    assert_output(r, 2, "f64[1,2,1] 258 3");
    assert_output(r, 3, "i32[1,2,1] 258 3");
}

/* ---- Pooling ---- */

static void build_pools(pli_graph *g, setting *s) {
    const pli_window_options o = draw_options(s, g);
    pli_value *in = add_input(g, s, "x", "batch", 1), *x = pli_squeeze(in, -1),
              *cotangent = pli_squeeze(add_input(g, s, "y", "batch", 1), -1);
    pli_value *(*const pools[])(pli_value *, int, pli_value *const *,
                                const pli_window_options *) = {
        pli_sum_pool, pli_max_pool, pli_min_pool, pli_argmax_pool, pli_argmin_pool};
    for (int i = 0; i < COUNT_OF(pools); i++) {
        pli_value *y = pools[i](x, s->axes, s->size_values, &o), *gradient;
        pli_output(g, &"abcde"[i], y);
        if (i >= 3) continue;
        assert_ok(pli_vjp(1, &y, &cotangent, 1, &in, &gradient));
        pli_output(g, &"xyz"[i], gradient);
    }
}

/* `sign` is 1 for the maximum, -1 for the minimum, and 0 for the sum. */
static void assert_pooled(rig *r, const setting *s, pli_tensor x, pli_tensor dy, int sign) {
    const int64_t windows = product(s, s->counts), plane = product(s, s->lengths);
    double *y = zeros_for(r, dy), *places = zeros_for(r, dy), *dx = zeros_for(r, x);
    for (int64_t i = 0; i < pli_tensor_count(&dy); i++) {
        const int64_t start = i / windows * plane;
        int64_t best = -1;
        y[i] = sign ? -sign * INFINITY : 0;
        for (int64_t tap = 0; tap < product(s, s->sizes); tap++) {
            const int64_t place = place_of(s, i % windows, tap);
            if (place < 0) continue;
            const double value = number_at(x, start + place);
            if (!sign) {
                y[i] += value;
                dx[start + place] += number_at(dy, i);
            } else if (sign * value > sign * y[i]) {
                y[i] = value;
                best = place;
            }
        }
        places[i] = (double)best;
        if (best >= 0) dx[start + best] += number_at(dy, i);
    }
    const int pool = sign < 0 ? 2 : sign;
    assert_numbers(r, s, 2 * pool, dy, y);
    assert_numbers(r, s, 2 * pool + 1, x, dx);
    if (sign) assert_numbers(r, s, 5 + pool, dy, places);
}

RIG_TEST(pools_and_their_gradients_match_direct_loops) {
    for (int seed = 0; seed < seeds_for(r) * 2 / 3; seed++) {
        setting s = {.seed = seed};
        build_pools(g = rig_graph(r), &s);
        rig_compile(r, g);
        for (int call = 0; call < CALLS; call++) {
            begin_call(&s, call);
            const int64_t rows = call == 2 ? seed % 2 : 2;
            const pli_tensor x = add_noise(r, &s, rows, s.lengths, 1),
                             dy = add_noise(r, &s, rows, s.counts, 1);
            assert_ok(rig_run(r, s.argument_count, s.arguments));
            for (int sign = -1; sign <= 1; sign++) assert_pooled(r, &s, x, dy, sign);
        }
    }
}

RIG_TEST(a_nan_wins_and_the_lowest_value_beats_padding) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *one = pli_int(g, 1),
              *sizes[] = {pli_int(g, 2), pli_size(g, "size", 1, 100)};
    const pli_window_options o = {.size = sizeof o, .padding_before = &one};
    for (int i = 0; i < 2; i++) {
        pli_output(g, &"ab"[i], pli_max_pool(x, 1, &sizes[i], &o));
        pli_output(g, &"yz"[i], pli_argmax_pool(x, 1, &sizes[i], &o));
    }
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(-INFINITY, 1, NAN, NAN, 2), I64(2)));
    for (int i = 0; i < 4; i += 2) {
        assert_output(r, i, "f32[5] -inf 1 nan nan nan");
        assert_output(r, i + 1, "i64[5] 0 1 2 2 3");
    }
}

RIG_TEST(adaptive_windows_cover_any_length) {
    pli_value *x = pli_input(g, "x", "f32[n, 1]"),
              *counts[] = {pli_size(g, "m", 0, 9), pli_int(g, 1)};
    pli_output(g, "means", pli_adaptive_mean_pool(x, 2, counts));
    pli_output(g, "places", pli_adaptive_argmax_pool(x, 2, counts));
    rig_compile(r, g);
    for (int64_t n = 1; n <= 12; n++)
        for (int64_t m = 0; m <= 9; m++) {
            const pli_tensor in = rig_noise(r, (int)(n + m), PLI_F32, SHAPE(n, 1));
            assert_ok(RUN(r, in, I64(m)));
            assert_int_equal(pli_tensor_count(&r->outputs[0]), m);
            for (int64_t i = 0; i < m; i++) {
                const int64_t first = i * n / m, end = ceil_div((i + 1) * n, m);
                int64_t best = first;
                float sum = 0;
                for (int64_t j = first; j < end; j++) {
                    sum += (float)number_at(in, j);
                    if (number_at(in, j) > number_at(in, best)) best = j;
                }
                assert_true(number_at(r->outputs[0], i) == sum / (float)(end - first));
                assert_true(number_at(r->outputs[1], i) == (double)best);
            }
        }
    assert_refused(RUN(r, rig_noise(r, 0, PLI_F32, SHAPE(0, 1)), I64(1)), "adaptive_mean_pool");
}

/* ---- Views, padding and refusals ---- */

RIG_TEST(windows_and_dilated_padding_take_any_length) {
    pli_value *x = pli_input(g, "x", "i32[n]"), *before = pli_size(g, "before", -9, 9);
    pli_output(g, "windows", pli_windows(x, 0, pli_int(g, 2), 2, 3));
    pli_output(g, "padded", pli_pad_dilated(x, 0, before, pli_int(g, 1), 2, pli_int(g, 9)));
    rig_compile(r, g);
    assert_ok(RUN(r, rig_counting(r, PLI_I32, SHAPE(6)), I64(-7)));
    assert_output(r, 0, "i32[2,2] 0 3 2 5");
    assert_output(r, 1, "i32[5] 9 4 9 5 9");
    assert_ok(RUN(r, rig_counting(r, PLI_I32, SHAPE(0)), I64(2)));
    assert_output(r, 0, "i32[0,2]");
    assert_output(r, 1, "i32[3] 9 9 9");
    assert_refused(RUN(r, rig_counting(r, PLI_I32, SHAPE(1)), I64(-3)), "pad_dilated");
}

static pli_status convolved(rig *r, const char *x, const char *kernel, pli_window_options o) {
    pli_graph *g = rig_graph(r);
    o.size = sizeof o;
    assert_null(pli_convolution(pli_input(g, "x", x), pli_input(g, "w", kernel), NULL, &o));
    return pli_graph_status(g);
}

RIG_TEST(bad_shapes_and_settings_are_refused) {
    const char *x = "f32[3, n, 4]";
    assert_refused(convolved(r, "f32[n, 4]", "f32[4, 2]", (pli_window_options){0}), "1 to 3");
    assert_refused(convolved(r, x, "f32[3, 3, 2]", (pli_window_options){0}), "channels", "4 and 3");
    assert_refused(convolved(r, x, "f32[3, 2, 3]", (pli_window_options){.groups = 2}),
                   "3 outputs do not divide into 2 groups");
    assert_refused(convolved(r, x, "f32[3, 4, 2]", (pli_window_options){.batch_groups = 2}),
                   "3 rows do not divide");
    assert_refused(
        convolved(r, x, "f32[3, 2, 6]", (pli_window_options){.groups = 2, .batch_groups = 3}),
        "only one");
    assert_refused(convolved(r, x, "f32[3, 4, 2]", (pli_window_options){.strides = &(int64_t){0}}),
                   "a stride must be from 1");
    assert_null(pli_max_pool(pli_input(g, "x", x), PLI_VALUES(pli_int(g, 0)), NULL));
    assert_refused(pli_graph_status(g), "max_pool", "1 or more");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(convolutions_and_their_gradients_match_direct_loops),
        ON(INTERPRETER, other_dtypes_are_summed_widely_and_rounded_once),
        ON(NATIVE, pools_and_their_gradients_match_direct_loops),
        ON(INTERPRETER, pools_and_their_gradients_match_direct_loops),
        ON_EACH_BACKEND(a_nan_wins_and_the_lowest_value_beats_padding),
        ON(INTERPRETER, adaptive_windows_cover_any_length),
        ON(INTERPRETER, windows_and_dilated_padding_take_any_length),
        ON(INTERPRETER, bad_shapes_and_settings_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
