/* GGUF files as containers: what is read, what is refused, and split files. */
#include "lm/load/gguf/gguf_model.h"
#include "lm/load/gguf/parts.h"
#include "support/gguf_text.h"
#include "support/testing.h"

#include <unistd.h>

static const char two_tensors[] = "key.one u32 7\nkey.two str text\n"
                                  "first tensor 0 16\nother tensor 8 32 3\n";

static pli_status open_bytes(const text_buffer *file, size_t length) {
    pli_file held = {"x.gguf", file->bytes, length};
    gguf_parts parts;
    pli_status status = gguf_parts_open(&parts, &(model_files){"memory", &held, 1});
    gguf_parts_close(&parts);
    return status;
}

static pli_status open_text(const char *description) {
    text_buffer file = {0};
    assert_true(gguf_from_text(description, SIZE_MAX, &file));
    pli_status status = open_bytes(&file, file.length);
    text_free(&file);
    return status;
}

/* Opens two_tensors with `length` bytes replaced, `skip` bytes after the start of `mark`. */
static pli_status open_patched(const char *mark, int skip, const void *bytes, size_t length) {
    text_buffer file = {0};
    assert_true(gguf_from_text(two_tensors, SIZE_MAX, &file));
    memcpy((char *)memmem(file.bytes, file.length, mark, strlen(mark)) + skip, bytes, length);
    pli_status status = open_bytes(&file, file.length);
    text_free(&file);
    return status;
}

#define PATCHED(mark, skip, type, value) open_patched(mark, skip, &(type){value}, sizeof(type))

/* Where the fields of the tensor "other" are, from the start of its name. */
enum { RANK = 5, ROW = RANK + 4, ROWS = ROW + 8, TYPE = ROWS + 8, OFFSET = TYPE + 4 };

TEST(every_type_of_value_is_read) {
    const char *path = gguf_text_write(
        testing_folder(), "x.gguf", two_tensors,
        "a u8 200\nb i8 -3\nc u16 60000\nd i16 -300\ne u32 4000000000\nf i32 -70000\ng f32 0.5\n"
        "h u64 1099511627776\ni i64 -1099511627776\nj f64 0.1\nyes bool 1\n"
        "numbers i16[] 1|-2\nstrings str[] one||two words\n");
    const double wanted[] = {200, -3, 60000, -300, 4e9, -70000, 0.5, 0x1p40, -0x1p40, 0.1};
    gguf_parts parts;
    assert_ok(gguf_parts_open(&parts, &(model_files){.folder = path}));
    gguf_file *file = parts.files[0];
    for (int i = 0; i < COUNT_OF(wanted); i++)
        assert_true(json_number_value(json_object_get(file->metadata.root,
                                                      (char[]){(char)('a' + i), 0})) == wanted[i]);
    assert_true(json_is_true(json_object_get(file->metadata.root, "yes")));
    assert_true(gguf_array_number(gguf_file_array(file, "numbers", false), 1) == -2);
    gguf_array strings = gguf_file_array(file, "strings", true);
    for (int i = 0; i < 3; i++)
        assert_true(
            span_is(gguf_array_take(&strings), (const char *[]){"one", "", "two words"}[i]));
    assert_int_equal(strings.count, 0);
    assert_int_equal(gguf_parts_find(&parts, "other")->bytes, 3 * 34);
    gguf_parts_close(&parts);
}

TEST(versions_two_and_three_are_read) {
    assert_ok(PATCHED("GGUF", 4, uint32_t, 2));
    assert_int_equal(PATCHED("GGUF", 4, uint32_t, 1), PLI_ERROR_UNSUPPORTED);
    assert_error_has("x.gguf", "version 1");
    assert_int_equal(PATCHED("GGUF", 4, uint32_t, 4), PLI_ERROR_UNSUPPORTED);
    assert_int_equal(PATCHED("GGUF", 4, uint32_t, 3 << 24), PLI_ERROR_UNSUPPORTED);
    assert_error_has("big-endian");
    assert_int_equal(open_patched("GGUF", 0, "version https://git-lfs", 23), PLI_ERROR_FORMAT);
    assert_error_has("not a GGUF file", "Git LFS");
}

