/* Which files some paths stand for, and what a file's name says about it. */
#ifndef PLIANT_LM_DATA_READERS_SHARDS_H
#define PLIANT_LM_DATA_READERS_SHARDS_H

#include "base/arena.h"
#include "pliant_lm.h"

typedef VEC(const char *) shard_list;

/* Lists the files in the order to read them: as given, and within a folder in natural order, with 2
 * before 10. Fails if they mix splits or formats, or if a shard is missing. */
pli_status shards_list(shard_list *shards, const char *const *paths, size_t count,
                       const pli_data_options *options, arena *memory);

/* Whether the name has one of these extensions, such as ".csv .tsv", before any ".gz" or the like.
 */
bool shard_has_extension(const char *name, const char *extensions);

bool shard_has_compressed_extension(const char *name);

/* PLI_DATA_DEFAULT if the name says nothing. */
pli_data_format shard_format(const char *name);

#endif
