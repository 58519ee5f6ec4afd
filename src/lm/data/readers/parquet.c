/* Reads Parquet, which DuckDB streams as JSON. The file's schema then guides the removal of null
 * padding from structs, and the decoding of binary columns. */
#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/data/readers/duckdb.h"
#include "lm/data/readers/reader.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct parquet_file {
    duckdb_handle database, connection, statement, chunk;
    duckdb_result result;
    uint64_t used; /* of the chunk's rows */
    int64_t rows;
    bool ended;
    json_t *names; /* each name in the file's schema, as a key */

    /* The schema as JSON: a struct is an object of its fields' types, a list is a list of its
     * item's type, a binary type is true, and any other is false. */
    json_t *schema;
} parquet_file;

bool parquet_is_file(int descriptor) {
    struct stat info;
    char ends[8];
    return fstat(descriptor, &info) == 0 && S_ISREG(info.st_mode) && info.st_size >= 12 &&
           pread(descriptor, ends, 4, 0) == 4 &&
           pread(descriptor, ends + 4, 4, info.st_size - 4) == 4 && !memcmp(ends, "PAR1PAR1", 8);
}

/* ---- Queries ---- */

static pli_status refuse(const char *why) {
    why = why ? why : "DuckDB gives no reason";
    return FAIL(PLI_ERROR_FORMAT, "cannot read the Parquet data: %.*s", (int)strcspn(why, "\n"),
                why);
}

/* DuckDB works on the calling thread, reads little ahead, and fetches, caches and writes nothing.
 */
static pli_status connect(parquet_file *file) {
    static const char *const settings[][2] = {{"threads", "1"},
                                              {"autoinstall_known_extensions", "false"},
                                              {"autoload_known_extensions", "false"},
                                              {"temp_directory", ""},
                                              {"enable_external_file_cache", "false"}};
    TRY(duckdb_load());
    duckdb_handle config = NULL;
    char *error = NULL;
    bool opened = duckdb.create_config(&config) == DUCKDB_SUCCESS;
    for (int i = 0; opened && i < COUNT_OF(settings); i++)
        opened = duckdb.set_config(config, settings[i][0], settings[i][1]) == DUCKDB_SUCCESS;
    opened = opened && duckdb.open_ext(NULL, &file->database, config, &error) == DUCKDB_SUCCESS &&
             duckdb.connect(file->database, &file->connection) == DUCKDB_SUCCESS;
    /* Not every version has each of these, and the rows are the same without them. */
    static const char *const limits[] = {"SET streaming_buffer_size = '1KB'",
                                         "SET read_ahead_depth = 0", "SET async_threads = 0"};
    for (int i = 0; opened && i < COUNT_OF(limits); i++)
        duckdb.query(file->connection, limits[i], NULL);
    pli_status status = opened ? PLI_OK : refuse(error);
    duckdb.destroy_config(&config);
    duckdb.free(error);
    return status;
}

static void end_query(parquet_file *file) {
    duckdb.destroy_data_chunk(&file->chunk);
    duckdb.destroy_result(&file->result);
    duckdb.destroy_prepare(&file->statement);
    file->ended = false;
}

/* DuckDB gets the descriptor, since it would take a name for a pattern or an address. */
static pli_status query(file_reader *reader, const char *before, const char *after) {
    parquet_file *file = reader->parquet;
    char text[256];
    snprintf(text, sizeof text, "%s('/proc/self/fd/%d') %s", before,
             reader->source.bytes.descriptor, after);
    end_query(file);
    if (duckdb.prepare(file->connection, text, &file->statement) != DUCKDB_SUCCESS)
        return refuse(duckdb.prepare_error(file->statement));
    if (duckdb.execute_prepared_streaming(file->statement, &file->result) == DUCKDB_SUCCESS)
        return PLI_OK;
    return refuse(duckdb.result_error(&file->result));
}

/* The query's next string, which is never null. At the end it has no bytes. */
static pli_status next_string(parquet_file *file, span *string) {
    *string = (span){0};
    while (!file->ended &&
           (!file->chunk || file->used == duckdb.data_chunk_get_size(file->chunk))) {
        duckdb.destroy_data_chunk(&file->chunk);
        file->chunk = duckdb.fetch_chunk(file->result);
        file->ended = !file->chunk;
        file->used = 0;
    }
    if (file->ended) {
        const char *error = duckdb.result_error(&file->result);
        return error ? refuse(error) : PLI_OK;
    }
    duckdb_string *strings = duckdb.vector_get_data(duckdb.data_chunk_get_vector(file->chunk, 0));
    duckdb_string *next = &strings[file->used++];
    *string = (span){duckdb.string_t_data(next), duckdb.string_t_length(*next)};
    return PLI_OK;
}

/* ---- Types ---- */

