/* The fields of a data record. */
#include "lm/fields/fields.h"

static const pli_file_field rows[] = {
    HONOURED("text", "a text"),
};

const field_table record_fields = FIELD_TABLE("record", rows);
