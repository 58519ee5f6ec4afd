/* The only library that links MPI. It is embedded in Pliant and loaded only for a job of several
 * ranks, so Pliant itself runs where there is no MPI. */
#ifndef PLIANT_NN_DISTRIBUTED_MPI_BRIDGE_H
#define PLIANT_NN_DISTRIBUTED_MPI_BRIDGE_H

#include "pliant_ranks.h"

/* The bridge links nothing of Pliant's, so it is given pli_fail, mem_resize and mem_free. */
typedef struct {
    pli_status (*fail)(pli_status status, const char *format, ...);
    void *(*resize)(void *block, size_t count, size_t item_bytes);
    void (*release)(void *block);
} bridge_host;

/* `handle` points to a communicator's Fortran handle, or is NULL for MPI_COMM_WORLD. */
typedef pli_status bridge_function(const int *handle, const bridge_host *host,
                                   pli_transport *transport);

#define BRIDGE_FUNCTION "pliant_mpi_transport"

#endif
