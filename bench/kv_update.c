/* The kv-update workload: ids index a table, and a projection turns the rows into keys, which are
 * written into a cache. One call has 1024 ids, and then 32 calls have one. */
#include "bench.h"

#include "base/clock.h"
#include "pliant_nn.h"

#include <stdio.h>

enum { VOCABULARY = 50000, WIDTH = 5120, HEADS = 8, HEAD_SIZE = 128, KEYS = HEADS * HEAD_SIZE };
enum { PROMPT = 1024, STEPS = 32, CAPACITY = PROMPT + STEPS, PASSES = 8 };

static pli_value *stored(pli_graph *g, const char *name, pli_dtype dtype, const char *shape) {
    char type[32];
    snprintf(type, sizeof type, "%s%s", pli_dtype_name(dtype), shape);
    return pli_state(g, name, type);
}

static pli_program *compile_update(pli_dtype dtype) {
    pli_graph *g = pli_graph_new();
    pli_value *ids = pli_input(g, "ids", "i64[1,n]"), *seen = pli_size(g, "seen", 0, CAPACITY);
    pli_value *rows = pli_gather(stored(g, "table", dtype, "[50000,5120]"), 0, ids);
    pli_value *keys = pli_linear(rows, stored(g, "projection", dtype, "[1024,5120]"), NULL);
    pli_value *heads = pli_unflatten(keys, -1, PLI_VALUES(pli_int(g, HEADS), pli_int(g, -1)));
    pli_value *cache = stored(g, "cache", dtype, "[1,8,1056,128]");
    pli_value *end = pli_add(seen, pli_dim(ids, 1)), *positions = pli_arange(seen, end);
    pli_assign(cache, pli_index_copy(cache, 2, positions, pli_transpose(heads, 1, 2)));
    pli_output(g, "seen", end);
    pli_output(g, "positions", positions);
    pli_output(g, "offset", pli_max(pli_sub(seen, pli_int(g, CAPACITY - 1)), pli_int(g, 0)));
    return compile_and_free(g);
}

/* Fills the cache once, and adds to the time of the prompt and to that of the steps. */
static void fill(pli_runner *runner, const pli_program *program, double seconds[2]) {
    int64_t ids[CAPACITY];
    for (int i = 0; i < CAPACITY; i++) ids[i] = i * 7919 % VOCABULARY;
    for (int64_t seen = 0; seen < CAPACITY;) {
        bool step = seen > 0;
        pli_tensor inputs[] = {{ids + seen, PLI_I64, 2, (int64_t[]){1, step ? 1 : PROMPT}, NULL},
                               {.data = &seen, .dtype = PLI_I64}};
        double start = clock_seconds();
        seen = call(runner, program, 2, inputs, 3);
        seconds[step] += clock_seconds() - start;
    }
}

static void measure(const bench_options *options, const precision *kind) {
    pli_store *store = pli_store_new();
    store_noise(store, "table", kind->dtype, VOCABULARY, WIDTH);
    store_noise(store, "projection", kind->dtype, KEYS, WIDTH);
    must(!pli_store_zeros(store, "cache", kind->dtype, 4,
                          (int64_t[]){1, HEADS, CAPACITY, HEAD_SIZE}));
    pli_runner *runner = runner_with(options, store);
    int64_t compiles = pli_compile_count();
    double start = clock_seconds();
    pli_program *program = compile_update(kind->dtype);
    fill(runner, program, (double[2]){0});
    report_section("kv-update, %s", kind->name);
    report_cost("first round, with compiling", clock_seconds() - start, "s", 0);

    series prefill = {0}, step = {0};
    arithmetic_ceiling arithmetic = ceiling_for(kind->dtype == PLI_BF16 ? "bf16" : "f32");
    report_profile_begin(options);
    for (int round = 0; round < options->rounds; round++) {
        double seconds[2] = {0};
        for (int pass = 0; pass < PASSES; pass++) fill(runner, program, seconds);
        series_add(&prefill, PASSES * PROMPT / seconds[0],
                   arithmetic.measure(options->machine) / (2.0 * KEYS * WIDTH));
        series_add(&step, 1e6 * seconds[1] / PASSES / STEPS, 0);
    }
    report_rate("prefill 1024", &prefill, "tokens/s", arithmetic.name, 0);
    report_costs("step", &step, "us", 0); /* the projection may stay in cache: no ceiling applies */
    report_cost("compiles", (double)(pli_compile_count() - compiles), "", 1);
    report_profile_end(options);
    pli_program_free(program);
    pli_runner_free(runner);
    pli_store_free(store);
}

void bench_kv_update(const bench_options *options) {
    const char *list = options->weights ? options->weights : "bf16,f32";
    for (precision kind; precision_next(&list, &kind);)
        if (kind.dtype) measure(options, &kind);
}
