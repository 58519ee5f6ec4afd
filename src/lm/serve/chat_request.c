/* From a request's messages and tools to a prompt. */
#include "lm/common/json_text.h"
#include "lm/common/settings.h"
#include "lm/common/words.h"
#include "lm/serve/completion.h"
#include "lm/text/chat/guarded_prompt.h"
#include "lm/text/chat/messages.h"

static bool is_among(const json_t *value, const char *words) {
    return json_is_string(value) && span_among(span_of_json(value), words);
}

/* Some templates build a special token from the role, so only the API's own roles pass. */
static void read_message(api_call *call, json_t *message, size_t number) {
    const json_t *role = json_object_get(message, "role");
    const json_t *content = settings_value(message, "content");
    bool has_calls = json_array_size(json_object_get(message, "tool_calls")) ||
                     settings_value(message, "function_call");
    if (!is_among(role, "system developer user assistant tool function"))
        api_refuse(call, "messages",
                   "the role of message %zu is %s, not system, developer, user, assistant or tool",
                   number, json_text_describe(role).text);
    if (content ? !json_is_string(content) && !json_is_array(content)
                : !is_among(role, "assistant"))
        api_refuse(call, "messages", "the content of message %zu is %s, not a text or its parts",
                   number, json_text_describe(content).text);
    if (has_calls && !call->model->tools.writes_calls)
        api_refuse(call, "messages",
                   "message %zu has tool_calls, which the model's chat template leaves out",
                   number);
    if (is_among(role, "developer") && json_object_set_new(message, "role", json_string("system")))
        api_check(call, NULL, mem_fail(1));
}

static void check_tool(api_call *call, const json_t *tool, size_t number) {
    const json_t *function = json_object_get(tool, "function");
    if (!is_among(json_object_get(tool, "type"), "function") ||
        !json_string_length(json_object_get(function, "name")))
        api_refuse(call, "tools",
                   "tool %zu must be {\"type\": \"function\", \"function\": {\"name\": ...}}",
                   number);
    api_check_fields(call, function, "function", "tools");
}

/* NULL if the model is not to call any. */
static json_t *read_tools(api_call *call) {
    json_t *tools = api_read(call, "tools", JSON_ARRAY);
    const json_t *choice = settings_value(call->body, "tool_choice");
    if (choice && !is_among(choice, "auto none"))
        api_refuse(call, "tool_choice",
                   "it is %s, but only auto and none are implemented, as a forced call needs "
                   "constrained decoding",
                   json_text_describe(choice).text);
    for (size_t i = 0; i < json_array_size(tools); i++)
        check_tool(call, json_array_get(tools, i), i + 1);
    if (!json_array_size(tools) || is_among(choice, "none")) return NULL;
    if (call->model->tools.format == CALLS_NONE)
        api_refuse(call, "tools", "the model's chat template takes none");
    if (call->model->tools.format == CALLS_UNKNOWN)
        api_refuse(call, "tools", "the model's calls are in neither Qwen's format nor Llama 3's");
    return tools;
}

static json_t *read_variables(api_call *call, json_t *messages, json_t *tools) {
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt"};
    json_t *more = api_read(call, "chat_template_kwargs", JSON_OBJECT);
    for (int i = 0; i < COUNT_OF(reserved); i++)
        if (json_object_get(more, reserved[i]))
            api_refuse(call, "chat_template_kwargs", "it may not set %s", reserved[i]);
    if (api_call_failed(call)) return NULL;
    json_t *variables = json_pack("{sO sO*}", "messages", messages, "tools", tools);
    if (!variables || (more && json_object_update(variables, more) != 0))
        api_check(call, NULL, mem_fail(1));
    return variables;
}

static bool opens_reasoning(span prompt) {
    span text = span_trim(prompt, TRIM_END);
    size_t length = strlen(REASONING_START);
    return text.length >= length && span_is(span_from(text, text.length - length), REASONING_START);
}

void chat_request_read(api_call *call, reply_format *format) {
    if (!call->model->tokenizer)
        api_refuse(call, "model", "it has no tokenizer, so it cannot chat");
    const json_t *modalities = api_read(call, "modalities", JSON_ARRAY);
    for (size_t i = 0; i < json_array_size(modalities); i++)
        if (!is_among(json_array_get(modalities, i), "text"))
            api_refuse(call, "modalities", "only text is implemented");
    json_t *messages = api_read(call, "messages", JSON_ARRAY), *tools = read_tools(call);
    if (!json_array_size(messages)) api_refuse(call, "messages", "give one or more");
    for (size_t i = 0; i < json_array_size(messages); i++)
        read_message(call, json_array_get(messages, i), i + 1);
    *format = (reply_format){.calls = tools ? call->model->tools.format : CALLS_NONE,
                             .tools = tools,
                             .only_first_call = !api_read_flag(call, "parallel_tool_calls", true)};

    json_t *variables = read_variables(call, messages, tools);
    job_input *prompt = call->job.inputs = api_allocate(call, 1, sizeof *prompt);
    text_buffer text = {0};
    call->job.input_count = prompt != NULL;
    if (prompt &&
        api_check(call, "messages",
                  guarded_prompt_encode(call->model->tokenizer, variables, &prompt->ids, &text)))
        format->starts_in_reasoning = opens_reasoning(buffer_span(&text));
    text_free(&text);
    json_decref(variables);
}
