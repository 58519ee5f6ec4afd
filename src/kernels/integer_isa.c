/* Detects the CPU's integer dot-product instructions. This file is built without their flags, so
 * that it runs on every CPU. */
#include "kernels/integer_isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <stdatomic.h>

/* Some compilers' __builtin_cpu_supports lacks AVX-VNNI. The answer is cached, since CPUID is slow
 * in a virtual machine. */
bool cpu_has_avx_vnni(void) {
    static atomic_int known = -1;
    unsigned features, unused[3];
    if (known < 0)
        known = __get_cpuid_count(7, 1, &features, unused, unused + 1, unused + 2) &&
                (features & bit_AVXVNNI);
    return known;
}

bool cpu_has_avx512_vnni(void) { return __builtin_cpu_supports("avx512vnni"); }
#elif defined(__aarch64__)
#include <sys/auxv.h>

bool cpu_has_neon_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

const char *pli_integer_isa(void) {
    const isa *set = isa_select();
    return set ? integer_isa_of(set)->name : NULL;
}
