/* A transport over MPI's standard calls. */
#include "nn/distributed/mpi/bridge.h"

#include <mpi.h>
#include <sched.h>
#include <time.h>

enum { LONGEST_MESSAGE = 1 << 30, NAP_NANOSECONDS = 200000, SPARE_REQUESTS = 64 };
static const double SPIN_SECONDS = 0.1;

typedef struct {
    MPI_Comm ranks; /* a duplicate, to keep our messages apart from the application's */
    MPI_Request *requests;
    int *finished;
    int count, capacity;
    bridge_host host;
} mpi_link;

static int open_links;
static bool started_here, has_failed;

static pli_status give_up(mpi_link *link, const char *cause) {
    for (int i = 0; i < link->count; i++) {
        if (link->requests[i] == MPI_REQUEST_NULL) continue;
        MPI_Cancel(&link->requests[i]);
        MPI_Request_free(&link->requests[i]);
    }
    link->count = 0;
    has_failed = true;
    return link->host.fail(PLI_ERROR_IO, "MPI: %s", cause);
}

static pli_status outcome(mpi_link *link, int code) {
    if (code == MPI_SUCCESS) return PLI_OK;
    char cause[MPI_MAX_ERROR_STRING] = "";
    MPI_Error_string(code, cause, &(int){0});
    return give_up(link, cause);
}

static bool reserve(mpi_link *link, size_t capacity) {
    MPI_Request *requests = link->host.resize(link->requests, capacity, sizeof(MPI_Request));
    if (requests) link->requests = requests;
    int *finished = requests ? link->host.resize(link->finished, capacity, sizeof(int)) : NULL;
    if (!finished) return false;
    link->finished = finished;
    link->capacity = (int)capacity;
    return true;
}

static MPI_Request *next_request(mpi_link *link) {
    if (link->count == link->capacity && !reserve(link, 2 * (size_t)link->capacity)) return NULL;
    link->requests[link->count] = MPI_REQUEST_NULL;
    return &link->requests[link->count++];
}

static pli_status begin(mpi_link *link, bool sends, int peer, char *bytes, size_t length) {
    for (size_t done = 0; done < length; done += LONGEST_MESSAGE) {
        int count = length - done < LONGEST_MESSAGE ? (int)(length - done) : LONGEST_MESSAGE;
        MPI_Request *request = next_request(link);
        if (!request) return give_up(link, "out of memory");
        int code = sends ? MPI_Isend(bytes + done, count, MPI_BYTE, peer, 0, link->ranks, request)
                         : MPI_Irecv(bytes + done, count, MPI_BYTE, peer, 0, link->ranks, request);
        if (code != MPI_SUCCESS) return outcome(link, code);
    }
    return PLI_OK;
}

static pli_status begin_send(void *link, int to, const void *bytes, size_t length) {
    return begin(link, true, to, (char *)bytes, length);
}

static pli_status begin_receive(void *link, int from, void *bytes, size_t length) {
    return begin(link, false, from, bytes, length);
}

/* MPI_Waitall would keep a core busy all the while that another rank compiles or saves. */
static pli_status progress(void *context, bool wait, bool *done) {
    mpi_link *link = context;
    for (double nap_at = MPI_Wtime() + SPIN_SECONDS; link->count;) {
        int finished;
        int code = MPI_Testsome(link->count, link->requests, &finished, link->finished,
                                MPI_STATUSES_IGNORE);
        if (code != MPI_SUCCESS) return outcome(link, code);
        if (finished == MPI_UNDEFINED)
            link->count = 0;
        else if (finished)
            nap_at = MPI_Wtime() + SPIN_SECONDS;
        else if (!wait)
            break;
        else if (MPI_Wtime() < nap_at)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    }
    *done = link->count == 0;
    return PLI_OK;
}

static bool has_ended(void) {
    int ended = 0;
    MPI_Finalized(&ended);
    return ended;
}

/* After a failure this skips MPI_Finalize, which would wait for ranks that may never call it.
 * Exiting without it ends the whole job. */
static void disconnect(mpi_link *link) {
    if (!has_failed && !has_ended()) {
        MPI_Comm_free(&link->ranks);
        if (started_here && open_links == 0) MPI_Finalize();
    }
    link->host.release(link->requests);
    link->host.release(link->finished);
}

static void close_link(void *context) {
    mpi_link *link = context;
    open_links--;
    disconnect(link);
    link->host.release(link);
}

static pli_status start(const int *handle, const bridge_host *host) {
    int started = 0;
    MPI_Initialized(&started);
    if (has_ended())
        return host->fail(PLI_ERROR_ARGUMENT, "MPI has ended, and cannot be started again");
    if (started) return PLI_OK;
    if (handle)
        return host->fail(PLI_ERROR_ARGUMENT,
                          "MPI has not been started, or not the MPI that Pliant was built with");
    started_here = MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &(int){0}) == MPI_SUCCESS;
    return started_here ? PLI_OK : host->fail(PLI_ERROR_IO, "MPI cannot be started");
}

static pli_status connect_ranks(mpi_link *link, const int *handle, pli_transport *transport) {
    MPI_Comm given = handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD;
    if (given == MPI_COMM_NULL || given == (MPI_Comm){0})
        return link->host.fail(PLI_ERROR_ARGUMENT, "the handle is not of an MPI communicator");
    int joins_two_groups = 0;
    MPI_Comm_test_inter(given, &joins_two_groups);
    if (joins_two_groups)
        return link->host.fail(
            PLI_ERROR_ARGUMENT,
            "an intercommunicator is two groups of ranks, not one; merge them first");
    int code = MPI_Comm_dup(given, &link->ranks);
    if (code == MPI_SUCCESS) code = MPI_Comm_set_errhandler(link->ranks, MPI_ERRORS_RETURN);
    if (code == MPI_SUCCESS) code = MPI_Comm_rank(link->ranks, &transport->rank);
    if (code == MPI_SUCCESS) code = MPI_Comm_size(link->ranks, &transport->ranks);
    return outcome(link, code);
}

/* Moves the link to the heap, with room for the transfers of a vote, so that a vote never fails
 * for want of memory. All ranks succeed, or none. */
static pli_status allocate(mpi_link *link, pli_transport *transport) {
    mpi_link *kept = reserve(link, 2 * (size_t)transport->ranks + SPARE_REQUESTS)
                         ? link->host.resize(NULL, 1, sizeof *kept)
                         : NULL;
    int own = kept ? transport->ranks : transport->rank, failed;
    pli_status status =
        outcome(link, MPI_Allreduce(&own, &failed, 1, MPI_INT, MPI_MIN, link->ranks));
    if (status == PLI_OK && failed < transport->ranks)
        status = link->host.fail(PLI_ERROR_MEMORY, "rank %d: out of memory while joining", failed);
    if (!kept || status != PLI_OK) {
        link->host.release(kept);
        disconnect(link);
        return status;
    }
    *kept = *link;
    transport->context = kept;
    open_links++;
    return PLI_OK;
}

PLI_API bridge_function pliant_mpi_transport;

pli_status pliant_mpi_transport(const int *handle, const bridge_host *host,
                                pli_transport *transport) {
    mpi_link link = {.host = *host};
    *transport = (pli_transport){sizeof *transport, .send = begin_send, .receive = begin_receive,
                                 .progress = progress, .close = close_link};
    pli_status status = start(handle, host);
    if (status == PLI_OK) status = connect_ranks(&link, handle, transport);
    return status == PLI_OK ? allocate(&link, transport) : status;
}
