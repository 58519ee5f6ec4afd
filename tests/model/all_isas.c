/* Replaces src/kernels/all_isas.c in tests. The model comes last, so it is chosen only by name. */
#include "kernels/integer_isa.h"

extern const isa modelled_isa_amx;
extern const integer_isa modelled_integer_amx, modelled_integer_avx512_vnni,
    modelled_integer_avx_vnni;

static isa amx_model;

/* Tests compare all of a set's integer kernels, so this list has each modelled kind, and then real
 * AVX2. */
static integer_isa models[3];
static const integer_isa *const integers[] = {models, models + 1, models + 2, &integer_avx2};

__attribute__((constructor)) static void describe_model(void) {
    amx_model = modelled_isa_amx;
    amx_model.name = "amx-model";
    amx_model.supported = isa_avx2.supported;
    amx_model.compiler_flags = isa_avx2.compiler_flags;
    amx_model.integers = integers;
    models[0] = modelled_integer_amx;
    models[1] = modelled_integer_avx512_vnni;
    models[2] = modelled_integer_avx_vnni;
    for (int i = 0; i < 3; i++) models[i].supported = isa_avx2.supported;
}

const isa *const all_isas[] = {&isa_amx, &isa_avx512, &isa_avx2, &isa_portable, &amx_model, NULL};
