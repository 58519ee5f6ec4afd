/* Limits, failures and strings. */
#include "lm/text/template/work.h"

#include "base/error.h"
#include "lm/common/unicode.h"

#include <stdio.h>
#include <utf8proc.h>

enum { MOST_STEPS = 20000000, MOST_DEPTH = 500, MOST_MIB = 512, BYTES_PER_STEP = 32 };

pli_status work_run(work *self, void (*job)(work *self, void *context), void *context) {
    jmp_buf escape;
    self->memory->escape = &escape;
    if (setjmp(escape)) {
        self->memory->escape = NULL;
        return pli_last_status();
    }
    job(self, context);
    self->memory->escape = NULL;
    return PLI_OK;
}

void work_fail(work *self, pli_status status, const char *format, ...) {
    char cause[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    pli_fail(status, "line %d: %s", self->line, cause);
    longjmp(*self->memory->escape, 1);
}

void work_spend(work *self, size_t steps) {
    if (steps > MOST_STEPS - self->steps)
        work_fail(self, PLI_ERROR_UNSUPPORTED, "over the limit of %d steps", MOST_STEPS);
    self->steps += steps;
}

void work_scan(work *self, size_t bytes) { work_spend(self, 1 + bytes / BYTES_PER_STEP); }

void work_enter(work *self) {
    work_spend(self, 1);
    if (++self->depth > MOST_DEPTH)
        work_fail(self, PLI_ERROR_UNSUPPORTED, "nested deeper than the limit of %d", MOST_DEPTH);
}

void work_leave(work *self) { self->depth--; }

void *work_alloc(work *self, size_t count, size_t item_bytes) {
    if (count > (((size_t)MOST_MIB << 20) - self->bytes) / item_bytes)
        work_fail(self, PLI_ERROR_UNSUPPORTED, "over the limit of %d MiB of memory", MOST_MIB);
    self->bytes += count * item_bytes;
    return arena_alloc(self->memory, count, item_bytes);
}

void work_reserve(work *self, void *items_pointer, size_t count, size_t *capacity, size_t needed,
                  size_t item_bytes) {
    if (needed <= *capacity) return;
    *capacity = needed > 2 * count ? needed : 2 * count;
    void *old, *items = work_alloc(self, *capacity, item_bytes);
    memcpy(&old, items_pointer, sizeof old);
    if (count) memcpy(items, old, count * item_bytes);
    memcpy(items_pointer, &items, sizeof items);
}

void writer_add(work *self, writer *out, span text) {
    if (!text.length) return;
    work_reserve(self, &out->bytes, out->length, &out->capacity, out->length + text.length, 1);
    memcpy(out->bytes + out->length, text.bytes, text.length);
    out->length += text.length;
}

void writer_put(work *self, writer *out, const char *string) {
    writer_add(self, out, span_of(string));
}

void writer_put_character(work *self, writer *out, int32_t code) {
    uint8_t bytes[4];
    if (!utf8proc_codepoint_valid(code)) WRONG(self, "U+%X is not a character", (unsigned)code);
    writer_add(self, out, (span){(char *)bytes, (size_t)utf8proc_encode_char(code, bytes)});
}

bool is_python_space(int32_t code) {
    if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    return code == 0x85 || code == 0x2028 || code == 0x2029 ||
           utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

span span_trim(span text, int sides) {
    size_t start = 0, end = text.length;
    for (size_t at = 0; sides & TRIM_START && at < end && is_python_space(utf8_next(text, &at));)
        start = at;
    for (size_t at = end;
         sides & TRIM_END && at > start && is_python_space(utf8_previous(text, &at));)
        end = at;
    return (span){text.bytes + start, end - start};
}

bool span_among(span word, const char *words) {
    for (size_t length; *words; words += length + (words[length] == ' ')) {
        length = strcspn(words, " ");
        if (length == word.length && memcmp(words, word.bytes, length) == 0) return true;
    }
    return false;
}
