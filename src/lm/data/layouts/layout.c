/* Detects an entry's layout from its columns, and refuses entries made for other kinds of training,
 * such as DPO. */
#include "lm/data/layouts/layout.h"

#include "base/error.h"
#include "lm/common/json_text.h"
#include "lm/common/words.h"
#include "lm/fields/fields.h"
#include "lm/text/chat/messages.h"
#include "lm/text/tokenizer/special_tokens.h"

#include <strings.h>

pli_status layout_expect_text(entry_fields *entry, record_part part) {
    json_t *value = entry->parts[part];
    if (!value || json_is_string(value)) return PLI_OK;
    if (part == PART_TEXT || !is_any_number(value))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a string, not %s",
                    entry_field_name(entry, part), json_text_describe(value).text);
    entry_set(entry, part, number_as_text(value));
    return entry->parts[part] ? PLI_OK : mem_fail(1);
}

/* ---- Entries with the columns of several layouts ----
 *
 * Many data sets keep a column that was made from the others, such as the formatted text of a chat
 * or its first prompt. Leaving that column out loses nothing. */

static bool contains(const json_t *whole, const json_t *part) {
    if (!json_is_string(whole) || !json_is_string(part)) return false;
    span wanted = span_trim(span_of_json(part), TRIM_BOTH);
    return memmem(json_string_value(whole), json_string_length(whole), wanted.bytes, wanted.length);
}

static const json_t *content_of(const json_t *messages, size_t index) {
    const json_t *message = json_array_get(messages, index);
    const json_t *content = json_object_get(message, "content");
    return content ? content : json_object_get(message, "value");
}

/* A first prompt may come after a system message. The last message is an answer. */
static bool starts_with_prompt(const json_t *messages, const json_t *prompt) {
    for (size_t i = 0; i < 2 && i + 1 < json_array_size(messages); i++)
        if (contains(content_of(messages, i), prompt)) return true;
    return false;
}

static pli_status refuse_both(const entry_fields *entry, record_part first, record_part second) {
    return FAIL(PLI_ERROR_FORMAT,
                "the record has both \"%s\" and \"%s\"; name the one to read (--columns)",
                entry_field_name(entry, first), entry_field_name(entry, second));
}

static void drop_derived(const record_encoder *encoder, entry_fields *entry) {
    json_t **parts = entry->parts;
    const json_t *messages = parts[PART_MESSAGES];
    /* As in TRL, a tokenized data set's ids replace the columns that they were made from. */
    if (parts[PART_IDS] && strcmp(entry_field_name(entry, PART_IDS), "input_ids") == 0)
        for (record_part part = 0; part <= PART_COMPLETION; part++)
            if (part != PART_IDS) entry_set(entry, part, NULL);
    /* A "text" beside another layout may be empty, or the prompt and the completion joined. */
    bool is_empty = json_is_string(parts[PART_TEXT]) && !json_string_length(parts[PART_TEXT]);
    if (is_empty ? parts[PART_PROMPT] || messages || parts[PART_INSTRUCTION]
                 : contains(parts[PART_TEXT], parts[PART_PROMPT]) &&
                       contains(parts[PART_TEXT], parts[PART_COMPLETION]))
        entry_set(entry, PART_TEXT, NULL);
    /* The "chosen" of preference data may be the whole chat. */
    if (encoder->purpose != DATA_TO_CONTINUE &&
        starts_with_prompt(parts[PART_COMPLETION], parts[PART_PROMPT]))
        entry_set(entry, PART_PROMPT, json_array());
    if (!parts[PART_MESSAGES]) return;
    if (contains(parts[PART_TEXT], content_of(messages, json_array_size(messages) - 1)))
        entry_set(entry, PART_TEXT, NULL);
    if (encoder->purpose != DATA_TO_CONTINUE && !parts[PART_COMPLETION] &&
        starts_with_prompt(messages, parts[PART_PROMPT]))
        entry_set(entry, PART_PROMPT, NULL);
}

/* Alpaca's own data set has the formatted "text" too, which is what TRL reads. */
static pli_status is_alpaca(const record_encoder *encoder, const entry_fields *entry,
                            bool *alpaca) {
    json_t *const *parts = entry->parts;
    const json_t *answer = parts[PART_OUTPUT] ? parts[PART_OUTPUT] : parts[PART_RESPONSE];
    *alpaca = !parts[PART_IDS] && !parts[PART_MESSAGES] &&
              (parts[PART_INSTRUCTION] || (parts[PART_INPUT] && parts[PART_OUTPUT]));
    if (!*alpaca || (!parts[PART_TEXT] && !parts[PART_PROMPT])) return PLI_OK;
    record_part other = parts[PART_TEXT] ? PART_TEXT : PART_PROMPT;
    *alpaca = answer && parts[PART_INSTRUCTION] && !parts[PART_COMPLETION];
    if (!*alpaca) return PLI_OK;
    if (!contains(parts[other], parts[PART_INSTRUCTION]))
        return refuse_both(entry, other, PART_INSTRUCTION);
    *alpaca = encoder->chat->variables || !contains(parts[other], answer) || other == PART_PROMPT;
    return PLI_OK;
}

/* The part that says which kind of record this is. */
static pli_status find_kind(const entry_fields *entry, record_part *kind) {
    *kind = PART_COUNT;
    for (record_part part = 0; part < PART_COMPLETION; part++) {
        if (!entry->parts[part]) continue;
        if (*kind != PART_COUNT) return refuse_both(entry, *kind, part);
        *kind = part;
    }
    if (*kind == PART_COUNT) return FAIL(PLI_ERROR_FORMAT, "the record is empty");
    if (!entry->parts[PART_COMPLETION] || *kind == PART_PROMPT) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "\"completion\" goes with \"prompt\", not \"%s\"",
                entry_field_name(entry, *kind));
}

