/* Choosing an instruction set. */
#include "kernels/isa.h"

#include "base/error.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
/* These live here because they must be built for the oldest CPU. */
bool cpu_has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool cpu_has_avx512(void) {
    return cpu_has_avx2() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw");
}
#endif

static bool runs_here(const isa *set) { return !set->supported || set->supported(); }

const isa *isa_select(void) {
    const char *wanted = getenv("PLIANT_ISA");
    for (const isa *const *set = all_isas; *set; set++)
        if (runs_here(*set) && (!wanted || !*wanted || strcmp(wanted, (*set)->name) == 0))
            return *set;
    text_buffer choices = {0};
    for (const isa *const *set = all_isas; *set; set++)
        if (runs_here(*set))
            text_printf(&choices, "%s%s", choices.length ? ", " : "", (*set)->name);
    pli_fail(PLI_ERROR_UNSUPPORTED, "PLIANT_ISA is \"%s\", but this build on this CPU offers: %s",
             wanted, text_string(&choices));
    text_free(&choices);
    return NULL;
}

const char *pli_isa(void) {
    const isa *set = isa_select();
    return set ? set->name : NULL;
}

bool pli_has_matrix_unit(void) {
    const isa *set = isa_select();
    return set && set->unit;
}
