/* Encodings, compression and Parquet. */
#include "base/file.h"
#include "lm/data/readers/bytes.h"
#include "lm/data/readers/duckdb.h"
#include "support/entries.h"
#include "support/testing.h"

#include <iconv.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#define BYTES(literal) literal, sizeof(literal) - 1

static const pli_data_options defaults;

/* ---- Encodings ---- */

static const char *rows_in(const char *encoding, const char *text, const char *named) {
    static char bytes[16 * BLOCK_BYTES];
    char *from = (char *)text, *to = bytes;
    size_t left = strlen(text), room = sizeof bytes;
    iconv_t converter = iconv_open(encoding, "UTF-8");
    assert_int_equal(iconv(converter, &from, &left, &to, &room), 0);
    iconv_close(converter);
    return entries_of("a.txt", bytes, sizeof bytes - room, (pli_data_options){.encoding = named});
}

TEST(a_mark_or_a_name_gives_the_encoding) {
    static const char *const wide[] = {"UTF-8", "UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE"};
    for (int i = 0; i < COUNT_OF(wide); i++) {
        static const char marked[] = "\uFEFFé😀\r\n\uFEFFb", wanted[] = "1:'é😀' 2:'b' ";
        assert_string_equal(rows_in(wide[i], marked, NULL), wanted);
        assert_string_equal(rows_in(wide[i], marked, "windows-1252"), wanted);
        assert_string_equal(rows_in(wide[i], marked + 3, wide[i]), wanted);
        if (i) assert_text_has(rows_in(wide[i], "ab\n", NULL), "!a.txt:1: ", "--encoding");
    }
    assert_string_equal(rows_in("CP1252", "a\n“café”", "windows-1252"), "1:'a' 2:'“café”' ");
    assert_text_has(rows_in("CP1252", "a\ncafé\n", NULL), "1:'a' !a.txt:2: the byte 0xe9",
                    "--encoding");
    assert_string_equal(rows_in("LATIN1", "é", "latin-1"), "1:'é' ");
    assert_string_equal(rows_in("SJIS", "表\n", "shift_jis"), "1:'表' ");
    assert_string_equal(rows_in("CP1258", "ba", "cp1258"), "1:'ba' "); /* which waits for accents */
    assert_text_has(entries_of("a.txt", BYTES("a\n\x81"), (pli_data_options){.encoding = "cp1252"}),
                    "!a.txt:2: the byte 0x81 is not valid cp1252");
    assert_text_has(
        entries_of("a.txt", BYTES("\xF4\x90\x80\x80"), (pli_data_options){.encoding = "utf-8"}),
        "!a.txt:1: ");
    static const char *const unknown[] = {"klingon", "", "utf-8//IGNORE"};
    for (int i = 0; i < COUNT_OF(unknown); i++)
        assert_text_has(rows_in("UTF-8", "a", unknown[i]), "!unknown encoding");
}

TEST(characters_and_line_ends_may_span_blocks) {
    for (int shift = 0; shift < 9; shift++) {
        text_buffer text = {0};
        for (int i = 0; i < BLOCK_BYTES - shift; i++) text_add(&text, "a");
        text_add(&text, "😀\r\n\uFEFFb");
        assert_text_has(rows_in("UTF-8", text.bytes, NULL), "a😀' 2:'b' ");
        assert_text_has(rows_in("UTF-16LE", text.bytes, "utf-16-le"), "a😀' 2:'b' ");
        text_free(&text);
    }
}

TEST(other_kinds_of_file_are_refused_by_name) {
    assert_text_has(entries_of("a.xlsx", BYTES("PK\3\4 "), defaults), "a workbook");
    assert_text_has(entries_of("a.jsonl.xz",
                               BYTES("\xFD"
                                     "7zXZ\0"),
                               defaults),
                    "xz");
    assert_text_has(entries_of("a.arrow", BYTES("\xFF\xFF\xFF\xFF\x10\0"), defaults),
                    "save_to_disk");
    assert_text_has(entries_of("a.txt", BYTES("version https://git-lfs"), defaults),
                    "git lfs pull");
    assert_text_has(entries_of("a.parquet", BYTES("{\"text\": \"a\"}"), defaults), "not Parquet");
    assert_text_has(entries_of("a.parquet", BYTES(""), defaults), "not Parquet");
    assert_text_has(entries_of("a.yaml", BYTES("- text: a\n"), defaults), "--format text");
}

/* ---- Compression ---- */

static void pack(text_buffer *out, bool gzip, const char *text) {
    static uint8_t bytes[8 * BLOCK_BYTES];
    if (!gzip) {
        ZSTD_CCtx *context = ZSTD_createCCtx();
        ZSTD_CCtx_setParameter(context, ZSTD_c_checksumFlag, 1);
        text_append(out, bytes, ZSTD_compress2(context, bytes, sizeof bytes, text, strlen(text)));
        ZSTD_freeCCtx(context);
        return;
    }
    z_stream stream = {.next_in = (Bytef *)text,
                       .avail_in = (uInt)strlen(text),
                       .next_out = bytes,
                       .avail_out = sizeof bytes};
    deflateInit2(&stream, 1, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY);
    assert_int_equal(deflate(&stream, Z_FINISH), Z_STREAM_END);
    text_append(out, bytes, stream.total_out);
    deflateEnd(&stream);
}

