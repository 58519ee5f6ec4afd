/* The state of reading one file, and the readers of each format. */
#ifndef PLIANT_LM_DATA_READERS_READER_H
#define PLIANT_LM_DATA_READERS_READER_H

#include "lm/data/readers/entries.h"
#include "lm/data/readers/source.h"

typedef struct {
    size_t *starts; /* offsets of the NUL-terminated fields in the reader's text */
    size_t count, capacity;
    int separator; /* 0 for a table of one column */
    bool padded;   /* A space follows each separator. */

    bool quoting_in_doubt; /* Files with this separator are often written with no quoting. */
    size_t first_line_fields, last_line_fields; /* the counts if quotes were plain text */
    int64_t quoted_breaks;                      /* line breaks within the row's quotes */

    bool out_of_memory; /* Memory ran out in the header search, so its result is void. */
    json_t *names;      /* of the columns, without the unnamed ones at the end */
    size_t header_fields;
    int64_t header_line, rows;
    bool has_title;     /* Lines with text come before the header. */
    bool fenced;        /* The header is inside a Markdown code fence. */
    int64_t fence_line; /* where that fence closed, or 0 */
} table_state;

typedef struct {
    int64_t lists; /* how many lists of entries have begun */
    bool in_list, after_record;
} json_state;

/* Rows that were left out for one reason. */
typedef struct {
    int64_t count, first_line;
} skipped_rows;

typedef struct {
    const char *name;
    text_source source;
    const column_names *columns;
    bool chosen;            /* The user named the columns. */
    pli_data_format given;  /* the user's choice, or PLI_DATA_DEFAULT */
    pli_data_format format; /* PLI_DATA_DEFAULT until it is known */

    bool begun;
    int64_t line; /* where the latest entry or error begins, from 1 */
    skipped_rows empty, repeated_headers;
    text_buffer text;
    table_state table;
    json_state json;
    struct parquet_file *parquet;
} file_reader;

static inline void skip_row(const file_reader *reader, skipped_rows *skipped) {
    if (!skipped->count++) skipped->first_line = reader->line;
}

/* ---- json_entries.c ---- */

pli_status json_next_entry(file_reader *reader, file_entry *entry);

/* ---- table_rows.c ---- */

/* Splits the next row at the table's separator. */
pli_status table_read_fields(file_reader *reader);

static inline const char *table_field(const file_reader *reader, size_t index) {
    return reader->text.bytes + reader->table.starts[index];
}

static inline bool table_is_blank(const char *cell) { return !cell[strspn(cell, " \t\n")]; }

/* How many fields the row has, without the blank ones at its end. */
size_t table_filled_width(const file_reader *reader);

pli_status table_next_entry(file_reader *reader, file_entry *entry);

/* ---- table_header.c: these rewind the source, so it must be retaining ---- */

/* Looks for a header in the first lines, split at one of `separators`, and moves past it. If there
 * is no header, the source stays where it was. */
pli_status table_find_header(file_reader *reader, const char *separators, bool *found);

/* Whether the next lines look like any table: a line of names, then rows of the same width. */
bool table_is_next(file_reader *reader, const char *separators);

/* Fails with the reason why the next line is not a header. */
pli_status table_refuse_header(file_reader *reader);

/* ---- parquet.c ---- */

bool parquet_is_file(int descriptor);
pli_status parquet_next_entry(file_reader *reader, file_entry *entry);
void parquet_free(struct parquet_file *file);

#endif
