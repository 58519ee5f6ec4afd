/* Some templates silently drop a system message, a tool's result or a role that they do not know.
 * Most texts are found verbatim in their own turn. A text that is not may only be escaped or moved,
 * so the chat is rendered once more with a numbered probe in its place. */
#include "lm/text/chat/context_check.h"

#include "lm/common/words.h"
#include "lm/text/chat/messages.h"

#include <stdio.h>

/* No template escapes digits or changes their case. The message's index follows. */
#define PROBE "7310582946"

enum { INDEX_DIGITS = 10, SHORTEST_DISTINCTIVE = 16 };

typedef struct {
    const json_t *messages;
    size_t count;
    bool *unconfirmed; /* for each message, whether its text has yet to be found */
} context_search;

static const json_t *content_at(const context_search *search, size_t index) {
    return json_object_get(json_array_get(search->messages, index), "content");
}

static span region_text(const rendering *rendered, output_region region) {
    return (span){rendered->text.bytes + region.start, region.end - region.start};
}

static void confirm_if_in(context_search *search, size_t index, span text, size_t shortest) {
    if (index >= search->count || !search->unconfirmed[index]) return;
    if (!json_is_string(content_at(search, index))) return;
    span content = span_trim(span_of_json(content_at(search, index)), TRIM_BOTH);
    if (content.length >= shortest && text.length &&
        memmem(text.bytes, text.length, content.bytes, content.length))
        search->unconfirmed[index] = false;
}

/* Returns whether any message is left unconfirmed. */
static bool confirm_verbatim(context_search *search, const rendering *whole) {
    for (size_t i = 0; i < search->count; i++) {
        const json_t *content = content_at(search, i);
        bool has_text = json_is_string(content) ? span_trim(span_of_json(content), TRIM_BOTH).length
                                                : content_count_parts(content);
        search->unconfirmed[i] =
            has_text && !message_is(json_array_get(search->messages, i), "assistant");
    }
    /* A system message is often written outside the loop, where a short one could match by chance.
     */
    confirm_if_in(search, 0, whole->text, SHORTEST_DISTINCTIVE);
    for (int i = 0; i < whole->regions.count; i++) {
        output_region region = whole->regions.items[i];
        if (!region.generated)
            confirm_if_in(search, (size_t)region.message, region_text(whole, region), 0);
    }
    return memchr(search->unconfirmed, true, search->count);
}

/* A new message, whose content keeps its form. Returns NULL if memory ran out. */
static json_t *with_probe(json_t *message, size_t index) {
    char probe[48];
    snprintf(probe, sizeof probe, PROBE "%0*zu", INDEX_DIGITS, index);
    json_t *probed = json_object();
    bool in_parts = json_is_array(json_object_get(message, "content"));
    if (json_object_update(probed, message) == 0 &&
        json_object_set_new(probed, "content",
                            in_parts ? json_pack("[{ss ss}]", "type", "text", "text", probe)
                                     : json_string_nocheck(probe)) == 0)
        return probed;
    json_decref(probed);
    return NULL;
}

static pli_status render_probes(const context_search *search, const chat_source *chat,
                                const chat_job *job, rendering *out) {
    json_t *messages = json_array();
    for (size_t i = 0; i < json_array_size(search->messages); i++) {
        json_t *message = json_array_get(search->messages, i);
        bool probed = i < search->count && search->unconfirmed[i];
        if (json_array_append_new(messages,
                                  probed ? with_probe(message, i) : json_incref(message)) == 0)
            continue;
        json_decref(messages);
        return mem_fail(1);
    }
    return chat_render_messages(chat, job->variables, messages, job->generation_prompt, out);
}

/* Moves `text` past its next probe, and gives that probe's index. Returns false at the end. */
static bool next_probe(span *text, size_t *index) {
    const char *found =
        text->length ? memmem(text->bytes, text->length, PROBE, strlen(PROBE)) : NULL;
    if (!found) return false;
    *text = span_from(*text, (size_t)(found - text->bytes) + strlen(PROBE));
    *index = 0;
    for (size_t i = 0; i < INDEX_DIGITS && i < text->length; i++)
        *index = *index * 10 + (size_t)(text->bytes[i] - '0');
    return true;
}

static void read_probes(context_search *search, const rendering *probed, context_faults *faults) {
    size_t index;
    for (int i = 0; i < probed->regions.count && faults->within_answer < 0; i++) {
        output_region region = probed->regions.items[i];
        size_t answer = (size_t)region.message;
        if (region.generated || !message_is(json_array_get(search->messages, answer), "assistant"))
            continue;
        for (span rest = region_text(probed, region);
             faults->within_answer < 0 && next_probe(&rest, &index);)
            if (index > answer && index < search->count) faults->within_answer = (int64_t)index;
    }
    for (span rest = probed->text; next_probe(&rest, &index);)
        if (index < search->count) search->unconfirmed[index] = false;
    const bool *omitted = memchr(search->unconfirmed, true, search->count);
    if (omitted) faults->omitted = omitted - search->unconfirmed;
}

pli_status context_check(const chat_source *chat, const chat_job *job, const rendering *whole,
                         size_t count, context_faults *faults) {
    *faults = (context_faults){-1, -1};
    context_search search = {json_object_get(job->variables, "messages"), count,
                             mem_zeroed(count + 1, sizeof(bool))};
    if (!search.unconfirmed) return PLI_ERROR_MEMORY;
    rendering probed = {0};
    pli_status status = PLI_OK;
    if (confirm_verbatim(&search, whole)) {
        status = render_probes(&search, chat, job, &probed);
        if (status == PLI_OK) read_probes(&search, &probed, faults);
    }
    arena_free(&probed.memory);
    mem_free(search.unconfirmed);
    /* A template that fails on a probe does read that message. */
    return status == PLI_ERROR_MEMORY ? status : PLI_OK;
}
