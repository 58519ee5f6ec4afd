/* Records from a file or from memory, turned into token ids. */
#include "lm/data.h"

#include "base/arena.h"
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/options.h"
#include "lm/json_text.h"
#include "lm/rows/rows.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    pli_record_kind kind;
    const char *items; /* the bytes of the text and of any completion, or of the ids */
    size_t count, completion_count;
} added_record;

struct pli_data {
    arena memory;
    const char *file_name; /* NULL for records in memory */
    row_reader file;
    VEC(added_record) added;

    int64_t records_read;
    pli_tokens tokens;
    pli_record record;
};

typedef struct {
    const pli_tokenizer *tokenizer;
    const char *why_no_tokenizer;
    pli_tokens *tokens;
} record_encoder;

pli_data *pli_data_new(void) { return mem_zeroed(1, sizeof(pli_data)); }

static pli_status open_file(pli_data *data, const char *path, const pli_data_options *given) {
    pli_data_options options;
    TRY(options_read(&options, sizeof options, given, "pli_data_options"));
    if ((unsigned)options.format > PLI_DATA_TSV)
        return FAIL(PLI_ERROR_UNSUPPORTED, "pli_data_options: unknown format %d", options.format);
    if (!path) return FAIL(PLI_ERROR_ARGUMENT, "pli_data_open: the path is NULL");
    bool standard = strcmp(path, "-") == 0;
    data->file_name = arena_string(&data->memory, standard ? "standard input" : path);
    if (!data->file_name) return PLI_ERROR_MEMORY;
    data->file.name = data->file_name;
    data->file.format = options.format;
    TRY(columns_choose(&data->file.columns, options.columns, &data->memory));
    data->file.source.stream = standard ? stdin : fopen(path, "rbe");
    return data->file.source.stream ? PLI_OK : file_fail("read", path);
}

pli_data *pli_data_open(const char *path, const pli_data_options *options) {
    pli_data *data = pli_data_new();
    if (!data || open_file(data, path, options) == PLI_OK) return data;
    pli_data_free(data);
    return NULL;
}

void pli_data_free(pli_data *data) {
    if (!data) return;
    FILE *stream = data->file.source.stream;
    if (stream && stream != stdin) fclose(stream);
    rows_free(&data->file);
    pli_tokens_free(&data->tokens);
    arena_free(&data->memory);
    mem_free(data);
}

static pli_status add(pli_data *data, added_record record, const char *completion) {
    if (!data || data->file_name)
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

static pli_status encode(const record_encoder *encoder, const char *text, size_t length,
                         bool post_process) {
    if (!encoder->tokenizer)
        return FAIL(PLI_ERROR_ARGUMENT, "text needs a tokenizer, but %s",
                    encoder->why_no_tokenizer);
    return pli_tokenizer_encode(encoder->tokenizer, text, length, post_process, encoder->tokens);
}

static pli_status encode_part(const record_encoder *encoder, const record_row *row,
                              record_part part, bool post_process) {
    const json_t *value = row->parts[part];
    if (!json_is_string(value))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a string, not %s", part_names[part],
                    json_text_describe(value).text);
    return encode(encoder, json_string_value(value), json_string_length(value), post_process);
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

static pli_status encode_row(const record_encoder *encoder, const record_row *row,
                             pli_record *record) {
    record_part kind;
    TRY(find_kind(row, &kind));
    if (kind == PART_MESSAGES)
        return FAIL(PLI_ERROR_UNSUPPORTED, "\"messages\" records are not implemented");
    bool completed = row->parts[PART_COMPLETION] != NULL;
    record->kind = completed             ? PLI_RECORD_COMPLETION
                   : kind == PART_PROMPT ? PLI_RECORD_PROMPT
                   : kind == PART_IDS    ? PLI_RECORD_IDS
                                         : PLI_RECORD_TEXT;
    TRY(kind == PART_IDS ? read_ids(row->parts[kind], encoder->tokens)
                         : encode_part(encoder, row, kind, true));
    record->prompt_count = encoder->tokens->count;
    return completed ? encode_part(encoder, row, PART_COMPLETION, false) : PLI_OK;
}

static pli_status next_from_file(pli_data *data, const record_encoder *encoder, bool *found) {
    record_row row = {0};
    pli_status status = rows_next(&data->file, &row, found);
    if (status == PLI_OK && *found) status = encode_row(encoder, &row, &data->record);
    row_free(&row);
    return status;
}

static pli_status next_from_memory(pli_data *data, const record_encoder *encoder, bool *found) {
    *found = data->records_read < data->added.count;
    if (!*found) return PLI_OK;
    const added_record *next = &data->added.items[data->records_read];
    TRY(next->kind == PLI_RECORD_IDS
            ? pli_tokens_append(encoder->tokens, (const int32_t *)next->items, next->count)
            : encode(encoder, next->items, next->count, true));
    data->record.kind = next->kind;
    data->record.prompt_count = encoder->tokens->count;
    if (next->kind != PLI_RECORD_COMPLETION) return PLI_OK;
    return encode(encoder, next->items + next->count, next->completion_count, false);
}

pli_status data_next(pli_data *data, const pli_tokenizer *tokenizer, const char *why_no_tokenizer,
                     const pli_record **record) {
    record_encoder encoder = {tokenizer, why_no_tokenizer, &data->tokens};
    bool found = false;
    *record = NULL;
    data->tokens.count = 0;
    pli_status status = data->file_name ? next_from_file(data, &encoder, &found)
                                        : next_from_memory(data, &encoder, &found);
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
    TRY(data_next(data, tokenizer, "none was given", record));
    data_warn_if_empty(data);
    return PLI_OK;
}

const char *data_name(const pli_data *data) {
    return data->file_name ? data->file_name : "the data";
}

void data_warn_if_empty(const pli_data *data) {
    if (data->file_name && data->records_read == 0)
        pli_report(PLI_LOG_WARNING, "%s has no records", data->file_name);
}

pli_status data_blame(const pli_data *data, pli_status status) {
    if (data->file_name)
        return FAIL(status, "%s:%" PRId64 ": %s", data->file_name, data->file.line,
                    pli_last_error());
    if (data->added.count == 1) return status;
    return FAIL(status, "record %" PRId64 ": %s", data->record.index, pli_last_error());
}
