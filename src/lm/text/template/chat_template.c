/* Finding a folder's chat template, and giving it the variables that transformers gives it. */
#include "lm/text/template/chat_template.h"

#include "lm/common/json_text.h"

static pli_status blame(const chat_source *source, pli_status status) {
    if (status == PLI_OK) return PLI_OK;
    return FAIL(status, "the chat template in %s: %s", source->path, pli_last_error());
}

/* Postpones a failure until the template is needed, unless memory ran out. */
static pli_status defer(chat_source *source, pli_status status) {
    held_error_keep(&source->unusable, status);
    return status == PLI_ERROR_MEMORY ? status : PLI_OK;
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
    return model_files_have(files, path) ? model_files_settings(files, path, file) : PLI_OK;
}

static pli_status parse(const chat_template *chat, chat_source *source, const char *path,
                        span text) {
    source->path = path;
    source->special_tokens = chat->special_tokens;
    return defer(source, blame(source, template_parse(&source->parsed, text)));
}

/* Leaves the source with no path if the file is absent. */
static pli_status parse_file(chat_template *chat, chat_source *source, const model_files *files,
                             const char *name) {
    const char *path = folder_path(&chat->memory, files->folder, name);
    if (!path) return PLI_ERROR_MEMORY;
    if (!model_files_have(files, path)) return PLI_OK;
    source->path = path;
    text_buffer file = {0};
    pli_status status = model_files_read(files, path, &file);
    span text = span_from(buffer_span(&file), json_text_mark_bytes(file.bytes, file.length));
    status = status == PLI_OK ? parse(chat, source, path, text) : defer(source, status);
    text_free(&file);
    return status;
}

/* The setting is one template, a list of named ones, or an object of them. */
static const json_t *template_named(const json_t *setting, const char *wanted) {
    const json_t *found = json_is_string(setting) && strcmp(wanted, "default") == 0
                              ? setting
                              : json_object_get(setting, wanted);
    for (size_t i = 0; i < json_array_size(setting); i++) {
        const json_t *entry = json_array_get(setting, i), *name = json_object_get(entry, "name");
        if (json_is_string(name) && span_is(span_of_json(name), wanted))
            found = json_object_get(entry, "template");
    }
    return json_is_string(found) ? found : NULL;
}

static pli_status parse_setting(chat_template *chat, const json_t *setting, const char *path) {
    const json_t *plain = template_named(setting, "default");
    const json_t *for_tools = template_named(setting, "tool_use");
    if (for_tools) TRY(parse(chat, &chat->listed_for_tools, path, span_of_json(for_tools)));
    if (plain) return parse(chat, &chat->default_source, path, span_of_json(plain));
    chat->default_source.path = path;
    pli_status status =
        FAIL(PLI_ERROR_FORMAT, "expected a string, or a list with one named \"default\"");
    return defer(&chat->default_source, blame(&chat->default_source, status));
}

static pli_status parse_sources(chat_template *chat, const model_files *files, settings_file *older,
                                settings_file *settings) {
    TRY(read_settings(chat, files, "special_tokens_map.json", older));
    TRY(read_settings(chat, files, "tokenizer_config.json", settings));
    chat->eos_in_settings = settings_value(settings->root, "eos_token") != NULL;
    TRY(add_special_tokens(chat, older->root));
    TRY(add_special_tokens(chat, settings->root));
    TRY(parse_file(chat, &chat->additional_for_tools, files,
                   "additional_chat_templates/tool_use.jinja"));
    TRY(parse_file(chat, &chat->default_source, files, "chat_template.jinja"));
    const json_t *setting = settings_value(settings->root, "chat_template");
    if (chat->default_source.path) return PLI_OK;
    if (setting) return parse_setting(chat, setting, settings->path);
    chat->exists = false;
    return FAIL(PLI_ERROR_ARGUMENT,
                "%s has no chat template: use an instruction-tuned model, or add a "
                "chat_template.jinja",
                files->folder);
}

pli_status chat_template_load(chat_template *chat, const model_files *files) {
    settings_file older = {0}, settings = {0};
    chat->special_tokens = json_object();
    if (!chat->special_tokens) return mem_fail(1);
    chat->exists = true;
    chat->configured_eos = -1;
    pli_status status = parse_sources(chat, files, &older, &settings);
    if (status != PLI_OK) status = defer(&chat->default_source, status);
    settings_close(&older);
    settings_close(&settings);
    return status;
}

void chat_template_free(chat_template *chat) {
    json_decref(chat->special_tokens);
    arena_free(&chat->default_source.parsed.memory);
    arena_free(&chat->listed_for_tools.parsed.memory);
    arena_free(&chat->additional_for_tools.parsed.memory);
    arena_free(&chat->memory);
}

pli_status chat_choose(const chat_template *chat, const json_t *given, bool additional,
                       const chat_source **source) {
    const chat_source *for_tools = additional && chat->additional_for_tools.path
                                       ? &chat->additional_for_tools
                                       : &chat->listed_for_tools;
    *source = for_tools->path && settings_value(given, "tools") ? for_tools : &chat->default_source;
    TRY(held_error_raise(&(*source)->unusable));
    if (!(*source)->path)
        return FAIL(PLI_ERROR_ARGUMENT, "the tokenizer came with no chat template");
    const json_t *messages = json_object_get(given, "messages");
    if (json_array_size(messages)) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "\"messages\" must be a list of one or more, not %s",
                json_is_array(messages) ? "an empty one" : json_text_describe(messages).text);
}

pli_status chat_render(const chat_source *source, json_t *given, bool generation_prompt,
                       rendering *out) {
    json_t *variables = json_pack("{snsn}", "tools", "documents");
    bool made =
        variables && json_object_update(variables, source->special_tokens) == 0 &&
        json_object_update(variables, given) == 0 &&
        json_object_set(variables, "add_generation_prompt", json_boolean(generation_prompt)) == 0;
    pli_status status =
        made ? blame(source, template_render(&source->parsed, variables, out)) : mem_fail(1);
    json_decref(variables);
    return status;
}

pli_status chat_render_messages(const chat_source *source, json_t *given, json_t *messages,
                                bool generation_prompt, rendering *out) {
    json_t *variables = json_object();
    bool made = json_object_update(variables, given) == 0 &&
                json_object_set(variables, "messages", messages) == 0;
    pli_status status = made ? chat_render(source, variables, generation_prompt, out) : mem_fail(1);
    json_decref(messages);
    json_decref(variables);
    return status;
}
