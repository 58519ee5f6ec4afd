/* The part of Jinja that chat templates use, set up as transformers sets it up. */
#ifndef PLIANT_LM_TEXT_TEMPLATE_TEMPLATE_H
#define PLIANT_LM_TEXT_TEMPLATE_TEMPLATE_H

#include "base/arena.h"
#include "lm/common/span.h"

#include <jansson.h>
#include <time.h>

/* Starts as {0}. Any number of threads may render one at once. */
typedef struct {
    arena memory;
    const struct syntax *body;
    bool reads_date; /* The source mentions strftime_now. */
} parsed_template;

/* Free the arena either way. An error gives the line and the cause. */
pli_status template_parse(parsed_template *parsed, span source);

/* The output of a {% generation %} block, or of a loop's iteration over one of the "messages". */
typedef struct {
    size_t start, end;
    int64_t message; /* the index of the message that the enclosing loop is at, or -1 */
    bool generated;  /* It is a generation block. */
} output_region;

/* Starts as {0}. */
typedef struct {
    arena memory;
    span text;
    VEC(output_region) regions;
    bool safe_is_plain; /* An input: `safe` gives plain strings, as version 1 of data_set_rules
                           needs. */
    int64_t date; /* An input: the template_date that strftime_now gives, or 0 for the present. */
} rendering;

/* The local date and time of a moment, as seconds since 1970. It reads the same in any time zone.
 */
int64_t template_date(time_t moment);

/* `variables` is an object. Free the arena either way. */
pli_status template_render(const parsed_template *parsed, json_t *variables, rendering *out);

static inline span span_of_json(const json_t *string) {
    return (span){json_string_value(string), json_string_length(string)};
}

typedef struct {
    char text[48];
} real_digits;

/* A finite number as Python writes it: the fewest digits that read back the same. */
real_digits python_real(double real);

#endif
