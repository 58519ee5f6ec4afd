/* Finding a table's header and separator, below any titles. A title, or a row of data, may happen
 * to hold a column's name too. */
#include "lm/common/words.h"
#include "lm/data/readers/reader.h"
#include "lm/data/readers/text_columns.h"

#include <ctype.h>
#include <inttypes.h>

enum { HEADER_LINES = 32, LONGEST_TITLE = 1 << 20, LONGEST_NAME = 32, ROWS_COMPARED = 4 };

/* A line, as one separator splits it. */
typedef struct {
    source_place place;
    int separator;
    size_t fields, filled; /* Both are 0 if it cannot be split. */
    bool ends_blank, has_number, has_capital;
} split_line;

typedef struct {
    file_reader *reader;
    split_line header;
    int titles;                       /* lines with text above the header */
    int seen;                         /* lines with text so far */
    source_place block[HEADER_LINES]; /* the lines since the last blank one */
    int block_lines;
    bool in_fence, header_in_fence;
} header_search;

/* ---- Lines ---- */

/* Leaves the fields in the reader, and the source after them. */
static split_line split_at(file_reader *reader, source_place place, int separator) {
    split_line line = {.place = place, .separator = separator};
    reader->source.next = place;
    reader->table.separator = separator;
    pli_status status = table_read_fields(reader);
    reader->table.out_of_memory |= status == PLI_ERROR_MEMORY;
    if (status != PLI_OK) return line;
    line.fields = reader->table.count;
    line.ends_blank = table_filled_width(reader) < line.fields;
    for (size_t i = 0; i < line.fields; i++) {
        const char *cell = table_field(reader, i);
        line.filled += !table_is_blank(cell);
        line.has_capital |= isupper((uint8_t)*cell) != 0;
        line.has_number |= !table_is_blank(cell) && !cell[strspn(cell, " 0123456789.-")];
    }
    return line;
}

/* The next row that is not blank. At the end, it has no fields. */
static split_line split_next(file_reader *reader, int separator) {
    for (int i = 0; i < HEADER_LINES && source_peek(&reader->source) != SOURCE_END; i++) {
        split_line line = split_at(reader, reader->source.next, separator);
        if (line.filled || !line.fields) return line;
    }
    return (split_line){0};
}

static split_line split_below(file_reader *reader, split_line line) {
    split_at(reader, line.place, line.separator);
    return split_next(reader, line.separator);
}

/* Returns whether the line had any text. A line too long to be a title is left unfinished. */
static bool skip_line(text_source *source) {
    bool has_text = false;
    int byte;
    for (int i = 0; i < LONGEST_TITLE && (byte = source_get(source)) != '\n' && byte >= 0; i++)
        has_text |= !strchr(" \t,;|\"", byte);
    return has_text;
}

/* Asks whether the reader's fields, as names of columns, make a record. */
static pli_status check_names(const file_reader *reader, bool *is_header) {
    size_t count = reader->table.count;
    const char **names = mem_zeroed(count, sizeof *names);
    *is_header = false;
    if (!names) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++) names[i] = table_field(reader, i);
    const text_columns *of_encoder = reader->columns->of_encoder;
    text_columns found;
    pli_status status = of_encoder
                            ? text_columns_find(of_encoder, names, count, "the header", &found)
                            : columns_check(reader->columns, names, count, is_header);
    if (of_encoder) *is_header = text_columns_make_record(&found);
    if (!*is_header && reader->columns->takes_matches && text_columns_are_matches(names, count))
        *is_header = true, status = PLI_OK;
    mem_free(names);
    return status;
}

/* ---- Tables with unknown column names ---- */

static bool is_name(const char *cell) {
    size_t length = 0;
    while (isalnum((uint8_t)cell[length]) || (cell[length] && strchr("_-: ", cell[length])))
        length++;
    return !cell[length] && length <= LONGEST_NAME && (isalpha((uint8_t)*cell) || *cell == '_');
}

static bool is_table_at(file_reader *reader, source_place start, int separator) {
    reader->source.next = start;
    split_line names = split_next(reader, separator);
    if (names.filled < 2) return false;
    for (size_t i = 0; i < names.fields; i++)
        if (*table_field(reader, i) && !is_name(table_field(reader, i))) return false;
    for (int rows = 0; rows < ROWS_COMPARED; rows++) {
        size_t fields = split_next(reader, separator).fields;
        if (fields != names.fields) return !fields && rows > 0;
    }
    return true;
}

