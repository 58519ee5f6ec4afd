/* BERT's rules for characters. Most text is ASCII, which needs no look-up in Unicode's tables. */
#include "lm/text/tokenizer/bert_text.h"

#include "lm/common/unicode.h"

#include <utf8proc.h>

static bool within(int32_t code, int32_t first, int32_t last) {
    return code >= first && code <= last;
}

/* ---- Categories ---- */

/* For BERT, `tokenizers` uses the categories of Unicode 8. These ranges hold the nonspacing marks,
 * punctuation and format characters added from then to Unicode 15, and no older ones. */
static const int32_t newer[][2] = {
    {0x61D, 0x61D},     {0x7FD, 0x7FD},     {0x890, 0x8E2},     {0x9FD, 0x9FE},
    {0xA76, 0xA76},     {0xAFA, 0xAFF},     {0xB55, 0xB55},     {0xC04, 0xC3C},
    {0xC77, 0xC77},     {0xC84, 0xC84},     {0xD00, 0xD00},     {0xD3B, 0xD3C},
    {0xD81, 0xD81},     {0xEBA, 0xEBA},     {0xECE, 0xECE},     {0x180F, 0x1886},
    {0x1ABF, 0x1ACE},   {0x1B7D, 0x1B7E},   {0x1DF6, 0x1DFB},   {0x2E43, 0x2E5D},
    {0xA82C, 0xA82C},   {0xA8C5, 0xA8C5},   {0xA8FF, 0xA8FF},   {0xA9BD, 0xA9BD},
    {0x10D24, 0x10F89}, {0x11070, 0x11074}, {0x110C2, 0x110CD}, {0x111CF, 0x111CF},
    {0x1123E, 0x11241}, {0x1133B, 0x1133B}, {0x11438, 0x1145E}, {0x11660, 0x1166C},
    {0x116B9, 0x116B9}, {0x1182F, 0x11FFF}, {0x12FF1, 0x13455}, {0x16E97, 0x16F4F},
    {0x16FE2, 0x16FE4}, {0x1CF00, 0x1CF46}, {0x1E000, 0x1E4EF}, {0x1E944, 0x1E95F},
};

static bool is_newer(int32_t code) {
    for (int i = 0; i < COUNT_OF(newer) && code >= newer[i][0]; i++)
        if (code <= newer[i][1]) return true;
    return false;
}

/* Whether a character's category in Unicode 8 is one of those from `first` to `last`. */
static bool has_category(int32_t code, int32_t first, int32_t last) {
    int32_t category = code == 0x166D || code == 0x111C9   ? UTF8PROC_CATEGORY_PO
                       : code == 0x1734 || code == 0x1171E ? UTF8PROC_CATEGORY_MN
                                                           : (int32_t)utf8proc_category(code);
    return within(category, first, last) && !is_newer(code);
}

/* ---- Normalizing ---- */

typedef enum { KEEP, DROP, TO_SPACE, BETWEEN_SPACES } character_edit;

static inline void edit_characters(span text, character_edit (*edit_of)(int32_t code),
                                   text_buffer *out) {
    size_t copied = 0;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        character_edit edit = edit_of(utf8_next(text, &end));
        if (edit == KEEP) continue;
        text_append(out, text.bytes + copied, start - copied);
        copied = end;
        if (edit == BETWEEN_SPACES) {
            text_add(out, " ");
            text_append(out, text.bytes + start, end - start);
        }
        if (edit != DROP) text_add(out, " ");
    }
    span_append(out, span_from(text, copied));
}

static character_edit cleaning_edit(int32_t code) {
    if (within(code, ' ', '~')) return KEEP;
    if (code == '\t' || code == '\n' || code == '\r') return TO_SPACE;
    if (code == 0xFFFD || has_category(code, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO))
        return DROP;
    return unicode_is_space(code) ? TO_SPACE : KEEP;
}

/* `tokenizers` starts Extension E at U+2B920, where Unicode has U+2B820. */
static character_edit ideograph_edit(int32_t code) {
    bool is_ideograph = within(code, 0x3400, 0x4DBF) || within(code, 0x4E00, 0x9FFF) ||
                        within(code, 0xF900, 0xFAFF) || within(code, 0x20000, 0x2A6DF) ||
                        within(code, 0x2A700, 0x2B81F) || within(code, 0x2B920, 0x2CEAF) ||
                        within(code, 0x2F800, 0x2FA1F);
    return is_ideograph ? BETWEEN_SPACES : KEEP;
}

static character_edit nonspacing_edit(int32_t code) {
    if (code < 0x80) return KEEP;
    return has_category(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN) ? DROP : KEEP;
}

static character_edit mark_edit(int32_t code) {
    int32_t category = (int32_t)utf8proc_category(code);
    return within(category, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME) ? DROP : KEEP;
}

void bert_clean(span text, text_buffer *out) { edit_characters(text, cleaning_edit, out); }

void bert_space_ideographs(span text, text_buffer *out) {
    edit_characters(text, ideograph_edit, out);
}

void bert_drop_nonspacing_marks(span text, text_buffer *out) {
    edit_characters(text, nonspacing_edit, out);
}

void bert_drop_marks(span text, text_buffer *out) { edit_characters(text, mark_edit, out); }

/* ---- Splitting ---- */

/* ASCII's symbols, such as $ and +, count as punctuation too. */
static bool is_punctuation(int32_t code) {
    if (code >= 0x80) return has_category(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
    return !within(code | 0x20, 'a', 'z') && !within(code, '0', '9') && within(code, '!', '~');
}

size_t bert_next_word(span text, size_t *start, bool split_punctuation) {
    size_t end = *start = unicode_skip_space(text, *start);
    for (size_t next = end; next < text.length; end = next) {
        int32_t code = utf8_next(text, &next);
        if (unicode_is_space(code)) break;
        if (split_punctuation && is_punctuation(code)) return end == *start ? next : end;
    }
    return end;
}
