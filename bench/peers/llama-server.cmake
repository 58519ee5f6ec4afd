# Included in llama-server's build, which it shortens. A step's work is in ggml, llama and the
# sampler, which stay fully optimised. The rest is for images, chats, options and HTTP.
function(optimise_less)
  foreach(target mtmd llama-common)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
  foreach(target server-context llama-server-impl cpp-httplib)
    target_compile_options(${target} PRIVATE -O1)
  endforeach()
  set_source_files_properties(common/sampling.cpp common/common.cpp common/json.cpp
    TARGET_DIRECTORY llama-common PROPERTIES COMPILE_OPTIONS -O3)
endfunction()
cmake_language(DEFER CALL optimise_less)
