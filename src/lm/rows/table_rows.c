/* CSV and TSV: finding the header and the separator, and splitting rows into fields. */
#include "base/memory.h"
#include "lm/rows/reader.h"

#include <string.h>

enum { HEADER_BYTES = 1 << 20, MOST_FIELDS = 1 << 20 };

/* ---- One row ---- */

static const char *field(const row_reader *reader, size_t index) {
    return reader->text.bytes + reader->table.starts[index];
}

static bool is_blank(const char *text) { return !text[strspn(text, " \t\n")]; }

static bool ends_field(const row_reader *reader, int byte) {
    return byte == SOURCE_END || byte == '\n' || byte == reader->table.separator;
}

static pli_status keep(row_reader *reader, int byte) {
    if (reader->source.keeping && reader->text.length >= HEADER_BYTES)
        return FAIL(PLI_ERROR_FORMAT, "the header is too long");
    return record_append(&reader->text, byte);
}

/* After the opening quote. */
static pli_status read_quoted(row_reader *reader) {
    text_source *source = &reader->source;
    for (;;) {
        int byte = source_get(source);
        if (byte == SOURCE_END) return FAIL(PLI_ERROR_FORMAT, "a quoted field is never closed");
        if (byte == '"' && source_peek(source) != '"') break;
        TRY(keep(reader, byte == '"' ? source_get(source) : byte));
    }
    while (source_peek(source) == ' ') source_get(source);
    if (ends_field(reader, source_peek(source))) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "text follows a field's closing quote; put the whole field in "
                                  "quotes, and double each quote inside it");
}

static pli_status read_field(row_reader *reader) {
    text_source *source = &reader->source;
    size_t start = reader->text.length;
    if (reader->table.padded && start > 0 && source_peek(source) == ' ') source_get(source);
    while (source_peek(source) == ' ') TRY(keep(reader, source_get(source)));
    if (source_peek(source) == '"') {
        source_get(source);
        text_truncate(&reader->text, start);
        TRY(read_quoted(reader));
    }
    while (!ends_field(reader, source_peek(source))) TRY(keep(reader, source_get(source)));
    return keep(reader, '\0');
}

static pli_status read_fields(row_reader *reader) {
    table_state *table = &reader->table;
    reader->line = reader->source.next.line + 1;
    text_truncate(&reader->text, 0);
    table->count = 0;
    for (;;) {
        if (table->count == MOST_FIELDS)
            return FAIL(PLI_ERROR_FORMAT, "the row has more than %d fields", MOST_FIELDS);
        if (!mem_reserve(&table->starts, &table->capacity, table->count + 1, sizeof(size_t)))
            return PLI_ERROR_MEMORY;
        table->starts[table->count++] = reader->text.length;
        TRY(read_field(reader));
        int end = source_get(&reader->source);
        if (end == '\n') return PLI_OK;
        if (end == SOURCE_END) return source_status(&reader->source);
    }
}

/* How many fields the row has, without the blank ones at its end. */
static size_t filled_width(const row_reader *reader) {
    size_t width = reader->table.count;
    while (width > 0 && is_blank(field(reader, width - 1))) width--;
    return width;
}

/* ---- The header ---- */

/* Asks whether the fields, as names of columns, make a record. */
static pli_status check_names(const row_reader *reader, bool *is_header) {
    size_t count = reader->table.count;
    const char **names = mem_zeroed(count, sizeof *names);
    *is_header = false;
    if (!names) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++) names[i] = field(reader, i);
    pli_status status = columns_check(reader->columns, names, count, is_header);
    mem_free(names);
    return status;
}

pli_status table_refuse_header(row_reader *reader) {
    source_place start = reader->source.next;
    size_t widest = 0;
    int best = ',';
    for (const char *separator = ",\t;|"; *separator; separator++) {
        reader->table.separator = *separator;
        if (read_fields(reader) == PLI_OK && reader->table.count > widest)
            widest = reader->table.count, best = *separator;
        reader->source.next = start;
    }
    reader->table.separator = best;
    TRY(read_fields(reader));
    TRY(check_names(reader, &(bool){0}));
    return FAIL(PLI_ERROR_FORMAT, "the header is too far from the start of the file");
}

typedef struct {
    source_place place;
    int separator;
    size_t fields; /* 0 if the line is no header */
} header_guess;

