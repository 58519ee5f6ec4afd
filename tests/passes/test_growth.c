/* The work of building, compiling and calling a program grows about as its graph does. Work is
 * counted in basic blocks, in the files that tests/CMakeLists.txt instruments. */
#include "pliant_nn.h"
#include "support/running.h"

#include <stdio.h>

enum { SMALL = 128, FACTOR = 8, MOST_PHASES = 16 };

static _Thread_local int64_t blocks;

// NOLINTBEGIN: the compiler calls this name.
void __sanitizer_cov_trace_pc(void);
void __sanitizer_cov_trace_pc(void) { blocks++; }
// NOLINTEND

typedef struct {
    int count;
    const char *names[MOST_PHASES];
    int64_t work[MOST_PHASES];
} phases;

static void end_phase(void *context, const char *name, double seconds, const char *text) {
    (void)seconds, (void)text;
    phases *done = context;
    assert_true(done->count < MOST_PHASES);
    done->names[done->count] = name;
    done->work[done->count++] = blocks;
    blocks = 0;
}

typedef struct {
    rig *r;
    pli_graph *g;
    pli_store *store;
    VEC(pli_value *) weights;
    VEC(pli_tensor) inputs;
    int outputs;
} model;

static const char *name_of(char letter, int number) {
    static char name[16];
    snprintf(name, sizeof name, "%c%d", letter, number);
    return name;
}

static pli_value *input(model *m) {
    pli_tensor zeros = {ARENA_NEW(&m->r->memory, float, 4), PLI_F32, 2, NULL, NULL};
    zeros.shape = arena_copy(&m->r->memory, (int64_t[]){2, 2}, 2 * sizeof(int64_t));
    assert_true(VEC_PUSH(&m->r->memory, &m->inputs, zeros));
    return pli_input(m->g, name_of('x', m->inputs.count), "f32[n,2]");
}

static pli_value *weight(model *m) {
    const char *name = name_of('w', m->weights.count);
    pli_tensor zeros = {ARENA_NEW(&m->r->memory, float, 4), PLI_F32, 2, (int64_t[]){2, 2}, NULL};
    assert_ok(pli_store_borrow(m->store, name, &zeros));
    assert_true(VEC_PUSH(&m->r->memory, &m->weights, pli_state(m->g, name, "f32[2,2]")));
    return m->weights.items[m->weights.count - 1];
}

static void output(model *m, pli_value *y) { pli_output(m->g, name_of('y', m->outputs++), y); }

static pli_value *layer(model *m, pli_value *x) { return pli_tanh(pli_matmul(x, weight(m))); }

static void train(model *m, pli_value *y) {
    pli_value **gradients = ARENA_NEW(&m->r->memory, pli_value *, m->weights.count);
    assert_ok(
        pli_gradients(pli_sum(y, PLI_ALL_AXES), m->weights.count, m->weights.items, gradients));
    for (int i = 0; i < m->weights.count; i++)
        pli_assign(m->weights.items[i], pli_sub(m->weights.items[i], gradients[i]));
}

/* Every layer's result is live until the backward pass. */
static void deep(model *m, int size) {
    pli_value *x = input(m);
    for (int i = 0; i < size; i++) x = layer(m, x);
    train(m, x);
}

/* Every branch is ready at once. */
static void wide(model *m, int size) {
    pli_value **parts = ARENA_NEW(&m->r->memory, pli_value *, size);
    for (int i = 0; i < size; i++) parts[i] = layer(m, input(m));
    train(m, pli_tanh(pli_concat(0, size, parts)));
}

/* No two steps have one size. */
static void growing(model *m, int size) {
    pli_value *x = input(m);
    for (int i = 0; i < size; i++)
        x = pli_concat(0, PLI_VALUES(x, pli_unsqueeze(pli_sum(layer(m, x), 0), 0)));
    output(m, x);
}

static void scattering(model *m, int size) {
    pli_value *x = input(m), *rows = pli_cast(pli_sum(x, 1), PLI_I64);
    for (int i = 0; i < size; i++) {
        pli_value *table = weight(m);
        output(m, pli_gather(table, 0, rows));
        pli_assign(table, pli_index_add(table, 0, rows, x));
    }
}

static void looping(model *m, int size) {
    pli_value *x = input(m);
    for (int i = 0; i < size; i++) {
        pli_variable *carried = pli_variable_new(x);
        pli_loop_begin(pli_int(m->g, 2), NULL);
        pli_write(carried, pli_tanh(pli_read(carried)));
        pli_loop_end(m->g);
        x = pli_read(carried);
    }
    output(m, x);
}

static phases count_work(rig *r, void (*build)(model *, int), int size) {
    phases done = {0};
    model m = {.r = r, .g = rig_graph(r), .store = pli_store_new()};
    blocks = 0;
    build(&m, size);
    end_phase(&done, "building", 0, NULL);
    pli_compile_options options = {sizeof options, PLI_BACKEND_INTERPRETER, .dump = end_phase,
                                   .dump_context = &done};
    pli_program *program = pli_compile(m.g, &options);
    assert_made(program);
    pli_tensor *outputs = ARENA_NEW(&r->memory, pli_tensor, m.outputs + 1);
    assert_ok(pli_runner_attach(r->runner, m.store));
    assert_ok(pli_run(r->runner, program, m.inputs.count, m.inputs.items, m.outputs, outputs));
    end_phase(&done, "calling", 0, NULL);
    for (int i = 0; i < m.outputs; i++) pli_tensor_free(&outputs[i]);
    pli_runner_detach(r->runner, m.store);
    pli_store_free(m.store);
    pli_program_free(program);
    return done;
}

/* Twice the factor allows for n log^2 n, while a square would make it eight times. */
RIG_TEST(no_phase_grows_much_faster_than_the_graph) {
    void (*const builders[])(model *, int) = {deep, wide, growing, scattering, looping};
    for (int i = 0; i < COUNT_OF(builders); i++) {
        phases small = count_work(r, builders[i], SMALL),
               large = count_work(r, builders[i], FACTOR * SMALL);
        assert_true(small.count > 8 && small.work[0] + small.work[1] > SMALL);
        for (int j = 0; j < small.count; j++)
            if (large.work[j] > small.work[j] * 2 * FACTOR)
                fail_msg("graph %d: %s does %.1f times the work", i, small.names[j],
                         (double)large.work[j] / (double)small.work[j]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {ON(INTERPRETER, no_phase_grows_much_faster_than_the_graph)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
