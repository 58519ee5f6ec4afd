/* Finding out whether a launcher started this process, and reaching the other ranks through MPI. */
#include "base/error.h"
#include "base/memory.h"
#include "base/shared_object.h"
#include "nn/distributed/mpi/bridge.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#ifdef MPI_BRIDGE_FILE

__asm__(".pushsection .rodata\n"
        "mpi_bridge_start: .incbin \"" MPI_BRIDGE_FILE "\"\n"
        "mpi_bridge_end:\n"
        ".popsection");
__attribute__((visibility("hidden"))) extern const char mpi_bridge_start[], mpi_bridge_end[];

/* The bridge library stays loaded, since MPI cannot be unloaded. */
static pli_status open_transport(const int *handle, pli_transport *transport) {
    static void *library;
    size_t bytes = (uintptr_t)mpi_bridge_end - (uintptr_t)mpi_bridge_start;
    if (!library && shared_object_load(mpi_bridge_start, bytes, &library) != PLI_OK)
        return FAIL(PLI_ERROR_UNSUPPORTED, "cannot load the MPI that Pliant was built with: %s",
                    pli_last_error());
    bridge_function *bridge;
    *(void **)&bridge = dlsym(library, BRIDGE_FUNCTION);
    return bridge(handle, &(bridge_host){pli_fail, mem_resize, mem_free}, transport);
}

#else

static pli_status open_transport(const int *handle, pli_transport *transport) {
    (void)transport;
    return FAIL(
        PLI_ERROR_UNSUPPORTED,
        "%sthis Pliant was built without MPI; install MPI with its headers, and build again",
        handle ? "" : "several ranks were started, but ");
}

#endif

enum { SOME_RANKS = -1 };

/* The number of ranks that the launcher's environment variables give, or SOME_RANKS, since some
 * launchers tell a rank only its own number. */
static long launched_ranks(void) {
    static const char *const counts[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE",
                                         "SLURM_STEP_NUM_TASKS"};
    const char *setting = getenv("PLIANT_MPI");
    if (setting && strcmp(setting, "0") == 0) return 1;
    for (int i = 0; i < COUNT_OF(counts); i++) {
        const char *text = getenv(counts[i]);
        long count = text ? strtol(text, NULL, 10) : 0;
        if (count > 0) return count;
    }
    return getenv("PMIX_RANK") || getenv("PMI_RANK") ? SOME_RANKS : 1;
}

pli_communicator *pli_communicator_world(void) {
    long launched = launched_ranks();
    pli_transport transport = {.size = sizeof transport, .ranks = 1};
    if (launched != 1 && open_transport(NULL, &transport) != PLI_OK) return NULL;
    if (launched == SOME_RANKS || launched == transport.ranks)
        return pli_communicator_new(&transport);
    /* Under another MPI's launcher, each rank believes that it is alone. */
    if (transport.close) transport.close(transport.context);
    pli_fail(PLI_ERROR_UNSUPPORTED,
             "%ld ranks were started, but MPI sees %d; use the launcher of the MPI that Pliant was "
             "built with, or set PLIANT_MPI=0 for separate runs",
             launched, transport.ranks);
    return NULL;
}

pli_communicator *pli_communicator_from_mpi(int handle) {
    pli_transport transport;
    return open_transport(&handle, &transport) == PLI_OK ? pli_communicator_new(&transport) : NULL;
}
