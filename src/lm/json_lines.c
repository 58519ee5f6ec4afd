/* Splitting a stream into lines of JSON, whichever system wrote it. */
#include "lm/json_lines.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/json_text.h"

#include <errno.h>
#include <string.h>

enum { LONGEST_LINE = 256 << 20 };

/* A line ends at LF, CRLF or CR. Nothing is read beyond its end, which a pipe may not have yet. */
static pli_status read_line(json_lines *reader, bool *last) {
    text_buffer *text = &reader->text;
    text_truncate(text, 0);
    reader->line++;
    char block[4096];
    size_t filled = 0;
    int byte = getc_unlocked(reader->stream);
    if (byte == '\n' && reader->after_return) byte = getc_unlocked(reader->stream);
    for (; byte != EOF && byte != '\n' && byte != '\r'; byte = getc_unlocked(reader->stream)) {
        block[filled++] = (char)byte;
        if (filled < sizeof block) continue;
        text_append(text, block, filled);
        filled = 0;
        if (text->failed) break;
        if (text->length > LONGEST_LINE)
            return FAIL(PLI_ERROR_UNSUPPORTED, "the line is longer than the limit of %d MiB",
                        LONGEST_LINE >> 20);
    }
    if (ferror(reader->stream)) return FAIL(PLI_ERROR_IO, "cannot read: %s", strerror(errno));
    text_append(text, block, filled);
    reader->after_return = byte == '\r';
    *last = byte == EOF;
    return text->failed ? mem_fail(text->length + filled) : PLI_OK;
}

static bool is_blank(const text_buffer *line) {
    const char *text = text_string(line);
    size_t mark = json_text_mark_bytes(text, line->length);
    return mark + strspn(text + mark, " \t") == line->length;
}

pli_status json_lines_next(json_lines *reader, json_t **value) {
    *value = NULL;
    bool last = feof(reader->stream);
    while (!last) {
        TRY(read_line(reader, &last));
        if (is_blank(&reader->text)) continue;
        json_error_t error;
        *value = json_text_parse(reader->text.bytes, reader->text.length,
                                 JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
        if (*value) break;
        return FAIL(PLI_ERROR_FORMAT, "not a line of JSON (%s); each line must be one whole record",
                    error.text);
    }
    return PLI_OK;
}
