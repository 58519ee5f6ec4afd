/* The fields of config.json. */
#include "lm/fields/fields.h"

static const pli_file_field rows[] = {
    HONOURED("model_type", "the family"),
};

const field_table config_fields = FIELD_TABLE("config", rows);
