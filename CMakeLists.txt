cmake_minimum_required(VERSION 3.18)
project(pliant VERSION 0.1.0 LANGUAGES C)

option(PLIANT_TESTS "Build the tests, which need cmocka" OFF)
option(PLIANT_PYTHON "Build the Python package's extension, which needs cffi" OFF)
option(PLIANT_GPU_CHECK "Build only the libraries and their tests for a GPU, with no pkg-config" OFF)
option(PLIANT_WERROR "Treat warnings as errors" OFF)
option(PLIANT_FUZZ "Make fuzzers of the targets in tests/fuzz, with Clang" OFF)
set(PLIANT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
  # Enough for backtraces. Variables and types take half as long again to compile, and slow each
  # link. For those, name a build type.
  set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g1 -DNDEBUG")
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Contraction is off so that the source alone fixes every rounding. The two -fno flags change no
# value, and let loops with selects and square roots vectorise.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd
                    -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
add_compile_definitions(_GNU_SOURCE)
if(PLIANT_WERROR)
  add_compile_options(-Werror)
endif()
if(PLIANT_TESTS AND NOT PLIANT_FUZZ)
  include(CheckLinkerFlag)
  check_linker_flag(C -fuse-ld=gold HAS_GOLD) # it is quicker, and there are many tests to link
endif()
if(PLIANT_SANITIZE)
  add_compile_options(-fsanitize=${PLIANT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -O1)
  add_link_options(-fsanitize=${PLIANT_SANITIZE})
endif()
if(PLIANT_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link -Wno-pass-failed) # checked loops do not vectorise
endif()

if(SKBUILD)
  add_compile_options(-g0) # the wheel is stripped
  # pip sets up as make does, but cannot ask for a password.
  execute_process(COMMAND ${CMAKE_COMMAND} -E env SUDO_FLAGS=-n
                          sh ${PROJECT_SOURCE_DIR}/scripts/install-packages.sh build)
endif()

find_package(Threads REQUIRED)
if(NOT PLIANT_GPU_CHECK)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(CORE_DEPS REQUIRED IMPORTED_TARGET libxxhash jansson)
  pkg_check_modules(LM_DEPS REQUIRED IMPORTED_TARGET jansson libpcre2-8 libutf8proc libxxhash zlib libzstd nettle)
  # Only for their headers: they are opened when a download or a server needs them.
  pkg_check_modules(OPENED REQUIRED libcurl libmicrohttpd)
endif()

# ---- Libraries ----

file(GLOB core_sources CONFIGURE_DEPENDS src/*/*.c src/kernels/formats/*.c src/runtime/cuda/*.c src/nn/*/*.c)
file(GLOB_RECURSE lm_sources CONFIGURE_DEPENDS src/lm/*.c)
list(REMOVE_ITEM core_sources ${lm_sources})

# Generated code starts with the text of some headers, and the server carries its page.
function(embed_files name)
  set(all "")
  foreach(path ${ARGN})
    file(READ ${path} bytes HEX)
    string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
    string(APPEND all "${bytes}\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  endforeach()
  file(CONFIGURE OUTPUT generated/${name}_bytes.inc CONTENT "${all}")
endfunction()
embed_files(prelude src/base/scalar.h src/runtime/kernel_call.h src/emit/prelude.h)
embed_files(quantized src/kernels/quantized.h)
foreach(kind html css js)
  embed_files(page_${kind} src/lm/serve/page/chat.${kind})
endforeach()
include(cmake/cuda.cmake)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512vl -mavx512dq -mavx512bw -mprefer-vector-width=512)
  set_source_files_properties(src/kernels/isa_avx2.c src/kernels/isa_avx2_integer.c
                              PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  set_source_files_properties(src/kernels/isa_avx512.c PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
  set_property(SOURCE src/kernels/isa_avx512_bf16.c src/kernels/isa_avx512_bf16_operands.c
               PROPERTY COMPILE_OPTIONS ${avx512_flags} -mavx512bf16)
  set(amx_flags ${avx512_flags} -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
  set_source_files_properties(src/kernels/isa_amx.c src/kernels/isa_amx_int8.c
                              PROPERTIES COMPILE_OPTIONS "${amx_flags}")
  # Few x86-64 CPUs run these, and every runtime carries them.
  set_property(SOURCE src/kernels/isa_portable.c src/kernels/isa_portable_integer.c PROPERTY COMPILE_OPTIONS -Os)
  set_property(SOURCE src/kernels/isa_avx_vnni.c PROPERTY COMPILE_OPTIONS ${avx2_flags} -mavxvnni)
  set_property(SOURCE src/kernels/isa_avx512_vnni.c PROPERTY COMPILE_OPTIONS ${avx512_flags} -mavx512vnni)
else()
  list(FILTER core_sources EXCLUDE REGEX "/isa_(avx|amx)[a-z0-9_]*\\.c$")
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set_property(SOURCE src/kernels/isa_neon_dot.c PROPERTY COMPILE_OPTIONS -march=armv8.2-a+dotprod)
endif()
# Optimised and fully instrumented, each of these takes minutes to compile. Each access is still checked.
file(GLOB isa_sources src/kernels/isa_*.c)
if(PLIANT_SANITIZE AND NOT PLIANT_FUZZ)
  set_property(SOURCE ${isa_sources} APPEND PROPERTY COMPILE_OPTIONS -DPREFERS_SMALL_CODE=
               -fno-sanitize-address-use-after-scope -fno-sanitize=null,alignment,pointer-overflow,object-size)
  file(STRINGS /proc/cpuinfo runs_avx512 REGEX avx512f LIMIT_COUNT 1)
  if(NOT runs_avx512) # so no test here could reach its checks
    file(GLOB avx512_sources src/kernels/isa_avx512*.c src/kernels/isa_amx*.c)
    set_property(SOURCE ${avx512_sources} APPEND PROPERTY COMPILE_OPTIONS -O0 -fno-sanitize=all)
  endif()
elseif(PLIANT_FUZZ)
  set_property(SOURCE ${isa_sources} APPEND PROPERTY COMPILE_OPTIONS -O0 -fno-sanitize=undefined,fuzzer-no-link)
endif()

# The runtime uses only a few of these files' functions, and this lets the linker drop the others.
file(GLOB shared_sources src/base/*.c src/sym/*.c)
set_property(SOURCE ${shared_sources} APPEND PROPERTY COMPILE_OPTIONS -ffunction-sections)

# These run once for each file, and every runtime carries them.
file(GLOB cold_sources src/formats/*.c src/runtime/image.c src/runtime/library_*.c)
set_property(SOURCE ${cold_sources} APPEND PROPERTY COMPILE_OPTIONS -Os)

include(cmake/identity.cmake)
add_library(pliant STATIC ${core_sources} ${source_identity})
target_include_directories(pliant PUBLIC include PRIVATE src ${CMAKE_BINARY_DIR}/generated)
target_link_libraries(pliant PRIVATE Threads::Threads ${CMAKE_DL_LIBS} PUBLIC m)
if(PLIANT_SANITIZE MATCHES address AND NOT PLIANT_FUZZ)
  target_compile_options(pliant PRIVATE -O2) # the whole suite spends longer here than the compiler does
endif()

add_library(pliant_lm STATIC ${lm_sources})
target_include_directories(pliant_lm PRIVATE src ${OPENED_INCLUDE_DIRS} ${CMAKE_BINARY_DIR}/generated)
target_link_libraries(pliant_lm PUBLIC pliant PRIVATE ${CMAKE_DL_LIBS})

if(PLIANT_GPU_CHECK)
  function(link_installed target name header)
    find_path(${name}_headers ${header} REQUIRED)
    find_library(${name}_library ${name} REQUIRED)
    target_include_directories(${target} SYSTEM PUBLIC ${${name}_headers})
    target_link_libraries(${target} PUBLIC ${${name}_library})
  endfunction()
  link_installed(pliant xxhash xxhash.h)
  link_installed(pliant jansson jansson.h)
  link_installed(pliant_lm pcre2-8 pcre2.h)
  link_installed(pliant_lm utf8proc utf8proc.h)
  link_installed(pliant_lm nettle nettle/sha2.h)
  link_installed(pliant_lm z zlib.h)
  link_installed(pliant_lm zstd zstd.h)
  find_path(microhttpd_headers microhttpd.h REQUIRED)
  target_include_directories(pliant_lm SYSTEM PRIVATE ${microhttpd_headers})
  enable_testing()
  add_subdirectory(tests/cuda)
  return()
endif()
target_link_libraries(pliant PRIVATE PkgConfig::CORE_DEPS)
target_link_libraries(pliant_lm PRIVATE PkgConfig::LM_DEPS)

include(cmake/mpi.cmake)

# ---- Programs ----

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
add_library(cli_objects OBJECT ${cli_sources})
target_link_libraries(cli_objects PUBLIC pliant_lm PkgConfig::LM_DEPS)
add_executable(pliant_cli)
set_target_properties(pliant_cli PROPERTIES OUTPUT_NAME pliant)
target_link_libraries(pliant_cli PRIVATE cli_objects)

file(GLOB example_sources CONFIGURE_DEPENDS examples/*.c)
foreach(source ${example_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE pliant_lm)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY examples)
endforeach()

file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.c)
add_executable(bench ${bench_sources} cli/profile.c)
target_include_directories(bench PRIVATE src cli)
target_compile_definitions(bench PRIVATE BENCH_SHAPES="${PROJECT_SOURCE_DIR}/bench/shapes")
target_link_libraries(bench PRIVATE pliant_lm PkgConfig::LM_DEPS)
target_link_options(bench PRIVATE LINKER:--wrap=pool_run) # for bench/many_cores.c
set_target_properties(bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY bench)

if(NOT SKBUILD AND NOT PLIANT_SANITIZE)
  include(cmake/install.cmake)
endif()

if(PLIANT_PYTHON)
  add_subdirectory(python)
endif()

if(PLIANT_TESTS)
  enable_testing()
  set(quick_cc PLIANT_CC=${PROJECT_SOURCE_DIR}/tests/support/quick-cc.sh)
  add_subdirectory(tests)
  if(TARGET mpi_bridge AND MPIEXEC_EXECUTABLE)
    add_subdirectory(tests/mpi)
  endif()
endif()
