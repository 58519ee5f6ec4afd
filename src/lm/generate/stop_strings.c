/* Matching stop strings, and holding back text that may turn out to begin one. */
#include "lm/generate/stop_strings.h"

#include "base/error.h"
#include "lm/common/unicode.h"

#include <string.h>

pli_status stop_strings_check(const stop_strings *stops) {
    if (stops->count < 0 || (stops->count > 0 && !stops->strings))
        return FAIL(PLI_ERROR_ARGUMENT, "stops does not hold stop_count (%d) strings",
                    stops->count);
    for (int i = 0; i < stops->count; i++) {
        const char *stop = stops->strings[i];
        if (!stop || !*stop) return FAIL(PLI_ERROR_ARGUMENT, "a stop string is empty");
        size_t length = strlen(stop);
        if (utf8_valid_length((span){stop, length}) < length)
            return FAIL(PLI_ERROR_ARGUMENT, "a stop string is not valid UTF-8");
    }
    return PLI_OK;
}

bool stop_strings_scan(const stop_strings *stops, text_buffer *text, size_t *clear) {
    size_t first_possible = text->length;
    for (size_t at = *clear; at < text->length; at++)
        for (int i = 0; i < stops->count; i++) {
            size_t length = strlen(stops->strings[i]), left = text->length - at;
            if (memcmp(text->bytes + at, stops->strings[i], length < left ? length : left) != 0)
                continue;
            if (length <= left) {
                text_truncate(text, at);
                *clear = at;
                return true;
            }
            if (at < first_possible) first_possible = at;
        }
    *clear = first_possible;
    return false;
}
