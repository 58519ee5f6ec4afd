/* Reading settings, with messages that name them. */
#include "lm/text/tokenizer/spec.h"

#include "lm/common/unicode.h"

enum { MAX_SEQUENCE_DEPTH = 16 };

static span string_span(const json_t *string) {
    return (span){json_string_value(string), json_string_length(string)};
}

static pli_status expected(const json_t *found, const char *name, const char *kind) {
    if (!found) return FAIL(PLI_ERROR_FORMAT, "\"%s\" is missing", name);
    return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be %s", name, kind);
}

const json_t *spec_get(const json_t *object, const char *name) {
    const json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

pli_status spec_flag(const json_t *object, const char *name, bool fallback, bool *value) {
    const json_t *flag = spec_get(object, name);
    if (flag && !json_is_boolean(flag)) return expected(flag, name, "true or false");
    *value = flag ? json_is_true(flag) : fallback;
    return PLI_OK;
}

pli_status spec_list(const json_t *object, const char *name, const json_t **list) {
    *list = spec_get(object, name);
    return json_is_array(*list) ? PLI_OK : expected(*list, name, "a list");
}

pli_status spec_number(const json_t *number, const char *name, int32_t *value) {
    json_int_t whole = json_is_integer(number) ? json_integer_value(number) : -1;
    if (whole < 0 || whole > MAX_TOKEN_ID)
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a whole number from 0 to %d", name,
                    MAX_TOKEN_ID);
    *value = (int32_t)whole;
    return PLI_OK;
}

pli_status spec_text(const json_t *object, const char *name, arena *memory, span *value) {
    const json_t *string = spec_get(object, name);
    if (!json_is_string(string)) return expected(string, name, "a string");
    *value = string_span(string);
    value->bytes = arena_copy(memory, value->bytes, value->length + 1);
    return value->bytes ? PLI_OK : PLI_ERROR_MEMORY;
}

pli_status spec_character(const json_t *object, const char *name, arena *memory, span *value) {
    TRY(spec_text(object, name, memory, value));
    if (value->length == utf8_width(value->bytes[0])) return PLI_OK;
    return expected(object, name, "one character");
}

pli_status spec_choice(const json_t *object, const char *name, const char *const *choices,
                       int fallback, int *index) {
    const json_t *string = spec_get(object, name);
    *index = fallback;
    if (!string && fallback >= 0) return PLI_OK;
    if (!json_is_string(string)) return expected(string, name, "a string");
    span given = string_span(string);
    for (*index = 0; choices[*index]; ++*index)
        if (span_is(given, choices[*index])) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "%s \"%.*s\" is not supported", name, SPAN_SHOWN(given));
}

pli_status spec_within(const char *place, pli_status status) {
    return status == PLI_OK ? PLI_OK : FAIL(status, "%s: %s", place, pli_last_error());
}

typedef struct {
    const spec_section *section;
    void *target;
    arena *memory;
    int stages;
} stage_walk;

static pli_status walk_stages(stage_walk *walk, const json_t *stage, int depth) {
    const spec_section *section = walk->section;
    if (span_is(string_span(spec_get(stage, "type")), "Sequence")) {
        if (depth == MAX_SEQUENCE_DEPTH)
            return FAIL(PLI_ERROR_UNSUPPORTED, "sequences nest more than %d deep", depth);
        const json_t *list;
        TRY(spec_list(stage, section->list_name, &list));
        for (size_t i = 0; i < json_array_size(list); i++)
            TRY(walk_stages(walk, json_array_get(list, i), depth + 1));
        return PLI_OK;
    }
    if (++walk->stages > MAX_STAGES)
        return FAIL(PLI_ERROR_UNSUPPORTED, "there are more than %d stages", MAX_STAGES);
    int type;
    TRY(spec_choice(stage, "type", section->types, -1, &type));
    return spec_within(section->types[type],
                       section->read_stage(walk->target, walk->memory, type, stage));
}

pli_status spec_read_stages(const json_t *root, const spec_section *section, void *target,
                            arena *memory) {
    const json_t *stage = spec_get(root, section->name);
    stage_walk walk = {.section = section, .target = target, .memory = memory};
    return stage ? spec_within(section->name, walk_stages(&walk, stage, 0)) : PLI_OK;
}
