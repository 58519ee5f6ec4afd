/* The repetition penalty, and the random number of each step. */
#include "lm/generate/sampler.h"

#include "base/scalar.h"

#include <math.h>

pli_status token_sampler_init(token_sampler *sampler, int vocabulary, arena *memory) {
    *sampler =
        (token_sampler){.vocabulary = vocabulary,
                        .penalized = ARENA_NEW(memory, bool, vocabulary),
                        .scratch = arena_alloc(memory, 1, pli_row_scratch_bytes(vocabulary))};
    return sampler->penalized && sampler->scratch ? PLI_OK : PLI_ERROR_MEMORY;
}

void token_sampler_penalize(token_sampler *sampler, float *logits, float penalty,
                            const int32_t *history, size_t count) {
    if (penalty == 1) return;
    for (size_t i = 0; i < count; i++) {
        float *logit = &logits[history[i]];
        if (!sampler->penalized[history[i]])
            *logit = *logit < 0 ? *logit * penalty : *logit / penalty;
        sampler->penalized[history[i]] = true;
    }
    for (size_t i = 0; i < count; i++) sampler->penalized[history[i]] = false;
}

bool token_sampler_has_no_choice(const token_sampler *sampler, const float *logits) {
    for (int i = 0; i < sampler->vocabulary; i++)
        if (logits[i] != -INFINITY) return false;
    return true;
}

pli_status token_sampler_fail(size_t tokens) {
    return pli_fail(PLI_ERROR_FORMAT,
                    "the logits after %zu tokens are not finite: the weights are damaged, or "
                    "overflow in f16",
                    tokens);
}

double token_sampler_draw(uint64_t seed, size_t step) {
    return (double)((uint64_t)random_bits((int64_t)seed, (int64_t)step) >> 11) * 0x1p-53;
}
