/* An image is a serialised plan. It is embedded in the program's generated code. */
#ifndef PLIANT_RUNTIME_IMAGE_H
#define PLIANT_RUNTIME_IMAGE_H

#include "runtime/plan.h"

/* The version covers all that an export relies on: the image's fields, the values of the enums in
 * it, the operands of kernels, kernel_call and the stored layouts. Every released version must stay
 * readable. */
enum { IMAGE_VERSION = 2 };

/* Generated code defines one of these. The layout never changes. */
struct pli_exported {
    const char *image;
    uint64_t image_bytes;
    kernel_function *const *kernels;
};

/* Appends the image of a plan whose nests have been emitted. */
void image_write(text_buffer *out, const pli_program *plan);

/* Reads a plan, which can run once image_link has given it its kernels. Errors start with
 * `origin`. */
pli_program *image_read(const char *origin, const device *on, const void *image, size_t bytes);

void image_link(pli_program *plan, kernel_function *const *kernels);

#endif
