/* The kernels' routines for one row of logits, for a host that runs its own decoding loop. */
#include "kernels/logits.h"
#include "base/error.h"
#include "base/options.h"

#include <string.h>

static pli_status check_row(const char *function, const float *logits, int classes,
                            const void *scratch) {
    if (!logits || !scratch)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: the logits or the scratch is NULL", function);
    if (classes >= 1 && classes <= MAX_CLASSES) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%s: there must be from 1 to %d classes, not %d", function,
                MAX_CLASSES, classes);
}

static pli_status refuse_logits(const char *function) {
    return FAIL(PLI_ERROR_ARGUMENT, "%s: the logits hold NaN, or their greatest is not finite",
                function);
}

size_t pli_row_scratch_bytes(int classes) {
    return (size_t)row_scratch_floats(int_max(classes, 0)) * sizeof(float);
}

pli_status pli_sample_row(const float *logits, int classes, const pli_sampling *sampling,
                          double draw, void *scratch, int *choice) {
    pli_sampling settings;
    TRY(check_row("pli_sample_row", logits, classes, scratch));
    TRY(options_read(&settings, sizeof settings, sampling, "pli_sampling"));
    if (!choice) return FAIL(PLI_ERROR_ARGUMENT, "pli_sample_row: the choice is NULL");
    if (!(draw >= 0 && draw < 1))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_sample_row: the draw must be in [0, 1), not %g", draw);
    int chosen = sample_row(logits, classes, &settings, draw, scratch);
    if (chosen < 0) return refuse_logits("pli_sample_row");
    *choice = chosen;
    return PLI_OK;
}

pli_status pli_log_softmax_row(float *logits, int classes, void *scratch) {
    TRY(check_row("pli_log_softmax_row", logits, classes, scratch));
    const isa *set = isa_select();
    if (!set) return pli_last_status();
    memcpy(scratch, logits, (size_t)classes * sizeof *logits);
    softmax_normalizer normalizer = exponentiate_logits(set, scratch, classes);
    if (!isfinite(normalizer.log_sum)) return refuse_logits("pli_log_softmax_row");
#pragma omp simd
    for (int i = 0; i < classes; i++) logits[i] = class_log_prob(normalizer, logits[i]);
    return PLI_OK;
}
