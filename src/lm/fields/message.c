/* The fields of a chat's message. */
#include "lm/fields/fields.h"

static const pli_file_field rows[] = {
    HONOURED("role", "who speaks"),
};

const field_table message_fields = FIELD_TABLE("message", rows);
