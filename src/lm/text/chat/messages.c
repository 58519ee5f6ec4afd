/* Reading the messages of ShareGPT, OpenAI and transformers as one form. */
#include "lm/text/chat/messages.h"

#include "lm/common/json_text.h"
#include "lm/common/words.h"
#include "lm/fields/fields.h"

#include <strings.h>

bool is_any_number(const json_t *value) {
    return json_is_number(value) || json_text_exact_number(value);
}

json_t *number_as_text(const json_t *number) {
    if (!json_is_number(number)) return json_string_nocheck(json_text_exact_number(number));
    if (json_is_real(number)) return json_string_nocheck(python_real(json_real_value(number)).text);
    char digits[24];
    snprintf(digits, sizeof digits, "%" JSON_INTEGER_FORMAT, json_integer_value(number));
    return json_string_nocheck(digits);
}

/* Leaves *value NULL if the string is not JSON. */
static pli_status parse_string(const json_t *string, json_t **value) {
    json_error_t error;
    *value = json_text_parse_record(json_string_value(string), json_string_length(string), &error);
    return *value ? PLI_OK : json_had_memory(&error);
}

pli_status object_or_its_json(json_t *value, json_t **object) {
    *object = json_is_object(value) ? json_incref(value) : NULL;
    if (json_is_string(value)) TRY(parse_string(value, object));
    if (json_is_object(*object)) return PLI_OK;
    json_decref(*object);
    *object = NULL;
    return PLI_OK;
}

pli_status messages_add(json_t *messages, const char *role, json_t *content) {
    json_t *message = json_pack("{ss sO}", "role", role, "content", content);
    return json_array_append_new(messages, message) == 0 ? PLI_OK : mem_fail(1);
}

static bool string_is(const json_t *string, const char *wanted) {
    return json_is_string(string) && span_is(span_of_json(string), wanted);
}

bool message_is(const json_t *message, const char *role) {
    return string_is(json_object_get(message, "role"), role);
}

json_t *tool_call_function(json_t *call) {
    json_t *function = json_object_get(call, "function");
    return json_is_object(function) ? function : call;
}

/* Takes over the reference to `value`. */
static pli_status set(json_t *message, const char *key, json_t *value) {
    return json_object_set_new(message, key, value) == 0 ? PLI_OK : mem_fail(1);
}

/* ---- Content ---- */

const char *part_text_key(const json_t *part) {
    const json_t *type = settings_value(part, "type");
    bool is_text = !type || string_is(type, "text") || string_is(type, "input_text") ||
                   string_is(type, "output_text");
    const char *key = is_text ? "text" : string_is(type, "thinking") ? "thinking" : NULL;
    return key && json_is_string(json_object_get(part, key)) ? key : NULL;
}

size_t content_count_parts(const json_t *content) {
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!part_text_key(json_array_get(content, i))) return 0;
    return json_array_size(content);
}

/* A tool may return a list of anything except media. */
static pli_status check_parts(const json_t *message, const json_t *content) {
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i), *type = settings_value(part, "type");
        if (part_text_key(part)) continue;
        const char *name = json_string_value(type);
        const pli_file_field *field = name ? fields_find(&message_fields, "part", name) : NULL;
        if (message_is(message, "tool") && !(field && field->use == PLI_FIELD_REFUSED)) continue;
        return FAIL(
            PLI_ERROR_UNSUPPORTED,
            "part %zu of its content is %s, but only {\"type\": \"text\", \"text\": ...} is read",
            i + 1, json_text_describe(type ? type : part).text);
    }
    return PLI_OK;
}

static pli_status read_content(json_t *message) {
    json_t *content = json_object_get(message, "content");
    if (is_any_number(content)) return set(message, "content", number_as_text(content));
    if (json_is_array(content) && json_array_size(content) == 0 && !message_is(message, "tool"))
        return set(message, "content", json_string_nocheck(""));
    return check_parts(message, content);
}

/* Templates read the reasoning under different names, so it is copied to both, as in transformers.
 */
static pli_status read_reasoning(json_t *message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        json_t *reasoning = json_object_get(message, names[i]);
        if (!reasoning) continue;
        if (!json_object_get(message, "thinking"))
            TRY(set(message, "thinking", json_incref(reasoning)));
        return set(message, "reasoning_content", json_incref(reasoning));
    }
    return PLI_OK;
}

/* ---- Tool calls ---- */

/* `functions` is one {"name": ..., "arguments": ...}, or a list of them. */
static pli_status set_calls(json_t *message, json_t *functions) {
    json_t *calls = json_array();
    TRY(set(message, "tool_calls", calls));
    bool many = json_is_array(functions);
    for (size_t i = 0; i < (many ? json_array_size(functions) : 1); i++) {
        json_t *function = many ? json_array_get(functions, i) : functions;
        if (!json_is_string(json_object_get(function, "name")))
            return FAIL(PLI_ERROR_FORMAT,
                        "a \"function_call\" must be JSON with a \"name\" and \"arguments\"");
        json_t *call = json_pack("{ss sO}", "type", "function", "function", function);
        if (json_array_append_new(calls, call) != 0) return mem_fail(1);
    }
    return PLI_OK;
}

