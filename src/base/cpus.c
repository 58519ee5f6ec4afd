/* How many CPUs the process may keep busy. */
#include "base/pool.h"

#include "base/scalar.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINE_BYTES = PATH_MAX / 2 };

/* The rest of the first line of a file that starts with `prefix`, or "". */
static const char *read_line(char line[LINE_BYTES], const char *path, const char *prefix) {
    FILE *stream = fopen(path, "re");
    bool found = false;
    while (stream && !found && fgets(line, LINE_BYTES, stream))
        found = strncmp(line, prefix, strlen(prefix)) == 0;
    if (stream) fclose(stream);
    if (!found) return "";
    line[strcspn(line, "\n")] = '\0';
    return line + strlen(prefix);
}

static int64_t limit_by(int64_t cpus, int64_t quota, int64_t period) {
    return quota > 0 && period > 0 ? int_min(cpus, ceil_div(quota, period)) : cpus;
}

static int64_t limit_by_cgroup_v1(int64_t cpus) {
    char line[LINE_BYTES];
    int64_t quota = strtoll(read_line(line, "/sys/fs/cgroup/cpu/cpu.cfs_quota_us", ""), NULL, 10);
    return limit_by(cpus, quota,
                    strtoll(read_line(line, "/sys/fs/cgroup/cpu/cpu.cfs_period_us", ""), NULL, 10));
}

/* Any group from ours up to the root may set the quota. */
static int64_t limit_by_cgroup_v2(int64_t cpus) {
    char own[LINE_BYTES], line[LINE_BYTES], path[PATH_MAX], *period;
    const char *group = read_line(own, "/proc/self/cgroup", "0::");
    for (int length = (int)strlen(group); length >= 0; length--) {
        if (group[length] != '/' && group[length] != '\0') continue;
        snprintf(path, sizeof path, "/sys/fs/cgroup%.*s/cpu.max", length, group);
        int64_t quota = strtoll(read_line(line, path, ""), &period, 10);
        cpus = limit_by(cpus, quota, strtoll(period, NULL, 10));
    }
    return cpus;
}

int available_cpus(void) {
    cpu_set_t allowed;
    int64_t cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                       ? CPU_COUNT(&allowed)
                       : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)int_max(1, int_min(limit_by_cgroup_v2(limit_by_cgroup_v1(cpus)), POOL_MAX_THREADS));
}
