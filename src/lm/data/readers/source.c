/* Decodes a stream to UTF-8, a block at a time. */
#include "lm/data/readers/source.h"

#include "lm/common/unicode.h"

#include <ctype.h>
#include <errno.h>

/* In some encodings one byte decodes to several characters. */
enum { HEAD_BYTES = 24, MOST_GROWTH = 16 };

/* A code fence may name a language, as in ```json. */
enum { LONGEST_LANGUAGE = 16 };

#define BYTES(literal) \
    { literal, sizeof(literal) - 1 }

static pli_status open_converter(const char *encoding, iconv_t *converter) {
    /* Python's "latin-1" and "utf-16-le" are iconv's "latin1" and "utf16le". */
    char joined[64] = "";
    for (size_t i = 0, length = 0; encoding[i] && length + 1 < sizeof joined; i++)
        if (!strchr("-_", encoding[i])) joined[length++] = encoding[i];
    /* An empty name means the locale's, and "//IGNORE" would drop bytes. */
    const char *names[] = {encoding, strcasecmp(joined, "utf8sig") == 0 ? "UTF-8" : joined};
    for (int i = 0; i < COUNT_OF(names) && *joined && !strchr(encoding, '/'); i++) {
        iconv_t opened = iconv_open("UTF-8", names[i]);
        if ((intptr_t)opened == -1) continue;
        *converter = opened;
        return PLI_OK;
    }
    return FAIL(PLI_ERROR_ARGUMENT, "unknown encoding \"%s\"; `iconv -l` lists the names",
                encoding);
}

pli_status source_check_encoding(const char *encoding) {
    iconv_t converter = NULL;
    TRY(open_converter(encoding, &converter));
    iconv_close(converter);
    return PLI_OK;
}

static pli_status refuse_other_files(span head) {
    static const struct {
        span magic;
        const char *what;
    } others[] = {
        {BYTES("PK\x03\x04"), "a zip archive or a workbook; unpack it, or save it as CSV"},
        {BYTES("\xD0\xCF\x11\xE0"), "a workbook or a document; save it as CSV or text"},
        {BYTES("\xFD"
               "7zXZ"),
         "compressed with xz; unpack it"},
        {BYTES("BZh91AY&SY"), "compressed with bzip2; unpack it"},
        {BYTES("\x04\x22\x4D\x18"), "compressed with LZ4; unpack it"},
        {BYTES("PAR1\x15"),
         "Parquet that is cut short, compressed or piped: name the whole file itself"},
        {BYTES("ARROW1\0"), "Arrow; save it as Parquet, or pass the table from Python"},
        {BYTES("\xFF\xFF\xFF\xFF"), "Arrow, as save_to_disk writes it; save it with to_parquet, or "
                                    "pass the data set from Python"},
        {BYTES("version https://git-lfs"),
         "a Git LFS pointer; fetch the data with `git lfs pull`"}};
    for (int i = 0; i < COUNT_OF(others); i++)
        if (span_starts_with(head, others[i].magic))
            return FAIL(PLI_ERROR_FORMAT, "the file is %s", others[i].what);
    return PLI_OK;
}

static pli_status read_more(text_source *source) {
    size_t count;
    TRY(bytes_read(&source->bytes, source->raw + source->raw_count, BLOCK_BYTES - source->raw_count,
                   &count));
    source->raw_count += count;
    source->ended = count == 0;
    return PLI_OK;
}

/* A byte-order mark overrides the encoding option, which may be meant for another file. */
static pli_status begin(text_source *source) {
    static const struct {
        span mark;
        const char *encoding;
    } marks[] = {{BYTES("\xEF\xBB\xBF"), NULL},
                 {BYTES("\xFF\xFE\0\0"), "UTF-32LE"},
                 {BYTES("\0\0\xFE\xFF"), "UTF-32BE"},
                 {BYTES("\xFF\xFE"), "UTF-16LE"},
                 {BYTES("\xFE\xFF"), "UTF-16BE"}};
    source->begun = true;
    while (!source->ended && source->raw_count < HEAD_BYTES &&
           !memchr(source->raw, '\n', source->raw_count))
        TRY(read_more(source));
    span head = {source->raw, source->raw_count};
    TRY(refuse_other_files(head));
    for (int i = 0; i < COUNT_OF(marks); i++)
        if (span_starts_with(head, marks[i].mark)) {
            source->encoding = marks[i].encoding;
            break;
        }
    return source->encoding ? open_converter(source->encoding, &source->converter) : PLI_OK;
}

/* Converts the line ends after `start` to LF. It also drops a byte-order mark from the start of any
 * line, since concatenated files have them there. */
