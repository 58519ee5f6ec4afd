/* Finding a stream's encoding, and decoding it a line at a time. */
#include "lm/rows/source.h"

#include "base/memory.h"
#include "lm/tokenizer/unicode.h"

#include <errno.h>
#include <string.h>
#include <utf8proc.h>

enum { REFILL_BYTES = 4096, BYTE_ORDER_MARK = 0xFEFF };

#define REFUSE(source, ...) \
    (held_error_keep(&(source)->failure, FAIL(PLI_ERROR_FORMAT, __VA_ARGS__)), SOURCE_END)

static bool starts_with(const text_source *source, const char *bytes, int count) {
    return source->first_count >= count && memcmp(source->first, bytes, (size_t)count) == 0;
}

/* Without a mark, the zeros of a first character in Latin-1 tell the encoding. */
static void find_encoding(text_source *source) {
    static const struct {
        const char *bytes, *what;
    } others[] = {{"\x1F\x8B", "compressed with gzip; unpack it"},
                  {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it"},
                  {"PK\x03\x04", "a zip archive or a workbook; unpack it, or save it as CSV"},
                  {"PAR1", "Parquet; convert it to JSON Lines"}};
    source->first_count = (int)fread(source->first, 1, sizeof source->first, source->stream);
    const uint8_t *first = source->first;
    bool two = source->first_count >= 2, four = source->first_count == 4;
    bool little = starts_with(source, "\xFF\xFE", 2) || (two && first[0] && !first[1]);
    source->big_endian = starts_with(source, "\xFE\xFF", 2) || (two && !first[0]);
    bool wide = four && (little ? !first[2] && !first[3] : !first[0] && !first[1]);
    source->unit_bytes = wide ? 4 : little || source->big_endian ? 2 : 1;
    for (int i = 0; i < COUNT_OF(others); i++)
        if (starts_with(source, others[i].bytes, (int)strlen(others[i].bytes)))
            source->ended = REFUSE(source, "the file is %s", others[i].what) == SOURCE_END;
}

static int next_byte(text_source *source) {
    if (source->first_used < source->first_count) return source->first[source->first_used++];
    int byte = getc_unlocked(source->stream);
    return byte == EOF ? SOURCE_END : byte;
}

static int32_t next_utf8(text_source *source) {
    int first = next_byte(source);
    if (first < 0x80) return first;
    char bytes[4] = {(char)first};
    size_t width = utf8_width(bytes[0]), offset = 0;
    for (size_t i = 1; i < width; i++) bytes[i] = (char)next_byte(source);
    span character = {bytes, width};
    if (utf8_valid_length(character) == width) return utf8_next(character, &offset);
    return REFUSE(source, "the byte 0x%02x is not valid UTF-8; save the file as UTF-8", first);
}

static int64_t next_unit(text_source *source) {
    int64_t unit = 0;
    for (int i = 0; i < source->unit_bytes; i++) {
        int64_t byte = next_byte(source);
        if (byte == SOURCE_END)
            return i ? REFUSE(source, "the file ends in the middle of a character") : SOURCE_END;
        unit = source->big_endian ? unit << 8 | byte : unit | byte << 8 * i;
    }
    return unit;
}

static int32_t next_wide(text_source *source) {
    int64_t code = next_unit(source);
    if (source->unit_bytes == 2 && code >= 0xD800 && code < 0xDC00) {
        int64_t low = next_unit(source);
        if (low >= 0xDC00 && low < 0xE000) code = 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00;
    }
    if (code < 0xD800 || (code >= 0xE000 && code < 0x110000)) return (int32_t)code;
    return REFUSE(source, "the text is not valid UTF-%d", 8 * source->unit_bytes);
}

/* A mark may start any line, as files get joined. */
static int32_t next_character(text_source *source) {
    for (;;) {
        int32_t code = source->unit_bytes == 1 ? next_utf8(source) : next_wide(source);
        bool skipped = (code == '\n' && source->after_return) ||
                       (code == BYTE_ORDER_MARK && !source->mid_line);
        source->after_return = code == '\r';
        if (skipped) continue;
        if (code == 0) return REFUSE(source, "a NUL character: this is not a text file");
        source->mid_line = code != '\n' && code != '\r';
        return source->mid_line ? code : '\n';
    }
}

bool source_refill(text_source *source) {
    text_buffer *out = &source->decoded;
    if (!source->unit_bytes) find_encoding(source);
    if (!source->keeping) {
        text_truncate(out, 0);
        source->next.offset = 0;
    }
    uint8_t block[REFILL_BYTES + 4];
    size_t filled = 0;
    for (int32_t code = 0; !source->ended && code != '\n' && filled < REFILL_BYTES;) {
        code = next_character(source);
        source->ended = code == SOURCE_END;
        if (code >= 0x80)
            filled += (size_t)utf8proc_encode_char(code, block + filled);
        else if (!source->ended)
            block[filled++] = (uint8_t)code;
    }
    text_append(out, block, filled);
    if (ferror(source->stream) && source->failure.status != PLI_ERROR_IO)
        held_error_keep(&source->failure, FAIL(PLI_ERROR_IO, "cannot read: %s", strerror(errno)));
    if (out->failed) held_error_keep(&source->failure, mem_fail(out->length + REFILL_BYTES));
    source->ended |= out->failed;
    return source->next.offset < out->length;
}

int source_skip_space(text_source *source) {
    int byte;
    while ((byte = source_peek(source)) == ' ' || byte == '\t' || byte == '\n') source_get(source);
    return byte;
}

bool source_failed(const text_source *source) {
    if (source->failure.status == PLI_OK || source->next.offset < source->decoded.length)
        return false;
    return source->ended;
}

pli_status source_status(const text_source *source) {
    return source_failed(source) ? held_error_raise(&source->failure) : PLI_OK;
}

pli_status record_append(text_buffer *record, int byte) {
    if (record->length >= (size_t)RECORD_LIMIT_MIB << 20)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the record is longer than the limit of %d MiB",
                    RECORD_LIMIT_MIB);
    if (record->length + 2 > record->capacity &&
        !mem_reserve(&record->bytes, &record->capacity, record->length + 2, 1))
        return PLI_ERROR_MEMORY;
    record->bytes[record->length++] = (char)byte;
    record->bytes[record->length] = '\0';
    return PLI_OK;
}
