/* The rollout workload: a decoder whose output vector is its next input, as one call. */
#include "bench.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "pliant_nn.h"

#include <math.h>
#include <stdio.h>

enum { WIDTH = 128, LAYERS = 2, HEADS = 4, MLP = 512, CLASSES = 16, STEPS = 32, EARLY = 4 };
enum { CALLS = 200 };

typedef struct {
    pli_graph *graph;
    pli_store *store;
} builder;

static pli_value *linear(const builder *b, pli_value *x, int layer, const char *role, int64_t out) {
    static float values[MLP * WIDTH];
    int64_t in = 0;
    must(pli_constant_size(pli_dim(x, -1), &in));
    for (int i = 0; i < out * in; i++)
        values[i] = (float)((double)(random_bits(pli_store_count(b->store), i) % 1000) / 1000 /
                            sqrt((double)in));
    char name[32], type[32];
    snprintf(name, sizeof name, "%d.%s", layer, role);
    snprintf(type, sizeof type, "f32[%d,%d]", (int)out, (int)in);
    must(!pli_store_set(b->store, name,
                        &(pli_tensor){values, PLI_F32, 2, (int64_t[]){out, in}, NULL}, PLI_F32));
    return pli_linear(x, pli_state(b->graph, name, type), NULL);
}

static pli_value *heads(const builder *b, pli_value *x, int layer, const char *role) {
    return pli_unflatten(linear(b, x, layer, role, WIDTH), -1,
                         PLI_VALUES(pli_int(b->graph, HEADS), pli_int(b->graph, -1)));
}

static pli_value *norm(pli_value *x) { return pli_layer_norm(x, NULL, NULL, 1e-6); }

static pli_value *decode(const builder *b, pli_kv *kv, pli_value *x) {
    pli_kv_advance(kv, x, 1, NULL);
    for (int layer = 0; layer < LAYERS; layer++) {
        pli_value *h = norm(x), *q = heads(b, h, layer, "q"), *k = heads(b, h, layer, "k");
        h = pli_kv_attention(kv, (char[]){(char)('0' + layer), 0}, q, k, heads(b, h, layer, "v"),
                             NULL);
        x = pli_add(x, linear(b, pli_flatten(h, -2, -1), layer, "out", WIDTH));
        h = pli_gelu_tanh(linear(b, norm(x), layer, "up", MLP));
        x = pli_add(x, linear(b, h, layer, "down", WIDTH));
    }
    return norm(x);
}

/* Every step samples, but a row takes exactly `last` of them, so that timings can be compared. */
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
    pli_value *token =
        pli_sample(linear(&b, pli_squeeze(h, 1), LAYERS, "stop", CLASSES), step, NULL);
    pli_value *stops = pli_and(pli_eq(token, zero), pli_ge(step, last));
    pli_write(x, h);
    pli_write(stopped, pli_or(stops, pli_eq(pli_add(step, pli_int(g, 1)), last)));
    pli_variable *vectors = pli_collect(h), *tokens = pli_collect(token);
    pli_output(g, "steps", pli_loop_end(g));
    pli_output(g, "vectors", pli_read(vectors));
    pli_output(g, "tokens", pli_read(tokens));
    pli_program *program = pli_compile(g, NULL);
    must(program);
    pli_graph_free(g);
    return program;
}

static double seconds_per_call(pli_runner *runner, const pli_program *program, int64_t steps,
                               int calls) {
    float query[WIDTH];
    for (int i = 0; i < WIDTH; i++) query[i] = sinf((float)i);
    pli_tensor inputs[] = {{query, PLI_F32, 3, (int64_t[]){1, 1, WIDTH}, NULL},
                           {.data = &(int64_t){STEPS}, PLI_I64},
                           {.data = &steps, PLI_I64}},
               outputs[3];
    double start = clock_seconds();
    for (int call = 0; call < calls; call++) {
        must(!pli_run(runner, program, COUNT_OF(inputs), inputs, COUNT_OF(outputs), outputs));
        must(*(int64_t *)outputs[0].data == steps ||
             !pli_fail(PLI_ERROR_ARGUMENT, "a rollout ended at the wrong step"));
        for (int i = 0; i < COUNT_OF(outputs); i++) pli_tensor_free(&outputs[i]);
    }
    return (clock_seconds() - start) / calls;
}

void bench_rollout(const bench_options *options, pli_ceilings *machine) {
    pli_store *store = pli_store_new();
    pli_runner *runner =
        pli_runner_new(&(pli_runner_options){sizeof(pli_runner_options), options->threads});
    must(!pli_runner_attach(runner, store));
    double start = clock_seconds();
    pli_program *program = compile_rollout(store);
    seconds_per_call(runner, program, STEPS, 1);
    printf("rollout, f32: first call in %.2f s\n", clock_seconds() - start);

    double flops = 2.0 * LAYERS * WIDTH * (4 * WIDTH + 2 * MLP + STEPS), early[MAX_ROUNDS];
    series full = {0};
    for (int round = 0; round < options->rounds; round++) {
        double seconds = seconds_per_call(runner, program, STEPS, CALLS);
        early[round] = seconds_per_call(runner, program, EARLY, CALLS) / seconds;
        series_add(&full, STEPS / seconds, pli_measure_flops(machine) / flops);
    }
    series_print(&full, "32 steps", "FMA rate");
    printf("  %.1f us a step; stopping at step %d costs %.2f of a full rollout\n",
           1e6 / median(full.rates, full.count), EARLY, median(early, options->rounds));
    pli_program_free(program);
    pli_runner_free(runner);
    pli_store_free(store);
}
