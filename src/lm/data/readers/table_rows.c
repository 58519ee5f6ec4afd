/* CSV and TSV: splitting rows into fields. */
#include "lm/data/readers/reader.h"

#include <inttypes.h>

enum { HEADER_BYTES = 1 << 20, MOST_FIELDS = 1 << 20 };

#define UNQUOTED_HINT "if quotes are ordinary text in this file, say so (--format unquoted)"

/* ---- One row ---- */

static bool ends_field(const file_reader *reader, int byte) {
    return byte == SOURCE_END || byte == '\n' || byte == reader->table.separator;
}

static pli_status append_to_field(file_reader *reader, int byte) {
    if (reader->source.retaining && reader->text.length >= HEADER_BYTES)
        return FAIL(PLI_ERROR_FORMAT, "the header is too long");
    return record_append(&reader->text, byte);
}

/* Reads a quoted field, from just after its opening quote. */
static pli_status read_quoted(file_reader *reader) {
    text_source *source = &reader->source;
    table_state *table = &reader->table;
    for (;;) {
        TRY(source_copy_plain(source, (char[]){'"', '\n', (char)table->separator, '\0'},
                              &reader->text));
        int byte = source_get(source);
        if (byte == SOURCE_END)
            return FAIL(PLI_ERROR_FORMAT, "a quoted field is never closed; " UNQUOTED_HINT);
        if (byte == '"' && source_peek(source) != '"') break;
        /* Quoting doubles a quote. On a later line, two quotes may be another row's text. */
        if (byte == '"' && !table->quoted_breaks) table->quoting_in_doubt = false;
        if (byte == '\n' && !table->quoted_breaks++)
            table->first_line_fields = table->last_line_fields;
        if (byte == '\n') table->last_line_fields = 1;
        table->last_line_fields += byte == table->separator;
        TRY(append_to_field(reader, byte == '"' ? source_get(source) : byte));
    }
    while (source_peek(source) == ' ') source_get(source);
    if (ends_field(reader, source_peek(source))) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "text follows a field's closing quote; put the whole field in "
                                  "quotes and double each quote inside it or, " UNQUOTED_HINT);
}

static pli_status read_field(file_reader *reader) {
    text_source *source = &reader->source;
    size_t start = reader->text.length;
    if (reader->table.padded && start > 0 && source_peek(source) == ' ') source_get(source);
    while (source_peek(source) == ' ') TRY(append_to_field(reader, source_get(source)));
    if (source_peek(source) == '"' && reader->format != PLI_DATA_UNQUOTED) {
        source_get(source);
        text_truncate(&reader->text, start);
        TRY(read_quoted(reader));
    }
    while (!ends_field(reader, source_peek(source))) {
        TRY(append_to_field(reader, source_get(source)));
        TRY(source_copy_plain(source, (char[]){'\n', (char)reader->table.separator, '\0'},
                              &reader->text));
    }
    return append_to_field(reader, '\0');
}

pli_status table_read_fields(file_reader *reader) {
    table_state *table = &reader->table;
    reader->line = reader->source.next.line + 1;
    text_truncate(&reader->text, 0);
    table->count = table->first_line_fields = table->last_line_fields = 0;
    table->quoted_breaks = 0;
    for (;;) {
        if (table->count == MOST_FIELDS)
            return FAIL(PLI_ERROR_FORMAT, "the row has more than %d fields", MOST_FIELDS);
        if (!mem_reserve(&table->starts, &table->capacity, table->count + 1, sizeof(size_t)))
            return PLI_ERROR_MEMORY;
        table->starts[table->count++] = reader->text.length;
        table->last_line_fields++;
        TRY(read_field(reader));
        int end = source_get(&reader->source);
        if (end == '\n') return PLI_OK;
        if (end == SOURCE_END) return source_status(&reader->source);
    }
}

size_t table_filled_width(const file_reader *reader) {
    size_t width = reader->table.count;
    while (width > 0 && table_is_blank(table_field(reader, width - 1))) width--;
    return width;
}

/* ---- The rows below the header ---- */

static const char *column_name(const file_reader *reader, size_t index) {
    return json_string_value(json_array_get(reader->table.names, index));
}

