/* Recurrent layers against direct loops, and the CTC loss against a sum over every path. */
#include "support/running.h"

#include "fronts/backward.h"

#include <math.h>

enum { WIDTH = 3, ROWS = 3, STEPS = 4, TOKENS = 7, MOST = 4 * WIDTH };

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double small(pli_tensor x, int64_t index) { return number_at(x, index) / 8; }

static pli_value *small_input(pli_graph *g, const char *name, const char *type) {
    return pli_div(pli_input(g, name, type), pli_int(g, 8));
}

static void assert_near(pli_tensor x, int64_t index, double expected) {
    if (!(fabs(number_at(x, index) - expected) <= 1e-12) && number_at(x, index) != expected)
        fail_msg("entry %d is %.15g, not %.15g", (int)index, number_at(x, index), expected);
}

/* ---- Recurrent layers, in f64 ---- */

enum { INPUTS, WEIGHT, BIAS, PROJECTION, HIDDEN, MEMORY, OPERANDS };

typedef struct {
    pli_cell cell;
    int gates, out; /* an `out` below WIDTH means a projection */
} layer_kind;

static const layer_kind KINDS[] = {{PLI_CELL_LSTM, 4, WIDTH},
                                   {PLI_CELL_LSTM, 4, WIDTH - 1},
                                   {PLI_CELL_GRU, 3, WIDTH},
                                   {PLI_CELL_TANH, 1, WIDTH},
                                   {PLI_CELL_RELU, 1, WIDTH}};

static void step_directly(const layer_kind *k, const pli_tensor *in, int64_t direction,
                          int64_t token, double *h, double *c) {
    double x[MOST] = {0}, a[MOST] = {0}, next[WIDTH];
    const int64_t all = k->gates * WIDTH;
    for (int i = 0; i < all; i++) {
        x[i] = small(in[INPUTS], (token * 2 + direction) * all + i);
        a[i] = small(in[BIAS], direction * all + i);
        for (int j = 0; j < k->out; j++)
            a[i] += small(in[WEIGHT], (direction * all + i) * k->out + j) * h[j];
    }
    for (int i = 0, j = WIDTH, m = 2 * WIDTH, n = 3 * WIDTH; i < WIDTH; i++, j++, m++, n++) {
        const double first = x[i] + a[i], keep = sigmoid(x[j] + a[j]);
        c[i] = keep * c[i] + sigmoid(first) * tanh(x[m] + a[m]);
        next[i] = k->cell == PLI_CELL_LSTM ? sigmoid(x[n] + a[n]) * tanh(c[i])
                  : k->cell == PLI_CELL_GRU
                      ? (1 - keep) * tanh(x[m] + sigmoid(first) * a[m]) + keep * h[i]
                  : k->cell == PLI_CELL_TANH ? tanh(first)
                                             : fmax(first, 0);
    }
    for (int i = 0; i < k->out; i++) {
        h[i] = k->out == WIDTH ? next[i] : 0;
        for (int j = 0; k->out < WIDTH && j < WIDTH; j++)
            h[i] += small(in[PROJECTION], (direction * k->out + i) * WIDTH + j) * next[j];
    }
}

/* The outputs are the layer's two results, and then each gradient by pli_vjp and from a history. */
static int build_layer(pli_graph *g, const layer_kind *k) {
    pli_value *v[OPERANDS] = {small_input(g, "inputs", "f64[tokens, 2, all]"),
                              small_input(g, "w", "f64[2, all, out]"),
                              small_input(g, "bias", "f64[2, all]"),
                              small_input(g, "p", "f64[2, out, width]"),
                              small_input(g, "h", "f64[2, rows, out]"),
                              small_input(g, "c", "f64[2, rows, width]")};
    pli_value *places = pli_input(g, "places", "i64[steps, rows]");
    const pli_rnn_options o = {sizeof o,  k->cell,
                               v[BIAS],   k->out < WIDTH ? v[PROJECTION] : NULL,
                               v[HIDDEN], k->cell == PLI_CELL_LSTM ? v[MEMORY] : NULL};
    pli_value *y[3], *expected[OPERANDS];
    y[0] = pli_rnn(v[INPUTS], v[WEIGHT], places, &o, &y[1], &y[2]);
    pli_output(g, "outputs", y[0]);
    pli_output(g, "hidden", y[1]);

    pli_value *seeds[] = {pli_cos(y[0]), pli_sin(y[1]), y[2] ? pli_cos(y[2]) : NULL};
    assert_ok(pli_vjp(y[2] ? 3 : 2, y, seeds, OPERANDS, v, expected));
    pli_rnn_history history;
    pli_rnn_gradients got;
    assert_ok(pli_rnn_forward(v[INPUTS], v[WEIGHT], places, &o, &(pli_rnn_results){0}, &history));
    assert_ok(pli_rnn_backward(v[INPUTS], v[WEIGHT], places, &o, &history,
                               &(pli_rnn_results){seeds[0], seeds[1], seeds[2]}, &got));
    pli_value *found[] = {got.inputs, got.weight, got.bias, got.projection, got.hidden, got.memory};
    int outputs = 2;
    for (int i = 0; i < OPERANDS; i++) {
        if (!found[i]) continue;
        pli_output(g, &"abcdef"[i], expected[i]);
        pli_output(g, &"uvwxyz"[i], found[i]);
        outputs += 2;
    }
    return outputs;
}

