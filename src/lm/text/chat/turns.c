/* Few templates mark the assistant's text. But the renderer knows what a loop wrote for each
 * message, and the generation prompt shows how much of that is a header. Rendering the chat turn by
 * turn would not do: some templates write a turn differently once another follows it. */
#include "lm/text/chat/turns.h"

#include "lm/common/json_text.h"
#include "lm/common/words.h"
#include "lm/text/chat/context_check.h"
#include "lm/text/chat/messages.h"
#include "lm/text/chat/omissions.h"
#include "lm/text/chat/token_offsets.h"
#include "lm/text/tokenizer/special_tokens.h"

#include <inttypes.h>

#define AS_IS_ADVICE "if that is meant, say so (--template-as-is)"

typedef struct {
    bool by_assistant, learned;
    size_t start, end;               /* its text, without the header once that is known */
    size_t first_token, after_token; /* its targets, without trailing white space */
} chat_turn;

typedef struct {
    const chat_job *job;
    const chat_source *chat;
    const json_t *messages;
    rendering blank; /* Each rendering starts as a copy of this. */
    rendering whole;
    rendering
        opening[2];   /* the chat before the first answer, without and with a generation prompt */
    chat_turn *turns; /* one for each message */
    size_t count;
    bool has_blocks;
    token_offsets offsets;
    bool *flags;
} chat_marker;

pli_status token_flags_fill(token_flags *flags, size_t count, bool value) {
    if (!mem_reserve(&flags->at, &flags->capacity, count + 1, sizeof(bool)))
        return PLI_ERROR_MEMORY;
    memset(flags->at, value, count);
    return PLI_OK;
}

static span text_between(const chat_marker *marker, size_t start, size_t end) {
    return (span){marker->whole.text.bytes + start, end - start};
}

/* Marks the tokens that overlap this text as targets. Unless `exact`, a token that overlaps only
 * its trailing white space belongs to the next turn. `turn` may be NULL. */
static pli_status mark(chat_marker *marker, chat_turn *turn, size_t start, size_t end, bool exact) {
    if (start >= end) return PLI_OK;
    size_t trimmed = start + span_trim(text_between(marker, start, end), TRIM_END).length;
    size_t first, after_text, after = 0;
    TRY(tokens_before(&marker->offsets, start, false, &first));
    TRY(tokens_before(&marker->offsets, trimmed, trimmed > start, &after_text));
    if (trimmed < end) TRY(tokens_before(&marker->offsets, end, exact, &after));
    for (size_t i = first; i < after_text || i < after; i++) marker->flags[i] = true;
    if (!turn || trimmed == start) return PLI_OK;
    turn->first_token = first;
    turn->after_token = after_text;
    return PLI_OK;
}

static pli_status refuse_unknown_turn(const chat_marker *marker, size_t message) {
    return FAIL(
        PLI_ERROR_UNSUPPORTED,
        "cannot tell which text is message %zu: put {%% generation %%} and "
        "{%% endgeneration %%} around the assistant's text, in a loop over the messages, in %s",
        message + 1, marker->chat->path);
}

/* ---- Templates that mark the assistant's text ---- */

/* If no generation block is in a loop over the messages, blocks are matched to the assistant's
 * turns in order, provided that their counts agree. */
static void attribute_blocks(chat_marker *marker) {
    output_region *regions = marker->whole.regions.items;
    size_t blocks = 0, turns = 0, next = 0;
    for (int i = 0; i < marker->whole.regions.count; i++) {
        if (regions[i].generated && regions[i].message >= 0) return;
        blocks += regions[i].generated;
    }
    for (size_t i = 0; i < marker->count; i++) turns += marker->turns[i].by_assistant;
    for (int i = 0; blocks == turns && i < marker->whole.regions.count; i++) {
        if (!regions[i].generated) continue;
        while (!marker->turns[next].by_assistant) next++;
        marker->turns[next].start = regions[i].start;
        marker->turns[next].end = regions[i].end;
        regions[i].message = (int64_t)next++;
    }
}

/* A block after the loop, such as one around a final EOS, goes with the turn before it. */
static pli_status mark_blocks(chat_marker *marker, size_t first) {
    attribute_blocks(marker);
    bool all_learned = true;
    for (size_t i = first; i < marker->count; i++) all_learned &= marker->turns[i].learned;
    chat_turn *turn = NULL;
    for (int i = 0; i < marker->whole.regions.count; i++) {
        output_region block = marker->whole.regions.items[i];
        if (!block.generated) continue;
        if (block.message >= 0) turn = &marker->turns[block.message];
        if (!turn && !(marker->job->as_is && all_learned))
            return refuse_unknown_turn(marker, first);
        if (turn && !turn->learned) continue;
        TRY(mark(marker, block.message >= 0 ? turn : NULL, block.start, block.end, true));
    }
    return PLI_OK;
}

