/* Placing threads and memory on a machine with several NUMA nodes. It affects only speed, so a
 * system that refuses a request is not an error. */
#ifndef PLIANT_BASE_NUMA_H
#define PLIANT_BASE_NUMA_H

#include "pliant.h"

#include <sched.h>

enum { NUMA_MAX_NODES = 16 };

/* Consecutive threads share a node, and each node has threads in proportion to its CPUs. */
typedef struct {
    int count, threads;
    struct {
        int id, end_thread;
        cpu_set_t cpus;
    } nodes[NUMA_MAX_NODES];
} numa_plan;

/* Divides threads among the nodes of the `allowed` CPUs. The plan has no nodes if one would hold
 * them all. `root` is "", except that tests pass a folder with a fake sys. */
void numa_plan_threads(numa_plan *plan, const char *root, const cpu_set_t *allowed, int threads);

/* Confines the calling thread to the node that the plan has for `thread`. It may still move among
 * that node's CPUs, and so out of the way of other processes. */
void numa_pin(const numa_plan *plan, int thread);

/* Moves a page-aligned block. If the threads read it `in_shares`, contiguous and in order, each
 * share goes to its thread's node. Otherwise its pages are interleaved. A memory policy that the
 * process was given, as by numactl, is left alone. */
void numa_place(const numa_plan *plan, void *block, size_t bytes, bool in_shares);

#endif