static const char *rows_from_pipe(const text_buffer *bytes) {
    int ends[2], saved = dup(STDIN_FILENO);
    assert_int_equal(pipe(ends), 0);
    assert_true(file_write_all(ends[1], bytes->bytes, bytes->length));
    close(ends[1]);
    dup2(ends[0], STDIN_FILENO);
    const char *rows = entries_of_files((const char *[]){"-", NULL}, defaults);
    dup2(saved, STDIN_FILENO);
    close(saved);
    close(ends[0]);
    return rows;
}

TEST(packed_files_are_read_whole_or_refused) {
    for (int gzip = 0; gzip < 2; gzip++) {
        const char *name = gzip ? "a.csv.gz" : "a.CSV.zst",
                   *rows = "2:{'text':'a'} 3:{'text':'b'} ";
        text_buffer file = {0};
        pack(&file, gzip, "text\n\"a");
        size_t first = file.length;
        pack(&file, gzip, "");
        size_t second = file.length;
        pack(&file, gzip, "\"\nb\n");
        assert_string_equal(entries_of(name, file.bytes, file.length, defaults), rows);
        assert_string_equal(rows_from_pipe(&file), rows);
        for (size_t length = 0; length < file.length; length++)
            assert_text_has(entries_of(name, file.bytes, length, defaults),
                            length == first || length == second ? "never closed"
                            : length && length < 4              ? "!"
                                                                : "cut short");
        text_add(&file, "more");
        assert_text_has(entries_of(name, file.bytes, file.length, defaults), "damaged");
        file.bytes[file.length - (gzip ? 9 : 5)] ^= 1; /* in the checksum */
        assert_text_has(entries_of(name, file.bytes, file.length - 4, defaults), "damaged");
        text_free(&file);
    }
    assert_string_equal(entries_of("a.jsonl.gz", BYTES("\"unpacked\""), defaults), "1:'unpacked' ");
}

TEST(packed_files_may_be_many_blocks) {
    text_buffer text = {0}, wanted = {0};
    for (unsigned line = 1; line <= 9000; line++) {
        text_printf(&text, "\"%u\"\n", line * 2654435761U);
        text_printf(&wanted, "%u:'%u' ", line, line * 2654435761U);
    }
    for (int gzip = 0; gzip < 2; gzip++) {
        text_buffer file = {0};
        pack(&file, gzip, text.bytes);
        assert_true(file.length > 2 * (size_t)BLOCK_BYTES);
        if (gzip) text_append(&file, "\0\0\0", 3);
        assert_string_equal(entries_of("a.jsonl", file.bytes, file.length, defaults), wanted.bytes);
        text_free(&file);
    }
    text_free(&text);
    text_free(&wanted);
}

/* ---- Parquet ---- */

TEST(parquet_gives_the_rows_that_were_saved) {
    if (duckdb_load() != PLI_OK) {
        assert_error_has("make parquet", "pip install duckdb");
        skip(); /* The tests in peers/ do need it. */
    }
    text_buffer file = {0};
    assert_ok(file_read(TEST_DATA "/parquet/chats.parquet", &file));
    static const char *const names[] = {"a.parquet", "it's [a]*.parquet", "x=1", "a.jsonl"};
    for (int i = 0; i < COUNT_OF(names); i++)
        assert_string_equal(entries_of(names[i], file.bytes, file.length, defaults),
                            "1:{'messages':[{'role':'user','content':'é\\n'}],'note':'a\\\\b\\n'} "
                            "2:{'messages':[{'role':'assistant','calls':[{'id':1,'rate':2.0},{'ID':"
                            "2}]}],'note':null} "
                            "3:{'messages':[],'note':{'bytes':2}} ");
    assert_text_has(rows_from_pipe(&file), "piped");
    assert_text_has(entries_of("a.parquet", file.bytes, file.length - 1, defaults), "cut short");
    memset(file.bytes + 4, 0x7F, 40);
    assert_text_has(entries_of("a.parquet", file.bytes, file.length, defaults),
                    "!a.parquet:1: cannot read");
    text_free(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mark_or_a_name_gives_the_encoding),
        cmocka_unit_test(characters_and_line_ends_may_span_blocks),
        cmocka_unit_test(other_kinds_of_file_are_refused_by_name),
        cmocka_unit_test(packed_files_are_read_whole_or_refused),
        cmocka_unit_test(packed_files_may_be_many_blocks),
        cmocka_unit_test(parquet_gives_the_rows_that_were_saved),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
