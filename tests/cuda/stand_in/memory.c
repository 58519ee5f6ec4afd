/* The stand-in's memory. Device memory is one mapping, which is inaccessible unless a stream is
 * running. No address is used twice. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { UNIT = 64 << 10, ALIGNMENT = 256, MOST_POISONED = 64 << 20, MOST_PINNED = 256 };
static const size_t SPACE = (size_t)256 << 30;

typedef struct {
    char *begin, *end;
} block;

static char *space;
static size_t units_used;
static block *blocks; /* for each unit, the live block that it holds part of */
static block pinned[MOST_PINNED];

static void *reserve(size_t bytes, int protection) {
    void *start = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(start != MAP_FAILED);
    return start;
}

bool is_device_memory(const void *address) {
    return space && (uintptr_t)address - (uintptr_t)space < SPACE;
}

static block *block_at(const void *address) {
    return &blocks[((const char *)address - space) / UNIT];
}

void expect_live(const void *address, size_t bytes, const char *user) {
    if (!is_device_memory(address)) fault("%s: %p is not device memory", user, address);
    const block *holder = block_at(address);
    if ((const char *)address < holder->begin || (const char *)address + bytes > holder->end)
        fault("%s: %zu bytes at %p are outside the block from %p to %p", user, bytes, address,
              (void *)holder->begin, (void *)holder->end);
}

void expose_device_memory(bool exposed) {
    EXPECT(!space ||
           !mprotect(space, units_used * UNIT, exposed ? PROT_READ | PROT_WRITE : PROT_NONE));
}

static size_t units_for(size_t bytes) { return (bytes + ALIGNMENT) / UNIT + 1; }

static bool admit(size_t bytes) {
    EXPECT(bytes > 0 && !is_capturing());
    if (stand_in.allocations_left == 0) return false;
    stand_in.allocations_left -= stand_in.allocations_left > 0;
    stand_in.allocations++;
    return true;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    IN_CONTEXT();
    if (!admit(bytes) || bytes > (size_t)stand_in.capacity ||
        stand_in.live_bytes + (int64_t)bytes > stand_in.capacity)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (!space) {
        space = reserve(SPACE, PROT_NONE);
        blocks = reserve(SPACE / UNIT * sizeof *blocks, PROT_READ | PROT_WRITE);
    }
    char *start = space + units_used * UNIT;
    block made = {start + ALIGNMENT, start + ALIGNMENT + bytes};
    EXPECT((units_used + units_for(bytes)) * UNIT <= SPACE);
    for (size_t i = 0; i < units_for(bytes); i++) blocks[units_used++] = made;
    if (bytes > MOST_POISONED) {
        madvise(start, units_for(bytes) * UNIT, MADV_HUGEPAGE);
    } else {
        expose_device_memory(true);
        memset(made.begin, 0xff, bytes);
        expose_device_memory(false);
    }
    stand_in.live_bytes += (int64_t)bytes;
    *address = (uintptr_t)made.begin;
    return CUDA_SUCCESS;
}

static char *pointer_to(CUdeviceptr address) {
    char *pointer;
    memcpy(&pointer, &address, sizeof pointer);
    return pointer;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    IN_CONTEXT();
    char *begin = pointer_to(address);
    EXPECT(!is_capturing() && is_device_memory(begin) && block_at(begin)->begin == begin);
    size_t bytes = (size_t)(block_at(begin)->end - begin);
    memset(block_at(begin), 0, units_for(bytes) * sizeof(block));
    madvise(begin - ALIGNMENT, units_for(bytes) * UNIT, MADV_DONTNEED);
    stand_in.live_bytes -= (int64_t)bytes;
    return CUDA_SUCCESS;
}

/* ---- Pinned memory ---- */

static block *pinned_at(const void *address) {
    for (block *each = pinned; each < pinned + MOST_PINNED; each++)
        if (address ? each->begin <= (const char *)address && (const char *)address < each->end
                    : !each->begin)
            return each;
    return NULL;
}

bool is_pinned(const void *address, size_t bytes) {
    const block *holder = pinned_at(address);
    EXPECT(address && (!holder || (const char *)address + bytes <= holder->end));
    return holder;
}

CUresult cuMemAllocHost_v2(void **address, size_t bytes) {
    IN_CONTEXT();
    block *vacant = pinned_at(NULL);
    if (!admit(bytes) || !vacant) return CUDA_ERROR_OUT_OF_MEMORY;
    vacant->begin = *address = reserve(bytes, PROT_READ | PROT_WRITE);
    vacant->end = vacant->begin + bytes;
    memset(vacant->begin, 0xa5, bytes < MOST_POISONED ? bytes : MOST_POISONED);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
    IN_CONTEXT();
    block *holder = pinned_at(address);
    EXPECT(!is_capturing() && address && holder && holder->begin == address);
    munmap(address, (size_t)(holder->end - holder->begin));
    *holder = (block){0};
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *asked, void **answers,
                                CUdeviceptr address) {
    IN_CONTEXT();
    const char *data = pointer_to(address);
    int type = is_device_memory(data) && block_at(data)->begin ? CU_MEMORYTYPE_DEVICE
                                                               : data && pinned_at(data);
    for (unsigned i = 0; i < count; i++) {
        EXPECT(asked[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ||
               asked[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        *(int *)answers[i] = asked[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : type ? 0 : -2;
    }
    return CUDA_SUCCESS;
}

/* ---- Copies. Only one from or to pageable memory does anything before its stream runs. ---- */

typedef struct {
    char *to;
    const char *from; /* NULL to fill */
    size_t bytes;
    int value;
    bool to_device, from_device, owns_source;
} transfer;

static void run_transfer(const void *arguments) {
    const transfer *t = arguments;
    if (t->to_device) expect_live(t->to, t->bytes, "a copy's destination");
    if (t->from_device) expect_live(t->from, t->bytes, "a copy's source");
    EXPECT(!t->from || t->to + t->bytes <= t->from || t->from + t->bytes <= t->to);
    if (t->from)
        memcpy(t->to, t->from, t->bytes);
    else
        memset(t->to, t->value, t->bytes);
    if (t->owns_source) free((void *)t->from);
}

static CUresult begin_transfer(CUstream stream, transfer t) {
    EXPECT(!is_capturing() && t.bytes > 0);
    if (t.from && t.to_device != t.from_device) stand_in.copied_bytes += (int64_t)t.bytes;
    enqueue(stream, run_transfer, &t, sizeof t);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    EXPECT(!is_device_memory(from));
    bool is_staged = !is_pinned(from, bytes);
    if (is_staged) from = memcpy(zeroed(bytes), from, bytes);
    return begin_transfer(stream, (transfer){pointer_to(to), from, bytes, .to_device = true,
                                             .owns_source = is_staged});
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    EXPECT(!is_device_memory(to));
    begin_transfer(stream, (transfer){to, pointer_to(from), bytes, .from_device = true});
    return is_pinned(to, bytes) ? CUDA_SUCCESS : cuStreamSynchronize(stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    return begin_transfer(stream, (transfer){pointer_to(to), pointer_to(from), bytes,
                                             .to_device = true, .from_device = true});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    return begin_transfer(stream,
                          (transfer){pointer_to(to), NULL, bytes, value, .to_device = true});
}
