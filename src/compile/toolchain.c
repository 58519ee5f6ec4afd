/* Building generated C in a private temporary folder, with no shell. */
#include "compile/toolchain.h"

#include "base/error.h"
#include "base/file.h"
#include "base/host.h"
#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 48, FILE_NAME_BYTES = 16 };

/* These flags change no result, and link no code that would change the floating-point mode. */
static const char *const common_flags[] = {"-std=c11",        "-O2",
                                           "-fopenmp-simd",   "-ffp-contract=off",
                                           "-fno-math-errno", "-fno-trapping-math"};
static const char *const library_flags[] = {"-fPIC", "-shared", "-pipe", "-w"};

typedef struct {
    char folder[PATH_MAX - FILE_NAME_BYTES];
    char source[PATH_MAX], library[PATH_MAX], log[PATH_MAX];
} build_files;

static const char *setting(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

const char *toolchain_compiler(void) { return setting("PLIANT_CC", "cc"); }

void toolchain_print_flags(text_buffer *out, const char *const *flags) {
    for (int i = 0; i < COUNT_OF(common_flags); i++) text_printf(out, " %s", common_flags[i]);
    while (*flags) text_printf(out, " %s", *flags++);
}

/* Finds the executable that posix_spawnp would start. */
static bool find_compiler(char path[PATH_MAX], struct stat *status) {
    const char *name = toolchain_compiler(), *folders = getenv("PATH");
    if (strchr(name, '/')) return realpath(name, path) && stat(path, status) == 0;
    for (const char *folder = folders ? folders : "/bin:/usr/bin";; folder++) {
        int length = (int)strcspn(folder, ":");
        char candidate[PATH_MAX];
        snprintf(candidate, sizeof candidate, "%.*s%s%s", length, folder, length ? "/" : "", name);
        if (access(candidate, X_OK) == 0 && realpath(candidate, path) && stat(path, status) == 0 &&
            S_ISREG(status->st_mode))
            return true;
        folder += length;
        if (!*folder) return false;
    }
}

void toolchain_print_identity(text_buffer *out) {
    static const char *const variables[] = {"COMPILER_PATH", "GCC_EXEC_PREFIX", "CPATH",
                                            "C_INCLUDE_PATH", "CCC_OVERRIDE_OPTIONS"};
    char path[PATH_MAX];
    struct stat status;
    text_printf(out, "\n%s\n", toolchain_compiler());
    if (find_compiler(path, &status))
        text_printf(out, "%s %lld %lld.%ld\n", path, (long long)status.st_size,
                    (long long)status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    for (int i = 0; i < COUNT_OF(variables); i++)
        text_printf(out, "%s\n", setting(variables[i], ""));
}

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
    for (int i = 0; i < COUNT_OF(library_flags); i++) arguments[count++] = library_flags[i];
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
    /* This stays 0 if the application reaps children itself; a failed build then shows up at
     * loading. */
    int status = 0;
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

static pli_status refuse_as_missing(void) {
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "no C compiler was found (%s); install one, or set PLIANT_CC",
                toolchain_compiler());
}

static pli_status build(const build_files *files, const text_buffer *source,
                        const char *const *flags, text_buffer *library) {
    TRY(write_source(files->source, source));
    pid_t child;
    int error = start_compiler(files, flags, &child);
    if (error == ENOENT) return refuse_as_missing();
    if (error)
        return FAIL(PLI_ERROR_COMPILER, "cannot start the C compiler (%s): %s",
                    toolchain_compiler(), strerror(error));
    TRY(await_compiler(files, child));
    pli_status status = file_read(files->library, library);
    if (status != PLI_ERROR_IO) return status;
    return FAIL(PLI_ERROR_COMPILER, "cannot load the compiled code: %s", pli_last_error());
}

pli_status toolchain_build(const text_buffer *source, const char *const *flags,
                           text_buffer *library) {
    pli_host_options host = host_settings();
    if (host.no_subprocesses || host.no_disk_writes)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the application forbids %s, which the C compiler needs",
                    host.no_subprocesses ? "subprocesses" : "writing to disk");
    build_files files;
    if (!find_compiler(files.source, &(struct stat){0})) return refuse_as_missing();
    file_temporary_pattern(files.folder, sizeof files.folder);
    if (!mkdtemp(files.folder)) return file_fail("make the temporary folder", files.folder);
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
