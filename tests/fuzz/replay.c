/* Gives a fuzz target each file of a folder: its seeds, and the inputs that once broke it. */
#include "base/file.h"
#include "fuzz/fuzzing.h"

#include <ftw.h>

static int replayed;

static int replay(const char *path, const struct stat *about, int kind) {
    (void)about;
    if (kind == FTW_D) return 0;
    text_buffer input = {0};
    fprintf(stderr, "%s\n", path);
    REQUIRE(file_read(path, &input) == PLI_OK);
    LLVMFuzzerTestOneInput((const uint8_t *)text_string(&input), input.length);
    text_free(&input);
    replayed++;
    return 0;
}

int main(int count, char **paths) {
    for (int i = 1; i < count; i++) REQUIRE(ftw(paths[i], replay, 4) == 0);
    return replayed == 0;
}
