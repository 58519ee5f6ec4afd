/* Records from a file or from memory, turned into token ids. */
#include "lm/data.h"

#include "base/arena.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "lm/chat/conversation.h"
#include "lm/chat/turns.h"
#include "lm/json_text.h"
#include "lm/rows/rows.h"
#include "lm/tokenizer/unicode.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    pli_record_kind kind; /* a chat stands for any record in JSON */
    const char *items;    /* the bytes of the text and of any completion, of the ids, or of JSON */
    size_t count, completion_count;
} added_record;

struct pli_data {
    arena memory;
    row_reader *rows; /* NULL for records in memory */
    column_names columns;
    VEC(added_record) added;

    chat_settings chat;

    int64_t records_read;
    token_flags by_assistant;
    pli_tokens tokens;
    pli_record record;
};

typedef struct {
    const pli_tokenizer *tokenizer;
    const char *why_no_tokenizer;
    pli_tokens *tokens;
    data_purpose purpose;
} record_encoder;

pli_data *pli_data_new(void) { return mem_zeroed(1, sizeof(pli_data)); }

static pli_status open_files(pli_data *data, const char *const *paths, size_t count,
                             const pli_data_options *given) {
    pli_data_options options;
    TRY(options_read(&options, sizeof options, given, "pli_data_options"));
    for (size_t i = 0; i < count; i++)
        if (!paths || !paths[i]) return FAIL(PLI_ERROR_ARGUMENT, "pli_data_open: the path is NULL");
    TRY(columns_choose(&data->columns, options.columns, &data->memory));
    data->rows = rows_open(paths, count, &options, &data->columns);
    return data->rows ? PLI_OK : pli_last_status();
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
    rows_free(data->rows);
    chat_settings_free(&data->chat);
    mem_free(data->by_assistant.at);
    pli_tokens_free(&data->tokens);
    arena_free(&data->memory);
    mem_free(data);
}

static pli_status add(pli_data *data, added_record record, const char *completion) {
    if (!data || data->rows)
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
    return add(data, (added_record){PLI_RECORD_TEXT, text, length, 0}, NULL);
}

pli_status pli_data_add_ids(pli_data *data, const int32_t *ids, size_t count) {
    return add(data, (added_record){PLI_RECORD_IDS, (const char *)ids, count, 0}, NULL);
}

pli_status pli_data_add_completion(pli_data *data, const char *prompt, size_t prompt_length,
                                   const char *completion, size_t completion_length) {
    added_record record = {PLI_RECORD_COMPLETION, prompt, prompt_length, completion_length};
    return add(data, record, completion);
}

pli_status pli_data_add_json(pli_data *data, const char *json, size_t length) {
    return add(data, (added_record){PLI_RECORD_CHAT, json, length, 0}, NULL);
}

pli_status pli_data_set_chat(pli_data *data, const pli_chat_options *options) {
    if (!data) return FAIL(PLI_ERROR_ARGUMENT, "pli_data_set_chat: the data is NULL");
    return chat_settings_read(&data->chat, options);
}

static pli_status encode_part(const record_encoder *encoder, const json_t *text,
                              bool post_process) {
    return pli_tokenizer_encode(encoder->tokenizer, json_string_value(text),
                                json_string_length(text), post_process, encoder->tokens);
}

static pli_status read_ids(const json_t *list, pli_tokens *tokens) {
    if (!json_is_array(list))
        return FAIL(PLI_ERROR_FORMAT, "\"ids\" must be a list, not %s",
                    json_text_describe(list).text);
    for (size_t i = 0; i < json_array_size(list); i++) {
        int32_t id;
        if (!json_text_int32(json_array_get(list, i), &id) || id < 0)
            return FAIL(PLI_ERROR_FORMAT, "\"ids\" has %s, which is not a token id",
                        json_text_describe(json_array_get(list, i)).text);
        TRY(pli_tokens_append(tokens, &id, 1));
    }
    return PLI_OK;
}