TEST(a_file_cut_anywhere_is_refused) {
    text_buffer file = {0};
    assert_true(gguf_from_text("list str[] a|bc\nfirst tensor 0 16\nlast tensor 0 8\n", 64, &file));
    for (size_t length = 0; length < file.length; length++) {
        assert_int_equal(open_bytes(&file, length), PLI_ERROR_FORMAT);
        assert_error_has("x.gguf is truncated");
    }
    assert_error_has("tensor last");
    assert_ok(open_bytes(&file, file.length));
    text_add(&file, "more");
    assert_int_equal(open_bytes(&file, file.length), PLI_ERROR_FORMAT);
    assert_error_has("its header describes");
    text_free(&file);
}

TEST(tensors_must_fill_the_data) {
    assert_int_equal(PATCHED("other", OFFSET, uint64_t, 32), PLI_ERROR_FORMAT);
    assert_error_has("first and other overlap");
    assert_int_equal(PATCHED("other", OFFSET, uint64_t, 68), PLI_ERROR_FORMAT);
    assert_error_has("other", "68", "alignment, 32");
    assert_int_equal(PATCHED("other", OFFSET, uint64_t, 1 << 20), PLI_ERROR_FORMAT);
    assert_error_has("truncated", "other");
    assert_int_equal(PATCHED("other", OFFSET, uint64_t, UINT64_MAX - 31), PLI_ERROR_FORMAT);
    assert_error_has("other has the offset");
    assert_int_equal(PATCHED("first", ROW + 8, uint32_t, 1), PLI_ERROR_FORMAT); /* F16 */
    assert_error_has("a gap of 32 bytes", "other");
    assert_int_equal(PATCHED("other", ROW, uint64_t, 40), PLI_ERROR_FORMAT);
    assert_error_has("other has rows of 40", "Q8_0's block of 32");
    assert_int_equal(PATCHED("other", ROWS, uint64_t, (uint64_t)1 << 60), PLI_ERROR_FORMAT);
    assert_error_has("shape of tensor other is too large");
    assert_int_equal(PATCHED("other", RANK, uint32_t, 5), PLI_ERROR_FORMAT);
    assert_error_has("rank 5");
}

TEST(a_damaged_header_is_refused) {
    assert_int_equal(open_patched("other", 0, "first", 5), PLI_ERROR_FORMAT);
    assert_error_has("the tensor first twice");
    assert_int_equal(open_patched("key.two", 4, "one", 3), PLI_ERROR_FORMAT);
    assert_error_has("the key key.one twice");
    assert_int_equal(open_patched("key.two", 4, "\xFF", 1), PLI_ERROR_FORMAT);
    assert_error_has("is not text");
    assert_int_equal(PATCHED("key.two", 7, uint32_t, 13), PLI_ERROR_FORMAT);
    assert_error_has("key.two", "unknown type 13");
    assert_int_equal(PATCHED("key.two", 11, uint64_t, UINT64_MAX), PLI_ERROR_FORMAT);
    assert_error_has("truncated", "key.two");
    assert_int_equal(PATCHED("GGUF", 8, uint64_t, (uint64_t)1 << 40), PLI_ERROR_UNSUPPORTED);
    assert_error_has("1099511627776 tensors", "65536");
    assert_int_equal(open_text("nested list[] 0\n"), PLI_ERROR_UNSUPPORTED);
    assert_error_has("nested is a list of lists");
    assert_int_equal(open_text("general.alignment u32 24\n"), PLI_ERROR_FORMAT);
    assert_error_has("24", "power of two");
    assert_ok(open_text("general.alignment u32 256\na tensor 0 3\nb tensor 0 3\n"));
}

static const char *write_part(const char *folder, int part, const char *edits) {
    char name[64], keys[256];
    snprintf(name, sizeof name, "x-%05d-of-00003.gguf", part);
    snprintf(keys, sizeof keys,
             "split.no u16 %d\nsplit.count u16 3\nsplit.tensors.count i32 3\nt%d tensor 0 8\n",
             part - 1, part);
    return gguf_text_write(folder, name, keys, edits);
}

