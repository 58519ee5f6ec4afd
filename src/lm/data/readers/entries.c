/* Goes through the files in turn, detects each one's format, and reads plain text. */
#include "base/file.h"
#include "lm/data/readers/duckdb.h"
#include "lm/data/readers/reader.h"
#include "lm/data/readers/shards.h"

#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <unistd.h>

struct entry_reader {
    arena memory;
    const char *name, *encoding;
    const column_names *columns;
    bool chosen;
    pli_data_format format;
    shard_list shards;
    int opened; /* how many shards have been opened */
    file_reader file;
};

static const char standard_input[] = "standard input";

/* ---- Formats ---- */

/* Prose may start with a bracket, but hardly with a bracket and then one of these. A single quote
 * is from Python's repr, which the parser refuses. */
static bool looks_like_json(text_source *source, const char *after_bracket) {
    int first = source_get(source), second = source_skip_space(source);
    if (second == SOURCE_END) return false;
    return first == '{' ? strchr("\"'}", second) != NULL
                        : first == '[' && strchr(after_bracket, second);
}

static pli_status refuse_headless(file_reader *reader) {
    source_skip_space(&reader->source);
    return table_refuse_header(reader);
}

/* Whether the first line is words joined by commas or semicolons with no spaces, unlike prose. */
static bool starts_with_names(file_reader *reader) {
    text_source *source = &reader->source;
    source_place start = source->next;
    int separators = 0, byte;
    while ((byte = source_get(source)) > 0 && (isalnum(byte) || strchr("_\",;", byte)))
        separators += byte == ',' || byte == ';';
    source->next = start;
    return separators && byte == '\n';
}

/* A ".txt" may also be JSON, or what a spreadsheet saves as text. */
static pli_status guess_format(file_reader *reader, bool json, bool named_text) {
    if (json) {
        reader->format = PLI_DATA_JSON;
        return PLI_OK;
    }
    if (shard_has_extension(reader->name, ".yaml .yml .toml .xml .html .htm .rtf .sql"))
        return FAIL(PLI_ERROR_FORMAT, "files of this kind are not read; convert it to JSON Lines, "
                                      "or to take each line as a text, say --format text");
    const char *separators = named_text && !reader->chosen ? "\t" : "\t,;|";
    bool table;
    TRY(table_find_header(reader, starts_with_names(reader) ? "\t,;|" : separators, &table));
    reader->format = table ? PLI_DATA_CSV : PLI_DATA_TEXT;
    if (table) return PLI_OK;
    if (reader->chosen) return refuse_headless(reader);
    if (!table_is_next(reader, separators)) return PLI_OK;
    pli_status status = refuse_headless(reader);
    return FAIL(status, "this looks like a table (if each line is a text, say --format text): %s",
                pli_last_error());
}

static pli_status choose_format(file_reader *reader) {
    text_source *source = &reader->source;
    pli_data_format named = shard_format(reader->name);
    bool parquet = parquet_is_file(source->bytes.descriptor);
    if (parquet) reader->format = PLI_DATA_PARQUET;
    if (parquet) return PLI_OK;
    source_place start = source->next;
    bool empty = source_skip_space(source) == SOURCE_END, found;
    reader->line = source->next.line + 1;
    if ((reader->format ? reader->format : named) == PLI_DATA_PARQUET)
        return FAIL(PLI_ERROR_FORMAT, "the file is not Parquet, or it is cut short");
    if (empty && shard_has_compressed_extension(reader->name) && !source->bytes.gzip &&
        !source->bytes.zstd)
        return FAIL(PLI_ERROR_FORMAT,
                    "the file is empty, which no compressed file is: is it cut short?");
    if (empty) {
        reader->format = PLI_DATA_TEXT;
        return PLI_OK;
    }
    if (named != PLI_DATA_TEXT) source_skip_fence(source);
    bool json = looks_like_json(source, named == PLI_DATA_TEXT ? "{" : "{\"]");
    source->next = start;
    if (!reader->format && (!named || named == PLI_DATA_TEXT))
        return guess_format(reader, json, named == PLI_DATA_TEXT);
    if (!reader->format) reader->format = named;
    if (reader->format == PLI_DATA_TEXT && reader->chosen)
        return FAIL(PLI_ERROR_ARGUMENT, "plain text has no columns to choose");
    if (reader->format == PLI_DATA_TEXT || reader->format == PLI_DATA_JSON) return PLI_OK;
    TRY(table_find_header(reader, "\t,;|", &found));
    return found ? PLI_OK : refuse_headless(reader);
}

