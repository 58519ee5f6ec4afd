# Added only where there is MPI. All else about ranks is tested with threads.
add_executable(mpi_command command.c)
target_link_libraries(mpi_command PRIVATE test_support)
target_compile_definitions(mpi_command PRIVATE MPIRUN_HERE="${PROJECT_SOURCE_DIR}/scripts/mpirun-here.sh")
set_target_properties(mpi_command PROPERTIES RUNTIME_OUTPUT_DIRECTORY ..)
add_test(NAME mpi_command COMMAND mpi_command)
set_tests_properties(mpi_command PROPERTIES ENVIRONMENT ${quick_cc} COST 10) # long, so it starts early
