#!/bin/sh
# mpirun for tests and benchmarks: any number of ranks, as any user, and on this machine alone.
# Usage: mpirun-here.sh -n RANKS COMMAND...
set -eu
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_pml=ob1 OMPI_MCA_btl="${OMPI_MCA_btl:-self,vader}"
export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo
export OMPI_MCA_plm=isolated OMPI_MCA_odls_base_sigkill_timeout=0
export ASAN_OPTIONS="detect_leaks=0:${ASAN_OPTIONS:-}" # MPI keeps memory to the end
exec mpirun "$@"
