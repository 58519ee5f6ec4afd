/* Alpaca's layout and Dolly's: an instruction, what it is about, and the answer. */
#include "base/error.h"
#include "lm/common/json_text.h"
#include "lm/data/layouts/layout.h"
#include "lm/text/chat/messages.h"

static span text_of(const record_row *row, record_part part) {
    return row->parts[part] ? span_of_json(row->parts[part]) : span_of("");
}

/* The parts from `first` to `last`, a line each, as LLaMA-Factory joins them. */
static void add_lines(text_buffer *out, const record_row *row, record_part first,
                      record_part last) {
    size_t start = out->length;
    for (record_part part = first; part <= last; part++) {
        if (!text_of(row, part).length) continue;
        if (out->length > start) text_add(out, "\n");
        span_append(out, text_of(row, part));
    }
}

/* The form that Alpaca's own "text" column has, for a model with no chat template. */
static void write_prompt(text_buffer *out, const record_row *row) {
    bool has_input = text_of(row, PART_INPUT).length || text_of(row, PART_CONTEXT).length;
    bool has_both = has_input && text_of(row, PART_INSTRUCTION).length;
    span_append(out, text_of(row, PART_SYSTEM));
    if (!out->length)
        text_printf(out,
                    "Below is an instruction that describes a task%s. Write a response that "
                    "appropriately completes the request.",
                    has_both ? ", paired with an input that provides further context" : "");
    text_add(out, "\n\n### Instruction:\n");
    span_append(out, text_of(row, PART_INSTRUCTION));
    if (has_both) text_add(out, "\n\n### Input:\n");
    add_lines(out, row, PART_INPUT, PART_CONTEXT);
    text_add(out, "\n\n### Response:\n");
}

/* Moves the answer to the completion's place. */
static pli_status take_answer(record_row *row) {
    static const record_part answers[] = {PART_OUTPUT, PART_RESPONSE};
    for (int i = 0; i < COUNT_OF(answers); i++) {
        json_t *answer = row->parts[answers[i]], *known = row->parts[PART_COMPLETION];
        if (!answer) continue;
        if (known && !json_equal(known, answer))
            return FAIL(PLI_ERROR_FORMAT,
                        "the record has both \"%s\" and \"%s\"; name the one to read (--columns "
                        "instruction=NAME,output=NAME)",
                        row_name(row, PART_COMPLETION), row_name(row, answers[i]));
        row_set(row, PART_COMPLETION, json_incref(answer));
        row->names[PART_COMPLETION] = row_name(row, answers[i]);
    }
    if (!row->parts[PART_COMPLETION]) row->names[PART_COMPLETION] = row_name(row, PART_OUTPUT);
    return layout_expect_text(row, PART_COMPLETION);
}

/* Earlier turns are learned too, as in LLaMA-Factory, so the row becomes one list of messages. */
static pli_status add_history(record_row *row) {
    const json_t *history = row->parts[PART_HISTORY];
    json_t *messages = json_array();
    row_set(row, PART_MESSAGES, messages);
    for (size_t i = 0; i < json_array_size(history); i++) {
        const json_t *pair = json_array_get(history, i);
        if (json_array_size(pair) != 2)
            return FAIL(PLI_ERROR_FORMAT, "item %zu of \"%s\" is not [instruction, output]", i + 1,
                        row_name(row, PART_HISTORY));
        TRY(messages_add(messages, "user", json_array_get(pair, 0)));
        TRY(messages_add(messages, "assistant", json_array_get(pair, 1)));
    }
    return messages ? PLI_OK : mem_fail(1);
}

pli_status alpaca_rewrite(record_row *row, bool as_chat, bool with_answer) {
    for (record_part part = PART_INSTRUCTION; part <= PART_CONTEXT; part++)
        TRY(layout_expect_text(row, part));
    TRY(layout_expect_text(row, PART_SYSTEM));
    TRY(take_answer(row));
    TRY(row_parse(row, PART_HISTORY));
    const json_t *history = row->parts[PART_HISTORY];
    if (history && !json_is_array(history))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a list of pairs, not %s",
                    row_name(row, PART_HISTORY), json_text_describe(history).text);
    as_chat |= json_array_size(history) > 0;
    text_buffer prompt = {0};
    if (as_chat)
        add_lines(&prompt, row, PART_INSTRUCTION, PART_CONTEXT);
    else
        write_prompt(&prompt, row);
    row_set(row, PART_TEXT, NULL);
    row_set(row, PART_PROMPT,
            prompt.failed ? NULL : json_stringn_nocheck(text_string(&prompt), prompt.length));
    row->names[PART_PROMPT] = row_name(row, PART_INSTRUCTION);
    text_free(&prompt);
    if (!row->parts[PART_PROMPT]) return mem_fail(1);
    if (!as_chat) return PLI_OK;

    TRY(add_history(row));
    json_t *messages = row->parts[PART_MESSAGES];
    TRY(messages_add(messages, "user", row->parts[PART_PROMPT]));
    if (!with_answer || !row->parts[PART_COMPLETION]) {
        row_set(row, PART_PROMPT, json_incref(messages));
        row_set(row, PART_MESSAGES, NULL);
        return PLI_OK;
    }
    TRY(messages_add(messages, "assistant", row->parts[PART_COMPLETION]));
    row_set(row, PART_PROMPT, NULL);
    row_set(row, PART_COMPLETION, NULL);
    return PLI_OK;
}
