/* Turning texts into messages, and adding the system's. */
#include "lm/chat/conversation.h"

#include "base/error.h"
#include "base/options.h"
#include "lm/json_text.h"
#include "lm/tokenizer/unicode.h"

#include <string.h>

pli_status chat_settings_read(chat_settings *settings, const pli_chat_options *given) {
    pli_chat_options options;
    TRY(options_read(&options, sizeof options, given, "pli_chat_options"));
    const char *variables = options.variables ? options.variables : "{}";
    span system = span_of(options.system ? options.system : "");
    if (utf8_valid_length(system) < system.length)
        return FAIL(PLI_ERROR_ARGUMENT, "the chat's system message is not valid UTF-8");
    json_error_t error;
    chat_settings read = {json_text_parse_record(variables, strlen(variables), &error), NULL};
    if (!read.variables) TRY(json_had_memory(&error));
    read.system = json_string_nocheck(options.system);
    pli_status status = !json_is_object(read.variables)
                            ? FAIL(PLI_ERROR_ARGUMENT, "the chat's variables must be a JSON object")
                        : options.system && !read.system ? mem_fail(system.length)
                                                         : PLI_OK;
    chat_settings_free(status == PLI_OK ? settings : &read);
    TRY(status);
    *settings = read;
    return PLI_OK;
}

void chat_settings_free(chat_settings *settings) {
    json_decref(settings->variables);
    json_decref(settings->system);
}

/* With no content it adds nothing. */
static bool add_message(json_t *messages, const char *role, json_t *content) {
    return !content || json_array_append_new(
                           messages, json_pack("{ss sO}", "role", role, "content", content)) == 0;
}

static bool add_messages(json_t *messages, const record_row *row, json_t *system) {
    json_t *own = row->parts[PART_MESSAGES];
    const char *first = json_string_value(json_object_get(json_array_get(own, 0), "role"));
    return add_message(messages, "system", first && strcmp(first, "system") == 0 ? NULL : system) &&
           (!own || json_array_extend(messages, own) == 0) &&
           add_message(messages, "user", row->parts[PART_TEXT]) &&
           add_message(messages, "user", row->parts[PART_PROMPT]) &&
           add_message(messages, "assistant", row->parts[PART_COMPLETION]);
}

json_t *conversation_of(const record_row *row, const chat_settings *settings) {
    json_t *variables = settings->variables ? json_copy(settings->variables) : json_object();
    json_t *own = row->parts[PART_MESSAGES], *tools = row->parts[PART_TOOLS];
    bool malformed = own && json_array_size(own) == 0; /* left for the renderer to refuse */
    json_t *messages = malformed ? json_incref(own) : json_array();
    if (json_object_set_new(variables, "messages", messages) == 0 &&
        (malformed || add_messages(messages, row, settings->system)) &&
        (!tools || json_object_set(variables, "tools", tools) == 0))
        return variables;
    json_decref(variables);
    return NULL;
}
