/* The list of instruction sets. It has a file of its own so that tests can link a longer one, which
 * includes modelled hardware. */
#include "kernels/isa.h"

#if defined(__x86_64__)
const isa *const all_isas[] = {&isa_amx,  &isa_avx512_bf16, &isa_avx512,
                               &isa_avx2, &isa_portable,    NULL};
#elif defined(__aarch64__)
const isa *const all_isas[] = {&isa_neon, &isa_portable, NULL};
#else
const isa *const all_isas[] = {&isa_portable, NULL};
#endif
