# Included in llama.cpp's build: the library alone, for this machine's CPU.
set(LLAMA_BUILD_COMMON OFF)
set(GGML_NATIVE ON CACHE BOOL "" FORCE)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-include${CMAKE_CURRENT_LIST_DIR}/llama-cpp-amx.h>")
