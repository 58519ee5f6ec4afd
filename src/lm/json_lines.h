/* A file of JSON Lines, read one value at a time. */
#ifndef PLIANT_LM_JSON_LINES_H
#define PLIANT_LM_JSON_LINES_H

#include "base/text.h"

#include <jansson.h>

typedef struct {
    FILE *stream;
    int64_t line; /* of the latest value or error, from 1 */
    bool after_return;
    text_buffer text;
} json_lines;

/* Sets *value to the next line that is not blank, for json_decref, or to NULL at the end. An error
 * names the cause alone. */
pli_status json_lines_next(json_lines *reader, json_t **value);

#endif
