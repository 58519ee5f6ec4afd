/* The lines that say how far a command has come, its speed, and the time left. */
#include "progress.h"

#include "console.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    char text[40];
} shown_time;

static shown_time show_time_left(double seconds) {
    int64_t left = llround(seconds);
    shown_time shown;
    snprintf(shown.text, sizeof shown.text, "%" PRId64 ":%02d:%02d left", left / 3600,
             (int)(left / 60 % 60), (int)(left % 60));
    return shown;
}

void progress_meter_add(progress_meter *meter, const pli_train_progress *step) {
    meter->steps++;
    meter->seconds += step->seconds;
    meter->unshown.seconds += step->seconds;
    meter->unshown.tokens += step->tokens;
    meter->unshown.targets += step->targets;
    if (step->targets) meter->unshown.loss_sum += step->loss * (double)step->targets;
    bool last = step->step == step->steps;
    if (meter->steps > 1 && !last && meter->unshown.seconds < meter->interval) return;

    double tokens = (double)meter->unshown.tokens, targets = (double)meter->unshown.targets;
    double left = meter->seconds / (double)meter->steps * (double)(step->steps - step->step);
    char line[160];
    snprintf(line, sizeof line, "step %" PRId64 "/%" PRId64 "  loss %.4f  %.0f tokens/s  %s",
             step->step, step->steps, targets ? meter->unshown.loss_sum / targets : NAN,
             tokens / meter->unshown.seconds, show_time_left(left).text);
    (last ? console_say : console_status)("%s", line);
    memset(&meter->unshown, 0, sizeof meter->unshown);
}

static double now(void) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return (double)clock.tv_sec + 1e-9 * (double)clock.tv_nsec;
}

progress_bar progress_bar_start(const pli_data *data) {
    double start = now();
    return (progress_bar){data, isatty(STDERR_FILENO) ? 0.2 : 30, start, start, 0, 0};
}

void progress_bar_add(progress_bar *bar, int64_t tokens) {
    static const char filled[] = "====================";
    const int width = (int)sizeof filled - 1;
    bar->records++;
    bar->tokens += tokens;
    if (now() - bar->shown < bar->interval) return;
    bar->shown = now();
    double seconds = bar->shown - bar->started - pli_compile_seconds();
    double share = pli_data_share_read(bar->data), speed = (double)bar->tokens / seconds;
    if (share <= 0)
        console_status("%" PRId64 " records  %.0f tokens/s", bar->records, speed);
    else
        console_status("[%-*.*s] %3d%%  %" PRId64 " records  %.0f tokens/s  %s", width,
                       (int)(width * share), filled, (int)(100 * share), bar->records, speed,
                       show_time_left(seconds * (1 - share) / share).text);
}
