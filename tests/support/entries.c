#include "support/entries.h"

#include "lm/common/json_text.h"
#include "lm/data/readers/entries.h"
#include "support/testing.h"

#include <string.h>

static text_buffer out, warnings;

static void note_warning(void *context, pli_log_level level, const char *message) {
    (void)context, (void)level;
    text_printf(&warnings, "%s\n", message);
}

static void describe(entry_reader *reader) {
    file_entry entry;
    pli_status status;
    while ((status = entries_next(reader, &entry)) == PLI_OK && entry.value) {
        text_printf(&out, "%d:", (int)entries_place(reader).line);
        json_text_print(&out, entry.value, JSON_ENCODE_ANY | JSON_COMPACT);
        text_add(&out, " ");
        json_decref(entry.value);
    }
    for (size_t i = 0; i < out.length; i++)
        if (out.bytes[i] == '"') out.bytes[i] = '\'';
    entry_place place = entries_place(reader);
    if (status != PLI_OK)
        text_printf(&out, "!%s:%d: %s", basename(place.file), (int)place.line, pli_last_error());
}

const char *entries_of_files(const char *const *paths, pli_data_options options) {
    text_truncate(&out, 0);
    text_truncate(&warnings, 0);
    pli_set_log_callback(note_warning, NULL);
    arena memory = {0};
    column_names columns;
    assert_ok(columns_choose(&columns, options.columns, &memory));
    size_t count = 0;
    while (paths[count]) count++;
    entry_reader *reader = entries_open(paths, count, &options, &columns);
    if (reader)
        describe(reader);
    else
        text_printf(&out, "!%s", pli_last_error());
    entries_free(reader);
    arena_free(&memory);
    return text_string(&out);
}

const char *entries_of(const char *name, const void *bytes, size_t length,
                       pli_data_options options) {
    static const char *folder;
    if (!folder) folder = testing_folder();
    return entries_of_files((const char *[]){testing_write(folder, name, bytes, length), NULL},
                            options);
}

const char *entries_warnings(void) { return text_string(&warnings); }
