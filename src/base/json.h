/* A wrapper for jansson's parser, which would report a failed allocation as a syntax error. */
#ifndef PLIANT_BASE_JSON_H
#define PLIANT_BASE_JSON_H

#include "base/error.h"

#include <errno.h>
#include <jansson.h>

/* Like json_loadb, except that an error with no text means that memory ran out. */
static inline json_t *json_parse(const char *text, size_t length, size_t flags,
                                 json_error_t *error) {
    errno = 0;
    json_t *parsed = json_loadb(text, length, flags, error);
    if (!parsed && (errno == ENOMEM || !error->text[0])) *error = (json_error_t){0};
    return parsed;
}

/* Call this after a parse has failed, before blaming the text. */
static inline pli_status json_had_memory(const json_error_t *error) {
    return error->text[0] ? PLI_OK : FAIL(PLI_ERROR_MEMORY, "out of memory while reading JSON");
}

#endif
