/* Parsing tokenizer.json. The vocabulary and merges are nearly all of the file, so they are scanned
 * here: jansson would allocate a node for each, and refuses a key that holds a NUL. */
#include "lm/text/tokenizer/document.h"

#include "base/json.h"
#include "lm/common/unicode.h"

#include <utf8proc.h>

/* The text ends with a NUL, which no rule accepts, so no read passes it. */
typedef struct {
    char *next;
    const char *end;
    size_t line;
} scanner;

static pli_status expected(const scanner *in, const char *what) {
    return FAIL(PLI_ERROR_FORMAT, "line %zu: expected %s%s", in->line, what,
                in->next == in->end ? ", but the file ends" : "");
}

static char peek(scanner *in) {
    for (;; in->next++) {
        char c = *in->next;
        if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
        in->line += c == '\n';
    }
}

static bool take(scanner *in, char c) {
    if (peek(in) != c) return false;
    in->next++;
    return true;
}

/* ---- Strings ---- */

/* Reads \uXXXX, or returns -1. */
static int32_t scan_code_unit(scanner *in) {
    if (in->next[0] != '\\' || in->next[1] != 'u') return -1;
    in->next += 2;
    int32_t unit = 0;
    for (int i = 0; i < 4; i++, in->next++) {
        int c = (uint8_t)*in->next, letter = c | 0x20;
        bool is_digit = c >= '0' && c <= '9';
        if (!is_digit && (letter < 'a' || letter > 'f')) return -1;
        unit = 16 * unit + (is_digit ? c - '0' : letter - 'a' + 10);
    }
    return unit;
}

/* The character that an escape stands for, or -1. */
static int32_t scan_escape(scanner *in) {
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *name = memchr(names, in->next[1], sizeof names - 1);
    if (name) {
        in->next += 2;
        return (uint8_t)meanings[name - names];
    }
    int32_t high = scan_code_unit(in);
    if (high < 0xD800 || high > 0xDFFF) return high;
    int32_t low = scan_code_unit(in);
    if (high > 0xDBFF || low < 0xDC00 || low > 0xDFFF) return -1;
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
}

static pli_status scan_string(scanner *in, span *string) {
    if (!take(in, '"')) return expected(in, "a string");
    char *start = in->next, *out = start;
    while (*in->next != '"') {
        if ((uint8_t)*in->next < ' ') return expected(in, "the end of a string");
        if (*in->next == '\\') {
            int32_t code = scan_escape(in);
            if (code < 0) return expected(in, "a valid escape");
            out += utf8proc_encode_char(code, (uint8_t *)out);
        } else {
            *out++ = *in->next++;
        }
    }
    in->next++;
    *string = (span){start, (size_t)(out - start)};
    return PLI_OK;
}

/* ---- Numbers ---- */

static bool at_digit(const scanner *in) { return *in->next >= '0' && *in->next <= '9'; }

/* Digits that do not fit in 64 bits are dropped. */
static pli_status scan_digits(scanner *in, bool is_fraction, decimal_number *number) {
    if (!at_digit(in)) return expected(in, "a score");
    for (bool fits = true; at_digit(in); in->next++) {
        uint64_t digit = (uint64_t)(*in->next - '0');
        fits = fits && number->digits <= (UINT64_MAX - digit) / 10;
        if (fits) number->digits = 10 * number->digits + digit;
        if (fits && is_fraction) number->exponent--;
        if (!fits && !is_fraction) number->exponent++;
    }
    return PLI_OK;
}

static pli_status scan_score(scanner *in, decimal_number *number) {
    enum { MAX_EXPONENT = 999 };
    number->negative = take(in, '-');
    TRY(scan_digits(in, false, number));
    if (*in->next == '.') {
        in->next++;
        TRY(scan_digits(in, true, number));
    }
    if (*in->next != 'e' && *in->next != 'E') return PLI_OK;
    char sign = *++in->next;
    in->next += sign == '-' || sign == '+';
    decimal_number power = {0};
    TRY(scan_digits(in, false, &power));
    if (power.digits > MAX_EXPONENT) return expected(in, "a smaller exponent");
    number->exponent += sign == '-' ? -(int32_t)power.digits : (int32_t)power.digits;
    return PLI_OK;
}

