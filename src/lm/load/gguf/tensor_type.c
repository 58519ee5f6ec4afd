/* From a type's number to its name and its blocks. The core describes the quantised types. */
#include "lm/load/gguf/tensor_type.h"

#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>

/* The types that have no pli_quantization: floats, and those that Pliant lacks. */
static const struct {
    const char *name;
    pli_dtype dtype;
} others[] = {
    [0] = {"F32", PLI_F32},        [1] = {"F16", PLI_F16},        [30] = {"BF16", PLI_BF16},
    [4] = {.name = "Q4_2"},        [5] = {.name = "Q4_3"},        [9] = {.name = "Q8_1"},
    [10] = {.name = "Q2_K"},       [11] = {.name = "Q3_K"},       [15] = {.name = "Q8_K"},
    [16] = {.name = "IQ2_XXS"},    [17] = {.name = "IQ2_XS"},     [18] = {.name = "IQ3_XXS"},
    [19] = {.name = "IQ1_S"},      [21] = {.name = "IQ3_S"},      [22] = {.name = "IQ2_S"},
    [24] = {.name = "I8"},         [25] = {.name = "I16"},        [26] = {.name = "I32"},
    [27] = {.name = "I64"},        [28] = {.name = "F64"},        [29] = {.name = "IQ1_M"},
    [31] = {.name = "Q4_0_4_4"},   [32] = {.name = "Q4_0_4_8"},   [33] = {.name = "Q4_0_8_8"},
    [34] = {.name = "TQ1_0"},      [35] = {.name = "TQ2_0"},      [36] = {.name = "IQ4_NL_4_4"},
    [37] = {.name = "IQ4_NL_4_8"}, [38] = {.name = "IQ4_NL_8_8"}, [39] = {.name = "MXFP4"},
    [40] = {.name = "NVFP4"},      [41] = {.name = "Q1_0"},       [42] = {.name = "Q2_0"},
    [43] = {.name = "F8_E4M3"},
};

static pli_quantization_info info_of(pli_quantization quantization) {
    pli_quantization_info info = {.size = sizeof info};
    if (pli_quantization_get_info(quantization, &info) != PLI_OK) info.gguf_type = -1;
    return info;
}

gguf_tensor_type gguf_tensor_type_of(uint32_t number) {
    gguf_tensor_type type = {0};
    for (pli_quantization each = PLI_QUANTIZATION_NONE + 1; pli_quantization_name(each); each++) {
        pli_quantization_info info = info_of(each);
        if (info.gguf_type != (int64_t)number) continue;
        type = (gguf_tensor_type){"", each, PLI_F32, info.block_weights, info.block_bytes};
        snprintf(type.name, sizeof type.name, "%s", pli_quantization_name(each));
        return type;
    }
    if (number >= COUNT_OF(others) || !others[number].name) {
        snprintf(type.name, sizeof type.name, "number %" PRIu32, number);
        return type;
    }
    snprintf(type.name, sizeof type.name, "%s", others[number].name);
    type.dtype = others[number].dtype;
    if (type.dtype) type.block_weights = 1;
    if (type.dtype) type.block_bytes = (int)pli_dtype_size(type.dtype);
    return type;
}

void gguf_tensor_type_list(text_buffer *out) {
    for (int i = 0; i < COUNT_OF(others); i++)
        if (others[i].dtype) text_printf(out, "%s%s", i ? ", " : "", others[i].name);
    for (pli_quantization each = PLI_QUANTIZATION_NONE + 1; pli_quantization_name(each); each++)
        if (info_of(each).gguf_type >= 0) text_printf(out, ", %s", pli_quantization_name(each));
}
