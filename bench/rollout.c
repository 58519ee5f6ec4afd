/* The rollout workload: a decoder whose output vector is its next input, as one call. */
#include "bench.h"

#include "base/clock.h"
#include "base/memory.h"
#include "pliant_nn.h"

#include <math.h>

enum { WIDTH = 128, LAYERS = 2, HEADS = 4, MLP = 512, CLASSES = 16, STEPS = 32, EARLY = 4 };
enum { CALLS = 200 };

typedef struct {
    pli_graph *graph;
    pli_store *store;
} builder;

static pli_value *linear(const builder *b, pli_value *x, int64_t outputs) {
    return noisy_linear(b->graph, b->store, x, outputs);
}

static pli_value *heads(const builder *b, pli_value *x) {
    return pli_unflatten(linear(b, x, WIDTH), -1,
                         PLI_VALUES(pli_int(b->graph, HEADS), pli_int(b->graph, -1)));
}

static pli_value *norm(pli_value *x) { return pli_layer_norm(x, NULL, NULL, 1e-6); }

static pli_value *decode(const builder *b, pli_kv *kv, pli_value *x) {
    pli_kv_advance(kv, x, 1, NULL);
    for (int layer = 0; layer < LAYERS; layer++) {
        pli_value *h = norm(x), *q = heads(b, h), *k = heads(b, h);
        h = pli_kv_attention(kv, (char[]){(char)('0' + layer), 0}, q, k, heads(b, h), NULL);
        x = pli_add(x, linear(b, pli_flatten(h, -2, -1), WIDTH));
        h = pli_gelu_tanh(linear(b, norm(x), MLP));
        x = pli_add(x, linear(b, h, WIDTH));
    }
    return norm(x);
}

/* Every step samples a token, but a row always takes `last` steps, so that timings compare. */
static pli_program *compile_rollout(pli_store *store) {
    builder b = {pli_graph_new(), store};
    pli_graph *g = b.graph;
    pli_value *query = pli_input(g, "query", "f32[rows,1,128]"),
              *limit = pli_size(g, "limit", 0, INT32_MAX);
    pli_value *last = pli_size(g, "last", 0, INT32_MAX), *zero = pli_int(g, 0);
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALL_SCOPED,
                            &(pli_kv_options){sizeof(pli_kv_options), .capacity = limit});
    pli_variable *x = pli_variable_new(query),
                 *stopped =
                     pli_variable_new(pli_full(zero, PLI_BOOL, PLI_VALUES(pli_dim(query, 0))));
    pli_value *step = pli_loop_begin(limit, stopped), *h = decode(&b, kv, pli_read(x));
    pli_value *token = pli_sample(linear(&b, pli_squeeze(h, 1), CLASSES), step, NULL);
    pli_value *stops = pli_and(pli_eq(token, zero), pli_ge(step, last));
    pli_write(x, h);
    pli_write(stopped, pli_or(stops, pli_eq(pli_add(step, pli_int(g, 1)), last)));
    pli_variable *vectors = pli_collect(h), *tokens = pli_collect(token);
    pli_output(g, "steps", pli_loop_end(g));
    pli_output(g, "vectors", pli_read(vectors));
    pli_output(g, "tokens", pli_read(tokens));
    return compile_and_free(g);
}

static double seconds_per_call(pli_runner *runner, const pli_program *program, int64_t steps,
                               int calls) {
    float query[WIDTH];
    for (int i = 0; i < WIDTH; i++) query[i] = sinf((float)i);
    pli_tensor inputs[] = {{query, PLI_F32, 3, (int64_t[]){1, 1, WIDTH}, NULL},
                           {.data = &(int64_t){STEPS}, PLI_I64},
                           {.data = &steps, PLI_I64}};
    double start = clock_seconds();
    for (int i = 0; i < calls; i++)
        must(call(runner, program, COUNT_OF(inputs), inputs, 3) == steps ||
             !pli_fail(PLI_ERROR_ARGUMENT, "a rollout ended at the wrong step"));
    return (clock_seconds() - start) / calls;
}

void bench_rollout(const bench_options *options) {
    pli_store *store = pli_store_new();
    pli_runner *runner = runner_with(options, store);
    double start = clock_seconds();
    pli_program *program = compile_rollout(store);
    seconds_per_call(runner, program, STEPS, 1);
    report_section("rollout");
    report_cost("first call, with compiling", clock_seconds() - start, "s", 0);

    double flops = 2.0 * LAYERS * WIDTH * (4 * WIDTH + 2 * MLP + STEPS);
    series rates = {0}, step = {0}, early = {0};
    for (int round = 0; round < options->rounds; round++) {
        double seconds = seconds_per_call(runner, program, STEPS, CALLS);
        series_add(&early, seconds_per_call(runner, program, EARLY, CALLS) / seconds, 0);
        series_add(&step, 1e6 * seconds / STEPS, 0);
        series_add(&rates, STEPS / seconds, pli_measure_flops(options->machine) / flops);
    }
    report_rate("32 steps", &rates, "steps/s", "FMA rate", 0);
    report_costs("step", &step, "us", 0);
    report_costs("stopping at step 4, over 32", &early, "times", 0.25);
    pli_program_free(program);
    pli_runner_free(runner);
    pli_store_free(store);
}