static pli_status text_next_entry(file_reader *reader, file_entry *entry) {
    text_source *source = &reader->source;
    text_buffer *text = &reader->text;
    while (source_peek(source) != SOURCE_END) {
        reader->line = source->next.line + 1;
        text_truncate(text, 0);
        int byte;
        while ((byte = source_get(source)) != '\n' && byte != SOURCE_END)
            TRY(record_append(text, byte));
        if (byte == SOURCE_END) TRY(source_status(source));
        if (strspn(text_string(text), " \t\f") == text->length) continue;
        entry->value = json_stringn_nocheck(text->bytes, text->length);
        return entry->value ? PLI_OK : mem_fail(text->length);
    }
    return source_status(source);
}

/* ---- One file ---- */

static pli_status read_entry(file_reader *reader, file_entry *entry) {
    if (!reader->begun) {
        reader->source.retaining = true;
        pli_status status = choose_format(reader);
        TRY(reader->table.out_of_memory ? mem_fail(reader->text.length) : status);
        reader->source.retaining = false;
        reader->begun = true;
    }
    switch (reader->format) {
    case PLI_DATA_JSON: return json_next_entry(reader, entry);
    case PLI_DATA_TEXT: return text_next_entry(reader, entry);
    case PLI_DATA_PARQUET: return parquet_next_entry(reader, entry);
    default: return table_next_entry(reader, entry);
    }
}

static void report_skipped(const file_reader *reader, skipped_rows *skipped, const char *why) {
    bool one = skipped->count == 1;
    if (skipped->count)
        pli_report(PLI_LOG_WARNING, "%s: skipped %" PRId64 " row%s %s, %s line %" PRId64,
                   reader->name, skipped->count, one ? "" : "s", why, one ? "on" : "the first on",
                   skipped->first_line);
    skipped->count = 0;
}

static pli_status file_next(file_reader *reader, file_entry *entry) {
    pli_status status = read_entry(reader, entry);
    if (status == PLI_OK && !entry->value) {
        report_skipped(reader, &reader->repeated_headers, "repeating the header");
        report_skipped(reader, &reader->empty, "with no text or prompt");
    }
    if (status == PLI_OK) return status;
    json_decref(entry->value);
    entry->value = NULL;
    if (!source_failed(&reader->source)) return status;
    reader->line = reader->source.next.line + 1;
    return source_status(&reader->source);
}

static void file_close(file_reader *reader) {
    parquet_free(reader->parquet);
    if (reader->name && reader->name != standard_input && reader->source.bytes.descriptor >= 0)
        close(reader->source.bytes.descriptor);
    source_free(&reader->source);
    text_free(&reader->text);
    json_decref(reader->table.names);
    mem_free(reader->table.starts);
}

/* ---- All the files ---- */

static pli_status open_next(entry_reader *reader) {
    const char *path = reader->shards.items[reader->opened++];
    bool standard = strcmp(path, "-") == 0;
    file_close(&reader->file);
    int descriptor = standard ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    reader->file =
        (file_reader){.name = standard ? standard_input : path,
                      .source = {.bytes.descriptor = descriptor, .encoding = reader->encoding},
                      .columns = reader->columns,
                      .chosen = reader->chosen,
                      .given = reader->format,
                      .format = reader->format,
                      .line = 1};
    return descriptor >= 0 ? PLI_OK : file_fail("read", path);
}

