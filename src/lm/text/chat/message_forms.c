/* Data sets save three things in forms that only some templates can write: content as a list of
 * parts, a call's arguments as a string of JSON, and no content at all. Other templates fail on
 * them, print Python's syntax, or write nothing. A trial rendering shows whether this template can.
 * If so it gets the form as saved, as it does in transformers, and otherwise the plain one. */
#include "lm/text/chat/messages.h"

typedef enum { ARGUMENTS_AS_TEXT = 1, NO_CONTENT = 2, CONTENT_IN_PARTS = 4, ALL_FORMS = 7 } form;

/* The probe replaces each text in a trial. Python's repr and JSON both escape it, so it survives
 * only if the template writes the text itself. */
#define PROBE "\x01\x02\x01"

typedef struct {
    unsigned kept, probed;
    size_t probes; /* how many were put in */
} reshaping;

static unsigned forms_of(const json_t *message) {
    const json_t *content = json_object_get(message, "content");
    const json_t *calls = json_object_get(message, "tool_calls");
    unsigned forms = !content ? NO_CONTENT : content_count_parts(content) ? CONTENT_IN_PARTS : 0;
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (json_is_string(
                json_object_get(tool_call_function(json_array_get(calls, i)), "arguments")))
            forms |= ARGUMENTS_AS_TEXT;
    return forms;
}

static pli_status set_text(json_t *object, const char *key, span text) {
    json_t *string = json_stringn_nocheck(text.bytes, text.length);
    return json_object_set_new(object, key, string) == 0 ? PLI_OK : mem_fail(text.length);
}

static pli_status put_probe(reshaping *shape, json_t *object, const char *key) {
    shape->probes++;
    return set_text(object, key, span_of(PROBE));
}

static pli_status reshape_arguments(reshaping *shape, json_t *function) {
    json_t *text = json_object_get(function, "arguments"), *parsed;
    if (!json_is_string(text)) return PLI_OK;
    if (shape->probed & ARGUMENTS_AS_TEXT) return put_probe(shape, function, "arguments");
    if (shape->kept & ARGUMENTS_AS_TEXT) return PLI_OK;
    TRY(object_or_its_json(text, &parsed));
    if (!parsed && json_string_length(text)) return PLI_OK;
    return json_object_set_new(function, "arguments", parsed ? parsed : json_object()) ? mem_fail(1)
                                                                                       : PLI_OK;
}

static pli_status join_parts(json_t *message, const json_t *parts) {
    text_buffer text = {0}, reasoning = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        const char *key = part_text_key(part);
        span_append(strcmp(key, "text") == 0 ? &text : &reasoning,
                    span_of_json(json_object_get(part, key)));
    }
    pli_status status = text.failed || reasoning.failed ? mem_fail(text.length) : PLI_OK;
    if (status == PLI_OK) status = set_text(message, "content", buffer_span(&text));
    if (status == PLI_OK && reasoning.length)
        status = set_text(message, "thinking", buffer_span(&reasoning));
    if (status == PLI_OK && reasoning.length)
        status = set_text(message, "reasoning_content", buffer_span(&reasoning));
    text_free(&text);
    text_free(&reasoning);
    return status;
}

static pli_status reshape_message(reshaping *shape, json_t *message, unsigned forms) {
    json_t *calls = json_object_get(message, "tool_calls"),
           *content = json_object_get(message, "content");
    for (size_t i = 0; i < json_array_size(calls); i++)
        TRY(reshape_arguments(shape, tool_call_function(json_array_get(calls, i))));
    unsigned plain = forms & ~(shape->kept | shape->probed);
    if (plain & NO_CONTENT) return set_text(message, "content", span_of(""));
    if (plain & CONTENT_IN_PARTS) return join_parts(message, content);
    for (size_t i = 0; forms & shape->probed & CONTENT_IN_PARTS && i < json_array_size(content);
         i++)
        TRY(put_probe(shape, json_array_get(content, i),
                      part_text_key(json_array_get(content, i))));
    return PLI_OK;
}

/* json_deep_copy will not do, as it silently leaves a key out if memory runs out. */
static json_t *copy_of(json_t *value) {
    if (!json_is_object(value) && !json_is_array(value)) return json_incref(value);
    json_t *copy = json_is_array(value) ? json_array() : json_object(), *item;
    bool failed = false;
    for (size_t i = 0; i < json_array_size(value); i++)
        failed |= json_array_append_new(copy, copy_of(json_array_get(value, i))) != 0;
    const char *key;
    json_object_foreach(value, key, item) failed |=
        json_object_set_new_nocheck(copy, key, copy_of(item)) != 0;
    if (!failed) return copy;
    json_decref(copy);
    return NULL;
}

static pli_status reshape(reshaping *shape, const json_t *saved, json_t *variables) {
    json_t *messages = json_array();
    if (json_object_set_new(variables, "messages", messages) != 0) return mem_fail(1);
    for (size_t i = 0; i < json_array_size(saved); i++) {
        json_t *message = json_array_get(saved, i);
        unsigned forms = forms_of(message);
        message = forms ? copy_of(message) : json_incref(message);
        if (json_array_append_new(messages, message) != 0) return mem_fail(1);
        if (forms) TRY(reshape_message(shape, message, forms));
    }
    return PLI_OK;
}

static size_t count_probes(span text) {
    size_t count = 0;
    for (const char *at;
         text.length && (at = memmem(text.bytes, text.length, PROBE, strlen(PROBE))); count++)
        text = span_from(text, (size_t)(at - text.bytes) + strlen(PROBE));
    return count;
}

static pli_status fit(const chat_source *chat, const json_t *saved, unsigned forms,
                      json_t *variables, bool generation_prompt) {
    unsigned kept = 0;
    for (unsigned each = 1; each & ALL_FORMS; each <<= 1) {
        if (!(forms & each)) continue;
        reshaping trial = {.kept = kept, .probed = each};
        TRY(reshape(&trial, saved, variables));
        rendering result = {0};
        pli_status status = chat_render(chat, variables, generation_prompt, &result);
        if (status == PLI_OK && count_probes(result.text) >= trial.probes) kept |= each;
        arena_free(&result.memory);
        if (status == PLI_ERROR_MEMORY) return status;
    }
    return reshape(&(reshaping){.kept = kept}, saved, variables);
}

pli_status messages_fit_template(const chat_source *chat, json_t *variables,
                                 bool generation_prompt) {
    json_t *saved = json_object_get(variables, "messages");
    unsigned forms = 0;
    for (size_t i = 0; i < json_array_size(saved); i++) forms |= forms_of(json_array_get(saved, i));
    if (!forms) return PLI_OK;
    json_incref(saved);
    pli_status status = fit(chat, saved, forms, variables, generation_prompt);
    json_decref(saved);
    return status;
}
