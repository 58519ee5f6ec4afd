/* The system's C compiler. */
#ifndef PLIANT_COMPILE_TOOLCHAIN_H
#define PLIANT_COMPILE_TOOLCHAIN_H

#include "base/text.h"

/* Builds `source` with `flags` (NULL-terminated), and appends the shared library's bytes. Returns
 * PLI_ERROR_UNSUPPORTED if there is no compiler, or the application forbids running one. */
pli_status toolchain_build(const text_buffer *source, const char *const *flags,
                           text_buffer *library);

/* Appends the code generation flags that every build uses, then `flags`, each after a space. */
void toolchain_print_flags(text_buffer *out, const char *const *flags);

/* Appends text that identifies the compiler and changes when it is upgraded, without running it. */
void toolchain_print_identity(text_buffer *out);

const char *toolchain_compiler(void);

#endif
