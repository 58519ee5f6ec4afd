/* Reads data files of any format as entries, one at a time. An entry is a raw JSON value with all
 * its columns, and columns.h decides what those mean. */
#ifndef PLIANT_LM_DATA_READERS_ENTRIES_H
#define PLIANT_LM_DATA_READERS_ENTRIES_H

#include "lm/data/readers/columns.h"
#include "pliant_lm.h"

typedef struct entry_reader entry_reader;

typedef struct {
    json_t *value;   /* an object, a string for a line of plain text, or whatever a JSON file has */
    bool text_cells; /* In CSV and TSV, lists and numbers are strings too. */
} file_entry;

/* Where the latest entry or error begins. `file` lasts as long as the reader. */
typedef struct {
    const char *file;
    int64_t line; /* from 1; in Parquet, the row */
} entry_place;

/* Each path is a file, a folder of shards, or "-". `columns` must outlast the reader. */
entry_reader *entries_open(const char *const *paths, size_t count, const pli_data_options *options,
                           const column_names *columns);

/* The caller owns entry->value, which is NULL at the end and after a failure. An error names the
 * cause, and leaves the file and line to the caller. */
pli_status entries_next(entry_reader *reader, file_entry *entry);

/* Counts the latest entry as empty, for a warning at the end of its file. */
void entries_skip(entry_reader *reader);

entry_place entries_place(const entry_reader *reader);

/* About how much of the files has been read, from 0 to 1, or -1 if that is not known. */
double entries_share_read(const entry_reader *reader);

/* Whether all that a pipe has given is used up, so that the next entry may be long in coming. */
bool entries_would_wait(const entry_reader *reader);

/* A name for all the paths together, for error messages. */
const char *entries_name(const entry_reader *reader);

void entries_free(entry_reader *reader);

#endif
