/* Sampling in a few passes over the vocabulary, with no sort. */
#include "lm/generate/sampler.h"

#include "base/scalar.h"

#include <math.h>

pli_status token_sampler_init(token_sampler *sampler, int vocabulary, arena *memory) {
    *sampler = (token_sampler){.vocabulary = vocabulary,
                               .penalized = ARENA_NEW(memory, bool, vocabulary),
                               .ids = ARENA_NEW(memory, int32_t, vocabulary),
                               .weights = ARENA_NEW(memory, float, vocabulary)};
    return sampler->penalized && sampler->ids && sampler->weights ? PLI_OK : PLI_ERROR_MEMORY;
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

/* The first of the greatest logits, or -1. Only the block that holds it is searched one by one. */
static int32_t find_best(const float *logits, int count) {
    enum { BLOCK = 512 };
    float best = -INFINITY;
    int best_start = 0, unordered = 0;
    for (int start = 0, end = 0; start < count; start = end) {
        end = count - start < BLOCK ? count : start + BLOCK;
        float greatest = -INFINITY;
#pragma omp simd reduction(max : greatest) reduction(| : unordered)
        for (int i = start; i < end; i++) {
            greatest = logits[i] > greatest ? logits[i] : greatest;
            unordered |= logits[i] != logits[i];
        }
        if (greatest <= best) continue;
        best = greatest;
        best_start = start;
    }
    if (unordered || isinf(best)) return -1;
    while (logits[best_start] != best) best_start++;
    return best_start;
}

/* An integer that orders as the float does. Adding zero makes -0 and +0 one key. */
static uint32_t order_key(float x) {
    uint32_t bits = f32_bits(x + 0.0F);
    return bits ^ ((0U - (bits >> 31)) | 0x80000000U);
}

typedef struct {
    uint32_t key; /* of the last candidate needed, going from the greatest logit down */
    double above; /* the weight of the candidates with greater keys */
} cutoff;

/* Where the candidates' weights, or with NULL their count, first reach `target`. Each pass fixes
 * the next digit of the key from a histogram. */
static cutoff find_cutoff(const float *logits, const float *weights, int count, double target) {
    enum { DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS };
    cutoff cut = {0};
    for (int known = 0; known < 32; known += DIGIT_BITS) {
        int shift = known + DIGIT_BITS < 32 ? 32 - known - DIGIT_BITS : 0;
        uint32_t known_mask = ~(UINT32_MAX >> known);
        double bins[BINS] = {0};
        for (int i = 0; i < count; i++) {
            uint32_t key = order_key(logits[i]);
            if ((key & known_mask) == cut.key)
                bins[(key & ~known_mask) >> shift] += weights ? weights[i] : 1;
        }
        uint32_t digit = BINS - 1;
        for (; digit > 0 && (bins[digit] == 0 || cut.above + bins[digit] < target); digit--)
            cut.above += bins[digit];
        cut.key |= digit << shift;
    }
    return cut;
}

/* Moves the k greatest logits, and any equal to the last, to the front. Returns their count. */
static int keep_top_k(float *logits, int32_t *ids, int count, int64_t k) {
    uint32_t least = k > 0 && k < count ? find_cutoff(logits, NULL, count, (double)k).key : 0;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (order_key(logits[i]) < least) continue;
        logits[kept] = logits[i];
        ids[kept++] = i;
    }
    return kept;
}

static double total_of(const float *weights, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) total += weights[i];
    return total;
}

/* Zeroes all but the fewest candidates whose share of the weight is at least p. */
static void keep_top_p(const float *logits, float *weights, int count, double p) {
    double target = p * total_of(weights, count);
    cutoff cut = find_cutoff(logits, weights, count, target);
    for (int i = 0; i < count; i++) {
        uint32_t key = order_key(logits[i]);
        if (key == cut.key && (cut.above < target || cut.above == 0))
            cut.above += weights[i];
        else if (key <= cut.key)
            weights[i] = 0;
    }
}

/* The likeliest candidate weighs 1. */
static void keep_min_p(float *weights, int count, float p) {
#pragma omp simd
    for (int i = 0; i < count; i++) weights[i] = weights[i] < p ? 0 : weights[i];
}

/* Zeroes all but the most typical candidates whose share of the weight is at least p, and any tied
 * with the last. A candidate's surprisal is as far from the entropy as its logit is from the mean
 * logit, up to the temperature. It overwrites the logits. */
static void keep_typical(float *logits, float *weights, int count, double p) {
    double total = total_of(weights, count), mean = 0;
    for (int i = 0; i < count; i++)
        if (weights[i] > 0) mean += weights[i] / total * logits[i];
    for (int i = 0; i < count; i++) logits[i] = (float)-fabs(logits[i] - mean);
    uint32_t least = find_cutoff(logits, weights, count, p * total).key;
    for (int i = 0; i < count; i++)
        if (order_key(logits[i]) < least) weights[i] = 0;
}

int32_t token_sampler_choose(token_sampler *sampler, float *logits, const sampling_rules *rules,
                             double draw) {
    int32_t best = find_best(logits, sampler->vocabulary);
    if (best < 0 || rules->temperature == 0) return best;
    float greatest = logits[best], temperature = rules->temperature, *weights = sampler->weights;
    int count = keep_top_k(logits, sampler->ids, sampler->vocabulary, rules->top_k);
#pragma omp simd
    for (int i = 0; i < count; i++) weights[i] = exp_f32((logits[i] - greatest) / temperature);
    if (rules->top_p < 1) keep_top_p(logits, weights, count, rules->top_p);
    if (rules->min_p > 0) keep_min_p(weights, count, rules->min_p);
    if (rules->typical_p < 1) keep_typical(logits, weights, count, rules->typical_p);

    double point = draw * total_of(weights, count), passed = 0;
    for (int i = 0; i < count; i++) {
        passed += weights[i];
        if (passed > point) return sampler->ids[i];
    }
    return best;
}

bool token_sampler_normalize(token_sampler *sampler, float *logits) {
    int count = sampler->vocabulary, best = find_best(logits, count);
    if (best < 0) return false;
    float greatest = logits[best], *weights = sampler->weights;
#pragma omp simd
    for (int i = 0; i < count; i++) weights[i] = exp_f32(logits[i] - greatest);
    float log_total = (float)log(total_of(weights, count));
#pragma omp simd
    for (int i = 0; i < count; i++) logits[i] = logits[i] - greatest - log_total;
    return true;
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
