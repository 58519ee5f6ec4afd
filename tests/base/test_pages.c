/* Growing a block of pages. */
#include "base/pages.h"
#include "support/testing.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t resident_bytes(char *block, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t resident = 0;
    for (size_t at = 0; at < bytes; at += page) {
        unsigned char flags;
        assert_int_equal(mincore(block + at, page, &flags), 0);
        resident += flags & 1 ? page : 0;
    }
    return resident;
}

TEST(a_block_that_grows_keeps_its_pages_and_spares_its_neighbours) {
    enum { MIB = 1 << 20, NEIGHBOUR = 12345 };
    page_source source = {0};
    size_t bytes = 3 * MIB + 77;
    char *block = pages_alloc(&source, bytes);
    for (int i = 0; i < 4; i++) {
        assert_non_null(block);
        char *neighbour = memset(pages_alloc(&source, NEIGHBOUR), 5, NEIGHBOUR);
        memset(block, 1, bytes);
        block = pages_extend(&source, block, bytes, 2 * bytes + 1);
        assert_non_null(block);
        assert_true(resident_bytes(block, bytes) >= bytes);
        assert_true(block[0] == 1 && block[bytes - 1] == 1 && block[bytes] == 0);
        bytes = 2 * bytes + 1;
        assert_int_equal(block[bytes - 1], 0);
        for (int at = 0; at < NEIGHBOUR; at++) assert_int_equal(neighbour[at], 5);
        pages_free(neighbour, NEIGHBOUR);
    }
    assert_null(pages_extend(&source, block, bytes, SIZE_MAX / 4));
    assert_int_equal(block[0], 1);
    pages_free(block, bytes);
    page_source_close(&source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_block_that_grows_keeps_its_pages_and_spares_its_neighbours),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
