/* Votes and transfers among ranks. Every collective call begins with a vote, in which the ranks
 * compare their calls and statuses. Ranks that disagree find out before any of them waits for bytes
 * that will never come. */
#ifndef PLIANT_NN_DISTRIBUTED_COMMUNICATOR_H
#define PLIANT_NN_DISTRIBUTED_COMMUNICATOR_H

#include "pliant_ranks.h"

typedef enum {
    CALL_JOIN,
    CALL_LEAVE,
    CALL_AGREE,
    CALL_SUM,
    CALL_BROADCAST,
    CALL_STEP,
    CALL_SAVE,
    CALL_LOAD,
    CALL_COUNT
} collective_call;

enum { MAX_INVARIANTS = 6 };

/* Something that must be the same on every rank. */
typedef struct {
    const char *what; /* its name in the message "ranks 0 and 1 differ in ..." */
    uint64_t digest;
} invariant;

#define INVARIANTS(...) PLI_LIST_OF(invariant, __VA_ARGS__)

/* Returns PLI_OK on every rank, or an error on every rank. `status` is this rank's so far. */
pli_status ranks_vote(pli_communicator *ranks, collective_call call, pli_status status,
                      int invariant_count, const invariant *invariants);

/* These begin a transfer, unless it is empty. The next progress or wait reports a failure. */
void ranks_send(pli_communicator *ranks, int to, const void *bytes, size_t length);
void ranks_receive(pli_communicator *ranks, int from, void *bytes, size_t length);
void ranks_broadcast(pli_communicator *ranks, int from, void *bytes, size_t length);

/* `items` has one item for each rank. Begins to send this rank's, and to receive the others. */
void ranks_all_gather(pli_communicator *ranks, void *items, size_t item_bytes);

pli_status ranks_progress(pli_communicator *ranks, bool wait, bool *done);
pli_status ranks_wait(pli_communicator *ranks);

#endif