bool table_is_next(file_reader *reader, const char *separators) {
    source_place start = reader->source.next;
    int separator = reader->table.separator;
    while (*separators && !is_table_at(reader, start, *separators)) separators++;
    reader->source.next = start;
    reader->table.separator = separator;
    return *separators;
}

pli_status table_refuse_header(file_reader *reader) {
    split_line widest = {.place = reader->source.next, .separator = ','};
    for (const char *separator = ",\t;|"; *separator; separator++) {
        split_line line = split_at(reader, widest.place, *separator);
        if (line.fields > widest.fields) widest = line;
    }
    reader->source.next = widest.place;
    reader->table.separator = widest.separator;
    TRY(table_read_fields(reader));
    pli_status status = check_names(reader, &(bool){0});
    if (status == PLI_OK)
        return FAIL(PLI_ERROR_FORMAT, "the rows do not fit the header; name the format (--format)");
    if (status == PLI_ERROR_MEMORY || !reader->table.header_line) return status;
    return FAIL(status, "%s; or if line %" PRId64 " is the header, put a blank line above it",
                pli_last_error(), reader->table.header_line);
}

/* ---- The search ---- */

/* The widest split of the line whose names make a record, or one with no fields. */
static pli_status try_header(file_reader *reader, source_place place, const char *separators,
                             split_line *best) {
    *best = (split_line){0};
    for (; *separators; separators++) {
        split_line line = split_at(reader, place, *separators);
        bool is_header = false;
        if (line.fields > best->fields && check_names(reader, &is_header) == PLI_ERROR_MEMORY)
            return PLI_ERROR_MEMORY;
        if (is_header) *best = line;
    }
    return PLI_OK;
}

/* Whether the lines just above this one are rows and not titles. A title fills fewer cells than the
 * header. That test fails for one column, so there a title is the file's first line, or a note of
 * several words such as "Exported: May". */
static bool is_below_rows(const header_search *search, split_line line) {
    if (line.fields == 1 && search->block_lines == 1 && search->seen == 1) return false;
    for (int i = 0; i < search->block_lines; i++) {
        if (split_at(search->reader, search->block[i], line.separator).filled < line.filled)
            continue;
        const char *first = table_field(search->reader, 0);
        if (line.fields > 1 || (*first != '#' && !strpbrk(first, ": "))) return true;
    }
    return false;
}

/* While the format is unknown, a column's name in the middle of prose is not a header. */
static bool is_credible(const header_search *search, split_line line, bool one_column_counts) {
    file_reader *reader = search->reader;
    if (reader->format || reader->chosen) return true;
    if (line.fields == 1) return one_column_counts && !search->seen;
    return !search->seen || split_below(reader, line).fields == line.fields;
}

static pli_status refuse_two_headers(file_reader *reader, int64_t upper, int64_t lower) {
    reader->line = upper;
    return FAIL(PLI_ERROR_FORMAT,
                "the header is ambiguous: it may be this line or line %" PRId64
                "; remove this line if it is a title",
                lower);
}

/* Takes the line as the header if there is none yet, or if the earlier one now looks like a title.
 */
static pli_status consider_header(header_search *search, split_line line) {
    split_line known = search->header;
    if (line.filled <= known.filled) return PLI_OK;
    if (is_below_rows(search, line)) {
        if (!known.filled) search->reader->table.header_line = line.place.line + 1;
        return PLI_OK;
    }
    if (known.filled) {
        size_t below = split_below(search->reader, line).fields;
        bool adjoins = search->seen == search->titles + 1;
        if (line.has_number || (below ? below < line.filled : !adjoins)) return PLI_OK;
        /* In a table of one column, these could be texts with commas. */
        if (!adjoins && known.fields == 1 && search->block_lines)
            return refuse_two_headers(search->reader, known.place.line + 1, line.place.line + 1);
    }
    search->header = line;
    search->titles = search->seen;
    search->header_in_fence = search->in_fence;
    return PLI_OK;
}

/* The writer of a pipe may be waiting for a result, so the search reads no further than it must. */
static bool is_settled(const header_search *search) {
    split_line header = search->header;
    if (!header.filled || header.ends_blank) return false;
    return header.filled > 1 || (!header.has_capital && search->seen > search->titles);
}

