/* The fields of tokenizer_config.json. */
#include "lm/fields/fields.h"

static const pli_file_field rows[] = {
    HONOURED("chat_template", "writes chats"),
};

const field_table tokenizer_fields = FIELD_TABLE("tokenizer", rows);