/* ---- The tables ---- */

static pli_status add_token(tokenizer_document *document, vocab_entry entry) {
    if (!mem_reserve(&document->vocab, &document->vocab_capacity, document->vocab_count + 1,
                     sizeof entry))
        return PLI_ERROR_MEMORY;
    document->vocab[document->vocab_count++] = entry;
    return PLI_OK;
}

/* In a list, a token's id is its position. */
static pli_status add_next_token(tokenizer_document *document, vocab_entry entry) {
    if (document->vocab_count > MAX_TOKEN_ID)
        return FAIL(PLI_ERROR_UNSUPPORTED, "there are more than %d tokens", MAX_TOKEN_ID + 1);
    entry.id = (int32_t)document->vocab_count;
    return add_token(document, entry);
}

static pli_status scan_scored_entry(scanner *in, tokenizer_document *document) {
    vocab_entry entry = {0};
    if (!take(in, '[')) return expected(in, "a token and its score");
    TRY(scan_string(in, &entry.text));
    if (!take(in, ',')) return expected(in, "a token and its score");
    TRY(scan_score(in, &entry.score));
    if (!take(in, ']')) return expected(in, "a token and its score");
    return add_next_token(document, entry);
}

static pli_status scan_vocab_entry(scanner *in, tokenizer_document *document) {
    vocab_entry entry = {0};
    TRY(scan_string(in, &entry.text));
    if (!take(in, ':')) return expected(in, "':'");
    if (peek(in) < '0' || *in->next > '9') return expected(in, "a token id");
    for (; at_digit(in); in->next++) {
        entry.id = 10 * entry.id + (*in->next - '0');
        if (entry.id > MAX_TOKEN_ID)
            return FAIL(PLI_ERROR_UNSUPPORTED, "line %zu: the id of \"%.*s\" is above %d", in->line,
                        SPAN_SHOWN(entry.text), MAX_TOKEN_ID);
    }
    return add_token(document, entry);
}

static pli_status scan_merge_entry(scanner *in, tokenizer_document *document) {
    merge_entry entry;
    if (take(in, '[')) {
        TRY(scan_string(in, &entry.left));
        if (!take(in, ',')) return expected(in, "a pair of tokens");
        TRY(scan_string(in, &entry.right));
        if (!take(in, ']')) return expected(in, "a pair of tokens");
    } else {
        span both;
        TRY(scan_string(in, &both));
        if (span_starts_with(both, span_of("#version"))) return PLI_OK; /* from a merges.txt */
        const char *space = memchr(both.bytes, ' ', both.length);
        if (!space || space != memrchr(both.bytes, ' ', both.length))
            return expected(in, "two tokens with one space between them");
        entry.left = (span){both.bytes, (size_t)(space - both.bytes)};
        entry.right = span_from(both, entry.left.length + 1);
    }
    if (!mem_reserve(&document->merges, &document->merge_capacity, document->merge_count + 1,
                     sizeof entry))
        return PLI_ERROR_MEMORY;
    document->merges[document->merge_count++] = entry;
    return PLI_OK;
}

/* Starts after the opening bracket, and stops at the closing one. */
static pli_status scan_table(scanner *in, bool is_vocab, bool is_list,
                             tokenizer_document *document) {
    char closer = is_list ? ']' : '}';
    if (is_vocab && document->vocab_count) return FAIL(PLI_ERROR_FORMAT, "it appears twice");
    if (is_vocab) document->has_scores = is_list;
    if (peek(in) == closer) return PLI_OK;
    do
        TRY((!is_vocab ? scan_merge_entry
             : is_list ? scan_scored_entry
                       : scan_vocab_entry)(in, document));
    while (take(in, ','));
    return peek(in) == closer ? PLI_OK : expected(in, is_list ? "',' or ']'" : "',' or '}'");
}

/* ---- The rest ---- */

