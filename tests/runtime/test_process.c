/* Running inside an application's process: fork, threads, the floating-point mode and the system's
 * compiler. */
#include "support/running.h"

#include "base/scalar.h"

#include <dirent.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HANG_SECONDS = 120, CALLERS = 4 };

typedef struct {
    pli_tensor x, expected;
    pli_program *program;
    pli_store *store;
} product;

/* x @ w or x @ w.T, large enough to be shared among threads. */
static product make_product(rig *r, pli_graph *g, bool transposed) {
    pli_value *w = pli_state(g, "w", "f32[256,256]");
    pli_output(
        g, "y",
        pli_matmul(pli_input(g, "x", "f32[n,256]"), transposed ? pli_transpose(w, 0, 1) : w));
    pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(24, 256));
    rig_set(r, "w", rig_noise(r, 2, PLI_F32, SHAPE(256, 256)));
    return (product){x, rig_product(r, x, rig_get(r, "w"), transposed), rig_compile(r, g),
                     r->store};
}

/* Asserts nothing, since children and other threads call it. */
static bool computes(pli_runner *runner, const pli_program *program, const product *p) {
    pli_tensor y;
    bool right = !pli_run(runner, program, 1, &p->x, 1, &y) && same_tensors(y, p->expected);
    pli_tensor_free(&y);
    return right;
}

static int entries_in(const char *folder) {
    DIR *listing = opendir(folder);
    assert_non_null(listing);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(listing));) count += entry->d_name[0] != '.';
    closedir(listing);
    return count;
}

RIG_TEST(a_child_runs_and_compiles_after_fork) {
    product p = make_product(r, g, true);
    assert_true(computes(r->runner, p.program, &p));
    assert_true(entries_in("/proc/self/task") >= RIG_THREADS);
    pli_runner *idle = pli_runner_new(&(pli_runner_options){sizeof(pli_runner_options), 2});
    assert_ok(pli_runner_attach(idle, r->store));
    assert_true(computes(idle, p.program, &p));
    pid_t child = fork();
    if (child == 0) {
        alarm(HANG_SECONDS);
        pli_runner_free(idle);
        bool right =
            computes(r->runner, p.program, &p) && computes(r->runner, pli_compile(g, NULL), &p);
        pli_runner_free(r->runner);
        _exit(!right);
    }
    pli_runner_free(idle);
    assert_true(computes(r->runner, p.program, &p));
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

typedef struct {
    product p;
    atomic_bool done;
} busy_store;

static void *run_and_write_until_done(void *context) {
    busy_store *busy = context;
    pli_runner *runner = pli_runner_new(&(pli_runner_options){sizeof(pli_runner_options), 1});
    pli_runner_attach(runner, busy->p.store);
    while (!busy->done) {
        computes(runner, busy->p.program, &busy->p);
        pli_store_set(busy->p.store, "other", &busy->p.x, PLI_F64);
    }
    pli_runner_free(runner);
    return NULL;
}

RIG_TEST(a_child_writes_to_a_store_that_another_thread_was_using) {
    busy_store busy = {.p = make_product(r, g, true)};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run_and_write_until_done, &busy), 0);
    int status = 0;
    for (int round = 0; round < 20 && status == 0; round++) {
        usleep(500);
        pid_t child = fork();
        if (child == 0) {
            alarm(HANG_SECONDS / 4);
            _exit(pli_store_set(r->store, "other", &busy.p.x, PLI_F32) != PLI_OK);
        }
        assert_int_equal(waitpid(child, &status, 0), child);
    }
    busy.done = true;
    pthread_join(thread, NULL);
    assert_int_equal(status, 0);
}

static void *call_repeatedly(void *context) {
    const product *p = context;
    pli_runner *runner = pli_runner_new(&(pli_runner_options){sizeof(pli_runner_options), 2});
    bool right = pli_runner_attach(runner, p->store) == PLI_OK;
    for (int i = 0; right && i < 10; i++) right = computes(runner, p->program, p);
    pli_runner_free(runner);
    return right ? context : NULL;
}