/* Converts the type and frees it. Returns NULL if memory ran out. */
static json_t *schema_of(duckdb_handle type) {
    int kind = duckdb.get_type_id(type);
    json_t *schema = json_boolean(kind == DUCKDB_TYPE_BLOB);
    if (kind == DUCKDB_TYPE_LIST || kind == DUCKDB_TYPE_ARRAY)
        schema = json_pack("[o]", schema_of(kind == DUCKDB_TYPE_LIST
                                                ? duckdb.list_type_child_type(type)
                                                : duckdb.array_type_child_type(type)));
    if (kind == DUCKDB_TYPE_STRUCT) {
        schema = json_object();
        for (uint64_t i = 0; schema && i < duckdb.struct_type_child_count(type); i++) {
            char *name = duckdb.struct_type_child_name(type, i);
            if (json_object_set_new_nocheck(schema, name,
                                            schema_of(duckdb.struct_type_child_type(type, i)))) {
                json_decref(schema);
                schema = NULL;
            }
            duckdb.free(name);
        }
    }
    duckdb.destroy_logical_type(&type);
    return schema;
}

static pli_status begin(file_reader *reader) {
    parquet_file *file = reader->parquet = mem_zeroed(1, sizeof *file);
    if (!file) return PLI_ERROR_MEMORY;
    TRY(connect(file));
    TRY(query(reader, "SELECT coalesce(name, '') FROM parquet_schema", ""));
    file->names = json_object();
    for (span name;;) {
        TRY(next_string(file, &name));
        if (!name.bytes) break;
        if (json_object_setn_new_nocheck(file->names, name.bytes, name.length, json_true()))
            return mem_fail(name.length);
    }
    TRY(query(reader, "SELECT pliant_row FROM read_parquet", "pliant_row LIMIT 0"));
    if (!(file->schema = schema_of(duckdb.column_logical_type(&file->result, 0))))
        return mem_fail(1);
    return query(reader, "SELECT to_json(pliant_row)::VARCHAR FROM read_parquet", "pliant_row");
}

/* ---- Values: each function returns a new reference, or NULL if memory ran out ---- */

/* Some writers store text as bytes, which DuckDB writes with escapes such as \x0A. Other bytes,
 * such as an image's, become a value that no part of a record accepts. */
static json_t *restore_bytes(const json_t *escaped) {
    text_buffer text = {0};
    for (const char *at = json_string_value(escaped); *at; at++) {
        char byte = *at;
        if (byte == '\\' && at[1] == 'x' && at[2] && at[3]) {
            byte = (char)strtol((char[]){at[2], at[3], '\0'}, NULL, 16);
            at += 3;
        }
        text_append(&text, &byte, 1);
    }
    json_t *value = text.failed ? NULL
                    : utf8_valid_length(buffer_span(&text)) == text.length
                        ? json_stringn_nocheck(text_string(&text), text.length)
                        : json_pack("{sI}", "bytes", (json_int_t)text.length);
    text_free(&text);
    return value;
}

/* Where two names differ only in letter case, DuckDB adds "_1" to the second. */
static size_t stored_length(const parquet_file *file, const char *name) {
    const char *added = json_object_get(file->names, name) ? NULL : strrchr(name, '_');
    return added ? (size_t)(added - name) : strlen(name);
}

/* A struct has each field that any row has, with null for those that this row lacked. A row's own
 * null columns are kept. */
static json_t *restore(const parquet_file *file, json_t *value, const json_t *schema) {
    if (json_is_true(schema) && json_is_string(value)) return restore_bytes(value);
    if (!schema || json_typeof(schema) != json_typeof(value) || json_is_boolean(schema))
        return json_incref(value);
    json_t *restored = json_is_array(value) ? json_array() : json_object(), *item;
    bool failed = !restored;
    for (size_t i = 0; i < json_array_size(value); i++)
        failed |= json_array_append_new(restored, restore(file, json_array_get(value, i),
                                                          json_array_get(schema, 0))) != 0;
    const char *name;
    json_object_foreach(value, name, item) {
        if (json_is_null(item) && schema != file->schema) continue;
        failed |=
            json_object_setn_new_nocheck(restored, name, stored_length(file, name),
                                         restore(file, item, json_object_get(schema, name))) != 0;
    }
    if (!failed) return restored;
    json_decref(restored);
    return NULL;
}

pli_status parquet_next_entry(file_reader *reader, file_entry *entry) {
    if (!reader->parquet) TRY(begin(reader));
    parquet_file *file = reader->parquet;
    if (!file->schema || !file->result.internal) return refuse("it could not be opened");
    span text;
    reader->line = file->rows + 1;
    TRY(next_string(file, &text));
    if (!text.bytes) return PLI_OK;
    file->rows++;
    TRY(record_check_length(text.length));
    json_error_t error;
    json_t *value = json_text_parse_record(text.bytes, text.length, &error);
    if (!value) TRY(json_had_memory(&error));
    if (!value) return refuse(error.text);
    entry->value = restore(file, value, file->schema);
    json_decref(value);
    return entry->value ? PLI_OK : mem_fail(text.length);
}

void parquet_free(parquet_file *file) {
    if (!file) return;
    if (file->database) {
        end_query(file);
        duckdb.disconnect(&file->connection);
        duckdb.close(&file->database);
    }
    json_decref(file->names);
    json_decref(file->schema);
    mem_free(file);
}
