/* The system's C compiler. */
#ifndef PLIANT_COMPILE_TOOLCHAIN_H
#define PLIANT_COMPILE_TOOLCHAIN_H

#include "base/text.h"

/* Builds `source` with `flags` (NULL-terminated), and appends the shared library's bytes. If there
 * is no compiler that may be started, that is PLI_ERROR_UNSUPPORTED. */
pli_status toolchain_build(const text_buffer *source, const char *const *flags,
                           text_buffer *library);

/* Appends the flags that shape the code of every build, and these, each after a space. */
void toolchain_print_flags(text_buffer *out, const char *const *flags);

/* Appends what tells this compiler from another, or from itself before an upgrade, without starting
 * it. */
void toolchain_print_identity(text_buffer *out);

const char *toolchain_compiler(void);

#endif
