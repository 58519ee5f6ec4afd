/* Plans for NUMA nodes, on machines that a folder describes. */
#include "base/numa.h"
#include "base/pages.h"
#include "lm/common/paths.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Nodes 0 and 2 have alternate pairs of 12 CPUs, and node 1 has only memory. */
static const char *machine(void) {
    const char *root = testing_folder();
    assert_ok(path_make_parents(tiny_path(root, "sys/devices/system/node/node1/meminfo")));
    for (int cpu = 0; cpu < 12; cpu++) {
        char name[64];
        snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpu%d", cpu & 2, cpu);
        assert_ok(path_make_parents(tiny_path(root, name)));
        testing_write(root, name, "", 0);
    }
    return root;
}

static numa_plan plan_for(const char *root, unsigned cpus, int threads) {
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int cpu = 0; cpu < 32; cpu++)
        if (cpus >> cpu & 1) CPU_SET(cpu, &allowed);
    numa_plan plan;
    numa_plan_threads(&plan, root, &allowed, threads);
    return plan;
}

TEST(threads_are_divided_as_the_allowed_cpus_are) {
    const char *root = machine();
    numa_plan plan = plan_for(root, 0xfff, 8);
    assert_int_equal(plan.count, 2);
    assert_int_equal(plan.nodes[0].end_thread, 4);
    assert_int_equal(plan.nodes[1].end_thread, 8);
    assert_int_equal(plan.nodes[1].id, 2);
    assert_int_equal(CPU_COUNT(&plan.nodes[1].cpus), 6);
    assert_true(CPU_ISSET(11, &plan.nodes[1].cpus) && !CPU_ISSET(8, &plan.nodes[1].cpus));

    plan = plan_for(root, 0x33f, 8); /* six CPUs of one node, and two of the other */
    assert_int_equal(plan.count, 2);
    assert_int_equal(plan.nodes[0].end_thread, 6);
    assert_int_equal(CPU_COUNT(&plan.nodes[1].cpus), 2);
}

TEST(threads_that_one_node_holds_are_left_to_the_system) {
    const char *root = machine();
    assert_int_equal(plan_for(root, 0xfff, 6).count, 0);
    assert_int_equal(plan_for(root, 0xccf, 5).count, 0);   /* the second node holds them */
    assert_int_equal(plan_for(root, 0x333, 64).count, 0);  /* all allowed CPUs are in one */
    assert_int_equal(plan_for(root, 0x1fff, 13).count, 0); /* a CPU is in no node */
    assert_int_equal(plan_for(testing_folder(), 0xfff, 12).count, 0);
}

static void *pin_last_thread(void *plan) {
    static cpu_set_t found;
    numa_pin(plan, 3);
    sched_getaffinity(0, sizeof found, &found);
    return &found;
}

TEST(a_thread_is_confined_to_its_node) {
    numa_plan plan = {2, 4, {{.end_thread = 3}, {.end_thread = 4}}};
    assert_int_equal(sched_getaffinity(0, sizeof(cpu_set_t), &plan.nodes[0].cpus), 0);
    CPU_SET(sched_getcpu(), &plan.nodes[1].cpus);
    pthread_t thread;
    void *found;
    assert_int_equal(pthread_create(&thread, NULL, pin_last_thread, &plan), 0);
    assert_int_equal(pthread_join(thread, &found), 0);
    assert_true(CPU_EQUAL((cpu_set_t *)found, &plan.nodes[1].cpus));
}

/* Containers may forbid the call, and then -1 is returned. */
static int policy_at(const char *address) {
    int policy;
    return syscall(SYS_get_mempolicy, &policy, NULL, 0UL, address, MPOL_F_ADDR) ? -1 : policy;
}

/* Node 63 does not exist, so its share stays as it was. That shows where the shares meet. */
TEST(pages_follow_their_threads_and_keep_their_contents) {
    enum { BYTES = 1 << 20 };
    unsigned node;
    assert_int_equal(getcpu(NULL, &node), 0);
    const numa_plan plan = {2, 4, {{(int)node, .end_thread = 3}, {63, .end_thread = 4}}};
    page_source source = {0};
    for (int in_shares = 0; in_shares < 2; in_shares++) {
        char *block = memset(pages_alloc(&source, BYTES), 7, BYTES);
        const int before = policy_at(block), placed = before < 0  ? before
                                                      : in_shares ? MPOL_PREFERRED
                                                                  : MPOL_INTERLEAVE;
        numa_place(&plan, block, BYTES, in_shares);
        assert_int_equal(policy_at(block), placed);
        assert_int_equal(policy_at(block + BYTES / 4 * 3 - 1), placed);
        assert_int_equal(policy_at(block + BYTES / 4 * 3), in_shares ? before : placed);
        for (int i = 0; i < BYTES; i += 1000) assert_int_equal(block[i], 7);
        pages_free(block, BYTES);
    }
    page_source_close(&source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_are_divided_as_the_allowed_cpus_are),
        cmocka_unit_test(threads_that_one_node_holds_are_left_to_the_system),
        cmocka_unit_test(a_thread_is_confined_to_its_node),
        cmocka_unit_test(pages_follow_their_threads_and_keep_their_contents),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