/* Whether the reader's fields have a name of the header in another column and another letter case,
 * as "id,text" has of "Text,2024". */
static bool renames_a_column(const file_reader *reader) {
    size_t count = json_array_size(reader->table.names);
    for (size_t i = 0; i < count && i < HEADER_LINES; i++)
        for (size_t j = 0; j < reader->table.count; j++) {
            const char *name = json_string_value(json_array_get(reader->table.names, i));
            const char *cell = table_field(reader, j);
            if (i != j && strcasecmp(name, cell) == 0 && strcmp(name, cell) != 0) return true;
        }
    return false;
}

/* Whether the reader's fields are too like names for a row of data: two of them are common names of
 * columns, or the only one is. A repeat of the header does not count. */
static bool has_common_names(const file_reader *reader) {
    size_t common = 0, repeated = 0, count = reader->table.count;
    for (size_t i = 0; i < count; i++) {
        const char *cell = table_field(reader, i);
        const char *name = json_string_value(json_array_get(reader->table.names, i));
        common += column_is_known(cell) || span_among(span_of(cell), "id index label source");
        repeated += name && column_is(name, cell);
    }
    return common >= (count > 1 ? 2 : 1) && repeated < json_array_size(reader->table.names);
}

/* Refuses a header if the line below suggests that it is a title. The source does not move. */
static pli_status check_not_title(file_reader *reader, split_line header) {
    source_place rows = reader->source.next;
    bool is_title = header.fields == 1 && header.has_capital && table_is_next(reader, "\t,;|");
    split_line below = split_next(reader, header.separator);
    if (!is_title && below.fields && (header.fields > 1 || below.fields == 1) &&
        !below.has_number && (renames_a_column(reader) || has_common_names(reader)) &&
        check_names(reader, &is_title) == PLI_ERROR_MEMORY)
        return PLI_ERROR_MEMORY;
    reader->source.next = rows;
    return is_title ? refuse_two_headers(reader, header.place.line + 1, below.place.line + 1)
                    : PLI_OK;
}

static pli_status take_header(file_reader *reader, split_line header) {
    table_state *table = &reader->table;
    if (!split_at(reader, header.place, header.separator).fields) return PLI_ERROR_MEMORY;
    TRY(check_names(reader, &(bool){0}));
    size_t width = table_filled_width(reader);
    bool padded = width > 1;
    table->names = json_array();
    for (size_t i = 0; i < width; i++) {
        padded &= i == 0 || *table_field(reader, i) == ' ';
        if (json_array_append_new(table->names, json_string_nocheck(table_field(reader, i))) != 0)
            return mem_fail(reader->text.length);
    }
    TRY(check_not_title(reader, header));
    /* With one column, a comma is text. */
    table->separator = header.fields > 1 ? header.separator : 0;
    table->padded = padded;
    table->header_fields = header.fields;
    table->header_line = header.place.line + 1;
    table->quoting_in_doubt =
        reader->given != PLI_DATA_CSV && (table->separator ? strchr("\t|", table->separator) != NULL
                                                           : reader->format != PLI_DATA_CSV);
    return PLI_OK;
}

pli_status table_find_header(file_reader *reader, const char *separators, bool *found) {
    text_source *source = &reader->source;
    source_place start = source->next;
    header_search search = {.reader = reader};
    for (int i = 0; i < HEADER_LINES && source_peek(source) != SOURCE_END; i++) {
        if (source_skip_fence(source)) {
            search.in_fence = !search.in_fence;
            search.block_lines = 0;
            continue;
        }
        source_place place = source->next;
        split_line line;
        TRY(try_header(reader, place, separators, &line));
        if (line.filled && is_credible(&search, line, separators[1]))
            TRY(consider_header(&search, line));
        if (is_settled(&search)) break;
        source->next = place;
        bool has_text = skip_line(source);
        search.seen += has_text;
        search.block[search.block_lines] = place;
        search.block_lines = has_text ? search.block_lines + 1 : 0;
    }
    source->next = start;
    *found = search.header.filled > 0;
    if (!*found) return PLI_OK;
    TRY(take_header(reader, search.header));
    reader->table.has_title = search.titles > 0;
    reader->table.fenced = search.header_in_fence;
    if (search.titles)
        pli_report(PLI_LOG_WARNING, "%s: skipped %d line%s above the header", reader->name,
                   search.titles, search.titles == 1 ? "" : "s");
    return PLI_OK;
}
