/* Collective operations, built on a transport's point-to-point messages. */
#include "nn/distributed/communicator.h"

#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/pool.h"
#include "base/scalar.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

/* What each rank sends to all the others at the start of a collective call. */
typedef struct {
    int32_t call, status;
    uint64_t message; /* a hash of the error message, after a failure */
    uint64_t digests[MAX_INVARIANTS];
} ballot;

enum { NOBODY = -1 };

struct pli_communicator {
    pli_transport transport;
    pid_t process; /* a forked child does not count as this rank */
    int threads;
    int departed; /* the first rank that has left, or NOBODY */
    bool broken;
    char fault[ERROR_MESSAGE_BYTES]; /* the transport's error message */
    ballot ballots[];
};

static const char *const call_names[CALL_COUNT] = {[CALL_JOIN] = "joining",
                                                   [CALL_LEAVE] = "leaving",
                                                   [CALL_AGREE] = "agreeing",
                                                   [CALL_SUM] = "summing",
                                                   [CALL_BROADCAST] = "broadcasting",
                                                   [CALL_STEP] = "ending a step",
                                                   [CALL_SAVE] = "saving",
                                                   [CALL_LOAD] = "loading"};

int pli_communicator_rank(const pli_communicator *communicator) {
    return communicator ? communicator->transport.rank : 0;
}

int pli_communicator_ranks(const pli_communicator *communicator) {
    return communicator ? communicator->transport.ranks : 1;
}

int pli_communicator_threads(const pli_communicator *communicator) {
    const char *setting = getenv("PLIANT_THREADS");
    bool chosen = (setting && *setting) || host_settings().threads;
    return communicator && !chosen ? communicator->threads : 0;
}

bool pli_communicator_is_broken(const pli_communicator *communicator) {
    return communicator && communicator->broken;
}

static uint64_t hash_text(const char *text) { return XXH3_64bits(text, strlen(text)); }

/* ---- Transfers ---- */

static void note_outcome(pli_communicator *ranks, pli_status status) {
    if (status == PLI_OK) return;
    ranks->broken = true;
    snprintf(ranks->fault, sizeof ranks->fault, "%s", pli_last_error());
}

void ranks_send(pli_communicator *ranks, int to, const void *bytes, size_t length) {
    if (length && !ranks->broken)
        note_outcome(ranks, ranks->transport.send(ranks->transport.context, to, bytes, length));
}

void ranks_receive(pli_communicator *ranks, int from, void *bytes, size_t length) {
    if (length && !ranks->broken)
        note_outcome(ranks,
                     ranks->transport.receive(ranks->transport.context, from, bytes, length));
}

void ranks_broadcast(pli_communicator *ranks, int from, void *bytes, size_t length) {
    int own = ranks->transport.rank, count = ranks->transport.ranks;
    if (from != own) ranks_receive(ranks, from, bytes, length);
    for (int i = 1; from == own && i < count; i++)
        ranks_send(ranks, (own + i) % count, bytes, length);
}

void ranks_all_gather(pli_communicator *ranks, void *items, size_t item_bytes) {
    for (int from = 0; from < ranks->transport.ranks; from++)
        ranks_broadcast(ranks, from, (char *)items + (size_t)from * item_bytes, item_bytes);
}

pli_status ranks_progress(pli_communicator *ranks, bool wait, bool *done) {
    if (!ranks->broken)
        note_outcome(ranks, ranks->transport.progress(ranks->transport.context, wait, done));
    if (!ranks->broken) return PLI_OK;
    return FAIL(PLI_ERROR_IO, "rank %d has lost touch with the others: %s", ranks->transport.rank,
                ranks->fault);
}

pli_status ranks_wait(pli_communicator *ranks) { return ranks_progress(ranks, true, &(bool){0}); }

/* ---- Votes ---- */

/* Fails with the error of rank `first`, and names that rank unless all have the same error. */
static pli_status share_failure(pli_communicator *ranks, int first) {
    const ballot *failed = &ranks->ballots[first];
    bool unanimous = true;
    for (int i = 0; i < ranks->transport.ranks; i++)
        unanimous &= ranks->ballots[i].status == failed->status &&
                     ranks->ballots[i].message == failed->message;
    char message[ERROR_MESSAGE_BYTES] = {0};
    snprintf(message, sizeof message, "%s", pli_last_error());
    if (unanimous) return pli_fail((pli_status)failed->status, "%s", message);
    ranks_broadcast(ranks, first, message, sizeof message);
    TRY(ranks_wait(ranks));
    return pli_fail((pli_status)failed->status, "rank %d: %s", first, message);
}

