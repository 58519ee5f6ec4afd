/* Which column or field of a row plays which part in a record. */
#ifndef PLIANT_LM_ROWS_COLUMNS_H
#define PLIANT_LM_ROWS_COLUMNS_H

#include "base/arena.h"
#include "base/text.h"

#include <jansson.h>

/* Those before PART_COMPLETION each make a kind of record. */
typedef enum {
    PART_TEXT,
    PART_IDS,
    PART_PROMPT,
    PART_MESSAGES,
    PART_COMPLETION,
    PART_TOOLS,
    PART_COUNT
} record_part;

extern const char *const part_names[PART_COUNT];

typedef struct {
    const char *names[PART_COUNT]; /* NULL for a part that is not read */
    bool chosen;                   /* by the user */
} column_names;

/* Each holds a reference, or is NULL. */
typedef struct {
    json_t *parts[PART_COUNT];
} record_row;

/* `choice` is pli_data_options.columns, and may be NULL. */
pli_status columns_choose(column_names *columns, const char *choice, arena *memory);

/* Letter case, and white space around a name, do not matter. */
bool column_is(const char *name, const char *wanted);

/* Whether columns with these names make a record; if not, the error says why. *is_header is also
 * set for names that are a header beyond doubt but are refused, such as two named "text". */
pli_status columns_check(const column_names *columns, const char *const *names, size_t count,
                         bool *is_header);

/* Takes the parts from a JSON value. Null fields count as absent. */
pli_status row_from_json(record_row *row, const column_names *columns, json_t *value);

/* Takes the parts from a table's row, an object of strings. Blank cells count as absent, and
 * *found is false if that leaves no record. */
pli_status row_from_cells(record_row *row, const column_names *columns, json_t *cells, bool *found);
void row_free(record_row *row);

#endif
