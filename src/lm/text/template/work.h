/* One parse or one rendering: its memory, its limits, and the way out of it. All that it owns is in
 * an arena, so a failure jumps to the start and nothing needs checking. */
#ifndef PLIANT_LM_TEXT_TEMPLATE_WORK_H
#define PLIANT_LM_TEXT_TEMPLATE_WORK_H

#include "base/arena.h"
#include "lm/common/span.h"

typedef struct {
    arena *memory;
    int line, depth;
    size_t steps, bytes;
    bool plain_safe; /* see rendering */
} work;

/* Runs `job`, and gives the status of its failure if it has one. */
pli_status work_run(work *self, void (*job)(work *self, void *context), void *context);

_Noreturn void work_fail(work *self, pli_status status, const char *format, ...) PLI_PRINTF(3, 4);
#define WRONG(self, ...) work_fail(self, PLI_ERROR_FORMAT, __VA_ARGS__)
#define LACKING(self, what, name) \
    work_fail(self, PLI_ERROR_UNSUPPORTED, what " \"%.*s\" is not implemented", SPAN_SHOWN(name))

void work_spend(work *self, size_t steps);
void work_scan(work *self, size_t bytes); /* spends what reading that much text costs */
void work_enter(work *self);
void work_leave(work *self);

void *work_alloc(work *self, size_t count, size_t item_bytes);
#define WORK_NEW(self, type, count) ((type *)work_alloc(self, count, sizeof(type)))

/* Makes room for `needed` items in the array at *items_pointer, which holds `count`. */
void work_reserve(work *self, void *items_pointer, size_t count, size_t *capacity, size_t needed,
                  size_t item_bytes);

/* A growing string. Starts as {0}. */
typedef struct {
    char *bytes;
    size_t length, capacity;
} writer;

void writer_add(work *self, writer *out, span text);
void writer_put(work *self, writer *out, const char *string);
void writer_put_character(work *self, writer *out, int32_t code);
static inline span writer_span(const writer *text) {
    return (span){text->bytes ? text->bytes : "", text->length};
}

/* Without Python's white space at the start, at the end, or both. */
enum { TRIM_START = 1, TRIM_END = 2, TRIM_BOTH = 3 };
bool is_python_space(int32_t code);
span span_trim(span text, int sides);

/* Whether a word is one of a list that single spaces part. */
bool span_among(span word, const char *words);

#endif