static pli_status compare_ballots(const pli_communicator *ranks, int invariant_count,
                                  const invariant *invariants) {
    const ballot *ballots = ranks->ballots;
    for (int i = 1; i < ranks->transport.ranks; i++)
        if (ballots[i].call != ballots->call)
            return FAIL(PLI_ERROR_ARGUMENT, "rank 0 is %s while rank %d is %s",
                        call_names[(unsigned)ballots->call % CALL_COUNT], i,
                        call_names[(unsigned)ballots[i].call % CALL_COUNT]);
    for (int which = 0; which < invariant_count; which++)
        for (int i = 1; i < ranks->transport.ranks; i++)
            if (ballots[i].digests[which] != ballots->digests[which])
                return FAIL(PLI_ERROR_ARGUMENT, "ranks 0 and %d differ in %s", i,
                            invariants[which].what);
    return PLI_OK;
}

static pli_status cast_ballots(pli_communicator *ranks, ballot own) {
    ranks->ballots[ranks->transport.rank] = own;
    ranks_all_gather(ranks, ranks->ballots, sizeof own);
    TRY(ranks_wait(ranks));
    for (int i = ranks->transport.ranks - 1; i >= 0; i--)
        if (ranks->ballots[i].call == CALL_LEAVE) ranks->departed = i;
    return PLI_OK;
}

pli_status ranks_vote(pli_communicator *ranks, collective_call call, pli_status status,
                      int invariant_count, const invariant *invariants) {
    if (pli_communicator_ranks(ranks) == 1) return status;
    if (ranks->process != getpid())
        return FAIL(PLI_ERROR_ARGUMENT, "a forked process cannot speak for rank %d",
                    ranks->transport.rank);
    ballot own = {call, status, status == PLI_OK ? 0 : hash_text(pli_last_error()), {0}};
    for (int i = 0; i < invariant_count; i++) own.digests[i] = invariants[i].digest;
    if (ranks->departed == NOBODY) TRY(cast_ballots(ranks, own));
    if (ranks->departed != NOBODY)
        return status != PLI_OK ? status
                                : FAIL(PLI_ERROR_IO, "rank %d has left while rank %d is %s",
                                       ranks->departed, ranks->transport.rank, call_names[call]);
    for (int i = 0; i < ranks->transport.ranks; i++)
        if (ranks->ballots[i].status != PLI_OK) return share_failure(ranks, i);
    return compare_ballots(ranks, invariant_count, invariants);
}

pli_status pli_communicator_agree(pli_communicator *communicator, pli_status status) {
    return ranks_vote(communicator, CALL_AGREE, status, 0, NULL);
}

/* ---- Sums and broadcasts ---- */

static pli_status add_up(pli_communicator *ranks, size_t count, double *values, double *all) {
    memcpy(all + (size_t)ranks->transport.rank * count, values, count * sizeof *values);
    ranks_all_gather(ranks, all, count * sizeof *all);
    TRY(ranks_wait(ranks));
    memcpy(values, all, count * sizeof *values);
    for (size_t rank = 1; rank < (size_t)ranks->transport.ranks; rank++)
        for (size_t i = 0; i < count; i++) values[i] += all[rank * count + i];
    return PLI_OK;
}

pli_status pli_communicator_sum(pli_communicator *communicator, int count, double *values) {
    size_t ranks = (size_t)pli_communicator_ranks(communicator);
    pli_status status = PLI_OK;
    double *all = NULL;
    if (count < 0 || (count && !values))
        status =
            FAIL(PLI_ERROR_ARGUMENT, "cannot sum %d values%s", count, values ? "" : " at NULL");
    else if (ranks > 1 && count && !(all = mem_resize(NULL, ranks * (size_t)count, sizeof *all)))
        status = PLI_ERROR_MEMORY;
    status = ranks_vote(communicator, CALL_SUM, status,
                        INVARIANTS({"how many values they sum", (uint64_t)count}));
    if (status == PLI_OK && all) status = add_up(communicator, (size_t)count, values, all);
    mem_free(all);
    return status;
}

