/* Finds what a template left out of a message. Each of the message's texts must occur in its turn,
 * without overlapping another. Templates trim and indent what they write, and put their own marks
 * around reasoning, so white space and the tags of reasoning are left out of the comparison. */
#include "lm/text/chat/omissions.h"

#include "lm/common/words.h"
#include "lm/text/chat/messages.h"

#include <ctype.h>

enum { TEXT = 1, CALLS = 2, REASONING = 4 };

static const char opening_tag[] = "<think>", closing_tag[] = "</think>";

typedef struct {
    text_buffer turn, sought; /* In the turn, a space marks a byte that is accounted for. */
    size_t next, furthest;    /* the ends of the latest match, and of the furthest */
    unsigned wanted;
    bool missed;
} search;

static bool is_space(char byte) {
    return (unsigned char)byte < 0x80 && isspace((unsigned char)byte);
}

static void copy_without_space(text_buffer *out, span text) {
    text_truncate(out, 0);
    span_append(out, text);
    size_t length = 0;
    for (size_t i = 0; i < out->length; i++)
        if (!is_space(out->bytes[i])) out->bytes[length++] = out->bytes[i];
    text_truncate(out, length);
}

static const char *find(span text, const char *wanted) {
    return memmem(text.bytes, text.length, wanted, strlen(wanted));
}

static void erase_tags(text_buffer *turn, const char *tag) {
    for (span rest = buffer_span(turn); (rest.bytes = find(rest, tag));) {
        size_t at = (size_t)(rest.bytes - turn->bytes);
        memset(turn->bytes + at, ' ', strlen(tag));
        rest.length = turn->length - at;
    }
}

/* Texts mostly come in the message's order, so the search starts after the latest. */
static void look_for(search *self, span text, unsigned kind) {
    if (!(self->wanted & kind) || self->missed) return;
    copy_without_space(&self->sought, span_trim(text, TRIM_BOTH));
    span turn = buffer_span(&self->turn), sought = buffer_span(&self->sought);
    if (!sought.length) return;
    const char *found =
        memmem(turn.bytes + self->next, turn.length - self->next, sought.bytes, sought.length);
    if (!found) found = memmem(turn.bytes, turn.length, sought.bytes, sought.length);
    self->missed = !found;
    if (!found) return;
    size_t at = (size_t)(found - turn.bytes);
    memset(self->turn.bytes + at, ' ', sought.length);
    self->next = at + sought.length;
    if (self->next > self->furthest) self->furthest = self->next;
}

/* Splits a text at its tags. What comes before a closing one is reasoning. */
static void look_for_text(search *self, const json_t *string, unsigned kind) {
    if (!json_is_string(string)) return;
    for (span rest = span_of_json(string);;) {
        const char *close = find(rest, closing_tag);
        span part = {rest.bytes, close ? (size_t)(close - rest.bytes) : rest.length};
        for (const char *open; (open = find(part, opening_tag));) {
            look_for(self, (span){part.bytes, (size_t)(open - part.bytes)}, kind);
            part = span_from(part, (size_t)(open - part.bytes) + strlen(opening_tag));
        }
        look_for(self, part, close ? REASONING : kind);
        if (!close) return;
        rest = span_from(rest, (size_t)(close - rest.bytes) + strlen(closing_tag));
    }
}

/* Templates quote and escape the values of arguments in many ways, so their names stand for them.
 */
static void look_for_call(search *self, json_t *function) {
    json_t *arguments = json_object_get(function, "arguments"), *value;
    look_for_text(self, json_object_get(function, "name"), CALLS);
    const char *key;
    json_object_foreach(arguments, key, value) {
        if (!json_is_null(value)) look_for(self, span_of(key), CALLS);
    }
}

static bool has_all(search *self, span turn, const json_t *message, unsigned wanted) {
    *self = (search){.turn = self->turn, .sought = self->sought, .wanted = wanted};
    copy_without_space(&self->turn, turn);
    erase_tags(&self->turn, opening_tag);
    erase_tags(&self->turn, closing_tag);
    const json_t *content = json_object_get(message, "content");
    const json_t *calls = json_object_get(message, "tool_calls");
    look_for_text(self, json_object_get(message, "reasoning_content"), REASONING);
    look_for_text(self, content, TEXT);
    for (size_t i = 0, count = content_count_parts(content); i < count; i++) {
        const json_t *part = json_array_get(content, i);
        const char *key = part_text_key(part);
        look_for_text(self, json_object_get(part, key),
                      strcmp(key, "text") == 0 ? TEXT : REASONING);
    }
    for (size_t i = 0; i < json_array_size(calls); i++)
        look_for_call(self, tool_call_function(json_array_get(calls, i)));
    return !self->missed;
}

pli_status omission_find(span turn, const json_t *message, const char **omitted, size_t *end) {
    search self = {0};
    *omitted = has_all(&self, turn, message, TEXT | CALLS | REASONING) ? NULL
               : !has_all(&self, turn, message, TEXT)                  ? "text"
               : !has_all(&self, turn, message, TEXT | CALLS)          ? "tool calls"
                                                                       : "reasoning";
    *end = 0;
    for (size_t kept = 0; kept < self.furthest; ++*end) kept += !is_space(turn.bytes[*end]);
    bool failed = self.turn.failed || self.sought.failed;
    text_free(&self.turn);
    text_free(&self.sought);
    return failed ? mem_fail(turn.length) : PLI_OK;
}
