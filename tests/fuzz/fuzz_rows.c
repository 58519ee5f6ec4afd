/* Data files: CSV, TSV, JSON and text, in any encoding. Text always comes out as UTF-8. */
#include "fuzz/fuzzing.h"
#include "lm/data/readers/rows.h"

static void read_rows(const char *path, size_t length, pli_data_options options) {
    arena memory = {0};
    column_names columns;
    row_reader *reader = accepted(columns_choose(&columns, options.columns, &memory))
                             ? rows_open(&path, 1, &options, &columns)
                             : NULL;
    size_t rows = 0;
    for (file_row row; reader && accepted(rows_next(reader, &row)) && row.value;) {
        char *text = json_dumps(row.value, JSON_ENCODE_ANY); /* It refuses invalid UTF-8. */
        REQUIRE(text && rows++ <= length);
        free(text);
        json_decref(row.value);
    }
    rows_free(reader);
    arena_free(&memory);
}

/* A second part chooses the columns. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span input = {(const char *)bytes, length}, choice = second_part(&input, (span){0});
    text_buffer columns = {0};
    if (choice.length) span_append(&columns, choice);
    const char *path = scratch_file(input);
    for (pli_data_format format = PLI_DATA_DEFAULT; format <= PLI_DATA_UNQUOTED; format++)
        read_rows(path, input.length,
                  (pli_data_options){.format = format, .columns = columns.bytes});
    text_free(&columns);
    return 0;
}