/* ---- Other templates ---- */

static size_t common_length(span a, span b) {
    size_t length = 0;
    while (length < a.length && length < b.length && a.bytes[length] == b.bytes[length]) length++;
    while (length < b.length && length > 0 && (b.bytes[length] & 0xC0) == 0x80) length--;
    return length;
}

static pli_status render_first(const chat_marker *marker, size_t count, bool prompted,
                               rendering *out) {
    json_t *messages = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append(messages, json_array_get(marker->messages, i)) == 0) continue;
        json_decref(messages);
        return mem_fail(1);
    }
    return chat_render_messages(marker->chat, marker->job->variables, messages, prompted, out);
}

/* The header is what the generation prompt adds before the assistant's first turn. Some templates
 * write that prompt even when it is not asked for. */
static pli_status find_header(chat_marker *marker, size_t first, span *header) {
    for (int prompted = 0; prompted < 2; prompted++)
        TRY(render_first(marker, first ? first : marker->count, prompted,
                         &marker->opening[prompted]));
    const rendering *prompted = &marker->opening[1];
    *header = span_from(prompted->text, common_length(marker->opening[0].text, prompted->text));
    if (header->length || marker->job->version1_rules || !prompted->regions.count) return PLI_OK;
    span tail = span_from(prompted->text, prompted->regions.items[prompted->regions.count - 1].end);
    const chat_turn *turn = &marker->turns[first];
    if (span_starts_with(text_between(marker, turn->start, turn->end), tail)) *header = tail;
    return PLI_OK;
}

/* How much of a turn is its header. The generation prompt may be longer than the turn's header, as
 * when it opens a block of reasoning; then only their common whole lines count. A chat's first turn
 * may have a default system message before its header, and the header's trailing white space may
 * differ from the prompt's. */
static size_t header_length(const chat_marker *marker, size_t message, span turn, span header) {
    bool lenient = !marker->job->version1_rules;
    span core = span_trim(header, TRIM_START);
    const char *found = memmem(turn.bytes, turn.length, core.bytes, core.length);
    if (found &&
        ((lenient && message == 0) || !memchr(turn.bytes, '\n', (size_t)(found - turn.bytes))))
        return (size_t)(found - turn.bytes) + core.length;
    size_t space = turn.length - span_trim(turn, TRIM_START).length;
    size_t common = common_length(span_from(turn, space), core);
    size_t needed = lenient ? span_trim(core, TRIM_END).length : core.length;
    const char *line_end = common < needed ? memrchr(core.bytes, '\n', common) : NULL;
    if (line_end) return space + (size_t)(line_end + 1 - core.bytes);
    /* Many tags begin alike, so a match that ends inside a tag is a coincidence. */
    const char *open = lenient && common < needed ? memrchr(core.bytes, '<', common) : NULL;
    if (open && !memchr(open, '>', common - (size_t)(open - core.bytes)))
        common = (size_t)(open - core.bytes);
    return space + common;
}

/* For a template that does not loop over the messages as they are given: the turn is what lies
 * between the chat before it and the chat up to it, if the whole chat begins as that does. */
static pli_status find_by_rendering(chat_marker *marker, size_t message) {
    enum { MOST_MESSAGES = 1024 }; /* Each turn costs a pass over all those before it. */
    if (message == 0 || marker->count > MOST_MESSAGES) return refuse_unknown_turn(marker, message);
    rendering before = marker->blank, through = marker->blank;
    pli_status status = render_first(marker, message, true, &before);
    if (status == PLI_OK) status = render_first(marker, message + 1, false, &through);
    if (status == PLI_OK && !span_starts_with(marker->whole.text, through.text))
        status = refuse_unknown_turn(marker, message);
    marker->turns[message].start = common_length(before.text, through.text);
    marker->turns[message].end = through.text.length;
    arena_free(&before.memory);
    arena_free(&through.memory);
    return status;
}

