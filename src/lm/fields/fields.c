/* Looking fields up in their tables, and refusing those that Pliant would not honour. */
#include "lm/fields/fields.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/common/json_text.h"
#include "lm/common/words.h"

#include <fnmatch.h>
#include <string.h>

static const field_table *const tables[] = {&config_fields,   &generation_fields, &tokenizer_fields,
                                            &sentence_fields, &adapter_fields,    &record_fields,
                                            &message_fields};

const pli_file_field *pli_file_field_at(size_t index, const char **table) {
    for (int i = 0; i < COUNT_OF(tables); index -= tables[i++]->count) {
        if (index >= tables[i]->count) continue;
        if (table) *table = tables[i]->name;
        return &tables[i]->fields[index];
    }
    return NULL;
}

const pli_file_field *fields_find(const field_table *table, const char *scope, const char *key) {
    for (const pli_file_field *row = table->fields; row < table->fields + table->count; row++)
        if (fnmatch(row->name, key, 0) == 0 &&
            (!row->scope || (scope && span_among(span_of(scope), row->scope))))
            return row;
    return NULL;
}

static bool is_harmless(const pli_file_field *row, const json_t *value) {
    if (json_is_null(value) || (json_is_array(value) && json_array_size(value) == 0) ||
        (json_is_object(value) && json_object_size(value) == 0))
        return true;
    if (!row->harmless) return json_is_false(value);
    return span_among(
        span_of(json_is_string(value) ? json_string_value(value) : json_text_describe(value).text),
        row->harmless);
}

pli_status fields_check(const field_table *table, const char *scope, const json_t *object) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) {
        const pli_file_field *row = fields_find(table, scope, key);
        if (row && row->use == PLI_FIELD_REFUSED && !is_harmless(row, value))
            return FAIL(PLI_ERROR_UNSUPPORTED, "%s is %s, which is not implemented (%s)", key,
                        json_text_describe(value).text, row->note);
    }
    return PLI_OK;
}
