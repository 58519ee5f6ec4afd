/* Building generated C in a private temporary folder, with no shell, and loading the result. */
#include "compile/toolchain.h"

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 48, FILE_NAME_BYTES = 16 };

/* None of these changes a value, and none links code that would change the floating-point mode. */
static const char *const common_flags[] = {"-std=c11",        "-O2",
                                           "-fopenmp-simd",   "-ffp-contract=off",
                                           "-fno-math-errno", "-fno-trapping-math",
                                           "-fPIC",           "-shared",
                                           "-pipe",           "-w"};

typedef struct {
    char folder[PATH_MAX - FILE_NAME_BYTES];
    char source[PATH_MAX], library[PATH_MAX], log[PATH_MAX];
} build_files;

static const char *setting(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

const char *toolchain_compiler(void) { return setting("PLIANT_CC", "cc"); }

static pli_status write_source(const char *path, const text_buffer *source) {
    FILE *stream = fopen(path, "wbe");
    if (!stream) return file_fail("write", path);
    bool written = fwrite(source->bytes, 1, source->length, stream) == source->length;
    return fclose(stream) == 0 && written ? PLI_OK : file_fail("write", path);
}

/* Returns 0 or an errno. */
static int start_compiler(const build_files *files, const char *const *flags, pid_t *child) {
    const char *arguments[MAX_ARGUMENTS] = {toolchain_compiler()};
    int count = 1;
    for (int i = 0; i < COUNT_OF(common_flags); i++) arguments[count++] = common_flags[i];
    while (*flags) arguments[count++] = *flags++;
    memcpy(arguments + count, (const char *[]){files->source, "-o", files->library, "-lm"},
           4 * sizeof(char *));

    posix_spawn_file_actions_t actions;
    int error = posix_spawn_file_actions_init(&actions);
    if (error) return error;
    error = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!error)
        error = posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, files->log,
                                                 O_WRONLY | O_CREAT, 0600);
    if (!error) error = posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    if (!error)
        error =
            posix_spawnp(child, arguments[0], &actions, NULL, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

static pli_status await_compiler(const build_files *files, pid_t child) {
    int status = 0; /* stays so if the host reaps its children itself; loading then tells */
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return PLI_OK;
    text_buffer log = {0};
    file_read(files->log, &log);
    pli_fail(PLI_ERROR_COMPILER, "the C compiler (%s) %s %d%s%.1000s", toolchain_compiler(),
             WIFEXITED(status) ? "failed with status" : "was killed by signal",
             WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status), log.length ? ":\n" : "",
             text_string(&log));
    text_free(&log);
    return PLI_ERROR_COMPILER;
}

static pli_status build(const build_files *files, const text_buffer *source,
                        const char *const *flags, void **library) {
    TRY(write_source(files->source, source));
    pid_t child;
    int error = start_compiler(files, flags, &child);
    if (error == ENOENT) return PLI_OK;
    if (error)
        return FAIL(PLI_ERROR_COMPILER, "cannot start the C compiler (%s): %s",
                    toolchain_compiler(), strerror(error));
    TRY(await_compiler(files, child));
    *library = dlopen(files->library, RTLD_NOW | RTLD_LOCAL);
    return *library
               ? PLI_OK
               : FAIL(PLI_ERROR_COMPILER,
                      "cannot load the compiled code (does TMPDIR allow programs?): %s", dlerror());
}

pli_status toolchain_load(const text_buffer *source, const char *const *flags, void **library) {
    build_files files;
    *library = NULL;
    const char *parent = setting("TMPDIR", "/tmp");
    snprintf(files.folder, sizeof files.folder, "%s%s/pliant-XXXXXX", *parent == '/' ? "" : "./",
             parent);
    if (!mkdtemp(files.folder)) return file_fail("make a temporary folder in", parent);
    snprintf(files.source, sizeof files.source, "%s/kernels.c", files.folder);
    snprintf(files.library, sizeof files.library, "%s/kernels.so", files.folder);
    snprintf(files.log, sizeof files.log, "%s/log", files.folder);
    pli_status status = build(&files, source, flags, library);
    unlink(files.source);
    unlink(files.library);
    unlink(files.log);
    rmdir(files.folder);
    return status;
}
