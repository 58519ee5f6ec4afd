/* Parses the user's choice of columns, and finds the columns among an entry's fields. */
#include "lm/data/readers/columns.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/common/json_text.h"

#include <string.h>
#include <utf8proc.h>

enum { MOST_NAMES = 3 };

/* If an entry has several names of one part, the first is read. */
static const char *const part_names[PART_COUNT][MOST_NAMES] = {
    [PART_TEXT] = {"text"},
    [PART_IDS] = {"ids", "input_ids"},
    [PART_PROMPT] = {"prompt"},
    [PART_MESSAGES] = {"messages", "conversations", "conversation"},
    [PART_COMPLETION] = {"completion"},
    [PART_TOOLS] = {"tools"},
    [PART_INSTRUCTION] = {"instruction"},
    [PART_INPUT] = {"input"},
    [PART_CONTEXT] = {"context"},
    [PART_OUTPUT] = {"output"},
    [PART_RESPONSE] = {"response"},
    [PART_HISTORY] = {"history"},
    [PART_SYSTEM] = {"system", "system_prompt"},
    [PART_FUNCTIONS] = {"functions"},
    [PART_DOCUMENTS] = {"documents"},
    [PART_KWARGS] = {"chat_template_kwargs"},
    [PART_LABELS] = {"labels", "label_ids", "label"},
    [PART_COMPLETION_MASK] = {"completion_mask"},
    [PART_ASSISTANT_MASKS] = {"assistant_masks", "assistant_mask", "assistant_tokens_mask"},
    [PART_LOSS_MASK] = {"loss_mask", "response_mask"},
    [PART_TOKEN_TYPES] = {"token_type_ids"},
    [PART_ATTENTION_MASK] = {"attention_mask"},
    [PART_POSITION_IDS] = {"position_ids"},
    [PART_SEQ_LENGTHS] = {"seq_lengths"},
};

/* ---- Names ---- */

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

/* Third names are left out, since a column of text may well be named "conversation" or "label". */
static int part_named(const char *name) {
    for (int part = 0; part < PART_COUNT; part++)
        for (int i = 0; i < 2 && part_names[part][i]; i++)
            if (column_is(name, part_names[part][i])) return part;
    return -1;
}

bool column_is_known(const char *name) { return part_named(name) >= 0; }

static pli_status choose_one(column_names *columns, char *item, int position, int items) {
    char *equals = strchr(item, '='), *name = equals ? equals + 1 : item;
    if (equals) *equals = '\0';
    int part = part_named(item);
    bool by_name = equals || part == PART_MESSAGES || (part == PART_IDS && items != 2) ||
                   (part == PART_TOOLS && items > 1) || (part >= 0 && items > 2 && position > 1);
    if (!by_name && items == 1) part = part == PART_PROMPT ? PART_PROMPT : PART_TEXT;
    if (!by_name && items > 1)
        part = position == 0 ? PART_PROMPT : position == 1 ? PART_COMPLETION : -1;
    if (part < 0 || columns->chosen[part] || !*skip_space(name)) return PLI_ERROR_ARGUMENT;
    columns->chosen[part] = name;
    return PLI_OK;
}

static bool chooses_alpaca(const column_names *columns) {
    return columns->chosen[PART_INSTRUCTION] || columns->chosen[PART_INPUT];
}

pli_status columns_choose(column_names *columns, const char *choice, arena *memory) {
    *columns = (column_names){.any_chosen = choice != NULL};
    if (!choice) return PLI_OK;
    char *rest = arena_string(memory, choice);
    if (!rest) return PLI_ERROR_MEMORY;
    int items = 1;
    for (const char *comma = choice; (comma = strchr(comma, ',')); comma++) items++;
    pli_status status = PLI_OK;
    for (int position = 0; rest && status == PLI_OK; position++)
        status = choose_one(columns, strsep(&rest, ","), position, items);
    bool has_alpaca_part = false;
    for (int part = PART_INSTRUCTION; part <= PART_HISTORY; part++)
        has_alpaca_part |= columns->chosen[part] != NULL;
    if (status == PLI_OK && !(has_alpaca_part && columns->chosen[PART_PROMPT])) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the columns must be TEXT, or PROMPT,COMPLETION, or pairs such as messages=NAME or "
                "instruction=NAME,output=NAME; not \"%s\"",
                choice);
}

/* The name at `index` that a part is read by, or NULL. A choice of columns decides the kind of
 * record, and leaves what goes with that kind, such as masks or tools, under its usual name. */
static const char *name_of(const column_names *columns, int part, int index) {
    if (index == MOST_NAMES) return NULL;
    if (columns->chosen[part]) return index ? NULL : columns->chosen[part];
    if (columns->version1_rules && (index || part > PART_TOOLS || columns->any_chosen)) return NULL;
    const char *name = part_names[part][index];
    if (!name || !columns->any_chosen) return name;
    bool is_alpaca = part >= PART_INSTRUCTION && part <= PART_HISTORY;
    if (part <= PART_COMPLETION || (is_alpaca && !chooses_alpaca(columns))) return NULL;
    if (part == PART_RESPONSE && columns->chosen[PART_OUTPUT]) return NULL;
    for (int other = 0; other < PART_COUNT; other++)
        if (columns->chosen[other] && column_is(columns->chosen[other], name)) return NULL;
    return name;
}

