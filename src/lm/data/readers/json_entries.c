/* Splits JSON into entries, which come one after another, as in JSON Lines, or in a list. */
#include "base/memory.h"
#include "lm/common/json_text.h"
#include "lm/data/readers/reader.h"

#include <string.h>

static pli_status copy_string(file_reader *reader) {
    for (bool escaped = false;;) {
        if (!escaped) TRY(source_copy_plain(&reader->source, "\"\\\n", &reader->text));
        int byte = source_get(&reader->source);
        if (byte == SOURCE_END || byte == '\n')
            return FAIL(PLI_ERROR_FORMAT, "not valid JSON: a string has no closing quote on its "
                                          "line; a line break in one must be written \\n");
        TRY(record_append(&reader->text, byte));
        if (byte == '"' && !escaped) return PLI_OK;
        escaped = byte == '\\' && !escaped;
    }
}

/* Copies one value. An unfinished value ends where the next clearly begins, and the parser then
 * refuses it.
 */
static pli_status copy_value(file_reader *reader) {
    text_truncate(&reader->text, 0);
    int64_t depth = 0;
    for (int previous = ':', byte; (byte = source_peek(&reader->source)) != SOURCE_END;) {
        if (byte == '{' && !strchr(":[,", previous)) break;
        if (depth == 0 && reader->text.length && strchr(",]\n", byte)) break;
        TRY(record_append(&reader->text, source_get(&reader->source)));
        if (byte == '"') TRY(copy_string(reader));
        depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
        if (depth <= 0 && strchr("\"}]", byte)) break;
        if (byte > ' ') previous = byte;
    }
    return PLI_OK;
}

/* Moves past the brackets, commas and Markdown code fences before an entry. */
static pli_status find_value(file_reader *reader, bool *found) {
    json_state *state = &reader->json;
    text_source *source = &reader->source;
    for (;; source_get(source)) {
        int byte;
        do byte = source_skip_space(source);
        while (!state->in_list && source_skip_fence(source));
        if (byte == SOURCE_END) break;
        reader->line = source->next.line + 1;
        if (byte == '[' && !state->in_list && (state->lists || !reader->text.length))
            *state = (json_state){.lists = state->lists + 1, .in_list = true};
        else if (byte == ']' && state->in_list)
            state->in_list = false;
        else if (byte == ',' && state->after_record)
            state->after_record = false;
        else
            return *found = state->after_record = true, PLI_OK;
    }
    if (state->in_list)
        return FAIL(PLI_ERROR_FORMAT, "the file ends before its list does: is it cut short?");
    return source_status(source);
}

pli_status json_next_entry(file_reader *reader, file_entry *entry) {
    bool found = false;
    TRY(find_value(reader, &found));
    if (!found) return PLI_OK;
    if (reader->json.lists > 1 && reader->json.in_list && source_peek(&reader->source) == '"')
        return FAIL(PLI_ERROR_FORMAT,
                    "several lists of strings are ambiguous; if each list is one record, "
                    "make it an object such as {\"prompt\": ..., \"completion\": ...}");
    TRY(copy_value(reader));
    json_error_t error;
    json_t *value = json_text_parse_record(reader->text.bytes, reader->text.length, &error);
    if (!value) {
        TRY(json_had_memory(&error));
        if (json_error_code(&error) != json_error_premature_end_of_input && error.line > 1)
            reader->line += error.line - 1;
        return FAIL(PLI_ERROR_FORMAT, "not valid JSON: %s", error.text);
    }
    entry->value = value;
    return PLI_OK;
}
