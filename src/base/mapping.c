/* Maps weight files into memory, and recognises files that are often mistaken for them. */
#include "base/mapping.h"

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static pli_status map_descriptor(mapping *file, const char *path, int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) return file_fail("read", path);
    if (!S_ISREG(status.st_mode))
        return FAIL(PLI_ERROR_IO, "cannot read %s: it is %s", path,
                    S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
    if (status.st_size == 0) return PLI_OK;
    void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED) return file_fail("map", path);
    *file = (mapping){bytes, (size_t)status.st_size, true};
    return PLI_OK;
}

pli_status mapping_open(mapping *file, const char *path) {
    *file = (mapping){.bytes = ""};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang */
    if (descriptor < 0) return file_fail("read", path);
    pli_status status = map_descriptor(file, path, descriptor);
    close(descriptor);
    return status;
}

void mapping_close(mapping *file) {
    if (file->is_mapped) munmap((void *)file->bytes, file->length);
    *file = (mapping){0};
}

void mapping_evict(const mapping *file, size_t begin, size_t end) {
    if (!file->is_mapped || begin == end) return;
    /* Reading may have mapped whole huge pages, so the range is widened to them. Neighbouring bytes
     * are evicted too, and fault back in when they are read. */
    const size_t huge = 2 << 20;
    begin = begin / huge * huge;
    end = (end + huge - 1) / huge * huge;
    madvise((char *)file->bytes + begin, (end < file->length ? end : file->length) - begin,
            MADV_DONTNEED);
}

const char *mapping_other_format(const mapping *file, const char *otherwise) {
    static const struct {
        const char *start, *cause;
    } formats[] = {
        {"version https://git-lfs", "it is a Git LFS pointer; `git lfs pull` fetches the weights"},
        {"GGUF", "it is a GGUF file"},
        {"PK\3\4", "it is a zip archive, such as PyTorch saves"},
        {"tjgg", "it is a GGML file, the format that GGUF replaced"},
        {"<!", "it is a web page"},
    };
    for (int i = 0; i < COUNT_OF(formats); i++) {
        size_t length = strlen(formats[i].start);
        if (length <= file->length && memcmp(file->bytes, formats[i].start, length) == 0)
            return formats[i].cause;
    }
    return otherwise;
}
