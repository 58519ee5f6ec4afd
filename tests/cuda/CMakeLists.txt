set(stand_in_folder ${PROJECT_BINARY_DIR}/tests/stand_in)
add_subdirectory(stand_in)
