/* Turns an entry into the variables of a chat template: its messages, its tools and the rest. */
#include "base/error.h"
#include "base/options.h"
#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/data/layouts/layout.h"
#include "lm/fields/fields.h"
#include "lm/text/chat/messages.h"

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
    pli_status status = !json_text_is_object(read.variables)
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

/* ---- Messages ---- */

/* Appends a part, which is a list of messages, or a text that becomes one message with this role.
 */
static pli_status add_turns(const record_encoder *encoder, json_t *messages,
                            const entry_fields *entry, record_part part, const char *role) {
    json_t *turns = entry->parts[part];
    if (!turns) return PLI_OK;
    if (role && json_is_string(turns)) return messages_add(messages, role, turns);
    if (!json_is_array(turns))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a list of one or more, not %s",
                    entry_field_name(entry, part), json_text_describe(turns).text);
    if (!encoder->columns->version1_rules) return messages_read(messages, turns);
    return json_array_extend(messages, turns) == 0 ? PLI_OK : mem_fail(1);
}

/* A system message in the chat overrides the entry's "system", which overrides the option. */
static pli_status add_system(const record_encoder *encoder, json_t *messages, entry_fields *entry) {
    bool in_parts = content_count_parts(entry->parts[PART_SYSTEM]) > 0;
    if (!in_parts) TRY(layout_expect_text(entry, PART_SYSTEM));
    json_t *own = entry->parts[PART_SYSTEM];
    json_t *system = in_parts || json_string_length(own) ? own : encoder->chat->system;
    const json_t *first = json_array_get(messages, 0);
    if (!system || !first || message_is(first, "system")) return PLI_OK;
    json_t *message = json_pack("{ss sO}", "role", "system", "content", system);
    return json_array_insert_new(messages, 0, message) == 0 ? PLI_OK : mem_fail(1);
}

static pli_status add_messages(const record_encoder *encoder, entry_fields *entry, chat_job *job) {
    json_t *messages = json_array();
    if (json_object_set_new(job->variables, "messages", messages) != 0) return mem_fail(1);
    TRY(add_turns(encoder, messages, entry, PART_MESSAGES, NULL));
    TRY(add_turns(encoder, messages, entry, PART_TEXT, "user"));
    TRY(add_turns(encoder, messages, entry, PART_PROMPT, "user"));
    TRY(add_system(encoder, messages, entry));
    if (entry->parts[PART_PROMPT]) job->prompt_messages = json_array_size(messages);
    if (encoder->purpose == DATA_TO_CONTINUE) return PLI_OK;
    return add_turns(encoder, messages, entry, PART_COMPLETION, "assistant");
}

/* ---- Other variables ---- */

/* Each tool may be a string of JSON too, since a table cannot hold objects of many shapes. */
static pli_status add_tools(json_t *tools, const entry_fields *entry, record_part part) {
    const json_t *list = entry->parts[part];
    if (list && !json_is_array(list))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a list, not %s",
                    entry_field_name(entry, part), json_text_describe(list).text);
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *tool;
        TRY(object_or_its_json(json_array_get(list, i), &tool));
        if (!tool)
            return FAIL(PLI_ERROR_FORMAT, "item %zu of \"%s\" must be an object, not %s", i + 1,
                        entry_field_name(entry, part),
                        json_text_describe(json_array_get(list, i)).text);
        if (part == PART_FUNCTIONS)
            tool = json_pack("{ss so}", "type", "function", "function", tool);
        if (json_array_append_new(tools, tool) != 0) return mem_fail(1);
    }
    return PLI_OK;
}

static pli_status set_variable(json_t *variables, const char *name, json_t *value) {
    return !value || json_object_set(variables, name, value) == 0 ? PLI_OK : mem_fail(1);
}

/* As in TRL, an empty list of tools is none: some templates would announce it. */
static pli_status set_tools(const record_encoder *encoder, entry_fields *entry, json_t *variables) {
    bool version1_rules = encoder->columns->version1_rules;
    if (!version1_rules || entry->text_cells) TRY(entry_parse(entry, PART_TOOLS));
    if (version1_rules) return set_variable(variables, "tools", entry->parts[PART_TOOLS]);
    TRY(entry_parse(entry, PART_FUNCTIONS));
    json_t *tools = json_array();
    pli_status status = tools ? add_tools(tools, entry, PART_TOOLS) : mem_fail(1);
    if (status == PLI_OK) status = add_tools(tools, entry, PART_FUNCTIONS);
    if (status == PLI_OK && json_array_size(tools))
        status = set_variable(variables, "tools", tools);
    json_decref(tools);
    return status;
}

/* Nulls are skipped, since tables pad each row with the keys of the others. */
static pli_status set_kwargs(entry_fields *entry, json_t *variables) {
    TRY(entry_parse(entry, PART_KWARGS));
    json_t *kwargs = entry->parts[PART_KWARGS], *value;
    if (kwargs && !json_is_object(kwargs))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be an object, not %s",
                    entry_field_name(entry, PART_KWARGS), json_text_describe(kwargs).text);
    TRY(fields_check(&record_fields, "kwargs", kwargs));
    const char *key;
    json_object_foreach(kwargs, key, value) {
        if (!json_is_null(value)) TRY(set_variable(variables, key, value));
    }
    return PLI_OK;
}

static pli_status encode(const record_encoder *encoder, entry_fields *entry, chat_job *job,
                         encoded_entry *out) {
    TRY(set_tools(encoder, entry, job->variables));
    TRY(entry_parse(entry, PART_DOCUMENTS));
    TRY(set_variable(job->variables, "documents", entry->parts[PART_DOCUMENTS]));
    TRY(set_kwargs(entry, job->variables));
    TRY(add_messages(encoder, entry, job));
    bool learning = encoder->purpose == DATA_TO_LEARN;
    TRY(chat_encode(job, &out->tokens, learning ? &out->targets : NULL, &out->end_token));
    out->kind = PLI_RECORD_CHAT;
    out->prompt_count = out->tokens.count;
    return PLI_OK;
}

pli_status conversation_encode(const record_encoder *encoder, entry_fields *entry,
                               encoded_entry *out) {
    json_t *given = encoder->chat->variables;
    bool answered = entry->parts[PART_MESSAGES] || entry->parts[PART_COMPLETION];
    chat_job job = {.tokenizer = encoder->tokenizer,
                    .variables = json_object(),
                    .generation_prompt = encoder->purpose == DATA_TO_CONTINUE || !answered,
                    .date = encoder->date,
                    .eos = encoder->eos,
                    .as_is = encoder->template_as_is || encoder->columns->version1_rules,
                    .version1_rules = encoder->columns->version1_rules};
    pli_status status = !job.variables || (given && json_object_update(job.variables, given) != 0)
                            ? mem_fail(1)
                            : encode(encoder, entry, &job, out);
    json_decref(job.variables);
    return status;
}
