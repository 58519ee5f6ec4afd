/* Unicode for the tokenizer, on utf8proc's tables. */
#include "lm/common/unicode.h"

#include <utf8proc.h>

/* ---- UTF-8 ---- */

size_t utf8_prefix(span text, bool *whole) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    *whole = bytes[0] < 0x80;
    if (*whole) return 1;
    if (bytes[0] < 0xC2 || bytes[0] > 0xF4) return 0;
    /* The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF. */
    int low = bytes[0] == 0xE0 ? 0xA0 : bytes[0] == 0xF0 ? 0x90 : 0x80;
    int high = bytes[0] == 0xED ? 0x9F : bytes[0] == 0xF4 ? 0x8F : 0xBF;
    size_t width = utf8_width(text.bytes[0]), good = 1;
    for (; good < width && good < text.length; good++, low = 0x80, high = 0xBF)
        if (bytes[good] < low || bytes[good] > high) break;
    *whole = good == width;
    return good;
}

static bool is_ascii(char byte) { return (uint8_t)byte < 0x80; }

size_t utf8_ascii_length(span text) {
    size_t length = 0;
    for (uint64_t word; length + sizeof word <= text.length; length += sizeof word) {
        memcpy(&word, text.bytes + length, sizeof word);
        if (word & 0x8080808080808080U) break;
    }
    while (length < text.length && is_ascii(text.bytes[length])) length++;
    return length;
}

size_t utf8_valid_length(span text) {
    size_t offset = utf8_ascii_length(text);
    while (offset < text.length) {
        bool whole;
        size_t width = utf8_prefix(span_from(text, offset), &whole);
        if (!whole) break;
        offset += width;
    }
    return offset;
}

void utf8_append(text_buffer *out, int32_t code) {
    uint8_t bytes[4];
    text_append(out, bytes, (size_t)utf8proc_encode_char(code, bytes));
}

/* ---- Classes ---- */

static bool within(int32_t code, int32_t first, int32_t last) {
    return code >= first && code <= last;
}

