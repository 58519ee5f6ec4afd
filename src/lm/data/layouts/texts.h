/* The records of encoders. They are not yet tokenized, so that many can be at once. */
#ifndef PLIANT_LM_DATA_LAYOUTS_TEXTS_H
#define PLIANT_LM_DATA_LAYOUTS_TEXTS_H

#include "lm/common/span.h"
#include "lm/data/readers/text_columns.h"
#include "pliant_lm.h"

#include <jansson.h>

/* What the reader wants of a record. */
typedef enum {
    TEXTS_ONE,         /* a text, or ids */
    TEXTS_ONE_OR_PAIR, /* or a pair too */
    TEXTS_PAIR,        /* a pair, or the ids of one */
    TEXTS_TO_MATCH,    /* an anchor, its positive, and any negatives */
} text_shape;

/* Starts as {0}, and holds its own references. */
typedef struct {
    int64_t index;
    const char *file; /* these two as in pli_record */
    int64_t line;
    json_t *texts;         /* strings: the text, any pair, and any negatives; NULL with ids */
    pli_tokens ids, types; /* given in place of texts; `types` is empty if all are 0 */
    json_t *label;         /* as the file has it, so a string in CSV; NULL if there is none */
} text_record;

static inline size_t text_record_count(const text_record *record) {
    return json_array_size(record->texts);
}

static inline span text_record_text(const text_record *record, size_t index) {
    const json_t *text = json_array_get(record->texts, index);
    return (span){json_string_value(text), json_string_length(text)};
}

/* Whether the label is a finite number, a flag, or a string that spells one of those. */
bool text_record_label_number(const text_record *record, double *number);

void text_record_free(text_record *record);

/* Reads an entry. `text_cells` is as in file_entry. Free the record even after a failure. */
pli_status texts_from_entry(text_record *record, const text_columns *chosen, text_shape shape,
                            json_t *entry, bool text_cells);

pli_status texts_from_ids(text_record *record, text_shape shape, const int32_t *ids, size_t count);

#endif
