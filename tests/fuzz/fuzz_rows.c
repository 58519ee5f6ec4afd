/* Data files: CSV, TSV, JSON and text, in any encoding. Text always comes out as UTF-8. */
#include "fuzz/fuzzing.h"
#include "lm/rows/rows.h"
#include "lm/tokenizer/unicode.h"

static void read_rows(span input, const char *name, const char *columns) {
    arena memory = {0};
    row_reader reader = {.name = name};
    reader.source.stream = fmemopen((void *)input.bytes, input.length, "r");
    REQUIRE(reader.source.stream);
    size_t rows = 0;
    for (bool more = accepted(columns_choose(&reader.columns, columns, &memory)); more;) {
        record_row row = {0};
        bool found;
        more = accepted(rows_next(&reader, &row, &found)) && found;
        for (int i = 0; more && i < PART_COUNT; i++) {
            span text = {json_string_value(row.parts[i]), json_string_length(row.parts[i])};
            REQUIRE(!text.bytes || utf8_valid_length(text) == text.length);
        }
        REQUIRE(rows++ <= input.length);
        row_free(&row);
    }
    fclose(reader.source.stream);
    rows_free(&reader);
    arena_free(&memory);
}

/* A second part chooses the columns. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static const char *const names[] = {"a", "a.csv", "a.tsv", "a.json", "a.txt"};
    span input = {(const char *)bytes, length}, choice = second_part(&input, (span){0});
    text_buffer columns = {0};
    if (choice.length) span_append(&columns, choice);
    for (int i = 0; input.length && i < COUNT_OF(names); i++)
        read_rows(input, names[i], columns.bytes);
    text_free(&columns);
    return 0;
}
