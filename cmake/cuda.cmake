# Embeds the files that generated CUDA C includes, under the names by which it includes them.

file(GLOB kernel_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/src/emit/cuda/*.cuh)
set(header_names "")
set(header_texts "")
foreach(header base/scalar.h kernels/kernel_ops.h kernels/quantized.h
               runtime/cuda/arguments.h ${kernel_files})
  file(READ ${PROJECT_SOURCE_DIR}/src/${header} bytes HEX)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${header})
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(REPLACE "emit/cuda/" "" header ${header})
  string(REPLACE "stdint.cuh" "stdint.h" header ${header})
  string(APPEND header_names "\"${header}\",\n")
  string(APPEND header_texts "(const char[]){${bytes}0},\n")
endforeach()
file(CONFIGURE OUTPUT generated/cuda_headers.inc CONTENT
     "const char *const cuda_header_names[] = {\n${header_names}};
const char *const cuda_header_texts[] = {\n${header_texts}};
const int cuda_header_count = COUNT_OF(cuda_header_names);\n")
