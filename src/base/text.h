/* A growing string. Running out of memory sets `failed`, so that a writer checks once. */
#ifndef PLIANT_BASE_TEXT_H
#define PLIANT_BASE_TEXT_H

#include "pliant.h"

#include <stdarg.h>

/* Initialise with {0}. */
typedef struct {
    char *bytes;
    size_t length, capacity;
    bool failed;
} text_buffer;

void text_append(text_buffer *out, const void *bytes, size_t length);
void text_add(text_buffer *out, const char *string);
void text_printf(text_buffer *out, const char *format, ...) PLI_PRINTF(2, 3);
void text_vprintf(text_buffer *out, const char *format, va_list arguments) PLI_PRINTF(2, 0);
void text_truncate(text_buffer *out, size_t length);

/* The text so far, NUL-terminated and never NULL. */
const char *text_string(const text_buffer *out);

/* Hands the bytes to the caller, who frees them with mem_free. If memory ran out, returns NULL and
 * sets the thread's error. */
char *text_take(text_buffer *out);
void text_free(text_buffer *out);

#endif
