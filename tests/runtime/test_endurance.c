/* A server's life: many threads on one program, and very many calls. `make test-threads` runs this
 * under ThreadSanitizer, which sees into the interpreter's loops but not into compiled ones. */
#include "support/running.h"

#include "base/file.h"
#include "base/scalar.h"

#include <dirent.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 32, LONGEST = 96, CALLERS = 8 };

/* A gather, a matmul with packed weights, attention, fused loops and a state of each caller's. */
static void build_layer(rig *r, pli_graph *g) {
    pli_value *ids = pli_input(g, "ids", "i64[n]"), *calls = pli_state(g, "calls", "i64");
    pli_value *x = pli_gather(pli_state(g, "table", "f32[96,32]"), 0, ids);
    x = pli_unsqueeze(pli_tanh(pli_matmul(x, pli_state(g, "w", "f32[32,32]"))), 1);
    x = pli_attention(x, x, x, &(pli_attention_options){.size = sizeof(pli_attention_options)});
    pli_output(g, "y", pli_sum(pli_rms_norm(x, NULL, 1e-6), -1));
    pli_assign(calls, pli_add(calls, pli_int(g, 1)));
    rig_set(r, "table", rig_noise(r, 1, PLI_F32, SHAPE(LONGEST, WIDTH)));
    rig_set(r, "w", rig_noise(r, 2, PLI_F32, SHAPE(WIDTH, WIDTH)));
    rig_compile(r, g);
}

typedef struct {
    pthread_t thread;
    const rig *shared;
    pli_tensor ids;
    int seed;
    pli_store *own;
    pli_runner *runner;
    int64_t digest; /* of all results */
    pli_status status;
} caller;

static caller new_caller(rig *r, int seed, int threads) {
    caller self = {.shared = r,
                   .ids = rig_counting(r, PLI_I64, SHAPE(LONGEST)),
                   .seed = seed,
                   .own = pli_store_new(),
                   .runner = pli_runner_new(&(pli_runner_options){
                       .size = sizeof(pli_runner_options), .threads = threads})};
    assert_ok(pli_store_zeros(self.own, "calls", PLI_I64, 0, NULL));
    assert_ok(pli_runner_attach(self.runner, self.own));
    assert_ok(pli_runner_attach(self.runner, r->store));
    return self;
}

static void finish(caller *self, int64_t calls) {
    pli_tensor count;
    assert_ok(self->status);
    assert_ok(pli_store_view(self->own, "calls", &count));
    assert_int_equal(number_at(count, 0), calls);
    pli_runner_free(self->runner);
    pli_store_free(self->own);
}

static void call_at(caller *self, int64_t length) {
    pli_tensor y, ids = viewed(self->ids, 1, &length, NULL);
    if (self->status == PLI_OK)
        self->status = pli_run(self->runner, self->shared->program, 1, &ids, 1, &y);
    if (self->status != PLI_OK) return;
    for (int64_t i = 0; i < length; i++)
        self->digest = random_bits(self->digest, f32_bits(((float *)y.data)[i]));
    pli_tensor_free(&y);
}

enum { CALLS_OF_A_THREAD = 20 };

static void *call_repeatedly(void *context) {
    caller *self = context;
    for (int i = 0; i < CALLS_OF_A_THREAD; i++)
        call_at(self, int_mod(random_bits(self->seed, i), LONGEST + 1));
    return NULL;
}

/* The threads start before the weights are packed, and so race to pack them. */
RIG_TEST(eight_threads_get_the_bits_of_one) {
    build_layer(r, g);
    caller callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) callers[i] = new_caller(r, i, 1 + i % 3);
    for (int i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&callers[i].thread, NULL, call_repeatedly, &callers[i]), 0);
    for (int i = 0; i < CALLERS; i++) assert_int_equal(pthread_join(callers[i].thread, NULL), 0);
    for (int i = 0; i < CALLERS; i++) {
        caller alone = new_caller(r, i, 1);
        call_repeatedly(&alone);
        assert_int_equal(callers[i].digest, alone.digest);
        finish(&callers[i], CALLS_OF_A_THREAD);
        finish(&alone, CALLS_OF_A_THREAD);
    }
}

static void *compile_and_call(void *context) {
    caller *self = context;
    rig own = {.program = pli_compile(self->shared->graphs.items[0], NULL)};
    self->shared = &own;
    call_at(self, LONGEST);
    self->shared = NULL;
    pli_program_free(own.program);
    return NULL;
}

RIG_TEST(threads_compile_one_graph_at_once) {
    build_layer(r, g);
    caller callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) callers[i] = new_caller(r, i, 1);
    for (caller *self = callers; self < callers + CALLERS; self++)
        assert_int_equal(pthread_create(&self->thread, NULL, compile_and_call, self), 0);
    for (int i = 0; i < CALLERS; i++) assert_int_equal(pthread_join(callers[i].thread, NULL), 0);
    for (int i = 0; i < CALLERS; i++) {
        assert_int_equal(callers[i].digest, callers[0].digest);
        finish(&callers[i], 1);
    }
}

/* A sanitizer keeps freed memory aside, and is too slow for this many calls. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define MEASURES_THE_PROCESS

typedef struct {
    int64_t mapped_kib, resident_kib, open_files;
} footprint;

static int64_t status_field(const text_buffer *status, const char *name) {
    const char *found = strstr(text_string(status), name);
    assert_non_null(found);
    return strtoll(found + strlen(name), NULL, 10);
}

static footprint measure(void) {
    text_buffer status = {0};
    assert_ok(file_read("/proc/self/status", &status));
    footprint now = {status_field(&status, "VmSize:"), status_field(&status, "RssAnon:"), 0};
    text_free(&status);
    DIR *files = opendir("/proc/self/fd");
    assert_non_null(files);
    while (readdir(files)) now.open_files++;
    closedir(files);
    return now;
}

/* The smallest leak, in one call of ten, would add 320 KiB. */
RIG_TEST(a_hundred_thousand_calls_leave_memory_and_files_flat) {
    enum { CALLS = 100000, SLACK_KIB = 200 };
    build_layer(r, g);
    caller self = new_caller(r, 0, 1);
    for (int length = 0; length <= LONGEST; length++) call_at(&self, length);
    int64_t compiles = pli_compile_count(), scratch = pli_runner_scratch_bytes(self.runner);
    footprint before = measure();
    for (int i = 0; i < CALLS; i++) {
        call_at(&self, int_mod(random_bits(0, i), i % 16 ? 16 : LONGEST + 1));
        if (i % 10) continue;
        pli_tensor y, outside = I64S(LONGEST);
        assert_refused(pli_run(self.runner, r->program, 1, &outside, 1, &y), "index");
    }
    footprint after = measure();
    assert_true(after.mapped_kib <= before.mapped_kib + SLACK_KIB);
    assert_true(after.resident_kib <= before.resident_kib + SLACK_KIB);
    assert_int_equal(after.open_files, before.open_files);
    assert_int_equal(pli_runner_scratch_bytes(self.runner), scratch);
    assert_int_equal(pli_compile_count(), compiles);
    finish(&self, CALLS + LONGEST + 1);
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
#ifdef MEASURES_THE_PROCESS
        ON(NATIVE, a_hundred_thousand_calls_leave_memory_and_files_flat),
#endif
        ON(NATIVE, eight_threads_get_the_bits_of_one),
        ON(INTERPRETER, eight_threads_get_the_bits_of_one),
        ON(NATIVE, threads_compile_one_graph_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
