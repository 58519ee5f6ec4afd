/* How keys and values are rounded for a cache. */
#include "nn/kv/graph.h"

enum { LARGEST_CODE = 127 };

/* A head of zeros divides 0 by 0, and a cast makes that NaN 0. A head that is not finite has a
 * scale that is not, so it comes back as NaN. */
pli_value *kv_quantize(pli_value *x, pli_value **scales) {
    x = pli_cast(x, PLI_F32);
    *scales = pli_div(pli_unsqueeze(pli_amax(pli_abs(x), -1), -1),
                      pli_float(pli_graph_of(x), LARGEST_CODE));
    return pli_cast(pli_round(pli_div(x, *scales)), PLI_I8);
}

pli_value *kv_dequantize(pli_value *x, pli_value *scales) {
    return scales ? pli_mul(pli_cast(x, PLI_F32), scales) : x;
}

pli_value *pli_kv_round(pli_value *x, pli_dtype dtype) {
    if (!x) return NULL;
    if (!kv_can_hold(dtype) || !dtype_is_real(pli_dtype_of(x)) || pli_rank(x) < 1)
        return pli_graph_fail(pli_graph_of(x), "pli_kv_round: x must be floats with an axis for "
                                               "the head size, and the dtype a float or i8");
    pli_value *scales = NULL,
              *rounded = dtype == PLI_I8 ? kv_quantize(x, &scales) : pli_cast(x, dtype);
    rounded = pli_cast(kv_dequantize(rounded, scales), PLI_F32);
    x = pli_cast(x, PLI_F32);
    /* The two are within a factor of 2 of each other, or one is 0, so their difference is exact. */
    return pli_add(x, pli_stop_gradient(pli_sub(rounded, x)));
}
