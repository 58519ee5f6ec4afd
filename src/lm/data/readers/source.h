/* A stream of text in any encoding, converted to valid UTF-8 with LF line ends. */
#ifndef PLIANT_LM_DATA_READERS_SOURCE_H
#define PLIANT_LM_DATA_READERS_SOURCE_H

#include "lm/common/held_error.h"
#include "lm/data/readers/bytes.h"

#include <iconv.h>

/* A failure also gives SOURCE_END, and source_status tells the two apart. */
enum { SOURCE_END = -1, RECORD_LIMIT_MIB = 256 };

typedef struct {
    size_t offset;
    int64_t line;
} source_place;

/* Starts as {.bytes.descriptor, .encoding}. */
typedef struct {
    byte_stream bytes;
    const char *encoding; /* as iconv names it, or NULL for UTF-8 */
    iconv_t converter;    /* NULL for UTF-8 */
    char raw[BLOCK_BYTES];
    size_t raw_count; /* of bytes that are not yet decoded */
    bool begun, after_return, mid_line, ended;

    text_buffer decoded;
    source_place next; /* in `decoded`; its line counts from 0 */
    bool retaining;    /* All decoded text is kept, so that `next` can be rewound. */
    held_error failure;
} text_source;

/* Fails unless text in this encoding can be read. */
pli_status source_check_encoding(const char *encoding);

/* Leaves the descriptor open. */
void source_free(text_source *source);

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

/* If the next line is a Markdown code fence, moves past it and returns true. */
bool source_skip_fence(text_source *source);

/* A failure counts only once the text before it has been read. */
bool source_failed(const text_source *source);
pli_status source_status(const text_source *source);

pli_status record_check_length(size_t length);

/* Adds a byte to the text of a record, within the limit. */
pli_status record_append(text_buffer *record, int byte);

/* Appends the buffered bytes that come before the next of `stops`, which must include LF. */
pli_status source_copy_plain(text_source *source, const char *stops, text_buffer *record);

#endif