/* Skips a string whose opening quote was read. Its mistakes are left for jansson to find. */
static span skip_string(scanner *in) {
    const char *start = in->next;
    while (in->next < in->end && *in->next != '"')
        in->next += *in->next == '\\' && in->next + 1 < in->end ? 2 : 1;
    span raw = {start, (size_t)(in->next - start)};
    if (in->next < in->end) in->next++;
    return raw;
}

/* Scans the vocabulary and the merges, and copies everything else to `rest`. Their line breaks are
 * kept, so that jansson's line numbers stay right. */
static pli_status extract_tables(scanner *in, tokenizer_document *document, text_buffer *rest) {
    const char *copied = in->next;
    span key = {"", 0};
    bool in_model = false;
    for (ptrdiff_t depth = 0; peek(in);) {
        char c = *in->next++;
        if (c == '"') key = skip_string(in);
        if (c == '}' || c == ']') depth--;
        if (c != '{' && c != '[') continue;
        if (++depth == 2) in_model = c == '{' && span_is(key, "model");
        bool is_vocab = span_is(key, "vocab"), is_merges = c == '[' && span_is(key, "merges");
        if (depth != 3 || !in_model || !(is_vocab || is_merges)) continue;
        text_append(rest, copied, (size_t)(in->next - copied));
        size_t line = in->line;
        TRY(spec_within(is_vocab ? "model: vocab" : "model: merges",
                        scan_table(in, is_vocab, c == '[', document)));
        for (; line < in->line; line++) text_append(rest, "\n", 1);
        copied = in->next;
    }
    text_append(rest, copied, (size_t)(in->end - copied));
    return buffer_status(rest);
}

static pli_status parse_rest(span rest, tokenizer_document *document) {
    json_error_t error;
    document->root =
        json_parse(rest.bytes, rest.length, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
    if (json_is_object(document->root)) return PLI_OK;
    if (document->root) return FAIL(PLI_ERROR_FORMAT, "expected a JSON object");
    TRY(json_had_memory(&error));
    return FAIL(PLI_ERROR_FORMAT, "line %d: invalid JSON: %s", error.line, error.text);
}

static pli_status check_text(span text) {
    if (!text.length) return FAIL(PLI_ERROR_FORMAT, "the file is empty");
    size_t valid = utf8_valid_length(text);
    return valid == text.length ? PLI_OK
                                : FAIL(PLI_ERROR_FORMAT, "invalid UTF-8 at byte %zu", valid);
}

pli_status tokenizer_document_parse(tokenizer_document *document, text_buffer *file) {
    TRY(check_text(buffer_span(file)));
    scanner in = {file->bytes, file->bytes + file->length, 1};
    span byte_order_mark = span_of("\xEF\xBB\xBF");
    if (span_starts_with(buffer_span(file), byte_order_mark)) in.next += byte_order_mark.length;
    text_buffer rest = {0};
    pli_status status = extract_tables(&in, document, &rest);
    if (status == PLI_OK) status = parse_rest(buffer_span(&rest), document);
    text_free(&rest);
    return status;
}

/* As in `tokenizers`, white space at the end of a line is no part of its token. */
pli_status tokenizer_document_parse_lines(tokenizer_document *document, const text_buffer *file) {
    span rest = buffer_span(file);
    TRY(check_text(rest));
    while (rest.length) {
        const char *end = memchr(rest.bytes, '\n', rest.length);
        size_t length = end ? (size_t)(end + 1 - rest.bytes) : rest.length;
        span token = {rest.bytes, unicode_skip_space_back(rest, length, 0)};
        TRY(add_next_token(document, (vocab_entry){.text = token}));
        rest = span_from(rest, length);
    }
    document->lacks_stages = true;
    document->root = json_pack("{s{ss}}", "model", "type", "WordPiece");
    return document->root ? PLI_OK : mem_fail(sizeof *document->root);
}

void tokenizer_document_free(tokenizer_document *document) {
    json_decref(document->root);
    mem_free(document->vocab);
    mem_free(document->merges);
    *document = (tokenizer_document){0};
}
