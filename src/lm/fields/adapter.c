/* The fields of adapter_config.json. */
#include "lm/fields/fields.h"

static const pli_file_field rows[] = {
    HONOURED("r", "the rank"),
};

const field_table adapter_fields = FIELD_TABLE("adapter", rows);
