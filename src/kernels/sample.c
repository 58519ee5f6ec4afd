/* Sampling in a few passes over the classes, with no sort. The filters apply in the order
 * temperature, top-k, top-p, min-p, typical-p, and the draw walks what is left in class order. */
#include "kernels/logits.h"
#include "kernels/top_k.h"
#include "kernels/unrolling.h"

#include <float.h>
#include <string.h>

/* The first of the greatest logits, or -1 if that is not finite or any is NaN. Only the block that
 * holds it is searched one by one. */
static int find_best(const float *logits, int count) {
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

typedef struct {
    uint32_t key; /* of the last candidate needed, going from the greatest logit down */
    double above; /* the weight of the candidates with greater keys */
} cutoff;

enum { WIDE_DIGIT = 11, NARROW_DIGIT = 4, FEW_CANDIDATES = 256 };

/* Each pass fixes the next `bits` of the key from a histogram. */
INLINE cutoff radix_select(const float *logits, const float *weights, int count, double target,
                           int bits) {
    double bins[1 << WIDE_DIGIT];
    cutoff cut = {0};
    for (int known = 0; known < 32; known += bits) {
        int shift = known + bits < 32 ? 32 - known - bits : 0;
        uint32_t known_mask = ~(UINT32_MAX >> known);
        memset(bins, 0, sizeof *bins << bits);
        for (int i = 0; i < count; i++) {
            uint32_t key = f32_number_key(logits[i]);
            if ((key & known_mask) == cut.key)
                bins[(key & ~known_mask) >> shift] += weights ? weights[i] : 1;
        }
        uint32_t digit = (1U << bits) - 1;
        for (; digit > 0 && (bins[digit] == 0 || cut.above + bins[digit] < target); digit--)
            cut.above += bins[digit];
        cut.key |= digit << shift;
    }
    return cut;
}

/* Finds where the candidates' weights, or with NULL their count, first reach `target`. Few
 * candidates get narrow digits, so that the histogram does not cost more than they do. */
static cutoff find_cutoff(const float *logits, const float *weights, int count, double target) {
    return count <= FEW_CANDIDATES ? radix_select(logits, weights, count, target, NARROW_DIGIT)
                                   : radix_select(logits, weights, count, target, WIDE_DIGIT);
}

/* The key of the k-th greatest logit. The heap takes one pass, but slows down as k grows. */
static uint32_t kth_key(const float *logits, int count, int64_t k) {
    enum { MAX_HEAP = 256 };
    if (k > MAX_HEAP) return find_cutoff(logits, NULL, count, (double)k).key;
    uint64_t keys[MAX_HEAP];
    int64_t indices[MAX_HEAP];
    const strided row = strided_matrix((matrix){logits, PLI_F32, 1, count, count, 1});
    top_k_select(&row, 0, k, true, (top_k_heap){keys, indices});
    return f32_number_key(logits[indices[0]]);
}

/* Copies the k greatest logits, and any equal to the last, with their ids. Returns their count. */
static int keep_top_k(const float *logits, int count, int64_t k, float *kept_logits, int32_t *ids) {
    uint32_t least = k > 0 && k < count ? kth_key(logits, count, k) : 0;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (f32_number_key(logits[i]) < least) continue;
        kept_logits[kept] = logits[i];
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
        uint32_t key = f32_number_key(logits[i]);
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
        if (f32_number_key(logits[i]) < least) weights[i] = 0;
}

static bool is_on(double share) { return share > 0 && share < 1; }

int sample_row(const float *logits, int classes, const pli_sampling *settings, double draw,
               float *scratch) {
    const int best = find_best(logits, classes);
    const float temperature = settings->temperature;
    if (best < 0 || !(temperature > 0)) return best;
    const float greatest = logits[best];
    float *kept = scratch, *weights = kept + classes;
    int32_t *ids = (int32_t *)(weights + classes);
    int count = keep_top_k(logits, classes, settings->top_k, kept, ids);
#pragma omp simd
    for (int i = 0; i < count; i++) weights[i] = exp_f32((kept[i] - greatest) / temperature);
    if (is_on(settings->top_p)) keep_top_p(kept, weights, count, settings->top_p);
    if (settings->min_p > 0) keep_min_p(weights, count, settings->min_p);
    if (is_on(settings->typical_p)) keep_typical(kept, weights, count, settings->typical_p);

    double point = draw * total_of(weights, count), passed = 0;
    for (int i = 0; i < count; i++) {
        passed += weights[i];
        if (passed > point) return ids[i];
    }
    return best;
}

/* ---- The op ---- */

static float setting_of(const kernel_problem *problem, int which, int64_t row, float absent) {
    const strided *list = optional_operand(problem, which);
    return list ? float_entry(list, row) : absent;
}

static void sample_one(const cpu_context *cpu, const kernel_problem *problem, int64_t row,
                       const float *logits, float *scratch) {
    (void)cpu;
    const strided *x = &problem->operands[SAMPLE_LOGITS],
                  *top_k = optional_operand(problem, SAMPLE_TOP_K);
    /* An operand's share of 0 keeps as little as it can, while a setting of 0 is off. */
    const pli_sampling settings = {
        .temperature = setting_of(problem, SAMPLE_TEMPERATURE, row, 1),
        .top_k = top_k ? integer_entry(top_k, row) : 0,
        .top_p = fmaxf(setting_of(problem, SAMPLE_TOP_P, row, 1), FLT_MIN),
        .min_p = setting_of(problem, SAMPLE_MIN_P, row, 0),
        .typical_p = fmaxf(setting_of(problem, SAMPLE_TYPICAL_P, row, 1), FLT_MIN)};
    int64_t *choice = (int64_t *)problem->results[0] + row;
    *choice = sample_row(logits, (int)x->shape[1], &settings,
                         float_entry(&problem->operands[SAMPLE_DRAWS], row), scratch);
    /* A kernel cannot refuse, so a row that is not finite gives what argmax does. */
    if (*choice < 0) top_k_select(x, row, 1, true, (top_k_heap){&(uint64_t){0}, choice});
}

static void sample_run(const cpu_context *cpu, const kernel_problem *problem) {
    for_each_logits_row(cpu, problem, sample_one);
}

const cpu_kernel sample_on_cpu = {.run = sample_run};
