/* The thread's latest failure, and the log callback. */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_message[ERROR_MESSAGE_BYTES];
static _Thread_local pli_status last_status;
static pli_log_callback *log_callback;
static void *log_context;

const char *pli_last_error(void) { return last_message; }

pli_status pli_last_status(void) { return last_status; }

pli_status pli_fail(pli_status status, const char *format, ...) {
    char message[ERROR_MESSAGE_BYTES]; /* apart, since an argument may be last_message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_message, message, strlen(message) + 1);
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
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    log_callback(log_context, level, message);
}