/* As in TRL, an EOS that the template writes after its loop is learned with the last turn. */
static pli_status mark_final_eos(chat_marker *marker) {
    const chat_turn *last = &marker->turns[marker->count - 1];
    const json_t *eos = json_object_get(marker->chat->special_tokens, "eos_token");
    span rest = span_trim(span_from(marker->whole.text, last->end), TRIM_BOTH);
    if (!last->after_token || !eos || !span_is(rest, json_string_value(eos))) return PLI_OK;
    return mark(marker, NULL, last->end, marker->whole.text.length, false);
}

static pli_status mark_turns(chat_marker *marker, size_t first) {
    bool version1_rules = marker->job->version1_rules;
    span header;
    TRY(find_header(marker, first, &header));
    for (size_t i = first; i < marker->count; i++) {
        chat_turn *turn = &marker->turns[i];
        if (!turn->by_assistant || !turn->learned) continue;
        span text = text_between(marker, turn->start, turn->end);
        if (version1_rules) turn->end = turn->start + span_trim(text, TRIM_END).length;
        if (text.length) turn->start += header_length(marker, i, text, header);
        if (!text.length) TRY(find_by_rendering(marker, i));
        if (turn->end < turn->start) turn->end = turn->start;
        TRY(mark(marker, turn, turn->start, turn->end, false));
    }
    return version1_rules ? PLI_OK : mark_final_eos(marker);
}

/* ---- Checking what was written ---- */

/* Some tokenizers do not flag their end-of-turn token as special. Any added token then counts,
 * unless `must_be_special`, which rules out the tags around tool calls. */
static bool can_end_turn(const chat_marker *marker, int32_t id, bool must_be_special) {
    const added_token *token = tokenizer_added_token(marker->job->tokenizer, id);
    return token &&
           (token->special || (!must_be_special && span_trim(token->text, TRIM_BOTH).length));
}

/* Looks for the end-of-turn token among the targets after the message's own text, which ends at
 * `offset`. The last target is always a candidate.
 */
static pli_status find_end_token(chat_marker *marker, size_t message, size_t offset, int32_t *id) {
    const chat_turn *turn = &marker->turns[message];
    const int32_t *ids = marker->offsets.all->ids;
    size_t last = turn->after_token - 1, own;
    *id = ids[last] == marker->job->eos ? ids[last] : -1;
    if (*id >= 0) return PLI_OK;
    TRY(tokens_before(&marker->offsets, offset, true, &own));
    bool calls = json_object_get(json_array_get(marker->messages, message), "tool_calls");
    for (size_t i = own < last ? own : last; i <= last && (*id < 0 || *id != marker->job->eos); i++)
        if (i >= turn->first_token &&
            (ids[i] == marker->job->eos || can_end_turn(marker, ids[i], calls || i < own)))
            *id = ids[i];
    return PLI_OK;
}

static pli_status check_turn(chat_marker *marker, size_t message, int32_t *end_token) {
    const chat_turn *turn = &marker->turns[message];
    const char *omitted;
    size_t own_length;
    TRY(omission_find(text_between(marker, turn->start, turn->end),
                      json_array_get(marker->messages, message), &omitted, &own_length));
    if (omitted && !marker->job->as_is)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "the chat template in %s leaves out the %s of message %zu, which would not be "
                    "learned; " AS_IS_ADVICE ", or give that message \"weight\": 0",
                    marker->chat->path, omitted, message + 1);
    if (!turn->after_token && marker->has_blocks)
        return PLI_OK; /* The blocks leave this turn out. */
    *end_token = -1;
    if (turn->after_token)
        TRY(find_end_token(marker, message, turn->start + own_length, end_token));
    const pli_tokens *all = marker->offsets.all;
    for (size_t i = turn->after_token;
         *end_token < 0 && message + 1 == marker->count && i < all->count; i++)
        if (marker->flags[i] && all->ids[i] == marker->job->eos) *end_token = all->ids[i];
    /* Some templates write a call, its result and the answer as one turn. */
    const json_t *next = json_array_get(marker->messages, message + 1);
    if (*end_token >= 0 || marker->job->as_is || message_is(next, "assistant") ||
        message_is(next, "tool"))
        return PLI_OK;
    return FAIL(
        PLI_ERROR_UNSUPPORTED,
        "the chat template in %s ends the targets of message %zu with no end-of-turn token, "
        "such as the EOS, so the model would never learn to stop; " AS_IS_ADVICE,
        marker->chat->path, message + 1);
}

