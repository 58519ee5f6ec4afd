/* Takes the place of src/kernels/all_isas.c. The model comes last, so only its name chooses it. */
#include "kernels/isa.h"

extern const isa modelled_isa_amx;

static isa amx_model;

__attribute__((constructor)) static void describe_model(void) {
    amx_model = modelled_isa_amx;
    amx_model.name = "amx-model";
    amx_model.supported = isa_avx2.supported;
    amx_model.compiler_flags = isa_avx2.compiler_flags;
}

const isa *const all_isas[] = {&isa_amx, &isa_avx512, &isa_avx2, &isa_portable, &amx_model, NULL};
