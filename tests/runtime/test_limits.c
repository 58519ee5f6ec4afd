/* The limits in docs/reference/formats.md that no other test reaches, and the machine's memory
 * limit. */
#include "support/running.h"

#include "base/file.h"
#include "base/machine.h"
#include "graph/graph.h"
#include "lm/common/paths.h"
#include "support/tiny_model.h"

#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static void put(const char *root, const char *name, const char *text) {
    assert_ok(path_make_parents(tiny_path(root, name)));
    testing_write(root, name, text, strlen(text));
}

TEST(the_tightest_cgroup_limits_memory) {
    const char *root = testing_folder();
    int64_t whole = machine_memory(root);
    assert_true(whole >= sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    put(root, "proc/self/cgroup", "0::/a/b\n");
    put(root, "sys/fs/cgroup/a/b/memory.max", "max\n");
    put(root, "sys/fs/cgroup/a/c/memory.max", "1000\n");
    assert_int_equal(machine_memory(root), whole);
    put(root, "sys/fs/cgroup/a/b/memory.swap.max", "0\n");
    put(root, "sys/fs/cgroup/a/memory.max", "5000\n");
    put(root, "sys/fs/cgroup/memory.max", "7000\n");
    assert_int_equal(machine_memory(root), 5000);

    root = testing_folder();
    put(root, "proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/job\n");
    put(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    assert_int_equal(machine_memory(root), whole);
    put(root, "sys/fs/cgroup/memory/job/memory.memsw.limit_in_bytes", "3000\n");
    assert_int_equal(machine_memory(root), 3000);
}

static void assert_too_large(pli_status status) {
    struct rusage usage;
    assert_int_equal(status, PLI_ERROR_MEMORY);
    assert_error_has("out of memory", "this process may use");
    assert_int_equal(getrusage(RUSAGE_SELF, &usage), 0);
    assert_true(usage.ru_maxrss < 256 << 10); /* KiB */
}

RIG_TEST(tensors_that_only_together_are_too_large_are_refused) {
    int64_t share = machine_memory("") / 5 * 2;
    assert_too_large(pli_store_zeros(r->store, "a", PLI_BOOL, SHAPE(3 * share)));
    assert_ok(pli_store_zeros(r->store, "a", PLI_BOOL, SHAPE(share)));
    assert_ok(pli_store_zeros(r->store, "b", PLI_BOOL, SHAPE(share)));
    assert_too_large(pli_store_zeros(r->store, "c", PLI_BOOL, SHAPE(share)));
    assert_ok(pli_store_zeros(r->store, "a", PLI_BOOL, SHAPE(1)));
    assert_ok(pli_store_zeros(r->store, "c", PLI_BOOL, SHAPE(share)));
}

RIG_TEST(a_call_with_too_much_scratch_or_too_many_results_is_refused) {
    int64_t words = machine_memory("") / (int64_t)sizeof(int64_t);
    pli_value *zero = pli_int(g, 0), *n = pli_size(g, "n", 0, INT64_MAX);
    pli_value *sorted = pli_argsort(pli_arange(zero, pli_size(g, "m", 0, INT64_MAX)), 0, true);
    pli_output(g, "sum", pli_sum(sorted, 0));
    pli_output(g, "a", pli_arange(zero, n));
    pli_output(g, "b", pli_neg(pli_arange(zero, n)));
    rig_compile(r, g);
    assert_too_large(RUN(r, I64(1), I64(2 * words)));
    assert_too_large(RUN(r, I64(words / 5 * 3), I64(1)));
    assert_ok(RUN(r, I64(2), I64(3)));
    assert_output(r, 2, "i64[2] 0 -1");
}

TEST(too_many_small_weights_are_refused) {
    char config[200];
    int64_t mlp_width = machine_memory("") / (100 * 3 * 1024 * (int64_t)sizeof(float)) * 2;
    snprintf(config, sizeof config,
             "{\"num_hidden_layers\": 100, \"hidden_size\": 1024, \"intermediate_size\": %d}",
             (int)mlp_width);
    pli_model_options options = {.size = sizeof options, .from_scratch = true};
    assert_null(pli_model_load(tiny_model_write((tiny_model){.config = config}), &options));
    assert_too_large(pli_last_status());
    assert_error_has("the weights do not fit");
}

TEST(large_files_are_refused_unread) {
    const char *folder = tiny_model_write((tiny_model){0});
    const char *path = testing_write(folder, "config.json", "{", 1);
    assert_int_equal(truncate(path, 2 * machine_memory("")), 0);
    assert_null(pli_model_load(folder, NULL));
    assert_error_has("config.json", "larger than 64 MiB");
    assert_too_large(pli_npy_read(path, &(pli_tensor){0}));

    text_buffer endless = {0};
    assert_int_equal(file_read_within("/dev/zero", 1, &endless), PLI_ERROR_UNSUPPORTED);
    text_free(&endless);

    path = testing_write(folder, "a.npy", "\x93NUMPY\2\0\0\0\x20\0", 12);
    assert_int_equal(truncate(path, 3 << 20), 0);
    assert_int_equal(pli_npy_read(path, &(pli_tensor){0}), PLI_ERROR_FORMAT);
    assert_error_has("limit of 1 MiB");
}

RIG_TEST(a_graph_has_at_most_four_million_values) {
    pli_value *x = pli_input(g, "x", "f32");
    g->node_count = 4000000 - 1;
    assert_made(x = pli_sin(x));
    assert_null(pli_sin(x));
    assert_error_has("limit of 4000000 values");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tightest_cgroup_limits_memory),
        ON(INTERPRETER, tensors_that_only_together_are_too_large_are_refused),
        ON(INTERPRETER, a_call_with_too_much_scratch_or_too_many_results_is_refused),
        cmocka_unit_test(too_many_small_weights_are_refused),
        cmocka_unit_test(large_files_are_refused_unread),
        ON(INTERPRETER, a_graph_has_at_most_four_million_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
