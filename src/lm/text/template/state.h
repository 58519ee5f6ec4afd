/* The state of one parse or one rendering: its memory and its limits. Everything that it owns is in
 * an arena, so a failure can longjmp out and callers need no error checks. */
#ifndef PLIANT_LM_TEXT_TEMPLATE_STATE_H
#define PLIANT_LM_TEXT_TEMPLATE_STATE_H

#include "base/arena.h"
#include "lm/common/words.h"

typedef struct {
    arena *memory;
    int line, depth;
    size_t fuel, bytes; /* used so far; fuel counts operations, to bound the running time */
    bool safe_is_plain; /* see rendering */
    int64_t date;       /* see rendering */
} jinja_state;

/* Runs `job`, and gives the status of its failure if it has one. */
pli_status state_run(jinja_state *state, void (*job)(jinja_state *state, void *context),
                     void *context);

_Noreturn void state_fail(jinja_state *state, pli_status status, const char *format, ...)
    PLI_PRINTF(3, 4);
#define FAIL_INVALID(state, ...) state_fail(state, PLI_ERROR_FORMAT, __VA_ARGS__)
#define FAIL_UNIMPLEMENTED(state, what, name) \
    state_fail(state, PLI_ERROR_UNSUPPORTED, what " \"%.*s\" is not implemented", SPAN_SHOWN(name))

void state_use_fuel(jinja_state *state, size_t fuel);
void state_use_fuel_for_bytes(jinja_state *state, size_t bytes);
void state_enter(jinja_state *state);
void state_leave(jinja_state *state);

void *state_alloc(jinja_state *state, size_t count, size_t item_bytes);
#define STATE_NEW(state, type, count) ((type *)state_alloc(state, count, sizeof(type)))

/* Makes room for `needed` items in the array at *items_pointer, which holds `count`. */
void state_reserve(jinja_state *state, void *items_pointer, size_t count, size_t *capacity,
                   size_t needed, size_t item_bytes);

/* A growing string. Starts as {0}. */
typedef struct {
    char *bytes;
    size_t length, capacity;
} writer;

void writer_add(jinja_state *state, writer *out, span text);
void writer_put(jinja_state *state, writer *out, const char *string);
void writer_put_character(jinja_state *state, writer *out, int32_t code);
static inline span writer_span(const writer *text) {
    return (span){text->bytes ? text->bytes : "", text->length};
}

#endif