static void check_layer(rig *r, const layer_kind *k, int outputs, int64_t tokens,
                        pli_tensor places) {
    const int64_t all = k->gates * WIDTH, steps = places.shape[0], rows = places.shape[1];
    const pli_tensor in[] = {rig_noise(r, 1, PLI_F64, SHAPE(tokens, 2, all)),
                             rig_noise(r, 2, PLI_F64, SHAPE(2, all, k->out)),
                             rig_noise(r, 3, PLI_F64, SHAPE(2, all)),
                             rig_noise(r, 4, PLI_F64, SHAPE(2, k->out, WIDTH)),
                             rig_noise(r, 5, PLI_F64, SHAPE(2, rows, k->out)),
                             rig_noise(r, 6, PLI_F64, SHAPE(2, rows, WIDTH)),
                             places};
    assert_ok(rig_run(r, COUNT_OF(in), in));
    double expected[TOKENS * 2 * WIDTH] = {0};
    for (int64_t state = 0; state < 2 * rows; state++) {
        const int64_t direction = state / rows;
        double h[WIDTH], c[WIDTH];
        for (int i = 0; i < k->out; i++) h[i] = small(in[HIDDEN], state * k->out + i);
        for (int i = 0; i < WIDTH; i++) c[i] = small(in[MEMORY], state * WIDTH + i);
        for (int64_t i = 0; i < steps; i++) {
            const int64_t step = direction ? steps - 1 - i : i,
                          token = (int64_t)number_at(places, step * rows + state % rows);
            if (token < 0) continue;
            step_directly(k, in, direction, token, h, c);
            for (int j = 0; j < k->out; j++) expected[(token * 2 + direction) * k->out + j] = h[j];
        }
        for (int i = 0; i < k->out; i++) assert_near(r->outputs[1], state * k->out + i, h[i]);
    }
    for (int64_t i = 0; i < tokens * 2 * k->out; i++) assert_near(r->outputs[0], i, expected[i]);
    for (int output = 2; output < outputs; output += 2)
        for (int64_t i = 0; i < pli_tensor_count(&r->outputs[output]); i++)
            assert_near(r->outputs[output + 1], i, number_at(r->outputs[output], i));
}

RIG_TEST(each_cell_follows_its_places_in_both_directions) {
    /* The first row skips a step, the last is empty, and no step takes token 5. */
    const pli_tensor places = I64S(0, 3, -1, -1, 4, -1, 1, 6, -1, 2, -1, -1), none = I64S(-1, -1);
    for (const layer_kind *k = KINDS; k < KINDS + COUNT_OF(KINDS); k++) {
        const int outputs = build_layer(g = rig_graph(r), k);
        rig_compile(r, g);
        check_layer(r, k, outputs, TOKENS, viewed(places, SHAPE(STEPS, ROWS), NULL));
        check_layer(r, k, outputs, 1, viewed(places, SHAPE(1, 1), NULL));
        check_layer(r, k, outputs, 0, viewed(none, SHAPE(2, 1), NULL));
        check_layer(r, k, outputs, 0, viewed(none, SHAPE(0, ROWS), NULL));
        check_layer(r, k, outputs, 2, viewed(none, SHAPE(1, 2), NULL));
        check_layer(r, k, outputs, 2, viewed(none, SHAPE(0, 2), NULL));
    }
}

RIG_TEST(bad_layers_are_refused) {
    pli_value *places = pli_input(g, "places", "i64[steps, 1]");
    const pli_rnn_options o = {sizeof o, .cell = PLI_CELL_TANH};
    pli_output(g, "y",
               pli_rnn(pli_input(g, "x", "f32[n, 1, 1]"), pli_input(g, "w", "f32[1, 1, 1]"), places,
                       &o, NULL, NULL));
    rig_compile(r, g);
    const pli_tensor one = viewed(F32S(1), SHAPE(1, 1, 1), NULL);
    assert_refused(RUN(r, viewed(I64S(1), SHAPE(1, 1), NULL), one, one), "rnn", "place 1");
    assert_null(pli_rnn(pli_input(g, "x2", "f32[n, 1, 6]"), pli_input(g, "w2", "f32[1, 6, 2]"),
                        places, NULL, NULL, NULL));
    assert_refused(pli_graph_status(g), "axis 1 of the weight is 6, and should be 8");
}

/* ---- CTC ---- */

enum { CLASSES = 3, BLANK = 1, FRAMES = 5, LONGEST = 3 };

