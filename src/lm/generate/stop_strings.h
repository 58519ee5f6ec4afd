/* Finding stop strings in text that arrives piece by piece. */
#ifndef PLIANT_LM_GENERATE_STOP_STRINGS_H
#define PLIANT_LM_GENERATE_STOP_STRINGS_H

#include "base/text.h"

typedef struct {
    const char *const *strings;
    int count;
} stop_strings;

pli_status stop_strings_check(const stop_strings *stops);

/* No stop string begins before the offset *clear, and this advances it as far as the text allows.
 * If a whole stop string begins there, it truncates the text and returns true. */
bool stop_strings_scan(const stop_strings *stops, text_buffer *text, size_t *clear);

#endif
