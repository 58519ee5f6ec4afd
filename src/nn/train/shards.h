/* Between a sharded optimizer's parts and the whole moments of a checkpoint. */
#ifndef PLIANT_NN_TRAIN_SHARDS_H
#define PLIANT_NN_TRAIN_SHARDS_H

#include "nn/files/sealed_file.h"
#include "nn/train/train_state.h"

/* Starts as {0}. */
typedef struct {
    char *mapping;
    size_t bytes;
} gathered_shards;

/* Collective, but a failure may be rank 0's alone. Gives data to the moments in rank 0's list. They
 * lie in a nameless file beside `path`, since the point of sharding is that they may not fit in
 * one rank's memory. */
pli_status shards_gather(gathered_shards *whole, const pli_train_state *state, const char *path,
                         contents *all);
void shards_release(gathered_shards *whole);

/* From a file that has been checked. */
void shards_restore(const pli_train_state *state, const pli_tensor_file *file);

#endif
