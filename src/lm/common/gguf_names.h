/* The names of GGUF files. The parts of a split one are STEM-00001-of-00003.gguf and so on. */
#ifndef PLIANT_LM_COMMON_GGUF_NAMES_H
#define PLIANT_LM_COMMON_GGUF_NAMES_H

#include "base/arena.h"

typedef struct {
    size_t stem_length;
    int part, parts; /* from 1; both are 0 unless the name is that of a part */
} gguf_name;

/* Whether the name ends in .gguf, in upper or lower case. */
bool gguf_name_has_suffix(const char *name);

gguf_name gguf_name_parse(const char *name);

/* Given the name of one part, returns the name of another, or NULL if memory ran out. */
const char *gguf_name_of_part(arena *memory, const char *name, int part);

#endif
