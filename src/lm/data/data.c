/* Records from a file or from memory, turned into token ids. */
#include "lm/data/data.h"

#include "base/arena.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "lm/common/held_error.h"
#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/data/layouts/layout.h"
#include "lm/data/readers/entries.h"
#include "lm/text/chat/eos.h"
#include "lm/text/tokenizer/special_tokens.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    pli_record_kind kind; /* PLI_RECORD_CHAT stands for any record given as JSON. */
    const char *items;    /* the bytes of the text and of any completion, of the ids, or of JSON */
    size_t count, completion_count;
} added_record;

struct pli_data {
    arena memory;
    entry_reader *reader; /* NULL for records in memory */
    column_names columns;
    text_columns text_columns;
    /* A choice of columns may suit only decoders or only encoders, and reading shows which it is.
     */
    held_error not_for_decoders, not_for_encoders;
    VEC(added_record) added;

    chat_settings chat;
    bool template_as_is;
    int64_t date;
    pli_optional_int configured_eos;

    file_entry peeked; /* the reader's latest entry, if it is yet to be used */
    int64_t entries_read, records_read;
    encoded_entry entry;
    size_t next_sequence; /* its start in a packed entry, or 0 if the entry is used up */
    pli_record record;
};

pli_data *pli_data_new(void) { return mem_zeroed(1, sizeof(pli_data)); }

static pli_status choose_columns(pli_data *data, const char *choice) {
    column_names columns;
    text_columns texts;
    held_error encoders, decoders;
    held_error_keep(&encoders, text_columns_choose(&texts, choice, &data->memory));
    held_error_keep(&decoders, columns_choose(&columns, choice, &data->memory));
    if (encoders.status == PLI_ERROR_MEMORY) return held_error_raise(&encoders);
    if (decoders.status == PLI_ERROR_MEMORY || (decoders.status && encoders.status))
        return decoders.status;
    data->columns = columns;
    data->text_columns = texts;
    data->not_for_decoders = decoders;
    data->not_for_encoders = encoders;
    return PLI_OK;
}

static pli_status open_files(pli_data *data, const char *const *paths, size_t count,
                             const pli_data_options *given) {
    pli_data_options options;
    TRY(options_read(&options, sizeof options, given, "pli_data_options"));
    for (size_t i = 0; i < count; i++)
        if (!paths || !paths[i]) return FAIL(PLI_ERROR_ARGUMENT, "pli_data_open: the path is NULL");
    TRY(choose_columns(data, options.columns));
    data->reader = entries_open(paths, count, &options, &data->columns);
    return data->reader ? PLI_OK : pli_last_status();
}

pli_data *pli_data_open_files(const char *const *paths, size_t count,
                              const pli_data_options *options) {
    pli_data *data = pli_data_new();
    if (!data || open_files(data, paths, count, options) == PLI_OK) return data;
    pli_data_free(data);
    return NULL;
}

pli_data *pli_data_open(const char *path, const pli_data_options *options) {
    return pli_data_open_files(&path, 1, options);
}

void pli_data_free(pli_data *data) {
    if (!data) return;
    json_decref(data->peeked.value);
    entries_free(data->reader);
    chat_settings_free(&data->chat);
    mem_free(data->entry.targets.at);
    mem_free(data->entry.starts.at);
    pli_tokens_free(&data->entry.tokens);
    arena_free(&data->memory);
    mem_free(data);
}

static pli_status add_record(pli_data *data, added_record record, const char *completion) {
    if (!data || data->reader)
        return FAIL(PLI_ERROR_ARGUMENT, "records can be added only to data from pli_data_new");
    size_t count = record.count + record.completion_count;
    if ((!record.items && record.count) || (!completion && record.completion_count))
        return FAIL(PLI_ERROR_ARGUMENT, "a record of length %zu is NULL", count);
    size_t item_bytes = record.kind == PLI_RECORD_IDS ? sizeof(int32_t) : 1;
    char *copy = arena_alloc(&data->memory, count ? count : 1, item_bytes);
    if (!copy) return PLI_ERROR_MEMORY;
    if (record.count) memcpy(copy, record.items, record.count * item_bytes);
    if (record.completion_count) memcpy(copy + record.count, completion, record.completion_count);
    record.items = copy;
    return VEC_PUSH(&data->memory, &data->added, record) ? PLI_OK : PLI_ERROR_MEMORY;
}

