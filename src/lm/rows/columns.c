/* Reading the choice of columns, and finding them among an object's fields. */
#include "lm/rows/columns.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/json_text.h"

#include <string.h>
#include <utf8proc.h>

const char *const part_names[PART_COUNT] = {"text",     "ids",        "prompt",
                                            "messages", "completion", "tools"};

static int32_t next_folded(const char **text) {
    int32_t code = (uint8_t) * *text;
    ssize_t width = code ? utf8proc_iterate((const uint8_t *)*text, -1, &code) : 0;
    *text += width < 0 ? 1 : width;
    return code == 0xA0 || code == '\t' || code == '\n' ? ' ' : utf8proc_tolower(code);
}

static const char *skip_space(const char *text) {
    for (const char *next = text; next_folded(&next) == ' ';) text = next;
    return text;
}

bool column_is(const char *name, const char *wanted) {
    name = skip_space(name);
    for (wanted = skip_space(wanted); *skip_space(wanted);)
        if (next_folded(&name) != next_folded(&wanted)) return false;
    return !*skip_space(name);
}

static int part_named(const char *name) {
    for (int part = 0; part < PART_COUNT; part++)
        if (column_is(name, part_names[part])) return part;
    return -1;
}

static pli_status choose_one(column_names *columns, char *item, int position, bool alone) {
    char *equals = strchr(item, '='), *name = equals ? equals + 1 : item;
    if (equals) *equals = '\0';
    int part = part_named(item);
    if (!equals && alone && (part < 0 || part >= PART_COMPLETION)) part = PART_TEXT;
    if (!equals && !alone && part != PART_MESSAGES && part != PART_TOOLS)
        part = position == 0 ? PART_PROMPT : position == 1 ? PART_COMPLETION : -1;
    if (part < 0 || columns->names[part] || !*skip_space(name)) return PLI_ERROR_ARGUMENT;
    columns->names[part] = name;
    return PLI_OK;
}

pli_status columns_choose(column_names *columns, const char *choice, arena *memory) {
    *columns = (column_names){.chosen = choice != NULL};
    if (!choice) {
        memcpy(columns->names, part_names, sizeof part_names);
        return PLI_OK;
    }
    char *rest = arena_string(memory, choice);
    if (!rest) return PLI_ERROR_MEMORY;
    for (int position = 0; rest; position++)
        if (choose_one(columns, strsep(&rest, ","), position, !strchr(choice, ',')) != PLI_OK)
            return FAIL(PLI_ERROR_ARGUMENT,
                        "the columns must be TEXT, or PROMPT,COMPLETION, or pairs such as "
                        "messages=NAME; not \"%s\"",
                        choice);
    return PLI_OK;
}

/* Fails for a row whose columns, listed in `present`, make no record. */
static pli_status columns_refuse(const column_names *columns, const char *subject,
                                 const char *present) {
    text_buffer wanted = {0};
    for (int part = 0; part < (columns->chosen ? PART_COUNT : PART_COMPLETION); part++)
        if (columns->names[part])
            text_printf(&wanted, "%s\"%s\"",
                        !wanted.length    ? ""
                        : columns->chosen ? " and "
                                          : " or ",
                        columns->names[part]);
    pli_fail(PLI_ERROR_FORMAT, "%s needs %s, but has %.300s; name the columns to read (--columns)",
             subject, text_string(&wanted), *present ? present : "nothing");
    text_free(&wanted);
    return PLI_ERROR_FORMAT;
}

pli_status columns_check(const column_names *columns, const char *const *names, size_t count,
                         bool *is_header) {
    const char *repeated = NULL;
    bool has_kind = false, has_chosen = true;
    for (int part = 0; part < PART_COUNT; part++) {
        if (!columns->names[part]) continue;
        size_t matches = 0;
        for (size_t i = 0; i < count; i++) matches += column_is(names[i], columns->names[part]);
        if (matches > 1) repeated = columns->names[part];
        has_kind |= matches && part < PART_COMPLETION;
        has_chosen &= matches || !columns->chosen;
    }
    *is_header = has_kind && has_chosen;
    if (*is_header && repeated)
        return FAIL(PLI_ERROR_FORMAT, "the header has two columns named \"%s\"", repeated);
    if (*is_header) return PLI_OK;
    text_buffer present = {0};
    for (size_t i = 0; i < count; i++) text_printf(&present, "%s\"%s\"", i ? ", " : "", names[i]);
    pli_status status = columns_refuse(columns, "the header", text_string(&present));
    text_free(&present);
    return status;
}