/* The part that says which kind of record this is. A row has at least one. */
static pli_status find_kind(const record_row *row, record_part *kind) {
    *kind = PART_COUNT;
    for (record_part part = 0; part < PART_COMPLETION; part++) {
        if (!row->parts[part]) continue;
        if (*kind != PART_COUNT)
            return FAIL(PLI_ERROR_FORMAT,
                        "the record has both \"%s\" and \"%s\"; name the one to read (--columns)",
                        part_names[*kind], part_names[part]);
        *kind = part;
    }
    if (*kind == PART_COUNT) return FAIL(PLI_ERROR_FORMAT, "the record is empty");
    if (!row->parts[PART_COMPLETION] || *kind == PART_PROMPT) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "\"completion\" goes with \"prompt\", not \"%s\"",
                part_names[*kind]);
}

static pli_status check_texts(const record_encoder *encoder, const record_row *row) {
    static const record_part texts[] = {PART_TEXT, PART_PROMPT, PART_COMPLETION};
    for (int i = 0; i < COUNT_OF(texts); i++)
        if (row->parts[texts[i]] && !json_is_string(row->parts[texts[i]]))
            return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a string, not %s", part_names[texts[i]],
                        json_text_describe(row->parts[texts[i]]).text);
    if (encoder->tokenizer) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "text needs a tokenizer, but %s", encoder->why_no_tokenizer);
}

static pli_status encode_chat(pli_data *data, const record_encoder *encoder, record_row row) {
    bool continued = encoder->purpose == DATA_TO_CONTINUE;
    if (continued) row.parts[PART_COMPLETION] = NULL;
    json_t *variables = conversation_of(&row, &data->chat);
    if (!variables) return mem_fail(1);
    bool prompted = continued || !(row.parts[PART_MESSAGES] || row.parts[PART_COMPLETION]);
    pli_status status = chat_encode(encoder->tokenizer, variables, prompted, encoder->tokens,
                                    encoder->purpose == DATA_TO_LEARN ? &data->by_assistant : NULL);
    json_decref(variables);
    return status;
}

static pli_status encode_row(pli_data *data, const record_encoder *encoder, const record_row *row) {
    record_part kind;
    TRY(find_kind(row, &kind));
    if (kind != PART_IDS) TRY(check_texts(encoder, row));
    pli_record *record = &data->record;
    record->kind = kind == PART_IDS                                ? PLI_RECORD_IDS
                   : kind == PART_MESSAGES || data->chat.variables ? PLI_RECORD_CHAT
                   : row->parts[PART_COMPLETION]                   ? PLI_RECORD_COMPLETION
                   : kind == PART_PROMPT                           ? PLI_RECORD_PROMPT
                                                                   : PLI_RECORD_TEXT;
    TRY(record->kind == PLI_RECORD_IDS    ? read_ids(row->parts[kind], encoder->tokens)
        : record->kind == PLI_RECORD_CHAT ? encode_chat(data, encoder, *row)
                                          : encode_part(encoder, row->parts[kind], true));
    record->prompt_count = encoder->tokens->count;
    if (record->kind != PLI_RECORD_COMPLETION) return PLI_OK;
    return encode_part(encoder, row->parts[PART_COMPLETION], false);
}

static pli_status fill_part(json_t **part, const char *text, size_t length) {
    size_t valid = utf8_valid_length((span){text, length});
    if (valid < length)
        return FAIL(PLI_ERROR_FORMAT, "the text has invalid UTF-8 at byte %zu (0x%02X)", valid,
                    (uint8_t)text[valid]);
    *part = json_stringn_nocheck(text, length);
    return *part ? PLI_OK : mem_fail(length);
}

