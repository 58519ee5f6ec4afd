/* Bump allocation from a chain of blocks. */
#include "base/arena.h"

#include "base/memory.h"
#include "base/poison.h"

#include <string.h>

enum { BLOCK_BYTES = 32 << 10, ALIGNMENT = 16, FIRST_CAPACITY = 4 };

struct arena_block {
    struct arena_block *previous;
    _Alignas(ALIGNMENT) char bytes[];
};

static void *out_of_memory(arena *memory, size_t bytes) {
    mem_fail(bytes);
    if (memory->escape) longjmp(*memory->escape, 1);
    return NULL;
}

static void *poison_padding(char *start, size_t used, size_t room) {
    if (room > used) ASAN_POISON_MEMORY_REGION(start + used, room - used);
    return start;
}

void *arena_alloc(arena *memory, size_t count, size_t item_bytes) {
    size_t bytes;
    if (__builtin_mul_overflow(count, item_bytes, &bytes) || bytes > SIZE_MAX / 2)
        return out_of_memory(memory, SIZE_MAX);
    bytes = bytes ? (bytes + POISONING + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : ALIGNMENT;
    if (bytes > memory->left) {
        size_t room = bytes > BLOCK_BYTES ? bytes : BLOCK_BYTES;
        struct arena_block *block = mem_zeroed(1, sizeof *block + room);
        if (!block) return out_of_memory(memory, room);
        block->previous = memory->blocks;
        memory->blocks = block;
        if (room == bytes) return poison_padding(block->bytes, count * item_bytes, bytes);
        memory->next = block->bytes;
        memory->left = room;
    }
    void *result = poison_padding(memory->next, count * item_bytes, bytes);
    memory->next += bytes;
    memory->left -= bytes;
    return result;
}

void *arena_copy(arena *memory, const void *source, size_t bytes) {
    void *copy = arena_alloc(memory, bytes, 1);
    return copy && bytes ? memcpy(copy, source, bytes) : copy;
}

char *arena_string(arena *memory, const char *string) {
    return arena_copy(memory, string, strlen(string) + 1);
}

void arena_free(arena *memory) {
    for (struct arena_block *block = memory->blocks, *previous; block; block = previous) {
        previous = block->previous;
        mem_free(block);
    }
    *memory = (arena){0};
}

bool arena_grow(arena *memory, void *items_pointer, int count, int *capacity, size_t item_bytes) {
    if (count < *capacity) return true;
    if (count > INT32_MAX / 2) return out_of_memory(memory, SIZE_MAX) != NULL;
    int grown = count ? 2 * count : FIRST_CAPACITY;
    void *old, *items = arena_alloc(memory, (size_t)grown, item_bytes);
    if (!items) return false;
    memcpy(&old, items_pointer, sizeof old);
    if (count) memcpy(items, old, (size_t)count * item_bytes);
    memcpy(items_pointer, &items, sizeof items);
    *capacity = grown;
    return true;
}
