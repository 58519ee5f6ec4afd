/* Data parallelism: each rank has a replica of the train state, and each step keeps them equal.
 *
 * Each gradient is cut into one part for each rank. A rank receives the other ranks' terms of its
 * own parts, and adds them in a fixed order (a reduce-scatter). It then sends the sums to all (an
 * all-gather). With a sharded optimizer, it updates its parts of the weights and sends those
 * instead. */
#ifndef PLIANT_NN_TRAIN_REPLICA_H
#define PLIANT_NN_TRAIN_REPLICA_H

#include "nn/distributed/communicator.h"
#include "nn/train/train_state.h"

/* A step's program exchanges the gradients from the last parameter to the first, the order in which
 * the backward pass tends to finish them. It then exchanges these f64 scalars. */
enum { TOTAL_LOSS, TOTAL_TARGETS, TOTAL_SQUARES /* of all gradients */, TOTAL_COUNT };

/* A range of a tensor's elements, in row-major order. */
typedef struct {
    int64_t first, count;
} element_range;

element_range part_of_rank(const pli_train_state *state, const parameter *item, int rank);

/* The elements that this rank updates, and has moments for. */
element_range updated_part(const pli_train_state *state, const parameter *item);

/* Call this before a step's program runs. It fills in the handler for the program's exchange. */
pli_status replica_prepare(const pli_train_state *state, bool ends_step,
                           pli_exchange_handler *handler);

/* Call this after every attempt to end a step, even a failed one. Returns the status that the ranks
 * agree on. */
pli_status replica_conclude(pli_train_state *state, pli_status status, bool applied);

replica *replica_new(void);
void replica_free(replica *r);

/* ranks_vote on the state's parameters, optimizer, hyperparameters and counters. */
pli_status replica_vote(const pli_train_state *state, collective_call call, pli_status status);

#endif
