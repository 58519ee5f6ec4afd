/* A stream of text, whichever system wrote it, as valid UTF-8 whose lines end in LF. */
#ifndef PLIANT_LM_ROWS_SOURCE_H
#define PLIANT_LM_ROWS_SOURCE_H

#include "base/text.h"
#include "lm/held_error.h"

/* A failure looks like the end, until source_status is asked. */
enum { SOURCE_END = -1, RECORD_LIMIT_MIB = 256 };

typedef struct {
    size_t offset;
    int64_t line;
} source_place;

/* Starts as {stream}. It reads no further than it is asked to, since a pipe may not have more. */
typedef struct {
    FILE *stream;
    int unit_bytes; /* 1, 2 or 4; 0 until the first read */
    bool big_endian, after_return, mid_line, ended;
    uint8_t first[4]; /* bytes that were read to find the encoding */
    int first_count, first_used;

    text_buffer decoded;
    source_place next; /* in `decoded`; its line counts from 0 */
    bool keeping;      /* all that is read, so that `next` may be set to an earlier value */
    held_error failure;
} text_source;

bool source_refill(text_source *source);

static inline int source_peek(text_source *source) {
    if (source->next.offset == source->decoded.length && !source_refill(source)) return SOURCE_END;
    return (uint8_t)source->decoded.bytes[source->next.offset];
}

static inline int source_get(text_source *source) {
    int byte = source_peek(source);
    source->next.offset += byte != SOURCE_END;
    source->next.line += byte == '\n';
    return byte;
}

/* Moves past white space, and peeks. */
int source_skip_space(text_source *source);

/* Whether reading has come to a failure, and that failure. */
bool source_failed(const text_source *source);
pli_status source_status(const text_source *source);

/* Adds a byte to the text of a record, within the limit. */
pli_status record_append(text_buffer *record, int byte);

#endif
