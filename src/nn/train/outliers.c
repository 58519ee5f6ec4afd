/* Counting the non-finite and huge values that a diverged run leaves in a train state. */
#include "base/error.h"
#include "nn/train/train_state.h"

#include <float.h>
#include <math.h>

static pli_status count_beyond(pli_store *store, const char *name, double limit, int64_t *count) {
    pli_tensor view;
    TRY(pli_store_view(store, name, &view));
    const int64_t elements = pli_tensor_count(&view);
    int64_t within = 0;
    if (view.dtype == PLI_F32) {
        const float *values = view.data, bound = (float)fmin(limit, FLT_MAX);
        for (int64_t i = 0; i < elements; i++) within += fabsf(values[i]) <= bound;
    } else {
        const double *values = view.data, bound = fmin(limit, DBL_MAX);
        for (int64_t i = 0; i < elements; i++) within += fabs(values[i]) <= bound;
    }
    pli_store_end_view(store, name);
    *count += elements - within;
    return PLI_OK;
}

pli_status pli_train_state_count_outliers(const pli_train_state *state, double limit,
                                          int64_t *count) {
    TRY(state_check(state));
    if (!count) return FAIL(PLI_ERROR_ARGUMENT, "the place for the count is NULL");
    if (!(limit >= 0))
        return FAIL(PLI_ERROR_ARGUMENT, "the limit must be 0 or more, not %g", limit);
    *count = 0;
    /* Until the first update the moments are all zero. */
    bool has_moments = state->counters[COUNTER_UPDATES]->integer > 0;
    for (int i = 0; i < state->parameters.count; i++) {
        const parameter *item = &state->parameters.items[i];
        if (item->role != PLI_TRAINED) continue;
        pli_tensor stored;
        TRY(pli_store_describe(state->store, item->name, &stored));
        if (stored.dtype != item->dtype)
            return FAIL(PLI_ERROR_ARGUMENT, "%s was added as %s, but the store now holds %s",
                        item->name, item->type, pli_dtype_name(stored.dtype));
        TRY(count_beyond(state->store, item->name, limit, count));
        for (int m = 0; has_moments && m < MAX_MOMENTS && item->moments[m]; m++)
            TRY(count_beyond(state->private_store, item->moments[m], INFINITY, count));
    }
    return PLI_OK;
}
