/* How much of the machine this process may use. */
#ifndef PLIANT_BASE_MACHINE_H
#define PLIANT_BASE_MACHINE_H

#include "pliant.h"

/* Bytes of memory and swap, within the limits of the process's cgroup. `root` is "", except that
 * tests pass a folder with a fake proc and sys. */
int64_t machine_memory(const char *root);

#endif