pli_status pli_communicator_broadcast(pli_communicator *communicator, int from, void *bytes,
                                      size_t length) {
    int ranks = pli_communicator_ranks(communicator);
    pli_status status = PLI_OK;
    if (from < 0 || from >= ranks)
        status = FAIL(PLI_ERROR_ARGUMENT, "rank %d is outside 0 to %d", from, ranks - 1);
    if (length && !bytes) status = FAIL(PLI_ERROR_ARGUMENT, "the bytes to broadcast are NULL");
    TRY(ranks_vote(communicator, CALL_BROADCAST, status,
                   INVARIANTS({"which rank broadcasts", (uint64_t)from},
                              {"the length of a broadcast", length})));
    if (ranks == 1) return PLI_OK;
    ranks_broadcast(communicator, from, bytes, length);
    return ranks_wait(communicator);
}

/* ---- Joining and leaving ---- */

/* A hash that is equal for ranks that may use the same CPUs of one machine. */
static uint64_t hash_of_affinity(void) {
    struct {
        char machine[256];
        cpu_set_t cpus;
    } affinity = {0};
    gethostname(affinity.machine, sizeof affinity.machine);
    sched_getaffinity(0, sizeof affinity.cpus, &affinity.cpus);
    return XXH3_64bits(&affinity, sizeof affinity);
}

static pli_status join(pli_communicator *ranks) {
    enum { RELEASE, AFFINITY };
    ballot own = {CALL_JOIN,
                  .digests = {[RELEASE] = hash_text(PLI_VERSION), [AFFINITY] = hash_of_affinity()}};
    TRY(cast_ballots(ranks, own));
    int sharing = 0;
    for (int i = 0; i < ranks->transport.ranks; i++) {
        if (ranks->ballots[i].status != PLI_OK)
            return FAIL(PLI_ERROR_MEMORY, "rank %d: out of memory while joining", i);
        sharing += ranks->ballots[i].digests[AFFINITY] == own.digests[AFFINITY];
    }
    if (sharing > 1) ranks->threads = (int)int_max(1, available_cpus() / sharing);
    return compare_ballots(ranks, INVARIANTS({"their release of Pliant", own.digests[RELEASE]}));
}

/* A rank with no room for the ballots still votes, with one other rank at a time, or they would all
 * wait for it. Every such rank goes in ascending order, so no two wait for each other. */
static void refuse_to_join(const pli_transport *transport) {
    pli_communicator ranks = {.transport = *transport};
    ballot own = {CALL_JOIN, .status = PLI_ERROR_MEMORY}, ignored;
    for (int peer = 0; peer < transport->ranks; peer++) {
        if (peer == transport->rank) continue;
        ranks_send(&ranks, peer, &own, sizeof own);
        ranks_receive(&ranks, peer, &ignored, sizeof ignored);
        ranks_wait(&ranks);
    }
}

static pli_status check_transport(const pli_transport *transport) {
    if (transport->rank < 0 || transport->rank >= transport->ranks)
        return FAIL(PLI_ERROR_ARGUMENT, "there is no rank %d among %d", transport->rank,
                    transport->ranks);
    if (transport->ranks > 1 && !(transport->send && transport->receive && transport->progress))
        return FAIL(PLI_ERROR_ARGUMENT, "a transport needs send, receive and progress");
    return PLI_OK;
}

pli_communicator *pli_communicator_new(const pli_transport *transport) {
    pli_transport chosen;
    if (options_read(&chosen, sizeof chosen, transport, "pli_transport") ||
        check_transport(&chosen))
        return NULL;
    pli_communicator *ranks = mem_zeroed(1, sizeof *ranks + (size_t)chosen.ranks * sizeof(ballot));
    if (ranks) {
        ranks->transport = chosen;
        ranks->process = getpid();
        ranks->departed = NOBODY;
        if (chosen.ranks == 1 || join(ranks) == PLI_OK) return ranks;
    } else {
        refuse_to_join(&chosen);
    }
    if (chosen.close) chosen.close(chosen.context);
    mem_free(ranks);
    return NULL;
}

void pli_communicator_free(pli_communicator *communicator) {
    if (!communicator) return;
    const pli_transport *transport = &communicator->transport;
    if (communicator->process == getpid()) {
        if (transport->ranks > 1 && communicator->departed == NOBODY && !communicator->broken)
            cast_ballots(communicator, (ballot){.call = CALL_LEAVE});
        if (transport->close) transport->close(transport->context);
    }
    mem_free(communicator);
}
