/* Which files some paths stand for, and what a file's name says about it. */
#ifndef PLIANT_LM_DATA_READERS_SHARDS_H
#define PLIANT_LM_DATA_READERS_SHARDS_H

#include "base/arena.h"
#include "pliant_lm.h"

typedef VEC(const char *) shard_list;

/* Lists the files in the order to read them: the paths' own, and within a folder the natural one,
 * with 2 before 10. Fails where they would be a mixture, or part of a data set is missing. */
pli_status shards_list(shard_list *shards, const char *const *paths, size_t count,
                       const pli_data_options *options, arena *memory);

/* Whether the name has one of these endings, such as ".csv .tsv", before any of compression. */
bool shard_ends_in(const char *name, const char *endings);

bool shard_is_named_packed(const char *name);

/* PLI_DATA_DEFAULT if the name says nothing. */
pli_data_format shard_format(const char *name);

#endif
