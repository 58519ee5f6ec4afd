/* The precisions that --weights names, and the arithmetic that bounds each. */
#include "bench.h"

#include "base/memory.h"

#include <string.h>

static bool look_up(precision *kind) {
    static const pli_dtype dtypes[] = {PLI_F32, PLI_BF16, PLI_F16};
    for (int i = 0; i < COUNT_OF(dtypes); i++)
        if (strcmp(kind->name, pli_dtype_name(dtypes[i])) == 0) return (kind->dtype = dtypes[i]);
    kind->mixed = strcmp(kind->name, "Q4_K_M") == 0;
    const char *wanted = kind->mixed ? "Q4_K" : kind->name, *name;
    while ((name = pli_quantization_name(++kind->quantization))) {
        if (strcmp(name, wanted) != 0) continue;
        pli_quantization_info info = {.size = sizeof info};
        must(!pli_quantization_get_info(kind->quantization, &info));
        kind->from_gguf = info.gguf_type >= 0;
        return true;
    }
    return false;
}

bool precision_next(const char **list, precision *kind) {
    if (!*list) return false;
    int length = (int)strcspn(*list, ",");
    *kind = (precision){0};
    snprintf(kind->name, sizeof kind->name, "%.*s", length, *list);
    must(!length || look_up(kind) ||
         !pli_fail(PLI_ERROR_ARGUMENT, "%.*s is not a type of weights", length, *list));
    *list = (*list)[length] ? *list + length + 1 : NULL;
    return true;
}

const char *precisions_chosen(const bench_options *options, const char *usual) {
    return options->weights ? options->weights : options->model ? "" : usual;
}

bool runs_on_amx(void) { return strcmp(pli_isa(), "amx") == 0; }

arithmetic_ceiling ceiling_for(const char *compute) {
    if (strcmp(compute, "f32") != 0 && runs_on_amx())
        return (arithmetic_ceiling){"matrix unit's rate", pli_measure_matrix_flops, true};
    return (arithmetic_ceiling){"FMA rate", pli_measure_flops, false};
}