static bool makes_record(const char *const present[PART_COUNT]) {
    return present[PART_TEXT] || present[PART_IDS] || present[PART_PROMPT] ||
           present[PART_MESSAGES] || present[PART_INSTRUCTION] ||
           (present[PART_INPUT] && present[PART_OUTPUT]);
}

/* Fails for an entry whose columns, listed in `present`, make no record. */
static pli_status columns_refuse(const column_names *columns, const char *subject,
                                 const char *present) {
    text_buffer wanted = {0};
    if (!columns->any_chosen)
        text_add(&wanted, "\"text\" or \"ids\" or \"prompt\" or \"messages\" or \"instruction\"");
    for (int part = 0; part < PART_COUNT; part++)
        if (columns->chosen[part])
            text_printf(&wanted, "%s\"%s\"", wanted.length ? " and " : "", columns->chosen[part]);
    pli_fail(PLI_ERROR_FORMAT, "%s needs %s, but has %.300s; name the columns to read (--columns)",
             subject, text_string(&wanted), *present ? present : "nothing");
    text_free(&wanted);
    return PLI_ERROR_FORMAT;
}

pli_status columns_check(const column_names *columns, const char *const *names, size_t count,
                         bool *is_header) {
    const char *repeated = NULL, *found[PART_COUNT] = {0}, *name;
    bool has_chosen = true;
    for (int part = 0; part < PART_COUNT; part++) {
        for (int index = 0; !found[part] && (name = name_of(columns, part, index)); index++) {
            size_t matches = 0;
            for (size_t i = 0; i < count; i++) matches += column_is(names[i], name);
            if (matches > 1) repeated = name;
            if (matches) found[part] = name;
        }
        has_chosen &= found[part] || !columns->chosen[part];
    }
    *is_header = makes_record(found) && has_chosen;
    if (*is_header && repeated)
        return FAIL(PLI_ERROR_FORMAT, "the header has two columns named \"%s\"", repeated);
    if (*is_header) return PLI_OK;
    text_buffer present = {0};
    for (size_t i = 0; i < count; i++) text_printf(&present, "%s\"%s\"", i ? ", " : "", names[i]);
    pli_status status = columns_refuse(columns, "the header", text_string(&present));
    text_free(&present);
    return status;
}

/* ---- Entries ---- */

/* A quick test for names that differ in their first letter, which spares most calls of column_is.
 */
static bool initials_differ(const char *name, const char *wanted) {
    int first = (uint8_t)*name, other = (uint8_t)*wanted;
    return first > ' ' && other > ' ' && (first | other) < 0x80 && (first ^ other) & ~0x20;
}

