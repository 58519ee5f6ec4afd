/* Few templates mark the assistant's text. But the renderer knows what a loop wrote for each
 * message, and the generation prompt shows how much of that is a header. Rendering the chat turn by
 * turn would not do: some templates write a turn differently once another follows it. */
#include "lm/chat/turns.h"

#include "lm/template/work.h"

typedef struct {
    const pli_tokenizer *tokenizer;
    const chat_template *chat;
    json_t *given;
    rendering whole;
    rendering opening[2]; /* of the turns before the assistant's first, without and with a prompt */
    const pli_tokens *tokens;
    pli_tokens prefix;
    bool *flags;
} chat_marker;

static size_t common_length(span a, span b) {
    size_t length = 0;
    while (length < a.length && length < b.length && a.bytes[length] == b.bytes[length]) length++;
    while (length < b.length && length > 0 && (b.bytes[length] & 0xC0) == 0x80) length--;
    return length;
}

static bool is_assistant(const json_t *messages, size_t index) {
    const json_t *role = json_object_get(json_array_get(messages, index), "role");
    return strcmp(json_string_value(role), "assistant") == 0;
}

/* How many tokens lie before a place in the text. One that straddles it counts if `inclusive`. */
static pli_status tokens_before(chat_marker *marker, size_t offset, bool inclusive, size_t *count) {
    const pli_tokens *all = marker->tokens;
    pli_tokens *prefix = &marker->prefix;
    prefix->count = 0;
    TRY(pli_tokenizer_encode(marker->tokenizer, marker->whole.text.bytes, offset, false, prefix));
    size_t same = 0;
    while (same < prefix->count && same < all->count && prefix->ids[same] == all->ids[same]) same++;
    *count = same + (inclusive && same < prefix->count && same < all->count);
    return PLI_OK;
}

static pli_status mark(chat_marker *marker, size_t start, size_t end) {
    size_t first, after;
    if (start >= end) return PLI_OK;
    TRY(tokens_before(marker, start, false, &first));
    TRY(tokens_before(marker, end, true, &after));
    for (size_t i = first; i < after; i++) marker->flags[i] = true;
    return PLI_OK;
}

/* What the generation prompt adds after the first `count` messages, or after all if that is 0. */
static pli_status find_header(chat_marker *marker, size_t count, span *header) {
    json_t *given = json_copy(marker->given);
    json_t *messages = json_copy(json_object_get(marker->given, "messages"));
    while (count && json_array_size(messages) > count)
        json_array_remove(messages, json_array_size(messages) - 1);
    pli_status status = json_object_set_new(given, "messages", messages) ? mem_fail(1) : PLI_OK;
    for (int prompted = 0; prompted < 2 && status == PLI_OK; prompted++)
        status = chat_render(marker->chat, given, prompted, &marker->opening[prompted]);
    json_decref(given);
    span prompted = marker->opening[1].text;
    if (status == PLI_OK)
        *header = span_from(prompted, common_length(marker->opening[0].text, prompted));
    return status;
}

/* A prompt may go on where a turn does not, as into an empty block of reasoning. Then they have
 * their first lines in common, and anything after those is chance. */
static size_t header_length(span turn, span header) {
    span core = span_trim(header, TRIM_START);
    const char *found = memmem(turn.bytes, turn.length, core.bytes, core.length);
    if (found && !memchr(turn.bytes, '\n', (size_t)(found - turn.bytes)))
        return (size_t)(found - turn.bytes) + core.length;
    size_t space = turn.length - span_trim(turn, TRIM_START).length;
    size_t common = common_length(span_from(turn, space), core);
    const char *line_end = common < core.length ? memrchr(core.bytes, '\n', common) : NULL;
    return space + (line_end ? (size_t)(line_end + 1 - core.bytes) : common);
}

static pli_status mark_turn(chat_marker *marker, size_t message, span header) {
    span turn = {0};
    for (int i = 0; i < marker->whole.regions.count; i++) {
        output_region region = marker->whole.regions.items[i];
        if (region.message == (int64_t)message && region.end - region.start > turn.length)
            turn = (span){marker->whole.text.bytes + region.start, region.end - region.start};
    }
    if (!turn.length)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "cannot tell which text is message %zu: put {%% generation %%} and "
                    "{%% endgeneration %%} around the assistant's text in %s",
                    message + 1, marker->chat->path);
    size_t start = (size_t)(turn.bytes - marker->whole.text.bytes);
    return mark(marker, start + header_length(turn, header),
                start + span_trim(turn, TRIM_END).length);
}

static pli_status mark_all(chat_marker *marker) {
    enum { MOST_MESSAGES = 4096 }; /* each turn costs a pass over the text before it */
    const json_t *messages = json_object_get(marker->given, "messages");
    size_t count = json_array_size(messages), first = 0;
    if (count > MOST_MESSAGES)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the chat has more than %d messages", MOST_MESSAGES);
    while (first < count && !is_assistant(messages, first)) first++;
    if (first == count)
        return FAIL(PLI_ERROR_FORMAT, "the chat has no \"assistant\" turn to learn");
    bool marked = false;
    for (int i = 0; i < marker->whole.regions.count; i++) {
        output_region region = marker->whole.regions.items[i];
        if (region.message < 0) TRY(mark(marker, region.start, region.end));
        marked |= region.message < 0;
    }
    if (marked) return PLI_OK;
    span header;
    TRY(find_header(marker, first, &header));
    for (size_t i = first; i < count; i++)
        if (is_assistant(messages, i)) TRY(mark_turn(marker, i, header));
    return PLI_OK;
}

static pli_status encode(chat_marker *marker, bool generation_prompt, pli_tokens *tokens,
                         token_flags *by_assistant) {
    TRY(chat_render(marker->chat, marker->given, generation_prompt, &marker->whole));
    span text = marker->whole.text;
    TRY(pli_tokenizer_encode(marker->tokenizer, text.bytes, text.length, false, tokens));
    if (!by_assistant) return PLI_OK;
    if (!mem_reserve(&by_assistant->at, &by_assistant->capacity, tokens->count + 1, sizeof(bool)))
        return PLI_ERROR_MEMORY;
    marker->flags = memset(by_assistant->at, 0, tokens->count * sizeof(bool));
    return mark_all(marker);
}

pli_status chat_encode(const pli_tokenizer *tokenizer, json_t *given, bool generation_prompt,
                       pli_tokens *tokens, token_flags *by_assistant) {
    chat_marker marker = {.tokenizer = tokenizer,
                          .chat = tokenizer_chat_template(tokenizer),
                          .given = given,
                          .tokens = tokens};
    pli_status status = encode(&marker, generation_prompt, tokens, by_assistant);
    arena_free(&marker.whole.memory);
    arena_free(&marker.opening[0].memory);
    arena_free(&marker.opening[1].memory);
    pli_tokens_free(&marker.prefix);
    return status;
}
