/* The processes, or ranks, that train one model together. See docs/reference/clusters.md.
 * Errors and option structs work as in pliant.h.
 *
 * A collective call is made by every rank, in the same order. It succeeds on all of them or on
 * none: if one rank is refused, is in another call, or has freed its communicator, the others get
 * an error that names it. */
#ifndef PLIANT_RANKS_H
#define PLIANT_RANKS_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Make one call at a time on a communicator, and with MPI one at a time over all those of the
 * process. A NULL communicator stands for this process alone. */
typedef struct pli_communicator pli_communicator;

/* All the ranks that mpirun or srun started. Collective. With no launcher, or with PLIANT_MPI=0, it
 * is this process alone, and needs no MPI. It starts MPI unless the application has; freeing the
 * last communicator then ends MPI, which cannot be started again. */
PLI_API pli_communicator *pli_communicator_world(void);

/* The ranks of the application's own intracommunicator, given as MPI_Comm_c2f(comm). Collective. It
 * makes a duplicate: free the result before MPI_Finalize. */
PLI_API pli_communicator *pli_communicator_from_mpi(int handle);

/* A custom way to carry bytes between ranks, in place of MPI. Messages from one rank to another
 * arrive in the order in which they were begun, and are never empty. A function that fails calls
 * pli_fail, and abandons every transfer. */
typedef struct {
    size_t size;
    int rank, ranks;
    /* These begin a transfer, and do not wait. It may use the bytes until `progress` says done. */
    pli_status (*send)(void *context, int to, const void *bytes, size_t length);
    pli_status (*receive)(void *context, int from, void *bytes, size_t length);
    /* Advances the transfers, and says whether all are done. With `wait` it returns when they
     * are. */
    pli_status (*progress)(void *context, bool wait, bool *done);
    void (*close)(void *context); /* may be NULL */
    void *context;
} pli_transport;

/* Collective. The struct is copied. Once its fields are found valid, the transport is closed even
 * if this fails. */
PLI_API pli_communicator *pli_communicator_new(const pli_transport *transport);

/* Waits until each other rank frees its own too, or makes a collective call, which then fails. */
PLI_API void pli_communicator_free(pli_communicator *communicator);

PLI_API int pli_communicator_rank(const pli_communicator *communicator); /* from 0 */
PLI_API int pli_communicator_ranks(const pli_communicator *communicator);

/* A thread count for a runner, model or step cache: this rank's share of the CPUs that it has in
 * common with other ranks. It is 0, which means the default, if no CPUs are shared, or if
 * PLIANT_THREADS or pli_host_set has chosen a count. */
PLI_API int pli_communicator_threads(const pli_communicator *communicator);

/* Whether the transport has failed. Errors are then no longer shared, and other ranks may hang. */
PLI_API bool pli_communicator_is_broken(const pli_communicator *communicator);

/* Collective: PLI_OK if every rank passes that, and else the status and message of the first that
 * does not. A rank that cannot make its next collective call passes its failure here instead, and
 * that call then fails on the others. */
PLI_API pli_status pli_communicator_agree(pli_communicator *communicator, pli_status status);

/* Collective: each value becomes its sum over the ranks, with the same bits on all. */
PLI_API pli_status pli_communicator_sum(pli_communicator *communicator, int count, double *values);

/* Collective: every rank gets the bytes of rank `from`. */
PLI_API pli_status pli_communicator_broadcast(pli_communicator *communicator, int from, void *bytes,
                                              size_t length);

#ifdef __cplusplus
}
#endif
#endif
