/* Reading and making the names of GGUF files. */
#include "lm/common/gguf_names.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define SUFFIX ".gguf"
#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"

enum { DIGITS = 5, NUMBERS_BYTES = sizeof "-00001-of-00003" - 1 };

bool gguf_name_has_suffix(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && strcasecmp(dot, SUFFIX) == 0;
}

gguf_name gguf_name_parse(const char *name) {
    size_t length = strlen(name);
    if (!gguf_name_has_suffix(name)) return (gguf_name){.stem_length = length};
    gguf_name whole = {.stem_length = length - strlen(SUFFIX)};
    if (whole.stem_length < NUMBERS_BYTES) return whole;
    const char *numbers = name + whole.stem_length - NUMBERS_BYTES;
    if (fnmatch("-" NUMBER "-of-" NUMBER ".*", numbers, 0) != 0) return whole;
    gguf_name split = {.stem_length = (size_t)(numbers - name),
                       .part = (int)strtol(numbers + 1, NULL, 10),
                       .parts = (int)strtol(numbers + NUMBERS_BYTES - DIGITS, NULL, 10)};
    return split.part >= 1 && split.part <= split.parts ? split : whole;
}

const char *gguf_name_of_part(arena *memory, const char *name, int part) {
    char *other = arena_string(memory, name);
    size_t dash = gguf_name_parse(name).stem_length;
    for (size_t i = DIGITS; other && i > 0; i--, part /= 10)
        other[dash + i] = (char)('0' + part % 10);
    return other;
}
