/* The thread's latest failure, and the log callback. */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_message[ERROR_MESSAGE_BYTES];
static _Thread_local pli_status last_status;
static pli_log_callback *log_callback;
static void *log_context;

/* The length of the control character that starts `text`, or 0. Newlines and tabs are harmless. */
static int control_bytes(const unsigned char *text) {
    if (text[0] == 0xc2 && text[1] >= 0x80 && text[1] < 0xa0) return 2;
    return (text[0] < ' ' && text[0] != '\n' && text[0] != '\t') || text[0] == 0x7f;
}

/* Escapes control characters, since messages quote users' files and a terminal would obey them. */
static PLI_PRINTF(2, 0) void format_message(char *out, const char *format, va_list arguments) {
    enum { ESCAPE_BYTES = sizeof "\\x1b" };
    char raw[ERROR_MESSAGE_BYTES]; /* a separate buffer, since an argument may be `out` */
    vsnprintf(raw, sizeof raw, format, arguments);
    const char *end = out + ERROR_MESSAGE_BYTES - ESCAPE_BYTES;
    for (const unsigned char *c = (const unsigned char *)raw; *c && out <= end; c++) {
        int bytes = control_bytes(c);
        if (bytes == 0) {
            *out++ = (char)*c;
            continue;
        }
        c += bytes - 1;
        out += snprintf(out, ESCAPE_BYTES, "\\x%02x", *c);
    }
    *out = '\0';
}

const char *pli_last_error(void) { return last_message; }

pli_status pli_last_status(void) { return last_status; }

pli_status pli_fail(pli_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    format_message(last_message, format, arguments);
    va_end(arguments);
    last_status = status;
    return status;
}

void pli_set_log_callback(pli_log_callback *callback, void *context) {
    log_callback = callback;
    log_context = context;
}

void pli_report(pli_log_level level, const char *format, ...) {
    if (!log_callback) return;
    char message[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    format_message(message, format, arguments);
    va_end(arguments);
    log_callback(log_context, level, message);
}
