/* Writing results, messages and progress. */
#include "console.h"

#include <ctype.h>
#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SMALLEST_SHOWN_BYTES = 100000 }; /* smaller files arrive at once */

/* The download whose progress is being shown. */
static struct {
    char file[256];
    int mark;      /* how far it was when last shown */
    bool mid_line; /* its bar is the unfinished last line of the terminal */
} download;

static bool status_shown; /* as the unfinished last line of the terminal */

static bool muted;

void console_mute(bool mute) { muted = mute; }

pli_status console_flush(void) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return PLI_OK;
    return pli_fail(PLI_ERROR_IO, "cannot write to standard output: %s", strerror(errno));
}

void console_print_ids(const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++) printf(i ? ",%d" : "%d", ids[i]);
}

pli_status console_print_json_string(const char *text, size_t length) {
    json_t *value = text ? json_stringn(text, length) : json_null();
    if (!value) return pli_fail(PLI_ERROR_MEMORY, "cannot turn %zu bytes into JSON", length);
    json_dumpf(value, stdout, JSON_ENCODE_ANY);
    json_decref(value);
    return PLI_OK;
}

void console_print_json_name(const char *name) {
    if (console_print_json_string(name, name ? strlen(name) : 0) == PLI_OK) return;
    putchar('"');
    for (; name && *name; name++)
        putchar(isprint((unsigned char)*name) && !strchr("\"\\", *name) ? *name : '?');
    putchar('"');
}

void console_print_plain(const char *name) {
    for (const unsigned char *c = (const unsigned char *)name; *c; c++)
        printf(iscntrl(*c) ? "\\x%02x" : "%c", *c);
}

void console_print_json_float(float value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.9g", value);
    if (!isfinite(value))
        fputs("null", stdout);
    else /* readers take "-0" for an integer, and drop its sign */
        printf("%s%s", digits, strpbrk(digits, ".e") ? "" : ".0");
}

void console_clear_status(void) {
    if (status_shown) fputs("\r\033[K", stderr);
    status_shown = false;
}

static void say(bool transient, const char *format, va_list values) {
    if (muted) return;
    console_clear_status();
    fputs(download.mid_line ? "\npliant: " : "pliant: ", stderr);
    download.mid_line = false;
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): both callers start the list */
    vfprintf(stderr, format, values);
    status_shown = transient;
    if (!transient) fputc('\n', stderr);
}

void console_say(const char *format, ...) {
    va_list values;
    va_start(values, format);
    say(false, format, values);
    va_end(values);
}

void console_status(const char *format, ...) {
    va_list values;
    va_start(values, format);
    say(isatty(STDERR_FILENO), format, values);
    va_end(values);
}

void console_log(void *context, pli_log_level level, const char *message) {
    (void)context;
    console_say("%s%s", level == PLI_LOG_WARNING ? "warning: " : "", message);
}

void console_progress(void *context, const char *file, int64_t done, int64_t total) {
    (void)context;
    if (muted || (total > 0 && total < SMALLEST_SHOWN_BYTES)) return;
    static const char bar[] = "========================";
    const int width = (int)sizeof bar - 1;
    bool terminal = isatty(STDERR_FILENO);
    double share = total > 0 ? fmin((double)done / (double)total, 1) : done == total;
    int percent = (int)(100 * share), mark = terminal ? percent : percent / 25;
    if (mark == download.mark && strncmp(download.file, file, sizeof download.file - 1) == 0)
        return;
    snprintf(download.file, sizeof download.file, "%s", file);
    download.mark = mark;
    double megabytes = (double)total / 1e6;
    if (!terminal) {
        console_say("downloading %s: %d%% of %.1f MB", file, percent, megabytes);
        return;
    }
    download.mid_line = percent < 100;
    fprintf(stderr, "\r%-32.32s [%-*.*s] %3d%% of %.1f MB\033[K%s", file, width,
            (int)(width * share), bar, percent, megabytes, download.mid_line ? "" : "\n");
}
