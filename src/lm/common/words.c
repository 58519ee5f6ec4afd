/* Trims white space, and looks words up in lists. */
#include "lm/common/words.h"

#include "lm/common/unicode.h"

#include <fnmatch.h>
#include <utf8proc.h>

bool is_python_space(int32_t code) {
    if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    return code == 0x85 || code == 0x2028 || code == 0x2029 ||
           utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

span span_trim(span text, int sides) {
    size_t start = 0, end = text.length;
    for (size_t at = 0; sides & TRIM_START && at < end && is_python_space(utf8_next(text, &at));)
        start = at;
    for (size_t at = end;
         sides & TRIM_END && at > start && is_python_space(utf8_previous(text, &at));)
        end = at;
    return (span){text.bytes + start, end - start};
}

bool span_among(span word, const char *words) {
    for (size_t length; *words; words += length + (words[length] == ' ')) {
        length = strcspn(words, " ");
        if (length == word.length && memcmp(words, word.bytes, length) == 0) return true;
    }
    return false;
}

bool matches_any(const char *name, const char *const *patterns, int count) {
    for (int i = 0; i < count; i++)
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    return false;
}