static pli_status open_path(const char *path) {
    gguf_parts parts;
    pli_status status = gguf_parts_open(&parts, &(model_files){.folder = path});
    if (status == PLI_OK) {
        assert_non_null(json_object_get(parts.files[0]->metadata.root, "general.name"));
        assert_text_has(gguf_parts_find(&parts, "t3")->file->path, "x-00003-of-00003.gguf");
    }
    gguf_parts_close(&parts);
    return status;
}

TEST(any_part_of_a_split_file_opens_them_all) {
    const char *folder = testing_folder(), *first = write_part(folder, 1, "general.name str x\n");
    const char *paths[] = {first, write_part(folder, 2, ""), write_part(folder, 3, "")};
    for (int i = 0; i < 3; i++) assert_ok(open_path(paths[i]));

    write_part(folder, 2, "split.no u16 2\n");
    assert_int_equal(open_path(first), PLI_ERROR_FORMAT);
    assert_error_has("x-00002-of-00003.gguf does not belong", "it is part 3 of 3");
    assert_int_equal(open_path(paths[1]), PLI_ERROR_FORMAT);
    assert_error_has("must end in -00003-of-00003.gguf");
    write_part(folder, 2, "split.tensors.count i32 4\n");
    assert_int_equal(open_path(first), PLI_ERROR_FORMAT);
    assert_error_has("does not belong", "4 tensors");
    write_part(folder, 2, "t2\nt3 tensor 0 8\n");
    assert_int_equal(open_path(first), PLI_ERROR_FORMAT);
    assert_error_has("x-00002", "x-00003", "both have the tensor t3");
    write_part(folder, 2, "t2\n");
    assert_int_equal(open_path(first), PLI_ERROR_FORMAT);
    assert_error_has("split.tensors.count is 3", "have 2 tensors");
    assert_int_equal(unlink(paths[1]), 0);
    assert_int_equal(open_path(first), PLI_ERROR_IO);
    assert_error_has("needs part 2 of 3", "x-00002-of-00003.gguf", "No such file");
}

TEST(parts_may_be_held_in_memory) {
    text_buffer one = {0}, two = {0};
#define OF_TWO "split.count u16 2\nsplit.tensors.count i32 1\n"
    assert_true(gguf_from_text(OF_TWO "split.no u16 0\n", 0, &one));
    assert_true(gguf_from_text(OF_TWO "split.no u16 1\nt tensor 0 8\n", 32, &two));
    pli_file held[] = {{"notes.txt", "", 0},
                       {"x-00002-of-00002.gguf", two.bytes, two.length},
                       {"x-00001-of-00002.gguf", one.bytes, one.length},
                       {"y.gguf", one.bytes, one.length}};
    const pli_status wanted[] = {PLI_ERROR_ARGUMENT, PLI_ERROR_IO, PLI_OK, PLI_ERROR_ARGUMENT};
    for (int count = 1; count <= COUNT_OF(held); count++) {
        gguf_parts parts;
        model_files origin = {"memory", held, count};
        assert_int_equal(gguf_model_recognize(&origin), count > 1);
        assert_int_equal(gguf_parts_open(&parts, &origin), wanted[count - 1]);
        gguf_parts_close(&parts);
    }
    assert_error_has("two models", "y.gguf");
    text_free(&one);
    text_free(&two);
}

TEST(a_file_is_known_by_its_name_or_its_start) {
    const char *folder = testing_folder();
    const char *const yes[] = {gguf_text_write(folder, "blob", "", ""), "missing.GGUF"};
    const char *const no[] = {folder, testing_write(folder, "text", "GGU", 3), "missing"};
    for (int i = 0; i < COUNT_OF(yes); i++)
        assert_true(gguf_model_recognize(&(model_files){.folder = yes[i]}));
    for (int i = 0; i < COUNT_OF(no); i++)
        assert_false(gguf_model_recognize(&(model_files){.folder = no[i]}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_of_value_is_read),
        cmocka_unit_test(versions_two_and_three_are_read),
        cmocka_unit_test(a_file_cut_anywhere_is_refused),
        cmocka_unit_test(tensors_must_fill_the_data),
        cmocka_unit_test(a_damaged_header_is_refused),
        cmocka_unit_test(any_part_of_a_split_file_opens_them_all),
        cmocka_unit_test(parts_may_be_held_in_memory),
        cmocka_unit_test(a_file_is_known_by_its_name_or_its_start),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