/* ShareGPT's calls are the text of a turn, and OpenAI's older ones are a key of their own. */
static pli_status read_calls(json_t *message, bool is_call) {
    json_t *calls = json_object_get(message, "tool_calls"), *parsed = NULL;
    const char *key = calls ? "tool_calls" : is_call ? "content" : "function_call";
    json_t *given = json_object_get(message, key);
    if (!given && !is_call) return PLI_OK;
    if (json_is_string(given)) TRY(parse_string(given, &parsed));
    json_t *value = parsed ? parsed : json_incref(given);
    json_object_del(message, key);
    pli_status status = PLI_OK;
    if (!calls)
        status = set_calls(message, value);
    else if (json_array_size(value))
        status = set(message, key, json_incref(value));
    else if (!json_is_array(value) && !string_is(value, ""))
        status = FAIL(PLI_ERROR_FORMAT, "\"tool_calls\" must be a list, not %s",
                      json_text_describe(value).text);
    json_decref(value);
    return status;
}

/* ---- Whole messages ---- */

/* An unknown "role" is kept, since the template may know it. An unknown "from" is refused.
 */
static pli_status read_role(json_t *message, bool is_sharegpt, bool *is_call) {
    static const struct {
        const char *name, *role;
        bool only_sharegpt;
    } roles[] = {{"user", "user", false},
                 {"assistant", "assistant", false},
                 {"system", "system", false},
                 {"tool", "tool", false},
                 {"human", "user", false},
                 {"gpt", "assistant", false},
                 {"model", "assistant", false},
                 {"ai", "assistant", false},
                 {"bot", "assistant", false},
                 {"chatbot", "assistant", false},
                 {"prompter", "user", false},
                 {"function", "tool", false},
                 {"function_call", "assistant", false},
                 {"function_response", "tool", false},
                 {"observation", "tool", true},
                 {"chatgpt", "assistant", true},
                 {"bing", "assistant", true},
                 {"bard", "assistant", true}};
    const json_t *role = json_object_get(message, "role");
    span name = span_trim(span_of_json(role), TRIM_BOTH);
    for (int i = 0; i < COUNT_OF(roles); i++) {
        if (name.length != strlen(roles[i].name) ||
            strncasecmp(name.bytes, roles[i].name, name.length) != 0 ||
            (roles[i].only_sharegpt && !is_sharegpt))
            continue;
        *is_call = strcmp(roles[i].name, "function_call") == 0;
        return string_is(role, roles[i].role)
                   ? PLI_OK
                   : set(message, "role", json_string_nocheck(roles[i].role));
    }
    if (!is_sharegpt) return PLI_OK;
    return FAIL(
        PLI_ERROR_FORMAT,
        "\"from\" is %s, which is none of human, gpt, system, function_call and observation",
        json_text_describe(role).text);
}

static pli_status read_message(json_t *message, json_t *given) {
    TRY(fields_check(&message_fields, NULL, given));
    bool is_sharegpt = !settings_value(given, "role"), is_call = false;
    const char *key;
    json_t *value;
    json_object_foreach(given, key, value) {
        if (json_is_null(value)) continue;
        const char *name = is_sharegpt && strcmp(key, "from") == 0 ? "role"
                           : strcmp(key, "value") == 0 && !settings_value(given, "content")
                               ? "content"
                               : key;
        TRY(set(message, name, json_incref(value)));
    }
    TRY(read_role(message, is_sharegpt, &is_call));
    TRY(read_calls(message, is_call));
    TRY(read_content(message));
    return read_reasoning(message);
}

static bool is_message(const json_t *given) {
    static const char *const bodies[] = {
        "content",           "value",    "tool_calls", "function_call",
        "reasoning_content", "thinking", "reasoning"};
    const json_t *role = settings_value(given, "role");
    if (!json_is_string(role ? role : json_object_get(given, "from"))) return false;
    for (int i = 0; i < COUNT_OF(bodies); i++)
        if (json_object_get(given, bodies[i])) return true;
    return false;
}

pli_status messages_read(json_t *messages, const json_t *given) {
    for (size_t i = 0; i < json_array_size(given); i++) {
        size_t number = json_array_size(messages) + 1;
        if (!is_message(json_array_get(given, i)))
            return FAIL(PLI_ERROR_FORMAT,
                        "message %zu needs a \"role\" and a \"content\", or \"from\" and \"value\"",
                        number);
        json_t *message = json_object();
        if (json_array_append_new(messages, message) != 0) return mem_fail(1);
        pli_status status = read_message(message, json_array_get(given, i));
        if (status != PLI_OK) return FAIL(status, "message %zu: %s", number, pli_last_error());
    }
    return PLI_OK;
}

pli_status message_is_learned(const json_t *message, size_t number, bool *learned) {
    static const struct {
        const char *key;
        bool leaves_out; /* The mark is true for a turn that is not learned. */
        bool any_role;   /* The tool that defines the mark can learn a user's turn. */
    } marks[] = {{"weight", false, false},         {"train", false, true},
                 {"training", false, true},        {"loss", false, false},
                 {"loss_scale", false, false},     {"loss_mask", false, false},
                 {"step_loss_mask", false, false}, {"masked", true, false}};
    bool by_assistant = message_is(message, "assistant");
    *learned = true;
    for (int i = 0; i < COUNT_OF(marks); i++) {
        const json_t *mark = json_object_get(message, marks[i].key);
        if (!mark) continue;
        int32_t bit = json_is_true(mark);
        if (!json_is_boolean(mark) && !(json_text_int32(mark, &bit) && (bit == 0 || bit == 1)))
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "message %zu: \"%s\" is %s, but only 0 and 1 are implemented", number,
                        marks[i].key, json_text_describe(mark).text);
        if (bit && marks[i].any_role && !by_assistant)
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "message %zu: \"%s\" is set, but only the assistant's turns can be learned",
                        number, marks[i].key);
        *learned &= bit != marks[i].leaves_out;
    }
    return PLI_OK;
}