/* Only the messages before the last learned turn can change what is learned. */
static pli_status check_context(const chat_marker *marker, size_t last_learned) {
    context_faults faults;
    TRY(context_check(marker->chat, marker->job, &marker->whole, last_learned, &faults));
    if (faults.omitted >= 0)
        return FAIL(
            PLI_ERROR_UNSUPPORTED,
            "the chat template in %s leaves out message %" PRId64 ", whose role is %s, so the "
            "answers would be learned without it; " AS_IS_ADVICE,
            marker->chat->path, faults.omitted + 1,
            json_text_describe(
                json_object_get(json_array_get(marker->messages, (size_t)faults.omitted), "role"))
                .text);
    if (faults.within_answer < 0 || marker->has_blocks) return PLI_OK;
    return refuse_unknown_turn(marker, (size_t)faults.within_answer);
}

/* ---- The whole chat ---- */

static pli_status list_turns(chat_marker *marker) {
    marker->turns = ARENA_NEW(&marker->whole.memory, chat_turn, marker->count);
    if (!marker->turns) return PLI_ERROR_MEMORY;
    bool answered = false;
    for (size_t i = 0; i < marker->count; i++) {
        const json_t *message = json_array_get(marker->messages, i);
        chat_turn *turn = &marker->turns[i];
        *turn = (chat_turn){.by_assistant = message_is(message, "assistant"), .learned = true};
        if (marker->job->version1_rules) {
            answered |= turn->by_assistant;
            continue;
        }
        TRY(message_is_learned(message, i + 1, &turn->learned));
        turn->learned &= i >= marker->job->prompt_messages;
        answered |= turn->by_assistant && i >= marker->job->prompt_messages;
    }
    if (!answered) return FAIL(PLI_ERROR_FORMAT, "the chat has no \"assistant\" turn to learn");
    for (int i = 0; i < marker->whole.regions.count; i++) {
        output_region region = marker->whole.regions.items[i];
        marker->has_blocks |= region.generated;
        chat_turn *turn = region.generated ? NULL : &marker->turns[region.message];
        if (!turn || region.end - region.start <= turn->end - turn->start) continue;
        turn->start = region.start;
        turn->end = region.end;
    }
    return PLI_OK;
}

static pli_status mark_all(chat_marker *marker, int32_t *end_token) {
    TRY(list_turns(marker));
    size_t first = 0;
    while (!marker->turns[first].by_assistant) first++;
    TRY(marker->has_blocks ? mark_blocks(marker, first) : mark_turns(marker, first));
    *end_token = -1;
    size_t last_learned = 0;
    for (size_t i = first; i < marker->count; i++) {
        if (!marker->turns[i].by_assistant || !marker->turns[i].learned) continue;
        TRY(check_turn(marker, i, end_token));
        last_learned = i;
    }
    return marker->job->as_is ? PLI_OK : check_context(marker, last_learned);
}

static pli_status encode(chat_marker *marker, pli_tokens *tokens, token_flags *targets,
                         int32_t *end_token) {
    const chat_job *job = marker->job;
    if (!job->version1_rules)
        TRY(messages_fit_template(marker->chat, job->variables, job->generation_prompt));
    TRY(chat_render(marker->chat, job->variables, job->generation_prompt, &marker->whole));
    span text = marker->whole.text;
    TRY(pli_tokenizer_encode(job->tokenizer, text.bytes, text.length, false, tokens));
    if (!targets) return PLI_OK;
    TRY(token_flags_fill(targets, tokens->count, false));
    marker->flags = targets->at;
    marker->messages = json_object_get(job->variables, "messages");
    marker->count = json_array_size(marker->messages);
    marker->offsets = (token_offsets){.tokenizer = job->tokenizer, .text = text, .all = tokens};
    return mark_all(marker, end_token);
}

pli_status chat_encode(const chat_job *job, pli_tokens *tokens, token_flags *targets,
                       int32_t *end_token) {
    /* The renderings of one chat are compared with each other, so they must share a date. */
    rendering blank = {.safe_is_plain = job->version1_rules,
                       .date = job->date ? job->date : template_date(time(NULL))};
    chat_marker marker = {.job = job, .blank = blank, .whole = blank, .opening = {blank, blank}};
    TRY(chat_choose(tokenizer_chat_template(job->tokenizer), job->variables, !job->version1_rules,
                    &marker.chat));
    pli_status status = encode(&marker, tokens, targets, end_token);
    arena_free(&marker.whole.memory);
    arena_free(&marker.opening[0].memory);
    arena_free(&marker.opening[1].memory);
    token_offsets_free(&marker.offsets);
    return status;
}
