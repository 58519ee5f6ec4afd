/* The memory that a caller-owned cache will take, from its layers or a program's. */
#include "base/error.h"
#include "base/options.h"
#include "nn/kv/cache.h"

#include <math.h>

static double pages_of_a_row(const kv_tensor *tensor, const pli_kv_sizes *sizes) {
    /* During a call, a row has its old state and its new one. */
    if (tensor->kind == KV_STATES) return 2.0 + sizes->snapshots;
    double kept = (double)sizes->length;
    /* Beside the window are this call's tokens, and the last call's, which can still be undone. */
    if (tensor->window && sizes->chunk)
        kept = fmin(kept, (double)tensor->window + 2 * (double)sizes->chunk + KV_PAGE_TOKENS - 2);
    return ceil(kept / KV_PAGE_TOKENS);
}

static pli_status read_sizes(pli_kv_sizes *chosen, const pli_kv_sizes *sizes) {
    TRY(options_read(chosen, sizeof *chosen, sizes, "pli_kv_sizes"));
    if (chosen->rows < 0 || chosen->length < 0 || chosen->chunk < 0 || chosen->snapshots < 0)
        return FAIL(PLI_ERROR_ARGUMENT, "every field of pli_kv_sizes must be 0 or more");
    return PLI_OK;
}

pli_status pli_kv_cache_estimate(const pli_kv_cache *cache, const pli_kv_sizes *sizes,
                                 int64_t *bytes) {
    pli_kv_sizes chosen;
    TRY(kv_cache_check(cache));
    TRY(read_sizes(&chosen, sizes));
    if (!bytes) return FAIL(PLI_ERROR_ARGUMENT, "the place for the result is NULL");
    double total = 0;
    for (int i = 0; i < cache->layers.tensors.count; i++) {
        const kv_tensor *tensor = cache->layers.tensors.items[i];
        total += pages_of_a_row(tensor, &chosen) * (double)kv_page_bytes(tensor);
    }
    *bytes = kv_clamp_bytes((double)chosen.rows * total);
    return PLI_OK;
}

pli_status pli_kv_cache_bytes(const pli_explanation *explanation, const pli_kv_sizes *sizes,
                              int64_t *bytes) {
    pli_kv_sizes chosen;
    TRY(read_sizes(&chosen, sizes));
    if (!explanation || !bytes)
        return FAIL(PLI_ERROR_ARGUMENT, "the explanation or the place for the result is NULL");
    double total = 0;
    const char *name, *type;
    for (int i = 0; pli_explanation_state(explanation, i, &name, &type); i++) {
        kv_tensor tensor;
        if (!kv_tensor_from_name(name, &tensor)) continue;
        kv_tensor_read_type(type, &tensor);
        TRY(kv_tensor_check(&tensor, "program"));
        double pages = (double)chosen.rows * pages_of_a_row(&tensor, &chosen) + 1;
        total += pages * (double)kv_page_bytes(&tensor);
    }
    *bytes = kv_clamp_bytes(total);
    return PLI_OK;
}
