# A hash of the core's source, which is part of every key in the program cache. Including this file
# sets `source_identity` to a generated file that holds it. Running it as a script writes that file.

get_filename_component(root ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)
file(GLOB identity_inputs ${root}/src/*/*.[ch] ${root}/src/*/*.def ${root}/src/*/cuda/*
     ${root}/src/kernels/formats/* ${root}/include/pliant.h ${root}/include/pliant_base.h
     ${root}/include/pliant_store.h)
list(FILTER identity_inputs EXCLUDE REGEX "/src/(lm|nn)/[^/]*$")

if(CMAKE_SCRIPT_MODE_FILE)
  set(hashes ${TARGET})
  foreach(input ${identity_inputs})
    file(SHA256 ${input} hash)
    string(APPEND hashes ${hash})
  endforeach()
  string(SHA256 hash "${hashes}")
  file(WRITE ${OUTPUT} "\"${hash}\"\n")
else()
  set(source_identity ${CMAKE_BINARY_DIR}/generated/source_identity.inc)
  add_custom_command(OUTPUT ${source_identity} DEPENDS ${identity_inputs} VERBATIM
                     COMMAND ${CMAKE_COMMAND} -DOUTPUT=${source_identity}
                             -DTARGET=${CMAKE_SYSTEM_PROCESSOR} -P ${CMAKE_CURRENT_LIST_FILE})
  add_custom_target(source_identity DEPENDS ${source_identity}) # for linters, which build nothing else
endif()
