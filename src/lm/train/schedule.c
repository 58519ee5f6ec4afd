/* Warm-up and decay of the learning rate, with the formulas of transformers. */
#include "lm/train/schedule.h"

#include "lm/train/epoch_order.h"

#include <math.h>

int64_t schedule_steps(const pli_train_options *options, int64_t records) {
    return options->steps.set ? options->steps.value
                              : options->epochs * steps_per_epoch(options, records);
}

double schedule_rate(const pli_train_options *options, int64_t step, int64_t steps) {
    double peak = options->learning_rate.value;
    if (step < options->warmup) return peak * ((double)step / (double)options->warmup);
    double progress = (double)(step - options->warmup) / (double)(steps - options->warmup);
    switch (options->schedule) {
    case PLI_SCHEDULE_LINEAR: return peak * (1 - progress);
    case PLI_SCHEDULE_COSINE: return peak * (1 + cos(M_PI * progress)) / 2;
    default: return peak;
    }
}
