/* Looking through a train state for the values that divergence leaves. */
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
        const float *values = view.data, most = (float)fmin(limit, FLT_MAX);
        for (int64_t i = 0; i < elements; i++) within += fabsf(values[i]) <= most;
    } else {
        const double *values = view.data, most = fmin(limit, DBL_MAX);
        for (int64_t i = 0; i < elements; i++) within += fabs(values[i]) <= most;
    }
    pli_store_end_view(store, name);
    *count += elements - within;
    return PLI_OK;
}

pli_status pli_train_state_count_outliers(const pli_train_state *state, double limit,
                                          int64_t *count) {
    TRY(state_check(state));
    if (!count) return FAIL(PLI_ERROR_ARGUMENT, "the place for the count is NULL");
    *count = 0;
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
        for (int m = 0; has_moments && m < MOST_MOMENTS && item->moments[m]; m++)
            TRY(count_beyond(state->private_store, item->moments[m], INFINITY, count));
    }
    return PLI_OK;
}