/* Tries the line at each separator, and stays before it. */
static pli_status try_header(row_reader *reader, const char *separators, header_guess *best) {
    *best = (header_guess){.place = reader->source.next};
    for (const char *separator = separators; *separator; separator++) {
        reader->table.separator = (uint8_t)*separator;
        pli_status status = read_fields(reader);
        reader->source.next = best->place;
        bool is_header = false;
        if (status == PLI_OK && reader->table.count > best->fields)
            status = check_names(reader, &is_header);
        if (status == PLI_ERROR_MEMORY) return status;
        if (is_header)
            *best = (header_guess){best->place, (uint8_t)*separator, reader->table.count};
    }
    return PLI_OK;
}

/* Returns whether the line had any text. A line too long to be a title is left unfinished. */
static bool skip_line(text_source *source) {
    bool has_text = false;
    int byte;
    for (int i = 0; i < HEADER_BYTES && (byte = source_get(source)) != '\n' && byte >= 0; i++)
        has_text |= !strchr(" \t,;|\"", byte);
    return has_text;
}

static pli_status take_header(row_reader *reader, header_guess header) {
    table_state *table = &reader->table;
    reader->source.next = header.place;
    table->separator = header.separator;
    TRY(read_fields(reader));
    /* With one column, a comma is text. */
    if (table->count == 1) table->separator = 0;
    table->width = filled_width(reader);
    table->header_fields = table->count;
    table->padded = table->width > 1;
    for (size_t i = 1; i < table->width; i++) table->padded &= *field(reader, i) == ' ';
    TRY(check_names(reader, &(bool){0}));
    table->names = json_array();
    for (size_t i = 0; i < table->width; i++)
        if (json_array_append_new(table->names, json_string_nocheck(field(reader, i))) != 0)
            return mem_fail(reader->text.length);
    return PLI_OK;
}

/* A title may be just the word "Text" or "Prompt", so a wider header right below it wins. */
pli_status table_find_header(row_reader *reader, const char *separators, int lines, bool *found) {
    text_source *source = &reader->source;
    source_place start = source->next;
    header_guess header = {0};
    int titles = 0, seen = 0;
    for (int line = 0; line < lines && source_peek(source) != SOURCE_END; line++) {
        header_guess guess;
        TRY(try_header(reader, separators, &guess));
        /* Where the format is in doubt, one word in the midst of prose is no header. */
        bool credible =
            reader->format || reader->chosen || guess.fields > 1 || (seen == 0 && separators[1]);
        bool better = credible && guess.fields > header.fields;
        if (better) header = guess, titles = seen;
        bool has_text = skip_line(source);
        seen += has_text;
        if (header.fields > 1 || (header.fields && has_text && !better)) break;
    }
    source->next = start;
    *found = header.fields > 0;
    if (!*found) return PLI_OK;
    if (titles)
        pli_report(PLI_LOG_WARNING, "%s: skipped %d line%s above the header", reader->name, titles,
                   titles == 1 ? "" : "s");
    return take_header(reader, header);
}

/* ---- Rows ---- */

static const char *column_name(const row_reader *reader, size_t index) {
    return json_string_value(json_array_get(reader->table.names, index));
}

static pli_status fill_row(const row_reader *reader, file_row *row) {
    *row = (file_row){json_object(), .text_cells = true};
    for (size_t i = 0; i < reader->table.width; i++)
        if (json_object_set_new_nocheck(row->value, column_name(reader, i),
                                        json_string_nocheck(field(reader, i))) != 0)
            return mem_fail(reader->text.length);
    return PLI_OK;
}

static bool repeats_header(const row_reader *reader) {
    for (size_t i = 0; i < reader->table.width; i++) {
        const char *name = column_name(reader, i), *cell = field(reader, i);
        if (strcmp(name + strspn(name, " "), cell + strspn(cell, " ")) != 0) return false;
    }
    return true;
}

pli_status table_rows_next(row_reader *reader, file_row *row) {
    table_state *table = &reader->table;
    while (source_peek(&reader->source) != SOURCE_END) {
        TRY(read_fields(reader));
        size_t width = filled_width(reader);
        if (width == 0) continue;
        if (width > table->header_fields || table->count < table->width)
            return FAIL(PLI_ERROR_FORMAT,
                        "the row has %zu field%s and the header %zu; a field with a separator or "
                        "a line break needs quotes",
                        table->count, table->count == 1 ? "" : "s", table->width);
        if (!repeats_header(reader)) return fill_row(reader, row);
        table->repeated_headers++;
    }
    return source_status(&reader->source);
}
