/* UTF-8, character classes, normal forms, and the alphabet of byte-level tokenizers. */
#ifndef PLIANT_LM_COMMON_UNICODE_H
#define PLIANT_LM_COMMON_UNICODE_H

#include "lm/common/span.h"

/* Returns how many bytes at the start of nonempty text are a valid prefix of a character (0 if none
 * are). `whole` says whether they complete it. */
size_t utf8_prefix(span text, bool *whole);

/* How many bytes at the start of the text are ASCII. */
size_t utf8_ascii_length(span text);

/* The offset of the first invalid character, or the length. */
size_t utf8_valid_length(span text);

/* The next three need valid text. */
static inline size_t utf8_width(char first) {
    uint8_t byte = (uint8_t)first;
    return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

/* Reads the character at *offset, and moves past it. */
static inline int32_t utf8_next(span text, size_t *offset) {
    const uint8_t *bytes = (const uint8_t *)text.bytes + *offset;
    size_t width = utf8_width((char)bytes[0]);
    int32_t code = width == 1 ? bytes[0] : bytes[0] & (0x7F >> width);
    for (size_t i = 1; i < width; i++) code = code << 6 | (bytes[i] & 0x3F);
    *offset += width;
    return code;
}

/* Moves back over the character before *offset, and reads it. */
static inline int32_t utf8_previous(span text, size_t *offset) {
    do --*offset;
    while ((text.bytes[*offset] & 0xC0) == 0x80);
    size_t start = *offset;
    return utf8_next(text, &start);
}

void utf8_append(text_buffer *out, int32_t code);

/* Whether a character is a \w as UTS #18 defines it. */
bool unicode_is_word(int32_t code);

/* Whether a character is white space. The first is for those beyond ASCII. */
bool unicode_is_wide_space(int32_t code);
static inline bool unicode_is_space(int32_t code) {
    return code < 0x80 ? code == ' ' || (code >= '\t' && code <= '\r')
                       : unicode_is_wide_space(code);
}

/* Where the white space that starts at `offset` ends, and where the white space that ends at
 * `offset` starts, going back no further than `limit`. */
size_t unicode_skip_space(span text, size_t offset);
size_t unicode_skip_space_back(span text, size_t offset, size_t limit);

typedef struct {
    bool compose, compatibility;
} unicode_form;

/* These append to `out`, and report running out of memory there. */
void unicode_normalize(span text, unicode_form form, text_buffer *out);
void unicode_lowercase(span text, text_buffer *out);

/* Byte-level tokenizers spell each byte as one printable character below this code point. */
enum { BYTE_ALPHABET_END = 0x144 };

void byte_alphabet_spell(span bytes, text_buffer *out);

/* Appends the bytes that a token spells, or the token itself if it is not in that alphabet. */
void byte_alphabet_read(span token, text_buffer *out);

#endif