pli_status pli_data_add_text(pli_data *data, const char *text, size_t length) {
    return add_record(data, (added_record){PLI_RECORD_TEXT, text, length, 0}, NULL);
}

pli_status pli_data_add_ids(pli_data *data, const int32_t *ids, size_t count) {
    return add_record(data, (added_record){PLI_RECORD_IDS, (const char *)ids, count, 0}, NULL);
}

pli_status pli_data_add_completion(pli_data *data, const char *prompt, size_t prompt_length,
                                   const char *completion, size_t completion_length) {
    added_record record = {PLI_RECORD_COMPLETION, prompt, prompt_length, completion_length};
    return add_record(data, record, completion);
}

pli_status pli_data_add_json(pli_data *data, const char *json, size_t length) {
    return add_record(data, (added_record){PLI_RECORD_CHAT, json, length, 0}, NULL);
}

pli_status pli_data_set_columns(pli_data *data, const char *columns) {
    if (!data || data->reader)
        return FAIL(PLI_ERROR_ARGUMENT, "columns can be set only for data from pli_data_new");
    return choose_columns(data, columns);
}

pli_status pli_data_set_chat(pli_data *data, const pli_chat_options *options) {
    if (!data) return FAIL(PLI_ERROR_ARGUMENT, "pli_data_set_chat: the data is NULL");
    return chat_settings_read(&data->chat, options);
}

pli_status pli_data_take_template_as_is(pli_data *data) {
    if (!data) return FAIL(PLI_ERROR_ARGUMENT, "pli_data_take_template_as_is: the data is NULL");
    data->template_as_is = true;
    return PLI_OK;
}

void data_set_configured_eos(pli_data *data, int32_t id) {
    data->configured_eos = (pli_optional_int)PLI_SET(id);
}

void data_set_rules(pli_data *data, int version) { data->columns.version1_rules = version == 1; }

void data_set_date(pli_data *data, int64_t date) { data->date = date; }

static pli_status fill_part(json_t **part, const char *text, size_t length) {
    size_t valid = utf8_valid_length((span){text, length});
    if (valid < length)
        return FAIL(PLI_ERROR_FORMAT, "the text has invalid UTF-8 at byte %zu (0x%02X)", valid,
                    (uint8_t)text[valid]);
    *part = json_stringn_nocheck(text, length);
    return *part ? PLI_OK : mem_fail(length);
}

pli_status pli_data_add_pair(pli_data *data, const char *text, size_t length, const char *pair,
                             size_t pair_length) {
    if ((!text && length) || (!pair && pair_length))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_data_add_pair: a text is NULL");
    json_t *first = NULL, *second = NULL;
    pli_status status = fill_part(&first, text ? text : "", length);
    if (status == PLI_OK) status = fill_part(&second, pair ? pair : "", pair_length);
    json_t *record = json_pack("{s:o,s:o}", "text", first, "text_pair", second);
    text_buffer line = {0};
    if (status == PLI_OK) json_text_print(&line, record, 0);
    if (status == PLI_OK) status = buffer_status(&line);
    if (status == PLI_OK) status = pli_data_add_json(data, line.bytes, line.length);
    text_free(&line);
    json_decref(record);
    return status;
}

static pli_status parse_added(const added_record *added, json_t **value) {
    json_error_t error;
    if ((*value = json_text_parse_record(added->items, added->count, &error))) return PLI_OK;
    TRY(json_had_memory(&error));
    return FAIL(PLI_ERROR_FORMAT, "not valid JSON: %s", error.text);
}

