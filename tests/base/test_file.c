/* Replacing files: their permissions, links, and pipes. */
#include "base/file.h"
#include "base/memory.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <fcntl.h>
#include <unistd.h>

static mode_t mode_of(const char *path) {
    struct stat about;
    assert_int_equal(lstat(path, &about), 0);
    return about.st_mode;
}

/* Replaces the file, and returns the mode that its temporary had before anything was written. */
static mode_t replace(const char *path) {
    file_draft draft;
    assert_ok(file_draft_open(&draft, path));
    struct stat about;
    assert_int_equal(fstat(fileno(draft.stream), &about), 0);
    fputs("new", draft.stream);
    assert_ok(file_draft_commit(&draft));
    return about.st_mode;
}

static void assert_holds(const char *path, const char *wanted) {
    text_buffer contents = {0};
    assert_ok(file_read(path, &contents));
    assert_string_equal(text_string(&contents), wanted);
    text_free(&contents);
}

TEST(a_replaced_file_keeps_its_mode_whatever_the_umask) {
    static const mode_t modes[] = {0600, 0640, 0666, 0755, 0400};
    const char *folder = testing_folder(), *path = testing_write(folder, "file", "old", 3);
    for (int i = 0; i < COUNT_OF(modes); i++) {
        assert_int_equal(chmod(path, modes[i]), 0);
        assert_int_equal(replace(path), S_IFREG | modes[i]);
        assert_int_equal(mode_of(path), S_IFREG | modes[i]);
        assert_holds(path, "new");
    }
    assert_int_equal(replace(tiny_path(folder, "other")), S_IFREG | 0644);
}

TEST(a_link_is_replaced_and_its_target_is_untouched) {
    const char *folder = testing_folder(), *blob = testing_write(folder, "blob", "old", 3);
    const char *link = tiny_path(folder, "link");
    assert_int_equal(chmod(blob, 0600), 0);
    assert_int_equal(symlink("blob", link), 0);
    replace(link);
    assert_int_equal(mode_of(link), S_IFREG | 0600);
    assert_holds(blob, "old");
}

TEST(a_pipe_is_written_to_and_stays) {
    const char *path = tiny_path(testing_folder(), "pipe");
    assert_int_equal(mkfifo(path, 0600), 0);
    int reader = open(path, O_RDONLY | O_NONBLOCK);
    replace(path);
    char got[8] = "";
    assert_int_equal(read(reader, got, sizeof got - 1), 3);
    assert_string_equal(got, "new");
    assert_true(S_ISFIFO(mode_of(path)));
    close(reader);
}

int main(void) {
    umask(022);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_replaced_file_keeps_its_mode_whatever_the_umask),
        cmocka_unit_test(a_link_is_replaced_and_its_target_is_untouched),
        cmocka_unit_test(a_pipe_is_written_to_and_stays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
