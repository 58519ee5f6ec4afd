/* Assertions and scratch files for tests. */
#include "support/testing.h"

#include "base/arena.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static arena paths;
static char root[PATH_MAX / 2];

/* Neither a test nor a program that it starts may touch the user's own cache. */
__attribute__((constructor)) static void use_own_program_cache(void) {
    setenv("PLIANT_CACHE_DIR", BUILD_DIR "/tests/cache", 1);
    unsetenv("PLIANT_CACHE_SIZE");
}

/* Later releases of cmocka read this variable themselves. */
__attribute__((constructor)) static void choose_tests(void) {
    cmocka_set_test_filter(getenv("CMOCKA_TEST_FILTER"));
}

void testing_ok(bool ok, const char *file, int line) {
    if (ok) return;
    print_error("unexpected error: %s\n", pli_last_error());
    _fail(file, line);
}

void testing_contains(const char *string, const char *const *parts, const char *file, int line) {
    for (; *parts; parts++)
        if (!strstr(string, *parts)) {
            print_error("\"%s\" is not in: %s\n", *parts, string);
            _fail(file, line);
        }
}

bool testing_on_gpu(void) {
    const char *device = getenv("PLIANT_DEVICE");
    return device && strcmp(device, "cuda") == 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_root(void) {
    nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    arena_free(&paths);
}

const char *testing_folder(void) {
    if (!root[0]) {
        const char *temporary = getenv("TMPDIR");
        snprintf(root, sizeof root, "%s/pliant-test-XXXXXX", temporary ? temporary : "/tmp");
        assert_non_null(mkdtemp(root));
        atexit(remove_root);
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/XXXXXX", root);
    assert_non_null(mkdtemp(path));
    return arena_string(&paths, path);
}

const char *testing_write(const char *folder, const char *name, const void *bytes, size_t length) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *stream = fopen(path, "wb");
    assert_non_null(stream);
    assert_int_equal(fwrite(bytes, 1, length, stream), length);
    assert_int_equal(fclose(stream), 0);
    return arena_string(&paths, path);
}