static pli_status normalize_newlines(text_source *source, size_t start) {
    char *text = source->decoded.bytes;
    size_t kept = start, at = start, end = source->decoded.length;
    text[end] = '\0';
    for (; text[at]; at++) {
        size_t plain = source->mid_line ? strcspn(text + at, "\r\n") : 0;
        memmove(text + kept, text + at, plain);
        kept += plain, at += plain;
        char byte = text[at];
        if (!byte) break;
        bool after_return = source->after_return;
        source->after_return = byte == '\r';
        if (byte == '\n' && after_return) continue;
        if (!source->mid_line && end - at >= 3 && memcmp(text + at, "\xEF\xBB\xBF", 3) == 0) {
            at += 2;
            continue;
        }
        source->mid_line = byte != '\n' && byte != '\r';
        text[kept++] = (char)(source->mid_line ? byte : '\n');
    }
    text_truncate(&source->decoded, kept);
    if (at == end) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "a NUL character: this is no text, or it is UTF-16 with no "
                                  "byte-order mark (--encoding utf-16le)");
}

/* Moves the whole characters of `raw` to `decoded`. */
static pli_status decode(text_source *source) {
    text_buffer *out = &source->decoded;
    size_t start = out->length, left = source->raw_count, room = MOST_GROWTH * (left + 1);
    if (!mem_reserve(&out->bytes, &out->capacity, start + room + 1, 1)) return PLI_ERROR_MEMORY;
    char *from = source->raw, *to = out->bytes + start;
    bool invalid = false;
    if (source->converter) {
        invalid = iconv(source->converter, &from, &left, &to, &room) == SIZE_MAX && errno == EILSEQ;
        /* Some encodings hold a letter back, in case an accent follows. */
        if (source->ended) iconv(source->converter, NULL, NULL, &to, &room);
        size_t length = (size_t)(to - out->bytes) - start;
        out->length += utf8_valid_length((span){out->bytes + start, length});
        invalid |= out->length < start + length;
    } else {
        size_t length = utf8_valid_length((span){from, left});
        memcpy(to, from, length);
        out->length += length, from += length, left -= length;
        invalid = left && utf8_prefix((span){from, left}, &(bool){0}) < left;
    }
    memmove(source->raw, from, left);
    source->raw_count = left;
    TRY(normalize_newlines(source, start));
    if (!invalid && !(left && source->ended)) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "the byte 0x%02x %s valid %s; name the file's encoding, as in --encoding "
                "windows-1252",
                (uint8_t)*source->raw, invalid ? "is not" : "starts a last character that is not",
                source->encoding ? source->encoding : "UTF-8");
}

static pli_status decode_more(text_source *source) {
    if (source->decoded.length > (size_t)RECORD_LIMIT_MIB << 20)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the first %d MiB have no record", RECORD_LIMIT_MIB);
    TRY(source->begun ? read_more(source) : begin(source));
    return decode(source);
}

bool source_refill(text_source *source) {
    if (!source->retaining) source->decoded.length = source->next.offset = 0;
    while (!source->ended && source->next.offset == source->decoded.length) {
        held_error_keep(&source->failure, decode_more(source));
        source->ended |= source->failure.status != PLI_OK;
    }
    return source->next.offset < source->decoded.length;
}

void source_free(text_source *source) {
    if (source->converter) iconv_close(source->converter);
    bytes_free(&source->bytes);
    text_free(&source->decoded);
}

int source_skip_space(text_source *source) {
    int byte;
    while ((byte = source_peek(source)) == ' ' || byte == '\t' || byte == '\n') source_get(source);
    return byte;
}

bool source_skip_fence(text_source *source) {
    if (source_peek(source) != '`') return false;
    bool was_retaining = source->retaining;
    source->retaining = true;
    source_place start = source->next;
    int backticks = 0, byte;
    while ((byte = source_get(source)) == '`') backticks++;
    for (int i = 0; i < LONGEST_LANGUAGE && byte > 0 && (isalpha(byte) || byte == ' '); i++)
        byte = source_get(source);
    bool is_fence = backticks >= 3 && (byte == '\n' || byte == SOURCE_END);
    if (!is_fence) source->next = start;
    source->retaining = was_retaining;
    return is_fence;
}

bool source_failed(const text_source *source) {
    if (source->failure.status == PLI_OK || source->next.offset < source->decoded.length)
        return false;
    return source->ended;
}

pli_status source_status(const text_source *source) {
    return source_failed(source) ? held_error_raise(&source->failure) : PLI_OK;
}

pli_status record_check_length(size_t length) {
    if (length <= (size_t)RECORD_LIMIT_MIB << 20) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "the record is longer than the limit of %d MiB",
                RECORD_LIMIT_MIB);
}

pli_status record_append(text_buffer *record, int byte) {
    TRY(record_check_length(record->length + 1));
    if (record->length + 2 > record->capacity &&
        !mem_reserve(&record->bytes, &record->capacity, record->length + 2, 1))
        return PLI_ERROR_MEMORY;
    record->bytes[record->length++] = (char)byte;
    record->bytes[record->length] = '\0';
    return PLI_OK;
}

pli_status source_copy_plain(text_source *source, const char *stops, text_buffer *record) {
    if (source_peek(source) == SOURCE_END) return PLI_OK;
    const char *start = source->decoded.bytes + source->next.offset;
    size_t length = strcspn(start, stops);
    TRY(record_check_length(record->length + length));
    text_append(record, start, length);
    source->next.offset += length;
    return buffer_status(record);
}
