/* The views of text that pass between the tokenizer's stages. Any of them may hold NULs. */
#ifndef PLIANT_LM_COMMON_SPAN_H
#define PLIANT_LM_COMMON_SPAN_H

#include "base/memory.h"
#include "base/text.h"

#include <string.h>

/* The most stages in a normalizer, pre-tokenizer, post-processor or decoder. */
enum { MAX_STAGES = 32 };

typedef struct {
    const char *bytes;
    size_t length;
} span;

static inline span span_of(const char *string) { return (span){string, strlen(string)}; }
static inline span span_from(span text, size_t start) {
    return (span){text.bytes + start, text.length - start};
}
static inline bool span_starts_with(span text, span prefix) {
    return text.length >= prefix.length && memcmp(text.bytes, prefix.bytes, prefix.length) == 0;
}
static inline bool span_is(span text, const char *string) {
    return text.length == strlen(string) && span_starts_with(text, span_of(string));
}

/* The arguments of "%.*s", cut short enough for a message. */
#define SPAN_SHOWN(text) (int)((text).length < 200 ? (text).length : 200), (text).bytes

static inline void span_append(text_buffer *out, span text) {
    text_append(out, text.bytes, text.length);
}
/* Leaves out each occurrence of the nonempty `omitted`. */
static inline void span_append_without(text_buffer *out, span text, span omitted) {
    for (const char *at;
         text.length && (at = memmem(text.bytes, text.length, omitted.bytes, omitted.length));) {
        text_append(out, text.bytes, (size_t)(at - text.bytes));
        text = span_from(text, (size_t)(at - text.bytes) + omitted.length);
    }
    span_append(out, text);
}
static inline span buffer_span(const text_buffer *buffer) {
    return (span){text_string(buffer), buffer->length};
}
static inline pli_status buffer_status(const text_buffer *buffer) {
    if (!buffer->failed) return PLI_OK;
    mem_fail(buffer->length + 1);
    return PLI_ERROR_MEMORY;
}

/* Part of the text being encoded. Its first `head` bytes came from the first character of the whole
 * input. Metaspace's "first" scheme needs to know that, and nothing else needs offsets. */
typedef struct {
    span text;
    size_t head;
} piece;

static inline piece piece_slice(piece whole, size_t start, size_t end) {
    size_t head_end = whole.head < end ? whole.head : end;
    return (piece){{whole.text.bytes + start, end - start},
                   head_end > start ? head_end - start : 0};
}

#endif
