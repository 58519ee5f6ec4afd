/* Data files: CSV, TSV, JSON and text, in any encoding. Text always comes out as UTF-8. */
#include "fuzz/fuzzing.h"
#include "lm/data/readers/entries.h"

static void read_entries(const char *path, size_t length, pli_data_options options) {
    arena memory = {0};
    column_names columns;
    entry_reader *reader = accepted(columns_choose(&columns, options.columns, &memory))
                               ? entries_open(&path, 1, &options, &columns)
                               : NULL;
    size_t entries = 0;
    for (file_entry entry; reader && accepted(entries_next(reader, &entry)) && entry.value;) {
        char *text = json_dumps(entry.value, JSON_ENCODE_ANY); /* It refuses invalid UTF-8. */
        REQUIRE(text && entries++ <= length);
        free(text);
        json_decref(entry.value);
    }
    entries_free(reader);
    arena_free(&memory);
}

/* A second part chooses the columns. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span input = {(const char *)bytes, length}, choice = second_part(&input, (span){0});
    text_buffer columns = {0};
    if (choice.length) span_append(&columns, choice);
    const char *path = scratch_file(input);
    for (pli_data_format format = PLI_DATA_DEFAULT; format <= PLI_DATA_UNQUOTED; format++)
        read_entries(path, input.length,
                     (pli_data_options){.format = format, .columns = columns.bytes});
    text_free(&columns);
    return 0;
}
