/* Arguments for any graph, running it, and comparing what comes out. */
#ifndef PLIANT_TESTS_GRADIENTS_HARNESS_H
#define PLIANT_TESTS_GRADIENTS_HARNESS_H

#include "base/memory.h"
#include "base/scalar.h"
#include "graph/graph.h"
#include "kernels/isa.h"
#include "support/testing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SIZES(...) ((const int64_t[]){__VA_ARGS__})

typedef struct {
    int count;
    pli_tensor *items;
    int64_t (*shapes)[PLI_MAX_RANK]; /* the arguments' shapes; results own theirs */
} tensors;

static inline double get(const pli_tensor *x, int64_t index) {
    return scalar_cast(scalar_load(x->data, x->dtype, index), x->dtype, PLI_F64).real;
}

static inline void set(const pli_tensor *x, int64_t index, double value) {
    scalar_store(x->data, x->dtype, index, scalar_cast((scalar){.real = value}, PLI_F64, x->dtype));
}

/* An arbitrary number of either sign, from 0.25 to 1.25 in magnitude, that is exact in f32. */
static inline double arbitrary(int64_t seed, int64_t index) {
    int64_t bits = random_bits(seed, index);
    return (0.25 + ldexp((double)(bits & 0xfffff), -20)) * (bits & 0x100000 ? 1 : -1);
}

/* `sizes` has a value for each symbol, in order. Reals are arbitrary, and the rest is zero. */
static inline tensors arguments_for(const pli_graph *g, const int64_t *sizes) {
    tensors list = {g->inputs.count, calloc((size_t)g->inputs.count, sizeof(pli_tensor)),
                    calloc((size_t)g->inputs.count, sizeof *list.shapes)};
    for (int i = 0; i < list.count; i++) {
        const graph_port *port = g->inputs.items[i];
        pli_tensor *x = &list.items[i];
        *x = (pli_tensor){NULL, port->value->dtype, port->value->rank, list.shapes[i], NULL};
        bool overflow = false;
        for (int axis = 0; axis < x->rank; axis++)
            list.shapes[i][axis] = sym_evaluate(port->value->shape[axis], sizes, NULL, &overflow);
        int64_t count = pli_tensor_count(x);
        x->data = calloc((size_t)int_max(count, 1), pli_dtype_size(x->dtype));
        if (port->symbol) set(x, 0, (double)sizes[port->symbol->index]);
        for (int64_t j = 0; dtype_is_real(x->dtype) && j < count; j++) set(x, j, arbitrary(i, j));
    }
    return list;
}

static inline void tensors_free(tensors list) {
    for (int i = 0; i < list.count; i++)
        if (list.shapes)
            free(list.items[i].data);
        else
            pli_tensor_free(&list.items[i]);
    free(list.items);
    free(list.shapes);
}

static inline pli_value *typed_input(pli_graph *g, pli_dtype dtype, const char *shape) {
    char name[32], type[64];
    snprintf(name, sizeof name, "x%d", g->inputs.count);
    snprintf(type, sizeof type, "%s%s", pli_dtype_name(dtype), shape);
    return pli_input(g, name, type);
}

static inline void output_all(int count, pli_value *const *values) {
    for (int i = 0; i < count; i++) {
        assert_made(values[i]);
        char name[32];
        snprintf(name, sizeof name, "y%d", values[i]->graph->outputs.count);
        pli_output(values[i]->graph, name, values[i]);
    }
}

static inline void output_gradients(pli_value *loss, int count, pli_value *const *values) {
    pli_value **gradients = calloc((size_t)count, sizeof(pli_value *));
    assert_ok(pli_gradients(loss, count, values, gradients));
    output_all(count, gradients);
    free(gradients);
}

static inline pli_value *total(pli_value *x) { return pli_sum(x, PLI_ALL_AXES); }

static inline pli_program *compile_for(const pli_graph *g, pli_backend backend) {
    pli_program *program =
        pli_compile(g, &(pli_compile_options){.size = sizeof(pli_compile_options), backend});
    assert_made(program);
    return program;
}

static inline pli_runner *runner_with(int threads) {
    pli_runner *runner = pli_runner_new(&(pli_runner_options){sizeof(pli_runner_options), threads});
    assert_made(runner);
    return runner;
}

static inline pli_program_info info_of(const pli_program *program) {
    pli_program_info info = {.size = sizeof info};
    assert_ok(pli_program_get_info(program, &info));
    return info;
}

static inline tensors run(pli_runner *runner, const pli_program *program, tensors arguments) {
    int count = info_of(program).outputs;
    tensors results = {count, calloc((size_t)count, sizeof(pli_tensor)), NULL};
    assert_ok(pli_run(runner, program, arguments.count, arguments.items, count, results.items));
    return results;
}

