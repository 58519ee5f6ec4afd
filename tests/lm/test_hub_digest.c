/* The hub's hashes, against values from sha1sum, sha256sum and git hash-object. */
#include "support/testing.h"

#include "base/memory.h"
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

TEST(hashes_match_at_each_padding_edge_however_the_bytes_arrive) {
    static const struct {
        size_t count;
        const char *sha1, *sha256;
    } cases[] = {
        {0, "da39a3ee5e6b4b0d3255bfef95601890afd80709",
         "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
        {55, "c1c8bbdc22796e28c0e15163d20899b65621d65a",
         "9f4390f8d30c2dd92ec9f095b65e2b9ae9b0a925a5258e241c9f1e910f734318"},
        {56, "c2db330f6083854c99d4b5bfb6e8f29f201be699",
         "b35439a4ac6f0948b6d6f9e3c6af0f5f590ce20f1bde7090ef7970686ec6738a"},
        {64, "0098ba824b5c16427bd7a1122a5a442a25ec644d",
         "ffe054fe7ae0cb6dc65c3af9b61d5209f439851db43d0ba5997337df154668eb"},
        {100000, "c4d4b30851182fc4eb8675494d42fd7f17e29c93",
         "6d1cf22d7cc09b085dfc25ee1a1f3ae0265804c607bc2074ad253bcc82fd81ee"},
    };
    static const size_t pieces[] = {1, 63, 64, 1000};
    for (int i = 0; i < COUNT_OF(cases); i++)
        for (int j = 0; j < COUNT_OF(pieces); j++) {
            assert_hash_of_letters(digest_sha1(), cases[i].count, pieces[j], cases[i].sha1);
            assert_hash_of_letters(digest_sha256(), cases[i].count, pieces[j], cases[i].sha256);
        }
}

TEST(a_git_blob_hashes_its_size_too) {
    assert_hash_of_letters(digest_git_blob(12), 12, 5, "54ae488554231d8fe0f90836b09b6c89845ad87c");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hashes_match_at_each_padding_edge_however_the_bytes_arrive),
        cmocka_unit_test(a_git_blob_hashes_its_size_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
