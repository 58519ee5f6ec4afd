/* Runs a test file under every instruction set, and each program at several thread counts. */
#ifndef PLIANT_TESTS_KERNELS_HARNESS_H
#define PLIANT_TESTS_KERNELS_HARNESS_H

#include "arrays.h"
#include "kernels/isa.h"

#include <stdio.h>

#define ARRAYS(...) PLI_LIST_OF(array, __VA_ARGS__)

enum { MOST_THREADS = 3, MOST_INPUTS = 12, MOST_PROGRAMS = 128 };

typedef struct {
    pli_backend backend;
    char *graph_text;
    pli_program *program;
} known_program;

static struct {
    pli_store *store;
    pli_runner *runners[MOST_THREADS];
    known_program programs[MOST_PROGRAMS];
    int program_count;
    bool is_later_isa; /* the tests have run under another set already */
} harness;

/* Declares an input or a state whose type is a dtype and a shape such as "[m, k]". */
static inline pli_value *declare(pli_value *(*kind)(pli_graph *, const char *, const char *),
                                 pli_graph *g, const char *name, pli_dtype dtype,
                                 const char *shape) {
    char type[128];
    snprintf(type, sizeof type, "%s%s", pli_dtype_name(dtype), shape);
    return kind(g, name, type);
}

static inline pli_program *program_for(pli_backend backend, const pli_graph *g) {
    char *text = pli_graph_print(g);
    assert_made(text);
    for (int i = 0; i < harness.program_count; i++) {
        const known_program *known = &harness.programs[i];
        if (known->backend != backend || strcmp(known->graph_text, text) != 0) continue;
        pli_text_free(text);
        return known->program;
    }
    pli_compile_options options = {.size = sizeof options, .backend = backend};
    pli_program *program = pli_compile(g, &options);
    assert_made(program);
    assert_true(harness.program_count < MOST_PROGRAMS);
    harness.programs[harness.program_count++] = (known_program){backend, text, program};
    return program;
}

/* Frees the graph. Compiling is most of a test's time, so equal graphs share one program, which
 * lasts until the instruction set changes. */
static inline pli_program *compile_for(pli_backend backend, pli_graph *g, pli_value *result) {
    pli_output(g, "result", result);
    pli_program *program = program_for(backend, g);
    pli_graph_free(g);
    return program;
}

static inline pli_program *compile(pli_graph *g, pli_value *result) {
    return compile_for(PLI_BACKEND_NATIVE, g, result);
}

/* The interpreter runs the same kernels, and needs no C compiler. So a graph that is little but a
 * kernel has its generated code built and tested under the first instruction set only. */
static inline pli_backend kernel_backend(void) {
    return harness.is_later_isa ? PLI_BACKEND_INTERPRETER : PLI_BACKEND_NATIVE;
}

static inline pli_program *compile_kernel(pli_graph *g, pli_value *result) {
    return compile_for(kernel_backend(), g, result);
}

static inline pli_status try_run(int threads, const pli_program *program, array *result, int count,
                                 const array *inputs) {
    pli_tensor tensors[MOST_INPUTS], output;
    for (int i = 0; i < count; i++) tensors[i] = array_tensor(&inputs[i]);
    pli_status status = pli_run(harness.runners[threads - 1], program, count, tensors, 1, &output);
    if (status != PLI_OK) return status;
    *result = array_zeros(output.dtype, output.rank, output.shape);
    if (result->count)
        memcpy(result->data, output.data, (size_t)result->count * pli_dtype_size(output.dtype));
    pli_tensor_free(&output);
    return PLI_OK;
}

/* Returns the program's result, which must have the same bits at each thread count and need no
 * compile. */
static inline array run(const pli_program *program, int count, const array *inputs) {
    int64_t compiles = pli_compile_count();
    array results[MOST_THREADS] = {{0}};
    for (int threads = 1; threads <= MOST_THREADS; threads++) {
        assert_ok(try_run(threads, program, &results[threads - 1], count, inputs));
        if (!same_bits(results[threads - 1], results[0]))
            fail_msg("%d threads give other bits than one", threads);
    }
    assert_int_equal(pli_compile_count(), compiles);
    return results[0];
}

static inline int harness_start(void **cmocka_state __attribute__((unused))) {
    harness.store = pli_store_new();
    for (int i = 0; i < MOST_THREADS; i++) {
        pli_runner_options options = {.size = sizeof options, .threads = i + 1};
        harness.runners[i] = pli_runner_new(&options);
        assert_made(harness.runners[i]);
        assert_ok(pli_runner_attach(harness.runners[i], harness.store));
    }
    return 0;
}

static inline int harness_stop(void **cmocka_state __attribute__((unused))) {
    for (int i = 0; i < MOST_THREADS; i++) pli_runner_free(harness.runners[i]);
    while (harness.program_count) {
        known_program *known = &harness.programs[--harness.program_count];
        pli_program_free(known->program);
        pli_text_free(known->graph_text);
    }
    pli_store_free(harness.store);
    arrays_free();
    return 0;
}

/* Returns the number of failures. */
static inline int run_under_each_isa(const struct CMUnitTest *tests, int count) {
    int failures = 0;
    for (const isa *const *set = all_isas; *set; set++) {
        if ((*set)->supported && !(*set)->supported()) continue;
        setenv("PLIANT_ISA", (*set)->name, 1);
        print_message("Instruction set: %s\n", (*set)->name);
        failures += _cmocka_run_group_tests((*set)->name, tests, (size_t)count, harness_start,
                                            harness_stop);
        harness.is_later_isa = true;
    }
    harness.is_later_isa = false;
    return failures;
}

#endif
