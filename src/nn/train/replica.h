/* A train state as one rank's copy, which each step keeps equal to the others'.
 *
 * Each gradient is cut into one part for each rank. A rank receives the others' terms of its own
 * parts, and adds them in a fixed order. It then sends the sums to all; or, with a sharded
 * optimizer, updates those parts of the weights and sends them. */
#ifndef PLIANT_NN_TRAIN_REPLICA_H
#define PLIANT_NN_TRAIN_REPLICA_H

#include "nn/distributed/communicator.h"
#include "nn/train/train_state.h"

/* A step's program exchanges the gradients, from the last parameter's to the first's, which is how
 * the backward pass tends to finish them. These f64 scalars follow. */
enum { TOTAL_LOSS, TOTAL_TARGETS, TOTAL_SQUARES /* of all gradients */, TOTAL_COUNT };

/* In row-major order. */
typedef struct {
    int64_t first, count;
} element_range;

element_range part_of_rank(const pli_train_state *state, const parameter *item, int rank);

/* What this rank updates, and has moments for. */
element_range updated_part(const pli_train_state *state, const parameter *item);

/* Before the program of a step runs: gives the handler for its exchange. */
pli_status replica_prepare(const pli_train_state *state, bool ends_step,
                           pli_exchange_handler *handler);

/* After every call that ends a step, however far it got. Returns the status of all ranks. */
pli_status replica_conclude(pli_train_state *state, pli_status status, bool applied);

replica *replica_new(void);
void replica_free(replica *r);

/* ranks_vote on the state's parameters, optimizer, hyperparameters and counters. */
pli_status replica_vote(const pli_train_state *state, collective_call call, pli_status status);

#endif
