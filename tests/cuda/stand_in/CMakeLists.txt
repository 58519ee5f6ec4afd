# One library under the names of the driver, NVRTC and cuBLASLt. It switches stacks, which sanitizers
# cannot follow, so it is built without them.
get_directory_property(options COMPILE_OPTIONS)
list(FILTER options EXCLUDE REGEX "sanitize")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}" LINK_OPTIONS "")

set(identity "")
foreach(file kernel_side.h nvrtc.c)
  file(READ ${file} text)
  string(SHA256 identity "${identity}${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()

add_library(cuda_stand_in SHARED blas.c driver.c machine.c memory.c nvrtc.c streams.c)
target_include_directories(cuda_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(cuda_stand_in PRIVATE STAND_IN_IDENTITY="${identity}" STAND_IN_CC="cc"
                           STAND_IN_PRELUDE="${CMAKE_CURRENT_SOURCE_DIR}/kernel_side.h")
target_link_libraries(cuda_stand_in PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(cuda_stand_in PRIVATE LINKER:-Bsymbolic)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
                                               LIBRARY_OUTPUT_DIRECTORY ${stand_in_folder})
file(MAKE_DIRECTORY ${stand_in_folder})
foreach(name libnvrtc.so.13 libcublasLt.so.13)
  file(CREATE_LINK libcuda.so.1 ${stand_in_folder}/${name} SYMBOLIC)
endforeach()
