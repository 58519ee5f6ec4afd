/* Alpaca's layout and Dolly's: an instruction, what it is about, and the answer. */
#include "base/error.h"
#include "lm/common/json_text.h"
#include "lm/data/layouts/layout.h"
#include "lm/text/chat/messages.h"

static span text_of(const entry_fields *entry, record_part part) {
    return entry->parts[part] ? span_of_json(entry->parts[part]) : span_of("");
}

/* Joins the parts from `first` to `last` with line breaks, as LLaMA-Factory does. */
static void add_lines(text_buffer *out, const entry_fields *entry, record_part first,
                      record_part last) {
    size_t start = out->length;
    for (record_part part = first; part <= last; part++) {
        if (!text_of(entry, part).length) continue;
        if (out->length > start) text_add(out, "\n");
        span_append(out, text_of(entry, part));
    }
}

/* Writes the prompt as in Alpaca's own "text" column, for a model with no chat template. */
static void write_prompt(text_buffer *out, const entry_fields *entry) {
    bool has_input = text_of(entry, PART_INPUT).length || text_of(entry, PART_CONTEXT).length;
    bool has_both = has_input && text_of(entry, PART_INSTRUCTION).length;
    span_append(out, text_of(entry, PART_SYSTEM));
    if (!out->length)
        text_printf(out,
                    "Below is an instruction that describes a task%s. Write a response that "
                    "appropriately completes the request.",
                    has_both ? ", paired with an input that provides further context" : "");
    text_add(out, "\n\n### Instruction:\n");
    span_append(out, text_of(entry, PART_INSTRUCTION));
    if (has_both) text_add(out, "\n\n### Input:\n");
    add_lines(out, entry, PART_INPUT, PART_CONTEXT);
    text_add(out, "\n\n### Response:\n");
}

/* Moves the answer to the completion's place. */
static pli_status take_answer(entry_fields *entry) {
    static const record_part answers[] = {PART_OUTPUT, PART_RESPONSE};
    for (int i = 0; i < COUNT_OF(answers); i++) {
        json_t *answer = entry->parts[answers[i]], *known = entry->parts[PART_COMPLETION];
        if (!answer) continue;
        if (known && !json_equal(known, answer))
            return FAIL(PLI_ERROR_FORMAT,
                        "the record has both \"%s\" and \"%s\"; name the one to read (--columns "
                        "instruction=NAME,output=NAME)",
                        entry_field_name(entry, PART_COMPLETION),
                        entry_field_name(entry, answers[i]));
        entry_set(entry, PART_COMPLETION, json_incref(answer));
        entry->names[PART_COMPLETION] = entry_field_name(entry, answers[i]);
    }
    if (!entry->parts[PART_COMPLETION])
        entry->names[PART_COMPLETION] = entry_field_name(entry, PART_OUTPUT);
    return layout_expect_text(entry, PART_COMPLETION);
}

/* Earlier turns are learned too, as in LLaMA-Factory, so the entry becomes one list of messages. */
static pli_status add_history(entry_fields *entry) {
    const json_t *history = entry->parts[PART_HISTORY];
    json_t *messages = json_array();
    entry_set(entry, PART_MESSAGES, messages);
    for (size_t i = 0; i < json_array_size(history); i++) {
        const json_t *pair = json_array_get(history, i);
        if (json_array_size(pair) != 2)
            return FAIL(PLI_ERROR_FORMAT, "item %zu of \"%s\" is not [instruction, output]", i + 1,
                        entry_field_name(entry, PART_HISTORY));
        TRY(messages_add(messages, "user", json_array_get(pair, 0)));
        TRY(messages_add(messages, "assistant", json_array_get(pair, 1)));
    }
    return messages ? PLI_OK : mem_fail(1);
}

pli_status alpaca_rewrite(entry_fields *entry, bool as_chat, bool with_answer) {
    /* An "input" that is a list of messages is the prompt as it stands. */
    if (json_is_array(entry->parts[PART_INPUT]) && !entry->parts[PART_INSTRUCTION] &&
        !entry->parts[PART_CONTEXT] && !entry->parts[PART_HISTORY]) {
        entry_set(entry, PART_PROMPT, json_incref(entry->parts[PART_INPUT]));
        return take_answer(entry);
    }
    for (record_part part = PART_INSTRUCTION; part <= PART_CONTEXT; part++)
        TRY(layout_expect_text(entry, part));
    TRY(layout_expect_text(entry, PART_SYSTEM));
    TRY(take_answer(entry));
    TRY(entry_parse(entry, PART_HISTORY));
    const json_t *history = entry->parts[PART_HISTORY];
    if (history && !json_is_array(history))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a list of pairs, not %s",
                    entry_field_name(entry, PART_HISTORY), json_text_describe(history).text);
    as_chat |= json_array_size(history) > 0;
    text_buffer prompt = {0};
    if (as_chat)
        add_lines(&prompt, entry, PART_INSTRUCTION, PART_CONTEXT);
    else
        write_prompt(&prompt, entry);
    entry_set(entry, PART_TEXT, NULL);
    entry_set(entry, PART_PROMPT,
              prompt.failed ? NULL : json_stringn_nocheck(text_string(&prompt), prompt.length));
    entry->names[PART_PROMPT] = entry_field_name(entry, PART_INSTRUCTION);
    text_free(&prompt);
    if (!entry->parts[PART_PROMPT]) return mem_fail(1);
    if (!as_chat) return PLI_OK;

    TRY(add_history(entry));
    json_t *messages = entry->parts[PART_MESSAGES];
    TRY(messages_add(messages, "user", entry->parts[PART_PROMPT]));
    if (!with_answer || !entry->parts[PART_COMPLETION]) {
        entry_set(entry, PART_PROMPT, json_incref(messages));
        entry_set(entry, PART_MESSAGES, NULL);
        return PLI_OK;
    }
    TRY(messages_add(messages, "assistant", entry->parts[PART_COMPLETION]));
    entry_set(entry, PART_PROMPT, NULL);
    entry_set(entry, PART_COMPLETION, NULL);
    return PLI_OK;
}
