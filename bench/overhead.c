/* What generality costs: a call, symbolic sizes, and compiling a larger graph. */
#include "bench.h"

#include "base/clock.h"
#include "base/memory.h"
#include "pliant_nn.h"

#include <math.h>
#include <stdio.h>

enum { WIDTH = 256, HEADS = 4, MLP = 512, MAX_TOKENS = 200, LAYERS = 4, FACTOR = 10 };
enum { TRIVIAL_CALLS = 500000, TURNS = 100 };

static double seconds_per_call(pli_runner *runner, const pli_program *program, pli_tensor input,
                               int calls) {
    double start = clock_seconds();
    for (int i = 0; i < calls; i++) call(runner, program, 1, &input, 1);
    return (clock_seconds() - start) / calls;
}

static void measure_trivial_call(const bench_options *options, pli_runner *runner) {
    pli_graph *g = pli_graph_new();
    pli_output(g, "y", pli_add(pli_input(g, "x", "f32[n]"), pli_float(g, 1)));
    pli_program *program = compile_and_free(g);
    pli_tensor x = {(float[]){1, 2, 3, 4}, PLI_F32, 1, (int64_t[]){4}, NULL};
    series costs = {0};
    for (int round = 0; round < options->rounds; round++)
        series_add(&costs, 1e6 * seconds_per_call(runner, program, x, TRIVIAL_CALLS), 0);
    report_costs("warm call of a trivial program", &costs, "us", 1);
    pli_program_free(program);
}

/* A transformer, and its number of tokens. No two layers have the same MLP width, so a deeper one
 * has more distinct kernels to compile. */
static pli_graph *transformer(pli_store *store, int layers, pli_value **tokens) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[1,n,256]");
    *tokens = pli_dim(x, 1);
    for (int layer = 0; layer < layers; layer++) {
        pli_value *h = pli_rms_norm(x, NULL, 1e-6), *qkv[3];
        for (int i = 0; i < COUNT_OF(qkv); i++)
            qkv[i] = pli_unflatten(noisy_linear(g, store, h, WIDTH), -1,
                                   PLI_VALUES(pli_int(g, HEADS), pli_int(g, -1)));
        h = pli_attention(qkv[0], qkv[1], qkv[2],
                          &(pli_attention_options){sizeof(pli_attention_options), .causal = true});
        x = pli_add(x, noisy_linear(g, store, pli_flatten(h, -2, -1), WIDTH));
        h = pli_silu(noisy_linear(g, store, pli_rms_norm(x, NULL, 1e-6), MLP + 16 * layer));
        x = pli_add(x, noisy_linear(g, store, h, WIDTH));
    }
    pli_output(g, "y", x);
    return g;
}

/* The two programs alternate in many short turns, since their difference is below the noise. */
static void measure_symbolic(const bench_options *options, pli_runner *runner, pli_store *store) {
    static const int64_t lengths[] = {1, 13, MAX_TOKENS};
    static float values[MAX_TOKENS * WIDTH];
    for (int i = 0; i < COUNT_OF(values); i++) values[i] = sinf((float)i);
    pli_value *tokens;
    pli_graph *g = transformer(store, LAYERS, &tokens);
    pli_program *programs[2] = {pli_compile(g, NULL)};
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        programs[1] = compile_and_free(pli_graph_specialize(g, 1, &tokens, &lengths[i]));
        pli_tensor x = {values, PLI_F32, 3, (int64_t[]){1, lengths[i], WIDTH}, NULL};
        series ratios = {0};
        for (int which = 0; which < 2; which++) seconds_per_call(runner, programs[which], x, 1);
        for (int round = 0; round < options->rounds; round++) {
            double seconds[2] = {0};
            for (int turn = 0; turn < TURNS; turn++)
                seconds[turn % 2] +=
                    seconds_per_call(runner, programs[turn % 2], x, 1 + 16 / (int)lengths[i]);
            series_add(&ratios, seconds[0] / seconds[1], 0);
        }
        char name[64];
        snprintf(name, sizeof name, "symbolic over specialised, n = %d", (int)lengths[i]);
        report_costs(name, &ratios, "times", 1.03);
        pli_program_free(programs[1]);
    }
    pli_program_free(programs[0]);
    pli_graph_free(g);
}

static double seconds_to_compile(int layers) {
    pli_store *store = pli_store_new();
    pli_value *tokens;
    pli_graph *g = transformer(store, layers, &tokens);
    double start = clock_seconds();
    pli_program_free(compile_and_free(g));
    double seconds = clock_seconds() - start;
    pli_store_free(store);
    return seconds;
}

void bench_overhead(const bench_options *options) {
    pli_store *store = pli_store_new();
    pli_runner *runner = runner_with(options, store);
    report_section("overhead");
    measure_trivial_call(options, runner);
    measure_symbolic(options, runner, store);
    report_cost("compiling ten times the layers",
                seconds_to_compile(FACTOR * LAYERS) / seconds_to_compile(LAYERS), "times", FACTOR);
    pli_runner_free(runner);
    pli_store_free(store);
}