static pli_status fill_entry(const file_reader *reader, file_entry *entry) {
    *entry = (file_entry){json_object(), .text_cells = true};
    for (size_t i = 0; i < json_array_size(reader->table.names); i++)
        if (json_object_set_new_nocheck(entry->value, column_name(reader, i),
                                        json_string_nocheck(table_field(reader, i))) != 0)
            return mem_fail(reader->text.length);
    return PLI_OK;
}

/* Concatenated files repeat their header. In one column only an exact match counts, as the word may
 * be data. */
static bool repeats_header(const file_reader *reader) {
    size_t width = json_array_size(reader->table.names);
    int (*compare)(const char *, const char *) =
        width > 1 || !reader->table.rows ? strcasecmp : strcmp;
    for (size_t i = 0; i < width; i++) {
        const char *name = column_name(reader, i), *cell = table_field(reader, i);
        if (compare(name + strspn(name, " "), cell + strspn(cell, " ")) != 0) return false;
    }
    return true;
}

/* A row of several lines may be several rows, which two stray quotes have joined. */
static pli_status check_quoting(file_reader *reader) {
    table_state *table = &reader->table;
    size_t width = json_array_size(table->names);
    if (!table->quoting_in_doubt || table->first_line_fields < width ||
        table->last_line_fields < width)
        return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "the quotes are ambiguous: these %" PRId64 " lines are one row if the quotes "
                "enclose a field (--format csv), and several if they are text (--format unquoted)",
                table->quoted_breaks + 1);
}

static pli_status check_width(const file_reader *reader, size_t filled) {
    const table_state *table = &reader->table;
    size_t width = json_array_size(table->names);
    if (filled > table->header_fields || table->count < width)
        return FAIL(PLI_ERROR_FORMAT,
                    "the row has %zu field%s and the header %zu; a field with a separator or a "
                    "line break needs quotes",
                    table->count, table->count == 1 ? "" : "s", width);
    if (filled <= width || table->rows) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "the header is ambiguous: line %" PRId64 " names %zu column%s and the row below it "
                "fills %zu; remove that line if it is a title, or name each column",
                table->header_line, width, width == 1 ? "" : "s", filled);
}

/* Whether the row is the rule below a Markdown table's header, such as |---|:-:|. */
static bool is_markdown_rule(const file_reader *reader) {
    if (reader->table.separator != '|' || reader->table.rows) return false;
    for (size_t i = 0; i < reader->table.count; i++)
        if (table_field(reader, i)[strspn(table_field(reader, i), " -:")]) return false;
    return memmem(reader->text.bytes, reader->text.length, "--", 2);
}

/* Refuses text around a table that would otherwise be read as a row. */
static pli_status check_is_data(const file_reader *reader) {
    const table_state *table = &reader->table;
    if (table->fence_line)
        return FAIL(PLI_ERROR_FORMAT,
                    "text follows the Markdown fence that ends the table on line %" PRId64
                    "; remove the fences, and any text that is not a row",
                    table->fence_line);
    if (is_markdown_rule(reader))
        return FAIL(PLI_ERROR_FORMAT,
                    "this is a Markdown table, which is not read; save it as CSV");
    if (table->separator || !table->has_title || !table->rows || !repeats_header(reader))
        return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "the header is repeated here, and the line above may be a title or "
                "a row; remove the titles");
}

pli_status table_next_entry(file_reader *reader, file_entry *entry) {
    while (source_peek(&reader->source) != SOURCE_END) {
        int64_t line = reader->source.next.line + 1;
        if (reader->table.fenced && source_skip_fence(&reader->source)) {
            if (!reader->table.fence_line) reader->table.fence_line = line;
            continue;
        }
        TRY(table_read_fields(reader));
        TRY(check_quoting(reader));
        size_t filled = table_filled_width(reader);
        if (filled == 0) continue;
        TRY(check_is_data(reader));
        TRY(check_width(reader, filled));
        if (!repeats_header(reader)) return reader->table.rows++, fill_entry(reader, entry);
        skip_row(reader, &reader->repeated_headers);
    }
    return source_status(&reader->source);
}
