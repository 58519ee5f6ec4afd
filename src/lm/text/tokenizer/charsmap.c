/* Checking and applying a precompiled charsmap. It holds the size of the trie in bytes, the trie in
 * the layout of darts-clone, and the replacements. */
#include "lm/text/tokenizer/charsmap.h"

#include "lm/common/unicode.h"

#include <nettle/base64.h>
#include <utf8proc.h>

enum { UNIT_BYTES = 4, MAX_REPLACEMENT_BYTES = 256 };

/* ---- The trie ---- */

/* A unit is either a value, with this bit set, or a node with a label and an offset. A node's child
 * is at position ^ offset ^ byte, and its value, if it has one, is the child of byte 0. */
static const uint32_t value_bit = 1U << 31;

static uint32_t read_word(const uint8_t *bytes) {
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

/* A position outside the trie reads as a value, which is no node's child and is out of range. */
static uint32_t unit_at(const charsmap *rules, uint32_t position) {
    if (position >= rules->unit_count) return UINT32_MAX;
    return read_word(rules->units + (size_t)position * UNIT_BYTES);
}

static uint32_t label_of(uint32_t unit) { return unit & (value_bit | 0xFF); }
static bool has_value(uint32_t unit) { return unit >> 8 & 1; }
static uint32_t offset_of(uint32_t unit) { return unit >> 10 << (unit >> 9 & 1 ? 8 : 0); }

/* The replacement of the shortest rule that `text` starts with, or NULL. */
static const char *find_rule(const charsmap *rules, span text) {
    uint32_t position = offset_of(unit_at(rules, 0));
    for (size_t i = 0; i < text.length && text.bytes[i]; i++) {
        position ^= (uint8_t)text.bytes[i];
        uint32_t unit = unit_at(rules, position);
        if (label_of(unit) != (uint8_t)text.bytes[i]) break;
        position ^= offset_of(unit);
        if (has_value(unit))
            return rules->replacements.bytes + (unit_at(rules, position) & ~value_bit);
    }
    return NULL;
}

/* ---- Loading ---- */

static pli_status check_rules(const charsmap *rules) {
    span all = rules->replacements;
    if (utf8_valid_length(all) < all.length)
        return FAIL(PLI_ERROR_FORMAT, "its replacements are not UTF-8");
    for (size_t start = 0, length; start < all.length; start += length + 1) {
        length = strlen(all.bytes + start);
        if (length > MAX_REPLACEMENT_BYTES)
            return FAIL(PLI_ERROR_UNSUPPORTED, "a replacement is longer than %d bytes",
                        MAX_REPLACEMENT_BYTES);
    }
    for (uint32_t position = 0; position < rules->unit_count; position++) {
        uint32_t unit = unit_at(rules, position);
        if (unit & value_bit || !has_value(unit)) continue;
        uint32_t start = unit_at(rules, position ^ offset_of(unit)) & ~value_bit;
        if (start > all.length || (all.bytes[start] & 0xC0) == 0x80)
            return FAIL(PLI_ERROR_FORMAT, "node %u of its trie points to no replacement", position);
    }
    return PLI_OK;
}

pli_status charsmap_load(charsmap *result, span base64, arena *memory) {
    /* The extra byte stays 0, and ends the last replacement if the file does not. */
    size_t length = BASE64_DECODE_LENGTH(base64.length);
    uint8_t *bytes = ARENA_NEW(memory, uint8_t, length + 1);
    if (!bytes) return PLI_ERROR_MEMORY;
    struct base64_decode_ctx state;
    base64_decode_init(&state);
    if (!base64_decode_update(&state, &length, bytes, base64.length, base64.bytes) ||
        !base64_decode_final(&state))
        return FAIL(PLI_ERROR_FORMAT, "it is not Base64");
    size_t trie_bytes = length >= UNIT_BYTES ? read_word(bytes) : 0;
    if (!trie_bytes || trie_bytes % UNIT_BYTES || trie_bytes > length - UNIT_BYTES)
        return FAIL(PLI_ERROR_FORMAT, "its %zu bytes do not hold a trie", length);
    result->units = bytes + UNIT_BYTES;
    result->unit_count = (uint32_t)(trie_bytes / UNIT_BYTES);
    result->replacements = span_from((span){(char *)bytes, length}, UNIT_BYTES + trie_bytes);
    TRY(check_rules(result));
    for (int code = 0; code < COUNT_OF(result->keeps_ascii); code++)
        result->keeps_ascii[code] = !find_rule(result, (span){&(char){(char)code}, 1});
    return PLI_OK;
}

/* ---- Applying ---- */

/* Moves over ASCII that no rule changes. Such a byte is a grapheme cluster of its own unless it is
 * CR or something other than ASCII follows. */
static size_t skip_plain(const charsmap *rules, span text, size_t offset) {
    size_t end = offset;
    for (; end < text.length && (uint8_t)text.bytes[end] < 0x80; end++)
        if (!rules->keeps_ascii[(uint8_t)text.bytes[end]] || text.bytes[end] == '\r') return end;
    return end > offset && end < text.length ? end - 1 : end;
}

static size_t cluster_end(span text, size_t offset) {
    utf8proc_int32_t state = 0;
    int32_t last = utf8_next(text, &offset);
    for (size_t next = offset; next < text.length; offset = next) {
        int32_t code = utf8_next(text, &next);
        if (utf8proc_grapheme_break_stateful(last, code, &state)) break;
        last = code;
    }
    return offset;
}

/* As in `tokenizers`, a rule for the start of a short cluster replaces all of it. Any other cluster
 * is replaced a character at a time. */
static void replace_cluster(const charsmap *rules, span cluster, text_buffer *out) {
    enum { SHORT_CLUSTER_BYTES = 5 };
    const char *rule = cluster.length <= SHORT_CLUSTER_BYTES ? find_rule(rules, cluster) : NULL;
    if (rule) {
        text_add(out, rule);
        return;
    }
    while (cluster.length) {
        span character = {cluster.bytes, utf8_width(cluster.bytes[0])};
        rule = find_rule(rules, character);
        span_append(out, rule ? span_of(rule) : character);
        cluster = span_from(cluster, character.length);
    }
}

void charsmap_apply(const charsmap *rules, span text, text_buffer *out) {
    for (size_t done = 0; done < text.length;) {
        size_t start = skip_plain(rules, text, done);
        if (start > done) text_append(out, text.bytes + done, start - done);
        if (start == text.length) return;
        done = cluster_end(text, start);
        replace_cluster(rules, (span){text.bytes + start, done - start}, out);
    }
}
