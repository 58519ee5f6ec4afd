/* Replaces src/kernels/all_isas.c in tests. Models come last, so are chosen only by name. */
#include "kernels/integer_isa.h"

#include <stdlib.h>
#include <string.h>

extern const isa modelled_isa_amx, modelled_isa_avx512_bf16;
extern const integer_isa modelled_integer_amx, modelled_integer_avx512_vnni,
    modelled_integer_avx_vnni;

static isa amx_model, bf16_model;

/* The two models differ only in their unit's products. So tests of other things save the time of
 * this one, by asking whether a set is supported before they name it. */
static bool bf16_model_is_named(void) {
    const char *wanted = getenv("PLIANT_ISA");
    return cpu_has_avx2() && wanted && strcmp(wanted, bf16_model.name) == 0;
}

/* Tests compare all of a set's integer kernels, so this list has each modelled kind, and then real
 * AVX2. */
static integer_isa models[3];
static const integer_isa *const integers[] = {models, models + 1, models + 2, &integer_avx2};

/* So that every CPU tests both ways of reading. */
static bool reads_unlike_the_cpu(void) { return !cpu_prefers_one_stream(); }

__attribute__((constructor)) static void describe_model(void) {
    amx_model = modelled_isa_amx;
    amx_model.name = "amx-model";
    amx_model.supported = isa_avx2.supported;
    amx_model.compiler_flags = isa_avx2.compiler_flags;
    amx_model.integers = integers;
    amx_model.prefers_one_stream = reads_unlike_the_cpu;
    bf16_model = amx_model;
    bf16_model.name = "avx512-bf16-model";
    bf16_model.supported = bf16_model_is_named;
    bf16_model.unit = modelled_isa_avx512_bf16.unit;
    bf16_model.integers = integers + 1;
    models[0] = modelled_integer_amx;
    models[1] = modelled_integer_avx512_vnni;
    models[2] = modelled_integer_avx_vnni;
    for (int i = 0; i < 3; i++) models[i].supported = isa_avx2.supported;
}

const isa *const all_isas[] = {&isa_amx,      &isa_avx512_bf16, &isa_avx512, &isa_avx2,
                               &isa_portable, &amx_model,       &bf16_model, NULL};