/* The weight is packed, unpacked and replaced while the threads run. */
RIG_TEST(threads_share_programs_and_a_store) {
    product products[] = {make_product(r, g, true), make_product(r, rig_graph(r), false)};
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&callers[i], NULL, call_repeatedly, &products[i % 2]), 0);
    for (int i = 0; i < 10; i++) rig_set(r, "w", rig_get(r, "w"));
    for (int i = 0; i < CALLERS; i++) {
        void *result;
        assert_int_equal(pthread_join(callers[i], &result), 0);
        assert_non_null(result);
    }
}

static void build_scaling(pli_graph *g) {
    pli_value *x = pli_input(g, "x", "f32[n]");
    pli_output(g, "y", pli_mul(x, pli_input(g, "factor", "f32")));
}

RIG_TEST(subnormals_survive_loading_and_running) {
    build_scaling(g);
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(1e-39F), F32(1)));
    volatile float tiny = 1e-39F, one = 1;
    assert_int_equal(f32_bits(tiny * one), f32_bits(1e-39F));
    assert_memory_equal(r->outputs[0].data, &(float){1e-39F}, sizeof(float));
}

static void count_warning(void *count, pli_log_level level, const char *message) {
    *(int *)count += level == PLI_LOG_WARNING && strstr(message, "no-such-compiler");
}

RIG_TEST(no_compiler_gives_one_warning_and_right_results) {
    static int warnings;
    pli_set_log_callback(count_warning, &warnings);
    setenv("PLIANT_CC", "pliant-no-such-compiler", 1);
    build_scaling(g);
    for (int i = 0; i < 2; i++) {
        rig_compile(r, g);
        assert_ok(RUN(r, F32S(1, 2), F32(3)));
        assert_output(r, 0, "f32[2] 3 6");
    }
    assert_int_equal(warnings, 1);
}

RIG_TEST(a_failing_compiler_is_an_error_and_leaves_no_files) {
    static const char *const scripts[][2] = {
        {"#!/bin/sh\necho no thanks >&2\nexit 3\n", "failed with status 3:\nno thanks"},
        {"#!/bin/sh\nkill -9 $$\n", "killed by signal 9"},
        {"#!/bin/sh\n", "cannot load the compiled code"},
        {"not a program", "cannot start the C compiler"},
    };
    const char *folder = testing_folder(), *temporary = testing_folder();
    setenv("TMPDIR", temporary, 1);
    build_scaling(g);
    int64_t compiles = pli_compile_count();
    for (int i = 0; i < COUNT_OF(scripts); i++) {
        const char *path = testing_write(folder, "my cc", scripts[i][0], strlen(scripts[i][0]));
        assert_int_equal(chmod(path, 0700), 0);
        setenv("PLIANT_CC", path, 1);
        assert_null(pli_compile(g, NULL));
        assert_int_equal(pli_last_status(), PLI_ERROR_COMPILER);
        assert_error_has(scripts[i][1]);
    }
    assert_int_equal(entries_in(temporary), 0);
    assert_int_equal(pli_compile_count(), compiles);
}

int main(void) {
    alarm(HANG_SECONDS);
    const struct CMUnitTest tests[] = {
        ON(NATIVE, a_child_runs_and_compiles_after_fork),
        ON(NATIVE, a_child_writes_to_a_store_that_another_thread_was_using),
        ON(NATIVE, threads_share_programs_and_a_store),
        ON(INTERPRETER, threads_share_programs_and_a_store),
        ON(NATIVE, subnormals_survive_loading_and_running),
        /* These two come last, since they change the environment. */
        ON(NATIVE, no_compiler_gives_one_warning_and_right_results),
        ON(NATIVE, a_failing_compiler_is_an_error_and_leaves_no_files),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
