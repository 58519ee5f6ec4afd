/* The hash map, which uses open addressing with linear probing. */
#include "base/map.h"

#include <string.h>
#include <xxhash.h>

enum { FIRST_CAPACITY = 16 };

struct map_entry {
    uint64_t hash;
    const void *key; /* NULL in a free entry */
    size_t key_bytes;
    void *value;
};

static struct map_entry *probe(const map *table, uint64_t hash, const void *key, size_t key_bytes) {
    for (size_t i = hash;; i++) {
        struct map_entry *entry = &table->entries[i & (table->capacity - 1)];
        if (!entry->key || (entry->hash == hash && entry->key_bytes == key_bytes &&
                            memcmp(entry->key, key, key_bytes) == 0))
            return entry;
    }
}

static bool grow(map *table, arena *memory) {
    map grown = {.count = table->count,
                 .capacity = table->capacity ? 2 * table->capacity : FIRST_CAPACITY};
    grown.entries = ARENA_NEW(memory, struct map_entry, grown.capacity);
    if (!grown.entries) return false;
    for (size_t i = 0; i < table->capacity; i++) {
        const struct map_entry *entry = &table->entries[i];
        if (entry->key) *probe(&grown, entry->hash, entry->key, entry->key_bytes) = *entry;
    }
    *table = grown;
    return true;
}

void *map_get(const map *table, const void *key, size_t key_bytes) {
    return table->count ? probe(table, XXH3_64bits(key, key_bytes), key, key_bytes)->value : NULL;
}

bool map_put(map *table, arena *memory, const void *key, size_t key_bytes, void *value) {
    if (2 * table->count >= table->capacity && !grow(table, memory)) return false;
    uint64_t hash = XXH3_64bits(key, key_bytes);
    struct map_entry *entry = probe(table, hash, key, key_bytes);
    if (!entry->key) {
        const void *copy = arena_copy(memory, key, key_bytes);
        if (!copy) return false;
        *entry = (struct map_entry){.hash = hash, .key = copy, .key_bytes = key_bytes};
        table->count++;
    }
    entry->value = value;
    return true;
}
