/* Paths and names in the hub's cache. */
#include "lm/common/paths.h"

#include "base/error.h"
#include "base/file.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"

enum { LONGEST_NAME_PART = 96 };

pli_status path_print(char path[static PATH_MAX], const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    if (length >= 0 && length < PATH_MAX) return PLI_OK;
    return FAIL(PLI_ERROR_IO, "the path %.200s... is too long", path);
}

pli_status path_make_parents(const char *path) {
    char folder[PATH_MAX];
    TRY(path_print(folder, "%s", path));
    for (char *slash = folder; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(folder, 0777) != 0 && errno != EEXIST) return file_fail("create", folder);
    }
    return PLI_OK;
}

bool path_stays_inside(const char *path) {
    for (const char *part = path;; part++) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) return false;
        part += length;
        if (!*part) return true;
    }
}

static bool is_name_part(const char *part, size_t length) {
    return length > 0 && length <= LONGEST_NAME_PART &&
           strspn(part, WORD_CHARACTERS ".") == length && !strchr("-.", part[0]) &&
           !strchr("-.", part[length - 1]);
}

bool is_repo_name(const char *name) {
    if (strstr(name, "--") || strstr(name, "..")) return false;
    const char *slash = strchr(name, '/'), *last = slash ? slash + 1 : name;
    return (!slash || is_name_part(name, (size_t)(slash - name))) &&
           is_name_part(last, strlen(last));
}

bool snapshot_name_read(const char *absolute_path, snapshot_name *name) {
    for (const char *at = absolute_path; (at = strstr(at, "/models--")); at++) {
        int length = 0;
        if (sscanf(at, "/models--%255[^/]/snapshots/%40[0123456789abcdef]%n", name->repo,
                   name->commit, &length) != 2 ||
            !is_hex(name->commit, COMMIT_DIGITS) || !strchr("/", at[length]))
            continue;
        name->file = at + length + (at[length] == '/');
        char *dashes = strstr(name->repo, "--");
        if (dashes) {
            *dashes = '/';
            memmove(dashes + 1, dashes + 2, strlen(dashes + 2) + 1);
        }
        return true;
    }
    return false;
}

bool is_hex(const char *text, size_t digits) {
    return strspn(text, "0123456789abcdef") == digits && !text[digits];
}

bool is_plain_word(const char *text) { return text[0] && !text[strspn(text, WORD_CHARACTERS)]; }
