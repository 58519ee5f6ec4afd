/* Random graphs give the reference evaluator's results and states, from one compile, at sizes 0, 1,
 * 2 and around tile edges. RANDOM_SEEDS=FIRST,COUNT runs other seeds. */
#include "base/memory.h"
#include "base/tensor.h"
#include "support/random_graph.h"
#include "support/testing.h"

#include <math.h>
#include <stdlib.h>

static const int64_t sizes[][2] = {
    {17, 3}, {0, 5},   {1, 1},  {2, 0},  {RANDOM_MAX_N, RANDOM_MAX_M},
    {0, 0},  {12, 32}, {33, 2}, {16, 15}};

typedef struct {
    pli_program *program;
    pli_store *store;
    pli_runner *runner;
    pli_tensor results[RANDOM_OUTPUTS + RANDOM_STATES];
} side;

static side side_new(const pli_graph *graph, pli_backend backend, uint64_t seed) {
    side s = {.program =
                  pli_compile(graph, &(pli_compile_options){.size = sizeof(pli_compile_options),
                                                            .backend = backend})};
    assert_made(s.program);
    s.store = random_graph_store(seed);
    s.runner = pli_runner_new(
        &(pli_runner_options){.size = sizeof(pli_runner_options), .threads = 1 + (int)(seed % 3)});
    assert_ok(pli_runner_attach(s.runner, s.store));
    return s;
}

static void side_run(side *s, const pli_tensor *inputs) {
    assert_ok(pli_run(s->runner, s->program, RANDOM_INPUTS, inputs, RANDOM_OUTPUTS, s->results));
    for (int i = 0; i < RANDOM_STATES; i++)
        assert_ok(pli_store_get(s->store, random_state_names[i], &s->results[RANDOM_OUTPUTS + i]));
}

static void side_free(side *s) {
    pli_runner_free(s->runner);
    pli_store_free(s->store);
    pli_program_free(s->program);
}

static double element(const pli_tensor *tensor, int64_t i) {
    return scalar_cast(scalar_load(tensor->data, tensor->dtype, i), tensor->dtype, PLI_F64).real;
}

static void compare(const pli_tensor *got, const pli_tensor *wanted, double tolerance,
                    uint64_t seed, int call, int result) {
    assert_int_equal(got->dtype, wanted->dtype);
    assert_int_equal(got->rank, wanted->rank);
    assert_memory_equal(got->shape, wanted->shape, (size_t)got->rank * sizeof(int64_t));
    for (int64_t i = 0; i < pli_tensor_count(got); i++)
        if (!(fabs(element(got, i) - element(wanted, i)) <= tolerance))
            fail_msg("seed %d, call %d, result %d, element %d: %g, not %g", (int)seed, call, result,
                     (int)i, element(got, i), element(wanted, i));
}

static void check_seed(uint64_t seed, pli_backend backend) {
    random_graph made = random_graph_new(seed, 10 + (int)(seed % 30));
    side tested = side_new(made.graph, backend, seed),
         reference = side_new(made.graph, PLI_BACKEND_REFERENCE, seed);
    pli_graph_free(made.graph);
    int64_t compiles = pli_compile_count();
    for (int call = 0; call < COUNT_OF(sizes); call++) {
        pli_tensor inputs[RANDOM_INPUTS];
        random_graph_inputs(seed + (uint64_t)call, sizes[call][0], sizes[call][1], inputs);
        side_run(&reference, inputs);
        side_run(&tested, inputs);
        for (int i = 0; i < COUNT_OF(tested.results); i++) {
            compare(&tested.results[i], &reference.results[i],
                    i < RANDOM_OUTPUTS && made.exact_outputs[i] ? 0 : 1e-4, seed, call, i);
            pli_tensor_free(&tested.results[i]);
            pli_tensor_free(&reference.results[i]);
        }
        for (int i = 0; i < RANDOM_INPUTS; i++) pli_tensor_free(&inputs[i]);
    }
    assert_int_equal(pli_compile_count(), compiles);
    side_free(&tested);
    side_free(&reference);
}

static void check_seeds(uint64_t first, uint64_t count, pli_backend backend) {
    char *setting = getenv("RANDOM_SEEDS");
    if (setting) {
        first = strtoull(setting, &setting, 10);
        count = strtoull(setting + (*setting == ','), NULL, 10);
    }
    for (uint64_t seed = first; seed < first + count; seed++) check_seed(seed, backend);
}

TEST(interpreted_loops_agree) { check_seeds(1000, 150, PLI_BACKEND_INTERPRETER); }

TEST(generated_code_agrees) { check_seeds(0, 30, PLI_BACKEND_NATIVE); }

int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {cmocka_unit_test(interpreted_loops_agree),
                                       cmocka_unit_test(generated_code_agrees)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
