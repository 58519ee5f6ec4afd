/* The part of Jinja that chat templates use, set up as transformers sets it up. */
#ifndef PLIANT_LM_TEMPLATE_TEMPLATE_H
#define PLIANT_LM_TEMPLATE_TEMPLATE_H

#include "base/arena.h"
#include "lm/tokenizer/piece.h"

#include <jansson.h>

/* Starts as {0}. Any number of threads may render one at once. */
typedef struct {
    arena memory;
    const struct syntax *body;
} parsed_template;

/* Free the arena either way. An error gives the line and the cause. */
pli_status template_parse(parsed_template *parsed, span source);

/* What a {% generation %} block wrote, or a loop's pass over one of the variable "messages". */
typedef struct {
    size_t start, end;
    int64_t message; /* its index, or -1 for a generation block */
} output_region;

/* Starts as {0}. */
typedef struct {
    arena memory;
    span text;
    VEC(output_region) regions;
} rendering;

/* `variables` is an object. Free the arena either way. */
pli_status template_render(const parsed_template *parsed, json_t *variables, rendering *out);

#endif
