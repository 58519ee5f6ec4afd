/* Reads NUMA nodes from sysfs, and binds threads and pages to them. */
#include "base/numa.h"

#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef unsigned long node_mask;
enum { MASK_BITS = CHAR_BIT * sizeof(node_mask) };

/* A smaller block stays in the caches. */
enum { MIN_PLACED_BYTES = 256 << 10 };

/* A node's folder has a link for each of its CPUs. */
static int find_cpus(cpu_set_t *cpus, const char *root, int node, const cpu_set_t *allowed) {
    char path[PATH_MAX];
    CPU_ZERO(cpus);
    int length = snprintf(path, sizeof path, "%s/sys/devices/system/node/node%d", root, node);
    if (length >= PATH_MAX || access(path, F_OK) != 0) return 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, allowed)) continue;
        snprintf(path + length, sizeof path - (size_t)length, "/cpu%d", cpu);
        if (access(path, F_OK) == 0) CPU_SET(cpu, cpus);
    }
    return CPU_COUNT(cpus);
}

void numa_plan_threads(numa_plan *plan, const char *root, const cpu_set_t *allowed, int threads) {
    const int total = CPU_COUNT(allowed);
    int found = 0, count = 0;
    plan->count = 0;
    plan->threads = threads;
    for (int id = 0; id < MASK_BITS && count < NUMA_MAX_NODES && found < total; id++) {
        int cpus = find_cpus(&plan->nodes[count].cpus, root, id, allowed);
        if (cpus >= threads) return;
        if (cpus == 0) continue;
        found += cpus;
        plan->nodes[count].id = id;
        plan->nodes[count++].end_thread = threads * found / total;
    }
    if (count > 1 && found == total) plan->count = count;
}

void numa_pin(const numa_plan *plan, int thread) {
    for (int i = 0; i < plan->count; i++)
        if (thread < plan->nodes[i].end_thread) {
            sched_setaffinity(0, sizeof(cpu_set_t), &plan->nodes[i].cpus);
            return;
        }
}

static void move_pages(char *start, size_t bytes, int policy, node_mask nodes) {
    syscall(SYS_mbind, start, bytes, policy, &nodes, MASK_BITS + 1UL, MPOL_MF_MOVE);
}

void numa_place(const numa_plan *plan, void *block, size_t bytes, bool in_shares) {
    int policy;
    if (plan->count == 0 || bytes < MIN_PLACED_BYTES ||
        syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) != 0 || policy != MPOL_DEFAULT)
        return;
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), pages = bytes / page;
    node_mask all = 0;
    for (size_t i = 0, begin = 0; i < (size_t)plan->count; i++) {
        const node_mask node = 1UL << plan->nodes[i].id;
        const size_t end = pages * (size_t)plan->nodes[i].end_thread / (size_t)plan->threads * page;
        if (in_shares) move_pages((char *)block + begin, end - begin, MPOL_PREFERRED, node);
        all |= node;
        begin = end;
    }
    if (!in_shares) move_pages(block, pages * page, MPOL_INTERLEAVE, all);
}
