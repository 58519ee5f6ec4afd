/* Kernels for x86-64 with AVX-512: 32 registers of 16 floats. */
#include "kernels/isa_avx512.h"

#define TILE_ROWS 12
enum { ACCUMULATORS = 32, STRIP_VECTORS = 2 };

#define vec_max _mm512_max_ps
#define vec_stream _mm512_stream_ps
#define finish_streams _mm_sfence

#include "kernels/avx512_transpose.h"
#include "kernels/integer_isa.h"
#include "kernels/matrix_unit.h"
#include "kernels/microkernels.h"

static const char *const flags[] = {
    "-mavx2",     "-mfma",      "-mf16c",     "-mavx512f",
    "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mprefer-vector-width=512",
    NULL};

static const integer_isa *const integers[] = {&integer_amx, &integer_avx512_vnni, &integer_avx2};

const isa isa_avx512 = {.name = "avx512",
                        .supported = cpu_has_avx512,
                        .compiler_flags = flags,
                        .prefers_one_stream = cpu_prefers_one_stream,
                        .integers = integers + 1,
                        MICROKERNELS};

const isa isa_avx512_bf16 = {.name = "avx512-bf16",
                             .supported = cpu_has_avx512_bf16,
                             .pays = cpu_has_fast_avx512_bf16,
                             .compiler_flags = flags,
                             .prefers_one_stream = cpu_prefers_one_stream,
                             .unit = &avx512_bf16,
                             .without_unit = &isa_avx512,
                             .integers = integers + 1,
                             MICROKERNELS};

const isa isa_amx = {.name = "amx",
                     .supported = cpu_has_amx,
                     .compiler_flags = flags,
                     .unit = &amx_bf16,
                     .without_unit = &isa_avx512_bf16,
                     .integers = integers,
                     MICROKERNELS};
