/* The system's C compiler. */
#ifndef PLIANT_COMPILE_TOOLCHAIN_H
#define PLIANT_COMPILE_TOOLCHAIN_H

#include "base/text.h"

/* Builds `source` with `flags` (NULL-terminated) and loads it, for dlsym and dlclose. If there is
 * no compiler to start, that is no failure, and *library is NULL. */
pli_status toolchain_load(const text_buffer *source, const char *const *flags, void **library);

const char *toolchain_compiler(void);

#endif
