/* Penalties, masks, and the random number of each step. */
#include "lm/generate/sampler.h"

#include "base/scalar.h"

#include <math.h>
#include <string.h>

enum { MASK_BITS = 32 };

static int mask_words(int vocabulary) { return (int)ceil_div(vocabulary, MASK_BITS); }

pli_status token_sampler_init(token_sampler *sampler, int vocabulary, arena *memory) {
    *sampler =
        (token_sampler){.vocabulary = vocabulary,
                        .counts = ARENA_NEW(memory, int32_t, vocabulary),
                        .mask = ARENA_NEW(memory, uint32_t, mask_words(vocabulary)),
                        .logprobs = ARENA_NEW(memory, float, vocabulary),
                        .scratch = arena_alloc(memory, 1, pli_row_scratch_bytes(vocabulary))};
    bool made = sampler->counts && sampler->mask && sampler->logprobs && sampler->scratch;
    return made ? PLI_OK : PLI_ERROR_MEMORY;
}

/* Penalizes each distinct token once. */
static void penalize_each(int32_t *counts, float *logits, const int32_t *ids, size_t count,
                          logit_penalties by) {
    if (by.repetition == 1 && by.presence == 0 && by.frequency == 0) return;
    for (size_t i = 0; i < count; i++) counts[ids[i]]++;
    for (size_t i = 0; i < count; i++) {
        if (counts[ids[i]] == 0) continue;
        float *logit = &logits[ids[i]];
        *logit = *logit < 0 ? *logit * by.repetition : *logit / by.repetition;
        *logit -= by.frequency * (float)counts[ids[i]] + by.presence;
        counts[ids[i]] = 0;
    }
}

void token_sampler_penalize(token_sampler *sampler, float *logits, const logit_penalties *penalties,
                            const pli_tokens *row, size_t given) {
    for (int i = 0; i < penalties->bias_count; i++)
        logits[penalties->biases[i].id] += penalties->biases[i].bias;
    penalize_each(sampler->counts, logits, row->ids, row->count,
                  (logit_penalties){.repetition = penalties->repetition});
    penalize_each(sampler->counts, logits, row->ids + given, row->count - given,
                  (logit_penalties){.repetition = 1,
                                    .presence = penalties->presence,
                                    .frequency = penalties->frequency});
}

void token_sampler_reset_mask(token_sampler *sampler) {
    memset(sampler->mask, 0xff, (size_t)mask_words(sampler->vocabulary) * sizeof *sampler->mask);
}

void token_sampler_apply_mask(const token_sampler *sampler, float *logits) {
    for (int id = 0; id < sampler->vocabulary; id++)
        if (!(sampler->mask[id / MASK_BITS] >> id % MASK_BITS & 1)) logits[id] = -INFINITY;
}

pli_status token_sampler_normalize(token_sampler *sampler, float *logits, size_t tokens) {
    pli_status status = pli_log_softmax_row(logits, sampler->vocabulary, sampler->scratch);
    return status == PLI_ERROR_ARGUMENT ? token_sampler_fail(tokens) : status;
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
