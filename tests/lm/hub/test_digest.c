/* The hub's hashes, against values from sha256sum and git hash-object. */
#include "support/testing.h"

#include "lm/hub/digest.h"

#include <string.h>

static void assert_hash_of_letters(digest hash, size_t count, size_t piece, const char *expected) {
    char letters[1000], found[SHA256_DIGITS + 1];
    memset(letters, 'a', sizeof letters);
    for (size_t done = 0; done < count; done += piece)
        digest_add(&hash, letters, count - done < piece ? count - done : piece);
    digest_finish(&hash, found);
    assert_string_equal(found, expected);
}

TEST(a_large_file_is_hashed_piece_by_piece) {
    assert_hash_of_letters(digest_sha256(), 100000, 63,
                           "6d1cf22d7cc09b085dfc25ee1a1f3ae0265804c607bc2074ad253bcc82fd81ee");
}

TEST(a_git_blob_hashes_its_size_too) {
    assert_hash_of_letters(digest_git_blob(12), 12, 5, "54ae488554231d8fe0f90836b09b6c89845ad87c");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_large_file_is_hashed_piece_by_piece),
        cmocka_unit_test(a_git_blob_hashes_its_size_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
