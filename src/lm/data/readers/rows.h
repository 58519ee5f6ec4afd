/* The rows of data files of any format, one at a time, each as a JSON value with all its columns.
 * What the columns mean is left to columns.h. */
#ifndef PLIANT_LM_DATA_READERS_ROWS_H
#define PLIANT_LM_DATA_READERS_ROWS_H

#include "lm/data/readers/columns.h"
#include "pliant_lm.h"

typedef struct row_reader row_reader;

typedef struct {
    json_t *value;   /* an object, a string for a line of plain text, or whatever a JSON file has */
    bool text_cells; /* It is from CSV or TSV, where a list or a number is a string like any other.
                      */
} file_row;

/* Where the latest row or error begins. `file` lasts as long as the reader. */
typedef struct {
    const char *file;
    int64_t line; /* from 1; the row, in a file that has no lines */
} row_place;

/* Each path is a file, a folder of shards, or "-". `columns` must outlast the reader. */
row_reader *rows_open(const char *const *paths, size_t count, const pli_data_options *options,
                      const column_names *columns);

/* The caller owns row->value, which is NULL at the end and after a failure. An error names the
 * cause alone. */
pli_status rows_next(row_reader *reader, file_row *row);

/* Counts the latest row as one with nothing to read, for a warning at the end of its file. */
void rows_skip(row_reader *reader);

row_place rows_place(const row_reader *reader);

/* All that was opened, for a message. */
const char *rows_name(const row_reader *reader);

void rows_free(row_reader *reader);

#endif
