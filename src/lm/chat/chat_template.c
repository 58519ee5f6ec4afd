/* Finding a folder's chat template, and giving it the variables that transformers gives it. */
#include "lm/chat/chat_template.h"

#include "lm/json_text.h"

static span span_of_json(const json_t *string) {
    return (span){json_string_value(string), json_string_length(string)};
}

static pli_status blame(const chat_template *chat, pli_status status) {
    if (status == PLI_OK) return PLI_OK;
    return FAIL(status, "the chat template in %s: %s", chat->path, pli_last_error());
}

static pli_status add_special_tokens(chat_template *chat, json_t *settings) {
    const char *key;
    json_t *token;
    json_object_foreach(settings, key, token) {
        const char *ending = strrchr(key, '_');
        json_t *text = json_is_object(token) ? json_object_get(token, "content") : token;
        if (ending && strcmp(ending, "_token") == 0 && json_is_string(text) &&
            json_object_set(chat->special_tokens, key, text) != 0)
            return mem_fail(strlen(key));
    }
    return PLI_OK;
}

/* Leaves the file empty if it is absent. */
static pli_status read_settings(chat_template *chat, const model_files *files, const char *name,
                                settings_file *file) {
    const char *path = folder_path(&chat->memory, files->folder, name);
    if (!path) return PLI_ERROR_MEMORY;
    if (!model_files_have(files, path)) return PLI_OK;
    TRY(model_files_settings(files, path, file));
    return add_special_tokens(chat, file->root);
}

/* One template, or a list of named ones. */
static pli_status parse_setting(chat_template *chat, const json_t *setting) {
    const json_t *usual = setting;
    for (size_t i = 0; i < json_array_size(setting); i++) {
        const json_t *entry = json_array_get(setting, i), *name = json_object_get(entry, "name");
        const json_t *source = json_object_get(entry, "template");
        if (!json_is_string(name) || !json_is_string(source)) continue;
        if (span_is(span_of_json(name), "default")) usual = source;
        if (!span_is(span_of_json(name), "tool_use")) continue;
        chat->has_one_for_tools = true;
        TRY(template_parse(&chat->for_tools, span_of_json(source)));
    }
    if (json_is_string(usual)) return template_parse(&chat->usual, span_of_json(usual));
    return FAIL(PLI_ERROR_FORMAT, "expected a string, or a list with one named \"default\"");
}

static pli_status parse_source(chat_template *chat, const model_files *files,
                               const settings_file *settings) {
    const char *path = folder_path(&chat->memory, files->folder, "chat_template.jinja");
    const json_t *setting = settings_value(settings->root, "chat_template");
    if (!path) return PLI_ERROR_MEMORY;
    if (!model_files_have(files, path)) {
        chat->path = settings->path;
        if (setting) return blame(chat, parse_setting(chat, setting));
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s has no chat template: use an instruction-tuned model, or add a "
                    "chat_template.jinja",
                    files->folder);
    }
    chat->path = path;
    text_buffer file = {0};
    pli_status status = model_files_read(files, path, &file);
    span source = span_from(buffer_span(&file), json_text_mark_bytes(file.bytes, file.length));
    if (status == PLI_OK) status = blame(chat, template_parse(&chat->usual, source));
    text_free(&file);
    return status;
}

pli_status chat_template_load(chat_template *chat, const model_files *files) {
    settings_file older = {0}, settings = {0};
    chat->special_tokens = json_object();
    if (!chat->special_tokens) return mem_fail(1);
    pli_status status = read_settings(chat, files, "special_tokens_map.json", &older);
    if (status == PLI_OK) status = read_settings(chat, files, "tokenizer_config.json", &settings);
    if (status == PLI_OK) status = parse_source(chat, files, &settings);
    settings_close(&older);
    settings_close(&settings);
    held_error_keep(&chat->unusable, status);
    return status == PLI_ERROR_MEMORY ? status : PLI_OK;
}

void chat_template_free(chat_template *chat) {
    json_decref(chat->special_tokens);
    arena_free(&chat->usual.memory);
    arena_free(&chat->for_tools.memory);
    arena_free(&chat->memory);
}

static pli_status check_messages(const json_t *messages) {
    if (!json_array_size(messages))
        return FAIL(PLI_ERROR_FORMAT, "\"messages\" must be a list of one or more, not %s",
                    json_is_array(messages) ? "an empty one" : json_text_describe(messages).text);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        if (!json_is_string(json_object_get(message, "role")) ||
            !(json_object_get(message, "content") || json_object_get(message, "tool_calls")))
            return FAIL(PLI_ERROR_FORMAT, "message %zu needs a \"role\" and a \"content\"", i + 1);
    }
    return PLI_OK;
}

pli_status chat_render(const chat_template *chat, json_t *given, bool generation_prompt,
                       rendering *out) {
    TRY(held_error_raise(&chat->unusable));
    if (!chat->path) return FAIL(PLI_ERROR_ARGUMENT, "the tokenizer came with no chat template");
    TRY(check_messages(json_object_get(given, "messages")));
    json_t *variables = json_pack("{snsn}", "tools", "documents");
    bool made =
        variables && json_object_update(variables, chat->special_tokens) == 0 &&
        json_object_update(variables, given) == 0 &&
        json_object_set(variables, "add_generation_prompt", json_boolean(generation_prompt)) == 0;
    bool tools = chat->has_one_for_tools && settings_value(given, "tools");
    pli_status status =
        made ? blame(chat, template_render(tools ? &chat->for_tools : &chat->usual, variables, out))
             : mem_fail(1);
    json_decref(variables);
    return status;
}

char *pli_tokenizer_render_chat(const pli_tokenizer *tokenizer, const char *json,
                                bool generation_prompt, size_t *length) {
    if (!tokenizer || !json) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_tokenizer_render_chat: an argument is NULL");
        return NULL;
    }
    json_error_t error;
    json_t *given = json_text_parse_record(json, strlen(json), &error);
    if (!given && json_had_memory(&error) != PLI_OK) return NULL;
    rendering result = {0};
    text_buffer text = {0};
    pli_status status =
        given ? chat_render(tokenizer_chat_template(tokenizer), given, generation_prompt, &result)
              : FAIL(PLI_ERROR_FORMAT, "the chat is not valid JSON: %s", error.text);
    span_append(&text, result.text);
    if (length) *length = text.length;
    arena_free(&result.memory);
    json_decref(given);
    if (status == PLI_OK) return text_take(&text);
    text_free(&text);
    return NULL;
}
