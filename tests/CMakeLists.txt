pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
if(HAS_GOLD)
  add_link_options(-fuse-ld=gold)
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC pliant_lm PkgConfig::LM_DEPS PkgConfig::CMOCKA Threads::Threads)
target_compile_definitions(test_support PUBLIC TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data"
                                               BUILD_DIR="${PROJECT_BINARY_DIR}")

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT PLIANT_FUZZ)
  include(model/model.cmake)
endif()

# tests/A/B/test_NAME.c becomes the program and the test A_B_NAME.
file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.c
     lm/*/test_*.c nn/*/test_*.c)
list(FILTER test_sources EXCLUDE REGEX "^cuda/")
if(NOT TARGET modelled_isas)
  list(FILTER test_sources EXCLUDE REGEX "^model/")
endif()
if(NOT TARGET installed)
  list(FILTER test_sources EXCLUDE REGEX "^install/")
endif()
# Optimising a test takes longer than it saves, unless the test has arithmetic of its own.
set(computing_tests "^(base_scalar|gradients_|kernels_|model_|sym_)")
# These are about what surrounds a program, so its generated code need not be optimised either. Tests
# of generated code, and of one answer in any batch, keep the product's options.
set(quick_cc_tests "^(cli_|docs_|model_command|nn_(distributed|out_of|train|kv_(loops|random|recurrent))"
                   "|lm_(save_|generate_adapters|train_(tasks|training|resuming))|runtime_out_of)")
string(JOIN "" quick_cc_tests ${quick_cc_tests})
foreach(source ${test_sources})
  string(REGEX REPLACE "/test_(.*)\\.c$" "_\\1" name ${source})
  string(REPLACE "/" "_" name ${name})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
  if(NOT name MATCHES "${computing_tests}")
    target_compile_options(${name} PRIVATE -Og)
  endif()
  if(name MATCHES "${quick_cc_tests}" AND NOT CMAKE_CROSSCOMPILING)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT ${quick_cc})
  endif()
endforeach()

# This test has its own copies of the passes and their like, which count each basic block that runs.
file(GLOB counted_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/passes/*.c)
foreach(file graph/concat graph/copy graph/gradient graph/walk runtime/runner)
  list(APPEND counted_sources ${PROJECT_SOURCE_DIR}/src/${file}.c)
endforeach()
add_library(counted OBJECT ${counted_sources})
target_include_directories(counted PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(counted PRIVATE PkgConfig::CORE_DEPS)
target_compile_options(counted PRIVATE -O0 -fno-sanitize=all -fsanitize-coverage=trace-pc)
target_link_libraries(passes_growth PRIVATE counted)

include(docs/snippets.cmake)
include(fuzz/fuzz.cmake)
if(NOT PLIANT_FUZZ AND NOT PLIANT_SANITIZE MATCHES thread AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(cuda)
endif()

# The core as a shared library, which the tests in peers/ load with ctypes.
add_library(pliant_for_peers MODULE $<TARGET_OBJECTS:pliant>)
set_target_properties(pliant_for_peers PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(pliant_for_peers PRIVATE pliant)

# The examples check their own results.
add_test(NAME example_kv_update COMMAND kv_update)
add_test(NAME example_action_decoder COMMAND action_decoder)
if(NOT PLIANT_SANITIZE) # this one compares peak memory, which a sanitizer's quarantine distorts
  add_test(NAME example_bucketed_training COMMAND bucketed_training)
  set_tests_properties(example_bucketed_training PROPERTIES COST 20)
  # Random GGUF blocks train finitely, and a profile shows the kernels of the fresh process.
  add_test(NAME bench_memory COMMAND bench memory --shape small --profile)
  set_tests_properties(bench_memory PROPERTIES ENVIRONMENT ${quick_cc}
                       FAIL_REGULAR_EXPRESSION "kernels took 0\\.000 s")
endif()

# Long tests start first, so that none runs alone at the end. CI runs them without sanitizers only.
set_tests_properties(compile_random_graphs gradients_finite_differences example_kv_update
                     example_action_decoder lm_generate_log_probs lm_models_precision
                     lm_train_precision kernels_attention kernels_matmul lm_encode_encode
                     PROPERTIES COST 20 LABELS long)

# As tests/support does for the other tests, keep these out of the user's own program cache.
get_directory_property(examples TESTS)
list(FILTER examples INCLUDE REGEX "^example_")
set_tests_properties(${examples} PROPERTIES ENVIRONMENT PLIANT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
