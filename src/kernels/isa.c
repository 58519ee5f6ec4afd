/* Detects the CPU's features and chooses an instruction set. */
#include "kernels/isa.h"

#include "base/error.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

/* These tests run on every CPU, so they cannot be in a file that is built with AVX flags. */
bool cpu_has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool cpu_has_avx512(void) {
    return cpu_has_avx2() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw");
}

bool cpu_has_avx512_bf16(void) { return cpu_has_avx512() && __builtin_cpu_supports("avx512bf16"); }

/* AMD's cores issue vdpbf16ps as often as a multiply-add, so it does twice the work. Intel's issue
 * it at most half as often. */
bool cpu_has_fast_avx512_bf16(void) { return __builtin_cpu_is("amd"); }

/* Zen 5 reads half as fast again that way. Earlier Zens and Intel's cores are faster with several
 * streams. The answer is cached, since CPUID is slow in a virtual machine. */
bool cpu_prefers_one_stream(void) {
    enum { ZEN_5 = 0x1a };
    static atomic_int known = -1;
    if (known < 0) {
        unsigned version, unused[3];
        __cpuid(1, version, unused[0], unused[1], unused[2]);
        const unsigned family = (version >> 8 & 15) + (version >> 20 & 255);
        known = __builtin_cpu_is("amd") && family >= ZEN_5;
    }
    return known;
}

static bool amx_is_usable;

static void ask_for_amx(void) {
    enum {
        AMX_BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25, /* CPUID leaf 7, EDX */
        TILE_CONFIG_STATE = 17,
        TILE_DATA_STATE = 18,
        TILE_STATES = 1 << TILE_CONFIG_STATE | 1 << TILE_DATA_STATE, /* in XCR0 */
        REQUEST_STATE_PERMISSION = 0x1023,
    };
    unsigned eax, ebx, ecx, edx;
    if (!cpu_has_avx512_bf16() || !__builtin_cpu_supports("avx512vnni")) return;
    __cpuid_count(7, 0, eax, ebx, ecx, edx);
    if ((edx & AMX_BF16_TILE_INT8) != AMX_BF16_TILE_INT8) return;
    __asm__("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    amx_is_usable = (eax & TILE_STATES) == TILE_STATES &&
                    syscall(SYS_arch_prctl, REQUEST_STATE_PERMISSION, TILE_DATA_STATE) == 0;
}

/* The permission holds for all threads, and for children after a fork. */
bool cpu_has_amx(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_for_amx);
    return amx_is_usable;
}
#endif

static bool runs_here(const isa *set) { return !set->supported || set->supported(); }

static bool is_wanted(const isa *set, const char *name) {
    return name && *name ? strcmp(name, set->name) == 0 : !set->pays || set->pays();
}

const isa *isa_select(void) {
    const char *wanted = getenv("PLIANT_ISA");
    for (const isa *const *set = all_isas; *set; set++)
        if (is_wanted(*set, wanted) && runs_here(*set)) return *set;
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