bool unicode_is_word(int32_t code) {
    int32_t category = (int32_t)utf8proc_category(code);
    bool enclosed_letter = within(code, 0x24B6, 0x24E9) || within(code, 0x1F130, 0x1F149) ||
                           within(code, 0x1F150, 0x1F169) || within(code, 0x1F170, 0x1F189);
    bool joiner = within(code, 0x200C, 0x200D);
    return within(category, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || enclosed_letter || joiner;
}

bool unicode_is_wide_space(int32_t code) {
    return code == 0x85 ||
           within((int32_t)utf8proc_category(code), UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

size_t unicode_skip_space(span text, size_t offset) {
    for (size_t next = offset; next < text.length && unicode_is_space(utf8_next(text, &next));)
        offset = next;
    return offset;
}

size_t unicode_skip_space_back(span text, size_t offset, size_t limit) {
    for (size_t next = offset; next > limit && unicode_is_space(utf8_previous(text, &next));)
        offset = next;
    return offset;
}

static void append_lowercase_ascii(span text, text_buffer *out) {
    span_append(out, text);
    if (out->failed) return;
    for (char *letter = out->bytes + out->length - text.length, *end = letter + text.length;
         letter < end; letter++)
        *letter = (char)(within(*letter, 'A', 'Z') ? *letter - 'A' + 'a' : *letter);
}

void unicode_lowercase(span text, text_buffer *out) {
    enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 }; /* the one letter that becomes two */
    for (size_t offset = 0; offset < text.length;) {
        span ascii = {text.bytes + offset, utf8_ascii_length(span_from(text, offset))};
        if (ascii.length) {
            append_lowercase_ascii(ascii, out);
            offset += ascii.length;
            continue;
        }
        int32_t code = utf8_next(text, &offset);
        utf8_append(out, utf8proc_tolower(code));
        if (code == DOTTED_CAPITAL_I) utf8_append(out, DOT_ABOVE);
    }
}

/* ---- Normal forms ---- */

enum { LONGEST_DECOMPOSITION = 32, COMBINING_CLASSES = 256 };

typedef struct {
    int32_t *codes;
    size_t count, capacity;
} code_list;

static int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

static bool decompose(span text, unicode_form form, code_list *list) {
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (form.compatibility ? UTF8PROC_COMPAT : 0);
    list->count = 0;
    for (size_t offset = 0; offset < text.length;) {
        /* Twice what is needed: sorting uses the second half. */
        size_t room = 2 * (list->count + LONGEST_DECOMPOSITION);
        if (!mem_reserve(&list->codes, &list->capacity, room, sizeof *list->codes)) return false;
        list->count +=
            (size_t)utf8proc_decompose_char(utf8_next(text, &offset), list->codes + list->count,
                                            LONGEST_DECOMPOSITION, options, NULL);
    }
    return true;
}

/* A counting sort, since utf8proc's own takes quadratic time on a long run of marks. */
static void sort_marks(int32_t *marks, size_t count, int32_t *spare) {
    size_t starts[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++) starts[combining_class(marks[i]) + 1]++;
    for (int i = 1; i < COMBINING_CLASSES; i++) starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++) spare[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof *marks);
}

static void order_marks(code_list *list) {
    for (size_t start = 0, end; start < list->count; start = end + 1) {
        bool sorted = true;
        int last = 0, next;
        for (end = start; end < list->count && (next = combining_class(list->codes[end])); end++) {
            sorted &= last <= next;
            last = next;
        }
        if (!sorted) sort_marks(list->codes + start, end - start, list->codes + list->count);
    }
}

static void append_codes(code_list *list, unicode_form form, text_buffer *out) {
    /* This vowel composes with nothing, but utf8proc 2.8 drops it after a syllable. */
    enum { JUNGSEONG_O_YAE = 0x11A7 };
    for (size_t start = 0, end; start < list->count; start = end) {
        for (end = start + 1; end < list->count && list->codes[end] != JUNGSEONG_O_YAE;) end++;
        int32_t *codes = list->codes + start;
        utf8proc_ssize_t count = (utf8proc_ssize_t)(end - start);
        if (form.compose)
            count = utf8proc_normalize_utf32(codes, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        for (utf8proc_ssize_t i = 0; i < count; i++) utf8_append(out, codes[i]);
    }
}

void unicode_normalize(span text, unicode_form form, text_buffer *out) {
    code_list list = {0};
    for (size_t done = 0, end; done < text.length && !out->failed; done = end) {
        /* ASCII is in every form already, though its last letter may take the marks that follow. */
        size_t start = done;
        while (start < text.length && is_ascii(text.bytes[start])) start++;
        for (end = start; end < text.length && !is_ascii(text.bytes[end]);) end++;
        if (start > done) start--;
        text_append(out, text.bytes + done, start - done);
        if (decompose((span){text.bytes + start, end - start}, form, &list)) {
            order_marks(&list);
            append_codes(&list, form, out);
        } else {
            out->failed = true;
        }
    }
    mem_free(list.codes);
}

/* ---- The byte alphabet: printable Latin-1 is itself, and other bytes map from U+0100 up ---- */

enum { FOR_NUL = 0x100, FOR_DELETE = 0x121, FOR_SOFT_HYPHEN = 0x143, SOFT_HYPHEN = 0xAD };

static int32_t letter_of_byte(int32_t byte) {
    if (byte <= ' ') return FOR_NUL + byte;
    if (within(byte, 0x7F, 0xA0)) return FOR_DELETE + byte - 0x7F;
    return byte == SOFT_HYPHEN ? FOR_SOFT_HYPHEN : byte;
}

static int32_t byte_of_letter(int32_t code) {
    if (code < FOR_NUL) return letter_of_byte(code) == code ? code : -1;
    if (code < FOR_DELETE) return code - FOR_NUL;
    if (code < FOR_SOFT_HYPHEN) return code - FOR_DELETE + 0x7F;
    return code == FOR_SOFT_HYPHEN ? SOFT_HYPHEN : -1;
}

void byte_alphabet_spell(span bytes, text_buffer *out) {
    uint8_t block[256];
    for (size_t i = 0; i < bytes.length;) {
        size_t used = 0;
        for (; i < bytes.length && used + 2 <= sizeof block; i++) {
            int32_t code = letter_of_byte((uint8_t)bytes.bytes[i]);
            if (code >= 0x80) block[used++] = (uint8_t)(0xC0 | code >> 6);
            block[used++] = (uint8_t)(code < 0x80 ? code : 0x80 | (code & 0x3F));
        }
        text_append(out, block, used);
    }
}

void byte_alphabet_read(span token, text_buffer *out) {
    size_t before = out->length;
    for (size_t offset = 0; offset < token.length;) {
        int32_t byte = byte_of_letter(utf8_next(token, &offset));
        if (byte < 0) {
            text_truncate(out, before);
            span_append(out, token);
            return;
        }
        text_append(out, &(uint8_t){(uint8_t)byte}, 1);
    }
}
