/* Catching signals, and noticing that nobody reads the output any more. */
#include "interrupts.h"

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

/* timeout(1) sends its signal to the process and then to its group, which is one request. */
enum { SAME_REQUEST_MILLISECONDS = 500 };

static atomic_llong first_request; /* in milliseconds, or 0 */
static atomic_bool hung_up;
static bool heeds_hangups;

/* A later request ends the program at once. */
static void note_request(int number) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    long long now = 1 + 1000LL * clock.tv_sec + clock.tv_nsec / 1000000;
    if (!first_request) first_request = now;
    if (now - first_request < SAME_REQUEST_MILLISECONDS) return;
    signal(number, SIG_DFL);
    raise(number);
}

/* Both the terminal and the shell may send SIGHUP, so a second one does not end the program. */
static void note_hangup(int number) {
    (void)number;
    hung_up = true;
}

void interrupts_catch(void) {
    struct sigaction action = {.sa_handler = note_request, .sa_flags = SA_RESTART}, before;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    heeds_hangups = sigaction(SIGHUP, NULL, &before) == 0 && before.sa_handler != SIG_IGN;
    action.sa_handler = note_hangup;
    if (heeds_hangups) sigaction(SIGHUP, &action, NULL);
}

static bool has_closed(int descriptor) {
    struct pollfd stream = {.fd = descriptor};
    return poll(&stream, 1, 0) > 0 && (stream.revents & (POLLERR | POLLHUP));
}

bool interrupts_have_come(void) { return first_request || hung_up; }

bool interrupts_ask_to_stop(void) {
    return interrupts_have_come() ||
           (heeds_hangups && (has_closed(STDOUT_FILENO) || has_closed(STDERR_FILENO)));
}
