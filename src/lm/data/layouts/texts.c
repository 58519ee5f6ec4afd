/* From an entry to the texts or ids, and the label, that an encoder takes. */
#include "lm/data/layouts/texts.h"

#include "base/error.h"
#include "lm/common/json_text.h"
#include "lm/data/layouts/layout.h"

#include <math.h>

void text_record_free(text_record *record) {
    json_decref(record->texts);
    json_decref(record->label);
    pli_tokens_free(&record->ids);
    pli_tokens_free(&record->types);
    *record = (text_record){0};
}

static bool is_blank_cell(const json_t *value, bool text_cells) {
    return text_cells && column_is(json_string_value(value), "");
}

/* JSON's parser reads the number, since strtod follows the locale. */
bool text_record_label_number(const text_record *record, double *number) {
    const char *text = json_string_value(record->label);
    json_error_t error;
    json_t *value = !text                      ? json_incref(record->label)
                    : column_is(text, "true")  ? json_true()
                    : column_is(text, "false") ? json_false()
                                               : json_text_parse_record(text, strlen(text), &error);
    *number = json_is_boolean(value)  ? json_is_true(value)
              : json_is_number(value) ? json_number_value(value)
                                      : NAN;
    json_decref(value);
    return isfinite(*number);
}

/* ---- Ids ---- */

static pli_status check_takes_ids(text_shape shape) {
    if (shape != TEXTS_TO_MATCH) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "the record has ids, and not an anchor and a positive");
}

pli_status texts_from_ids(text_record *record, text_shape shape, const int32_t *ids, size_t count) {
    TRY(check_takes_ids(shape));
    return pli_tokens_append(&record->ids, ids, count);
}

static pli_status read_ids(text_record *record, const char *column, json_t *object,
                           bool text_cells) {
    column_names columns = {.chosen[PART_IDS] = column, .any_chosen = true};
    entry_fields entry = {0};
    encoded_entry out = {0};
    pli_status status = text_cells ? entry_from_cells(&entry, &columns, object, &(bool){0})
                                   : entry_from_json(&entry, &columns, object);
    if (status == PLI_OK) status = entry_parse(&entry, PART_IDS);
    if (status == PLI_OK)
        status = token_ids_encode(&(record_encoder){.purpose = DATA_TO_ENCODE}, &entry, &out);
    record->ids = out.tokens;
    record->types = out.types;
    mem_free(out.targets.at);
    mem_free(out.starts.at);
    entry_free(&entry);
    return status;
}

/* ---- Texts ---- */

static pli_status add_text(text_record *record, const char *column, json_t *text) {
    if (!json_is_string(text))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a string, not %s", column,
                    json_text_describe(text).text);
    if (!record->texts) record->texts = json_array();
    return json_array_append(record->texts, text) == 0 ? PLI_OK : mem_fail(sizeof(json_t));
}

static pli_status add_negatives(text_record *record, const text_columns *chosen, json_t *object,
                                bool text_cells) {
    const char *column;
    json_t *value;
    json_object_foreach(object, column, value) {
        if (!text_columns_is_negative(chosen, column) || json_is_null(value) ||
            is_blank_cell(value, text_cells))
            continue;
        if (!json_is_array(value)) TRY(add_text(record, column, value));
        for (size_t i = 0; i < json_array_size(value); i++)
            TRY(add_text(record, column, json_array_get(value, i)));
    }
    return PLI_OK;
}

static pli_status refuse_both(const char *first, const char *second) {
    return FAIL(PLI_ERROR_FORMAT,
                "the record has both \"%s\" and \"%s\"; name the one to read (--columns)", first,
                second);
}

static pli_status check_shape(const text_columns *found, text_shape shape) {
    const char *text = found->of[ROLE_TEXT], *pair = found->of[ROLE_PAIR];
    if (pair && shape == TEXTS_ONE) return refuse_both(text, pair);
    if (pair || shape == TEXTS_ONE || shape == TEXTS_ONE_OR_PAIR) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "the record has only \"%s\"; %s, or name two columns (--columns)",
                text,
                shape == TEXTS_PAIR ? "give the query to compare it with (--query)"
                                    : "give it an \"anchor\" and a \"positive\"");
}

static pli_status find_columns(const text_columns *chosen, json_t *object, text_columns *found) {
    size_t count;
    const char **names = text_columns_of_record(object, &count);
    if (!names) return PLI_ERROR_MEMORY;
    pli_status status = text_columns_find(chosen, names, count, "the record", found);
    mem_free(names);
    return status;
}

/* A blank cell is an empty text, so that each row of a table has its row of results. */
pli_status texts_from_entry(text_record *record, const text_columns *chosen, text_shape shape,
                            json_t *entry, bool text_cells) {
    text_columns found = {.of[ROLE_TEXT] = "text"};
    if (json_is_string(entry) && memcmp(chosen, &(text_columns){0}, sizeof *chosen) == 0) {
        TRY(check_shape(&found, shape));
        return add_text(record, "text", entry);
    }
    if (!json_is_object(entry))
        return FAIL(PLI_ERROR_FORMAT, "a record must be an object such as {\"text\": ...}, not %s",
                    json_text_describe(entry).text);
    TRY(find_columns(chosen, entry, &found));
    json_t *label = json_object_get(entry, found.of[ROLE_LABEL]);
    if (label && !is_blank_cell(label, text_cells)) record->label = json_incref(label);
    const char *ids = found.of[ROLE_IDS];
    if (ids && !(shape == TEXTS_TO_MATCH && found.of[ROLE_TEXT])) {
        /* A tokenized data set's input_ids replace the columns that they were made from. */
        if (found.of[ROLE_TEXT] && !column_is(ids, "input_ids"))
            return refuse_both(found.of[ROLE_TEXT], ids);
        TRY(check_takes_ids(shape));
        return read_ids(record, ids, entry, text_cells);
    }
    TRY(check_shape(&found, shape));
    for (text_role role = ROLE_TEXT; role <= ROLE_PAIR && found.of[role]; role++)
        TRY(add_text(record, found.of[role], json_object_get(entry, found.of[role])));
    return shape == TEXTS_TO_MATCH ? add_negatives(record, chosen, entry, text_cells) : PLI_OK;
}
