# MPI is optional. Only src/nn/distributed/mpi/bridge.c links it, and the core carries that library as bytes.

option(PLIANT_MPI "Train on several ranks, if MPI is found" ON)
if(PLIANT_MPI AND NOT CMAKE_CROSSCOMPILING AND NOT PLIANT_FUZZ AND NOT PLIANT_SANITIZE MATCHES thread)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(NOT MPI_C_FOUND)
  return()
endif()

add_library(mpi_bridge MODULE src/nn/distributed/mpi/bridge.c)
target_include_directories(mpi_bridge PRIVATE include src)
target_link_libraries(mpi_bridge PRIVATE MPI::MPI_C)
target_link_options(mpi_bridge PRIVATE -s)
set_target_properties(mpi_bridge PROPERTIES LIBRARY_OUTPUT_DIRECTORY generated)

set(bridge_file ${PROJECT_BINARY_DIR}/generated/libmpi_bridge.so)
set_source_files_properties(src/nn/distributed/mpi.c PROPERTIES OBJECT_DEPENDS ${bridge_file}
                            COMPILE_DEFINITIONS MPI_BRIDGE_FILE="${bridge_file}")
add_dependencies(pliant mpi_bridge)
