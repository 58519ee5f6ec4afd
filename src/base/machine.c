/* The CPUs and the memory that the process may use. */
#include "base/machine.h"

#include "base/pool.h"
#include "base/scalar.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

enum { LINE_BYTES = PATH_MAX / 2 };

/* What follows `marker` on the first line of a file that has it, or "". */
static const char *read_line(char line[LINE_BYTES], const char *path, const char *marker) {
    FILE *stream = fopen(path, "re");
    char *found = NULL;
    while (stream && !found && fgets(line, LINE_BYTES, stream)) found = strstr(line, marker);
    if (stream) fclose(stream);
    if (!found) return "";
    line[strcspn(line, "\n")] = '\0';
    return found + strlen(marker);
}

/* A control file that each cgroup has. In cgroup v1, each controller has a tree of its own. */
typedef struct {
    const char *marker, *tree, *file;
} cgroup_setting;

#define CGROUP_V1(controller, file) \
    ((cgroup_setting){":" controller ":", "/" controller, controller "." file})
#define CGROUP_V2(file) ((cgroup_setting){"0::", "", file})

/* The lowest limit of any cgroup from ours up to the root. A "quota period" pair counts as the
 * quota divided by the period, rounded up. */
static int64_t cgroup_limit(const char *root, cgroup_setting setting) {
    char own[LINE_BYTES], line[LINE_BYTES], path[PATH_MAX], *end;
    snprintf(path, sizeof path, "%s/proc/self/cgroup", root);
    const char *group = read_line(own, path, setting.marker);
    int64_t least = INT64_MAX;
    for (int length = (int)strlen(group); length >= 0; length--) {
        if (group[length] != '/' && group[length] != '\0') continue;
        snprintf(path, sizeof path, "%s/sys/fs/cgroup%s%.*s/%s", root, setting.tree, length, group,
                 setting.file);
        const char *text = read_line(line, path, "");
        int64_t limit = strtoll(text, &end, 10), period = strtoll(end, NULL, 10);
        if (end == text || limit < 0) continue;
        least = int_min(least, period > 0 ? ceil_div(limit, period) : limit);
    }
    return least;
}

int available_cpus(void) {
    cpu_set_t allowed;
    int64_t cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                       ? CPU_COUNT(&allowed)
                       : sysconf(_SC_NPROCESSORS_ONLN);
    int64_t quota = cgroup_limit("", CGROUP_V1("cpu", "cfs_quota_us"));
    int64_t period = cgroup_limit("", CGROUP_V1("cpu", "cfs_period_us"));
    if (quota < INT64_MAX && period > 0) cpus = int_min(cpus, ceil_div(quota, period));
    cpus = int_min(cpus, cgroup_limit("", CGROUP_V2("cpu.max")));
    return (int)int_max(1, int_min(cpus, POOL_MAX_THREADS));
}

int64_t machine_memory(const char *root) {
    struct sysinfo machine;
    if (sysinfo(&machine) != 0) return INT64_MAX;
    int64_t memory = (int64_t)machine.totalram * machine.mem_unit;
    int64_t swap = (int64_t)machine.totalswap * machine.mem_unit;
    memory = int_min(memory, cgroup_limit(root, CGROUP_V2("memory.max")));
    memory = int_min(memory, cgroup_limit(root, CGROUP_V1("memory", "limit_in_bytes")));
    swap = int_min(swap, cgroup_limit(root, CGROUP_V2("memory.swap.max")));
    return int_min(memory + swap, cgroup_limit(root, CGROUP_V1("memory", "memsw.limit_in_bytes")));
}
