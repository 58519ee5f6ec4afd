/* Appends bytes and formatted text to a growing string. */
#include "base/text.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>

static bool reserve(text_buffer *out, size_t more) {
    if (!out->failed && !mem_reserve(&out->bytes, &out->capacity, out->length + more + 1, 1))
        out->failed = true;
    return !out->failed;
}

void text_append(text_buffer *out, const void *bytes, size_t length) {
    if (!reserve(out, length)) return;
    if (length) memcpy(out->bytes + out->length, bytes, length);
    out->length += length;
    out->bytes[out->length] = '\0';
}

void text_add(text_buffer *out, const char *string) { text_append(out, string, strlen(string)); }

void text_vprintf(text_buffer *out, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, arguments);
    if (length >= 0 && reserve(out, (size_t)length)) {
        vsnprintf(out->bytes + out->length, (size_t)length + 1, format, again);
        out->length += (size_t)length;
    }
    va_end(again);
}

void text_printf(text_buffer *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(out, format, arguments);
    va_end(arguments);
}

void text_truncate(text_buffer *out, size_t length) {
    if (length >= out->length) return;
    out->length = length;
    out->bytes[length] = '\0';
}

const char *text_string(const text_buffer *out) { return out->bytes ? out->bytes : ""; }

char *text_take(text_buffer *out) {
    text_append(out, "", 0);
    if (out->failed) {
        mem_fail(out->length);
        text_free(out);
        return NULL;
    }
    char *bytes = out->bytes;
    *out = (text_buffer){0};
    return bytes;
}

void text_free(text_buffer *out) {
    mem_free(out->bytes);
    *out = (text_buffer){0};
}

void pli_text_free(char *text) { mem_free(text); }
