/* Allocates tensors from anonymous mappings, with huge pages where the system allows. */
#include "base/pages.h"

#include "base/host.h"
#include "base/memory.h"
#include "base/poison.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GUARD_BYTES = POISONING ? 256 : 1 }; /* so that an empty block has its own address */
enum { RESERVATION_BYTES = 64 << 20, SMALL_PAGES_BYTES = 2 << 20, HUGE_PAGE = 2 << 20 };

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static size_t footprint(size_t bytes) {
    return (bytes + GUARD_BYTES + page_bytes() - 1) / page_bytes() * page_bytes();
}

static bool reserve(page_source *source, size_t needed) {
    /* A source's first blocks keep to small pages, so that a small program stays small. */
    bool small = !source->next && needed <= SMALL_PAGES_BYTES;
    size_t bytes = small ? SMALL_PAGES_BYTES : needed + RESERVATION_BYTES;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return false;
    if (!small) madvise(start, bytes, MADV_HUGEPAGE);
    page_source_close(source);
    *source = (page_source){start, bytes};
    return true;
}

/* Allocates from the application's allocator. The pointer that it returned is saved just before the
 * aligned block. */
static void *from_host(size_t bytes) {
    char *given = mem_zeroed(1, bytes + page_bytes() + sizeof given);
    if (!given) return NULL;
    char *block = given + sizeof given;
    block += -(uintptr_t)block % page_bytes();
    memcpy(block - sizeof given, &given, sizeof given);
    return block;
}

static void *from_source(page_source *source, size_t bytes) {
    size_t needed = footprint(bytes);
    if (!mem_admit(bytes) || (needed > source->left && !reserve(source, needed))) {
        mem_fail(bytes);
        return NULL;
    }
    char *block = source->next;
    source->next += needed;
    source->left -= needed;
    ASAN_POISON_MEMORY_REGION(block + bytes, needed - bytes);
    return block;
}

void *pages_alloc(page_source *source, size_t bytes) {
    void *block = host_settings().reallocate ? from_host(bytes) : from_source(source, bytes);
    if (block) mem_count_held((int64_t)bytes);
    return block;
}

void pages_free(void *block, size_t bytes) {
    if (!block) return;
    mem_count_held(-(int64_t)bytes);
    if (host_settings().reallocate) {
        mem_free(((void **)block)[-1]);
        return;
    }
    ASAN_UNPOISON_MEMORY_REGION((char *)block + bytes, footprint(bytes) - bytes);
    munmap(block, footprint(bytes));
}

void *pages_extend(page_source *source, void *block, size_t bytes, size_t new_bytes) {
    if (bytes <= SMALL_PAGES_BYTES || host_settings().reallocate || !mem_fits(new_bytes - bytes))
        return NULL;
    /* Huge pages stay whole only if they move by a multiple of their size. */
    const size_t needed = footprint(new_bytes);
    if (needed + HUGE_PAGE > source->left && !reserve(source, needed + HUGE_PAGE)) return NULL;
    const size_t skipped = ((uintptr_t)block - (uintptr_t)source->next) % HUGE_PAGE;
    char *place = source->next + skipped;
    if (skipped) munmap(source->next, skipped);
    *source = (page_source){place + needed, source->left - skipped - needed};
    if (mremap(block, footprint(bytes), needed, MREMAP_MAYMOVE | MREMAP_FIXED, place) != place)
        return NULL;
    ASAN_UNPOISON_MEMORY_REGION((char *)block + bytes, footprint(bytes) - bytes);
    ASAN_POISON_MEMORY_REGION(place + new_bytes, needed - new_bytes);
    mem_count_held((int64_t)(new_bytes - bytes));
    return place;
}

void page_source_close(page_source *source) {
    if (source->left) munmap(source->next, source->left);
    *source = (page_source){0};
}

void pages_discard(void *block, size_t bytes) {
    if (!host_settings().reallocate)
        madvise(block, bytes / page_bytes() * page_bytes(), MADV_DONTNEED);
}
