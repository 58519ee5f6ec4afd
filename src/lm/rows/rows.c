/* Telling a file's format, and reading plain text. */
#include "lm/rows/reader.h"

#include "base/file.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

enum { HEADER_LINES = 32 };

static pli_data_format format_by_name(const char *name) {
    static const struct {
        const char *ending;
        pli_data_format format;
    } endings[] = {{".jsonl", PLI_DATA_JSON}, {".ndjson", PLI_DATA_JSON}, {".json", PLI_DATA_JSON},
                   {".csv", PLI_DATA_CSV},    {".tsv", PLI_DATA_TSV},     {".txt", PLI_DATA_TEXT},
                   {".md", PLI_DATA_TEXT}};
    const char *ending = strrchr(name, '.');
    for (int i = 0; ending && i < COUNT_OF(endings); i++)
        if (strcasecmp(ending, endings[i].ending) == 0) return endings[i].format;
    return PLI_DATA_DEFAULT;
}

/* Prose may start with a bracket, but hardly with a bracket and then one of these. */
static bool looks_like_json(text_source *source, const char *after_bracket) {
    int first = source_get(source), second = source_skip_space(source);
    if (first == '{') return second == '"' || second == '}';
    return first == '[' && second != SOURCE_END && strchr(after_bracket, second);
}

static pli_status read_line(row_reader *reader, size_t most_bytes) {
    text_truncate(&reader->text, 0);
    for (int byte;
         reader->text.length < most_bytes && (byte = source_get(&reader->source)) != '\n';)
        if (byte == SOURCE_END)
            return source_status(&reader->source);
        else
            TRY(record_append(&reader->text, byte));
    return PLI_OK;
}

static pli_status refuse_headless(row_reader *reader) {
    source_skip_space(&reader->source);
    return table_refuse_header(reader);
}

/* A ".txt" may also be JSON, or what a spreadsheet saves as text. */
static pli_status guess_format(row_reader *reader, bool json, bool named_text) {
    bool table = false, chosen = reader->chosen;
    if (json) {
        reader->format = PLI_DATA_JSON;
        return PLI_OK;
    }
    TRY(table_find_header(reader, named_text && !chosen ? "\t" : "\t,;|", HEADER_LINES, &table));
    if (!table && chosen) return refuse_headless(reader);
    reader->format = table ? PLI_DATA_CSV : PLI_DATA_TEXT;
    if (table ? !chosen : !named_text)
        pli_report(PLI_LOG_WARNING, "reading %s as %s; if it is not, name its format (--format)",
                   reader->name, table ? "a table with a header" : "plain text, a record a line");
    return PLI_OK;
}

static pli_status choose_format(row_reader *reader) {
    text_source *source = &reader->source;
    source_place start = source->next;
    bool empty = source_skip_space(source) == SOURCE_END, found;
    reader->line = source->next.line + 1;
    if (empty) {
        reader->format = PLI_DATA_TEXT;
        return PLI_OK;
    }
    pli_data_format named = format_by_name(reader->name);
    bool json = looks_like_json(source, named == PLI_DATA_TEXT ? "{" : "{\"]");
    source->next = start;
    if (!reader->format && (!named || named == PLI_DATA_TEXT))
        return guess_format(reader, json, named == PLI_DATA_TEXT);
    if (!reader->format) reader->format = named;
    if (reader->format == PLI_DATA_TEXT && reader->chosen)
        return FAIL(PLI_ERROR_ARGUMENT, "plain text has no columns to choose");
    if (reader->format != PLI_DATA_CSV && reader->format != PLI_DATA_TSV) return PLI_OK;
    TRY(table_find_header(reader, "\t,;|", HEADER_LINES, &found));
    return found ? PLI_OK : refuse_headless(reader);
}

static pli_status text_rows_next(row_reader *reader, file_row *row) {
    const text_buffer *text = &reader->text;
    while (source_peek(&reader->source) != SOURCE_END) {
        reader->line = reader->source.next.line + 1;
        TRY(read_line(reader, SIZE_MAX));
        if (strspn(text_string(text), " \t\f") == text->length) continue;
        row->value = json_stringn_nocheck(text->bytes, text->length);
        return row->value ? PLI_OK : mem_fail(text->length);
    }
    return source_status(&reader->source);
}

static pli_status read_row(row_reader *reader, file_row *row) {
    if (!reader->begun) {
        reader->source.keeping = true;
        TRY(choose_format(reader));
        reader->source.keeping = false;
        reader->begun = true;
    }
    switch (reader->format) {
    case PLI_DATA_JSON: return json_rows_next(reader, row);
    case PLI_DATA_TEXT: return text_rows_next(reader, row);
    default: return table_rows_next(reader, row);
    }
}

static void report_skipped(const row_reader *reader, int64_t *count, const char *why) {
    if (*count)
        pli_report(PLI_LOG_WARNING, "%s: skipped %" PRId64 " row%s %s", reader->name, *count,
                   *count == 1 ? "" : "s", why);
    *count = 0;
}

pli_status rows_next(row_reader *reader, file_row *row) {
    *row = (file_row){0};
    pli_status status = read_row(reader, row);
    if (status == PLI_OK && !row->value) {
        report_skipped(reader, &reader->table.repeated_headers, "repeating the header");
        report_skipped(reader, &reader->skipped, "with no text or prompt");
    }
    if (status == PLI_OK) return status;
    json_decref(row->value);
    row->value = NULL;
    if (!source_failed(&reader->source)) return status;
    reader->line = reader->source.next.line + 1;
    return source_status(&reader->source);
}

static pli_status open_reader(row_reader *reader, const char *path) {
    bool standard = strcmp(path, "-") == 0;
    text_buffer name = {0};
    text_add(&name, standard ? "standard input" : path);
    if (!(reader->name = text_take(&name))) return PLI_ERROR_MEMORY;
    reader->source.stream = standard ? stdin : fopen(path, "rbe");
    return reader->source.stream ? PLI_OK : file_fail("read", path);
}

row_reader *rows_open(const char *const *paths, size_t count, const pli_data_options *options,
                      const column_names *columns) {
    if ((unsigned)options->format > PLI_DATA_TSV)
        return pli_fail(PLI_ERROR_UNSUPPORTED, "pli_data_options: unknown format %d",
                        options->format),
               NULL;
    if (count != 1) return pli_fail(PLI_ERROR_ARGUMENT, "one file is needed"), NULL;
    row_reader *reader = mem_zeroed(1, sizeof *reader);
    if (!reader) return NULL;
    *reader =
        (row_reader){.columns = columns, .chosen = options->columns, .format = options->format};
    if (open_reader(reader, paths[0]) == PLI_OK) return reader;
    rows_free(reader);
    return NULL;
}

void rows_skip(row_reader *reader) { reader->skipped++; }

row_place rows_place(const row_reader *reader) { return (row_place){reader->name, reader->line}; }

const char *rows_name(const row_reader *reader) { return reader->name; }

void rows_free(row_reader *reader) {
    if (!reader) return;
    if (reader->source.stream && reader->source.stream != stdin) fclose(reader->source.stream);
    text_free(&reader->source.decoded);
    text_free(&reader->text);
    json_decref(reader->table.names);
    mem_free(reader->table.starts);
    mem_free(reader->name);
    mem_free(reader);
}
