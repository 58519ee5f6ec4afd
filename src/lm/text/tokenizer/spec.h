/* Typed reads of the settings in tokenizer.json. A null setting counts as an absent one. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_SPEC_H
#define PLIANT_LM_TEXT_TOKENIZER_SPEC_H

#include "base/arena.h"
#include "base/error.h"
#include "lm/common/span.h"

#include <jansson.h>

/* Ids index tables, so a damaged one must not ask for gigabytes. */
enum { MAX_TOKEN_ID = (1 << 22) - 1 };

const json_t *spec_get(const json_t *object, const char *name);

pli_status spec_flag(const json_t *object, const char *name, bool fallback, bool *value);
pli_status spec_list(const json_t *object, const char *name, const json_t **list);

/* A whole number from 0 to MAX_TOKEN_ID. `name` is for the message. */
pli_status spec_number(const json_t *number, const char *name, int32_t *value);

/* These copy the string into `memory`. */
pli_status spec_text(const json_t *object, const char *name, arena *memory, span *value);
pli_status spec_character(const json_t *object, const char *name, arena *memory, span *value);

/* The index of a string in `choices`, which ends with NULL. A negative `fallback` requires it. */
pli_status spec_choice(const json_t *object, const char *name, const char *const *choices,
                       int fallback, int *index);

/* Puts "place: " before the message of a failure. */
pli_status spec_within(const char *place, pli_status status);

/* A section of the file that holds one stage, or a Sequence of them. */
typedef struct {
    const char *name, *list_name;
    const char *const *types; /* ends with NULL */
    pli_status (*read_stage)(void *target, arena *memory, int type, const json_t *stage);
} spec_section;

/* Calls read_stage for each stage in order, at most MAX_STAGES times. */
pli_status spec_read_stages(const json_t *root, const spec_section *section, void *target,
                            arena *memory);

#endif