/* Adds each path's share of the loss's gradient to `gradient`, and returns the loss. */
static double loss_by_paths(pli_tensor x, int64_t row, int64_t frames, const int64_t *target,
                            int64_t length, double *gradient) {
    double total = 0, shares[FRAMES * CLASSES] = {0};
    for (int path = 0; path < (int)pow(CLASSES, (double)frames); path++) {
        int64_t emitted = 0, classes[FRAMES];
        double chance = 1;
        for (int t = 0, rest = path; t < frames; t++, rest /= CLASSES) {
            classes[t] = rest % CLASSES;
            chance *= exp(small(x, (t * ROWS + row) * CLASSES + classes[t]));
            if (classes[t] == BLANK || (t && classes[t] == classes[t - 1])) continue;
            if (emitted >= length || target[emitted++] != classes[t]) chance = 0;
        }
        if (emitted != length) continue;
        total += chance;
        for (int t = 0; t < frames; t++) shares[t * CLASSES + classes[t]] += chance;
    }
    for (int i = 0; total > 0 && i < FRAMES * CLASSES; i++)
        gradient[(i / CLASSES * ROWS + row) * CLASSES + i % CLASSES] = -shares[i] / total;
    return -log(total);
}

static void compile_ctc(rig *r, const char *type) {
    pli_graph *g = rig_graph(r);
    pli_value *x = small_input(g, "x", "f64[steps, rows, 3]"),
              *lengths = pli_input(g, "lengths", "i64[rows]"),
              *targets = pli_input(g, "targets", type), *one = pli_int(g, 1), *gradient,
              *losses = pli_ctc_loss(x, lengths, targets, pli_input(g, "labels", "i64[rows]"),
                                     pli_int(g, BLANK));
    assert_ok(pli_vjp(1, &losses, &one, 1, &x, &gradient));
    pli_output(g, "losses", losses);
    pli_output(g, "gradient", gradient);
    rig_compile(r, g);
}

static void check_ctc(rig *r, int seed, bool is_padded) {
    const pli_tensor x = rig_noise(r, seed, PLI_F64, SHAPE(FRAMES, ROWS, CLASSES)),
                     draws = rig_noise(r, seed + 1000, PLI_I64, SHAPE(ROWS, LONGEST + 2));
    int64_t lengths[ROWS], target_lengths[ROWS], targets[ROWS * LONGEST], used = 0;
    double losses[ROWS], gradient[FRAMES * ROWS * CLASSES] = {0};
    for (int64_t row = 0; row < ROWS; row++) {
        const int64_t *own = (const int64_t *)draws.data + row * (LONGEST + 2);
        lengths[row] = (own[LONGEST] + 8) % (FRAMES + 1);
        target_lengths[row] = own[LONGEST + 1] & LONGEST;
        for (int i = 0; i < LONGEST; i++)
            targets[used + i] = i < target_lengths[row] ? own[i] & 2 : -100;
        losses[row] =
            loss_by_paths(x, row, lengths[row], targets + used, target_lengths[row], gradient);
        used += is_padded ? LONGEST : target_lengths[row];
    }
    const int64_t rows = ROWS, padded[] = {ROWS, LONGEST};
    assert_ok(RUN(r, x, {lengths, PLI_I64, 1, &rows, NULL},
                  {targets, PLI_I64, 1 + is_padded, is_padded ? padded : &used, NULL},
                  {target_lengths, PLI_I64, 1, &rows, NULL}));
    for (int i = 0; i < ROWS; i++) assert_near(r->outputs[0], i, losses[i]);
    for (int i = 0; i < COUNT_OF(gradient); i++) assert_near(r->outputs[1], i, gradient[i]);
}

RIG_TEST(the_ctc_loss_and_its_gradient_sum_over_all_paths) {
    for (int is_padded = 0; is_padded < 2; is_padded++) {
        compile_ctc(r, is_padded ? "i64[rows, longest]" : "i64[total]");
        for (int seed = 0; seed < 40; seed++) check_ctc(r, seed, is_padded);
    }
}

RIG_TEST(ctc_takes_no_steps_and_no_rows_and_refuses_bad_lengths) {
    compile_ctc(r, "i64[total]");
    const pli_tensor x = rig_noise(r, 0, PLI_F64, SHAPE(2, 1, 3)),
                     none = viewed(I64S(0), SHAPE(0), NULL);
    assert_ok(RUN(r, viewed(x, SHAPE(0, 1, 3), NULL), I64S(0), I64S(2), I64S(1)));
    assert_output(r, 0, "f64[1] inf");
    assert_ok(RUN(r, viewed(x, SHAPE(2, 0, 3), NULL), none, none, none));
    assert_output(r, 0, "f64[0]");
    assert_refused(RUN(r, x, I64S(3), I64S(2), I64S(1)), "ctc_loss", "length 3");
    assert_refused(RUN(r, x, I64S(2), I64S(3), I64S(1)), "label 3");
    assert_refused(RUN(r, x, I64S(2), I64S(2), I64S(2)), "target length 2");
    assert_refused(RUN(r, x, I64S(2), I64S(2, 2), I64S(1)), "total length 1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(INTERPRETER, each_cell_follows_its_places_in_both_directions),
        ON(INTERPRETER, bad_layers_are_refused),
        ON(INTERPRETER, the_ctc_loss_and_its_gradient_sum_over_all_paths),
        ON(INTERPRETER, ctc_takes_no_steps_and_no_rows_and_refuses_bad_lengths),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
