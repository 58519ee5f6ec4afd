/* Zeroed memory that is freed all at once, and growable arrays in it. */
#ifndef PLIANT_BASE_ARENA_H
#define PLIANT_BASE_ARENA_H

#include "pliant.h"

#include <setjmp.h>

/* Initialise with {0}. If `escape` is set, a failed allocation longjmps there instead of returning
 * NULL. The compiler's passes own nothing but arena memory, so they then need no checks. */
typedef struct {
    struct arena_block *blocks;
    char *next;
    size_t left;
    jmp_buf *escape;
} arena;

void *arena_alloc(arena *memory, size_t count, size_t item_bytes);
void *arena_copy(arena *memory, const void *source, size_t bytes);
char *arena_string(arena *memory, const char *string);
void arena_free(arena *memory);

#define ARENA_NEW(memory, type, count) ((type *)arena_alloc(memory, (size_t)(count), sizeof(type)))

#define VEC(type)            \
    struct {                 \
        type *items;         \
        int count, capacity; \
    }

/* Appends an item; false if memory ran out. */
#define VEC_PUSH(memory, vec, ...)                                            \
    (arena_grow(memory, &(vec)->items, (vec)->count, &(vec)->capacity,        \
                sizeof(__typeof__(*(vec)->items)))                            \
         ? ((vec)->items[(vec)->count] = (__VA_ARGS__), (vec)->count++, true) \
         : false)

bool arena_grow(arena *memory, void *items_pointer, int count, int *capacity, size_t item_bytes);

#endif
