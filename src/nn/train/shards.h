/* Converting between a sharded optimizer's parts and the whole moments of a checkpoint. */
#ifndef PLIANT_NN_TRAIN_SHARDS_H
#define PLIANT_NN_TRAIN_SHARDS_H

#include "nn/files/checksummed_file.h"
#include "nn/train/train_state.h"

/* Starts as {0}. */
typedef struct {
    char *mapping;
    size_t bytes;
} gathered_shards;

/* Gathers the moments on rank 0, and points the tensors in its list at them. They are mapped from
 * an unlinked file beside `path`, since they may not fit in one rank's memory. The call is
 * collective, but it may fail on rank 0 alone. */
pli_status shards_gather(gathered_shards *whole, const pli_train_state *state, const char *path,
                         tensor_list *all);
void shards_release(gathered_shards *whole);

/* Copies this rank's parts from a file that has been checked already. */
void shards_restore(const pli_train_state *state, const pli_tensor_file *file);

#endif