static pli_status row_from_memory(record_row *row, const added_record *added) {
    if (added->kind == PLI_RECORD_TEXT)
        return fill_part(&row->parts[PART_TEXT], added->items, added->count);
    if (added->kind == PLI_RECORD_COMPLETION) {
        TRY(fill_part(&row->parts[PART_PROMPT], added->items, added->count));
        return fill_part(&row->parts[PART_COMPLETION], added->items + added->count,
                         added->completion_count);
    }
    column_names columns;
    TRY(columns_choose(&columns, NULL, NULL));
    json_error_t error;
    json_t *value = json_text_parse_record(added->items, added->count, &error);
    if (!value) TRY(json_had_memory(&error));
    if (!value) return FAIL(PLI_ERROR_FORMAT, "not valid JSON: %s", error.text);
    pli_status status = row_from_json(row, &columns, value);
    json_decref(value);
    return status;
}

static pli_status row_from_file(pli_data *data, record_row *row, bool *found) {
    for (;; rows_skip(data->rows)) {
        file_row next;
        TRY(rows_next(data->rows, &next));
        *found = next.value != NULL;
        if (!*found) return PLI_OK;
        row_place place = rows_place(data->rows);
        data->record.file = place.file;
        data->record.line = place.line;
        pli_status status = next.text_cells ? row_from_cells(row, &data->columns, next.value, found)
                                            : row_from_json(row, &data->columns, next.value);
        json_decref(next.value);
        if (status != PLI_OK || *found) return status;
    }
}

static pli_status encode_next(pli_data *data, const record_encoder *encoder, bool *found) {
    *found = data->records_read < data->added.count;
    const added_record *added = *found ? &data->added.items[data->records_read] : NULL;
    if (added && added->kind == PLI_RECORD_IDS) {
        data->record.kind = PLI_RECORD_IDS;
        data->record.prompt_count = added->count;
        return pli_tokens_append(encoder->tokens, (const int32_t *)added->items, added->count);
    }
    record_row row = {0};
    pli_status status = added ? row_from_memory(&row, added) : PLI_OK;
    if (data->rows) status = row_from_file(data, &row, found);
    if (status == PLI_OK && *found) status = encode_row(data, encoder, &row);
    row_free(&row);
    return status;
}

pli_status data_next(pli_data *data, data_purpose purpose, const pli_tokenizer *tokenizer,
                     const char *why_no_tokenizer, const pli_record **record) {
    record_encoder encoder = {tokenizer, why_no_tokenizer, &data->tokens, purpose};
    bool found = false;
    *record = NULL;
    data->tokens.count = 0;
    pli_status status = encode_next(data, &encoder, &found);
    if (found) data->record.index = data->records_read++;
    if (status != PLI_OK) return data_blame(data, status);
    data->record.ids = data->tokens.ids;
    data->record.count = data->tokens.count;
    if (found) *record = &data->record;
    return PLI_OK;
}

pli_status pli_data_next(pli_data *data, const pli_tokenizer *tokenizer,
                         const pli_record **record) {
    if (!data || !record) return FAIL(PLI_ERROR_ARGUMENT, "pli_data_next: an argument is NULL");
    TRY(data_next(data, DATA_TO_READ, tokenizer, "none was given", record));
    data_warn_if_empty(data);
    return PLI_OK;
}

bool data_is_target(const pli_data *data, size_t position) {
    if (position == 0) return false;
    if (data->record.kind == PLI_RECORD_CHAT) return data->by_assistant.at[position];
    return data->record.kind != PLI_RECORD_COMPLETION || position >= data->record.prompt_count;
}

const char *data_name(const pli_data *data) {
    return data->rows ? rows_name(data->rows) : "the data";
}

void data_warn_if_empty(const pli_data *data) {
    if (data->rows && data->records_read == 0)
        pli_report(PLI_LOG_WARNING, "%s has no records", data_name(data));
}

pli_status data_blame(const pli_data *data, pli_status status) {
    if (data->rows) {
        row_place place = rows_place(data->rows);
        return FAIL(status, "%s:%" PRId64 ": %s", place.file, place.line, pli_last_error());
    }
    if (data->added.count == 1) return status;
    return FAIL(status, "record %" PRId64 ": %s", data->record.index, pli_last_error());
}
