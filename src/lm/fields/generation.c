/* The fields of generation_config.json. */
#include "lm/fields/fields.h"

static const pli_file_field rows[] = {
    HONOURED("do_sample", "samples, or else is greedy"),
};

const field_table generation_fields = FIELD_TABLE("generation", rows);
