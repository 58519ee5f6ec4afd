/* The list of formats, and what the public API says of each. */
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "kernels/formats/format.h"

// clang-format off
#define FORMATS(X) \
    X(INT8, int8) \
    X(INT4, int4) \
    X(Q8_0, q8_0) \
    X(Q4_0, q4_0) \
    X(Q4_1, q4_1) \
    X(Q5_0, q5_0) \
    X(Q5_1, q5_1) \
    X(Q4_K, q4_k) \
    X(Q5_K, q5_k) \
    X(Q6_K, q6_k) \
    X(IQ4_NL, iq4_nl) \
    X(IQ4_XS, iq4_xs)
// clang-format on

#define DECLARE(id, file) extern const format_definition format_##file;
#define LIST(id, file) [PLI_QUANTIZATION_##id] = &format_##file,

FORMATS(DECLARE)

const format_definition *format_find(pli_quantization quantization) {
    static const format_definition *const formats[] = {FORMATS(LIST)};
    return (unsigned)quantization < COUNT_OF(formats) ? formats[quantization] : NULL;
}

const char *pli_quantization_name(pli_quantization quantization) {
    const format_definition *format = format_find(quantization);
    return format ? format->name : NULL;
}

pli_status pli_quantization_get_info(pli_quantization quantization, pli_quantization_info *info) {
    const format_definition *format = format_find(quantization);
    if (!format) return FAIL(PLI_ERROR_ARGUMENT, "%d is no quantization", (int)quantization);
    pli_quantization_info known = {.bits = bits_per_weight(format->layout),
                                   .gguf_type = format->decode ? format->gguf_type : -1,
                                   .block_weights = (int)superblock_depth(format->layout),
                                   .block_bytes = format->gguf_bytes};
    return options_write(info, &known, sizeof known, "pli_quantization_info");
}
