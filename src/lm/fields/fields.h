/* What Pliant does with each field of the files that other tools write. There is one table for
 * each kind of file, and tests/peers compares it with the fields that those tools know. */
#ifndef PLIANT_LM_FIELDS_FIELDS_H
#define PLIANT_LM_FIELDS_FIELDS_H

#include "pliant_lm.h"

#include <jansson.h>

typedef struct {
    const char *name;
    const pli_file_field *fields;
    size_t count;
} field_table;

/* Rows of a table. A name may have the wildcards of fnmatch, and the first row that matches a key
 * decides. So a last row named "*" says what becomes of unknown keys, which otherwise have no
 * effect. Members that follow `note` are given by name, as in `.scope = "gpt2"`. */
#define HONOURED(field, ...) \
    { .name = field, .use = PLI_FIELD_HONOURED, .note = __VA_ARGS__ }
#define REFUSED(field, ...) \
    { .name = field, .use = PLI_FIELD_REFUSED, .note = __VA_ARGS__ }
#define NO_EFFECT(field, ...) \
    { .name = field, .use = PLI_FIELD_NO_EFFECT, .note = __VA_ARGS__ }

#define FIELD_TABLE(name, rows) \
    { name, rows, sizeof(rows) / sizeof *(rows) }

extern const field_table config_fields, generation_fields, tokenizer_fields, adapter_fields,
    sentence_fields, record_fields, message_fields;

/* The row for a key, or NULL. Rows with a scope count only if it has the word `scope`, which may
 * be NULL. */
const pli_file_field *fields_find(const field_table *table, const char *scope, const char *key);

/* Fails for the first key of an object that the table refuses, unless its value is harmless. The
 * message names the key and the value, and leaves the file to the caller. */
pli_status fields_check(const field_table *table, const char *scope, const json_t *object);

#endif
