/* Finding stop strings in text that arrives piece by piece. */
#ifndef PLIANT_LM_GENERATE_STOP_STRINGS_H
#define PLIANT_LM_GENERATE_STOP_STRINGS_H

#include "base/text.h"

typedef struct {
    const char *const *strings;
    int count;
} stop_strings;

pli_status stop_strings_check(const stop_strings *stops);

/* Moves *clear, before which no stop string begins, as far on as the text so far allows. If it
 * then stands at a whole stop string, cuts the text there and returns true. */
bool stop_strings_scan(const stop_strings *stops, text_buffer *text, size_t *clear);

#endif