/* ---- Choosing ---- */

/* A cell is text unless it is the JSON of a list of messages. */
static pli_status parse_if_messages(entry_fields *entry, record_part part) {
    const char *cell = json_string_value(entry->parts[part]);
    if (!cell || cell[0] != '[') return PLI_OK;
    if (strncmp(cell, "[{'", 3) == 0 && (strstr(cell, "'role': ") || strstr(cell, "'from': ")))
        return entry_parse(entry, part); /* It refuses Python's syntax by name. */
    json_error_t error;
    json_t *value = json_text_parse_record(cell, strlen(cell), &error);
    if (!value) return json_had_memory(&error);
    const json_t *first = json_array_get(value, 0);
    if (json_object_get(first, "role") || json_object_get(first, "from"))
        entry_set(entry, part, value);
    else
        json_decref(value);
    return PLI_OK;
}

static pli_status parse_lists(const record_encoder *encoder, entry_fields *entry) {
    TRY(entry_parse(entry, PART_IDS));
    TRY(entry_parse(entry, PART_MESSAGES));
    TRY(entry_transpose(entry, PART_MESSAGES));
    if (!entry->text_cells || encoder->columns->version1_rules) return PLI_OK;
    TRY(parse_if_messages(entry, PART_PROMPT));
    bool is_chat = json_is_array(entry->parts[PART_PROMPT]);
    return is_chat ? parse_if_messages(entry, PART_COMPLETION) : PLI_OK;
}

/* KTO's data marks a bad answer with a false "label". Any other value is taken for a class. */
static bool is_undesirable(const json_t *label) {
    const char *cell = json_string_value(label);
    if (cell) return strcasecmp(cell, "false") == 0 || strcmp(cell, "0") == 0;
    return json_is_false(label) || (json_is_number(label) && json_number_value(label) == 0);
}

static bool has_mask(const entry_fields *entry) {
    for (record_part part = PART_LABELS; part <= PART_LOSS_MASK; part++)
        if (entry->parts[part]) return true;
    return false;
}

/* Naming the columns says that the others are not wanted. */
static pli_status check_fields(const record_encoder *encoder, const entry_fields *entry,
                               record_part kind) {
    const json_t *whole = entry->whole;
    bool learning = encoder->purpose == DATA_TO_LEARN;
    if (encoder->columns->version1_rules || kind == PART_TEXT) return PLI_OK;
    if (kind == PART_IDS && !learning) return PLI_OK;
    if (kind == PART_IDS && !has_mask(entry) && !encoder->columns->any_chosen)
        TRY(fields_check(&record_fields, "unmasked_ids", whole));
    if (kind == PART_IDS) return fields_check(&record_fields, "ids", whole);
    if (learning) TRY(fields_check(&record_fields, "turns", whole));
    if (encoder->columns->any_chosen) return PLI_OK;
    TRY(fields_check(&record_fields, "media", whole));
    /* Some preference data repeats the chosen chat as "messages", for fine-tuning. */
    if (encoder->purpose != DATA_TO_CONTINUE &&
        !json_equal(entry->parts[PART_MESSAGES], json_object_get(whole, "chosen")))
        TRY(fields_check(&record_fields, "ranked", whole));
    if (!learning || !is_undesirable(json_object_get(whole, "label"))) return PLI_OK;
    return fields_check(&record_fields, "unpaired", whole);
}

pli_status layout_encode(const record_encoder *encoder, entry_fields *entry, encoded_entry *out) {
    TRY(parse_lists(encoder, entry));
    if (!encoder->columns->version1_rules) drop_derived(encoder, entry);
    bool alpaca, as_chat = encoder->chat->variables != NULL;
    TRY(is_alpaca(encoder, entry, &alpaca));
    if (alpaca && encoder->purpose == DATA_TO_LEARN && !entry->parts[PART_OUTPUT] &&
        !entry->parts[PART_RESPONSE] && !entry->parts[PART_COMPLETION])
        return FAIL(PLI_ERROR_FORMAT,
                    "the record has an \"%s\" but no \"output\" to learn; name the "
                    "columns to read (--columns instruction=NAME,output=NAME)",
                    entry_field_name(entry, PART_INSTRUCTION));
    if (alpaca) {
        bool has_template =
            encoder->tokenizer && tokenizer_chat_template(encoder->tokenizer)->exists;
        TRY(alpaca_rewrite(entry, as_chat || has_template, encoder->purpose != DATA_TO_CONTINUE));
    }
    record_part kind;
    TRY(find_kind(entry, &kind));
    TRY(check_fields(encoder, entry, kind));
    if (kind == PART_IDS) return token_ids_encode(encoder, entry, out);
    as_chat |= kind == PART_MESSAGES;
    for (record_part part = 0; part <= PART_COMPLETION; part++) {
        bool is_turns = part != PART_TEXT && json_is_array(entry->parts[part]);
        as_chat |= is_turns;
        if (!is_turns && part != PART_MESSAGES) TRY(layout_expect_text(entry, part));
    }
    if (!encoder->tokenizer)
        return FAIL(PLI_ERROR_ARGUMENT, "text needs a tokenizer, but %s",
                    encoder->why_no_tokenizer);
    return as_chat ? conversation_encode(encoder, entry, out) : plain_encode(encoder, entry, out);
}