static pli_status begin(entry_reader *reader, const char *const *paths, size_t count,
                        const pli_data_options *options) {
    if ((unsigned)options->format > PLI_DATA_UNQUOTED)
        return FAIL(PLI_ERROR_UNSUPPORTED, "pli_data_options: unknown format %d", options->format);
    if (options->encoding) {
        TRY(source_check_encoding(options->encoding));
        reader->encoding = arena_string(&reader->memory, options->encoding);
        if (!reader->encoding) return PLI_ERROR_MEMORY;
    }
    TRY(shards_list(&reader->shards, paths, count, options, &reader->memory));
    TRY(open_next(reader));
    /* A missing DuckDB is reported now, before the caller spends time loading a model. */
    if (parquet_is_file(reader->file.source.bytes.descriptor) && duckdb_load() != PLI_OK)
        return FAIL(pli_last_status(), "%s: %s", reader->file.name, pli_last_error());
    text_buffer name = {0};
    text_add(&name, strcmp(paths[0], "-") == 0 ? standard_input : paths[0]);
    if (count > 1) text_printf(&name, " (with %zu more)", count - 1);
    reader->name = name.failed ? NULL : arena_string(&reader->memory, text_string(&name));
    text_free(&name);
    return reader->name ? PLI_OK : mem_fail(1);
}

entry_reader *entries_open(const char *const *paths, size_t count, const pli_data_options *options,
                           const column_names *columns) {
    entry_reader *reader = mem_zeroed(1, sizeof *reader);
    if (!reader) return NULL;
    reader->columns = columns;
    reader->chosen = options->columns != NULL;
    reader->format = options->format;
    if (begin(reader, paths, count, options) == PLI_OK) return reader;
    entries_free(reader);
    return NULL;
}

pli_status entries_next(entry_reader *reader, file_entry *entry) {
    *entry = (file_entry){0};
    for (;;) {
        TRY(file_next(&reader->file, entry));
        if (entry->value || reader->opened == reader->shards.count) return PLI_OK;
        TRY(open_next(reader));
    }
}

void entries_skip(entry_reader *reader) { skip_row(&reader->file, &reader->file.empty); }

entry_place entries_place(const entry_reader *reader) {
    return (entry_place){reader->file.name, reader->file.line};
}

/* Each shard counts alike, whatever its size. */
double entries_share_read(const entry_reader *reader) {
    const text_source *source = &reader->file.source;
    struct stat file;
    off_t offset = lseek(source->bytes.descriptor, 0, SEEK_CUR);
    if (offset < 0 || fstat(source->bytes.descriptor, &file) != 0 || !S_ISREG(file.st_mode))
        return -1;
    if (reader->file.parquet && reader->shards.count == 1) return -1;
    double used = (double)offset - (double)(source->bytes.end - source->bytes.start);
    if (!source->bytes.gzip && !source->bytes.zstd)
        used -= (double)(source->decoded.length - source->next.offset);
    double within = file.st_size ? fmin(fmax(used / (double)file.st_size, 0), 1) : 1;
    return (reader->opened - 1 + within) / reader->shards.count;
}

bool entries_would_wait(const entry_reader *reader) {
    const text_source *source = &reader->file.source;
    const char *left = text_string(&source->decoded) + source->next.offset;
    if (source->bytes.start < source->bytes.end || left[strspn(left, " \t\n,")]) return false;
    return poll(&(struct pollfd){.fd = source->bytes.descriptor, .events = POLLIN}, 1, 0) == 0;
}

const char *entries_name(const entry_reader *reader) { return reader->name; }

void entries_free(entry_reader *reader) {
    if (!reader) return;
    file_close(&reader->file);
    arena_free(&reader->memory);
    mem_free(reader);
}