static pli_status entry_from_memory(entry_fields *entry, const column_names *columns,
                                    const added_record *added) {
    if (added->kind == PLI_RECORD_TEXT)
        return fill_part(&entry->parts[PART_TEXT], added->items, added->count);
    if (added->kind == PLI_RECORD_COMPLETION) {
        TRY(fill_part(&entry->parts[PART_PROMPT], added->items, added->count));
        return fill_part(&entry->parts[PART_COMPLETION], added->items + added->count,
                         added->completion_count);
    }
    json_t *value;
    TRY(parse_added(added, &value));
    pli_status status = entry_from_json(entry, columns, value);
    json_decref(value);
    return status;
}

/* Skipping a row is no loss, unless it has an answer. Merged cells in a spreadsheet leave such
 * rows. */
static pli_status check_skippable(const record_encoder *encoder, const entry_fields *entry) {
    static const record_part answers[] = {PART_COMPLETION, PART_OUTPUT, PART_RESPONSE};
    if (encoder->purpose == DATA_TO_CONTINUE || encoder->columns->version1_rules) return PLI_OK;
    for (int i = 0; i < COUNT_OF(answers); i++)
        if (entry->parts[answers[i]] && !json_object_get(entry->whole, "text"))
            return FAIL(
                PLI_ERROR_FORMAT,
                "the row fills \"%s\" but its prompt is blank; fill that in, or remove the row",
                entry_field_name(entry, answers[i]));
    return PLI_OK;
}

static pli_status next_entry(pli_data *data, file_entry *next) {
    *next = data->peeked;
    data->peeked = (file_entry){0};
    return next->value ? PLI_OK : entries_next(data->reader, next);
}

static pli_status entry_from_file(pli_data *data, const record_encoder *encoder,
                                  entry_fields *entry, bool *found) {
    for (;; entries_skip(data->reader)) {
        file_entry next;
        TRY(next_entry(data, &next));
        *found = next.value != NULL;
        if (!*found) return PLI_OK;
        entry_place place = entries_place(data->reader);
        data->record.file = place.file;
        data->record.line = place.line;
        pli_status status = next.text_cells
                                ? entry_from_cells(entry, &data->columns, next.value, found)
                                : entry_from_json(entry, &data->columns, next.value);
        json_decref(next.value);
        if (status != PLI_OK || *found) return status;
        TRY(check_skippable(encoder, entry));
        entry_free(entry);
    }
}

static pli_status encode_next(pli_data *data, const record_encoder *encoder, bool *found) {
    encoded_entry *out = &data->entry;
    out->tokens.count = 0;
    out->packed = false;
    out->end_token = -1;
    *found = data->entries_read < data->added.count;
    const added_record *added = *found ? &data->added.items[data->entries_read] : NULL;
    entry_fields entry = {0};
    if (added && added->kind == PLI_RECORD_IDS) {
        TRY(pli_tokens_append(&out->tokens, (const int32_t *)added->items, added->count));
        return token_ids_encode(encoder, &entry, out);
    }
    pli_status status = added ? entry_from_memory(&entry, &data->columns, added) : PLI_OK;
    if (data->reader) status = entry_from_file(data, encoder, &entry, found);
    if (status == PLI_OK && *found) status = layout_encode(encoder, &entry, out);
    entry_free(&entry);
    return status;
}

static pli_status find_eos(const pli_data *data, record_encoder *encoder) {
    encoder->eos = -1;
    if (encoder->purpose != DATA_TO_LEARN || !encoder->tokenizer) return PLI_OK;
    const chat_template *chat = tokenizer_chat_template(encoder->tokenizer);
    int32_t configured = data->configured_eos.set ? (int32_t)data->configured_eos.value
                         : chat->special_tokens   ? chat->configured_eos
                                                  : -1;
    encoder->eos = configured;
    if (data->columns.version1_rules && !chat->eos_in_settings) return PLI_OK;
    return eos_find(encoder->tokenizer, configured, &encoder->eos);
}

/* Makes the entry's next sequence the current record. A first token is never a target, since no
 * token before it could predict it. */
