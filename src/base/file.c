/* Whole-file reads, and atomic writes. */
#include "base/file.h"

#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"

#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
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

pli_status file_draft_open(file_draft *draft, const char *path) {
    static atomic_uint drafts;
    *draft = (file_draft){0};
    TRY(host_allow_write("write", path));
    draft->path = mem_copy_string(path);
    if (!draft->path) return PLI_ERROR_MEMORY;
    do { /* a killed process with this pid may have left the name behind */
        text_buffer name = {0};
        text_printf(&name, "%s.%d-%u.partial", path, (int)getpid(), drafts++);
        mem_free(draft->temporary_path);
        draft->temporary_path = text_take(&name);
        if (!draft->temporary_path) {
            forget(draft);
            return PLI_ERROR_MEMORY;
        }
        draft->stream = fopen(draft->temporary_path, "wbxe");
    } while (!draft->stream && errno == EEXIST);
    if (draft->stream) return PLI_OK;
    file_fail("write", path);
    forget(draft);
    return PLI_ERROR_IO;
}

pli_status file_draft_commit(file_draft *draft) {
    if (fflush(draft->stream) != 0 || ferror(draft->stream) || fsync(fileno(draft->stream)) != 0 ||
        rename(draft->temporary_path, draft->path) != 0) {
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
        unlink(draft->temporary_path);
    }
    forget(draft);
}
