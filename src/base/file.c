/* Whole-file reads, and atomic writes. */
#include "base/file.h"

#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

pli_status file_fail(const char *verb, const char *path) {
    return FAIL(PLI_ERROR_IO, "cannot %s %s: %s", verb, path, strerror(errno));
}

/* A regular file is refused by its size, before any of it is read. */
static pli_status read_stream(FILE *stream, const char *path, int most_mib, text_buffer *contents) {
    struct stat about;
    bool is_sized = fstat(fileno(stream), &about) == 0 && S_ISREG(about.st_mode);
    size_t size = is_sized ? (size_t)about.st_size : 0, most = (size_t)most_mib << 20;
    if (size <= most &&
        !mem_reserve(&contents->bytes, &contents->capacity, contents->length + size + 1, 1))
        return FAIL(PLI_ERROR_MEMORY, "cannot read %s: %s", path, pli_last_error());
    char block[16 << 10];
    for (size_t total = 0; size <= most && total <= most;) {
        size_t got = fread(block, 1, sizeof block, stream);
        if (ferror(stream)) return file_fail("read", path);
        text_append(contents, block, got);
        if (contents->failed) return mem_fail(contents->length + got);
        if (got == 0) return PLI_OK;
        total += got;
    }
    return FAIL(PLI_ERROR_UNSUPPORTED, "%s: the file is larger than %d MiB", path, most_mib);
}

pli_status file_read_within(const char *path, int most_mib, text_buffer *contents) {
    FILE *stream = fopen(path, "rbe");
    if (!stream) return file_fail("read", path);
    pli_status status = read_stream(stream, path, most_mib, contents);
    fclose(stream);
    return status;
}

pli_status file_read(const char *path, text_buffer *contents) {
    return file_read_within(path, INT_MAX, contents);
}

bool file_write_all(int descriptor, const void *bytes, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t written = write(descriptor, (const char *)bytes + done, length - done);
        if (written < 0 && errno != EINTR) return false;
        if (written > 0) done += (size_t)written;
    }
    return true;
}

void file_temporary_pattern(char *path, size_t room) {
    const char *parent = getenv("TMPDIR");
    if (!parent || !*parent) parent = "/tmp";
    snprintf(path, room, "%s%s/pliant-XXXXXX", *parent == '/' ? "" : "./", parent);
}

static void forget(file_draft *draft) {
    mem_free(draft->path);
    mem_free(draft->temporary_path);
    *draft = (file_draft){0};
}

/* If the owner, the group or the ACL cannot be copied, the new file gets narrower permissions than
 * the old one, never wider. */
static void copy_permissions(int descriptor, const char *path, const struct stat *old) {
    static const char acl_name[] = "system.posix_acl_access";
    char acl[4096];
    ssize_t acl_bytes = getxattr(path, acl_name, acl, sizeof acl);
    bool has_acl = acl_bytes >= 0 || errno == ERANGE;
    bool same_group = fchown(descriptor, old->st_uid, old->st_gid) == 0 ||
                      fchown(descriptor, (uid_t)-1, old->st_gid) == 0;
    fremovexattr(descriptor, acl_name); /* an ACL may have been inherited from the folder */
    if (same_group && acl_bytes > 0 &&
        fsetxattr(descriptor, acl_name, acl, (size_t)acl_bytes, 0) == 0)
        return;
    mode_t mode = old->st_mode & 0777, as_others = (mode & S_IRWXO) << 3;
    fchmod(descriptor, same_group && !has_acl ? mode : mode & (as_others | ~S_IRWXG));
}

static int create_temporary(file_draft *draft, const struct stat *old) {
    static atomic_uint drafts;
    int descriptor;
    do { /* a killed process with this pid may have left the name behind */
        text_buffer name = {0};
        text_printf(&name, "%s.%d-%u.partial", draft->path, (int)getpid(), drafts++);
        mem_free(draft->temporary_path);
        draft->temporary_path = text_take(&name);
        if (!draft->temporary_path) return -1;
        descriptor = open(draft->temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                          old ? old->st_mode & S_IRWXU : 0666);
    } while (descriptor < 0 && errno == EEXIST);
    if (descriptor >= 0 && old) copy_permissions(descriptor, draft->path, old);
    return descriptor;
}

/* The descriptor that a link such as /dev/stdout stands for, or -1. */
static int standard_stream_behind(const char *path, const struct stat *target) {
    struct stat link, stream;
    if (lstat(path, &link) != 0 || !S_ISLNK(link.st_mode)) return -1;
    for (int descriptor = STDOUT_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fstat(descriptor, &stream) == 0 && file_is_same(&stream, target)) return descriptor;
    return -1;
}

pli_status file_draft_open(file_draft *draft, const char *path) {
    *draft = (file_draft){0};
    TRY(host_allow_write("write", path));
    draft->path = mem_copy_string(path);
    if (!draft->path) return PLI_ERROR_MEMORY;
    struct stat old;
    bool exists = stat(path, &old) == 0;
    int standard = exists ? standard_stream_behind(path, &old) : -1;
    bool is_direct = standard >= 0 || (exists && !S_ISREG(old.st_mode));
    int descriptor = !is_direct      ? create_temporary(draft, exists ? &old : NULL)
                     : standard >= 0 ? fcntl(standard, F_DUPFD_CLOEXEC, 0)
                                     : open(path, O_WRONLY | O_CLOEXEC);
    if (descriptor >= 0 && (draft->stream = fdopen(descriptor, "wb"))) return PLI_OK;
    pli_status status =
        is_direct || draft->temporary_path ? file_fail("write", path) : PLI_ERROR_MEMORY;
    if (descriptor >= 0) close(descriptor);
    if (descriptor >= 0 && draft->temporary_path) unlink(draft->temporary_path);
    forget(draft);
    return status;
}

pli_status file_draft_commit(file_draft *draft) {
    if (fflush(draft->stream) != 0 || ferror(draft->stream) ||
        (draft->temporary_path &&
         (fsync(fileno(draft->stream)) != 0 || rename(draft->temporary_path, draft->path) != 0))) {
        file_fail("write", draft->path);
        file_draft_abandon(draft);
        return PLI_ERROR_IO;
    }
    fclose(draft->stream);
    forget(draft);
    return PLI_OK;
}

void file_draft_abandon(file_draft *draft) {
    if (draft->stream) {
        fclose(draft->stream);
        if (draft->temporary_path) unlink(draft->temporary_path);
    }
    forget(draft);
}
