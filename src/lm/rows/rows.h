/* The rows of a data file of any format, one at a time. The stream may be one from fmemopen. */
#ifndef PLIANT_LM_ROWS_ROWS_H
#define PLIANT_LM_ROWS_ROWS_H

#include "lm/rows/columns.h"
#include "lm/rows/source.h"
#include "pliant_lm.h"

typedef struct {
    size_t *starts; /* of each field in the reader's text, where it ends in a NUL */
    size_t count, capacity;
    int separator; /* 0 for a table of one column */
    bool padded;   /* a space follows each separator */
    size_t width;  /* of the header, without unnamed columns at its end */
    size_t header_fields;
    size_t positions[PART_COUNT]; /* from 1; 0 for a part that no column has */
    int64_t empty_rows, repeated_headers;
} table_state;

typedef struct {
    bool is_list; /* the file is lists of records */
    bool in_list, after_record;
} json_state;

/* Start it with its name, its source's stream, its columns and its format, which may be unknown. */
typedef struct {
    const char *name;
    text_source source;
    column_names columns;
    pli_data_format format;

    bool begun;
    int64_t line; /* on which the latest row or error begins, from 1 */
    text_buffer text;
    table_state table;
    json_state json;
} row_reader;

/* Fills an empty row, for row_free even after a failure. An error names the cause alone. */
pli_status rows_next(row_reader *reader, record_row *row, bool *found);

/* Leaves the stream open. */
void rows_free(row_reader *reader);

/* ---- The formats ---- */

pli_status json_rows_next(row_reader *reader, record_row *row, bool *found);

/* Looks for a header in the first `lines`, split at one of `separators`, and moves past it. If
 * there is none it moves nowhere. The source must be keeping what it reads. */
pli_status table_find_header(row_reader *reader, const char *separators, int lines, bool *found);
pli_status table_rows_next(row_reader *reader, record_row *row, bool *found);

#endif
