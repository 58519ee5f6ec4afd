/* What the parts of the stand-in share. One lock guards it all. */
#ifndef PLIANT_TESTS_STAND_IN_INTERNAL_H
#define PLIANT_TESTS_STAND_IN_INTERNAL_H

#include "runtime/cuda/api.h"
#include "stand_in.h"

#include <stdbool.h>

#define DECLARE_FUNCTION(result, name, ...) result name(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE_FUNCTION)
NVRTC_FUNCTIONS(DECLARE_FUNCTION)
BLAS_FUNCTIONS(DECLARE_FUNCTION)

extern stand_in_controls stand_in;

_Noreturn void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define EXPECT(condition) ((condition) ? (void)0 : fault("%s: expected %s", __func__, #condition))

void *zeroed(size_t bytes);
bool is_set(const char *variable);

/* ---- driver.c ---- */

/* Holds the lock until the scope ends. A context must be current. */
#define IN_CONTEXT() \
    int held __attribute__((cleanup(leave_driver), unused)) = enter_driver(__func__)
int enter_driver(const char *function);
void leave_driver(const int *held);

/* ---- memory.c ---- */

bool is_device_memory(const void *address);
bool is_pinned(const void *address, size_t bytes);
void expect_live(const void *address, size_t bytes, const char *user); /* within one block */
void expose_device_memory(bool exposed);

/* ---- streams.c ---- */

/* Queues `run` with a copy of `bytes` of arguments. */
void enqueue(CUstream stream, void (*run)(const void *arguments), const void *arguments,
             size_t bytes);
bool is_capturing(void); /* this thread */

/* ---- machine.c ---- */

enum { MOST_BLOCK_THREADS = 1024, DEFAULT_SHARED_BYTES = 48 << 10, SM_86_SHARED_BYTES = 99 << 10 };

typedef struct {
    void (*function)(void *, void *);
    const char *name;
    void *parameters[2];
    unsigned blocks, blocks_y, threads, shared_bytes;
    uintptr_t image_begin, image_end; /* of its module, which holds its constants */
} kernel_launch;

void run_kernel(const kernel_launch *launch);

/* ---- nvrtc.c ---- */

/* The header is followed by a shared library and, with STAND_IN_NVRTC, a real cubin. */
typedef struct {
    char magic[8];
    int architecture;
    size_t library_bytes, real_bytes;
} cubin_header;

#define CUBIN_MAGIC "standin"

void temporary_pattern(char *path, size_t room);

#endif
