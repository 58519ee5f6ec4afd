/* What the compiler needs of a device. runtime/device.h has the other half: running a program. */
#ifndef PLIANT_COMPILE_TARGET_H
#define PLIANT_COMPILE_TARGET_H

#include "runtime/device.h"

typedef struct compilation compilation;

typedef struct {
    const char *name; /* as in PLIANT_DEVICE */
    const device *runtime;

    /* Finds the device and its libraries, or says what is missing. NULL if it is always there. */
    pli_status (*open)(void);

    /* Whether the device has a kernel for this result of the op, with a bit in `operands` for each
     * one that is given. If not, the result is expanded to its definition. NULL means that it has
     * every kernel. */
    bool (*has_kernel)(kernel_id id, uint32_t operands, int result);

    /* The last two passes. `emit` fills the compilation's `code`, and `build` its `library`. */
    pli_status (*emit)(compilation *c);
    pli_status (*build)(compilation *c);

    /* For the program cache: print_identity appends what a built library depends on besides the
     * graph, and `load` loads a cached library. */
    void (*print_identity)(text_buffer *out, const isa *set);
    pli_program *(*load)(const char *origin, const char *library, size_t bytes);
} compile_target;

extern const compile_target cpu_target, cuda_target;

/* Chooses the target from the options or from PLIANT_DEVICE, and opens it. NULL on an error. */
const compile_target *target_choose(const pli_compile_options *options);

#endif
