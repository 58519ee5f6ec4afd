/* The table of safetensors dtypes. It includes dtypes that Pliant lacks, so that their tensors'
 * sizes can be checked. */
#include "formats/safetensors.h"

#include "base/memory.h"

#include <string.h>

static const safetensors_dtype dtypes[] = {
    {"BOOL", 8, PLI_BOOL},
    {"I32", 32, PLI_I32},
    {"I64", 64, PLI_I64},
    {"F16", 16, PLI_F16},
    {"BF16", 16, PLI_BF16},
    {"F32", 32, PLI_F32},
    {"F64", 64, PLI_F64},
    {"U8", 8, PLI_U8},
    {"I8", 8, PLI_I8},
    {"U16", 16, PLI_U16},
    {"I16", 16, PLI_I16},
    {"U32", 32, PLI_U32},
    {"U64", 64, PLI_U64},
    {"C64", 64, PLI_NO_DTYPE},
    {"F4", 4, PLI_NO_DTYPE},
    {"F6_E2M3", 6, PLI_NO_DTYPE},
    {"F6_E3M2", 6, PLI_NO_DTYPE},
    {"F8_E4M3", 8, PLI_NO_DTYPE},
    {"F8_E5M2", 8, PLI_NO_DTYPE},
    {"F8_E8M0", 8, PLI_NO_DTYPE},
};

const safetensors_dtype *safetensors_dtype_named(const char *name) {
    for (int i = 0; i < COUNT_OF(dtypes); i++)
        if (strcmp(name, dtypes[i].name) == 0) return &dtypes[i];
    return NULL;
}

const char *safetensors_dtype_name(pli_dtype dtype) {
    for (int i = 0; i < COUNT_OF(dtypes); i++)
        if (dtypes[i].dtype == dtype) return dtypes[i].name;
    return NULL;
}
