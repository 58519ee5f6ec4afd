/* Which field of an entry plays which part in a record. */
#ifndef PLIANT_LM_DATA_READERS_COLUMNS_H
#define PLIANT_LM_DATA_READERS_COLUMNS_H

#include "base/arena.h"
#include "base/text.h"

#include <jansson.h>

typedef enum {
    /* Each of the first four makes a kind of record. */
    PART_TEXT,
    PART_IDS,
    PART_PROMPT,
    PART_MESSAGES,
    PART_COMPLETION,
    PART_TOOLS,

    /* These belong to the layouts of Alpaca and Dolly. */
    PART_INSTRUCTION,
    PART_INPUT,
    PART_CONTEXT,
    PART_OUTPUT,
    PART_RESPONSE,
    PART_HISTORY,

    /* These go with a chat. */
    PART_SYSTEM,
    PART_FUNCTIONS,
    PART_DOCUMENTS,
    PART_KWARGS,

    /* These go with token ids. */
    PART_LABELS,
    PART_COMPLETION_MASK,
    PART_ASSISTANT_MASKS,
    PART_LOSS_MASK,
    PART_TOKEN_TYPES,
    PART_ATTENTION_MASK,
    PART_POSITION_IDS,
    PART_SEQ_LENGTHS,
    PART_COUNT
} record_part;

typedef struct {
    const char *chosen[PART_COUNT]; /* The user's name for a part, or NULL. */
    bool any_chosen;
    bool version1_rules; /* Only the parts and names of version 1 of the rules are read. */
    const struct text_columns *of_encoder; /* If it is not NULL, it applies in place of these. */
    bool takes_matches; /* A header of anchors and positives is one too, if these find none. */
} column_names;

/* An entry's fields, by the part that they play. Starts as {0}. Each value holds a reference, or is
 * NULL. */
typedef struct {
    json_t *parts[PART_COUNT];
    const char *names[PART_COUNT]; /* the field that each part was read from */
    json_t *whole;
    bool text_cells;
} entry_fields;

/* `choice` is pli_data_options.columns, and may be NULL. */
pli_status columns_choose(column_names *columns, const char *choice, arena *memory);

/* Compares column names, ignoring letter case and surrounding white space. */
bool column_is(const char *name, const char *wanted);

/* Whether some layout reads a column of this name. */
bool column_is_known(const char *name);

/* Whether columns with these names make a record; if not, the error says why. *is_header is also
 * set for names that are a header beyond doubt but are refused, such as two named "text". */
pli_status columns_check(const column_names *columns, const char *const *names, size_t count,
                         bool *is_header);

/* Takes the parts from a JSON value. Null fields count as absent. */
pli_status entry_from_json(entry_fields *entry, const column_names *columns, json_t *value);

/* Takes the parts from a table's row, an object of strings. Blank cells count as absent, and *found
 * is false if that leaves no record. Free the entry either way. */
pli_status entry_from_cells(entry_fields *entry, const column_names *columns, json_t *cells,
                            bool *found);
void entry_free(entry_fields *entry);

/* The name of a part in this entry, for error messages. */
const char *entry_field_name(const entry_fields *entry, record_part part);

/* Replaces a part, taking over the reference. NULL removes it. */
void entry_set(entry_fields *entry, record_part part, json_t *value);

/* Parses a list or an object that was saved as a string of JSON. Other values stay as they are. */
pli_status entry_parse(entry_fields *entry, record_part part);

/* Turns an object of equally long lists into a list of objects. Other values stay as they are. */
pli_status entry_transpose(entry_fields *entry, record_part part);

#endif
