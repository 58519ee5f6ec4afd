/* What the workloads that build their own graphs share. */
#include "bench.h"

#include "base/memory.h"
#include "base/scalar.h"

#include <math.h>
#include <stdio.h>

pli_runner *runner_with(const bench_options *options, pli_store *store) {
    pli_runner *runner = pli_runner_new(
        &(pli_runner_options){.size = sizeof(pli_runner_options), .threads = options->threads});
    must(runner && (!store || !pli_runner_attach(runner, store)));
    return runner;
}

void store_noise(pli_store *store, const char *name, pli_dtype dtype, int64_t rows,
                 int64_t columns) {
    enum { PERIOD = 1000003 };
    int64_t count = rows * columns, key = pli_store_count(store);
    float *values = mem_alloc((size_t)count * sizeof *values);
    must(values);
    for (int64_t i = 0; i < count; i++)
        values[i] = i >= PERIOD
                        ? values[i - PERIOD]
                        : (float)(random_bits(key, i) % 1000) / 1000 / sqrtf((float)columns);
    must(!pli_store_set(
        store, name, &(pli_tensor){values, PLI_F32, 2, (int64_t[]){rows, columns}, NULL}, dtype));
    mem_free(values);
}

pli_value *noisy_linear(pli_graph *g, pli_store *store, pli_value *x, int64_t outputs) {
    int64_t inputs = 0;
    must(pli_constant_size(pli_dim(x, -1), &inputs));
    char name[32], type[32];
    snprintf(name, sizeof name, "weight%d", pli_store_count(store));
    snprintf(type, sizeof type, "f32[%d,%d]", (int)outputs, (int)inputs);
    store_noise(store, name, PLI_F32, outputs, inputs);
    return pli_linear(x, pli_state(g, name, type), NULL);
}

pli_program *compile_and_free(pli_graph *g) {
    pli_program *program = pli_compile(g, NULL);
    must(program);
    pli_graph_free(g);
    return program;
}

int64_t call(pli_runner *runner, const pli_program *program, int count, const pli_tensor *inputs,
             int output_count) {
    pli_tensor outputs[4];
    must(output_count <= COUNT_OF(outputs) &&
         !pli_run(runner, program, count, inputs, output_count, outputs));
    int64_t first = outputs->dtype == PLI_I64 && !outputs->rank ? *(int64_t *)outputs->data : 0;
    for (int i = 0; i < output_count; i++) pli_tensor_free(&outputs[i]);
    return first;
}