static pli_status find_field(json_t *object, const char *wanted, json_t **field) {
    const char *key, *found = NULL;
    json_t *value;
    if ((*field = json_object_get(object, wanted))) return PLI_OK;
    json_object_foreach(object, key, value) {
        if (initials_differ(key, wanted) || !column_is(key, wanted)) continue;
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

static bool is_blank(const json_t *value) {
    const char *text = json_string_value(value);
    return text && !text[strspn(text, " \t\n")];
}

static bool is_list(const json_t *value) {
    const char *text = json_string_value(value);
    return json_is_array(value) || (text && *skip_space(text) == '[');
}

/* `datasets` stores a Sequence of dicts as a dict of lists. */
static bool is_object_of_lists(const json_t *value) {
    const char *key;
    json_t *list, *first = NULL;
    json_object_foreach((json_t *)value, key, list) {
        if (!first) first = list;
        if (!json_is_array(list) || json_array_size(list) != json_array_size(first)) return false;
    }
    return first != NULL;
}

pli_status entry_transpose(entry_fields *entry, record_part part) {
    json_t *columns = entry->parts[part], *list;
    if (!is_object_of_lists(columns)) return PLI_OK;
    json_t *objects = json_array();
    bool failed = !objects;
    const char *key;
    json_object_foreach(columns, key, list) {
        for (size_t i = 0; i < json_array_size(list) && !failed; i++)
            failed =
                (i == json_array_size(objects) && json_array_append_new(objects, json_object())) ||
                json_object_set_nocheck(json_array_get(objects, i), key, json_array_get(list, i));
    }
    entry_set(entry, part, objects);
    return failed ? mem_fail(1) : PLI_OK;
}

/* A blank cell counts as absent, unless it is the (empty) answer to a prompt. */
static bool is_present(const entry_fields *entry, int part, int index, const json_t *field) {
    if (!field || json_is_null(field)) return false;
    /* These names are also used for a chat's number and for a class. */
    if (part == PART_MESSAGES && index > 0) return is_list(field) || is_object_of_lists(field);
    if (part == PART_LABELS && index == 2) return is_list(field);
    if (!entry->text_cells || !is_blank(field)) return true;
    return part == PART_COMPLETION
               ? entry->parts[PART_PROMPT] != NULL
               : (part == PART_OUTPUT || part == PART_RESPONSE) &&
                     (entry->parts[PART_INSTRUCTION] || entry->parts[PART_INPUT]);
}

/* Hashes a name to one bit of a Bloom filter. Names that column_is finds equal share their bit. */
static uint64_t name_bit(const char *name) {
    unsigned sum = 0;
    for (const unsigned char *at = (const unsigned char *)name; *at; at++) {
        if (*at >= 0x80) return UINT64_MAX;
        if (*at > ' ') sum = sum * 3 + (*at | 0x20u);
    }
    return (uint64_t)1 << sum % 64;
}

/* An entry has few of the known names, so the filter rules out most without a search. */
static pli_status take_parts(entry_fields *entry, const column_names *columns, json_t *object) {
    entry->whole = json_incref(object);
    const char *name;
    json_t *field;
    uint64_t present = 0;
    json_object_foreach(object, name, field) present |= name_bit(name);
    for (int part = 0; part < PART_COUNT; part++)
        for (int index = 0; !entry->parts[part] && (name = name_of(columns, part, index));
             index++) {
            field = NULL;
            if (present & name_bit(name)) TRY(find_field(object, name, &field));
            if (!field && columns->chosen[part] && !entry->text_cells)
                return refuse_fields(columns, object);
            if (!is_present(entry, part, index, field)) continue;
            entry->parts[part] = json_incref(field);
            entry->names[part] = name;
        }
    return PLI_OK;
}

pli_status entry_from_json(entry_fields *entry, const column_names *columns, json_t *value) {
    if (json_is_string(value) && !columns->any_chosen) {
        entry->parts[PART_TEXT] = json_incref(value);
        return PLI_OK;
    }
    if (!json_is_object(value))
        return FAIL(PLI_ERROR_FORMAT, "a record must be an object such as {\"text\": ...}, not %s",
                    json_text_describe(value).text);
    TRY(take_parts(entry, columns, value));
    return makes_record(entry->names) ? PLI_OK : refuse_fields(columns, value);
}

pli_status entry_from_cells(entry_fields *entry, const column_names *columns, json_t *cells,
                            bool *found) {
    entry->text_cells = true;
    TRY(take_parts(entry, columns, cells));
    const char *key;
    json_t *cell;
    json_object_foreach(cells, key, cell) {
        if (is_blank(cell) && json_object_set(cells, key, json_null()) != 0) return mem_fail(1);
    }
    *found = makes_record(entry->names);
    return PLI_OK;
}

void entry_free(entry_fields *entry) {
    for (int part = 0; part < PART_COUNT; part++) json_decref(entry->parts[part]);
    json_decref(entry->whole);
    *entry = (entry_fields){0};
}

const char *entry_field_name(const entry_fields *entry, record_part part) {
    return entry->names[part] ? entry->names[part] : part_names[part][0];
}

void entry_set(entry_fields *entry, record_part part, json_t *value) {
    json_decref(entry->parts[part]);
    entry->parts[part] = value;
}

/* In a cell, numbers may also be written without brackets, and with spaces for commas as NumPy
 * prints them. */
pli_status entry_parse(entry_fields *entry, record_part part) {
    const char *text = json_string_value(entry->parts[part]);
    bool numbers = part == PART_IDS || part >= PART_LABELS;
    if (!text || (numbers && !entry->text_cells && !is_list(entry->parts[part]))) return PLI_OK;
    if (is_blank(entry->parts[part])) {
        entry_set(entry, part, NULL);
        return PLI_OK;
    }
    if (strncmp(text, "[{'", 3) == 0 || strncmp(text, "{'", 2) == 0)
        return FAIL(
            PLI_ERROR_FORMAT,
            "\"%s\" is in Python's syntax, as to_csv writes it, and not JSON; save the data "
            "with to_json or to_parquet",
            entry_field_name(entry, part));
    text_buffer list = {0};
    if (numbers && !(strchr(text, '[') && strchr(text, ','))) {
        static const char gaps[] = "[], \n";
        text_add(&list, "[");
        for (const char *id = text; *(id += strspn(id, gaps)); id += strcspn(id, gaps))
            text_printf(&list, "%s%.*s", list.length > 1 ? "," : "", (int)strcspn(id, gaps), id);
        text_add(&list, "]");
        text = text_string(&list);
    }
    json_error_t error;
    json_t *value = json_text_parse_record(text, strlen(text), &error);
    bool failed = list.failed, parsed = value != NULL;
    text_free(&list);
    if (parsed) entry_set(entry, part, json_is_null(value) ? NULL : value);
    if (failed) return PLI_ERROR_MEMORY;
    if (parsed) return PLI_OK;
    TRY(json_had_memory(&error));
    return FAIL(PLI_ERROR_FORMAT, "\"%s\" is not valid JSON: %s", entry_field_name(entry, part),
                error.text);
}