static void take_sequence(pli_data *data, data_purpose purpose) {
    encoded_entry *entry = &data->entry;
    size_t start = data->next_sequence, end = entry->packed ? start + 1 : entry->tokens.count;
    while (end < entry->tokens.count && !entry->starts.at[end]) end++;
    data->next_sequence = end < entry->tokens.count ? end : 0;
    pli_record *record = &data->record;
    record->index = data->records_read++;
    record->kind = entry->kind;
    record->ids = start ? entry->tokens.ids + start : entry->tokens.ids;
    record->count = end - start;
    record->prompt_count = entry->packed ? record->count : entry->prompt_count;
    record->targets = purpose == DATA_TO_LEARN ? entry->targets.at + start : NULL;
    if (record->targets) entry->targets.at[start] = false;
}

pli_status data_next(pli_data *data, data_purpose purpose, const pli_tokenizer *tokenizer,
                     const char *why_no_tokenizer, const pli_record **record) {
    record_encoder encoder = {.tokenizer = tokenizer,
                              .why_no_tokenizer = why_no_tokenizer,
                              .purpose = purpose,
                              .columns = &data->columns,
                              .chat = &data->chat,
                              .template_as_is = data->template_as_is,
                              .date = data->date};
    *record = NULL;
    TRY(held_error_raise(&data->not_for_decoders));
    if (!data->next_sequence) {
        bool found = false;
        TRY(find_eos(data, &encoder));
        pli_status status = encode_next(data, &encoder, &found);
        data->entries_read += found;
        if (status != PLI_OK) data->records_read += found;
        if (status != PLI_OK) return data_blame(data, status);
        if (!found) return PLI_OK;
    }
    take_sequence(data, purpose);
    *record = &data->record;
    return PLI_OK;
}

static pli_status next_for_caller(pli_data *data, data_purpose purpose,
                                  const pli_tokenizer *tokenizer, const pli_record **record) {
    if (!data || !record) return FAIL(PLI_ERROR_ARGUMENT, "pli_data_next: an argument is NULL");
    TRY(data_next(data, purpose, tokenizer, "none was given", record));
    data_warn_if_empty(data);
    return PLI_OK;
}

pli_status pli_data_next(pli_data *data, const pli_tokenizer *tokenizer,
                         const pli_record **record) {
    return next_for_caller(data, DATA_TO_READ, tokenizer, record);
}

pli_status pli_data_next_with_targets(pli_data *data, const pli_tokenizer *tokenizer,
                                      const pli_record **record) {
    return next_for_caller(data, DATA_TO_LEARN, tokenizer, record);
}

static pli_status texts_from_memory(const pli_data *data, const added_record *added,
                                    text_shape shape, text_record *record) {
    if (added->kind == PLI_RECORD_IDS)
        return texts_from_ids(record, shape, (const int32_t *)added->items, added->count);
    if (added->kind == PLI_RECORD_COMPLETION)
        return FAIL(PLI_ERROR_FORMAT, "an encoder takes a text or a pair, and not a completion");
    json_t *value;
    TRY(added->kind == PLI_RECORD_TEXT ? fill_part(&value, added->items, added->count)
                                       : parse_added(added, &value));
    pli_status status = texts_from_entry(record, &data->text_columns, shape, value, false);
    json_decref(value);
    return status;
}

static pli_status read_texts(pli_data *data, text_shape shape, text_record *record, bool *found) {
    *found = data->entries_read < data->added.count;
    if (*found)
        return texts_from_memory(data, &data->added.items[data->entries_read], shape, record);
    if (!data->reader) return PLI_OK;
    file_entry next;
    TRY(next_entry(data, &next));
    *found = next.value != NULL;
    if (!*found) return PLI_OK;
    entry_place place = entries_place(data->reader);
    record->file = place.file;
    record->line = place.line;
    pli_status status =
        texts_from_entry(record, &data->text_columns, shape, next.value, next.text_cells);
    json_decref(next.value);
    return status;
}

pli_status data_next_texts(pli_data *data, text_shape shape, text_record *record, bool *found) {
    *record = (text_record){.index = data->records_read};
    *found = false;
    TRY(held_error_raise(&data->not_for_encoders));
    if (data->chat.variables)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the data is set to be chats, which no encoder takes");
    data->columns.of_encoder = &data->text_columns;
    pli_status status = read_texts(data, shape, record, found);
    data->entries_read += *found;
    data->records_read += *found;
    if (status == PLI_OK) return PLI_OK;
    *found = false;
    text_record_free(record);
    return data_blame(data, status);
}

