/* The line with the step, the loss, the speed and the time left. */
#include "progress.h"

#include "console.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

void progress_meter_add(progress_meter *meter, const pli_train_progress *step) {
    meter->steps++;
    meter->seconds += step->seconds;
    meter->unshown.seconds += step->seconds;
    meter->unshown.tokens += step->tokens;
    if (step->tokens) meter->unshown.loss_sum += step->loss * (double)step->tokens;
    bool last = step->step == step->steps;
    if (meter->steps > 1 && !last && meter->unshown.seconds < meter->interval) return;

    double tokens = (double)meter->unshown.tokens;
    int64_t left =
        llround(meter->seconds / (double)meter->steps * (double)(step->steps - step->step));
    char line[160];
    snprintf(line, sizeof line,
             "step %" PRId64 "/%" PRId64 "  loss %.4f  %.0f tokens/s  %" PRId64 ":%02d:%02d left",
             step->step, step->steps, tokens ? meter->unshown.loss_sum / tokens : NAN,
             tokens / meter->unshown.seconds, left / 3600, (int)(left / 60 % 60), (int)(left % 60));
    (last ? console_say : console_status)("%s", line);
    memset(&meter->unshown, 0, sizeof meter->unshown);
}
