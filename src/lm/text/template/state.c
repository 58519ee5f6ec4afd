/* Enforces the limits on fuel, depth and memory, and builds strings within them. */
#include "lm/text/template/state.h"

#include "base/error.h"

#include <stdio.h>
#include <utf8proc.h>

enum { MOST_FUEL = 20000000, MOST_DEPTH = 500, MOST_MIB = 512, BYTES_PER_FUEL = 32 };

pli_status state_run(jinja_state *state, void (*job)(jinja_state *state, void *context),
                     void *context) {
    jmp_buf escape;
    state->memory->escape = &escape;
    if (setjmp(escape)) {
        state->memory->escape = NULL;
        return pli_last_status();
    }
    job(state, context);
    state->memory->escape = NULL;
    return PLI_OK;
}

void state_fail(jinja_state *state, pli_status status, const char *format, ...) {
    char cause[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    pli_fail(status, "line %d: %s", state->line, cause);
    longjmp(*state->memory->escape, 1);
}

void state_use_fuel(jinja_state *state, size_t fuel) {
    if (fuel > MOST_FUEL - state->fuel)
        state_fail(state, PLI_ERROR_UNSUPPORTED, "over the limit of %d steps", MOST_FUEL);
    state->fuel += fuel;
}

void state_use_fuel_for_bytes(jinja_state *state, size_t bytes) {
    state_use_fuel(state, 1 + bytes / BYTES_PER_FUEL);
}

void state_enter(jinja_state *state) {
    state_use_fuel(state, 1);
    if (++state->depth > MOST_DEPTH)
        state_fail(state, PLI_ERROR_UNSUPPORTED, "nested deeper than the limit of %d", MOST_DEPTH);
}

void state_leave(jinja_state *state) { state->depth--; }

void *state_alloc(jinja_state *state, size_t count, size_t item_bytes) {
    if (count > (((size_t)MOST_MIB << 20) - state->bytes) / item_bytes)
        state_fail(state, PLI_ERROR_UNSUPPORTED, "over the limit of %d MiB of memory", MOST_MIB);
    state->bytes += count * item_bytes;
    return arena_alloc(state->memory, count, item_bytes);
}

void state_reserve(jinja_state *state, void *items_pointer, size_t count, size_t *capacity,
                   size_t needed, size_t item_bytes) {
    if (needed <= *capacity) return;
    *capacity = needed > 2 * count ? needed : 2 * count;
    void *old, *items = state_alloc(state, *capacity, item_bytes);
    memcpy(&old, items_pointer, sizeof old);
    if (count) memcpy(items, old, count * item_bytes);
    memcpy(items_pointer, &items, sizeof items);
}

void writer_add(jinja_state *state, writer *out, span text) {
    if (!text.length) return;
    state_reserve(state, &out->bytes, out->length, &out->capacity, out->length + text.length, 1);
    memcpy(out->bytes + out->length, text.bytes, text.length);
    out->length += text.length;
}

void writer_put(jinja_state *state, writer *out, const char *string) {
    writer_add(state, out, span_of(string));
}

void writer_put_character(jinja_state *state, writer *out, int32_t code) {
    uint8_t bytes[4];
    if (!utf8proc_codepoint_valid(code))
        FAIL_INVALID(state, "U+%X is not a character", (unsigned)code);
    writer_add(state, out, (span){(char *)bytes, (size_t)utf8proc_encode_char(code, bytes)});
}