/* The value is NULL for a record in memory that is no object. Reading it reports any mistake. */
static pli_status peek_value(pli_data *data, json_t **value) {
    *value = NULL;
    if (data->reader) {
        pli_status status = data->peeked.value ? PLI_OK : entries_next(data->reader, &data->peeked);
        *value = json_incref(data->peeked.value);
        return status == PLI_OK ? status : data_blame(data, status);
    }
    if (data->entries_read == data->added.count) return PLI_OK;
    const added_record *added = &data->added.items[data->entries_read];
    bool failed = added->kind == PLI_RECORD_CHAT && parse_added(added, value) == PLI_ERROR_MEMORY;
    return failed ? PLI_ERROR_MEMORY : PLI_OK;
}

static pli_status outline_object(const pli_data *data, json_t *object, bool for_decoder,
                                 record_outline *outline) {
    size_t count;
    const char **names = text_columns_of_record(object, &count);
    if (!names) return PLI_ERROR_MEMORY;
    text_columns found;
    text_columns_find(&data->text_columns, names, count, "the record", &found);
    *outline = (record_outline){text_columns_make_record(&found), found.of[ROLE_PAIR] != NULL,
                                found.of[ROLE_LABEL] != NULL, false};
    if (data->text_columns.of[ROLE_PAIR])
        outline->has_positive =
            data->not_for_decoders.status && outline->has_pair && !outline->has_label;
    else if (!data->text_columns.of[ROLE_LABEL] && text_columns_are_matches(names, count))
        outline->has_positive = outline->has_pair;
    bool suits_decoder = false;
    if (for_decoder && outline->has_positive && !data->not_for_decoders.status)
        columns_check(&data->columns, names, count, &suits_decoder);
    outline->has_positive &= !suits_decoder;
    mem_free(names);
    return PLI_OK;
}

pli_status data_peek(pli_data *data, bool for_decoder, record_outline *outline) {
    *outline = (record_outline){0};
    if (for_decoder && (data->not_for_encoders.status || data->chat.variables)) return PLI_OK;
    TRY(held_error_raise(&data->not_for_encoders));
    if (!for_decoder || data->not_for_decoders.status)
        data->columns.of_encoder = &data->text_columns;
    data->columns.takes_matches = for_decoder && !data->columns.any_chosen;
    json_t *value;
    pli_status status = peek_value(data, &value);
    data->columns.takes_matches = false;
    outline->has_text = value || data->entries_read < data->added.count;
    if (json_is_object(value)) status = outline_object(data, value, for_decoder, outline);
    json_decref(value);
    return status;
}

double pli_data_share_read(const pli_data *data) {
    if (!data) return -1;
    if (data->reader) return entries_share_read(data->reader);
    return data->added.count ? (double)data->entries_read / data->added.count : 1;
}

bool data_would_wait(const pli_data *data) {
    return data->reader && entries_would_wait(data->reader);
}

int32_t data_end_token(const pli_data *data) { return data->entry.end_token; }

const char *data_name(const pli_data *data) {
    return data->reader ? entries_name(data->reader) : "the data";
}

void data_warn_if_empty(const pli_data *data) {
    if (data->reader && data->records_read == 0)
        pli_report(PLI_LOG_WARNING, "%s has no records", data_name(data));
}

pli_status data_blame_record(const pli_data *data, const text_record *record, pli_status status) {
    if (record->file)
        return FAIL(status, "%s:%" PRId64 ": %s", record->file, record->line, pli_last_error());
    if (data->added.count == 1) return status;
    return FAIL(status, "record %" PRId64 ": %s", record->index, pli_last_error());
}

pli_status data_blame(const pli_data *data, pli_status status) {
    entry_place place = data->reader ? entries_place(data->reader) : (entry_place){0};
    text_record latest = {.index = data->entries_read - 1, .file = place.file, .line = place.line};
    return data_blame_record(data, &latest, status);
}