static inline tensors run_once(const pli_graph *g, pli_backend backend, tensors arguments) {
    pli_program *program = compile_for(g, backend);
    pli_runner *runner = runner_with(1);
    tensors results = run(runner, program, arguments);
    pli_runner_free(runner);
    pli_program_free(program);
    return results;
}

/* The tolerance is relative to the largest expected value, or to 1. A NaN is never close. */
static inline void assert_close(const pli_tensor *x, const double *expected, double tolerance,
                                const char *what) {
    double scale = 1;
    int64_t count = pli_tensor_count(x);
    for (int64_t i = 0; i < count; i++) scale = fmax(scale, fabs(expected[i]));
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(expected[i]) || !(fabs(get(x, i) - expected[i]) <= tolerance * scale))
            fail_msg("%s: element %ld of %ld is %.9g, not %.9g", what, (long)i, (long)count,
                     get(x, i), expected[i]);
}

static inline void assert_all_close(tensors actual, tensors expected, double tolerance) {
    assert_int_equal(actual.count, expected.count);
    for (int i = 0; i < actual.count; i++) {
        int64_t count = pli_tensor_count(&expected.items[i]);
        assert_int_equal(pli_tensor_count(&actual.items[i]), count);
        double *values = calloc((size_t)count + 1, sizeof(double));
        for (int64_t j = 0; j < count; j++) values[j] = get(&expected.items[i], j);
        char what[32];
        snprintf(what, sizeof what, "result %d", i);
        assert_close(&actual.items[i], values, tolerance, what);
        free(values);
    }
}

static inline void assert_same_bits(tensors actual, tensors expected) {
    assert_all_close(actual, expected, 0);
    for (int i = 0; i < actual.count; i++) {
        const pli_tensor *x = &actual.items[i];
        assert_int_equal(x->dtype, expected.items[i].dtype);
        assert_memory_equal(x->data, expected.items[i].data,
                            (size_t)pli_tensor_count(x) * pli_dtype_size(x->dtype));
    }
}

/* The second call is replayed as a graph, and changes no bit. */
static inline void assert_gpu_gives(const pli_graph *g, tensors arguments, tensors expected,
                                    double tolerance) {
    pli_program *program = compile_for(g, PLI_BACKEND_NATIVE);
    pli_runner *runner = runner_with(1);
    tensors first = run(runner, program, arguments), second = run(runner, program, arguments);
    assert_all_close(first, expected, tolerance);
    assert_same_bits(second, first);
    tensors_free(first);
    tensors_free(second);
    pli_runner_free(runner);
    pli_program_free(program);
}

/* Under each instruction set of this CPU, results are as expected, and threads change no bit. */
static inline void assert_kernels_give(const pli_graph *g, tensors arguments, tensors expected,
                                       double tolerance) {
    if (testing_on_gpu()) {
        assert_gpu_gives(g, arguments, expected, tolerance);
        return;
    }
    for (const isa *const *set = all_isas; *set; set++) {
        if ((*set)->supported && !(*set)->supported()) continue;
        setenv("PLIANT_ISA", (*set)->name, 1);
        pli_program *program = compile_for(g, PLI_BACKEND_INTERPRETER);
        tensors results[3];
        for (int t = 0; t < COUNT_OF(results); t++) {
            pli_runner *runner = runner_with(t + 1);
            results[t] = run(runner, program, arguments);
            pli_runner_free(runner);
        }
        assert_all_close(results[0], expected, tolerance);
        for (int t = 1; t < COUNT_OF(results); t++) assert_same_bits(results[t], results[0]);
        for (int t = 0; t < COUNT_OF(results); t++) tensors_free(results[t]);
        pli_program_free(program);
    }
    unsetenv("PLIANT_ISA");
}

/* Zeros in f64, with the shapes of these tensors: a place for expected results. */
static inline tensors zeros_shaped_like(int count, const pli_tensor *models) {
    tensors list = {count, calloc((size_t)count, sizeof(pli_tensor)),
                    calloc((size_t)count, sizeof *list.shapes)};
    for (int i = 0; i < count; i++) {
        for (int axis = 0; axis < models[i].rank; axis++)
            list.shapes[i][axis] = models[i].shape[axis];
        list.items[i] =
            (pli_tensor){calloc((size_t)pli_tensor_count(&models[i]) + 1, sizeof(double)), PLI_F64,
                         models[i].rank, list.shapes[i], NULL};
    }
    return list;
}

#endif
