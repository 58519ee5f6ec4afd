/* A hash map from byte strings to pointers, kept in an arena. */
#ifndef PLIANT_BASE_MAP_H
#define PLIANT_BASE_MAP_H

#include "base/arena.h"

/* Initialise with {0}. */
typedef struct {
    struct map_entry *entries;
    size_t count, capacity;
} map;

void *map_get(const map *table, const void *key, size_t key_bytes);

/* Adds or replaces, copying the key. False if memory ran out. */
bool map_put(map *table, arena *memory, const void *key, size_t key_bytes, void *value);

#endif