static pli_status find_field(json_t *object, const char *wanted, json_t **field) {
    const char *key, *found = NULL;
    json_t *value;
    if ((*field = json_object_get(object, wanted))) return PLI_OK;
    json_object_foreach(object, key, value) {
        if (!column_is(key, wanted)) continue;
        if (found)
            return FAIL(PLI_ERROR_FORMAT, "the record has both \"%s\" and \"%s\"", found, key);
        found = key;
        *field = value;
    }
    return PLI_OK;
}

static pli_status refuse_fields(const column_names *columns, json_t *object) {
    text_buffer present = {0};
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        text_printf(&present, "%s\"%s\"%s", present.length ? ", " : "", key,
                    json_is_null(value) ? " (null)" : "");
    }
    pli_status status = columns_refuse(columns, "the record", text_string(&present));
    text_free(&present);
    return status;
}

pli_status row_from_json(record_row *row, const column_names *columns, json_t *value) {
    if (json_is_string(value) && !columns->chosen) {
        row->parts[PART_TEXT] = json_incref(value);
        return PLI_OK;
    }
    if (!json_is_object(value))
        return FAIL(PLI_ERROR_FORMAT, "a record must be an object such as {\"text\": ...}, not %s",
                    json_text_describe(value).text);
    bool has_kind = false;
    for (int part = 0; part < PART_COUNT; part++) {
        json_t *field = NULL;
        if (!columns->names[part]) continue;
        TRY(find_field(value, columns->names[part], &field));
        if (!field && columns->chosen) return refuse_fields(columns, value);
        if (!field || json_is_null(field)) continue;
        row->parts[part] = json_incref(field);
        has_kind |= part < PART_COMPLETION;
    }
    return has_kind ? PLI_OK : refuse_fields(columns, value);
}

/* Ids may also be written without brackets, and with spaces for commas. */
static pli_status parse_cell(record_part part, const char *cell, json_t **value) {
    text_buffer list = {0};
    if (part == PART_IDS && !strchr(cell, '[')) {
        for (const char *id = cell; *(id += strspn(id, ", \n")); id += strcspn(id, ", \n"))
            text_printf(&list, "%c%.*s", list.length ? ',' : '[', (int)strcspn(id, ", \n"), id);
        text_add(&list, "]");
        cell = text_string(&list);
    }
    json_error_t error;
    *value = json_text_parse_record(cell, strlen(cell), &error);
    bool failed = list.failed;
    text_free(&list);
    if (failed) return PLI_ERROR_MEMORY;
    if (*value) return PLI_OK;
    TRY(json_had_memory(&error));
    return FAIL(PLI_ERROR_FORMAT, "\"%s\" is not valid JSON: %s", part_names[part], error.text);
}

pli_status row_from_cells(record_row *row, const column_names *columns, json_t *cells,
                          bool *found) {
    *found = false;
    for (int part = 0; part < PART_COUNT; part++) {
        json_t *field = NULL;
        if (columns->names[part]) TRY(find_field(cells, columns->names[part], &field));
        if (!field) continue;
        const char *cell = json_string_value(field);
        bool blank = !cell[strspn(cell, " \t\n")];
        if (blank && !(part == PART_COMPLETION && row->parts[PART_PROMPT])) continue;
        if (part == PART_IDS || part == PART_MESSAGES || part == PART_TOOLS)
            TRY(parse_cell(part, cell, &row->parts[part]));
        else
            row->parts[part] = json_incref(field);
        *found |= part < PART_COMPLETION;
    }
    if (!*found) row_free(row);
    return PLI_OK;
}

void row_free(record_row *row) {
    for (int part = 0; part < PART_COUNT; part++) json_decref(row->parts[part]);
    *row = (record_row){0};
}
