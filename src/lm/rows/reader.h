/* The state of reading rows, shared by the formats. */
#ifndef PLIANT_LM_ROWS_READER_H
#define PLIANT_LM_ROWS_READER_H

#include "lm/rows/rows.h"
#include "lm/rows/source.h"

typedef struct {
    size_t *starts; /* of each field in the reader's text, where it ends in a NUL */
    size_t count, capacity;
    int separator; /* 0 for a table of one column */
    bool padded;   /* a space follows each separator */
    size_t width;  /* of the header, without unnamed columns at its end */
    size_t header_fields;
    json_t *names; /* a list of the header's fields */
    int64_t repeated_headers;
} table_state;

typedef struct {
    bool is_list; /* the file is lists of records */
    bool in_list, after_record;
} json_state;

struct row_reader {
    char *name;
    text_source source;
    const column_names *columns;
    bool chosen; /* The user named the columns. */
    int64_t skipped;
    pli_data_format format;

    bool begun;
    int64_t line; /* on which the latest row or error begins, from 1 */
    text_buffer text;
    table_state table;
    json_state json;
};

pli_status json_rows_next(row_reader *reader, file_row *row);

/* Looks for a header in the first `lines`, split at one of `separators`, and moves past it. If
 * there is none it moves nowhere. The source must be keeping what it reads. */
pli_status table_find_header(row_reader *reader, const char *separators, int lines, bool *found);

/* Says why the next line is no header. */
pli_status table_refuse_header(row_reader *reader);
pli_status table_rows_next(row_reader *reader, file_row *row);

#endif
